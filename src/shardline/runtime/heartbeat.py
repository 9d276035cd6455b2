"""The state that a rank's long loops share with its supervisor and watchdog."""

import time


class Interrupted(Exception):
    """Abandons a step that has changed no weights yet, so that the run can save before it is killed.

    Sampling and the start of a phase raise it once `Heartbeat.shutdown_requested` is set.
    """


class Heartbeat:
    """Tells the watchdog that the rank is making progress, and tells the rank's loops when to stop."""

    def __init__(self) -> None:
        self.last_beat = time.monotonic()
        self.phase = "start-up"  # named in reports of failures and stalls
        # True if this rank will soon be killed, because it got a signal or its torchrun has died.
        self.shutdown_requested = False
        # True on a sampling rank once the training ranks have ended the run, so that it waits for no reward.
        self.scores_unwanted = False
        # The error of a background thread, such as one that saves a checkpoint, and the phase to report.
        self.failure: tuple[BaseException, str] | None = None

    def beat(self) -> None:
        """Records progress, so that the watchdog does not take a long phase for a stall."""
        self.last_beat = time.monotonic()

    def enter_phase(self, phase: str) -> None:
        """Records the start of a phase. If a background thread has failed, raises its error instead."""
        self.last_beat = time.monotonic()
        if self.failure:
            error, self.phase = self.failure
            raise error
        self.phase = phase
