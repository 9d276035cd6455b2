"""Log-probs and entropy from hidden states, without ever holding all the logits.

The vocabulary is taken a block at a time, and the backward pass computes each block again. Blocks of
vocabulary rather than of tokens mean that each row of the weight's gradient is written once, and that a
vocabulary split over ranks is only more blocks.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.model.kernels.fusion import Fusion
from shardline.parallel.collectives import Group
from shardline.runtime.cpu import float32_linear, linear
from shardline.runtime.device import kind_of

RULED_OUT = -1e9  # as a logit. Finite, since it is multiplied by its probability of 0


@dataclass(frozen=True)
class Head:
    """logits = cap(scale * (weight @ hidden + bias)) / temperature"""

    temperature: float = 1.0
    scale: float = 1.0
    softcap: float | None = None
    group: Group | None = None  # the ranks that split the vocabulary
    first_id: int = 0  # of this rank's part
    logits_at_once: int | None = None
    fusion: Fusion = Fusion()

    def blocks(self, hidden: Tensor, weight: Tensor) -> list[slice]:
        at_once = self.logits_at_once or kind_of(hidden.device).logits_at_once
        width = max(1, at_once // max(1, len(hidden)) // 64) * 64
        return [slice(start, start + width) for start in range(0, len(weight), width)]

    def logits(self, products: Tensor) -> Tensor:
        """In place."""
        if torch.compiler.is_compiling():
            products = products.clone()  # costs a fused kernel nothing, and spares it writing to its input
        if self.softcap:
            return products.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
        return products if self.scale == self.temperature else products.mul_(self.scale / self.temperature)


def log_probs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    head: Head,
    entropy: bool,
    kept: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Float32, one of each per row of `hidden`. The entropy is zero unless asked for.

    With `kept`, each row's distribution is over those ids alone.
    """
    return _LogProbs.apply(hidden, weight, bias, targets, head, entropy, kept)


def ruled_out(kept: Tensor, logits: Tensor) -> Tensor:
    """Which of the logits are not in the columns `kept`, some of which may lie outside them."""
    width = logits.shape[1]
    mask = torch.ones(len(logits), width + 2, dtype=torch.bool, device=logits.device)
    return mask.scatter_(1, kept.clamp(-1, width) + 1, False)[:, 1:-1]


def _logits(products: Tensor, kept: Tensor | None, head: Head) -> Tensor:
    logits = head.logits(products)
    return logits if kept is None else logits.masked_fill_(ruled_out(kept, logits), RULED_OUT)


def _within(block: slice, head: Head, *ids: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each - (head.first_id + block.start) for each in ids]


def _products(hidden: Tensor, weight: Tensor, bias: Tensor | None, block: slice) -> Tensor:
    return float32_linear(hidden, weight[block], None if bias is None else bias[block])


def _locate(wanted: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The column of each row's target, and whether it is in this block at all."""
    columns = wanted.clamp(0, logits.shape[1] - 1)
    return columns[:, None], (columns == wanted)[:, None]


def _add_block(
    products: Tensor,
    wanted: Tensor,
    kept: Tensor | None,
    peak: Tensor,
    sums: Tensor,
    head: Head,
    entropy: bool,
) -> tuple[Tensor, Tensor]:
    """`sums` has three rows: exp(logit - peak), the same weighted by the logit, and the target's logit."""
    logits = _logits(products, kept, head)
    columns, inside = _locate(wanted, logits)
    mass, moment, picked = sums
    higher = torch.maximum(peak, logits.amax(1))
    fading, shares = (peak - higher).exp(), (logits - higher[:, None]).exp_()
    mass = mass * fading + shares.sum(1)
    if entropy:
        moment = moment * fading + shares.mul_(logits).sum(1)
    return higher, torch.stack([mass, moment, picked + (logits.gather(1, columns) * inside).squeeze(1)])


def _block_gradient(
    products: Tensor,
    wanted: Tensor,
    kept: Tensor | None,
    log_total: Tensor,
    mean_logit: Tensor,
    pull: Tensor,
    entropy_pull: Tensor | None,
    head: Head,
    dtype: torch.dtype,
) -> Tensor:
    """Of the products. The pulls are the log-prob's gradient and the entropy's, times the head's slope."""

    def gradient(logits: Tensor, as_target: Tensor | None = None) -> Tensor:
        push = -pull if entropy_pull is None else (logits - mean_logit).mul_(-entropy_pull).sub_(pull)
        grad = (logits - log_total).exp_().mul_(push)
        if as_target is not None:
            grad += as_target
        if head.softcap:
            grad *= 1 - (logits * (head.temperature / head.softcap)).square()
        return grad.to(dtype)

    logits = _logits(products, kept, head)
    columns, inside = _locate(wanted, logits)
    # A likely target's two terms nearly cancel, so they are added before the rounding.
    return gradient(logits).scatter_(1, columns, gradient(logits.gather(1, columns), pull * inside))


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        entropy: bool,
        kept: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        peak = torch.full((len(hidden),), -torch.inf, device=hidden.device)
        sums = torch.zeros(3, len(hidden), device=hidden.device)
        add_block = head.fusion.apply(_add_block, len(hidden))
        for block in head.blocks(hidden, weight):
            wanted = _within(block, head, targets, kept)
            peak, sums = add_block(_products(hidden, weight, bias, block), *wanted, peak, sums, head, entropy)
        if head.group and head.group.size > 1:
            earlier, peak = peak, head.group.reduce(peak.clone(), dist.ReduceOp.MAX)
            sums[:2] *= (earlier - peak).exp()
            head.group.reduce(sums)
        mass, moment, picked = sums
        log_total, mean_logit = peak + mass.log(), moment / mass
        ctx.save_for_backward(hidden, weight, bias, targets, kept, log_total, mean_logit)
        ctx.head = head
        ctx.set_materialize_grads(False)
        return picked - log_total, log_total - mean_logit if entropy else torch.zeros_like(mass)

    @staticmethod
    def backward(
        ctx: Any, log_prob_grad: Tensor | None, entropy_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, kept, log_total, mean_logit = ctx.saved_tensors
        head: Head = ctx.head
        if log_prob_grad is None:
            log_prob_grad = torch.zeros_like(log_total)
        slope = head.scale / head.temperature
        pulls = [None if grad is None else slope * grad[:, None] for grad in (log_prob_grad, entropy_grad)]
        per_row = log_total[:, None], mean_logit[:, None], *pulls
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        block_gradient = head.fusion.apply(_block_gradient, len(hidden))
        for block in head.blocks(hidden, weight):
            wanted = _within(block, head, targets, kept)
            grad = block_gradient(
                _products(hidden, weight, bias, block), *wanted, *per_row, head, weight.dtype
            )
            hidden_grad += linear(grad, weight[block].T)
            if weight_grad is not None:
                weight_grad[block] = linear(grad.T, hidden.T)
            if bias_grad is not None:
                bias_grad[block] = grad.sum(0)
        if head.group:
            head.group.reduce(hidden_grad)
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None, None, None
