"""How a job starts and ends: signals, failures and exit statuses.

All ranks run their work inside `supervised`, and ask between steps whether to stop:

    with supervised(config) as supervisor:
        supervisor.interruptible = False    # From here on, a signal waits for a save.
        for step in steps:
            train(step)
            if supervisor.should_stop():
                save(step)
                supervisor.leave(step, halt=None)

The block can end in these ways:

    how                                     exit status
    it finishes                             0
    SIGUSR1 or the stop file, then a save   0
    another signal, with or without a save  128 + the signal's number
    an unexpected error, a death, a stall   1
    a UserError                             2
    Halted, as training went wrong          3

If all ranks leave the block, each gets an exception that the calling script can catch: `Reported` for a
UserError, and otherwise SystemExit. In a job of one rank, an unexpected error passes through unchanged. If
only some ranks leave the block, the others may be stuck in a collective, so the watchdog ends every process.
A notebook or a prompt must not exit, so it gets the UserError itself, and KeyboardInterrupt after Ctrl-C.
"""

import logging
import os
import platform
import signal
import socket
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import transformers

from shardline import __version__
from shardline.config.load import to_dotted_dict
from shardline.config.schema import Config
from shardline.errors import UserError
from shardline.runtime.agreement import check_same_on_all_ranks, run_on_all_ranks
from shardline.runtime.breakpoints import handling_breakpoints
from shardline.runtime.device import claim_device
from shardline.runtime.heartbeat import Heartbeat
from shardline.runtime.interactive import is_interactive
from shardline.runtime.log_setup import set_up_logging
from shardline.runtime.rendezvous import join_ranks
from shardline.runtime.signal_waker import SignalWaker
from shardline.runtime.watchdog import EXIT_CRASHED, POLL_INTERVAL, Report, Watchdog
from shardline.runtime.worker_protocol import NO_TIMEOUT

EXIT_USER_ERROR = 2
EXIT_HALTED = 3
EXIT_SIGNAL_BASE = 128  # As in a shell, the signal's number is added.
MIN_JOIN_SECONDS = 120  # The ranks get at least this long to start, however short `parallel.timeout` is.
ORPHAN_SECONDS = 20  # the time that ranks get to save after their torchrun has died
COLLECTIVE_TIMEOUT = timedelta(days=1)  # A rank may wait long for a busy one. The watchdog finds real stalls.
HALT_ADVICE = (
    "If you change the settings and keep output.dir, the run resumes from the last checkpoint before the "
    "trouble began. If you change only the limit, it resumes from the halted step."
)

log = logging.getLogger("shardline")


class Halted(UserError):
    """The run stopped itself because training went wrong."""


