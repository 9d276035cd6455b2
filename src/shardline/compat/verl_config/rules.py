"""Translates the verl keys that need more than a table. An entry of verl.yaml names its function in `rule`.

A rule gets all of verl's settings and the key to translate. It returns one value for each key in the entry's
`to`, or `UNCHANGED` to leave that key alone. It raises `Ignored` if the key has no effect. The message of a
`UserError` is a clause that follows "cannot use key=value:".

For example, the entry for `actor.clip_ratio` has `to: algorithm.clip_low algorithm.clip_high`, so the rule
`clip_ratio` returns `[clip_low, clip_high]`.
"""

import os
from math import gcd
from pathlib import Path
from typing import Any

from shardline.compat.verl_config.table import FEATURE_IS_OFF, MAPPED, Ignored, VerlSettings
from shardline.config.syntax import QUOTES, parse_inline
from shardline.config.yaml_document import Unquoted
from shardline.errors import UserError
from shardline.text import warn_rank0

UNCHANGED: Any = object()

CORRECTION = "algorithm.rollout_correction"
DISTILLATION_LOSS = "distillation.distillation_loss"
# shardline's algorithm.importance for each supported pair of verl's rollout_rs (rejection sampling) and
# rollout_is (importance sampling). Both are looked up as text, so "None" means that rollout_is is not set.
REJECTION_MASKS = {
    ("token_k1", "token"): "token_mask",
    ("seq_sum_k1", "sequence"): "sequence_mask",
    ("seq_mean_k1", "None"): "geometric_mask",
}
DEFAULT_IS_THRESHOLD = 2.0
UNLIMITED_TURNS = 1000
TRACKERS = ("tensorboard", "wandb", "swanlab")
ALWAYS_ON_LOGGERS = ("console", "file")


# The algorithm


def kl_in_reward(verl: VerlSettings, key: str) -> list[Any]:
    in_reward = verl.get_bool(key)
    in_loss = verl.get("actor.use_kl_loss")
    if in_reward and in_loss:
        raise UserError("KL in both the reward and the loss is not supported. Turn one of them off.")
    placement = "reward" if in_reward else UNCHANGED
    coef = UNCHANGED if in_reward or in_loss else 0
    return [placement, coef]


def clip_ratio(verl: VerlSettings, key: str) -> list[Any]:
    """`clip_ratio` applies to each side that has no value of its own."""
    clip_low = verl.get(key) if verl.get(f"{key}_low") is None else UNCHANGED
    clip_high = verl.get(key) if verl.get(f"{key}_high") is None else UNCHANGED
    if clip_low is UNCHANGED and clip_high is UNCHANGED:
        raise Ignored("clip_ratio_low and clip_ratio_high take its place, as in verl")
    return [clip_low, clip_high]


def advantage(verl: VerlSettings, key: str) -> list[Any]:
    return ["none" if _only_distils(verl) else verl.get_choice(key)]


def distillation(verl: VerlSettings, key: str) -> list[Any]:
    """Returns the teacher's path, coefficient and clamp, and the advantage estimator."""
    if not verl.get_bool(key):
        raise Ignored(FEATURE_IS_OFF)
    is_k1 = verl.get(f"{DISTILLATION_LOSS}.loss_mode") in ("k1", "kl")
    if not is_k1 or not verl.get(f"{DISTILLATION_LOSS}.use_policy_gradient"):
        raise UserError(f"only {DISTILLATION_LOSS}.loss_mode=k1 with use_policy_gradient=true is supported.")
    teacher_path = verl.get("distillation.teacher_models.teacher_model.model_path")
    if not teacher_path:
        raise UserError("it needs distillation.teacher_models.teacher_model.model_path.")
    clamp = verl.get(f"{DISTILLATION_LOSS}.loss_max_clamp")
    if _only_distils(verl):
        return [teacher_path, 1.0, clamp, "none"]
    return [teacher_path, verl.get(f"{DISTILLATION_LOSS}.distillation_loss_coef", 1.0), clamp, UNCHANGED]


def _only_distils(verl: VerlSettings) -> bool:
    return verl.get("distillation.enabled") and not verl.get(f"{DISTILLATION_LOSS}.use_task_rewards", True)


def critic_enable(verl: VerlSettings, key: str) -> list[Any]:
    """Sets nothing, and only checks that the value agrees with the advantage estimator."""
    has_critic = verl.get("algorithm.adv_estimator", "gae") == "gae"
    if verl.get(key) not in (None, has_critic):
        raise UserError("a run has a critic if, and only if, algorithm.adv_estimator is gae.")
    return []


def critic_warmup(verl: VerlSettings, key: str) -> list[Any]:
    """verl names the first step in which the actor learns, and shardline counts the steps before it."""
    return [max(verl.get_int(key) - 1, 0)]


