"""Samples that take more than one request: episodes, and responses that may be paused for a later step."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from shardline.agent.trajectory import Abandoned, EpisodeSteps, GenerateTurn, WaitForCalls
from shardline.data.batch import NO_TOKENS, Sample
from shardline.engine.interface import Request, Response
from shardline.errors import StepFailed, UserError
from shardline.rollout.cutoff import Cutoff
from shardline.rollout.trails import Trail
from shardline.runtime.heartbeat import Heartbeat

NOTHING_YET = Response(0, NO_TOKENS, np.zeros(0, np.float32), "abort")


class Flight:
    """One sample under way. Its `log` has all that its play was sent, from which it can be played again.

    `seed(turn)` keys each turn. `pending` has the tokens of the turn that the play has not been sent yet.
    """

    def __init__(
        self, play: EpisodeSteps, seed: Callable[[int], int], log: list[Any], pending: Response
    ) -> None:
        self.play, self.seed, self.log, self.pending = play, seed, list(log), pending
        self.wants: GenerateTurn | WaitForCalls | None = None
        self.sample: Sample | None = None
        self.replayed = self.turns = 0
        self.started = self.sampling = False
        self.old = self.tokens  # those of earlier steps
        self.trail = Trail()

    @property
    def tokens(self) -> int:
        return sum(len(each.ids) for each in (*self.log, self.pending) if isinstance(each, Response))

    @property
    def turn_is_over(self) -> bool:
        assert isinstance(self.wants, GenerateTurn)
        return (
            self.pending.finish_reason == "stop"
            or len(self.pending.ids) >= self.wants.sampling.max_new_tokens
        )

    def send(self, result: Any) -> None:
        """Goes on to what the play wants next, and through the turns that it has had before."""
        if self.wants and (isinstance(self.wants, GenerateTurn) or self.wants.recorded):
            if self.replayed == len(self.log):
                self.log.append(result)
            result, self.replayed = self.log[self.replayed], self.replayed + 1
            self.turns += isinstance(self.wants, GenerateTurn)
        self.started, self.wants = True, None
        try:
            self.wants = self.play.send(result)
        except StopIteration as end:
            self.sample = end.value
        if isinstance(self.wants, GenerateTurn) and self.replayed < len(self.log):
            self.send(None)

    def request(self, key: int) -> Request:
        assert isinstance(self.wants, GenerateTurn)
        (ids, sampling, continues), begun = self.wants, self.pending.ids
        ids = np.append(ids, begun) if len(begun) else ids
        return Request(key, ids, self.seed(self.turns), sampling, len(begun), continues)

    def add(self, response: Response) -> None:
        self.trail.add(self.request(0).ids, response, self.tokens + len(response.ids))
        self.pending, self.sampling = joined([self.pending, response]), False

    def keep(self, most: int) -> None:
        """For the next step. Drops the new tokens beyond so many, which are all in the pending turn."""
        self.trail = Trail()  # other weights will compute them again
        if (excess := self.tokens - self.old - most) > 0:
            ids, log_probs, kept = self.pending.ids, self.pending.log_probs, self.pending.sampling_mask
            kept = None if kept is None else kept[:-excess]
            self.pending = Response(0, ids[:-excess], log_probs[:-excess], "abort", kept)

    def drawn(self) -> Response:
        """All its turns as one."""
        return joined([NOTHING_YET, *(each for each in self.log if isinstance(each, Response))])


def joined(responses: list[Response]) -> Response:
    ids, log_probs = (np.concatenate([getattr(each, n) for each in responses]) for n in ("ids", "log_probs"))
    masks = [each.sampling_mask for each in responses if each.sampling_mask is not None]
    return Response(0, ids, log_probs, responses[-1].finish_reason, np.concatenate(masks) if masks else None)


def abandon(flights: list[Flight]) -> None:
    """Lets each close its environment."""
    waits = {}
    for flight in flights:
        if flight.wants:
            with suppress(Abandoned, StopIteration):
                waits[flight] = flight.play.throw(Abandoned())
            flight.wants = None
    for flight, wanted in waits.items():
        wait(wanted.futures)  # type: ignore[union-attr]
        flight.play.close()


class Flights:
    """The feed of one engine's flights, each with the number of its group. Up to `most` are live."""

    def __init__(
        self,
        flights: list[tuple[int, Flight]],
        most: int,
        cutoff: Cutoff,
        heartbeat: Heartbeat,
        on_sample: Callable[[Sample], None],
    ) -> None:
        self.groups, self.flights = [group for group, _ in flights], [flight for _, flight in flights]
        self.most, self.cutoff, self.heartbeat, self.on_sample = most, cutoff, heartbeat, on_sample
        self.unstarted = deque(key for key, flight in enumerate(self.flights) if not flight.started)
        self.live = {key for key, flight in enumerate(self.flights) if flight.wants}
        self.new = np.array([flight.tokens - flight.old for flight in self.flights], np.int32)
        self.failure, self.woken, self.ended = "", threading.Event(), list[int]()
        self.openings: dict[bytes, Any] = {}

    def poll(
        self, finished: list[Response], progress: Mapping[int, int], free: int
    ) -> tuple[list[Request], list[int]]:
        for response in finished:
            self.flights[response.key].add(response)
            self.new[response.key] += len(response.ids)
        while not (self.failure or self.heartbeat.shutdown_requested):
            self.woken.clear()
            requests, moved = list[Request](), True
            try:
                while moved:  # what has changed may move others, and the other engines must hear of it
                    moved, pauses, waiting = self._advance(progress, requests)
            except (StepFailed, UserError) as error:
                self.failure = str(error)
                break
            if requests or progress or not waiting:
                ended, self.ended = self.ended, []
                return requests, pauses + ended
            if self.woken.wait(0.01):
                self.heartbeat.beat()
        self.cutoff.give_up()
        return [], list(progress)

    def _advance(self, progress: Mapping[int, int], requests: list[Request]) -> tuple[bool, list[int], bool]:
        """Adds to `requests`. Returns whether any flight moved, which to pause, and whether any waits."""
        new = self.new.copy()
        new[list(progress)] += np.fromiter(progress.values(), np.int32)
        going = [flight.sample is None for flight in self.flights]
        bounds = self.cutoff.bounds(self.groups, new, going, sampling=bool(progress))
        waiting, held, moved = False, 0, False
        for key in sorted(self.live):
            flight, (may_act, may_sample) = self.flights[key], bounds(self.groups[key])
            while not flight.sampling and flight.wants:
                if isinstance(flight.wants, WaitForCalls):
                    if not all(future.done() for future in flight.wants.futures):
                        waiting = True
                        break
                    self._send(key, [future.result() for future in flight.wants.futures])
                elif flight.turn_is_over and new[key] <= may_act:
                    response, flight.pending = flight.pending, NOTHING_YET
                    self._send(key, response)
                elif flight.turn_is_over or new[key] >= may_sample:
                    waiting, held = waiting or (flight.turn_is_over and new[key] <= may_sample), held + 1
                    break
                else:
                    flight.sampling = True
                    requests.append(self._sharing(flight.request(key)))
                moved = True
        while self.unstarted and len(self.live) - held < self.most:
            self.live.add(key := self.unstarted.popleft())
            self._send(key, None)
            moved = True
        return moved, [key for key in progress if new[key] >= bounds(self.groups[key])[1]], waiting

    def _send(self, key: int, result: Any) -> None:
        flight = self.flights[key]
        flight.send(result)
        for future in flight.wants.futures if isinstance(flight.wants, WaitForCalls) else ():
            future.add_done_callback(lambda _: self.woken.set())
        if flight.sample:
            self.live.discard(key)
            self.ended.append(key)
            self.on_sample(flight.sample)

    def _sharing(self, request: Request) -> Request:
        """First turns with equal prompts get one array, so that they share their prefill."""
        if request.offset or self.flights[request.key].turns:
            return request
        return replace(request, ids=self.openings.setdefault(request.ids.tobytes(), request.ids))