class Reported(UserError, SystemExit):
    """A UserError that has been printed already. Unless a script catches it, the process exits quietly."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.code = status

    def __reduce__(self) -> tuple[Any, ...]:
        return Reported, (str(self), self.code)


class OtherSideFailed(Exception):
    """Makes a sampling rank leave a run that has crashed. The training ranks print the cause."""


class Supervisor:
    """Turns signals into an orderly stop of all ranks."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self.heartbeat = watchdog.heartbeat
        # Closed at the end of the run. A failure is reported first, because closing may hang.
        self.cleanup = ExitStack()
        # True while there is nothing to save. Any signal but SIGUSR1 then ends the run at once.
        self.interruptible = True
        self.stop_signal = 0  # the number of the signal that asked the run to stop, or 0
        self._relayed_signal = 0  # the same for a signal to a rank of the other side
        # Only this rank's own Ctrl-C counts. `stop_signal` may come from a rank that got the same one sooner.
        self._had_ctrl_c = False

    def should_stop(self) -> bool:
        """Returns whether any rank was asked to stop. As a collective, it also proves that all are alive."""
        agreed_signal = max(run_on_all_ranks(self._requested_signal))
        # A signal may arrive after this rank has voted. It must stay in `stop_signal` for the next vote.
        if agreed_signal:
            self.stop_signal = agreed_signal
        return bool(agreed_signal)

    def _requested_signal(self) -> int:
        """Returns the signal that stands for this rank's reason to stop, or 0."""
        other_reason = 0
        stop_file = os.environ.get("SHARDLINE_STOP_FILE")
        if stop_file and Path(stop_file).exists():
            other_reason = signal.SIGUSR1
        elif self.heartbeat.shutdown_requested:
            other_reason = signal.SIGHUP  # Sampling noticed the death of torchrun before `_monitor` did.
        # The signals are read last, because a handler that runs just now sets `shutdown_requested` too.
        return int(self.stop_signal or self._relayed_signal or other_reason)

    def leave(self, step: int, halt: str | None) -> NoReturn:
        """Ends the run early. All ranks must call it, after `step` has been saved.

        Args:
            step: The last completed step.
            halt: What went wrong in training, or None if the run was asked to stop.
        """
        if halt:
            raise Halted(f"Halted after step {step}, which is saved. {halt}\n{HALT_ADVICE}")
        if step:
            log.info("Stopped after step %d, which is saved. Run the same command to resume.", step)
        else:
            log.info("Stopped before the first update, so there is nothing to save.")
        if self.stop_signal == signal.SIGUSR1:
            raise SystemExit(0)
        raise SystemExit(EXIT_SIGNAL_BASE + self.stop_signal)

    def leave_with_other_side(self, exit_status: int | None) -> NoReturn:
        """Stops a sampling rank with the training ranks' status. None means that torchrun has died."""
        self.stop_signal = (
            self.stop_signal or self._relayed_signal or signal.SIGUSR1
        )  # The last is a stop file.
        raise SystemExit(EXIT_SIGNAL_BASE + signal.SIGHUP if exit_status is None else exit_status)

    def _on_signal(self, number: int, frame: object) -> None:
        is_second_ctrl_c = number == signal.SIGINT and self._had_ctrl_c
        if number == signal.SIGINT:
            self._had_ctrl_c = True
        if is_second_ctrl_c or (self.interruptible and number != signal.SIGUSR1):
            raise KeyboardInterrupt(number)
        self._request_stop(number)

    def _request_stop(self, number: int) -> None:
        self.stop_signal = number
        self._interrupt_step(number)

    def relay_signal(self, number: int) -> None:
        """Acts on a signal that another rank has got. Any thread may call it."""
        self._relayed_signal = number
        self._interrupt_step(number)

    def _interrupt_step(self, number: int) -> None:
        # SIGUSR1 lets the step finish. After any other signal, a kill is likely to follow soon.
        if number != signal.SIGUSR1 and not self.interruptible:
            self.heartbeat.shutdown_requested = True

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        """Installs the signal handlers and runs the monitor thread, for the length of the block.

        A handler never saves by itself. torchrun also sends signals after a crash, when a save would hang.
        """
        numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, it stays ignored.
            numbers.append(signal.SIGHUP)
        with ExitStack() as stack:
            waker = None
            if threading.current_thread() is threading.main_thread():
                waker = stack.enter_context(closing(SignalWaker(numbers)))
                for number in numbers:
                    previous = signal.signal(number, self._on_signal)
                    stack.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
            run_ended = threading.Event()
            monitor = threading.Thread(target=self._monitor, args=(run_ended, waker), daemon=True)
            monitor.start()
            # If the thread were not joined, it might hold the last reference to the run. It would then free
            # tensors while Python exits, which aborts the rank.
            stack.callback(monitor.join)
            stack.callback(run_ended.set)
            yield

    def _monitor(self, run_ended: threading.Event, waker: SignalWaker | None) -> None:
        """Watches for the death of torchrun and for failed background threads, and logs a request to stop."""
        watchdog = self.watchdog
        parent_pid = os.getppid()
        under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        stop_logged = False
        while not run_ended.wait(POLL_INTERVAL):
            if waker:
                waker.poll()
            if under_torchrun and os.getppid() != parent_pid:
                self._request_stop(signal.SIGHUP)
                log.info("Asked to stop, because torchrun has ended.")
                if not run_ended.wait(ORPHAN_SECONDS):
                    watchdog.report(
                        Report(EXIT_CRASHED, "torchrun died, and the run could not save in time.")
                    )
            elif watchdog.is_ending_job:
                continue
            elif self.heartbeat.failure and watchdog.world_size > 1:
                # The main thread would raise this error in its next phase, but it may be stuck.
                error, phase = self.heartbeat.failure
                watchdog.report(_failure_report(error, phase, watchdog.rank))
            elif self.stop_signal and not stop_logged:
                stop_logged = True
                finishes_step = self.stop_signal == signal.SIGUSR1
                when = "at the end of this step" if finishes_step else "as soon as possible"
                log.info(f"Asked to stop: saving {when}. Press Ctrl-C twice to leave without saving.")

    def leave_after_failure(self, error: BaseException) -> None:
        """Reports that this rank has left the run with `error`, and then cleans up."""
        if isinstance(error, OtherSideFailed) or (self.watchdog.world_size == 1 and _session_shows(error)):
            report = Report()
        elif self.watchdog.world_size > 1 or isinstance(error, UserError | KeyboardInterrupt):
            report = _failure_report(error, self.heartbeat.phase, self.watchdog.rank)
        else:
            report = Report()  # In a job of one rank, `supervised` raises it again, and Python prints it.
        self.watchdog.report(report._replace(left_run=True))
        try:
            self.cleanup.close()
        except Exception:
            log.debug("The clean-up after the failure failed too.", exc_info=True)


