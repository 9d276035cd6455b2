"""The model that SFT, DPO or `train.method=reward_model` trains. The metrics have TRL's names."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline.algorithm.ragged import sequence_sums
from shardline.data.batch import Batch
from shardline.errors import UserError
from shardline.model.extra_outputs import TopK
from shardline.training.actor import Actor
from shardline.training.functions import AlgorithmFunction
from shardline.training.objective import Outputs
from shardline.training.standard_error import named_errors, standard_error
from shardline.training.step import Metrics
from shardline.training.summary import mean_or_zero
from shardline.training.supervised_objective import SupervisedObjective


class SupervisedActor(Actor):
    """`run.actor` in SFT and DPO. It also has the methods of RL's actor."""

    output_names: tuple[str, ...] = ("log_probs", "entropy")  # What a loss may ask the model for.

    def forward_backward(
        self, batch: Batch, loss: Callable[..., Any] | None = None, weight: float = 1.0
    ) -> Metrics:
        """Computes a loss on the batch and adds `weight` times its gradient to the actor's gradients.

        `loss` defaults to that of `train.method`. It gets the batch's columns, the model's outputs and the
        `dpo` settings by the names of its parameters, and returns one number per token or one per group.
        Returns the metrics, for `run.log`.
        """
        with self._phases.enter("update_actor"):
            self._begin_forward_backward(batch)
            objective = self._objective(batch, loss)

            def micro_batch_loss(indices: list[int], output: Any) -> Tensor:
                return weight * objective.model_batch_loss(indices, self._named_outputs(output))

            output = self.sharded.backward(
                objective.model_batch,
                micro_batch_loss,
                entropy="entropy" in self.output_names,
                entropy_grad="entropy" in objective.loss.inputs,
                extra=self._extra_outputs(),
            )
            metrics = self._metrics(objective, output)
        metrics["train/loss"] = metrics.pop("loss")
        return metrics

    def evaluate(
        self, batch: Batch, loss: Callable[..., Any] | None = None, standard_errors: bool = False
    ) -> Metrics:
        """Returns the loss under the name `loss`, and its metrics, without computing gradients.

        `standard_errors` adds the standard errors over the rows, under the names `<metric>/stderr`.
        """
        with self._phases.enter("testing"):
            self._offloader.onload(self.sharded)
            objective = self._objective(batch, loss)
            flops_before = self.sharded.flop_counter.flops
            # The groups need not be joined here, because the loss is computed only after the whole pass.
            output = self.sharded.forward(batch, "entropy" in self.output_names, self._extra_outputs())
            self.sharded.flop_counter.flops = flops_before  # This pass does not count toward MFU.
            metrics = self._metrics(objective, output)
            if standard_errors:
                metrics |= named_errors(self._standard_errors(objective, output))
            return metrics

    def _objective(self, batch: Batch, loss: Callable[..., Any] | None) -> SupervisedObjective:
        function = self._configured_loss if loss is None else AlgorithmFunction(loss)
        dpo = self._loss_settings.dpo
        first_of_each_group = [group[0] for group in batch.group_members()]
        constants = {
            "step": self._phases.step.number,
            "beta": dpo.beta,
            "loss_type": dpo.loss,
            "label_smoothing": dpo.label_smoothing,
            "sft_weight": dpo.sft_weight,
            "mean_chosen_length": mean_or_zero(batch.lengths[first_of_each_group]),
        }
        weights = self._loss_settings.sample_weights(batch)
        return SupervisedObjective(function, batch, weights, constants, self.output_names)

    def _named_outputs(self, output: Any) -> Outputs:
        """Returns the result of a pass under the names by which a loss asks for it."""
        return {"log_probs": output.log_probs, "entropy": output.entropy}

    def _extra_outputs(self) -> TopK | None:
        """Asks a pass for the most likely id at each token, which `mean_token_accuracy` needs."""
        return TopK(k=1, num_ids=self.sharded.base.parts.vocab_size)

    def _metrics(self, objective: SupervisedObjective, output: Any) -> Metrics:
        is_correct = _is_most_likely(objective.batch, output)
        if objective.is_per_group:  # TRL counts only the chosen answers of pairs.
            is_correct = is_correct[objective.batch.token_index([group[0] for group in objective.members])]
        return objective.metrics(self._named_outputs(output)) | {
            "entropy": mean_or_zero(output.entropy),
            "mean_token_accuracy": mean_or_zero(is_correct),
        }

    def _standard_errors(self, objective: SupervisedObjective, output: Any) -> dict[str, float | None]:
        is_token_mean = self._loss_settings.algorithm.aggregation == "token-mean"
        errors = objective.standard_errors(self._named_outputs(output), is_token_mean)
        if not objective.is_per_group:
            lengths = objective.batch.lengths
            num_correct = sequence_sums(_is_most_likely(objective.batch, output).long(), lengths)
            errors["mean_token_accuracy"] = standard_error(num_correct.tolist(), lengths.tolist())
        return errors


def _is_most_likely(batch: Batch, output: Any) -> Tensor:
    """Returns, for each trained token, whether the model would have chosen it."""
    targets = [sequence.targets for sequence in batch.sequences if sequence.targets is not None]
    return output.top_ids[:, 0] == torch.from_numpy(np.concatenate(targets))


class RewardModelActor(SupervisedActor):
    """`run.actor` with `train.method=reward_model`. Its output is `scores`, with one number per sample."""

    output_names = ("scores",)

    def scores(self, batch: Batch) -> Tensor:
        """Returns the score of each sample, without gradients."""
        with self._phases.enter("values"):
            self._offloader.onload(self.sharded)
            return self.sharded.forward(batch)

    def log_probs_and_entropy(self, batch: Batch) -> tuple[Tensor, Tensor]:
        raise UserError("A reward model has no log-probs. Call run.actor.scores(batch).")

    def _named_outputs(self, output: Any) -> Outputs:
        return {"scores": output}

    def _extra_outputs(self) -> None:
        return None

    def _metrics(self, objective: SupervisedObjective, output: Any) -> Metrics:
        return objective.metrics(self._named_outputs(output)) | {
            "min_reward": float(output.min()),
            "mean_reward": float(output.mean()),
            "max_reward": float(output.max()),
        }
