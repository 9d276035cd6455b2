"""Finds a column in a row, whatever the case and spacing of its name, and decodes cells that hold JSON."""

import ast
import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

from shardline.data.rows import MAX_DEPTH, is_deeper_than, normalize_name
from shardline.errors import UserError

ABSENT: Any = object()  # a column that does not exist, as opposed to one that holds None


def get_column(row: Any, key: str) -> Any:
    """Returns a column's value, or ABSENT. Dots in the key reach into nested columns."""
    if not isinstance(row, dict):
        return ABSENT
    if key in row:
        return row[key]
    name, inner_key = _match_column(tuple(row), key)
    if name is None:
        return ABSENT
    if inner_key:
        return get_column(decode_cell(row[name]), inner_key)
    return row[name]


@lru_cache(maxsize=1024)
def _match_column(names: tuple[str, ...], key: str) -> tuple[str | None, str]:
    """Returns the column that a key means, and the part of the key that reaches into that column."""
    head, _, tail = key.partition(".")
    for outer_key, inner_key in ((key, ""), (head, tail)):
        if outer_key in names:
            return outer_key, inner_key
        matches = [name for name in names if normalize_name(name) == normalize_name(outer_key)]
        if len(matches) > 1:
            raise UserError(f"{outer_key!r} could mean the column {matches[0]!r} or {matches[1]!r}.")
        if matches:
            return matches[0], inner_key
    return None, ""


def decode_cell(cell: Any) -> Any:
    """Decodes a list or a mapping that a table holds as text: JSON, or Python's syntax if pandas wrote it."""
    if not isinstance(cell, str) or not cell.startswith(("[", "{")):
        return cell
    for decode in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = decode(cell)
            if is_deeper_than(value, MAX_DEPTH):
                raise UserError(f"a cell is nested more than {MAX_DEPTH} deep.")
            return value
    return cell
