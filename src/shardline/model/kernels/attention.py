"""Attention over a pack of sequences (see `shardline.data.packing`).

The rest of a transformer block treats a pack as one long row of tokens. Only attention needs to know where
the sequences begin and end. This module registers an attention function with transformers under the name
`PACKED_ATTENTION`. A model that is built with it must be called with two extra keyword arguments, which
transformers passes down to that function: `pack`, and `sequence`, the group of Ulysses ranks.
"""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from shardline.data.packed_images import TwoWaySpans
from shardline.data.packing import Pack
from shardline.errors import UserError
from shardline.model.kernels import flash
from shardline.parallel.collectives import Group
from shardline.parallel.ulysses import local_heads, ulysses_attention
from shardline.runtime.device import is_gpu

PACKED_ATTENTION = "shardline_packed"
QUERY_CHUNK_SIZE = 256  # how many queries are processed together where flash attention cannot be used


def sliding_window(module: Any, options: dict[str, Any]) -> int | None:
    """Returns the sliding window of an attention layer, or None if the layer sees all earlier tokens.

    Most models pass the window to the attention function in `options`. The others express it only in their
    attention mask, which a pack does not use, so their window is read from the config.
    """
    if "sliding_window" in options:
        return options["sliding_window"]
    window = getattr(module.config, "sliding_window", None)
    if not window:  # This comes first, because reading the layer's number would compile each layer anew.
        return None
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return window


@torch.compiler.disable
def _packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Implements transformers' attention interface.

    The inputs are [1, heads, tokens, head_dim], and the output is [1, tokens, heads, value_dim].
    """
    if "pack" not in options or attention_mask is not None:
        raise UserError(
            f"{type(module).__name__} cannot be packed: it builds its own attention mask, "
            "or does not pass the model's keyword arguments on to the attention function."
        )
    sequence_group: Group = options["sequence"]
    sinks = options.get("s_aux")  # [heads]
    if sinks is not None:
        sinks = sinks[local_heads(len(sinks), sequence_group)]
    attend = partial(
        attend_pack,
        pack=options["pack"],
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=sliding_window(module, options),
        softcap=options.get("softcap"),
        sinks=sinks,
        two_way=options["pack"].two_way,
    )
    key_dim = key.shape[-1]
    value_dim = value.shape[-1]
    if value_dim < key_dim:  # as in DeepSeek's models; the fast kernels need the two to be equal
        value = F.pad(value, (0, key_dim - value_dim))
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    output = ulysses_attention(attend, query, key, value, sequence_group)  # [tokens, heads, key_dim]
    return output[None, ..., :value_dim], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)


@dataclass(frozen=True)
class _AttentionSettings:
    """The settings of one attention layer. `attend_pack` describes them."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None


def attend_pack(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pack: Pack,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    two_way: TwoWaySpans | None = None,
) -> Tensor:
    """Computes causal attention in which each segment of the pack sees its ancestors and itself.

    Args:
        query: [tokens, heads, head_dim], for the whole row of the pack.
        key: [tokens, kv_heads, head_dim].
        value: [tokens, kv_heads, head_dim].
        pack: Says which keys each segment sees.
        scale: The factor on the attention scores.
        window: The number of tokens that a query sees, itself included. None means all earlier tokens.
        softcap: If set, the scores become `softcap * tanh(scores / softcap)`.
        sinks: [heads]. A sink is one more logit in a head's softmax, and has no value.
        two_way: The tokens of images that also see the later tokens of their image.

    Returns:
        [tokens, heads, head_dim].
    """
    settings = _AttentionSettings(scale, window, softcap, sinks)
    output = _attend_causally(query, key, value, pack, settings)
    if two_way is None or (two_way.layers == "sliding" and not window):
        return output
    # Kernels offer no mask that is causal only in parts, so these tokens are computed a second time.
    return output.index_copy(0, two_way.query_indices, _attend_two_way(query, key, value, two_way, settings))


def _attend_causally(
    query: Tensor, key: Tensor, value: Tensor, pack: Pack, settings: _AttentionSettings
) -> Tensor:
    if pack.key_indices is not None:
        # Each segment gets a copy of its ancestors' keys and values, followed by its own.
        key = key.index_select(0, pack.key_indices)
        value = value.index_select(0, pack.key_indices)
    if flash.is_supported(query.device, query.dtype, query.shape[-1], settings.softcap):
        return flash.attend(query, key, value, pack, settings.scale, settings.window, settings.sinks)

    output_dtype = query.dtype
    if not is_gpu(query.device):  # the CPU kernel is far slower in bfloat16
        query = query.float()
        key = key.float()
        value = value.float()
    queries = query.split(pack.seqlens_q)
    keys = key.split(pack.seqlens_k)
    values = value.split(pack.seqlens_k)
    mask = _causal_mask(max(pack.seqlens_k), settings.window, query.dtype, query.device)
    outputs = []
    for segment_query, segment_key, segment_value in zip(queries, keys, values, strict=True):
        outputs += _attend_segment(segment_query, segment_key, segment_value, mask, settings)
    return torch.cat(outputs).to(output_dtype)


