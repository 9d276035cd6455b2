"""Recognises the keys of verl's SFT trainer, and renames them to the keys that verl.yaml translates.

That trainer has the PPO trainer's settings under shorter names: its `optim.lr` is the other's
`actor_rollout_ref.actor.optim.lr`. Settings that only the SFT trainer has get the prefix `sft.`.
"""

import re
from typing import NamedTuple

from shardline.compat.verl_config.table import TABLE, VERL_DEFAULT
from shardline.config.fields import is_native
from shardline.config.syntax import Setting, infer_types
from shardline.config.yaml_document import Unquoted


class RenamedSettings(NamedTuple):
    settings: list[Setting]
    written_as: dict[str, str]  # For messages: the key that the user wrote, by its new name.


def rename_sft_settings(settings: list[Setting]) -> RenamedSettings:
    """Renames settings that are meant for verl's SFT trainer, and adds that trainer's defaults.

    Any other settings are returned as they are.
    """
    keys = {setting.key for setting in settings}
    if not _is_for_sft_trainer(settings, keys):
        return RenamedSettings(settings, {})

    given = [setting._replace(key=_renamed(setting.key)) for setting in settings]
    written_as = {_renamed(key): key for key in keys}
    defaults = [Setting("train.method", Unquoted("sft"), "verl's SFT keys")]
    # Our key data.train shows that verl's keys only override a shardline config, which keeps our defaults.
    if "data.train" not in keys:
        for key, value in TABLE["sft defaults"].items():
            if _renamed(key) not in written_as:
                written_as[_renamed(key)] = key
                defaults.append(Setting(_renamed(key), Unquoted(value), VERL_DEFAULT))
    return RenamedSettings(defaults + given, written_as)


def _is_for_sft_trainer(settings: list[Setting], keys: set[str]) -> bool:
    if any(key.startswith("actor_rollout_ref.") for key in keys):
        return False
    has_verl_files = "data.train_files" in keys
    # A key such as optim.lr may also be a slip in an RL run, so by itself it does not choose the method.
    has_sft_keys = any(re.match(TABLE["sft only"], key) for key in keys)
    methods = [infer_types(setting.value) for setting in settings if setting.key == "train.method"]
    if methods:
        return methods[-1] == "sft" and (has_verl_files or has_sft_keys)
    return has_verl_files and has_sft_keys and "data.train" not in keys


def _renamed(key: str) -> str:
    if is_native(key):
        return key
    for pattern, replacement in TABLE["sft spellings"].items():
        if re.match(pattern, key):
            return re.sub(pattern, replacement, key)
    return key
