"""Finds the settings that a run would ignore because of its other settings."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from shardline.config.fields import FIELDS
from shardline.config.schema import Config


class Unused(NamedTuple):
    """Settings that have no effect in this run, whether or not the user has changed them."""

    keys: Sequence[str]
    reason: str  # completes the sentence "... has no effect, because"


OFF_VALUES = (None, (), "", 0, "none", "constant")  # False is included, because it equals 0.
# Each switch, with the settings that have no effect while the switch has one of the values above.
DEPENDENT_KEYS = {
    "kl.coef": ["kl.target", "kl.warn", "kl.halt", "kl.reference"],
    "kl.target": ["kl.horizon"],
    "teacher.path": ["teacher.coef", "teacher.clamp", "teacher.top_k"],
    "teacher.top_k": ["teacher.min_log_prob"],
    "agent.enabled": [
        "agent.concurrency",
        "agent.max_calls",
        "agent.max_turns",
        "agent.max_tokens",
        "agent.timeout",
        "agent.max_output_tokens",
        "agent.on_error",
        "agent.failure_score",
        "agent.max_failures",
        "agent.episodes_per_process",
    ],
    "actor.lora.enabled": ["actor.lora.alpha", "actor.lora.targets", "actor.lora.exclude"],
    "critic.lora.enabled": ["critic.lora.alpha", "critic.lora.targets", "critic.lora.exclude"],
    "actor.schedule": ["actor.min_lr_ratio"],
    "critic.schedule": ["critic.min_lr_ratio"],
    "data.validation": ["output.validate_every"],
    "data.template": ["data.template_args"],
    "reward.model": ["reward.label"],
    "reward.overlong_tokens": ["reward.overlong_penalty"],
    "output.profile_steps": ["output.profile_ranks"],
    "algorithm.filter_groups": ["algorithm.filter_rounds", "algorithm.filter_prompts"],
    "algorithm.importance": ["algorithm.importance_cap", "algorithm.importance_normalize"],
    "rollout.validation.temperature": ["rollout.validation.top_p", "rollout.validation.top_k"],
}
# The arguments `tools`, `environment` and `validation` turn these on.
SCRIPT_SWITCHES = ("agent.enabled", "data.validation")
# These switches are properties of the schema, so a message cannot name them as settings.
REASONS_FOR_PROPERTIES = {
    "agent.enabled": "the run has no tools, environment or agent",
    "actor.lora.enabled": "actor.lora.rank is 0",
    "critic.lora.enabled": "critic.lora.rank is 0",
}

CLIPPED_LOSSES = ("ppo", "gspo", "cispo", "dppo_tv", "dppo_kl", "geo_mean", "clip_cov")
# For each setting that chooses an algorithm or an engine: other settings, and the choices that read them.
READERS: dict[str, dict[str, tuple[str, ...]]] = {
    "algorithm.advantage": {
        "algorithm.gamma": ("gae", "reinforce_plus_plus"),
        "algorithm.lam": ("gae",),
        "algorithm.divide_by_std": ("grpo", "gdpo"),
        "algorithm.gdpo_keys": ("gdpo",),
        "algorithm.gdpo_weights": ("gdpo",),
    },
    "algorithm.loss": {
        "algorithm.dual_clip": ("ppo", "dppo_tv", "dppo_kl"),
        "algorithm.cov_ratio": ("kl_cov", "clip_cov"),
        "algorithm.kl_cov_coef": ("kl_cov",),
        "algorithm.clip_cov_min": ("clip_cov",),
        "algorithm.clip_cov_max": ("clip_cov",),
        "algorithm.clip_low": CLIPPED_LOSSES,
        "algorithm.clip_high": CLIPPED_LOSSES,
        "algorithm.clip_final": CLIPPED_LOSSES,
        "algorithm.sapo_tau": ("sapo",),
    },
    "algorithm.importance": {"algorithm.importance_floor": ("token_mask", "sequence_mask", "geometric_mask")},
    "algorithm.aggregation": {"algorithm.loss_scale": ("seq-mean-token-sum-norm",)},
    "dpo.loss": {"dpo.label_smoothing": ("robust",)},
    "rollout.engine": {
        "rollout.sglang": ("sglang", "auto"),
        "rollout.sglang_process": ("sglang", "auto"),
        "rollout.vllm": ("vllm", "auto"),
    },
}


def switched_off(config: Config, script_may_add: bool = False) -> Iterator[Unused]:
    """Yields the settings of the features that are off.

    With `script_may_add`, it leaves out the features that an argument of `shardline.train` can still turn on.
    """
    for switch, keys in DEPENDENT_KEYS.items():
        value = attrgetter(switch)(config)
        if value not in OFF_VALUES or (script_may_add and switch in SCRIPT_SWITCHES):
            continue
        if switch == "algorithm.importance" and (config.rollout.carry_over or config.rollout.lag):
            # The cap still applies to tokens that older weights have sampled.
            keys = ["algorithm.importance_normalize"]
        yield Unused(keys, _describe_switch(switch, value))
    if config.agent.enabled and config.agent.on_error == "stop":
        yield Unused(["agent.max_failures"], "agent.on_error is stop")
    for role in ("actor", "critic"):
        if getattr(config, role).warmup:
            yield Unused([f"{role}.warmup_ratio"], f"{role}.warmup is set")


def _describe_switch(switch: str, value: Any) -> str:
    if switch in REASONS_FOR_PROPERTIES:
        return REASONS_FOR_PROPERTIES[switch]
    if value == 0:
        return f"{switch} is 0"
    return f"{switch} is {value or 'not set'}"


def of_other_algorithms(config: Config) -> Iterator[Unused]:
    """Yields the settings that only another algorithm or engine would read."""
    for choice_key, readers_by_key in READERS.items():
        choice = attrgetter(choice_key)(config)
        if ":" not in choice:  # A user's own function may read any setting.
            keys = [key for key, readers in readers_by_key.items() if choice not in readers]
            yield Unused(keys, f"{choice_key} is {choice}")
    if not config.uses_critic:
        keys = [key for key in FIELDS if key.startswith("critic.")]
        keys += ["algorithm.value_clip", "algorithm.critic_warmup"]
        yield Unused(keys, f"algorithm.advantage is {config.algorithm.advantage}")
    if config.updates_per_step == 1:
        yield Unused(["kl.early_stop"], "a step has only one update")
    if not config.uses_reference:
        yield Unused(["kl.placement", "kl.estimator"], "kl.coef is 0")
