"""A sample in the form in which a model computes it.

A `TokenSequence` is a prompt followed by a continuation. Usually each token sees all tokens before it.
Some chat templates rewrite the history between turns, for example to drop earlier thinking. The sequence
then has a `Fork`, after which tokens see only a prefix of the earlier context:

    prompt:        P P P
    continuation:  t t a | a o b        forks = (Fork(start=3, prefix_length=3),)

The first turn is computed as `P P P t t a`, and the second as `P P P a o b`.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.rendering.types import Fork, ImageRef, TokenIds, images_within

TokenRows = NDArray[np.integer]  # A matrix with one row for each token.
NO_TOKENS: TokenIds = np.zeros(0, np.int32)


class RoutedExperts(NamedTuple):
    """The experts that the engine chose for each token. model/routing_replay.py describes a row."""

    prompt: TokenRows  # All samples of a group share this array.
    rest: TokenRows  # For the tokens after the prompt.


class TokenSequence(NamedTuple):
    """One model input, and the positions at which its output is needed."""

    prompt: TokenIds  # Sequences with the same prompt share its computation.
    continuation: TokenIds = NO_TOKENS
    # [1 + len(continuation)]: whether the prompt's last token, and each token after it, makes a
    # prediction that is needed. None means that all do.
    loss_mask: NDArray[np.bool_] | None = None
    targets: TokenIds | None = None  # [predictions]: the tokens whose log-probs are computed.
    forks: tuple[Fork, ...] = ()
    sampling_mask: TokenRows | None = None  # [predictions, top_k]: the ids that the softmax is taken over.
    routed_experts: RoutedExperts | None = None
    # In order. Their positions index the prompt followed by the whole continuation. No fork cuts an image.
    images: tuple[ImageRef, ...] = ()

    @property
    def prompt_images(self) -> tuple[ImageRef, ...]:
        """Sequences share a prompt only if these are equal as well as its ids."""
        return images_within(self.images, 0, len(self.prompt))

    @property
    def predictions(self) -> int:
        if self.loss_mask is None:
            return len(self.continuation) + 1
        return int(np.count_nonzero(self.loss_mask))

    def segments(self) -> list[tuple[int, slice]]:
        """Cuts the continuation at its forks.

        Returns a pair for each segment: how many tokens of the previous context it sees, and its slice
        of the continuation.
        """
        first = Fork(0, len(self.prompt))
        end = Fork(len(self.continuation), 0)
        return [
            (fork.prefix_length, slice(fork.start, next_fork.start))
            for fork, next_fork in pairwise([first, *self.forks, end])
        ]

    def unforked(self) -> list["TokenSequence"]:
        """Returns sequences without forks that make the same predictions in the same order.

        Models that cannot read packed sequences run these one by one.
        """
        if not self.forks:
            return [self]
        assert self.loss_mask is not None and self.targets is not None
        sequences: list[TokenSequence] = []
        context = self.prompt
        images = self.prompt_images
        routed_experts = self.routed_experts
        first_prediction = 0
        for prefix_length, segment in self.segments():
            context = np.concatenate([context[:prefix_length], self.continuation[segment]])
            segment_start = len(self.prompt) + segment.start
            segment_end = len(self.prompt) + segment.stop
            new_images = images_within(self.images, segment_start, segment_end, prefix_length - segment_start)
            images = images_within(images, 0, prefix_length) + new_images
            if routed_experts and self.routed_experts:
                prefix_rows = np.concatenate(routed_experts)[:prefix_length]
                rows = np.concatenate([prefix_rows, self.routed_experts.rest[segment]])
                routed_experts = RoutedExperts(rows[:1], rows[1:])

            # Entry 0 of the mask is the prompt's last token, which belongs to the first segment.
            mask_start = segment.start + 1 if sequences else 0
            segment_mask = self.loss_mask[mask_start : segment.stop + 1]
            predictions = slice(first_prediction, first_prediction + int(np.count_nonzero(segment_mask)))
            first_prediction = predictions.stop
            # A loss mask begins at the prompt's last token. With a prompt of one token, it covers the whole
            # context, however much of the original prompt the fork has dropped.
            sequences.append(
                TokenSequence(
                    prompt=context[:1],
                    continuation=context[1:],
                    loss_mask=np.pad(segment_mask, (len(context) - len(segment_mask), 0)),
                    targets=self.targets[predictions],
                    sampling_mask=None if self.sampling_mask is None else self.sampling_mask[predictions],
                    routed_experts=routed_experts,
                    images=images,
                )
            )
        return sequences
