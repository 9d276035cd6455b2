"""Searches for the simplest layout with which a run fits its devices, for the advice of `--plan`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from shardline.config.resources import Resources
from shardline.config.schema import LoraConfig, ParallelConfig
from shardline.errors import UserError
from shardline.model.probe.checks import layout_problem
from shardline.plan.anatomy import model_sizes
from shardline.plan.estimate import MAX_ENGINE_FRACTION, MemoryEstimate, peak
from shardline.plan.fitting import TARGET_FRACTION

MAX_RANKS = 4096
SUGGESTED_LORA_RANK = 32
# The largest sizes that are tried. Tensor parallel ranks have to stay within one node.
MAX_PIPELINE = 16
MAX_TENSOR = 8
MAX_EXPERT = 64
MAX_SEQUENCE = 32
# A layout is judged with the settings that take the least memory.
SMALLEST_RESOURCES = Resources(
    max_tokens=1, max_tokens_no_grad=1, recompute=True, offload=True, engine_fraction=MAX_ENGINE_FRACTION
)


def find_layout(estimate: MemoryEstimate, max_ranks: int = MAX_RANKS) -> MemoryEstimate | None:
    """Returns the run on the simplest layout that fits: on the same ranks, or on twice as many, and so on."""

    @cache
    def models_support(parallel: ParallelConfig) -> bool:
        # A reward model falls back to FSDP2 alone, so it rules out no layout.
        models = [model for model in estimate.models.values() if model.spec.head != "classes"]
        return not any(layout_problem(model.parts, model.capabilities, parallel) for model in models)

    engine_sizes = _engine_sizes(estimate)
    ranks = estimate.ranks
    while engine_sizes and ranks <= max(max_ranks, estimate.ranks):
        # The sampling ranks of a split have no layout but the engine's.
        parallel = estimate.config.parallel
        layouts = _layouts(parallel, ranks) if estimate.trains else iter([parallel])
        for parallel in filter(models_support, layouts):
            found = _try_layout(estimate, ranks, parallel, engine_sizes)
            if found:
                return found
        ranks *= 2
    return None


def find_layout_with_lora(estimate: MemoryEstimate) -> MemoryEstimate | None:
    """Returns a run that fits the same ranks by training adapters in place of weights, if there is one."""
    config = estimate.config
    sections: dict[str, Any] = {}
    for role, model in estimate.models.items():
        if model.spec.trains_weights:
            sections[role] = replace(getattr(config, role), lora=LoraConfig(rank=SUGGESTED_LORA_RANK))
    if not sections or not estimate.trains:
        return None

    rollouts = [config.rollout]
    # The torch engine can share the trainer's frozen weights.
    if config.rollout.engine != "torch" and estimate.has_engine:
        rollouts.append(replace(config.rollout, engine="torch"))
    for rollout in rollouts:
        trial = replace(config, rollout=rollout, **sections)
        with suppress(UserError):  # The model may have no layer that an adapter fits.
            adapted = type(estimate)(
                trial, model_sizes(trial), estimate.ranks, estimate.device_bytes, estimate.kind
            )
            found = find_layout(adapted, max_ranks=estimate.ranks)
            if found:
                return found
    return None


def _try_layout(
    estimate: MemoryEstimate, ranks: int, parallel: ParallelConfig, engine_sizes: list[int]
) -> MemoryEstimate | None:
    """Returns the run on this layout with the smallest engine that fits, or None if nothing fits."""
    limit_bytes = TARGET_FRACTION * estimate.device_bytes
    trial = _on_layout(estimate, ranks, parallel, engine_size=1)
    if peak(trial.scoring(SMALLEST_RESOURCES) | trial.updating(SMALLEST_RESOURCES)) > limit_bytes:
        return None
    for engine_size in engine_sizes:
        if ranks % engine_size == 0:
            trial = _on_layout(estimate, ranks, parallel, engine_size)
            if peak(trial.sampling(SMALLEST_RESOURCES)) <= limit_bytes:
                return trial
    return None


def _on_layout(
    estimate: MemoryEstimate, ranks: int, parallel: ParallelConfig, engine_size: int
) -> MemoryEstimate:
    """Returns the same run on another layout, with every memory setting on `auto`."""
    config = estimate.config
    expert_ranks = config.rollout.expert_parallel
    if engine_size % expert_ranks:
        expert_ranks = 1
    if expert_ranks > 1 and config.rollout.engine == "vllm":  # vLLM spreads experts over all of its ranks.
        expert_ranks = engine_size
    rollout = replace(
        config.rollout,
        tensor_parallel=engine_size,
        expert_parallel=expert_ranks,
        memory_fraction="auto",
        release=True,
    )
    config = replace(
        config,
        parallel=parallel,
        rollout=rollout,
        train=replace(config.train, max_tokens_per_rank="auto", max_tokens_no_grad="auto"),
        memory=replace(config.memory, offload="auto", recompute="auto", keep_gathered="auto"),
    )
    return type(estimate)(config, estimate.models, ranks, estimate.device_bytes, estimate.kind)


def _engine_sizes(estimate: MemoryEstimate) -> list[int]:
    """Returns the values of `rollout.tensor_parallel` that suit the actor's heads and hold its weights."""
    actor = estimate.models["actor"]
    max_size = actor.num_heads if estimate.engine.preallocates else 1  # The torch engine runs on one rank.
    sizes = []
    for size in _powers_of_two(max_size):
        suits_kv_heads = actor.num_kv_heads % size == 0 or size % actor.num_kv_heads == 0
        if actor.num_heads % size or not suits_kv_heads:
            continue
        engine = _on_layout(estimate, size, ParallelConfig(), size).engine
        if engine.weight_bytes < TARGET_FRACTION * estimate.device_bytes:
            sizes.append(size)
    return sizes


def _layouts(base: ParallelConfig, ranks: int) -> Iterator[ParallelConfig]:
    """Yields the layouts that divide `ranks`, the cheapest first."""
    all_sizes = product(*map(_powers_of_two, (MAX_PIPELINE, MAX_TENSOR, MAX_EXPERT, MAX_SEQUENCE)))
    for pipeline, tensor, expert, sequence in sorted(all_sizes, key=lambda sizes: (_cost(*sizes), sizes)):
        if ranks % (pipeline * tensor * max(expert, sequence)) == 0:
            yield replace(
                base, shard="auto", sequence=sequence, tensor=tensor, pipeline=pipeline, expert=expert
            )


def _cost(pipeline: int, tensor: int, expert: int, sequence: int) -> float:
    """A pipeline has bubbles, and tensor ranks communicate in every layer, so these two cost the most."""
    return pipeline**2 * tensor**2 * expert**0.5 * sequence


def _powers_of_two(limit: int) -> list[int]:
    return [1 << power for power in range(limit.bit_length())]
