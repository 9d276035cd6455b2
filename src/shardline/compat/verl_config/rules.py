"""Translates the verl keys that need more than a table. An entry of verl.yaml names its function in `rule`.

A rule gets all of verl's settings and the key to translate. It returns one value for each key in the entry's
`to`, or `UNCHANGED` to leave that key alone. It raises `Ignored` if the key has no effect. The message of a
`UserError` is a clause that follows "cannot use key=value:".

For example, the entry for `actor.clip_ratio` has `to: algorithm.clip_low algorithm.clip_high`, so the rule
`clip_ratio` returns `[clip_low, clip_high]`.
"""

import os
from math import ceil, gcd
from pathlib import Path
from typing import Any

from shardline.compat.verl_config import asynchronous
from shardline.compat.verl_config.table import FEATURE_IS_OFF, MAPPED, Ignored, VerlSettings
from shardline.config.syntax import QUOTES, parse_inline
from shardline.config.yaml_document import Unquoted
from shardline.errors import UserError
from shardline.text import warn_rank0

UNCHANGED: Any = object()

CORRECTION = "algorithm.rollout_correction"
DISTILLATION_LOSS = "distillation.distillation_loss"
TEACHERS = "distillation.teacher_models"
DEFAULT_TEACHER_TOP_K = 32
# shardline's algorithm.importance for each supported pair of verl's rollout_rs (rejection sampling) and
# rollout_is (importance sampling). Both are looked up as text, so "None" means that rollout_is is not set.
REJECTION_MASKS = {
    ("token_k1", "token"): "token_mask",
    ("seq_sum_k1", "sequence"): "sequence_mask",
    ("seq_mean_k1", "None"): "geometric_mask",
}
DEFAULT_IS_THRESHOLD = 2.0
UNLIMITED_TURNS = 1000
SFT_CONFIG_GROUPS = (
    "sft_trainer_engine",
    "_self_",
    {"model@model": "hf_model"},
    {"engine@engine": "fsdp"},
    {"optim@optim": "fsdp"},
    {"profiler@profiler": "profiler"},
)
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
    if _only_distils(verl):
        return ["none"]
    if verl.get(key) == "optimal_token_baseline" and _tool_files(verl):
        raise UserError("with tools, only tir_optimal_token_baseline is supported, which skips their tokens.")
    return [verl.get_choice(key)]


def distillation(verl: VerlSettings, key: str) -> list[Any]:
    """Returns the teacher's path, coefficient, clamp, top k and lowest log-prob, and the advantage."""
    if not verl.get_bool(key):
        raise Ignored(FEATURE_IS_OFF)
    mode = verl.get(f"{DISTILLATION_LOSS}.loss_mode")
    uses_policy_gradient = verl.get_bool(f"{DISTILLATION_LOSS}.use_policy_gradient")
    top_k = 0
    min_log_prob = None
    if mode == "forward_kl_topk" and not uses_policy_gradient:
        top_k = verl.get(f"{DISTILLATION_LOSS}.topk", DEFAULT_TEACHER_TOP_K)
        min_log_prob = verl.get(f"{DISTILLATION_LOSS}.log_prob_min_clamp")
        if not top_k:
            raise UserError(f"forward_kl_topk needs {DISTILLATION_LOSS}.topk to be above 0.")
    elif mode not in ("k1", "kl") or not uses_policy_gradient:
        raise UserError(
            f"{DISTILLATION_LOSS}.loss_mode is supported as k1 with use_policy_gradient=true, and as "
            "forward_kl_topk with use_policy_gradient=false."
        )
    clamp = verl.get(f"{DISTILLATION_LOSS}.loss_max_clamp")
    if _only_distils(verl):
        return [_teachers(verl), 1.0, clamp, top_k, min_log_prob, "none"]
    coef = verl.get(f"{DISTILLATION_LOSS}.distillation_loss_coef", 1.0)
    return [_teachers(verl), coef, clamp, top_k, min_log_prob, UNCHANGED]


def _teachers(verl: VerlSettings) -> str | dict[str, str]:
    """As in verl, named teachers replace `teacher_model`, and a single one gets every row."""
    names = [key.split(".")[2] for key in verl.raw if key.startswith(f"{TEACHERS}.")]
    names = [name for name in dict.fromkeys(names) if name != "teacher_model"] or ["teacher_model"]
    paths = {}
    for name in names:
        path = verl.get(f"{TEACHERS}.{name}.model_path")
        if not path:
            raise UserError(f"it needs {TEACHERS}.{name}.model_path.")
        if len(names) == 1:
            return path
        source = verl.get(f"{TEACHERS}.{name}.key")
        if source is None or str(source) in paths:
            raise UserError(f"{TEACHERS}.{name}.key must name a data source that no other teacher has.")
        paths[str(source)] = path
    if verl.get("distillation.teacher_key", "data_source") != verl.get("data.reward_fn_key", "data_source"):
        raise UserError("distillation.teacher_key must equal data.reward_fn_key: one column serves both.")
    return paths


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


