"""Brings a new episode to the point where a recorded one was paused.

An episode is a Python generator with a live environment behind it, so it cannot be saved. After a resume, it
runs again from its prompt. Its turns are answered from the record, without the engine. Its calls run again,
which rebuilds the environment's state, but the episode receives their recorded results. A tool that
returns the time of day therefore still leads to the same tokens.

The settings or the user's code may have changed since the record was made. Each step is checked, and
`ReplayMismatch` is raised as soon as the episode does something else than it did before.
"""

import copy
from collections.abc import Generator
from typing import Any

from shardline.agent.trajectory import EpisodeSteps, GenerateTurn, ReplayMismatch, WaitForCalls
from shardline.data.samples import Sample
from shardline.rollout.carried import EpisodeRecord, RecordedCalls, RecordedTurn, checksum
from shardline.runtime.worker_protocol import CallResult

# What an episode does next: it asks for a turn, waits for calls, or ends with its sample.
Action = GenerateTurn | WaitForCalls | Sample
# A generator that yields the calls that it has to wait for, and returns the episode's next action.
Replay = Generator[WaitForCalls, list[CallResult], Action]


def next_action(steps: EpisodeSteps, result: Any) -> Action:
    """Sends an episode the result of its last action, or None to start it, and returns its next action."""
    try:
        return steps.send(result)
    except StopIteration as stop:
        return stop.value


def replay(steps: EpisodeSteps, record: EpisodeRecord) -> Replay:
    """Runs a new episode through a record, and returns the first action that the history does not answer."""
    action = yield from _next_recorded_action(steps, None)
    for entry in record.history:
        if isinstance(entry, RecordedTurn):
            _check_turn(action, entry)
            action = yield from _next_recorded_action(steps, entry.response)
        else:
            yield from _repeat_calls(action, entry)
            action = yield from _next_recorded_action(steps, copy.deepcopy(entry.results))
    if len(record.partial_turn.response.ids):
        _check_turn(action, record.partial_turn)
    return action


def _next_recorded_action(steps: EpisodeSteps, result: Any) -> Replay:
    """Like `next_action`, but runs past the calls that are never recorded, such as closing an environment."""
    action = next_action(steps, result)
    while isinstance(action, WaitForCalls) and not action.recorded:
        results = yield action
        action = next_action(steps, results)
    return action


def _check_turn(action: Action, recorded: RecordedTurn) -> None:
    if isinstance(action, Sample):
        raise ReplayMismatch("the episode now ends earlier")
    if isinstance(action, WaitForCalls):
        raise ReplayMismatch("the episode now makes a call where it had asked for a turn")
    if len(recorded.response.ids) > action.sampling.max_new_tokens:
        raise ReplayMismatch("a turn is longer than rollout.max_new_tokens or agent.max_tokens now allows")
    if recorded.context_checksum not in (None, checksum(action.ids, action.images)):
        raise ReplayMismatch("the text that the model reads before a turn has changed")


def _repeat_calls(action: Action, recorded: RecordedCalls) -> Generator[WaitForCalls, list[CallResult], None]:
    if isinstance(action, Sample):
        raise ReplayMismatch("the episode now ends earlier")
    if isinstance(action, GenerateTurn) or len(action.futures) != len(recorded.results):
        raise ReplayMismatch("the episode now makes other calls")
    results = yield action
    for result, recorded_result in zip(results, recorded.results, strict=True):
        _check_result(result, recorded_result)


def _check_result(result: CallResult, recorded: CallResult) -> None:
    """Checks that a repeated call has left the environment or the agent where the record says it is.

    A call may return another value, but not another kind of value. For example, if an agent function has
    ended where it once sent a request, the episode would wait for its next request for ever. An agent that
    sends other messages would be scored for a conversation that it did not have.
    """
    if _failed(recorded):
        return  # The episode has already dealt with this failure, and will do the same again.
    if _failed(result):
        raise ReplayMismatch("a call that had succeeded now fails or times out")
    if not _fields(recorded).keys() <= _fields(result).keys():
        raise ReplayMismatch("the agent or the environment now behaves differently")
    if _requested_messages(result) != _requested_messages(recorded):
        raise ReplayMismatch("the agent now sends other requests")


def _fields(result: CallResult) -> dict[str, Any]:
    return result.value if isinstance(result.value, dict) else {}


def _failed(result: CallResult) -> bool:
    return bool(result.error or result.timed_out or _fields(result).get("timed_out"))


def _requested_messages(result: CallResult) -> list[tuple[str, Any]]:
    """Returns the role and the content of each message, if the result is an agent function's request."""
    request = _fields(result).get("request") or {}
    return [(message["role"], message.get("content")) for message in request.get("messages", [])]
