"""Ranks agreeing on settings and on errors."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from shardline.errors import UserError

T = TypeVar("T")


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[str, str]]:
    pairs = {key: (json.dumps(old.get(key)), json.dumps(new.get(key))) for key in old | new}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def confirm_same(what: str, facts: dict[str, Any]) -> None:
    """Raises on all ranks unless they all hold these facts."""
    everyone = run_on_all_ranks(lambda: facts)
    for rank, theirs in enumerate(everyone):
        if differing := differences(everyone[0], theirs):
            lines = (f"\n  {key}: {a} on rank 0, {b} on rank {rank}" for key, (a, b) in differing.items())
            raise UserError(f"All nodes need the same {what}, but they differ:{''.join(lines)}")


def run_on_all_ranks(action: Callable[[], T], group: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's result of `action`. If it raises a UserError on any rank, all ranks raise it."""
    outcomes: list[Any] = [None] * dist.get_world_size()
    try:
        outcome: Any = action()
    except UserError as error:
        outcome = error
    dist.all_gather_object(outcomes, outcome, group)
    for outcome in outcomes:
        if isinstance(outcome, UserError):
            raise outcome
    return outcomes


def run_on_rank0(action: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Runs `action` on rank 0. All ranks get its result or its UserError."""
    results: list[Any] = run_on_all_ranks(action if dist.get_rank() == 0 else lambda: None, group)
    return results[0]
