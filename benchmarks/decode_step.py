"""Times the torch engine's decode step on a CPU, compiled and uncompiled, and shows where the time goes.

The two engines take turns. Each samples under torch's profiler, which records only every second step. The
other steps give the time of a step, and the recorded ones give the time in matrix products and attention.
The rest of a step is reported in two ways:

- The first share subtracts a recorded step's products and attention from the unrecorded step before it.
  It is a little too low, because the profiler also slows those kernels down.
- The second share subtracts them from the recorded step itself. It is too high, because the profiler adds
  time to every operator.

On AMD processors with AVX-512, part of attention is a generated kernel. The compiler fuses the rotary
embedding and the write to the cache into it, so these count as attention there.
"""

import argparse
import os
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch._inductor import config as inductor_config
from torch._inductor.ir import IRNode
from torch._inductor.utils import fresh_cache
from torch.profiler import profile, record_function
from torch.utils._ordered_set import OrderedSet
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
NEW_TOKENS = 40  # It must be even, because the steps are compared in pairs.
STEP_LABEL = "decode step"
# The ends of the operators' names, in uncompiled and in generated code.
KERNEL_NAMES = ("::mm", "::addmm", "mm_out", "_linear_pointwise", "_flash_attention_for_cpu")
# A generated kernel is named after its operators. In float32, only attention takes a maximum.
GENERATED_ATTENTION = re.compile(r"cpp_fused.*_amax_")


class Sampled(NamedTuple):
    ids: list[list[int]]
    step_seconds: list[float]


class Figures(NamedTuple):
    step_ms: float
    outside: float  # the share of a step outside matrix products and attention
    outside_under_profiler: float


def sample(engine: TorchEngine, rows: int) -> Sampled:
    step_seconds = []
    decode = DecodeRunner.decode

    def timed_decode(*args: Any) -> None:
        is_recorded = len(step_seconds) % 2 == 1
        torch.autograd._enable_record_function(is_recorded)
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
    if event.name.endswith(KERNEL_NAMES) or GENERATED_ATTENTION.search(event.name):
        return event.cpu_time_total / 1e6
    return sum(kernel_seconds(child) for child in event.cpu_children)


def measure(engine: TorchEngine, rows: int) -> Figures:
    with profile() as profiler:
        step_seconds = sample(engine, rows).step_seconds
    unrecorded = np.array(step_seconds[0::2])
    recorded = np.array(step_seconds[1::2])
    kernels = np.array([kernel_seconds(event) for event in profiler.events() if event.name == STEP_LABEL])
    return Figures(
        step_ms=1e3 * np.median(unrecorded),
        outside=np.median(1 - kernels / unrecorded),
        outside_under_profiler=np.median(1 - kernels / recorded),
    )


def median_and_range(values: Sequence[float], spec: str) -> str:
    return f"{median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"


def label_generated_kernels(stack: ExitStack) -> None:
    """Lets the profiler see into generated code."""
    stack.enter_context(inductor_config.patch({"cpp.enable_kernel_profile": True}))
    # That setting alone would also copy 200 kB of Python stack traces in every call of a block.
    stack.enter_context(patch.object(IRNode, "get_stack_traces", lambda node: OrderedSet()))
    # torch's cache cannot tell code with those traces from code without them.
    stack.enter_context(fresh_cache())


def start_engines(model_path: str, rows: int, stack: ExitStack) -> dict[str, TorchEngine]:
    shards = local_shards(
        AutoModelForCausalLM.from_pretrained(model_path, dtype="float32").named_parameters()
    )
    tokenizer = AutoTokenizer.from_pretrained(model_path)
    engines = {}
    for name, fused in (("uncompiled", False), ("compiled", True)):
        overrides = [f"model.path={model_path}", f"model.fused={fused}", f"rollout.max_sequences={rows}"]
        overrides.append("rollout.drafting=false")  # Every step then samples one token for each row.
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

    with ExitStack() as stack:
        label_generated_kernels(stack)
        engines = start_engines(options.model, options.rows, stack)
        warm_ups = {name: sample(engine, options.rows) for name, engine in engines.items()}
        if engines["compiled"].compiled_blocks.uncompilable:
            raise SystemExit("Some blocks of this model could not be compiled.")
        if warm_ups["compiled"].ids != warm_ups["uncompiled"].ids:
            raise SystemExit("The two engines have sampled different ids.")
        repeats: dict[str, list[Figures]] = {name: [] for name in engines}
        for _ in range(options.repeats):
            for name, engine in engines.items():
                repeats[name].append(measure(engine, options.rows))

    print("| Decode step | Step, ms | Outside products and attention | Under the profiler | First step, s |")
    print("|---|---|---|---|---|")
    for name, figures in repeats.items():
        step_ms, outside, outside_under_profiler = zip(*figures, strict=True)
        cells = [
            median_and_range(step_ms, ".1f"),
            median_and_range(outside, ".1%"),
            median_and_range(outside_under_profiler, ".1%"),
        ]
        print(f"| {name} | {' | '.join(cells)} | {warm_ups[name].step_seconds[0]:.1f} |")


if __name__ == "__main__":
    main()
