"""Forked processes that run users' code and can be ended together with everything that they started."""

import ctypes
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

import psutil

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
MAX_OPEN_FILES = 1 << 20  # Linux's default ceiling, which applies even if the hard limit is unlimited
OPEN_FILES_REMEDY = (
    "Raise the limit with `ulimit -n`, lower agent.concurrency, or raise agent.episodes_per_process."
)


class ChildProcess:
    """A forked process that runs `main(pipe)` and leads its own process group.

    The kernel sends it `parent_death_signal` when its parent dies.
    """

    def __init__(self, main: Callable[[Connection], None], parent_death_signal: int) -> None:
        self.pipe, child_pipe = Pipe()
        self.exit_code: int | None = None
        flush_output()  # Otherwise the child would print the buffered text again.
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self.pipe.close()
                os.setsid()
                _prctl(PR_SET_PDEATHSIG, parent_death_signal)
                main(child_pipe)
            except (EOFError, ConnectionError):
                pass  # The parent has gone.
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        child_pipe.close()

    def end(self, signal_number: int = signal.SIGKILL) -> int:
        """Signals the process and its group, waits for the process, and returns its exit code."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal_number)
        self.pipe.close()
        if self.exit_code is None:
            os.kill(self.pid, signal_number)  # It may not have made its group yet.
            _, status = os.waitpid(self.pid, 0)
            self.exit_code = os.waitstatus_to_exitcode(status)
        return self.exit_code


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent ends."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def tag_descendants() -> None:
    """Tags every process that this one starts with this one's pid, for `kill_children`.

    A daemon leaves its process group and loses its parent, so neither tells where it came from. Resource
    limits are inherited through all of that. The tag is stored in RLIMIT_LOCKS, which Linux does not enforce.
    """
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            _, hard_limit = resource.getrlimit(psutil.RLIMIT_LOCKS)
            resource.setrlimit(psutil.RLIMIT_LOCKS, (os.getpid(), hard_limit))


def kill_children(tag: int | None = None) -> None:
    """Kills this process's children, and the orphans that it adopts as a result.

    With `tag`, it kills only those that descend from the process with that pid (see `tag_descendants`).
    """
    while True:
        children = [child for child in psutil.Process().children() if tag is None or _has_tag(child, tag)]
        killed = []
        for child in children:
            with suppress(psutil.Error):
                child.kill()
                killed.append(child.pid)
        if not killed:
            return
        # Wait only after all have the signal, so that thousands of processes end in parallel.
        for pid in killed:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _has_tag(process: psutil.Process, tag: int) -> bool:
    if sys.platform != "linux":
        return False
    try:
        soft_limit, _ = process.rlimit(psutil.RLIMIT_LOCKS)
    except (psutil.Error, OSError):
        return False
    return soft_limit == tag


def raise_open_file_limit() -> None:
    """Raises this process's limit on open files as far as it may. Its future children inherit the limit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    target = MAX_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(hard_limit, MAX_OPEN_FILES)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < target:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard_limit))


def open_file_limit() -> int:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MAX_OPEN_FILES if soft_limit == resource.RLIM_INFINITY else soft_limit


def ignore_stop_signals() -> None:
    """Keeps this process alive when the job is asked to stop.

    Slurm signals every process of a job, but the rank may still need results to save its step. The handlers
    are empty functions because SIG_IGN would be inherited by programs that users' code starts.
    """
    signal.set_wakeup_fd(-1)
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)


def restore_stop_signals_in_children() -> None:
    """Lets signals stop the processes that this one forks, as they would in a plain script.

    The signals are blocked during the fork, so one that arrives before the handlers are restored is not lost.
    """

    def restore_handlers() -> None:
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS),
        after_in_child=restore_handlers,
    )


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)
