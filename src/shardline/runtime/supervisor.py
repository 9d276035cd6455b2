"""How a job starts and ends: the process group, signals, failures and exit statuses."""

import atexit
import faulthandler
import logging
import os
import platform
import signal
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm

from shardline import __version__
from shardline.config.load import dotted
from shardline.config.schema import Config
from shardline.errors import UserError
from shardline.runtime.agreement import confirm_same, run_on_all_ranks
from shardline.runtime.cpu import share_cores
from shardline.runtime.device import backend, claim_device
from shardline.runtime.heartbeat import Heartbeat
from shardline.runtime.watchdog import CRASHED, PATIENCE, TICK, Report, Watchdog
from shardline.text import escape_control_codes

REFUSED, HALTED = 2, 3
ORPHAN_SECONDS = 20  # for ranks whose torchrun has died to save
COLLECTIVE_TIMEOUT = timedelta(days=1)  # a rank may wait long for a busy one; the watchdog finds stalls
AFTER_HALT = (
    "With changed settings, the same output.dir goes on from the last checkpoint before the trouble, or "
    "from the halted step if only the limit has changed."
)

log = logging.getLogger("shardline")


class Halted(UserError):
    """The run stopped itself because training went wrong."""


class Reported(UserError, SystemExit):
    """A UserError that has been printed. A script can catch it; otherwise the process ends quietly."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.code = status

    def __reduce__(self) -> tuple[Any, ...]:
        return Reported, (str(self), self.code)


class Supervisor:
    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog, self.heartbeat = watchdog, watchdog.heartbeat
        self.cleanup = ExitStack()  # closed after a failure has been reported, in case closing hangs
        self.interruptible = True  # while there is nothing to save
        self._signal = 0

    def should_stop(self) -> bool:
        """Whether any rank was asked to stop. As a collective, it also proves that every rank is alive."""
        stop_file = os.environ.get("SHARDLINE_STOP_FILE")
        if not self._signal and stop_file and Path(stop_file).exists():
            self._signal = signal.SIGUSR1
        if (
            not self._signal and self.heartbeat.shutdown_requested
        ):  # sampling found torchrun gone before `_listen` did
            self._signal = signal.SIGHUP
        self._signal = max(run_on_all_ranks(lambda: int(self._signal)))
        return bool(self._signal)

    def leave(self, step: int, halt: str | None) -> NoReturn:
        """Ends the run on all ranks, once `step` is saved."""
        if halt:
            raise Halted(f"Halted after step {step}, which is saved. {halt}\n{AFTER_HALT}")
        if step:
            log.info("Stopped after step %d, which is saved. The same command goes on from there.", step)
        else:
            log.info("Stopped before the first update, so there is nothing to save.")
        raise SystemExit(0 if self._signal == signal.SIGUSR1 else 128 + self._signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if (self.interruptible and number != signal.SIGUSR1) or number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt(number)
        self._ask_to_stop(number)

    def _ask_to_stop(self, number: int) -> None:
        self._signal = number
        if number != signal.SIGUSR1 and not self.interruptible:
            self.heartbeat.shutdown_requested = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Signals only ask for a stop: torchrun sends them after a crash too, when a save would hang."""
        numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            numbers.append(signal.SIGHUP)
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in numbers:
                    before = signal.signal(number, self._on_signal)
                    stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
            done = threading.Event()
            listener = threading.Thread(target=self._listen, args=(done,), daemon=True)
            listener.start()
            # Left alone, it may be the last to hold the run. Freeing tensors as Python exits aborts the rank.
            stack.callback(listener.join)
            stack.callback(done.set)
            yield

    def _listen(self, done: threading.Event) -> None:
        parent, watchdog = os.getppid(), self.watchdog
        announced, under_torchrun = False, "TORCHELASTIC_RUN_ID" in os.environ
        while not done.wait(TICK):
            if under_torchrun and os.getppid() != parent:
                self._ask_to_stop(signal.SIGHUP)
                log.info("Asked to stop by torchrun's end.")
                if not done.wait(ORPHAN_SECONDS):
                    watchdog.report(Report(CRASHED, "torchrun died, and the run could not save in time."))
            elif self.heartbeat.failure and watchdog.size > 1 and watchdog.deadline == float("inf"):
                watchdog.report(_describe(*self.heartbeat.failure))  # the main thread may be stuck
            elif self._signal and not announced and watchdog.deadline == float("inf"):
                announced = True
                when = "at the end of this step" if self._signal == signal.SIGUSR1 else "as soon as possible"
                log.info(f"Asked to stop: saving {when}. Ctrl-C twice leaves without saving.")


