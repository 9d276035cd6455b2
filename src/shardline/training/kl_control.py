"""The weight of the KL to the reference model, which may adapt from step to step."""

import math

import torch

from shardline.algorithm.kl import adapt_coefficient, estimate_kl
from shardline.algorithm.ragged import sequence_sums
from shardline.config.schema import KlConfig
from shardline.data.batch import Batch
from shardline.training.step import Metrics
from shardline.training.summary import mean_or_zero


class KLController:
    def __init__(self, settings: KlConfig) -> None:
        self.settings = settings
        self.coef = settings.coef

    def end_step(self, batch: Batch) -> Metrics:
        """Returns the step's KL metrics, and then moves the coefficient toward `kl.target`.

        The batch must have the columns `old_log_probs` and `ref_log_probs`.
        """
        settings = self.settings
        sums = []
        for chunk in map(batch.select, batch.chunks()):
            kl = estimate_kl(chunk["old_log_probs"], chunk["ref_log_probs"], settings.chosen_estimator)
            sums.append(sequence_sums(kl, chunk.lengths))
        sample_means = torch.cat(sums) / batch.lengths
        observed_kl = mean_or_zero(sample_means[batch.lengths > 0])

        metrics = {
            "actor/ref_kl": mean_or_zero(batch["old_log_probs"] - batch["ref_log_probs"]),
            "actor/kl_coef": self.coef,
        }
        if settings.placement == "reward":
            metrics["actor/reward_kl_penalty"] = observed_kl
            metrics["actor/reward_kl_penalty_coeff"] = self.coef
        if settings.target is not None and math.isfinite(observed_kl):
            self.coef = adapt_coefficient(
                self.coef, observed_kl, settings.target, len(batch), settings.horizon
            )
        return metrics

    def state_dict(self) -> dict[str, float]:
        return {"kl_coef": self.coef, "configured_kl_coef": self.settings.coef}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Restores an adapted coefficient, unless the user has changed `kl.coef` or removed `kl.target`."""
        if self.settings.target is not None and state["configured_kl_coef"] == self.settings.coef:
            self.coef = state["kl_coef"]
