"""What the actor minimises in a step, one update at a time."""

import numpy as np
import torch
from torch import Tensor

from shardline.algorithm.covariance import pick_clip_cov, pick_kl_cov
from shardline.algorithm.kl import estimate_kl
from shardline.algorithm.losses import importance_weights
from shardline.algorithm.schedules import clip_range
from shardline.config.schema import Config
from shardline.data.batch import Batch
from shardline.model.sharded import PolicyOutput, ShardedModel
from shardline.training.formulas import Formula
from shardline.training.updates import Columns, Metrics, Update, token_columns, token_mean


class Objective:
    def __init__(self, config: Config, formula: Formula, batch: Batch, step: int, kl_coef: float) -> None:
        self.config, self.formula, self.step, self.kl_coef = config, formula, step, kl_coef
        algorithm = self.algorithm = config.algorithm
        low, high = clip_range(
            step, config.train.steps, algorithm.clip_low, algorithm.clip_high, algorithm.clip_final
        )
        self.clip = {"clip_low": low, "clip_high": high}
        self.has_kl = config.uses_reference and config.kl.placement == "loss"
        self.has_entropy = algorithm.entropy_bonus != 0 or "entropy" in formula.reads
        normalizes = algorithm.importance != "none" and algorithm.importance_normalize
        self.importance_mean = self._mean_importance(batch) if normalizes else 1.0

    def focus(self, samples: Batch, number: int, model: ShardedModel) -> None:
        """Turns to the step's update with this number."""
        self.update = Update(samples, self.config, only_finished=self.algorithm.mask_truncated)
        columns = self.update.columns
        # Until the first update, the old policy is the present one. Taking its log-probs from the same pass
        # makes the ratio exactly 1; KL-Cov's penalty would otherwise follow the sign of a rounding error.
        unmoved = number == 0 and self.algorithm.old_logprobs == "trainer"
        self.present = columns.pop("old_log_probs", None) if unmoved else None
        if "picked" in self.formula.reads and self.formula.built_in:
            self.present = self.present if unmoved else model.forward(samples).log_probs
            columns["picked"] = self._pick(self.present, columns, number)
        self.moving = samples.lengths > 0  # the samples that may have a gradient
        if self.formula.built_in and not (self.has_kl or self.has_entropy):
            tokens = (columns["advantages"] != 0) | columns.get("picked", False)
            self.moving = torch.tensor([bool(each.any()) for each in tokens.split(samples.lengths.tolist())])
        self.moving &= self.update.weights > 0

    def loss(self, samples: list[int], policy: PolicyOutput) -> Tensor:
        """These samples' share of the update's loss."""
        if not len(policy.log_probs):  # spares a user's loss the empty case
            return policy.log_probs.sum()
        return self._terms(policy, self.update.micro_batch(samples, policy.log_probs.device))[0]

    def _terms(self, policy: PolicyOutput, columns: Columns) -> tuple[Tensor, Columns]:
        """The loss, and what to log: sums, or figures per token."""
        weights, log_probs = columns["weights"], policy.log_probs
        columns = {"old_log_probs": log_probs.detach(), **columns, "log_probs": log_probs}
        inputs = {**columns, **self.clip, "step": self.step, "entropy": policy.entropy}
        losses, terms = self.formula(inputs, len(log_probs))
        if self.algorithm.importance != "none":
            terms["importance_weight"] = self._importance(columns)[0]
            losses = losses * terms["importance_weight"] / self.importance_mean
        elif "off_policy_mask" in columns and self.algorithm.old_logprobs == "trainer":
            ratios = (columns["old_log_probs"] - columns["sampler_log_probs"]).clamp(max=20).exp()
            losses = losses * torch.where(
                columns["off_policy_mask"], ratios.clamp(max=self.algorithm.importance_cap), 1
            )
        total = terms["pg_loss"] = (weights * losses).sum()
        if self.algorithm.entropy_bonus and policy.entropy is not None:
            total = total - self.algorithm.entropy_bonus * (weights * policy.entropy).sum()
        if self.has_kl:
            kl = estimate_kl(log_probs, columns["ref_log_probs"], self.config.kl.chosen_estimator)
            terms["kl_loss"] = (weights * kl).sum()
            total = total + self.kl_coef * terms["kl_loss"]
        return total, terms

    def metrics(self, policy: PolicyOutput) -> Metrics:
        def terms(tokens: slice, columns: Columns) -> Columns:
            now = PolicyOutput(
                policy.log_probs[tokens], None if policy.entropy is None else policy.entropy[tokens]
            )
            old = columns.get("old_log_probs", now.log_probs)
            drift = {"ppo_kl": old - now.log_probs, "approx_kl": estimate_kl(old, now.log_probs, "k3")}
            return self._terms(now, columns)[1] | drift

        unclipped = {"pg_clipfrac": 0.0, "pg_clipfrac_lower": 0.0}
        return unclipped | self.update.average(terms) | {"zero_gradient_ratio": token_mean(~self.moving)}

    def _importance(self, columns: Columns) -> tuple[Tensor, Tensor]:
        log_ratios, level = columns["old_log_probs"] - columns["sampler_log_probs"], self.algorithm.importance
        return importance_weights(
            log_ratios,
            columns["lengths"],
            level,
            self.algorithm.importance_cap,
            self.algorithm.importance_floor,
        )

    def _mean_importance(self, batch: Batch) -> float:
        total, count = 0.0, 0
        for chunk in map(batch.select, batch.chunks()):
            size = (
                chunk.tokens
                if self.algorithm.importance.startswith("token")
                else int(chunk.lengths.count_nonzero())
            )
            total += size * float(self._importance(token_columns(chunk) | {"lengths": chunk.lengths})[1])
            count += size
        return total / max(count, 1) or 1.0  # a mask may leave nothing

    def _pick(self, log_probs: Tensor | None, columns: Columns, number: int) -> Tensor:
        algorithm, advantages = self.algorithm, columns["advantages"]
        if log_probs is None:  # KL-Cov in a step's only update: nothing has moved, so there is no penalty
            return torch.zeros_like(advantages, dtype=torch.bool)
        if algorithm.loss == "kl_cov":
            return pick_kl_cov(log_probs, advantages, algorithm.cov_ratio)
        draws = np.random.default_rng([self.config.seed, self.step, number]).random(len(log_probs))
        old, (low, high) = columns.get("old_log_probs", log_probs), self.clip.values()
        limits = low, high, algorithm.cov_ratio, algorithm.clip_cov_min, algorithm.clip_cov_max
        return pick_clip_cov(log_probs, old, advantages, torch.from_numpy(draws), *limits)
