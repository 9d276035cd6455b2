"""Where the images of a pack are, and what they change for the tokens around them.

All images of one size have the same placeholder ids, so ids alone cannot tell which prefixes are equal.
While a pack is built, the first token of each image is therefore replaced by a negative *mark* that stands
for the image's content. With `#` for the placeholder id:

    prompt 1    a b # # # # c      with a cat      a b -1 # # # c
    prompt 2    a b # # # # c      with a dog      a b -2 # # # c

The two prompts then share only `a b`. No segment of the pack ever begins or ends inside an image.
`packing.py` explains a pack's row and its tree of segments.

An image can change two more things, and a model's `ImageLayout` says whether it does:

- With multi-axis positions (M-RoPE), its tokens have a time, a row and a column. The text after it continues
  from the largest of these, which is less than the number of its tokens.
- Its tokens may attend to each other both ways (bidirectional attention), as in Gemma 3.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.data.sequences import TokenSequence
from shardline.rendering.types import ImageRef, TokenIds

Indices = NDArray[np.int64]
# The layers in which the tokens of an image attend to each other both ways:
#   none         No layer. Images are causal, like text.
#   all          Every layer. A sliding window still limits how far back a token sees.
#   sliding      Only the layers that have a sliding window, with the same limit.
#   unwindowed   Every layer, and a token sees all of its image even beyond the window.
TwoWayLayers = Literal["none", "all", "sliding", "unwindowed"]


class ImagePositions(NamedTuple):
    """The multi-axis positions of an image's tokens, counted from the position at which it starts."""

    offsets: Indices  # [axes, tokens]
    advance: int  # the offset of the token after the image, which is the same on all axes


class TwoWaySpans:
    """The runs of placeholders that attend both ways, in the form that variable-length attention takes.

    A run sees all tokens from the start of its sequence to its own end. The attributes mean the same as a
    `Pack`'s, with one entry for each run.

    Args:
        runs: For each run, the indices of its queries and of its keys.
        layers: The layers in which the runs attend both ways.
        device: Where the tensors are put.
    """

    def __init__(
        self, runs: Sequence[tuple[Indices, Indices]], layers: TwoWayLayers, device: torch.device
    ) -> None:
        self.layers = layers
        self.seqlens_q = [len(queries) for queries, _ in runs]
        self.seqlens_k = [len(keys) for _, keys in runs]
        self.query_indices = torch.from_numpy(np.concatenate([queries for queries, _ in runs])).to(device)
        self.key_indices = torch.from_numpy(np.concatenate([keys for _, keys in runs])).to(device)
        self.cu_seqlens_q = torch.from_numpy(np.cumsum([0, *self.seqlens_q])).to(device, torch.int32)
        self.cu_seqlens_k = torch.from_numpy(np.cumsum([0, *self.seqlens_k])).to(device, torch.int32)


@dataclass(frozen=True)
class ImageLayout:
    """How one model lays out the tokens of an image.

    In the methods, `ids` is one sequence without forks, and `images` are the images in it.
    """

    placeholder_id: int
    two_way: TwoWayLayers = "none"
    # Takes an image and its ids. It is None if images have the same kind of positions as text.
    image_positions: Callable[[ImageRef, TokenIds], ImagePositions] | None = None

    def sequence_positions(self, ids: TokenIds, images: Sequence[ImageRef]) -> Indices:
        """Returns the positions as [axes, tokens]. There is one axis unless an image needs more."""
        return self.tree_positions(ids, images, np.arange(len(ids)), [len(ids)], parents=[-1])

    def position_shift(self, ids: TokenIds, images: Sequence[ImageRef]) -> int:
        """Returns the position of the next text token, minus the number of tokens before it."""
        if self.image_positions is None:
            return 0
        shift = 0
        for image in images:
            shift += self.image_positions(image, ids[image.start : image.end]).advance
            shift -= image.end - image.start
        return shift

    def tree_positions(
        self,
        ids: TokenIds,
        images: Sequence[ImageRef],
        text_positions: Indices,
        segment_lengths: list[int],
        parents: list[int],
    ) -> Indices:
        """Returns the positions of a pack's row as [axes, tokens].

        `text_positions` are those that the tokens would have if all were text. `parents` has the token that
        each segment follows, or a negative number.
        """
        if self.image_positions is None or not images:
            return text_positions[None]
        grids = [self.image_positions(image, ids[image.start : image.end]) for image in images]

        # An image takes fewer positions than it has tokens. The difference is noted at its last token, and
        # shifts all tokens that descend from that one.
        own_shift = np.zeros(len(ids), np.int64)
        for image, grid in zip(images, grids, strict=True):
            own_shift[image.end - 1] = grid.advance - (image.end - image.start)
        shift_after = np.zeros(len(ids), np.int64)  # the sum over each token and its ancestors
        start = 0
        for length, parent in zip(segment_lengths, parents, strict=True):  # Parents come first.
            segment = slice(start, start + length)
            inherited = shift_after[parent] if parent >= 0 else 0
            shift_after[segment] = inherited + np.cumsum(own_shift[segment])
            start += length

        shifted = text_positions + shift_after - own_shift
        positions = np.tile(shifted, (len(grids[0].offsets), 1))
        for image, grid in zip(images, grids, strict=True):
            positions[:, image.start : image.end] = shifted[image.start] + grid.offsets
        return positions

    def placeholders(self, ids: TokenIds, image: ImageRef) -> Indices:
        """Returns the indices of the tokens that take an image's features."""
        return image.start + np.flatnonzero(ids[image.start : image.end] == self.placeholder_id)

    def two_way_runs(self, ids: TokenIds, images: Sequence[ImageRef]) -> list[range]:
        """Returns the runs of consecutive placeholders that attend both ways. Each tile is one run."""
        if self.two_way == "none":
            return []
        runs = []
        for image in images:
            indices = self.placeholders(ids, image)
            for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1):
                runs.append(range(run[0], run[-1] + 1))
        return runs

    def two_way_spans(
        self, runs: Sequence[tuple[Indices, Indices]], device: torch.device
    ) -> TwoWaySpans | None:
        """Takes the indices of each run's queries and keys, and returns None if there is no run."""
        return TwoWaySpans(runs, self.two_way, device) if runs else None

    def two_way_spans_of_tree(
        self, ids: TokenIds, images: Sequence[ImageRef], segment_paths: list[Indices], device: torch.device
    ) -> TwoWaySpans | None:
        """Finds the runs in a pack's row. A segment's path has the indices of its ancestors and its own."""
        segment_ends = [int(path[-1]) + 1 for path in segment_paths]
        runs = []
        for run in self.two_way_runs(ids, images):
            path = segment_paths[bisect_right(segment_ends, run.start)]
            runs.append((np.array(run), path[path < run.stop]))
        return self.two_way_spans(runs, device)


