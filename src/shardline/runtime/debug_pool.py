"""The replacements for `WorkerPool` with `debug=true`. They run users' code in the rank, without timeouts.

`InlinePool` runs rewards, tools and environments. A call should give the same result as in a worker process,
so the pool imitates one:

- Arguments and results are copied, so a function that changes them does not change the rank's data.
- A call runs in the thread that submits it, which is the main thread, so `signal.alarm` works.
- The calls have their own working directory and their own state of the global random generators.
- No event loop is running and gradients are on, whatever the rank is doing at that moment.

`ThreadPool` runs agent functions. They cannot run in the main thread, because that thread has to sample the
replies that they wait for. They share the random generators with the rank, and the working directory is put
back only when the last running agent has ended.

A *session* is a series of calls that share state, such as an episode's `reset`, tool calls and `close`.
"""

import asyncio
import itertools
import os
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from shardline.compat import private_api
from shardline.plugins import user_traceback
from shardline.runtime import breakpoints
from shardline.runtime.worker import resolve, using_event_loop
from shardline.runtime.worker_protocol import POOL_FAILED, CallResult

CLOSED = CallResult(error=f"{POOL_FAILED}: the run has ended.")  # The result of a call after `close`.

# The calls that one thread of `ThreadPool` has to run. None tells the thread to end.
_Inbox = SimpleQueue[Callable[[], None] | None]


@dataclass(frozen=True)
class _GlobalState:
    """The parts of a process's state that users' code often changes, and that the rank relies on too."""

    directory: str
    python_random: Any
    numpy_random: Any
    torch_random: torch.Tensor

    @staticmethod
    def capture(fallback_directory: str = "/") -> "_GlobalState":
        try:
            directory = os.getcwd()
        except FileNotFoundError:  # An environment has removed its temporary folder.
            directory = fallback_directory
        return _GlobalState(directory, random.getstate(), np.random.get_state(), torch.get_rng_state())

    def restore(self) -> None:
        if os.path.isdir(self.directory):
            os.chdir(self.directory)
        random.setstate(self.python_random)
        np.random.set_state(self.numpy_random)
        torch.set_rng_state(self.torch_random)


@dataclass
class _Session:
    context: Context  # `ToolRunner` keeps the session's environment in a context variable.
    global_state: _GlobalState


class _DebugPool:
    """The part of the `Pool` protocol that is the same in both pools."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._ids = itertools.count()
        self._closed = False

    def new_session(self) -> int:
        return next(self._ids)

    def pause_timeout(self, session_id: int) -> None:
        """There is no timeout."""

    def restart_timeout(self, session_id: int) -> None:
        """There is no timeout."""

    def _call(self, argument: Any) -> CallResult:
        result = CLOSED
        if not self._closed and not breakpoints.has_stopped_run():
            try:
                with breakpoints.user_call():
                    value = resolve(self._function(argument))
                result = CallResult(_copy(value))
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                result = CallResult(error=user_traceback(error))
        return breakpoints.unless_stopped(result)


class InlinePool(_DebugPool):
    """Runs each call inside `submit`, so the whole rank stands still at a breakpoint."""

    num_pending = 0  # Every call has ended when `submit` returns.

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__(function)
        self._loop = asyncio.new_event_loop()
        self._sessions: dict[int | None, _Session] = {}
        self._last_state = _GlobalState.capture()  # A new session continues from it, as in a reused worker.

    def submit(
        self, argument: Any, session_id: int | None = None, *, ends_session: bool = True
    ) -> Future[CallResult]:
        session = self._sessions.pop(session_id, None) or _Session(copy_context(), self._last_state)
        future: Future[CallResult] = Future()
        with self._as_in_a_worker(session):
            future.set_result(session.context.run(self._call, _copy(argument)))
        if not ends_session:
            self._sessions[session_id] = session
        return future

    @contextmanager
    def _as_in_a_worker(self, session: _Session) -> Iterator[None]:
        rank_state = _GlobalState.capture()
        session.global_state.restore()
        try:
            with (
                private_api.outside_running_event_loop(),
                using_event_loop(self._loop),
                torch.inference_mode(False),
                torch.enable_grad(),
            ):
                yield
        finally:
            session.global_state = _GlobalState.capture(rank_state.directory)
            self._last_state = session.global_state
            rank_state.restore()

    def close(self) -> None:
        self._closed = True
        self._sessions.clear()
        self._loop.close()


class ThreadPool(_DebugPool):
    """Runs each call in a thread. Threads are reused, so an async client works in later calls too.

    They are daemons, unlike those of `concurrent.futures`, so an agent that hangs cannot keep the process
    from exiting. An agent's whole episode is one call, so this pool keeps no state for sessions.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__(function)
        self._directory = os.getcwd()  # The rank's working directory, before any agent has changed it.
        self._inboxes: list[_Inbox] = []  # One for each thread.
        self._idle_inboxes: list[_Inbox] = []

    @property
    def num_pending(self) -> int:
        return len(self._inboxes) - len(self._idle_inboxes)

    def submit(
        self, argument: Any, session_id: int | None = None, *, ends_session: bool = True
    ) -> Future[CallResult]:
        if not self.num_pending:
            self._directory = os.getcwd()
        if self._idle_inboxes:
            inbox = self._idle_inboxes.pop()
        else:
            inbox = SimpleQueue()
            self._inboxes.append(inbox)
            threading.Thread(target=_serve, args=[inbox], daemon=True).start()
        future: Future[CallResult] = Future()
        argument = _copy(argument)

        def run() -> None:
            try:
                result = self._call(argument)
            except KeyboardInterrupt as error:  # From the agent itself. Ctrl-C goes to the main thread.
                result = CallResult(error=user_traceback(error))
            is_last_running_call = self.num_pending == 1
            if is_last_running_call and not self._closed:
                os.chdir(self._directory)
            self._idle_inboxes.append(inbox)
            future.set_result(result)

        # A notebook's kernel finds the cell for output and input through context variables.
        inbox.put(partial(copy_context().run, run))
        return future

    def close(self) -> None:
        self._closed = True
        for inbox in self._inboxes:
            inbox.put(None)


def _serve(inbox: _Inbox) -> None:
    loop = asyncio.new_event_loop()
    with using_event_loop(loop):
        for run in iter(inbox.get, None):
            run()
    loop.close()


def _copy(value: Any) -> Any:
    """Copies a value as the pipe to a worker would, so whatever could not be sent there fails here too."""
    return pickle.loads(pickle.dumps(value))
