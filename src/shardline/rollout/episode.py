"""One episode that is in flight: its generator, its tokens so far, and what it needs next."""

import copy
import hashlib
import logging
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from shardline.agent.start import Agent
from shardline.agent.trajectory import (
    Abandoned,
    EpisodeSteps,
    GenerateTurn,
    ReplayMismatch,
    WaitForCalls,
    single_turn_episode,
)
from shardline.data.samples import Prompt, Sample
from shardline.data.sequences import NO_TOKENS, TokenRows
from shardline.engine.interface import Request, Response, SamplingParams
from shardline.rendering.types import TokenIds
from shardline.rollout.carried import (
    EpisodeRecord,
    HistoryEntry,
    RecordedCalls,
    RecordedTurn,
    checksum,
    responses_in,
)
from shardline.rollout.replay import Action, Replay, next_action, replay
from shardline.rollout.routed_experts import RoutedExpertsLog
from shardline.runtime.worker_protocol import CallResult

# A turn is stored as a `Response`. Its key is unused, and the finish reason "abort" means that it may go on.
EMPTY_TURN = Response(0, NO_TOKENS, np.zeros(0, np.float32), "abort")

log = logging.getLogger(__name__)


def sample_seed(seed: int, purpose: str, position: int, index: int, turn: int = 0) -> int:
    """Returns the 63-bit seed of one turn. It does not depend on which engine generates the turn, or when."""
    key = f"{seed} {purpose} {position} {index}"
    if turn:
        key += f" {turn}"
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "big") >> 1


@dataclass(frozen=True)
class EpisodeFactory:
    """Holds what all episodes of a round have in common."""

    agent: Agent | None  # Without one, an episode is a single response.
    sampling: SamplingParams
    seed: int
    purpose: str  # "training" or "validation".

    def make_steps(self, prompt: Prompt, index: int) -> EpisodeSteps:
        if self.agent is None:
            return single_turn_episode(prompt, index, self.sampling)
        return self.agent.run_episode(prompt, index, self.sampling, self.purpose)

    def turn_seed(self, prompt: Prompt, index: int, turn: int) -> int:
        return sample_seed(self.seed, self.purpose, prompt.position, index, turn)


class EpisodeState(Enum):
    NOT_STARTED = auto()
    WAITING_FOR_CALLS = auto()  # Tools, the environment or an agent function are at work.
    NEEDS_TOKENS = auto()  # Its turn has yet to be generated, or was paused.
    GENERATING = auto()  # The engine has its request.
    TURN_COMPLETE = auto()  # Its turn has been generated, but the episode has not received it yet.
    FINISHED = auto()