# Asynchronous training


def overlap(verl: VerlSettings, key: str) -> list[Any]:
    """Returns the lag, the sampling ranks and the carry-over."""
    _require_trainer_of(verl, key)
    result = asynchronous.overlap(verl)
    if key == "async_training.staleness_threshold" and 0 < verl.get(key) < 1:
        warn_rank0(f"In verl, {key} limits the share of old samples. Here, all samples are one step old.")
    return list(result)


def sync_step(verl: VerlSettings, key: str) -> list[Any]:
    """Sets nothing, and only makes verl's own check: the engines get new weights once a step."""
    _require_trainer_of(verl, key)
    prompts = asynchronous.count(verl, key) * asynchronous.count(verl, "actor.ppo_mini_batch_size")
    if prompts != verl.get("data.train_batch_size"):
        raise UserError(f"as in verl, data.train_batch_size must be that many mini-batches, {prompts}.")
    return []


def batch_size(verl: VerlSettings, key: str) -> list[Any]:
    if asynchronous.trainer_mode(verl) == asynchronous.FULLY_ASYNC:
        return [asynchronous.fully_async_batch_size(verl)]
    return [UNCHANGED if verl.get(key) is None else verl.interpolated(key)]


def rollout_steps(verl: VerlSettings, key: str) -> list[Any]:
    """Despite its name, `total_rollout_steps` counts prompts."""
    if verl.get(key) is None:
        return [UNCHANGED]
    prompts_per_step = asynchronous.fully_async_batch_size(verl)
    if asynchronous.count(verl, key) < prompts_per_step:
        raise UserError(f"it counts prompts, and one step takes {prompts_per_step}.")
    return [verl.get(key) // prompts_per_step]


def warmup(verl: VerlSettings, key: str) -> list[Any]:
    """Two of verl's asynchronous trainers advance the schedule several times in one of shardline's steps."""
    value = verl.get(key)
    if value in (None, 0, -1):
        return [0]
    if type(value) is not int or value < 0:
        return [verl.interpolated(key)]
    return [ceil(value / asynchronous.updates_per_step(verl))]


def _require_trainer_of(verl: VerlSettings, key: str) -> None:
    """Raises `Ignored` unless the trainer that the run has chosen reads the key."""
    mode = asynchronous.trainer_mode(verl)
    if key.startswith(("async_training.", "experimental.")):
        return  # These keys choose their trainer.
    if mode in (asynchronous.ONE_STEP_OFF, asynchronous.FULLY_ASYNC) or not verl.get("trainer.use_v1", True):
        is_read = False
    elif key == asynchronous.MODE_KEY:
        is_read = True
    elif key == asynchronous.THRESHOLD_KEY:
        is_read = mode != "sync"
    elif key.startswith("rollout."):
        is_read = mode == "separate_async"
    else:
        is_read = key.startswith(f"trainer.v1.{mode}.")
    if not is_read:
        raise Ignored("they belong to another of verl's trainers")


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
    files = _tool_files(verl)
    if not files:
        raise Ignored(FEATURE_IS_OFF)
    return files


def _tool_files(verl: VerlSettings) -> list[str]:
    """Returns the files that define the tools which the run uses."""
    paths = [
        verl.get("rollout.multi_turn.tool_config_path"),
        verl.get("rollout.multi_turn.function_tool_path"),
    ]
    is_enabled = (
        verl.get("rollout.multi_turn.enable", True)
        or verl.get("rollout.agent.default_agent_loop") == "tool_agent"
    )
    return [path for path in paths if path and is_enabled]


# The SFT trainer


def sft_truncation(verl: VerlSettings, key: str) -> list[Any]:
    """Unless it pads its rows, verl cuts off their ends even if `truncation` is left."""
    choice = verl.get_choice(key)
    if choice == "cut_left" and verl.get("sft.data.pad_mode", "no_padding") == "no_padding":
        warn_rank0(
            "As in verl, data.truncation=left cuts off the end of a long row, because data.pad_mode is "
            "no_padding. To cut off its start, set data.overlong=cut_left instead."
        )
        return ["cut_right"]
    return [choice]


def sft_thinking(verl: VerlSettings, key: str) -> list[Any]:
    return [UNCHANGED if verl.get(key) in (None, "none") else verl.get_bool(key)]


def sft_config_groups(verl: VerlSettings, key: str) -> list[Any]:
    """Sets nothing, and only checks that Hydra's `defaults` name no file but verl's own."""
    groups = verl.get(key)
    if not isinstance(groups, list) or not all(group in SFT_CONFIG_GROUPS for group in groups):
        raise UserError("composing files is not supported. Give --config several times.")
    return []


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
    raise UserError("a run always resumes from its own folder. To start anew, add --restart.")
