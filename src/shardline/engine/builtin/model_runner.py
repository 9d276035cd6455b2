"""One step of continuous batching: finished sequences leave, waiting ones join, and all decode."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor

from shardline.data.sequences import TokenRows
from shardline.engine.builtin.decode_runner import DecodeRunner
from shardline.engine.builtin.prefill import ExtendInput, ExtendMode, PrefillMode
from shardline.engine.builtin.scheduler import Scheduler
from shardline.engine.builtin.sequence import Prefix, Sequence
from shardline.engine.builtin.token_sampler import BannedTokens
from shardline.engine.images import EngineVision
from shardline.engine.requests import RequestState
from shardline.model.routing_replay import RoutingRecorder
from shardline.model.vision.features import decoder_inputs
from shardline.weights.building import ModelParts

T = TypeVar("T")

# An extend pass gathers the keys and values of cached tokens too. This many count as one new token.
CACHED_TOKENS_PER_NEW_TOKEN = 8


class ModelRunner:
    """Runs the forward passes for the sequences that the scheduler picks.

    Args:
        parts: The model, which must have been built with the engine's attention function.
        scheduler: Has the sequences and their KV cache.
        max_prefill_tokens: The token budget of one prefill or extend pass. A longer input runs alone.
        burst: The number of decode steps that the device runs before the host reads the tokens.
        max_speculative_rows: Draft tokens may fill a decode step up to this many rows. 0 turns them off.
        recorder: Records the routed experts of each forward pass, if they are needed.
        vision: Encodes the images. It is None in a text-only run.
        banned: The tokens that are never sampled.
        compiled: Whether the model's blocks are compiled for decoding.
    """

    def __init__(
        self,
        parts: ModelParts,
        scheduler: Scheduler,
        max_prefill_tokens: int,
        burst: int,
        max_speculative_rows: int,
        recorder: RoutingRecorder | None,
        vision: EngineVision | None,
        banned: BannedTokens,
        compiled: bool,
    ) -> None:
        self.parts = parts
        self.scheduler = scheduler
        self.kv_cache = scheduler.kv_cache
        self.max_prefill_tokens = max_prefill_tokens
        self.recorder = recorder
        self.vision = vision
        self.decoder = DecodeRunner(parts, scheduler, burst, max_speculative_rows, recorder, banned, compiled)

    def step(self) -> list[RequestState]:
        """Gives every running sequence at least one new token, and returns their requests."""
        self.scheduler.retire_finished()  # those that were cancelled since the last step
        scheduled = self.scheduler.schedule()
        self._resize_cache()
        self._prefill(scheduled.new_prefixes)
        self._extend(scheduled.new_sequences)

        rows_per_sequence = self.decoder.rows_per_sequence()
        self.scheduler.reserve(self.decoder.burst * rows_per_sequence)
        self._resize_cache()
        self.decoder.decode(rows_per_sequence)

        advanced = [sequence.state for sequence in self.scheduler.running]
        self.scheduler.retire_finished()
        return advanced

    def _resize_cache(self) -> None:
        if self.kv_cache.needs_resize():
            self.decoder.reset_graphs()  # first, because its buffers would keep the old cache alive
            self.scheduler.resize_cache()

    def _prefill(self, prefixes: list[Prefix]) -> None:
        for batch in _split_by_budget(prefixes, _prefill_cost, self.max_prefill_tokens):
            mode = PrefillMode(self.kv_cache.prefix_pool, batch, self.vision)
            self._forward(mode)
            if self.recorder:
                lengths = [len(prefix.ids) for prefix in batch]
                routed_experts = _split_on_host(self.recorder.routed_experts()[mode.pack_indices], lengths)
                for prefix, experts in zip(batch, routed_experts, strict=True):
                    for state in prefix.requests:
                        state.routed.append((0, experts))

    def _extend(self, sequences: list[Sequence]) -> None:
        """Fills the suffix pages of sequences that have just started, from a saved copy or by computing."""
        inputs = []
        for sequence in sequences:
            request = sequence.state.request
            if self.vision and request.images:
                sequence.position_shift = self.vision.layout.position_shift(request.ids, request.images)
            if sequence.saved_pages:
                self.kv_cache.suffix_pool.restore(sequence.pages, sequence.saved_pages)
                sequence.saved_pages = []
            if sequence.num_cached < sequence.suffix_len:
                uncached_ids = sequence.ids[sequence.prefix_len + sequence.num_cached : -1]
                inputs.append(ExtendInput(sequence, sequence.num_cached, uncached_ids))
            sequence.num_cached = sequence.suffix_len

        for batch in _split_by_budget(inputs, _extend_cost, self.max_prefill_tokens):
            self._forward(ExtendMode(self.kv_cache, batch, self.vision))
            if self.recorder:
                routed_experts = _split_on_host(
                    self.recorder.routed_experts(), [len(entry.ids) for entry in batch]
                )
                for entry, experts in zip(batch, routed_experts, strict=True):
                    first_position = entry.sequence.prefix_len + entry.num_cached
                    entry.sequence.state.routed.append((first_position, experts))

    def _forward(self, mode: PrefillMode | ExtendMode) -> None:
        """Runs the model only to fill the KV cache. Tokens are sampled in decode steps alone."""
        inputs: dict[str, Any] = {"input_ids": mode.input_ids[None]}
        if mode.images:
            inputs = decoder_inputs(
                self.parts.embedding, mode.input_ids[None], mode.images.indices, mode.images.features
            )
        self.parts.backbone(**inputs, position_ids=mode.position_ids, use_cache=False, forward_mode=mode)


def _prefill_cost(prefix: Prefix) -> int:
    return len(prefix.ids)


def _extend_cost(entry: ExtendInput) -> int:
    num_cached = entry.sequence.prefix_len + entry.num_cached
    return len(entry.ids) + num_cached // CACHED_TOKENS_PER_NEW_TOKEN


def _split_by_budget(items: list[T], cost_of: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Yields consecutive batches that cost at most `budget`, except where one item alone costs more."""
    batch: list[T] = []
    batch_cost = 0
    for item in items:
        cost = cost_of(item)
        if batch and batch_cost + cost > budget:
            yield batch
            batch = []
            batch_cost = 0
        batch.append(item)
        batch_cost += cost
    if batch:
        yield batch


def _split_on_host(tensor: Tensor, lengths: list[int]) -> list[TokenRows]:
    return [part.numpy() for part in tensor.cpu().split(lengths)]
