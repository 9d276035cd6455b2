"""Compares `rollout.quantization=int8` with float32 on a CPU (Linux).

By default, it times the sampling of the `grpo-long` workload of compare_trl.py. The two sides take turns, so
that both meet the same load on the machine. With --learning, it trains `ppo.yaml` in both formats instead,
and compares the scores, the gap between engine and trainer, and the engine's memory.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from compare_trl import WORKLOADS, Side, prepare
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardline.config.load import load_config
from shardline.config.resources import Resources
from shardline.engine.builtin.engine import TorchEngine
from shardline.engine.builtin.quantized_kernels import has_int8_dot_products
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local_shards

FORMATS = {"float32": None, "int8": "int8"}  # each side's name, and its rollout.quantization
RECIPE = "ppo.yaml"
WINDOW = 5  # One step is noisy, so the start and the end of a run are means over this many steps.


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learning", action="store_true", help=f"train {RECIPE} instead of timing")
    parser.add_argument("--seed", type=int, default=0, help="the seed for --learning")
    parser.add_argument("--data", type=Path, default=Path("data/gsm8k/train.jsonl"), help="GSM8K")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workload", choices=["grpo-long", "grpo", "grpo-lora"], default="grpo-long")
    parser.add_argument("--repeats", type=int, default=3, help="timed steps of each side, after a warm-up")
    parser.add_argument("--cores", type=int, nargs="+", default=sorted(os.sched_getaffinity(0)))
    options = parser.parse_args()
    if not options.learning and not options.data.is_file():
        parser.error(f"{options.data} is missing. The top of yaml/gsm8k_ppo.yaml shows how to download it.")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def describe_cpu() -> str:
    name = torch.cpu.get_capabilities().get("cpu_name", "This CPU")
    verb = "has" if has_int8_dot_products() else "does NOT have"
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}) {verb} int8 dot products."


def print_table(rows: dict[str, list[str]]) -> None:
    print(f"\n| | {' | '.join(FORMATS)} |\n|---|---|---|")
    for title, cells in rows.items():
        print(f"| {title} | {' | '.join(cells)} |")


def timed_steps(options: argparse.Namespace, folder: Path) -> dict[str, list[dict[str, Any]]]:
    """Returns the figures of each side's steps, without the warm-up."""
    options.out = options.peer = folder
    workload = WORKLOADS[options.workload]
    job = prepare(options.workload, workload, options, folder)
    steps: dict[str, list[dict[str, Any]]] = {name: [] for name in FORMATS}
    with ExitStack() as stack:
        sides = [Side(name, job | {"quantization": value}, options) for name, value in FORMATS.items()]
        for side in sides:
            stack.enter_context(side.process)
        for turn in range(options.repeats + 1):
            for side in sides:
                step = side.step()
                if step["tokens"] != workload.prompts * workload.samples * workload.new_tokens:
                    sys.exit(f"Unequal work: {side.name} generated {step['tokens']} tokens.")
                print(f"{side.name}, {turn or 'warm-up'}: {step['seconds']:.1f} s", flush=True)
                if turn:
                    steps[side.name].append(step)
    return steps


def compare_speed(options: argparse.Namespace, folder: Path) -> None:
    sides = timed_steps(options, folder).values()
    sampling = [[step["phases"]["sampling"] for step in side] for side in sides]
    seconds = {
        "Sampling with the weight update, s": sampling,
        "The weight update alone, s": [[step["timing_s/update_weights"] for step in side] for side in sides],
        "The whole step, s": [[step["seconds"] for step in side] for side in sides],
    }
    rows = {}
    for title, times_by_side in seconds.items():
        rows[title] = [
            f"{median(times):.2f} ({min(times):.2f} to {max(times):.2f})" for times in times_by_side
        ]
    print_table(rows)
    float32_seconds, int8_seconds = map(median, sampling)
    print(f"\nint8 samples {options.workload} {float32_seconds / int8_seconds:.2f} times as fast as float32.")


def train_recipe(overrides: list[str], run: Path) -> list[dict[str, float]]:
    """Returns the metrics of each step."""
    command = [sys.executable, "-m", "shardline", "--config", RECIPE, *overrides]
    command += [f"output.dir={run}", "output.save_every=0"]
    subprocess.run(command, check=True)
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def engine_memory(overrides: list[str]) -> dict[str, str]:
    """Gives an engine the recipe's model, and describes the memory of its weights."""
    config = load_config(RECIPE, overrides)
    path = config.model.path
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    engine = TorchEngine(config, Mesh(config.parallel), AutoTokenizer.from_pretrained(path), Resources())
    with closing(engine):
        engine.update_weights(local_shards(model.named_parameters()))
        share = ""
        if engine.quantized:
            float32_bytes = torch.float32.itemsize * engine.quantized.numel
            share = f"{engine.quantized.nbytes / float32_bytes:.1%} of {float32_bytes / 1e6:.0f} MB"
        return {
            "Quantized matrices, of their float32 memory": share,
            "All weights of the engine, MB": f"{engine.weight_bytes / 1e6:.0f}",
        }


def compare_learning(options: argparse.Namespace, folder: Path) -> None:
    columns = []
    for name, quantization in FORMATS.items():
        overrides = [f"rollout.quantization={quantization or 'null'}", f"seed={options.seed}"]
        steps = train_recipe(overrides, folder / name)
        scores = [step["critic/score/mean"] for step in steps]
        gaps = [step["training/rollout_logprob_gap/mean"] for step in steps]
        column = {
            f"Score, first {WINDOW} steps": f"{fmean(scores[:WINDOW]):.3f}",
            f"Score, last {WINDOW} steps": f"{fmean(scores[-WINDOW:]):.3f}",
            "Score, last step": f"{scores[-1]:.3f}",
            f"Gap, first {WINDOW} steps": f"{fmean(gaps[:WINDOW]):.2g}",
            f"Gap, last {WINDOW} steps": f"{fmean(gaps[-WINDOW:]):.2g}",
            "Gap, worst step": f"{max(gaps):.2g}",
        }
        columns.append(column | engine_memory(overrides))
    print_table({title: [column[title] for column in columns] for title in columns[0]})


def main() -> None:
    options = parse_options()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.sched_setaffinity(0, options.cores)  # The sides inherit it.
    with tempfile.TemporaryDirectory() as folder:
        compare = compare_learning if options.learning else compare_speed
        compare(options, Path(folder))
    print(describe_cpu())


if __name__ == "__main__":
    main()
