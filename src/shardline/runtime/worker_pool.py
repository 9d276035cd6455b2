"""Runs users' code in the background, in processes that can be killed.

Workers are forked, so they can run lambdas and closures. The rank itself forks only once per pool, before any
model loads. That child, the manager, has a single thread, and it forks and replaces the workers:

    rank (WorkerPool)  <->  manager (worker_manager.py)  <->  workers (worker.py)

The calls of one session run in order in the same process and thread, so they can share state:

    pool = WorkerPool(function, PoolOptions(timeout=30))
    session_id = pool.new_session()
    pool.submit("open", session_id, ends_session=False)
    result = pool.submit("close", session_id).result()
"""

import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from shardline.runtime.processes import ChildProcess
from shardline.runtime.worker_manager import Manager
from shardline.runtime.worker_protocol import (
    CONTROL_SIGNAL,
    POOL_FAILED,
    Call,
    CallResult,
    PoolOptions,
    SetClock,
)

START_SECONDS = (2, 5, 15, 60)  # The time allowed for each attempt to start the manager.


class WorkerPool:
    """Calls `function(argument)` in worker processes. Any thread may use the pool."""

    def __init__(self, function: Callable[[Any], Any], options: PoolOptions) -> None:
        self.options = options
        self._futures: dict[int, Future[CallResult]] = {}
        self._ids = itertools.count()
        # The lock is reentrant because an episode that is garbage-collected submits a call to close itself.
        self._send_lock = threading.RLock()
        self._listener = threading.Thread(target=self._read_results, daemon=True)
        self._manager = _start_manager(function, options)

    @property
    def num_pending(self) -> int:
        """The number of calls that have been submitted and have not ended."""
        return len(self._futures)

    def new_session(self) -> int:
        return next(self._ids)

    def submit(
        self,
        argument: Any,
        session_id: int | None = None,
        *,
        ends_session: bool = True,
        timeout: float | None = None,
    ) -> Future[CallResult]:
        """Starts a call. The future never raises: its result says how the call ended.

        A session's state is lost when one of its calls is reported as timed out or as having ended its
        process. The session's next call then starts afresh.
        """
        call_id = next(self._ids)
        if session_id is None:
            session_id = call_id
        future: Future[CallResult] = Future()
        self._futures[call_id] = future
        if not self._send(Call(call_id, argument, session_id, ends_session, timeout or self.options.timeout)):
            self._fail_pending_calls()
        return future

    def pause_timeout(self, session_id: int) -> None:
        """Stops the clock of the session's call, for as long as that call waits for the rank."""
        self._send(SetClock(session_id, paused=True))

    def restart_timeout(self, session_id: int) -> None:
        """Gives the session's call its whole timeout again, from now."""
        self._send(SetClock(session_id, paused=False))

    def close(self) -> None:
        """Kills the workers and everything that they started."""
        if self._manager.pipe.closed:
            return
        os.kill(self._manager.pid, CONTROL_SIGNAL)
        if self._listener.ident:
            self._listener.join(5)
        self._manager.end(CONTROL_SIGNAL)

    def _send(self, message: Call | SetClock) -> bool:
        """Returns whether the manager is still there."""
        with self._send_lock:
            # The thread starts only now, so that it is not running while other pools fork their managers.
            if not self._listener.ident:
                self._listener.start()
            try:
                self._manager.pipe.send(message)
            except OSError:
                return False
        return True

    def _read_results(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                call_id, result = self._manager.pipe.recv()
                future = self._futures.pop(call_id, None)
                if future:
                    future.set_result(result)
        self._fail_pending_calls()

    def _fail_pending_calls(self) -> None:
        result = CallResult(error=f"{POOL_FAILED}: its processes were killed. Is the host out of memory?")
        with suppress(KeyError):  # Two threads may be emptying the dict at once.
            while True:
                _, future = self._futures.popitem()
                future.set_result(result)


def _start_manager(function: Callable[[Any], Any], options: PoolOptions) -> ChildProcess:
    """Forks the manager, and tries again if it hangs.

    A child inherits the locks that the rank's other threads hold, and it may wait for one of them forever.
    Python 3.11 does so within the fork itself, when one of gloo's threads is just entering the interpreter.
    """

    def main(rank_pipe: Connection) -> None:
        Manager(rank_pipe, function, options).run()

    for seconds in START_SECONDS:
        manager = ChildProcess(main, CONTROL_SIGNAL)
        if manager.pipe.poll(seconds):
            manager.pipe.recv()
            return manager
        manager.end()
    raise RuntimeError(f"The workers did not start in {len(START_SECONDS)} attempts.")
