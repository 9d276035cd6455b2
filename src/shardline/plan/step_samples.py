"""Builds synthetic samples of a step for the speed plan, from what the user expects of the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardline.config.schema import Config
from shardline.data.sequences import TokenSequence
from shardline.errors import UserError
from shardline.plan.activations import GroupShape
from shardline.plan.speed import synthetic_samples

DEFAULT_SPREAD = 0.7
BISECTION_STEPS = 50


@dataclass(frozen=True)
class Expectations:
    """What a config cannot tell about a step. By default, responses have full length and nothing waits."""

    mean_response: int | None = None  # tokens
    response_spread: float | None = None  # the standard deviation of the logarithm of a response's length
    tool_seconds: float = 0.0  # for which the engines wait for tools and reward functions in each step

    @property
    def spread(self) -> float:
        return DEFAULT_SPREAD if self.response_spread is None else self.response_spread


class StepSamples(NamedTuple):
    sampled: list[TokenSequence]
    trained: list[TokenSequence]  # Dynamic sampling keeps only some.


def step_samples(config: Config, group: GroupShape, expectations: Expectations) -> StepSamples:
    """Returns the sequences that a step samples, and those among them that it trains on.

    With dynamic sampling, one round of `algorithm.filter_prompts` is assumed to fill the step.
    """
    num_groups = config.train.prompts_per_step
    if config.algorithm.filter_groups and config.algorithm.filter_prompts:
        num_groups = max(num_groups, config.algorithm.filter_prompts)
    sampled = synthetic_samples(group.prompt_tokens, response_lengths(group, num_groups, expectations))
    return StepSamples(sampled, sampled[: config.train.prompts_per_step * group.samples_per_prompt])


def response_lengths(
    group: GroupShape, num_groups: int, expectations: Expectations
) -> Sequence[Sequence[int]]:
    """Returns the lengths of each group's responses.

    They are log-normal, differ between prompts as much as within a group, and are cut off at the limit.
    """
    limit = group.response_tokens
    mean = expectations.mean_response
    if mean is None:
        return [[limit] * group.samples_per_prompt] * num_groups
    if mean > limit:
        raise UserError(f"--mean-response is {mean}, but a response of this run has at most {limit} tokens.")

    generator = np.random.default_rng(0)
    by_prompt = generator.normal(size=(num_groups, 1))
    by_response = generator.normal(size=(num_groups, group.samples_per_prompt))
    relative_lengths = np.exp(expectations.spread * (by_prompt + by_response) / np.sqrt(2))

    # Cutting off lowers the mean, so search for the scale at which the cut lengths have it.
    low = 0.0
    high = limit / relative_lengths.min()
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        if (middle * relative_lengths).clip(1, limit).mean() < mean:
            low = middle
        else:
            high = middle
    return (high * relative_lengths).clip(1, limit).round().astype(int).tolist()
