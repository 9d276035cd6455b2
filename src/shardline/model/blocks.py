"""How the transformer blocks run: fused or not, and which of them drop their activations."""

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
    """Takes over the blocks' forward passes."""

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        fusion: Fusion,
        heartbeat: Heartbeat,
        sparse: bool,
        replay: RoutingReplay | None,
    ) -> None:
        """`sparse`: a pass may skip weights, yet FSDP2 needs every rank to have the same gradients."""
        self.sparse, self.replay = sparse, replay
        self.fusion, self.heartbeat, self.count = fusion, heartbeat, len(blocks)
        self.tokens = self.recomputed = 0
        for index, block in enumerate(blocks):
            block.forward = partial(self._forward, index, block)

    def expect(self, tokens: int, recomputed_share: float) -> None:
        """Before each pack. The first blocks are recomputed: by their turn, the others' memory is free."""
        self.tokens, self.recomputed = tokens, ceil(recomputed_share * self.count)

    def _forward(self, index: int, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.heartbeat.beat()
        forward = self.fusion.apply(type(block).forward, self.tokens)
        if index < self.recomputed:
            forward = partial(
                checkpoint, self.replay.bound(forward) if self.replay else forward, use_reentrant=False
            )
        output = forward(block, *args, **kwargs)
        if not (self.sparse and torch.is_grad_enabled()):
            return output
        # Experts always get a gradient, and may have been sharded again by now.
        experts = tuple(f"{name}." for name in expert_modules(block))
        weights = [
            w for name, w in block.named_parameters() if w.requires_grad and not name.startswith(experts)
        ]
        if isinstance(output, Tensor):
            return _Touch.apply(output, *weights)
        return (_Touch.apply(output[0], *weights), *output[1:]) if type(output) is tuple else output


class _Touch(torch.autograd.Function):
    """Gives each weight a gradient, if only of zeros."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *weights: Tensor) -> Tensor:
        ctx.kinds = [(weight.shape, weight.dtype) for weight in weights]
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *(grad.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.kinds)
