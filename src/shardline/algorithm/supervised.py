"""The losses of SFT, DPO and reward models.

shardline passes each function the model outputs, columns and settings that its parameters name. Per-token
tensors are flat, and hold only the trained tokens. `lengths` says how many belong to each sample.

`sft` returns one number per token. The other two read preference pairs and return one number per pair. The
samples of a batch of pairs alternate: chosen, rejected, chosen, ...
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.algorithm.ragged import sequence_sums

Losses = tuple[Tensor, dict[str, Tensor]]  # The losses, and metrics of the same shape by name.


def sft(log_probs: Tensor) -> Losses:
    """The cross-entropy of each trained token."""
    return -log_probs, {}


def dpo(
    log_probs: Tensor,
    ref_log_probs: Tensor,
    lengths: Tensor,
    beta: float,
    loss_type: str = "sigmoid",
    label_smoothing: float = 0.0,
    sft_weight: float = 0.0,
    mean_chosen_length: float | None = None,
) -> Losses:
    """Direct preference optimization. The loss types and the metrics have TRL's names.

    `sft_weight` adds the cross-entropy per token of the chosen answers. Each pair's sum is divided by
    `mean_chosen_length`, so that the mean over the pairs is the mean over all chosen tokens. If the inputs
    are only a micro-batch, pass the mean length in the whole mini-batch.
    """
    pair_lengths = lengths.view(-1, 2)  # [pairs, 2]
    answer_log_probs = sequence_sums(log_probs, lengths).view(-1, 2)
    log_ratios = sequence_sums(log_probs - ref_log_probs, lengths).view(-1, 2)

    if loss_type in ("ipo", "sigmoid_norm"):  # These two compare the answers per token.
        losses = _preference_losses(log_ratios / pair_lengths.clamp(min=1), beta, loss_type, label_smoothing)
    else:
        losses = _preference_losses(log_ratios, beta, loss_type, label_smoothing)
    if sft_weight:
        divisor = mean_chosen_length or pair_lengths[:, 0].float().mean()
        losses = losses - sft_weight * answer_log_probs[:, 0] / divisor

    chosen_rewards, rejected_rewards = (beta * log_ratios.detach()).unbind(1)
    return losses, {
        "rewards/chosen": chosen_rewards,
        "rewards/rejected": rejected_rewards,
        "rewards/margins": chosen_rewards - rejected_rewards,
        "rewards/accuracies": chosen_rewards > rejected_rewards,
        "logps/chosen": answer_log_probs[:, 0].detach(),
        "logps/rejected": answer_log_probs[:, 1].detach(),
    }


def _preference_losses(log_ratios: Tensor, beta: float, loss_type: str, label_smoothing: float) -> Tensor:
    """[pairs, 2] -> [pairs]. `log_ratios` compares the actor with the reference, for each answer."""
    chosen, rejected = log_ratios.unbind(1)
    difference = chosen - rejected
    if loss_type in ("sigmoid", "sigmoid_norm"):
        return -F.logsigmoid(beta * difference)
    if loss_type == "hinge":
        return torch.relu(1 - beta * difference)
    if loss_type == "ipo":
        return (difference - 1 / (2 * beta)).square()
    if loss_type == "robust":
        as_labelled = -F.logsigmoid(beta * difference)
        if_swapped = -F.logsigmoid(-beta * difference)
        unbiased = (1 - label_smoothing) * as_labelled - label_smoothing * if_swapped
        return unbiased / (1 - 2 * label_smoothing)
    if loss_type == "apo_zero":
        return 1 - torch.sigmoid(beta * chosen) + torch.sigmoid(beta * rejected)
    raise ValueError(f"{loss_type!r} is not one of the values of dpo.loss.")


def reward_model(scores: Tensor, margin: Tensor | None = None) -> Losses:
    """The Bradley-Terry loss, which asks that the chosen answer scores at least `margin` above the other.

    `scores` and `margin` have one entry per sample. A pair's margin is read from its chosen sample.
    """
    chosen, rejected = scores.view(-1, 2).unbind(1)
    difference = chosen - rejected
    required = 0 if margin is None else margin.view(-1, 2)[:, 0]
    losses = -F.logsigmoid(difference - required)
    return losses, {"accuracy": difference > 0, "margin": difference.detach()}
