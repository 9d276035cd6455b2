"""Computes the metrics of a validation for each data source, under verl's names."""

from collections import defaultdict
from math import comb
from statistics import fmean

from shardline.data.batch import Batch
from shardline.reward.scorer import mean_extras

# This separates right from wrong for 0/1 and -1/+1 rewards alike, with or without a small format score.
PASS_THRESHOLD = 0.5


def validation_metrics(batch: Batch) -> dict[str, float]:
    indices_by_source = defaultdict(list)
    for index, sample in enumerate(batch.samples):
        indices_by_source[sample.prompt.source or "default"].append(index)
    metrics: dict[str, float] = {}
    for source, indices in indices_by_source.items():
        metrics |= _source_metrics(source, batch.select(indices))
    return metrics


def _source_metrics(source: str, batch: Batch) -> dict[str, float]:
    """The core metric is the accuracy if the reward reports one, and otherwise the reward itself."""
    assert batch.scores is not None and batch.reward_extras is not None
    means = mean_extras([*batch.reward_extras, *_separate_rewards(batch)])
    metrics = {f"val-aux/{source}/timeouts": means.pop("timeouts")}
    scores = batch.scores.tolist()
    means["reward"] = fmean(scores)
    means["response_length"] = batch.lengths.double().mean().item()

    core_name = "reward"
    core_values = scores
    if "acc" in means:
        core_name = "acc"
        core_values = [_accuracy(extras.get("acc")) for extras in batch.reward_extras]
        means["acc"] = fmean(core_values)

    groups = batch.group_members()
    group_size = len(batch) // len(groups)
    for name, mean in means.items():
        section = "val-core" if name == core_name else "val-aux"
        metrics[f"{section}/{source}/{name}/mean@{group_size}"] = mean
    for k, pass_rate in _pass_rates(core_values, groups, group_size).items():
        metrics[f"val-core/{source}/{core_name}/pass@{k}"] = pass_rate
    return metrics


def _separate_rewards(batch: Batch) -> list[dict[str, float]]:
    """Returns each sample's rewards under their metric names, if the run has more than one reward."""
    return [
        {f"rewards/{name}": value for name, value in parts.items()}
        for parts in batch.reward_parts or []
        if len(parts) > 1
    ]


def _accuracy(reported: object) -> float:
    """A response without an accuracy, for example after a timeout, counts as wrong."""
    return reported if isinstance(reported, float) else 0.0


def _pass_rates(values: list[float], groups: list[list[int]], group_size: int) -> dict[int, float]:
    """Returns the mean pass@k for k = 1, 2, 4 and so on, and for the group size itself."""
    passes_per_group = [sum(values[index] > PASS_THRESHOLD for index in members) for members in groups]
    powers_of_two = [2**exponent for exponent in range((group_size - 1).bit_length())]
    return {
        k: fmean(pass_at(k, group_size, num_passed) for num_passed in passes_per_group)
        for k in [*powers_of_two, group_size]
    }


def pass_at(k: int, num_samples: int, num_passed: int) -> float:
    """Returns the probability that k samples, picked at random without replacement, include a pass."""
    return 1 - comb(num_samples - num_passed, k) / comb(num_samples, k)
