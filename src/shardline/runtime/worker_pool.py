"""Runs calls side by side in processes that can be killed.

A thread cannot be stopped and cannot use `signal.alarm`, so each call runs in the main thread of a
worker. Workers are forked, which lets them run lambdas and closures. The rank itself forks only before
any model loads; that child, the manager, has a single thread and forks and replaces the workers.
"""

import asyncio
import gc
import itertools
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

from shardline.plugins import user_traceback
from shardline.runtime import processes
from shardline.runtime.processes import Child

START_SECONDS = (2, 5, 15, 60)  # allowed for each attempt to start the manager
DISMISSAL = signal.SIGVTALRM  # ends the manager; no terminal or scheduler sends this one
PROCESS_ENDED = "Its process ended"
CANCEL_SECONDS = 2  # for an async call that has run out of time to let go


class CallResult(NamedTuple):
    value: Any = None
    error: str = ""  # a traceback, or how the process ended
    timed_out: bool = False


class WorkerLimits(NamedTuple):
    workers: int
    timeout: float
    concurrency: int | None = None  # for an async function: its calls under way, in all workers together


class _Call(NamedTuple):
    number: int
    argument: Any
    session: int | None
    stays: bool


class WorkerPool:
    def __init__(self, function: Callable[[Any], Any], limits: WorkerLimits) -> None:
        self.pending: dict[int, Future[CallResult]] = {}
        self.numbers, self.listener = itertools.count(), threading.Thread(target=self._listen, daemon=True)
        # A child inherits the locks that the rank's other threads hold, and may wait for one for ever.
        # Python 3.11 does so within fork itself, when one of gloo's threads is just entering the interpreter.
        for patience in START_SECONDS:
            self.manager = Child(lambda rank: _Manager(rank, function, limits).run(), DISMISSAL)
            if self.manager.pipe.poll(patience):
                self.manager.pipe.recv()
                return
            self.manager.end()
        raise RuntimeError(f"The workers did not start in {len(START_SECONDS)} attempts.")

    def submit(self, argument: Any, session: int | None = None, stays: bool = False) -> Future[CallResult]:
        """A call that `stays` keeps its worker for the next call of the same session."""
        if not self.listener.ident:  # only now, as other managers may still have had to be forked
            self.listener.start()
        number, future = next(self.numbers), Future[CallResult]()
        self.pending[number] = future
        try:
            self.manager.pipe.send(_Call(number, argument, session, stays))
        except OSError:
            self._give_up()
        return future

    def close(self) -> None:
        if not self.manager.pipe.closed:
            os.kill(self.manager.pid, DISMISSAL)
            if self.listener.ident:
                self.listener.join(5)
            self.manager.end(DISMISSAL)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, outcome = self.manager.pipe.recv()
                self.pending.pop(number).set_result(outcome)
        self._give_up()

    def _give_up(self) -> None:
        with suppress(KeyError):
            while True:
                lost = CallResult(error="The workers were killed. Is the host out of memory?")
                self.pending.popitem()[1].set_result(lost)


class _Worker(Child):
    def __init__(self, main: Callable[[Connection], None]) -> None:
        super().__init__(main, signal.SIGKILL)
        self.calls: dict[int, _Call] = {}
        self.session: int | None = None
        self.since = 0.0  # when it last began or ended a call


