"""What the readers of all file formats share: the limits of a row, column names, and error locations."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from shardline.errors import UserError

NumberedRows = Iterator[tuple[int, Any]]  # each row with its line number, or its index in a columnar file

MAX_ROW = 16 << 20  # characters
MAX_DEPTH = 64  # levels of nested lists and mappings
COLUMNAR_SUFFIXES = (".parquet", ".arrow")
BLANK = " \t\r\n\ufeff\x1a"  # includes the byte order marks of concatenated files, and DOS's end of file
FENCE = "```"  # surrounds text that was copied from a web page or a chat


def location_prefix(path: Path) -> str:
    """Returns what stands before a row's number in messages."""
    return f"{path}, row" if path.suffix.lower() in COLUMNAR_SUFFIXES else f"{path}, line"


def location(path: Path, line: int) -> str:
    return f"{location_prefix(path)} {line}"


def normalize_name(name: str) -> str:
    """Returns the form in which column names are compared, so that case and spacing do not matter."""
    return re.sub(r"[\s_-]+", "_", str(name).strip(BLANK + "\xa0").casefold())


def bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    """Yields the lines of a file, and refuses an overlong one without reading all of it."""
    read_line = partial(file.readline, MAX_ROW + 1)
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > MAX_ROW:
            raise row_too_large(path, number)
        yield line


def is_deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return not levels or any(is_deeper_than(child, levels - 1) for child in children)


def row_too_large(path: Path, line: int) -> UserError:
    return UserError(f"{location(path, line)}: the row is over the limit of {MAX_ROW:,} characters.")


def row_too_deep(path: Path, line: int) -> UserError:
    return UserError(f"{location(path, line)}: the row is nested more than {MAX_DEPTH} deep.")
