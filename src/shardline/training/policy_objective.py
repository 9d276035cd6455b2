"""The actor's objective: a policy loss with importance weights, an entropy bonus and KL terms."""

from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor

from shardline.algorithm.covariance import TOKEN_PICKERS
from shardline.algorithm.kl import estimate_kl
from shardline.algorithm.losses import (
    POLICY_GRADIENT_LOSSES,
    aggregation_weights,
    geo_mean,
    importance_weights,
    kl_cov,
)
from shardline.algorithm.ragged import per_token
from shardline.algorithm.schedules import clip_range
from shardline.config.schema import AlgorithmConfig, DpoConfig, TeacherConfig
from shardline.data.batch import Batch, Column
from shardline.errors import UserError
from shardline.model.extra_outputs import TeacherKl
from shardline.training.functions import AlgorithmFunction
from shardline.training.objective import LossInputs, Objective, Outputs, Terms


@dataclass(frozen=True)
class LossSettings:
    """The settings that turn a loss function's numbers into the loss of a mini-batch."""

    algorithm: AlgorithmConfig
    total_steps: int
    loss_scale: int  # The token count by which `seq-mean-token-sum-norm` divides.
    kl_loss_estimator: str | None  # None if the KL to the reference is not part of the loss.
    seed: int
    teacher: TeacherConfig = TeacherConfig()
    dpo: DpoConfig = DpoConfig()  # Only the supervised methods read this.

    def sample_weights(self, batch: Batch, skip_truncated: bool = False, aggregation: str = "") -> Tensor:
        """Returns the weight of each sample's tokens in the loss. `aggregation` replaces the config's."""
        is_included = torch.tensor(
            [sample.finish_reason == "stop" or not skip_truncated for sample in batch.samples]
        )
        included_lengths = batch.lengths * is_included
        aggregation = aggregation or self.algorithm.aggregation
        weights = aggregation_weights(included_lengths, aggregation, self.loss_scale)
        return weights.float() * is_included


