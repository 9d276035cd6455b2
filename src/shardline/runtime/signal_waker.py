"""Makes sure that the main thread runs the handler of a signal, even while it sleeps or waits.

Python only notes a signal when it arrives. The handler runs later, in the main thread, between two bytecodes.
A signal normally interrupts a blocking call such as `time.sleep`, so that this happens at once. It does not
if the kernel gives it to another thread, or if it arrives just before the call blocks. The handler then waits
for as long as the call lasts, and Ctrl-C seems to be ignored.

Python also writes the number of each signal to the socket given to `signal.set_wakeup_fd`, whichever thread
received it. The supervisor's monitor thread calls `SignalWaker.poll`, which reads that socket, and interrupts
the main thread with a harmless signal until that thread has run its handlers.
"""

import os
import signal
import socket
import threading
from collections.abc import Collection
from contextlib import suppress

# Its default action is to do nothing, so one that arrives after `close` is harmless too.
WAKE_SIGNAL = signal.SIGURG


class SignalWaker:
    """Wakes the main thread after any of the signals `numbers`. Create and close it in the main thread."""

    def __init__(self, numbers: Collection[int]) -> None:
        self._numbers = set(numbers)
        self._main_thread = threading.get_ident()
        self._is_handler_due = False
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._previous_handler = signal.signal(WAKE_SIGNAL, self._on_wake)
        self._previous_fd = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)

    def poll(self) -> None:
        """Wakes the main thread if it may have missed a signal. Another thread calls this at intervals."""
        arrived = b""
        with suppress(BlockingIOError):
            arrived = self._reader.recv(4096)
        if self._numbers.intersection(arrived):
            self._is_handler_due = True
        if self._is_handler_due:
            signal.pthread_kill(self._main_thread, WAKE_SIGNAL)
        if arrived and self._previous_fd != -1:  # Pass them on to the previous reader, such as asyncio.
            with suppress(OSError):
                os.write(self._previous_fd, arrived)

    def _on_wake(self, number: int, frame: object) -> None:
        # Python runs all handlers that are due together, so the missed one runs too.
        self._is_handler_due = False

    def close(self) -> None:
        signal.set_wakeup_fd(self._previous_fd)
        signal.signal(WAKE_SIGNAL, self._previous_handler or signal.SIG_DFL)
        self._reader.close()
        self._writer.close()
