"""Compares the ways to place a run on its ranks: colocated, or split by `rollout.ranks`.

A colocated step samples and then trains, on all ranks. A split step sends the weights to the sampling ranks,
and then lasts as long as its slower side. Every placement keeps the run's parallel sizes.
"""

from dataclasses import replace
from typing import NamedTuple

from shardline.config.layout import why_invalid
from shardline.config.resources import Resources
from shardline.config.schema import Config
from shardline.config.sides import num_sampling_ranks, num_training_ranks
from shardline.plan.anatomy import ModelSizes
from shardline.plan.estimate import MemoryEstimate, peak
from shardline.plan.fitting import MAX_FRACTION, choose
from shardline.plan.gpus import TRANSFER_EFFICIENCY, Gpu
from shardline.plan.sides import SamplerEstimate, TrainerEstimate
from shardline.plan.speed import Speed, Time
from shardline.plan.step_samples import StepSamples
from shardline.runtime.device import DeviceKind

NETWORK_RATE = TRANSFER_EFFICIENCY * 50e9  # bytes/s between the sides, with 400 Gb/s for each GPU
NUM_SHARES = 8  # The splits that are tried give the sampling ranks about 1/8, 2/8 and so on of the ranks.
RANKS_PER_NODE = 8
# A split is recommended only if it is this many times as fast as the colocated run. A smaller gain is within
# the plan's error, and is not worth the off-policy samples of `rollout.lag`.
MIN_GAIN = 1.1
SAMPLING_PHASES = ("gen", "tools", "reward")
TRANSFER_PHASE = "update_weights"


class Side(NamedTuple):
    """Ranks that do the same work, and the memory settings that were fitted to them."""

    estimate: MemoryEstimate
    resources: Resources

    @property
    def peak_bytes(self) -> float:
        return peak(self.estimate.phases(self.resources))


class StepTime(NamedTuple):
    phases: dict[str, Time]
    overlaps: bool  # whether sampling and training run at the same time

    @property
    def sampling_seconds(self) -> float:
        return sum(time.seconds for name, time in self.phases.items() if name in SAMPLING_PHASES)

    @property
    def training_seconds(self) -> float:
        others = (*SAMPLING_PHASES, TRANSFER_PHASE)
        return sum(time.seconds for name, time in self.phases.items() if name not in others)

    @property
    def seconds(self) -> float:
        transfer_seconds = self.phases.get(TRANSFER_PHASE, Time()).seconds
        if self.overlaps:
            return transfer_seconds + max(self.sampling_seconds, self.training_seconds)
        return transfer_seconds + self.sampling_seconds + self.training_seconds


class Placement:
    """A run on `ranks` ranks. It has one side, or with `rollout.ranks` the trainers and the samplers."""

    def __init__(
        self, config: Config, models: dict[str, ModelSizes], ranks: int, device_bytes: float, kind: DeviceKind
    ) -> None:
        self.config = config
        self.models = models
        self.ranks = ranks
        self.device_bytes = device_bytes
        self.kind = kind

        estimates: list[MemoryEstimate]
        if config.rollout.ranks:
            estimates = [
                TrainerEstimate(config, models, ranks - config.rollout.ranks, device_bytes, kind),
                SamplerEstimate(config, models, config.rollout.ranks, device_bytes, kind),
            ]
        else:
            estimates = [MemoryEstimate(config, models, ranks, device_bytes, kind)]
        self.sides = [Side(estimate, choose(estimate)) for estimate in estimates]

    def step_time(self, gpu: Gpu, samples: StepSamples, tool_seconds: float) -> StepTime:
        phases = {}
        rollout = self.config.rollout
        if rollout.ranks:
            # One copy of the actor crosses, at the speed of the side that has fewer links.
            model_bytes = self.sides[-1].estimate.resharded_bytes
            num_links = min(side.estimate.ranks for side in self.sides)
            phases[TRANSFER_PHASE] = Time(model_bytes / num_links / NETWORK_RATE)
        if tool_seconds:
            phases["tools"] = Time(tool_seconds)
        for side in reversed(self.sides):
            phases |= Speed(side.estimate, side.resources, gpu).phases(samples.trained, samples.sampled)
        return StepTime(phases, overlaps=bool(rollout.ranks and rollout.lag))

    def with_sampling_ranks(self, sampling_ranks: int) -> "Placement":
        """Returns the same run with another `rollout.ranks`, and with the lag that a split needs."""
        lag = max(self.config.rollout.lag, 1 if sampling_ranks else 0)
        config = replace(self.config, rollout=replace(self.config.rollout, ranks=sampling_ranks, lag=lag))
        return Placement(config, self.models, self.ranks, self.device_bytes, self.kind)


class Candidate(NamedTuple):
    sampling_ranks: int  # 0 if it is colocated
    peak_bytes: float  # on the fuller side
    step: StepTime | None  # None if it does not fit


def compare(run: Placement, gpu: Gpu, samples: StepSamples, tool_seconds: float) -> list[Candidate]:
    """Predicts the colocated run and a range of splits, as far as the parallel sizes allow them."""
    candidates = []
    for sampling_ranks in _sampling_ranks_to_try(run.config, run.ranks):
        placement = run.with_sampling_ranks(sampling_ranks)
        peak_bytes = max(side.peak_bytes for side in placement.sides)
        fits = peak_bytes <= MAX_FRACTION * run.device_bytes
        step = placement.step_time(gpu, samples, tool_seconds) if fits else None
        candidates.append(Candidate(sampling_ranks, peak_bytes, step))
    return candidates


def recommend(step_seconds: dict[int, float]) -> int | None:
    """Returns the best `rollout.ranks`, or None if none fits.

    `step_seconds` maps each value of `rollout.ranks` that fits in memory to its predicted step time.
    """
    if not step_seconds:
        return None
    fastest = min(step_seconds, key=lambda sampling_ranks: step_seconds[sampling_ranks])
    if 0 in step_seconds and step_seconds[0] < MIN_GAIN * step_seconds[fastest]:
        return 0
    return fastest


def _sampling_ranks_to_try(config: Config, ranks: int) -> list[int]:
    """Returns the valid values of `rollout.ranks` among 0, the run's own, and those nearest to each share."""
    possible = [count for count in range(ranks) if _suits_layout(config, ranks, count)]
    splits = [count for count in possible if count]
    chosen = {count for count in possible if count in (0, config.rollout.ranks)}
    if splits:
        for share in range(1, NUM_SHARES):
            distances = {count: abs(count - ranks * share / NUM_SHARES) for count in splits}
            chosen.add(min(splits, key=distances.__getitem__))
    return sorted(chosen)


def _suits_layout(config: Config, ranks: int, sampling_ranks: int) -> bool:
    """Whether the engines' and the trainers' parallel sizes allow this value of `rollout.ranks`."""
    rollout = replace(config.rollout, ranks=sampling_ranks)
    training_ranks = num_training_ranks(rollout, ranks)
    if num_sampling_ranks(rollout, ranks) % rollout.tensor_parallel:
        return False
    if ranks > RANKS_PER_NODE and training_ranks % min(rollout.tensor_parallel, RANKS_PER_NODE):
        return False  # The engines would lie unevenly across nodes.
    return why_invalid(config.parallel, training_ranks) is None
