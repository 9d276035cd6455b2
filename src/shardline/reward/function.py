"""A user's function as a reward. Each rank's workers make its share of the calls, in the background."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import chain

from shardline.config.schema import RewardConfig
from shardline.data.batch import Sample
from shardline.errors import StepFailed
from shardline.parallel.mesh import Mesh
from shardline.reward.interface import Groups, Score
from shardline.reward.responses import ResponseText
from shardline.reward.signatures import UserFunction
from shardline.runtime.worker_pool import CallResult, WorkerLimits, WorkerPool
from shardline.text import short_repr

TIMED_OUT, FAILED = "timed_out", "reward_error"  # the only extra of a call that gave no score
OUTAGE = 16  # calls in a row without a score, on one rank
Key = tuple[int, int]  # a call's first sample: its prompt's position, and its index

log = logging.getLogger(__name__)


class FunctionReward:
    def __init__(
        self, function: UserFunction, weight: float, config: RewardConfig, text: ResponseText, mesh: Mesh
    ) -> None:
        self.function, self.name, self.weight = function, function.name, weight
        self.config, self.text, self.mesh = config, text, mesh
        concurrency = config.async_calls if function.is_async else None
        self.workers = WorkerPool(function, WorkerLimits(config.workers, config.timeout, concurrency))
        self.backlog = 8 * (concurrency or config.workers)
        self.begun: dict[Key, Future[CallResult]] = {}

    def offer(self, group: Sequence[Sample]) -> None:
        if len(self.workers.pending) < self.backlog:  # the rest is shared out among all ranks
            for samples in self._calls([group]).values():
                self._submit(samples)

    def start(self, groups: Groups) -> Callable[[], list[Score]]:
        calls, taken = self._calls(groups), set(chain(*self.mesh.all_gather_object(list(self.begun))))
        for key in [key for key in calls if key not in taken][self.mesh.rank :: self.mesh.size]:
            self._submit(calls[key])
        mine, self.begun = self.begun, {}
        return partial(self._finish, calls, mine)

    def _calls(self, groups: Groups) -> dict[Key, Sequence[Sample]]:
        calls = groups if self.function.by_group else ([sample] for sample in chain(*groups))
        return {_key(samples): samples for samples in calls}

    def _submit(self, samples: Sequence[Sample]) -> None:
        arguments = self.function.arguments(samples, [self.text(sample) for sample in samples])
        self.begun[_key(samples)] = self.workers.submit(arguments)

    def _await(self, mine: dict[Key, Future[CallResult]]) -> tuple[dict[Key, CallResult], bool]:
        """Breaks off at an error that stops the run, or at an outage, which the second result tells."""
        outcomes, streak = {}, 0
        for key, future in mine.items():
            while not future.done():
                left = len(self.workers.pending)
                wait([future], 0.2)
                if len(self.workers.pending) < left:
                    self.mesh.heartbeat.beat()
            outcome = outcomes[key] = future.result()
            streak = streak + 1 if outcome.timed_out or outcome.error else 0
            if outcome.error and self.config.on_error == "stop":
                break
            if streak >= OUTAGE and self.config.max_timeouts < 1:
                return outcomes, True
        return outcomes, False

    def _finish(self, calls: dict[Key, Sequence[Sample]], mine: dict[Key, Future[CallResult]]) -> list[Score]:
        config, shares = self.config, self.mesh.all_gather_object(self._await(mine))
        outcomes = {key: outcome for share, _ in shares for key, outcome in share.items()}
        errors = sorted(key for key, outcome in outcomes.items() if outcome.error)
        first_error = self._explain(calls[errors[0]], outcomes[errors[0]].error) if errors else ""
        if errors and config.on_error == "stop":
            raise StepFailed(first_error)
        if lost := len(errors) + sum(outcome.timed_out for outcome in outcomes.values()):
            said = (
                f"{lost} of {len(outcomes)} calls of the reward function {self.name} "
                f"{'failed or ' * bool(errors)}took longer than reward.timeout ({config.timeout:g} s)"
            )
            if any(outage for _, outage in shares):
                raise StepFailed(
                    f"{said}, {OUTAGE} of them in a row. Is something that it needs down?\n{first_error}"
                )
            if lost / len(outcomes) > config.max_timeouts:
                raise StepFailed(
                    f"{said}; reward.max_timeouts allows {config.max_timeouts:.0%}. "
                    f"Raise one of the two, or make the function faster.\n{first_error}"
                )
            log.warning(f"{said} and scored {config.timeout_score:g}.\n{first_error}".strip())
        scores: list[Score] = []
        for key, samples in calls.items():
            value, error, _ = outcomes[key]
            extras = {FAILED: error.splitlines()[-1]} if error else {TIMED_OUT: True}
            scores += value or [Score(config.timeout_score, extras)] * len(samples)
        return scores

    def _explain(self, samples: Sequence[Sample], error: str) -> str:
        first = samples[0]
        return (
            f"The reward function {self.name} failed on {first}{' and its group' * (len(samples) > 1)}.\n"
            f"  prompt:       {short_repr(first.prompt.content, 600)}\n"
            f"  response:     {short_repr(self.text(first), 600)}\n"
            f"  ground truth: {short_repr(first.prompt.answer, 600)}\n{error}"
        )


def _key(samples: Sequence[Sample]) -> Key:
    return samples[0].prompt.position, samples[0].index
