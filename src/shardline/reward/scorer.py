"""Finds a run's reward functions, adds up all its rewards into one score per sample, and reports metrics."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch

from shardline.compat import verl_modules
from shardline.config.schema import Config
from shardline.data.batch import Batch
from shardline.data.image_store import ImageStore
from shardline.data.samples import Sample
from shardline.errors import StepFailed, UserError
from shardline.parallel.mesh import Mesh
from shardline.plugins import load_function
from shardline.reward import rules
from shardline.reward.failed_episodes import check_failures, is_unscorable
from shardline.reward.function import FAILED, TIMED_OUT, FunctionReward
from shardline.reward.interface import Reward, Score
from shardline.reward.responses import ResponseText
from shardline.reward.signatures import RewardInputs, UserFunction

Functions = dict[str, Callable[..., Any]]


def find_functions(config: Config, given: Sequence[Callable[..., Any]] = ()) -> Functions:
    """Returns the reward functions by name, with equal names numbered.

    Functions that are `given` from Python replace those of the config.
    """
    verl_modules.install()
    found = given or [rules.RULES.get(spec) or load_function(spec) for spec in config.reward.functions]
    weights = config.reward.weights
    if weights is not None and len(weights) != len(found):
        raise UserError(f"reward.weights has {len(weights)} entries for {len(found)} functions.")
    functions: Functions = {}
    reserved = {"model"} if config.reward.model else set()
    for function in found:
        unwrapped = getattr(function, "func", function)  # A functools.partial has no name.
        name = getattr(unwrapped, "__name__", type(function).__name__).strip("<>")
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
    """Returns a check that the built-in rules can score a row, or None if the run uses no such rule.

    The check takes the row's data source and answer, and tries each rule on an empty response.
    """
    built_in_rules = [function for function in functions.values() if function in rules.RULES.values()]
    parameters = {rule: inspect.signature(rule).parameters for rule in built_in_rules}

    def check(source: str, answer: Any) -> None:
        values = {"data_source": source, "solution_str": "", "ground_truth": answer, **config.reward.kwargs}
        for rule, names in parameters.items():
            try:
                rule(**{name: values[name] for name in names if name in values})
            except ValueError as error:
                raise UserError(f"the reward {rule.__name__} cannot score it. {error}") from None

    return check if built_in_rules else None


class Scorer:
    """Scores batches with the weighted sum of `rewards`.

    It forks workers, so it must be created before any model loads. The reward model and the agent are added
    to `rewards` afterwards. `columns` holds every column that any row of the data has.
    """

    def __init__(
        self,
        config: Config,
        functions: Functions,
        text: ResponseText,
        mesh: Mesh,
        columns: Collection[str] = (),
        images: ImageStore | None = None,
    ) -> None:
        self.text = text
        self.agent_config = config.agent
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=config.train.steps, epoch=0)
        has_environments = bool(config.agent.environment)
        inputs = RewardInputs(
            config.data, columns, config.reward.kwargs, has_environments, self.trainer_state, images
        )
        user_functions = [UserFunction(name, function, inputs) for name, function in functions.items()]

        unused_kwargs = set(config.reward.kwargs)
        for function in user_functions:
            unused_kwargs -= function.kwargs.keys()
        if user_functions and unused_kwargs:
            raise UserError(f"No reward function takes {', '.join(sorted(unused_kwargs))} of reward.kwargs.")

        weights = config.reward.weights or [1.0] * len(user_functions)
        self.functions = [
            FunctionReward(function, weight, config.reward, text, mesh, config.debug)
            for function, weight in zip(user_functions, weights, strict=True)
        ]
        self.rewards: list[Reward] = [*self.functions]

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

    def enter_step(self, completed_steps: int, epoch: int) -> None:
        """Updates the `trainer_state` that TRL's reward functions read."""
        self.trainer_state.global_step = completed_steps
        self.trainer_state.epoch = epoch

    def offer(self, group: Sequence[Sample]) -> None:
        """Lets the rewards begin on a group that this rank has finished sampling."""
        for reward in self.rewards:
            reward.offer(group)

    def start(self, batch: Batch) -> Callable[[], None]:
        """Begins to score the batch in the background.

        All ranks must then call the returned function, which fills in the batch's `scores`, `reward_parts`
        and `reward_extras`.
        """
        check_failures(batch.samples, self.agent_config)
        if self.functions:
            self.text.warn_of_removed_tokens(batch.samples)
        groups = [list(group) for _, group in groupby(batch.samples, lambda sample: sample.prompt.position)]
        pending = {name: reward.start(groups) for name, reward in self._rewards_by_name().items()}
        return partial(self._finish, batch, pending)

    def close(self) -> None:
        for reward in self.functions:
            reward.close()

    def _finish(self, batch: Batch, pending: dict[str, Callable[[], list[Score]]]) -> None:
        totals = torch.zeros(len(batch))
        all_parts: list[dict[str, Any]] = [{} for _ in batch.samples]
        all_extras: list[dict[str, Any]] = [{} for _ in batch.samples]
        for name, weight in self.weights.items():
            scores = pending[name]()
            totals += weight * torch.tensor([score.value or 0.0 for score in scores])
            for parts, score in zip(all_parts, scores, strict=True):
                parts[name] = score.value
            _merge_extras(all_extras, name, scores)

        for index, (sample, total) in enumerate(zip(batch.samples, totals.tolist(), strict=True)):
            if is_unscorable(sample):
                totals[index] = self.agent_config.failure_score
            else:
                self._finish_sample(sample, total, all_parts[index], all_extras[index])
        batch.scores = totals
        batch.reward_parts = all_parts
        batch.reward_extras = all_extras

    def _finish_sample(
        self, sample: Sample, total: float, parts: dict[str, Any], extras: dict[str, Any]
    ) -> None:
        """Checks that a reward applied, and reports the reward model's part of a mixed score separately."""
        if parts and all(value is None for value in parts.values()):
            raise StepFailed(f"No reward applies to {sample}: {' and '.join(parts)} returned None.")
        if self.functions and "model_input_cut" in extras:  # Only a reward model reports this extra.
            extras["model_score"] = parts["model"]
            extras["function_score"] = total - parts["model"]


