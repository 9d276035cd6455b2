"""The process that forks a pool's workers, hands out the calls, and enforces every timeout.

A call that passes its timeout is interrupted. If it has not ended `GRACE_SECONDS` later, the manager gives
it up and kills its worker. A worker that has been interrupted may still hold stray threads or processes, so
it takes no new sessions and is killed when its last session ends.

When a worker dies, the sessions that shared it are restored: their earlier calls run again in another
worker. A call that was in progress may have caused the crash, so it is repeated in a worker of its own.
"""

import errno
import gc
import os
import selectors
import signal
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from shardline.runtime import processes
from shardline.runtime.processes import ChildProcess
from shardline.runtime.worker import serve
from shardline.runtime.worker_protocol import (
    CONTROL_SIGNAL,
    POOL_FAILED,
    PROCESS_ENDED,
    Call,
    CallResult,
    Finished,
    Interrupt,
    PoolOptions,
    SetClock,
    Started,
    WorkerMode,
)

GRACE_SECONDS = 2
CHECK_SECONDS = 0.05  # How often the clocks of calls in progress are read.


@dataclass(eq=False)
class _Worker:
    process: ChildProcess
    mode: WorkerMode
    sessions: dict[int, "_Session"] = field(default_factory=dict)  # By id, the oldest first.
    last_active: float = 0.0  # When it last sent a message, or got its first session.
    retired: bool = False  # It takes no new sessions.


@dataclass(eq=False)
class _RunningCall:
    call: Call
    worker: _Worker
    clock_start: float  # When the call was sent, began, or had its clock restarted.
    started: bool  # Whether the worker is known to have begun it.
    paused: bool = False
    interrupted_at: float | None = None


@dataclass(eq=False)
class _Session:
    """Calls that run one after another in the same worker. Most sessions have a single call."""

    session_id: int
    waiting: deque[Call] = field(default_factory=deque)
    history: list[Call] = field(default_factory=list)  # The finished calls that built its state.
    worker: _Worker | None = None
    queued: bool = False  # It is waiting for a worker.
    needs_own_worker: bool = False


