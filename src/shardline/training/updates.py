"""What the actor's updates and the critic's have in common."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from shardline.algorithm.losses import aggregation_weights
from shardline.algorithm.ragged import per_token
from shardline.algorithm.schedules import lr_factor
from shardline.config.schema import Config, OptimizerConfig
from shardline.data.batch import Batch
from shardline.model.sharded import ShardedModel

Metrics = dict[str, float]
Columns = dict[str, Tensor]


def mini_batches(batch: Batch, config: Config) -> Iterator[Batch]:
    """The samples of each update: whole groups, in the order in which they first appear."""
    members = defaultdict(list)
    for sample, group in enumerate(batch.groups.tolist()):
        members[group].append(sample)
    groups = list(members.values())
    size = config.train.prompts_per_update or len(groups)
    for _ in range(config.algorithm.epochs):
        for start in range(0, len(groups), size):
            samples = [sample for group in groups[start : start + size] for sample in group]
            yield batch if size >= len(groups) else batch.select(samples)


def token_columns(batch: Batch) -> Columns:
    """The per-token fields that are known so far."""
    return {name: column.values for name, column in batch.columns.items() if column.per == "token"}


class Update:
    """The samples of one optimizer update, as its loss reads them."""

    def __init__(self, batch: Batch, config: Config, only_finished: bool = False) -> None:
        self.batch, self.columns = batch, token_columns(batch)
        scale = config.algorithm.loss_scale or config.response_tokens
        counted = torch.tensor(
            [(sample.finish_reason == "stop") or not only_finished for sample in batch.samples]
        )
        weights = aggregation_weights(batch.lengths * counted, config.algorithm.aggregation, scale)
        self.weights = weights.float() * counted

    def micro_batch(self, samples: Sequence[int], device: torch.device) -> Columns:
        part = self._part(samples, self.batch.token_index(samples))
        return {name: column.to(device, non_blocking=True) for name, column in part.items()}

    def average(self, terms_of: Callable[[slice, Columns], Columns]) -> Metrics:
        """Over all tokens, a chunk at a time. A term is a figure per token, or a chunk's share of a sum."""
        metrics: Metrics = defaultdict(float)
        for samples in self.batch.chunks():
            tokens = self.batch.token_slice(samples)
            for name, term in terms_of(tokens, self._part(samples, tokens)).items():
                metrics[name] += float(term.sum()) / (max(self.batch.tokens, 1) if term.ndim else 1)
        return metrics

    def _part(self, samples: Sequence[int], tokens: Tensor | slice) -> Columns:
        """These samples' part of the per-token columns and of the loss's weights, and their lengths."""
        lengths = self.batch.lengths[list(samples)]
        part = {name: column[tokens] for name, column in self.columns.items()}
        return part | {"weights": per_token(self.weights[list(samples)], lengths), "lengths": lengths}


def token_mean(tokens: Tensor) -> float:
    return float(tokens.sum()) / max(len(tokens), 1)


class Stepper:
    """Applies a model's gradients if they are finite, and averages the metrics of a step's updates."""

    def __init__(self, model: ShardedModel, settings: OptimizerConfig, max_bad_updates: int) -> None:
        self.model, self.settings, self.max_bad_updates = model, settings, max_bad_updates
        self.bad_in_a_row = 0

    def begin(self, step: int, steps: int) -> None:
        settings = self.settings
        warmup = settings.warmup or int(settings.warmup_ratio * steps)
        self.lr = settings.lr * lr_factor(step, steps, settings.schedule, warmup, settings.min_lr_ratio)
        self.applied = self.bad = 0
        self.history: dict[str, list[float]] = defaultdict(list)

    def record(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self.history[name].append(value)

    def apply(self) -> bool:
        """False once there is no point in further updates."""
        norm = self.model.grad_norm()  # global, so all ranks decide alike
        if math.isfinite(norm):
            self.model.step(self.lr, norm)
            self.record({"grad_norm": norm})
            self.applied, self.bad_in_a_row = self.applied + 1, 0
        else:
            self.model.zero_grad()
            self.bad, self.bad_in_a_row = self.bad + 1, self.bad_in_a_row + 1
        return self.bad_in_a_row < self.max_bad_updates

    def metrics(self, prefix: str) -> Metrics:
        metrics = {name: sum(values) / len(values) for name, values in self.history.items()}
        metrics |= {"lr": self.lr, "updates": self.applied, "nonfinite_updates": self.bad}
        return {f"{prefix}/{name}": value for name, value in metrics.items()}
