"""Reads config files and `key.path=value` overrides into settings whose values are not typed yet."""

import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardline.config.yaml_document import QuotingError, Unquoted, YamlDocument
from shardline.errors import UserError
from shardline.text import open_text, short_repr

MAX_FILE_BYTES = 1 << 20
COMMAND_LINE = "Command line"  # the origin of an override
NULL_WORDS = ("", "~", "null", "Null", "NULL", "None")
INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}(?<!_)", re.ASCII)
REAL = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
QUOTES = "\"'"
FILES_READ: set[Path] = set()  # The config files of this process, which --restart must not move.


class Setting(NamedTuple):
    """One value that the user gave."""

    key: str  # dotted, such as "actor.lr"
    value: Any
    origin: str  # where it was given, for messages


def infer_types(value: Any) -> Any:
    """Turns a value that has no declared type into plain Python: `Unquoted("1")` becomes 1."""
    if isinstance(value, Mapping):
        return {str(key): infer_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [infer_types(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value in NULL_WORDS:
        return None
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if INTEGER.fullmatch(value):
        return int(value.replace("_", ""))
    if REAL.fullmatch(value):
        return float(value.replace("_", ""))
    return str(value)


def parse_inline(value: Any, openers: str = "[{" + QUOTES) -> Any:
    """Parses an override such as `[1, 2]`, `{a: 1}` or `'text'`, if it starts with one of `openers`.

    Any other value is returned as it is, and so is one that only looks like YAML.
    """
    if not isinstance(value, Unquoted):
        return value
    if not (value.startswith(tuple(openers)) and value.endswith(tuple("]}" + QUOTES))):
        return value
    try:
        return YamlDocument(value, COMMAND_LINE).parse()
    except QuotingError:
        raise
    except UserError:
        return value


def flatten(tree: Mapping[str, Any], whole: Container[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted keys and the values of a nested mapping. Keys in `whole` are not expanded."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in whole:
            yield from flatten(value, whole, f"{key}.")
        else:
            yield key, value


def read_override(argument: str) -> Setting:
    key, equals, value = argument.partition("=")
    key = key.strip().lstrip("+")  # Hydra marks a new key with a plus.
    if not equals and argument.endswith((".yaml", ".yml")):
        raise UserError(f"To read a config file, write --config {argument}.")
    if not equals or not key:
        raise UserError(
            f"Cannot read {short_repr(argument)}: write key.path=value, with no spaces around the =."
        )
    return Setting(key, Unquoted(value), COMMAND_LINE)


def read_file(path: Path, whole: Container[str]) -> list[Setting]:
    """Returns the settings in a YAML file. The value of a key in `whole` stays one mapping."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is too large for a config: the limit is {MAX_FILE_BYTES:,} bytes.")
        with open_text(path) as file:
            text = file.read()
    except (OSError, EOFError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None

    FILES_READ.add(path.absolute())
    document = YamlDocument(text, str(path))
    tree = document.parse() or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold `key: value` lines, but it holds {short_repr(tree)}.")
    settings: dict[str, Setting] = {}
    for key, value in flatten(tree, whole):
        if key in settings and settings[key].value != value:  # once dotted and once nested
            raise UserError(f"{document.locate(key)}: {key} is given twice. Keep one.")
        settings[key] = Setting(key, value, document.locate(key))
    return list(settings.values())
