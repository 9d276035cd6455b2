"""Holds the timing metrics against the step's own length, a profiler trace and torch's FLOP counter.

torchrun --nproc_per_node=2 benchmarks/clock_accuracy.py [--config ppo.yaml] [key=value ...]
"""

import argparse
import gzip
import json
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from kit.steps import timed_step, unsaved_run
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from shardline.config.load import load_config
from shardline.monitor.timer import PhaseTimer
from shardline.parallel.mesh import Mesh

REPLAYS = 20


def seconds_in_collectives(trace):
    """With one under way: gloo's operations, their launches and NCCL's kernels."""
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    spans = [
        (e["ts"], e["dur"]) for e in events if "dur" in e and re.match("gloo:|c10d::|ncclDev", e["name"])
    ]
    total = reached = 0
    for start, length in sorted(spans):
        total += max(0, start + length - max(start, reached))
        reached = max(reached, start + length)
    return total / 1e6


def cost_of_measuring(config, mesh, batch, phases, collectives):
    """Seconds for a step's phases, collectives and report with no work inside them."""
    clock = PhaseTimer(config, mesh)
    clock.adviser.review = lambda *_: None
    mesh.all_gather_object(None)
    start = time.perf_counter()
    for _ in range(REPLAYS):
        with clock.step(0):
            for _ in range(phases):
                with clock.phase("empty"):
                    for _ in range(collectives // phases + 1):
                        with mesh.traffic.timed("empty"):
                            pass
        clock.metrics(batch, [])
    return (time.perf_counter() - start) / REPLAYS


def flops_over_torchs(actor, batch):
    actor.flop_counter.flops = 0.0
    # torch's counter knows neither oneDNN's matrix product nor the fused attention of CPUs.
    with patch("shardline.runtime.cpu.USE_ONEDNN", False), sdpa_kernel(SDPBackend.MATH):  # noqa: SIM117
        with FlopCounterMode(display=False) as counter:
            actor.forward(batch)
            actor.backward(batch, lambda samples, output: output.log_probs.sum())
    ours, torchs = zip(
        *actor.mesh.all_gather_object((actor.flop_counter.flops, counter.get_total_flops())), strict=True
    )
    return sum(ours) / sum(torchs)


def measure(run):
    config = run.config
    mesh = run.actor.sharded.mesh
    timer = run._job.components.timer
    with (
        patch.object(timer, "phase", wraps=timer.phase) as phases,
        patch.object(mesh.traffic, "record", wraps=mesh.traffic.record) as collectives,
    ):
        timed_step(run)
    batch, plain = timed_step(run)
    _, profiled = timed_step(run)

    step = plain.pop("timing_s/step")
    [trace] = Path(config.output.dir).glob(f"profiles/*-rank-{mesh.rank}.json.gz")
    traced = fmean(mesh.all_gather_object(seconds_in_collectives(trace))) / profiled["timing_s/step"]
    cost = cost_of_measuring(config, mesh, batch, phases.call_count, collectives.call_count)
    return {
        "step, seconds": step,
        "sum of the phases / step": sum(v for k, v in plain.items() if k.startswith("timing_s/")) / step,
        "communication share, logged": profiled["perf/communication_share"],
        "communication share, in the trace": traced,
        "cost of measuring / step": cost / step,
        "FLOPs counted / torch's count": flops_over_torchs(run.actor.sharded, batch),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="ppo.yaml")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    config = load_config(options.config, [*options.overrides, "output.profile_steps=[3]"])
    with tempfile.TemporaryDirectory() as folder:
        mesh = Mesh(config.parallel)
        output = replace(
            config.output, dir=mesh.all_gather_object(folder)[0], profile_ranks=tuple(range(mesh.size))
        )
        with unsaved_run(replace(config, output=output)) as run:
            for name, value in measure(run).items():
                if mesh.is_rank0:
                    print(f"{name:36}{value:.4f}")


if __name__ == "__main__":
    main()
