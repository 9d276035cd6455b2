"""Records a run's starts, warnings and ends in `events.jsonl`, for the report."""

import logging
from contextlib import suppress
from pathlib import Path

from shardline.monitor.jsonl import store_lines


class Events(logging.Handler):
    """A log handler that turns shardline's warnings into events.

    It listens from the moment it is created, but the run may write to its folder only after it has locked
    it. Earlier warnings are therefore held back until `open` is called.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.step = 0  # The training loop keeps this up to date.
        self._path: Path | None = None  # None before `open` and after `end`.
        self._early_warnings: list[str] = []
        logging.getLogger("shardline").addHandler(self)

    def open(self, folder: Path, step: int) -> None:
        """Records that the run has started, followed by the warnings so far."""
        self._path = folder / "events.jsonl"
        self.step = step
        self._write("started")
        for text in self._early_warnings:
            self._write("warning", text)
        self._early_warnings.clear()

    def end(self, kind: str, text: str = "") -> None:
        """Records how the run ended. Only the first call counts, because it names the original cause."""
        self._write(kind, text)
        self._path = None

    def emit(self, record: logging.LogRecord) -> None:
        if self._path is None:
            self._early_warnings.append(record.getMessage())
        else:
            self._write("warning", record.getMessage())

    def close(self) -> None:
        logging.getLogger("shardline").removeHandler(self)
        super().close()

    def _write(self, kind: str, text: str = "") -> None:
        path = self._path  # The watchdog's thread may call `end` at any time.
        if path is not None:
            with suppress(OSError):  # The event may be that the disk is full.
                store_lines(path, "a", [{"step": self.step, "kind": kind, "text": text}])
