"""`data.curriculum`: a prompt stream that mostly skips the prompts that the policy always or never solves.

A group is *uniform* if all its samples got the same score. A prompt's *streak* is the number of its latest
groups that were uniform. The longer the streak, the fewer passes over the data include the prompt:

    pass                   0  1  2  3  4  5  6  ...  18  19  20
    its group              =  .  =  .  .  .  .  ...  x   x   x     = uniform, x varied, . skipped
    its streak afterwards  1  1  2  2  2  2  2  ...  0   0   0

The curriculum only skips positions of the ordinary stream, so a position names the same prompt with it and
without it. Carried groups and queued batches, which are saved by position, therefore need no special care.
`lifecycle/curriculum.py` decides when the streaks change, and saves them.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.config.schema import DataConfig
from shardline.data.prompts import PromptSet
from shardline.data.samples import Prompt
from shardline.data.stream import PromptStream, counts_before, entry_at, position_of

# By streak: a prompt is sampled in one of this many passes. Each period divides the last one, so a prompt
# is sampled at least once in that many passes, however its streak changes.
PERIODS = (1, 4, 16)
MAX_STREAK = len(PERIODS) - 1


class GroupOutcome(NamedTuple):
    position: int  # Of the group's prompt in the stream.
    is_uniform: bool


class StreakUpdate(NamedTuple):
    """New streaks for some prompts. A slice of all prompts restores a checkpoint."""

    indices: NDArray[np.intp] | slice
    streaks: NDArray[np.uint8]


class CurriculumStream(PromptStream):
    """With `weights`, each entry of data.train skips prompts at its own pace, so the weights still hold.

    `position` is then the first position after all that have been used.
    """

    def __init__(
        self, prompts: PromptSet, seed: int, shuffle: bool, weights: Sequence[float] | None = None
    ) -> None:
        super().__init__(prompts, seed, shuffle, weights)
        self.streaks = np.zeros(len(prompts), np.uint8)  # By index. They are not part of `state_dict`.
        # What group filtering has found since the streaks last changed. A step never sees the dropped groups.
        self.filter_outcomes: list[GroupOutcome] = []
        self._num_taken = 0
        self._num_visited = [0] * len(self._weights)  # By entry: the prompts that were taken or skipped.

    @property
    def epoch(self) -> int:
        return max(0, sum(self._num_visited) - 1) // self.num_rows

    def take(self, count: int) -> list[Prompt]:
        return [self.at(self._take_position()) for _ in range(count)]

    def _take_position(self) -> int:
        entry, _ = entry_at(self._num_taken, self._weights)
        number = self._num_visited[entry]
        while self._is_skipped(entry, number):
            number += 1
        position = position_of(entry, number, self._weights)
        self._num_taken += 1
        self._num_visited[entry] = number + 1
        self.position = max(self.position, position + 1)
        return position

    def _is_skipped(self, entry: int, number: int) -> bool:
        index = self._index_in_entry(entry, number)
        epoch = number // len(self._indices_by_entry[entry])
        # Each prompt has its own offset. Otherwise all skipped prompts would return in the same pass.
        offset = zlib.crc32(f"{self.seed} {index}".encode())
        return (epoch + offset) % PERIODS[self.streaks[index]] != 0

    def update_for(self, outcomes: Iterable[GroupOutcome]) -> StreakUpdate:
        """Returns the streaks that follow from the outcomes, without changing any."""
        streaks: dict[int, int] = {}
        for outcome in sorted(outcomes):
            index = self.index_at(outcome.position)
            streak = streaks.get(index, int(self.streaks[index]))
            streaks[index] = min(streak + 1, MAX_STREAK) if outcome.is_uniform else 0
        return StreakUpdate(np.array(list(streaks), np.intp), np.array(list(streaks.values()), np.uint8))

    def apply(self, update: StreakUpdate) -> None:
        """The update must take `filter_outcomes` into account, because they are cleared."""
        self.streaks[update.indices] = update.streaks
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
        else:  # The checkpoint had no curriculum, or other weights. Go on from the same position.
            self._num_taken = self.position
            self._num_visited = counts_before(self.position, self._weights)


def training_stream(prompts: PromptSet, seed: int, data: DataConfig) -> PromptStream:
    kind = CurriculumStream if data.curriculum else PromptStream
    return kind(prompts, seed, data.shuffle, data.weights)
