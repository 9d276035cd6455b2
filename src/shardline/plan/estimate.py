"""Adds up the bytes on the fullest rank in each phase of a step.

The result is a table with one entry for each phase, owner and purpose. For example,
`estimate.phases(resources)["update_actor"]["actor", "gradients"]` is the size of the actor's gradients during
its update. Phases have the names of the `timing_s/` metrics.
"""

import math
from dataclasses import dataclass

from shardline.config.models import engine_shares_base, stays_on_device
from shardline.config.resources import Resources
from shardline.config.schema import Config, Role
from shardline.model.extra_outputs import MAX_TOP_K_NUMBERS
from shardline.model.quantizable import Quantizable
from shardline.plan.activations import FLOAT32_BYTES, GroupShape
from shardline.plan.anatomy import ModelSizes
from shardline.plan.footprint import Footprint, PassMemory, TrainerSetup
from shardline.runtime.device import DeviceKind
from shardline.weights.fbgemm_layout import SCALE_BYTES, fbgemm_layout

Usage = dict[tuple[str, str], float]  # bytes by owner (a role, "tower" or "engine") and purpose
Phases = dict[str, Usage]
Stage = dict[str, Footprint]  # the models on a rank of one pipeline stage

# The phase in which each model scores the samples, without gradients.
SCORING_PHASES: dict[Role, str] = {
    "reference": "ref",
    "teacher": "teacher",
    "actor": "old_log_prob",
    "reward": "reward",
    "critic": "values",
}
MAX_ENGINE_FRACTION = 0.85  # of the device, for the engine and whatever stays beside it
MAX_KV_CACHE_FRACTION = 0.25  # of the device; the plan does not insist on a larger KV cache
ASSUMED_ROW_TOKENS = 4096  # of a supervised row, if neither the config nor the model limits it
BUCKETS_IN_FLIGHT = 4  # While weights go to the engine, a rank sends two buckets and receives two.
QUANTIZING_BUCKETS = 6  # Quantizing holds one more bucket, and its rotated and scaled copies in float32.


@dataclass(frozen=True)
class EngineMemory:
    """What the rollout engine needs on one rank."""

    preallocates: bool  # SGLang and vLLM take their whole fraction of the device at start-up.
    weight_bytes: float  # without the weights that it shares with the trainer
    read_weight_bytes: float  # what a decoding step reads, shared weights included
    sequence_cache_bytes: float  # the KV cache of one sequence at full length
    cache_bytes: float  # the KV cache that the plan asks for
    element_bytes: int = 0  # of its weights, apart from quantized ones
    quantized_parameters: int = 0  # the weights that take one byte each


NO_ENGINE = EngineMemory(
    preallocates=False, weight_bytes=0, read_weight_bytes=0, sequence_cache_bytes=0, cache_bytes=0
)


def _group_shape(config: Config) -> GroupShape:
    if not config.is_supervised:
        return GroupShape(
            config.data.max_prompt_tokens, config.response_tokens, config.rollout.samples_per_prompt
        )
    # At worst, all of a row is trained, and a pair's answers share nothing. A pair runs as one sequence.
    answers_per_row = 1 if config.train.method == "sft" else 2
    tokens = answers_per_row * (config.data.max_tokens or ASSUMED_ROW_TOKENS)
    return GroupShape(prompt_tokens=1, response_tokens=tokens - 1, samples_per_prompt=1)


