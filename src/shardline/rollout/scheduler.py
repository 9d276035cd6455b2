"""Runs one engine's episodes. All generation goes through here: a plain response is a one-turn episode.

The engine is in charge of the loop. Between its decoding steps it calls `EpisodeScheduler.poll`, hands over
the responses that have finished, and gets new requests. An episode cycles through these states:

    NOT_STARTED -> NEEDS_TOKENS -> GENERATING -> TURN_COMPLETE -> FINISHED
                        ^                              |
                        +------ WAITING_FOR_CALLS <----+

Calls can also come first or last, for example to reset an environment and to close it.

An episode is *running* while it generates or waits for calls. In a partial rollout it can also stop running
in two places (see `partial_rollout.py`). It is *held* in TURN_COMPLETE until the budget is known to cover
its turn. It stays in NEEDS_TOKENS, until the next round, once it has used up the budget.

The scheduler touches an episode only when something has happened to it: its response has arrived, one of
its calls has finished, or the budget has grown to cover it. A poll therefore costs nothing for the episodes
that are queued, waiting, held or finished.
"""

import heapq
import math
import queue
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from shardline.data.samples import Sample
from shardline.engine.interface import Request, Response
from shardline.errors import UserError
from shardline.rendering.types import ImageRef, TokenIds
from shardline.rollout.episode import EpisodeState, InflightEpisode
from shardline.rollout.partial_rollout import TokenBudget
from shardline.rollout.queues import EpisodeId, EpisodeQueue
from shardline.runtime.heartbeat import Heartbeat

# An idle engine wakes this often to look for a shutdown request and for the other engines' progress.
IDLE_WAIT_SECONDS = 0.01


class HeldEpisode(NamedTuple):
    new_tokens: int  # The budget that it needs. This field orders the heap.
    key: int


