"""A small random copy of a model, with all its kinds of layer, on which a way to run it can be tried.

Its windows, chunks and top-k are short, so that a few tokens reach past them. Settings go by their names,
in whatever family they turn up.
"""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from shardline.compat.private_api import plain_function
from shardline.weights.building import TOWER, ModelParts, empty_model, materialize

VOCABULARY, HEADS, NARROW = 128, 4, 64
AT_MOST = {
    r"vocab|split_ngram_parts": VOCABULARY,
    r"intermediate_size|ffn_dim|ffn_hidden_size|^(d|n)_inner|^dff|dim_ff|feed_forward_size|lora_rank": 32,
    r"hidden_size_per_layer|d_state|state_size|dt_rank|time_step_rank|^linear_(key_|value_)?head_dim": 16,
    r"window(_size|_len)?$|chunk_size$|^local_attention$|index_topk$|indexer_budget|floor": 8,
    r"^(n_routed|num|num_local|moe_num)_experts$|zero_expert_num": 8,
    r"experts_per_tok|^moe_(top_?)?k$|top_k_experts|^n_group$|num_expert_group|^o_groups": 2,
    r"^topk_group|n_groups$": 1,
}
WIDTH = r"^(hidden_size|d_model|n_embd|emb_dim|embedding_dim|attention_hidden_size|mamba_d_ssm|lru_width)$"
MAIN_HEADS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "decoder_attention_heads",
    "attention_heads",
)


def shrunken_configs(config: Any) -> Iterator[dict[str, Any]]:
    """The settings of smaller models, to try in turn: a family's sizes may have to stay in proportion."""
    settings = {key: value for key, value in config.to_dict().items() if key != "quantization_config"}
    yield _shrink(settings, narrow=True)
    yield _shrink(settings, narrow=False)


def _shrink(settings: dict[str, Any], narrow: bool, ratio: Fraction = Fraction(1)) -> dict[str, Any]:
    heads = next((settings[key] for key in MAIN_HEADS if isinstance(settings.get(key), int)), None)
    width = next((value for key, value in settings.items() if re.search(WIDTH, str(key)) and value), None)
    if heads or width:
        ratio = min(Fraction(HEADS, heads) if heads else Fraction(NARROW, width), Fraction(1))

    def smaller(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return value if TOWER.search(key) else _shrink(value, narrow, ratio)
        if isinstance(value, list | tuple):
            return [smaller(key, each) for each in value]
        if type(value) is not int:
            return value
        if re.search(r"token_(id|index)$", key):
            return min(value, VOCABULARY - 1)
        if key == "original_max_position_embeddings" and any("scaling_beta" in each for each in settings):
            return 8
        if re.search(WIDTH, key):
            return min(value, NARROW) if narrow and settings.get("head_dim") else _scaled(value, ratio)
        if key.startswith("index") and key.endswith("heads"):  # with few, the scores of many keys would tie
            return value
        if key.startswith("linear_num") and (keys := settings.get("linear_num_key_heads")):
            return value * min(keys, 2) // keys
        if re.search(r"(key_value|kv)_heads$|query_groups", key) and value != heads and ratio < 1:
            return min(value, 2)
        if re.search(r"heads?(_per_layer)?$|query_groups", key) and not re.search(r"(^|_)(d|dim)_head", key):
            return min(value, max(1, round(value * ratio)))
        return min([value, *(most for pattern, most in AT_MOST.items() if re.search(pattern, key))])

    return {key: smaller(str(key), value) for key, value in settings.items()}


def _scaled(width: int, ratio: Fraction) -> int:
    return int(width * ratio) if (width * ratio).denominator == 1 else math.ceil(width * ratio / 16) * 16


@torch.no_grad()
def random_model(config: Any, attention: str | None, classifier: bool = False) -> ModelParts:
    """In float32 on the CPU. Every weight is large enough to matter."""
    parts = ModelParts(empty_model(config, torch.float32, attention, classifier))
    materialize(parts.model, torch.device("cpu"))
    for parameter in parts.model.parameters():
        parameter.zero_()
    parts.model.initialize_weights()
    for parameter in parts.model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=max(parameter.shape[1:]) ** -0.5)
        else:
            parameter.add_(0.1 * torch.randn_like(parameter))
    return parts


@contextmanager
def trying_out(config: Any, seed: int = 0) -> Iterator[None]:
    """Quiet, seeded, and with torch's form of each kernel, since an installed one would want a GPU."""
    kernels = []
    for each in {type(config), type(config.get_text_config())}:
        name = each.__module__.replace(".configuration_", ".modeling_")
        members = vars(sys.modules[name]) if name in sys.modules else {}
        for key, member in members.items():
            if (plain := plain_function(member)) and plain.__module__ == name:
                kernels.append((members, key, member))
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity(transformers_logging.CRITICAL)
    try:
        for members, key, member in kernels:
            members[key] = plain_function(member)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        for members, key, member in kernels:
            members[key] = member
