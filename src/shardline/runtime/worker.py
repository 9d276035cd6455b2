"""What runs inside a worker process: the three ways to run calls, and how each is interrupted.

A worker keeps no clock. The manager decides that a call has timed out, and the worker then raises
`CallInterrupted` in that call or cancels its task.
"""

import asyncio
import ctypes
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from shardline.plugins import user_traceback
from shardline.runtime import processes
from shardline.runtime.breakpoints import refuse_breakpoints, unless_stopped
from shardline.runtime.worker_protocol import (
    CONTROL_SIGNAL,
    Alive,
    Call,
    CallResult,
    Finished,
    Interrupt,
    Started,
    WorkerMode,
)


class CallInterrupted(KeyboardInterrupt):
    """Raised inside a call that has timed out.

    As a KeyboardInterrupt, it passes through `except Exception` and out of an event loop, and it makes
    `subprocess.run` kill its child.
    """


class _ThreadState(threading.local):
    loop: asyncio.AbstractEventLoop | None = None


_thread_state = _ThreadState()


@contextmanager
def using_event_loop(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Makes `resolve` use this loop in this thread. A loop that stayed in a rank would be shared by forks."""
    earlier_loop = _thread_state.loop
    _thread_state.loop = loop
    try:
        yield
    finally:
        _thread_state.loop = earlier_loop


def resolve(result: Any) -> Any:
    """Returns `result`, after running it to its end if it is awaitable.

    All of a thread's calls use the same event loop, so a client that one call creates works in the next.
    """
    if not inspect.isawaitable(result):
        return result
    if _thread_state.loop is None:
        _thread_state.loop = asyncio.new_event_loop()
        thread = threading.current_thread()
        if isinstance(thread, _SessionThread):
            thread.loop = _thread_state.loop
    loop = _thread_state.loop
    task = asyncio.ensure_future(result, loop=loop)
    try:
        return loop.run_until_complete(task)
    except CallInterrupted:
        if task.cancel():  # Its `finally` clauses run now, and not during a later call.
            with suppress(Exception, asyncio.CancelledError):
                loop.run_until_complete(task)
        raise


def serve(manager: Connection, function: Callable[[Any], Any], mode: WorkerMode, interrupts: bool) -> None:
    """Runs the manager's calls until the process is killed."""
    signal.signal(CONTROL_SIGNAL, signal.SIG_DFL)
    refuse_breakpoints()
    processes.tag_descendants()
    processes.restore_stop_signals_in_children()
    if mode is WorkerMode.SEQUENTIAL:
        _SequentialWorker(manager, function, interrupts).run()
    elif mode is WorkerMode.THREADS:
        _ThreadedWorker(manager, function).run()
    else:
        resolve(_AsyncWorker(manager, function).run())


class _SequentialWorker:
    """Runs one call at a time in the main thread, where a signal can interrupt even a sleep."""

    def __init__(self, manager: Connection, function: Callable[[Any], Any], interrupts: bool) -> None:
        self.manager = manager
        self.function = function
        self.interrupts = interrupts
        self.in_call = False

    def run(self) -> None:
        if self.interrupts:
            signal.signal(CONTROL_SIGNAL, self._interrupt)
        while True:
            call = self.manager.recv()
            if self.interrupts:
                self.manager.send(Started(call.session_id))
            result = self._run_call(call)
            signal.alarm(0)  # An alarm that the call left behind would hit the next call.
            processes.flush_output()
            self.manager.send(Finished(call.session_id, unless_stopped(result)))

    def _run_call(self, call: Call) -> CallResult:
        try:
            try:
                self.in_call = True
                return CallResult(self.function(call.argument))
            finally:
                self.in_call = False
        except BaseException as error:
            return _result_of_exception(error)

    def _interrupt(self, *_: object) -> None:
        if self.in_call:
            self.in_call = False
            raise CallInterrupted


class _ThreadedWorker:
    """Gives each session a thread, so that one session's slow call does not hold up the others."""

    def __init__(self, manager: Connection, function: Callable[[Any], Any]) -> None:
        self.manager = manager
        self.function = function
        self.send_lock = threading.Lock()
        self.threads: dict[int, _SessionThread] = {}

    def run(self) -> None:
        while True:
            message = self.manager.recv()
            thread = self.threads.get(message.session_id)
            if isinstance(message, Interrupt):
                if thread:
                    thread.interrupt()
                # This thread must go on reading, or both ends of the pipe could wait to send.
                threading.Thread(target=self.send, args=[Alive()], daemon=True).start()
                continue
            if thread is None:
                thread = _SessionThread(self)
                self.threads[message.session_id] = thread
                thread.start()
            thread.calls.put(message)

    def send(self, message: object) -> None:
        with self.send_lock, suppress(OSError):  # The manager may have gone.
            self.manager.send(message)


class _SessionThread(threading.Thread):
    """Runs all the calls of one session. Some objects, such as SQLite connections, need a single thread."""

    def __init__(self, worker: _ThreadedWorker) -> None:
        super().__init__(daemon=True)
        self.worker = worker
        self.calls: SimpleQueue[Call] = SimpleQueue()
        self.loop: asyncio.AbstractEventLoop | None = None  # `resolve` sets it.
        self.in_call = False
        self.in_call_lock = threading.Lock()  # Keeps an interrupt from landing after the call has ended.

    def run(self) -> None:
        session_ended = False
        while not session_ended:
            call = self.calls.get()
            self.worker.send(Started(call.session_id))
            result = self._run_call(call)
            session_ended = call.ends_session or result.timed_out
            if session_ended:
                del self.worker.threads[call.session_id]
            processes.flush_output()
            self.worker.send(Finished(call.session_id, unless_stopped(result)))
        if self.loop:
            self.loop.close()

    def _run_call(self, call: Call) -> CallResult:
        try:
            try:
                self.in_call = True
                return CallResult(self.worker.function(call.argument))
            finally:
                with self.in_call_lock:
                    self.in_call = False
        except BaseException as error:
            return _result_of_exception(error)

    def interrupt(self) -> None:
        """Raises `CallInterrupted` in this thread as soon as it runs Python code."""
        with self.in_call_lock:
            if not self.in_call:
                return
            self.in_call = False
            thread_id = ctypes.c_ulong(self.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(CallInterrupted))
            if self.loop:
                self.loop.call_soon_threadsafe(lambda: None)  # Wakes the loop if it is waiting.


class _AsyncWorker:
    """Runs each call of an async function as a task of one event loop."""

    def __init__(self, manager: Connection, function: Callable[[Any], Any]) -> None:
        self.manager = manager
        self.function = function
        self.tasks: dict[int, asyncio.Task[None]] = {}
        self.interrupted: set[int] = set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        # A thread reads the pipe. Otherwise a call that blocks the loop would block the manager's sends too.
        threading.Thread(target=self._read_messages, args=[loop], daemon=True).start()
        await asyncio.Event().wait()

    def _read_messages(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(EOFError, OSError):  # The manager has gone, and the kernel is about to kill us.
            while True:
                loop.call_soon_threadsafe(self._handle, self.manager.recv())

    def _handle(self, message: Call | Interrupt) -> None:
        if isinstance(message, Call):
            self.tasks[message.session_id] = asyncio.create_task(self._run_call(message))
        elif message.session_id in self.tasks:
            self.interrupted.add(message.session_id)
            self.tasks[message.session_id].cancel()

    async def _run_call(self, call: Call) -> None:
        self.manager.send(Started(call.session_id))
        try:
            result = CallResult(await self.function(call.argument))
        except BaseException as error:
            if call.session_id in self.interrupted:
                result = CallResult(timed_out=True)
            else:
                result = _result_of_exception(error)
        del self.tasks[call.session_id]
        self.interrupted.discard(call.session_id)
        processes.flush_output()
        self.manager.send(Finished(call.session_id, unless_stopped(result)))


def _result_of_exception(error: BaseException) -> CallResult:
    if isinstance(error, CallInterrupted):
        return CallResult(timed_out=True)
    return CallResult(error=user_traceback(error))
