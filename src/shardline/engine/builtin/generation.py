"""A running batch of the torch engine, which finished responses leave and waiting ones join."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from shardline.data.batch import TokenRows
from shardline.engine.builtin.graphs import Graphs
from shardline.engine.builtin.guesses import Guesser
from shardline.engine.builtin.kv_cache import aligned
from shardline.engine.builtin.phases import Addition, Decode, Extension, Prefill
from shardline.engine.builtin.residents import Residents
from shardline.engine.builtin.rows import lay_out
from shardline.engine.builtin.token_sampler import draw_tokens
from shardline.engine.interface import SamplingParams, way_of_drawing
from shardline.engine.requests import RequestState
from shardline.model.probe.capabilities import plain_head
from shardline.model.routing_replay import RoutingRecorder
from shardline.runtime.device import kind_of
from shardline.weights.building import ModelParts

T = TypeVar("T")
MOST_GUESSES = 3
STATE = ("tokens", "shared", "lengths", "last", "seeds", "indices")
RESULTS = ("drawn", "log_probs", "kept", "routes")


class Generation:
    """The device runs `burst` steps on its own; only then does the host look at the tokens.

    Without bursts, a step may compute up to `spare_rows` rows in all, so each of few responses gets rows for
    guessed tokens. A guess stands only if the keyed noise draws it too, so the ids are the same.
    """

    def __init__(
        self,
        parts: ModelParts,
        residents: Residents,
        prefill_tokens: int,
        burst: int,
        spare_rows: int,
        recorder: RoutingRecorder | None,
    ) -> None:
        self.parts, self.residents, self.pools = parts, residents, residents.pools
        self.head, self.recorder = plain_head(parts.config), recorder
        self.prefill_tokens, self.burst = prefill_tokens, burst
        self.spare_rows = spare_rows if burst == 1 else 0
        self.device, self.guesser, self.depth = self.pools[0].device, Guesser(), 1
        self._forget_addresses()

    def _forget_addresses(self) -> None:
        self.graphs = Graphs() if kind_of(self.device).fast_path else None
        self.buffers: dict[Hashable, dict[str, Tensor]] = {}

    def advance(self) -> list[RequestState]:
        """Returns the drafts that have new tokens."""
        self._admit()
        depth = max(1, min(MOST_GUESSES + 1, self.spare_rows // len(self.residents.running)))
        self.residents.reserve(self.burst * depth)
        if self.residents.allocate():
            self._forget_addresses()
        drafts = self._decode(depth)
        self.residents.retire()
        return drafts

    def _admit(self) -> None:
        self.residents.retire()  # those that were cancelled
        prefixes, rows = self.residents.admit()
        if self.residents.allocate():
            self._forget_addresses()
        for chunk in _chunks(prefixes, lambda each: len(each.ids), self.prefill_tokens):
            self._fill(prefill := Prefill(self.pools[0], [(each.pages, each.ids) for each in chunk]))
            for prefix, routes in self._routes(chunk, [len(each.ids) for each in chunk], prefill.sources):
                for draft in prefix.drafts:
                    draft.routed.append((0, routes))
        additions = {}
        for row in rows:
            if row.saved:
                self.pools[1].copy_in(row.pages, row.saved)
            if row.cached < row.own:
                new = row.ids[row.shared + row.cached : -1]
                additions[row] = Addition(row.prefix.pages, row.shared, row.pages, row.cached, new)
            row.saved, row.cached = [], row.own
        costs = {row: len(each.ids) + (each.shared + each.cached) // 8 for row, each in additions.items()}
        for some in _chunks(list(additions), costs.__getitem__, self.prefill_tokens):
            self._fill(Extension(self.pools, [additions[row] for row in some]))
            for row, routes in self._routes(some, [len(additions[row].ids) for row in some], slice(None)):
                row.draft.routed.append((row.shared + additions[row].cached, routes))

    def _routes(
        self, owners: list[T], lengths: list[int], places: Tensor | slice
    ) -> list[tuple[T, TokenRows]]:
        """Of the last pass, in which the owners' tokens stood at these places."""
        if not self.recorder:
            return []
        parts = self.recorder.last()[places].cpu().split(lengths)
        return [(owner, part.numpy()) for owner, part in zip(owners, parts, strict=True)]

    def _fill(self, phase: Prefill | Extension) -> None:
        self.parts.backbone(
            input_ids=phase.ids[None], position_ids=phase.positions[None], use_cache=False, phase=phase
        )

    @torch.inference_mode()  # not the prefill: its masks are cached, and training may come to use them
    def _decode(self, depth: int) -> list[RequestState]:
        residents = self.residents
        if residents.changed or depth != self.depth:
            self.layout = lay_out(residents.running, self.pools, depth, rounded=self.burst > 1)
            residents.changed, self.depth = False, depth
        rows, sampling = residents.running, residents.running[0].draft.request.sampling
        steps = min(self.burst, max(row.draft.limit - len(row.draft.ids) for row in rows))
        longest = max(row.shared for row in rows), max(row.own for row in rows) + steps * depth
        widths = tuple(
            pool.tokens if self.burst > 1 else min(pool.tokens, aligned(tokens))
            for pool, tokens in zip(self.pools, longest, strict=True)
        )
        state = self._state(depth)
        arrays = self.layout | dict(zip(STATE, state, strict=True))
        shape = widths, way_of_drawing(sampling), *(each.shape for each in arrays.values())
        buffers = self._upload(arrays, shape)
        step = partial(self._step, buffers, widths, sampling)
        if self.graphs:
            self.graphs.repeat(step, shape, steps)
        else:
            for _ in range(steps):
                step()
        results = {
            name: buffers[name][:steps].transpose(0, 1).reshape(-1, steps * depth, *buffers[name].shape[2:])
            for name in RESULTS
            if name in buffers
        }
        ids, log_probs = results.pop("drawn").tolist(), results.pop("log_probs").tolist()
        more = {name: result.cpu().numpy() for name, result in results.items()}
        for at, (row, guesses) in enumerate(zip(rows, state[0].reshape(-1, depth).tolist(), strict=False)):
            right = next((i for i in range(1, depth) if guesses[i] != ids[at][i - 1]), steps * depth)
            if "routes" in more:
                row.draft.routed.append((row.shared + row.own, more["routes"][at, :right].copy()))
            row.draft.extend(
                ids[at][:right], log_probs[at][:right], more["kept"][at] if "kept" in more else None
            )
            row.cached = row.own - (self.burst > 1 and row.draft.done)  # an idle row overwrites its last
        return [row.draft for row in rows]

    def _state(self, depth: int) -> Any:
        state = np.zeros((len(self.layout["table"]), len(STATE)), np.int64)
        for first, row in zip(range(0, len(state), depth), self.residents.running, strict=False):
            draft, request, own = row.draft, row.draft.request, row.own
            left, index = draft.limit - len(draft.ids), request.offset + len(draft.ids)
            token = draft.ids[-1] if draft.ids else request.ids[-1]
            state[first] = token, row.shared, own, own + left - 1, request.seed, index
            for at, guess in enumerate(self.guesser.guess(row, depth - 1) if depth > 1 else (), 1):
                state[first + at] = guess, row.shared, own + at, own + at, request.seed, index + at
            if left < depth:  # rows past the limit have no pages: they repeat the last that has
                state[first + left : first + depth] = state[first + left - 1]
        return np.ascontiguousarray(state.T)

    def _upload(self, arrays: dict[str, Any], shape: Hashable) -> dict[str, Tensor]:
        """A graph reads the same tensors at every replay."""
        if buffers := self.buffers.get(shape):
            for name, array in arrays.items():
                buffers[name].copy_(torch.from_numpy(array))
            buffers["turn"].zero_()
            return buffers
        buffers = {name: torch.tensor(array, device=self.device) for name, array in arrays.items()}
        buffers["turn"] = buffers["tokens"].new_zeros(1)
        if self.graphs:
            self.buffers[shape] = buffers
        return buffers

    def _step(self, state: dict[str, Tensor], widths: tuple[int, ...], sampling: SamplingParams) -> None:
        """Draws a token for each row. Touches nothing on the host, so that a graph can replay it."""
        tokens, shared, lengths, last, seeds, indices = (state[name] for name in STATE)
        hidden = self.parts.backbone(
            input_ids=tokens[None],
            position_ids=(shared + lengths)[None],
            use_cache=False,
            phase=Decode(self.pools, widths, state),
        ).last_hidden_state[0]
        drawn = draw_tokens(self.head.logits(self.parts.head(hidden)), seeds, indices, sampling)
        results = dict(zip(RESULTS, drawn, strict=False))
        if self.recorder and sampling.return_routed_experts:
            results["routes"] = self.recorder.last()
        for name, result in results.items():
            if name not in state:  # in a shape's first step, which no graph captures
                state[name] = result.new_zeros(self.burst, *result.shape)
            state[name].index_copy_(0, state["turn"], result[None])
        state["turn"] += 1
        indices += 1
        tokens.copy_(drawn[0])
        lengths.copy_(torch.minimum(lengths + 1, last))  # a row at its limit idles until the burst ends


def _chunks(items: list[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    chunk: list[T] = []
    total = 0
    for item in items:
        if chunk and total + size(item) > most:
            yield chunk
            chunk, total = [], 0
        chunk.append(item)
        total += size(item)
    if chunk:
        yield chunk
