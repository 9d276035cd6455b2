"""The losses of RL's actor and critic, and the weights by which their tokens are multiplied.

Each loss returns one number per token, and a dict of per-token metrics to log. shardline passes it the model
outputs, columns and settings that its parameters name, and then weights the tokens by
`algorithm.aggregation`. Only the model outputs `log_probs`, `entropy` and `values` carry a gradient. A loss
is called on a few whole responses at a time, so it must not take statistics over the batch.

A token's *ratio* is its probability under the actor now, divided by its probability before the step's first
update. The losses share these parameters:

    log_probs       [tokens]    the actor's log-probs in this pass
    old_log_probs   [tokens]    the actor's log-probs before the step's first update
    advantages      [tokens]    the result of the advantage function
    lengths         [samples]   the number of tokens in each response

Parameters such as `clip_low`, `dual_clip` and `value_clip` are the settings of the same names in the config's
section `algorithm`. Log-ratios are clamped before `exp` only to prevent an overflow.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline.algorithm.advantages import raw_gae
from shardline.algorithm.ragged import per_token, sequence_means, sequence_sums

Losses = tuple[Tensor, dict[str, Tensor]]  # Each token's loss, and a dict of per-token metrics.


def ppo(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> Losses:
    """PPO's loss, which clips the ratio to the range from `1 - clip_low` to `1 + clip_high`.

    `dual_clip` also caps the ratio where the advantage is negative.
    """
    ratios = (log_probs - old_log_probs).clamp(-20, 20).exp()
    losses, is_clipped = clipped_surrogate(ratios, advantages, clip_low, clip_high)
    if dual_clip is None:
        return losses, {"pg_clipfrac": is_clipped}
    max_losses = -advantages * dual_clip
    is_capped = (advantages < 0) & (losses > max_losses)
    metrics = {"pg_clipfrac": is_clipped, "pg_clipfrac_lower": is_capped}
    return torch.where(is_capped, max_losses, losses), metrics


def gspo(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    lengths: Tensor,
    clip_low: float,
    clip_high: float,
) -> Losses:
    """PPO's loss with one ratio per response: the geometric mean of its tokens' ratios."""
    mean_log_ratios = per_token(sequence_means(log_probs.detach() - old_log_probs, lengths), lengths)
    # The second term is 0, and gives each token the gradient of its own log-prob.
    ratios = (mean_log_ratios + (log_probs - log_probs.detach())).clamp(max=10).exp()
    losses, is_clipped = clipped_surrogate(ratios, advantages, clip_low, clip_high)
    return losses, {"pg_clipfrac": is_clipped}


def cispo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Losses:
    """The policy gradient, weighted by the clipped ratio. Unlike in PPO, a clipped token keeps a gradient."""
    ratios = (log_probs.detach() - old_log_probs).clamp(-20, 20).exp()
    weights = ratios.clamp(1 - clip_low, 1 + clip_high)
    return -weights * advantages * log_probs, {"pg_clipfrac": weights != ratios}


def sapo(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, sapo_tau: Sequence[float]) -> Losses:
    """Replaces PPO's clip with a sigmoid gate, whose slope is 1 at a ratio of 1.

    `sapo_tau` holds the gate's temperatures for positive and for negative advantages.
    """
    positive_tau, negative_tau = sapo_tau
    ratios = (log_probs - old_log_probs).clamp(-20, 20).exp()
    taus = torch.full_like(advantages, negative_tau).masked_fill(advantages > 0, positive_tau)
    return -advantages * 4 / taus * (taus * (ratios - 1)).sigmoid(), {}


def dppo_tv(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> Losses:
    """DPPO with total variation: it bounds how far a token's probability moves, and not its ratio."""
    distances = (log_probs.detach().exp() - old_log_probs.exp()).abs()
    return _dppo(log_probs, old_log_probs, advantages, distances, clip_low, clip_high, dual_clip)


