"""Computes log-probs and entropy from hidden states, without ever holding all the logits.

The logits are computed for one block of the vocabulary at a time, and folded into a running softmax as in
flash attention. With `m` the largest logit so far, each token keeps three sums over the blocks:

    exp_sum      = sum(exp(logit - m))
    weighted_sum = sum(exp(logit - m) * logit)
    target_logit = the logit of the token's target, once its block has come

After the last block, with `lse = m + log(exp_sum)`:

    log_prob = target_logit - lse
    entropy  = lse - weighted_sum / exp_sum

The backward pass computes each block of logits again, apart from the first few, which a CPU keeps.

Splitting the vocabulary rather than the tokens has two benefits: each row of the weight's gradient is written
only once, and a vocabulary that is split over tensor parallel ranks is just more blocks.

In this module, "raw logits" are the output of the linear layer, before `Head.logits` transforms them.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.model.kernels.fusion import Fusion
from shardline.parallel.collectives import ALONE, Group
from shardline.runtime.cpu import float32_linear, linear
from shardline.runtime.device import kind_of

# The logit of an id outside the sampling mask. It is finite because the entropy multiplies it by 0.
MASKED_LOGIT = -1e9
BLOCK_SIZE_MULTIPLE = 64


@dataclass(frozen=True)
class Head:
    """Describes how a language model head turns hidden states into logits.

    The formula is `logits = cap(scale * (weight @ hidden + bias)) / temperature`.
    """

    temperature: float = 1.0
    scale: float = 1.0
    softcap: float | None = None  # if set, cap(x) = softcap * tanh(x / softcap)
    group: Group | None = None  # the ranks that split the vocabulary
    first_id: int = 0  # the first token id in this rank's part of the vocabulary
    logits_per_chunk: int | None = None  # the number of logits in a block; None takes the device's default
    max_kept_logits: int = 0  # how many logits the forward pass keeps for the backward pass
    fusion: Fusion = Fusion()  # compiles the work on each block
    excluded_ids: tuple[int, ...] = ()  # these get no probability, such as the placeholders of images

    def blocks(self, hidden: Tensor, weight: Tensor) -> list[slice]:
        """Splits the rows of `weight` into blocks that give about `logits_per_chunk` logits each."""
        max_logits = self.logits_per_chunk or kind_of(hidden.device).logits_per_chunk
        ids_per_block = max_logits // max(1, len(hidden))
        block_size = max(1, ids_per_block // BLOCK_SIZE_MULTIPLE) * BLOCK_SIZE_MULTIPLE
        return [slice(start, start + block_size) for start in range(0, len(weight), block_size)]

    def logits(self, raw_logits: Tensor) -> Tensor:
        """Applies the scale, the soft cap and the temperature. This may overwrite `raw_logits`."""
        if torch.compiler.is_compiling():
            # The copy is free in a fused kernel, and spares the kernel from writing to its input.
            raw_logits = raw_logits.clone()
        if self.softcap:
            return raw_logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
        if self.scale == self.temperature:
            return raw_logits
        return raw_logits.mul_(self.scale / self.temperature)


class LogitReader(Protocol):
    """Collects a statistic of the logits, without a gradient. `logit_readers.py` has the implementations."""

    def add_block(self, logits: Tensor, first_id: int) -> None:
        """Takes [tokens, block] logits, which it may overwrite. `first_id` is the id of the first column."""

    def finish(self, lse: Tensor, group: Group) -> None:
        """Takes the whole vocabulary's log-sum-exp, and combines the blocks of the ranks in `group`."""


class HeadOutputs(NamedTuple):
    log_probs: Tensor  # [tokens]
    entropies: Tensor  # [tokens]
    other_log_probs: Tensor | None  # [tokens, k]


