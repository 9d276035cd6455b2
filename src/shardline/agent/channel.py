"""Carries one agent's requests from the endpoint's threads to its episode, and the answers back.

Nothing here knows HTTP or any vendor's API. The endpoint translates a request into a `TurnRequest`, passes it
to `Channel.ask`, and translates the `TurnReply` or `Refusal` that comes back.
"""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from shardline.agent.images import with_files
from shardline.rendering.types import Message, Schema, TokenIds
from shardline.runtime.worker_protocol import CallResult, Pool


@dataclass(frozen=True)
class TurnRequest:
    """An agent's request for one turn of the policy. All fields but `image_files` hold JSON values."""

    messages: list[Message]  # The whole conversation, in the form that chat templates take.
    tools: list[Schema] = field(default_factory=list)
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    template_args: dict[str, Any] = field(default_factory=dict)
    # Whether to skip `normalize`. Older checkpoints' requests were rendered without it, and must be again.
    verbatim: bool = False
    image_files: dict[str, bytes] = field(default_factory=dict)  # Of the messages' tags, by digest.

    def to_record(self) -> dict[str, Any]:
        """Returns the form in which checkpoints store the request."""
        record: dict[str, Any] = {
            "messages": self.messages,
            "tools": self.tools,
            "most": self.max_tokens,  # Existing checkpoints use this key.
            "stop": self.stop,
            "verbatim": self.verbatim,
        }
        if self.template_args:
            record["template_args"] = self.template_args
        return record

    @staticmethod
    def from_record(record: dict[str, Any]) -> "TurnRequest":
        return TurnRequest(
            messages=record["messages"],
            tools=record["tools"],
            max_tokens=record["most"],
            stop=record["stop"],
            template_args=record.get("template_args", {}),
            verbatim=record.get("verbatim", True),
        )


class TurnReply(NamedTuple):
    message: Message  # The assistant's, with `tool_calls` only if all of them are well-formed.
    truncated: bool  # Whether a token limit cut the turn off.
    context_ids: list[int]  # What the policy read.
    ids: TokenIds  # What it sampled.
    log_probs: Any  # One for each of `ids`.


class RefusalReason(Enum):
    INVALID_REQUEST = auto()  # The chat template does not take these messages.
    LIMIT_REACHED = auto()  # The episode has no turns or tokens left, or has ended.


class Refusal(NamedTuple):
    reason: RefusalReason
    message: str


Answer = TurnReply | Refusal
EPISODE_ENDED = Refusal(RefusalReason.LIMIT_REACHED, "The episode has ended.")


class Channel:
    """Orders one episode's events: its agent's requests, and then the agent's end.

    An event is a `CallResult`, so that the scheduler can wait for it and record it. The value of a request is
    `{"request": record}`. The agent's timeout is paused while a request awaits its answer, and then starts
    again from zero.

    The endpoint calls `ask`, the worker pool calls `end`, and the episode calls the other methods.
    """

    def __init__(self, workers: Pool) -> None:
        self.workers = workers
        self.session_id = workers.new_session()
        # The endpoint refuses an oversized body itself, so only this tells the episode that a limit was hit.
        self.last_request_too_large = False

        self._events_lock = threading.Lock()
        self._unread_events: deque[CallResult] = deque()
        self._reader: Future[CallResult] | None = None  # The episode waits on it for the next event.
        self._end: CallResult | None = None

        # Messages are sent to the pool while this lock is held. The pool's thread, which calls `end`, must
        # therefore never wait for it, and events have a lock of their own.
        self._answers_lock = threading.Lock()
        self._unanswered: deque[Future[Answer]] = deque()
        self._closed = False

    def ask(self, request: TurnRequest) -> Future[Answer]:
        """Passes a request to the episode. Any thread may call this, and it does not wait for the answer."""
        answer: Future[Answer] = Future()
        answer.set_running_or_notify_cancel()  # A client that hangs up cannot cancel a turn.
        with self._answers_lock:
            if self._closed:
                answer.set_result(EPISODE_ENDED)
                return answer
            if not self._unanswered:
                self.workers.pause_timeout(self.session_id)
            self._unanswered.append(answer)
            self._add_event(CallResult(with_files({"request": request.to_record()}, request.image_files)))
        return answer

    def end(self, agent_call: Future[CallResult]) -> None:
        """Tells the episode that its agent has returned, raised or timed out."""
        self._add_event(agent_call.result(), is_end=True)

    def next_event(self) -> Future[CallResult]:
        """Returns the next event. After the agent's end, it returns the end again, so that no wait hangs."""
        event: Future[CallResult] = Future()
        with self._events_lock:
            if self._unread_events:
                event.set_result(self._unread_events.popleft())
            elif self._end:
                event.set_result(self._end)
            else:
                self._reader = event
        return event

    def answer(self, answer: Answer) -> None:
        """Answers the oldest open request."""
        with self._answers_lock:
            future = self._unanswered.popleft()
            if not self._unanswered:
                self.workers.restart_timeout(self.session_id)
        future.set_result(answer)

    def close(self) -> None:
        """Refuses all open and future requests. An agent that still runs must end within its timeout."""
        with self._answers_lock:
            self._closed = True
        while self._unanswered:
            self.answer(EPISODE_ENDED)

    def _add_event(self, event: CallResult, is_end: bool = False) -> None:
        with self._events_lock:
            if is_end:
                self._end = event
            reader = self._reader
            self._reader = None
            if reader is None:
                self._unread_events.append(event)
        if reader:
            reader.set_result(event)
