"""Sets up logging so that only rank 0 prints, and so that messages do not break the progress bar."""

import logging
import sys
from contextlib import suppress

import transformers
from tqdm import tqdm

from shardline.text import escape_control_codes

log = logging.getLogger("shardline")


def set_up_logging(rank: int) -> None:
    if not log.hasHandlers():  # A script that has set up logging keeps its own handlers.
        log.addHandler(_TqdmHandler())
        log.propagate = False
    if rank != 0:
        log.setLevel(logging.CRITICAL + 1)
        transformers.logging.set_verbosity_error()
    elif log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    transformers.logging.disable_progress_bar()


class _TqdmHandler(logging.Handler):
    """Prints to stderr, above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        with suppress(OSError):  # The terminal may be gone.
            tqdm.write(escape_control_codes(prefix + self.format(record)), file=sys.stderr)
