"""Resolves the memory settings that are `auto`: finds the fastest ones with which a run fits its devices."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from itertools import product

from shardline.config.resources import Resources
from shardline.plan.estimate import MAX_ENGINE_FRACTION, MemoryEstimate, Phases, peak

TARGET_FRACTION = 0.8  # of the device. The rest is left for fragmentation, kernels and NCCL.
MAX_FRACTION = 0.92  # A run that needs more of the device than this does not fit.
MIN_ENGINE_FRACTION = 0.1  # of the device, for an engine that never releases its memory
MIN_EFFICIENT_TOKENS = 4096  # Memory is saved in other ways before packs become smaller than this.
MAX_SEARCHED_TOKENS = 1 << 22
BUDGET_MULTIPLE = 256  # A token budget that memory limits is rounded down to a multiple of this.


def choose(estimate: MemoryEstimate) -> Resources:
    """Returns the fastest settings that keep every phase within the target, or else the smallest ones.

    The combinations are tried from the fastest to the most frugal, so the last one is the fallback.
    """
    memory = estimate.config.memory
    limit_bytes = TARGET_FRACTION * estimate.device_bytes
    recompute_options = _options(memory.recompute, (False, True))
    offload_options = _options(memory.offload, (False, True) if estimate.kind.has_own_memory else (False,))
    gather_options = _options(memory.keep_gathered, (True, False))

    for recompute, offload, keep_gathered in product(recompute_options, offload_options, gather_options):
        resources = _resolve(estimate, recompute, offload, keep_gathered)
        # Of these three settings, only offloading gives the engine more memory.
        could_offload = offload != offload_options[-1]
        if could_offload and peak(estimate.sampling(resources)) > limit_bytes:
            continue
        passes_fit = peak(estimate.scoring(resources) | estimate.updating(resources)) <= limit_bytes
        if passes_fit and _packs_are_efficient(estimate, resources, recompute):
            break
    return resources


def _options(setting: bool | str, fastest_first: tuple[bool, ...]) -> tuple[bool, ...]:
    """Returns the values to try for a setting that is true, false or auto."""
    return (setting,) if isinstance(setting, bool) else fastest_first


def _packs_are_efficient(estimate: MemoryEstimate, resources: Resources, may_recompute: bool) -> bool:
    """Whether the packs are good enough that no slower way to save memory needs to be tried."""
    if estimate.config.train.max_tokens_per_rank == "auto":
        efficient_tokens = min(MIN_EFFICIENT_TOKENS, estimate.kind.pack_tokens, estimate.update_tokens)
        return resources.max_tokens >= efficient_tokens
    # The user has set the budget, so the question is whether a full pack has to recompute blocks.
    full_pack_tokens = min(resources.max_tokens, estimate.update_tokens)
    return may_recompute or not resources.recomputed_share(full_pack_tokens)


def _resolve(estimate: MemoryEstimate, may_recompute: bool, offload: bool, keep_gathered: bool) -> Resources:
    """Works out the remaining settings. `may_recompute` says whether a full pack may recompute blocks."""
    rollout = estimate.config.rollout
    engine = estimate.engine
    if rollout.memory_fraction == "auto":
        needed_fraction = (engine.weight_bytes + engine.cache_bytes) / estimate.device_bytes
        engine_fraction = max(needed_fraction, MIN_ENGINE_FRACTION)
    else:
        engine_fraction = rollout.memory_fraction
    # The two budgets are placeholders, and `recompute` is provisional. The calls below settle all three.
    resources = Resources(
        max_tokens=1,
        max_tokens_no_grad=1,
        recompute=may_recompute,
        keep_gathered=keep_gathered,
        offload=offload,
        engine_fraction=min(engine_fraction, 1.0),
    )
    resources = _with_training_budget(estimate, resources)
    resources = _with_scoring_budget(estimate, resources)

    # An engine that holds its KV cache throughout gets only what it needs, so that the passes get the rest.
    holds_cache = engine.preallocates and not rollout.release
    if rollout.memory_fraction == "auto" and not holds_cache:
        resources = replace(resources, engine_fraction=_largest_engine_fraction(estimate, resources))
    return resources


def _with_training_budget(estimate: MemoryEstimate, resources: Resources) -> Resources:
    """Sets the token budget of passes with gradients, and which packs recompute blocks.

    On entry, `resources.recompute` says whether a full pack may recompute blocks. In the result, it says
    whether every pack recomputes every block.
    """
    saving_all = replace(resources, recompute=False)
    recomputing_all = replace(resources, recompute=True)
    tokens_saving = _longest_pack(estimate, lambda tokens: estimate.updating_on(tokens, saving_all))
    tokens_recomputing = _longest_pack(estimate, lambda tokens: estimate.updating_on(tokens, recomputing_all))
    # Whether each pack recomputes only as many blocks as its length requires.
    adaptive = estimate.config.memory.recompute == "auto" and 0 < tokens_saving < tokens_recomputing

    # A budget below the longest sequence saves memory only if that sequence recomputes and full packs do not.
    min_tokens = 1 if adaptive and not resources.recompute else estimate.sequence_tokens
    budget = _token_budget(
        estimate.config.train.max_tokens_per_rank,
        tokens_that_fit=tokens_recomputing if resources.recompute else tokens_saving,
        min_tokens=min_tokens,
        max_tokens=min(estimate.kind.pack_tokens, estimate.update_tokens),
    )
    if not adaptive:
        return replace(resources, max_tokens=budget)
    all_packs_fit = max(budget, estimate.sequence_tokens) <= tokens_saving
    fitting_tokens = None if all_packs_fit else (tokens_saving, tokens_recomputing)
    return replace(resources, max_tokens=budget, recompute=False, fitting_tokens=fitting_tokens)


def _with_scoring_budget(estimate: MemoryEstimate, resources: Resources) -> Resources:
    """Sets the token budget of passes without gradients."""

    def scoring_on(tokens: int) -> Phases:
        return estimate.scoring(replace(resources, max_tokens_no_grad=tokens))

    budget = _token_budget(
        estimate.config.train.max_tokens_no_grad,
        tokens_that_fit=_longest_pack(estimate, scoring_on),
        min_tokens=estimate.sequence_tokens,
        max_tokens=min(estimate.kind.pack_tokens_no_grad, estimate.step_tokens),
    )
    return replace(resources, max_tokens_no_grad=budget)


def _longest_pack(estimate: MemoryEstimate, phases_on: Callable[[int], Phases]) -> int:
    """Returns the most tokens with which the phases stay within the target, or 0 if not even one fits."""
    limit_bytes = TARGET_FRACTION * estimate.device_bytes
    return bisect_right(
        range(1, MAX_SEARCHED_TOKENS), limit_bytes, key=lambda tokens: peak(phases_on(tokens))
    )


def _token_budget(setting: int | str, tokens_that_fit: int, min_tokens: int, max_tokens: int) -> int:
    """Returns the user's budget, or for `auto` the tokens that fit, kept within the two bounds."""
    if isinstance(setting, int):
        return setting
    if tokens_that_fit >= max_tokens:
        return max_tokens
    rounded_tokens = tokens_that_fit // BUDGET_MULTIPLE * BUDGET_MULTIPLE
    return max(min(min_tokens, max_tokens), rounded_tokens)


def _largest_engine_fraction(estimate: MemoryEstimate, resources: Resources) -> float:
    """Returns what the models leave free, but at least enough for the weights and one sequence."""
    free_fraction = MAX_ENGINE_FRACTION - estimate.bytes_beside_engine(resources) / estimate.device_bytes
    free_fraction = int(1000 * free_fraction) / 1000  # three decimals, as the plan prints it
    needed_bytes = estimate.engine.weight_bytes + estimate.engine.sequence_cache_bytes
    return max(free_fraction, min(needed_bytes / estimate.device_bytes, MAX_ENGINE_FRACTION))
