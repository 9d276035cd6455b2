"""Samples the next token. Its randomness depends only on the request's seed and the token's index.

A sample is therefore the same whichever batch, rank or step it is drawn in. The sampler uses the Gumbel-max
trick: it divides each probability by an exponential random number and takes the largest quotient. Rounding
errors in the logits then change a token only at a near tie, whereas they would shift every interval of a
cumulative sum.

The trick is applied twice, so that a row needs only 2 * sqrt(vocabulary size) random numbers. A vocabulary
of 9 tokens is cut into 3 blocks of 3. Three numbers choose a block by the blocks' total probabilities, and
three more choose a token within that block.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.engine.interface import SamplingParams

# The constants of the SplitMix64 generator, as signed 64-bit integers because torch computes in int64.
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
SPLITMIX_MULTIPLIER_1 = 0xBF58476D1CE4E5B9 - 2**64
SPLITMIX_MULTIPLIER_2 = 0x94D049BB133111EB - 2**64


class SamplerOutput(NamedTuple):
    token_ids: Tensor  # [rows]
    log_probs: Tensor  # [rows], before top-k and top-p, or after them if there is a sampling mask
    sampling_mask: Tensor | None  # [rows, top_k], the ids that were allowed, padded with the sampled id


class BannedTokens:
    """Tokens that get a probability of zero, such as the placeholders of images."""

    def __init__(self, ids: Iterable[int] = (), device: torch.device | None = None) -> None:
        self.ids = torch.tensor(list(ids), dtype=torch.long, device=device)

    def exclude(self, logits: Tensor) -> Tensor:
        """Changes `logits` [rows, vocabulary] in place, and returns them."""
        return logits.index_fill_(1, self.ids, -math.inf) if len(self.ids) else logits


def sampler_key(sampling: SamplingParams) -> tuple[float, ...]:
    """The settings that change what a decode step computes. Limits and stops are applied on the host."""
    return (
        sampling.temperature,
        sampling.top_p,
        sampling.top_k,
        sampling.return_sampling_mask,
        sampling.return_routed_experts,
    )


def can_sample_together(first: SamplingParams, second: SamplingParams) -> bool:
    """Whether two requests may be in one batch, since a batch is sampled with one set of settings."""
    return sampler_key(first) == sampler_key(second)


def sample_tokens(
    logits: Tensor, seeds: Tensor, token_indices: Tensor, sampling: SamplingParams
) -> SamplerOutput:
    """Samples one token for each row.

    Args:
        logits: [rows, vocabulary]
        seeds: [rows], the seeds of the rows' requests.
        token_indices: [rows], the index that the new token has in its response.
        sampling: The settings of all rows.
    """
    logits = logits.float()
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    log_probs = logits.log_softmax(-1)

    if sampling.temperature == 0:
        token_ids = log_probs.argmax(-1)
    else:
        probs = _apply_top_k_top_p(log_probs.exp(), sampling)
        if sampling.return_sampling_mask:
            # The mask has exactly `top_k` entries, so a token that ties for the last one may be left out.
            top_probs, top_ids = probs.topk(sampling.top_k)
            probs = probs.zero_().scatter_(1, top_ids, top_probs)
            log_probs -= top_probs.sum(-1, keepdim=True).log()
        token_ids = _gumbel_max(probs, seeds, token_indices)

    token_log_probs = log_probs.gather(1, token_ids[:, None])[:, 0]
    sampling_mask = None
    if sampling.return_sampling_mask:
        sampling_mask = top_ids.where(top_probs > 0, token_ids[:, None])
    return SamplerOutput(token_ids, token_log_probs, sampling_mask)


def _apply_top_k_top_p(probs: Tensor, sampling: SamplingParams) -> Tensor:
    """Zeroes, in place, the tokens that top-k or top-p excludes.

    Both look at the whole distribution: top-p does not renormalize after top-k. Tokens that tie with the
    last allowed one stay.
    """
    uses_top_k = 0 < sampling.top_k < probs.shape[1]
    if not uses_top_k and sampling.top_p == 1:
        return probs
    sorted_probs = probs.topk(sampling.top_k).values if uses_top_k else probs.sort(descending=True).values
    last_allowed = (sorted_probs.cumsum(-1)[:, :-1] < sampling.top_p).sum(-1, keepdim=True)  # [rows, 1]
    threshold = sorted_probs.gather(1, last_allowed)
    return probs.masked_fill_(probs < threshold, 0)


def _gumbel_max(probs: Tensor, seeds: Tensor, token_indices: Tensor) -> Tensor:
    """Chooses a block of the vocabulary and then a token in it. `probs` need not be normalized."""
    num_rows, vocab_size = probs.shape
    block_size = math.isqrt(vocab_size - 1) + 1  # also the number of blocks
    padding = block_size * block_size - vocab_size
    blocks = F.pad(probs, (0, padding)).view(num_rows, block_size, block_size)
    noise = exponential_noise(seeds, token_indices, 2 * block_size)

    block = (blocks.sum(-1) / noise[:, :block_size]).argmax(-1)  # [rows]
    block_probs = blocks[torch.arange(num_rows, device=block.device), block]  # [rows, block_size]
    block_start = block * block_size
    return block_start + (block_probs / noise[:, block_size:]).argmax(-1)


def exponential_noise(seeds: Tensor, token_indices: Tensor, count: int) -> Tensor:
    """Returns [rows, count] exponential random numbers of mean 1.

    A row holds the numbers `token_index * count` and onward of its seed's SplitMix64 stream. That generator
    computes any number of its stream directly, so no state has to be carried from token to token.
    """
    counters = token_indices[:, None] * count + torch.arange(1, count + 1, device=seeds.device)
    bits = _splitmix64(_splitmix64(seeds)[:, None] + counters * SPLITMIX_INCREMENT)
    top_52_bits = _unsigned_shift(bits, 12)  # few enough that a float64 holds them exactly, with the 0.5
    uniform = (top_52_bits.double() + 0.5) / 2**52  # strictly between 0 and 1
    return -uniform.log()


def _splitmix64(bits: Tensor) -> Tensor:
    bits = (bits ^ _unsigned_shift(bits, 30)) * SPLITMIX_MULTIPLIER_1
    bits = (bits ^ _unsigned_shift(bits, 27)) * SPLITMIX_MULTIPLIER_2
    return bits ^ _unsigned_shift(bits, 31)


def _unsigned_shift(bits: Tensor, distance: int) -> Tensor:
    """Shifts right as if the int64 were unsigned."""
    return (bits >> distance) & ((1 << (64 - distance)) - 1)
