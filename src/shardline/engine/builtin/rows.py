"""The responses of the torch engine as its KV cache sees them, and their layout for a decoding step."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardline.data.batch import TokenIds
from shardline.engine.builtin.kv_cache import Held, Pages
from shardline.engine.requests import RequestState

NO_PAGE = 1 << 40  # as a page's start, it hides all its tokens


@dataclass(eq=False)
class Prefix:
    """A prompt without its last token, which each of its responses starts by decoding."""

    ids: TokenIds
    pages: Held = field(default_factory=list)
    drafts: list[RequestState] = field(default_factory=list)


@dataclass(eq=False)
class Row:
    draft: RequestState
    prefix: Prefix
    shared: int  # how many of the prefix's tokens it begins with
    cached: int = 0  # of the tokens after those
    pages: Held = field(default_factory=list)
    saved: list[Tensor] = field(default_factory=list)  # a copy of its pages, while it waits for its next turn

    @property
    def ids(self) -> TokenIds:
        return np.concatenate([self.draft.request.ids, self.draft.ids], dtype=np.int32, casting="unsafe")

    @property
    def own(self) -> int:
        """Its tokens after the shared ones, but for the last, which the next step decodes."""
        return len(self.draft.request.ids) + len(self.draft.ids) - 1 - self.shared


def lay_out(
    running: list[Row], pools: tuple[Pages, Pages], depth: int, rounded: bool
) -> dict[str, NDArray[np.int64]]:
    """What `Decode` reads of pages. Each response is `depth` rows. `rounded`: to few shapes."""

    def size(count: int, least: int = 1) -> int:
        return max(least, 1 << (count - 1).bit_length()) if rounded else count

    def pages(pool: Pages) -> int:
        step = max(16, size(len(pool)) // 8)
        return min(-(-len(pool) // step) * step, pool.capacity) if rounded else len(pool)

    seats = size(max(Counter(row.prefix for row in running).values())) * depth, depth
    grids = [np.zeros((pages(pool), count), np.int64) for pool, count in zip(pools, seats, strict=True)]
    rows, longest = size(len(running), 32) * depth, max(len(row.pages) for row in running)
    table = np.zeros((rows, size(max(len(row.prefix.pages) + len(row.pages) for row in running))), np.int64)
    own, taken, within = np.zeros((rows, size(longest)), np.int64), Counter[Prefix](), np.arange(depth)
    for first, row in zip(range(0, rows, depth), running, strict=False):
        shared, seat = np.array(row.prefix.pages, np.int64), taken[row.prefix]
        taken[row.prefix] += depth
        grids[0][shared, seat : seat + depth] = grids[1][row.pages] = first + within
        places = np.append(shared * seats[0] + seat, grids[0].size + np.array(row.pages) * depth)
        table[first : first + depth, : len(places)] = places + within[:, None]
        own[first : first + depth, : len(row.pages)] = row.pages
    layout: dict[str, NDArray[np.int64]] = {"table": table, "pages": own}
    for number, (pool, grid) in enumerate(zip(pools, grids, strict=True)):
        starts = np.full(len(grid), NO_PAGE)
        starts[1 : len(pool)] = [index * pool.tokens for _, index in pool.holders[1:]]
        layout |= {f"grid{number}": grid, f"starts{number}": starts}
    return layout
