"""Applies the loss of a supervised method to one mini-batch.

A loss with one number per group, such as DPO's, needs all of a group's outputs at once. In RL that costs an
extra forward pass (see objective.py). Here each group goes through the model as one joined sample instead
(see data/joined_groups.py), so the micro-batch that has one answer has the other too.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardline.algorithm.ragged import sequence_sums
from shardline.data.batch import Batch
from shardline.data.joined_groups import join_group
from shardline.errors import UserError
from shardline.training.functions import AlgorithmFunction
from shardline.training.objective import LossInputs, Objective, Outputs, Terms
from shardline.training.standard_error import standard_error
from shardline.training.step import Metrics


class SupervisedObjective(Objective):
    """A mini-batch's loss: the weighted sum over its tokens, or the mean over its groups.

    Attributes:
        model_batch: What the model runs: `batch` itself, or for a per-group loss one joined sample for each
            group. Either way, the per-token outputs come in the order of `batch`'s columns.
        members: For each sample of `model_batch`, the indices of the batch's samples that it holds.
    """

    loss_metric = "loss"

    def __init__(
        self,
        loss: AlgorithmFunction,
        batch: Batch,
        sample_weights: Tensor,
        constants: Mapping[str, Any],
        output_names: tuple[str, ...],
    ) -> None:
        self.output_names = output_names
        super().__init__(loss, batch, sample_weights, constants)
        loss.require_inputs(batch.keys(), [*constants, *output_names])

        self.is_per_group = self.loss_is_per_group()
        self.model_batch = batch
        self.members = [[index] for index in range(len(batch))]
        if self.is_per_group:
            self.members = batch.group_members()
            if [index for group in self.members for index in group] != list(range(len(batch))):
                raise UserError(f"{loss.title} reads whole groups, so a group's samples must be adjacent.")
            groups = [[batch.samples[index] for index in group] for group in self.members]
            self.model_batch = Batch([join_group(group) for group in groups])
            self.use_columns("groups")

    def model_batch_loss(self, indices: list[int], outputs: Outputs) -> Tensor:
        """Returns the share of the loss that belongs to these samples of `model_batch`."""
        return self.micro_batch_loss([sample for index in indices for sample in self.members[index]], outputs)

    def total_loss(self, inputs: LossInputs) -> tuple[Tensor, Terms]:
        if not self.is_per_group:
            return super().total_loss(inputs)
        num_groups = len(inputs["groups"].unique_consecutive())
        result = self.loss.checked(self.loss(inputs), num_groups, per="group")
        per_group = result.metrics | {self.loss_metric: result.values}
        terms = {name: values.sum() / len(self.members) for name, values in per_group.items()}
        return terms[self.loss_metric], terms

    def metrics(self, outputs: Outputs) -> Metrics:
        if self.error or not self.is_per_group:  # The base class raises what the loss raised in the pass.
            return super().metrics(outputs)
        # The base class works through the batch in chunks, which could separate the samples of a group.
        inputs = self.loss_inputs(self._slice(range(len(self.batch)), slice(None)), outputs)
        with torch.no_grad():
            _, terms = self.total_loss(inputs)
        return {name: float(term) for name, term in terms.items()}

    def standard_errors(self, outputs: Outputs, is_token_mean: bool) -> dict[str, float | None]:
        """Returns the standard error over rows of the loss, and of the metrics of a per-group loss."""
        inputs = self.loss_inputs(self._slice(range(len(self.batch)), slice(None)), outputs)
        if self.is_per_group:
            result = self.loss.checked(self.loss(inputs), len(self.members), per="group")
            per_group = result.metrics | {self.loss_metric: result.values}
            return {name: standard_error(values.tolist()) for name, values in per_group.items()}

        losses, _ = self.token_losses(inputs)
        lengths = self.batch.lengths
        shares = self.sample_weights * sequence_sums(losses, lengths)  # These add up to the loss.
        # In a mean over tokens, a row weighs as much as it has tokens. Otherwise all rows weigh the same.
        counts = lengths if is_token_mean else torch.ones_like(lengths)
        return {self.loss_metric: standard_error((shares * counts.sum()).tolist(), counts.tolist())}
