"""Computes the metrics of a validation for each data source, under verl's names.

A name has the form `val-core/<source>/<key>/mean@<n>`, where n is the number of responses to each prompt.
`val-core` holds the main result (`acc`, or else `reward`) and its pass@k. `val-aux` holds all other numbers.
"""

from collections import defaultdict
from math import comb
from statistics import fmean

from shardline.data.batch import Batch
from shardline.reward.scorer import mean_extras, safe_mean
from shardline.training.standard_error import named_errors, standard_error

# A response passes if its accuracy, or else its score, is above this. That separates right from wrong for
# 0/1 and -1/+1 rewards alike, with or without a small format score.
PASS_THRESHOLD = 0.5


def validation_metrics(batch: Batch) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for source, source_batch in _by_source(batch).items():
        metrics |= _source_metrics(source, source_batch)
    return metrics


def validation_errors(batch: Batch) -> dict[str, float]:
    """Returns the standard error over prompts of each mean and each pass rate."""
    errors: dict[str, float | None] = {}
    for source, source_batch in _by_source(batch).items():
        scored = _ScoredSource(source, source_batch)
        for key, values in scored.columns.items():
            by_prompt = [[values[index] for index in members if index in values] for members in scored.groups]
            totals = [sum(prompt_values) for prompt_values in by_prompt]
            counts = [len(prompt_values) for prompt_values in by_prompt]
            errors[scored.mean_name(key)] = standard_error(totals, counts)
        for name, rates in scored.pass_rates().items():
            errors[name] = standard_error(rates)
    return named_errors(errors)


def _by_source(batch: Batch) -> dict[str, Batch]:
    indices_by_source = defaultdict(list)
    for index, sample in enumerate(batch.samples):
        indices_by_source[sample.prompt.source or "default"].append(index)
    return {source: batch.select(indices) for source, indices in indices_by_source.items()}


def _source_metrics(source: str, batch: Batch) -> dict[str, float]:
    assert batch.reward_extras is not None
    scored = _ScoredSource(source, batch)
    metrics = {f"val-aux/{source}/timeouts": mean_extras(batch.reward_extras)["timeouts"]}
    for key, values in scored.columns.items():
        metrics[scored.mean_name(key)] = safe_mean(list(values.values()))
    for name, rates in scored.pass_rates().items():
        metrics[name] = fmean(rates)
    return metrics


class _ScoredSource:
    """The numbers of one data source's samples.

    Attributes:
        columns: For each key, such as `acc`, the value of each sample that has one, by the sample's index.
        core_key: `acc` if the reward reports an accuracy, and otherwise `reward`.
    """

    def __init__(self, source: str, batch: Batch) -> None:
        assert batch.scores is not None and batch.reward_extras is not None
        self.source = source
        self.groups = batch.group_members()
        self.group_size = len(batch) // len(self.groups)

        self.columns: dict[str, dict[int, float]] = {}
        for rows in (batch.reward_extras, _separate_rewards(batch)):
            for index, row in enumerate(rows):
                for key, value in row.items():
                    if isinstance(value, float) and key != "timeouts":  # That name is taken by the count.
                        self.columns.setdefault(key, {})[index] = value
        self.columns["reward"] = dict(enumerate(batch.scores.tolist()))
        self.columns["response_length"] = dict(enumerate(batch.lengths.tolist()))

        self.core_key = "reward"
        if "acc" in self.columns:
            self.core_key = "acc"
            # A response without an accuracy, for example after a timeout, counts as wrong.
            reported = self.columns["acc"]
            self.columns["acc"] = {index: reported.get(index, 0.0) for index in range(len(batch))}

    def mean_name(self, key: str) -> str:
        section = "val-core" if key == self.core_key else "val-aux"
        return f"{section}/{self.source}/{key}/mean@{self.group_size}"

    def pass_rates(self) -> dict[str, list[float]]:
        """Returns each prompt's pass@k by the metric's name, for k = 1, 2, 4, ... and the group size."""
        values = self.columns[self.core_key]
        pass_counts = [sum(values[index] > PASS_THRESHOLD for index in members) for members in self.groups]
        powers_of_two = [2**exponent for exponent in range((self.group_size - 1).bit_length())]
        rates = {}
        for k in [*powers_of_two, self.group_size]:
            name = f"val-core/{self.source}/{self.core_key}/pass@{k}"
            rates[name] = [pass_at(k, self.group_size, num_passed) for num_passed in pass_counts]
        return rates


def _separate_rewards(batch: Batch) -> list[dict[str, float]]:
    """Returns each sample's rewards under their metric names, if the run has more than one reward."""
    return [
        {f"rewards/{name}": value for name, value in parts.items() if len(parts) > 1}
        for parts in batch.reward_parts or []
    ]


def pass_at(k: int, num_samples: int, num_passed: int) -> float:
    """Returns the probability that k samples, picked at random without replacement, include a pass."""
    return 1 - comb(num_samples - num_passed, k) / comb(num_samples, k)