class Manager:
    def __init__(self, rank_pipe: Connection, function: Callable[[Any], Any], options: PoolOptions) -> None:
        self.rank_pipe = rank_pipe
        self.function = function
        self.options = options
        self.selector = selectors.DefaultSelector()
        self.workers: dict[int, _Worker] = {}  # By pid.
        self.worker_fds: set[int] = set()
        self.available: dict[int, _Worker] = {}  # The workers that can take another session, by pid.
        self.sessions: dict[int, _Session] = {}
        self.queue: deque[_Session] = deque()
        self.running: dict[int, _RunningCall] = {}  # By session id.

    def run(self) -> None:
        gc.freeze()  # The rank's objects must not be finalized here, and their pages stay shared.
        torch.set_num_threads(1)  # A thread pool does not survive a fork.
        processes.ignore_stop_signals()
        processes.adopt_orphans()
        signal.signal(CONTROL_SIGNAL, self._shut_down)
        self.selector.register(self.rank_pipe, selectors.EVENT_READ)
        with suppress(EOFError, ConnectionError):  # The rank has gone.
            self.rank_pipe.send("ready")
            self._serve_rank()
        self._shut_down()

    def _serve_rank(self) -> None:
        last_check = 0.0
        while True:
            now = time.monotonic()  # Whatever was sent before this moment is read before the clocks are.
            for key, _ in self.selector.select(CHECK_SECONDS if self.running else None):
                if key.data is None:  # Only a worker's pipe is registered with data.
                    self._read_rank()
                else:
                    self._read_worker(key.data)
            if now - last_check >= CHECK_SECONDS:
                last_check = now
                self._reap_children()
                self._check_clocks(now)
            self._assign_workers()

    def _shut_down(self, *_: object) -> None:
        processes.kill_children()
        os._exit(0)

    # Messages

    def _read_rank(self) -> None:
        while self.rank_pipe.poll():
            message = self.rank_pipe.recv()
            if isinstance(message, SetClock):
                running = self.running.get(message.session_id)
                if running:
                    running.paused = message.paused
                    running.clock_start = time.monotonic()
                continue
            if message.session_id not in self.sessions:
                self.sessions[message.session_id] = _Session(message.session_id)
            session = self.sessions[message.session_id]
            session.waiting.append(message)
            self._advance(session)

    def _read_worker(self, worker: _Worker) -> None:
        pipe = worker.process.pipe
        while not pipe.closed and pipe.poll():
            try:
                message = pipe.recv()
            except (EOFError, OSError):
                self._handle_death(worker)
                return
            worker.last_active = time.monotonic()
            # A thread that was given up may still report, but its session has left this worker.
            if not isinstance(message, Started | Finished) or message.session_id not in worker.sessions:
                continue
            if isinstance(message, Started):
                self.running[message.session_id].started = True
                self.running[message.session_id].clock_start = worker.last_active
            else:
                self._finish_call(worker.sessions[message.session_id], message.result)

    def _send(self, worker: _Worker, message: Call | Interrupt) -> None:
        try:
            worker.process.pipe.send(message)
        except OSError:  # It is dead, or so stuck that its pipe stayed full. `_reap_children` will notice.
            with suppress(ProcessLookupError):
                os.kill(worker.process.pid, signal.SIGKILL)

    # Sessions

    def _advance(self, session: _Session) -> None:
        """Starts the session's next call, or queues the session for a worker."""
        if session.session_id in self.running or session.queued:
            return
        if not session.waiting:
            if not session.history:
                del self.sessions[session.session_id]
        elif session.worker is None:
            session.queued = True
            self.queue.append(session)
        else:
            call = session.waiting.popleft()
            started = not self.options.interrupts  # Such workers do not report the start.
            self.running[session.session_id] = _RunningCall(call, session.worker, time.monotonic(), started)
            self._send(session.worker, call)

    def _assign_workers(self) -> None:
        while self.queue:
            try:
                worker = self._find_worker(self.queue[0])
            except OSError as error:
                session = self.queue.popleft()
                session.queued = False
                self._fail_next_call(session, CallResult(error=self._explain_failed_start(error)))
                self._advance(session)
                continue
            if worker is None:
                return
            session = self.queue.popleft()
            session.queued = False
            session.worker = worker
            if not worker.sessions:
                worker.last_active = time.monotonic()
            worker.sessions[session.session_id] = session
            if len(worker.sessions) >= self.options.sessions_per_worker:
                self.available.pop(worker.process.pid, None)
            restoring_calls = [call._replace(call_id=None) for call in session.history]
            session.waiting.extendleft(reversed(restoring_calls))
            session.history.clear()
            self._advance(session)

    def _finish_call(self, session: _Session, result: CallResult, state_lost: bool = False) -> None:
        call = self.running.pop(session.session_id).call
        state_lost = state_lost or result.timed_out
        if call.call_id is not None:
            self.rank_pipe.send((call.call_id, result))
        elif state_lost:
            self._fail_next_call(session, result)
        if state_lost or call.ends_session:
            session.history.clear()
            self._release_worker(session)
        else:
            session.history.append(call)
        self._advance(session)

    def _fail_next_call(self, session: _Session, result: CallResult) -> None:
        """Answers the next call that the rank awaits, because the session cannot be set up to run it."""
        session.history.clear()
        while session.waiting:
            call = session.waiting.popleft()
            if call.call_id is not None:
                self.rank_pipe.send((call.call_id, result))
                return

    def _release_worker(self, session: _Session) -> None:
        worker = session.worker
        assert worker is not None
        session.worker = None
        del worker.sessions[session.session_id]
        if not worker.retired:
            self.available[worker.process.pid] = worker
        elif not worker.sessions:
            self._kill_worker(worker)

    # Workers

    def _find_worker(self, session: _Session) -> _Worker | None:
        """Returns a worker for the session, or None if the session must wait."""
        may_start_worker = len(self.workers) < self.options.max_workers
        if self.options.async_calls:
            if len(self.running) >= self.options.async_calls:
                return None
            least_busy = min(self.workers.values(), key=lambda worker: len(worker.sessions), default=None)
            if least_busy and (not least_busy.sessions or not may_start_worker):
                return least_busy
        elif session.needs_own_worker:
            worker = self._start_worker(WorkerMode.SEQUENTIAL)
            self._retire(worker)
            return worker
        elif self.available:
            return next(iter(self.available.values()))
        return self._start_worker(self.options.mode) if may_start_worker else None

    def _start_worker(self, mode: WorkerMode) -> _Worker:
        process = ChildProcess(partial(self._worker_main, mode), signal.SIGKILL)
        worker = _Worker(process, mode)
        self.workers[process.pid] = worker
        self.available[process.pid] = worker
        self.worker_fds.add(process.pipe.fileno())
        self.selector.register(process.pipe, selectors.EVENT_READ, worker)
        if mode is not WorkerMode.SEQUENTIAL:  # These get messages while a call may hold the GIL.
            _set_send_timeout(process.pipe, self.options.timeout + GRACE_SECONDS)
        return worker

    def _worker_main(self, mode: WorkerMode, pipe: Connection) -> None:
        """Runs in the new worker, which first closes its copies of the manager's files."""
        gc.freeze()
        self.rank_pipe.close()
        self.selector.close()
        for fd in self.worker_fds:
            os.close(fd)
        serve(pipe, self.function, mode, self.options.interrupts)

    def _explain_failed_start(self, error: OSError) -> str:
        problem = f"{POOL_FAILED}: it has {len(self.workers)} processes and cannot start another"
        if error.errno == errno.EMFILE:
            limit = processes.open_file_limit()
            return f"{problem}, because the limit on open files is {limit}. {processes.OPEN_FILES_REMEDY}"
        return f"{problem} ({error}). Check the host's free memory and `ulimit -u`."

    def _retire(self, worker: _Worker) -> None:
        worker.retired = True
        self.available.pop(worker.process.pid, None)

    def _kill_worker(self, worker: _Worker) -> None:
        """Kills the worker and every process that it started. Other workers' processes are left alone."""
        process = worker.process
        if process.pipe.closed:
            return
        self._retire(worker)
        del self.workers[process.pid]
        self.worker_fds.remove(process.pipe.fileno())
        self.selector.unregister(process.pipe)
        process.end()
        processes.kill_children(tag=process.pid)

    def _reap_children(self) -> None:
        """Finds dead workers. A pipe does not show a death while a forked process holds its other end."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            worker = self.workers.get(pid)
            if worker:
                worker.process.exit_code = os.waitstatus_to_exitcode(status)
                self._handle_death(worker)

    def _handle_death(self, worker: _Worker) -> None:
        self._kill_worker(worker)
        error = f"{PROCESS_ENDED} with exit code {worker.process.exit_code}."
        self._fail_or_move_sessions(worker, CallResult(error=error))

    def _fail_or_move_sessions(self, worker: _Worker, result: CallResult) -> None:
        """Gives `result` to the calls that are to blame for a worker's end, and moves the other sessions."""
        busy = [session for session in worker.sessions.values() if session.session_id in self.running]
        if worker.mode is WorkerMode.ASYNC:
            blamed = busy[:1]  # The culprit is unknown. The oldest call fails, and the others run again.
        elif worker.mode is WorkerMode.THREADS and self.options.retries:
            blamed = []
        else:
            blamed = busy
        for session in blamed:
            self._finish_call(session, result, state_lost=True)
        for session in reversed(list(worker.sessions.values())):
            self._release_worker(session)
            running = self.running.pop(session.session_id, None)
            if running:
                session.waiting.appendleft(running.call)
                session.needs_own_worker = worker.mode is WorkerMode.THREADS
                session.queued = True
                self.queue.appendleft(session)

    # Timeouts

    def _check_clocks(self, now: float) -> None:
        for session_id, running in list(self.running.items()):
            if self.running.get(session_id) is not running:
                continue  # Its worker was killed earlier in this loop.
            if running.interrupted_at is not None:
                if now > running.interrupted_at + GRACE_SECONDS:
                    self._give_up(running, now)
            elif not running.paused and now > _deadline(running):
                self._interrupt(running)

    def _interrupt(self, running: _RunningCall) -> None:
        worker = running.worker
        running.interrupted_at = time.monotonic()
        if not self.options.interrupts:
            self._kill_stuck_worker(worker)
        elif worker.mode is WorkerMode.SEQUENTIAL:
            self._retire(worker)
            os.kill(worker.process.pid, CONTROL_SIGNAL)
        else:
            if worker.mode is WorkerMode.THREADS:
                self._retire(worker)
            self._send(worker, Interrupt(running.call.session_id))

    def _give_up(self, running: _RunningCall, now: float) -> None:
        """Deals with a call that has ignored its interrupt."""
        worker = running.worker
        assert running.interrupted_at is not None
        if worker.mode is WorkerMode.THREADS and worker.last_active > running.interrupted_at:
            # Only this thread is stuck. It ends with the worker, once the other sessions have finished.
            self._finish_call(worker.sessions[running.call.session_id], CallResult(timed_out=True))
        elif worker.mode is not WorkerMode.ASYNC:
            self._kill_stuck_worker(worker)
        elif now > worker.last_active + running.call.timeout + GRACE_SECONDS:
            # Until now, the loop may only have been busy with other calls that block it for a while.
            self._kill_stuck_worker(worker)

    def _kill_stuck_worker(self, worker: _Worker) -> None:
        self._kill_worker(worker)
        self._fail_or_move_sessions(worker, CallResult(timed_out=True))


def _deadline(running: _RunningCall) -> float:
    if running.started:
        return running.clock_start + running.call.timeout
    # A call that waits its turn is late only if its worker has gone silent.
    silent_since = max(running.clock_start, running.worker.last_active)
    return silent_since + running.call.timeout + GRACE_SECONDS


def _set_send_timeout(pipe: Connection, seconds: float) -> None:
    timeval = struct.pack("ll", int(min(seconds, 1e6)), 0)
    wrapper = socket.socket(fileno=pipe.fileno())
    wrapper.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
    wrapper.setblocking(True)  # Undoes a default timeout that users' code may have set for all sockets.
    wrapper.detach()
