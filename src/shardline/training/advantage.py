"""Applies the configured advantage function to a batch."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from shardline.config.schema import AlgorithmConfig
from shardline.data.batch import Batch
from shardline.errors import StepFailed, UserError
from shardline.plugins import user_traceback
from shardline.training.functions import AlgorithmFunction
from shardline.training.step import Phases
from shardline.training.summary import mean_or_zero


class AdvantageEstimator:
    """`run.advantage`: call it with a batch to get one advantage per token from `algorithm.advantage`."""

    def __init__(
        self,
        function: AlgorithmFunction,
        algorithm: AlgorithmConfig,
        reward_weights: Mapping[str, float],
        phases: Phases,
    ) -> None:
        self.inputs = function.inputs  # The names of the columns and settings that the function reads.
        self._function = function
        self._algorithm = algorithm
        self._reward_weights = reward_weights
        self._phases = phases

    def __call__(self, batch: Batch) -> Tensor:
        available = asdict(self._algorithm) | {name: batch[name] for name in batch}
        if "parts" in self.inputs and "parts" not in batch:
            available |= self._separate_rewards(batch)
        self._function.require_inputs(batch.keys(), available)
        try:
            result = self._function.checked(self._function(available), batch.tokens)
        except UserError as error:
            raise StepFailed(error) from None
        except Exception as error:
            if self._function.built_in:
                raise
            raise StepFailed(f"{self._function.title} failed.\n{user_traceback(error)}") from None
        self._phases.step.log(
            {f"actor/{name}": mean_or_zero(metric) for name, metric in result.metrics.items()}
        )
        return result.values.detach().float()

    def _separate_rewards(self, batch: Batch) -> dict[str, Tensor]:
        """Returns GDPO's inputs: `parts` [rewards, samples] and `part_weights` [rewards]."""
        keys = self._algorithm.gdpo_keys
        if keys:
            weights = self._algorithm.gdpo_weights or [1.0] * len(keys)
            return {
                "parts": _score_table(batch["reward_extras"], keys),
                "part_weights": torch.tensor(weights),
            }

        names = tuple(batch["reward_parts"][0])
        parts = _score_table(batch["reward_parts"], names)
        part_weights = torch.tensor([float(self._reward_weights[name]) for name in names])
        # Whatever else is in the totals, such as a KL or length penalty, counts as one more reward.
        totals = batch.get("totals", batch.scores)
        remainder = totals - part_weights @ parts
        is_rounding_error = remainder.abs() < 1e-5 * (1 + totals.abs())
        return {
            "parts": torch.cat([parts, remainder.masked_fill(is_rounding_error, 0)[None]]),
            "part_weights": torch.cat([part_weights, torch.ones(1)]),
        }


def _score_table(rows: list[dict[str, Any]], names: tuple[str, ...]) -> Tensor:
    """Returns a tensor of shape [names, rows]. A missing entry counts as 0."""
    for name in names:
        if not any(name in row for row in rows):
            raise StepFailed(f"algorithm.gdpo_keys names {name}, which no reward function returned.")
    scores = [[float(row.get(name) or 0) for row in rows] for name in names]
    return torch.tensor(scores).view(-1, len(rows))  # The view keeps two dimensions if there are no names.
