"""Checks that the sizes of a layout divide the rank count, and finds the nearest sizes that do."""

import math
from dataclasses import replace
from itertools import product
from typing import Any

from shardline.config.schema import ParallelConfig

SIZES = ("pipeline", "tensor", "sequence", "shard", "expert")  # the settings of `parallel` that count ranks


def why_invalid(parallel: ParallelConfig, ranks: int) -> str | None:
    """Returns why the layout does not suit the rank count, or None if it does."""
    sizes = {"pipeline": parallel.pipeline, "tensor": parallel.tensor, "sequence": parallel.sequence}
    ranks_per_micro_batch = math.prod(sizes.values())
    if ranks % ranks_per_micro_batch:
        factors = [f"parallel.{name}={size}" for name, size in sizes.items() if size > 1]
        subject = " times ".join(factors)
        if len(factors) > 1:
            subject += f" ({ranks_per_micro_batch})"
        return f"{subject} does not divide the rank count, {ranks}"

    # FSDP2 can shard over the ranks that hold the same pipeline stage and the same tensor parallel slice.
    stage_ranks = ranks // (parallel.pipeline * parallel.tensor)
    num_shards = stage_ranks if parallel.shard == "auto" else parallel.shard
    if stage_ranks % num_shards:
        dividend = "the rank count"
        if stage_ranks != ranks:
            dividend = "the ranks left by parallel.pipeline and parallel.tensor"
        return f"parallel.shard={num_shards} does not divide {dividend}, {stage_ranks}"
    if num_shards % parallel.expert:
        return f"parallel.expert={parallel.expert} does not divide the ranks of an FSDP2 group, {num_shards}"
    return None


def nearest_layout(parallel: ParallelConfig, ranks: int) -> ParallelConfig:
    """Returns the valid layout that changes the fewest sizes by the least. A size of 1 stays 1."""
    names = [name for name in SIZES if getattr(parallel, name) not in (1, "auto")]
    old_sizes = [getattr(parallel, name) for name in names]

    def distance(sizes: tuple[int, ...]) -> float:
        pairs = zip(sizes, old_sizes, strict=True)
        # Each changed size costs 1, plus more the further it moves.
        return sum(_log_distance(new, old) + 1 for new, old in pairs if new != old)

    for sizes in sorted(product(_divisors(ranks), repeat=len(names)), key=distance):
        changes: dict[str, Any] = dict(zip(names, sizes, strict=True))
        layout = replace(parallel, **changes)
        if not why_invalid(layout, ranks):
            break  # The loop always gets here, because sizes of 1 suit every rank count.
    return layout


def nearest_engine_size(engine_size: int, ranks: int) -> int:
    return min(_divisors(ranks), key=lambda size: _log_distance(size, engine_size))


def _log_distance(first: int, second: int) -> float:
    return abs(math.log(first / second))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
