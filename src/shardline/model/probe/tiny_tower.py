"""Shrinks a vision-language model together with its tower, for the probe with images.

The copy reads what the real processor makes, so the sizes of images and patches stay as they are, and so do
the ids of special tokens. As in `tiny_model.py`, each setting is shrunk according to its key.
"""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from torch import nn

from shardline.model.probe.tiny_model import TINY_VOCAB_SIZE, TOKEN_ID_KEY, shrunken_configs
from shardline.weights.building import AUDIO, TOWER, ModelParts

TINY_DEPTH = 3  # Some models read the last layer but one.
TINY_NUM_HEADS = 2
TINY_MLP_SIZE = 32

DEPTH_KEY = re.compile(r"^(num_hidden_layers|depth|num_layers)$")
HEADS_KEY = re.compile(r"^(num_attention_heads|num_heads|num_key_value_heads|attention_heads)$")
MLP_KEY = re.compile(r"^(intermediate_size|mlp_dim)$")
# Settings that name some of the tower's layers, such as those that give DeepStack features.
LAYER_INDEX_KEY = re.compile(r"indexes$|indices$|feature_layers?$|layer_id$")
# A tower's setting that has the language model's hidden size is the size of its output, if its key says so.
OUTPUT_SIZE_KEY = re.compile(r"out|proj|text|llm")


def shrunken_vision_configs(config: Any) -> Iterator[dict[str, Any]]:
    """Yields the settings of tiny versions of a model, to be tried in this order."""
    original = config.to_dict()
    hidden_size = config.get_text_config().hidden_size
    for settings in shrunken_configs(config):
        tiny_hidden_size = (settings.get("text_config") or settings)["hidden_size"]
        # First come the towers' own configs.
        tiny_widths = {}  # by the original width of a tower
        for key, value in original.items():
            if _is_tower(key, value):
                settings[key] = _narrow(_shallow(value)) | _output_sizes(value, hidden_size, tiny_hidden_size)
                tiny_widths[value.get("hidden_size")] = settings[key].get("hidden_size")
        # Then come the top-level settings, which connect a tower to the language model.
        for key, value in original.items():
            if LAYER_INDEX_KEY.search(key):
                settings[key] = _first_layers(value)
            elif TOKEN_ID_KEY.search(key) and not key.startswith("pad"):
                settings[key] = value  # The real processor writes these ids.
            elif value == hidden_size:  # a projector's output
                settings[key] = tiny_hidden_size
            elif type(value) is int and value in tiny_widths and "hidden" in key:  # a projector's input
                settings[key] = tiny_widths[value]
        yield settings


def _is_tower(key: str, value: Any) -> bool:
    return isinstance(value, dict) and bool(TOWER.search(key)) and not AUDIO.search(key)


def accept_real_ids(parts: ModelParts) -> None:
    """Makes the tiny embeddings take the real tokenizer's ids."""
    for module in parts.backbone.modules():
        if isinstance(module, nn.Embedding) and module.num_embeddings == TINY_VOCAB_SIZE:
            module.register_forward_pre_hook(lambda _, args: (args[0] % TINY_VOCAB_SIZE, *args[1:]))


def _shallow(tower: dict[str, Any]) -> dict[str, Any]:
    """Keeps a few of a tower's layers, and adapts the settings that name or list its layers."""
    layer_lists = {key: _first_layers(value) for key, value in tower.items() if LAYER_INDEX_KEY.search(key)}
    longest = max((len(layers) for layers in layer_lists.values() if isinstance(layers, list)), default=0)
    depths = {
        key: min(value, max(TINY_DEPTH, longest))
        for key, value in tower.items()
        if DEPTH_KEY.search(key) and isinstance(value, int)
    }
    for depth_key, depth in depths.items():
        for key, value in tower.items():
            if key.endswith("types") and isinstance(value, list) and len(value) == tower[depth_key]:
                layer_lists[key] = value[:depth]
    return tower | layer_lists | depths


def _first_layers(layers: Any) -> Any:
    """Replaces indices of layers with equally many that a shallow tower has."""
    if isinstance(layers, list | tuple):
        return list(range(len(layers)))
    if isinstance(layers, int):
        return max(-TINY_DEPTH, min(layers, TINY_DEPTH - 1))
    return layers


def _narrow(tower: dict[str, Any]) -> dict[str, Any]:
    """Keeps two heads of the original size."""
    heads = {key: value for key, value in tower.items() if HEADS_KEY.search(key) and isinstance(value, int)}
    width_key = "embed_dim" if tower.get("embed_dim") else "hidden_size"
    if not heads or not isinstance(tower.get(width_key), int):
        return tower
    ratio = min(Fraction(TINY_NUM_HEADS, max(heads.values())), Fraction(1))
    changes = {key: min(value, TINY_NUM_HEADS) for key, value in heads.items()}
    changes[width_key] = int(tower[width_key] * ratio)
    changes |= {key: TINY_MLP_SIZE for key in tower if MLP_KEY.search(key)}
    return tower | changes


def _output_sizes(tower: dict[str, Any], hidden_size: int, tiny_hidden_size: int) -> dict[str, int]:
    """Returns new values for the tower's settings that must equal the language model's hidden size."""
    keys = [key for key in tower if OUTPUT_SIZE_KEY.search(key)]
    if tower.get("embed_dim"):  # As in Qwen2-VL, this is the width, and `hidden_size` is the output's size.
        keys.append("hidden_size")
    return {key: tiny_hidden_size for key in keys if tower.get(key) == hidden_size}
