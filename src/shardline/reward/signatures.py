"""How a user's reward function is called, by verl's signature or by TRL's, and what it may return."""

import asyncio
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from shardline.config.schema import Config
from shardline.data.batch import Sample
from shardline.errors import UserError
from shardline.reward.interface import Score
from shardline.text import short_repr

VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
ON_REQUEST = ("prompt", "prompt_text", "response_ids", "messages")
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids")
TRL_HELPERS = ("trainer_state", "log_extra", "log_metric", "environments")


class UserFunction:
    """`columns` are those that any row of the data has. `state` tells TRL's functions the step."""

    def __init__(
        self, name: str, function: Callable[..., Any], config: Config, columns: Collection[str]
    ) -> None:
        self.name, self.function, self.data = name, function, config.data
        self.state = SimpleNamespace(global_step=0, max_steps=config.train.steps, epoch=0)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        signature = inspect.signature(function)
        named = signature.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())
        self.kwargs = {key: value for key, value in config.reward.kwargs.items() if takes_all or key in named}
        self.by_group = any(name in named for name in (*TRL_ARGUMENTS, "environments"))
        usual = (*TRL_ARGUMENTS, *sorted(columns), *TRL_HELPERS) if self.by_group else VERL_ARGUMENTS
        usual = tuple(name for name in usual if name != "environments" or config.agent.environment)
        self.wanted = [
            name
            for name in dict.fromkeys((*usual, *VERL_ARGUMENTS, *ON_REQUEST))
            if name not in self.kwargs and (name in named or (takes_all and name in usual))
        ]
        try:
            signature.bind(**dict.fromkeys(self.wanted), **self.kwargs)
        except TypeError as error:
            raise UserError(
                f"The reward function {self.name} cannot be called: {error}. It is called by keyword, with "
                f"those of {', '.join((*usual, *ON_REQUEST))} that it takes, and with reward.kwargs."
            ) from None

    def arguments(self, samples: Sequence[Sample], texts: Sequence[str]) -> tuple[int, dict[str, Any]]:
        """Of one call: for a whole group, or else for the only sample."""
        known = list(map(self._facts, samples, texts))
        if not self.by_group:
            return 1, {name: known[0][name] for name in self.wanted}
        lists = {name: [facts.get(name) for facts in known] for name in self.wanted}
        return len(samples), lists | ({"trainer_state": self.state} if "trainer_state" in lists else {})

    def _facts(self, sample: Sample, text: str) -> dict[str, Any]:
        prompt, reply = sample.prompt, [{"role": "assistant", "content": text}]
        extra = prompt.extra
        if episode := sample.episode:  # verl counts the prompt and each side's turns
            extra = extra | {"num_turns": 2 * episode.turns, "tool_rewards": episode.tool_rewards}
            reply = episode.messages[len(prompt.messages) :]
        ids = sample.ids.tolist() if {"response_ids", "completion_ids"}.intersection(self.wanted) else None
        facts = {
            "data_source": prompt.source,
            "solution_str": text,
            "ground_truth": prompt.answer,
            "extra_info": extra,
            "prompt": prompt.content,
            "prompt_text": prompt.text,
            "response_ids": ids,
            "messages": sample.conversation(text),
            "environments": episode and episode.environment,
        }
        if not self.by_group:
            return facts
        columns = {self.data.answer_key: prompt.answer, self.data.source_key: prompt.source, **prompt.extra}
        completion = text if isinstance(prompt.content, str) and not (episode and prompt.tools) else reply
        return facts | columns | {"prompts": prompt.content, "completions": completion, "completion_ids": ids}

    # The rest runs in a worker.

    def __call__(self, call: tuple[int, dict[str, Any]]) -> Any:
        """Each sample's score and other results, as plain data. Of an async function, a coroutine of them."""
        count, arguments = call
        logged: dict[str, Any] = {}
        loggers = {
            "log_extra": logged.__setitem__,
            "log_metric": lambda key, x: logged.update({key: [x] * count}),
        }

        def scores(result: Any) -> list[Score]:
            results = _as_list(result, count) if self.by_group else [result]
            return [
                self._score(each, {key: logged[key][i] for key in logged}) for i, each in enumerate(results)
            ]

        def invoke() -> Any:
            return self.function(
                **arguments | {k: loggers[k] for k in loggers if k in arguments}, **self.kwargs
            )

        async def awaited(pending: Any = None) -> list[Score]:
            return scores(await (pending or invoke()))

        if self.is_async:
            return awaited()
        result = invoke()
        return (
            self._loop.run_until_complete(awaited(result)) if inspect.isawaitable(result) else scores(result)
        )

    def _score(self, result: Any, logged: dict[str, Any]) -> Score:
        fields = logged | dict(result if isinstance(result, Mapping) else {"score": result})
        extras = {str(key): _plain(value) for key, value in fields.items()}
        score, given = extras.pop("score", None), fields.get("score", ...)
        if given is None or (self.by_group and given != given):  # TRL takes NaN for None
            return Score(None, extras)
        if not isinstance(score, float) or abs(score) > 1e38:  # scores are kept in float32
            raise ValueError(
                f"It returned {short_repr(result)}, not a finite number or a dict with one under 'score'."
            )
        return Score(score, extras)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the worker's life, so that a client made in one call works in the next."""
        return asyncio.new_event_loop()


def _as_list(result: Any, count: int) -> list[Any]:
    result = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(result, list | tuple) or len(result) != count:
        raise ValueError(
            f"It returned {short_repr(result)}, not one number for each of its {count} completions."
        )
    return list(result)


def _plain(value: Any) -> float | str | None:
    """Any finite number as a float, any other as None, and the rest as text."""
    if value is None or isinstance(value, str | bytes):
        return value if value is None else str(value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return str(value)
    return number if math.isfinite(number) else None
