"""All-gather and reduce-scatter on flat buffers, the two collectives of FSDP2.

gloo's own versions copy the whole buffer into fresh memory more than once, which costs several times as much
as the transfer. On CPUs, the ranks therefore send their parts to each other directly. In round d, every rank
sends to the rank d places ahead and receives from the rank d places behind. With three ranks:

    round 1:  0 -> 1   1 -> 2   2 -> 0
    round 2:  0 -> 2   1 -> 0   2 -> 1

In an all-gather, a rank sends its own part. In a reduce-scatter, it sends its contribution to the receiver's
part. On GPUs and with other backends, these functions call torch's collectives.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.runtime.device import is_gpu


def all_gather(whole: Tensor, part: Tensor, group: Any, async_op: bool = False) -> Any:
    """Fills `whole` [ranks * n] with every rank's `part` [n]. Returns a work handle, or None if done."""
    if not _sends_directly(group, part):
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch renamed it
        return gather(whole, part, group=group, async_op=async_op)
    parts = whole.view(group.size(), -1)  # [ranks, n]
    parts[group.rank()].copy_(part)
    for distance in range(1, group.size()):
        sender = (group.rank() - distance) % group.size()
        _send_and_receive(part, parts[sender], distance, group)
    return None


def reduce_scatter(part: Tensor, whole: Tensor, op: Any, group: Any, async_op: bool = False) -> Any:
    """Reduces `whole` [ranks * n] over the ranks, and writes this rank's slice into `part` [n].

    Returns a work handle, or None if the result is already there.
    """
    if not _sends_directly(group, part) or op != dist.ReduceOp.SUM:
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # torch renamed it
        return scatter(part, whole, op=op, group=group, async_op=async_op)
    parts = whole.view(group.size(), -1)  # [ranks, n]
    incoming = part  # The first round receives straight into the result, so two ranks need no buffer.
    for distance in range(1, group.size()):
        if distance == 2:
            incoming = torch.empty_like(part)
        receiver = (group.rank() + distance) % group.size()
        _send_and_receive(parts[receiver], incoming, distance, group)
        if incoming is not part:
            part += incoming
    part += parts[group.rank()]
    return None


def _sends_directly(group: Any, part: Tensor) -> bool:
    return dist.get_backend(group) == "gloo" and not is_gpu(part.device) and group.size() > 1


def _send_and_receive(outgoing: Tensor, incoming: Tensor, distance: int, group: Any) -> None:
    """Sends to the rank `distance` places ahead, and receives from the rank `distance` places behind."""
    sender = (group.rank() - distance) % group.size()
    receiver = (group.rank() + distance) % group.size()
    transfers = [
        dist.irecv(incoming, group=group, group_src=sender),
        dist.isend(outgoing, group=group, group_dst=receiver),
    ]
    for transfer in transfers:
        if transfer is not None:
            transfer.wait()
