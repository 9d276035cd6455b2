"""Moves weights from any layout to any other.

A layout is only a list of `Shard`s on each rank, so nothing here knows which kinds of parallelism made it.
Suppose that FSDP2 splits a matrix by rows over two ranks, and a tensor-parallel engine splits it by columns:

    sources          targets
    | 0  0 |         | 0  1 |
    | 1  1 |         | 0  1 |

Rank 0 then copies the upper left quarter locally, sends the upper right, and receives the lower left.
`Resharder` does this without ever making a whole tensor. `whole_tensors` is for consumers that need them,
such as an export.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.parallel import flat
from shardline.parallel.mesh import Communicator, Mesh
from shardline.parallel.shards import Shard
from shardline.weights.regions import (
    CatalogEntry,
    Region,
    ShardSpec,
    check_cast,
    choose_sender,
    cover_target,
    gather_catalog,
    region_values,
    region_view,
    shard_specs,
)
from shardline.weights.reshard_plan import ReshardPlan, plan_reshard
from shardline.weights.transfer import transfer

BYTE_ALIGNMENT = 8  # a tensor of any dtype can start at a multiple of this many bytes


class Resharder:
    """Fills target shards from source shards. It reuses its plan until a rank's layout changes.

    Args:
        mesh: All ranks that hold sources or targets.
        bucket_bytes: About the most that a rank sends or receives in one round.
    """

    def __init__(self, mesh: Communicator, bucket_bytes: int) -> None:
        self.mesh = mesh
        self.bucket_bytes = bucket_bytes
        self.plan = ReshardPlan()
        self.planned_layouts: tuple[list[ShardSpec], list[ShardSpec]] | None = None

    @torch.no_grad()
    def fill(self, targets: list[Shard], sources: list[Shard]) -> int:
        """Fills every rank's targets from all ranks' sources, and returns the number of bytes received.

        This is a collective call. Shards are matched by name, and values are cast to the target's dtype.
        A dtype that would need a scale, such as FP8, is refused.
        """
        layouts = (shard_specs(sources), shard_specs(targets))
        if self.mesh.any(layouts != self.planned_layouts):
            self.plan = plan_reshard(sources, targets, self.mesh)
            self.planned_layouts = layouts

        for source_index, target_index, region in self.plan.local_copies:
            region_view(targets[target_index], region).copy_(region_values(sources[source_index], region))
        received_bytes = 0
        for dtype, exchange in self.plan.exchanges.items():
            received_bytes += transfer(exchange, dtype, sources, targets, self.mesh, self.bucket_bytes)
        return received_bytes


def whole_tensors(
    sources: list[Shard],
    mesh: Mesh,
    bucket_bytes: int,
    dtype: torch.dtype | None = None,
    only_rank: int | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Yields the name and the whole of each tensor. Every rank must exhaust the iterator.

    Args:
        sources: This rank's shards.
        mesh: All ranks of the run.
        bucket_bytes: Tensors are gathered in buckets of this size, plus at most one tensor.
        dtype: If given, floating-point tensors are cast to it.
        only_rank: If given, only this rank gets the tensors, in host memory. Otherwise every rank gets
            them on its device.
    """
    bucket: dict[str, CatalogEntry] = {}
    size = 0
    for name, entry in gather_catalog(sources, mesh).items():
        if dtype and entry.dtype.is_floating_point:
            check_cast(name, entry.dtype, dtype)
            entry = replace(entry, dtype=dtype)
        bucket[name] = entry
        size += math.prod(entry.shape) * entry.dtype.itemsize
        if size >= bucket_bytes:
            yield from _gather_bucket(bucket, sources, mesh, only_rank).items()
            bucket = {}
            size = 0
    if bucket:
        yield from _gather_bucket(bucket, sources, mesh, only_rank).items()


