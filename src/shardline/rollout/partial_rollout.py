"""Partial rollouts (`rollout.carry_over`): decides where a round ends, by tokens and never by the clock.

A round starts more groups than the step needs. It trains on the groups that finish first, and carries the
others over to the next round. To make that choice independent of the layout and of timing, "first" is
measured in tokens. The *cost* of a group is the number of tokens that its longest episode needs in this
round to finish. The round selects the groups that are *overdue* (carried over too often) and fills up with
the cheapest others. The *budget* is the highest cost among the selected groups. The result is as if all
episodes had run in lockstep, one token at a time, and had stopped at the budget.

For example, a step needs two of these three groups:

    group   tokens that its episodes need   cost   outcome
    A       3 and 5                         5      selected
    B       2 and 9                         9      selected, so the budget is 9
    C       4 and 30                        30     carried over, with 4 and 9 tokens

The episodes do not really run in lockstep, and the budget is known only at the end. `TokenBudget` keeps two
bounds on it, which meet when the round ends. Suppose that A has finished, B has got to 6 tokens and C to 12:

- The *lower bound* is the budget if every group finished right now. Here it is 6, the second smallest of
  5, 6 and 12. An episode may act on a finished turn (call its tools, or end) only within this bound,
  because a tool call cannot be undone.
- The *upper bound* is the budget if no further group ever finished. Here it is infinite, and it falls to 9
  when B finishes. Generation stops at this bound. Tokens can be undone, so C's last 3 are simply dropped.

A group may be spread over several engines, which exchange their counts through the store. Outdated counts
only make the bounds looser, so they can delay a round but never change its result.
"""

import heapq
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.rollout.store import RoundStore

MAX_CARRIES = 2  # A group that has been carried over this many times is overdue.
SYNC_INTERVAL_SECONDS = 0.03  # While an engine is decoding, it uses the store at most this often.

# A progress table has the shape [2, groups], and describes the episodes on one engine.
Progress = NDArray[np.int32]
TOKENS = 0  # This row has the highest number of new tokens among a group's episodes.
FINISHED = 1  # This row has the number of a group's episodes that have finished.
ABORTED = -1  # An engine that fails publishes a table that is filled with this value.


class Selection(NamedTuple):
    """The outcome of a round."""

    groups: set[int]  # The indices of the groups to train on.
    budget: int  # The episodes of the other groups keep at most this many new tokens.


