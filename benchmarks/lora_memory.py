"""Measures peak memory and checkpoint size of PPO with a critic and a reference, with and without LoRA."""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
from kit.ranks import on_ranks
from kit.synthetic import random_reward

from shardline import train

GIB = 2**30


class Usage(NamedTuple):
    memory_gib: float  # peak resident memory, above that of the interpreter with its imports
    checkpoint_gib: float


def measure(model: str, lora_rank: int) -> Usage:
    """Trains two steps. A `lora_rank` of 0 means full training."""
    baseline_gib = psutil.Process().memory_info().rss / GIB
    peaks_gib = []

    def record_peak(step: int, metrics: dict[str, float]) -> None:
        peaks_gib.append(metrics["perf/max_memory_allocated_gb"])

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model.path": model,
            "data.train": str(Path(__file__).parents[1] / "yaml/questions.txt"),
            "rollout": {"max_new_tokens": 32, "ignore_eos": True},
            "train": {"steps": 2, "prompts_per_step": 8},
            "actor.lora.rank": lora_rank,
            "critic.lora.rank": lora_rank,
            "output.dir": folder,
        }
        train(settings, random_reward, callbacks=[record_peak])
        files = [file for file in Path(folder, "checkpoints").rglob("*") if file.is_file()]
        checkpoint_bytes = sum(file.stat().st_size for file in files)
    return Usage(memory_gib=max(peaks_gib) - baseline_gib, checkpoint_gib=checkpoint_bytes / GIB)


def report(label: str, lora_gib: float, full_gib: float) -> None:
    print(f"{label}: {lora_gib:.2f} GiB with LoRA, {full_gib:.2f} without: {lora_gib / full_gib:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    options = parser.parse_args()
    [full] = on_ranks(1, measure, options.model, 0)
    [lora] = on_ranks(1, measure, options.model, options.rank)
    report("Peak memory", lora.memory_gib, full.memory_gib)
    report("Checkpoint", lora.checkpoint_gib, full.checkpoint_gib)


if __name__ == "__main__":
    main()
