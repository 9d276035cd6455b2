"""The memory of each side of a run with `rollout.ranks`. `fitting.choose` works on both."""

from dataclasses import replace

from shardline.config.resources import Resources
from shardline.config.schema import Config, LoraConfig
from shardline.config.sides import MAX_STAGED_FRACTION, holds_model, sampler_config
from shardline.plan.anatomy import ModelSizes
from shardline.plan.estimate import (
    BUCKETS_IN_FLIGHT,
    NO_ENGINE,
    EngineMemory,
    MemoryEstimate,
    Phases,
    Stage,
    Usage,
)
from shardline.runtime.device import DeviceKind


class TrainerEstimate(MemoryEstimate):
    """The `ranks` that only train. They have no engine and no reward model."""

    def __init__(
        self, config: Config, models: dict[str, ModelSizes], ranks: int, device_bytes: float, kind: DeviceKind
    ) -> None:
        own_models = {
            name: model
            for name, model in models.items()
            if holds_model(config.rollout, model.spec.role, only_samples=False)
        }
        super().__init__(config, own_models, ranks, device_bytes, kind)

    def host_bytes(self, resources: Resources) -> float:
        """Adds the copy of the actor's trained weights that is kept while a batch is sampled with them."""
        # The trained weights are as large as their gradients.
        copy_bytes = max(stage["actor"].gradient_bytes for stage in self.stages)
        return super().host_bytes(resources) + (copy_bytes if self.config.rollout.lag else 0)

    def _engine_memory(self) -> EngineMemory:
        return NO_ENGINE

    def _idle_engine(self, resources: Resources) -> Usage:
        return {}

    def _sampling(self, stage: Stage, resources: Resources) -> Phases:
        sending = self._at_rest(stage, resources, "actor")
        bucket_bytes = BUCKETS_IN_FLIGHT / 2 * self.config.rollout.bucket_mb * 2**20  # It receives none.
        sending["actor", "gathered"] = min(bucket_bytes, stage["actor"].weight_bytes)
        return {"load": super()._sampling(stage, resources)["load"], "update_weights": sending}


class SamplerEstimate(MemoryEstimate):
    """The `ranks` that only sample. They hold the engine, the reward model and the staged weights.

    The *staged* weights are this rank's share of the actor, on its way to the engines (`split/weights.py`).
    They have nothing to do with `stages`, which are those of a pipeline.
    """

    trains = False

    def __init__(
        self, config: Config, models: dict[str, ModelSizes], ranks: int, device_bytes: float, kind: DeviceKind
    ) -> None:
        # The engine never sleeps, but is planned with `release`, so that it gets all the memory that is free.
        # LoRA is left out, because the engine gets merged weights and shares none with a trainer.
        config = sampler_config(config)
        actor = replace(config.actor, lora=LoraConfig())
        config = replace(config, actor=actor, rollout=replace(config.rollout, release=True))
        own_models = {name: model for name, model in models.items() if name in ("actor", "reward")}
        super().__init__(config, own_models, ranks, device_bytes, kind)

        self._actor = self.stages[0].pop("actor")  # It only gives the engine its size.
        self.staged_bytes = self.resharded_bytes / ranks
        self.is_staged_on_device = self.staged_bytes <= MAX_STAGED_FRACTION * device_bytes

    def host_bytes(self, resources: Resources) -> float:
        return super().host_bytes(resources) + (0 if self.is_staged_on_device else self.staged_bytes)

    def _frozen_towers(self, stage: Stage) -> Usage:
        return super()._frozen_towers({"actor": self._actor})

    def _sampling(self, stage: Stage, resources: Resources) -> Phases:
        phases = super()._sampling(stage, resources)
        if self.is_staged_on_device or not self.kind.has_own_memory:
            for name in ("update_weights", "gen"):
                phases[name]["actor", "weights"] = self.staged_bytes
        if self.engine.preallocates:  # The engine never sleeps.
            phases["update_weights"]["engine", "KV cache"] = phases["gen"]["engine", "KV cache"]
        return phases
