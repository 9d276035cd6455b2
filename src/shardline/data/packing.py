"""Lays out a micro-batch as one row of tokens without padding, in which shared tokens occur only once.

The row is a tree of segments. Each segment attends to its ancestors and to itself, and its positions continue
from its parent. Take the prompt `p0 p1 p2` with the two responses `a0 a1 a2` and `b0 b1`. The last token of a
response is only predicted and never read, so the pack has three segments and six tokens:

    index in the row      0  1  2  |  3  4  |  5
    ids                   p0 p1 p2 |  a0 a1 |  b0
    positions             0  1  2  |  3  4  |  3

    seqlens_q             [3, 2, 1]                       the tokens of each segment
    seqlens_k             [3, 5, 4]                       the tokens that each segment attends to
    key_indices           [0 1 2 | 0 1 2 3 4 | 0 1 2 5]   where those tokens are in the row
    parents               [-1, 2, 2]                      the token that each segment follows

    targets               [a0 a1 a2 | b0 b1]              the tokens that are predicted
    prediction_indices    [2  3  4  | 2  5]               the hidden state that predicts each of them

Different prompts share their common prefix in the same way, and so do the turns of a conversation whose
history was rewritten by the chat template (see `TokenSequence.forks`). Prefixes with images are shared only
if the images are equal too (see `packed_images.py`).
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.data.packed_images import ImageLayout, ImageMarks, PackedImages, TwoWaySpans
from shardline.data.sequences import NO_TOKENS, TokenRows, TokenSequence
from shardline.rendering.types import ImageRef, TokenIds

MIN_SHARED_PREFIX = 8  # sharing fewer tokens saves less than the extra segment costs
NO_PARENT = -1  # the parent of a segment that begins a sequence

RowIndices = NDArray[np.int64]  # indices into the row of a pack
_NO_INDICES: RowIndices = np.zeros(0, np.int64)


class _RoutedTokens(NamedTuple):
    """The experts that the engine chose for some tokens of the row."""

    indices: RowIndices
    experts: TokenRows  # [at least len(indices), layers * top_k]


class _SegmentTree:
    """The segments of a pack while it is being built.

    A "path" holds the row indices of a sequence's tokens, from its first token onwards.
    """

    def __init__(self) -> None:
        self.num_tokens = 0
        self.segment_ids: list[TokenIds] = []  # the token ids of each segment
        self.segment_paths: list[RowIndices] = []  # the path to the end of each segment
        self.routed_tokens: list[_RoutedTokens] = []  # empty without routing replay

    def add_segment(self, ids: TokenIds, parent_path: RowIndices) -> RowIndices:
        """Appends tokens that continue `parent_path` to the row, and returns the extended path."""
        if len(ids) == 0:
            return parent_path
        path = np.concatenate([parent_path, np.arange(self.num_tokens, self.num_tokens + len(ids))])
        self.segment_ids.append(ids)
        self.segment_paths.append(path)
        self.num_tokens += len(ids)
        return path

    def add_prompts(self, prompts: list[TokenIds]) -> dict[int, RowIndices]:
        """Adds the prompts as a prefix tree, and returns the path of each prompt by its index."""
        prompt_paths = {}
        # Each entry is a set of prompts, and the path of the prefix that has been added for all of them.
        stack = [(list(range(len(prompts))), _NO_INDICES)]
        while stack:
            members, path = stack.pop()
            offset = len(path)
            members_by_next_tokens = defaultdict(list)
            for member in members:
                if len(prompts[member]) == offset:
                    prompt_paths[member] = path
                else:
                    next_tokens = prompts[member][offset : offset + MIN_SHARED_PREFIX]
                    members_by_next_tokens[next_tokens.tobytes()].append(member)
            for group in members_by_next_tokens.values():
                shared_ids = _common_prefix([prompts[member][offset:] for member in group])
                stack.append((group, self.add_segment(shared_ids, path)))
        return prompt_paths

    def add_continuation(self, sequence: TokenSequence, prompt_path: RowIndices) -> RowIndices:
        """Adds the tokens after a sequence's prompt, and returns the row index of each of its predictions."""
        path = prompt_path
        pieces = [prompt_path[-1:]]  # the prompt's last token makes the first prediction
        for prefix_length, token_range in sequence.segments():
            path = self.add_segment(sequence.continuation[token_range], path[:prefix_length])
            pieces.append(path[prefix_length:])
        indices = np.concatenate(pieces)  # [1 + len(continuation)]
        if sequence.routed_experts:
            self.routed_tokens.append(_RoutedTokens(prompt_path, sequence.routed_experts.prompt))
            self.routed_tokens.append(_RoutedTokens(indices[1:], sequence.routed_experts.rest))
        if sequence.loss_mask is None:
            return indices
        return indices[sequence.loss_mask]

    def pad_to_multiple(self, multiple: int) -> None:
        """Adds one-token segments until the row is not empty and its length is divisible by `multiple`."""
        while self.num_tokens == 0 or self.num_tokens % multiple:
            self.add_segment(np.zeros(1, np.int32), _NO_INDICES)

    def parents(self) -> list[int]:
        """Returns the row index of the token that each segment follows."""
        parents = []
        for ids, path in zip(self.segment_ids, self.segment_paths, strict=True):
            num_ancestors = len(path) - len(ids)
            parents.append(int(path[num_ancestors - 1]) if num_ancestors else NO_PARENT)
        return parents

    def positions(self) -> NDArray[np.int64]:
        """Returns the position of each token of the row within its own sequence."""
        positions = []
        for ids, path in zip(self.segment_ids, self.segment_paths, strict=True):
            positions.append(np.arange(len(path) - len(ids), len(path)))
        return np.concatenate(positions)

    def routed_experts(self) -> TokenRows:
        """Returns the experts of each token of the row, as [tokens, layers * top_k].

        Experts are counted from 1, and a token whose experts are unknown has zeros.
        """
        num_columns = self.routed_tokens[0].experts.shape[1]
        table = np.zeros((self.num_tokens, num_columns), np.int16)
        for indices, experts in self.routed_tokens:
            # An unknown row must not overwrite what another sequence knows about a shared token.
            known = np.flatnonzero(experts[: len(indices), 0])
            table[indices[known]] = experts[known]
        return table


