"""The order in which a run takes its prompts."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardline.data.prompts import PromptSet
from shardline.data.samples import Prompt
from shardline.errors import UserError


class EpochOrder(NamedTuple):
    epoch: int
    permutation: NDArray[np.int32]


class Rows(Protocol):
    """What a stream needs of a `PromptSet` or an `ExampleSet`."""

    def __len__(self) -> int: ...

    @property
    def entries(self) -> list[range]: ...


class IndexStream:
    """An endless stream of the indices of some rows, one epoch after another.

    The index at a position depends only on the seed, so the stream's whole state is its position. With
    `weights`, each entry of data.train goes through epochs of its own, and the entries alternate in those
    proportions.
    """

    def __init__(self, rows: Rows, seed: int, shuffle: bool, weights: Sequence[float] | None = None) -> None:
        self.num_rows = len(rows)
        self.seed = seed
        self.shuffle = shuffle
        self.position = 0  # how many rows have been taken

        # Without weights, all rows count as one entry.
        self._indices_by_entry = rows.entries if weights else [range(len(rows))]
        self._weights = [Fraction(str(weight)) for weight in weights or [1]]  # 0.1 is exactly 1/10
        self._latest_orders: dict[int, EpochOrder] = {}  # by entry
        weighted_entries = zip(self._indices_by_entry, self._weights, strict=True)
        for number, (indices, weight) in enumerate(weighted_entries, 1):
            if weight and not indices:
                raise UserError(
                    f"Entry {number} of data.train has a weight, but all its prompts were dropped."
                )

    @property
    def epoch(self) -> int:
        """The epoch that the latest row came from, counted from 0."""
        return max(0, self.position - 1) // self.num_rows

    def take_indices(self, count: int) -> list[int]:
        start = self.position
        self.position += count
        return [self.index_at(position) for position in range(start, self.position)]

    def index_at(self, position: int) -> int:
        """Returns the index at any position, without advancing the stream."""
        entry, num_taken = entry_at(position, self._weights)
        return self._index_in_entry(entry, num_taken)

    def _index_in_entry(self, entry: int, num_taken: int) -> int:
        indices = self._indices_by_entry[entry]
        epoch, offset = divmod(num_taken, len(indices))
        if self.shuffle:
            offset = int(self._permutation(entry, epoch)[offset])
        return indices[offset]

    def _permutation(self, entry: int, epoch: int) -> NDArray[np.int32]:
        order = self._latest_orders.get(entry)
        if order is None or order.epoch != epoch:
            seeds = [self.seed, epoch, entry] if entry else [self.seed, epoch]
            # NumPy promises that RandomState, unlike Generator, draws the same numbers in every version.
            random = np.random.RandomState(np.random.SeedSequence(seeds).generate_state(4))
            permutation = random.permutation(len(self._indices_by_entry[entry]))
            order = EpochOrder(epoch, permutation.astype(np.int32))
            self._latest_orders[entry] = order
        return order.permutation

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state["position"]


class PromptStream(IndexStream):
    """An endless stream of tokenized prompts."""

    def __init__(
        self, prompts: PromptSet, seed: int, shuffle: bool, weights: Sequence[float] | None = None
    ) -> None:
        super().__init__(prompts, seed, shuffle, weights)
        self.prompts = prompts

    def take(self, count: int) -> list[Prompt]:
        start = self.position
        self.position += count
        return [self.at(position) for position in range(start, self.position)]

    def at(self, position: int) -> Prompt:
        """Returns the prompt at any position, without advancing the stream."""
        return self.prompts.prompt(self.index_at(position), position)


def entry_at(position: int, weights: Sequence[Fraction]) -> tuple[int, int]:
    """Returns the entry that fills a position of the stream, and how many earlier positions it has filled.

    The first entry takes its share of the positions, evenly spread. Each later entry takes its share of
    the positions that remain. The weights 3 and 1 give the entries 1, 0, 0, 0, 1, 0, 0, 0 and so on.
    """
    for entry, weight in enumerate(weights):
        share = weight / sum(weights[entry:])
        num_taken = int(position * share)
        if int((position + 1) * share) > num_taken:
            return entry, num_taken
        position -= num_taken
    raise ValueError("no weight is above 0")


def position_of(entry: int, num_taken: int, weights: Sequence[Fraction]) -> int:
    """The inverse of `entry_at`: returns the position that an entry fills after `num_taken` earlier ones."""
    share = weights[entry] / sum(weights[entry:])
    position = math.ceil((num_taken + 1) / share) - 1  # Among those that the earlier entries leave.
    for earlier in reversed(range(entry)):
        share_left = 1 - weights[earlier] / sum(weights[earlier:])
        position = int(position / share_left)
    return position


def counts_before(position: int, weights: Sequence[Fraction]) -> list[int]:
    """Returns how many of the positions before this one each entry fills."""
    counts = []
    for entry, weight in enumerate(weights):
        count = int(position * weight / sum(weights[entry:])) if weight else 0
        counts.append(count)
        position -= count
    return counts
