"""What a rank's long loops and its supervisor tell each other."""

import time


class Interrupted(Exception):
    """Work that changes no weights was dropped, to save while there is time."""


class Heartbeat:
    def __init__(self) -> None:
        self.last, self.phase = time.monotonic(), "start-up"
        self.shutdown_requested = (
            False  # this rank will soon be killed: it got a signal, or its torchrun has died
        )
        self.failure: tuple[BaseException, str] | None = None  # of a background thread, and its phase

    def beat(self) -> None:
        """Tells a long phase from a stalled one."""
        self.last = time.monotonic()

    def enter(self, phase: str) -> None:
        self.last = time.monotonic()
        error, self.phase = self.failure or (None, phase)
        if error:
            raise error
