"""Random models, prompts and batches, so that a benchmark needs no network."""

import json
import random
import string
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from shardline.config.load import load_config
from shardline.config.schema import Config
from shardline.data.batch import Batch
from shardline.data.samples import Prompt, Sample

SHAPES = {  # hidden size, MLP size, layers, heads, KV heads, vocabulary, tied embeddings
    "Qwen2.5-0.5B": (896, 4864, 24, 14, 2, 151936, True),
    "Qwen2.5-1.5B": (1536, 8960, 28, 12, 2, 151936, True),
    "Qwen2.5-7B": (3584, 18944, 28, 28, 4, 152064, False),
    "SmolLM2-135M": (576, 1536, 30, 9, 3, 49152, True),
    "small": (128, 512, 4, 4, 2, 2048, True),
}


def model_config(shape: str, **changes: Any) -> Qwen2Config:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    sizes = dict(zip([*names.split(), "vocab_size", "tie_word_embeddings"], SHAPES[shape], strict=True))
    return Qwen2Config(**sizes | {"eos_token_id": 0, "max_position_embeddings": 32768} | changes)


def parameters(shape: str) -> int:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(model_config(shape)).num_parameters()


def save_model(folder: Path, shape: str, **changes: Any) -> str:
    """Its tokenizer makes one token of each lower-case letter, digit and space."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(model_config(shape, **changes), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokens = ["<|endoftext|>", *string.ascii_lowercase, *string.digits, *" \n"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token=tokens[0]).save_pretrained(folder)
    return str(folder)


def save_prompts(path: Path, lengths: list[int]) -> str:
    letters = random.Random(0)
    rows = [{"prompt": "".join(letters.choices(string.ascii_lowercase, k=length))} for length in lengths]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def random_reward(**_: Any) -> float:
    return random.random()


def grpo_config(model: str, settings: dict[str, Any]) -> Config:
    """GRPO with a reference model, one update a step, and responses that run to their limit."""
    fixed = {
        "model.path": model,
        "algorithm.advantage": "grpo",
        "kl.placement": "loss",
        "rollout.ignore_eos": True,
        "rollout.samples_per_prompt": 2,
        "reward.workers": 1,
    }
    return load_config(None, [f"{key}={json.dumps(value)}" for key, value in (fixed | settings).items()])


def random_batch(groups: list[tuple[int, list[int]]], vocabulary: int, prefix: int = 0) -> Batch:
    """Each group is a prompt's length after the common prefix, and its responses' lengths."""
    generator = np.random.default_rng(0)

    def ids(count: int) -> Any:
        return generator.integers(0, vocabulary, count, dtype=np.int32)

    start, samples = ids(prefix), []
    for position, (length, responses) in enumerate(groups):
        prompt = Prompt(position, position, np.concatenate([start, ids(length)]))
        samples += [Sample(prompt, index, ids(count)) for index, count in enumerate(responses)]
    return Batch(samples)
