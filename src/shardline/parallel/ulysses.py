"""Ulysses sequence parallelism.

Each rank holds a consecutive slice of a packed row's tokens. Attention needs all tokens, but it treats every
head separately. So an all-to-all gives each rank some heads of all tokens, and a second one takes the output
back. With two ranks, 8 tokens and 4 heads:

              outside attention          inside attention
    rank 0    tokens 0-3, heads 0-3      tokens 0-7, heads 0-1
    rank 1    tokens 4-7, heads 0-3      tokens 0-7, heads 2-3

The number of ranks need not divide the number of heads. With grouped-query attention, a KV head is sent to
every rank that has one of its query heads.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from shardline.parallel.collectives import Group


class _HeadAssignment(NamedTuple):
    """Which attention heads go to which rank."""

    query_counts: list[int]  # the number of query heads of each rank
    kv_counts: list[int]  # the number of key heads of each rank, which is also its number of value heads
    send_order: Tensor  # indices into the concatenated Q, K and V heads: rank 0's Q, K, V, then rank 1's...


def _heads_of_rank(num_heads: int, rank: int, num_ranks: int) -> range:
    return range(num_heads * rank // num_ranks, num_heads * (rank + 1) // num_ranks)


def local_heads(heads: int, group: Group) -> slice:
    """Returns which of `heads` heads this rank computes."""
    own = _heads_of_rank(heads, group.rank, group.size)
    return slice(own.start, own.stop)


@cache
def _assign_heads(num_heads: int, num_kv_heads: int, num_ranks: int, device: torch.device) -> _HeadAssignment:
    queries_per_kv = num_heads // num_kv_heads
    query_counts = []
    kv_counts = []
    send_order: list[int] = []
    for rank in range(num_ranks):
        query_heads = _heads_of_rank(num_heads, rank, num_ranks)
        kv_heads = [head // queries_per_kv for head in query_heads]
        # Attention can share KV heads only among groups of equal size. So [0, 0, 1, 1] shrinks to [0, 1],
        # while [0, 0, 1] keeps one copy for each query head.
        group_sizes = {kv_heads.count(head) for head in kv_heads}
        if len(group_sizes) == 1:
            kv_heads = sorted(set(kv_heads))
        query_counts.append(len(query_heads))
        kv_counts.append(len(kv_heads))
        send_order += query_heads
        send_order += [num_heads + head for head in kv_heads]  # keys
        send_order += [num_heads + num_kv_heads + head for head in kv_heads]  # values
    return _HeadAssignment(query_counts, kv_counts, torch.tensor(send_order, device=device))


def _transpose_per_rank(tensor: Tensor, num_ranks: int) -> Tensor:
    """Turns [ranks * a, b, ...] into [ranks * b, a, ...], where a and b are heads and tokens, either way."""
    return tensor.unflatten(0, (num_ranks, -1)).transpose(1, 2).flatten(0, 1)


def ulysses_attention(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: Group,
) -> Tensor:
    """Runs attention over the whole row, and returns the output for this rank's tokens.

    Args:
        attend: Computes attention from the queries, keys and values of all tokens and some heads.
        query: [local tokens, heads, head_dim]. The result has the same shape.
        key: [local tokens, KV heads, head_dim].
        value: [local tokens, KV heads, head_dim].
        group: The ranks that share the row.
    """
    if group.size == 1:
        return attend(query, key, value)
    query_counts, kv_counts, send_order = _assign_heads(
        query.shape[1], key.shape[1], group.size, query.device
    )
    qkv_counts = [queries + 2 * kvs for queries, kvs in zip(query_counts, kv_counts, strict=True)]
    num_queries = query_counts[group.rank]
    num_kvs = kv_counts[group.rank]

    # Q, K and V travel in one all-to-all, as [heads of all ranks, local tokens, head_dim].
    outgoing = torch.cat([query, key, value], 1).transpose(0, 1).index_select(0, send_order)
    by_rank = group.all_to_all(outgoing, qkv_counts, [qkv_counts[group.rank]] * group.size)
    qkv = _transpose_per_rank(by_rank, group.size)  # [all tokens, own Q, K and V heads, head_dim]
    output = attend(*qkv.split([num_queries, num_kvs, num_kvs], 1))  # [all tokens, own heads, head_dim]
    by_rank = _transpose_per_rank(output, group.size)  # [ranks * own heads, local tokens, head_dim]
    return group.all_to_all(by_rank, [num_queries] * group.size, query_counts).transpose(0, 1)


def run_by_heads(mix: Callable[..., Tensor], tensors: list[Tensor], group: Group) -> Tensor:
    """Like `ulysses_attention`, for any function that mixes tokens but treats every head separately.

    The tensors and the result are [local tokens, heads, ...], and all have the same number of heads.
    """
    if group.size == 1:
        return mix(*tensors)
    num_heads = tensors[0].shape[1]
    head_counts = [len(_heads_of_rank(num_heads, rank, group.size)) for rank in range(group.size)]
    own_counts = [head_counts[group.rank]] * group.size

    def gather_tokens(tensor: Tensor) -> Tensor:
        by_rank = group.all_to_all(tensor.transpose(0, 1), head_counts, own_counts)
        return _transpose_per_rank(by_rank, group.size)  # [all tokens, own heads, ...]

    output = mix(*[gather_tokens(tensor) for tensor in tensors])
    by_rank = _transpose_per_rank(output, group.size)  # [ranks * own heads, local tokens, ...]
    return group.all_to_all(by_rank, own_counts, head_counts).transpose(0, 1)
