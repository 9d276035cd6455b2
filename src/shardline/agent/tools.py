"""A run's tools and environments: finding them, and what a worker does with them."""

import asyncio
import inspect
import json
import math
import pickle
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from transformers.utils import get_json_schema

from shardline.compat import verl_tools
from shardline.config.schema import AgentConfig
from shardline.errors import UserError
from shardline.plugins import load_function
from shardline.rendering.tool_calls import Schema, ToolCall, parameters_of
from shardline.text import short_repr

HOOKS = ("step", "close")  # unless their docstrings make them tools
JSON_TYPES = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
}


class OutOfTime(BaseException):
    """No `except Exception` in a tool must swallow it."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def schema_of(function: Callable[..., Any]) -> Schema:
    try:
        return getattr(function, "tool_schema", None) or get_json_schema(function)
    except Exception as error:
        raise UserError(
            f"The tool {getattr(function, '__qualname__', function)} needs a type for each argument, "
            f"and a docstring that describes each under 'Args:'. {error}"
        ) from None


def misuse(call: ToolCall, schemas: list[Schema]) -> str:
    """What is wrong with a call, in words for the model."""
    names, parameters = [schema["function"]["name"] for schema in schemas], parameters_of(call.name, schemas)
    if call.error or call.name not in names:
        return call.error or f"There is no tool {short_repr(call.name)}. The tools are: {', '.join(names)}."
    known = parameters.get("properties", {})
    if missing := [key for key in parameters.get("required", ()) if key not in call.arguments]:
        return f"{call.name} needs the argument {missing[0]}."
    for key, value in call.arguments.items():
        if key not in known and not parameters.get("additionalProperties"):
            return f"{call.name} has no argument {short_repr(key)}. It has: {', '.join(known) or 'none'}."
        kind = JSON_TYPES.get(str(known.get(key, {}).get("type")), object)
        if value is not None and not isinstance(value, kind):  # type: ignore[arg-type]
            return f"The argument {key} of {call.name} must be of type {known[key]['type']}."
    return ""


def by_keyword(function: Callable[..., Any], known: Mapping[str, Any], *first: Any) -> Any:
    named = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in named.values())
    return function(*first, **{key: value for key, value in known.items() if takes_all or key in named})


class EnvironmentSpec:
    """A class of environment, or a function that makes one."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make, owner = make, make if inspect.isclass(make) else type(make())
        if not hasattr(owner, "reset"):
            raise UserError(f"The environment {owner.__name__} needs a method reset(self, **row).")
        methods = dict(inspect.getmembers(owner, inspect.isfunction))
        self.hooks = {
            name for name in HOOKS if name in methods and "Args:" not in (methods[name].__doc__ or "")
        }
        self.hooks |= {"reset", "get_reward"} & methods.keys()
        self.schemas = [
            schema_of(methods[name]) for name in methods if name[0] != "_" and name not in self.hooks
        ]
        self.tools = {schema["function"]["name"] for schema in self.schemas}


class ToolRegistry:
    """Calling it, in a worker, carries out one order of an episode. The result is plain data."""

    def __init__(self, config: AgentConfig, tools: Sequence[Any], environment: Any) -> None:
        verl_tools.provide_classes()
        found = tools or [
            tool
            for spec in config.tools
            for tool in list[Any](verl_tools.load(spec)) or [load_function(spec)]
        ]
        self.schemas, self.timeout = [schema_of(tool) for tool in found], config.timeout
        self.tools = {
            schema["function"]["name"]: tool for schema, tool in zip(self.schemas, found, strict=True)
        }
        given = environment or config.environment or {}
        makers = given if isinstance(given, Mapping) else {None: given}
        self.kinds = {
            source: EnvironmentSpec(load_function(make) if isinstance(make, str) else make)
            for source, make in makers.items()
        }
        self.environment: Any = None  # of the episode that this worker serves

    def kind_for(self, source: str) -> EnvironmentSpec | None:
        return self.kinds.get(None) or self.kinds.get(source)

    def __call__(self, order: tuple[Any, ...]) -> Any:
        name, *arguments = order
        try:
            with time_limit(self.timeout):
                return {"value": getattr(self, f"_{name}")(*arguments)}
        except OutOfTime:
            self.__dict__.pop("_loop", None)  # with the task that was broken off
            return {"timed_out": True}

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def _finished(self, result: Any) -> Any:
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def _reset(self, source: str, row: dict[str, Any]) -> str:
        self.environment = None
        self.environment = self.kind_for(source).make()  # type: ignore[union-attr]
        return _as_text(self._finished(by_keyword(self.environment.reset, row)))

    def _call(self, name: str, arguments: dict[str, Any], own: bool, extra: dict[str, Any]) -> dict[str, Any]:
        tool = getattr(self.environment, name) if own else self.tools[name]
        try:
            if isinstance(tool, verl_tools.VerlTool):
                text, reward = self._finished(tool.run(arguments, extra))
                return {"text": _as_text(text), "reward": reward}
            return {"text": _as_text(self._finished(tool(**arguments)))}
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}

    def _step(self, response: str) -> tuple[str, float, bool]:
        result = self._finished(self.environment.step(response))
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise ValueError(f"step returned {short_repr(result)}, not (observation, reward, done).")
        return _as_text(result[0]), as_reward(result[1] or 0, "step"), bool(result[2])

    def _score(self, scores: bool, shows: bool) -> tuple[float | None, Any]:
        """The episode's reward, and the attributes that TRL's reward functions read of an environment."""
        reward, shown = self._finished(self.environment.get_reward()) if scores else None, SimpleNamespace()
        for name in (name for name in dir(self.environment) if shows and not name.startswith("__")):
            with suppress(Exception):
                if not callable(value := getattr(self.environment, name)):
                    setattr(shown, name, pickle.loads(pickle.dumps(value)))
        return None if reward is None else as_reward(reward, "get_reward"), shown

    def _close(self, closes: bool) -> None:
        environment, self.environment = self.environment, None
        if closes and environment is not None:
            self._finished(environment.close())


def as_reward(value: Any, source: str) -> float:
    with suppress(TypeError, ValueError):
        if not isinstance(value, str) and math.isfinite(number := float(value)):
            return number
    raise ValueError(f"The reward from {source} is {short_repr(value)}, not a finite number.")


def _as_text(result: Any) -> str:
    if (
        isinstance(result, list)
        and result
        and all(isinstance(x, dict) and x.get("type") == "text" for x in result)
    ):
        return "".join(part["text"] for part in result)
    if isinstance(result, dict | list):
        return json.dumps(result, ensure_ascii=False, default=str)
    return "" if result is None else str(result)
