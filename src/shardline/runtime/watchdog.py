"""Ends the whole job when a rank fails, dies or stalls, and prints the cause once.

Every rank runs a watchdog thread, which keeps a TCP connection to a coordinator thread on rank 0. The kernel
closes the connection when a rank is killed, and probes it when a node goes silent. So nothing here depends on
a collective, in which the main threads may be stuck.

A rank has *left the run* once its main thread is out of the `supervised` block, with or without an error.

A watchdog sends `Report`s: its progress at intervals, a failure, or that its main thread has left the run.
The coordinator acknowledges progress, so that the ranks also notice if rank 0 freezes. It ends by sending one
`Verdict` to all ranks. For example, rank 1 raises an error while rank 0 waits for it in an all-reduce:

    rank 1 -> coordinator     Report(status=1, text="Rank 1 ... failed in reward: ...", left_run=True)
    coordinator               waits GRACE seconds for rank 0 to leave the run too, then prints the text
    coordinator -> all ranks  Verdict(status=1, all_left_run=False)
    every watchdog            kills the run's child processes, and exits with status 1

If all ranks leave the run, no process is killed, and `Watchdog.verdict` returns the status. If no rank makes
progress for `parallel.timeout` seconds, the coordinator asks all ranks for their stacks and prints those.
"""

import faulthandler
import math
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple, NoReturn

import psutil
import torch.distributed as dist

from shardline.runtime.heartbeat import Heartbeat
from shardline.runtime.watchdog_links import connect, receive, send
from shardline.text import escape_control_codes

EXIT_CRASHED = 1
GRACE = 5.0  # seconds that the other ranks get to run into the same error
PATIENCE = 15.0  # seconds to wait for the coordinator's verdict, and again for the clean-up after it
POLL_INTERVAL = 0.5  # seconds

# Besides the verdict, the coordinator sends these two messages.
_ACKNOWLEDGEMENT = "ack"
_STACK_REQUEST = "stack"


class Report(NamedTuple):
    """A message from a rank to the coordinator."""

    status: int = 0  # the exit status that the failure calls for
    text: str = ""  # what went wrong; empty if nothing did
    left_run: bool = False  # whether the rank's main thread has left the run
    stack: str = ""  # the main thread's phase and stack, in answer to a request
    idle_seconds: float | None = None  # since the rank's last sign of progress


class Verdict(NamedTuple):
    """The coordinator's last message to every rank."""

    status: int  # the exit status of the job
    all_left_run: bool  # If not, a main thread may be stuck, so every watchdog ends its process.


class Watchdog:
    """Watches this rank from a thread, and on rank 0 also runs the coordinator. All ranks must create one.

    Args:
        timeout: The seconds without progress on any rank after which the run counts as stalled.
        heartbeat: Shows this rank's progress.
    """

    def __init__(self, timeout: float, heartbeat: Heartbeat) -> None:
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.heartbeat = heartbeat
        # Called on rank 0 with the cause of a failure, whichever rank has failed.
        self.on_failure: Callable[[str], None] = lambda text: None

        self._timeout = timeout
        self._progress_interval = min(timeout / 10, 10)
        self._first_failure = Report()  # This rank prints it itself if no verdict comes by the deadline.
        self._verdict_deadline = math.inf
        self._status = 0
        self._send_lock = threading.Lock()
        # These belong to the calling script, so they are never killed.
        self._earlier_children = psutil.Process().children(recursive=True)

        self._link, coordinator_links = connect(self.rank, self.world_size)
        os.register_at_fork(after_in_child=self._link.close)  # A child's copy would hide this rank's death.
        self._threads = [threading.Thread(target=self._watch, daemon=True)]
        if self.rank == 0:
            coordinator = _Coordinator(coordinator_links, timeout, self._progress_interval, self._announce)
            self._threads.append(threading.Thread(target=coordinator.run, daemon=True))
        for thread in self._threads:
            thread.start()

    @property
    def is_ending_job(self) -> bool:
        """Whether this rank has reported a failure and awaits the verdict. False in a job of one rank."""
        return self._verdict_deadline != math.inf

    def report(self, report: Report) -> None:
        """Sends a report. After a failure, the process is ended unless all ranks soon leave the run."""
        if report.text and self.world_size > 1 and not self.is_ending_job:
            self._first_failure = report
            self._verdict_deadline = time.monotonic() + PATIENCE
        with self._send_lock:
            send(self._link, report)

    def verdict(self) -> int:
        """Waits for the job's exit status. This returns only if every rank has left the run."""
        for thread in self._threads:
            thread.join()
        self._link.close()
        faulthandler.cancel_dump_traceback_later()
        return self._status

    def _announce(self, text: str) -> None:
        _print_failure(text)
        if text:
            self.on_failure(text)

    def _watch(self) -> None:
        """Reports progress and answers the coordinator, until the verdict comes or rank 0 is lost."""
        last_sent = time.monotonic()
        last_heard = last_sent
        # If rank 0 is lost, one rank on each node says so.
        reports_loss_of_rank0 = self.rank == 1 or os.environ.get("LOCAL_RANK") == "0"
        while True:
            # C code that hangs with the GIL stops this thread too, but it does not stop faulthandler's.
            # Each pass resets that timer. Its extra seconds let the coordinator report a stall first.
            faulthandler.dump_traceback_later(self._timeout + self._progress_interval + 4, exit=True, file=2)
            if not self._link.poll(POLL_INTERVAL):
                now = time.monotonic()
                self._exit_if_rank0_is_silent(now, last_heard, reports_loss_of_rank0)
                if now > last_sent + self._progress_interval:
                    last_sent = now
                    self.report(Report(idle_seconds=now - self.heartbeat.last_beat))
                continue

            last_heard = time.monotonic()
            message = receive(self._link)
            if message is None:
                self._exit_process(EXIT_CRASHED, _death_message(0) if reports_loss_of_rank0 else "")
            elif message == _STACK_REQUEST:
                self.report(Report(stack=self._main_thread_stack()))
            elif message != _ACKNOWLEDGEMENT:
                self._follow_verdict(Verdict(*message))
                return

    def _exit_if_rank0_is_silent(self, now: float, last_heard: float, reports_loss_of_rank0: bool) -> None:
        if now > self._verdict_deadline:
            failure = self._first_failure
            self._exit_process(failure.status, f"Rank 0 does not answer. {failure.text}")
        if now > last_heard + self._timeout + PATIENCE:
            text = "The run has stalled: rank 0 does not answer." if reports_loss_of_rank0 else ""
            self._exit_process(EXIT_CRASHED, text)

    def _main_thread_stack(self) -> str:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        stack = "".join(traceback.format_stack(frame))
        return f"in {self.heartbeat.phase}:\n{stack}"

    def _follow_verdict(self, verdict: Verdict) -> None:
        self._status = verdict.status
        if not verdict.all_left_run:
            self._exit_process(verdict.status)
        if verdict.status and self.world_size > 1:  # The clean-up after a failure may hang.
            faulthandler.dump_traceback_later(PATIENCE, exit=True, file=2)

    def _exit_process(self, status: int, text: str = "") -> NoReturn:
        """Prints `text`, kills the processes that the run has started, and exits without any clean-up."""
        _print_failure(text)
        children = set(psutil.Process().children(recursive=True))
        for process in children.difference(self._earlier_children):
            with suppress(psutil.Error):
                process.kill()
        os._exit(status)


