"""Starts the torch engine beside a plain transformers model that has the same weights."""

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardline.config.resources import Resources
from shardline.config.schema import Config, ModelConfig, ParallelConfig, RolloutConfig
from shardline.engine.builtin.engine import TorchEngine
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local_shards
from support.engines import Group

PREFIX = [1, 9, 8, 7, 6, 5, 4, 3, 9]
PROMPTS = [[*PREFIX, 5, 2, 6], PREFIX, [*PREFIX, *range(10, 35)], [4], [*PREFIX, 5, 2, 6], [3, 3]]


def requests_for(prompts=PROMPTS, samples=(3, 1, 4, 2, 3, 1)):
    return [
        Group(np.array(prompt, dtype=np.int32), tuple(2**63 - 1 - 100 * row - i for i in range(count)))
        for row, (prompt, count) in enumerate(zip(prompts, samples, strict=True))
    ]


def shards_of(model):
    stored = model.state_dict()
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in stored]
    return local_shards([*model.named_parameters(), *buffers])


def start(path, dtype="float32", resources=None, burst=1, fused="auto", **rollout):
    plain = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").eval()
    config = Config(model=ModelConfig(path, dtype, fused), rollout=RolloutConfig(**rollout))
    tokenizer = AutoTokenizer.from_pretrained(path)
    engine = TorchEngine(config, Mesh(ParallelConfig()), tokenizer, resources or Resources())
    engine.burst = burst
    engine.update_weights(shards_of(plain))
    return engine, plain