def filter_groups(verl: VerlSettings, key: str) -> list[Any]:
    metric = verl.get("algorithm.filter_groups.metric")
    if key.endswith("enable") and not verl.get_bool(key):
        return [None]
    return ["score" if metric in (None, "seq_reward", "seq_final_reward") else metric]


def sapo_tau(verl: VerlSettings, key: str) -> list[Any]:
    if verl.get("actor.policy_loss.loss_mode") != "sapo":
        raise Ignored(FEATURE_IS_OFF)
    return [[verl.get("actor.tau_pos", 1.0), verl.get("actor.tau_neg", 1.05)]]


def aggregation(verl: VerlSettings, key: str) -> list[Any]:
    if verl.get("actor.policy_loss.loss_mode") == "sapo":  # verl's SAPO ignores loss_agg_mode.
        return ["seq-mean-token-mean"]
    return [verl.get(key) or UNCHANGED]


def importance(verl: VerlSettings, key: str) -> list[Any]:
    """Returns the kind of importance correction, its floor and its cap."""
    if verl.get(f"{CORRECTION}.rollout_rs"):
        return _rejection_mask(verl)
    if verl.get(f"{CORRECTION}.bypass_mode"):
        raise Ignored("in bypass mode the policy ratio itself makes the correction")
    level = verl.get(f"{CORRECTION}.rollout_is")
    thresholds = _thresholds(verl, "rollout_is_threshold")
    if level and len(thresholds) == 2:  # Weights outside lower_upper are masked, not truncated.
        lower, upper = thresholds
        return [f"{level}_mask", Unquoted(lower), Unquoted(upper)]
    return [level or UNCHANGED, UNCHANGED, verl.get(f"{CORRECTION}.rollout_is_threshold") or UNCHANGED]


def _thresholds(verl: VerlSettings, name: str) -> list[str]:
    """Splits a threshold, `upper` or `lower_upper`, as it was written: as a number, 1_2 would be 12."""
    text = parse_inline(verl.raw.get(f"{CORRECTION}.{name}", ""), QUOTES)
    return str(text).split("_")


def _rejection_mask(verl: VerlSettings) -> list[Any]:
    """Returns the mask, floor and cap that correspond to verl's rejection sampling."""
    level = verl.get(f"{CORRECTION}.rollout_is")
    rejection = verl.get(f"{CORRECTION}.rollout_rs")
    mask = REJECTION_MASKS.get((str(rejection), str(level)))
    if not mask or verl.get(f"{CORRECTION}.bypass_mode"):
        raise UserError(
            "rollout_rs is supported as token_k1 with rollout_is=token, seq_sum_k1 with rollout_is=sequence, "
            "or seq_mean_k1 alone, and not in bypass mode."
        )

    rs_thresholds = _thresholds(verl, "rollout_rs_threshold")
    is_thresholds = _thresholds(verl, "rollout_is_threshold")
    try:
        # verl bounds the inverse of shardline's ratio, so its upper threshold gives the floor.
        upper = float(rs_thresholds[-1])
        floor = 1 / upper
        cap = 1 / float(rs_thresholds[0]) if len(rs_thresholds) > 1 else upper
        truncation = DEFAULT_IS_THRESHOLD
        if is_thresholds[0]:
            (truncation,) = map(float, is_thresholds)
    except (ValueError, ZeroDivisionError):
        raise UserError(
            "rollout_rs_threshold must be upper or lower_upper, and rollout_is_threshold must be a number."
        ) from None
    if level and truncation < cap:
        raise UserError(
            f"weights cannot be both masked and truncated. Raise rollout_is_threshold to {cap:g}."
        )
    warn_rank0(
        "Tokens that rollout_rs rejects give no gradient. Unlike in verl, they stay in the loss's divisor."
    )
    return [mask, floor, cap]


# The optimizer and LoRA


def betas(verl: VerlSettings, key: str) -> list[Any]:
    values = verl.get(key)
    if not isinstance(values, list) or len(values) != 2:
        raise UserError("it must be a list of two numbers.")
    return values


def min_lr(verl: VerlSettings, key: str) -> list[Any]:
    """verl takes the final learning rate, and shardline its ratio to the peak learning rate."""
    final_lr = verl.get(key)
    lr = verl.get("actor.optim.lr", 1e-6)
    if not (isinstance(final_lr, int | float) and isinstance(lr, int | float) and lr):
        raise UserError("it must be a number, and the learning rate must be above 0.")
    return [final_lr / lr]


def lora(verl: VerlSettings, key: str) -> list[Any]:
    """Passes on a LoRA setting, which matters only if the run creates a new adapter."""
    model = key.rpartition(".")[0]
    if verl.get(f"{model}.lora_adapter_path"):
        raise Ignored("the adapter's own settings apply")
    if not verl.get(f"{model}.lora_rank"):
        raise Ignored(FEATURE_IS_OFF)
    value = verl.get(key)
    return [UNCHANGED if value is None else value]


# Rewards and tools