@contextmanager
def supervised(config: Config) -> Iterator[Supervisor]:
    """Runs the block on all ranks.

    If they all raise, the cause is printed once and each rank gets an exception. If only some do, the
    others may be stuck in a collective, so the cause is printed and every process ends.
    """
    own_group = _join_ranks(timedelta(seconds=max(config.parallel.timeout, 120)))
    _set_up_logging(dist.get_rank())
    watchdog = Watchdog(config.parallel.timeout, Heartbeat())
    if own_group and dist.group.WORLD:
        dist.group.WORLD.set_timeout(COLLECTIVE_TIMEOUT)
    supervisor = Supervisor(watchdog)
    error: BaseException | None = None
    with supervisor.listening():
        try:
            try:
                confirm_same("software", _versions())
                confirm_same("config", dotted(config))
                yield supervisor
            except SystemExit as leaving:
                if not supervisor._signal:
                    raise
                error = leaving
            supervisor.cleanup.close()
            watchdog.report(Report(left=True))
        except BaseException as failure:
            error, supervisor.interruptible = failure, False
            shown = watchdog.size > 1 or isinstance(error, UserError | KeyboardInterrupt)
            report = _describe(error, supervisor.heartbeat.phase) if shown else Report()
            watchdog.report(report._replace(left=True))
            try:
                supervisor.cleanup.close()
            except Exception:
                log.debug("Closing down after the failure failed too.", exc_info=True)
        finally:
            status = watchdog.verdict()
    if status and isinstance(error, UserError):
        raise Reported(str(error), status) from error
    if status:
        raise SystemExit(status) from error
    if error:
        raise error


def _describe(error: BaseException, phase: str) -> Report:
    if isinstance(error, UserError):
        return Report(HALTED if isinstance(error, Halted) else REFUSED, str(error))
    if isinstance(error, KeyboardInterrupt):
        number = signal.Signals(error.args[0] if error.args else signal.SIGINT)
        return Report(128 + number, f"Stopped by {number.name} in {phase}, without saving.")
    where = f"Rank {dist.get_rank()} on {socket.gethostname()} failed in {phase}"
    return Report(CRASHED, f"{where}:\n{''.join(traceback.format_exception(error))}")


def _versions() -> dict[str, str]:
    python = ".".join(platform.python_version_tuple()[:2])
    versions = {module.__name__: str(module.__version__) for module in (torch, transformers)}
    return {"shardline": __version__, "python": python, **versions, "device": claim_device().type}


def _set_up_logging(rank: int) -> None:
    if not log.hasHandlers():  # a script that has set up logging keeps its own handlers
        log.addHandler(_AboveTheBar())
        log.propagate = False
    if rank != 0:
        log.setLevel(logging.CRITICAL + 1)
        transformers.logging.set_verbosity_error()
    elif log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    transformers.logging.disable_progress_bar()


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        with suppress(OSError):  # the terminal may be gone
            tqdm.write(escape_control_codes(prefix + self.format(record)), file=sys.stderr)


def _join_ranks(limit: timedelta) -> bool:
    """Makes the default process group, for as long as the process lasts. False if there is one already."""
    device = claim_device()
    share_cores(device)
    if dist.is_initialized():
        return False
    store: dist.Store = dist.HashStore()
    rank, size = 0, 1
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=limit))
        store = dist.PrefixStore(
            _name_attempt(dist.PrefixStore("shardline", store), rank, size, limit), store
        )
    dist.init_process_group(backend(device), store=store, rank=rank, world_size=size, timeout=limit)
    atexit.register(_part)
    return True


def _name_attempt(store: dist.Store, rank: int, size: int, limit: timedelta) -> str:
    """A name that these ranks share and no earlier attempt used.

    torchrun keeps its store over restarts, dead ranks' addresses and all, and counts restarts per node.
    """
    ticket, deadline = uuid.uuid4().hex, time.monotonic() + limit.total_seconds()
    if rank != 0:
        store.set(f"ticket/{rank}", ticket)
        name = store.get(ticket).decode()
        store.set(f"{name}/{rank}", "here")
        return name
    missing = list(range(1, size))
    while missing := [other for other in missing if not store.check([f"{ticket}/{other}"])]:
        if time.monotonic() > deadline:
            raise UserError(f"Ranks {missing} have not started. See the output of their nodes.")
        for other in missing:
            if store.check([f"ticket/{other}"]):
                store.set(store.get(f"ticket/{other}").decode(), ticket)
        time.sleep(0.02)
    return ticket


def _part() -> None:
    if dist.is_initialized():
        faulthandler.dump_traceback_later(PATIENCE, exit=True, file=2)
        dist.destroy_process_group()
        faulthandler.cancel_dump_traceback_later()