@contextmanager
def supervised(config: Config) -> Iterator[Supervisor]:
    """Joins the ranks, checks that they have the same software and config, and supervises the block.

    All ranks must enter it. The module's docstring lists the ways in which the block can end.
    """
    created_group = join_ranks(timedelta(seconds=max(config.parallel.timeout, MIN_JOIN_SECONDS)))
    set_up_logging(dist.get_rank())
    watchdog = Watchdog(NO_TIMEOUT if config.debug else config.parallel.timeout, Heartbeat())
    if created_group and dist.group.WORLD:
        dist.group.WORLD.set_timeout(COLLECTIVE_TIMEOUT)
    supervisor = Supervisor(watchdog)

    error: BaseException | None = None
    with (
        supervisor.handling_signals(),
        handling_breakpoints(config.debug, watchdog.rank, watchdog.world_size),
    ):
        try:
            try:
                check_same_on_all_ranks("software", _software_versions())
                check_same_on_all_ranks("config", to_dotted_dict(config))
                yield supervisor
            except SystemExit as exit_request:
                if not supervisor.stop_signal:  # An exit that no signal asked for is a failure.
                    raise
                error = exit_request
            supervisor.cleanup.close()
            watchdog.report(Report(left_run=True))
        except BaseException as failure:
            supervisor.interruptible = False  # This comes first, or a signal could prevent the report.
            error = failure
            supervisor.leave_after_failure(error)
        finally:
            status = watchdog.verdict()

    if status and isinstance(error, UserError):
        raise Reported(str(error), status) from error
    if status:
        raise SystemExit(status) from error
    if isinstance(error, SystemExit) and supervisor.stop_signal == signal.SIGINT and is_interactive():
        raise KeyboardInterrupt from None  # The run has saved and stopped, but the session goes on.
    if error:
        raise error


def _session_shows(error: BaseException) -> bool:
    """Whether a notebook or a prompt should get the error itself, and not a request to exit."""
    is_ctrl_c = isinstance(error, KeyboardInterrupt) and error.args in ((), (signal.SIGINT,))
    return is_interactive() and (is_ctrl_c or isinstance(error, UserError))


def _failure_report(error: BaseException, phase: str, rank: int) -> Report:
    """Returns the exit status and the message for an error."""
    if isinstance(error, Halted):
        return Report(EXIT_HALTED, str(error))
    if isinstance(error, UserError):
        return Report(EXIT_USER_ERROR, str(error))
    if isinstance(error, KeyboardInterrupt):
        number = signal.Signals(error.args[0] if error.args else signal.SIGINT)
        return Report(EXIT_SIGNAL_BASE + number, f"Stopped by {number.name} in {phase}, without saving.")
    heading = f"Rank {rank} on {socket.gethostname()} failed in {phase}:\n"
    return Report(EXIT_CRASHED, heading + "".join(traceback.format_exception(error)))


def _software_versions() -> dict[str, str]:
    return {
        "shardline": __version__,
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "transformers": str(transformers.__version__),
        "device": claim_device().type,
    }
