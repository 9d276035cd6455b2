"""Finds the configured advantage and loss, built in or the user's, and calls them with what they name."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict
from types import ModuleType
from typing import Any

from torch import Tensor

from shardline.algorithm import advantages, losses
from shardline.config.checks import BUILT_IN
from shardline.config.schema import Config
from shardline.errors import UserError
from shardline.plugins import load_function

SHARED_INPUTS = ("lengths", "old_log_probs", "sampler_log_probs", "entropy")


class Formula:
    def __init__(self, config: Config, key: str, module: ModuleType, inputs: list[str]) -> None:
        self.settings = asdict(config.algorithm)
        spec = self.settings[key]
        self.title, self.built_in = f"algorithm.{key} {spec}", spec in BUILT_IN[f"algorithm.{key}"]
        self.function = getattr(module, spec) if self.built_in else load_function(spec)
        inputs = [*inputs, *SHARED_INPUTS, *(["ref_log_probs"] if config.uses_reference else [])]
        inputs += ["teacher_log_probs"] if config.teacher.path else []
        self.reads = set()
        for name, parameter in inspect.signature(self.function).parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if name in inputs or name in self.settings or self.built_in:
                self.reads.add(name)
            elif parameter.default is parameter.empty:
                raise UserError(
                    f"{self.title} asks for {name!r}, which this run does not have. Its arguments may be "
                    f"named {', '.join(inputs)}, or after a key of the algorithm section. ref_log_probs "
                    "needs kl.coef above 0, and an advantage gets values with algorithm.critic=true."
                )

    def __call__(self, inputs: Mapping[str, Any], tokens: int) -> losses.Losses:
        """One number per token, and whatever else the function wants logged."""
        known = {**self.settings, **inputs}
        result = self.function(**{name: known[name] for name in self.reads})
        numbers, figures = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        for item in (numbers, *(figures.values() if isinstance(figures, dict) else [None])):
            if not isinstance(item, Tensor) or item.shape != (tokens,):
                found = f"shape {tuple(item.shape)}" if isinstance(item, Tensor) else "something else"
                raise UserError(
                    f"{self.title} must return a tensor with one number per token, here of shape "
                    f"({tokens},), alone or with a dict of such tensors; it returned {found}. "
                    "numbers.repeat_interleave(lengths) spreads one number per response over its tokens."
                )
        return numbers, figures


def load_formulas(config: Config) -> tuple[Formula, Formula]:
    """The advantage and the loss. Needs no model, so a mistake in either shows before one loads."""
    rewards = ["scores", "totals", "groups", "rewards", *(["values"] if config.uses_critic else [])]
    return (
        Formula(config, "advantage", advantages, rewards),
        Formula(config, "loss", losses, ["log_probs", "advantages", "step"]),
    )
