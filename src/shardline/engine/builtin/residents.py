"""Which responses have pages in the KV cache, which wait for some, and which are kept between turns."""

from collections import deque

import numpy as np

from shardline.engine.builtin.kv_cache import Pages
from shardline.engine.builtin.rows import Prefix, Row
from shardline.engine.interface import draws_alike
from shardline.engine.requests import RequestState


class Residents:
    """`room` is in bytes. A response needs `row_bytes` besides its pages, and at most `most` run at once."""

    def __init__(self, pools: tuple[Pages, Pages], room: float, row_bytes: int, most: int) -> None:
        self.pools, self.room, self.row_bytes, self.most = pools, room, row_bytes, most
        self.waiting, self.running, self.kept = deque[Row](), list[Row](), dict[int, Row]()
        self.stored: list[Prefix] = []
        self.changed = True  # since the last layout

    def add(self, groups: list[list[RequestState]]) -> None:
        paused: dict[bytes, Prefix] = {}
        for group in groups:
            request = group[0].request
            prefix = Prefix(request.ids[: len(request.ids) - request.offset - 1])
            prefix = paused.setdefault(prefix.ids.tobytes(), prefix) if request.offset else prefix
            for draft in group:
                self.waiting.append(self._continued(draft) or Row(draft, prefix, len(prefix.ids)))
                prefix.drafts.append(draft)

    def _continued(self, draft: RequestState) -> Row | None:
        """With as much of its last turn's cache as it still begins with."""
        if not (last := self.kept.pop(draft.request.key, None)):
            return None
        known = last.ids[: min(last.shared + last.cached, len(draft.request.ids) - 1)]
        common = int(np.append(known != draft.request.ids[: len(known)], True).argmax())
        shared = min(common, last.shared)
        return Row(draft, last.prefix, shared, common - shared, saved=last.saved)

    def retire(self) -> None:
        done = [row for row in self.running if row.draft.done]
        for row in done:
            if row.draft.request.continues and not row.draft.cancelled:
                row.saved = self.pools[1].copy_out(row.pages)
                self.kept[row.draft.request.key] = row
        self._evict(done)

    def _evict(self, rows: list[Row]) -> None:
        if rows:
            self.pools[1].free(row.pages for row in rows)
            self.running, self.changed = [row for row in self.running if row.pages], True

    def _drop_prefixes(self, *users: Row) -> None:
        wanted = {row.prefix for row in (*self.running, *users)}
        self.pools[0].free(prefix.pages for prefix in self.stored if prefix not in wanted)
        self.stored = [prefix for prefix in self.stored if prefix in wanted]

    def _free_bytes(self) -> float:
        saved = sum(len(row.saved[0]) for row in (*self.kept.values(), *self.waiting) if row.saved)
        used = sum(len(pool) * pool.page_bytes for pool in self.pools) + saved * self.pools[1].page_bytes
        return self.room - used - len(self.running) * self.row_bytes

    def _forget_idle(self) -> bool:
        """Gives up what only those that do not run hold. They will compute it again."""
        before = self._free_bytes()
        self.kept.clear()
        for row in self.waiting:
            row.saved, row.cached = [], 0
        self._drop_prefixes()
        return self._free_bytes() > before

    def admit(self) -> tuple[list[Prefix], list[Row]]:
        """Gives pages to as many as fit. Returns the prompts and the rows that need filling."""
        if self.changed:
            self._drop_prefixes(*self.waiting, *self.kept.values())
        (prompts, own), prefixes, rows = self.pools, [], []
        # Each running response is left one more page, or the newest would soon have to leave again.
        free = self._free_bytes() - len(self.running) * own.page_bytes if self.waiting else 0
        while self.waiting and len(self.running) < self.most:
            row = self.waiting[0]
            if self.running and not draws_alike(
                row.draft.request.sampling, self.running[0].draft.request.sampling
            ):
                break
            if not row.draft.done:  # else it was cancelled while it waited
                new = prompts.needed(len(row.prefix.ids), row.prefix.pages)
                cost = new * prompts.page_bytes + (own.needed(row.own + 1, []) + 1) * own.page_bytes
                if (free := free - cost - self.row_bytes) < 0:
                    if self.running:
                        break
                    if self._forget_idle():
                        return self.admit()
                if new:
                    prompts.take(row.prefix.pages, len(row.prefix.ids))
                    prefixes.append(row.prefix)
                own.take(row.pages, row.own + 1)
                self.running.append(row)
                rows.append(row)
            self.waiting.popleft()
        self.stored += prefixes
        self.changed |= bool(rows)
        return prefixes, rows

    def reserve(self, tokens: int) -> None:
        """Pages for each running response's next tokens. If they run out, the newest responses wait again."""
        own = self.pools[1]

        def ends() -> list[tuple[Row, int]]:
            return [
                (row, row.own + min(tokens, row.draft.limit - len(row.draft.ids))) for row in self.running
            ]

        while missing := sum(own.needed(end, row.pages) for row, end in ends()):
            self.changed = True
            if missing * own.page_bytes <= self._free_bytes() or len(self.running) == 1:
                for row, end in ends():
                    own.take(row.pages, end)
            elif not self._forget_idle():
                self.running[-1].cached = 0
                self.waiting.appendleft(self.running[-1])
                self._evict(self.running[-1:])

    def allocate(self) -> bool:
        """Makes the pages that were taken, with some to spare. Returns whether the cache has moved."""
        if all(len(pool) <= pool.capacity for pool in self.pools):
            return False
        spare = max(0.0, self._free_bytes()) / 2
        for pool in self.pools:
            wanted = len(pool) + min(len(pool), int(spare / pool.page_bytes))
            if not len(pool) <= pool.capacity <= wanted:
                pool.resize(wanted)
        return True
