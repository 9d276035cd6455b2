"""Times the torch engine's decode step on a CPU, compiled and uncompiled, and shows where the time goes.

The two engines take turns. Each repeat samples twice: once for the time of a step, and once under torch's
profiler, for the share of a step that lies outside matrix products and attention. That share is an upper
bound, because the profiler adds time to every operator. It adds most to the uncompiled step, which has
thousands of them.
"""

import argparse
import os
import time
from contextlib import ExitStack, closing
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch._inductor import config as inductor_config
from torch.profiler import profile, record_function
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardline.config.load import load_config
from shardline.config.resources import Resources
from shardline.engine.builtin.decode_runner import DecodeRunner
from shardline.engine.builtin.engine import TorchEngine
from shardline.engine.fixed_requests import FixedRequests
from shardline.engine.interface import Request, SamplingParams
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local_shards

PROMPT_TOKENS = 200  # With these, attention reads about as much as in the middle of `grpo-long`.
NEW_TOKENS = 24
STEP_LABEL = "decode step"
# The ends of the operators' names, in uncompiled and in generated code.
KERNEL_NAMES = ("::mm", "::addmm", "mm_out", "_linear_pointwise", "_flash_attention_for_cpu")


class Sampled(NamedTuple):
    ids: list[list[int]]
    step_seconds: list[float]


def sample(engine: TorchEngine, rows: int) -> Sampled:
    step_seconds = []
    decode = DecodeRunner.decode

    def timed_decode(*args: Any) -> None:
        start = time.perf_counter()
        with record_function(STEP_LABEL):
            decode(*args)
        step_seconds.append(time.perf_counter() - start)

    prompts = np.random.default_rng(0).integers(100, 10_000, (rows, PROMPT_TOKENS), dtype=np.int32)
    sampling = SamplingParams(NEW_TOKENS)
    feed = FixedRequests([Request(row, prompts[row], row, sampling) for row in range(rows)])
    with patch.object(DecodeRunner, "decode", timed_decode):
        engine.run(feed)
    return Sampled([feed.responses[row].ids.tolist() for row in range(rows)], step_seconds)


def kernel_seconds(event: Any) -> float:
    """Returns the time that an event of the profiler spends in matrix products and attention."""
    if event.name.endswith(KERNEL_NAMES):
        return event.cpu_time_total / 1e6
    return sum(kernel_seconds(child) for child in event.cpu_children)


def share_outside_kernels(engine: TorchEngine, rows: int) -> float:
    with profile() as profiler:
        sample(engine, rows)
    steps = [event for event in profiler.events() if event.name == STEP_LABEL]
    return 1 - sum(map(kernel_seconds, steps)) / sum(step.cpu_time_total / 1e6 for step in steps)


def start_engines(model_path: str, rows: int, stack: ExitStack) -> dict[str, TorchEngine]:
    shards = local_shards(
        AutoModelForCausalLM.from_pretrained(model_path, dtype="float32").named_parameters()
    )
    tokenizer = AutoTokenizer.from_pretrained(model_path)
    engines = {}
    for name, fused in (("uncompiled", False), ("compiled", True)):
        overrides = [f"model.path={model_path}", f"model.fused={fused}", f"rollout.max_sequences={rows}"]
        config = load_config(None, overrides)
        engine = TorchEngine(config, Mesh(config.parallel), tokenizer, Resources())
        engines[name] = stack.enter_context(closing(engine))
        engine.update_weights(shards)
    return engines


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=4, help="the sequences that are sampled together")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cores", type=int, nargs="+", default=sorted(os.sched_getaffinity(0)))
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    options = parse_options()
    os.sched_setaffinity(0, options.cores)
    torch.set_num_threads(len(options.cores))
    inductor_config.cpp.enable_kernel_profile = True  # Otherwise the profiler cannot see into generated code.

    with ExitStack() as stack:
        engines = start_engines(options.model, options.rows, stack)
        warm_ups = {name: sample(engine, options.rows) for name, engine in engines.items()}
        if engines["compiled"].compiled_blocks.uncompilable:
            raise SystemExit("Some blocks of this model could not be compiled.")
        if warm_ups["compiled"].ids != warm_ups["uncompiled"].ids:
            raise SystemExit("The two engines have sampled different ids.")
        steps: dict[str, list[float]] = {name: [] for name in engines}
        shares: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(options.repeats):
            for name, engine in engines.items():
                steps[name].append(1e3 * median(sample(engine, options.rows).step_seconds))
                shares[name].append(share_outside_kernels(engine, options.rows))

    print("| Decode step | Step, ms (range) | Outside products and attention (range) | First step, s |")
    print("|---|---|---|---|")
    for name in engines:
        print(
            f"| {name} | {median(steps[name]):.1f} ({min(steps[name]):.1f} to {max(steps[name]):.1f}) "
            f"| {median(shares[name]):.1%} ({min(shares[name]):.1%} to {max(shares[name]):.1%}) "
            f"| {warm_ups[name].step_seconds[0]:.1f} |"
        )


if __name__ == "__main__":
    main()