class InflightEpisode:
    """Wraps an episode's generator. `EpisodeScheduler` decides when it may go on.

    Args:
        factory: Creates the episode's generator and its seeds.
        index: The episode's index within its group.
        record: The earlier progress to replay, if the episode comes from a checkpoint.
        may_be_carried: Whether to record what a replay would need, in addition to the turns.
    """

    def __init__(
        self,
        factory: EpisodeFactory,
        prompt: Prompt,
        index: int,
        record: EpisodeRecord | None = None,
        may_be_carried: bool = False,
    ) -> None:
        self.state = EpisodeState.NOT_STARTED
        self.new_tokens = 0  # The tokens generated in this round, which count against the budget.
        self.off_policy_tokens = 0  # The tokens generated in earlier rounds.
        self.restart_reason: str | None = None  # Set if its record could not be replayed in this round.
        self.routed_experts: TokenRows | None = None  # Set when it finishes, with routing replay.

        self._factory = factory
        self._prompt = prompt
        self._index = index
        self._record_to_replay = record
        self._may_be_carried = may_be_carried
        self._steps: EpisodeSteps | None = None
        self._replay: Replay | None = None  # During a replay, results are sent here and not to `_steps`.
        self._action: Action | None = None  # What the episode is waiting for, or its sample.
        self._history: list[HistoryEntry] = []  # Every turn and call result that the episode has received.
        self._num_turns = 0  # The number of turns in the history.
        self._turn = EMPTY_TURN  # The current turn's tokens, which may come from several requests.
        self._experts_log: RoutedExpertsLog | None = None

    # NOT_STARTED

    def start(self) -> None:
        self._steps = self._factory.make_steps(self._prompt, self._index)
        if self._record_to_replay is not None:
            self._replay = self._replay_or_restart(self._steps, self._record_to_replay)
        self._send(None)

    # WAITING_FOR_CALLS

    def unfinished_call(self) -> Future[CallResult] | None:
        """Returns one of the calls that the episode still waits for, or None if all have finished."""
        assert isinstance(self._action, WaitForCalls)
        return next((future for future in self._action.futures if not future.done()), None)

    def deliver_call_results(self) -> None:
        assert isinstance(self._action, WaitForCalls)
        results = [future.result() for future in self._action.futures]
        if self._factory.agent:
            self._factory.agent.keep_images(results)
        if self._may_be_carried and self._action.recorded and self._replay is None:
            self._history.append(RecordedCalls(copy.deepcopy(results)))  # The episode may modify them.
        self._send(results)

    # NEEDS_TOKENS and GENERATING

    @property
    def is_at_first_token(self) -> bool:
        return self._num_turns == 0 and len(self._turn.ids) == 0

    def begin_request(self, key: int) -> Request:
        """Returns the request for the rest of the current turn."""
        assert isinstance(self._action, GenerateTurn)
        self.state = EpisodeState.GENERATING
        return Request(
            key,
            self._context(),
            self._factory.turn_seed(self._prompt, self._index, self._num_turns),
            self._action.sampling,
            offset=len(self._turn.ids),
            continues=self._action.continues,
            images=self._action.images,
        )

    def add_response(self, response: Response) -> None:
        """Takes the engine's response, which ends the turn unless the request was cancelled."""
        if response.routed_experts is not None:
            self._experts_log = self._experts_log or RoutedExpertsLog()
            num_sampled = self._count_tokens() + len(response.ids)
            self._experts_log.add(self._context(), response.ids, response.routed_experts, num_sampled)
            response = replace(response, routed_experts=None)
        self._turn = concatenate([self._turn, response]) if len(self._turn.ids) else response
        self.new_tokens += len(response.ids)
        if len(self._turn.ids) == 0 and response.finish_reason != "abort":
            # The context fills the model. Such a turn counts as one token: if it were free, an episode that
            # stands exactly at the budget would get it or not, depending on when the budget became known.
            self.new_tokens += 1
        self._update_turn_state()

    # TURN_COMPLETE

    def deliver_turn(self) -> None:
        response = self._turn
        if response.finish_reason == "abort":  # It was paused exactly at its token limit.
            response = replace(response, finish_reason="length")
        self._history.append(RecordedTurn(response, self._context_checksum()))
        self._num_turns += 1
        self._turn = EMPTY_TURN
        self._send(response)

    # FINISHED

    @property
    def sample(self) -> Sample:
        assert isinstance(self._action, Sample)
        return self._action

    def sampled_tokens(self) -> Response:
        """Returns all its turns as one response, without the tool results between them."""
        return concatenate(responses_in(self._history) or [EMPTY_TURN])

    # The end of a round

    def carry_over(self, budget: int) -> EpisodeRecord:
        """Drops the new tokens beyond the budget, prepares for the next round, and returns a record.

        An episode never acts beyond the budget, so all tokens to drop belong to its current turn.
        """
        excess = self.new_tokens - budget
        if excess > 0:
            self._turn = _paused_at(self._turn, max(0, len(self._turn.ids) - excess))
            self._update_turn_state()
        self.off_policy_tokens = self._count_tokens()
        self.new_tokens = 0
        self.restart_reason = None
        # The next round has other weights, which will choose the experts for these tokens again.
        self.routed_experts = None
        self._experts_log = None
        return EpisodeRecord(tuple(self._history), RecordedTurn(self._turn, self._context_checksum()))

    def close(self) -> Generator[WaitForCalls, list[CallResult], None]:
        """Ends an episode that will not be trained on. Yields the calls that close its environment."""
        if self._replay is not None:
            self._replay.close()
        if self._steps is not None:
            yield from _abandon(self._steps)

    # Internals

    def _send(self, result: Any) -> None:
        """Runs the episode up to its next action."""
        assert self._steps is not None
        if self._replay is None:
            self._action = next_action(self._steps, result)
        else:
            try:
                self._action = self._replay.send(result)
            except StopIteration as stop:
                self._action = stop.value
                self._replay = None

        if isinstance(self._action, GenerateTurn):
            self._update_turn_state()
        elif isinstance(self._action, WaitForCalls):
            self.state = EpisodeState.WAITING_FOR_CALLS
        else:
            self._finish()

    def _finish(self) -> None:
        self.state = EpisodeState.FINISHED
        if self._experts_log is not None:
            self.routed_experts = self._experts_log.aligned_with(self.sample)
        self._experts_log = None
        self._steps = None

    def _update_turn_state(self) -> None:
        assert isinstance(self._action, GenerateTurn)
        # The engine's own verdict matters too: it also ends a turn at the model's last position.
        ended_by_engine = self._turn.finish_reason != "abort"
        if ended_by_engine or len(self._turn.ids) >= self._action.sampling.max_new_tokens:
            self.state = EpisodeState.TURN_COMPLETE
        else:
            self.state = EpisodeState.NEEDS_TOKENS

    def _replay_or_restart(self, steps: EpisodeSteps, record: EpisodeRecord) -> Replay:
        """Restores the recorded progress. If that fails for any reason, starts again from the prompt."""
        try:
            action = yield from replay(steps, record)
        except ReplayMismatch as mismatch:
            self.restart_reason = str(mismatch)
        except Exception as error:
            # If the cause is not the record, the new episode will raise this error again.
            first_line = str(error).partition("\n")[0]
            self.restart_reason = f"the replay raised {type(error).__name__}: {first_line}"
        else:
            self._history = list(record.history)
            self._num_turns = len(responses_in(record.history))
            self._turn = record.partial_turn.response
            self.off_policy_tokens = self._count_tokens()
            return action
        yield from _abandon(steps)
        self._steps = self._factory.make_steps(self._prompt, self._index)
        return next_action(self._steps, None)

    def _context(self) -> TokenIds:
        """Returns the tokens that precede the next token of the current turn."""
        assert isinstance(self._action, GenerateTurn)
        if len(self._turn.ids) == 0:
            return self._action.ids  # Not a copy: requests with the same array share their prefill.
        return np.append(self._action.ids, self._turn.ids)

    def _context_checksum(self) -> int | None:
        if self._may_be_carried and isinstance(self._action, GenerateTurn):
            return checksum(self._action.ids, self._action.images)
        return None

    def _count_tokens(self) -> int:
        return sum(len(response.ids) for response in responses_in(self._history)) + len(self._turn.ids)


