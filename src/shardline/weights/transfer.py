"""Carries out the exchange of a reshard, in rounds of all-to-all.

Everything that one rank sends to another is treated as one flat stream of elements. Each round moves the
same fraction of every stream, so all links are busy at once. A round's chunk may end in the middle of a
tensor. With two rounds, for example:

    to rank 1    | a a a a b b | b b c c c c |
    to rank 2    | d d         | d e         |
                   round 0       round 1

There are two buffers in each direction, so one round is packed while the round before it is in flight.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.parallel.mesh import Communicator
from shardline.parallel.shards import Shard
from shardline.weights.regions import region_values
from shardline.weights.reshard_plan import Exchange, Piece, total_numel


class _Chunk(NamedTuple):
    """One round's part of a stream."""

    numel: int
    views: list[Tensor]


class _Round(NamedTuple):
    """An all-to-all that is in flight."""

    work: dist.Work
    receive_buffer: Tensor
    destinations: list[_Chunk]  # views of the targets, for each sender


class _Stream:
    """The elements of some pieces, end to end, cut into one chunk for each round."""

    def __init__(self, shards: list[Shard], pieces: list[Piece], num_rounds: int) -> None:
        # This is lazy because reading a piece that has a LoRA update makes a merged copy. A target has
        # no update, so its pieces are views, and writing to them fills it.
        self.tensors = (region_values(shards[piece.shard_index], piece.region) for piece in pieces)
        self.remaining = total_numel(pieces)
        self.chunk_size = -(-self.remaining // num_rounds)
        self.current = torch.empty(0)  # the piece that is being cut
        self.position = 0  # the number of its elements that have been taken

    def next_chunk(self) -> _Chunk:
        numel = min(self.chunk_size, self.remaining)
        self.remaining -= numel
        views: list[Tensor] = []
        missing = numel
        while missing:
            if self.position == self.current.numel():
                self.current = next(self.tensors)
                self.position = 0
            stop = min(self.current.numel(), self.position + missing)
            views += _flat_views(self.current, self.position, stop)
            missing -= stop - self.position
            self.position = stop
        return _Chunk(numel, views)


def _flat_views(tensor: Tensor, start: int, stop: int) -> list[Tensor]:
    """Returns views that make up `tensor.flatten()[start:stop]`, even where `flatten` would copy."""
    if start == stop:
        return []
    if tensor.ndim < 2 or tensor.is_contiguous():
        return [tensor.view(-1)[start:stop]]

    row_size = tensor[0].numel()
    start_row, start_offset = divmod(start, row_size)
    stop_row, stop_offset = divmod(stop, row_size)
    if start_row == stop_row:
        return _flat_views(tensor[start_row], start_offset, stop_offset)

    # The end of one row, then whole rows, then the beginning of one row.
    views = []
    if start_offset:
        views += _flat_views(tensor[start_row], start_offset, row_size)
        start_row += 1
    views.append(tensor[start_row:stop_row])
    if stop_offset:
        views += _flat_views(tensor[stop_row], 0, stop_offset)
    return views


def _buffer_slots(buffer: Tensor, chunks: list[_Chunk]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields (slot, view) for each view of the chunks. The slot is the view's part of the flat buffer."""
    views = [view for chunk in chunks for view in chunk.views]
    slots = buffer.split([view.numel() for view in views])
    for slot, view in zip(slots, views, strict=True):
        yield slot.view_as(view), view


def transfer(
    exchange: Exchange,
    dtype: torch.dtype,
    sources: list[Shard],
    targets: list[Shard],
    mesh: Communicator,
    bucket_bytes: int,
) -> int:
    """Sends and receives the pieces, and returns the number of bytes received. This is a collective call."""
    bucket_numel = max(1, bucket_bytes // dtype.itemsize)
    num_rounds = -(-exchange.max_numel // bucket_numel)
    outgoing = [_Stream(sources, pieces, num_rounds) for pieces in exchange.sends]
    incoming = [_Stream(targets, pieces, num_rounds) for pieces in exchange.receives]
    received_bytes = sum(stream.remaining for stream in incoming) * dtype.itemsize

    def allocate_buffers(streams: list[_Stream]) -> Tensor:
        round_numel = sum(stream.chunk_size for stream in streams)
        return torch.empty(min(2, num_rounds), round_numel, dtype=dtype, device=mesh.device)

    send_buffers = allocate_buffers(outgoing)
    receive_buffers = allocate_buffers(incoming)

    def start_round(index: int) -> _Round:
        send_chunks = [stream.next_chunk() for stream in outgoing]
        receive_chunks = [stream.next_chunk() for stream in incoming]
        send_sizes = [chunk.numel for chunk in send_chunks]
        receive_sizes = [chunk.numel for chunk in receive_chunks]
        send_buffer = send_buffers[index % 2, : sum(send_sizes)]
        receive_buffer = receive_buffers[index % 2, : sum(receive_sizes)]
        for slot, view in _buffer_slots(send_buffer, send_chunks):
            slot.copy_(view)  # this casts, and copies from the host if the source is offloaded
        work = dist.all_to_all_single(
            receive_buffer, send_buffer, receive_sizes, send_sizes, group=mesh.group, async_op=True
        )
        return _Round(work, receive_buffer, receive_chunks)

    next_round = start_round(0)
    for index in range(num_rounds):
        current_round = next_round
        if index + 1 < num_rounds:
            next_round = start_round(index + 1)
        with mesh.traffic.timed("reshard", current_round.receive_buffer.nbytes):
            current_round.work.wait()
        for slot, view in _buffer_slots(current_round.receive_buffer, current_round.destinations):
            view.copy_(slot)
    return received_bytes
