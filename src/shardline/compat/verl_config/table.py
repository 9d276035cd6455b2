"""The table in verl.yaml, and a run's verl settings under the names that it has for them."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from shardline.config.syntax import Bare, guess, unfold
from shardline.errors import UserError

TABLE = yaml.load(Path(__file__).with_name("verl.yaml").read_text(), yaml.CBaseLoader)  # all values stay text
MAPPED: dict[str, Any] = {
    key: {"to": entry} if isinstance(entry, str) else entry for key, entry in TABLE["mapped"].items()
}


class Ignored(Exception):
    """Says why a key does nothing here."""


class Values(dict[str, Any]):
    """All of a run's verl settings, by their names in the table. Calling it gives one as plain Python."""

    def __call__(self, key: str, default: Any = None) -> Any:
        return guess(unfold(self.resolve(key))) if key in self else default

    def resolve(self, key: str, depth: int = 0) -> Any:
        """The value, with OmegaConf's ${key}, ${oc.select:key,default} and ${oc.env:NAME} filled in."""

        def fill(match: re.Match[str]) -> str:
            kind, name, default = match.groups()
            name = key.rpartition(".")[0] + name if name.startswith(".") else respell(name)
            if kind == "oc.env:" and name in os.environ:
                return os.environ[name]
            if name in self and depth < 4:
                return str(unfold(self.resolve(name, depth + 1), "\"'"))
            if default is None:
                raise UserError(f"nothing is known of {match[0]}.")
            return default

        value = self[key]
        if not isinstance(value, str) or "${" not in value:
            return value
        return Bare(re.sub(r"\$\{(oc\.select:|oc\.env:)?([\w.]+)(?:,([^}]*))?\}", fill, value))

    def checked(self, key: str, kind: type) -> Any:
        if type(value := self(key, kind())) is not kind:
            raise UserError(
                f"{full_name(key)} must be {'true or false' if kind is bool else 'a whole number'}."
            )
        return value


def our_word(key: str, verl: Values) -> Bare:
    words = MAPPED[key]["words"]
    if (word := words.get(str(verl(key)).lower())) is None:
        raise UserError(f"the supported values are {', '.join(words)}.")
    return Bare(word)


def respell(key: str) -> str:
    for pattern, replacement in TABLE["spellings"].items():
        key = re.sub(pattern, replacement, key)
    return key


def full_name(key: str) -> str:
    return f"actor_rollout_ref.{key}" if key.startswith(("actor.", "rollout.", "ref.", "model.")) else key
