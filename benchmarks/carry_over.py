"""Trains a small task whose response lengths have a long tail on two ranks, with carry-over and without.

The model is a small random Qwen2, which stops at random. The reward is the share of a response's tokens that
are in the upper half of the vocabulary.
"""

import json
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import torch
from kit.ranks import on_ranks
from kit.synthetic import save_model, save_prompts

from shardline import train

VOCABULARY_SIZE = 64
NUM_STEPS = 24
TARGET_SCORE = 0.6


class StepResult(NamedTuple):
    seconds: float
    score: float


def upper_half(response_ids: list[int]) -> float:
    return fmean(token >= VOCABULARY_SIZE // 2 for token in response_ids)


def train_on_rank(settings: dict[str, Any]) -> list[StepResult]:
    torch.set_num_threads(1)
    steps = []

    def record(step: int, metrics: dict[str, float]) -> None:
        steps.append(StepResult(metrics["timing_s/step"], metrics["critic/score/mean"]))

    train(settings, upper_half, callbacks=[record])
    return steps


def response_lengths(run_folder: Path) -> list[int]:
    lengths = []
    for file in run_folder.glob("samples/step-*"):
        lengths += [len(json.loads(line)["response_ids"]) for line in file.read_text().splitlines()]
    return lengths


def describe_time_to_target(steps: list[StepResult]) -> str:
    elapsed = 0.0
    for step in steps:
        elapsed += step.seconds
        if step.score >= TARGET_SCORE:
            return f"{TARGET_SCORE} after {elapsed:.1f} s"
    return f"{TARGET_SCORE} was not reached"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = save_model(folder / "model", "small", vocab_size=VOCABULARY_SIZE, tie_word_embeddings=False)
        for carry_over in (0.0, 1.0):
            run_folder = folder / f"run-{carry_over}"
            settings = {
                "model.path": model,
                "data.train": save_prompts(folder / "prompts.jsonl", [8] * 512),
                "rollout": {"samples_per_prompt": 2, "max_new_tokens": 2048, "carry_over": carry_over},
                "algorithm": {"advantage": "grpo", "aggregation": "seq-mean-token-mean"},
                "kl.coef": 0,
                "actor.lr": 2e-4,
                "parallel.shard": 1,
                "reward.workers": 1,
                "train": {"steps": NUM_STEPS, "prompts_per_step": 8},
                "output": {"dir": str(run_folder), "samples": "all", "trackers": []},
            }
            steps = on_ranks(2, train_on_rank, settings)[0]
            lengths = response_lengths(run_folder)
            tokens_per_second = sum(lengths) / sum(step.seconds for step in steps)
            print(
                f"carry_over={carry_over}: {tokens_per_second:.0f} trained tokens a second. "
                f"Median length {median(lengths):.0f}, longest {max(lengths)}. "
                f"Last score {steps[-1].score:.2f}; {describe_time_to_target(steps)}."
            )


if __name__ == "__main__":
    main()
