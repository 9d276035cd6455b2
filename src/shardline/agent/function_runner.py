"""Runs a user's agent function inside a worker, and reads the score that it returns."""

import asyncio
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any, NamedTuple

from shardline.agent.endpoint import open_client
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
    `needs_score` says that the run has no reward besides what the agent returns.
    """

    def __init__(self, function: Callable[..., Any], needs_score: bool) -> None:
        self.function = function
        self.needs_score = needs_score

    def __call__(self, command: RunAgent) -> dict[str, Any]:
        result = resolve(self._run(command))
        if not self.needs_score and result is not None and not _is_meant_as_score(result):
            return {"score": None, "ignored": short_repr(result)}
        score = read_score(result)
        return {"score": score.value, "extras": score.extras}

    async def _run(self, command: RunAgent) -> Any:
        async with open_client(command.port, command.api_key) as client:
            try:
                return await call_with_columns(self.function, command.row, client)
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
