"""A user's function as a reward. Each rank's workers make its share of the calls in the background."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import chain
from typing import NamedTuple

from shardline.config.schema import RewardConfig
from shardline.data.samples import Sample
from shardline.errors import StepFailed
from shardline.parallel.mesh import Mesh
from shardline.reward.failed_episodes import is_unscorable
from shardline.reward.interface import Groups, Score
from shardline.reward.responses import ResponseText
from shardline.reward.rules import RULES
from shardline.reward.signatures import UserFunction
from shardline.runtime.debug_pool import InlinePool
from shardline.runtime.heartbeat import Interrupted
from shardline.runtime.worker_pool import WorkerPool
from shardline.runtime.worker_protocol import STOPPED_AT_BREAKPOINT, CallResult, Pool, PoolOptions
from shardline.text import short_repr

# A call that gave no score has one of these as its only extra.
TIMED_OUT = "timed_out"
FAILED = "reward_error"
OUTAGE_CALLS = 16  # This many calls in a row without a score, on one rank, stop the run.
BACKLOG_PER_CONCURRENT_CALL = 8  # `offer` queues up to this many calls for each one that can run at once.
POLL_SECONDS = 0.2

CallKey = tuple[int, int]  # The prompt's position and the sample's index, for a call's first sample.
Calls = dict[CallKey, Sequence[Sample]]

log = logging.getLogger(__name__)


class RankResults(NamedTuple):
    """The results of one rank's calls. Some are missing if the run is about to stop."""

    results: dict[CallKey, CallResult]
    outage: bool  # Whether `OUTAGE_CALLS` calls in a row gave no score.
    interrupted: bool = False  # Whether the rank stopped waiting, because the run has ended.


