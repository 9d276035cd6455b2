"""Calls a user's reward function with verl's signature or with TRL's.

A function with verl's signature is called once per sample. A function with TRL's is called once per group,
and each of its arguments is a list with one entry per sample.
"""

import inspect
from collections.abc import Awaitable, Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from shardline.config.schema import DataConfig
from shardline.data.image_columns import LIST_COLUMN, SINGLE_COLUMN, image_columns, with_decoded_images
from shardline.data.image_store import ImageStore
from shardline.data.samples import Sample
from shardline.errors import UserError
from shardline.reward.interface import Score
from shardline.reward.responses import ResponseText
from shardline.reward.results import read_score
from shardline.runtime.worker import resolve
from shardline.text import short_repr

VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
# These are never passed to **kwargs.
NAMED_ONLY_ARGUMENTS = ("prompt", "prompt_text", "response_ids", "messages", "model_text")
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids")
TRL_HELPERS = ("trainer_state", "log_extra", "log_metric")


class RewardInputs(NamedTuple):
    """What a run can pass to its reward functions, besides the samples."""

    data: DataConfig
    columns: Collection[str]  # Every column that any row of the data has.
    kwargs: dict[str, Any]  # The setting reward.kwargs.
    has_environments: bool
    trainer_state: SimpleNamespace  # For TRL's functions: `global_step`, `max_steps` and `epoch`.
    images: ImageStore | None = None  # In a run with vision.


class RewardCall(NamedTuple):
    """One call, as the rank sends it to a worker."""

    num_samples: int
    arguments: dict[str, Any]


