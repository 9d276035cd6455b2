"""The interface that every source of reward implements."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from shardline.data.samples import Sample

Groups = Sequence[Sequence[Sample]]  # Each group holds one prompt's samples, in order.


class Score(NamedTuple):
    """What one reward says about one sample."""

    value: float | None  # None means that the reward does not apply to the sample.
    extras: dict[str, Any]  # Other results, such as `acc`, for metrics and `samples/`.


class Reward(Protocol):
    """A reward function, a reward model, or the scores that episodes bring with them."""

    name: str
    weight: float

    def offer(self, group: Sequence[Sample]) -> None:
        """Lets the reward begin on a finished group while other groups are still being sampled.

        It is called only on the rank that sampled the group.
        """

    def start(self, groups: Groups) -> Callable[[], list[Score]]:
        """Begins to score the groups, which are the same on every rank.

        All ranks must then call the returned function, which waits for one score per sample.
        """
