"""The rank's handle on one episode's environment, which lives in a worker."""

import json
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

from shardline.agent.environments import EnvironmentSpec
from shardline.agent.tool_runner import Close, Command
from shardline.agent.trajectory import ReplayMismatch, WaitForCalls, WaitResult, wait_for
from shardline.runtime.worker_protocol import PROCESS_ENDED, CallResult, Pool


class EnvironmentLost(Exception):
    """The environment's process was killed, and so was the one in which it was being rebuilt."""


class EnvironmentSession:
    """Sends commands to an environment, and rebuilds the environment if a command costs it its process."""

    def __init__(self, workers: Pool, spec: EnvironmentSpec) -> None:
        self.workers = workers
        self.spec = spec
        self.session_id = workers.new_session()
        self.history: list[Command] = []  # The commands that the environment has carried out.
        self.closing: Future[CallResult] | None = None

    def run(self, command: Command, recorded: bool = True) -> Generator[WaitForCalls, Any, CallResult]:
        """Returns the command's result.

        If the command has lost the environment, all earlier commands are repeated to rebuild it. The command
        itself is not tried again, and its failure is returned.
        """
        wait = yield from self._send(command, recorded)
        _check_replay(wait)
        if not _lost_state(wait.result):
            self.history.append(command)
            return wait.result
        for earlier_command in self.history:
            repeated = yield from self._send(earlier_command, recorded)
            if _lost_state(repeated.result):
                raise EnvironmentLost
        return wait.result

    def close(self) -> Future[CallResult]:
        """Starts to close the environment, unless that has begun already."""
        if self.closing is None:
            self.closing = self.workers.submit(Close("close" in self.spec.hooks), self.session_id)
        return self.closing

    def _send(self, command: Command, recorded: bool) -> Generator[WaitForCalls, Any, WaitResult]:
        future = self.workers.submit(command, self.session_id, ends_session=False)
        [wait] = yield from wait_for([future], recorded)
        return wait


def timed_out(result: CallResult) -> bool:
    """Whether a command timed out. The pool reports a killed one, and `ToolRunner` an interrupted one."""
    return result.timed_out or bool(result.value and result.value.get("timed_out"))


def _lost_state(result: CallResult) -> bool:
    return result.timed_out or result.error.startswith(PROCESS_ENDED)


def _check_replay(wait: WaitResult) -> None:
    """A resumed episode can only go on if its new environment is in the state that the record describes."""
    is_replay = wait.result is not wait.live
    if not is_replay or wait.result.error or timed_out(wait.result):
        return
    if json.dumps(wait.result.value, default=repr) != json.dumps(wait.live.value, default=repr):
        raise ReplayMismatch("the environment now gives other answers than those that were recorded")
