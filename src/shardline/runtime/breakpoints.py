"""Decides what `breakpoint()` does in users' code.

In a rank, it opens pdb, or IPython's debugger in a notebook. The ranks of a node share one terminal, so they
take turns. In a worker process, which has no terminal, it ends the run with a message that names `debug`.

A *call* here is one call of a reward, a tool, an environment or an agent, made by a worker pool. A breakpoint
in a call ends the run if it is in a worker process, if the user quits the debugger, or if there is no input.
An exception cannot do that reliably: users' code may catch it, and a tool's exceptions go to the policy. So
the message is stored in `stop_reason`, and the pools pass every result through `unless_stopped`, which
replaces it with that message.
"""

import fcntl
import logging
import os
import pdb
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

from shardline.runtime.interactive import in_ipython
from shardline.runtime.worker_protocol import STOPPED_AT_BREAKPOINT, CallResult

# Stepping out of the user's function passes over these modules.
SKIPPED_MODULES = ("shardline.*", "asyncio.*", "contextlib", "selectors", "threading")
NO_INPUT = (
    "The debugger got no input. Start the run in a terminal or a notebook, or set PYTHONBREAKPOINT=0 to pass "
    "over all breakpoints."
)

log = logging.getLogger("shardline")


class BreakpointRefused(BaseException):
    """Ends a call in a worker process. It passes through `except Exception`."""


class _ProcessState:
    stop_reason: str | None = None  # The message with which a breakpoint ends the run.
    prompt_lock = threading.RLock()  # Agents run in threads, and only one of them may read the keyboard.


class _ThreadState(threading.local):
    in_call: bool = False  # Whether a reward, tool, environment or agent is running.
    debugger: Any = None  # The debugger that this call has opened.


_process = _ProcessState()
_thread = _ThreadState()


def has_stopped_run() -> bool:
    return _process.stop_reason is not None


def unless_stopped(result: CallResult) -> CallResult:
    """Returns a call's result, or an error if a breakpoint in this process has ended the run."""
    return CallResult(error=_process.stop_reason) if _process.stop_reason else result


def _stop_run(frame: FrameType, explanation: str) -> None:
    place = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
    _process.stop_reason = _process.stop_reason or f"{STOPPED_AT_BREAKPOINT} ({place}). {explanation}"


def refuse_breakpoints() -> None:
    """Makes every breakpoint in this process end the run. Each new worker process calls it."""

    def refuse(*_: Any, **__: Any) -> None:
        _stop_run(
            sys._getframe(1),
            "Rewards, tools, environments and agents run in background processes, where no debugger can "
            "open. Set debug=true to stop at the breakpoint, or remove it.",
        )
        raise BreakpointRefused

    _process.stop_reason = None
    pdb.set_trace = refuse
    sys.breakpointhook = sys.__breakpointhook__ if os.environ.get("PYTHONBREAKPOINT") == "0" else refuse


@contextmanager
def handling_breakpoints(debug: bool, rank: int, world_size: int) -> Iterator[None]:
    """Makes `breakpoint()` work in this rank, for the length of the block."""

    def set_trace(*_: Any, header: str | None = None, **__: Any) -> None:
        if _process.stop_reason:  # The run is already ending, so the user should not be asked again.
            return
        if not debug:  # Calls then run in workers, so this is a callback, a loss or a loop of the user's.
            print(
                "Without debug=true, the run ends as stalled if it waits here for parallel.timeout.",
                file=sys.stderr,
            )
        debugger = _thread.debugger or _make_debugger(f"[rank {rank}] " if world_size > 1 else "")
        if _thread.in_call:
            _thread.debugger = debugger
        if header:
            debugger.message(header)
        debugger.set_trace(sys._getframe(1))

    with ExitStack() as stack:
        stack.callback(setattr, _process, "stop_reason", None)
        stack.callback(setattr, sys, "breakpointhook", sys.breakpointhook)
        if debug:
            stack.callback(setattr, pdb, "set_trace", pdb.set_trace)
            pdb.set_trace = set_trace
        if not _user_has_own_hook():
            # Python's own hook follows PYTHONBREAKPOINT, which names another debugger or turns them all off.
            sys.breakpointhook = sys.__breakpointhook__ if os.environ.get("PYTHONBREAKPOINT") else set_trace
        yield


