"""Measures the time, memory and communication of each step, phase by phase.

    with timer.step(1):
        with timer.phase("gen"):
            ...
        with timer.phase("update_actor"):
            ...
    timer.metrics(batch, models)  # {"timing_s/step": ..., "timing_s/gen": ..., "perf/throughput": ...}

Each rank measures on its own, and `metrics` combines the ranks. The timer waits for the device only at the
boundaries of steps and outermost phases.
"""

import logging
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch.profiler import profile, record_function

from shardline.config.schema import Config
from shardline.data.batch import Batch, total_tokens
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

GIB = 2**30
NO_PHASE = ""  # The time of a step that is outside all its phases.
# A model's MFU is measured over these phases.
PHASES_BY_ROLE = {"actor": ("old_log_prob", "update_actor"), "critic": ("values", "update_critic")}


def _zeros() -> dict[str, float]:
    return defaultdict(float)


@dataclass
class RankMeasurements:
    """What one rank has measured since the last call of `PhaseTimer.metrics`."""

    step_seconds: float = 0.0  # This includes phases that ran between steps.
    slowest_all_gather: float = 0.0  # In seconds.
    phase_seconds: dict[str, float] = field(default_factory=_zeros)  # By phase.
    peak_bytes: dict[str, float] = field(default_factory=_zeros)  # By phase.
    communication_by_phase: dict[str, float] = field(default_factory=_zeros)  # Seconds in collectives.
    communication_by_collective: dict[str, float] = field(default_factory=_zeros)  # The same seconds.
    counters: dict[str, float] = field(default_factory=_zeros)  # By metric name.
    flops: dict[str, float] = field(default_factory=dict)  # By the model's role.


class PhaseUsage(NamedTuple):
    seconds: dict[str, float]  # By phase, as the mean over the ranks.
    peak_bytes: float  # On the fullest rank.
    reshard_bytes: float  # The most that any rank has received.


