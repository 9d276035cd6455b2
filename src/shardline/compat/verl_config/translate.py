"""Translates verl's settings into shardline's, by the table in verl.yaml. Nothing else knows verl's keys.

Every verl key is mapped, reported as ignored, or refused. For example, `data.train_batch_size=512` becomes
`train.prompts_per_step=512`, and `trainer.nnodes=2` is ignored. A key that the table lacks is refused.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from shardline.compat.verl_config import asynchronous, rules
from shardline.compat.verl_config.sft import rename_sft_settings
from shardline.compat.verl_config.table import (
    FEATURE_IS_OFF,
    MAPPED,
    TABLE,
    VERL_DEFAULT,
    Ignored,
    VerlSettings,
    full_name,
    table_name,
)
from shardline.config.fields import FIELDS, MAPPINGS, SECTIONS, is_native
from shardline.config.syntax import COMMAND_LINE, Setting, flatten, infer_types, parse_inline
from shardline.config.yaml_document import Unquoted
from shardline.errors import UserError
from shardline.text import did_you_mean, short_repr, warn_rank0

HYDRA_MISSING = "???"  # Hydra's placeholder for a value that has to be set elsewhere
VERL_ONLY_SECTIONS = ("trainer.", "reward_model.", "custom_reward_function.", "ppo.", "async_training.")


def translate(settings: list[Setting]) -> list[Setting]:
    """Replaces each of verl's settings with shardline's, and keeps the order, so that later ones win."""
    settings, written_as = rename_sft_settings(list(_split_mappings(settings)))
    verl = VerlSettings({table_name(key): value for key, value, _ in settings if _is_verl_key(key)})
    gave_only_kl_coef = "algorithm.kl_ctrl.kl_coef" in verl and "algorithm.use_kl_in_reward" not in verl
    if _uses_verl_defaults(settings, verl):
        settings = _add_defaults(verl) + settings

    translated = _translate_all(settings, verl, written_as)
    if gave_only_kl_coef and verl.get("algorithm.kl_ctrl.kl_coef") and verl.get("actor.use_kl_loss") is False:
        warn_rank0(
            "This run trains without a KL penalty: as in today's verl, algorithm.kl_ctrl.kl_coef alone does "
            "not turn it on. To get it back, add algorithm.use_kl_in_reward=true."
        )
    return translated


def _split_mappings(settings: list[Setting]) -> Iterator[Setting]:
    """Splits a value that holds several of verl's keys, such as mixed_precision={param_dtype: bf16}."""
    for setting in settings:
        tree = parse_inline(setting.value, "{")
        # algorithm.filter_groups is one setting in shardline, and a section in verl.
        may_be_section = setting.key == "algorithm.filter_groups" or not is_native(setting.key)
        if isinstance(tree, dict) and may_be_section:
            for key, value in flatten(tree, FIELDS, f"{setting.key}."):
                yield Setting(key, value, setting.origin)
        else:
            yield setting


def _uses_verl_defaults(settings: list[Setting], verl: VerlSettings) -> bool:
    """verl's defaults apply if the model is named in verl's way, unless a recipe of ours names one too."""
    has_recipe = any(setting.key == "model.path" and setting.origin != COMMAND_LINE for setting in settings)
    # In `verl`, "model.path" is the table's name for actor_rollout_ref.model.path.
    return "model.path" in verl and not has_recipe


def _add_defaults(verl: VerlSettings) -> list[Setting]:
    """Stores verl's defaults in `verl` for the keys that the user did not set, and returns them."""
    values = {key: entry["default"] for key, entry in MAPPED.items() if "default" in entry}
    if asynchronous.trainer_mode(verl) in (asynchronous.ONE_STEP_OFF, asynchronous.FULLY_ASYNC):
        values |= TABLE["experimental defaults"]
    defaults = []
    for key, value in values.items():
        if key not in verl:
            verl.raw[key] = Unquoted(value)
            defaults.append(Setting(full_name(key), verl.raw[key], VERL_DEFAULT))
    return defaults


def _translate_all(
    settings: list[Setting], verl: VerlSettings, written_as: Mapping[str, str]
) -> list[Setting]:
    translated = []
    ignored_keys = defaultdict(list)  # by reason
    problems = []
    for setting in settings:
        written_key = written_as.get(setting.key, setting.key)
        try:
            translated += _translate_setting(setting, verl, written_key)
        except Ignored as reason:
            if setting.origin != VERL_DEFAULT:
                ignored_keys[str(reason)].append(written_key)
        except UserError as problem:
            value = short_repr(infer_types(setting.value))
            problems.append(f"{setting.origin}: cannot use {written_key}={value}: {problem}")
    if problems:
        raise UserError("\n".join(problems))
    for explanation, keys in ignored_keys.items():
        warn_rank0(f"Ignored, because {explanation}: {', '.join(keys)}")
    return translated