class UserFunction:
    """A reward function and the arguments that it takes.

    The rank calls `prepare_call`, and a worker calls the object itself with the result.
    """

    def __init__(self, name: str, function: Callable[..., Any], inputs: RewardInputs) -> None:
        self.name = name
        self.function = function
        self.inputs = inputs
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

        signature = inspect.signature(function)
        parameters = signature.parameters
        takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        # A function that names one of TRL's arguments has TRL's signature.
        self.per_group = not parameters.keys().isdisjoint((*TRL_ARGUMENTS, "environments"))
        self.kwargs = {
            key: value for key, value in inputs.kwargs.items() if takes_kwargs or key in parameters
        }

        standard = self._standard_arguments()
        accepted = {*parameters, *standard} if takes_kwargs else set(parameters)
        accepted -= self.kwargs.keys()
        offered = dict.fromkeys((*standard, *VERL_ARGUMENTS, *NAMED_ONLY_ARGUMENTS, *self._image_arguments))
        # The arguments that each call passes, besides `self.kwargs`.
        self.argument_names = [argument for argument in offered if argument in accepted]
        try:
            signature.bind(**dict.fromkeys(self.argument_names), **self.kwargs)
        except TypeError as error:
            raise UserError(
                f"The reward function {name} cannot be called: {error}. Its arguments are passed by keyword. "
                f"It may take the keys of reward.kwargs and any of: "
                f"{', '.join((*standard, *NAMED_ONLY_ARGUMENTS))}."
            ) from None

    def add_columns(self, columns: Collection[str]) -> None:
        """Passes the columns of rows given to `Run.rollout` from now on, if the function takes them."""
        if not self.per_group:
            return
        parameters = inspect.signature(self.function).parameters
        takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name in sorted(set(columns) - {*self.argument_names, *self.kwargs}):
            if takes_kwargs or name in parameters:
                self.argument_names.append(name)

    @property
    def _image_arguments(self) -> tuple[str, ...]:
        return (LIST_COLUMN, SINGLE_COLUMN) if self.inputs.images else ()

    def _standard_arguments(self) -> tuple[str, ...]:
        """The arguments of the function's signature style. A function with **kwargs gets all of them."""
        if not self.per_group:
            return VERL_ARGUMENTS
        columns = sorted({*self.inputs.columns, *self._image_arguments})
        arguments = (*TRL_ARGUMENTS, *columns, *TRL_HELPERS, "environments")
        if self.inputs.has_environments:
            return arguments
        return tuple(argument for argument in arguments if argument != "environments")

    def prepare_call(self, samples: Sequence[Sample], decode: ResponseText) -> RewardCall:
        """Builds the call for a whole group, or for a single sample if the function has verl's signature."""
        values = [self._sample_values(sample, decode) for sample in samples]
        if self.inputs.images and not set(self._image_arguments).isdisjoint(self.argument_names):
            # The samples of a call come from one row, so they share the images, which are decoded once.
            prompt = samples[0].prompt
            images = image_columns(prompt, self.inputs.images)
            values = [own | images if prompt.tagged_content else images | own for own in values]
        if not self.per_group:
            return RewardCall(1, {name: values[0][name] for name in self.argument_names})
        arguments: dict[str, Any] = {}
        for name in self.argument_names:
            arguments[name] = [sample_values.get(name) for sample_values in values]
        if "trainer_state" in arguments:
            arguments["trainer_state"] = self.inputs.trainer_state
        return RewardCall(len(samples), arguments)

    def _sample_values(self, sample: Sample, decode: ResponseText) -> dict[str, Any]:
        """The value of every possible argument for one sample."""
        text = decode(sample)
        prompt = sample.prompt
        episode = sample.episode
        extra_info = prompt.extra
        completion_messages = [{"role": "assistant", "content": text}]
        if episode:
            num_turns = 2 * episode.turns  # verl counts the prompt and the turns of both sides.
            extra_info = extra_info | {"num_turns": num_turns, "tool_rewards": episode.tool_rewards}
            completion_messages = episode.messages[len(prompt.messages) :]
        needs_ids = "response_ids" in self.argument_names or "completion_ids" in self.argument_names
        ids = sample.ids.tolist() if needs_ids else None
        values = {
            "data_source": prompt.source,
            "solution_str": text,
            "model_text": decode.model_text(sample) if "model_text" in self.argument_names else None,
            "ground_truth": prompt.answer,
            "extra_info": extra_info,
            "prompt": prompt.content,
            "prompt_text": prompt.text,
            "response_ids": ids,
            "messages": sample.conversation(text),
            "environments": episode.environment if episode else None,
        }
        if not self.per_group:
            return values

        data = self.inputs.data
        columns = {data.answer_key: prompt.answer, data.source_key: prompt.source, **prompt.extra}
        is_chat = not isinstance(prompt.content, str) or bool(episode and prompt.tools)
        completion = completion_messages if is_chat else text
        trl_values = {"prompts": prompt.content, "completions": completion, "completion_ids": ids}
        return values | columns | trl_values

    # The methods below run in a worker.

    def __call__(self, call: RewardCall) -> list[Score] | Awaitable[list[Score]]:
        """Returns one score per sample. For an async function, it returns a coroutine of them."""
        if self.is_async:
            return self._call_async(call)
        logged: dict[str, Any] = {}
        result = resolve(self._invoke(call, logged))
        return self._read_scores(result, call.num_samples, logged)

    async def _call_async(self, call: RewardCall) -> list[Score]:
        logged: dict[str, Any] = {}
        result = await self._invoke(call, logged)
        return self._read_scores(result, call.num_samples, logged)

    def _invoke(self, call: RewardCall, logged: dict[str, Any]) -> Any:
        """Calls the function. What it logs with TRL's helpers goes into `logged`, one value per sample."""

        def log_extra(column: str, values: Sequence[Any]) -> None:
            logged[column] = values

        def log_metric(name: str, value: Any) -> None:
            logged[name] = [value] * call.num_samples

        arguments = with_decoded_images(call.arguments)
        if "log_extra" in arguments:
            arguments["log_extra"] = log_extra
        if "log_metric" in arguments:
            arguments["log_metric"] = log_metric
        return self.function(**arguments, **self.kwargs)

    def _read_scores(self, result: Any, num_samples: int, logged: dict[str, Any]) -> list[Score]:
        results = _as_list(result, num_samples) if self.per_group else [result]
        scores = []
        for index, sample_result in enumerate(results):
            sample_logged = {key: values[index] for key, values in logged.items()}
            # In TRL, NaN means that the reward does not apply to the sample.
            scores.append(read_score(sample_result, sample_logged, nan_is_none=self.per_group))
        return scores


def _as_list(result: Any, num_samples: int) -> list[Any]:
    if hasattr(result, "tolist"):
        result = result.tolist()
    if not isinstance(result, list | tuple) or len(result) != num_samples:
        raise ValueError(
            f"It returned {short_repr(result)}, not one number for each of its {num_samples} completions."
        )
    return list(result)