def _common_prefix(sequences: list[TokenIds]) -> TokenIds:
    min_length = min(map(len, sequences))
    stacked = np.stack([sequence[:min_length] for sequence in sequences])  # [sequences, min_length]
    mismatches = np.flatnonzero((stacked != stacked[0]).any(0))
    prefix_length = mismatches[0] if len(mismatches) else min_length
    return stacked[0, :prefix_length]


class Pack:
    """The tensors that a model needs to run one micro-batch. The module's docstring has an example.

    With Ulysses sequence parallelism, `num_shards` ranks share one row, and each builds its own `Pack`.
    Attention sees the whole row. All other layers see only the rank's shard: an equal, contiguous part of it.

    This is not a dataclass, because FSDP2 would search a dataclass for tensors at every block.
    """

    # These describe the whole row.
    seqlens_q: list[int]  # [segments]: the number of tokens in each segment
    seqlens_k: list[int]  # [segments]: the same, plus the tokens of its ancestors
    cu_seqlens_q: Tensor  # [segments + 1], int32: the running sum of seqlens_q
    cu_seqlens_k: Tensor  # [segments + 1], int32: the running sum of seqlens_k
    key_indices: Tensor | None  # [sum(seqlens_k)]: each segment's keys; None if no segment has a parent
    parents: list[int]  # [segments]: the row index of the token that each segment follows, or NO_PARENT
    predictions: int  # the number of predicted tokens
    image_refs: list[ImageRef]  # the images, with their positions in the row
    two_way: TwoWaySpans | None  # the image tokens that attend to each other both ways, if there are any

    # These describe this rank's shard.
    length: int  # the number of tokens
    ids: Tensor  # [length]
    positions: Tensor  # [length]: the number of tokens before each token in its sequence
    position_ids: Tensor  # what the model takes: [1, length], or [axes, 1, length] if images need more axes
    images: PackedImages | None  # where features of images go; None if the shard takes none
    routed_experts: Tensor | None  # [length, layers * top_k], int16: only with routing replay
    prediction_slots: Tensor  # [local predictions]: which of the row's predictions this rank makes
    prediction_indices: Tensor  # [local predictions]: the index of each one's hidden state in the shard
    targets: Tensor  # [local predictions]: the predicted ids; empty if the sequences have no targets
    sampling_mask: Tensor | None  # [local predictions, k]: the ids that each prediction may choose from

    def __init__(
        self,
        sequences: Sequence[TokenSequence],
        device: torch.device,
        shard: int = 0,
        num_shards: int = 1,
        layout: ImageLayout | None = None,
    ) -> None:
        """`layout` is needed if the sequences have images, unless the model's own code places them."""

        def to_tensor(array: NDArray[np.integer], dtype: torch.dtype = torch.long) -> Tensor:
            return torch.from_numpy(array).to(dtype).to(device, non_blocking=True)

        marks = ImageMarks()
        sequences = [marks.mark(sequence) for sequence in sequences]
        tree = _SegmentTree()
        prompt_paths = tree.add_prompts([sequence.prompt for sequence in sequences])
        indices_by_sequence = [_NO_INDICES]  # A pack may have no sequences.
        for index, sequence in enumerate(sequences):
            indices_by_sequence.append(tree.add_continuation(sequence, prompt_paths[index]))
        prediction_indices = np.concatenate(indices_by_sequence)  # [predictions], into the whole row
        tree.pad_to_multiple(num_shards)

        self.seqlens_q = [len(ids) for ids in tree.segment_ids]
        self.seqlens_k = [len(path) for path in tree.segment_paths]
        self.cu_seqlens_q = to_tensor(np.cumsum([0, *self.seqlens_q]), torch.int32)
        self.cu_seqlens_k = to_tensor(np.cumsum([0, *self.seqlens_k]), torch.int32)
        self.key_indices = None
        if self.seqlens_q != self.seqlens_k:
            self.key_indices = to_tensor(np.concatenate(tree.segment_paths))
        self.parents = tree.parents()
        self.predictions = len(prediction_indices)
        row = np.concatenate(tree.segment_ids)
        self.image_refs = marks.unmark(row)
        positions = tree.positions()

        self.length = tree.num_tokens // num_shards
        start = shard * self.length
        end = start + self.length
        self.ids = to_tensor(row[start:end])
        self.positions = to_tensor(positions[start:end])
        self.position_ids = self.positions[None]
        self.images = None
        self.two_way = None
        if layout and self.image_refs:
            self.images = PackedImages(row, self.image_refs, layout, range(start, end), device) or None
            self.two_way = layout.two_way_spans_of_tree(row, self.image_refs, tree.segment_paths, device)
            by_axis = layout.tree_positions(row, self.image_refs, positions, self.seqlens_q, self.parents)
            if len(by_axis) > 1:
                self.position_ids = to_tensor(by_axis[:, None, start:end].copy())
        self.routed_experts = None
        if tree.routed_tokens:
            self.routed_experts = to_tensor(tree.routed_experts()[start:end], torch.int16)

        slots = np.flatnonzero((start <= prediction_indices) & (prediction_indices < end))
        self.prediction_slots = to_tensor(slots)
        self.prediction_indices = to_tensor(prediction_indices[slots] - start)
        self.targets = to_tensor(_select_targets(sequences, slots))
        masks = [sequence.sampling_mask for sequence in sequences if sequence.sampling_mask is not None]
        self.sampling_mask = to_tensor(np.concatenate(masks)[slots]) if masks else None


def _select_targets(sequences: Sequence[TokenSequence], slots: NDArray[np.integer]) -> TokenIds:
    """Returns the targets of the predictions `slots`, or no tokens if the sequences have no targets."""
    targets_by_sequence = [sequence.targets for sequence in sequences if sequence.targets is not None]
    targets = np.concatenate([NO_TOKENS, *targets_by_sequence])
    return targets[slots] if len(targets) else targets
