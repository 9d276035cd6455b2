"""Attention over a pack: the only part of a model that knows where its sequences begin and end."""

from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from shardline.data.packing import Pack
from shardline.errors import UserError
from shardline.model.kernels import flash
from shardline.parallel.collectives import Group
from shardline.parallel.ulysses import across_ranks, own_heads
from shardline.runtime.device import is_gpu

PACKED_ATTENTION = "shardline_packed"
QUERIES_AT_ONCE = 256


def sliding_window(module: Any, options: dict[str, Any]) -> int | None:
    """Most models pass their layer's window to the attention function; the rest put it only in the mask."""
    if "sliding_window" in options:
        return options["sliding_window"]
    kinds = getattr(module.config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return (getattr(module.config, "sliding_window", None) or None) if slides else None


@torch.compiler.disable
def _packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if "pack" not in options or attention_mask is not None:
        raise UserError(f"{type(module).__name__} is a kind of attention that cannot be packed.")
    sequence: Group = options["sequence"]
    sinks = options.get("s_aux")
    attend = partial(
        attend_pack,
        pack=options["pack"],
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=sliding_window(module, options),
        softcap=options.get("softcap"),
        sinks=None if sinks is None else sinks[own_heads(len(sinks), sequence)],
    )
    width = value.shape[-1]
    if width < key.shape[-1]:  # DeepSeek: the fast kernels want one width
        value = F.pad(value, (0, key.shape[-1] - width))
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return across_ranks(attend, query, key, value, sequence)[None, ..., :width], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)


def attend_pack(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pack: Pack,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention in which each segment's queries are the last of its keys. [token, head, width].

    A sink is one more logit in a head's softmax, with no value.
    """
    if pack.key_indices is not None:
        key, value = key.index_select(0, pack.key_indices), value.index_select(0, pack.key_indices)
    if flash.serves(query.device, query.dtype, query.shape[-1], softcap):
        return flash.attend(query, key, value, pack, scale, window, sinks)
    dtype = query.dtype
    if not is_gpu(query.device):  # a CPU's kernel is far slower in bfloat16
        query, key, value = query.float(), key.float(), value.float()
    segments = zip(
        query.split(pack.seqlens_q), key.split(pack.seqlens_k), value.split(pack.seqlens_k), strict=True
    )
    mask = _mask(max(pack.seqlens_k), window, query.dtype, query.device)
    parts = [part for qkv in segments for part in _segment(*qkv, mask, scale, window, softcap, sinks)]
    return torch.cat(parts).to(dtype)


@lru_cache(maxsize=2)
@torch.inference_mode(False)  # the engine and the trainer share the cached masks
def _mask(keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The mask of the last queries. Any chunk's mask is a bottom-right corner of it."""
    queries = torch.arange(keys - QUERIES_AT_ONCE, keys, device=device)
    back = queries[:, None] - torch.arange(keys, device=device)
    hidden = (back < 0) | (back >= (window or keys))
    return torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)


def _segment(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> list[Tensor]:
    """A chunk of queries at a time, so that no mask or score matrix grows with the square of the length."""
    outputs, stop = [], len(key) - len(query)
    for chunk in query.split(QUERIES_AT_ONCE):
        start = max(0, stop - window + 1) if window else 0
        stop += len(chunk)
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (chunk, key[start:stop], value[start:stop]))
        corner = mask[-len(chunk) :, start - stop :]
        if not is_gpu(query.device) and not softcap and sinks is None:
            output = F.scaled_dot_product_attention(q, k, v, corner, scale=scale, enable_gqa=True)
        else:
            output = checkpoint(_plain, q, k, v, corner, scale, softcap, sinks, use_reentrant=False)
        outputs.append(output.squeeze(0).transpose(0, 1))
    return outputs


def _plain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    scores = query.unflatten(1, (key.shape[1], -1)) @ key.unsqueeze(2).mT * scale
    if cap:
        scores = torch.tanh(scores / cap) * cap
    scores = scores + mask
    if sinks is not None:
        column = sinks.view(1, key.shape[1], -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, column.to(scores.dtype)], -1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype)
    return (weights @ value.unsqueeze(2)).flatten(1, 2)