class MemoryEstimate:
    """The memory of a whole run, with every prompt and response as long as the config allows."""

    trains = True  # Only the sampling ranks of a split do not.

    def __init__(
        self,
        config: Config,
        models: dict[str, ModelSizes],
        ranks: int,
        device_bytes: float,
        kind: DeviceKind,
    ) -> None:
        self.config = config
        self.models = models
        self.ranks = ranks
        self.device_bytes = device_bytes
        self.kind = kind
        self.group = _group_shape(config)

        setup = TrainerSetup(
            ranks, kind, config.parallel, config.model, self.group, config.memory.offload_layers
        )
        self.stages: list[Stage] = []
        for stage in range(config.parallel.pipeline):
            self.stages.append({role: Footprint(model, setup, stage) for role, model in models.items()})
        self.engine = NO_ENGINE if config.is_supervised else self._engine_memory()

        # The tokens on one rank: of one sequence, of one update, and of one step.
        # A token budget above an update's or a step's tokens would never be filled.
        train = config.train
        self.sequence_tokens = ceil_div(self.group.sequence_tokens, config.parallel.sequence)
        self.update_tokens = self._tokens_per_rank(train.prompts_per_update or train.prompts_per_step)
        self.step_tokens = self._tokens_per_rank(train.prompts_per_step)

    @property
    def has_engine(self) -> bool:
        return self.engine is not NO_ENGINE

    def _tokens_per_rank(self, num_prompts: int) -> int:
        """Returns a rank's even share of these groups, plus one sequence for an uneven split."""
        parallel = self.config.parallel
        ranks_per_token = parallel.tensor * parallel.pipeline  # All these ranks process the same tokens.
        return num_prompts * self.group.packed_tokens * ranks_per_token // self.ranks + self.sequence_tokens

    def _engine_memory(self) -> EngineMemory:
        rollout = self.config.rollout
        actor = self.models["actor"]
        element_bytes = self.stages[0]["actor"].element_bytes
        engine_ranks = rollout.tensor_parallel
        preallocates = rollout.engine != "torch"
        if rollout.engine == "auto":
            preallocates = self.kind.fast_path and not rollout.quantization

        read_weight_bytes = element_bytes * actor.parameters / engine_ranks
        weight_bytes = read_weight_bytes
        if engine_shares_base(self.config, self.ranks) and self.kind.has_own_memory:
            # The engine still has its own copy of the experts, because it merges the adapter into them.
            expert_parameters = sum(block.expert_parameters for block in actor.blocks)
            weight_bytes = element_bytes * (expert_parameters + actor.adapter_parameters)
        quantized_parameters = 0
        if rollout.quantization:
            quantizable = actor.quantizable(on_gpu=self.kind.fast_path)
            quantized_parameters = quantizable.numel
            read_weight_bytes -= (element_bytes - 1) * quantized_parameters
            read_weight_bytes += FLOAT32_BYTES * quantizable.num_rows  # the scales
            weight_bytes = read_weight_bytes + self._quantized_padding_bytes(quantizable)
            if actor.tied and quantizable.head:  # The embedding stays beside the head's quantized copy.
                weight_bytes += element_bytes * actor.embedding_parameters
        weight_bytes += element_bytes * actor.own_tower_parameters  # Each rank has a whole copy.

        token_bytes = element_bytes * _cached_elements_per_token(actor, engine_ranks, preallocates)
        state_bytes = FLOAT32_BYTES * sum(block.mixer.state_elements for block in actor.blocks) / engine_ranks
        sequence_bytes = token_bytes * self.group.sequence_tokens + state_bytes

        num_samples = self.config.train.prompts_per_step * rollout.samples_per_prompt
        num_running = min(ceil_div(num_samples * engine_ranks, self.ranks), rollout.max_sequences)
        cache_bytes = min(sequence_bytes * num_running, MAX_KV_CACHE_FRACTION * self.device_bytes)
        return EngineMemory(
            preallocates=preallocates,
            weight_bytes=weight_bytes,
            read_weight_bytes=read_weight_bytes,
            sequence_cache_bytes=sequence_bytes,
            cache_bytes=max(sequence_bytes, cache_bytes),
            element_bytes=element_bytes,
            quantized_parameters=quantized_parameters,
        )

    def _quantized_padding_bytes(self, quantizable: Quantizable) -> float:
        """The memory that FBGEMM adds. The plan assumes the worse case, a CPU without int8 dot products."""
        if self.kind.fast_path:
            return 0
        max_response_tokens = max(self.config.response_tokens, self.config.rollout.longest_response)
        padding_bytes = 0.0
        for source in quantizable.sources:
            layout = fbgemm_layout(source.in_features, max_response_tokens)
            if layout:
                num_rows = math.prod(source.shape) // source.in_features
                padding_bytes += num_rows * (layout.row_bytes - source.in_features - SCALE_BYTES)
        return padding_bytes

    @property
    def resharded_bytes(self) -> float:
        """The size of the actor as it travels to an engine, which is before any quantization."""
        return self.engine.element_bytes * self.models["actor"].parameters

    def phases(self, resources: Resources) -> Phases:
        """Returns all phases of a step."""
        return self.sampling(resources) | self.scoring(resources) | self.updating(resources)

    def sampling(self, resources: Resources) -> Phases:
        """Returns the phases in which no trained model computes: loading, the weight update and sampling."""
        return _fullest([self._sampling(stage, resources) for stage in self.stages])

    def scoring(self, resources: Resources) -> Phases:
        """Returns the phases that run a model without gradients."""
        return _fullest([self._scoring(stage, resources) for stage in self.stages])

    def updating(self, resources: Resources) -> Phases:
        """Returns the phases that train a model."""
        # A full pack that saves its activations can take more than a longer sequence that recomputes them.
        full_pack = self.updating_on(min(resources.max_tokens, self.update_tokens), resources)
        longest_sequence = self.updating_on(self.sequence_tokens, resources)
        return _fullest([full_pack, longest_sequence])

    def updating_on(self, tokens: int, resources: Resources) -> Phases:
        """Returns the phases that train a model, for packs with `tokens` tokens on a rank."""
        return _fullest([self._updating(stage, resources, tokens) for stage in self.stages])

    def bytes_beside_engine(self, resources: Resources) -> float:
        """Returns what the models hold while the engine samples.

        This includes Adam's state, which does not exist yet when the engine starts.
        """
        return max(_model_bytes(self._sampling(stage, resources).get("gen", {})) for stage in self.stages)

    def cache_pool_bytes(self, resources: Resources) -> float:
        """Returns what the engine's fraction of the device leaves for its KV cache."""
        return resources.engine_fraction * self.device_bytes - self.engine.weight_bytes

    def host_bytes(self, resources: Resources) -> float:
        """Returns a rank's host memory for offloaded models, a teacher's top k, and writing a checkpoint."""
        return FLOAT32_BYTES * self._top_k_numbers() + max(
            sum(self._host_bytes(model, resources) for model in stage.values()) for stage in self.stages
        )

    def _top_k_numbers(self) -> int:
        """Returns how many ids and log-probs `teacher.top_k` adds to a step's batch."""
        num_samples = self.config.train.prompts_per_step * self.group.samples_per_prompt
        return 2 * self.config.teacher.top_k * num_samples * self.group.response_tokens

    def _host_bytes(self, model: Footprint, resources: Resources) -> float:
        # A checkpoint is written from a copy of the trained weights and of their two moments. The moments
        # are `optimizer_bytes`, and the weights are half as large.
        num_bytes = model.optimizer_bytes * 1.5
        if self._is_offloaded(model, resources):
            num_bytes += model.weight_bytes
            if not model.frozen:
                num_bytes += model.optimizer_bytes
        if model.on_host:
            num_bytes += model.gradient_bytes
        return num_bytes

    def _is_offloaded(self, model: Footprint, resources: Resources) -> bool:
        """Whether the model's weights are in host memory while it is idle."""
        if model.on_host:
            return True
        if stays_on_device(model.model.spec, self.config, self.ranks):
            return False
        return resources.offload and self.kind.has_own_memory

    def _at_rest(
        self, stage: Stage, resources: Resources, active: str | None = None, updating: bool = False
    ) -> Usage:
        """Returns the weights and optimizer states on the device during the phase of the `active` model."""
        needed_role = None
        if active:
            needed_role = self.models[active].spec.shares_base_with or active

        usage: Usage = {}
        for role, model in stage.items():
            resident = not self._is_offloaded(model, resources)
            onloaded = role == needed_role and not model.on_host
            usage[role, "weights"] = model.adapter_bytes
            if resident or onloaded:
                usage[role, "weights"] += model.weight_bytes
            # The optimizer of an adapter is never offloaded.
            has_optimizer = resident or model.frozen or (onloaded and updating)
            usage[role, "optimizer"] = model.optimizer_bytes if has_optimizer else 0
        return usage | self._frozen_towers(stage) | self._idle_engine(resources)

    def _frozen_towers(self, stage: Stage) -> Usage:
        """Every rank holds one whole frozen tower for each model path, and never offloads it."""
        bytes_by_path = {}
        for footprint in stage.values():
            tower = footprint.model.tower
            if tower and tower.is_shared:
                bytes_by_path[footprint.model.spec.path] = footprint.element_bytes * tower.parameters
        return {("tower", "weights"): sum(bytes_by_path.values())} if bytes_by_path else {}

    def _idle_engine(self, resources: Resources) -> Usage:
        """Returns what the engine keeps on the device while it does not sample."""
        if self.config.rollout.release:
            return {}
        cache_bytes = self.cache_pool_bytes(resources) if self.engine.preallocates else 0
        return {("engine", "weights"): self.engine.weight_bytes, ("engine", "KV cache"): cache_bytes}

    def _sampling(self, stage: Stage, resources: Resources) -> Phases:
        engine = self.engine
        loading: Usage = {
            (role, "weights"): model.weight_bytes for role, model in stage.items() if not model.on_host
        }
        loading |= self._frozen_towers(stage)
        if self.config.is_supervised:
            return {"load": loading}

        sending = self._at_rest(stage, resources, "actor")
        num_buckets = BUCKETS_IN_FLIGHT + (QUANTIZING_BUCKETS if engine.quantized_parameters else 0)
        bucket_bytes = num_buckets * self.config.rollout.bucket_mb * 2**20
        sending["engine", "weights"] = engine.weight_bytes
        sending["engine", "gathered"] = min(bucket_bytes, engine.weight_bytes)

        generating = self._at_rest(stage, resources)
        # SGLang and vLLM fill their whole fraction with KV cache. The plan counts only the cache that the
        # run needs, unless that fraction is more than the models leave free.
        free_fraction = MAX_ENGINE_FRACTION - _model_bytes(generating) / self.device_bytes
        cache_bytes = self.cache_pool_bytes(resources)
        if not (engine.preallocates and resources.engine_fraction > free_fraction):
            cache_bytes = min(cache_bytes, engine.cache_bytes)
        generating["engine", "weights"] = engine.weight_bytes
        generating["engine", "KV cache"] = max(engine.sequence_cache_bytes, cache_bytes)
        if "reward" in stage:  # A reward model may score between two rounds of sampling.
            generating |= self._scoring_pass(stage, "reward", resources)

        return {"load": loading, "update_weights": sending, "gen": generating}

    def _scoring(self, stage: Stage, resources: Resources) -> Phases:
        phases = {}
        for role, phase in SCORING_PHASES.items():
            if role not in stage:
                continue
            if self.config.is_supervised and role == "actor":
                phase = "testing"  # Its only pass without gradients is the validation.
            usages = [  # Several teachers take turns in one phase.
                self._at_rest(stage, resources, name) | self._scoring_pass(stage, name, resources)
                for name, model in self.models.items()
                if model.spec.role == role
            ]
            phases[phase] = max(usages, key=total)
        return phases

    def _scoring_pass(self, stage: Stage, name: str, resources: Resources) -> Usage:
        # A sequence that is longer than the budget gets a pack of its own.
        tokens = max(self.sequence_tokens, min(resources.max_tokens_no_grad, self.step_tokens))
        usage = _as_usage(name, stage[name].inference_peak(tokens, resources))
        if self.models[name].spec.role == "teacher":
            usage[name, "activations"] += FLOAT32_BYTES * min(self._top_k_numbers(), MAX_TOP_K_NUMBERS)
        return usage

    def _updating(self, stage: Stage, resources: Resources, tokens: int) -> Phases:
        phases = {}
        for role, model in reversed(stage.items()):  # The critic is updated before the actor.
            if model.has_optimizer:
                at_rest = self._at_rest(stage, resources, role, updating=True)
                phases[f"update_{role}"] = at_rest | _as_usage(role, model.training_peak(tokens, resources))
        return phases


