"""Pipeline parallelism: which blocks a rank keeps, and the 1F1B schedule that runs them.

Every stage holds a run of consecutive blocks. Hidden states go to the next stage, and their gradients come
back. Under 1F1B, a stage first runs one warm-up forward pass for each stage after it. It then alternates one
forward and one backward pass, and ends with the backward passes that remain. With three stages and four
micro-batches, the stages work in this order:

    stage 0:  F0  F1  F2 B0  F3 B1  B2  B3
    stage 1:  F0  F1 B0  F2 B1  F3 B2  B3
    stage 2:  F0 B0  F1 B1  F2 B2  F3 B3

A stage therefore never holds the activations of more micro-batches than there are stages.

torch.distributed.pipelining is not used, because it fixes the number and shapes of the micro-batches when a
schedule is built, and packing changes both all the time. Every stage knows the length of every pack, so plain
sends and receives are enough.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardline.parallel.collectives import Group

# The offsets from a stage's rank to its neighbours.
_PREVIOUS = -1
_NEXT = 1


def partition_blocks(
    blocks: list[int], embedding: int, head: int, stages: int, min_first_blocks: int = 1
) -> list[range]:
    """Returns the block indices of each stage, chosen so that the largest stage is as small as possible.

    Args:
        blocks: The size of each block, such as its number of parameters.
        embedding: The size of the embedding, which goes with the first block.
        head: The size of the head, which goes with the last block.
        stages: The number of stages.
        min_first_blocks: The first stage gets at least this many blocks.
    """
    sizes = [sum(blocks[:min_first_blocks]), *blocks[min_first_blocks:]]
    sizes[0] += embedding
    sizes[-1] += head

    def fits(max_size: int) -> bool:
        return len(_stage_starts(sizes, max_size, stages)) <= stages

    # This is a binary search for the smallest size that fits.
    smallest_max_size = bisect_left(range(sum(sizes)), True, lo=max(sizes), key=fits)
    _, *later_starts = _stage_starts(sizes, smallest_max_size, stages)
    bounds = [0, *(start + min_first_blocks - 1 for start in later_starts), len(blocks)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _stage_starts(sizes: list[int], max_size: int, num_stages: int) -> list[int]:
    """Fills one stage after another up to `max_size`, and returns the index of each stage's first block."""
    starts = [0]
    stage_size = 0
    for index, size in enumerate(sizes):
        is_full = stage_size + size > max_size
        later_stages_need_block = len(sizes) - index <= num_stages - len(starts)  # No stage may stay empty.
        if index > 0 and (is_full or later_stages_need_block):
            starts.append(index)
            stage_size = 0
        stage_size += size
    return starts