def reward_function(verl: VerlSettings, key: str) -> list[Any]:
    path = verl.get(key)
    has_reward_model = verl.get("reward_model.enable")
    if path is None:
        return [None if has_reward_model else "auto"]
    if has_reward_model:
        raise UserError(
            "its scores would be added to the reward model's. If you want that, set reward.function instead."
        )
    name = verl.get("custom_reward_function.name") or "compute_score"
    return [f"{path}:{name}"]


def tools(verl: VerlSettings, key: str) -> list[Any]:
    files = _require_tool_files(verl)
    max_tokens = verl.get("data.max_response_length", UNCHANGED)  # In verl, this limits all turns together.
    return [files, max_tokens]


def with_tools(verl: VerlSettings, key: str) -> list[Any]:
    """Passes on a value that matters only in a run with tools."""
    _require_tool_files(verl)
    return [verl.get(key)]


def turns(verl: VerlSettings, key: str) -> list[Any]:
    _require_tool_files(verl)
    assistant_turns = verl.get("rollout.multi_turn.max_assistant_turns") or UNLIMITED_TURNS
    user_turns = verl.get("rollout.multi_turn.max_user_turns") or UNLIMITED_TURNS
    if not (isinstance(assistant_turns, int) and isinstance(user_turns, int)):
        raise UserError("it must be a whole number.")
    return [min(assistant_turns, user_turns + 1)]  # The policy speaks first.


def _require_tool_files(verl: VerlSettings) -> list[str]:
    """Returns the files that define the tools, and raises `Ignored` if the run uses none."""
    paths = [
        verl.get("rollout.multi_turn.tool_config_path"),
        verl.get("rollout.multi_turn.function_tool_path"),
    ]
    is_enabled = (
        verl.get("rollout.multi_turn.enable", True)
        or verl.get("rollout.agent.default_agent_loop") == "tool_agent"
    )
    if not is_enabled or not any(paths):
        raise Ignored(FEATURE_IS_OFF)
    return [path for path in paths if path]


# Layout and memory


def engine_experts(verl: VerlSettings, key: str) -> list[Any]:
    """verl can spread experts over several engines. In shardline they stay within one."""
    expert_ranks = verl.get_int(key)
    engine_ranks = verl.get_int("rollout.tensor_model_parallel_size")
    if expert_ranks > engine_ranks > 0:
        return [gcd(expert_ranks, engine_ranks)]
    return [expert_ranks]


def packing(verl: VerlSettings, key: str) -> list[Any]:
    if not verl.get_bool(key):
        raise Ignored("sequences are always packed, which changes no result")
    return []


def shard(verl: VerlSettings, key: str) -> list[Any]:
    """Derives `parallel.shard` from FSDP's sharding strategy and `fsdp_size`."""
    strategy = str(verl.get("actor.fsdp_config.sharding_strategy", "FULL_SHARD")).upper()
    if strategy not in ("FULL_SHARD", "HYBRID_SHARD", "NO_SHARD"):
        raise UserError("the strategy must be FULL_SHARD, HYBRID_SHARD or NO_SHARD.")
    group_size = verl.get_int("actor.fsdp_config.fsdp_size")
    if strategy == "NO_SHARD":
        return [1]
    if strategy == "HYBRID_SHARD" and group_size <= 0:  # one group per node
        group_size = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or verl.get_int("trainer.n_gpus_per_node")
    ranks = float(os.environ.get("WORLD_SIZE", "inf"))
    return [group_size if 0 < group_size < ranks else "auto"]


def offload(verl: VerlSettings, key: str) -> list[Any]:
    """shardline has one switch for all models, and any of verl's offload switches turns it on."""
    # In the table, all offload switches have identical entries.
    switches = [verl.get_bool(other_key) for other_key, entry in MAPPED.items() if entry == MAPPED[key]]
    return [any(switches)]


def offload_layers(verl: VerlSettings, key: str) -> list[Any]:
    roles = {"actor": "actor", "critic": "critic", "ref": "reference"}
    return [
        [role for section, role in roles.items() if verl.get_bool(f"{section}.fsdp_config.offload_policy")]
    ]


# The run folder


def trackers(verl: VerlSettings, key: str) -> list[Any]:
    names = verl.get(key)
    if not isinstance(names, list):
        names = [names]
    unknown = [str(name) for name in names if name not in TRACKERS + ALWAYS_ON_LOGGERS]
    if unknown:
        warn_rank0(f"Ignored in {key}, because there is no such tracker: {', '.join(unknown)}")
    return [[name for name in names if name in TRACKERS]]


def resume_mode(verl: VerlSettings, key: str) -> list[Any]:
    mode = verl.get(key)
    run_folder = Path(str(verl.get("trainer.default_local_dir", ""))).expanduser()
    if mode == "auto" or (mode == "disable" and not any(run_folder.glob("checkpoints/step-*"))):
        return []
    raise UserError("a run always resumes from its own folder. To start anew, choose another folder.")