class _PackedPiece(NamedTuple):
    """A region of a whole tensor, and where it travels in a bucket's stream of bytes."""

    sender: int
    offset: int  # in bytes, within the sender's segment of the stream
    source_index: int  # in the sender's list of sources
    region: Region
    destination: Tensor  # the view of the whole tensor that it fills

    def slot_in(self, stream: Tensor, segment_start: int) -> Tensor:
        start = segment_start + self.offset
        raw_bytes = stream[start : start + self.destination.nbytes]
        return raw_bytes.view(self.destination.dtype).view(self.destination.shape)


def _gather_bucket(
    bucket: dict[str, CatalogEntry], sources: list[Shard], mesh: Mesh, only_rank: int | None
) -> dict[str, Tensor]:
    """Returns a bucket's whole tensors, or nothing on a rank that is not to receive them.

    The bucket travels as one stream of bytes, in which each sender has one segment. Every rank computes
    the same positions from the catalog, so no offsets have to be sent.
    """
    device = mesh.device if only_rank is None else torch.device("cpu")
    is_receiver = only_rank in (None, mesh.rank)
    # If every rank receives, all plan as if for rank 0, so that they agree on the senders.
    planned_receiver = only_rank or 0

    tensors = {}
    pieces = []
    segment_sizes = [0] * mesh.size
    for name, entry in bucket.items():
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device=device if is_receiver else "meta")
        tensors[name] = tensor
        target = Shard(name, entry.shape, (0,) * tensor.ndim, tensor)
        for region, holders in cover_target(target, entry, planned_receiver):
            sender = choose_sender(holders, planned_receiver, mesh.size)
            destination = region_view(target, region)
            pieces.append(_PackedPiece(sender, segment_sizes[sender], holders[sender], region, destination))
            segment_sizes[sender] += -(-destination.nbytes // BYTE_ALIGNMENT) * BYTE_ALIGNMENT

    segment = torch.empty(segment_sizes[mesh.rank], dtype=torch.uint8, device=device)
    for piece in pieces:
        if piece.sender == mesh.rank:
            piece.slot_in(segment, 0).copy_(region_values(sources[piece.source_index], piece.region))

    stream = _join_segments(segment, segment_sizes, mesh, only_rank)
    if not is_receiver:
        return {}
    segment_starts = list(accumulate(segment_sizes, initial=0))
    for piece in pieces:
        piece.destination.copy_(piece.slot_in(stream, segment_starts[piece.sender]))
    return tensors


def _join_segments(segment: Tensor, segment_sizes: list[int], mesh: Mesh, only_rank: int | None) -> Tensor:
    """Concatenates all ranks' segments, on every rank or on `only_rank`.

    A few ranks may hold most of a bucket. So to reach every rank, the stream is first dealt out in equal
    parts with an all-to-all, and those parts are then all-gathered.
    """
    if mesh.size == 1:
        return segment
    total_bytes = sum(segment_sizes)
    part_bytes = -(-total_bytes // mesh.size)
    # The bytes of the stream that each rank has before the all-to-all, and after it.
    segments = [range(start, stop) for start, stop in pairwise(accumulate(segment_sizes, initial=0))]
    if only_rank is None:
        parts = [range(rank * part_bytes, (rank + 1) * part_bytes) for rank in range(mesh.size)]
    else:
        parts = [range(total_bytes if rank == only_rank else 0) for rank in range(mesh.size)]

    send_sizes = _overlap_sizes(segments[mesh.rank], parts)
    receive_sizes = _overlap_sizes(parts[mesh.rank], segments)
    part = segment.new_empty(len(parts[mesh.rank]))
    received_bytes = total_bytes - len(segment) if only_rank in (None, mesh.rank) else 0
    with mesh.traffic.timed("reshard", received_bytes):
        dist.all_to_all_single(part[: sum(receive_sizes)], segment, receive_sizes, send_sizes)
        if only_rank is not None:
            return part
        stream = segment.new_empty(part_bytes * mesh.size)
        flat.all_gather(stream, part, dist.group.WORLD)
    return stream


def _overlap_sizes(span: range, others: list[range]) -> list[int]:
    return [max(0, min(span.stop, other.stop) - max(span.start, other.start)) for other in others]
