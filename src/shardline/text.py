"""Opens text files in whatever encoding they were saved in, and helps to word messages for users."""

import codecs
import difflib
import gzip
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from shardline.errors import UserError

# Options for charset_normalizer. Any encoding in `cp_isolation` that decodes the file will do, so it samples
# as little text as possible. Judging by how the text looks, it would misread UTF-8 files full of maths.
_DETECT_WITHOUT_ZERO_BYTES = {
    "cp_isolation": ["utf_8", "utf_16", "utf_32", "cp1252"],
    "steps": 1,
    "chunk_size": 1,
}
# Only Unicode files hold zero bytes. Such a file may be UTF-16 without a byte order mark.
_DETECT_WITH_ZERO_BYTES = {"cp_isolation": ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]}
_ENCODING_REMEDY = "Save it as UTF-8, or name a prompt file's encoding in data.encoding."
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def open_text(path: Path, encoding: str | None = None) -> IO[str]:
    """Opens a text file, which may be gzipped. Every kind of line end is read as a newline.

    If no `encoding` is given, it is detected from the file's content.
    """
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    if not encoding:
        with opener(path, "rb") as file:
            content = file.read()
        encoding = _detect_encoding(content, path)
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"  # skips a byte order mark, if there is one
    return opener(path, "rt", encoding=encoding)


def _detect_encoding(content: bytes, path: Path) -> str:
    options: Any = _DETECT_WITH_ZERO_BYTES if b"\0" in content else _DETECT_WITHOUT_ZERO_BYTES
    # With this threshold, no encoding is rejected because its text looks odd.
    match = from_bytes(content, threshold=100, preemptive_behaviour=False, **options).best()
    if match is None:
        raise UserError(f"{path} is neither Unicode nor Windows-1252. {_ENCODING_REMEDY}")
    if match.encoding == "cp1252":
        warn_rank0(f"{path} is not Unicode, so it is read as Windows-1252. {_ENCODING_REMEDY}")
    return match.encoding


def warn_rank0(message: str) -> None:
    """Logs a warning once for the whole job. It also works before the process group exists."""
    if os.environ.get("RANK", "0") == "0":
        logging.getLogger("shardline").warning(message)


def short_repr(value: Any, limit: int = 80) -> str:
    """Returns `repr(value)`, with its middle replaced by "..." if it has more than `limit` characters."""
    text = repr(value)
    if len(text) <= limit:
        return text
    head_length = limit // 2
    tail_length = head_length - len("...")
    return f"{text[:head_length]}...{text[-tail_length:]}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest choice, to append to a message, or "" if none is close."""
    closest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {closest[0]}?" if closest else ""


def escape_control_codes(text: str) -> str:
    """Makes text safe to print. A terminal would obey the control codes in a user's data."""
    return _CONTROL_CODES.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
