"""A run's rewards together: finding its functions, and adding up each sample's score."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

import torch

from shardline.compat import verl_modules
from shardline.config.schema import Config
from shardline.data.batch import Batch, Sample
from shardline.errors import StepFailed, UserError
from shardline.parallel.mesh import Mesh
from shardline.plugins import load_function
from shardline.reward import rules
from shardline.reward.function import FAILED, TIMED_OUT, FunctionReward
from shardline.reward.interface import Reward
from shardline.reward.responses import ResponseText
from shardline.reward.signatures import UserFunction

Functions = dict[str, Callable[..., Any]]


def find_functions(config: Config, given: Sequence[Callable[..., Any]] = ()) -> Functions:
    """By name, with equal names numbered. Those given from Python take the place of the config's."""
    verl_modules.install()
    found = given or [rules.RULES.get(spec) or load_function(spec) for spec in config.reward.functions]
    if config.reward.weights is not None and len(config.reward.weights) != len(found):
        raise UserError(
            f"reward.weights has {len(config.reward.weights)} entries for {len(found)} functions."
        )
    functions: Functions = {}
    reserved = {"model"} if config.reward.model else set()
    for function in found:
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__).strip("<>")
        functions[_unique_name(name, {*reserved, *functions})] = function
    return functions


def _unique_name(name: str, taken: Collection[str]) -> str:
    """Returns the first of `name`, `name_2`, `name_3` and so on that is not taken."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def row_check(config: Config, functions: Functions) -> Callable[[str, Any], None] | None:
    """Tries the built-in rules on a row's source and answer, with an empty response."""
    built_in = [
        (rule, inspect.signature(rule).parameters)
        for rule in functions.values()
        if rule in rules.RULES.values()
    ]

    def check(source: str, answer: Any) -> None:
        facts = {"data_source": source, "solution_str": "", "ground_truth": answer, **config.reward.kwargs}
        for rule, named in built_in:
            try:
                rule(**{name: facts[name] for name in named if name in facts})
            except ValueError as error:
                raise UserError(f"the reward {rule.__name__} cannot score it. {error}") from None

    return check if built_in else None


class Scorer:
    """Its workers are forked, so it is made before any model loads. A reward model joins `rewards` later."""

    def __init__(
        self,
        config: Config,
        functions: Functions,
        text: ResponseText,
        mesh: Mesh,
        columns: Collection[str] = (),
    ) -> None:
        callers = [UserFunction(name, function, config, columns) for name, function in functions.items()]
        if (
            unused := config.reward.kwargs.keys() - {key for caller in callers for key in caller.kwargs}
            if callers
            else ()
        ):
            raise UserError(f"No reward function takes {', '.join(sorted(unused))} of reward.kwargs.")
        weights = config.reward.weights or [1.0] * len(callers)
        self.functions = [
            FunctionReward(*pair, config.reward, text, mesh) for pair in zip(callers, weights, strict=True)
        ]
        self.rewards: list[Reward] = [*self.functions]
        self.text = text

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each reward, under the name that it has in `Batch.reward_parts`."""
        return {name: reward.weight for name, reward in self._rewards_by_name().items()}

    def _rewards_by_name(self) -> dict[str, Reward]:
        """Names every reward. A function that has the name of a built-in reward gets a number."""
        built_in_names = {reward.name for reward in self.rewards if not isinstance(reward, FunctionReward)}
        all_names = {reward.name for reward in self.rewards}
        rewards = {}
        for reward in self.rewards:
            name = reward.name
            if isinstance(reward, FunctionReward) and name in built_in_names:
                name = _unique_name(name, all_names)
            rewards[name] = reward
        return rewards

    def enter_step(self, done: int, epoch: int) -> None:
        for reward in self.functions:
            reward.function.state.global_step, reward.function.state.epoch = done, epoch

    def offer(self, group: Sequence[Sample]) -> None:
        for reward in self.rewards:
            reward.offer(group)

    def start(self, batch: Batch) -> Callable[[], None]:
        """Returns a collective that fills in the batch's scores, their parts and the extras."""
        self.text.announce_removals(batch.samples if self.functions else [])
        groups = [list(group) for _, group in groupby(batch.samples, lambda sample: sample.prompt.position)]
        waits = [reward.start(groups) for reward in self.rewards]

        def finish() -> None:
            batch.reward_extras, batch.reward_parts = [{} for _ in batch.samples], [{} for _ in batch.samples]
            batch.scores = torch.zeros(len(batch))
            for (name, reward), wait in zip(self._rewards_by_name().items(), waits, strict=True):
                scores, named = wait(), set().union(*batch.reward_extras) - {TIMED_OUT, FAILED}
                batch.scores += reward.weight * torch.tensor([score.value or 0.0 for score in scores])
                for extras, parts, (value, more) in zip(
                    batch.reward_extras, batch.reward_parts, scores, strict=True
                ):
                    extras |= {f"{name}/{key}" if key in named else key: x for key, x in more.items()}
                    parts[name] = value
            for sample, extras, parts, total in zip(
                batch.samples, batch.reward_extras, batch.reward_parts, batch.scores.tolist(), strict=True
            ):
                if parts and all(value is None for value in parts.values()):
                    raise StepFailed(f"No reward applies to {sample}: {' and '.join(parts)} returned None.")
                if self.functions and "model_input_cut" in extras:
                    extras |= {"model_score": parts["model"], "function_score": total - parts["model"]}

        return finish

    def close(self) -> None:
        for reward in self.functions:
            reward.workers.close()


def mean_extras(extras: list[dict[str, Any]]) -> dict[str, float]:
    """Each number's mean over the samples that have it, and the count of calls that ran out of time."""
    return _means(extras) | {"timeouts": sum(extra.get(TIMED_OUT) is True for extra in extras)}


def reward_metrics(batch: Batch) -> dict[str, float]:
    assert batch.scores is not None and batch.reward_extras is not None and batch.reward_parts is not None
    sources = [
        {sample.prompt.source or sample.prompt.file: score}
        for sample, score in zip(batch.samples, batch.scores.tolist(), strict=True)
    ]
    return {
        **{f"reward/{key}": value for key, value in mean_extras(batch.reward_extras).items()},
        **{f"rewards/{name}": value for name, value in _means(batch.reward_parts).items()},
        **{f"sources/{name}/score": value for name, value in _means(sources).items() if name},
        "reward_errors": sum(FAILED in extra for extra in batch.reward_extras),
    }


def _means(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    columns = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            if isinstance(value, float):
                columns[key].append(value)
    return {key: _mean(values) for key, values in columns.items()}


def _mean(values: list[float]) -> float:
    return fmean(values) if max(map(abs, values)) < 1e300 else sum(value / len(values) for value in values)
