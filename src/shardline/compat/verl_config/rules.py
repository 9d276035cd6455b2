"""The verl keys that need more than a table.

Each rule gives one value per key of its entry's `to`; an ellipsis leaves that key alone.
"""

import os
from math import gcd
from pathlib import Path
from typing import Any

from shardline.compat.verl_config.table import MAPPED, Ignored, Values, our_word
from shardline.config.syntax import Bare, unfold
from shardline.errors import UserError
from shardline.text import warn_rank0

REJECTIONS = {  # by rollout_rs and rollout_is
    "token_k1 token": "token_mask",
    "seq_sum_k1 sequence": "sequence_mask",
    "seq_mean_k1 None": "geometric_mask",
}


def kl_in_reward(verl: Values, key: str) -> list[Any]:
    in_reward, in_loss = verl.checked(key, bool), verl("actor.use_kl_loss")
    if in_reward and in_loss:
        raise UserError("KL in both the reward and the loss is not supported: turn one off.")
    return ["reward" if in_reward else ..., ... if in_reward or in_loss else 0]


def clip_ratio(verl: Values, key: str) -> list[Any]:
    sides = [verl(key) if verl(f"{key}_{side}") is None else ... for side in ("low", "high")]
    if sides == [..., ...]:
        raise Ignored("clip_ratio_low and clip_ratio_high take its place, as in verl")
    return sides


def betas(verl: Values, key: str) -> list[Any]:
    if not isinstance(verl(key), list) or len(verl(key)) != 2:
        raise UserError("it must be a list of two numbers.")
    return verl(key)


def min_lr(verl: Values, key: str) -> list[Any]:
    least, rate = verl(key), verl("actor.optim.lr", 1e-6)
    if not (isinstance(least, int | float) and isinstance(rate, int | float) and rate):
        raise UserError("it must be a number, and the learning rate one above 0.")
    return [least / rate]


def _distils_alone(verl: Values) -> bool:
    return verl("distillation.enabled") and not verl("distillation.distillation_loss.use_task_rewards", True)


def advantage(verl: Values, key: str) -> list[Any]:
    return ["none" if _distils_alone(verl) else our_word(key, verl)]


def distillation(verl: Values, key: str) -> list[Any]:
    loss, alone = "distillation.distillation_loss", _distils_alone(verl)
    if not verl.checked(key, bool):
        raise Ignored("they belong to features that are off")
    if verl(f"{loss}.loss_mode") not in ("k1", "kl") or not verl(f"{loss}.use_policy_gradient"):
        raise UserError(f"only {loss}.loss_mode=k1 with use_policy_gradient=true is supported.")
    if not (path := verl("distillation.teacher_models.teacher_model.model_path")):
        raise UserError("it needs distillation.teacher_models.teacher_model.model_path.")
    coef = 1.0 if alone else verl(f"{loss}.distillation_loss_coef", 1.0)
    return [path, coef, verl(f"{loss}.loss_max_clamp"), "none" if alone else ...]


def critic_enable(verl: Values, key: str) -> list[Any]:
    if verl(key) not in (None, verl("algorithm.adv_estimator", "gae") == "gae"):
        raise UserError("a run has a critic if, and only if, algorithm.adv_estimator is gae.")
    return []


def engine_experts(verl: Values, key: str) -> list[Any]:
    """verl shares experts out over several engines. Here they stay within one."""
    wanted, ranks = verl.checked(key, int), verl.checked("rollout.tensor_model_parallel_size", int)
    return [gcd(wanted, ranks) if wanted > ranks > 0 else wanted]


def critic_warmup(verl: Values, key: str) -> list[Any]:
    return [max(verl.checked(key, int) - 1, 0)]  # verl names the first step in which the actor learns


def filter_groups(verl: Values, key: str) -> list[Any]:
    metric = verl("algorithm.filter_groups.metric")
    if key.endswith("enable") and not verl.checked(key, bool):
        return [None]
    return ["score" if metric in (None, "seq_reward", "seq_final_reward") else metric]


def reward_function(verl: Values, key: str) -> list[Any]:
    if verl(key) is None:
        return [None if verl("reward_model.enable") else "auto"]
    if verl("reward_model.enable"):
        raise UserError("with a reward model too, the scores would add. For that, set reward.function.")
    return [f"{verl(key)}:{verl('custom_reward_function.name') or 'compute_score'}"]


def sapo_tau(verl: Values, key: str) -> list[Any]:
    if verl("actor.policy_loss.loss_mode") != "sapo":
        raise Ignored("they belong to features that are off")
    return [[verl("actor.tau_pos", 1.0), verl("actor.tau_neg", 1.05)]]


def aggregation(verl: Values, key: str) -> list[Any]:
    """verl's SAPO takes no other."""
    return ["seq-mean-token-mean" if verl("actor.policy_loss.loss_mode") == "sapo" else verl(key) or ...]


