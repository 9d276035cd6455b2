"""Reads rows from JSON and JSON Lines files, including those that people have edited or pasted together."""

import json
import re
from collections.abc import Generator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from shardline.data.rows import (
    BLANK,
    FENCE,
    MAX_DEPTH,
    MAX_ROW,
    NumberedRows,
    bounded_lines,
    is_deeper_than,
    location,
    normalize_name,
    row_too_deep,
    row_too_large,
)
from shardline.errors import UserError
from shardline.text import short_repr

BLANKS_AND_COMMENTS = re.compile(f"(?:[{BLANK}]+|(?://|#|{FENCE}).*)*")
COMMENT_STARTS = "/#`"


def read_json_lines(file: IO[str], path: Path, key_columns: tuple[str, ...]) -> NumberedRows:
    """Reads one row per line, unless the file is a single JSON document despite its name."""
    stripped = (line.strip(BLANK) for line in bounded_lines(file, path))
    lines = (
        (number, text) for number, text in enumerate(stripped, 1) if text and text[0] not in COMMENT_STARTS
    )
    first_lines = list(islice(lines, 2))
    if len(first_lines) < 2 or _continues_on_next_line(first_lines[0][1]):
        file.seek(0)
        yield from read_json(file, path, key_columns)
        return
    for number, text in chain(first_lines, lines):
        row, end = _decode_row(text, 0, path, number)
        if text[end:].strip() not in ("", ","):
            raise UserError(f"{location(path, number)}: {short_repr(text[end:])} follows the row's end.")
        yield number, row


def _continues_on_next_line(line: str) -> bool:
    return line.endswith(("[", "{")) or (line.startswith("[") and line.endswith(","))


def read_json(file: IO[str], path: Path, key_columns: tuple[str, ...]) -> NumberedRows:
    """Reads arrays of rows, an object that holds one such array, or rows that follow one another."""
    text = file.read()
    position = _skip_blanks(text, 0)
    array_start = _find_wrapped_array(text, position, key_columns)
    if array_start is not None:
        yield from _read_values(text, array_start + 1, "]", path)
        return
    while text.startswith("[", position):
        array_end = yield from _read_values(text, position + 1, "]", path)
        position = _skip_blanks(text, array_end)
    yield from _read_values(text, position, "", path)


def _find_wrapped_array(text: str, start: int, key_columns: tuple[str, ...]) -> int | None:
    """Returns the index of the rows' array, if the file is an object like {"version": 1, "data": [rows]}."""
    if not text.startswith("{", start):
        return None
    try:
        wrapper = json.loads(text[start:])
    except (ValueError, RecursionError):
        return None

    array_keys = [key for key, value in wrapper.items() if value and isinstance(value, list)]
    row_keys = {normalize_name(column.partition(".")[0]) for column in key_columns}
    if len(array_keys) != 1 or row_keys.intersection(map(normalize_name, wrapper)):
        return None
    [key] = array_keys
    if len(wrapper) > 1 and not isinstance(wrapper[key][0], dict):  # a single row that has a list in it
        return None
    match = re.search(re.escape(json.dumps(key)) + r"\s*:\s*\[", text)
    return match.end() - 1 if match else None


def _read_values(text: str, position: int, closer: str, path: Path) -> Generator[tuple[int, Any], None, int]:
    """Yields the values up to `closer`, and returns the index after it. An empty closer is the text's end."""
    line = 1
    lines_counted_to = 0
    while True:
        position = _skip_blanks(text, position)
        line += text.count("\n", lines_counted_to, position)
        lines_counted_to = position
        if text[position : position + 1] == closer:
            return position + len(closer)
        row, position = _decode_row(text, position, path, line)
        yield line, row
        position = _skip_blanks(text, position)
        if text.startswith(",", position):
            position += 1


def _skip_blanks(text: str, position: int) -> int:
    match = BLANKS_AND_COMMENTS.match(text, position)
    return match.end() if match else position


def _object_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a key that has two different values. Python would silently keep the last."""
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise ValueError(f"the key {key!r} is given twice")
    return result


DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object_without_conflicts)


def _decode_row(text: str, start: int, path: Path, line: int) -> tuple[Any, int]:
    """Returns the value at `start`, which is on `line` of the file, and the index at which it ends."""
    try:
        row, end = DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        line += text.count("\n", start, error.pos)
        problem = error.msg.removesuffix(" at")
        found = short_repr(text[error.pos : error.pos + 30]) if error.pos < len(text) else "its end"
        raise UserError(f"{location(path, line)}: not JSON: {problem} at {found}.") from None
    except ValueError as error:
        raise UserError(f"{location(path, line)}: {error}.") from None
    except RecursionError:
        raise row_too_deep(path, line) from None
    if end - start > MAX_ROW:
        raise row_too_large(path, line)
    num_brackets = text.count("{", start, end) + text.count("[", start, end)  # cheaper than walking the row
    if num_brackets > MAX_DEPTH and is_deeper_than(row, MAX_DEPTH):
        raise row_too_deep(path, line)
    return row, end
