"""Keeps the settings of one training method from acting on another.

A config that was written for RL can be reused with `train.method=sft`. Its settings for sampling, rewards
and the critic are then put back to their defaults, so that no other code has to know that they do not apply.
"""

from collections.abc import Mapping
from typing import Any

from shardline.config.fields import FIELDS
from shardline.text import warn_rank0

# An entry that ends in a dot stands for a whole section.
RL_SETTINGS = (
    "rollout.",
    "reward.",
    "agent.",
    "algorithm.",
    "kl.",
    "teacher.",
    "critic.",
    "data.max_prompt_tokens",
    "data.answer_key",
    "output.samples",
)
SUPERVISED_SETTINGS = ("dpo.", "data.max_tokens", "data.min_score")
# Of the two lists above, each method reads only these. A setting that is in neither list is never ignored.
SETTINGS_BY_METHOD = {
    "rl": RL_SETTINGS,
    "sft": (
        "data.max_tokens",
        "data.answer_key",
        "data.min_score",
        "algorithm.aggregation",
        "algorithm.loss_scale",
    ),
    "dpo": ("data.max_tokens", "dpo.", "kl.reference"),
    "reward_model": ("data.max_tokens",),
}
# What the warning about an ignored setting suggests in its place.
ADVICE = {
    "algorithm.epochs": "train.data_passes sets the number of passes over the data.",
    "data.max_prompt_tokens": "data.max_tokens limits the length of a row.",
    "data.max_tokens": "data.max_prompt_tokens and rollout.max_new_tokens limit the lengths in RL.",
    "kl.coef": "dpo.beta sets how close the model stays to the reference.",
}


def without_other_methods_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that `train.method` reads, and warns of any other that the user has changed."""
    method = values.get("train.method", "rl")
    ignored = [
        key
        for key in values
        if _is_in(key, RL_SETTINGS + SUPERVISED_SETTINGS) and not _is_in(key, SETTINGS_BY_METHOD[method])
    ]
    changed = [key for key in ignored if values[key] != FIELDS[key].default and not _is_harmless(key, method)]
    if changed:
        verb = "has" if len(changed) == 1 else "have"
        advice = "".join(f" {ADVICE[key]}" for key in changed if key in ADVICE)
        warn_rank0(f"{', '.join(changed)} {verb} no effect, because train.method is {method}.{advice}")
    return {key: value for key, value in values.items() if key not in ignored}


def _is_harmless(key: str, method: str) -> bool:
    """Whether the key is about a model or an engine that the method lacks, so that it needs no warning."""
    if key == "kl.coef":
        return method != "dpo"  # DPO has a reference, so a user could expect this key to act on it.
    return key in ("algorithm.advantage", "rollout.engine")


def _is_in(key: str, entries: tuple[str, ...]) -> bool:
    return any(key.startswith(entry) if entry.endswith(".") else key == entry for entry in entries)
