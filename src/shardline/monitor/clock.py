"""Where a step's time and memory go."""

import logging
import time
import timeit
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.profiler import profile, record_function

from shardline.config.schema import Config
from shardline.data.batch import Batch
from shardline.model.sharded import ShardedModel
from shardline.monitor.advice import Adviser
from shardline.parallel.mesh import Mesh
from shardline.plan.gpus import identify
from shardline.runtime.cpu import linear
from shardline.runtime.device import (
    allocator_retries,
    device_name,
    peak_memory,
    reset_peak_memory,
    synchronize,
)

log = logging.getLogger(__name__)
ROLE_PHASES = {"actor": ("old_log_prob", "update_actor"), "critic": ("values", "update_critic")}


class Readings:
    """One rank's measurements since the last report."""

    def __init__(self) -> None:
        self.total = self.slowest_all_gather = 0.0
        self.seconds: dict[str, float] = defaultdict(float)  # by phase
        self.peaks: dict[str, float] = defaultdict(float)  # bytes, by phase
        self.collectives: dict[str, float] = defaultdict(float)  # seconds, by phase
        self.kinds: dict[str, float] = defaultdict(float)  # the same seconds, by kind of collective
        self.counts: dict[str, float] = defaultdict(float)
        self.flops: dict[str, float] = {}  # by role


class PhaseTimer:
    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        self.adviser = Adviser(config, mesh.weights["shard"].size())
        self.peak_flops = peak_flops(mesh, mesh.kind.compute_dtype(config.model.dtype))
        self.readings = Readings()
        self.phases: list[str] = []  # those now open, outermost first
        self.in_step = self.profiling = False
        self.received, self.retries = sum(mesh.traffic.bytes.values()), 0
        if max(config.output.profile_ranks, default=0) >= mesh.size:
            log.warning(f"output.profile_ranks names a rank that this run of {mesh.size} does not have.")

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        self._settle("")
        with self._profile(step):
            start, self.in_step = time.perf_counter(), True
            yield
            self._settle("")
            self.readings.total += time.perf_counter() - start
            self.in_step = False

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time goes to the outermost phase. A phase between steps counts as part of the next."""
        start, outermost = time.perf_counter(), not self.phases
        if outermost:
            self._settle("")
            reset_peak_memory(self.mesh.device)
        self.phases.append(name)
        try:
            self.mesh.heartbeat.enter(name)
            with record_function(name) if self.profiling else nullcontext():
                yield
                if outermost:
                    self._settle(name)
        finally:  # an interrupted validation is part of a step that goes on
            self.phases.pop()
            if outermost:
                self.readings.peaks[name] = max(self.readings.peaks[name], peak_memory(self.mesh.device))
                seconds = time.perf_counter() - start
                self.readings.seconds[name] += seconds
                self.readings.total += 0 if self.in_step else seconds
        if not outermost:
            self.mesh.heartbeat.enter(self.phases[-1])

    def count(self, name: str, amount: float) -> None:
        """Adds to a metric that is reported as the largest of the ranks' sums."""
        self.readings.counts[name] += amount

    def metrics(self, batch: Batch, models: Collection[ShardedModel]) -> dict[str, float]:
        """Reports and resets. Collective."""
        received = sum(self.mesh.traffic.bytes.values())
        self.count("perf/communication_bytes", received - self.received)
        if (retries := allocator_retries(self.mesh.device)) is not None:
            self.count("perf/allocator_retries", retries - self.retries)
            self.retries = retries
        for model in models:
            self.readings.flops[model.role], model.flop_counter.flops = model.flop_counter.flops, 0.0
        ranks = self.mesh.all_gather_object(self.readings)
        self.readings, self.received = Readings(), received

        step = fmean(rank.total for rank in ranks)
        phases = _combine([rank.seconds for rank in ranks], fmean)
        peaks = _combine([rank.peaks for rank in ranks], max)
        kinds = _combine([rank.kinds for rank in ranks], fmean)
        # A phase's slowest rank waits for nobody, so the others' extra time in collectives is waiting.
        waits = _combine([rank.collectives for rank in ranks], lambda seconds: fmean(seconds) - min(seconds))
        tokens = sum(len(sample.prompt.ids) + len(sample.ids) for sample in batch.samples)
        metrics = {
            "timing_s/step": step,
            **{f"timing_s/{name}": seconds for name, seconds in phases.items()},
            "perf/time_per_step": step,
            "perf/total_num_tokens": tokens,
            "perf/throughput": tokens / step / len(ranks),
            "perf/communication_share": sum(kinds.values()) / step,
            "perf/wait_share": sum(waits.values()) / step,
            "perf/wait_s": sum(waits.values()),
            "perf/slowest_all_gather_s": max(rank.slowest_all_gather for rank in ranks),
            "perf/max_memory_allocated_gb": max(peaks.values(), default=0) / 2**30,
            **{f"perf/peak_memory_gb/{name}": peak / 2**30 for name, peak in peaks.items()},
            **_combine([rank.counts for rank in ranks], max),
        }
        flops = _combine([rank.flops for rank in ranks], fmean)
        for role, names in ROLE_PHASES.items():
            if flops.get(role) and (seconds := sum(phases.get(name, 0) for name in names)):
                metrics[f"perf/mfu/{role}"] = flops[role] / seconds / self.peak_flops
        self.adviser.review(step, kinds, waits, all(model.resources.keep_gathered for model in models))
        self.adviser.review_retries(metrics.get("perf/allocator_retries", 0))
        return metrics

    def _settle(self, phase: str) -> None:
        """Waits for the device, then charges the collectives so far to this phase, if it is of a step."""
        synchronize(self.mesh.device)
        kinds, slowest = self.mesh.traffic.drain()
        if phase or self.in_step:
            self.readings.slowest_all_gather = max(self.readings.slowest_all_gather, slowest)
            for kind, seconds in kinds.items():
                self.readings.kinds[kind] += seconds
                self.readings.collectives[phase] += seconds

    def _profile(self, step: int) -> AbstractContextManager[Any]:
        output = self.config.output
        self.profiling = step in output.profile_steps and self.mesh.rank in output.profile_ranks
        if not self.profiling:
            return nullcontext()
        path = Path(output.dir) / "profiles" / f"step-{step:06d}-rank-{self.mesh.rank}.json.gz"

        def save(profiler: profile) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(path))
            log.info(f"Wrote a profiler trace to {path}")

        return profile(on_trace_ready=save)


def peak_flops(mesh: Mesh, dtype: torch.dtype) -> float:
    """The divisor of MFU: the data sheet's figure, or else the best rate of a few matrix products."""
    if dtype == torch.bfloat16 and (gpu := identify(device_name(mesh.device))):
        return gpu.peak_flops
    size = 4096 if mesh.kind.fast_path else 512
    matrix = torch.ones(size, size, device=mesh.device, dtype=dtype)
    seconds = timeit.repeat(lambda: linear(matrix, matrix)[0, 0].item(), number=1, repeat=5)
    return 2 * size**3 / min(seconds)


def _combine(ranks: list[dict[str, float]], how: Any) -> dict[str, float]:
    names = dict.fromkeys(name for rank in ranks for name in rank)
    return {name: how([rank.get(name, 0.0) for rank in ranks]) for name in names}