def dppo_kl(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> Losses:
    """DPPO with the binary KL, whose two outcomes are the sampled token and any other token."""
    probs = log_probs.detach().exp()
    old_probs = old_log_probs.exp()
    of_token = old_probs * (old_log_probs - log_probs.detach())
    of_others = (1 - old_probs) * ((1 - old_probs + 1e-8) / (1 - probs + 1e-8)).log()
    return _dppo(log_probs, old_log_probs, advantages, of_token + of_others, clip_low, clip_high, dual_clip)


def _dppo(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    divergences: Tensor,
    low: float,
    high: float,
    max_ratio: float | None,
) -> Losses:
    """The policy gradient, weighted by the ratio.

    A token is masked if it has moved the way that its advantage pushes it, and its divergence is above `high`
    for a rise or `low` for a fall.
    """
    log_ratios = log_probs.detach() - old_log_probs
    rose_too_far = (log_ratios > 0) & (divergences > high)
    fell_too_far = (log_ratios < 0) & (divergences > low)
    is_masked = torch.where(advantages > 0, rose_too_far, fell_too_far)
    ratios = log_ratios.clamp(-20, 20).exp()
    weights = ratios if max_ratio is None else ratios.clamp(max=max_ratio)
    metrics = {"pg_clipfrac": is_masked, "pg_clipfrac_lower": (weights < ratios) & ~is_masked}
    return -weights.masked_fill(is_masked, 0) * advantages * log_probs, metrics


def geo_mean(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    lengths: Tensor,
    clip_low: float,
    clip_high: float,
) -> Losses:
    """GMPO: a response's mean advantage times the geometric mean of its tokens' clipped ratios.

    The clips bound the log-ratio, on the side to which the advantage pushes it. Every token gets its
    response's loss, so the tokens must be aggregated by "seq-mean-token-mean".
    """
    log_ratios = log_probs - old_log_probs
    clipped = log_ratios.clamp(-clip_low, clip_high)
    signs = advantages.sign()
    # As in PPO, each token takes whichever of its two log-ratios gives the larger loss.
    pessimistic = signs * torch.minimum(signs * log_ratios, signs * clipped)
    ratios = sequence_means(pessimistic, lengths).clamp(max=20).exp()
    losses = -sequence_means(advantages, lengths) * ratios
    is_outside = clipped != log_ratios
    metrics = {"pg_clipfrac": is_outside & (signs > 0), "pg_clipfrac_lower": is_outside & (signs < 0)}
    return per_token(losses, lengths), metrics


def plain(log_probs: Tensor, advantages: Tensor) -> Losses:
    """The policy gradient of REINFORCE, without a ratio."""
    return -advantages * log_probs, {}


def kl_cov(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, picked: Tensor, kl_cov_coef: float
) -> Losses:
    """The unclipped loss, with a KL penalty where the mask `picked` is true. See `covariance.pick_kl_cov`."""
    log_ratios = log_probs - old_log_probs
    return -advantages * log_ratios.exp() + kl_cov_coef * picked * log_ratios.abs(), {}


def clip_cov(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    picked: Tensor,
    clip_low: float,
    clip_high: float,
) -> Losses:
    """PPO's loss, or 0 where the mask `picked` is true. See `covariance.pick_clip_cov`."""
    ratios = (log_probs - old_log_probs).exp()
    losses, _ = clipped_surrogate(ratios, advantages, clip_low, clip_high)
    return losses.masked_fill(picked, 0), {"pg_clipfrac": picked}


# With these losses, a token has no gradient if its advantage is 0, unless KL-Cov has `picked` it.
# The trainer skips the backward pass of responses that have only such tokens.
POLICY_GRADIENT_LOSSES = (ppo, gspo, cispo, sapo, dppo_tv, dppo_kl, geo_mean, plain, kl_cov, clip_cov)


def clipped_surrogate(ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Returns the larger of the unclipped and the clipped loss, and a mask of where the clip took effect."""
    unclipped = -advantages * ratios
    clipped = -advantages * ratios.clamp(1 - low, 1 + high)
    is_clipped = clipped > unclipped
    return torch.where(is_clipped, clipped, unclipped), is_clipped


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, value_clip: float) -> Losses:
    """The critic's squared error. Moving more than `value_clip` from the old value gains nothing."""
    unclipped = (values - returns).square()
    clipped = (values.clamp(old_values - value_clip, old_values + value_clip) - returns).square()
    is_clipped = clipped > unclipped
    return 0.5 * torch.where(is_clipped, clipped, unclipped), {"vf_clipfrac": is_clipped}


def gae_value_loss(
    values: Tensor,
    old_values: Tensor,
    rewards: Tensor,
    lengths: Tensor,
    gamma: float,
    lam: float,
    value_clip: float,
) -> Losses:
    """`value_loss` that computes its own returns from `old_values`.

    In a step's first update, `old_values` can come from the same pass, which saves `critic.values(batch)`.
    """
    returns = old_values + raw_gae(rewards, old_values, lengths, gamma, lam)
    return value_loss(values, old_values, returns, value_clip)


def aggregation_weights(lengths: Tensor, mode: str, scale: int) -> Tensor:
    """Returns, for each response of a mini-batch, the weight that each of its tokens has in the loss.

    The loss is then a weighted sum, so it does not depend on how micro-batches and ranks divide the work.
    `scale` is the token count by which "seq-mean-token-sum-norm" divides.
    """
    num_tokens = max(int(lengths.sum()), 1)
    num_responses = max(int(lengths.count_nonzero()), 1)
    divisors: dict[str, Tensor | int] = {
        "token-mean": num_tokens,
        "seq-mean-token-sum": num_responses,
        "seq-mean-token-mean": num_responses * lengths.clamp(min=1),
        "seq-mean-token-sum-norm": num_responses * scale,
    }
    return torch.ones(len(lengths), dtype=torch.float64) / divisors[mode]


def importance_weights(
    log_ratios: Tensor, lengths: Tensor, level: str, cap: float, floor: float | None = None
) -> tuple[Tensor, Tensor]:
    """Returns per-token weights that correct for the gap between trainer and engine, and their mean.

    `log_ratios` are the trainer's log-probs minus the engine's. `level` is `algorithm.importance`:

        token, sequence             the ratio of a token or of a whole response, capped at `cap`
        token_mask, sequence_mask   that ratio if it is between `floor` and `cap`, and otherwise 0
        geometric_mask              1 if the response's geometric mean ratio is between them, and otherwise 0

    The mean is over tokens for the token levels, and over responses for the others.
    """
    is_per_token = level.startswith("token")
    if level == "geometric_mask":
        log_ratios = sequence_means(log_ratios, lengths)
    elif not is_per_token:
        log_ratios = sequence_sums(log_ratios, lengths)
    ratios = log_ratios.clamp(-20, 20).exp()

    if level.endswith("_mask"):
        in_range = (ratios >= (floor or 0)) & (ratios <= cap)
        weights = in_range.to(ratios.dtype) if level == "geometric_mask" else in_range * ratios
    else:
        weights = ratios.clamp(max=cap)
    if is_per_token:
        return weights, weights.mean()
    mean = (weights * (lengths > 0)).sum() / lengths.count_nonzero()
    return per_token(weights, lengths), mean
