"""The responses under way in an engine, and the rules that end them."""

from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shardline.data.batch import FinishReason, TokenRows
from shardline.engine.interface import Request, RequestSource, Response


class RequestState:
    """In arrays, since a token in a list takes nine times as much memory."""

    def __init__(self, request: Request, context: int, decode: Callable[[list[int]], Any]) -> None:
        self.request, self.decode = request, decode
        self.limit = min(request.sampling.max_new_tokens - request.offset, context - len(request.ids))
        self.ids, self.log_probs = array("i"), array("f")
        self.kept, self.routed = (
            array("i"),
            list[tuple[int, TokenRows]](),
        )  # routes follow their first position
        self.stopped = self.cancelled = False

    @property
    def done(self) -> bool:
        return self.stopped or self.cancelled or len(self.ids) >= self.limit

    def extend(self, ids: Iterable[int], log_probs: Iterable[float], kept: TokenRows | None = None) -> None:
        """Keeps the tokens up to the first stop, or to the limit."""
        start, sampling = len(self.ids), self.request.sampling
        self.ids.extend(ids)
        self.log_probs.extend(log_probs)
        end = min(len(self.ids), self.limit)
        suspect = sampling.stop and self._spells_stop(start, end)
        for at in range(start, end):
            if self.ids[at] in sampling.stop_ids or (suspect and self._spells_stop(at, at + 1)):
                end, self.stopped = at + 1, True
                break
        del self.ids[end:], self.log_probs[end:]
        if kept is not None:
            self.kept.frombytes(kept[: end - start].astype(np.intc).tobytes())

    def response(self) -> Response:
        ids, log_probs = np.array(self.ids, np.int32), np.array(self.log_probs, np.float32)
        sampling, kept, routed_experts = self.request.sampling, None, None
        if sampling.return_sampling_mask:
            kept = np.array(self.kept, np.int32).reshape(-1, sampling.top_k)
        if self.routed:
            routed_experts = np.zeros(
                (len(self.request.ids) + len(ids) - 1, self.routed[0][1].shape[1]), np.int16
            )
            for start, rows in self.routed:
                places = routed_experts[start : start + len(rows)]
                places[:] = rows[: len(places)]
        reason: FinishReason = "stop" if self.stopped else "length" if len(ids) >= self.limit else "abort"
        return Response(self.request.key, ids, log_probs, reason, kept, routed_experts)

    def _spells_stop(self, start: int, end: int) -> bool:
        request = self.request
        # A token holds a byte at least, save for spare ids and what decoding strips at the cut.
        start -= max(len(string.encode()) for string in request.sampling.stop) + 8
        before_pause = request.ids[len(request.ids) - min(max(-start, 0), request.offset) :]
        text = self.decode([*before_pause.tolist(), *self.ids[max(start, 0) : end]])
        return any(string in text for string in request.sampling.stop)


class RequestTracker:
    """An engine's side of a feed. `context` is the most tokens that a sequence may have."""

    def __init__(self, feed: RequestSource, slots: int, context: int, tokenizer: Any) -> None:
        self.feed, self.slots, self.context, self.decode = feed, slots, context, tokenizer.decode
        self.open: dict[int, RequestState] = {}
        self.ended: list[int] = []  # keys that nothing will continue, for an engine that keeps their cache

    def poll(self, advanced: Iterable[RequestState]) -> list[list[RequestState]]:
        """Hands over those that are done. Returns the new ones, grouped by the ids that they share."""
        new: dict[int, list[RequestState]] = {}
        done = [draft for draft in advanced if draft.done]
        while True:
            finished = [self._close(draft) for draft in done if self.open.get(draft.request.key) is draft]
            progress = {key: len(draft.ids) for key, draft in self.open.items()}
            requests, cancels = self.feed.poll(finished, progress, max(0, self.slots - len(self.open)))
            done = [self.open[key] for key in cancels if key in self.open]
            self.ended += [key for key in cancels if key not in self.open]
            for draft in done:
                draft.cancelled = True
            for request in requests:
                draft = self.open[request.key] = RequestState(request, self.context, self.decode)
                (done if draft.done else new.setdefault(id(request.ids), [])).append(draft)
            if not done:
                return [live for group in new.values() if (live := [d for d in group if not d.done])]

    def _close(self, draft: RequestState) -> Response:
        del self.open[draft.request.key]
        return draft.response()
