"""Removes the nulls that Arrow adds to messages and tool schemas, and keeps those that a user wrote.

A column of parquet, Arrow or the datasets library has one type. Two calls with the arguments {"x": 1} and
{"y": 2} therefore come back as {"x": 1, "y": None} and {"x": None, "y": 2}, and a chat template would write
those nulls into the prompt. Such data is called padded here. In padded data, a null that the user wrote
cannot be told from padding; JSON text, even in a parquet cell, keeps the difference.
"""

from enum import Enum, auto
from typing import Any

from shardline.rendering.types import Message

VALUE_KEYWORDS = ("default", "const", "enum", "examples")  # JSON Schema's keywords that hold plain values


class NullRule(Enum):
    """Which nulls are removed from a tool's schema."""

    EVERYWHERE = auto()  # All of them. This is for padded data.
    EXCEPT_VALUES = auto()  # All but values like "default": null. JSON may come from padded data too.
    OUTSIDE_LISTS = auto()  # Those that no list contains. A run that began with this rule keeps it.


def without_padding(value: Any) -> Any:
    """Removes every field that holds None, at any depth. Arrow never adds items to a list."""
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    return value


def message_without_padding(message: Message) -> Message:
    """A message that only calls tools keeps its content of None, which templates expect to find."""
    return {key: without_padding(value) for key, value in message.items()}


def schema_without_nulls(schema: Any, rule: NullRule) -> Any:
    if rule is NullRule.EVERYWHERE:
        return without_padding(schema)
    if rule is NullRule.EXCEPT_VALUES:
        return _without_null_keywords(schema)
    return _without_nulls_outside_lists(schema)


def _without_null_keywords(schema: Any, keys_are_names: bool = False) -> Any:
    """Keeps a null where it is a value, as in "default": null. Elsewhere, a null means nothing in a schema.

    `keys_are_names` is true under "properties", where "default" would be the name of an argument.
    """
    if isinstance(schema, list):
        return [_without_null_keywords(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    cleaned = {}
    for key, value in schema.items():
        if key in VALUE_KEYWORDS and not keys_are_names:
            # "enum": null and "examples": null are padding, because these keywords take lists.
            if value is not None or key in ("default", "const"):
                cleaned[key] = value
        elif value is not None:
            cleaned[key] = _without_null_keywords(value, key == "properties" and not keys_are_names)
    return cleaned


def _without_nulls_outside_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls_outside_lists(item) for key, item in value.items() if item is not None}