class PhaseTimer:
    """Produces the `timing_s/` and `perf/` metrics, and profiles the steps of `output.profile_steps`."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.output = config.output
        self.mesh = mesh
        self.job_ranks = mesh.size + config.rollout.ranks  # Throughput counts the ranks that only sample too.
        self.adviser = Adviser(config.parallel, mesh.weights["shard"].size())
        self.peak_flops = peak_flops(mesh, mesh.device_kind.compute_dtype(config.model.dtype))

        self._measurements = RankMeasurements()
        self._open_phases: list[str] = []  # The outermost comes first.
        self._in_step = False
        self._profiling = False
        # The mesh and the allocator count from the start, so a step's share is the growth of their totals.
        self._reported_bytes = sum(mesh.traffic.bytes.values())
        self._reported_retries = 0

        if max(self.output.profile_ranks, default=0) >= mesh.size:
            log.warning(
                f"output.profile_ranks names a rank that does not exist. The last rank is {mesh.size - 1}."
            )

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        """Times one step, and profiles it if the config asks for that."""
        self._collect_communication(NO_PHASE)
        with self._profiler(step):
            start = time.perf_counter()
            self._in_step = True
            yield
            self._collect_communication(NO_PHASE)
            self._measurements.step_seconds += time.perf_counter() - start
            self._in_step = False

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times one phase.

        If phases are nested, all time goes to the outermost. A phase that runs between two steps counts as
        part of the later step.
        """
        start = time.perf_counter()
        is_outermost = not self._open_phases
        if is_outermost:
            self._collect_communication(NO_PHASE)
            reset_peak_memory(self.mesh.device)
        self._open_phases.append(name)
        try:
            self.mesh.heartbeat.enter_phase(name)
            with record_function(name) if self._profiling else nullcontext():
                yield
                if is_outermost:
                    self._collect_communication(name)
        finally:  # A step continues after its validation was interrupted, so that time must count too.
            self._open_phases.pop()
            if is_outermost:
                self._record_phase(name, start)
        if not is_outermost:
            self.mesh.heartbeat.enter_phase(self._open_phases[-1])

    def count(self, name: str, amount: float) -> None:
        """Adds to this rank's counter. The metric `name` is the largest counter of any rank."""
        self._measurements.counters[name] += amount

    def metrics(self, batch: Batch, models: Collection[ShardedModel]) -> dict[str, float]:
        """Returns the metrics since the last call, and resets them. All ranks must call this together."""
        ranks = self._gather_and_reset(models)
        step_seconds = fmean(rank.step_seconds for rank in ranks)
        phase_seconds = _reduce([rank.phase_seconds for rank in ranks], fmean)
        peak_bytes = _reduce([rank.peak_bytes for rank in ranks], max)
        communication = _reduce([rank.communication_by_collective for rank in ranks], fmean)
        waits = _reduce([rank.communication_by_phase for rank in ranks], _mean_wait)
        tokens = total_tokens(batch)

        metrics = {"timing_s/step": step_seconds}
        for name, seconds in phase_seconds.items():
            metrics.setdefault(f"timing_s/{name}", seconds)  # A user's phase may be named "step".
        metrics |= {
            "perf/time_per_step": step_seconds,
            "perf/total_num_tokens": tokens,
            "perf/throughput": tokens / step_seconds / self.job_ranks,
            "perf/communication_share": sum(communication.values()) / step_seconds,
            "perf/wait_share": sum(waits.values()) / step_seconds,
            "perf/wait_s": sum(waits.values()),
            "perf/slowest_all_gather_s": max(rank.slowest_all_gather for rank in ranks),
            "perf/max_memory_allocated_gb": max(peak_bytes.values(), default=0) / GIB,
        }
        metrics |= {f"perf/peak_memory_gb/{name}": peak / GIB for name, peak in peak_bytes.items()}
        metrics |= _reduce([rank.counters for rank in ranks], max)
        metrics |= self._mfu(_reduce([rank.flops for rank in ranks], fmean), phase_seconds)

        keep_gathered = all(model.resources.keep_gathered for model in models)
        self.adviser.review(step_seconds, communication, waits, keep_gathered)
        self.adviser.review_retries(metrics.get("perf/allocator_retries", 0))
        return metrics

    def phase_usage(self) -> PhaseUsage:
        """Like `metrics`, for ranks that only sample, and so have phases but no steps."""
        ranks = self._gather_and_reset(models=[])
        return PhaseUsage(
            seconds=_reduce([rank.phase_seconds for rank in ranks], fmean),
            peak_bytes=max(max(rank.peak_bytes.values(), default=0) for rank in ranks),
            reshard_bytes=max(rank.counters.get("perf/reshard_bytes", 0) for rank in ranks),
        )

    def _gather_and_reset(self, models: Collection[ShardedModel]) -> list[RankMeasurements]:
        received_bytes = sum(self.mesh.traffic.bytes.values())
        self.count("perf/communication_bytes", received_bytes - self._reported_bytes)
        self._reported_bytes = received_bytes

        retries = allocator_retries(self.mesh.device)
        if retries is not None:
            self.count("perf/allocator_retries", retries - self._reported_retries)
            self._reported_retries = retries

        for model in models:
            self._measurements.flops[model.role] = model.flop_counter.flops
            model.flop_counter.flops = 0.0

        ranks = self.mesh.all_gather_object(self._measurements)
        self._measurements = RankMeasurements()
        return ranks

    def _mfu(self, flops: dict[str, float], phase_seconds: dict[str, float]) -> dict[str, float]:
        """Returns the model FLOPs utilization of each trained model that ran in this step."""
        metrics = {}
        for role, phases in PHASES_BY_ROLE.items():
            seconds = sum(phase_seconds.get(name, 0) for name in phases)
            if flops.get(role) and seconds:
                metrics[f"perf/mfu/{role}"] = flops[role] / seconds / self.peak_flops
        return metrics

    def _record_phase(self, name: str, start: float) -> None:
        measurements = self._measurements
        measurements.peak_bytes[name] = max(measurements.peak_bytes[name], peak_memory(self.mesh.device))
        seconds = time.perf_counter() - start
        measurements.phase_seconds[name] += seconds
        if not self._in_step:
            measurements.step_seconds += seconds

    def _collect_communication(self, phase: str) -> None:
        """Waits for the device, and assigns the collectives since the last call to `phase`.

        Collectives that belong to neither a step nor a phase are discarded.
        """
        synchronize(self.mesh.device)
        seconds_by_collective, slowest_all_gather = self.mesh.traffic.drain()
        if phase == NO_PHASE and not self._in_step:
            return
        measurements = self._measurements
        measurements.slowest_all_gather = max(measurements.slowest_all_gather, slowest_all_gather)
        for collective, seconds in seconds_by_collective.items():
            measurements.communication_by_collective[collective] += seconds
            measurements.communication_by_phase[phase] += seconds

    def _profiler(self, step: int) -> AbstractContextManager[Any]:
        self._profiling = step in self.output.profile_steps and self.mesh.rank in self.output.profile_ranks
        if not self._profiling:
            return nullcontext()
        path = Path(self.output.dir) / "profiles" / f"step-{step:06d}-rank-{self.mesh.rank}.json.gz"

        def save_trace(profiler: profile) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(path))
            log.info(f"Wrote a profiler trace to {path}")

        return profile(on_trace_ready=save_trace)


def peak_flops(mesh: Mesh, dtype: torch.dtype) -> float:
    """Returns the device's peak FLOP/s: from its data sheet if known, or else from a few matrix products."""
    if dtype == torch.bfloat16:
        gpu = identify(device_name(mesh.device))
        if gpu:
            return gpu.peak_flops
    size = 4096 if mesh.device_kind.fast_path else 512
    matrix = torch.ones(size, size, device=mesh.device, dtype=dtype)
    # Reading an element waits for the device.
    durations = timeit.repeat(lambda: linear(matrix, matrix)[0, 0].item(), number=1, repeat=5)
    return 2 * size**3 / min(durations)


def _mean_wait(communication_seconds: list[float]) -> float:
    """Estimates how long the average rank waited in a phase, from each rank's time in collectives.

    The slowest rank waits for no other, so the smallest time is pure transfer, and the excess is waiting.
    """
    return fmean(communication_seconds) - min(communication_seconds)


def _reduce(ranks: list[dict[str, float]], operation: Callable[[list[float]], float]) -> dict[str, float]:
    """Combines the ranks' values name by name. A rank that lacks a name contributes 0."""
    names = dict.fromkeys(name for rank in ranks for name in rank)
    return {name: operation([rank.get(name, 0.0) for rank in ranks]) for name in names}