def _user_has_own_hook() -> bool:
    """Whether the user or an editor has replaced `sys.breakpointhook`.

    Every notebook's kernel installs the hook of pydevd, so that one counts only if an editor is attached.
    """
    if sys.breakpointhook is sys.__breakpointhook__:
        return False
    pydevd = sys.modules.get("pydevd")
    if pydevd is not None and "pydev" in (getattr(sys.breakpointhook, "__module__", None) or ""):
        return pydevd.get_global_debugger() is not None
    return True


@contextmanager
def user_call() -> Iterator[None]:
    """Encloses a call of users' code in the rank. A debugger that opens in the call ends with it."""
    # Calls nest if the garbage collector closes an abandoned episode during another call. The outer call
    # then does the clean-up.
    if _thread.in_call:
        yield
        return
    earlier_trace = sys.gettrace()
    _thread.in_call = True
    try:
        yield
    finally:
        _thread.in_call = False
        if _thread.debugger:
            _thread.debugger.set_continue()
            _thread.debugger = None
            sys.settrace(earlier_trace)


@contextmanager
def _exclusive_terminal() -> Iterator[None]:
    """Waits until no other thread, and no other rank with the same input, is at a prompt."""
    with _process.prompt_lock, ExitStack() as stack:
        with suppress(OSError):  # A socket cannot be opened this way. The prompts may then mix.
            terminal = os.open("/dev/stdin", os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
            stack.callback(os.close, terminal)
            if os.isatty(terminal) and not in_ipython():
                fcntl.flock(terminal, fcntl.LOCK_EX)
        yield


def _make_debugger(prompt_prefix: str) -> Any:
    # A notebook's kernel replaces `pdb.Pdb` with IPython's debugger, so the base is looked up only now.
    base: Any = pdb.Pdb

    class Debugger(base):
        """Keeps the terminal while the user steps through a call, and gives it up on `continue`."""

        def __init__(self) -> None:
            # With nosigint, pdb leaves the run's own handler of Ctrl-C in place, which saves and stops.
            super().__init__(skip=SKIPPED_MODULES, nosigint=True)
            self.prompt = prompt_prefix + self.prompt  # type: ignore[has-type]
            self.terminal = ExitStack()
            self.has_terminal = False

        def interaction(self, frame: FrameType, traceback: Any) -> None:
            if not self.has_terminal:
                self.terminal.enter_context(_exclusive_terminal())
                self.has_terminal = True
                self.message("")  # The cursor may be at the end of the progress bar.
            self.stopped_frame = frame
            try:
                if _process.stop_reason:  # The user has quit in another thread.
                    self.set_quit()
                else:
                    super().interaction(frame, traceback)
            except NotImplementedError:  # A notebook that runs without a user cannot ask for input.
                self.stop_run(NO_INPUT)
                self.set_quit()
            finally:
                # In a callback, a loss or a user's loop, the next line may be a collective. It would hang
                # if another rank were still waiting for the terminal.
                if not _thread.in_call:
                    self.release_terminal()

        def set_continue(self) -> None:
            super().set_continue()
            self.release_terminal()

        def set_quit(self) -> None:
            self.stop_run("You have quit the debugger.")
            super().set_quit()

        def do_EOF(self, argument: str) -> Any:
            if not os.isatty(0):
                self.stop_run(NO_INPUT)
            return super().do_EOF(argument)

        def release_terminal(self) -> None:
            self.has_terminal = False
            self.terminal.close()

        def stop_run(self, explanation: str) -> None:
            if _thread.in_call:  # Elsewhere, pdb's own exception ends the run.
                _stop_run(self.stopped_frame, explanation)

    return Debugger()