class _Manager:
    def __init__(self, rank: Connection, function: Callable[[Any], Any], limits: WorkerLimits) -> None:
        self.rank, self.function, self.limits = rank, function, limits
        self.crew, self.queue = list[_Worker](), deque[_Call]()
        self.patience = limits.timeout + CANCEL_SECONDS * bool(limits.concurrency)

    def run(self) -> None:
        gc.freeze()  # the rank's objects are not ours to finalise, and their pages stay shared
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        processes.outlast_requests_to_stop()
        processes.adopt_orphans()
        signal.signal(DISMISSAL, self._dismiss)
        with suppress(EOFError, ConnectionError):  # the rank has gone
            self.rank.send("ready")
            while True:
                busy = [worker for worker in self.crew if worker.calls]
                ready = wait([self.rank, *(worker.pipe for worker in busy)], 0.05 if busy else None)
                self._reap()
                for worker in busy:
                    self._attend(worker, worker.pipe in ready)
                while self.rank.poll():
                    self._accept(self.rank.recv())
                while self.queue and (worker := self._free_worker()):  # type: ignore[assignment]
                    self._give(worker, self.queue.popleft())
        self._dismiss()

    def _accept(self, call: _Call) -> None:
        pinned = (each for each in self.crew if call.session is not None and each.session == call.session)
        if worker := next(pinned, None):
            self._give(worker, call)
        else:
            self.queue.append(call)

    def _free_worker(self) -> _Worker | None:
        under_way, concurrency = sum(len(worker.calls) for worker in self.crew), self.limits.concurrency
        if concurrency and under_way >= concurrency:
            return None
        idlest = min((w for w in self.crew if w.session is None), key=lambda w: len(w.calls), default=None)
        if (not idlest or idlest.calls) and len(self.crew) < self.limits.workers:
            self.crew.append(_Worker(self._serve))
            return self.crew[-1]
        return idlest if idlest and (concurrency or not idlest.calls) else None

    def _give(self, worker: _Worker, call: _Call) -> None:
        worker.since = worker.since if worker.calls else time.monotonic()
        worker.calls[call.number], worker.session = call, call.session if call.stays else None
        with suppress(OSError):  # a dead worker is noticed later
            worker.pipe.send((call.number, call.argument))

    def _reap(self) -> None:
        """A pipe does not tell of a worker's death while processes that it forked hold the other end."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for worker in self.crew:
                    if worker.pid == ended[0]:
                        worker.exit_code = os.waitstatus_to_exitcode(ended[1])

    def _attend(self, worker: _Worker, readable: bool) -> None:
        if readable:
            try:
                number, outcome = worker.pipe.recv()
            except (EOFError, OSError):
                worker.end()
            else:
                del worker.calls[number]
                worker.since = time.monotonic()
                self.rank.send((number, outcome))
                return
        if worker.exit_code is not None:
            self._replace(worker, CallResult(error=f"{PROCESS_ENDED} with exit code {worker.exit_code}."))
        elif time.monotonic() > worker.since + self.patience:
            self._replace(worker, CallResult(timed_out=True))

    def _replace(self, worker: _Worker, outcome: CallResult) -> None:
        """Its oldest call takes the blame, and the others start again."""
        worker.end()
        self.crew.remove(worker)
        processes.end_orphans({other.pid for other in self.crew})
        oldest, *others = worker.calls.values()
        self.queue.extendleft(reversed(others))
        self.rank.send((oldest.number, outcome))

    def _dismiss(self, *_: object) -> None:
        processes.end_orphans(())
        os._exit(0)

    def _serve(self, manager: Connection) -> None:
        for pipe in (self.rank, *(worker.pipe for worker in self.crew)):
            pipe.close()
        signal.signal(DISMISSAL, signal.SIG_DFL)
        processes.let_children_be_stopped()
        if self.limits.concurrency:
            asyncio.run(self._serve_side_by_side(manager))
        while True:
            number, argument = manager.recv()
            try:
                outcome = CallResult(self.function(argument))
            except BaseException as error:
                outcome = CallResult(error=user_traceback(error))
            signal.alarm(0)  # one that the call left behind would hit the next
            processes.flush_output()
            manager.send((number, outcome))

    async def _serve_side_by_side(self, manager: Connection) -> None:
        async def answer(number: int, argument: Any) -> None:
            try:
                async with asyncio.timeout(self.limits.timeout) as limit:
                    outcome = CallResult(await self.function(argument))
            except BaseException as error:
                outcome = (
                    CallResult(timed_out=True) if limit.expired() else CallResult(error=user_traceback(error))
                )
            processes.flush_output()
            manager.send((number, outcome))

        async with asyncio.TaskGroup() as calls:
            # In a thread, or a call that blocks the loop would block the manager's sending too.
            loop, arrived = asyncio.get_running_loop(), asyncio.Queue[Any]()

            def listen() -> None:
                while True:
                    loop.call_soon_threadsafe(arrived.put_nowait, manager.recv())

            threading.Thread(target=listen, daemon=True).start()
            while True:
                calls.create_task(answer(*await arrived.get()))