class ImageMarks:
    """Writes marks into sequences, and finds the images again in the row that is made from them."""

    def __init__(self) -> None:
        self._marks: dict[str, int] = {}  # by digest
        self._images: dict[int, ImageRef] = {}  # by mark, with their start at 0
        self._replaced_ids: dict[int, int] = {}  # by mark

    def mark(self, sequence: TokenSequence) -> TokenSequence:
        """Returns the sequence with a mark in place of each image's first token."""
        if not sequence.images:
            return sequence
        ids = np.concatenate([sequence.prompt, sequence.continuation])
        for image in sequence.images:
            mark = self._marks.setdefault(image.digest, -1 - len(self._marks))
            self._images[mark] = image.shifted(-image.start)
            self._replaced_ids[mark] = int(ids[image.start])
            ids[image.start] = mark
        prompt, continuation = np.split(ids, [len(sequence.prompt)])
        return sequence._replace(prompt=prompt, continuation=continuation)

    def unmark(self, row: TokenIds) -> list[ImageRef]:
        """Restores the ids in place, and returns the images with their positions in the row."""
        images = []
        for start in np.flatnonzero(row < 0).tolist():
            mark = int(row[start])
            images.append(self._images[mark].shifted(start))
            row[start] = self._replaced_ids[mark]
        return images


class _ImagePart(NamedTuple):
    image: ImageRef
    placeholders: slice  # those of the image's placeholders that lie in the shard


class PackedImages:
    """The images in one Ulysses rank's shard of a row. The shard may hold only a part of an image.

    Attributes:
        indices: [placeholders], ascending: the tokens of the shard that take a feature.
    """

    def __init__(
        self,
        row: TokenIds,
        images: Sequence[ImageRef],
        layout: ImageLayout,
        shard: range,
        device: torch.device,
    ) -> None:
        self._parts: list[_ImagePart] = []
        indices = [np.zeros(0, np.int64)]
        for image in images:
            placeholders = layout.placeholders(row, image)
            first, last = np.searchsorted(placeholders, [shard.start, shard.stop]).tolist()
            if first < last:
                self._parts.append(_ImagePart(image, slice(first, last)))
                indices.append(placeholders[first:last] - shard.start)
        self.indices = torch.from_numpy(np.concatenate(indices)).to(device)

    def __bool__(self) -> bool:
        return bool(self._parts)

    def features(self, features_of: Callable[[ImageRef], Tensor]) -> Tensor:
        """Returns [levels, len(indices), hidden_size]. It asks once for each image's features."""
        by_digest: dict[str, Tensor] = {}
        pieces = []
        for image, placeholders in self._parts:
            if image.digest not in by_digest:
                by_digest[image.digest] = features_of(image)
            pieces.append(by_digest[image.digest][:, placeholders].to(self.indices.device))
        return torch.cat(pieces, 1)
