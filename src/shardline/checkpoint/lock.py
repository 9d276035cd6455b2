"""Keeps two live runs from using the same run folder."""

import errno
import fcntl
import logging
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import IO
from weakref import WeakSet

from shardline.errors import UserError

LOCK_FILE = "run.lock"

# A network file system may show another node's write late, so the other ranks look several times.
VISIBILITY_ATTEMPTS = 20
VISIBILITY_WAIT_SECONDS = 0.5

_HELD_LOCKS: "WeakSet[RunLock]" = WeakSet()

log = logging.getLogger("shardline")


class RunLock:
    """A lock on `run.lock`, whose text names the process that holds it.

    The kernel holds the lock, so it ends with the process, however the process ends.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / LOCK_FILE
        self._file: IO[str] | None = None
        self._previous_owner: str | None = None  # written back on release, unless the run has started

    def acquire(self) -> str:
        """Takes the lock and returns the text that now names its owner."""
        self.folder.mkdir(parents=True, exist_ok=True)
        file = self._file = self.path.open("a+")
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                raise UserError(
                    f"{self.folder} is in use by another run ({file.read()}). Stop it, or change output.dir."
                ) from None
            log.warning(
                "%s cannot be locked (%s). Make sure that only one run uses it.", self.folder, error.strerror
            )

        if not self._is_at_its_path(file):  # Another run's --restart has moved the folder just now.
            raise UserError(f"{self.folder} is in use by another run. Stop it, or change output.dir.")
        _HELD_LOCKS.add(self)

        owner = f"process {os.getpid()} on {socket.gethostname()}, since {time.strftime('%F %T')}"
        file.seek(0)
        self._previous_owner = file.read()
        file.truncate(0)
        file.write(owner)
        file.flush()
        os.fsync(file.fileno())
        return owner

    def _is_at_its_path(self, file: IO[str]) -> bool:
        return self.path.exists() and os.path.samestat(os.fstat(file.fileno()), self.path.stat())

    def refuse_if_held_by_this_process(self) -> None:
        """`acquire` cannot notice that, because the kernel gives a process its own lock again."""
        if any(lock._file and self._is_at_its_path(lock._file) for lock in _HELD_LOCKS):
            raise UserError(
                f"{self.folder} is in use by a run of this process. Leave its `with` block first, or change "
                "output.dir."
            )

    def keep_owner(self) -> None:
        """Makes the new owner's text permanent. Until then, a refused run leaves the file as it was."""
        self._previous_owner = None

    def confirm_visible(self, owner: str, rank: int) -> None:
        """Raises a UserError unless this rank sees the text that rank 0 wrote."""
        for _ in range(VISIBILITY_ATTEMPTS):
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)  # clears a cached "no such folder"
                if self.path.read_text() == owner:
                    return
            time.sleep(VISIBILITY_WAIT_SECONDS)
        raise UserError(
            f"Rank {rank} on {socket.gethostname()} does not see the {self.folder} that rank 0 sees. "
            "output.dir must be on a file system that all nodes share."
        )

    def release(self) -> None:
        if self._file is None:
            return
        _HELD_LOCKS.discard(self)
        with suppress(OSError), self._file:
            if self._previous_owner is not None:
                self._file.truncate(0)
                self._file.write(self._previous_owner)
        self._file = None
