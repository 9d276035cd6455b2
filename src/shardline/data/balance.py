"""Splits a batch into micro-batches that fit a token budget and take every rank about equally long.

The data parallel ranks work in rounds. In each round every rank runs one micro-batch, and the round lasts as
long as its most expensive micro-batch. `micro_batches` plans the rounds in three steps:

1. The sequences are grouped by their prompt, because a micro-batch computes a shared prompt only once. A
   group that is too large is cut into pieces, each of which computes the prompt again.
2. The pieces are assigned, largest first, to `rounds * ranks` micro-batches. If they do not fit the budget,
   the number of rounds grows.
3. The micro-batches are sorted by cost, so that those of one round are similar.

Every rank computes the same plan from the same batch, without any communication.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import ceil
from operator import attrgetter
from typing import NamedTuple

from shardline.data.sequences import TokenSequence


class Workload(NamedTuple):
    """The amount of work that a micro-batch gives a model."""

    tokens: int = 0  # tokens that pass through the blocks
    pairs: int = 0  # pairs of a query and a key that it attends to
    predictions: int = 0  # tokens that pass through the head

    def plus(self, other: "Workload") -> "Workload":
        return Workload(
            self.tokens + other.tokens, self.pairs + other.pairs, self.predictions + other.predictions
        )


class MicroBatch(NamedTuple):
    """Sequences that one rank runs together, as one row of tokens (see packing.py)."""

    members: list[int]  # the indices of the sequences in the batch
    load: Workload  # an upper bound: a prefix that different prompts share is counted for each of them
    cost: float  # the cost function's value for `load`


Cost = Callable[[Workload], float]
BY_TOKENS: Cost = attrgetter("tokens")

# Both measures are tried. Equal costs let the ranks finish together, but equal lengths fit the budget better.
_BALANCE_MEASURES: tuple[Callable[[MicroBatch], float], ...] = (attrgetter("cost"), attrgetter("load.tokens"))


def segment_workload(queries: int, keys: int, predictions: int = 0) -> Workload:
    """Returns the workload of the last `queries` tokens of a causal sequence that has `keys` tokens."""
    masked_pairs = queries * (queries - 1) // 2
    return Workload(queries, queries * keys - masked_pairs, predictions)


def micro_batches(
    sequences: Sequence[TokenSequence], ranks: int, budget: int, min_rounds: int = 1, cost: Cost = BY_TOKENS
) -> list[list[MicroBatch]]:
    """Returns one micro-batch per rank for each round. Some micro-batches may be empty.

    Args:
        sequences: The batch. Sequences that predict nothing are left out of the result.
        ranks: The number of data parallel ranks.
        budget: The maximum number of tokens in a micro-batch. Only a single sequence may exceed it.
        min_rounds: The minimum number of rounds, as far as there are enough sequences.
        cost: Estimates the time of a workload. The cost of a sum must be the sum of the costs.
    """
    groups = _group_by_prompt(sequences)

    @cache
    def pieces_up_to(max_tokens: float) -> list[MicroBatch]:
        pieces: list[MicroBatch] = []
        for group in groups:
            pieces.extend(_split_group(sequences, group, max_tokens, cost))
        return pieces

    total_tokens = sum(min(piece.load.tokens, budget) for piece in pieces_up_to(budget))
    num_sequences = sum(map(len, groups))
    num_rounds = max(1, ceil(total_tokens / (ranks * budget)), min(min_rounds, num_sequences // ranks))
    while True:
        num_bins = ranks * num_rounds
        # Smaller pieces balance better but repeat more prompts, so up to three sizes are tried.
        mean_tokens = total_tokens / num_bins
        piece_sizes = {budget, min(budget, mean_tokens), min(budget, mean_tokens / 3)}
        candidates = []
        for piece_size in sorted(piece_sizes, reverse=True):
            for measure in _BALANCE_MEASURES:
                bins = _fill_bins(pieces_up_to(piece_size), num_bins, measure, budget)
                if bins is not None:
                    candidates.append(_into_rounds(bins, ranks))
        if candidates:
            return min(candidates, key=_total_time)
        num_rounds += max(1, num_rounds // 16)  # Growing by a share keeps the search short.


def one_at_a_time(
    sequences: Sequence[TokenSequence], ranks: int, cost: Cost = BY_TOKENS
) -> list[list[MicroBatch]]:
    """Returns rounds in which each rank has one sequence or none, for models that cannot be packed."""
    singles: list[MicroBatch] = []
    for index, sequence in enumerate(sequences):
        if sequence.predictions:
            singles.extend(_split_group(sequences, [index], max_tokens=0, cost=cost))
    while not singles or len(singles) % ranks:
        singles.append(_empty_micro_batch())
    return _into_rounds(singles, ranks)


def _empty_micro_batch() -> MicroBatch:
    return MicroBatch([], Workload(), 0.0)


def _group_by_prompt(sequences: Sequence[TokenSequence]) -> list[list[int]]:
    """Returns the indices of the sequences that predict something, grouped by equal prompts and images."""
    groups = defaultdict(list)
    for index, sequence in enumerate(sequences):
        if sequence.predictions:
            groups[sequence.prompt.tobytes(), sequence.prompt_images].append(index)
    return list(groups.values())


def _split_group(
    sequences: Sequence[TokenSequence], group: list[int], max_tokens: float, cost: Cost
) -> Iterator[MicroBatch]:
    """Cuts a group into pieces of up to `max_tokens`, each with one copy of the prompt.

    A piece has at least one sequence, even if that sequence is longer.
    """
    prompt_length = len(sequences[group[0]].prompt)
    prompt_load = segment_workload(prompt_length, prompt_length)
    load = prompt_load
    members: list[int] = []
    for index in group:
        sequence = sequences[index]
        length = len(sequence.continuation)
        if members and load.tokens + length > max_tokens:
            yield MicroBatch(members, load, cost(load))
            load = prompt_load
            members = []
        load = load.plus(segment_workload(length, prompt_length + length, sequence.predictions))
        members.append(index)
    yield MicroBatch(members, load, cost(load))


def _fill_bins(
    pieces: list[MicroBatch], num_bins: int, measure: Callable[[MicroBatch], float], budget: int
) -> list[MicroBatch] | None:
    """Puts each piece, largest first, into the emptiest bin. Returns None if a bin exceeds the budget."""
    bins = [_empty_micro_batch() for _ in range(num_bins)]
    heap = [(0.0, index) for index in range(num_bins)]  # how full each bin is, by `measure`
    for piece in sorted(pieces, key=measure, reverse=True):
        fill, index = heap[0]
        heapq.heapreplace(heap, (fill + measure(piece), index))
        members, load, cost = bins[index]
        members.extend(piece.members)
        load = load.plus(piece.load)
        if load.tokens > budget and len(members) > 1:
            return None
        bins[index] = MicroBatch(members, load, cost + piece.cost)
    return bins


def _into_rounds(bins: list[MicroBatch], ranks: int) -> list[list[MicroBatch]]:
    """Forms rounds from micro-batches of similar cost, because the ranks wait for each other in a round."""
    by_cost = sorted(bins, key=attrgetter("cost"), reverse=True)
    return [by_cost[start : start + ranks] for start in range(0, len(by_cost), ranks)]


def _total_time(rounds: list[list[MicroBatch]]) -> float:
    """Adds up the cost of each round's first micro-batch, which is its most expensive one."""
    return sum(round_batches[0].cost for round_batches in rounds)
