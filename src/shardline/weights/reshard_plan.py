"""Plans a reshard: which regions each rank copies locally, sends and receives.

Only the sources are described to all ranks. Each rank then plans its own targets, and tells each sender
which regions it wants from it.
"""

import pickle
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardline.errors import UserError
from shardline.parallel.mesh import Communicator
from shardline.parallel.shards import Shard
from shardline.weights.regions import (
    CatalogEntry,
    Region,
    check_cast,
    choose_sender,
    cover_target,
    gather_catalog,
    region_numel,
)


class Piece(NamedTuple):
    """A region of one of a rank's shards."""

    shard_index: int  # in that rank's list of sources or of targets
    region: Region


class LocalCopy(NamedTuple):
    """A region that a rank needs and holds itself."""

    source_index: int
    target_index: int
    region: Region


@dataclass
class Exchange:
    """What this rank sends and receives for the targets of one dtype."""

    sends: list[list[Piece]]  # for each rank, the pieces of this rank's sources that go to it
    receives: list[list[Piece]]  # for each rank, the pieces of this rank's targets that come from it
    max_numel: int  # the largest number of elements that any rank sends or receives


@dataclass
class ReshardPlan:
    """One rank's part of a reshard."""

    local_copies: list[LocalCopy] = field(default_factory=list)
    exchanges: dict[torch.dtype, Exchange] = field(default_factory=dict)  # in the same order on all ranks


def total_numel(pieces: list[Piece]) -> int:
    return sum(region_numel(piece.region) for piece in pieces)


class _TargetPlanner:
    """Works out where each region of this rank's targets comes from."""

    def __init__(self, catalog: dict[str, CatalogEntry], mesh: Communicator) -> None:
        self.catalog = catalog
        self.mesh = mesh
        self.local_copies: list[LocalCopy] = []
        # By dtype and sender: the same regions, as pieces of the sender's sources and of our targets.
        self.requests: dict[tuple[torch.dtype, int], list[Piece]] = defaultdict(list)
        self.receives: dict[tuple[torch.dtype, int], list[Piece]] = defaultdict(list)

    def add(self, target_index: int, target: Shard) -> None:
        dtype = target.tensor.dtype
        for region, holders in cover_target(target, self.catalog.get(target.name), self.mesh.rank):
            check_cast(target.name, self.catalog[target.name].dtype, dtype)
            sender = choose_sender(holders, self.mesh.rank, self.mesh.size)
            source_index = holders[sender]
            if sender == self.mesh.rank:
                self.local_copies.append(LocalCopy(source_index, target_index, region))
            else:
                self.requests[dtype, sender].append(Piece(source_index, region))
                self.receives[dtype, sender].append(Piece(target_index, region))


def plan_reshard(sources: list[Shard], targets: list[Shard], mesh: Communicator) -> ReshardPlan:
    """Plans this rank's part. This is a collective call, and one rank's error is raised on all ranks."""
    planner = _TargetPlanner(gather_catalog(sources, mesh), mesh)
    local_error: Exception | None = None
    try:
        for index, target in enumerate(targets):
            planner.add(index, target)
    except LookupError as error:
        local_error = LookupError(f"rank {mesh.rank} cannot get its weights: {error}")
    except UserError as error:
        local_error = error

    local_dtypes = {dtype for dtype, _ in planner.requests}
    all_dtypes = set()
    for rank_error, rank_dtypes in mesh.all_gather_object((local_error, local_dtypes)):
        if rank_error is not None:
            raise rank_error
        all_dtypes |= rank_dtypes

    plan = ReshardPlan(planner.local_copies)
    for dtype in sorted(all_dtypes, key=str):
        sends = _exchange_requests([planner.requests[dtype, rank] for rank in range(mesh.size)], mesh)
        receives = [planner.receives[dtype, rank] for rank in range(mesh.size)]
        numel = max(sum(map(total_numel, sends)), sum(map(total_numel, receives)))
        plan.exchanges[dtype] = Exchange(sends, receives, max_numel=max(mesh.all_gather_object(numel)))
    return plan


def _exchange_requests(requests: list[list[Piece]], mesh: Communicator) -> list[list[Piece]]:
    """Sends `requests[rank]` to each rank, and returns what each rank has requested of this one."""
    outgoing = [pickle.dumps(pieces) for pieces in requests]
    send_sizes = torch.tensor([len(message) for message in outgoing])
    receive_sizes = torch.zeros(mesh.size, dtype=torch.long)
    with mesh.traffic.timed("objects"):
        dist.all_to_all_single(receive_sizes, send_sizes, group=mesh.group)
        send_buffer = torch.frombuffer(bytearray().join(outgoing), dtype=torch.uint8)
        receive_buffer = send_buffer.new_empty(int(receive_sizes.sum()))
        dist.all_to_all_single(
            receive_buffer, send_buffer, receive_sizes.tolist(), send_sizes.tolist(), mesh.group
        )
    incoming = [part.numpy().tobytes() for part in receive_buffer.split(receive_sizes.tolist())]

    # The corresponding ranks of many engines request the same pieces. Store each distinct list only once.
    distinct = {message: pickle.loads(message) for message in set(incoming)}
    return [distinct[message] for message in incoming]
