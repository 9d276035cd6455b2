"""Runs decode steps for the running sequences, and hands the sampled tokens to their requests.

There are two ways to get more than one token per sequence out of a call, and a runner uses one at most.

*Bursts*, on a GPU. The device runs `burst` steps in a row, each a replay of a CUDA graph that feeds its
sampled tokens back as its next input. Only then does the host read the tokens and look for stops. Tokens
that were sampled after a stop are discarded.

*Speculative decoding*, on a CPU, where a step with a few rows costs little more than a step with one. When
few sequences are running, each gets extra rows for draft tokens. Every row samples with the noise of its own
position, so a draft is accepted exactly if the row before it samples the same token. The tokens are
therefore the same as without drafts. With the last token `a` and the drafts `b c d`:

    input of the row     a   b   c   d
    token it samples     b   c   x   y      `b` and `c` are accepted, `d` is not: the new tokens are b c x
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline.engine.builtin.block_replay import RecordedCall
from shardline.engine.builtin.decode import DecodeInputs, DecodeMode
from shardline.engine.builtin.graphs import Graphs
from shardline.engine.builtin.kv_cache import align_length
from shardline.engine.builtin.ngram_proposer import NgramProposer
from shardline.engine.builtin.page_layout import Array, IndexArray, PageLayout, build_page_layout
from shardline.engine.builtin.scheduler import Scheduler
from shardline.engine.builtin.sequence import Sequence
from shardline.engine.builtin.token_sampler import BannedTokens, sample_tokens, sampler_key
from shardline.engine.interface import SamplingParams
from shardline.model.flops import heads_of
from shardline.model.probe.capabilities import plain_head
from shardline.model.routing_replay import RoutingRecorder
from shardline.runtime.device import kind_of
from shardline.weights.building import ModelParts

MAX_DRAFT_TOKENS = 3


class PageWidths(NamedTuple):
    """How many tokens of each page attention reads. It is less than a page if all sequences are short."""

    prefix: int
    suffix: int


class RowInputs(NamedTuple, Generic[Array]):
    """The inputs of a decode step. Each is [rows], and is zero for padding rows."""

    input_ids: Array  # the sequence's last token, or a draft token
    prefix_lens: Array  # the number of prefix tokens that the row attends to
    suffix_lens: Array  # the number of suffix tokens before the input token
    max_suffix_lens: Array  # where `suffix_lens` stops growing, because the row has reached its limit
    seeds: Array  # the request's seed
    token_indices: Array  # the index in the response of the token that the row samples
    position_shifts: Array  # the input token's position minus its index in the sequence


class StepOutputs(NamedTuple):
    """The results of decode steps: [rows, ...] for one step, or [burst, rows, ...] in the buffers."""

    token_ids: Tensor
    log_probs: Tensor
    sampling_mask: Tensor | None
    routed_experts: Tensor | None


@dataclass
class DecodeBuffers:
    """The device tensors of a burst. A CUDA graph or a recorded call uses the same ones at every replay."""

    attention: DecodeInputs
    # Each step advances these in place.
    rows: RowInputs[Tensor]
    # [1]: the number of steps that the burst has run. It is a tensor so that a graph can increment it.
    step_index: Tensor
    # The first step allocates these, since it shows their shapes. No graph captures a first step.
    outputs: StepOutputs | None = None
    # The calls of compiled blocks on a CPU, by layer.
    recorded_calls: dict[int, RecordedCall] = field(default_factory=dict)


class DecodeRunner:
    """Decodes the scheduler's running sequences.

    Its CUDA graphs and recorded calls refer to the current weights, so it must not outlive a weight update.

    Args:
        parts: The model.
        scheduler: Has the running sequences and their KV cache.
        burst: The number of steps that the device runs before the host reads the tokens.
        max_speculative_rows: Draft tokens may fill a step up to this many rows. 0 turns them off.
        recorder: Records the routed experts of each forward pass, if they are needed.
        banned: The tokens that are never sampled.
        compiled: Whether the model's blocks are compiled for decoding.
    """

    def __init__(
        self,
        parts: ModelParts,
        scheduler: Scheduler,
        burst: int,
        max_speculative_rows: int,
        recorder: RoutingRecorder | None,
        banned: BannedTokens,
        compiled: bool,
    ) -> None:
        self.parts = parts
        self.logit_transform = plain_head(parts.config)  # the model's scale and soft cap of the logits
        self.scheduler = scheduler
        self.kv_cache = scheduler.kv_cache
        self.device = scheduler.kv_cache.device
        self.recorder = recorder
        self.banned = banned
        self.compiled = compiled
        self.min_rows = 2 if compiled else 1  # A single row would need a compilation of its own.
        # Inductor fails on attention with a single query per page and KV head.
        self.min_readers = 2 if compiled and _has_one_query_per_kv_head(parts) else 1
        self.burst = burst
        self.max_speculative_rows = max_speculative_rows if burst == 1 else 0
        self.proposer = NgramProposer()

        # The layout of the last call, which is reused until the batch changes.
        self.layout: PageLayout[IndexArray]
        self.layout_rows_per_sequence = 1

        self.graphs: Graphs | None = None
        self.buffers: dict[Hashable, DecodeBuffers] = {}  # by the shape of their step
        self.reset_graphs()

    def reset_graphs(self) -> None:
        """Discards the CUDA graphs, the buffers and their recorded calls. Call this before a pool resizes."""
        self.graphs = Graphs(compiles=self.compiled) if kind_of(self.device).fast_path else None
        self.buffers = {}

    def rows_per_sequence(self) -> int:
        """One row for the sequence's last token, and one for each draft token that the step can afford."""
        affordable_rows = self.max_speculative_rows // len(self.scheduler.running)
        return max(1, min(1 + MAX_DRAFT_TOKENS, affordable_rows))

    # Only decoding can use inference mode. A prefill caches attention masks, which training may use later.
    @torch.inference_mode()
    def decode(self, rows_per_sequence: int) -> None:
        """Runs one burst. Each sequence must have pages for `burst * rows_per_sequence` more tokens."""
        sequences = self.scheduler.running
        sampling = sequences[0].state.request.sampling  # the scheduler batches only compatible requests
        num_steps = min(self.burst, max(sequence.tokens_left for sequence in sequences))

        # Prepare the inputs on the host.
        if self.scheduler.batch_changed or rows_per_sequence != self.layout_rows_per_sequence:
            pad = self.burst > 1
            self.layout = build_page_layout(
                sequences, self.kv_cache, rows_per_sequence, pad, self.min_rows, self.min_readers
            )
            self.layout_rows_per_sequence = rows_per_sequence
            self.scheduler.batch_changed = False
        widths = self._page_widths(sequences, num_new_tokens=num_steps * rows_per_sequence)
        rows = self._prepare_rows(sequences, rows_per_sequence)

        # Run the steps on the device.
        step_shape = (widths, sampler_key(sampling), *(table.shape for table in self.layout))
        buffers = self._upload(rows, widths, step_shape)
        step = partial(self._step, buffers, sampling)
        if self.graphs:
            self.graphs.repeat(step, step_shape, num_steps)
        else:
            for _ in range(num_steps):
                step()

        assert buffers.outputs is not None
        input_ids = rows.input_ids.reshape(-1, rows_per_sequence)
        self._deliver(sequences, buffers.outputs, num_steps, input_ids)

    def _page_widths(self, sequences: list[Sequence], num_new_tokens: int) -> PageWidths:
        prefix_page_size = self.kv_cache.prefix_pool.page_size
        suffix_page_size = self.kv_cache.suffix_pool.page_size
        if self.burst > 1 or self.compiled:  # Every other width would need its own graph or compilation.
            return PageWidths(prefix_page_size, suffix_page_size)
        longest_prefix = max(sequence.prefix_len for sequence in sequences)
        longest_suffix = max(sequence.suffix_len for sequence in sequences) + num_new_tokens
        return PageWidths(
            prefix=min(prefix_page_size, align_length(longest_prefix)),
            suffix=min(suffix_page_size, align_length(longest_suffix)),
        )

    def _prepare_rows(self, sequences: list[Sequence], rows_per_sequence: int) -> RowInputs[IndexArray]:
        num_rows = len(self.layout.row_readers)
        # One line for each row, with the fields of `RowInputs` as its columns.
        table = np.zeros((num_rows, len(RowInputs._fields)), np.int64)
        for index, sequence in enumerate(sequences):
            state = sequence.state
            seed = state.request.seed
            prefix_len = sequence.prefix_len
            suffix_len = sequence.suffix_len
            tokens_left = sequence.tokens_left
            max_suffix_len = suffix_len + tokens_left - 1
            token_index = state.request.offset + len(state.ids)
            shift = sequence.position_shift
            last_token = state.ids[-1] if state.ids else state.request.ids[-1]
            first_row = index * rows_per_sequence
            table[first_row] = (last_token, prefix_len, suffix_len, max_suffix_len, seed, token_index, shift)
            if rows_per_sequence == 1:
                continue

            draft_tokens = self.proposer.propose(sequence, rows_per_sequence - 1)
            for ahead, token in enumerate(draft_tokens, start=1):
                row = first_row + ahead
                if ahead < tokens_left:
                    length = suffix_len + ahead
                    table[row] = (token, prefix_len, length, length, seed, token_index + ahead, shift)
                else:
                    # A row past the sequence's limit has no page to write to. It repeats the row before.
                    table[row] = table[row - 1]
        return RowInputs(*np.ascontiguousarray(table.T))

    def _upload(self, rows: RowInputs[IndexArray], widths: PageWidths, step_shape: Hashable) -> DecodeBuffers:
        """Copies the layout and the rows to the device, into the buffers for this shape if there are any."""
        buffers = self.buffers.get(step_shape)
        if buffers is not None:
            # Copy in place, because graphs and recorded calls read these very tensors.
            tensors = (*buffers.attention.layout, *buffers.rows)
            for tensor, array in zip(tensors, (*self.layout, *rows), strict=True):
                tensor.copy_(torch.from_numpy(array))
            buffers.step_index.zero_()
            return buffers

        to_device = partial(torch.tensor, device=self.device)
        device_layout = PageLayout(*map(to_device, self.layout))
        device_rows = RowInputs(*map(to_device, rows))
        prefix_pool, suffix_pool = self.kv_cache.pools
        prefix_caches = prefix_pool.first_pages(len(self.layout.prefix_page_starts), widths.prefix)
        suffix_caches = suffix_pool.first_pages(len(self.layout.suffix_page_starts), widths.suffix)
        attention = DecodeInputs(
            layout=device_layout,
            prefix_lens=device_rows.prefix_lens,
            suffix_lens=device_rows.suffix_lens,
            page_size=suffix_pool.page_size,
            caches=list(zip(prefix_caches, suffix_caches, strict=True)),
        )
        buffers = DecodeBuffers(attention, device_rows, step_index=device_rows.input_ids.new_zeros(1))
        if not self.graphs:  # Sizes are then not rounded up, so an earlier shape seldom comes back.
            self.buffers.clear()
        self.buffers[step_shape] = buffers
        return buffers

    def _step(self, buffers: DecodeBuffers, sampling: SamplingParams) -> None:
        """Samples one token for each row, and makes it the row's next input.

        A graph replays only the device's work, so this must neither read a tensor on the host nor depend
        on Python state that changes between steps.
        """
        rows = buffers.rows
        hidden_states = self.parts.backbone(
            input_ids=rows.input_ids[None],
            # A text token has the same position on all axes, so one row serves a model with M-RoPE too.
            position_ids=(rows.prefix_lens + rows.suffix_lens + rows.position_shifts)[None],
            use_cache=False,
            forward_mode=DecodeMode(buffers.attention, buffers.recorded_calls),
        ).last_hidden_state[0]
        logits = self.logit_transform.logits(self.parts.head(hidden_states))
        sampled = sample_tokens(self.banned.exclude(logits), rows.seeds, rows.token_indices, sampling)
        routed_experts = None
        if self.recorder and sampling.return_routed_experts:
            routed_experts = self.recorder.routed_experts()

        outputs = StepOutputs(sampled.token_ids, sampled.log_probs, sampled.sampling_mask, routed_experts)
        if buffers.outputs is None:
            buffers.outputs = self._allocate_outputs(outputs)
        for buffer, output in zip(buffers.outputs, outputs, strict=True):
            if buffer is not None and output is not None:
                buffer.index_copy_(0, buffers.step_index, output[None])

        buffers.step_index.add_(1)
        rows.token_indices.add_(1)
        rows.input_ids.copy_(sampled.token_ids)
        # A row that has reached its limit stays in its last slot until the burst ends.
        rows.suffix_lens.copy_(torch.minimum(rows.suffix_lens + 1, rows.max_suffix_lens))

    def _allocate_outputs(self, one_step: StepOutputs) -> StepOutputs:
        buffers: list[Any] = []
        for output in one_step:
            buffers.append(None if output is None else output.new_zeros(self.burst, *output.shape))
        return StepOutputs(*buffers)

    def _deliver(
        self, sequences: list[Sequence], outputs: StepOutputs, num_steps: int, input_ids: IndexArray
    ) -> None:
        """Reads a burst's outputs on the host, and appends the valid ones to the requests.

        `input_ids` is [sequences, rows per sequence]: each sequence's last token and its draft tokens.
        """
        rows_per_sequence = input_ids.shape[1]
        num_tokens = num_steps * rows_per_sequence  # per sequence; one of the two factors is 1

        def by_sequence(buffer: Tensor) -> Tensor:
            """[burst, rows, ...] -> [sequences, num_tokens, ...]"""
            return buffer[:num_steps].transpose(0, 1).reshape(-1, num_tokens, *buffer.shape[2:])

        token_ids = by_sequence(outputs.token_ids).tolist()
        log_probs = by_sequence(outputs.log_probs).tolist()
        sampling_masks = None
        if outputs.sampling_mask is not None:
            sampling_masks = by_sequence(outputs.sampling_mask).cpu().numpy()
        routed_experts = None
        if outputs.routed_experts is not None:
            routed_experts = by_sequence(outputs.routed_experts).cpu().numpy()

        for index, sequence in enumerate(sequences):
            state = sequence.state
            num_valid = num_tokens
            if rows_per_sequence > 1:
                draft_tokens = input_ids[index, 1:].tolist()
                num_valid = 1 + _count_accepted(draft_tokens, token_ids[index])

            if routed_experts is not None:
                first_position = sequence.prefix_len + sequence.suffix_len
                state.routed.append((first_position, routed_experts[index, :num_valid].copy()))
            sampling_mask = None if sampling_masks is None else sampling_masks[index]
            state.extend(token_ids[index][:num_valid], log_probs[index][:num_valid], sampling_mask)

            sequence.num_cached = sequence.suffix_len
            if self.burst > 1 and state.done:
                # If the row reached its limit during the burst, the later steps overwrote its last slot.
                sequence.num_cached -= 1


def _has_one_query_per_kv_head(parts: ModelParts) -> bool:
    layers = (heads_of(parts, layer) for layer in range(len(parts.blocks)))
    return any(heads.num_heads == heads.num_kv_heads for heads in layers)


def _count_accepted(draft_tokens: list[int], sampled_tokens: list[int]) -> int:
    """Counts the leading draft tokens that the model has sampled too."""
    for index, token in enumerate(draft_tokens):
        if token != sampled_tokens[index]:
            return index
    return len(draft_tokens)