@lru_cache(maxsize=2)
@torch.inference_mode(False)  # the engine and the trainer share the cached masks
def _causal_mask(num_keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the additive mask [QUERY_CHUNK_SIZE, num_keys] for the last queries of a sequence.

    The mask of any shorter chunk of queries, over any fewer keys, is a bottom-right corner of this one.
    """
    query_positions = torch.arange(num_keys - QUERY_CHUNK_SIZE, num_keys, device=device)
    distance = query_positions[:, None] - torch.arange(num_keys, device=device)
    is_masked = (distance < 0) | (distance >= (window or num_keys))
    return torch.zeros(is_masked.shape, dtype=dtype, device=device).masked_fill_(is_masked, -torch.inf)


def _attend_segment(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, settings: _AttentionSettings
) -> list[Tensor]:
    """Returns the outputs of one segment, whose queries belong to the last of its keys.

    The queries are taken in chunks, so that no mask or score matrix grows with the square of the length.
    There is one output of [chunk, heads, head_dim] for each chunk.
    """
    outputs = []
    chunk_start = len(key) - len(query)  # the position of the chunk's first query among the keys
    for chunk in query.split(QUERY_CHUNK_SIZE):
        key_start = max(0, chunk_start - settings.window + 1) if settings.window else 0
        key_end = chunk_start + len(chunk)
        chunk_mask = mask[-len(chunk) :, -(key_end - key_start) :]
        outputs.append(
            _attend_chunk(chunk, key[key_start:key_end], value[key_start:key_end], chunk_mask, settings)
        )
        chunk_start = key_end
    return outputs


def _attend_two_way(
    query: Tensor, key: Tensor, value: Tensor, spans: TwoWaySpans, settings: _AttentionSettings
) -> Tensor:
    """Returns the outputs of `spans.query_indices`, which also see the later tokens of their run."""
    query = query.index_select(0, spans.query_indices)
    key = key.index_select(0, spans.key_indices)
    value = value.index_select(0, spans.key_indices)
    has_kernel = flash.is_supported(query.device, query.dtype, query.shape[-1], settings.softcap)
    lifts_window = spans.layers == "unwindowed" and 0 < (settings.window or 0) < max(spans.seqlens_q)
    if has_kernel and settings.sinks is None and not lifts_window:
        return flash.attend(query, key, value, spans, settings.scale, settings.window, causal=False)

    dtype = query.dtype if is_gpu(query.device) else torch.float32
    queries = query.to(dtype).split(spans.seqlens_q)
    keys = key.to(dtype).split(spans.seqlens_k)
    values = value.to(dtype).split(spans.seqlens_k)
    outputs = []
    for span_query, span_key, span_value in zip(queries, keys, values, strict=True):
        key_positions = torch.arange(len(span_key), device=query.device)
        query_positions = key_positions[-len(span_query) :]
        for start in range(0, len(span_query), QUERY_CHUNK_SIZE):
            chunk = slice(start, start + QUERY_CHUNK_SIZE)
            distance = query_positions[chunk, None] - key_positions  # [chunk, keys]
            is_masked = distance >= (settings.window or len(span_key))
            if lifts_window:
                is_masked[:, -len(span_query) :] = False
            mask = span_query.new_zeros(is_masked.shape).masked_fill_(is_masked, -torch.inf)
            outputs.append(_attend_chunk(span_query[chunk], span_key, span_value, mask, settings))
    return torch.cat(outputs).to(query.dtype)


def _attend_chunk(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, settings: _AttentionSettings
) -> Tensor:
    """Computes attention with an additive mask of [queries, keys]. Tensors are [tokens, heads, head_dim]."""
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))  # [1, heads, tokens, head_dim]
    if not is_gpu(query.device) and not settings.softcap and settings.sinks is None:
        output = F.scaled_dot_product_attention(q, k, v, mask, scale=settings.scale, enable_gqa=True)
    else:
        output = checkpoint(
            _eager_attention,
            q,
            k,
            v,
            mask,
            settings.scale,
            settings.softcap,
            settings.sinks,
            use_reentrant=False,
        )
    return output.squeeze(0).transpose(0, 1)


def _eager_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Computes attention from an explicit score matrix. Tensors are [1, heads, tokens, head_dim]."""
    num_kv_heads = key.shape[1]
    num_keys = key.shape[2]
    grouped_query = query.unflatten(1, (num_kv_heads, -1))
    scores = grouped_query @ key.unsqueeze(2).mT * scale  # [1, kv_heads, heads per KV head, queries, keys]
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + mask
    if sinks is not None:
        sink_scores = sinks.view(1, num_kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sink_scores.to(scores.dtype)], -1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., :num_keys].to(value.dtype)
    return (weights @ value.unsqueeze(2)).flatten(1, 2)