class _Coordinator:
    """Waits on rank 0 until all ranks have left the run or it is in trouble, and then gives the verdict."""

    def __init__(
        self, links: dict[Any, int], timeout: float, progress_interval: float, announce: Callable[[str], None]
    ) -> None:
        self.links = links  # the rank that each link leads to
        self.timeout = timeout
        self.progress_interval = progress_interval
        self.announce = announce
        self.left_ranks: set[int] = set()  # the ranks whose main thread has left the run
        self.stacks: dict[int, str] = {}  # by rank, after a stall
        self.cause = Report()  # the failure to print; without one, its text is empty
        self.deadline = math.inf  # when to stop waiting for the remaining ranks
        self.last_progress = time.monotonic()  # on any rank
        self.stall = Report(
            EXIT_CRASHED, f"The run has stalled: no rank has moved for {timeout:g} s (parallel.timeout)."
        )

    def run(self) -> None:
        world_size = len(self.links)
        # The wait is over when every rank has left the run, or has sent its stack after a stall.
        while max(len(self.left_ranks), len(self.stacks)) < world_size and time.monotonic() < self.deadline:
            for link in wait(list(self.links), POLL_INTERVAL):
                message = receive(link)
                if message is None:
                    self._on_death(self.links[link])
                else:
                    self._on_report(link, Report(*message))
            self._check_for_stall()

        text = self.cause.text
        if self.cause is self.stall:
            text += _format_stacks(self.stacks, world_size)
        self.announce(text)
        verdict = Verdict(self.cause.status, all_left_run=len(self.left_ranks) == world_size)
        for link in reversed(self.links):  # Rank 0 comes last, because this thread ends with its process.
            send(link, verdict)
            link.close()

    def _on_death(self, rank: int) -> None:
        # A death makes the collectives of the other ranks fail, and their reports may arrive just before it.
        # So a death replaces a cause that is less than a second old.
        cause_reported_at = self.deadline - GRACE
        cause_is_recent = time.monotonic() < cause_reported_at + 1
        if not self.cause.text or (rank not in self.left_ranks and cause_is_recent):
            self.cause = Report(EXIT_CRASHED, _death_message(rank))
        self.deadline = 0  # A dead rank never leaves the run, so there is nothing to wait for.

    def _on_report(self, link: Any, report: Report) -> None:
        rank = self.links[link]
        if report.idle_seconds is not None:
            self.last_progress = max(self.last_progress, time.monotonic() - report.idle_seconds)
            send(link, _ACKNOWLEDGEMENT)
        if report.left_run:
            self.left_ranks.add(rank)
        if report.stack:
            self.stacks[rank] = report.stack
        if report.text and not self.cause.text:
            self.cause = report
            self.deadline = time.monotonic() + GRACE

    def _check_for_stall(self) -> None:
        # News of progress can be late by one reporting interval and one poll.
        stalled_at = self.last_progress + self.timeout + self.progress_interval + POLL_INTERVAL
        if not self.cause.text and time.monotonic() > stalled_at:
            self.cause = self.stall
            self.deadline = time.monotonic() + GRACE
            for link in self.links:
                send(link, _STACK_REQUEST)


def _death_message(rank: int) -> str:
    return f"Rank {rank} died without an error: it was killed, ran out of host memory, or lost its node."


def _format_stacks(stacks: dict[int, str], world_size: int) -> str:
    """Lists ranks with the same stack together. The smallest group, the likely culprit, comes first."""
    ranks_by_stack = defaultdict(list)
    for rank in range(world_size):
        ranks_by_stack[stacks.get(rank, "does not answer.")].append(str(rank))
    groups = sorted(ranks_by_stack.items(), key=lambda group: len(group[1]))
    return "".join(f"\nRank {', '.join(ranks)} {stack}" for stack, ranks in groups)


def _print_failure(text: str) -> None:
    """Flushes stdout, and then prints any `text` in one write, below a progress bar if there is one."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    if text:
        with suppress(OSError, ValueError):
            sys.stderr.write(f"\nshardline: {escape_control_codes(text.rstrip())}\n")
            sys.stderr.flush()
