"""The paged KV cache. A sequence holds only as many pages as it has filled.

It differs from vLLM's cache in two ways. The pools start empty and grow on demand. And the pages in use
are always the first ones of a pool, so that ordinary attention kernels can read them in place as one
batch. To keep it so, freeing a page moves the last page into the gap:

    before    | null | A0 | B0 | A1 | C0 | C1 |
    free(B)   | null | A0 | C1 | A1 | C0 |          C's page list changes from [4, 5] to [4, 2]
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline.engine.builtin.sequence import Prefix

BIAS_ALIGNMENT = 16  # CUDA's fused attention needs the rows of a bias to be a multiple of this long
MAX_PAGE_SIZE = 64  # in tokens


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def align_length(length: int) -> int:
    """Rounds a number of keys up to one that the attention kernels accept."""
    return max(1, ceil_div(length, BIAS_ALIGNMENT)) * BIAS_ALIGNMENT


class LayerShape(NamedTuple):
    """The size of one token's keys and values in one attention layer."""

    num_kv_heads: int
    key_dim: int
    value_dim: int


class LayerCache(NamedTuple):
    """Some pages of one attention layer. Both tensors are [pages, KV heads, tokens, dim]."""

    keys: Tensor
    values: Tensor


class PageOwner(NamedTuple):
    """Where a page is listed, so that the entry can be updated when the page moves."""

    pages: list[int]  # the page list of a sequence or a prefix
    position: int  # of the page in that list


class TokenSpan(NamedTuple):
    """The tokens `start:stop` of a sequence's suffix or of a prefix."""

    pages: list[int]
    start: int
    stop: int


class SlotMapping(NamedTuple):
    """Where some tokens are in a pool."""

    pages: Tensor  # [tokens]
    offsets: Tensor  # [tokens], within the page


