"""Removes SGLang's files from /dev/shm. They take up memory, and killed processes leave them behind."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

# The message queues and the load snapshots, as they appear in /proc/<pid>/maps.
SGLANG_FILE_PATTERN = re.compile(r"/dev/shm/(?:sgl_shm_|sglang_loads_)\S+")


def unlink_shared_memory(pid: int) -> None:
    """Remove the files that the descendants of process `pid` have mapped. Call this before killing them."""
    try:
        descendants = psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return
    for process in descendants:
        with suppress(OSError):  # the process may have just ended
            mappings = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
            for path in SGLANG_FILE_PATTERN.findall(mappings):
                Path(path).unlink(missing_ok=True)
