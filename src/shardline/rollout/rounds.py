"""One round of sampling: the engines share out some groups, and every rank gets the batch."""

import hashlib
import math
import time
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
import torch

from shardline.agent.start import Agent
from shardline.agent.trajectory import single_turn_episode
from shardline.data.batch import Batch, Prompt, Sample, TokenRows
from shardline.engine.interface import Engine, Request, RequestSource, Response, SamplingParams
from shardline.errors import StepFailed
from shardline.parallel.mesh import Mesh
from shardline.rollout.board import Board
from shardline.rollout.carried import MOST_WAITS, OpenGroup, Record
from shardline.rollout.cutoff import Cutoff
from shardline.rollout.exchange import idle_share, share_responses
from shardline.rollout.feeds import SharedQueues
from shardline.rollout.flights import NOTHING_YET, Flight, Flights, abandon
from shardline.rollout.trails import with_routes
from shardline.runtime.heartbeat import Interrupted

LONG_RESPONSE = 4  # times its prompt: from there, evening out the engines is worth computing a prompt twice


def sample_seed(seed: int, purpose: str, position: int, index: int, turn: int = 0) -> int:
    key = f"{seed} {purpose} {position} {index}" + f" {turn}" * bool(turn)
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "big") >> 1


def spread(
    prompts: list[Prompt], count: int, engines: int, split: bool = False
) -> list[list[tuple[Prompt, int]]]:
    """Gives each engine as many (prompt, sample index) pairs, and as many long prompts, as the others.

    Without `split`, a group is split only where the prompts do not divide evenly among the engines.
    """
    by_length = sorted(prompts, key=lambda prompt: len(prompt.ids))
    pairs = [
        (prompt, i)
        for engine in range(engines)
        for prompt in by_length[engine::engines]
        for i in range(count)
    ]
    if split:
        return [pairs[engine::engines] for engine in range(engines)]
    return [pairs[len(pairs) * e // engines : len(pairs) * (e + 1) // engines] for e in range(engines)]


class Rounds:
    """For one purpose, training or validation. `offer` gets each group that ends on this rank."""

    def __init__(
        self,
        purpose: str,
        seed: int,
        count: int,
        sampling: SamplingParams,
        engine: Engine,
        mesh: Mesh,
        offer: Callable[[list[Sample]], None],
    ) -> None:
        self.purpose, self.count, self.sampling = purpose, count, sampling
        self.engine, self.mesh = engine, mesh
        self.seed, self.offer, self.idle = partial(sample_seed, seed, purpose), offer, 0.0
        self.live: dict[tuple[int, int], Flight] = {}  # carried ones of this engine, by position and index

    def _shares(self, prompts: list[Prompt]) -> list[list[tuple[Prompt, int]]]:
        """A group's responses are alike in length, so engines end together if each has some of all."""
        long = self.sampling.max_new_tokens >= LONG_RESPONSE * fmean(len(prompt.ids) for prompt in prompts)
        varied = bool(self.sampling.stop_ids or self.sampling.stop) and self.sampling.max_new_tokens >= 128
        return spread(prompts, self.count, self.mesh.size // self.engine.ranks, long and varied)

    def _offering(self) -> Callable[[Sample], None]:
        groups = defaultdict(list)

        def add(sample: Sample) -> None:
            groups[sample.prompt.position].append(sample)
            if len(groups[sample.prompt.position]) == self.count:
                self.offer(sorted(groups.pop(sample.prompt.position), key=lambda each: each.index))

        return add

    def _run(self, feed: RequestSource) -> float | None:
        """The seconds that it took, or None if it was interrupted, which the others do not know yet."""
        start = time.perf_counter()
        with suppress(Interrupted):
            self.engine.run(feed)
            return None if self.mesh.heartbeat.shutdown_requested else time.perf_counter() - start
        return None

    def respond(self, prompts: list[Prompt]) -> Batch:
        """One turn each, and all to their end."""
        shares, board, add = self._shares(prompts), Board(self.mesh, self.engine.ranks), self._offering()
        pairs, keys = list(chain(*shares)), iter(range(len(prompts) * self.count))
        queues = [
            [Request(next(keys), p.ids, self.seed(p.position, i), self.sampling) for p, i in share]
            for share in shares
        ]

        def sample_of(response: Response) -> Sample:
            return Sample(
                *pairs[response.key],
                response.ids,
                "stop" if response.finish_reason == "stop" else "length",
                sampling_mask=response.sampling_mask,
            )

        feed = SharedQueues(queues, board, lambda response: add(sample_of(response)))
        seconds = self._run(feed)
        responses, self.idle = share_responses(
            None if seconds is None else feed.responses, len(pairs), seconds or 0, self.mesh
        )
        board.close()
        if self.sampling.return_sampling_mask:
            masks = ChainMap(
                *self.mesh.all_gather_object(
                    {key: each.sampling_mask for key, each in feed.responses.items()}
                )
            )
            responses = [replace(each, sampling_mask=masks[each.key]) for each in responses]
        routed_experts = ((sample_of(each), each.routed_experts) for each in feed.responses.values())
        return self._batch(
            [(sample_of(response), response.log_probs) for response in responses], routed_experts
        )

    def fly(
        self, groups: list[OpenGroup], wanted: int, agent: Agent | None, most: int
    ) -> tuple[Batch, list[OpenGroup]]:
        """The `wanted` groups that end first, and the others. `most` flights are live on an engine."""
        board = Board(self.mesh, self.engine.ranks)
        cutoff = Cutoff([group.waits >= MOST_WAITS for group in groups], wanted, board)
        flights = self._own_flights(groups, agent)
        add = (lambda _: None) if cutoff.cuts else self._offering()
        feed = Flights(
            [(number, flight) for (number, _), flight in flights.items()],
            most,
            cutoff,
            self.mesh.heartbeat,
            add,
        )
        seconds = self._run(feed)
        needs = {
            key: flight.tokens - flight.old if flight.sample else math.inf for key, flight in flights.items()
        }
        if seconds is None:
            cutoff.give_up()
        times, failures, all_needs = zip(
            *self.mesh.all_gather_object((seconds, feed.failure, needs)), strict=True
        )
        board.close()
        if None in times or any(failures):
            abandon(list(flights.values()))
            raise StepFailed(next(filter(None, failures))) if any(failures) else Interrupted
        needs, self.idle = {key: need for part in all_needs for key, need in part.items()}, idle_share(times)
        chosen, length = cutoff.choose(
            [max(needs[g, i] for i in range(self.count)) for g in range(len(groups))]
        )

        drawn, routed_experts, records = [], [], {}
        for (number, index), flight in flights.items():
            if number in chosen and flight.sample:
                turns = flight.drawn()
                drawn.append(
                    (
                        replace(
                            flight.sample, off_policy_tokens=flight.old, sampling_mask=turns.sampling_mask
                        ),
                        turns.log_probs,
                    )
                )
                routed_experts.append((flight.sample, flight.trail.of(flight.sample)))
            else:
                flight.keep(int(length))
                flight.old, records[number, index] = flight.tokens, Record(flight.log, flight.pending)
                self.live[groups[number].prompt.position, index] = flight
        parts = self.mesh.all_gather_object((drawn, records))
        records = {key: record for _, part in parts for key, record in part.items()}
        carried = [
            OpenGroup(group.prompt, [records[number, index] for index in range(self.count)], group.waits + 1)
            for number, group in enumerate(groups)
            if number not in chosen
        ]
        return self._batch([pair for part, _ in parts for pair in part], routed_experts), carried

    def _batch(
        self, drawn: list[tuple[Sample, Any]], routed_experts: Iterable[tuple[Sample, TokenRows | None]]
    ) -> Batch:
        """From all ranks' samples with their log-probs, and this rank's routes."""
        drawn.sort(key=lambda pair: (pair[0].prompt.position, pair[0].index))
        samples = [sample for sample, _ in drawn]
        samples = (
            with_routes(samples, routed_experts, self.mesh)
            if self.sampling.return_routed_experts
            else samples
        )
        log_probs = np.concatenate([log_probs for _, log_probs in drawn], dtype=np.float32)
        return Batch(samples, sampler_log_probs=torch.from_numpy(log_probs))

    def _own_flights(self, groups: list[OpenGroup], agent: Agent | None) -> dict[tuple[int, int], Flight]:
        """This rank's, by their group's number and their index. A live one stays where it is."""
        numbers = {group.prompt.position: number for number, group in enumerate(groups)}
        flights = {(numbers[position], index): flight for (position, index), flight in self.live.items()}
        placed, self.live = (
            set(chain(*self.mesh.all_gather_object([position for position, _ in self.live]))),
            {},
        )
        prompts = [group.prompt for group in groups if group.prompt.position not in placed]
        if self.mesh.rank % self.engine.ranks or not prompts:
            return flights
        for prompt, index in self._shares(prompts)[self.mesh.rank // self.engine.ranks]:
            play = (
                agent.run_episode(prompt, index, self.sampling, self.purpose)
                if agent
                else single_turn_episode(prompt, index, self.sampling)
            )
            records = groups[numbers[prompt.position]].records
            record = records[index] if index < len(records) else Record([], NOTHING_YET)
            flights[numbers[prompt.position], index] = Flight(
                play, partial(self.seed, prompt.position, index), *record
            )
        return flights

    def close(self) -> None:
        abandon(list(self.live.values()))
        self.live = {}
