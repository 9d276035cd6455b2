"""The value model of PPO."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from torch import Tensor

from shardline.algorithm import losses
from shardline.data.batch import Batch
from shardline.model.offload import Offloader
from shardline.model.sharded import ShardedModel
from shardline.training.functions import AlgorithmFunction
from shardline.training.models import TrainedModel, UpdateSettings
from shardline.training.objective import LossInputs, Objective, Outputs, Terms
from shardline.training.policy_objective import LossSettings
from shardline.training.step import Metrics, Phases


class ValueObjective(Objective):
    """The loss reads the new values as `values`, and the batch's column `values` as `old_values`."""

    loss_metric = "vf_loss"
    output_names = ("values",)

    def __init__(
        self,
        loss: AlgorithmFunction,
        batch: Batch,
        settings: LossSettings,
        step: int,
        before_first_update: bool,
    ) -> None:
        super().__init__(
            loss, batch, settings.sample_weights(batch), asdict(settings.algorithm) | {"step": step}
        )
        if "values" in batch:
            self.columns.setdefault("old_values", batch.columns["values"])
        supplied = [*self.constants, *self.columns, "values"]
        if before_first_update:
            supplied.append("old_values")
        loss.require_inputs(batch.keys(), supplied)

    def loss_inputs(self, inputs: LossInputs, outputs: Outputs) -> LossInputs:
        # This pass's values stand in for the old ones, unless `inputs` has that column.
        return {"old_values": outputs["values"].detach(), **super().loss_inputs(inputs, outputs)}

    def metric_terms(self, inputs: LossInputs) -> Terms:
        return super().metric_terms(inputs) | {"vpred_mean": inputs["values"]}


class Critic(TrainedModel):
    """`run.critic`: the value model, which predicts the return at each token. It is a trained model too."""

    def __init__(
        self,
        sharded: ShardedModel,
        offloader: Offloader,
        phases: Phases,
        update_settings: UpdateSettings,
        loss_settings: LossSettings,
    ) -> None:
        super().__init__(sharded, offloader, phases, update_settings)
        self._loss_settings = loss_settings

    def values(self, batch: Batch) -> Tensor:
        """Returns the value of the state before each sampled token, without gradients."""
        with self._phases.enter("values"):
            self._offloader.onload(self.sharded)
            return self.sharded.forward(batch)

    def forward_backward(
        self, batch: Batch, loss: Callable[..., Any] | None = None, weight: float = 1.0
    ) -> Metrics:
        """Computes a loss on the batch and adds `weight` times its gradient to the critic's gradients.

        `loss` defaults to `losses.value_loss`, and is called as the actor's is. The model's output is named
        `values`, and the batch's column of that name is passed as `old_values`. If the batch has no such
        column and this is the step's first update, this pass supplies it.
        """
        function = AlgorithmFunction(losses.value_loss if loss is None else loss)
        with self._phases.enter("update_critic"):
            self._begin_forward_backward(batch)
            before_first_update = self._counts.applied == 0
            step = self._phases.step.number
            objective = ValueObjective(function, batch, self._loss_settings, step, before_first_update)
            if objective.loss_is_per_group():
                objective.differentiate_group_loss({"values": self.sharded.forward(batch)})

            def micro_batch_loss(samples: list[int], values: Tensor) -> Tensor:
                return weight * objective.micro_batch_loss(samples, {"values": values})

            values = self.sharded.backward(batch, micro_batch_loss)
            if before_first_update and batch.values is None:
                batch.values = values
            return self._with_prefix(objective.metrics({"values": values}))
