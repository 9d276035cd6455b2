"""Reads what a user's reward function or agent returns, and turns it into a `Score` of plain data."""

import math
from collections.abc import Mapping
from typing import Any

from shardline.reward.interface import Score
from shardline.text import short_repr

MAX_SCORE = 1e38  # Scores are stored in float32.


def read_score(result: Any, logged: Mapping[str, Any] | None = None, nan_is_none: bool = False) -> Score:
    """Reads a number, None, or a dict with either under "score". Raises ValueError for anything else.

    The dict's other entries and those of `logged` become the extras. `logged` holds what the function passed
    to TRL's `log_extra` and `log_metric`.
    """
    fields = dict(logged or {})
    fields.update(result if isinstance(result, Mapping) else {"score": result})
    extras = {str(key): _to_plain(value) for key, value in fields.items()}
    score = extras.pop("score", None)
    if "score" in fields:
        raw_score = fields["score"]
        # Only NaN differs from itself. Unlike `math.isnan`, this test accepts any type.
        if raw_score is None or (nan_is_none and raw_score != raw_score):
            return Score(None, extras)
    if not isinstance(score, float) or abs(score) > MAX_SCORE:
        raise ValueError(
            f"It returned {short_repr(result)}, not a finite number or a dict with one under 'score'."
        )
    return Score(score, extras)


def _to_plain(value: Any) -> float | str | None:
    """Converts a finite number of any type to a float, any other number to None, and the rest to text."""
    if value is None:
        return None
    if isinstance(value, str | bytes):
        return str(value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return str(value)
    return number if math.isfinite(number) else None
