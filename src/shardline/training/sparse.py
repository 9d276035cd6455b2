"""The actor's backward pass, which leaves out samples that cannot have a gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardline.data.batch import Batch
from shardline.model.sharded import PolicyOutput, ShardedModel
from shardline.training.objective import Objective


def backward_where_moving(model: ShardedModel, objective: Objective) -> PolicyOutput:
    """The other samples keep the log-probs that are known of them, or get a plain pass."""
    batch, present = objective.update.batch, objective.present
    entropy = objective.has_entropy or batch.entropy is None
    # One sample runs in any case: AdamW must see a zero gradient, as its momentum and decay go on.
    chosen = objective.moving.nonzero().flatten().tolist() or [int(batch.lengths.argmax())]
    rest = sorted(set(batch.lengths.nonzero().flatten().tolist()) - set(chosen))
    if not rest:
        return model.backward(batch, objective.loss, entropy, objective.has_entropy)
    log_probs = torch.zeros(batch.tokens) if present is None else present.clone()
    whole = PolicyOutput(log_probs, torch.zeros(batch.tokens) if entropy else None)

    def fill(samples: list[int], run: Callable[[Batch], PolicyOutput]) -> None:
        part = Batch([batch.samples[sample] for sample in samples])
        for column, results in zip(whole, run(part), strict=True):
            if column is not None and results is not None:
                places = column.split(batch.lengths.tolist())
                for sample, piece in zip(samples, results.split(part.lengths.tolist()), strict=True):
                    places[sample].copy_(piece)

    def loss(samples: list[int], policy: PolicyOutput) -> Tensor:
        return objective.loss([chosen[sample] for sample in samples], policy)

    if present is None:
        fill(rest, lambda part: model.forward(part, entropy=entropy))
    fill(chosen, lambda part: model.backward(part, loss, entropy, objective.has_entropy))
    return whole
