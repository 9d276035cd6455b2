"""FSDP2's two collectives on flat buffers.

gloo's own copy the whole buffer into fresh memory more than once, which costs several times the transfer.
On CPUs, ranks therefore swap their parts directly.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.runtime.device import is_gpu


def all_gather(whole: Tensor, part: Tensor, group: Any, async_op: bool = False) -> Any:
    if not _on_gloo(group, part):
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch renamed it
        return gather(whole, part, group=group, async_op=async_op)
    parts = whole.view(group.size(), -1)
    parts[group.rank()].copy_(part)
    for distance in range(1, group.size()):
        _swap(part, parts[(group.rank() - distance) % group.size()], distance, group)
    return None


def reduce_scatter(part: Tensor, whole: Tensor, op: Any, group: Any, async_op: bool = False) -> Any:
    if not _on_gloo(group, part) or op != dist.ReduceOp.SUM:
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        return scatter(part, whole, op=op, group=group, async_op=async_op)
    parts, arrived = whole.view(group.size(), -1), part
    for distance in range(1, group.size()):
        arrived = torch.empty_like(part) if distance == 2 else arrived
        _swap(parts[(group.rank() + distance) % group.size()], arrived, distance, group)
        if arrived is not part:
            part += arrived
    part += parts[group.rank()]
    return None


def _on_gloo(group: Any, part: Tensor) -> bool:
    return dist.get_backend(group) == "gloo" and not is_gpu(part.device) and group.size() > 1


def _swap(outgoing: Tensor, incoming: Tensor, distance: int, group: Any) -> None:
    """Sends to the rank `distance` ahead, and receives from the one as far behind."""
    rank, size = group.rank(), group.size()
    transfers = [
        dist.irecv(incoming, group=group, group_src=(rank - distance) % size),
        dist.isend(outgoing, group=group, group_dst=(rank + distance) % size),
    ]
    for transfer in filter(None, transfers):
        transfer.wait()
