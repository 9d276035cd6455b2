"""How the ranks are arranged, and the collectives that involve all of them."""

import os
from typing import TypeVar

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


class Communicator:
    """The ranks of one process group, and collectives among all of them. None means the default group."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group = group
        self.device = device
        self.rank = dist.get_rank() if group is None else group.rank()
        self.size = dist.get_world_size(group)
        self.traffic = Traffic(device)

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor, kind: str = "all_reduce") -> Tensor:
        """Sums `tensor` over all ranks in place, and returns it. The traffic is counted under `kind`."""
        if self.size > 1:
            self.traffic.all_reduce(tensor, dist.ReduceOp.SUM, self.group, kind)
        return tensor

    def broadcast_from(self, tensors: dict[int, Tensor]) -> None:
        """Broadcasts the host tensor `tensors[r]` from rank r, in place, for every r."""
        if self.size == 1:
            return
        received_bytes = sum(tensor.nbytes for sender, tensor in tensors.items() if sender != self.rank)
        with self.traffic.timed("objects", received_bytes):
            broadcasts = []
            for sender, tensor in tensors.items():
                if tensor.numel():
                    broadcasts.append(
                        dist.broadcast(tensor, group=self.group, group_src=sender, async_op=True)
                    )
            for broadcast in broadcasts:
                broadcast.wait()

    def any(self, flag: bool) -> bool:
        """Returns whether `flag` is true on any rank. All ranks must call it."""
        return bool(self.all_reduce(torch.tensor(int(flag))))

    def all_gather_object(self, item: T) -> list[T]:
        """Returns the items of all ranks, in rank order."""
        items = [item] * self.size
        if self.size > 1:
            with self.traffic.timed("objects"):
                dist.all_gather_object(items, item, self.group)
        return items


class Mesh(Communicator):
    """The ranks of the job, arranged as three device meshes. With `rollout.ranks`, each side has its own.

    Each mesh covers all ranks, and they differ only in the axes between `pipeline` and `tensor`. Weights are
    therefore sharded over the sequence-parallel ranks as well as over the data-parallel ones:

        data * sequence = replicate * shard (of `weights`) = replicate * shard * expert (of `experts`)

    Creating a process group takes all ranks, so every group is created here. A group that was created on
    first use would hang a rank that got there alone.

    Attributes:
        compute: [pipeline, data, sequence, tensor]. It says which rank computes which tokens.
        weights: [pipeline, replicate, shard, tensor]. It says which rank stores which slice of a parameter.
        experts: [pipeline, replicate, shard, expert, tensor]. It says the same for the experts' parameters.
        data, sequence, tensor, pipeline: This rank's groups along the axes of `compute`.
        pipeline_ends: The first and the last pipeline stage, which both hold a tied embedding. The stages
            between them must not run collectives on it.
        kind: The properties of this kind of device, such as the dtype to compute in.
    """

    def __init__(self, config: ParallelConfig, heartbeat: Heartbeat | None = None) -> None:
        self.config = config
        self.heartbeat = heartbeat or Heartbeat()
        device = claim_device()
        self.device_kind = kind_of(device)
        if not dist.is_initialized():  # outside a supervised run
            _init_default_group(device)
        super().__init__(None, device)

        middle_size = self.size // (config.pipeline * config.tensor)  # data * sequence
        num_shards = middle_size if config.shard == "auto" else config.shard
        num_replicas = middle_size // num_shards
        self.compute = self._device_mesh(data=middle_size // config.sequence, sequence=config.sequence)
        self.weights = self._device_mesh(replicate=num_replicas, shard=num_shards)
        self.experts = self._device_mesh(
            replicate=num_replicas, shard=num_shards // config.expert, expert=config.expert
        )

        self.data = Group.along(self.compute, "data", self.traffic)
        self.sequence = Group.along(self.compute, "sequence", self.traffic)
        self.tensor = Group.along(self.compute, "tensor", self.traffic)
        self.pipeline = Group.along(self.compute, "pipeline", self.traffic)
        self.pipeline_ends = self._group_pipeline_ends() if config.pipeline > 1 else self.pipeline
        # NCCL needs all ranks of a group in its first call, but a pipeline's sends involve only neighbours.
        self.pipeline.all_reduce_(torch.zeros(1, device=self.device))

    def _group_pipeline_ends(self) -> Group:
        end_ranks = self.compute.mesh[[0, -1]].flatten(1)  # [2, ranks per stage]
        process_group, _ = dist.new_subgroups_by_enumeration(end_ranks.T.tolist())
        return Group(process_group, rank=int(self.pipeline.rank > 0), size=2, traffic=self.traffic)

    def _device_mesh(self, **middle_axes: int) -> DeviceMesh:
        """Creates a mesh with the pipeline axis outermost, then these axes, and the tensor axis innermost."""
        sizes = {"pipeline": self.config.pipeline, **middle_axes, "tensor": self.config.tensor}
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _init_default_group(device: torch.device) -> None:
    """Joins the ranks that a launcher has started. Without a launcher, this process is the only rank."""
    if "RANK" in os.environ:
        dist.init_process_group(backend(device))
    else:
        dist.init_process_group(backend(device), store=dist.HashStore(), rank=0, world_size=1)
