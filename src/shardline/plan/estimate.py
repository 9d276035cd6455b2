"""The bytes on the fullest rank in each phase of a step."""

from shardline.config.models import engine_shares_base, stays_on_device
from shardline.config.resources import Resources
from shardline.config.schema import Config, Role
from shardline.plan.anatomy import Anatomy
from shardline.plan.footprint import Footprint
from shardline.runtime.device import DeviceKind

Usage = dict[tuple[str, str], float]  # (model, what for) -> bytes
Phases = dict[str, Usage]

SCORING_PHASES: dict[Role, str] = {
    "reference": "ref",
    "teacher": "teacher",
    "actor": "old_log_prob",
    "reward": "reward",
    "critic": "values",
}
ENGINE_SHARE = 0.85  # of the device: the most for the engine and whatever stays beside it
KV_SHARE = 0.25  # of the device: the most KV cache that the plan insists on


class Estimate:
    """Every prompt and response is taken to be as long as the config allows."""

    def __init__(
        self, config: Config, models: dict[Role, Anatomy], ranks: int, device_bytes: float, kind: DeviceKind
    ) -> None:
        self.config, self.models, self.ranks = config, models, ranks
        self.device_bytes, self.kind = device_bytes, kind
        parallel, rollout, train = config.parallel, config.rollout, config.train
        self.stages = [
            {role: Footprint(model, config, ranks, kind, stage) for role, model in models.items()}
            for stage in range(parallel.pipeline)
        ]
        prompt, response = config.data.max_prompt_tokens, config.response_tokens
        self.longest = -(-(prompt + response) // parallel.sequence)  # one sequence's tokens on a rank

        def share(prompts: int) -> int:
            tokens = prompts * (prompt + rollout.samples_per_prompt * response)
            return tokens * parallel.tensor * parallel.pipeline // ranks + self.longest

        # A larger token budget than these is never filled.
        self.update_tokens = share(train.prompts_per_update or train.prompts_per_step)
        self.step_tokens = share(train.prompts_per_step)

        actor, size, split = models["actor"], self.stages[0]["actor"].size, rollout.tensor_parallel
        self.serving = rollout.engine in ("sglang", "vllm") or (rollout.engine == "auto" and kind.fast_path)
        attending = [block.heads for block in actor.blocks if block.heads.queries]
        per_token = sum(2 * max(1, heads.kv // split) * heads.width for heads in attending)
        per_token = actor.latent * len(attending) if actor.latent and self.serving else per_token
        sequence = (
            size * per_token * (prompt + response) + 4 * sum(block.state for block in actor.blocks) / split
        )
        samples = -(-train.prompts_per_step * rollout.samples_per_prompt * split // ranks)
        self.engine_weights, self.least_kv_cache = size * actor.parameters / split, sequence
        self.weights_read = self.engine_weights
        if engine_shares_base(config, ranks) and kind.own_memory:  # but for experts, which it merges
            self.engine_weights = size * (sum(block.experts for block in actor.blocks) + actor.adapter)
        self.kv_cache = max(
            sequence, min(sequence * min(samples, rollout.max_sequences), KV_SHARE * device_bytes)
        )

    def sampling(self, resources: Resources) -> Phases:
        """The phases in which no trained model computes."""
        return _fullest([self._sampling(stage, resources) for stage in self.stages])

    def scoring(self, resources: Resources) -> Phases:
        return _fullest([self._scoring(stage, resources) for stage in self.stages])

    def updating(self, resources: Resources) -> Phases:
        """A full pack that keeps its activations may take more than a longer sequence that does not."""
        packs = min(resources.max_tokens, self.update_tokens), self.longest
        return _fullest([self.updating_on(tokens, resources) for tokens in packs])

    def updating_on(self, tokens: int, resources: Resources) -> Phases:
        return _fullest([self._updating(stage, resources, tokens) for stage in self.stages])

    def phases(self, resources: Resources) -> Phases:
        return self.sampling(resources) | self.scoring(resources) | self.updating(resources)

    def beside_engine(self, resources: Resources) -> float:
        """What the models hold while the engine samples, with Adam's state, which comes after its start."""
        return max(_of_models(self._sampling(stage, resources)["gen"]) for stage in self.stages)

    def host(self, resources: Resources) -> float:
        """Host memory for the offloaded models, and for the copy from which a checkpoint is written."""
        return max(
            sum(
                (model.weights + model.optimizer * (not model.frozen)) * self._leaves(model, resources)
                + model.optimizer * 1.5
                + model.gradients * model.on_host
                for model in stage.values()
            )
            for stage in self.stages
        )

    def _leaves(self, model: Footprint, resources: Resources) -> bool:
        resident = stays_on_device(model.model.spec, self.config, self.ranks)
        offloads = resources.offload and self.kind.own_memory and not resident
        return model.on_host or offloads

    def _resting(
        self,
        stage: dict[Role, Footprint],
        resources: Resources,
        active: Role | None = None,
        updates: bool = False,
    ) -> Usage:
        usage: Usage = {}
        owner = (self.models[active].spec.shares_base_with or active) if active else None
        for role, model in stage.items():
            stays, comes = not self._leaves(model, resources), role == owner and not model.on_host
            usage[role, "weights"] = model.weights * (stays or comes) + model.adapter
            usage[role, "optimizer"] = model.optimizer * (stays or model.frozen or (comes and updates))
        if not self.config.rollout.release:
            pool = resources.engine_fraction * self.device_bytes - self.engine_weights
            usage |= {("engine", "weights"): self.engine_weights, ("engine", "KV cache"): pool * self.serving}
        return usage

    def _sampling(self, stage: dict[Role, Footprint], resources: Resources) -> Phases:
        engine = {("engine", "weights"): self.engine_weights}
        buckets = min(4 * self.config.rollout.bucket_mb * 2**20, self.engine_weights)  # two each way
        pool = resources.engine_fraction * self.device_bytes - self.engine_weights
        resting = self._resting(stage, resources)
        # SGLang or vLLM takes its whole share, which matters only if that was set to more than is left.
        left = ENGINE_SHARE - _of_models(resting) / self.device_bytes
        too_much = self.serving and resources.engine_fraction > left
        cache = max(self.least_kv_cache, pool if too_much else min(pool, self.kv_cache))
        phases: Phases = {
            "load": {(role, "weights"): model.weights for role, model in stage.items() if not model.on_host},
            "update_weights": self._resting(stage, resources, "actor")
            | engine
            | {("engine", "gathered"): buckets},
            "gen": resting | engine | {("engine", "KV cache"): cache},
        }
        if "reward" in stage:  # it may score between rounds of sampling
            phases["gen"] |= _of(
                "reward", stage["reward"].inference(self._no_grad_tokens(resources), resources)
            )
        return phases

    def _no_grad_tokens(self, resources: Resources) -> int:
        return max(self.longest, min(resources.max_tokens_no_grad, self.step_tokens))

    def _scoring(self, stage: dict[Role, Footprint], resources: Resources) -> Phases:
        return {
            name: self._resting(stage, resources, role)
            | _of(role, stage[role].inference(self._no_grad_tokens(resources), resources))
            for role, name in SCORING_PHASES.items()
            if role in stage
        }

    def _updating(self, stage: dict[Role, Footprint], resources: Resources, tokens: int) -> Phases:
        return {
            f"update_{role}": self._resting(stage, resources, role, updates=True)
            | _of(role, model.training(tokens, resources))
            for role, model in reversed(stage.items())
            if model.loss_mask
        }


def _of(role: str, parts: dict[str, float]) -> Usage:
    return {(role, purpose): size for purpose, size in parts.items()}


def _of_models(usage: Usage) -> float:
    return sum(size for (owner, _), size in usage.items() if owner != "engine")


def _fullest(stages: list[Phases]) -> Phases:
    return {name: max((stage[name] for stage in stages), key=total) for name in stages[0]}


def total(usage: Usage) -> float:
    return sum(usage.values())


def peak(phases: Phases) -> float:
    return max(map(total, phases.values()), default=0)
