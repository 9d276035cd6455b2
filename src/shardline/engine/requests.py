"""Tracks the active requests of an engine, and applies the same stop rules for every engine."""

from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shardline.data.samples import FinishReason
from shardline.data.sequences import TokenRows
from shardline.engine.interface import Request, RequestSource, Response

# A token is at least one byte of text, so a stop string of n bytes lies within the last n tokens. This
# margin allows for ids that decode to nothing, and for what decoding strips from the start of the text.
STOP_STRING_MARGIN = 8


class RequestState:
    """A request and the tokens that have been sampled for it so far.

    Args:
        request: The request.
        context: The maximum length of a sequence, prompt included.
        decode: Turns token ids into text, to look for stop strings.
    """

    def __init__(self, request: Request, context: int, decode: Callable[[list[int]], Any]) -> None:
        self.request = request
        self.decode = decode
        # The maximum number of new tokens.
        self.limit = min(request.sampling.max_new_tokens - request.offset, context - len(request.ids))

        # These are arrays because a token in a list takes nine times as much memory.
        self.ids = array("i")
        self.log_probs = array("f")
        self.sampling_mask = array("i")  # [new tokens, top_k], flattened
        # The routed experts, in chunks of consecutive tokens: (position in the sequence, rows). Chunks
        # overlap where tokens were recomputed, and the later one counts.
        self.routed: list[tuple[int, TokenRows]] = []

        self.stopped = False  # by a stop id or a stop string
        self.cancelled = False

    @property
    def length(self) -> int:
        """The number of tokens so far, prompt included."""
        return len(self.request.ids) + len(self.ids)

    @property
    def done(self) -> bool:
        return self.stopped or self.cancelled or len(self.ids) >= self.limit

    def extend(
        self, ids: Iterable[int], log_probs: Iterable[float], sampling_mask: TokenRows | None = None
    ) -> None:
        """Appends sampled tokens, and discards those after the first stop or past the limit."""
        sampling = self.request.sampling
        start = len(self.ids)
        self.ids.extend(ids)
        self.log_probs.extend(log_probs)
        end = min(len(self.ids), self.limit)

        # Detokenizing is slow, so check token by token only if the new tokens hold a stop string at all.
        check_strings = sampling.stop and self._has_stop_string(start, end)
        for index in range(start, end):
            is_stop_id = self.ids[index] in sampling.stop_ids
            if is_stop_id or (check_strings and self._has_stop_string(index, index + 1)):
                self.stopped = True
                end = index + 1
                break

        del self.ids[end:]
        del self.log_probs[end:]
        if sampling_mask is not None:
            self.sampling_mask.frombytes(sampling_mask[: end - start].astype(np.intc).tobytes())

    def response(self) -> Response:
        sampling = self.request.sampling
        sampling_mask = None
        if sampling.return_sampling_mask:
            sampling_mask = np.array(self.sampling_mask, np.int32).reshape(-1, sampling.top_k)
        return Response(
            key=self.request.key,
            ids=np.array(self.ids, np.int32),
            log_probs=np.array(self.log_probs, np.float32),
            finish_reason=self._finish_reason(),
            sampling_mask=sampling_mask,
            routed_experts=self._join_routed_experts(),
        )

    def _finish_reason(self) -> FinishReason:
        if self.stopped:
            return "stop"
        if len(self.ids) >= self.limit:
            return "length"
        return "abort"

    def _join_routed_experts(self) -> TokenRows | None:
        if not self.routed:
            return None
        num_tokens = len(self.request.ids) + len(self.ids) - 1  # the model never reads the last token
        _, first_chunk = self.routed[0]
        routed_experts = np.zeros((num_tokens, first_chunk.shape[1]), np.int16)
        for position, chunk in self.routed:
            # A chunk may reach past the end, if the engine decoded tokens after the stop.
            destination = routed_experts[position : position + len(chunk)]
            destination[:] = chunk[: len(destination)]
        return routed_experts

    def _has_stop_string(self, start: int, end: int) -> bool:
        """Whether a stop string occurs in the new tokens `start:end`, with the tokens just before them."""
        request = self.request
        longest_stop = max(len(string.encode()) for string in request.sampling.stop)
        start -= longest_stop + STOP_STRING_MARGIN

        # A stop string may begin in the tokens from before a pause, but never in the prompt.
        num_earlier = min(max(-start, 0), request.offset)
        earlier_ids = request.ids[len(request.ids) - num_earlier :].tolist()
        text = self.decode([*earlier_ids, *self.ids[max(start, 0) : end]])
        return any(string in text for string in request.sampling.stop)


class RequestTracker:
    """The engine's side of the `RequestSource` protocol.

    Args:
        feed: The source to poll.
        slots: The number of requests that the engine can run at once.
        context: The maximum length of a sequence, prompt included.
        tokenizer: Decodes tokens, to look for stop strings.
    """

    def __init__(self, feed: RequestSource, slots: int, context: int, tokenizer: Any) -> None:
        self.feed = feed
        self.slots = slots
        self.context = context
        self.decode = tokenizer.decode
        # The requests whose responses have not been delivered yet, by key.
        self.active: dict[int, RequestState] = {}
        # The keys that no request will continue. An engine that kept their KV cache can free it.
        self.released_keys: list[int] = []

    def poll(self, advanced: Iterable[RequestState]) -> list[list[RequestState]]:
        """Delivers the finished responses to the source, and returns its new requests.

        `advanced` must include every request that has received tokens since the last poll, because only
        those are checked for being done. The new requests come in groups, whose members have the same array
        of ids and can share a prefill.
        """
        groups: dict[int, list[RequestState]] = {}
        done = [state for state in advanced if state.done]
        # A poll can itself end requests: it may cancel some, or add one that has no space for a token.
        # Poll again until all of those have been delivered.
        while True:
            finished = self._finish(done)
            progress = {key: len(state.ids) for key, state in self.active.items()}
            free_slots = max(0, self.slots - len(self.active))
            requests, cancelled_keys = self.feed.poll(finished, progress, free_slots)

            done = self._cancel(cancelled_keys)
            for request in requests:
                state = RequestState(request, self.context, self.decode)
                self.active[request.key] = state
                if state.done:
                    done.append(state)
                else:
                    groups.setdefault(id(request.ids), []).append(state)
            if not done:
                return _without_done(groups.values())

    def _finish(self, states: list[RequestState]) -> list[Response]:
        responses = []
        for state in states:
            # The response may have been delivered already, and a newer request may have taken its key.
            if self.active.get(state.request.key) is state:
                del self.active[state.request.key]
                responses.append(state.response())
        return responses

    def _cancel(self, keys: Iterable[int]) -> list[RequestState]:
        cancelled = []
        for key in keys:
            if key in self.active:
                self.active[key].cancelled = True
                cancelled.append(self.active[key])
            else:
                self.released_keys.append(key)
        return cancelled


def _without_done(groups: Iterable[list[RequestState]]) -> list[list[RequestState]]:
    remaining_groups = []
    for group in groups:
        unfinished = [state for state in group if not state.done]
        if unfinished:
            remaining_groups.append(unfinished)
    return remaining_groups
