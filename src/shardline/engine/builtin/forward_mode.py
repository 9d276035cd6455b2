"""Connects the attention layers of a transformers model to the engine's KV cache.

The engine builds the model with `ATTENTION_NAME` as its attention implementation, and passes a
`ForwardMode` to each forward pass. transformers hands unknown keyword arguments down to the attention
function, which calls the mode's `attend`:

    backbone(input_ids=..., position_ids=..., use_cache=False, forward_mode=PrefillMode(...))

A pass has a batch size of 1: the tokens of all sequences lie in one row, and only the mode knows which
token belongs to which sequence. The modes are `PrefillMode` and `ExtendMode` in `prefill.py`, `DecodeMode`
in `decode.py`, and `ShapeProbeMode` below.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface

from shardline.engine.builtin.kv_cache import LayerShape
from shardline.model.kernels.attention import sliding_window

ATTENTION_NAME = "shardline_cached"


class AttentionOptions(NamedTuple):
    """The settings of one attention layer."""

    scale: float  # multiplies the attention logits
    window: int | None  # the size of the sliding window, in tokens
    softcap: float | None  # bounds the attention logits with a tanh
    sinks: Tensor | None  # [query heads], one more logit in each head's softmax, which has no value


class ForwardMode:
    """How the attention layers use the KV cache during one forward pass. An instance serves one pass."""

    # Layers are numbered in the order of their calls, because some models run one module twice.
    next_layer = 0

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Stores the new keys and values, and returns the attention output.

        All tensors are [tokens, heads, dim]. `key` and `value` have the KV heads, not repeated.
        """
        raise NotImplementedError


class ShapeProbeMode(ForwardMode):
    """Records the shapes of the keys and values, because every family's config names them differently."""

    def __init__(self) -> None:
        self.shapes: list[LayerShape] = []

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        _, num_kv_heads, key_dim = key.shape
        value_dim = value.shape[2]
        self.shapes.append(LayerShape(num_kv_heads, key_dim, value_dim))
        return query.new_zeros(*query.shape[:2], value_dim)


def _paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    forward_mode: ForwardMode,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The function that transformers calls in every attention layer."""
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    window = sliding_window(module, kwargs)
    options = AttentionOptions(scale, window, kwargs.get("softcap"), kwargs.get("s_aux"))
    layer = forward_mode.next_layer
    forward_mode.next_layer += 1

    # [1, heads, tokens, dim] -> [tokens, heads, dim]
    query = query[0].transpose(0, 1)
    key = key[0].transpose(0, 1)
    value = value[0].transpose(0, 1)
    output = forward_mode.attend(layer, query, key, value, options)
    return output[None], None


AttentionInterface.register(ATTENTION_NAME, _paged_attention)
