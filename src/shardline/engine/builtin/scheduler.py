"""Decides which sequences run, within a budget of memory.

    add()        schedule()        retire_finished()
    --> waiting -----------> running -----------> finished, or idle if another turn may follow
           ^                    |                              |
           +---- preemption ----+                              |
           +---- add() of the next request with the same key --+

Sequences start in the order of their arrival. When memory runs out, the scheduler first drops the cache of
those that are not running, and then preempts the newest running sequence. A preempted sequence keeps its
tokens and recomputes their keys and values when it runs again.
"""

from collections import deque
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from shardline.engine.builtin.kv_cache import KVCacheManager
from shardline.engine.builtin.sequence import Prefix, Sequence
from shardline.engine.builtin.token_sampler import can_sample_together
from shardline.engine.requests import RequestState
from shardline.errors import UserError
from shardline.rendering.types import ImageRef


class SchedulerOutput(NamedTuple):
    """The prefixes and sequences whose new pages the model runner must fill before the next decode step."""

    new_prefixes: list[Prefix]
    new_sequences: list[Sequence]


class Scheduler:
    """Moves sequences between the queues and allocates their pages. It never runs the model.

    Args:
        kv_cache: The cache to allocate from.
        budget_bytes: The memory that the cache and the sampler may use together.
        sampler_bytes: The memory that the sampler needs for each running sequence.
        max_sequences: The maximum number of running sequences.
    """

    def __init__(
        self, kv_cache: KVCacheManager, budget_bytes: float, sampler_bytes: int, max_sequences: int
    ) -> None:
        self.kv_cache = kv_cache
        self.budget_bytes = budget_bytes
        self.sampler_bytes = sampler_bytes
        self.max_sequences = max_sequences

        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        # Finished sequences whose cache is saved for their next turn, by request key.
        self.idle: dict[int, Sequence] = {}
        # Whether the running sequences or their pages have changed. The decode runner resets it when it
        # has rebuilt its page layout.
        self.batch_changed = True

    def add(self, groups: list[list[RequestState]]) -> None:
        """Queues new requests. The requests of a group have the same ids and images, and share a prefix."""
        resumed_prefixes: dict[tuple[bytes, tuple[ImageRef, ...]], Prefix] = {}
        for group in groups:
            request = group[0].request
            prompt_len = len(request.ids) - request.offset
            if request.images and request.images[-1].end == prompt_len:
                # A decode step reads the prompt's last token, and takes no image features.
                raise UserError(
                    "A prompt ends with an image's placeholder. Put some text after the image, or use the "
                    "model's chat template."
                )
            prefix = Prefix(request.ids[: prompt_len - 1], request.images)
            if request.offset:
                # Paused samples of one prompt come in separate groups, because their responses differ.
                prefix = resumed_prefixes.setdefault((prefix.ids.tobytes(), prefix.images), prefix)

            for state in group:
                previous_turn = self.idle.pop(state.request.key, None)
                if previous_turn is None:
                    self.waiting.append(Sequence(state, prefix, prefix_len=len(prefix.ids)))
                else:
                    self.waiting.append(_continue_sequence(previous_turn, state))
                prefix.requests.append(state)

    def release(self, key: int) -> None:
        """Drops the cache that was saved for the next turn of this request key, if there is one."""
        self.idle.pop(key, None)

    def schedule(self) -> SchedulerOutput:
        """Starts as many waiting sequences as fit."""
        if self.batch_changed:
            self._free_unused_prefixes(*self.waiting, *self.idle.values())
        output = SchedulerOutput(new_prefixes=[], new_sequences=[])
        if not self.waiting:
            return output

        # Set one more page aside for each running sequence, or the newest would soon be preempted.
        free_bytes = self._free_bytes() - len(self.running) * self.kv_cache.suffix_pool.page_bytes
        while self.waiting and self._can_join_batch(self.waiting[0]):
            sequence = self.waiting[0]
            if sequence.state.done:  # it was cancelled while it waited
                self.waiting.popleft()
                continue

            free_bytes = free_bytes - self._page_bytes_to_start(sequence) - self.sampler_bytes
            if free_bytes < 0:
                if self.running:
                    break
                if self._drop_inactive_caches():
                    return self.schedule()
                # Nothing else holds memory, and the engine has checked that one sequence fits.
            self._start(self.waiting.popleft(), output)
        return output

    def _can_join_batch(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.max_sequences:
            return False
        if not self.running:
            return True
        return can_sample_together(sequence.state.request.sampling, self.running[0].state.request.sampling)

    def _page_bytes_to_start(self, sequence: Sequence) -> int:
        """The size of the pages that a waiting sequence needs, with one page to grow into."""
        prefix_pool, suffix_pool = self.kv_cache.pools
        prefix_pages = prefix_pool.num_missing_pages(sequence.prefix.pages, len(sequence.prefix.ids))
        num_tokens = sequence.suffix_len + 1  # the next decode step caches the last token too
        suffix_pages = suffix_pool.num_missing_pages([], num_tokens) + 1
        return prefix_pages * prefix_pool.page_bytes + suffix_pages * suffix_pool.page_bytes

    def _start(self, sequence: Sequence, output: SchedulerOutput) -> None:
        prefix = sequence.prefix
        if self.kv_cache.prefix_pool.num_missing_pages(prefix.pages, len(prefix.ids)):
            self.kv_cache.allocate_prefix(prefix)
            output.new_prefixes.append(prefix)
        self.kv_cache.suffix_pool.allocate(sequence.pages, sequence.suffix_len + 1)
        self.running.append(sequence)
        output.new_sequences.append(sequence)
        self.batch_changed = True

    def reserve(self, num_tokens: int) -> None:
        """Allocates pages for the next `num_tokens` tokens of every running sequence.

        If they do not fit, this preempts sequences, but never the only one that is running.
        """
        pool = self.kv_cache.suffix_pool
        while True:
            lengths = [
                (sequence.pages, sequence.suffix_len + min(num_tokens, sequence.tokens_left))
                for sequence in self.running
            ]
            num_missing = sum(pool.num_missing_pages(pages, length) for pages, length in lengths)
            if not num_missing:
                return

            self.batch_changed = True
            if num_missing * pool.page_bytes <= self._free_bytes() or len(self.running) == 1:
                for pages, length in lengths:
                    pool.allocate(pages, length)
                return
            if not self._drop_inactive_caches():
                self._preempt(self.running[-1])

    def resize_cache(self) -> None:
        """Gives the newly allocated pages their memory. This moves the cache."""
        self.kv_cache.resize(self._free_bytes())

    def retire_finished(self) -> None:
        """Removes the finished and cancelled sequences from the batch."""
        finished = [sequence for sequence in self.running if sequence.state.done]
        for sequence in finished:
            request = sequence.state.request
            if request.continues and not sequence.state.cancelled:
                # Decode steps read every page of the pool, so an idle sequence's pages move out of it.
                sequence.saved_pages = self.kv_cache.suffix_pool.save(sequence.pages)
                self.idle[request.key] = sequence
        if finished:
            self._remove_from_batch(finished)

    def _preempt(self, sequence: Sequence) -> None:
        sequence.num_cached = 0
        self.waiting.appendleft(sequence)
        self._remove_from_batch([sequence])

    def _remove_from_batch(self, sequences: list[Sequence]) -> None:
        self.kv_cache.suffix_pool.free(sequence.pages for sequence in sequences)
        # `free` has emptied their page lists, and every other running sequence has at least one page.
        self.running = [sequence for sequence in self.running if sequence.pages]
        self.batch_changed = True

    def _free_unused_prefixes(self, *other_users: Sequence) -> None:
        """Frees the prefixes that neither a running sequence nor one of `other_users` has."""
        in_use = {sequence.prefix for sequence in (*self.running, *other_users)}
        self.kv_cache.free_prefixes_except(in_use)

    def _drop_inactive_caches(self) -> bool:
        """Frees what only waiting and idle sequences hold, and returns whether there was anything."""
        free_before = self._free_bytes()
        self.idle.clear()
        for sequence in self.waiting:
            sequence.saved_pages = []
            sequence.num_cached = 0
        self._free_unused_prefixes()
        return self._free_bytes() > free_before

    def _free_bytes(self) -> float:
        inactive = (*self.idle.values(), *self.waiting)
        num_saved_pages = sum(len(sequence.saved_pages[0]) for sequence in inactive if sequence.saved_pages)
        cache_bytes = self.kv_cache.used_bytes() + num_saved_pages * self.kv_cache.suffix_pool.page_bytes
        return self.budget_bytes - cache_bytes - len(self.running) * self.sampler_bytes


def _continue_sequence(previous_turn: Sequence, state: RequestState) -> Sequence:
    """Makes the sequence of a new turn. It reuses the previous turn's cache as far as the two agree."""
    new_ids = state.request.ids
    num_reusable = min(previous_turn.prefix_len + previous_turn.num_cached, len(new_ids) - 1)
    cached_ids = previous_turn.ids[:num_reusable]
    differs = cached_ids != new_ids[: len(cached_ids)]
    num_common = int(np.append(differs, True).argmax())  # the index of the first difference, or the length
    # Different images have the same placeholders.
    for cached, new in zip_longest(previous_turn.state.request.images, state.request.images):
        if cached != new:
            num_common = min(num_common, *(image.start for image in (cached, new) if image))
            break

    prefix_len = min(num_common, previous_turn.prefix_len)
    return Sequence(
        state,
        previous_turn.prefix,
        prefix_len=prefix_len,
        num_cached=num_common - prefix_len,
        saved_pages=previous_turn.saved_pages,
    )