def head_outputs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    head: Head,
    entropy: bool,
    sampling_mask: Tensor | None = None,
    other_ids: Tensor | None = None,
    reader: LogitReader | None = None,
) -> HeadOutputs:
    """Returns the log-prob of each target and the entropy of each distribution, in float32.

    Args:
        hidden: [tokens, hidden_size].
        weight: [vocabulary, hidden_size], or this rank's rows of it.
        bias: [vocabulary], or this rank's part of it.
        targets: [tokens], the ids whose log-probs are returned.
        head: How the logits are computed.
        entropy: Whether to compute the entropy. If false, zeros are returned for it.
        sampling_mask: [tokens, k]. If given, each token's distribution covers only these ids.
        other_ids: [tokens, k]. If given, the log-probs of these ids are returned too, with gradients.
        reader: If given, it is shown every block of logits.
    """
    if not torch.is_grad_enabled():
        head = replace(head, max_kept_logits=0)
    return HeadOutputs(
        *_LogProbs.apply(hidden, weight, bias, targets, head, entropy, sampling_mask, other_ids, reader)
    )


def outside_sampling_mask(allowed_columns: Tensor, logits: Tensor) -> Tensor:
    """Returns booleans in the shape of `logits` that are true for all but each row's allowed columns.

    `allowed_columns` is [tokens, k]. Entries that lie outside the columns of `logits` are ignored.
    """
    num_columns = logits.shape[1]
    # A spare column on each side receives the entries that are out of range.
    mask = torch.ones(len(logits), num_columns + 2, dtype=torch.bool, device=logits.device)
    return mask.scatter_(1, allowed_columns.clamp(-1, num_columns) + 1, False)[:, 1:-1]


def _raw_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, block: slice, head: Head) -> Tensor:
    """Returns the linear layer's output for one block of the vocabulary, as float32 [tokens, block].

    The columns of excluded ids hold minus infinity, by which `_masked_logits` finds them.
    """
    block_bias = None if bias is None else bias[block]
    raw_logits = float32_linear(hidden, weight[block], block_bias)
    for token_id in head.excluded_ids:
        column = token_id - (head.first_id + block.start)
        if 0 <= column < raw_logits.shape[1]:
            raw_logits[:, column] = -torch.inf
    return raw_logits


def _block_columns(ids: Tensor | None, block: slice, head: Head) -> Tensor | None:
    """Converts token ids to columns of a block. The ids of other blocks end up out of range."""
    if ids is None:
        return None
    return ids - (head.first_id + block.start)


def _masked_logits(raw_logits: Tensor, allowed_columns: Tensor | None, head: Head) -> Tensor:
    # A soft cap would turn minus infinity into a logit with some probability.
    is_excluded = raw_logits[:1].isneginf() if head.excluded_ids else None  # [1, block]
    logits = head.logits(raw_logits)
    if is_excluded is not None:
        logits.masked_fill_(is_excluded, MASKED_LOGIT)
    if allowed_columns is None:
        return logits
    return logits.masked_fill_(outside_sampling_mask(allowed_columns, logits), MASKED_LOGIT)


