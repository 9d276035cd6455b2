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

from typing import NamedTuple

import torch
from torch import Tensor

from shardline.compat import private_api
from shardline.engine.builtin.block_replay import RecordedCall
from shardline.engine.builtin.forward_mode import AttentionOptions, ForwardMode
from shardline.engine.builtin.kv_cache import LayerCache, SlotMapping
from shardline.engine.builtin.page_layout import PageLayout
from shardline.runtime import cpu
from shardline.runtime.device import is_gpu

# The bias of a masked key. It is finite so that a fully masked page gets a weight of 0 instead of NaN.
MASKED_BIAS = -1e9
HEAD_DIM_ALIGNMENT = 8  # the fused GPU kernel needs head sizes that are a multiple of this


class _PoolBatch(NamedTuple):
    """One pool, seen as a batch of pages to attend to."""

    is_prefix: bool
    reader_rows: Tensor  # [pages, readers per page]
    page_starts: Tensor  # [pages]


class _GatherIndices(NamedTuple):
    """The two permutations around the attention kernels. Both select single heads."""

    # For each pool: from the rows' [rows * query heads] to [pages, KV heads, readers per page * group].
    queries: list[Tensor]
    # From both pools' results, [readers * group * KV heads], to [rows, pages per row, query heads].
    results: Tensor


class DecodeInputs(NamedTuple):
    """What attention reads in a decode step, besides the layers' queries, keys and values."""

    layout: PageLayout[Tensor]  # which rows read which pages
    prefix_lens: Tensor  # [rows], the number of prefix tokens that each row attends to
    suffix_lens: Tensor  # [rows], the number of suffix tokens before each row's new token
    page_size: int  # of the suffix pool
    caches: list[tuple[LayerCache, LayerCache]]  # for each layer, its prefix pages and its suffix pages


class DecodeMode(ForwardMode):
    """Attention for one new token per row. Nothing here reads a tensor on the host.

    Args:
        inputs: The cache, and which parts of it each row reads.
        recorded_calls: The calls of compiled blocks, by layer, that earlier steps have made with these
            `inputs`. `CompiledBlocks` repeats them, and adds those that are missing.
    """

    def __init__(self, inputs: DecodeInputs, recorded_calls: dict[int, RecordedCall]) -> None:
        self.inputs = inputs
        self.recorded_calls = recorded_calls
        layout = inputs.layout
        self.batches = (
            _PoolBatch(True, layout.prefix_reader_rows, layout.prefix_page_starts),
            _PoolBatch(False, layout.suffix_reader_rows, layout.suffix_page_starts),
        )

        # The layers of a step share what follows.
        self.write_slots: SlotMapping | None = None
        # The key is (is_prefix, sliding window, group size).
        self.biases: dict[tuple[bool, int | None, int], Tensor] = {}
        # The key is (KV heads, group size).
        self.gather_indices: dict[tuple[int, int], _GatherIndices] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        # This runs for every layer of every token, so it makes as few calls as it can.
        num_rows, num_query_heads, _ = query.shape
        num_kv_heads = key.shape[1]
        group_size = num_query_heads // num_kv_heads  # query heads per KV head

        # 1. Store the new tokens.
        caches = self.inputs.caches[layer]
        _, suffix_cache = caches
        slots = self._get_write_slots()
        suffix_cache.keys[slots.pages, :, slots.offsets] = key
        suffix_cache.values[slots.pages, :, slots.offsets] = _materialize(value)

        # 2. Attend to every page of both pools.
        indices = self._get_gather_indices(num_kv_heads, group_size)
        query = query.flatten(0, 1)  # [rows * query heads, key_dim]
        outputs = []
        lses = []
        for batch, cache, query_indices in zip(self.batches, caches, indices.queries, strict=True):
            bias = self._get_bias(batch, cache.keys, options.window, group_size)
            # [pages, KV heads, readers per page * group, key_dim]
            page_queries = query[query_indices]
            attention = _attention_as_loops if _prefers_loops(batch) else _attention_with_lse
            output, lse = attention(page_queries, cache.keys, cache.values, bias, options)
            outputs.append(_flatten_heads(output))  # [readers * group * KV heads, value_dim]
            lses.append(_flatten_heads(lse))

        # 3. Merge each row's pages. The shapes are [rows, pages per row, query heads, 1 or value_dim].
        lse = torch.cat(lses)[indices.results].unsqueeze(3)
        output = torch.cat(outputs)[indices.results]
        if options.sinks is None:
            page_weights = lse.softmax(1)
        else:
            # A sink acts as one more page, whose output is zero.
            sinks = options.sinks.to(lse.dtype).view(1, 1, -1, 1).expand(num_rows, -1, -1, -1)
            page_weights = torch.cat([lse, sinks], 1).softmax(1)[:, :-1]
        return (page_weights * output).sum(1).to(query.dtype)

    def _get_write_slots(self) -> SlotMapping:
        """Returns the place of each row's new token in the suffix pool."""
        if self.write_slots is None:
            page_positions = self.inputs.suffix_lens // self.inputs.page_size
            pages = self.inputs.layout.row_pages.gather(1, page_positions[:, None])[:, 0]
            self.write_slots = SlotMapping(pages, offsets=self.inputs.suffix_lens % self.inputs.page_size)
        return self.write_slots

    def _get_bias(self, batch: _PoolBatch, keys: Tensor, window: int | None, group_size: int) -> Tensor:
        """Returns the mask of a pool's keys, as [pages, 1, readers per page * group, width]."""
        if (batch.is_prefix, window, group_size) in self.biases:
            return self.biases[batch.is_prefix, window, group_size]

        # [pages, 1, readers per page * group, 1]
        query_rows = batch.reader_rows.repeat_interleave(group_size, 1)[:, None, :, None]
        # Positions count from the start of the prefix in one pool, and of the suffix in the other.
        page_starts = batch.page_starts.view(-1, 1, 1, 1)
        key_positions = page_starts + torch.arange(keys.shape[2], device=page_starts.device)
        prefix_lens = self.inputs.prefix_lens
        suffix_lens = self.inputs.suffix_lens
        if batch.is_prefix:
            num_keys = prefix_lens
            query_positions = prefix_lens + suffix_lens
        else:
            num_keys = suffix_lens + 1  # the new token attends to itself
            query_positions = suffix_lens

        masked = key_positions >= num_keys[query_rows]
        if window:
            masked |= key_positions <= query_positions[query_rows] - window
        bias = masked.to(keys.dtype) * MASKED_BIAS
        self.biases[batch.is_prefix, window, group_size] = bias
        return bias

    def _get_gather_indices(self, num_kv_heads: int, group_size: int) -> _GatherIndices:
        """Expands the layout's tables from rows and readers to their single heads."""
        if (num_kv_heads, group_size) in self.gather_indices:
            return self.gather_indices[num_kv_heads, group_size]

        row_readers = self.inputs.layout.row_readers
        num_query_heads = num_kv_heads * group_size
        heads = torch.arange(num_query_heads, device=row_readers.device).view(num_kv_heads, group_size)
        queries = []
        for batch in self.batches:
            rows = batch.reader_rows[:, None, :, None]  # [pages, 1, readers per page, 1]
            query_indices = rows * num_query_heads + heads[:, None]  # [pages, KV heads, readers, group]
            queries.append(query_indices.flatten(2))

        # A reader's results are ordered [group, KV heads], but the model's heads [KV heads, group].
        # With 2 KV heads and groups of 3, the model's heads are at the offsets 0 2 4 1 3 5.
        reader_starts = row_readers[..., None] * num_query_heads  # [rows, pages per row, 1]
        head_offsets = heads.view(group_size, num_kv_heads).T.flatten()  # [query heads]
        indices = _GatherIndices(queries, results=reader_starts + head_offsets)
        self.gather_indices[num_kv_heads, group_size] = indices
        return indices


