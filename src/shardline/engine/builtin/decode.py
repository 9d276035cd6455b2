"""Paged attention for a decode step, made of torch's ordinary attention kernels.

It works like cascade attention. Attention over a long sequence can be computed page by page: each page gives
an output and the log-sum-exp (LSE) of its attention logits, and the result is the mean of those outputs,
weighted by the softmax of the LSEs. Each layer therefore does the following:

1. It writes the new key and value of every row to the row's suffix page.
2. For each of the two pools, it gathers the queries that read each page, and calls one kernel whose batch
   dimension is the pages. The keys and values are read in place.
3. It gathers each row's outputs from all of its pages, and merges them.

A page is read once however many queries attend to it. The samples that share a prompt, and the query heads
that share a KV head, all become the query "tokens" of that page's attention. With 8 samples per prompt and
4 query heads per KV head, for example, a prefix page has 32 queries for each KV head.

In the shapes below, *group* is the number of query heads per KV head. `page_layout.py` explains *rows* and
*readers*, and has an example of the index tables.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from shardline.compat import private_api
from shardline.engine.builtin.forward_mode import AttentionOptions, ForwardMode
from shardline.engine.builtin.kv_cache import KVCacheManager, PagePool
from shardline.engine.builtin.page_layout import PageLayout
from shardline.runtime.device import is_gpu

# The bias of a masked key. It is finite so that a fully masked page gets a weight of 0 instead of NaN.
MASKED_BIAS = -1e9
HEAD_DIM_ALIGNMENT = 8  # the fused GPU kernel needs head sizes that are a multiple of this


class PageWidths(NamedTuple):
    """How many tokens of each page attention reads. It is less than a page if all sequences are short."""

    prefix: int
    suffix: int


@dataclass
class _PoolBatch:
    """One pool, seen as a batch of pages to attend to."""

    pool: PagePool
    is_prefix: bool
    width: int  # how many tokens of each page are read
    reader_rows: Tensor  # [pages, readers per page]
    page_starts: Tensor  # [pages]
    # The attention biases that this pass has built, by sliding window and query heads per KV head.
    biases: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)


class _GatherIndices(NamedTuple):
    """The two permutations around the attention kernels. Both select single heads."""

    # For each pool: from the rows' [rows * query heads] to [pages * KV heads * readers per page * group].
    queries: list[Tensor]
    # From both pools' results, [readers * group * KV heads], to [rows * pages per row * query heads].
    results: Tensor


class DecodeMode(ForwardMode):
    """Attention for one new token per row. Nothing here reads a tensor on the host.

    Args:
        kv_cache: The cache to write and read.
        widths: How many tokens of each page to read.
        layout: Which rows read which pages.
        prefix_lens: [rows], the number of prefix tokens that each row attends to.
        suffix_lens: [rows], the number of suffix tokens before each row's new token.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        widths: PageWidths,
        layout: PageLayout[Tensor],
        prefix_lens: Tensor,
        suffix_lens: Tensor,
    ) -> None:
        self.suffix_pool = kv_cache.suffix_pool
        self.row_readers = layout.row_readers
        self.prefix_lens = prefix_lens
        self.suffix_lens = suffix_lens
        prefix_batch = _PoolBatch(
            pool=kv_cache.prefix_pool,
            is_prefix=True,
            width=widths.prefix,
            reader_rows=layout.prefix_reader_rows,
            page_starts=layout.prefix_page_starts,
        )
        suffix_batch = _PoolBatch(
            pool=kv_cache.suffix_pool,
            is_prefix=False,
            width=widths.suffix,
            reader_rows=layout.suffix_reader_rows,
            page_starts=layout.suffix_page_starts,
        )
        self.batches = (prefix_batch, suffix_batch)

        # The slot of each row's new token in the suffix pool.
        page_size = self.suffix_pool.page_size
        page_positions = suffix_lens // page_size
        self.write_pages = layout.row_pages.gather(1, page_positions[:, None])[:, 0]  # [rows]
        self.write_offsets = suffix_lens % page_size  # [rows]

        # Layers with the same numbers of heads share their indices. The key is (KV heads, group size).
        self.gather_indices: dict[tuple[int, int], _GatherIndices] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        # This runs for every layer of every token, so it makes as few calls as it can.
        num_rows, num_query_heads, key_dim = query.shape
        num_kv_heads = key.shape[1]
        group_size = num_query_heads // num_kv_heads  # query heads per KV head

        # 1. Store the new tokens.
        key_cache, value_cache = self.suffix_pool.layers[layer]
        key_cache[self.write_pages, :, self.write_offsets] = key
        value_cache[self.write_pages, :, self.write_offsets] = value

        # 2. Attend to every page of both pools.
        indices = self._get_gather_indices(num_kv_heads, group_size)
        query = query.reshape(-1, key_dim)  # [rows * query heads, key_dim]
        outputs = []
        lses = []
        for batch, query_indices in zip(self.batches, indices.queries, strict=True):
            bias = self._get_bias(batch, options.window, group_size)
            num_pages = bias.shape[0]
            key_cache, value_cache = batch.pool.layers[layer]
            # [pages, KV heads, width, dim]
            page_keys = key_cache[:num_pages, :, : batch.width]
            page_values = value_cache[:num_pages, :, : batch.width]
            # [pages, KV heads, readers per page * group, key_dim]
            page_queries = query.index_select(0, query_indices).view(num_pages, num_kv_heads, -1, key_dim)
            output, lse = _attention_with_lse(page_queries, page_keys, page_values, bias, options)
            # The fused kernels store their results with the KV heads innermost, so this copies nothing.
            outputs.append(output.transpose(1, 2).flatten(0, 2))  # [readers * group * KV heads, value_dim]
            lses.append(lse.transpose(1, 2).flatten())

        # 3. Merge each row's pages. The shapes are [rows, pages per row, query heads, 1 or value_dim].
        lse = torch.cat(lses).index_select(0, indices.results).view(num_rows, -1, num_query_heads, 1)
        output = torch.cat(outputs).index_select(0, indices.results).view(*lse.shape[:3], -1)
        if options.sinks is None:
            page_weights = lse.softmax(1)
        else:
            # A sink acts as one more page, whose output is zero.
            sinks = options.sinks.to(lse.dtype).view(1, 1, -1, 1).expand(num_rows, -1, -1, -1)
            page_weights = torch.cat([lse, sinks], 1).softmax(1)[:, :-1]
        return (page_weights * output).sum(1).to(query.dtype)

    def _get_bias(self, batch: _PoolBatch, window: int | None, group_size: int) -> Tensor:
        """Returns the mask of a pool's keys, as [pages, 1, readers per page * group, width]."""
        if (window, group_size) in batch.biases:
            return batch.biases[window, group_size]

        # [pages, 1, readers per page * group, 1]
        query_rows = batch.reader_rows.repeat_interleave(group_size, 1)[:, None, :, None]
        # Positions count from the start of the prefix in one pool, and of the suffix in the other.
        page_starts = batch.page_starts.view(-1, 1, 1, 1)
        key_positions = page_starts + torch.arange(batch.width, device=page_starts.device)
        if batch.is_prefix:
            num_keys = self.prefix_lens
            query_positions = self.prefix_lens + self.suffix_lens
        else:
            num_keys = self.suffix_lens + 1  # the new token attends to itself
            query_positions = self.suffix_lens

        masked = key_positions >= num_keys[query_rows]
        if window:
            masked |= key_positions <= query_positions[query_rows] - window
        bias = masked.to(batch.pool.dtype) * MASKED_BIAS
        batch.biases[window, group_size] = bias
        return bias

    def _get_gather_indices(self, num_kv_heads: int, group_size: int) -> _GatherIndices:
        """Expands the layout's tables from rows and readers to their single heads."""
        if (num_kv_heads, group_size) in self.gather_indices:
            return self.gather_indices[num_kv_heads, group_size]

        num_query_heads = num_kv_heads * group_size
        heads = torch.arange(num_query_heads, device=self.row_readers.device).view(num_kv_heads, group_size)
        queries = []
        for batch in self.batches:
            rows = batch.reader_rows[:, None, :, None]  # [pages, 1, readers per page, 1]
            query_indices = rows * num_query_heads + heads[:, None]  # [pages, KV heads, readers, group]
            queries.append(query_indices.flatten())

        # A reader's results are ordered [group, KV heads], but the model's heads [KV heads, group].
        # With 2 KV heads and groups of 3, the model's heads are at the offsets 0 2 4 1 3 5.
        reader_starts = self.row_readers[..., None] * num_query_heads  # [rows, pages per row, 1]
        head_offsets = heads.view(group_size, num_kv_heads).T.flatten()  # [query heads]
        indices = _GatherIndices(queries, results=(reader_starts + head_offsets).flatten())
        self.gather_indices[num_kv_heads, group_size] = indices
        return indices


def _attention_with_lse(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Returns the attention of [batch, heads, tokens, dim] tensors, and the log-sum-exp of each query."""
    if not options.softcap:
        key_dim = query.shape[-1]
        value_dim = value.shape[-1]
        if is_gpu(query.device):
            if key_dim % HEAD_DIM_ALIGNMENT == 0 and value_dim % HEAD_DIM_ALIGNMENT == 0:
                return private_api.efficient_attention(query, key, value, bias, options.scale)
        elif key_dim == value_dim:
            return private_api.cpu_attention(query, key, value, bias, options.scale)

    # No fused kernel supports this layer.
    logits = (query @ key.mT).float() * options.scale
    if options.softcap:
        logits = (logits / options.softcap).tanh() * options.softcap
    logits += bias
    return logits.softmax(-1).to(value.dtype) @ value, logits.logsumexp(-1)
