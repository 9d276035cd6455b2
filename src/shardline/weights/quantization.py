"""Quantizes matrices row by row, and reshards them in slices so that few rows are in full precision at once.

A row is stored as `values * scale`, where the scale maps the row's largest element to the largest value of
the format. The rows of a weight are its output channels, and the rows of an activation are its tokens.

A few channels of a language model's activations are far larger than the others. With integers, they would
set the scale and leave the rest only a few levels. Both operands are therefore *rotated* first: each block
of channels is multiplied by a Hadamard matrix `H`, which spreads an outlier evenly over its block. Because
`H @ H.T` is the identity times the block size, the product does not change:

    x @ weight.T  ==  (x @ H) @ (weight @ H / block size).T
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from shardline.parallel.mesh import Communicator
from shardline.parallel.shards import Shard
from shardline.weights.reshard import Resharder

MAX_ROTATION_BLOCK = 64
SMALLEST_PEAK = 1e-12  # A row of zeros is scaled as if this were its largest element, to avoid 0 / 0.


def row_scales(rows: Tensor, max_value: float) -> Tensor:
    """Returns the [rows, 1] scales by which `rows` must be divided to lie within +-`max_value`."""
    return rows.abs().amax(-1, keepdim=True).clamp_min(SMALLEST_PEAK) / max_value


def rotation_for(num_channels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the largest Hadamard matrix, up to `MAX_ROTATION_BLOCK`, whose blocks tile the channels."""
    return _hadamard(math.gcd(num_channels, MAX_ROTATION_BLOCK), dtype, device)


@cache
def _hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.to(device, dtype)


def rotate(rows: Tensor, rotation: Tensor) -> Tensor:
    """Multiplies each block of the channels of [rows, channels] by `rotation`."""
    return (rows.reshape(-1, rotation.shape[0]) @ rotation).view(rows.shape)


@dataclass(frozen=True)
class MatrixSource:
    """Where the actor keeps one [out_features, in_features] matrix."""

    name: str  # of the parameter
    shape: tuple[int, ...]  # of the whole parameter
    transposed: bool = False  # whether the parameter is [..., in_features, out_features]
    expert: int | None = None  # the index of the matrix, if the parameter is a stack of them

    @property
    def out_features(self) -> int:
        return self.shape[-1 if self.transposed else -2]

    @property
    def in_features(self) -> int:
        return self.shape[-2 if self.transposed else -1]


@dataclass(frozen=True)
class RowSlice:
    """Consecutive rows of a matrix, and the function that is given their values."""

    source: MatrixSource
    rows: range
    consume: Callable[[Tensor], None]  # takes [rows, in_features], and must not keep the tensor

    @property
    def numel(self) -> int:
        return len(self.rows) * self.source.in_features

    def target(self, flat: Tensor) -> Shard:
        """Returns the shard through which a reshard writes these rows into `flat`, a 1-D buffer."""
        source = self.source
        sizes = [len(self.rows), source.in_features]
        offsets = [self.rows.start, 0]
        if source.transposed:
            sizes.reverse()
            offsets.reverse()
        if source.expert is not None:
            sizes.insert(0, 1)
            offsets.insert(0, source.expert)
        return Shard(source.name, source.shape, tuple(offsets), flat.view(sizes))

    def values(self, flat: Tensor) -> Tensor:
        """Views `flat` as [rows, in_features], once it has been filled through `target`."""
        if self.source.transposed:
            return flat.view(-1, len(self.rows)).T
        return flat.view(len(self.rows), -1)


def split_rows(source: MatrixSource, max_numel: int) -> list[range]:
    """Cuts a matrix into slices of at most `max_numel` elements, or of one row if a row has more."""
    step = max(1, max_numel // source.in_features)
    all_rows = range(source.out_features)
    return [all_rows[start : start + step] for start in all_rows[::step]]


class SlicedResharder:
    """Hands slices of the actor's matrices, with LoRA merged, to their consumers in order.

    The slices pass through one staging buffer, a bucket of them at a time.

    Args:
        mesh: All ranks that hold shards of the actor. Every rank must list the same slices.
        slices: The slices, none of which should be larger than a bucket.
        dtype: The dtype in which the slices travel.
        bucket_bytes: The size of the staging buffer.
    """

    def __init__(
        self, mesh: Communicator, slices: list[RowSlice], dtype: torch.dtype, bucket_bytes: int
    ) -> None:
        self.device = mesh.device
        self.dtype = dtype
        self.buckets = list(_buckets(slices, bucket_bytes // dtype.itemsize))
        # A `Resharder` caches only its latest plan, so a shared one would plan again for every bucket.
        self.resharders = [Resharder(mesh, bucket_bytes) for _ in self.buckets]

    @torch.no_grad()
    def run(self, actor_shards: list[Shard]) -> int:
        """Delivers every slice, and returns the number of bytes received. This is a collective call."""
        bucket_numels = [sum(row_slice.numel for row_slice in bucket) for bucket in self.buckets]
        staging = torch.empty(max(bucket_numels, default=0), dtype=self.dtype, device=self.device)

        received_bytes = 0
        for bucket, resharder in zip(self.buckets, self.resharders, strict=True):
            sizes = [row_slice.numel for row_slice in bucket]
            slots = list(zip(bucket, staging[: sum(sizes)].split(sizes), strict=True))
            targets = [row_slice.target(flat) for row_slice, flat in slots]
            names = {target.name for target in targets}
            needed_shards = [shard for shard in actor_shards if shard.name in names]
            received_bytes += resharder.fill(targets, needed_shards)
            for row_slice, flat in slots:
                row_slice.consume(row_slice.values(flat))
        return received_bytes


def _buckets(slices: list[RowSlice], max_numel: int) -> Iterator[list[RowSlice]]:
    bucket: list[RowSlice] = []
    numel = 0
    for row_slice in slices:
        if bucket and numel + row_slice.numel > max_numel:
            yield bucket
            bucket = []
            numel = 0
        bucket.append(row_slice)
        numel += row_slice.numel
    if bucket:
        yield bucket
