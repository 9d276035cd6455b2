"""Runs tools and environments inside a worker, on the commands that an episode sends.

Checkpoints record the replies, so they are JSON values of a fixed shape. A command that ran is answered with
`{"value": ...}`, and one that was interrupted with `{"timed_out": True}`. The files of any
images travel beside the value (see images.py).
"""

from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from shardline.agent.environments import Environments, take_snapshot
from shardline.agent.images import ImageCollector, with_files
from shardline.agent.tools import ToolRegistry
from shardline.agent.user_values import UnreadableResult, call_with_columns, to_reward, to_text
from shardline.compat.verl_tools import VerlTool
from shardline.runtime.worker import CallInterrupted, resolve
from shardline.text import short_repr


class Reset(NamedTuple):
    """Creates the episode's environment. The value is the text to add to the prompt."""

    environment_name: str | None
    row: dict[str, Any]


class CallTool(NamedTuple):
    """The value has the key "text" (and "reward" for verl's tools), "error" or "unreadable"."""

    name: str
    arguments: dict[str, Any]
    on_environment: bool  # Whether the tool is a method of the episode's environment.
    extra_info: dict[str, Any]


class Step(NamedTuple):
    """The value is the observation, the reward, and whether the episode is done."""

    response: str


class GetReward(NamedTuple):
    """The value is the episode's score, or None, and a snapshot of the environment. It is never recorded."""

    call_hook: bool
    copy_attributes: bool


class Close(NamedTuple):
    call_hook: bool


Command = Reset | CallTool | Step | GetReward | Close


class _SessionState:
    """Episodes that share a process have a thread or a context each, so this is per episode."""

    environment: Any = None
    images: ImageCollector | None = None  # Of the current command. None in a run without vision.


class ToolRunner:
    """The function of the worker pool that serves tools and environments."""

    def __init__(
        self, registry: ToolRegistry, environments: Environments, takes_images: bool = False
    ) -> None:
        self.takes_images = takes_images
        self.registry = registry
        self.environments = environments
        self._state: ContextVar[_SessionState] = ContextVar("session")

    @property
    def state(self) -> _SessionState:
        if self._state.get(None) is None:
            self._state.set(_SessionState())
        return self._state.get()

    def __call__(self, command: Command) -> dict[str, Any]:
        images = ImageCollector(Path()) if self.takes_images else None
        self.state.images = images
        try:
            reply = {"value": self._run(command)}
        except CallInterrupted:
            return {"timed_out": True}  # Catching it keeps the session, and with it the environment.
        return with_files(reply, images.files) if images else reply

    def _run(self, command: Command) -> Any:
        if isinstance(command, Reset):
            return self._reset(command)
        if isinstance(command, CallTool):
            return self._call_tool(command)
        if isinstance(command, Step):
            return self._step(command)
        if isinstance(command, GetReward):
            return self._get_reward(command)
        return self._close(command)

    def _reset(self, command: Reset) -> str:
        self.state.environment = None  # If the factory raises, no earlier environment must be closed.
        self.state.environment = self.environments.specs[command.environment_name].factory()
        result = resolve(call_with_columns(self.state.environment.reset, command.row))
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
            result = result[0]  # Gymnasium's (observation, info).
        return to_text(result, self.state.images)

    def _call_tool(self, command: CallTool) -> dict[str, Any]:
        if command.on_environment:
            tool = getattr(self.state.environment, command.name)
        else:
            tool = self.registry.tools[command.name]
        try:
            if isinstance(tool, VerlTool):
                result = resolve(tool.run(command.arguments, command.extra_info))
                return {"text": to_text(result.content, self.state.images), "reward": result.reward}
            return {"text": to_text(resolve(tool(**command.arguments)), self.state.images)}
        except UnreadableResult as error:
            return {"unreadable": str(error)}
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}

    def _step(self, command: Step) -> tuple[str, float, bool]:
        result = resolve(self.state.environment.step(command.response))
        if not isinstance(result, tuple | list) or len(result) not in (3, 5):
            raise ValueError(
                f"step returned {short_repr(result)}, not (observation, reward, done) "
                "or Gymnasium's (observation, reward, terminated, truncated, info)."
            )
        observation, reward, *done_flags = result[:4]
        text = to_text(observation, self.state.images)
        return text, to_reward(reward or 0, "step"), any(done_flags)

    def _get_reward(self, command: GetReward) -> tuple[float | None, Any]:
        environment = self.state.environment
        reward = resolve(environment.get_reward()) if command.call_hook else None
        if reward is not None:
            reward = to_reward(reward, "get_reward")
        return reward, take_snapshot(environment) if command.copy_attributes else None

    def _close(self, command: Close) -> None:
        environment = self.state.environment
        self.state.environment = None
        if command.call_hook and environment is not None:
            resolve(environment.close())
