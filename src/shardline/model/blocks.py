"""Runs a model's transformer blocks, with fused kernels and activation checkpointing where they apply."""

from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardline.model.kernels.fusion import Fusion
from shardline.model.routing_replay import RoutingReplay
from shardline.parallel.expert import expert_modules
from shardline.runtime.heartbeat import Heartbeat


class BlockRunner:
    """Replaces the `forward` method of every block with a wrapper around the block's own code.

    The wrapper decides for each pack whether the block is compiled and whether it is recomputed in the
    backward pass. Call `prepare_for_pack` before each pack.

    Args:
        blocks: The blocks that this rank holds.
        fusion: Compiles a block's forward function, if fused kernels are on.
        heartbeat: Tells the watchdog at every block that the rank is making progress.
        fill_missing_gradients: Whether weights that a pass did not use get a gradient of zeros. FSDP2 needs
            all ranks to have gradients for the same weights.
        replay: The routing replay of these blocks, if there is one.
    """

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        fusion: Fusion,
        heartbeat: Heartbeat,
        fill_missing_gradients: bool,
        replay: RoutingReplay | None,
    ) -> None:
        self.fusion = fusion
        self.heartbeat = heartbeat
        self.fill_missing_gradients = fill_missing_gradients
        self.replay = replay
        self.num_blocks = len(blocks)
        self.num_tokens = 0  # of the current pack
        self.num_recomputed_blocks = 0  # for the current pack
        for index, block in enumerate(blocks):
            block.forward = partial(self._forward, index, block)

    def prepare_for_pack(self, tokens: int, recomputed_share: float) -> None:
        """Sets the length of the next pack, and the fraction of the blocks to recompute for it.

        The first blocks are the ones to be recomputed. The backward pass reaches them last, when the
        activations of the other blocks have been freed.
        """
        self.num_tokens = tokens
        self.num_recomputed_blocks = ceil(recomputed_share * self.num_blocks)

    def _forward(self, index: int, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.heartbeat.beat()
        # Compiling the class's function lets all blocks of that class share their graphs.
        forward = self.fusion.apply(type(block).forward, self.num_tokens)
        if index < self.num_recomputed_blocks:
            if self.replay:
                forward = self.replay.bound(forward)
            forward = partial(checkpoint, forward, use_reentrant=False)
        output = forward(block, *args, **kwargs)
        if self.fill_missing_gradients and torch.is_grad_enabled():
            return _attach_weights(block, output)
        return output


def _attach_weights(block: nn.Module, output: Any) -> Any:
    """Makes the block's hidden states depend on its weights, so that every weight gets a gradient."""
    # Experts are skipped. They always get a gradient, and they may have been sharded again by now.
    expert_prefixes = tuple(f"{name}." for name in expert_modules(block))
    weights = []
    for name, weight in block.named_parameters():
        if weight.requires_grad and not name.startswith(expert_prefixes):
            weights.append(weight)
    if isinstance(output, Tensor):
        return AddZeroGradients.apply(output, *weights)
    if type(output) is tuple:
        return (AddZeroGradients.apply(output[0], *weights), *output[1:])
    return output


class AddZeroGradients(torch.autograd.Function):
    """Passes the hidden states through, and adds zeros to the gradient of each weight."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.shapes_and_dtypes = [(weight.shape, weight.dtype) for weight in weights]
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        weight_grads = [grad.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.shapes_and_dtypes]
        return grad, *weight_grads
