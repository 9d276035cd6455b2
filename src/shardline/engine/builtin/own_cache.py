"""Sampling for models that take no packs: by their own `generate` and cache, with our noise and stops."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from shardline.engine.builtin.token_sampler import draw_tokens
from shardline.engine.interface import Request, SamplingParams, draws_alike
from shardline.engine.requests import RequestState
from shardline.model.probe.capabilities import TOLERANCE, Capabilities
from shardline.model.probe.tiny_model import random_model, trying_out
from shardline.model.routing_replay import RoutingRecorder


class Batching(NamedTuple):
    padded: bool  # prompts of any lengths run together; else only those of one length
    cached: bool  # else every token computes its whole sequence again
    most: int = 1 << 30


BATCHINGS = Batching(True, True), Batching(False, True), Batching(False, True, 1), Batching(False, False)


def find_batching(capabilities: Capabilities) -> Batching:
    """The fastest with which the model's small copy samples what its plain forward pass gives."""
    if capabilities.tiny_config is None:
        return BATCHINGS[2]
    with trying_out(capabilities.tiny_config), torch.no_grad():
        model, ids = (
            random_model(capabilities.tiny_config, capabilities.attention).model,
            np.arange(3, 40, dtype=np.int32),
        )
        for batching in BATCHINGS[:-1]:
            prompts = (ids[:11], ids[20 : 23 if batching.padded else 31])[: batching.most]
            drafts = [RequestState(Request(0, each, 0, SamplingParams(10)), 1 << 30, str) for each in prompts]
            try:
                generate_with(model, drafts, batching, lambda: False)
            except Exception:
                continue
            if all(_is_right(model, draft) for draft in drafts):
                return batching
    return BATCHINGS[-1]


def _is_right(model: Any, draft: RequestState) -> bool:
    row = torch.tensor([[*draft.request.ids, *draft.ids]])
    table = model(input_ids=row[:, :-1], use_cache=False).logits[0, -len(draft.ids) :].log_softmax(-1)
    return torch.allclose(
        torch.tensor(draft.log_probs), table[range(len(table)), draft.ids.tolist()], 0, TOLERANCE
    )


def next_batch(
    waiting: deque[RequestState], batching: Batching, fits: Callable[[int], int]
) -> list[RequestState]:
    """Takes the first that can run together. `fits(tokens)` is how many sequences of that length do."""

    def length(draft: RequestState) -> int:
        return len(draft.request.ids) + len(draft.ids)

    first = waiting[0]
    alike = [draft for draft in waiting if draws_alike(draft.request.sampling, first.request.sampling)]
    alike = [draft for draft in alike if batching.padded or length(draft) == length(first)]
    batch = alike[: min(batching.most, fits(max(len(draft.request.ids) + draft.limit for draft in alike)))]
    rest = [draft for draft in waiting if draft not in batch]
    waiting.clear()
    waiting.extend(rest)
    return batch


def generate_with(
    model: Any,
    drafts: list[RequestState],
    batching: Batching,
    ends: Callable[[], bool],
    recorder: RoutingRecorder | None = None,
) -> None:
    """Extends the drafts until all are done, or until `ends`, which is asked after each token."""
    device, sampling = next(model.parameters()).device, drafts[0].request.sampling
    rows = [[*draft.request.ids.tolist(), *draft.ids] for draft in drafts]
    width, seeds = max(map(len, rows)), torch.tensor([draft.request.seed for draft in drafts], device=device)
    ids = torch.tensor([row[:1] * (width - len(row)) + row for row in rows], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)

    def draw(logits: Tensor) -> Tensor:
        indices = torch.tensor([draft.request.offset + len(draft.ids) for draft in drafts], device=device)
        tokens, log_probs, *kept = draw_tokens(logits, seeds, indices, sampling)
        masks = kept[0][:, None].cpu().numpy() if kept else None
        routes = recorder.last().unflatten(0, (len(drafts), -1)).cpu().numpy() if recorder else None
        for at, (draft, token, log_prob) in enumerate(
            zip(drafts, tokens.tolist(), log_probs.tolist(), strict=True)
        ):
            if draft.done:
                continue
            if routes is not None:
                length = len(draft.request.ids) + len(draft.ids)
                draft.routed.append((max(0, length - routes.shape[1]), routes[at, -length:].copy()))
            draft.extend([token], [log_prob], None if masks is None else masks[at])
        return tokens[:, None]

    def over() -> bool:
        return ends() or all(draft.done for draft in drafts)

    if not batching.cached:
        while True:
            ids = torch.cat([ids, draw(model(input_ids=ids, use_cache=False).logits[:, -1])], 1)
            if over():
                return
    model.generation_config = GenerationConfig()  # the model's own would force and forbid tokens
    model.generate(
        input_ids=ids,
        attention_mask=mask,
        generation_config=GenerationConfig(
            max_new_tokens=max(draft.limit - len(draft.ids) for draft in drafts),
            use_cache=True,
            do_sample=False,
        ),
        logits_processor=[lambda _, logits: torch.zeros_like(logits).scatter_(1, draw(logits), 1.0)],
        stopping_criteria=[lambda so_far, *_, **__: torch.full_like(so_far[:, 0], over(), dtype=torch.bool)],
    )