def _merge_extras(all_extras: list[dict[str, Any]], reward_name: str, scores: list[Score]) -> None:
    """Adds one reward's extras. A key that an earlier reward has used gets this reward's name in front."""
    taken = set().union(*all_extras) - {TIMED_OUT, FAILED}
    for extras, score in zip(all_extras, scores, strict=True):
        for key, value in score.extras.items():
            extras[f"{reward_name}/{key}" if key in taken else key] = value


def mean_extras(extras: list[dict[str, Any]]) -> dict[str, float]:
    """Returns each number's mean over the samples that have it, and the count of samples that timed out."""
    timeouts = sum(sample_extras.get(TIMED_OUT) is True for sample_extras in extras)
    return _column_means(extras) | {"timeouts": timeouts}


def reward_metrics(batch: Batch) -> dict[str, float]:
    """Returns the means of a scored batch: of each extra, each reward and each data source.

    The prefix `reward/` holds the extras, such as `acc`. The prefix `rewards/` holds the unweighted scores.
    """
    assert batch.scores is not None and batch.reward_extras is not None and batch.reward_parts is not None
    metrics = {}
    for key, mean in mean_extras(batch.reward_extras).items():
        metrics[f"reward/{key}"] = mean
    for name, mean in _column_means(batch.reward_parts).items():
        metrics[f"rewards/{name}"] = mean

    scores_by_source = defaultdict(list)
    for sample, score in zip(batch.samples, batch.scores.tolist(), strict=True):
        scores_by_source[sample.prompt.source or sample.prompt.file].append(score)
    for source, scores in scores_by_source.items():
        if source:
            metrics[f"sources/{source}/score"] = safe_mean(scores)

    metrics["reward_errors"] = sum(FAILED in extras for extras in batch.reward_extras)
    return metrics


def _column_means(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    columns = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            if isinstance(value, float):
                columns[key].append(value)
    return {key: safe_mean(values) for key, values in columns.items()}


def safe_mean(values: list[float]) -> float:
    if max(map(abs, values)) < 1e300:
        return fmean(values)
    return sum(value / len(values) for value in values)  # The sum itself might overflow.
