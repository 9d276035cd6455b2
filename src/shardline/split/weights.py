"""Moves the actor's weights from the training ranks to the sampling ranks.

The weights make two hops, each of them a reshard:

    the actor's shards  --->  staged shards, divided evenly among the sampling ranks  --->  the engines

Only the first hop involves both sides. It moves one copy of the model, however many engines there are, and
the training ranks then go on. The second hop is an engine's ordinary `update_weights`, for which the staged
shards stand in for an actor that FSDP2 has sharded over the sampling ranks.
"""

from dataclasses import replace

import torch

from shardline.config.sides import MAX_STAGED_FRACTION
from shardline.parallel.mesh import Communicator, Mesh
from shardline.parallel.shards import Shard
from shardline.runtime.device import capacity
from shardline.weights.regions import CatalogEntry, gather_catalog
from shardline.weights.reshard import Resharder


class WeightSender:
    """The training ranks' end. The sampling ranks must call `WeightReceiver.receive` at the same time."""

    def __init__(self, job: Communicator, bucket_bytes: int) -> None:
        self._job = job
        self._resharder = Resharder(job, bucket_bytes)
        self._has_sent_catalog = False

    def send(self, shards: list[Shard]) -> None:
        if not self._has_sent_catalog:
            gather_catalog(shards, self._job)
            self._has_sent_catalog = True
        self._resharder.fill([], shards)


class WeightReceiver:
    """The sampling ranks' end. It keeps the staged `shards`, with the matrices in `dtype`."""

    def __init__(self, job: Communicator, bucket_bytes: int, mesh: Mesh, dtype: torch.dtype) -> None:
        self.shards: list[Shard] = []
        self._job = job
        self._resharder = Resharder(job, bucket_bytes)
        self._mesh = mesh
        self._dtype = dtype
        self._has_catalog = False

    def receive(self) -> int:
        """Overwrites the staged shards, and returns the number of bytes received."""
        if not self._has_catalog:
            catalog = gather_catalog([], self._job)
            self.shards = self._allocate(catalog)
            self._has_catalog = True
        return self._resharder.fill(self.shards, [])

    def _allocate(self, catalog: dict[str, CatalogEntry]) -> list[Shard]:
        shards = [self._own_rows(name, entry) for name, entry in catalog.items()]
        device = self._mesh.device
        if sum(shard.tensor.nbytes for shard in shards) > MAX_STAGED_FRACTION * capacity(device):
            device = torch.device("cpu")  # The KV cache has a better use for that much memory.
        return [
            replace(shard, tensor=torch.empty_like(shard.tensor, device=device))
            for shard in shards
            if shard.tensor.numel()
        ]

    def _own_rows(self, name: str, entry: CatalogEntry) -> Shard:
        """Returns this rank's rows of a tensor as FSDP2 would divide them, on the meta device."""
        # Vectors are small, and an engine may keep one in float32, such as a router's bias.
        is_matrix = len(entry.shape) >= 2 and entry.dtype.is_floating_point
        dtype = self._dtype if is_matrix else entry.dtype
        if not entry.shape:
            return Shard(name, (), (), torch.empty((), dtype=dtype, device="meta"))

        num_rows, *other_sizes = entry.shape
        rows_per_rank = -(-num_rows // self._mesh.size)
        start = min(self._mesh.rank * rows_per_rank, num_rows)
        stop = min(start + rows_per_rank, num_rows)
        tensor = torch.empty(stop - start, *other_sizes, dtype=dtype, device="meta")
        return Shard(name, entry.shape, (start, *[0] * len(other_sizes)), tensor)