class PagePool:
    """The keys and values of every layer, in pages of equal size.

    Page 0 is the null page. It belongs to no sequence, absorbs the writes of padding rows, and stands for
    "no page" in index tables.

    Args:
        shapes: One entry for each attention layer.
        max_length: The expected maximum length of what the pool stores. A short one gives smaller pages.
    """

    def __init__(
        self, shapes: list[LayerShape], max_length: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.page_size = min(MAX_PAGE_SIZE, align_length(max_length))
        self.dtype = dtype
        self.device = device
        # For each layer, its keys and its values as [capacity, KV heads, page_size, dim]. They start as
        # zeros because a NaN would spread through attention even from a masked position.
        self.layers: list[list[Tensor]] = []
        for num_kv_heads, key_dim, value_dim in shapes:
            keys = torch.zeros(1, num_kv_heads, self.page_size, key_dim, dtype=dtype, device=device)
            values = keys.new_zeros(1, num_kv_heads, self.page_size, value_dim)
            self.layers.append([keys, values])
        self.capacity = 1  # the number of pages that the tensors have
        self.page_bytes = sum(tensor.nbytes for tensor in self._tensors())
        self.owners = [PageOwner([0], 0)]  # one for each page in use

    def __len__(self) -> int:
        """The number of pages in use. It may exceed `capacity` between `allocate` and `resize`."""
        return len(self.owners)

    def _tensors(self) -> Iterator[Tensor]:
        for keys_and_values in self.layers:
            yield from keys_and_values

    def first_pages(self, num_pages: int, width: int) -> list[LayerCache]:
        """Returns each layer's first `num_pages` pages, cut to `width` tokens. Nothing is copied."""
        layers = []
        for keys_and_values in self.layers:
            # Once detached, a tensor does not count as a view, so compiled code ignores the pool's capacity.
            keys, values = (tensor[:num_pages, :, :width].detach() for tensor in keys_and_values)
            layers.append(LayerCache(keys, values))
        return layers

    def num_missing_pages(self, pages: list[int], num_tokens: int) -> int:
        """How many pages must be added to `pages` for it to hold `num_tokens` tokens."""
        return max(0, ceil_div(num_tokens, self.page_size) - len(pages))

    def allocate(self, pages: list[int], num_tokens: int) -> None:
        """Appends to `pages` until it holds `num_tokens` tokens. Only `resize` allocates memory."""
        for _ in range(self.num_missing_pages(pages, num_tokens)):
            new_page = len(self.owners)
            self.owners.append(PageOwner(pages, len(pages)))
            pages.append(new_page)

    def resize(self, capacity: int) -> None:
        """Moves the pool to tensors of `capacity` pages, one tensor at a time to limit the peak memory."""
        for keys_and_values in self.layers:
            for index, old in enumerate(keys_and_values):
                new = old.new_zeros(capacity, *old.shape[1:])
                new[: self.capacity] = old[:capacity]
                keys_and_values[index] = new
        self.capacity = capacity

    def free(self, page_lists: Iterable[list[int]]) -> None:
        """Frees the pages and empties their lists. The last pages in use move into the gaps."""
        freed: set[int] = set()
        for pages in page_lists:
            freed.update(pages)
            pages.clear()
        num_remaining = len(self) - len(freed)
        sources = [page for page in range(num_remaining, len(self)) if page not in freed]
        # Freed pages at the end of the pool leave no gap, and `zip` drops them.
        moves = list(zip(sorted(freed), sources, strict=False))

        # A page beyond the capacity has no contents yet.
        copies = [(gap, source) for gap, source in moves if source < self.capacity]
        if copies:
            gap_indices, source_indices = torch.tensor(copies, device=self.device).T
            for tensor in self._tensors():
                tensor.index_copy_(0, gap_indices, tensor.index_select(0, source_indices))

        for gap, source in moves:
            owner = self.owners[source]
            owner.pages[owner.position] = gap
            self.owners[gap] = owner
        del self.owners[num_remaining:]

    def save(self, pages: list[int]) -> list[Tensor]:
        """Copies `pages` out of each layer's keys and values, as [len(pages), KV heads, page_size, dim]."""
        indices = torch.tensor(pages, device=self.device, dtype=torch.long)
        return [tensor.index_select(0, indices) for tensor in self._tensors()]

    def restore(self, pages: list[int], saved: list[Tensor]) -> None:
        """Copies what `save` returned into `pages`, as far as both reach."""
        num_saved_pages = len(saved[0])
        indices = torch.tensor(pages[:num_saved_pages], device=self.device, dtype=torch.long)
        for tensor, contents in zip(self._tensors(), saved, strict=True):
            tensor.index_copy_(0, indices, contents[: len(indices)])

    def slot_mapping(self, spans: Iterable[TokenSpan]) -> SlotMapping:
        """Locates the tokens of the spans, in order."""
        pages = []
        offsets = []
        for span in spans:
            page_positions, span_offsets = np.divmod(np.arange(span.start, span.stop), self.page_size)
            pages.append(np.array(span.pages, np.int64)[page_positions])
            offsets.append(span_offsets)
        return SlotMapping(
            pages=torch.from_numpy(np.concatenate(pages)).to(self.device),
            offsets=torch.from_numpy(np.concatenate(offsets)).to(self.device),
        )


class KVCacheManager:
    """Owns the two pools of the cache: one for the shared prefixes, and one for the sequences' suffixes.

    They are separate because a decode step reads a prefix's page for many sequences and a suffix's page
    for one, so each pool makes one attention batch of regular shape.
    """

    def __init__(self, prefix_pool: PagePool, suffix_pool: PagePool) -> None:
        self.prefix_pool = prefix_pool
        self.suffix_pool = suffix_pool
        self.pools = (prefix_pool, suffix_pool)
        self.device = prefix_pool.device
        self.cached_prefixes: list[Prefix] = []

    def used_bytes(self) -> int:
        return sum(len(pool) * pool.page_bytes for pool in self.pools)

    def allocate_prefix(self, prefix: Prefix) -> None:
        self.prefix_pool.allocate(prefix.pages, len(prefix.ids))
        self.cached_prefixes.append(prefix)

    def free_prefixes_except(self, in_use: set[Prefix]) -> None:
        self.prefix_pool.free(prefix.pages for prefix in self.cached_prefixes if prefix not in in_use)
        self.cached_prefixes = [prefix for prefix in self.cached_prefixes if prefix in in_use]

    def needs_resize(self) -> bool:
        """Whether some allocated pages have no memory behind them yet."""
        return any(len(pool) > pool.capacity for pool in self.pools)

    def resize(self, free_bytes: float) -> None:
        """Gives every allocated page its memory. This moves the cache, which invalidates CUDA graphs.

        To make resizes rare, a pool gets up to twice the pages that it uses, within its half of
        `free_bytes`. A pool that has more than that shrinks, so that the other can grow.
        """
        spare_bytes = max(0.0, free_bytes) / 2
        for pool in self.pools:
            spare_pages = min(len(pool), int(spare_bytes / pool.page_bytes))
            new_capacity = len(pool) + spare_pages
            if not len(pool) <= pool.capacity <= new_capacity:
                pool.resize(new_capacity)
