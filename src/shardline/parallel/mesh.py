"""How the ranks are arranged, and the few collectives that the loop needs."""

import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardline.config.schema import ParallelConfig
from shardline.parallel.collectives import Group
from shardline.parallel.traffic import Traffic
from shardline.runtime.device import backend, claim_device, kind_of
from shardline.runtime.heartbeat import Heartbeat

T = TypeVar("T")


class Mesh:
    """The same ranks seen three ways, each with pipeline stages outermost and tensor ranks innermost.

    `compute` says who computes which tokens, `weights` who stores which slice of a parameter, and
    `experts` does the same for expert parameters. Making a group takes all ranks, so all are made here:
    one made on first use would hang a rank that gets there alone.
    """

    def __init__(self, config: ParallelConfig, heartbeat: Heartbeat | None = None) -> None:
        self.config, self.heartbeat = config, heartbeat or Heartbeat()
        self.device = claim_device()
        self.kind = kind_of(self.device)
        if not dist.is_initialized():  # outside a supervised run
            alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group(backend(self.device), **({} if "RANK" in os.environ else alone))
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.traffic = Traffic(self.device)

        stage = self.size // (config.pipeline * config.tensor)
        shard = stage if config.shard == "auto" else config.shard
        self.compute = self._arrange(data=stage // config.sequence, sequence=config.sequence)
        self.weights = self._arrange(replicate=stage // shard, shard=shard)
        self.experts = self._arrange(
            replicate=stage // shard, shard=shard // config.expert, expert=config.expert
        )
        self.data, self.sequence, self.tensor, self.pipeline = (
            Group.along(self.compute, axis, self.traffic)
            for axis in ("data", "sequence", "tensor", "pipeline")
        )
        self.pipeline_ends = self._ends() if config.pipeline > 1 else self.pipeline
        # NCCL needs all of a group in its first call, and a pipeline's sends involve only neighbours.
        self.pipeline.reduce(torch.zeros(1, device=self.device))

    def _ends(self) -> Group:
        """The first and the last stage, which both hold a tied embedding."""
        ends, _ = dist.new_subgroups_by_enumeration(self.compute.mesh[[0, -1]].flatten(1).T.tolist())
        return Group(ends, int(self.pipeline.rank > 0), 2, self.traffic)

    def _arrange(self, **middle: int) -> DeviceMesh:
        sizes = {"pipeline": self.config.pipeline, **middle, "tensor": self.config.tensor}
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor, kind: str = "all_reduce") -> Tensor:
        """The sum over all ranks, in place."""
        if self.size > 1:
            self.traffic.all_reduce(tensor, dist.ReduceOp.SUM, None, kind)
        return tensor

    def broadcast_from(self, tensors: dict[int, Tensor]) -> None:
        """Overwrites each host tensor with that of the rank under which it stands."""
        if self.size > 1:
            foreign = sum(tensor.nbytes for rank, tensor in tensors.items() if rank != self.rank)
            with self.traffic.timed("objects", foreign):
                filled = [(tensor, rank) for rank, tensor in tensors.items() if tensor.numel()]
                for work in [dist.broadcast(*pair, async_op=True) for pair in filled]:
                    work.wait()

    def any(self, flag: bool) -> bool:
        return bool(self.all_reduce(torch.tensor(int(flag))))

    def all_gather_object(self, item: T) -> list[T]:
        """Every rank's item, on every rank."""
        items = [item] * self.size
        if self.size > 1:
            with self.traffic.timed("objects"):
                dist.all_gather_object(items, item)
        return items
