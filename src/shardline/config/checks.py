"""Checks of settings against each other and against the rank count. None needs a model."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from operator import attrgetter

from shardline.config.engines import beyond_vllm
from shardline.config.fields import FIELDS
from shardline.config.schema import Config, ParallelConfig
from shardline.config.syntax import COMMAND_LINE
from shardline.errors import UserError
from shardline.text import did_you_mean, warn_rank0

BY_GROUP = ("grpo", "rloo", "gdpo", "gpg", "reinforce_plus_plus_baseline")
WIDEST_MASK = 4096  # SGLang's limit
BUILT_IN = {
    "algorithm.advantage": ("gae", *BY_GROUP, "reinforce_plus_plus", "none"),
    "algorithm.loss": ("ppo", "gspo", "cispo", "sapo", "plain", "kl_cov", "clip_cov"),
    "reward.function": ("gsm8k", "math", "dapo", "numina", "qa", "auto"),
}
SIZES = ("pipeline", "tensor", "sequence", "shard", "expert")
ONE_RANK = "rollout.tensor_parallel needs rollout.engine=sglang or vllm: the torch engine runs on one rank."
NEEDS = {  # a switch, and the keys that do nothing while it is off
    "kl.coef": "kl.target kl.warn kl.halt kl.reference",
    "kl.target": "kl.horizon",
    "teacher.path": "teacher.coef teacher.clamp",
    "agent.enabled": "agent.concurrency agent.max_calls agent.max_turns agent.max_tokens agent.timeout "
    "agent.max_output_tokens",
    "actor.lora.enabled": "actor.lora.alpha actor.lora.targets actor.lora.exclude",
    "critic.lora.enabled": "critic.lora.alpha critic.lora.targets critic.lora.exclude",
    "actor.schedule": "actor.min_lr_ratio",
    "critic.schedule": "critic.min_lr_ratio",
    "data.validation": "output.validate_every",
    "data.template": "data.template_args",
    "reward.model": "reward.label",
    "reward.overlong_tokens": "reward.overlong_penalty",
    "output.profile_steps": "output.profile_ranks",
    "algorithm.filter_groups": "algorithm.filter_rounds algorithm.filter_prompts",
    "algorithm.importance": "algorithm.importance_cap algorithm.importance_normalize",
    "rollout.validation.temperature": "rollout.validation.top_p rollout.validation.top_k",
}
# For a choice: keys, and the only built-in values that read them.
READ_ONLY_BY: dict[str, dict[str, tuple[str, ...]]] = {
    "algorithm.advantage": {
        "algorithm.gamma": ("gae", "reinforce_plus_plus"),
        "algorithm.lam": ("gae",),
        "algorithm.divide_by_std": ("grpo", "gdpo"),
        "algorithm.gdpo_keys algorithm.gdpo_weights": ("gdpo",),
    },
    "algorithm.loss": {
        "algorithm.dual_clip": ("ppo",),
        "algorithm.cov_ratio": ("kl_cov", "clip_cov"),
        "algorithm.kl_cov_coef": ("kl_cov",),
        "algorithm.clip_cov_min algorithm.clip_cov_max": ("clip_cov",),
        "algorithm.clip_low algorithm.clip_high algorithm.clip_final": ("ppo", "gspo", "cispo", "clip_cov"),
        "algorithm.sapo_tau": ("sapo",),
    },
    "algorithm.importance": {"algorithm.importance_floor": ("token_mask", "sequence_mask", "geometric_mask")},
    "algorithm.aggregation": {"algorithm.loss_scale": ("seq-mean-token-sum-norm",)},
    "rollout.engine": {
        "rollout.sglang rollout.sglang_process": ("sglang", "auto"),
        "rollout.vllm": ("vllm", "auto"),
    },
}


def check_combinations(config: Config, origins: Mapping[str, str]) -> None:
    """`origins` says where each key was set.

    A setting without effect is refused if it was typed for this run. It is only reported if it comes
    from a file or belongs to another algorithm, so that one recipe or sweep can serve several.
    """
    problems = list(_conflicts(config))
    for refuse, rules in ((True, _switched_off(config)), (False, _other_algorithms(config))):
        for reason, keys in rules:
            for key in keys.split():
                if attrgetter(key)(config) == FIELDS[key].default:
                    continue
                report = problems.append if refuse and origins.get(key) == COMMAND_LINE else warn_rank0
                report(f"{key} has no effect, because {reason}.")
    for number, problem in enumerate(problems):
        named = dict.fromkeys(re.findall(r"\w+\.[\w.]*\w", problem))
        if sources := [f"{key}: {origins[key]}" for key in named if ", " in origins.get(key, "")]:
            problems[number] += f" ({'; '.join(sources)})"  # a file's line, or verl's name for the key
    _refuse(problems)


def check_run(config: Config, ranks: int, has_reward: bool = False, training: bool = True) -> None:
    """What a run needs besides a consistent config. `has_reward`: a function was passed in from Python."""
    problems = []
    needed = "train" if training else "validation"
    if not getattr(config.data, needed):
        problems.append(f"There are no prompts: set data.{needed} to a file.")
    playing = config.agent.environment or config.agent.function
    taught = training and config.algorithm.advantage == "none"
    if not (has_reward or taught or config.reward.function or config.reward.model or playing):
        problems.append("There is no reward: set reward.function, reward.model or both.")
        if training and config.teacher.path:
            problems.append("To learn from the teacher alone, set algorithm.advantage=none.")
    if training and config.data.weights and len(config.data.weights) != len(config.data.train):
        problems.append(
            f"data.weights has {len(config.data.weights)} entries, and data.train {len(config.data.train)}."
        )
    if training and config.output.best and not config.data.validation:
        problems.append("output.best names a validation metric, so it needs data.validation.")
    _refuse(problems)
    if (validation := config.rollout.validation).samples_per_prompt > 1 and validation.temperature == 0:
        warn_rank0(
            f"Validation is greedy, so its {validation.samples_per_prompt} responses to a prompt are all the "
            "same, and pass@k is pass@1. Set rollout.validation.temperature."
        )
    check_layout(config, ranks)


def check_layout(config: Config, ranks: int) -> None:
    problems = []
    if fault := _layout_fault(config.parallel, ranks):
        nearest = _nearest_layout(config.parallel, ranks)
        changed = [size for size in SIZES if getattr(nearest, size) != getattr(config.parallel, size)]
        changes = " ".join(f"parallel.{size}={getattr(nearest, size)}" for size in changed)
        problems.append(f"{fault}. The nearest layout that works: {changes}")
    if ranks % (engine := config.rollout.tensor_parallel):
        nearest_size = min(_divisors(ranks), key=lambda size: abs(math.log(size / engine)))
        problems.append(
            f"rollout.tensor_parallel={engine} does not divide the rank count, {ranks}. "
            f"The nearest that works: rollout.tensor_parallel={nearest_size}"
        )
    _refuse(problems)


def _refuse(problems: list[str]) -> None:
    if problems:
        raise UserError("\n".join(problems))


def _layout_fault(layout: ParallelConfig, ranks: int) -> str | None:
    if ranks % (product_ := layout.pipeline * layout.tensor * layout.sequence):
        sizes = [
            f"parallel.{size}={getattr(layout, size)}" for size in SIZES[:3] if getattr(layout, size) > 1
        ]
        total = f" ({product_})" if len(sizes) > 1 else ""
        return f"{' times '.join(sizes)}{total} does not divide the rank count, {ranks}"
    stage = ranks // (layout.pipeline * layout.tensor)
    shard = stage if layout.shard == "auto" else layout.shard
    if stage % shard:
        among = "the rank count" if stage == ranks else "the ranks left by parallel.pipeline and .tensor"
        return f"parallel.shard={shard} does not divide {among}, {stage}"
    if shard % layout.expert:
        return f"parallel.expert={layout.expert} does not divide the ranks of an FSDP2 group, {shard}"
    return None


def _nearest_layout(wanted: ParallelConfig, ranks: int) -> ParallelConfig:
    """Changes the fewest sizes by the smallest factor, and turns on nothing that was off."""
    given = {size: value for size in SIZES if (value := getattr(wanted, size)) not in (1, "auto")}
    options = [dict(zip(given, sizes, strict=True)) for sizes in product(_divisors(ranks), repeat=len(given))]
    options.sort(key=lambda new: sum(abs(math.log(new[s] / given[s])) + (new[s] != given[s]) for s in given))
    layouts = (replace(wanted, **sizes) for sizes in options)  # type: ignore[arg-type]
    return next(layout for layout in layouts if not _layout_fault(layout, ranks))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _conflicts(config: Config) -> Iterator[str]:
    algorithm, rollout, train, kl = config.algorithm, config.rollout, config.train, config.kl
    for key, names in BUILT_IN.items():
        for name in config.reward.functions if key == "reward.function" else [attrgetter(key)(config)]:
            if name not in names and ":" not in name:
                hint = (
                    f" Did you mean {name}:compute_score?"
                    if name.endswith(".py")
                    else did_you_mean(name, names)
                )
                yield f"{key} must be {', '.join(names)}, file.py:name or module:name, not {name!r}.{hint}"
    data = config.data
    if data.template not in ("auto", "chat", "none") and not data.template.endswith(".jinja"):
        yield f"data.template must be auto, chat, none or a .jinja file, not {data.template!r}."
    if data.weights is not None and not any(data.weights):
        yield "data.weights must give some entry a share above 0."
    for key in ("model.path", "output.dir", "data.prompt_key"):
        if not attrgetter(key)(config).strip():
            yield f"{key} must not be empty."
    if config.model.compile and config.model.fused is False:
        yield "model.compile=true turns on what model.fused=false turns off. Set only model.fused."
    try:
        "".encode(config.data.encoding or "utf-8")
    except (LookupError, ValueError):
        yield f"data.encoding={config.data.encoding} is no encoding that Python knows, such as shift_jis."
    if "" in rollout.stop:
        yield "rollout.stop must not hold an empty string."
    if "{prompt}" not in config.data.format:
        yield f"data.format must contain {{prompt}}, which {config.data.format!r} does not."
    if rollout.samples_per_prompt == 1 and algorithm.advantage in BY_GROUP:
        yield (
            f"algorithm.advantage={algorithm.advantage} compares the responses to one prompt: "
            "set rollout.samples_per_prompt to 2 or more."
        )
    if len(algorithm.sapo_tau) != 2:
        yield "algorithm.sapo_tau must be two numbers, for positive and negative advantages."
    if algorithm.gdpo_weights and len(algorithm.gdpo_weights) != len(algorithm.gdpo_keys):
        yield "algorithm.gdpo_weights needs one entry for each of algorithm.gdpo_keys."
    if (algorithm.importance_floor or 0) >= algorithm.importance_cap:
        yield "algorithm.importance_floor must be below algorithm.importance_cap."
    if algorithm.old_logprobs == "engine" and algorithm.importance != "none":
        yield "algorithm.old_logprobs=engine leaves algorithm.importance nothing to correct. Set only one."
    if algorithm.mask_truncated and rollout.ignore_eos and not rollout.stop:
        yield "algorithm.mask_truncated would mask every response: rollout.ignore_eos cuts them all off."
    if algorithm.sampling_mask and not 1 < rollout.top_k <= WIDEST_MASK:
        yield (
            "algorithm.sampling_mask keeps rollout.top_k ids for each token, so that must be from 2 to "
            f"{WIDEST_MASK}, also with rollout.top_p."
        )
    in_child = rollout.sglang_process == "child" and rollout.engine in ("sglang", "auto")
    if rollout.engine == "vllm" and (why := beyond_vllm(config)):
        yield f"rollout.engine=vllm cannot run this: {why}."
    if algorithm.sampling_mask and in_child:
        yield "algorithm.sampling_mask needs masks that rollout.sglang_process=child does not return."
    agent = config.agent
    if agent.function and (agent.tools or agent.environment or agent.servers):
        yield "agent.function brings its own tools, so agent.tools, .environment and .servers cannot be set."
    if isinstance(agent.environment, dict) and not all(
        isinstance(x, str) for x in agent.environment.values()
    ):
        yield "agent.environment must map each data source to a class, as file.py:Name."
    if rollout.carry_over and in_child:
        yield "rollout.carry_over pauses responses, which rollout.sglang_process=child cannot."
    if algorithm.advantage == "none" and not config.teacher.path:
        yield "algorithm.advantage=none leaves nothing to learn from: set teacher.path."
    if algorithm.advantage == "none" and kl.coef and kl.placement == "reward":
        yield "algorithm.advantage=none reads no reward, nor a KL in it: set kl.coef=0 or kl.placement=loss."
    if algorithm.critic and algorithm.advantage in BUILT_IN["algorithm.advantage"][1:]:
        yield f"algorithm.critic=true would train a critic that {algorithm.advantage} never reads."
    if rollout.samples_per_prompt == 1 and algorithm.filter_groups:
        yield "algorithm.filter_groups needs groups: set rollout.samples_per_prompt to 2 or more."
    if (train.prompts_per_update or 0) > train.prompts_per_step:
        yield (
            f"train.prompts_per_update={train.prompts_per_update} must be at most "
            f"train.prompts_per_step={train.prompts_per_step}, or null."
        )
    if rollout.engine == "torch" and rollout.tensor_parallel > 1:
        yield ONE_RANK
    if rollout.tensor_parallel % rollout.expert_parallel:
        yield (
            f"rollout.expert_parallel={rollout.expert_parallel} must divide "
            f"rollout.tensor_parallel={rollout.tensor_parallel}."
        )
    if config.reward.overlong_tokens > rollout.max_new_tokens:
        yield (
            f"reward.overlong_tokens={config.reward.overlong_tokens} must be at most "
            f"rollout.max_new_tokens={rollout.max_new_tokens}."
        )
    if algorithm.clip_cov_min >= algorithm.clip_cov_max:
        yield "algorithm.clip_cov_min must be below algorithm.clip_cov_max."
    if algorithm.clip_final is not None and algorithm.clip_low == 0:
        yield "algorithm.clip_final scales the clip range, so algorithm.clip_low must be above 0."
    if kl.target and kl.halt and kl.halt <= kl.target:
        yield f"kl.halt={kl.halt} would stop a run that holds kl.target={kl.target}: set it higher."


def _switched_off(config: Config) -> Iterator[tuple[str, str]]:
    """Each reason that applies, and the keys that then do nothing."""
    for key, keys in NEEDS.items():
        value = attrgetter(key)(config)
        if key == "algorithm.importance" and config.rollout.carry_over:  # carried tokens have the cap too
            keys = "algorithm.importance_normalize"
        if value in (None, (), "", 0, "none", "constant"):
            reason = (
                f"{key.replace('lora.enabled', 'lora.rank')} is {0 if value == 0 else value or 'not set'}"
            )
            yield "the run has no tools, environment or agent" if key == "agent.enabled" else reason, keys
    for role in ("actor", "critic"):
        if getattr(config, role).warmup:
            yield f"{role}.warmup is set", f"{role}.warmup_ratio"


def _other_algorithms(config: Config) -> Iterator[tuple[str, str]]:
    for key, readers in READ_ONLY_BY.items():
        chosen = attrgetter(key)(config)
        if ":" not in chosen:  # a user's function may read any setting
            yield from (
                (f"{key} is {chosen}", keys) for keys, names in readers.items() if chosen not in names
            )
    if not config.uses_critic:
        critic = " ".join(key for key in FIELDS if key.startswith("critic."))
        yield (
            f"algorithm.advantage is {config.algorithm.advantage}",
            f"{critic} algorithm.value_clip algorithm.critic_warmup",
        )
    if config.updates_per_step == 1:
        yield "a step has only one update", "kl.early_stop"
    if not config.uses_reference:
        yield "kl.coef is 0", "kl.placement kl.estimator"