def concatenate(responses: list[Response]) -> Response:
    """Joins consecutive responses. The result has the finish reason of the last."""
    if len(responses) == 1:
        return responses[0]
    masks = [response.sampling_mask for response in responses if response.sampling_mask is not None]
    return Response(
        key=0,
        ids=np.concatenate([response.ids for response in responses]),
        log_probs=np.concatenate([response.log_probs for response in responses]),
        finish_reason=responses[-1].finish_reason,
        sampling_mask=np.concatenate(masks) if masks else None,
    )


def _paused_at(response: Response, length: int) -> Response:
    """Returns the response that the engine would have given if it had been cancelled at this length."""
    sampling_mask = None if response.sampling_mask is None else response.sampling_mask[:length]
    return Response(0, response.ids[:length], response.log_probs[:length], "abort", sampling_mask)


def _abandon(steps: EpisodeSteps) -> Generator[WaitForCalls, list[CallResult], None]:
    """Tells an episode to clean up, and yields the calls that it needs for that."""
    try:
        action = steps.throw(Abandoned())
        while isinstance(action, WaitForCalls):
            results = yield action
            action = steps.send(results)
        steps.close()
    except (Abandoned, StopIteration):
        pass
    except Exception:
        # The run is stopping or the episode is being replaced, and this must not get in the way of either.
        log.debug("An abandoned episode failed to clean up.", exc_info=True)


def close_episodes(episodes: Iterable[InflightEpisode]) -> None:
    """Ends episodes that will not be trained on, and waits while their environments close in parallel."""
    closing: dict[Generator[WaitForCalls, Any, None], WaitForCalls | None] = {
        episode.close(): None for episode in episodes
    }
    while closing:
        for cleanup, calls in list(closing.items()):
            del closing[cleanup]
            results = None if calls is None else [future.result() for future in calls.futures]
            with suppress(StopIteration):
                closing[cleanup] = cleanup.send(results)
