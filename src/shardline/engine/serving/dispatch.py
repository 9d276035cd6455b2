"""Turns a rollout's requests into jobs for SGLang or vLLM, and the jobs' outputs into responses.

A *request* asks for one response, and a *job* is one piece of work in the library's scheduler. Most
requests need exactly one job. There are two exceptions:

- If the library stops a job by a rule of its own, the request continues in a new job.
- SGLang shares a prompt only if it is already in the prefix cache. A prompt that several requests share
  therefore first gets a *prefill job*, which generates nothing.

The backend calls `Dispatcher.step` with its latest outputs, and carries out the commands that it gets back.
For two requests A and B with the same prompt, on SGLang:

    outputs                              commands
    (none)                               start job 0, which prefills the prompt
    job 0 has finished                   start job 1 for A and job 2 for B
    job 1 has sampled a stop string      abort job 1; A's response is complete
    job 2 has finished with "stop"       (none); B's response is complete
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from shardline.data.sequences import TokenRows
from shardline.engine.interface import SamplingParams
from shardline.engine.requests import RequestState, RequestTracker
from shardline.engine.serving.job_images import JobImages, JobVision
from shardline.engine.serving.settings import KV_CACHE_ADVICE
from shardline.errors import UserError
from shardline.rendering.types import ImageRef, TokenIds
from shardline.runtime.heartbeat import Interrupted

# A busy backend calls the dispatcher once in this many steps of its library. An idle one calls it at once.
STEPS_PER_DISPATCH = 8


class Job(NamedTuple):
    """One sequence for the library to generate."""

    id: str
    input_ids: TokenIds
    seed: int
    sampling: SamplingParams  # `max_new_tokens` counts from the end of `input_ids`
    vision: JobVision | None = None  # None in a text-only run


class JobOutput(NamedTuple):
    """What a job has produced since its previous output."""

    job_id: str
    token_ids: Sequence[int] = ()
    log_probs: Sequence[float] = ()
    finish_reason: str | None = None  # "stop" or "length" once the job has finished
    error: str | None = None  # why the library refused the job
    sampling_masks: Sequence[Sequence[int]] = ()  # for each token, the ids that passed top-k and top-p
    routed_experts: Any = None  # in the last output: the expert indices of all tokens but the final one


class Commands(NamedTuple):
    """What the backend must do next."""

    new_jobs: list[Job]
    aborted_job_ids: list[str]


class Dispatcher:
    """Keeps track of which job serves which request, for the length of one `Engine.run`."""

    def __init__(
        self,
        tracker: RequestTracker,
        engine_name: str,
        prefill_shared_prompts: bool,
        images: JobImages | None,
    ) -> None:
        self._tracker = tracker
        self._images = images
        self._engine_name = engine_name
        self._prefill_shared_prompts = prefill_shared_prompts
        self._num_jobs = 0
        self._running: dict[str, RequestState] = {}  # by the id of the job that generates its tokens
        self._awaiting_prefill: dict[str, list[RequestState]] = {}  # by the id of the prefill job

    def step(self, outputs: list[JobOutput]) -> Commands:
        """Record the backend's outputs, exchange responses for new requests, and return the next commands."""
        advanced: list[RequestState] = []
        needing_jobs: list[RequestState] = []
        for output in outputs:
            self._raise_if_refused(output)
            state = self._running.get(output.job_id)  # None for a prefill job or an aborted one
            if state is not None and not state.done:
                self._record_tokens(state, output)
                advanced.append(state)
            if output.finish_reason:
                needing_jobs += self._retire_job(output.job_id)

        new_jobs = []
        for same_prompt in self._tracker.poll(advanced):
            if self._prefill_shared_prompts and len(same_prompt) > 1:
                new_jobs.append(self._start_prefill_job(same_prompt))
            else:
                needing_jobs += same_prompt

        # These two come after the poll, because the poll may cancel requests.
        aborted_job_ids = self._drop_unneeded_jobs()
        new_jobs += [self._start_job(state) for state in needing_jobs if not state.done]
        return Commands(new_jobs, aborted_job_ids)

    def step_on_all_ranks(
        self, outputs: list[JobOutput], group: dist.ProcessGroup, shutdown_requested: bool
    ) -> Commands:
        """Run `step` on the first rank of the engine's `group`, and return its commands on every rank.

        The ranks must act in the same scheduler step, or some would wait in an all-reduce for ever. For the
        same reason, all of them raise `Interrupted` as soon as one has been asked to shut down.
        """
        commands = self.step(outputs) if group.rank() == 0 else Commands([], [])
        has_commands = bool(commands.new_jobs or commands.aborted_job_ids)
        flags = torch.tensor([shutdown_requested, has_commands], dtype=torch.long, device="cpu")
        dist.all_reduce(flags, group=group)
        any_shutdown_requested, any_commands = flags.tolist()
        if any_shutdown_requested:
            raise Interrupted
        message = [commands]
        if any_commands and group.size() > 1:
            dist.broadcast_object_list(message, group=group, group_src=0)
        return message[0]

    def _raise_if_refused(self, output: JobOutput) -> None:
        """Raise a job's error, unless we have aborted the job, which the library also reports as an error."""
        if output.error and (output.job_id in self._running or output.job_id in self._awaiting_prefill):
            raise UserError(f"{self._engine_name} refused a request: {output.error}")

    def _record_tokens(self, state: RequestState, output: JobOutput) -> None:
        if output.routed_experts is not None:
            num_tokens = len(state.request.ids) + len(state.ids) + len(output.token_ids) - 1
            # [num_tokens, layers * experts per token]. We count experts from 1, since 0 means unknown.
            routed_experts = np.asarray(output.routed_experts).reshape(num_tokens, -1) + 1
            state.routed.append((0, routed_experts))

        sampling = state.request.sampling
        sampling_masks = None
        if sampling.return_sampling_mask:
            sampling_masks = _pad_sampling_masks(output.sampling_masks, output.token_ids, sampling.top_k)
        state.extend(output.token_ids, output.log_probs, sampling_masks)

        if output.finish_reason == "length" and not state.done:
            raise UserError(f"{self._engine_name}'s KV cache filled up with one sequence. {KV_CACHE_ADVICE}.")

    def _retire_job(self, job_id: str) -> list[RequestState]:
        """Forget a finished job, and return the requests that need a new job unless they are done."""
        if job_id in self._running:
            # If the library has stopped where we would not, the response continues unchanged in a new job,
            # because its randomness depends only on the seed and the position.
            return [self._running.pop(job_id)]
        return self._awaiting_prefill.pop(job_id, [])

    def _drop_unneeded_jobs(self) -> list[str]:
        """Forget the running jobs whose requests are done or cancelled, and return their ids."""
        job_ids = [job_id for job_id, state in self._running.items() if state.done]
        for job_id in job_ids:
            del self._running[job_id]
        return job_ids

    def _start_prefill_job(self, same_prompt: list[RequestState]) -> Job:
        job_id = self._next_job_id()
        self._awaiting_prefill[job_id] = same_prompt
        request = same_prompt[0].request
        vision = self._job_vision(request.ids, request.images)
        return Job(job_id, request.ids, seed=0, sampling=SamplingParams(max_new_tokens=0), vision=vision)

    def _start_job(self, state: RequestState) -> Job:
        job_id = self._next_job_id()
        self._running[job_id] = state
        request = state.request
        input_ids = np.append(request.ids, state.ids) if state.ids else request.ids
        sampling = replace(request.sampling, max_new_tokens=state.limit - len(state.ids))
        return Job(job_id, input_ids, request.seed, sampling, self._job_vision(input_ids, request.images))

    def _job_vision(self, input_ids: TokenIds, images: tuple[ImageRef, ...]) -> JobVision | None:
        return self._images.for_job(input_ids, images) if self._images else None

    def _next_job_id(self) -> str:
        """Return an id of fixed length, because SGLang aborts every job whose id starts with a given one."""
        job_id = f"{self._num_jobs:012}"
        self._num_jobs += 1
        return job_id


def _pad_sampling_masks(masks: Sequence[Sequence[int]], token_ids: Sequence[int], top_k: int) -> TokenRows:
    """Return the masks as an array of shape [tokens, top_k], with each row padded by its sampled token.

    Ties can make a library's mask longer than `top_k`. It is then cut, and the sampled token stays in it.
    """
    rows = np.repeat(np.array(token_ids, np.int32)[:, None], top_k, axis=1)
    for row, mask, sampled in zip(rows, masks, token_ids, strict=True):
        others = [token for token in mask if token != sampled][: top_k - 1]
        row[: len(others)] = others
    return rows
