"""Lists the models of a run. Loading, the plan, offloading and checkpoints all read this one list."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from shardline.config.schema import (
    Config,
    LoraConfig,
    MemoryConfig,
    ModelConfig,
    OptimizerConfig,
    RewardConfig,
    Role,
    TeacherConfig,
)


@dataclass(frozen=True)
class ModelSpec:
    """Where one model comes from, and what of it is trained."""

    role: Role
    path: str  # a folder, or a name on the Hub
    key: str  # the setting that gave the path, for messages
    head: Literal["tokens", "values", "classes"] = "tokens"  # what the model predicts
    optimizer: OptimizerConfig | None = None  # None for a model that is not trained
    adapter: LoraConfig | None = None  # With an adapter, the base weights are frozen.
    shares_base_with: Role | None = None  # the model whose frozen weights this one uses
    sources: tuple[str, ...] = ()  # for a teacher of some data sources only

    @property
    def trains_weights(self) -> bool:
        return self.optimizer is not None and self.adapter is None

    @property
    def is_trained_reward_model(self) -> bool:
        """Whether this is the actor of `train.method=reward_model`, with a value head that has no bias."""
        return self.role == "actor" and self.head == "values"


def model_specs(config: Config, training: bool = True) -> dict[str, ModelSpec]:
    """Returns the run's models. Without training, these are only a frozen actor and the reward model.

    A model's name is its role. If there are several teachers, the later ones are "teacher 2" and so on.
    """
    actor = ModelSpec("actor", config.model.path, "model.path")
    if config.train.method == "reward_model":
        actor = replace(actor, head="values")
    if training:
        specs = [replace(actor, optimizer=config.actor, adapter=_if_enabled(config.actor.lora))]
        for spec in _supporting_models(config):
            # Under LoRA the actor's base weights never change, so other frozen models can use them too.
            shares_base = config.actor.lora.enabled and not spec.trains_weights and spec.path == actor.path
            specs.append(replace(spec, shares_base_with="actor") if shares_base else spec)
    else:
        specs = [replace(actor, adapter=_initial_adapter(config.actor.lora))]
        if config.train.method == "dpo":  # Its loss needs the reference.
            specs += _supporting_models(config)
    if config.reward.model:
        specs.append(ModelSpec("reward", config.reward.model, "reward.model", head="classes"))
    named: dict[str, ModelSpec] = {}
    for spec in specs:
        number = 1 + sum(other.role == spec.role for other in named.values())
        named[spec.role if number == 1 else f"{spec.role} {number}"] = spec
    return named


def _supporting_models(config: Config) -> list[ModelSpec]:
    """Returns the critic, the reference and the teachers, as far as the run has them."""
    specs = []
    if config.uses_critic:
        critic = config.critic
        specs.append(
            ModelSpec(
                "critic",
                path=critic.path or config.model.path,
                key="critic.path" if critic.path else "model.path",
                head="values",
                optimizer=critic,
                adapter=_if_enabled(critic.lora),
            )
        )
    if config.uses_reference and config.kl.reference:
        specs.append(ModelSpec("reference", config.kl.reference, "kl.reference"))
    elif config.uses_reference:
        adapter = _initial_adapter(config.actor.lora)
        specs.append(ModelSpec("reference", config.model.path, "model.path", adapter=adapter))
    return specs + _teachers(config.teacher)


def _teachers(teacher: TeacherConfig) -> list[ModelSpec]:
    """A model that teaches several data sources is loaded once."""
    if not isinstance(teacher.path, dict):
        return [ModelSpec("teacher", teacher.path, "teacher.path")] if teacher.path else []
    sources_by_path: dict[str, list[str]] = {}
    for source, path in teacher.path.items():
        sources_by_path.setdefault(path, []).append(source)
    return [
        ModelSpec("teacher", path, f"teacher.path.{sources[0]}", sources=tuple(sources))
        for path, sources in sources_by_path.items()
    ]


def _if_enabled(lora: LoraConfig) -> LoraConfig | None:
    return lora if lora.enabled else None


def _initial_adapter(lora: LoraConfig) -> LoraConfig | None:
    """Returns the adapter that the run starts from. A new adapter changes nothing, so it is left out."""
    return lora if lora.path else None


@dataclass(frozen=True)
class ModelSettings:
    """The settings that all models of a run share. What differs between them is in their `ModelSpec`."""

    model: ModelConfig  # The actor's path, the compute dtype and the choice of kernels.
    memory: MemoryConfig
    reward: RewardConfig  # A reward model reads its label from here.
    temperature: float  # Log-probs are computed at the temperature of sampling.
    routing_replay: bool
    template: str  # The setting data.template.
    seed: int  # It initializes LoRA adapters.
    run_folder: str
    # What training has changed in the model's JSON files: for each file's name, the keys to set.
    file_changes: dict[str, dict[str, Any]] = field(default_factory=dict)


def model_settings(config: Config) -> ModelSettings:
    return ModelSettings(
        model=config.model,
        memory=config.memory,
        reward=config.reward,
        temperature=config.rollout.temperature,
        routing_replay=config.algorithm.routing_replay,
        template=config.data.template,
        seed=config.seed,
        run_folder=config.output.dir,
    )


def engine_shares_base(config: Config, ranks: int) -> bool:
    """Whether the torch engine samples with the trainer's frozen weights, which each rank must hold whole."""
    if config.rollout.ranks:  # The engine and the trainer are on different ranks.
        return False
    if config.rollout.quantization:  # The engine merges the adapter into its own 8-bit copy.
        return False
    parallel = config.parallel
    is_unsharded = ranks == 1 or parallel.shard == parallel.tensor == parallel.pipeline == 1
    is_on_device = "actor" not in config.memory.offload_layers
    return config.rollout.engine == "torch" and config.actor.lora.enabled and is_unsharded and is_on_device


def stays_on_device(spec: ModelSpec, config: Config, ranks: int) -> bool:
    """Whether the model is needed while the engine is awake, so that it cannot be offloaded."""
    return spec.role == "reward" or (spec.role == "actor" and engine_shares_base(config, ranks))
