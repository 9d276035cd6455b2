"""Runs a user's agent function inside a worker, and reads the score that it returns."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from numbers import Number
from typing import Any, NamedTuple

from shardline.agent.clients import PolicyEnvironment, disable_trace_uploads, open_client
from shardline.agent.function_loading import CLIENT
from shardline.agent.user_values import call_with_columns
from shardline.reward.results import read_score
from shardline.runtime.worker import resolve
from shardline.text import short_repr


class RunAgent(NamedTuple):
    port: int  # Of the rank's endpoint.
    api_key: str  # It tells the endpoint which episode a request belongs to.
    row: dict[str, Any]


class FunctionRunner:
    """The function of the worker pool that serves `agent.function`.

    Checkpoints record its result, which is a dict with the key "score" and possibly "extras" or "ignored".
    `needs_score` says that the run has no reward besides what the agent returns. `env_vars` is None for an
    agent that takes a client.
    """

    def __init__(
        self, function: Callable[..., Any], needs_score: bool, env_vars: PolicyEnvironment | None
    ) -> None:
        self.env_vars = env_vars
        self.function = function
        self.needs_score = needs_score

    def __call__(self, command: RunAgent) -> dict[str, Any]:
        if self.env_vars:
            self.env_vars.start_episode(command.api_key)
            # A plain function is called outside any event loop, so that it may start its own.
            result = call_with_columns(self.function, command.row)
            if inspect.isawaitable(result):
                result = resolve(_await_and_clean_up(result))
        else:
            disable_trace_uploads()
            result = resolve(self._run_with_client(command))

        if not self.needs_score and result is not None and not _is_meant_as_score(result):
            return {"score": None, "ignored": short_repr(result)}
        score = read_score(result)
        return {"score": score.value, "extras": score.extras}

    async def _run_with_client(self, command: RunAgent) -> Any:
        async with open_client(command.port, command.api_key) as client:
            parameters = list(inspect.signature(self.function).parameters.values())
            first_is_positional = parameters[0].kind < inspect.Parameter.KEYWORD_ONLY
            later_names = [parameter.name for parameter in parameters[1:]]
            if first_is_positional and CLIENT not in later_names:
                result = call_with_columns(self.function, command.row, client)
            else:
                result = call_with_columns(self.function, command.row | {CLIENT: client})
            return await _await_and_clean_up(result)


async def _await_and_clean_up(result: Awaitable[Any]) -> Any:
    try:
        return await result
    finally:
        await _cancel_other_tasks()


async def _cancel_other_tasks() -> None:
    """Keeps the tasks that an agent leaves behind from running on in the worker's next episode."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _is_meant_as_score(result: Any) -> bool:
    """Tells a score, even a malformed one, from the final answer or the messages that many agents return."""
    if isinstance(result, Mapping):
        return "score" in result or any(map(_is_number, result.values()))
    if isinstance(result, list | tuple):
        return any(map(_is_number, result))
    return _is_number(result)


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) or hasattr(value, "__float__")
