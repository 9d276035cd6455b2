"""Keeps what a model samples within strict JSON and valid Unicode.

Python's JSON parser accepts NaN, Infinity, 1e999, half of a surrogate pair and very deep nesting. Any of
them would fail later, in a tokenizer, a chat template or the samples file, so they are refused here.
"""

import json
import math
from typing import Any

MAX_DEPTH = 64  # levels of nested arrays and objects
_DECODER = json.JSONDecoder()


def replace_surrogates(text: str) -> str:
    """Replaces each surrogate with a question mark, because neither UTF-8 nor a tokenizer accepts one."""
    return text.encode(errors="replace").decode()


def decode_at(text: str, start: int) -> tuple[Any, int]:
    """Returns the JSON value at `start`, after any whitespace, and the index at which it ends.

    Raises ValueError unless the value is strict JSON.
    """
    while text[start : start + 1].isspace():
        start += 1
    try:
        # The slice makes the positions in an error message count from the start of the value.
        value, length = _DECODER.raw_decode(text[start:])
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep") from None
    _check(value, MAX_DEPTH)
    return value, start + length


def loads(text: str) -> Any:
    """Works like `json.loads`, but raises ValueError unless the text is strict JSON."""
    value, end = decode_at(text, 0)
    if text[end:].strip():
        raise ValueError("more text follows its end")
    return value


def _check(value: Any, levels_left: int) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("numbers must be finite")
    if isinstance(value, str) and replace_surrogates(value) != value:
        raise ValueError("a string holds half of a surrogate pair")
    if isinstance(value, dict | list):
        if not levels_left:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        children = [*value, *value.values()] if isinstance(value, dict) else value
        for child in children:
            _check(child, levels_left - 1)
