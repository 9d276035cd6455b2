"""Lists the schema's settings by their dotted keys, and converts a user's value to a setting's type."""

import math
import numbers
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from shardline.config.schema import Config
from shardline.config.syntax import NULL_WORDS, QUOTES, infer_types, parse_inline
from shardline.config.yaml_document import Unquoted

BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}


@dataclass(frozen=True)
class Field:
    """One setting of the schema. The bounds apply to a number, or to each number in a list."""

    annotation: Any  # the declared type, such as `int | Literal["auto"]`
    default: Any
    meaning: str
    minimum: float | None  # inclusive
    above: float | None  # an exclusive minimum
    maximum: float | None  # inclusive

    @property
    def takes_mapping(self) -> bool:
        return _has_mapping([self.annotation, *get_args(self.annotation)])

    def describe(self) -> str:
        """Returns the valid values in words, such as "a number (at least 0), or null"."""
        return self._describe(self.annotation)

    def convert(self, value: Any) -> Any:
        """Returns the value as this setting's type. Raises ValueError if the value is not valid."""
        return self._convert(value, self.annotation)

    def _describe(self, annotation: Any) -> str:
        origin = get_origin(annotation)
        arguments = get_args(annotation)
        if origin in (Union, UnionType):
            return ", or ".join(map(self._describe, arguments))
        if origin is Literal:
            *others, last = arguments
            return f"{', '.join(others)} or {last}" if others else last
        if origin is tuple:
            return f"a list, each {self._describe(arguments[0])}"
        if origin is dict:
            return "a mapping"
        bounds = {"at least": self.minimum, "above": self.above, "at most": self.maximum}
        limits = [f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None]
        if limits and annotation in (int, float):
            return f"{TYPE_NAMES[annotation]} ({', '.join(limits)})"
        return TYPE_NAMES[annotation]

    def _convert(self, value: Any, annotation: Any) -> Any:
        origin = get_origin(annotation)
        arguments = get_args(annotation)
        if origin in (Union, UnionType):
            return self._to_one_of(value, arguments)
        if origin is tuple:
            item_type = arguments[0]
            return tuple(self._convert(item, item_type) for item in _to_list(value, item_type))
        if origin is dict:
            return _to_mapping(value)
        if origin is Literal:
            return _to_choice(value, {word: word for word in arguments})
        if annotation is bool:
            return _to_choice(value, BOOLEAN_WORDS)
        if annotation is str:
            return _to_text(value)
        if annotation is NoneType:  # `_to_one_of` has already returned every null.
            raise ValueError
        return self._to_number(value, annotation)

    def _to_one_of(self, value: Any, options: tuple[Any, ...]) -> Any:
        """Converts to the first type of a union that accepts the value."""
        if NoneType in options and _is_null(value):
            return None
        if _has_mapping(options) and isinstance(parse_inline(value, "{"), Mapping):
            return _to_mapping(value)
        # A list type also accepts one item, and text also accepts "[a, b]", so the order matters:
        # list types are tried first for a list, and last for any other value.
        is_list = isinstance(parse_inline(value, "["), list | tuple)
        for option in sorted(options, key=lambda option: is_list != (get_origin(option) is tuple)):
            with suppress(ValueError):
                return self._convert(value, option)
        raise ValueError

    def _to_number(self, value: Any, number_type: type) -> Any:
        number = value
        if isinstance(value, str):  # A number is accepted in quotes too.
            number = infer_types(Unquoted(parse_inline(value, QUOTES).strip()))
        if isinstance(number, bool) or not isinstance(number, numbers.Real):
            raise ValueError
        real = float(str(number))  # By way of text, a huge integer becomes infinite and does not overflow.
        if not math.isfinite(real) or not self._is_within_bounds(real):
            raise ValueError
        if number_type is int and not real.is_integer():
            raise ValueError
        return number_type(number)

    def _is_within_bounds(self, number: float) -> bool:
        if self.minimum is not None and number < self.minimum:
            return False
        if self.above is not None and number <= self.above:
            return False
        return self.maximum is None or number <= self.maximum


def _has_mapping(annotations: Any) -> bool:
    return any(get_origin(annotation) is dict for annotation in annotations)


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in NULL_WORDS)


def _to_list(value: Any, item_type: Any) -> list[Any]:
    if _is_null(value):
        return []
    value = parse_inline(value, "[")
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Unquoted) and item_type is not str:  # In text, a comma may be part of the item.
        return [Unquoted(item) for item in value.split(",")]
    return [value]


def _to_mapping(value: Any) -> dict[str, Any]:
    if _is_null(value):
        return {}
    value = parse_inline(value)
    if not isinstance(value, Mapping):
        raise ValueError
    return infer_types(value)


def _to_choice(value: Any, choices: Mapping[str, Any]) -> Any:
    word = str(parse_inline(value)).strip().lower()
    if word not in choices:
        raise ValueError
    return choices[word]


def _to_text(value: Any) -> str:
    value = parse_inline(value, QUOTES)
    if isinstance(value, str | os.PathLike) or type(value) is int:
        return str(value)
    raise ValueError


def _list_fields(section: Any, prefix: str) -> Iterator[tuple[str, Field]]:
    for declared in fields(section):
        key = prefix + declared.name
        default = getattr(section, declared.name)
        if is_dataclass(default):
            yield from _list_fields(default, f"{key}.")
        else:
            metadata = declared.metadata
            bounds = {name: metadata[name] for name in ("minimum", "above", "maximum")}
            yield key, Field(declared.type, default, metadata["meaning"], **bounds)


FIELDS = dict(_list_fields(Config(), ""))  # every setting, by its dotted key
SECTIONS = {key.rpartition(".")[0] for key in FIELDS} - {""}  # such as "actor" and "actor.lora"
# The settings that hold a mapping. Their entries can be set one by one, as in reward.kwargs.scale=2.
MAPPINGS = tuple(key for key, field in FIELDS.items() if field.takes_mapping)


def enclosing_mapping(key: str) -> str | None:
    """Returns the setting of which `key` names an entry, or None."""
    for mapping in MAPPINGS:
        if key.startswith(f"{mapping}."):
            return mapping
    return None


def is_native(key: str) -> bool:
    """Whether the key is one of shardline's, as opposed to one of verl's or an unknown one."""
    return key in FIELDS or enclosing_mapping(key) is not None
