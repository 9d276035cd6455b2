"""Passes a row's columns to users' code, and converts what that code returns to plain text and numbers."""

import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from shardline.reward.results import MAX_SCORE
from shardline.text import short_repr

MEDIA_BLOCK_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video")


class UnreadableResult(ValueError):
    """Users' code has returned something that the policy cannot read, such as an image."""


def call_with_columns(function: Callable[..., Any], row: Mapping[str, Any], *first_arguments: Any) -> Any:
    """Calls the function with those columns of the row that it names, or with all if it takes **kwargs."""
    parameters = inspect.signature(function).parameters
    takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    columns = {name: value for name, value in row.items() if takes_kwargs or name in parameters}
    return function(*first_arguments, **columns)


def to_reward(value: Any, method_name: str) -> float:
    """Converts a finite number of any type to a float, and raises ValueError for anything else."""
    if not isinstance(value, str):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            number = float(value)
            if abs(number) <= MAX_SCORE:  # This is false for NaN.
                return number
    raise ValueError(f"The reward from {method_name} is {short_repr(value)}, not a finite number.")


def to_text(result: Any) -> str:
    """Converts a tool's result or an environment's observation to the text that the policy reads."""
    if _contains_media(result):
        raise UnreadableResult(
            f"The result holds an image or other media ({short_repr(result)}), but the policy reads only "
            "text. Return a description of it instead."
        )
    if result is None:
        return ""
    if isinstance(result, list) and result and all(map(_is_text_block, result)):
        return "".join(block["text"] for block in result)
    if isinstance(result, dict | list):
        return json.dumps(result, ensure_ascii=False, default=str)
    return str(result)


def _is_text_block(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text" and isinstance(value.get("text"), str)


def _contains_media(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(_is_media_block(item) or _contains_media(item) for item in value)
    if isinstance(value, dict):
        return any(map(_contains_media, value.values()))
    return any(base.__module__ == "PIL.Image" and base.__name__ == "Image" for base in type(value).__mro__)


def _is_media_block(value: Any) -> bool:
    """Recognizes content blocks like {"type": "image", "image": ...}, but not data that mentions images."""
    if not isinstance(value, dict):
        return False
    block_type = value.get("type")
    return isinstance(block_type, str) and block_type in MEDIA_BLOCK_TYPES and block_type in value