def total(usage: Usage) -> float:
    """Returns the bytes of one phase."""
    return sum(usage.values())


def peak(phases: Phases) -> float:
    """Returns the bytes of the fullest phase."""
    return max(map(total, phases.values()), default=0)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _cached_elements_per_token(actor: ModelSizes, engine_ranks: int, caches_latents: bool) -> int:
    """Returns the elements that a token adds to the KV cache on one rank of an engine."""
    heads_by_layer = [block.heads for block in actor.blocks if block.heads.num_heads]
    if actor.latent_width and caches_latents:
        return actor.latent_width * len(heads_by_layer)
    # A key and a value for each of the rank's KV heads, of which it has at least one.
    return sum(2 * max(1, heads.num_kv_heads // engine_ranks) * heads.head_dim for heads in heads_by_layer)


def _as_usage(role: str, memory: PassMemory) -> Usage:
    return {
        (role, "gradients"): memory.gradients,
        (role, "gathered"): memory.gathered,
        (role, "activations"): memory.activations,
    }


def _model_bytes(usage: Usage) -> float:
    return sum(num_bytes for (owner, _), num_bytes in usage.items() if owner != "engine")


def _fullest(candidates: list[Phases]) -> Phases:
    """Picks for each phase the candidate that takes the most memory."""
    return {name: max((phases[name] for phases in candidates), key=total) for name in candidates[0]}
