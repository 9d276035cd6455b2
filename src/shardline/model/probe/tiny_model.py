"""Builds a tiny random copy of a model, on which the probe can test how that model may be run.

The copy has the original's class and all of its layers, but is small enough to run on a CPU in a moment.
Its sliding windows, chunks and top-k are so short that a sequence of a few tokens already reaches past them.

There is no table of model families. Each integer in the config is shrunk according to its key, whichever
family it appears in. For example:

    num_attention_heads    32     -> 4      this sets the ratio, here 1/8
    hidden_size            4096   -> 512    scaled by the ratio, which keeps the size of a head
    num_key_value_heads    8      -> 2      still fewer than the query heads
    intermediate_size      14336  -> 32     capped by SIZE_CAPS
    sliding_window         4096   -> 8      capped by SIZE_CAPS
    num_hidden_layers      32     -> 32     unchanged, so that every kind of layer is there

To support a new key, add a pattern for it below. `tests/sweep_models.py` shows the effect on every family.
"""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from transformers.utils import logging as transformers_logging

from shardline.compat.private_api import plain_function
from shardline.weights.building import TOWER, ModelParts, empty_model, materialize

TINY_VOCAB_SIZE = 128
TINY_NUM_HEADS = 4
TINY_HIDDEN_SIZE = 64
TINY_WINDOW = 8

# Each pattern is searched for in a key of the config. A match gives the largest value that the key may have.
SIZE_CAPS = {
    # Vocabularies
    r"vocab|split_ngram_parts": TINY_VOCAB_SIZE,
    # The inner sizes of MLPs and of low-rank projections
    r"intermediate_size|ffn_dim|ffn_hidden_size|^(d|n)_inner|^dff|dim_ff|feed_forward_size|lora_rank": 32,
    # Per-layer embeddings, and the states of recurrent layers
    r"hidden_size_per_layer|d_state|state_size|dt_rank|time_step_rank|^linear_(key_|value_)?head_dim": 16,
    # Lengths in tokens beyond which attention behaves differently
    r"window(_size|_len)?$|chunk_size$|^local_attention$|index_topk$|indexer_budget|floor": TINY_WINDOW,
    # The number of experts
    r"^(n_routed|num|num_local|moe_num)_experts$|zero_expert_num": 8,
    # The number of experts per token, and the number of groups
    r"experts_per_tok|^moe_(top_?)?k$|top_k_experts|^n_group$|num_expert_group|^o_groups": 2,
    # The groups of experts that a token may choose, and Mamba's groups
    r"^topk_group|n_groups$": 1,
}
HIDDEN_SIZE_KEY = re.compile(
    r"^(hidden_size|d_model|n_embd|emb_dim|embedding_dim|attention_hidden_size|mamba_d_ssm|lru_width)$"
)
TOKEN_ID_KEY = re.compile(r"token_(id|index)$")
KV_HEAD_COUNT_KEY = re.compile(r"(key_value|kv)_heads$|query_groups")
HEAD_COUNT_KEY = re.compile(r"heads?(_per_layer)?$|query_groups")
HEAD_SIZE_KEY = re.compile(r"(^|_)(d|dim)_head")  # these end in "head" too, but are not counts
# The keys under which families store their number of query heads, in order of preference.
QUERY_HEAD_COUNT_KEYS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "decoder_attention_heads",
    "attention_heads",
)
# `to_dict` writes these into every section of a config, but DBRX's sections refuse to read them again.
BOOKKEEPING_KEYS = ("_name_or_path", "output_attentions")


def shrunken_configs(config: Any) -> Iterator[dict[str, Any]]:
    """Yields the settings of two tiny versions of a model, to be tried in this order.

    The first is as narrow as possible. The second keeps the hidden size in proportion to the number of
    heads, which some families need even though their config states the size of a head.
    """
    settings = {key: value for key, value in config.to_dict().items() if key != "quantization_config"}
    yield _shrink_section(settings, cap_hidden_size=True, outer_ratio=Fraction(1))
    yield _shrink_section(settings, cap_hidden_size=False, outer_ratio=Fraction(1))


def _shrink_section(settings: dict[str, Any], cap_hidden_size: bool, outer_ratio: Fraction) -> dict[str, Any]:
    """Shrinks a config, or a dict inside one. A dict without sizes of its own uses `outer_ratio`."""
    num_query_heads = _find_num_query_heads(settings)
    hidden_size = _find_hidden_size(settings)
    if num_query_heads:
        ratio = Fraction(TINY_NUM_HEADS, num_query_heads)
    elif hidden_size:
        ratio = Fraction(TINY_HIDDEN_SIZE, hidden_size)
    else:
        ratio = outer_ratio
    shrinker = _Shrinker(settings, num_query_heads, min(ratio, Fraction(1)), cap_hidden_size)
    return {
        key: shrinker.shrink(str(key), value)
        for key, value in settings.items()
        if key not in BOOKKEEPING_KEYS
    }


def _find_num_query_heads(settings: dict[str, Any]) -> int | None:
    for key in QUERY_HEAD_COUNT_KEYS:
        if isinstance(settings.get(key), int):
            return settings[key]
    return None


def _find_hidden_size(settings: dict[str, Any]) -> int | None:
    for key, value in settings.items():
        if HIDDEN_SIZE_KEY.search(str(key)) and value:
            return value
    return None


