"""The policy that is trained."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardline.data.batch import Batch
from shardline.data.samples import Sample
from shardline.errors import UserError
from shardline.model.extra_outputs import ExtraOutputs, SumPiSquared
from shardline.model.offload import Offloader
from shardline.model.sharded import PolicyOutput, ShardedModel
from shardline.training.functions import AlgorithmFunction
from shardline.training.gap import GapCheck
from shardline.training.kl_control import KLController
from shardline.training.models import TrainedModel, UpdateSettings
from shardline.training.objective import Outputs
from shardline.training.policy_objective import LossSettings, PolicyObjective, mean_importance_weight
from shardline.training.step import Metrics, Phases
from shardline.training.summary import mean_or_zero, policy_metrics


class TokenStatistics(NamedTuple):
    """What `actor.token_statistics` returns. Each tensor has one entry per sampled token."""

    log_probs: Tensor  # The log-prob of the sampled token.
    entropy: Tensor  # The entropy of the distribution from which it was sampled.
    sum_pi_squared: Tensor  # The sum of the squared probabilities over the vocabulary.


class Actor(TrainedModel):
    """`run.actor`: the model that RL trains. It also has the methods of any trained model."""

    def __init__(
        self,
        sharded: ShardedModel,
        offloader: Offloader,
        phases: Phases,
        update_settings: UpdateSettings,
        loss_settings: LossSettings,
        configured_loss: AlgorithmFunction,
        kl: KLController,
        gap_check: GapCheck | None,
    ) -> None:
        super().__init__(sharded, offloader, phases, update_settings)
        self._loss_settings = loss_settings
        self._configured_loss = configured_loss
        self._kl = kl
        self._gap_check = gap_check  # A run without an engine has none.
        # A checksum of each sample's result of `log_probs` since the last update. It tells whether a batch's
        # `old_log_probs` are still those of the current weights.
        self._log_prob_checksums: dict[Sample, int] = {}
        self._policy_metrics_logged = False  # The entropy and the gap to the engine are logged once a step.
        self._importance_mean: float | None = None  # Computed once a step.

    def log_probs(self, batch: Batch) -> Tensor:
        """Returns the log-prob of each sampled token at the sampling temperature, without gradients."""
        return self.log_probs_and_entropy(batch)[0]

    def log_probs_and_entropy(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Like `log_probs`, and also returns the entropy of the distribution at each token."""
        output = self._forward(batch)
        return output.log_probs, output.entropy

    def token_statistics(self, batch: Batch) -> TokenStatistics:
        """Like `log_probs_and_entropy`, and also returns what the optimal token baseline reads."""
        output = self._forward(batch, SumPiSquared())
        return TokenStatistics(output.log_probs, output.entropy, output.sum_pi_squared)

    def _forward(self, batch: Batch, extra: ExtraOutputs | None = None) -> PolicyOutput:
        with self._phases.enter("old_log_prob"):
            self._offloader.onload(self.sharded)
            output = self.sharded.forward(batch, entropy=True, extra=extra)
            if self._gap_check and self._gap_check.is_due(batch, self.version):
                self._gap_check.run(self.sharded, batch, output.log_probs)
            self._log_policy_metrics(batch, output)
            self._log_prob_checksums |= _checksums(batch, output.log_probs)
        return output

    def forward_backward(
        self, batch: Batch, loss: Callable[..., Any] | None = None, weight: float = 1.0
    ) -> Metrics:
        """Computes a loss on the batch and adds `weight` times its gradient to the actor's gradients.

        `loss` defaults to `algorithm.loss`. It gets the batch's columns, the `algorithm` settings and the
        model outputs `log_probs` and `entropy` by the names of its parameters. It returns one number per
        token, or one per group. The config's aggregation, importance weights, entropy bonus, KL loss
        and `teacher.top_k` loss are applied to the result. Returns the metrics, for `run.log`.

        If the batch has no `old_log_probs` and the actor has not been updated since the rollout, this
        pass supplies that column, so a step with a single update needs no separate pass for it.
        """
        function = self._configured_loss if loss is None else AlgorithmFunction(loss)
        step = self._phases.step
        whole_batch = step.rollouts[0] if step.rollouts else batch
        if self._gap_check and self._gap_check.is_due(whole_batch, self.version):
            with self._phases.enter("gen"):  # The check's pass must not count toward the update's time.
                self._offloader.onload(self.sharded)
                self._gap_check.run(self.sharded, whole_batch)

        with self._phases.enter("update_actor"):
            self._begin_forward_backward(batch)
            on_policy = self._is_on_policy(batch)
            objective = PolicyObjective(
                function, batch, self._loss_settings, step.number, self._kl.coef, on_policy
            )
            known_log_probs = batch.old_log_probs if on_policy else None
            known_log_probs = self._prepare_objective(objective, known_log_probs)

            has_gradient = objective.samples_with_gradient()
            output = self._backward(objective, has_gradient, known_log_probs, weight)
            metrics = objective.metrics(_named(output))

            self._log_policy_metrics(batch, output)
            if on_policy and batch.old_log_probs is None:
                batch.old_log_probs = output.log_probs
            if step.first_actor_batch is None:
                step.first_actor_batch = batch
        # verl logs the clip fractions for every loss, so they default to 0.
        metrics = {"pg_clipfrac": 0.0, "pg_clipfrac_lower": 0.0} | metrics | objective.clip_range
        return self._with_prefix(metrics | {"zero_gradient_ratio": mean_or_zero(~has_gradient)})

    def optim_step(self) -> Metrics:
        self._log_prob_checksums.clear()
        return super().optim_step()

    def end_step(self) -> Metrics:
        self._log_prob_checksums.clear()
        self._policy_metrics_logged = False
        self._importance_mean = None
        return super().end_step()

    def _is_on_policy(self, batch: Batch) -> bool:
        """Returns whether the batch's old log-probs are, or would be, those of the current weights."""
        if batch.old_log_probs is None:
            if batch.policy_version is None:  # A hand-made batch is assumed to date from the step's start.
                return self._counts.applied == 0
            return batch.policy_version == self.version
        # The column may hold anything, such as the engine's log-probs, so it is compared with our own.
        if not self._log_prob_checksums:
            return False
        return _checksums(batch, batch.old_log_probs).items() <= self._log_prob_checksums.items()

    def _prepare_objective(self, objective: PolicyObjective, known_log_probs: Tensor | None) -> Tensor | None:
        """Computes what the loss needs from the whole batch. Returns the current log-probs, if known."""
        algorithm = self._loss_settings.algorithm
        if algorithm.importance != "none" and algorithm.importance_normalize:
            objective.importance_mean = self._mean_importance_weight(objective.batch)
        if objective.picks_tokens and objective.picking_has_no_effect():
            objective.pick_no_tokens()
        elif objective.picks_tokens:
            if known_log_probs is None:
                known_log_probs = self.sharded.forward(objective.batch).log_probs
            update_number = self._counts.applied + self._counts.nonfinite
            objective.pick_tokens(known_log_probs, update_number)
        if objective.loss_is_per_group():
            output = self.sharded.forward(objective.batch, entropy=objective.needs_entropy)
            objective.differentiate_group_loss(_named(output))
        return known_log_probs

    def _mean_importance_weight(self, batch: Batch) -> float:
        """The mean is taken over the step's rollouts, so that it is the same for every mini-batch."""
        if self._importance_mean is None:
            rollouts = self._phases.step.rollouts
            if rollouts and all("old_log_probs" in rollout for rollout in rollouts):
                batch = rollouts[0] if len(rollouts) == 1 else Batch.join(rollouts)
            if "old_log_probs" not in batch:
                raise UserError(
                    "algorithm.importance_normalize needs the column 'old_log_probs'. Set it first."
                )
            self._importance_mean = mean_importance_weight(batch, self._loss_settings.algorithm)
        return self._importance_mean

    def _backward(
        self, objective: PolicyObjective, has_gradient: Tensor, known_log_probs: Tensor | None, weight: float
    ) -> PolicyOutput:
        """Runs the backward pass on the samples that can have a gradient. Returns the outputs of all samples.

        With GRPO, many groups have equal scores and therefore no advantage. Their samples need only
        log-probs for the metrics, which come from `known_log_probs` or from a pass without gradients.
        """
        batch = objective.batch
        entropy = objective.needs_entropy or not self._policy_metrics_logged
        # One sample is always trained: AdamW must see a zero gradient, since its momentum and decay go on.
        trained = has_gradient.nonzero().flatten().tolist() or [int(batch.lengths.argmax())]
        skipped = sorted(set(batch.lengths.nonzero().flatten().tolist()) - set(trained))
        if not skipped:  # The whole batch is passed below, with any samples that have no tokens.
            trained = list(range(len(batch)))

        def loss(samples: list[int], output: PolicyOutput) -> Tensor:
            indices_in_batch = [trained[index] for index in samples]
            return weight * objective.micro_batch_loss(indices_in_batch, _named(output))

        extra = objective.teacher_kl(trained)
        if not skipped:
            return self.sharded.backward(batch, loss, entropy, objective.needs_entropy, extra)

        combined = PolicyOutput(torch.zeros(batch.tokens), torch.zeros(batch.tokens) if entropy else None)
        if extra:
            combined = combined._replace(**extra.named(torch.zeros(extra.count, batch.tokens).unbind()))
        if known_log_probs is None or entropy or extra:
            skipped_output = self.sharded.forward(
                _samples_of(batch, skipped), entropy, objective.teacher_kl(skipped)
            )
            _scatter(skipped_output, combined, batch, skipped)
        else:
            combined.log_probs.copy_(known_log_probs)
        output = self.sharded.backward(
            _samples_of(batch, trained), loss, entropy, objective.needs_entropy, extra
        )
        _scatter(output, combined, batch, trained)
        return combined

    def _log_policy_metrics(self, batch: Batch, output: PolicyOutput) -> None:
        """Logs the entropy and the gap to the engine, from the step's first pass."""
        if not self._policy_metrics_logged and output.entropy is not None:
            self._policy_metrics_logged = True
            self._phases.step.log(policy_metrics(batch, output.log_probs, output.entropy))


def _checksums(batch: Batch, log_probs: Tensor) -> dict[Sample, int]:
    by_sample = log_probs.detach().float().contiguous().split(batch.lengths.tolist())
    return {
        sample: zlib.crc32(values.numpy().data)
        for sample, values in zip(batch.samples, by_sample, strict=True)
    }


def _named(output: PolicyOutput) -> Outputs:
    return {name: tensor for name, tensor in output._asdict().items() if tensor is not None}


def _samples_of(batch: Batch, indices: list[int]) -> Batch:
    """Like `batch.select`, but it copies no columns."""
    return Batch([batch.samples[index] for index in indices])


def _scatter(source: PolicyOutput, target: PolicyOutput, batch: Batch, samples: list[int]) -> None:
    """Copies the outputs for some of the batch's samples into the outputs for the whole batch."""
    lengths = batch.lengths.tolist()
    for source_column, target_column in zip(source, target, strict=True):
        if source_column is not None and target_column is not None:
            destinations = target_column.split(lengths)
            pieces = source_column.split([lengths[sample] for sample in samples])
            for sample, piece in zip(samples, pieces, strict=True):
                destinations[sample].copy_(piece)
