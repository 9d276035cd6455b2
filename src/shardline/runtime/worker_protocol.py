"""The settings of a worker pool, and the messages between the rank, the manager and the workers."""

import signal
import sys
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

# No terminal or job scheduler sends this signal, and it leaves SIGALRM to users' code. It tells the manager
# to shut down, and it tells a sequential worker to interrupt its call.
CONTROL_SIGNAL = signal.SIGVTALRM
# The beginnings of `CallResult.error` when the call itself did not raise.
PROCESS_ENDED = "Its process ended"
POOL_FAILED = "The worker pool failed"
STOPPED_AT_BREAKPOINT = "A breakpoint has stopped the run"
NO_TIMEOUT = 365 * 24 * 3600.0  # With debug=true. Timers do not take infinity.


class CallResult(NamedTuple):
    """How a call ended. Checkpoints store these three fields in this order."""

    value: Any = None
    error: str = ""  # A traceback, or a text with one of the beginnings above.
    timed_out: bool = False


class Pool(Protocol):
    """Runs users' code. `WorkerPool` documents the methods, and debug_pool.py has the pools of `debug`."""

    @property
    def num_pending(self) -> int: ...

    def new_session(self) -> int: ...

    def submit(
        self, argument: Any, session_id: int | None = None, *, ends_session: bool = True
    ) -> Future[CallResult]: ...

    def pause_timeout(self, session_id: int) -> None: ...

    def restart_timeout(self, session_id: int) -> None: ...

    def close(self) -> None: ...


class WorkerMode(Enum):
    """How one worker process runs its calls."""

    SEQUENTIAL = auto()  # One call at a time, in the main thread.
    THREADS = auto()  # Several sessions, each in a thread of its own.
    ASYNC = auto()  # Many calls of an async function, as tasks of one event loop.


@dataclass(frozen=True)
class PoolOptions:
    timeout: float  # Seconds for one call.
    max_workers: int = sys.maxsize
    async_calls: int | None = None  # For an async function: the calls in progress in all workers together.
    sessions_per_worker: int = 1  # For any other function.
    interrupts: bool = True  # If false, a call that times out is killed without being interrupted first.
    retries: bool = True  # Whether calls may start again after the worker that they shared has died.

    @property
    def mode(self) -> WorkerMode:
        if self.async_calls:
            return WorkerMode.ASYNC
        return WorkerMode.THREADS if self.sessions_per_worker > 1 else WorkerMode.SEQUENTIAL


class Call(NamedTuple):
    """From the rank to the manager, and from there to a worker: call the function with this argument."""

    call_id: int | None  # None if the call only restores a session's state and nobody awaits its result.
    argument: Any
    session_id: int
    ends_session: bool
    timeout: float


class SetClock(NamedTuple):
    """From the rank to the manager: pause the timeout of a session's call, or start it from zero."""

    session_id: int
    paused: bool


class Interrupt(NamedTuple):
    """From the manager to a worker that runs several calls: this session's call has timed out."""

    session_id: int


class Started(NamedTuple):
    """From a worker to the manager: this session's call has begun, so its timeout counts from now."""

    session_id: int


class Alive(NamedTuple):
    """From a worker with threads, in answer to `Interrupt`: the other threads can still run."""


class Finished(NamedTuple):
    """From a worker to the manager."""

    session_id: int
    result: CallResult
