"""Advantage functions. Each returns one number per token, and sees all samples of a step at once.

shardline passes a function the columns and settings that its parameters name:

    rewards   [tokens]    the score on a response's last token, minus each token's KL penalty
    values    [tokens]    the critic's values
    totals    [samples]   each response's score minus its KL penalty
    groups    [samples]   an id that is equal for the responses to one prompt
    lengths   [samples]   the number of tokens in each response
"""

import torch
from torch import Tensor

from shardline.algorithm.ragged import discounted_sums, per_token, tokens_after, whiten


def raw_gae(rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalized advantage estimation, without whitening. Adding `values` gives the critic's targets.

    The value after a response's last token is 0, even if the response was cut off.
    """
    next_values = torch.where(tokens_after(lengths) > 0, values.roll(-1), 0)
    deltas = rewards + gamma * next_values - values
    return discounted_sums(deltas, lengths, gamma * lam)


def gae(
    rewards: Tensor,
    values: Tensor,
    lengths: Tensor,
    gamma: float,
    lam: float,
    raw_advantages: Tensor | None = None,
) -> Tensor:
    """GAE, whitened over the step. `raw_advantages` is the result of `raw_gae`, if you have it."""
    if raw_advantages is None:
        raw_advantages = raw_gae(rewards, values, lengths, gamma, lam)
    return whiten(raw_advantages)


def reinforce_plus_plus(
    rewards: Tensor, lengths: Tensor, gamma: float, returns: Tensor | None = None
) -> Tensor:
    """The discounted returns, whitened over the step. Pass them as `returns` if you have them already."""
    if returns is None:
        returns = discounted_sums(rewards, lengths, gamma)
    return whiten(returns)


def grpo(totals: Tensor, groups: Tensor, lengths: Tensor, divide_by_std: bool) -> Tensor:
    """Each total minus its group's mean, divided by the group's standard deviation.

    With `divide_by_std=False`, this is Dr. GRPO.
    """
    advantages, group_sizes = centre_in_groups(totals, groups)
    if divide_by_std:
        variances = group_reduce(advantages.square(), groups, "sum") / (group_sizes - 1)
        deviations = torch.where(group_sizes > 1, variances.sqrt(), 1)
        advantages = advantages / (deviations + 1e-6)
    return per_token(advantages, lengths)


def rloo(totals: Tensor, groups: Tensor, lengths: Tensor) -> Tensor:
    """Each total minus the mean of the other totals in its group."""
    centred, group_sizes = centre_in_groups(totals, groups)
    return per_token(centred * group_sizes / (group_sizes - 1).clamp(min=1), lengths)


def reinforce_plus_plus_baseline(totals: Tensor, groups: Tensor, lengths: Tensor) -> Tensor:
    """Each total minus its group's mean, whitened over all tokens of the step."""
    centred, _ = centre_in_groups(totals, groups)
    return whiten(per_token(centred, lengths))


def gpg(totals: Tensor, groups: Tensor, lengths: Tensor) -> Tensor:
    """Each total minus its group's mean, divided by the share of responses whose total is not 0."""
    centred, _ = centre_in_groups(totals, groups)
    num_nonzero = totals.count_nonzero().clamp(min=1)
    return per_token(centred * len(totals) / num_nonzero, lengths)


def gdpo(parts: Tensor, part_weights: Tensor, groups: Tensor, lengths: Tensor, divide_by_std: bool) -> Tensor:
    """GRPO on each reward separately. The weighted sum of the results is whitened.

    `parts` has shape [rewards, samples], and `part_weights` has shape [rewards].
    """
    weighted = [
        weight * grpo(scores, groups, lengths, divide_by_std)
        for scores, weight in zip(parts, part_weights, strict=True)
    ]
    return whiten(torch.stack(weighted).sum(0))


def none(rewards: Tensor) -> Tensor:
    """Zeros, for a run that learns from a teacher alone."""
    return torch.zeros_like(rewards)


def with_teacher(
    advantages: Tensor,
    old_log_probs: Tensor,
    teacher_log_probs: Tensor,
    coef: float = 1.0,
    clamp: float | None = None,
) -> Tensor:
    """On-policy distillation: adds `coef` * (teacher's log-prob - actor's) to each advantage."""
    difference = teacher_log_probs - old_log_probs
    if clamp:
        difference.clamp_(-clamp, clamp)
    return difference.mul_(coef).add_(advantages)


def centre_in_groups(totals: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each total minus its group's mean, and its group's size. A group of one keeps its total."""
    group_sizes = group_reduce(torch.ones_like(totals), groups, "sum")
    # The mean of equal numbers can be off by a rounding error, which GRPO's division would blow up.
    # Subtracting the maximum first makes equal numbers exactly 0.
    shifted = totals - group_reduce(totals, groups, "amax")
    centred = shifted - group_reduce(shifted, groups, "mean")
    return torch.where(group_sizes > 1, centred, totals), group_sizes


def group_reduce(numbers: Tensor, groups: Tensor, how: str) -> Tensor:
    """Returns, for each sample, the "sum", "mean", "amax" or "amin" of `numbers` over the sample's group."""
    group_ids, group_index = groups.unique(return_inverse=True)
    per_group = numbers.new_zeros(len(group_ids)).scatter_reduce(
        0, group_index, numbers, how, include_self=False
    )
    return per_group[group_index]
