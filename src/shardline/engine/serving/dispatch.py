"""Turns a feed's requests into an engine's jobs, and the engine's outputs into responses."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from shardline.data.batch import TokenIds, TokenRows
from shardline.engine.interface import SamplingParams
from shardline.engine.requests import RequestState, RequestTracker
from shardline.errors import UserError
from shardline.runtime.heartbeat import Interrupted

TURNS_PER_POLL = 8  # of an engine's loop, unless it is idle
MORE_CACHE = "Raise rollout.memory_fraction or rollout.tensor_parallel"


class Job(NamedTuple):
    name: str
    ids: TokenIds
    seed: int
    sampling: SamplingParams  # its limit counts from `ids` on


class Output(NamedTuple):
    """A job's tokens since its last output."""

    name: str
    ids: Sequence[int]
    log_probs: Sequence[float]
    end: str | None = None  # "stop" or "length", if the job has ended
    refusal: str | None = None
    kept: Sequence[Sequence[int]] = ()
    routes: Any = None  # at the job's end: the experts of all its tokens but the last, counted from 0


Orders = tuple[list[Job], list[str]]  # the jobs to start, and the names of those to abort


class Dispatch:
    def __init__(self, drafts: RequestTracker, engine: str, primes: bool) -> None:
        """`primes`: a prompt that several jobs share gets a job of its own first, to enter the cache."""
        self.drafts, self.engine, self.primes = drafts, engine, primes
        self.names = map("{:012}".format, itertools.count())  # of one length, as SGLang aborts by prefix
        self.running: dict[str, RequestState] = {}
        self.priming: dict[str, list[RequestState]] = {}

    def __call__(self, outputs: list[Output]) -> Orders:
        ready, advanced, jobs = [], [], []
        for name, ids, log_probs, end, refusal, kept, routes in outputs:
            if refusal and (name in self.running or name in self.priming):
                raise UserError(f"{self.engine} refused a request: {refusal}")
            ready += self.priming.pop(name, []) if end else []
            if (draft := self.running.get(name)) and not draft.done:
                if routes is not None:
                    tokens = len(draft.request.ids) + len(draft.ids) + len(ids) - 1
                    draft.routed.append((0, np.asarray(routes).reshape(tokens, -1) + 1))
                sampling = draft.request.sampling
                draft.extend(
                    ids,
                    log_probs,
                    _filled(kept, ids, sampling.top_k) if sampling.return_sampling_mask else None,
                )
                advanced.append(draft)
                if end == "length" and not draft.done:
                    raise UserError(f"{self.engine}'s KV cache filled up with one sequence. {MORE_CACHE}.")
            if end and name in self.running:
                # An engine has stop rules of its own. Where it stops and we would not, the response goes
                # on: the randomness depends on the seed and the position only.
                ready.append(self.running.pop(name))
        for group in self.drafts.poll(advanced):
            if self.primes and len(group) > 1:
                jobs.append(Job(next(self.names), group[0].request.ids, 0, SamplingParams(0)))
                self.priming[jobs[-1].name] = group
            else:
                ready += group
        aborts = [name for name, draft in self.running.items() if draft.done]
        for name in aborts:
            del self.running[name]
        return jobs + [self._start(draft) for draft in ready if not draft.done], aborts

    def together(self, outputs: list[Output], group: dist.ProcessGroup, shutdown_requested: bool) -> Orders:
        """The first rank's orders. All must act in one turn, or some would wait in an all-reduce."""
        orders = [self(outputs) if group.rank() == 0 else ([], [])]
        votes = torch.tensor([shutdown_requested, any(orders[0])], dtype=torch.long, device="cpu")
        dist.all_reduce(votes, group=group)
        if votes[0]:
            raise Interrupted
        if votes[1] and group.size() > 1:
            dist.broadcast_object_list(orders, group=group, group_src=0)
        return orders[0]

    def _start(self, draft: RequestState) -> Job:
        request, name = draft.request, next(self.names)
        self.running[name] = draft
        ids = np.append(request.ids, draft.ids) if draft.ids else request.ids
        return Job(
            name, ids, request.seed, replace(request.sampling, max_new_tokens=draft.limit - len(draft.ids))
        )


def _filled(kept: Sequence[Sequence[int]], ids: Sequence[int], width: int) -> TokenRows:
    """Ties may make an engine's mask wider than top-k, and the token that was drawn must stay in it."""
    rows = np.repeat(np.array(ids, np.int32)[:, None], width, 1)
    for row, mask, token in zip(rows, kept, ids, strict=True):
        others = [each for each in mask if each != token][: width - 1]
        row[: len(others)] = others
    return rows
