"""Forked processes that run users' code, and that can be ended with all that they have started."""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable, Container
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
REQUESTS_TO_STOP = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Child:
    """It leads its own process group, and gets `last_signal` when its parent dies."""

    def __init__(self, main: Callable[[Connection], None], last_signal: int) -> None:
        self.pipe, theirs = Pipe()
        self.exit_code: int | None = None
        flush_output()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self.pipe.close()
                os.setsid()
                _prctl(PR_SET_PDEATHSIG, last_signal)
                main(theirs)
            except (EOFError, ConnectionError):
                pass  # the parent has gone
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        theirs.close()

    def end(self, how: int = signal.SIGKILL) -> int:
        """Ends it and its group, and returns its exit code."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, how)
        self.pipe.close()
        if self.exit_code is None:
            os.kill(self.pid, how)  # it may have no group yet
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.exit_code


def adopt_orphans() -> None:
    """Descendants that have left their group then become this process's children when their parent ends."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def end_orphans(spared: Container[int]) -> None:
    while orphans := [child for child in psutil.Process().children() if child.pid not in spared]:
        for orphan in orphans:
            with suppress(psutil.Error):
                orphan.kill()
                orphan.wait()


def outlast_requests_to_stop() -> None:
    """Slurm signals every process, but the rank may yet need results. SIG_IGN would outlast an exec."""
    signal.set_wakeup_fd(-1)
    for request in REQUESTS_TO_STOP:
        signal.signal(request, lambda *_: None)


def let_children_be_stopped() -> None:
    """As in a plain script. A request that comes before the child has reset its handlers must wait."""

    def reset() -> None:
        for request in REQUESTS_TO_STOP:
            signal.signal(request, signal.default_int_handler if request == signal.SIGINT else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, REQUESTS_TO_STOP)

    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, REQUESTS_TO_STOP),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, REQUESTS_TO_STOP),
        after_in_child=reset,
    )


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)
