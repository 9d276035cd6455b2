"""The models of a run: the one list that loading, the plan, offloading and checkpoints read."""

from dataclasses import dataclass
from typing import Any, Literal

from shardline.config.schema import Config, LoraConfig, OptimizerConfig, Role


@dataclass(frozen=True)
class ModelSpec:
    role: Role
    path: str
    key: str  # the setting that gave the path
    head: Literal["tokens", "values", "classes"] = "tokens"
    optimizer: OptimizerConfig | None = None  # None: frozen
    adapter: LoraConfig | None = None  # with one, the weights are frozen
    shares_base_with: Role | None = None  # whose frozen weights it shares

    @property
    def trains_weights(self) -> bool:
        return self.optimizer is not None and self.adapter is None


def model_specs(config: Config, training: bool = True) -> dict[Role, ModelSpec]:
    """Without training, only a frozen actor and the reward model."""
    path, actor, critic = config.model.path, config.actor, config.critic
    start = actor.lora if actor.lora.path else None  # the adapter as the run found it

    def other(role: Role, key: str, given: str | None, frozen: bool, **rest: Any) -> ModelSpec:
        shares = frozen and actor.lora.enabled and given in (None, path)
        return ModelSpec(
            role,
            given or path,
            key if given else "model.path",
            shares_base_with="actor" if shares else None,
            **rest,
        )

    if not training:
        specs = [ModelSpec("actor", path, "model.path", adapter=start)]
    else:
        specs = [
            ModelSpec(
                "actor", path, "model.path", "tokens", actor, actor.lora if actor.lora.enabled else None
            )
        ]
    if training and config.uses_critic:
        adapter = critic.lora if critic.lora.enabled else None
        specs.append(
            other(
                "critic",
                "critic.path",
                critic.path,
                bool(adapter),
                head="values",
                optimizer=critic,
                adapter=adapter,
            )
        )
    if training and config.uses_reference:
        given = config.kl.reference
        specs.append(other("reference", "kl.reference", given, True, adapter=None if given else start))
    if training and config.teacher.path:
        specs.append(other("teacher", "teacher.path", config.teacher.path, True))
    if config.reward.model:
        specs.append(ModelSpec("reward", config.reward.model, "reward.model", "classes"))
    return {spec.role: spec for spec in specs}


def engine_shares_base(config: Config, ranks: int) -> bool:
    """Whether the torch engine can sample with the trainer's own frozen weights: each rank has them whole."""
    parallel = config.parallel
    whole = ranks == 1 or parallel.shard == parallel.tensor == parallel.pipeline == 1
    on_device = "actor" not in config.memory.offload_layers
    return config.rollout.engine == "torch" and config.actor.lora.enabled and whole and on_device


def stays_on_device(spec: ModelSpec, config: Config, ranks: int) -> bool:
    """Those that are needed while the engine is awake are not offloaded."""
    return spec.role == "reward" or (spec.role == "actor" and engine_shares_base(config, ranks))
