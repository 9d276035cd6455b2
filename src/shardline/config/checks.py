"""The checks that a config has to pass before a run starts. None of them needs a model.

Each public function reports all the problems that it finds in one `UserError`. Each `_check_*` function takes
the sections that it reads, and yields one message for each problem.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter

from shardline.config.engines import why_vllm_cannot_run
from shardline.config.fields import FIELDS
from shardline.config.layout import SIZES, nearest_engine_size, nearest_layout, why_invalid
from shardline.config.quantization import check_quantization
from shardline.config.schema import (
    AgentConfig,
    AlgorithmConfig,
    Config,
    DataConfig,
    DpoConfig,
    KlConfig,
    ModelConfig,
    OutputConfig,
    RewardConfig,
    RolloutConfig,
    TeacherConfig,
    TrainConfig,
)
from shardline.config.sides import check_split, num_sampling_ranks, num_training_ranks
from shardline.config.syntax import COMMAND_LINE
from shardline.config.unused import Unused, of_other_algorithms, switched_off
from shardline.errors import UserError
from shardline.text import did_you_mean, warn_rank0

GROUP_ADVANTAGES = ("grpo", "rloo", "gdpo", "gpg", "reinforce_plus_plus_baseline", "optimal_token_baseline")
ADVANTAGES_WITHOUT_CRITIC = (*GROUP_ADVANTAGES, "reinforce_plus_plus", "remax", "none")
# The names that these settings accept besides a user's file.py:name or module:name.
BUILT_IN = {
    "algorithm.advantage": ("gae", *ADVANTAGES_WITHOUT_CRITIC),
    "algorithm.loss": (
        "ppo",
        "gspo",
        "cispo",
        "sapo",
        "dppo_tv",
        "dppo_kl",
        "geo_mean",
        "plain",
        "kl_cov",
        "clip_cov",
    ),
    "reward.function": ("gsm8k", "math", "dapo", "numina", "qa", "auto"),
}
MAX_SAMPLING_MASK_IDS = 4096  # SGLang's limit
TORCH_ENGINE_NEEDS_ONE_RANK = (
    "rollout.tensor_parallel needs rollout.engine=sglang or vllm: the torch engine runs on one rank."
)


def check_combinations(config: Config, origins: Mapping[str, str], script_may_add: bool = False) -> None:
    """Checks the settings against each other. `origins` says where each key was set.

    A setting of a feature that is off is refused if it was typed on the command line. It only causes a
    warning if it comes from a file, and so does a setting of another algorithm. That way, one recipe or
    sweep can serve several algorithms. `script_may_add` says that a script may still pass tools, an
    environment or validation rows, so that their settings cannot be judged yet.
    """
    problems = list(_find_conflicts(config))
    for key, message in _changed_without_effect(config, switched_off(config, script_may_add)):
        if origins.get(key) == COMMAND_LINE:
            problems.append(message)
        else:
            warn_rank0(message)
    for _, message in _changed_without_effect(config, of_other_algorithms(config)):
        warn_rank0(message)
    for message in _penalties_that_gdpo_ignores(config):
        warn_rank0(message)
    _refuse([_with_origins(problem, origins) for problem in problems])


def check_run(config: Config, ranks: int, has_reward: bool = False, training: bool = True) -> None:
    """Checks that the run has prompts, a reward and a layout that suits its ranks.

    `has_reward` says that a reward function was passed in from Python. Without `training`, the run only
    validates.
    """
    problems = []
    split = "train" if training else "validation"
    if not getattr(config.data, split):
        missing = "rows" if config.is_supervised else "prompts"
        problems.append(f"There are no {missing}: set data.{split} to a file.")
    if not has_reward and not config.is_supervised:
        problems += _check_reward_source(config, training)
    if training:
        problems += _check_training_data(config.data, config.output)
    _refuse(problems)

    validation = config.rollout.validation
    if validation.samples_per_prompt > 1 and validation.temperature == 0:
        warn_rank0(
            f"Validation is greedy, so its {validation.samples_per_prompt} responses to a prompt are all the "
            "same, and pass@k equals pass@1. Set rollout.validation.temperature."
        )
    check_layout(config, ranks)


def check_layout(config: Config, ranks: int) -> None:
    """Checks that the trainer's and the engine's layouts divide the rank count."""
    _refuse(list(check_split(config.rollout, ranks)))
    training_ranks = num_training_ranks(config.rollout, ranks)
    sampling_ranks = num_sampling_ranks(config.rollout, ranks)

    problems = []
    reason = why_invalid(config.parallel, training_ranks)
    if reason:
        if config.rollout.ranks:
            reason += f" (the ranks that rollout.ranks={sampling_ranks} leaves for training)"
        nearest = nearest_layout(config.parallel, training_ranks)
        changed = [size for size in SIZES if getattr(nearest, size) != getattr(config.parallel, size)]
        overrides = " ".join(f"parallel.{size}={getattr(nearest, size)}" for size in changed)
        problems.append(f"{reason}. The nearest layout that works: {overrides}")
    engine_size = config.rollout.tensor_parallel
    if sampling_ranks % engine_size:
        dividend = "rollout.ranks" if config.rollout.ranks else "the rank count"
        nearest_size = nearest_engine_size(engine_size, sampling_ranks)
        problems.append(
            f"rollout.tensor_parallel={engine_size} does not divide {dividend}, {sampling_ranks}. "
            f"The nearest size that works: rollout.tensor_parallel={nearest_size}"
        )
    _refuse(problems)


def _find_conflicts(config: Config) -> Iterator[str]:
    """Finds values that their types allow but that cannot work, alone or together with other settings."""
    algorithm = config.algorithm
    rollout = config.rollout
    yield from _check_function_name("algorithm.advantage", algorithm.advantage)
    yield from _check_function_name("algorithm.loss", algorithm.loss)
    for name in config.reward.functions:
        yield from _check_function_name("reward.function", name)
    yield from _check_not_empty("model.path", config.model.path)
    yield from _check_not_empty("output.dir", config.output.dir)
    yield from _check_not_empty("data.prompt_key", config.data.prompt_key)
    yield from _check_data(config.data)
    yield from _check_fused_kernels(config.model)
    yield from _check_response_limits(rollout, config.reward, algorithm)
    yield from _check_group_size(algorithm, rollout)
    yield from _check_curriculum(config.data, config.train, algorithm, rollout)
    yield from _check_loss(algorithm)
    yield from _check_advantage(algorithm, config.teacher, config.kl)
    yield from _check_teacher(config.teacher)
    yield from _check_importance(algorithm)
    yield from _check_sampling_mask(algorithm, rollout)
    yield from _check_engine(rollout)
    yield from check_quantization(rollout)
    yield from _check_agent(config.agent)
    yield from _check_batch_sizes(config.train)
    yield from _check_kl_limits(config.kl)
    yield from _check_dpo(config.dpo)
    if rollout.engine == "vllm":
        reason = why_vllm_cannot_run(config)
        if reason:
            yield f"rollout.engine=vllm cannot run this: {reason}."


def _check_function_name(key: str, name: str) -> Iterator[str]:
    built_in = BUILT_IN[key]
    if name in built_in or ":" in name:
        return
    hint = f" Did you mean {name}:compute_score?" if name.endswith(".py") else did_you_mean(name, built_in)
    yield f"{key} must be {', '.join(built_in)}, file.py:name or module:name, not {name!r}.{hint}"


def _check_not_empty(key: str, text: str) -> Iterator[str]:
    if not text.strip():
        yield f"{key} must not be empty."


def _check_data(data: DataConfig) -> Iterator[str]:
    if data.template not in ("auto", "chat", "none") and not data.template.endswith(".jinja"):
        yield f"data.template must be auto, chat, none or a .jinja file, not {data.template!r}."
    if data.weights is not None and not any(data.weights):
        yield "data.weights must have at least one entry above 0."
    if "{prompt}" not in data.format:
        yield f"data.format must contain {{prompt}}, but it is {data.format!r}."
    try:
        "".encode(data.encoding or "utf-8")
    except (LookupError, ValueError):
        yield f"data.encoding={data.encoding} is unknown. Use one of Python's encodings, such as shift_jis."


def _check_fused_kernels(model: ModelConfig) -> Iterator[str]:
    if model.compile and model.fused is False:
        yield "model.compile=true contradicts model.fused=false. Set only model.fused."


def _check_response_limits(
    rollout: RolloutConfig, reward: RewardConfig, algorithm: AlgorithmConfig
) -> Iterator[str]:
    if "" in rollout.stop:
        yield "rollout.stop must not contain an empty string."
    if algorithm.mask_truncated and rollout.ignore_eos and not rollout.stop:
        yield (
            "algorithm.mask_truncated would mask every response, because with rollout.ignore_eos "
            "all of them reach the length limit. Turn one of the two off."
        )
    if reward.overlong_tokens > rollout.max_new_tokens:
        yield (
            f"reward.overlong_tokens={reward.overlong_tokens} must be at most "
            f"rollout.max_new_tokens={rollout.max_new_tokens}."
        )


def _check_group_size(algorithm: AlgorithmConfig, rollout: RolloutConfig) -> Iterator[str]:
    if rollout.samples_per_prompt > 1:
        return
    explanation = "compares the responses to one prompt. Set rollout.samples_per_prompt to 2 or more."
    if algorithm.advantage in GROUP_ADVANTAGES:
        yield f"algorithm.advantage={algorithm.advantage} {explanation}"
    if algorithm.filter_groups:
        yield f"algorithm.filter_groups {explanation}"


def _check_curriculum(
    data: DataConfig, train: TrainConfig, algorithm: AlgorithmConfig, rollout: RolloutConfig
) -> Iterator[str]:
    if not data.curriculum:
        return
    if train.method != "rl":
        yield f"data.curriculum needs scored samples, and train.method={train.method} has none. Turn it off."
    elif algorithm.advantage == "none":
        yield "data.curriculum goes by scores, which algorithm.advantage=none ignores. Turn it off."
    elif rollout.samples_per_prompt == 1:
        yield (
            "data.curriculum compares the responses to one prompt. "
            "Set rollout.samples_per_prompt to 2 or more."
        )


def _check_loss(algorithm: AlgorithmConfig) -> Iterator[str]:
    if len(algorithm.sapo_tau) != 2:
        yield "algorithm.sapo_tau must be two numbers, one for positive and one for negative advantages."
    if algorithm.clip_cov_min >= algorithm.clip_cov_max:
        yield "algorithm.clip_cov_min must be below algorithm.clip_cov_max."
    if algorithm.clip_final is not None and algorithm.clip_low == 0:
        yield "algorithm.clip_final scales the clip range, so algorithm.clip_low must be above 0."


def _check_advantage(algorithm: AlgorithmConfig, teacher: TeacherConfig, kl: KlConfig) -> Iterator[str]:
    if algorithm.gdpo_weights and len(algorithm.gdpo_weights) != len(algorithm.gdpo_keys):
        yield "algorithm.gdpo_weights needs one entry for each of algorithm.gdpo_keys."
    if algorithm.critic and algorithm.advantage in ADVANTAGES_WITHOUT_CRITIC:
        yield f"algorithm.critic=true trains a critic that {algorithm.advantage} never reads. Turn it off."
    if algorithm.advantage != "none":
        return
    if not teacher.path:
        yield "With algorithm.advantage=none, the run can learn only from a teacher. Set teacher.path."
    if kl.coef and kl.placement == "reward":
        yield (
            "algorithm.advantage=none reads no reward, so a KL penalty in the reward would do nothing. "
            "Set kl.coef=0 or kl.placement=loss."
        )


def _penalties_that_gdpo_ignores(config: Config) -> Iterator[str]:
    """Yields a warning for each penalty that lowers the total reward, which `gdpo_keys` replaces."""
    if config.algorithm.advantage != "gdpo" or not config.algorithm.gdpo_keys:
        return
    reason = "has no effect, because GDPO reads only the rewards that algorithm.gdpo_keys names"
    if config.uses_reference and config.kl.placement == "reward":
        yield f"The KL penalty (kl.coef={config.kl.coef}) {reason}. Set kl.placement=loss or kl.coef=0."
    if config.reward.overlong_tokens:
        yield f"reward.overlong_tokens {reason}. Return a length penalty under one of those keys."


def _check_teacher(teacher: TeacherConfig) -> Iterator[str]:
    if not isinstance(teacher.path, dict):
        return
    for source, path in teacher.path.items():
        if not isinstance(path, str) or not path.strip():
            yield (
                f"teacher.path must map each data source to a model, but it maps {source!r} to {path!r}. "
                "If a source's name has a dot, write the whole mapping: teacher.path='{v1.5: owner/model}'."
            )


def _check_importance(algorithm: AlgorithmConfig) -> Iterator[str]:
    if (algorithm.importance_floor or 0) >= algorithm.importance_cap:
        yield "algorithm.importance_floor must be below algorithm.importance_cap."
    if algorithm.old_logprobs == "engine" and algorithm.importance != "none":
        yield (
            "With algorithm.old_logprobs=engine, algorithm.importance has nothing to correct. "
            "Set only one of the two."
        )


def _check_sampling_mask(algorithm: AlgorithmConfig, rollout: RolloutConfig) -> Iterator[str]:
    if not algorithm.sampling_mask:
        return
    if not 1 < rollout.top_k <= MAX_SAMPLING_MASK_IDS:
        yield (
            "algorithm.sampling_mask stores the top k ids of each token, so rollout.top_k must be from 2 to "
            f"{MAX_SAMPLING_MASK_IDS}, even if rollout.top_p is set."
        )
    if _may_use_child_process(rollout):
        yield (
            "algorithm.sampling_mask needs masks that SGLang does not return with "
            "rollout.sglang_process=child. Set it to same."
        )


def _check_engine(rollout: RolloutConfig) -> Iterator[str]:
    if rollout.carry_over and _may_use_child_process(rollout):
        yield (
            "rollout.carry_over pauses responses, which SGLang cannot do with "
            "rollout.sglang_process=child. Set it to same."
        )
    if rollout.engine == "torch" and rollout.tensor_parallel > 1:
        yield TORCH_ENGINE_NEEDS_ONE_RANK
    if rollout.tensor_parallel % rollout.expert_parallel:
        yield (
            f"rollout.expert_parallel={rollout.expert_parallel} must divide "
            f"rollout.tensor_parallel={rollout.tensor_parallel}."
        )


def _may_use_child_process(rollout: RolloutConfig) -> bool:
    return rollout.sglang_process == "child" and rollout.engine in ("sglang", "auto")


def _check_agent(agent: AgentConfig) -> Iterator[str]:
    if agent.function and (agent.tools or agent.environment or agent.servers):
        yield (
            "agent.function brings its own tools, so agent.tools, agent.environment and agent.servers "
            "cannot be set with it."
        )
    if isinstance(agent.environment, dict):
        classes = agent.environment.values()
        if not all(isinstance(name, str) for name in classes):
            yield "agent.environment must map each data source to a class, as file.py:Name."


def _check_batch_sizes(train: TrainConfig) -> Iterator[str]:
    if train.prompts_per_update and train.prompts_per_update > train.prompts_per_step:
        yield (
            f"train.prompts_per_update={train.prompts_per_update} must be at most "
            f"train.prompts_per_step={train.prompts_per_step}, or null."
        )


def _check_kl_limits(kl: KlConfig) -> Iterator[str]:
    if kl.target and kl.halt and kl.halt <= kl.target:
        yield f"kl.halt={kl.halt} would stop a run that reaches kl.target={kl.target}, so set it higher."


def _check_dpo(dpo: DpoConfig) -> Iterator[str]:
    if dpo.label_smoothing >= 0.5:
        yield f"dpo.label_smoothing must be below 0.5, not {dpo.label_smoothing}."


def _check_reward_source(config: Config, training: bool) -> Iterator[str]:
    episodes_give_scores = config.agent.environment or config.agent.function
    only_distils = training and config.algorithm.advantage == "none"
    if config.reward.function or config.reward.model or episodes_give_scores or only_distils:
        return
    yield "There is no reward: set reward.function, reward.model or both."
    if training and config.teacher.path:
        yield "To learn from the teacher alone, set algorithm.advantage=none."


def _check_training_data(data: DataConfig, output: OutputConfig) -> Iterator[str]:
    if data.weights and len(data.weights) != len(data.train):
        yield (
            f"data.weights has {len(data.weights)} entries, and data.train has {len(data.train)}. "
            "Give one weight for each entry."
        )
    if output.best and not data.validation:
        yield "output.best names a validation metric, so it needs data.validation."


def _changed_without_effect(config: Config, groups: Iterable[Unused]) -> Iterator[tuple[str, str]]:
    """Yields the key and a message for each unused setting that differs from its default."""
    for unused in groups:
        for key in unused.keys:
            if attrgetter(key)(config) != FIELDS[key].default:
                yield key, f"{key} has no effect, because {unused.reason}."


def _with_origins(problem: str, origins: Mapping[str, str]) -> str:
    """Adds to a message where each key that it names was set."""
    sources = []
    for key in dict.fromkeys(re.findall(r"\w+\.[\w.]*\w", problem)):
        origin = origins.get(key, "")
        # An origin with a comma names a line ("run.yaml, line 3") or verl's key. The others add nothing.
        if ", " in origin:
            sources.append(f"{key}: {origin}")
    return f"{problem} ({'; '.join(sources)})" if sources else problem


def _refuse(problems: list[str]) -> None:
    if problems:
        raise UserError("\n".join(problems))
