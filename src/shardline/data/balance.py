"""Cuts a batch into micro-batches that fit a token budget and take the ranks equally long."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

from shardline.data.batch import TokenSequence


class Workload(NamedTuple):
    """What a pack makes a model compute."""

    tokens: int = 0
    pairs: int = 0  # of a query and a key that it sees
    predictions: int = 0

    def plus(self, other: "Workload") -> "Workload":
        return Workload(self[0] + other[0], self[1] + other[1], self[2] + other[2])


class MicroBatch(NamedTuple):
    members: list[int]
    load: Workload  # at most: a prefix that prompts share counts for each
    cost: float


Cost = Callable[[Workload], float]
BY_TOKENS: Cost = attrgetter("tokens")


def segment_load(queries: int, keys: int, predictions: int = 0) -> Workload:
    """Of tokens that are the last of the `keys` that they see."""
    return Workload(queries, queries * keys - queries * (queries - 1) // 2, predictions)


def micro_batches(
    branches: Sequence[TokenSequence], ranks: int, budget: int, least: int = 1, cost: Cost = BY_TOKENS
) -> list[list[MicroBatch]]:
    """For each round, one micro-batch per rank. `cost` must add up over a load's parts.

    There are `least` rounds or more where the branches allow, so some micro-batches may be empty. Only a
    single branch can pass the budget. Those that predict nothing are left out.
    """
    groups = defaultdict(list)
    for index, branch in enumerate(branches):
        if branch.predictions:
            groups[branch.prompt.tobytes()].append(index)

    @cache
    def pieces(limit: float) -> list[MicroBatch]:
        return [piece for group in groups.values() for piece in _split(branches, group, limit, cost)]

    total = sum(min(piece.load.tokens, budget) for piece in pieces(budget))
    count = sum(map(len, groups.values()))
    rounds = max(1, -(-total // (ranks * budget)), min(least, count // ranks))
    while True:
        # Smaller pieces balance better but repeat more prompts. Even costs end together, even tokens fit.
        fair = total / (ranks * rounds)
        cuts = map(pieces, sorted({budget, min(budget, fair), min(budget, fair / 3)}, reverse=True))
        trials = product(cuts, map(attrgetter, ("cost", "load.tokens")))
        if fitting := [bins for cut, size in trials if (bins := _spread(cut, ranks * rounds, size, budget))]:
            break
        rounds += max(1, rounds // 16)
    # Ranks wait for each other in every round, so a round takes micro-batches of similar cost.
    best = min(fitting, key=lambda bins: sum(dearest.cost for dearest in bins[::ranks]))
    return [best[start : start + ranks] for start in range(0, len(best), ranks)]


def _split(
    branches: Sequence[TokenSequence], group: list[int], limit: float, cost: Cost
) -> Iterable[MicroBatch]:
    """Branches that share one copy of their prompt."""
    prompt = len(branches[group[0]].prompt)
    load = alone = segment_load(prompt, prompt)
    members: list[int] = []
    for index in group:
        computed = len(branches[index].continuation)
        if members and load.tokens + computed > limit:
            yield MicroBatch(members, load, cost(load))
            load, members = alone, []
        load = load.plus(segment_load(computed, prompt + computed, branches[index].predictions))
        members.append(index)
    yield MicroBatch(members, load, cost(load))


def _spread(
    pieces: list[MicroBatch], count: int, size: Callable[[Any], float], budget: int
) -> list[MicroBatch]:
    """Largest first, each into the emptiest of `count` bins. The bins, dearest first, if all fit."""
    heap = [(0.0, place) for place in range(count)]
    bins = [MicroBatch([], Workload(), 0.0) for _ in heap]
    for piece in sorted(pieces, key=size, reverse=True):
        filled, place = heap[0]
        heapq.heapreplace(heap, (filled + size(piece), place))
        members, load, cost = bins[place]
        members += piece.members
        if load.tokens + piece.load.tokens > budget and len(members) > 1:
            return []
        bins[place] = MicroBatch(members, load.plus(piece.load), cost + piece.cost)
    return sorted(bins, key=attrgetter("cost"), reverse=True)


def one_at_a_time(
    branches: Sequence[TokenSequence], ranks: int, cost: Cost = BY_TOKENS
) -> list[list[MicroBatch]]:
    """Rounds in which each rank has one branch, or none. Those of a round are of similar length."""
    singles = [
        single
        for index, branch in enumerate(branches)
        if branch.predictions
        for single in _split(branches, [index], 0, cost)
    ]
    singles.sort(key=attrgetter("cost"), reverse=True)
    singles += [MicroBatch([], Workload(), 0.0)] * (-len(singles) % ranks if singles else ranks)
    return [singles[start : start + ranks] for start in range(0, len(singles), ranks)]
