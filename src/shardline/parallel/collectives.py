"""Differentiable collectives among the ranks along one axis of the mesh.

`Group.fork` and `Group.all_reduce` are Megatron's "copy to" and "reduce from" the tensor-parallel region:

    x = group.fork(x)          # forward: nothing       backward: all-reduce
    y = local_layers(x)        # differs between the ranks
    y = group.all_reduce(y)           # forward: all-reduce    backward: nothing
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardline.parallel.traffic import Traffic


@dataclass(frozen=True)
class Group:
    """The ranks along one axis of the mesh. In a group of one rank, every collective returns its input."""

    ranks: dist.ProcessGroup
    rank: int  # this rank's index within the group
    size: int
    traffic: Traffic  # records the time and bytes of the group's collectives

    @staticmethod
    def along(mesh: DeviceMesh, axis: str, traffic: Traffic) -> "Group":
        """Returns the group that this rank belongs to along the named axis."""
        return Group(mesh.get_group(axis), mesh.get_local_rank(axis), mesh[axis].size(), traffic)

    def all_reduce_(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """All-reduces `tensor` in place and returns it. This is not differentiable."""
        if self.size > 1:
            self.traffic.all_reduce(tensor, op, self.ranks)
        return tensor

    @torch.compiler.disable
    def all_reduce(self, part: Tensor) -> Tensor:
        """Adds up the ranks' parts. All ranks must go on to compute the same thing from the sum."""
        return _Sum.apply(part, self) if self.size > 1 else part

    @torch.compiler.disable
    def fork(self, shared: Tensor) -> Tensor:
        """Marks where the ranks start to compute different things from one replicated tensor.

        The backward pass adds up the gradients of all ranks at this point.
        """
        return _Fork.apply(shared, self) if self.size > 1 else shared

    def all_to_all(self, rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
        """Runs an all-to-all along dim 0: `send[r]` rows go to rank r, and `receive[r]` rows come from it."""
        return _AllToAll.apply(rows, send, receive, self) if self.size > 1 else rows


# A group of only this rank, which works without a process group.
ALONE = Group(None, 0, 1, None)  # type: ignore[arg-type]


def _all_reduce_copy(tensor: Tensor, group: Group) -> Tensor:
    return group.all_reduce_(tensor.clone(memory_format=torch.contiguous_format))


class _Sum(torch.autograd.Function):
    """All-reduces in the forward pass, and passes the gradient through."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        return _all_reduce_copy(part, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Fork(torch.autograd.Function):
    """Passes the input through, and all-reduces the gradient."""

    @staticmethod
    def forward(ctx: Any, shared: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return shared.view_as(shared)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _all_reduce_copy(grad, ctx.group), None


class _AllToAll(torch.autograd.Function):
    """An all-to-all whose gradients travel back the way that the rows came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: Group) -> Tensor:
        ctx.send_counts = send
        ctx.receive_counts = receive
        ctx.group = group
        received = rows.new_empty(sum(receive), *rows.shape[1:])
        own_bytes = received[: receive[group.rank]].nbytes  # the rows that a rank keeps are not traffic
        with group.traffic.timed("all_to_all", received.nbytes - own_bytes):
            dist.all_to_all_single(received, rows.contiguous(), receive, send, group.ranks)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, ctx.receive_counts, ctx.send_counts, ctx.group), None, None, None