def _materialize(tensor: Tensor) -> Tensor:
    """In compiled code on a CPU, stores the tensor contiguously before it is read.

    A linear layer's output may be transposed in memory. If the compiler fuses that transposition with the
    write to the cache, it computes the address of every single element, which is several times slower.
    """
    if not torch.compiler.is_compiling() or is_gpu(tensor.device):
        return tensor
    copy = tensor.clone(memory_format=torch.contiguous_format)
    return copy.as_strided(copy.shape, copy.stride())  # The compiler cannot fuse across this view.


def _flatten_heads(result: Tensor) -> Tensor:
    """Turns [pages, KV heads, queries, ...] into [pages * queries * KV heads, ...].

    The fused kernels store their results in that order, so this copies nothing.
    """
    result = result.transpose(1, 2)
    if torch.compiler.is_compiling():
        # The compiler removes this copy. Without it, a single query per page would be compiled separately.
        result = result.clone(memory_format=torch.contiguous_format)
    return result.flatten(0, 2)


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


def _prefers_loops(batch: _PoolBatch) -> bool:
    """Returns whether compiled loops beat torch's attention kernel on this pool.

    On a CPU, that kernel calls MKL for each page. Where MKL is slow, which is where `USE_ONEDNN` is set,
    loops are faster on the few queries of a suffix page. On the many queries of a prefix page, they are not.
    """
    if batch.is_prefix or is_gpu(batch.reader_rows.device):
        return False
    return torch.compiler.is_compiling() and cpu.USE_ONEDNN


def _attention_as_loops(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Computes `_attention_with_lse` without a matrix library. Use it only in compiled code.

    The compiler turns each product and its sum into one vectorized loop, and never stores the products.
    """
    query = query.float()[:, :, :, None]  # [batch, heads, queries, 1, key_dim]
    key = key.float()[:, :, None]  # [batch, heads, 1, keys, key_dim]
    value = value.float()[:, :, None]  # [batch, heads, 1, keys, value_dim]
    logits = (query * key).sum(-1) * options.scale  # [batch, heads, queries, keys]
    if options.softcap:
        logits = (logits / options.softcap).tanh() * options.softcap
    logits = logits + bias
    largest = logits.amax(-1, keepdim=True)
    weights = (logits - largest).exp()
    total = weights.sum(-1, keepdim=True)
    output = (weights[..., None] * value).sum(-2) / total
    return output, (largest + total.log()).squeeze(-1)