@dataclass(frozen=True)
class _Shrinker:
    """Computes the tiny value of each setting in one section of a config."""

    settings: dict[str, Any]  # the section's original values
    num_query_heads: int | None  # the original number
    ratio: Fraction  # the factor on head counts and hidden sizes, at most 1
    cap_hidden_size: bool  # whether to cap the hidden size rather than scale it, if `head_dim` is stated

    def shrink(self, key: str, value: Any) -> Any:
        if isinstance(value, dict):
            if TOWER.search(key):  # `tiny_tower.py` shrinks a tower, if the probe needs it
                return value
            return _shrink_section(value, self.cap_hidden_size, self.ratio)
        if isinstance(value, list | tuple):  # such as one value per layer
            return [self.shrink(key, item) for item in value]
        if type(value) is int:  # isinstance would accept a bool too
            return self._shrink_integer(key, value)
        return value

    def _shrink_integer(self, key: str, value: int) -> int:
        if TOKEN_ID_KEY.search(key):
            return min(value, TINY_VOCAB_SIZE - 1)
        if key == "original_max_position_embeddings" and self._scales_queries_by_position():
            return TINY_WINDOW
        if HIDDEN_SIZE_KEY.search(key):
            return self._shrink_hidden_size(value)
        head_count = self._shrink_head_count(key, value)
        if head_count is not None:
            return head_count
        for pattern, cap in SIZE_CAPS.items():
            if re.search(pattern, key):
                value = min(value, cap)
        return value

    def _scales_queries_by_position(self) -> bool:
        """Returns whether the model has Llama 4's scaling, which begins past the original context length."""
        return any("scaling_beta" in key for key in self.settings)

    def _shrink_hidden_size(self, hidden_size: int) -> int:
        if self.cap_hidden_size and self.settings.get("head_dim"):
            return min(hidden_size, TINY_HIDDEN_SIZE)
        scaled = hidden_size * self.ratio
        if scaled.denominator == 1:
            return int(scaled)
        return math.ceil(scaled / 16) * 16

    def _shrink_head_count(self, key: str, count: int) -> int | None:
        """Returns the tiny value of a setting that counts heads, or None if `key` is not such a setting."""
        if key.startswith("index") and key.endswith("heads"):
            # This is a sparse attention's indexer. With few heads, the scores of many keys would tie.
            return count
        num_linear_key_heads = self.settings.get("linear_num_key_heads")
        if key.startswith("linear_num") and num_linear_key_heads:
            # A delta net gets two key heads, and keeps its number of value heads per key head.
            return count * min(num_linear_key_heads, 2) // num_linear_key_heads
        if KV_HEAD_COUNT_KEY.search(key) and count != self.num_query_heads and self.ratio < 1:
            return min(count, 2)  # grouped-query attention stays grouped
        if HEAD_COUNT_KEY.search(key) and not HEAD_SIZE_KEY.search(key):
            return min(count, max(1, round(count * self.ratio)))
        return None


@torch.no_grad()
def random_model(
    config: Any, attention: str | None, classifier: bool = False, vision: bool = False
) -> ModelParts:
    """Builds a model in float32 on the CPU, with random weights that are all large enough to matter.

    transformers starts some weights at or near zero, which would hide a fault in the layers that use them.
    """
    parts = ModelParts(empty_model(config, torch.float32, attention, classifier), vision)
    materialize(parts.model, torch.device("cpu"))
    for parameter in parts.model.parameters():
        parameter.zero_()  # the memory is uninitialized, and `initialize_weights` may skip a parameter
    parts.model.initialize_weights()
    for parameter in parts.model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=max(parameter.shape[1:]) ** -0.5)
        else:
            parameter.add_(0.1 * torch.randn_like(parameter))
    return parts


class _ModelingFunction(NamedTuple):
    """A function in one of transformers' modeling files, which may dispatch to an installed kernel."""

    namespace: dict[str, Any]  # the globals of that file
    name: str
    original: Any  # what the name normally refers to
    torch_implementation: Any  # the plain torch code behind it


def _modeling_functions(config: Any) -> list[_ModelingFunction]:
    """Returns the functions defined in the modeling files of a model and of its text model."""
    functions = []
    for config_class in {type(config), type(config.get_text_config())}:
        module_name = config_class.__module__.replace(".configuration_", ".modeling_")
        if module_name not in sys.modules:
            continue
        namespace = vars(sys.modules[module_name])
        for name, member in namespace.items():
            implementation = plain_function(member)
            if implementation and implementation.__module__ == module_name:
                functions.append(_ModelingFunction(namespace, name, member, implementation))
    return functions


@contextmanager
def tiny_model_context(config: Any, seed: int = 0) -> Iterator[None]:
    """Sets up the process for running a tiny model of this config's type, and restores it afterwards.

    Inside the context, transformers logs nothing and the CPU's random generator starts from `seed`. The
    model calls the plain torch version of each kernel, because an installed kernel would need a GPU. The
    model's code must have been imported before.
    """
    functions = _modeling_functions(config)
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity(transformers_logging.CRITICAL)
    try:
        for function in functions:
            function.namespace[function.name] = function.torch_implementation
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        for function in functions:
            function.namespace[function.name] = function.original