def _translate_setting(setting: Setting, verl: VerlSettings, written_key: str) -> list[Setting]:
    if setting.origin != VERL_DEFAULT and not _is_verl_key(setting.key):
        return [setting]
    key = table_name(setting.key)
    # `verl.raw` holds the last value that was given for each key.
    is_overridden = verl.raw[key] is not setting.value
    if is_overridden or setting.value == HYDRA_MISSING:
        return []
    origin = f"{setting.origin}, {written_key}"
    return [Setting(native_key, value, origin) for native_key, value in _native_values(key, verl).items()]


def _native_values(key: str, verl: VerlSettings) -> dict[str, Any]:
    """Returns shardline's keys and values for one of verl's keys. Raises `Ignored` or `UserError` if none."""
    mapped_entry = _find_entry(key)
    if mapped_entry is not None:
        return _apply_entry(key, mapped_entry, verl)

    mapping = _enclosing_mapping(key)
    if mapping:
        native_key = MAPPED[mapping]["to"] + key.removeprefix(mapping)
        if verl.get(key) is None and native_key.startswith("rollout."):  # It leaves the engine's default.
            return {}
        return {native_key: verl.interpolated(key)}

    for feature, entry in TABLE["unsupported"].items():
        if _matches(key, entry["keys"]):
            if not _is_off(verl.get(key), entry):
                raise UserError(f"{feature} is not supported.")
            raise Ignored(FEATURE_IS_OFF)
    for reason, patterns in TABLE["ignored"].items():
        if _matches(key, patterns):
            raise Ignored(reason)
    hint = did_you_mean(full_name(key), map(full_name, MAPPED))
    raise UserError(f"the key is unknown, and ignoring it could change the training.{hint}")


def _find_entry(key: str) -> dict[str, Any] | None:
    """A `*` in a mapped key stands for one name of the user's choice."""
    if key in MAPPED:
        return MAPPED[key]
    for pattern, entry in MAPPED.items():
        if "*" in pattern and pattern.count(".") == key.count(".") and fnmatchcase(key, pattern):
            return entry
    return None


def _is_off(value: Any, entry: dict[str, Any]) -> bool:
    """Whether the value leaves an unsupported feature turned off."""
    off_values = [off if isinstance(off, list) else Unquoted(off) for off in entry.get("off", [])]
    return value is None or value in infer_types(off_values)


def _apply_entry(key: str, entry: dict[str, Any], verl: VerlSettings) -> dict[str, Any]:
    """Returns shardline's keys and values for a mapped key. The top of verl.yaml explains `entry`."""
    _check_conditions(entry.get("when", {}), verl)
    native_keys = entry.get("to", "").split()
    value = verl.get(key)
    if "rule" in entry:
        results = getattr(rules, entry["rule"])(verl, key)
        pairs = zip(native_keys, results, strict=True)
        return {native_key: result for native_key, result in pairs if result is not rules.UNCHANGED}
    if "equals" in entry and value not in (None, verl.get(entry["equals"])):
        raise UserError(f"it must equal {full_name(entry['equals'])}, because one setting serves both.")
    if "words" in entry:
        word = verl.get_choice(key)
        return dict.fromkeys(native_keys, word) if word else {}
    if "none" in entry and value in (None, 0, -1):
        return dict.fromkeys(native_keys, Unquoted(entry["none"]))
    if value is None:
        return {}
    return dict.fromkeys(native_keys, verl.interpolated(key))


def _check_conditions(conditions: dict[str, str], verl: VerlSettings) -> None:
    """Raises `Ignored` if a switch is set to another value than the required one. An unset one passes."""
    for switch, required in conditions.items():
        if switch in verl and verl.get(switch) != infer_types(Unquoted(required)):
            raise Ignored(f"{full_name(switch)} is {str(verl.get(switch)).lower()}")


def _is_verl_key(key: str) -> bool:
    if is_native(key) or key in SECTIONS:
        return False
    if table_name(key) != key or key.startswith(VERL_ONLY_SECTIONS):
        return True
    if full_name(key) != key:  # Without verl's prefix, rollout.n is a mistake in shardline's own section.
        return False
    if _find_entry(key) is not None or _enclosing_mapping(key):
        return True
    unsupported = [entry["keys"] for entry in TABLE["unsupported"].values()]
    return any(_matches(key, patterns) for patterns in [*TABLE["ignored"].values(), *unsupported])


def _enclosing_mapping(key: str) -> str | None:
    """Returns the verl key of which `key` is an entry, if that key becomes one of shardline's mappings."""
    for verl_key, entry in MAPPED.items():
        if entry.get("to") in MAPPINGS and key.startswith(f"{verl_key}."):
            return verl_key
    return None


def _matches(key: str, patterns: str) -> bool:
    """`patterns` holds shell-style patterns, separated by spaces."""
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())