class _Placeholder(nn.Module):
    """Replaces a module of another stage, so that the model keeps its own forward pass and module names."""

    def __init__(self, make_output: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.make_output = make_output

    def forward(self, first_input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.make_output(first_input)


class Stage:
    """This rank's stage of the pipeline. Without pipeline parallelism, it is both the first and the last."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.is_first = group.rank == 0
        self.is_last = group.rank == group.size - 1
        self.received: Tensor | None = None  # the previous stage's hidden states, during a forward pass

    def keep(self, backbone: Any, blocks: nn.ModuleList, own_blocks: range, dtype: torch.dtype) -> None:
        """Removes the modules that belong to other stages from the backbone.

        The blocks before `own_blocks` return the received hidden states, and the blocks after them return
        their input. Only the first stage keeps the embeddings, and only the last keeps the final norm.
        """
        for index in range(len(blocks)):
            if index < own_blocks.start:
                blocks[index] = _Placeholder(lambda _: self.received)
            elif index not in own_blocks:
                blocks[index] = _Placeholder(lambda hidden: hidden)

        hidden_size = backbone.config.hidden_size

        def zero_embeddings(ids: Tensor) -> Tensor:
            # The first placeholder block replaces these with the received hidden states.
            return ids.new_zeros(*ids.shape, hidden_size, dtype=dtype)

        for name, child in list(backbone.named_children()):
            if child is blocks or not list(child.parameters()):
                continue
            if isinstance(child, nn.Embedding):
                if not self.is_first:
                    setattr(backbone, name, _Placeholder(zero_embeddings))
            elif not self.is_last:
                setattr(backbone, name, nn.Identity())

    def run(
        self,
        num_micro_batches: int,
        forward: Callable[[int, Tensor | None], Tensor],
        backward: Callable[[int, Tensor, Tensor | None], None] | None,
        new_buffer: Callable[[int], Tensor],
    ) -> None:
        """Runs the micro-batches through this stage. With a single stage, this is a plain loop.

        Args:
            num_micro_batches: The number of micro-batches, which must be the same on all stages.
            forward: `forward(index, received)` returns the hidden states, or the loss on the last stage.
                `received` is None on the first stage.
            backward: `backward(index, output, output_grad)` backpropagates from what `forward` returned.
                `output_grad` is None on the last stage. Pass None to run only forward passes.
            new_buffer: `new_buffer(index)` allocates a tensor shaped like a micro-batch's hidden states.
        """
        if backward is None:
            self._run_forward_only(num_micro_batches, forward, new_buffer)
        else:
            self._run_1f1b(num_micro_batches, forward, backward, new_buffer)

    def _run_forward_only(
        self,
        num_micro_batches: int,
        forward: Callable[[int, Tensor | None], Tensor],
        new_buffer: Callable[[int], Tensor],
    ) -> None:
        for index in range(num_micro_batches):
            received = None if self.is_first else new_buffer(index)
            self._communicate(_PREVIOUS, receive=received)
            output = forward(index, received)
            if not self.is_last:
                self._communicate(_NEXT, send=output)
            del output  # Frees it before the next forward pass.

    def _run_1f1b(
        self,
        num_micro_batches: int,
        forward: Callable[[int, Tensor | None], Tensor],
        backward: Callable[[int, Tensor, Tensor | None], None],
        new_buffer: Callable[[int], Tensor],
    ) -> None:
        """Step i runs the forward pass of micro-batch i and the backward pass of `i - num_warmup`."""
        num_later_stages = self.group.size - 1 - self.group.rank
        num_warmup = min(num_later_stages, num_micro_batches)
        # The input and output of each micro-batch that waits for its backward pass, oldest first.
        in_flight: deque[tuple[Tensor | None, Tensor]] = deque()
        input_grad = None  # of the latest backward pass, for the previous stage

        for step in range(num_micro_batches + num_warmup):
            backward_index = step - num_warmup
            has_forward = step < num_micro_batches
            has_backward = backward_index >= 0

            received = new_buffer(step) if has_forward and not self.is_first else None
            self._communicate(_PREVIOUS, send=input_grad, receive=received)
            output = None
            if has_forward:
                if received is not None:
                    received.requires_grad_()
                output = forward(step, received)
                in_flight.append((received, output))

            output_grad = None
            if not self.is_last:
                output_grad = new_buffer(backward_index) if has_backward else None
                self._communicate(_NEXT, send=output, receive=output_grad)
            if has_backward:
                received, output = in_flight.popleft()
                backward(backward_index, output, output_grad)
                input_grad = None if received is None else received.grad
        self._communicate(_PREVIOUS, send=input_grad)

    def _communicate(self, neighbour: int, send: Tensor | None = None, receive: Tensor | None = None) -> None:
        """Sends to and receives from a neighbouring stage, and waits for both.

        The two go into one batch, because NCCL would deadlock on two neighbours that each send first.
        """
        if send is None and receive is None:
            return
        process_group = self.group.ranks
        peer = dist.get_global_rank(process_group, self.group.rank + neighbour)
        operations = []
        received_bytes = 0
        if send is not None:
            operations.append(dist.P2POp(dist.isend, send.detach().contiguous(), peer, process_group))
        if receive is not None:
            operations.append(dist.P2POp(dist.irecv, receive, peer, process_group))
            received_bytes = receive.nbytes
        with self.group.traffic.timed("pipeline", received_bytes):
            for work in dist.batch_isend_irecv(operations):
                work.wait()
