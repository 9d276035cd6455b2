"""The tokens of a finished text or conversation, with the ones that get a loss."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.rendering.types import Fork, ImageRef, TokenIds, images_within


class MaskedTokens(NamedTuple):
    """A prompt and its answer in one array. Unlike in a `Sample`, a fork's `start` counts the prompt too.

    A *context* is a sequence that the model reads. Each fork begins a new one. With `Fork(4, 2)`, the ids
    A B C D E F hold the contexts A B C D and A B E F, and their positions are 0 1 2 3 2 3.
    """

    ids: TokenIds
    loss_mask: NDArray[np.bool_]  # [len(ids)]: True for the tokens that are predicted
    forks: tuple[Fork, ...] = ()
    images: tuple[ImageRef, ...] = ()  # Their positions index `ids`.

    @staticmethod
    def trained_from(ids: list[int], start: int) -> "MaskedTokens":
        """Trains all tokens from `start` on, apart from the very first, which nothing predicts."""
        return MaskedTokens(np.array(ids, np.int32), np.arange(len(ids)) >= max(start, 1))

    @staticmethod
    def empty() -> "MaskedTokens":
        return MaskedTokens.trained_from([], 0)

    def with_images(self, images: tuple[ImageRef, ...]) -> "MaskedTokens":
        """The model reads an image's tokens, but never predicts them."""
        loss_mask = self.loss_mask.copy()
        for image in images:
            loss_mask[image.start : image.end] = False
        return self._replace(loss_mask=loss_mask, images=images)

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first trained token and the first fork."""
        first_trained = int(self.loss_mask.argmax())
        return min(first_trained, self.forks[0].start) if self.forks else first_trained

    @property
    def context_length(self) -> int:
        """The length of the longest context. Without forks, that is the number of tokens."""
        return int(self.positions().max(initial=-1)) + 1 if self.forks else len(self.ids)

    def positions(self) -> NDArray[np.int64]:
        """Returns the position of each token within its context."""
        bounds = [Fork(0, 0), *self.forks, Fork(len(self.ids), 0)]
        return np.concatenate(
            [fork.prefix_length + np.arange(end.start - fork.start) for fork, end in pairwise(bounds)]
        )

    def without_positions(self, start: int, stop: int) -> "MaskedTokens":
        """Removes the tokens at the positions from `start` to `stop` from every context."""
        assert not self.images
        positions = self.positions()
        is_kept = (positions < start) | (positions >= stop)
        new_index = np.concatenate([[0], np.cumsum(is_kept)]).tolist()
        ids = self.ids[is_kept]
        loss_mask = self.loss_mask[is_kept]
        loss_mask[:1] = False

        prefix_by_start: dict[int, int] = {}  # Of several forks that now start together, the last one counts.
        for fork in self.forks:
            num_removed = max(0, min(fork.prefix_length, stop) - start)
            prefix_by_start[new_index[fork.start]] = fork.prefix_length - num_removed
        forks = tuple(
            Fork(index, prefix) for index, prefix in prefix_by_start.items() if 0 < index < len(ids)
        )
        loss_mask[[fork.start for fork in forks]] = False
        return MaskedTokens(ids, loss_mask, forks)

    def without_untrained_end(self) -> "MaskedTokens":
        """Removes the tokens after the last trained one, because they predict nothing."""
        end = int(np.flatnonzero(self.loss_mask).max(initial=-1)) + 1
        forks = tuple(fork for fork in self.forks if fork.start < end)
        return MaskedTokens(self.ids[:end], self.loss_mask[:end], forks, images_within(self.images, 0, end))

    def same_as(self, other: "MaskedTokens") -> bool:
        """Whether the model reads the same input. The loss masks are not compared."""
        return (
            np.array_equal(self.ids, other.ids) and self.forks == other.forks and self.images == other.images
        )


def common_prefix_length(first: TokenIds | list[int], second: TokenIds | list[int]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length
