"""Applies a loss function to one mini-batch, however the model splits it into micro-batches.

The loss of a mini-batch is a weighted sum over its tokens. The weights come from `algorithm.aggregation`
and from counts over the whole mini-batch, for example 1 / tokens for `token-mean`. The micro-batches'
losses therefore add up to the same number on every layout.

A loss that returns one number per group needs the group's samples together, but they may be computed on
different ranks. For such a loss, a first pass without gradients computes the model's outputs, and the loss
is differentiated with respect to them. The second pass then backpropagates those gradients, by way of the
surrogate loss `sum(gradient * output)`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardline.algorithm.ragged import per_token
from shardline.data.batch import Batch, Column
from shardline.model.budget import is_out_of_memory
from shardline.training.functions import AlgorithmFunction
from shardline.training.step import Metrics

LossInputs = dict[str, Any]  # Settings, columns and model outputs for some of the samples, by name.
Outputs = dict[str, Tensor]  # The model's per-token outputs, by name.
# What is logged. A per-token tensor is averaged over the mini-batch, and a scalar is summed over its parts.
Terms = dict[str, Tensor]


class Objective:
    """The part of a loss computation that the actor and the critic share.

    `sample_weights` [samples] has the weight that each of a sample's tokens has in the loss. `constants` are
    the inputs that are the same for all samples, such as settings.

    The loss function is called with gradients in `micro_batch_loss`, on this rank's samples. `metrics` calls
    it again without gradients on all samples, so that the metrics need no communication.
    """

    loss_metric: str  # The name under which the loss is logged.
    output_names: tuple[str, ...]  # The model outputs that the loss may read. The first is always computed.

    def __init__(
        self, loss: AlgorithmFunction, batch: Batch, sample_weights: Tensor, constants: Mapping[str, Any]
    ) -> None:
        self.loss = loss
        self.batch = batch
        self.sample_weights = sample_weights
        self.constants = constants
        self.columns: dict[str, Column] = {"lengths": Column(batch.lengths, "sample")}
        self.differentiated_outputs: list[str] = []  # For a per-group loss: names of outputs.
        self.group_metrics: Metrics | None = None  # Set once a per-group loss has been evaluated.
        self.error: Exception | None = None  # What the loss raised during the pass, if anything.
        self.use_columns(*loss.inputs)

    def use_columns(self, *names: str) -> None:
        """Adds those of the batch's columns that exist. Only these are sliced and sent to the device."""
        for name in names:
            if name == "groups":
                self.columns[name] = Column(self.batch.groups, "sample")
            elif name in self.batch.columns and name not in self.output_names:
                self.columns[name] = self.batch.columns[name]

    def loss_inputs(self, inputs: LossInputs, outputs: Outputs) -> LossInputs:
        """Returns the inputs of the loss function, given the model's outputs for the same samples."""
        return {**self.constants, **inputs, **outputs}

    def token_losses(self, inputs: LossInputs) -> tuple[Tensor, Terms]:
        """Returns the loss function's number for each token, and its metrics."""
        result = self.loss.checked(self.loss(inputs), len(inputs[self.output_names[0]]))
        return result.values, dict(result.metrics)

    def total_loss(self, inputs: LossInputs) -> tuple[Tensor, Terms]:
        """Returns these samples' share of the mini-batch's loss, and the terms to log."""
        if self.group_metrics is not None:  # The loss is per group, so this is the surrogate loss.
            products = [inputs[f"gradient of {name}"] * inputs[name] for name in self.differentiated_outputs]
            return torch.stack(products).sum(), {}
        losses, terms = self.token_losses(inputs)
        terms[self.loss_metric] = (inputs["token weights"] * losses).sum()
        return terms[self.loss_metric], terms

    def metric_terms(self, inputs: LossInputs) -> Terms:
        return self.total_loss(inputs)[1]

    def micro_batch_loss(self, samples: Sequence[int], outputs: Outputs) -> Tensor:
        """The model calls this with the outputs of each micro-batch, and backpropagates the result."""
        main_output = outputs[self.output_names[0]]
        # A user's loss need not handle empty tensors. The sum is a placeholder that lets the backward pass,
        # and its collectives, run on this rank too.
        if not len(main_output) or self.error:
            return 0 * main_output.sum()
        inputs = self._slice(samples, self.batch.token_index(samples))
        for name, values in inputs.items():
            if isinstance(values, Tensor):
                inputs[name] = values.to(main_output.device, non_blocking=True)
        try:
            return self.total_loss(self.loss_inputs(inputs, outputs))[0]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # The other ranks need this one for the rest of the pass. `metrics` raises the error after it.
            self.error = error
            return 0 * main_output.sum()

    def metrics(self, outputs: Outputs) -> Metrics:
        """Computes the logged terms from the whole mini-batch's outputs, which every rank has."""
        if self.error:
            raise self.error
        metrics: Metrics = defaultdict(float)
        for samples in self.batch.chunks():
            tokens = self.batch.token_slice(samples)
            chunk_outputs = {name: output[tokens] for name, output in outputs.items()}
            with torch.no_grad():
                terms = self.metric_terms(self.loss_inputs(self._slice(samples, tokens), chunk_outputs))
            for name, term in terms.items():
                divisor = max(self.batch.tokens, 1) if term.ndim else 1
                metrics[name] += float(term.sum()) / divisor
        return {**metrics, **(self.group_metrics or {})}

    def loss_is_per_group(self) -> bool:
        """Finds out by calling the loss on the largest group, with made-up model outputs."""
        if self.loss.built_in or not self.batch.tokens:
            return False
        lengths = self.batch.lengths.tolist()
        samples = max(self.batch.group_members(), key=lambda group: sum(lengths[index] for index in group))
        tokens = self.batch.token_index(samples)
        outputs = {name: torch.zeros(len(tokens)) for name in self.output_names}
        with torch.no_grad():
            returned = self.loss(self.loss_inputs(self._slice(samples, tokens), outputs))
        losses = returned[0] if isinstance(returned, tuple) and returned else returned
        return isinstance(losses, Tensor) and losses.shape == (1,) and len(tokens) > 1

    def differentiate_group_loss(self, outputs: Outputs) -> None:
        """Evaluates a per-group loss on the whole mini-batch. The loss is the mean over the groups."""
        leaves = {name: output.clone().requires_grad_() for name, output in outputs.items()}
        inputs = self.loss_inputs(self._slice(range(len(self.batch)), slice(None)), leaves)
        result = self.loss.checked(self.loss(inputs), len(self.batch.group_members()), per="group")
        mean_loss = result.values.mean()
        gradients = torch.autograd.grad(mean_loss, list(leaves.values()), materialize_grads=True)
        for name, gradient in zip(leaves, gradients, strict=True):
            self.columns[f"gradient of {name}"] = Column(gradient, "token")
        self.differentiated_outputs = list(leaves)
        metrics = result.metrics | {self.loss_metric: mean_loss}
        self.group_metrics = {name: metric.detach().float().mean().item() for name, metric in metrics.items()}

    def _slice(self, samples: Sequence[int], tokens: Tensor | slice) -> LossInputs:
        """Returns these samples' part of each column.

        Internal inputs have a space in their name, so that no parameter of a loss can have the same name.
        """
        indices = list(samples)
        inputs: LossInputs = {}
        for name, (values, per) in self.columns.items():
            if isinstance(values, list):
                inputs[name] = [values[index] for index in indices]
            else:
                inputs[name] = values[tokens if per == "token" else indices]
        inputs["token weights"] = per_token(self.sample_weights[indices], inputs["lengths"])
        return inputs
