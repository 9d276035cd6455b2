"""Predicts how far `rollout.carry_over` shortens the wait for a step's longest response."""

from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

import numpy as np

from shardline.config.inflight import num_extra_groups

# A group that has waited this long is overdue. This mirrors `MAX_CARRIES` in `rollout/partial_rollout.py`.
MAX_WAITED_STEPS = 2
SETTLING_STEPS = 4  # The first steps start with nothing in flight, and are not counted.
COUNTED_STEPS = 24


class _Group(NamedTuple):
    remaining_tokens: int  # of its longest response
    waited_steps: int = 0


def mean_longest_response(group_lengths: Sequence[int], carry_over: float) -> float:
    """Returns the most tokens that a step samples for one response, averaged over simulated steps.

    `group_lengths` has the length of the longest response in each of a step's groups.
    """
    num_groups = len(group_lengths)
    num_in_flight = num_groups + num_extra_groups(num_groups, carry_over)
    if num_in_flight == num_groups:
        return max(group_lengths)

    generator = np.random.default_rng(0)
    groups: list[_Group] = []
    longest_by_step = []
    for _ in range(SETTLING_STEPS + COUNTED_STEPS):
        new_lengths = generator.choice(group_lengths, num_in_flight - len(groups))
        groups += [_Group(int(length)) for length in new_lengths]
        # The step waits for `num_groups` groups: the overdue ones first, and then those that end soonest.
        groups.sort(key=lambda group: (group.waited_steps < MAX_WAITED_STEPS, group.remaining_tokens))
        longest = max(group.remaining_tokens for group in groups[:num_groups])
        longest_by_step.append(longest)
        # The other groups have advanced by as many tokens, and are carried over.
        groups = [
            _Group(max(0, group.remaining_tokens - longest), group.waited_steps + 1)
            for group in groups[num_groups:]
        ]
    return mean(longest_by_step[SETTLING_STEPS:])
