"""Translates verl's settings into ours, by the table in verl.yaml. Nothing else knows verl's keys.

Every key is mapped, reported as ignored, or refused. A key that the table lacks is refused.
"""

from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from shardline.compat.verl_config import rules
from shardline.compat.verl_config.table import MAPPED, TABLE, Ignored, Values, full_name, our_word, respell
from shardline.config.fields import FIELDS, MAPPINGS, SECTIONS, is_native
from shardline.config.syntax import COMMAND_LINE, Bare, Setting, flatten, guess, unfold
from shardline.errors import UserError
from shardline.text import did_you_mean, short_repr, warn_rank0

DEFAULT = "verl's default"


def translate(settings: list[Setting]) -> list[Setting]:
    """Puts our settings in the place of each of verl's."""
    settings = list(_opened(settings))
    verl = Values({respell(key): value for key, value, _ in settings if _is_verl(key)})
    forgot_kl = "algorithm.kl_ctrl.kl_coef" in verl and "algorithm.use_kl_in_reward" not in verl
    # A run that names its model only in verl's way has verl's defaults. Otherwise it is over a recipe.
    if "model.path" in verl and not any(s.key == "model.path" and s.origin != COMMAND_LINE for s in settings):
        defaults = {
            key: Bare(it["default"]) for key, it in MAPPED.items() if "default" in it and key not in verl
        }
        settings = [Setting(full_name(key), value, DEFAULT) for key, value in defaults.items()] + settings
        verl.update(defaults)

    ours, ignored, problems = [], defaultdict(list), []
    for key, value, origin in settings:
        try:
            if origin != DEFAULT and not _is_verl(key):
                ours.append(Setting(key, value, origin))
            elif verl[respell(key)] is value and value != "???":  # not overridden, nor Hydra's blank
                ours += [Setting(*pair, f"{origin}, {key}") for pair in _apply(respell(key), verl).items()]
        except Ignored as reason:
            if origin != DEFAULT:
                ignored[str(reason)].append(key)
        except UserError as problem:
            problems.append(f"{origin}: cannot use {key}={short_repr(guess(value))}: {problem}")
    if problems:
        raise UserError("\n".join(problems))
    for why, keys in ignored.items():
        warn_rank0(f"Ignored, because {why}: {', '.join(keys)}")
    if forgot_kl and verl("algorithm.kl_ctrl.kl_coef") and verl("actor.use_kl_loss") is False:
        warn_rank0(
            "This run trains without a KL penalty: as in today's verl, algorithm.kl_ctrl.kl_coef alone does "
            "not turn it on. To get it back, add algorithm.use_kl_in_reward=true."
        )
    return ours


def _apply(key: str, verl: Values) -> dict[str, Any]:
    if key in MAPPED:
        return _map(key, MAPPED[key], verl)
    if mapping := _mapping_of(key):
        ours = MAPPED[mapping]["to"] + key.removeprefix(mapping)
        return {} if verl(key) is None and ours.startswith("rollout.") else {ours: verl.resolve(key)}
    for feature, entry in TABLE["unsupported"].items():
        if _matches(key, entry["keys"]):
            if verl(key) not in [
                None,
                *(guess(v if isinstance(v, list) else Bare(v)) for v in entry.get("off", [])),
            ]:
                raise UserError(f"{feature} is not supported.")
            raise Ignored("they belong to features that are off")
    for reason, patterns in TABLE["ignored"].items():
        if _matches(key, patterns):
            raise Ignored(reason)
    hint = did_you_mean(full_name(key), map(full_name, MAPPED))
    raise UserError(f"the key is unknown, and could change the training.{hint}")


def _map(key: str, entry: dict[str, Any], verl: Values) -> dict[str, Any]:
    for switch, wanted in entry.get("when", {}).items():
        if switch in verl and verl(switch) != guess(Bare(wanted)):
            raise Ignored(f"{full_name(switch)} is {str(verl(switch)).lower()}")
    targets, value = entry.get("to", "").split(), verl(key)
    if "rule" in entry:
        results = getattr(rules, entry["rule"])(verl, key)
        return {target: result for target, result in zip(targets, results, strict=True) if result is not ...}
    if (twin := entry.get("equals")) and value not in (None, verl(twin)):
        raise UserError(f"it must equal {full_name(twin)}, as one setting serves both.")
    if "words" in entry:
        word = our_word(key, verl)
        return dict.fromkeys(targets, word) if word else {}
    if "none" in entry and value in (None, 0, -1):
        return dict.fromkeys(targets, Bare(entry["none"]))
    return {} if value is None else dict.fromkeys(targets, verl.resolve(key))


def _opened(settings: list[Setting]) -> Iterator[Setting]:
    """One value may hold several of verl's keys: mixed_precision={param_dtype: bf16}, or filter_groups."""
    for key, value, origin in settings:
        tree = unfold(value, "{")
        if isinstance(tree, dict) and (key == "algorithm.filter_groups" or not is_native(key)):
            yield from (Setting(*pair, origin) for pair in flatten(tree, FIELDS, f"{key}."))
        else:
            yield Setting(key, value, origin)


def _is_verl(key: str) -> bool:
    if is_native(key) or key in SECTIONS:
        return False
    if respell(key) != key or key.startswith(
        ("trainer.", "reward_model.", "custom_reward_function.", "ppo.")
    ):
        return True
    patterns = [*TABLE["ignored"].values(), *(entry["keys"] for entry in TABLE["unsupported"].values())]
    known = key in MAPPED or _mapping_of(key) or _matches(key, " ".join(patterns))
    return bool(known) and full_name(key) == key  # without its prefix, rollout.n is a slip in our section


def _mapping_of(key: str) -> str | None:
    mappings = (theirs for theirs, entry in MAPPED.items() if entry.get("to") in MAPPINGS)
    return next((mapping for mapping in mappings if key.startswith(f"{mapping}.")), None)


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())