class FunctionReward:
    """Implements `Reward` for one function, which has a worker pool of its own."""

    def __init__(
        self,
        function: UserFunction,
        weight: float,
        config: RewardConfig,
        text: ResponseText,
        mesh: Mesh,
        debug: bool = False,
    ) -> None:
        self.function = function
        self.name = function.name
        self.weight = weight
        self.config = config
        self.text = text
        self.mesh = mesh
        async_calls = config.async_calls if function.is_async else None
        options = PoolOptions(config.timeout, config.workers, async_calls, interrupts=function.is_async)
        self.workers: Pool
        # A built-in rule keeps its timeout, because some responses would keep it busy for ever.
        if debug and function.function not in RULES.values():
            self.workers = InlinePool(function)
            self.max_backlog = 0  # No call starts before sampling has ended.
        else:
            self.workers = WorkerPool(function, options)
            self.max_backlog = BACKLOG_PER_CONCURRENT_CALL * (async_calls or config.workers)
        self.submitted: dict[CallKey, Future[CallResult]] = {}

    def offer(self, group: Sequence[Sample]) -> None:
        # A rank that is far behind leaves the group to `start`, which divides the calls among all ranks.
        if self.workers.num_pending < self.max_backlog:
            for samples in self._split_into_calls([group]).values():
                self._submit(samples)

    def start(self, groups: Groups) -> Callable[[], list[Score]]:
        calls = self._split_into_calls(groups)
        submitted_anywhere = set(chain(*self.mesh.all_gather_object(list(self.submitted))))
        remaining = [key for key in calls if key not in submitted_anywhere]
        for key in remaining[self.mesh.rank :: self.mesh.size]:
            self._submit(calls[key])
        futures = self.submitted
        self.submitted = {}
        return partial(self._finish, groups, calls, futures)

    def close(self) -> None:
        self.workers.close()

    def _split_into_calls(self, groups: Groups) -> Calls:
        """Returns the samples of each call: a whole group for TRL's signature, and one sample for verl's."""
        calls: Calls = {}
        for group in groups:
            samples = [sample for sample in group if not is_unscorable(sample)]
            if not self.function.per_group:
                calls.update({_call_key(sample): [sample] for sample in samples})
            elif samples:
                calls[_call_key(samples[0])] = samples
        return calls

    def _submit(self, samples: Sequence[Sample]) -> None:
        call = self.function.prepare_call(samples, self.text)
        self.submitted[_call_key(samples[0])] = self.workers.submit(call)

    def _finish(
        self, groups: Groups, calls: Calls, futures: dict[CallKey, Future[CallResult]]
    ) -> list[Score]:
        """Gathers the results of all ranks, and returns one score per sample."""
        ranks = self.mesh.all_gather_object(self._wait_for(futures))
        if any(rank.interrupted for rank in ranks):
            raise Interrupted
        results: dict[CallKey, CallResult] = {}
        for rank in ranks:
            results.update(rank.results)
        self._check_failed_calls(calls, results, outage=any(rank.outage for rank in ranks))

        scores: list[Score] = []
        for key, samples in calls.items():
            result = results[key]
            # A call that raised or timed out has no value, and its samples get `reward.timeout_score`.
            extras = {FAILED: result.error.splitlines()[-1]} if result.error else {TIMED_OUT: True}
            scores += result.value or [Score(self.config.timeout_score, extras)] * len(samples)
        next_scores = iter(scores)
        return [Score(None, {}) if is_unscorable(sample) else next(next_scores) for sample in chain(*groups)]

    def _wait_for(self, futures: dict[CallKey, Future[CallResult]]) -> RankResults:
        """Waits for this rank's calls. It returns early once it is clear that the run will stop."""
        results: dict[CallKey, CallResult] = {}
        failures_in_a_row = 0
        for key, future in futures.items():
            while not future.done():
                if self.mesh.heartbeat.scores_unwanted:
                    return RankResults(results, outage=False, interrupted=True)
                num_pending = self.workers.num_pending
                wait([future], POLL_SECONDS)
                if self.workers.num_pending < num_pending:
                    self.mesh.heartbeat.beat()  # Any finished call tells the watchdog of progress.
            result = future.result()
            results[key] = result
            if result.error and (self.config.on_error == "stop" or _is_breakpoint(result)):
                break
            failures_in_a_row = failures_in_a_row + 1 if result.timed_out or result.error else 0
            if failures_in_a_row >= OUTAGE_CALLS and self.config.max_timeouts < 1:
                return RankResults(results, outage=True)
        return RankResults(results, outage=False)

    def _check_failed_calls(self, calls: Calls, results: dict[CallKey, CallResult], outage: bool) -> None:
        """Stops the run or warns, if any call raised or timed out."""
        config = self.config
        for result in filter(_is_breakpoint, results.values()):
            raise StepFailed(result.error)  # This is no failure that `reward.on_error` could score.
        failed_keys = [key for key, result in results.items() if result.error]
        first_error = ""
        if failed_keys:
            first_key = min(failed_keys)
            first_error = self._describe_error(calls[first_key], results[first_key].error)
            if config.on_error == "stop":
                raise StepFailed(first_error)

        num_unscored = len(failed_keys) + sum(result.timed_out for result in results.values())
        if not num_unscored:
            return
        problem = "failed or took" if failed_keys else "took"
        summary = (
            f"{num_unscored} of {len(results)} calls of the reward function {self.name} "
            f"{problem} longer than reward.timeout ({config.timeout:g} s)"
        )
        if outage:
            raise StepFailed(
                f"{summary}, {OUTAGE_CALLS} of them in a row. Is a service that it needs down?\n{first_error}"
            )
        if num_unscored / len(results) > config.max_timeouts:
            raise StepFailed(
                f"{summary}; reward.max_timeouts allows {config.max_timeouts:.0%}. "
                f"Raise either setting, or make the function faster.\n{first_error}"
            )
        log.warning(f"{summary} and scored {config.timeout_score:g}.\n{first_error}".strip())

    def _describe_error(self, samples: Sequence[Sample], error: str) -> str:
        first = samples[0]
        subject = f"{first} and its group" if len(samples) > 1 else str(first)
        return (
            f"The reward function {self.name} failed on {subject}.\n"
            f"  prompt:       {short_repr(first.prompt.content, 600)}\n"
            f"  response:     {short_repr(self.text(first), 600)}\n"
            f"  ground truth: {short_repr(first.prompt.answer, 600)}\n{error}"
        )


def _is_breakpoint(result: CallResult) -> bool:
    return result.error.startswith(STOPPED_AT_BREAKPOINT)


def _call_key(sample: Sample) -> CallKey:
    return sample.prompt.position, sample.index
