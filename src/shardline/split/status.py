"""Spreads news that cannot wait until the sides next meet: signals, a sampler's failure and the run's end.

The sides are busy with different things, so no collective can carry such news. It goes into the job's store,
which a thread on every rank reads a few times a second. That thread only sets flags. In particular, it sets
`Heartbeat.shutdown_requested`, which makes sampling stop and lets the training ranks save.
"""

import pickle
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch.distributed as dist

from shardline.config.user_objects import Result
from shardline.errors import StepFailed, UserError
from shardline.runtime.supervisor import Supervisor
from shardline.runtime.watchdog import Report

POLL_SECONDS = 0.1
LEAVE_SECONDS = 5.0  # After a stop, the sampling ranks get this long to end their calls to users' code.

SIGNAL = "signal"
FAILURE = "failure"
OUTCOME = "outcome"
KEYS = [SIGNAL, FAILURE, OUTCOME]


class SamplerCrashed(RuntimeError):
    """Raised on the training ranks for an unexpected error on a sampling rank, whose traceback it has."""


class Outcome(NamedTuple):
    """How the run has ended on the training ranks. The sampling ranks then end it in the same way."""

    result: Result | None = None  # Set if the run has finished.
    exit_status: int | None = None  # Set if a signal has stopped it.
    error: UserError | None = None  # Set if it has failed for a reason that the user can fix, or has halted.
    crashed: bool = False  # Whether it has failed for any other reason.


class SharedStatus:
    """What this rank has heard. Rank 0 must have called `create_keys` before any rank makes one."""

    def __init__(self, store: dist.Store, supervisor: Supervisor, samples: bool) -> None:
        self.failure: Exception | None = None  # What the training ranks raise for a sampler's failure.
        self.outcome: Outcome | None = None  # Only a sampling rank reads it.
        self.is_connected = True

        self._store = store
        self._supervisor = supervisor
        self._samples = samples
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @staticmethod
    def create_keys(store: dist.Store) -> None:
        """Sets every key to None, because reading a key that does not exist would block."""
        for key in KEYS:
            store.set(key, pickle.dumps(None))  # type: ignore[arg-type]

    def report_failure(self, error: BaseException) -> None:
        """Publishes a sampling rank's error as text, because a user's exception may not survive pickling."""
        failure: Exception = StepFailed(str(error))
        if not isinstance(error, UserError):
            details = "".join(traceback.format_exception(error)).rstrip()
            rank = self._supervisor.watchdog.rank
            failure = SamplerCrashed(f"Rank {rank}, which samples, raised an exception.\n{details}")
        self._set_once(FAILURE, failure)

    def report_outcome(self, outcome: Outcome) -> None:
        self._set_once(OUTCOME, outcome)
        self.close()

    def _set_once(self, key: str, value: object) -> None:
        """The first report counts, since later ones may only follow from it."""
        with self.using_store():
            self._store.compare_set(key, pickle.dumps(None), pickle.dumps(value))  # type: ignore[arg-type]

    @contextmanager
    def using_store(self) -> Iterator[None]:
        """The store dies with the torchrun that hosts it. The training ranks can still save without it."""
        try:
            yield
        except dist.DistError:
            self.is_connected = False
            self._supervisor.relay_signal(signal.SIGHUP)
            self._supervisor.heartbeat.shutdown_requested = True

    def close(self) -> None:
        """Call it before leaving the run. Rank 0 may exit soon afterwards, and it may host the store."""
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        while self.is_connected and self.outcome is None and not self._closed.wait(POLL_SECONDS):
            with self.using_store():
                stop_signal, failure, outcome = map(pickle.loads, self._store.multi_get(KEYS))
                self._share_signal(stop_signal)
                if failure is not None:
                    self.failure = failure
                    self._supervisor.heartbeat.shutdown_requested = True
                if outcome is not None and self._samples:
                    self.outcome = outcome
        if self.outcome is not None:
            self._stop_sampling(self.outcome)

    def _share_signal(self, shared_signal: int | None) -> None:
        """Publishes this rank's signal if it is more urgent than the shared one, and else adopts that."""
        own_signal = self._supervisor.stop_signal
        if _urgency(own_signal) > _urgency(shared_signal):
            self._store.set(SIGNAL, pickle.dumps(int(own_signal)))  # type: ignore[arg-type]
        elif shared_signal:
            self._supervisor.relay_signal(shared_signal)

    def _stop_sampling(self, outcome: Outcome) -> None:
        """Makes a sampling rank abandon its batch, because the training ranks have ended the run."""
        self._supervisor.heartbeat.shutdown_requested = True
        self._supervisor.heartbeat.scores_unwanted = True
        # A stop needs a deadline. After a failure, the watchdog has set one itself.
        if outcome.exit_status is not None and not self._closed.wait(LEAVE_SECONDS):
            text = "The sampling ranks are still waiting for a call to end, so they are killed."
            self._supervisor.watchdog.report(Report(outcome.exit_status, text))


def _urgency(stop_signal: int | None) -> int:
    """SIGUSR1 lets the step finish, and any other signal does not."""
    if not stop_signal:
        return 0
    return 1 if stop_signal == signal.SIGUSR1 else 2
