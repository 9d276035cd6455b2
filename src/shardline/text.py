"""Opens text files however they were saved, and words the messages about them."""

import difflib
import gzip
import logging
import os
import re
from codecs import lookup
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from shardline.errors import UserError

# Any of these that decodes the file will do. Judged by how its text looks, maths in UTF-8 would lose.
MARKED = {"cp_isolation": ["utf_8", "utf_16", "utf_32", "cp1252"], "steps": 1, "chunk_size": 1}
UNMARKED = {"cp_isolation": ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]}  # only these hold zeros
OTHER_ENCODING = "Save it as UTF-8, or name a prompt file's encoding in data.encoding."


def open_text(path: Path, encoding: str | None = None) -> IO[str]:
    """The file as text, with every kind of line end read as a newline."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    if not encoding:
        with opener(path, "rb") as file:
            content = file.read()
        options: Any = UNMARKED if b"\0" in content else MARKED
        match = from_bytes(content, threshold=100, preemptive_behaviour=False, **options).best()
        if match is None:
            raise UserError(f"{path} is neither Unicode nor Windows-1252. {OTHER_ENCODING}")
        if (encoding := match.encoding) == "cp1252":
            warn_rank0(f"{path} is not Unicode, so it is read as Windows-1252. {OTHER_ENCODING}")
    return opener(path, "rt", encoding="utf-8-sig" if lookup(encoding).name == "utf-8" else encoding)


def warn_rank0(message: str) -> None:
    """Tells the user something, once for the whole job."""
    if os.environ.get("RANK", "0") == "0":
        logging.getLogger("shardline").warning(message)


def short_repr(value: Any, limit: int = 80) -> str:
    shown = repr(value)
    return shown if len(shown) <= limit else f"{shown[: limit // 2]}...{shown[3 - limit // 2 :]}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def escape_control_codes(text: str) -> str:
    """For a terminal, which would obey the control codes in a user's text."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: f"\\x{ord(code[0]):02x}", text)
