"""Calls an advantage function or a loss with the inputs that its parameters name.

    def my_loss(log_probs, advantages, clip_low): ...

gets the model's log-probs, the batch's column `advantages` and the setting `algorithm.clip_low`. Built-in
functions and users' functions are called in exactly the same way.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from shardline.algorithm import advantages, losses
from shardline.config.checks import BUILT_IN
from shardline.config.schema import Config
from shardline.errors import UserError
from shardline.plugins import load_function
from shardline.text import did_you_mean


class FunctionResult(NamedTuple):
    values: Tensor  # The advantages or the losses.
    metrics: dict[str, Tensor]  # Further tensors of the same shape, whose means are logged.


class AlgorithmFunction:
    """An advantage function or a loss, with the names of its inputs.

    A parameter with a default is optional. If `optional_inputs` is given, only the optional parameters
    with those names are passed. A function that the config names is limited like this, so that a column
    that the built-in loop uses internally, such as `returns`, cannot replace a parameter's default.
    """

    def __init__(
        self, function: Callable[..., Any], title: str = "", optional_inputs: Collection[str] | None = None
    ) -> None:
        if not callable(function):
            raise UserError(
                f"A loss must be a function, such as shardline.algorithm.losses.ppo, not {function!r}."
            )
        self.function = function
        self.title = title or f"The loss {getattr(function, '__name__', repr(function))}"
        # The function of `shardline.algorithm` that this is, also inside a `partial`. Otherwise None.
        unwrapped = getattr(function, "func", function)
        is_built_in = getattr(unwrapped, "__module__", None) in (advantages.__name__, losses.__name__)
        self.built_in: Any = unwrapped if is_built_in else None
        self.inputs: set[str] = set()
        self.required_inputs: list[str] = []
        bound_by_partial = getattr(function, "keywords", {})
        for name, parameter in inspect.signature(function).parameters.items():
            if (
                parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
                or name in bound_by_partial
            ):
                continue
            if parameter.default is parameter.empty:
                self.required_inputs.append(name)
                self.inputs.add(name)
            elif optional_inputs is None or name in optional_inputs:
                self.inputs.add(name)

    def __call__(self, available: Mapping[str, Any]) -> Any:
        return self.function(**{name: available[name] for name in self.inputs if name in available})

    def require_inputs(self, columns: Collection[str], others: Collection[str]) -> None:
        """Raises unless each required input is one of the batch's columns or one of the `others`."""
        for name in self.required_inputs:
            if name not in columns and name not in others:
                raise UserError(
                    f"{self.title} asks for {name!r}, but the batch has no such column. It has: "
                    f"{', '.join(columns)}. Set batch[{name!r}] first."
                    + did_you_mean(name, [*columns, *others])
                )

    def checked(self, returned: Any, size: int, per: str = "token") -> FunctionResult:
        """Checks that the function returned `size` numbers, alone or with a dict of metrics."""
        has_metrics = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], dict)
        result = FunctionResult(*returned) if has_metrics else FunctionResult(returned, {})
        for tensor in (result.values, *result.metrics.values()):
            if not isinstance(tensor, Tensor) or tensor.shape != (size,):
                found = f"shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else "something else"
                raise UserError(
                    f"{self.title} must return a tensor with one number per {per}, here of shape "
                    f"({size},), alone or with a dict of such tensors, but it returned {found}. "
                    "numbers.repeat_interleave(lengths) spreads one number per response over its tokens."
                )
        return result


def load_advantage(config: Config) -> AlgorithmFunction:
    return _load(config, "advantage", advantages)


def load_loss(config: Config) -> AlgorithmFunction:
    return _load(config, "loss", losses)


def _load(config: Config, key: str, built_in_module: ModuleType) -> AlgorithmFunction:
    """Loads the function that `algorithm.<key>` names. `key` is "advantage" or "loss"."""
    spec = getattr(config.algorithm, key)
    title = f"algorithm.{key} {spec}"
    if spec in BUILT_IN[f"algorithm.{key}"]:
        return AlgorithmFunction(getattr(built_in_module, spec), title)
    optional_inputs = [*_documented_inputs(config, key), *asdict(config.algorithm)]
    return AlgorithmFunction(load_function(spec), title, optional_inputs)


def _documented_inputs(config: Config, key: str) -> list[str]:
    """Returns what the built-in loop offers to a user's advantage function or loss, besides settings."""
    if key == "loss":
        inputs = ["log_probs", "advantages", "step"]
    else:
        inputs = ["scores", "totals", "groups", "rewards", "sum_pi_squared"]
        if config.uses_critic:
            inputs.append("values")
    inputs += ["lengths", "old_log_probs", "sampler_log_probs", "entropy"]
    if config.uses_reference:
        inputs.append("ref_log_probs")
    if config.teacher.path:
        inputs.append("teacher_log_probs")
    return inputs


def check_functions_of_built_in_loop(config: Config) -> None:
    """Refuses a user's function that the built-in loop could not call, before any model loads."""
    advantage = load_advantage(config)
    for key, function in (("advantage", advantage), ("loss", load_loss(config))):
        offered = _documented_inputs(config, key)
        unknown = [
            name for name in function.required_inputs if name not in [*offered, *asdict(config.algorithm)]
        ]
        if unknown and getattr(config.algorithm, key) not in BUILT_IN[f"algorithm.{key}"]:
            raise UserError(
                f"{function.title} asks for {unknown[0]!r}, which this run does not have. Its arguments may "
                f"be named {', '.join(offered)}, or after a key of the algorithm section. ref_log_probs "
                "needs kl.coef above 0, and an advantage gets values with algorithm.critic=true."
            )
    from_actor = advantage.inputs & {"old_log_probs", "entropy", "sum_pi_squared"}
    if from_actor and config.algorithm.old_logprobs == "engine":
        raise UserError(
            f"{advantage.title} reads {min(from_actor)}, so it needs algorithm.old_logprobs=trainer."
        )