def _locate_targets(target_columns: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the targets' columns clamped into the block, and which targets are in it, as [tokens, 1]."""
    columns = target_columns.clamp(0, logits.shape[1] - 1)
    return columns[:, None], (columns == target_columns)[:, None]


def _locate_others(other_ids: Tensor, block: slice, head: Head, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Like `_locate_targets`, for the ids [tokens, k]."""
    other_columns = other_ids - (head.first_id + block.start)
    columns = other_columns.clamp(0, logits.shape[1] - 1)
    return columns, columns == other_columns


def _add_block(
    raw_logits: Tensor,
    target_columns: Tensor,
    allowed_columns: Tensor | None,
    max_logit: Tensor,
    sums: Tensor,
    head: Head,
    entropy: bool,
) -> tuple[Tensor, Tensor]:
    """Folds one block into the running softmax, and returns the new `max_logit` and `sums`.

    `max_logit` is [tokens]. `sums` is [3, tokens], and holds the three sums of the module's docstring.
    This function is compiled when fused kernels are on.
    """
    logits = _masked_logits(raw_logits, allowed_columns, head)  # [tokens, block]
    columns, in_block = _locate_targets(target_columns, logits)
    exp_sum, weighted_sum, target_logit = sums
    new_max_logit = torch.maximum(max_logit, logits.amax(1))
    rescale = (max_logit - new_max_logit).exp()
    exps = (logits - new_max_logit[:, None]).exp_()
    exp_sum = exp_sum * rescale + exps.sum(1)
    if entropy:
        weighted_sum = weighted_sum * rescale + exps.mul_(logits).sum(1)
    target_logit = target_logit + (logits.gather(1, columns) * in_block).squeeze(1)
    return new_max_logit, torch.stack([exp_sum, weighted_sum, target_logit])


def _block_gradient(
    raw_logits: Tensor,
    target_columns: Tensor,
    allowed_columns: Tensor | None,
    lse: Tensor,
    mean_logit: Tensor,
    log_prob_grad: Tensor,
    total_grad: Tensor,
    entropy_grad: Tensor | None,
    head: Head,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the gradient of one block of raw logits, as [tokens, block] in `dtype`.

    For a logit with probability `p`, the derivatives are:

        d log_prob / d logit = (1 if it is the target's logit, else 0) - p
        d entropy / d logit  = -p * (logit - mean_logit)

    `total_grad` is `log_prob_grad` plus the gradients of any other ids' log-probs, which have the same -p.
    `lse`, `mean_logit` and the incoming gradients are [tokens, 1]. The gradients must already be
    multiplied by `head.scale / head.temperature`. This function is compiled when fused kernels are on.
    """

    def gradient(logits: Tensor, target_term: Tensor | None = None) -> Tensor:
        if entropy_grad is None:
            factor = -total_grad
        else:
            factor = (logits - mean_logit).mul_(-entropy_grad).sub_(total_grad)
        grad = (logits - lse).exp_().mul_(factor)
        if target_term is not None:
            grad += target_term
        if head.softcap:  # the derivative of tanh is 1 - tanh^2
            grad *= 1 - (logits * (head.temperature / head.softcap)).square()
        return grad.to(dtype)

    logits = _masked_logits(raw_logits, allowed_columns, head)
    columns, in_block = _locate_targets(target_columns, logits)
    block_grad = gradient(logits)
    # For a likely target, 1 and -p nearly cancel. Its entry is computed again, so that the two terms are
    # added before they are rounded to `dtype`.
    target_grad = gradient(logits.gather(1, columns), log_prob_grad * in_block)
    return block_grad.scatter_(1, columns, target_grad)


def _own_terms(other_grad: Tensor, other_logits: Tensor, head: Head) -> Tensor:
    """Returns the part of each other id's gradient that reaches only its own raw logit, as [tokens, k]."""
    if head.softcap:
        other_grad = other_grad * (1 - (other_logits * (head.temperature / head.softcap)).square())
    return other_grad.masked_fill(other_logits == MASKED_LOGIT, 0)


class _LogProbs(torch.autograd.Function):
    """Implements `head_outputs`."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        entropy: bool,
        sampling_mask: Tensor | None,
        other_ids: Tensor | None,
        reader: LogitReader | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        num_tokens = len(hidden)
        max_logit = torch.full((num_tokens,), -torch.inf, device=hidden.device)
        sums = torch.zeros(3, num_tokens, device=hidden.device)
        other_logits = None if other_ids is None else torch.zeros(other_ids.shape, device=hidden.device)
        add_block = head.fusion.apply(_add_block, num_tokens)
        ctx.kept_logits = {}  # by the first row of their block
        for block in head.blocks(hidden, weight):
            target_columns = _block_columns(targets, block, head)
            allowed_columns = _block_columns(sampling_mask, block, head)
            raw_logits = _raw_logits(hidden, weight, bias, block, head)
            if num_tokens * (block.start + raw_logits.shape[1]) <= head.max_kept_logits:
                ctx.kept_logits[block.start] = raw_logits.clone()  # `add_block` may overwrite the original.
            if reader or other_ids is not None:
                logits = _masked_logits(raw_logits.clone(), allowed_columns, head)
                if other_ids is not None and other_logits is not None:
                    columns, in_block = _locate_others(other_ids, block, head, logits)
                    other_logits += logits.gather(1, columns) * in_block
                if reader:
                    reader.add_block(logits, head.first_id + block.start)
                del logits
            max_logit, sums = add_block(
                raw_logits, target_columns, allowed_columns, max_logit, sums, head, entropy
            )
            del raw_logits  # This frees them before the next block's are computed.
        if head.group and head.group.size > 1:
            local_max_logit = max_logit
            max_logit = head.group.all_reduce_(local_max_logit.clone(), dist.ReduceOp.MAX)
            sums[:2] *= (local_max_logit - max_logit).exp()  # the target's logit needs no rescaling
            head.group.all_reduce_(sums)
            if other_logits is not None:
                head.group.all_reduce_(other_logits)

        exp_sum, weighted_sum, target_logit = sums
        lse = max_logit + exp_sum.log()
        mean_logit = weighted_sum / exp_sum
        if reader:
            reader.finish(lse, head.group or ALONE)
        ctx.save_for_backward(
            hidden, weight, bias, targets, sampling_mask, lse, mean_logit, other_ids, other_logits
        )
        ctx.head = head
        ctx.set_materialize_grads(False)  # an output that the loss ignores then has None as its gradient
        log_probs = target_logit - lse
        entropies = lse - mean_logit if entropy else torch.zeros_like(exp_sum)
        other_log_probs = None if other_logits is None else other_logits - lse[:, None]
        return log_probs, entropies, other_log_probs

    @staticmethod
    def backward(
        ctx: Any, log_prob_grad: Tensor | None, entropy_grad: Tensor | None, other_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, sampling_mask, lse, mean_logit, other_ids, other_logits = (
            ctx.saved_tensors
        )
        head: Head = ctx.head
        if log_prob_grad is None:
            log_prob_grad = torch.zeros_like(lse)
        # These four become [tokens, 1], to broadcast over a block of logits.
        logit_scale = head.scale / head.temperature
        log_prob_grad = logit_scale * log_prob_grad[:, None]
        if entropy_grad is not None:
            entropy_grad = logit_scale * entropy_grad[:, None]
        lse = lse[:, None]
        mean_logit = mean_logit[:, None]

        total_grad = log_prob_grad
        own_terms = None
        if other_grad is not None:
            own_terms = _own_terms(logit_scale * other_grad, other_logits, head)
            total_grad = log_prob_grad + logit_scale * other_grad.sum(1, keepdim=True)

        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        block_gradient = head.fusion.apply(_block_gradient, len(hidden))
        for block in head.blocks(hidden, weight):
            target_columns = _block_columns(targets, block, head)
            allowed_columns = _block_columns(sampling_mask, block, head)
            raw_logits = ctx.kept_logits.pop(block.start, None)
            if raw_logits is None:
                raw_logits = _raw_logits(hidden, weight, bias, block, head)
            logits_grad = block_gradient(  # [tokens, block]
                raw_logits,
                target_columns,
                allowed_columns,
                lse,
                mean_logit,
                log_prob_grad,
                total_grad,
                entropy_grad,
                head,
                weight.dtype if own_terms is None else torch.float32,
            )
            del raw_logits  # This frees them before the products allocate their results.
            if own_terms is not None:  # They nearly cancel the -p terms, so they are added before rounding.
                columns, in_block = _locate_others(other_ids, block, head, logits_grad)
                logits_grad = logits_grad.scatter_add_(1, columns, own_terms * in_block).to(weight.dtype)
            hidden_grad += linear(logits_grad, weight[block].T)
            if weight_grad is not None:
                weight_grad[block] = linear(logits_grad.T, hidden.T)
            if bias_grad is not None:
                bias_grad[block] = logits_grad.sum(0)
        if head.group:
            head.group.all_reduce_(hidden_grad)
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None, None, None, None, None
