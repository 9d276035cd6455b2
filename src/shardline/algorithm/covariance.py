"""Picks the tokens whose updates KL-Cov and Clip-Cov hold back, to keep the entropy from collapsing.

Both look at the covariance between a token's log-prob and its advantage, over all tokens of a mini-batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardline.algorithm.losses import clip_cov, clipped_surrogate, kl_cov


def covariances(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """Returns each token's contribution to the covariance."""
    return (advantages - advantages.mean()) * (log_probs - log_probs.mean())


def pick_kl_cov(log_probs: Tensor, advantages: Tensor, cov_ratio: float) -> Tensor:
    """Returns a mask of the share `cov_ratio` of tokens that have the largest covariance."""
    return _mask_of_largest(covariances(log_probs, advantages), cov_ratio)


def pick_clip_cov(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    draws: Tensor,
    clip_low: float,
    clip_high: float,
    cov_ratio: float,
    clip_cov_min: float,
    clip_cov_max: float,
) -> Tensor:
    """Returns a mask of random tokens whose covariance is within the bounds and that PPO has not clipped.

    `draws` has a uniform random number for each token. The eligible tokens with the largest draws are picked.
    """
    ratios = (log_probs - old_log_probs).exp()
    _, is_clipped = clipped_surrogate(ratios, advantages, clip_low, clip_high)
    covariance = covariances(log_probs, advantages)
    eligible = (covariance > clip_cov_min) & (covariance < clip_cov_max) & ~is_clipped
    return _mask_of_largest(torch.where(eligible, draws, -1), cov_ratio) & eligible


def _mask_of_largest(values: Tensor, share: float) -> Tensor:
    count = min(max(1, int(share * len(values))), len(values))
    return torch.zeros_like(values, dtype=torch.bool).index_fill(0, values.topk(count).indices, True)


# For each loss that reads the input `picked`, the function that computes it.
TOKEN_PICKERS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    kl_cov: pick_kl_cov,
    clip_cov: pick_clip_cov,
}
