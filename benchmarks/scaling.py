"""How bytes, time and activation memory grow, on a small random model. Each figure is a ratio of two runs.

It runs on the CPU, and exits with 1 if a ratio misses its bound.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from kit.ranks import on_ranks, run_steps
from kit.synthetic import grpo_config, random_batch, save_model, save_prompts
from torch.profiler import profile

from shardline.config.resources import Resources
from shardline.parallel.mesh import Mesh
from support.models import sharded

PROMPT, RESPONSE, SAMPLES = 32, 32, 4
GROUP = PROMPT + SAMPLES * (RESPONSE - 1)  # the tokens that a group takes in a pack
Comparison = tuple[str, float, float, float]  # what is measured, before, after, the bound of their ratio


def steps(model: str, ranks: int, prompts: int, count: int, settings: dict[str, Any]) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        sizes = {
            "data.train": save_prompts(Path(folder, "prompts.jsonl"), [PROMPT] * prompts),
            "rollout.samples_per_prompt": SAMPLES,
            "rollout.max_new_tokens": RESPONSE,
            "train.prompts_per_step": prompts,
            "output.dir": f"{folder}/run",
        }
        return on_ranks(ranks, run_steps, grpo_config(model, sizes | settings), count)[0]


def communication(model: str) -> list[Comparison]:
    """A group fills a micro-batch, so 16 groups make four on each of 4 ranks."""
    budgets = {"train.max_tokens_per_rank": GROUP, "train.max_tokens_no_grad": GROUP}
    plain, ours = (
        steps(model, 4, 16, 1, budgets | {"memory.keep_gathered": keep})[0]["perf/communication_bytes"] / 1e6
        for keep in (False, "auto")
    )
    return [("MB that a rank receives in a step: plain FSDP2, then the defaults", plain, ours, 0.6)]


def more_prompts(model: str) -> list[Comparison]:
    """The smaller step already fills the engine and a micro-batch, as a real one does."""
    full = {"rollout.max_sequences": 8 * SAMPLES, "train.max_tokens_per_rank": 8 * GROUP}
    seconds: dict[int, list[float]] = {8: [], 80: []}
    for prompts in [*seconds] * 2:
        seconds[prompts] += [step["timing_s/step"] for step in steps(model, 1, prompts, 3, full)[1:]]
    memory = (
        on_ranks(1, activations, model, [(PROMPT, [RESPONSE] * SAMPLES)] * prompts, 8 * GROUP, 1)[0]
        for prompts in seconds
    )
    return [
        ("Seconds a step: 8 prompts, then 80", *map(median, seconds.values()), 11),
        ("MB of activations: 8 prompts, then 80", *memory, 1.01),  # the results take a few bytes a token
    ]


def ulysses(model: str) -> list[Comparison]:
    memory = (max(on_ranks(size, activations, model, [(4000, [4000])], 8000, size)) for size in (1, 2))
    return [("MB of activations per rank on 8,000 tokens: 1 rank, then Ulysses of size 2", *memory, 0.6)]


def activations(path: str, groups: list[tuple[int, list[int]]], budget: int, sequence: int) -> float:
    """The most megabytes that a training pass allocates at once, beyond weights and their gradients."""
    config = grpo_config(path, {"parallel.sequence": sequence})
    model = sharded("actor", path, config, Mesh(config.parallel), Resources(max_tokens=budget))

    def loss(samples: list[int], output: Any) -> Any:
        return output.log_probs.sum()

    model.backward(random_batch([(2, [2])], model.base.parts.vocab_size), loss)  # creates the gradients
    with profile(profile_memory=True) as profiler:
        model.backward(random_batch(groups, model.base.parts.vocab_size), loss)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max() / 1e6


MEASUREMENTS: dict[str, Callable[[str], list[Comparison]]] = {
    "communication": communication,
    "prompts": more_prompts,
    "ulysses": ulysses,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    names, missed = parser.parse_args().only, False
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder), "small")
        rows = [row for name in names for row in MEASUREMENTS[name](model)]
    print("\n| Measure | First | Second | Ratio | At most |\n| --- | --- | --- | --- | --- |")
    for what, first, second, bound in rows:
        print(f"| {what} | {first:.4g} | {second:.4g} | {second / first:.3f} | {bound} |")
        missed |= second / first > bound
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
