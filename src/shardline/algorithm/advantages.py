"""Advantage functions. Each returns one number per token, and sees all samples of a step at once.

shardline passes a function the columns and settings that its parameters name:

    rewards   [tokens]    the score on a response's last token, minus each token's KL penalty
    values    [tokens]    the critic's values
    totals    [samples]   each response's score minus its KL penalty
    groups    [samples]   an id that is equal for the responses to one prompt
    lengths   [samples]   the number of tokens in each response

Two more columns cost extra work, so they exist only when they are needed:

    greedy_scores    [samples]   with `algorithm.advantage=remax`: the score of a greedy response
    sum_pi_squared   [tokens]    if the function names it: the sum of the actor's squared probabilities

A token's "rewards to go" are the sum of `rewards` from that token to the end of its response.
"""

import torch
from torch import Tensor

from shardline.algorithm.ragged import discounted_sums, per_token, running_sums, tokens_after, whiten


def raw_gae(rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalized advantage estimation, without whitening. Adding `values` gives the critic's targets.

    `gamma` is the discount per token, and `lam` is GAE's lambda, which trades bias for variance.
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

    `parts` [rewards, samples] holds the scores of each reward, and `part_weights` [rewards] their weights.
    """
    weighted = [
        weight * grpo(scores, groups, lengths, divide_by_std)
        for scores, weight in zip(parts, part_weights, strict=True)
    ]
    return whiten(torch.stack(weighted).sum(0))


def remax(rewards: Tensor, greedy_scores: Tensor, lengths: Tensor) -> Tensor:
    """The rewards to go, minus the score of a greedy response to the same prompt."""
    return discounted_sums(rewards, lengths, 1.0) - per_token(greedy_scores, lengths)


def optimal_token_baseline(
    rewards: Tensor,
    old_log_probs: Tensor,
    sum_pi_squared: Tensor,
    groups: Tensor,
    lengths: Tensor,
    importance_weights: Tensor | None = None,
) -> Tensor:
    """The rewards to go, minus their weighted mean over the group's responses at the same position.

    A response's weight is the squared norm of the gradients of its log-probs with respect to the logits,
    summed over its tokens so far. At a position that only one response reaches, the baseline is 0.
    """
    returns = discounted_sums(rewards, lengths, 1.0)
    probs = old_log_probs.exp()
    # For a near-certain token, rounding can put the sum of all squares below the token's own square.
    squares_of_others = (sum_pi_squared - probs.square()).clamp(min=0)
    squared_norms = (1 - probs).square() + squares_of_others
    if importance_weights is not None:
        squared_norms = squared_norms * importance_weights.square()
    weights = running_sums(squared_norms, lengths)

    slots = _position_slots(groups, lengths)  # `bincount` then sums over a group's tokens at one position.
    baselines = slots.bincount(weights * returns) / (slots.bincount(weights) + 1e-8)
    baselines = baselines.masked_fill(slots.bincount() < 2, 0)
    return returns - baselines[slots]


def _position_slots(groups: Tensor, lengths: Tensor) -> Tensor:
    """Returns an index for each token that is equal for the tokens of one group at one position."""
    group_ids, group_index = groups.unique(return_inverse=True)
    longest = lengths.new_zeros(len(group_ids)).scatter_reduce(0, group_index, lengths, "amax")
    first_slots = longest.cumsum(0) - longest  # [groups]
    last_slots = first_slots[group_index] + lengths - 1  # [samples]
    return per_token(last_slots, lengths) - tokens_after(lengths)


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