class EpisodeScheduler:
    """The `RequestSource` of one engine for one round.

    Args:
        unstarted: The episodes that this engine may start.
        make_episode: Creates an episode when the engine takes it from `unstarted`.
        carried: The episodes that are still alive on this engine from the previous round.
        group_size: The number of episodes in a group.
        max_running: The limit on running episodes. None means that they are single responses, which need
            nothing but the engine, and then the engine's free slots decide how many are started.
        on_finished: Receives each sample as soon as its episode ends.
    """

    def __init__(
        self,
        *,
        unstarted: EpisodeQueue,
        make_episode: Callable[[EpisodeId], InflightEpisode],
        carried: Mapping[EpisodeId, InflightEpisode],
        group_size: int,
        max_running: int | None,
        budget: TokenBudget,
        heartbeat: Heartbeat,
        on_finished: Callable[[Sample], None],
    ) -> None:
        # All episodes that this engine has taken on, by the key of their requests.
        self.episodes = {episode_id.key(group_size): episode for episode_id, episode in carried.items()}
        self.failure: str | None = None  # The message of the error that ended the round on this engine.

        self._unstarted = unstarted
        self._make_episode = make_episode
        self._group_size = group_size
        self._max_running = max_running
        self._budget = budget
        self._heartbeat = heartbeat
        self._on_finished = on_finished

        self._is_first_poll = True
        self._ready = deque(self.episodes)  # These can go on as soon as `max_running` allows it.
        self._running: set[int] = set()
        self._held: list[HeldEpisode] = []  # A min-heap.
        self._finished_calls: queue.SimpleQueue[int] = queue.SimpleQueue()  # Other threads put keys here.
        self._shared_prompts: dict[tuple[bytes, tuple[ImageRef, ...]], TokenIds] = {}  # One array for each.
        # What the current poll will return.
        self._new_requests: list[Request] = []
        self._keys_to_release: list[int] = []  # Cancelling a finished request's key frees its KV cache.

    def poll(
        self, finished: list[Response], progress: Mapping[int, int], free: int
    ) -> tuple[list[Request], list[int]]:
        """Returns the requests to start and the keys to cancel. Blocks if the engine has nothing else to do.

        `progress` has the number of new tokens of each request that the engine is running or has queued, and
        `free` is the number of further requests that it could run at once.

        An error does not leave this method, because the other ranks would wait for this one. The scheduler
        stores it in `failure` and cancels all requests, so that the engine returns normally.
        """
        self._new_requests = []
        self._keys_to_release = []
        try:
            if not self._must_stop():
                self._process(finished, progress, free)
        except UserError as error:
            self.failure = str(error)
        except Exception:
            self.failure = (
                f"An unexpected error occurred while running the episodes.\n{traceback.format_exc()}"
            )
        if self._must_stop():
            self._budget.abort()
            return [], list(progress)
        return self._new_requests, self._requests_over_budget(progress) + self._keys_to_release

    def _must_stop(self) -> bool:
        return (
            self.failure is not None or self._heartbeat.shutdown_requested or self._budget.other_engine_failed
        )

    def _process(self, finished: list[Response], progress: Mapping[int, int], free: int) -> None:
        if self._is_first_poll:
            self._is_first_poll = False
            self._add_episodes(self._unstarted.take_first(self._max_running or free))
        self._record_progress(progress)
        for response in finished:
            episode = self.episodes[response.key]
            episode.add_response(response)
            self._budget.record_tokens(self._group_of(response.key), episode.new_tokens)
            self._advance(response.key)

        engine_is_busy = bool(progress)
        while not self._must_stop():
            self._handle_finished_calls()
            self._fill_vacancies(free)
            self._budget.sync(decoding=engine_is_busy)
            if self._release_held_episodes():
                continue
            if engine_is_busy or self._new_requests or not self._expects_more_work():
                return
            self._wait_for_a_call()

    def _advance(self, key: int) -> None:
        """Moves an episode on until it has to wait, and arranges for whatever will wake it."""
        episode = self.episodes[key]
        group = self._group_of(key)
        if episode.state is EpisodeState.NOT_STARTED:
            episode.start()
        while episode.state is EpisodeState.TURN_COMPLETE and self._budget.may_act(group, episode.new_tokens):
            episode.deliver_turn()

        if episode.state is EpisodeState.WAITING_FOR_CALLS:
            self._watch_calls(key)
        elif episode.state is EpisodeState.NEEDS_TOKENS and self._budget.may_generate(episode.new_tokens):
            self._submit_request(key)
        else:
            self._running.remove(key)
            if episode.state is EpisodeState.TURN_COMPLETE:
                heapq.heappush(self._held, HeldEpisode(episode.new_tokens, key))
            elif episode.state is EpisodeState.FINISHED:
                self._finish(key)

    def _finish(self, key: int) -> None:
        sample = self.episodes[key].sample
        self._budget.record_finished(self._group_of(key))
        if sample.episode is not None:
            self._keys_to_release.append(key)  # The engine may be keeping its KV cache for another turn.
        self._on_finished(sample)

    def _group_of(self, key: int) -> int:
        return key // self._group_size

    # Starting episodes

    def _add_episodes(self, episode_ids: list[EpisodeId]) -> None:
        for episode_id in episode_ids:
            key = episode_id.key(self._group_size)
            self.episodes[key] = self._make_episode(episode_id)
            self._ready.append(key)

    def _fill_vacancies(self, free_slots: int) -> None:
        """Runs the episodes that are ready, and takes new ones from the queue while there is capacity."""
        while True:
            while self._ready and len(self._running) < (self._max_running or math.inf):
                key = self._ready.popleft()
                self._running.add(key)
                self._advance(key)
            if self._max_running is None:
                vacancies = free_slots - len(self._new_requests)
            else:
                vacancies = self._max_running - len(self._running)
            if vacancies <= 0:
                return
            self._add_episodes(self._unstarted.take(vacancies))
            if not self._ready:
                return

    # Generating

    def _submit_request(self, key: int) -> None:
        episode = self.episodes[key]
        request = episode.begin_request(key)
        if self._max_running is not None and episode.is_at_first_token:
            # Each multi-turn episode renders its own prompt. Equal prompts must be the same array for the
            # engine to prefill them once.
            shared_ids = self._shared_prompts.setdefault((request.ids.tobytes(), request.images), request.ids)
            request = replace(request, ids=shared_ids)
        self._new_requests.append(request)

    def _record_progress(self, progress: Mapping[int, int]) -> None:
        if self._budget.is_partial:
            for key, num_tokens in progress.items():
                self._budget.record_tokens(self._group_of(key), self.episodes[key].new_tokens + num_tokens)

    def _requests_over_budget(self, progress: Mapping[int, int]) -> list[int]:
        limit = self._budget.upper_bound()
        if limit == math.inf:
            return []
        return [
            key for key, num_tokens in progress.items() if self.episodes[key].new_tokens + num_tokens >= limit
        ]

    # Waiting for calls

    def _watch_calls(self, key: int) -> None:
        """Makes sure that the key appears in `_finished_calls` when it is worth looking at again."""
        future = self.episodes[key].unfinished_call()
        if future is None:
            self._finished_calls.put(key)
        else:
            future.add_done_callback(lambda _: self._finished_calls.put(key))

    def _handle_finished_calls(self) -> None:
        while not self._finished_calls.empty():
            key = self._finished_calls.get()
            episode = self.episodes[key]
            if episode.unfinished_call() is None:
                episode.deliver_call_results()
            self._advance(key)

    def _wait_for_a_call(self) -> None:
        with suppress(queue.Empty):
            key = self._finished_calls.get(timeout=IDLE_WAIT_SECONDS)
            self._finished_calls.put(key)  # `_handle_finished_calls` takes it from there.
            self._heartbeat.beat()  # Only a finished call is progress, so that the watchdog sees a stall.

    # Waiting for the budget

    def _release_held_episodes(self) -> bool:
        """Makes the episodes ready that the budget now covers. Returns whether there were any."""
        released_any = False
        while self._held and self._held[0].new_tokens <= self._budget.lower_bound():
            self._ready.append(heapq.heappop(self._held).key)
            released_any = True
        return released_any

    def _expects_more_work(self) -> bool:
        """Returns whether an idle engine has to stay in the round."""
        budget_may_cover_more = bool(self._held) and self._held[0].new_tokens <= self._budget.upper_bound()
        return bool(self._running) or budget_may_cover_more