def importance(verl: Values, key: str) -> list[Any]:
    """A threshold of lower_upper masks what lies outside."""
    stem = "algorithm.rollout_correction"
    level, rejects = verl(f"{stem}.rollout_is"), verl(f"{stem}.rollout_rs")
    bounds, limits = (
        str(unfold(verl.get(f"{stem}.rollout_{kind}_threshold", ""), "\"'")).split("_")
        for kind in ("is", "rs")
    )
    if verl(f"{stem}.bypass_mode") and not rejects:
        raise Ignored("in bypass mode the ratio itself corrects")
    if rejects:
        return _rejection(verl, level, rejects, bounds, limits)
    if len(bounds) == 2 and level:
        return [f"{level}_mask", *map(Bare, bounds)]
    return [level or ..., ..., verl(f"{stem}.rollout_is_threshold") or ...]


def _rejection(verl: Values, level: Any, rejects: Any, bounds: list[str], limits: list[str]) -> list[Any]:
    """verl bounds the inverse of our ratio."""
    if not (mask := REJECTIONS.get(f"{rejects} {level}")) or verl("algorithm.rollout_correction.bypass_mode"):
        raise UserError(
            "rollout_rs is supported as token_k1 with rollout_is=token, seq_sum_k1 with rollout_is=sequence, "
            "or seq_mean_k1 alone, and not in bypass mode."
        )
    try:
        high, (cap,) = float(limits[-1]), map(float, bounds if bounds[0] else ["2"])
        floor, ceiling = 1 / high, 1 / float(limits[0]) if limits[1:] else high
    except (ValueError, ZeroDivisionError):
        raise UserError(
            "rollout_rs_threshold is upper or lower_upper, and rollout_is_threshold a number."
        ) from None
    if level and cap < ceiling:
        raise UserError(f"a mask does not also truncate: raise rollout_is_threshold to {ceiling:g}.")
    warn_rank0(
        "Tokens that rollout_rs rejects give no gradient. Unlike in verl, they stay in the loss's divisor."
    )
    return [mask, floor, ceiling]


def lora(verl: Values, key: str) -> list[Any]:
    model = key.rpartition(".")[0]
    if verl(f"{model}.lora_adapter_path"):
        raise Ignored("the adapter's own settings hold")
    if not verl(f"{model}.lora_rank"):
        raise Ignored("they belong to features that are off")
    return [... if verl(key) is None else verl(key)]


def _tool_files(verl: Values) -> list[str]:
    files = [verl(f"rollout.multi_turn.{kind}_path") for kind in ("tool_config", "function_tool")]
    on = verl("rollout.multi_turn.enable", True) or verl("rollout.agent.default_agent_loop") == "tool_agent"
    if not (on and any(files)):
        raise Ignored("they belong to features that are off")
    return list(filter(None, files))


def tools(verl: Values, key: str) -> list[Any]:
    return [
        _tool_files(verl),
        verl("data.max_response_length", ...),
    ]  # in verl that limits all turns together


def with_tools(verl: Values, key: str) -> list[Any]:
    _tool_files(verl)
    return [verl(key)]


def turns(verl: Values, key: str) -> list[Any]:
    _tool_files(verl)
    assistant, user = (verl(f"rollout.multi_turn.max_{side}_turns") for side in ("assistant", "user"))
    if not all(isinstance(turns or 0, int) for turns in (assistant, user)):
        raise UserError("it must be a whole number.")
    return [min(assistant or 1000, (user or 1000) + 1)]


def packing(verl: Values, key: str) -> list[Any]:
    if not verl.checked(key, bool):
        raise Ignored("sequences are always packed, which changes no result")
    return []


def shard(verl: Values, key: str) -> list[Any]:
    strategy = str(verl("actor.fsdp_config.sharding_strategy", "FULL_SHARD")).upper()
    if strategy not in ("FULL_SHARD", "HYBRID_SHARD", "NO_SHARD"):
        raise UserError("the strategy must be FULL_SHARD, HYBRID_SHARD or NO_SHARD.")
    size = verl.checked("actor.fsdp_config.fsdp_size", int)
    if strategy == "HYBRID_SHARD" and size <= 0:  # one group per node
        size = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or verl.checked("trainer.n_gpus_per_node", int)
    partial = 0 < size < float(os.environ.get("WORLD_SIZE", "inf"))
    return [1 if strategy == "NO_SHARD" else size if partial else "auto"]


def offload(verl: Values, key: str) -> list[Any]:
    return [max(verl.checked(other, bool) for other in MAPPED if MAPPED[other] == MAPPED[key])]


def offload_layers(verl: Values, key: str) -> list[Any]:
    roles = {"actor": "actor", "critic": "critic", "ref": "reference"}
    return [[roles[role] for role in roles if verl.checked(f"{role}.fsdp_config.offload_policy", bool)]]


def trackers(verl: Values, key: str) -> list[Any]:
    names = verl(key) if isinstance(verl(key), list) else [verl(key)]
    ours = [name for name in names if name in ("tensorboard", "wandb", "swanlab")]
    if others := [str(name) for name in names if name not in (*ours, "console", "file")]:
        warn_rank0(f"Ignored in {key}, because there is no such tracker: {', '.join(others)}")
    return [ours]


def resume_mode(verl: Values, key: str) -> list[Any]:
    saved = Path(str(verl("trainer.default_local_dir", "")), "checkpoints").expanduser().glob("step-*")
    if verl(key) != "auto" and (verl(key) != "disable" or any(saved)):
        raise UserError("a run always resumes from its own folder. To start anew, choose another folder.")
    return []