class TokenBudget:
    """Tracks the bounds on a round's budget, as one engine sees them.

    Both bounds are updated incrementally, so an update does not get slower with the size of the round.
    In a round that selects all its groups, nothing is limited and nothing is tracked.
    """

    def __init__(
        self, overdue: Sequence[bool], num_selected: int, group_size: int, store: RoundStore
    ) -> None:
        num_groups = len(overdue)
        self.is_partial = num_selected < num_groups
        self.progress: Progress = np.zeros((2, num_groups), np.int32)
        self.other_engine_failed = False

        self._overdue = overdue
        self._num_selected = num_selected
        self._group_size = group_size
        self._store = store
        self._uses_store = self.is_partial and store.num_engines > 1
        self._has_unpublished_progress = True
        self._last_sync = -math.inf
        self._finished_elsewhere = np.zeros(num_groups, np.int32)

        num_overdue = sum(overdue)
        num_open_places = num_selected - num_overdue
        self._costs = [0] * num_groups  # The tokens so far, on any engine. Final once a group has finished.
        self._highest_overdue_cost = 0
        self._num_unfinished_overdue = num_overdue
        self._costs_so_far = _KthSmallestCounter(num_open_places, num_groups - num_overdue)
        self._final_costs = _KthSmallestValue(num_open_places)

    def lower_bound(self) -> float:
        if not self.is_partial:
            return math.inf
        return max(self._highest_overdue_cost, self._costs_so_far.value)

    def upper_bound(self) -> float:
        if not self.is_partial or self._num_unfinished_overdue:
            return math.inf
        return max(self._highest_overdue_cost, self._final_costs.value)

    def may_act(self, group: int, new_tokens: int) -> bool:
        """Returns whether an episode with this many new tokens is certain to be within the budget."""
        return self._overdue[group] or new_tokens <= self.lower_bound()

    def may_generate(self, new_tokens: int) -> bool:
        """Returns whether an episode's next token can still be within the budget."""
        return new_tokens < self.upper_bound()

    def record_tokens(self, group: int, new_tokens: int) -> None:
        """Notes how many tokens an episode on this engine has generated in this round."""
        if self.is_partial and new_tokens > self.progress[TOKENS, group]:
            self.progress[TOKENS, group] = new_tokens
            self._has_unpublished_progress = True
            self._raise_cost(group, new_tokens)

    def record_finished(self, group: int) -> None:
        """Notes that an episode on this engine has finished."""
        if self.is_partial:
            self.progress[FINISHED, group] += 1
            self._has_unpublished_progress = True
            self._check_if_group_finished(group)

    def sync(self, decoding: bool) -> None:
        """Exchanges progress with the other engines.

        An engine that is decoding will call again soon, so it skips most exchanges. An idle engine may
        be about to block or to leave the round, and the others must not be left with its old counts.
        """
        if not self._uses_store:
            return
        if decoding and time.monotonic() < self._last_sync + SYNC_INTERVAL_SECONDS:
            return
        if self._has_unpublished_progress:
            self._store.publish(self.progress)
            self._has_unpublished_progress = False
        tables = self._store.read_others()
        self._last_sync = time.monotonic()
        if tables:
            self._merge(np.stack(tables).reshape(len(tables), *self.progress.shape))

    def abort(self) -> None:
        """Tells the other engines to stop, because they would wait for this engine's counts for ever."""
        if self._uses_store:
            self._store.publish(np.full_like(self.progress, ABORTED))
        elif not self.is_partial:
            self._store.empty_queues()

    def select(self, tables: Sequence[Progress]) -> Selection:
        """Returns the round's outcome from the final progress of all ranks. Ties go to the earlier group."""
        num_groups = len(self._overdue)
        if not self.is_partial:
            return Selection(set(range(num_groups)), budget=0)
        stacked = np.stack(tables)  # [ranks, 2, groups]
        finished = stacked[:, FINISHED].sum(axis=0) == self._group_size
        costs = np.where(finished, stacked[:, TOKENS].max(axis=0), math.inf)
        ranking = sorted(range(num_groups), key=lambda group: (not self._overdue[group], costs[group], group))
        selected = ranking[: self._num_selected]
        return Selection(set(selected), budget=int(costs[selected].max()))

    def _merge(self, tables: NDArray[np.int32]) -> None:
        """Applies what has changed in the other engines' tables, which are [engines - 1, 2, groups]."""
        if (tables == ABORTED).any():
            self.other_engine_failed = True
            return
        tokens = tables[:, TOKENS].max(axis=0)
        for group in np.flatnonzero(tokens > self._costs).tolist():
            self._raise_cost(group, int(tokens[group]))
        finished = tables[:, FINISHED].sum(axis=0)
        for group in np.flatnonzero(finished > self._finished_elsewhere).tolist():
            self._finished_elsewhere[group] = finished[group]
            self._check_if_group_finished(group)

    def _raise_cost(self, group: int, cost: int) -> None:
        previous_cost = self._costs[group]
        if cost <= previous_cost:
            return
        self._costs[group] = cost
        if self._overdue[group]:
            self._highest_overdue_cost = max(self._highest_overdue_cost, cost)
        else:
            self._costs_so_far.increase(previous_cost, cost)

    def _check_if_group_finished(self, group: int) -> None:
        if self.progress[FINISHED, group] + self._finished_elsewhere[group] < self._group_size:
            return
        if self._overdue[group]:
            self._num_unfinished_overdue -= 1
        else:
            self._final_costs.add(self._costs[group])


class _KthSmallestCounter:
    """Tracks the k-th smallest of some counters that start at 0 and only increase. For k = 0 it is 0."""

    def __init__(self, k: int, num_counters: int) -> None:
        self.value = 0
        self._k = k
        self._histogram = Counter({0: num_counters})
        self._num_up_to_value = num_counters

    def increase(self, old: int, new: int) -> None:
        self._histogram[old] -= 1
        self._histogram[new] += 1
        if old <= self.value < new:
            self._num_up_to_value -= 1
        while self._num_up_to_value < self._k:
            self.value += 1
            self._num_up_to_value += self._histogram[self.value]


class _KthSmallestValue:
    """Tracks the k-th smallest of the values added so far. It is infinite until there are k of them."""

    def __init__(self, k: int) -> None:
        self.value: float = math.inf if k else 0
        self._k = k
        self._negated_smallest: list[int] = []  # heapq has only a min-heap, and the largest must be on top.

    def add(self, value: int) -> None:
        heapq.heappush(self._negated_smallest, -value)
        if len(self._negated_smallest) > self._k:
            heapq.heappop(self._negated_smallest)
        if self._k and len(self._negated_smallest) == self._k:
            self.value = -self._negated_smallest[0]
