"""Builds the index tables with which a decode step reads the KV cache in place.

A decode step has one *row* for each input token: one per sequence, or several with speculative decoding.
Attention treats each page as one entry of a batch (see `decode.py`), and the rows that read a page are the
queries of that entry. Every page of a pool has the same number of places for queries. We call such a place
a *reader*, and number the readers page by page, through the prefix pool and then through the suffix pool.

In this example, rows 0 and 1 are samples of prompt A, row 2 is a sample of prompt B, and row 0 has filled
more than one page. A dash is an unused entry, which holds 0.

    pool     page   holds           reader_rows   numbers of the readers
    prefix   0      null page       -  -          0  1
             1      A               0  1          2  3
             2      B               2  -          4  5
    suffix   0      null page       -             6
             1      row 0           0             7
             2      row 1           1             8
             3      row 2           2             9
             4      row 0, page 2   0             10

    row_readers = [[2, 7, 10], [3, 8, -], [4, 9, -]]
    row_pages   = [[1, 4], [2, -], [3, -]]

Unused entries are harmless. An unused reader computes a result that no row collects. An unused entry of
`row_readers` collects the result of the null page, which is fully masked and gets a weight of zero.
"""

from collections import Counter
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardline.engine.builtin.kv_cache import KVCacheManager, PagePool, ceil_div
from shardline.engine.builtin.sequence import Prefix, Sequence

NULL_PAGE_START = 1 << 40  # a page that starts here lies past the end of every sequence, so it is masked
MIN_PADDED_SEQUENCES = 32
MIN_PAGE_BUCKET = 16

IndexArray = NDArray[np.int64]
Array = TypeVar("Array")  # an `IndexArray` on the host, or a tensor on the device


class PageLayout(NamedTuple, Generic[Array]):
    """Which rows read which pages. It stays valid until a sequence or a page is added or removed."""

    row_readers: Array  # [rows, pages per row]: the row's reader in each page that it attends to
    row_pages: Array  # [rows, suffix pages per row]: the row's pages in the suffix pool
    prefix_reader_rows: Array  # [prefix pages, readers per page]: the row of each reader
    prefix_page_starts: Array  # [prefix pages]: the index of the page's first token in its prefix
    suffix_reader_rows: Array  # [suffix pages, readers per page]: the row of each reader
    suffix_page_starts: Array  # [suffix pages]: the index of the page's first token in its suffix


def build_page_layout(
    sequences: list[Sequence],
    kv_cache: KVCacheManager,
    rows_per_sequence: int,
    pad: bool,
    min_rows: int = 1,
    min_readers: int = 1,
) -> PageLayout[IndexArray]:
    """Lays out a batch in which each sequence has `rows_per_sequence` consecutive rows.

    With `pad`, every size is rounded up, so that a rollout meets few shapes and captures few CUDA graphs.
    Padding rows also fill a batch that has fewer than `min_rows` rows, and unused readers fill the pages that
    have fewer than `min_readers`.
    """
    prefix_pool, suffix_pool = kv_cache.pools
    num_sequences = max(len(sequences), ceil_div(min_rows, rows_per_sequence))
    max_samples_per_prefix = max(Counter(sequence.prefix for sequence in sequences).values())
    max_pages = max(len(sequence.prefix.pages) + len(sequence.pages) for sequence in sequences)
    max_suffix_pages = max(len(sequence.pages) for sequence in sequences)
    num_prefix_pages = len(prefix_pool)
    num_suffix_pages = len(suffix_pool)
    if pad:
        num_sequences = max(MIN_PADDED_SEQUENCES, _next_power_of_two(num_sequences))
        max_samples_per_prefix = _next_power_of_two(max_samples_per_prefix)
        max_pages = _next_power_of_two(max_pages)
        max_suffix_pages = _next_power_of_two(max_suffix_pages)
        num_prefix_pages = _padded_page_count(prefix_pool)
        num_suffix_pages = _padded_page_count(suffix_pool)

    num_rows = num_sequences * rows_per_sequence
    readers_per_prefix_page = max(min_readers, max_samples_per_prefix * rows_per_sequence)
    readers_per_suffix_page = max(min_readers, rows_per_sequence)
    layout = PageLayout(
        row_readers=np.zeros((num_rows, max_pages), np.int64),
        row_pages=np.zeros((num_rows, max_suffix_pages), np.int64),
        prefix_reader_rows=np.zeros((num_prefix_pages, readers_per_prefix_page), np.int64),
        prefix_page_starts=_page_starts(prefix_pool, num_prefix_pages),
        suffix_reader_rows=np.zeros((num_suffix_pages, readers_per_suffix_page), np.int64),
        suffix_page_starts=_page_starts(suffix_pool, num_suffix_pages),
    )
    _assign_readers(layout, sequences, rows_per_sequence)
    return layout


def _assign_readers(
    layout: PageLayout[IndexArray], sequences: list[Sequence], rows_per_sequence: int
) -> None:
    readers_per_prefix_page = layout.prefix_reader_rows.shape[1]
    readers_per_suffix_page = layout.suffix_reader_rows.shape[1]
    num_prefix_readers = layout.prefix_reader_rows.size
    row_offsets = np.arange(rows_per_sequence)
    next_column: Counter[Prefix] = Counter()  # the first unused column of each prefix's pages

    for index, sequence in enumerate(sequences):
        first_row = index * rows_per_sequence
        prefix_pages = np.array(sequence.prefix.pages, np.int64)
        suffix_pages = np.array(sequence.pages, np.int64)
        column = next_column[sequence.prefix]
        next_column[sequence.prefix] += rows_per_sequence

        # From pages to rows.
        row_numbers = first_row + row_offsets
        layout.prefix_reader_rows[prefix_pages, column : column + rows_per_sequence] = row_numbers
        layout.suffix_reader_rows[suffix_pages, :rows_per_sequence] = row_numbers

        # From rows to pages. These are the readers of the first row, and those of the other rows follow.
        prefix_readers = prefix_pages * readers_per_prefix_page + column
        suffix_readers = num_prefix_readers + suffix_pages * readers_per_suffix_page
        readers = np.append(prefix_readers, suffix_readers)
        rows = slice(first_row, first_row + rows_per_sequence)
        layout.row_readers[rows, : len(readers)] = readers + row_offsets[:, None]
        layout.row_pages[rows, : len(suffix_pages)] = suffix_pages


def _page_starts(pool: PagePool, num_pages: int) -> IndexArray:
    starts = np.full(num_pages, NULL_PAGE_START)
    starts[1 : len(pool)] = [owner.position * pool.page_size for owner in pool.owners[1:]]
    return starts


def _padded_page_count(pool: PagePool) -> int:
    """Rounds up to one of four sizes per doubling, such as 160, 192, 224 and 256.

    A power of two would waste too much time, because attention reads the padding pages too.
    """
    bucket = max(MIN_PAGE_BUCKET, _next_power_of_two(len(pool)) // 8)
    return min(ceil_div(len(pool), bucket) * bucket, pool.capacity)


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
