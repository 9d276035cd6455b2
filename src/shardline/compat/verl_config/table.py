"""Loads the table in verl.yaml, and looks up a run's verl settings by their names in that table.

A key has three forms. The user may write any of verl's spellings. `table_name` turns it into the one name
that the table uses, such as `actor.optim.lr`. `full_name` gives the form for messages,
`actor_rollout_ref.actor.optim.lr`.
"""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from shardline.config.syntax import QUOTES, infer_types, parse_inline
from shardline.config.yaml_document import Unquoted
from shardline.errors import UserError

# The base loader leaves every value as text. The top of verl.yaml explains the fields of an entry.
TABLE = yaml.load(Path(__file__).with_name("verl.yaml").read_text(), yaml.CBaseLoader)
MAPPED: dict[str, Any] = {
    key: {"to": entry} if isinstance(entry, str) else entry for key, entry in TABLE["mapped"].items()
}

# OmegaConf's ${key}, ${oc.select:key,default} and ${oc.env:NAME}
INTERPOLATION = re.compile(
    r"\$\{(?P<resolver>oc\.select:|oc\.env:)?(?P<name>[\w.]+)(?:,(?P<default>[^}]*))?\}"
)
MAX_INTERPOLATION_DEPTH = 4  # This also ends a value that refers to itself.
VERL_DEFAULT = "verl's default"  # the origin of a setting that the user did not give
FEATURE_IS_OFF = "they belong to features that are off"


class Ignored(Exception):
    """Raised for a key that has no effect. The message completes "Ignored, because"."""


class VerlSettings:
    """All of a run's verl settings, by their names in the table."""

    def __init__(self, raw: dict[str, Any]) -> None:
        self.raw = raw  # the values as the user wrote them

    def __contains__(self, key: str) -> bool:
        return key in self.raw

    def get(self, key: str, default: Any = None) -> Any:
        """Returns a value as plain Python, or `default` if the key is not set."""
        if key not in self:
            return default
        return infer_types(parse_inline(self.interpolated(key)))

    def get_bool(self, key: str) -> bool:
        value = self.get(key, False)
        if type(value) is not bool:
            raise UserError(f"{full_name(key)} must be true or false.")
        return value

    def get_int(self, key: str) -> int:
        value = self.get(key, 0)
        if type(value) is not int:
            raise UserError(f"{full_name(key)} must be a whole number.")
        return value

    def get_choice(self, key: str) -> Unquoted:
        """Returns shardline's word for the value of a key whose entry has `words`."""
        words = MAPPED[key]["words"]
        verl_word = str(self.get(key)).lower()
        if verl_word not in words:
            raise UserError(f"the supported values are {', '.join(words)}.")
        return Unquoted(words[verl_word])

    def interpolated(self, key: str, depth: int = 0) -> Any:
        """Returns the value as it was written, but with OmegaConf's interpolations filled in."""
        value = self.raw[key]
        if not isinstance(value, str) or "${" not in value:
            return value
        return Unquoted(INTERPOLATION.sub(lambda match: self._substitute(match, key, depth), value))

    def _substitute(self, match: re.Match[str], key: str, depth: int) -> str:
        name = match["name"]
        is_relative = name.startswith(".")
        name = key.rpartition(".")[0] + name if is_relative else table_name(name)
        if match["resolver"] == "oc.env:" and name in os.environ:
            return os.environ[name]
        if name in self and depth < MAX_INTERPOLATION_DEPTH:
            return str(parse_inline(self.interpolated(name, depth + 1), QUOTES))
        if match["default"] is None:
            raise UserError(f"{match[0]} has no value. Set it, or write the value in its place.")
        return match["default"]


def table_name(key: str) -> str:
    """Returns the table's name for any of verl's spellings of a key."""
    for pattern, replacement in TABLE["spellings"].items():
        key = re.sub(pattern, replacement, key)
    return key


def full_name(key: str) -> str:
    if key.startswith(("actor.", "rollout.", "ref.", "model.")):
        return f"actor_rollout_ref.{key}"
    return key
