"""`data.curriculum`: a prompt stream that mostly skips the prompts that the policy always or never solves.

A group is *uniform* if all its samples got the same score, and *varied* otherwise. A uniform group is
*solved* if it reached the highest score that the run has seen, and *failed* otherwise. A prompt's `Streak`
sums up its latest groups, and `RULES` says how many passes over the data include the prompt.

Success and failure are different evidence. Training keeps a solved prompt solved, so one solved group is
enough to set it aside. A failed group may be bad luck on a prompt that the policy solves now and then, and
such prompts have the most to teach. They are therefore skipped gradually, and never for long.

The curriculum only skips positions of the ordinary stream, so a position names the same prompt with it and
without it. Carried groups and queued batches, which are saved by position, therefore need no special care.
`lifecycle/curriculum.py` decides when the streaks change, and saves them.
"""

import zlib
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.config.schema import DataConfig
from shardline.data.prompts import PromptSet
from shardline.data.samples import Prompt
from shardline.data.stream import PromptStream, counts_before, entry_at, position_of


class Streak(IntEnum):
    """What a prompt's latest groups were. Checkpoints hold these numbers."""

    UNSEEN = 0
    VARIED = 1
    VARIED_THEN_FAILED = 2
    VARIED_THEN_FAILED_TWICE = 3
    VARIED_THEN_SOLVED = 4
    FAILED = 5
    FAILED_AGAIN = 6
    FAILED_OFTEN = 7
    SOLVED = 8


class Rule(NamedTuple):
    period: int  # The prompt is sampled in one of this many passes.
    if_failed: Streak  # Its streak after one more failed group.
    if_solved: Streak


# A varied group always leads to `Streak.VARIED`. Every period divides the longest one, so a prompt is sampled
# at least once in that many passes, however its streak changes.
RULES = {
    Streak.UNSEEN: Rule(1, Streak.FAILED, Streak.SOLVED),
    Streak.VARIED: Rule(1, Streak.VARIED_THEN_FAILED, Streak.VARIED_THEN_SOLVED),
    Streak.VARIED_THEN_FAILED: Rule(1, Streak.VARIED_THEN_FAILED_TWICE, Streak.VARIED_THEN_SOLVED),
    Streak.VARIED_THEN_FAILED_TWICE: Rule(1, Streak.FAILED, Streak.VARIED_THEN_SOLVED),
    Streak.VARIED_THEN_SOLVED: Rule(4, Streak.VARIED_THEN_FAILED, Streak.SOLVED),
    Streak.FAILED: Rule(2, Streak.FAILED_AGAIN, Streak.SOLVED),
    Streak.FAILED_AGAIN: Rule(4, Streak.FAILED_OFTEN, Streak.SOLVED),
    Streak.FAILED_OFTEN: Rule(8, Streak.FAILED_OFTEN, Streak.SOLVED),
    Streak.SOLVED: Rule(64, Streak.FAILED_AGAIN, Streak.SOLVED),
}


class GroupOutcome(NamedTuple):
    position: int  # Of the group's prompt in the stream.
    is_uniform: bool
    best_score: float  # Among the group's samples.


class StreakUpdate(NamedTuple):
    """New streaks for the prompts at `indices`. To restore a checkpoint, `indices` is `slice(None)`."""

    indices: NDArray[np.intp] | slice
    streaks: NDArray[np.uint8]
    best_score: float | None  # The new value of `CurriculumStream.best_score`.


