"""Samples with transformers' `generate`, for models that cannot use the paged KV cache.

These are the recurrent models, and those whose sequences cannot be packed into one row. `generate` runs the
model with the model's own cache, but the tokens are still ours: a logits processor samples each token with
`sample_tokens` and returns one-hot scores, which greedy search then picks. A stopping criterion polls for
new requests and applies our stop rules.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from shardline.engine.builtin.generate_images import BatchImages
from shardline.engine.builtin.mamba_time_steps import limited_time_steps
from shardline.engine.builtin.token_sampler import BannedTokens, can_sample_together, sample_tokens
from shardline.engine.interface import Request, SamplingParams
from shardline.engine.requests import RequestState
from shardline.model.probe.capabilities import TOLERANCE, Capabilities
from shardline.model.probe.tiny_model import random_model, tiny_model_context
from shardline.model.routing_replay import RoutingRecorder

UNLIMITED = 1 << 30


class Batching(NamedTuple):
    """What a model supports when it generates."""

    left_padding: bool  # without it, only sequences of equal length can run together
    use_cache: bool  # without it, each token needs a forward pass over its whole sequence
    max_batch_size: int = UNLIMITED


PADDED = Batching(left_padding=True, use_cache=True)
EQUAL_LENGTHS = Batching(left_padding=False, use_cache=True)
ONE_AT_A_TIME = Batching(left_padding=False, use_cache=True, max_batch_size=1)
UNCACHED = Batching(left_padding=False, use_cache=False)


def probe_batching(capabilities: Capabilities) -> Batching:
    """Finds the fastest batching with which a tiny copy of the model agrees with its plain forward pass."""
    if capabilities.tiny_config is None:
        return ONE_AT_A_TIME
    with tiny_model_context(capabilities.tiny_config), torch.no_grad():
        model = random_model(capabilities.tiny_config, capabilities.attention).model
        for batching in (PADDED, EQUAL_LENGTHS, ONE_AT_A_TIME):
            if _generates_correctly(model, batching):
                return batching
    return UNCACHED


def _generates_correctly(model: Any, batching: Batching) -> bool:
    # The ids are arbitrary. The first prompt has 11 tokens, and the second is shorter only to test padding.
    second_length = 3 if batching.left_padding else 11
    prompts = [np.arange(3, 14, dtype=np.int32), np.arange(23, 23 + second_length, dtype=np.int32)]
    states = []
    for prompt in prompts[: batching.max_batch_size]:
        request = Request(key=0, ids=prompt, seed=0, sampling=SamplingParams(max_new_tokens=10))
        states.append(RequestState(request, context=UNLIMITED, decode=str))
    try:
        batch = _StaticBatch(
            model,
            states,
            batching,
            should_stop=lambda: False,
            recorder=None,
            images=BatchImages(),
            banned=BannedTokens(),
        )
        batch.generate()
    except Exception:  # a model that does not support this batching may fail in any way
        return False
    return all(_matches_plain_forward(model, state) for state in states)


def _matches_plain_forward(model: Any, state: RequestState) -> bool:
    ids = torch.tensor([[*state.request.ids, *state.ids]])
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0, -len(state.ids) :]
    expected = logits.log_softmax(-1)[range(len(logits)), state.ids.tolist()]
    return torch.allclose(torch.tensor(state.log_probs), expected, rtol=0, atol=TOLERANCE)


class GenerateRunner:
    """Runs requests in static batches.

    No request can join a batch that `generate` is running. So if requests are waiting when half of a batch
    is done, the batch stops, and its other half starts again together with them.

    Args:
        model: The whole transformers model.
        batching: What the model supports.
        poll: Delivers the finished requests among its argument, and returns groups of new ones.
        max_batch_size: Returns how many sequences of a given length fit in memory.
        recorder: Records the routed experts of each forward pass, if they are needed.
        images: How the model takes images.
        banned: The tokens that are never sampled.
    """

    def __init__(
        self,
        model: Any,
        batching: Batching,
        poll: Callable[[list[RequestState]], list[list[RequestState]]],
        max_batch_size: Callable[[int], int],
        recorder: RoutingRecorder | None,
        images: BatchImages,
        banned: BannedTokens,
    ) -> None:
        self.model = model
        self.batching = batching
        self.images = images
        self.banned = banned
        self.poll = poll
        self.max_batch_size = max_batch_size
        self.recorder = recorder
        self.waiting: deque[RequestState] = deque()
        self.running: list[RequestState] = []

    def run(self) -> None:
        """Generates until no request is left."""
        self._receive_requests()
        while True:
            self.waiting = deque(state for state in (*self.running, *self.waiting) if not state.done)
            if not self.waiting:
                return
            self.running = self._choose_batch()
            self.waiting = deque(state for state in self.waiting if state not in self.running)
            batch = _StaticBatch(
                self.model,
                self.running,
                self.batching,
                should_stop=self._after_token,
                recorder=self.recorder,
                images=self.images,
                banned=self.banned,
            )
            batch.generate()

    def _receive_requests(self) -> None:
        for group in self.poll(self.running):
            self.waiting.extend(group)

    def _after_token(self) -> bool:
        """Polls for requests, and returns whether to stop the batch so that the waiting ones can join."""
        self._receive_requests()
        if not self.waiting or not self.batching.left_padding:
            return False
        if not self.images.can_share_batch(self.running[0], self.waiting[0]):
            return False
        num_done = sum(state.done for state in self.running)
        return 2 * num_done >= len(self.running)

    def _choose_batch(self) -> list[RequestState]:
        """Returns the first waiting request, and as many of the others as can run with it."""
        first = self.waiting[0]
        sampling = first.request.sampling
        candidates = [
            state for state in self.waiting if can_sample_together(state.request.sampling, sampling)
        ]
        candidates = [state for state in candidates if self.images.can_share_batch(first, state)]
        if not self.batching.left_padding:
            candidates = [state for state in candidates if state.length == first.length]
        max_length = max(len(state.request.ids) + state.limit for state in candidates)
        batch_size = min(self.batching.max_batch_size, self.max_batch_size(max_length))
        return candidates[:batch_size]


class _StaticBatch:
    """Extends some requests until all are done, or until `should_stop`, which is called after each token."""

    def __init__(
        self,
        model: Any,
        states: list[RequestState],
        batching: Batching,
        should_stop: Callable[[], bool],
        recorder: RoutingRecorder | None,
        images: BatchImages,
        banned: BannedTokens,
    ) -> None:
        self.model = model
        self.states = states
        self.images = images
        self.banned = banned
        self.batching = batching
        self.should_stop = should_stop
        self.recorder = recorder
        self.device = next(model.parameters()).device
        self.sampling = states[0].request.sampling
        self.seeds = torch.tensor([state.request.seed for state in states], device=self.device)

    def generate(self) -> None:
        input_ids, attention_mask = self._left_padded_inputs()
        padding = [input_ids.shape[1] - state.length for state in self.states]
        if not self.batching.use_cache:
            self._generate_without_cache(input_ids, padding)
            return

        self.model.generation_config = GenerationConfig()  # the model's own would force and forbid tokens
        max_new_tokens = max(state.limit - len(state.ids) for state in self.states)
        with self.images.hooked(self.states, input_ids, padding), limited_time_steps(self.model):
            self.model.generate(
                input_ids=input_ids,
                attention_mask=attention_mask,
                generation_config=GenerationConfig(
                    max_new_tokens=max_new_tokens, use_cache=True, do_sample=False
                ),
                logits_processor=[self._logits_processor],
                stopping_criteria=[self._stopping_criterion],
                **self.images.model_inputs(self.states, input_ids),
            )

    def _generate_without_cache(self, input_ids: Tensor, padding: list[int]) -> None:
        while True:
            image_inputs = self.images.model_inputs(self.states, input_ids)
            with self.images.hooked(self.states, input_ids, padding):
                logits = self.model(input_ids=input_ids, use_cache=False, **image_inputs).logits
            new_ids = self._sample(logits[:, -1])
            input_ids = torch.cat([input_ids, new_ids], 1)
            if self._is_over():
                return

    def _left_padded_inputs(self) -> tuple[Tensor, Tensor]:
        """Returns the ids and the attention mask. A row is padded with its own first token."""
        width = max(state.length for state in self.states)
        id_rows = []
        mask_rows = []
        for state in self.states:
            ids = [*state.request.ids.tolist(), *state.ids]
            num_padding = width - len(ids)
            id_rows.append(ids[:1] * num_padding + ids)
            mask_rows.append([0] * num_padding + [1] * len(ids))
        return torch.tensor(id_rows, device=self.device), torch.tensor(mask_rows, device=self.device)

    def _logits_processor(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_(1, self._sample(logits), 1.0)

    def _stopping_criterion(self, input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full_like(input_ids[:, 0], self._is_over(), dtype=torch.bool)

    def _is_over(self) -> bool:
        return self.should_stop() or all(state.done for state in self.states)

    def _sample(self, logits: Tensor) -> Tensor:
        """Samples a token for each row, appends it to the row's request, and returns them as [rows, 1]."""
        token_indices = [state.request.offset + len(state.ids) for state in self.states]
        logits = self.banned.exclude(logits)
        sampled = sample_tokens(
            logits, self.seeds, torch.tensor(token_indices, device=self.device), self.sampling
        )
        sampling_masks = None
        if sampled.sampling_mask is not None:
            sampling_masks = sampled.sampling_mask[:, None].cpu().numpy()  # [rows, 1, top_k]
        routed_experts = None
        if self.recorder:
            # [rows, tokens of the last pass, ...]. After a prefill, those tokens include the padding.
            routed_experts = self.recorder.routed_experts().unflatten(0, (len(self.states), -1)).cpu().numpy()
        token_ids = sampled.token_ids.tolist()
        log_probs = sampled.log_probs.tolist()

        for row, state in enumerate(self.states):
            if state.done:
                continue
            if routed_experts is not None:
                length = state.length
                first_position = max(0, length - routed_experts.shape[1])
                state.routed.append((first_position, routed_experts[row, -length:].copy()))
            sampling_mask = None if sampling_masks is None else sampling_masks[row]
            state.extend([token_ids[row]], [log_probs[row]], sampling_mask)
        return sampled.token_ids[:, None]
