"""Reads and writes files that hold one JSON object per line. A crash may leave the last line incomplete."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Line = dict[str, Any]

# JSON allows these characters unescaped, but `str.splitlines` treats them as line breaks.
UNICODE_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")
MAX_DEPTH = 64  # Applies only to records that `json.dumps` rejects.


def store_lines(path: Path, mode: str, records: list[Line]) -> None:
    """Writes the records, whatever values they hold, and returns once they are on disk."""
    # `backslashreplace` writes a lone surrogate as `\ud800`, which is also its escape in JSON.
    with open(path, mode, encoding="utf-8", errors="backslashreplace") as file:
        for record in records:
            file.write(_encode(record) + "\n")
        file.flush()
        os.fsync(file.fileno())


def store_record(path: Path, record: Line) -> None:
    """Writes one record as an indented JSON file."""
    text = json.dumps(_to_json(record), indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def _encode(record: Line) -> str:
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except Exception:  # The record may hold a user's objects, whose methods can raise anything.
        text = json.dumps(_to_json(record), ensure_ascii=False, allow_nan=False)
    return UNICODE_LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _to_json(value: Any, ancestors: tuple[int, ...] = ()) -> Any:
    """Returns the closest value that JSON can hold. `ancestors` are the ids of the enclosing containers."""
    if id(value) in ancestors:
        return "<circular reference>"
    if len(ancestors) > MAX_DEPTH:
        return "<nested too deeply>"
    try:
        return _convert(value, (*ancestors, id(value)))
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _convert(value: Any, ancestors: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int):
        json.dumps(value)  # This raises if the integer has more digits than Python will print.
        return value
    if isinstance(value, Mapping):
        return {str(_to_json(key, ancestors)): _to_json(item, ancestors) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_to_json(item, ancestors) for item in value]
    if hasattr(value, "tolist"):  # Tensors, and NumPy's arrays and scalars.
        return _to_json(value.tolist(), ancestors)
    return repr(value)


def read_lines(path: Path) -> list[Line]:
    """Returns the file's records, and skips damaged lines."""
    with open(path, "rb") as file:
        records = [parse_line(line) for line in file]
    return [record for record in records if record]


def parse_line(line: bytes) -> Line | None:
    """Returns the line's record, or None if the line is not a complete JSON object."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def evenly_spaced(items: list[Any], count: int = 5) -> list[Any]:
    """Returns up to `count` items: the first, the last, and others at equal distances between them."""
    last_index = len(items) - 1
    chosen_indices = {round(number * last_index / (count - 1)) for number in range(count)}
    return [item for index, item in enumerate(items) if index in chosen_indices]