class CurriculumStream(PromptStream):
    """A `PromptStream` that skips prompts according to their streaks.

    An *index* names a prompt, a *position* is a place in the ordinary stream, and an *entry* is an item of
    data.train. With `weights`, each entry skips prompts at its own pace, so the weights still hold. Some
    entries then run ahead of others, and `position` is one past the furthest position that has been taken.
    """

    def __init__(
        self, prompts: PromptSet, seed: int, shuffle: bool, weights: Sequence[float] | None = None
    ) -> None:
        super().__init__(prompts, seed, shuffle, weights)
        # These two are not part of `state_dict`, which sampling ranks send with their batches.
        self.streaks = np.full(len(prompts), Streak.UNSEEN, np.uint8)  # By index.
        self.best_score: float | None = None  # Of all the groups that the streaks take into account.
        # What group filtering has found since the streaks last changed. A step never sees the dropped groups.
        self.filter_outcomes: list[GroupOutcome] = []
        self._num_taken = 0  # Over all entries, without skipped prompts. It decides whose turn is next.
        self._num_visited = [0] * len(self._weights)  # By entry: the prompts that were taken or skipped.

    @property
    def epoch(self) -> int:
        return max(0, sum(self._num_visited) - 1) // self.num_rows

    def take(self, count: int) -> list[Prompt]:
        return [self.at(self._take_position()) for _ in range(count)]

    def _take_position(self) -> int:
        entry, _ = entry_at(self._num_taken, self._weights)
        visit = self._num_visited[entry]
        while self._is_skipped(entry, visit):
            visit += 1
        position = position_of(entry, visit, self._weights)
        self._num_taken += 1
        self._num_visited[entry] = visit + 1
        self.position = max(self.position, position + 1)
        return position

    def _is_skipped(self, entry: int, visit: int) -> bool:
        """`visit` counts the entry's prompts from 0, through all its passes."""
        index = self._index_in_entry(entry, visit)
        epoch = visit // len(self._indices_by_entry[entry])
        # Each prompt has its own offset. Otherwise all skipped prompts would return in the same pass.
        offset = zlib.crc32(f"{self.seed} {index}".encode())
        return (epoch + offset) % RULES[self._streak_of(index)].period != 0

    def _streak_of(self, index: int) -> Streak:
        return Streak(int(self.streaks[index]))

    def update_for(self, outcomes: Iterable[GroupOutcome]) -> StreakUpdate:
        """Returns the streaks that follow from the outcomes. Every rank's stream must then `apply` them."""
        outcomes = sorted(outcomes)
        scores = [outcome.best_score for outcome in outcomes]
        if self.best_score is not None:
            scores.append(self.best_score)
        best_score = max(scores, default=None)

        streaks: dict[int, Streak] = {}
        if best_score != self.best_score:  # The prompts that reached the old record were not solved.
            seemed_solved = np.isin(self.streaks, [Streak.SOLVED, Streak.VARIED_THEN_SOLVED])
            streaks = dict.fromkeys(np.flatnonzero(seemed_solved).tolist(), Streak.FAILED)
        for outcome in outcomes:
            index = self.index_at(outcome.position)
            rule = RULES[streaks.get(index, self._streak_of(index))]
            if not outcome.is_uniform:
                streaks[index] = Streak.VARIED
            elif outcome.best_score == best_score:
                streaks[index] = rule.if_solved
            else:
                streaks[index] = rule.if_failed
        indices = np.array(list(streaks), np.intp)
        return StreakUpdate(indices, np.array(list(streaks.values()), np.uint8), best_score)

    def apply(self, update: StreakUpdate) -> None:
        """The update must take `filter_outcomes` into account, because they are cleared."""
        self.streaks[update.indices] = update.streaks
        self.best_score = update.best_score
        self.filter_outcomes = []

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "weights": [str(weight) for weight in self._weights],
            "taken": self._num_taken,
            "visited": list(self._num_visited),
            "filter_outcomes": [list(outcome) for outcome in self.filter_outcomes],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.filter_outcomes = [GroupOutcome(*outcome) for outcome in state["filter_outcomes"]]
        has_same_weights = state["weights"] == [str(weight) for weight in self._weights]
        if state["taken"] and has_same_weights:
            self._num_taken = state["taken"]
            self._num_visited = list(state["visited"])
        else:
            # The checkpoint had other weights, or no curriculum: the loader fills in missing keys from a new
            # stream, whose "taken" is 0. Go on from the same position.
            self._num_taken = self.position
            self._num_visited = counts_before(self.position, self._weights)


def training_stream(prompts: PromptSet, seed: int, data: DataConfig) -> PromptStream:
    kind = CurriculumStream if data.curriculum else PromptStream
    return kind(prompts, seed, data.shuffle, data.weights)
