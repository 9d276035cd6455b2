"""Searches for the settings, and for the layout, with which a run fits its devices."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product

from shardline.config.resources import Resources
from shardline.config.schema import ParallelConfig
from shardline.model.probe.checks import layout_problem
from shardline.plan.estimate import ENGINE_SHARE, Estimate, Phases, peak

ROOMY = 0.8  # of the device: what `auto` fills. The rest is for fragmentation, kernels and NCCL.
DECENT_TOKENS = 4096  # rather save memory in another way than make packs smaller
MOST_RANKS = 4096
LONGEST_PACK = 1 << 22


def choose(estimate: Estimate) -> Resources:
    """The fastest settings that keep every phase within 80% of the device, else the thriftiest."""
    memory, limit = estimate.config.memory, ROOMY * estimate.device_bytes
    offloads = _options(memory.offload, (False, True) if estimate.kind.own_memory else (False,))
    decent = min(DECENT_TOKENS, estimate.kind.pack_tokens, estimate.update_tokens)
    for recompute, offload, keep_gathered in product(
        _options(memory.recompute, (False, True)), offloads, _options(memory.keep_gathered, (True, False))
    ):
        resources = _complete(estimate, Resources(1, 1, recompute, keep_gathered, offload))
        engine_fits = offload == offloads[-1] or peak(estimate.sampling(resources)) <= limit
        passes_fit = peak(estimate.scoring(resources) | estimate.updating(resources)) <= limit
        packs_decent = resources.max_tokens >= decent
        if estimate.config.train.max_tokens_per_rank != "auto":
            packs_decent = recompute or not resources.recomputed_share(
                min(resources.max_tokens, estimate.update_tokens)
            )
        if engine_fits and passes_fit and packs_decent:
            break
    return resources


def _options(setting: bool | str, fastest_first: tuple[bool, ...]) -> tuple[bool, ...]:
    return (setting,) if isinstance(setting, bool) else fastest_first


def _complete(estimate: Estimate, resources: Resources) -> Resources:
    """Adds the engine's share, the token budgets, and how far packs must be recomputed.

    `resources.recompute` comes in as whether a pack that fills its budget may be.
    """
    train, rollout, device = estimate.config.train, estimate.config.rollout, estimate.device_bytes
    least = (estimate.engine_weights + estimate.least_kv_cache) / device
    wanted = (estimate.engine_weights + estimate.kv_cache) / device

    def fitting(phases: Callable[[int], Phases]) -> int:
        """The most tokens that fit, or 0."""
        return bisect_right(range(1, LONGEST_PACK), ROOMY * device, key=lambda tokens: peak(phases(tokens)))

    def budget(setting: int | str, fits: int, most: int, floor: int) -> int:
        if isinstance(setting, int):
            return setting
        return most if fits >= most else max(min(floor, most), fits // 256 * 256)

    # An engine that keeps its KV cache gets what it needs, and the passes what is left.
    keeps = not rollout.release and estimate.serving
    fraction = max(wanted, 0.1) if rollout.memory_fraction == "auto" else rollout.memory_fraction
    resources = replace(resources, engine_fraction=min(fraction, 1.0))
    plain, recomputing = (
        fitting(partial(estimate.updating_on, resources=replace(resources, recompute=every_block)))
        for every_block in (False, True)
    )
    scoring = fitting(lambda tokens: estimate.scoring(replace(resources, max_tokens_no_grad=tokens)))
    most, most_no_grad = estimate.kind.pack_tokens, estimate.kind.pack_tokens_no_grad
    # A budget below the longest sequence saves memory only if that sequence is recomputed and others not.
    adapts = estimate.config.memory.recompute == "auto" and 0 < plain < recomputing
    resources = replace(
        resources,
        max_tokens=budget(
            train.max_tokens_per_rank,
            recomputing if resources.recompute else plain,
            min(most, estimate.update_tokens),
            1 if adapts and not resources.recompute else estimate.longest,
        ),
        max_tokens_no_grad=budget(
            train.max_tokens_no_grad, scoring, min(most_no_grad, estimate.step_tokens), estimate.longest
        ),
    )
    if adapts:
        short = plain < max(resources.max_tokens, estimate.longest)
        resources = replace(
            resources, recompute=False, fitting_tokens=(plain, recomputing) if short else None
        )
    if rollout.memory_fraction == "auto" and not keeps:
        left = int(1000 * (ENGINE_SHARE - estimate.beside_engine(resources) / device)) / 1000
        fraction = max(left, min(least, ENGINE_SHARE))
        resources = replace(resources, engine_fraction=fraction)
    return resources


def find_layout(estimate: Estimate, most_ranks: int = MOST_RANKS) -> Estimate | None:
    """The simplest layout with room to spare: on these ranks, else on twice as many, and so on."""
    config, limit = estimate.config, ROOMY * estimate.device_bytes
    config = replace(
        config,
        train=replace(config.train, max_tokens_per_rank="auto", max_tokens_no_grad="auto"),
        memory=replace(config.memory, offload="auto", recompute="auto", keep_gathered="auto"),
        rollout=replace(config.rollout, memory_fraction="auto", release=True),
    )
    thrifty = Resources(1, 1, recompute=True, offload=True, engine_fraction=ENGINE_SHARE)
    heads, kv_heads = estimate.models["actor"].heads, estimate.models["actor"].kv_heads

    def on(ranks: int, parallel: ParallelConfig, split: int) -> Estimate:
        experts = config.rollout.expert_parallel if split % config.rollout.expert_parallel == 0 else 1
        if experts > 1 and config.rollout.engine == "vllm":
            experts = split
        rollout = replace(config.rollout, tensor_parallel=split, expert_parallel=experts)
        changed = replace(config, parallel=parallel, rollout=rollout)
        return Estimate(changed, estimate.models, ranks, estimate.device_bytes, estimate.kind)

    @cache
    def possible(parallel: ParallelConfig) -> bool:
        laid_out = (model for model in estimate.models.values() if model.spec.head != "classes")
        return not any(layout_problem(model.parts, model.capabilities, parallel) for model in laid_out)

    splits = [n for n in _powers(heads if estimate.serving else 1) if heads % n == 0]
    splits = [n for n in splits if kv_heads % n == 0 or n % kv_heads == 0]
    splits = [n for n in splits if on(n, ParallelConfig(), n).engine_weights < limit]
    ranks = estimate.ranks
    while splits and ranks <= max(most_ranks, estimate.ranks):
        for parallel in filter(possible, _layouts(config.parallel, ranks)):
            trial = on(ranks, parallel, 1)
            if peak(trial.scoring(thrifty) | trial.updating(thrifty)) > limit:
                continue
            for trial in (on(ranks, parallel, split) for split in splits if ranks % split == 0):
                if peak(trial.sampling(thrifty)) <= limit:
                    return trial
        ranks *= 2
    return None


def _powers(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


def _layouts(base: ParallelConfig, ranks: int) -> Iterator[ParallelConfig]:
    """Cheapest first. Tensor ranks talk at every layer and stay within a node; a pipeline has bubbles."""
    sizes = product(_powers(16), _powers(8), _powers(64), _powers(32))
    for pipeline, tensor, expert, sequence in sorted(
        sizes, key=lambda n: (n[0] ** 2 * n[1] ** 2 * n[2] ** 0.5 * n[3], n)
    ):
        if ranks % (pipeline * tensor * max(expert, sequence)) == 0:
            yield replace(
                base, shard="auto", sequence=sequence, tensor=tensor, pipeline=pipeline, expert=expert
            )