class PolicyObjective(Objective):
    """The actor's loss on one mini-batch.

    If `on_policy` is set, the actor has not changed since it produced the old log-probs. They are then taken
    from the same pass as the new ones. That makes the ratio exactly 1, where a separate pass would leave
    rounding errors whose sign KL-Cov's penalty would follow.
    """

    loss_metric = "pg_loss"
    output_names = ("log_probs", "entropy")

    def __init__(
        self,
        loss: AlgorithmFunction,
        batch: Batch,
        settings: LossSettings,
        step: int,
        kl_coef: float,
        on_policy: bool,
    ) -> None:
        algorithm = settings.algorithm
        low, high = clip_range(
            step, settings.total_steps, algorithm.clip_low, algorithm.clip_high, algorithm.clip_final
        )
        self.clip_range = {"clip_low": low, "clip_high": high}
        constants = asdict(algorithm) | self.clip_range | {"step": step}
        super().__init__(loss, batch, settings.sample_weights(batch, algorithm.mask_truncated), constants)
        # The entropy bonus and the KL terms always follow the config's aggregation. GMPO's loss is by its
        # definition a mean over responses.
        self.columns["term weights"] = Column(self.sample_weights, "sample")
        if loss.built_in is geo_mean:
            self.sample_weights = settings.sample_weights(
                batch, algorithm.mask_truncated, "seq-mean-token-mean"
            )
        self.settings = settings
        self.distils = bool(settings.teacher.path and settings.teacher.top_k)
        self.algorithm = algorithm
        self.kl_coef = kl_coef
        self.needs_entropy = algorithm.entropy_bonus != 0 or "entropy" in loss.inputs
        self.importance_mean = 1.0  # With algorithm.importance_normalize, the weights are divided by this.
        self.picks_tokens = loss.built_in in TOKEN_PICKERS and "picked" not in batch

        self.use_columns("old_log_probs", "sampler_log_probs", "off_policy_mask", "ref_log_probs")
        if on_policy:
            self.columns.pop("old_log_probs", None)
        self._require_columns(on_policy)

    def _require_columns(self, on_policy: bool) -> None:
        supplied = [*self.constants, *self.output_names]
        if on_policy:
            supplied.append("old_log_probs")
        if self.picks_tokens:
            supplied.append("picked")
        self.loss.require_inputs(self.batch.keys(), supplied)

        needed_by = {}
        if self.settings.kl_loss_estimator:
            needed_by["ref_log_probs"] = "kl.placement=loss"
        if self.distils:
            needed_by["teacher_top_ids"] = needed_by["teacher_top_log_probs"] = "teacher.top_k"
        if "off_policy_mask" in self.batch:
            needed_by["old_log_probs"] = "rollout.carry_over or rollout.lag"
        if self.algorithm.importance != "none":
            needed_by["old_log_probs"] = needed_by["sampler_log_probs"] = "algorithm.importance"
        for name, setting in needed_by.items():
            if name not in self.batch and name not in supplied:
                raise UserError(
                    f"{setting} needs the column {name!r}. Set batch[{name!r}] before the first update."
                )

    def teacher_kl(self, samples: list[int]) -> TeacherKl | None:
        """Returns what the model must compute for the loss of `teacher.top_k`, in a pass over `samples`."""
        if not self.distils:
            return None
        batch = self.batch
        tokens = slice(None) if len(samples) == len(batch) else batch.token_index(samples)
        return TeacherKl(
            teacher_ids=batch["teacher_top_ids"][tokens],
            teacher_log_probs=batch["teacher_top_log_probs"][tokens],
            min_log_prob=self.settings.teacher.min_log_prob,
            clamp=self.settings.teacher.clamp,
        )

    def loss_inputs(self, inputs: LossInputs, outputs: Outputs) -> LossInputs:
        # This pass's log-probs stand in for the old ones, unless `inputs` has that column.
        return {"old_log_probs": outputs["log_probs"].detach(), **super().loss_inputs(inputs, outputs)}

    def token_losses(self, inputs: LossInputs) -> tuple[Tensor, Terms]:
        losses, terms = super().token_losses(inputs)
        if self.algorithm.importance != "none":
            terms["importance_weight"], _ = engine_importance_weights(inputs, self.algorithm)
            losses = losses * terms["importance_weight"] / self.importance_mean
        elif "off_policy_mask" in inputs and self.algorithm.old_logprobs == "trainer":
            # Tokens from older weights, by carry-over or by a lag, are always corrected.
            ratios = (inputs["old_log_probs"] - inputs["sampler_log_probs"]).clamp(max=20).exp()
            capped_ratios = ratios.clamp(max=self.algorithm.importance_cap)
            losses = losses * torch.where(inputs["off_policy_mask"], capped_ratios, 1)
        return losses, terms

    def total_loss(self, inputs: LossInputs) -> tuple[Tensor, Terms]:
        total, terms = super().total_loss(inputs)
        weights = per_token(inputs["term weights"], inputs["lengths"])
        if self.algorithm.entropy_bonus:
            total = total - self.algorithm.entropy_bonus * (weights * inputs["entropy"]).sum()
        if self.settings.kl_loss_estimator:
            kl = estimate_kl(inputs["log_probs"], inputs["ref_log_probs"], self.settings.kl_loss_estimator)
            terms["kl_loss"] = (weights * kl).sum()
            total = total + self.kl_coef * terms["kl_loss"]
        if self.distils:
            terms["distillation_loss"] = (weights * inputs["teacher_kl"]).sum()
            terms["student_mass"] = inputs["student_mass"]
            total = total + self.settings.teacher.coef * terms["distillation_loss"]
        return total, terms

    def metric_terms(self, inputs: LossInputs) -> Terms:
        return super().metric_terms(inputs) | {
            "ppo_kl": inputs["old_log_probs"] - inputs["log_probs"],
            "approx_kl": estimate_kl(inputs["old_log_probs"], inputs["log_probs"], "k3"),
        }

    def differentiate_group_loss(self, outputs: Outputs) -> None:
        if (
            self.algorithm.importance != "none"
            or self.algorithm.mask_truncated
            or "off_policy_mask" in self.batch
        ):
            raise UserError(
                f"{self.loss.title} returns one number per group, but algorithm.importance, "
                "algorithm.mask_truncated, rollout.carry_over and rollout.lag act on each token's loss. "
                "Turn them off."
            )
        super().differentiate_group_loss(outputs)

    def picking_has_no_effect(self) -> bool:
        """KL-Cov penalizes how far a token has moved, which is nothing in a step's only update."""
        return self.loss.built_in is kl_cov and "old_log_probs" not in self.batch

    def pick_no_tokens(self) -> None:
        self.columns["picked"] = Column(torch.zeros(self.batch.tokens, dtype=torch.bool), "token")

    def pick_tokens(self, log_probs: Tensor, update_number: int) -> None:
        """Adds the input `picked` of KL-Cov and Clip-Cov, which is chosen over the whole mini-batch."""
        picker = AlgorithmFunction(TOKEN_PICKERS[self.loss.built_in])
        inputs = {name: column.values for name, column in self.columns.items()}
        if "draws" in picker.inputs:
            generator = np.random.default_rng([self.settings.seed, self.constants["step"], update_number])
            inputs["draws"] = torch.from_numpy(generator.random(len(log_probs)))
        self.columns["picked"] = Column(picker(self.loss_inputs(inputs, {"log_probs": log_probs})), "token")

    def samples_with_gradient(self) -> Tensor:
        """Returns a mask that is False for the samples whose gradient is certain to be zero."""
        has_gradient = self.batch.lengths > 0
        has_other_terms = self.settings.kl_loss_estimator or self.needs_entropy or self.distils
        if self.loss.built_in in POLICY_GRADIENT_LOSSES and not has_other_terms:
            active_tokens = self.batch["advantages"] != 0
            if "picked" in self.columns:
                active_tokens |= self.columns["picked"].values
            by_sample = active_tokens.split(self.batch.lengths.tolist())
            has_gradient = torch.tensor([bool(tokens.any()) for tokens in by_sample])
        return has_gradient & (self.sample_weights > 0)


def engine_importance_weights(
    columns: LossInputs | Batch, algorithm: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Returns the per-token weights that correct for the engine's log-probs, and their mean."""
    log_ratios = columns["old_log_probs"] - columns["sampler_log_probs"]
    return importance_weights(
        log_ratios,
        columns["lengths"],
        algorithm.importance,
        algorithm.importance_cap,
        algorithm.importance_floor,
    )


def mean_importance_weight(batch: Batch, algorithm: AlgorithmConfig) -> float:
    """Returns the mean over the batch's tokens, or over its responses for a sequence-level correction."""
    total = 0.0
    count = 0
    for chunk in map(batch.select, batch.chunks()):
        is_per_token = algorithm.importance.startswith("token")
        size = chunk.tokens if is_per_token else int(chunk.lengths.count_nonzero())
        total += size * float(engine_importance_weights(chunk, algorithm)[1])
        count += size
    return total / max(count, 1) or 1.0  # A mask may have set every weight to zero.
