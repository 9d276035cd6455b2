"""Helpers that make all ranks agree on settings, results and errors.

If only one rank raised an error, the others would wait for it in their next collective. These functions share
a `UserError` first, so that all ranks raise it together.
"""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from shardline.errors import UserError

T = TypeVar("T")


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """Returns the old and the new value, as JSON, of each key that differs. A missing key counts as None."""
    changed = {}
    for key in old | new:
        old_value = json.dumps(old.get(key))
        new_value = json.dumps(new.get(key))
        if old_value != new_value:
            changed[key] = (old_value, new_value)
    return changed


def check_same_on_all_ranks(what: str, facts: dict[str, Any]) -> None:
    """Raises a UserError on all ranks unless they pass the same `facts`, which the message calls `what`."""
    facts_by_rank = run_on_all_ranks(lambda: facts)
    for rank, rank_facts in enumerate(facts_by_rank):
        differing = differences(facts_by_rank[0], rank_facts)
        if not differing:
            continue
        lines = [f"All nodes need the same {what}, but they differ:"]
        for key, (rank0_value, rank_value) in differing.items():
            lines.append(f"  {key}: {rank0_value} on rank 0, {rank_value} on rank {rank}")
        raise UserError("\n".join(lines))


def run_on_all_ranks(action: Callable[[], T], group: dist.ProcessGroup | None = None) -> list[T]:
    """Runs `action` on every rank, and returns the results in rank order.

    If `action` raises a UserError on any rank, all ranks raise the error of the lowest such rank.
    """
    outcomes: list[Any] = [None] * dist.get_world_size()
    try:
        own_outcome: Any = action()
    except UserError as error:
        own_outcome = error
    dist.all_gather_object(outcomes, own_outcome, group)
    for outcome in outcomes:
        if isinstance(outcome, UserError):
            raise outcome
    return outcomes


def run_on_rank0(action: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Runs `action` on rank 0. All ranks must call this, and all get the result or the UserError."""
    results: list[Any] = run_on_all_ranks(action if dist.get_rank() == 0 else lambda: None, group)
    return results[0]
