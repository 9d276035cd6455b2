"""Draws the next token, with randomness that depends on the sample's seed and the token's index alone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.engine.interface import SamplingParams


def draw_tokens(
    logits: Tensor, seeds: Tensor, indices: Tensor, sampling: SamplingParams
) -> tuple[Tensor, ...]:
    """Each row's token, and its log-prob before top-p and top-k. With `masks`: after, and the ids they left.

    Candidates race, each with its probability over an exponential number (Gumbel-max). Rounding then
    changes a draw only at a near tie, whereas it would shift every interval of a cumulative sum. Blocks
    of tokens race first, then the winner's tokens, so a row needs only 2 * sqrt(vocabulary) numbers.
    """
    scaled = logits.float()
    if sampling.temperature not in (0, 1):
        scaled = scaled / sampling.temperature
    log_probs = scaled.log_softmax(-1)
    rows, vocabulary = log_probs.shape
    if sampling.temperature == 0:
        tokens = log_probs.argmax(-1)
    else:
        side = math.isqrt(vocabulary - 1) + 1
        probs = _truncate(log_probs.exp(), sampling)
        if sampling.return_sampling_mask:
            shares, kept = probs.topk(sampling.top_k)
            probs = probs.zero_().scatter_(1, kept, shares)  # a tie for the last place has no room
            log_probs -= shares.sum(-1, keepdim=True).log()
        blocks = F.pad(probs, (0, side * side - vocabulary)).view(rows, side, side)
        noise = exponentials(seeds, indices, 2 * side)
        block = (blocks.sum(-1) / noise[:, :side]).argmax(-1)
        members = blocks[torch.arange(rows, device=block.device), block]
        tokens = block * side + (members / noise[:, side:]).argmax(-1)
    drawn = tokens, log_probs.gather(1, tokens[:, None])[:, 0]
    return (*drawn, kept.where(shares > 0, tokens[:, None])) if sampling.return_sampling_mask else drawn


def _truncate(probs: Tensor, sampling: SamplingParams) -> Tensor:
    """Zeroes what top-k or top-p leaves out. Both look at the whole distribution, and ties stay."""
    by_rank = 0 < sampling.top_k < probs.shape[1]
    if not by_rank and sampling.top_p == 1:
        return probs
    best = probs.topk(sampling.top_k).values if by_rank else probs.sort(descending=True).values
    last = (best.cumsum(-1)[:, :-1] < sampling.top_p).sum(-1, keepdim=True)
    return probs.masked_fill_(probs < best.gather(1, last), 0)


def exponentials(seeds: Tensor, indices: Tensor, count: int) -> Tensor:
    """Numbers `index * count` and onward of each seed's SplitMix64 stream, as exponentials of mean 1."""
    counters = indices[:, None] * count + torch.arange(1, count + 1, device=seeds.device)
    bits = _mix(_mix(seeds)[:, None] + counters * _signed(0x9E3779B97F4A7C15))
    return -((_shift(bits, 12).double() + 0.5) / 2**52).log()


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shift(bits, 31)


def _shift(bits: Tensor, by: int) -> Tensor:
    """A right shift that treats int64 as unsigned."""
    return (bits >> by) & ((1 << (64 - by)) - 1)


def _signed(constant: int) -> int:
    return constant - (1 << 64)
