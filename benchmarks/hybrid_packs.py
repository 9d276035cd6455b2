"""Times Qwen3.5's update in packs and one sequence at a time: 8 responses of 64 tokens to prompts of 256.

The model is random, with the widths of Qwen3.5-0.8B, four layers and a small vocabulary.
"""

import tempfile
import time
from dataclasses import replace
from statistics import median

import torch
from kit.synthetic import random_batch
from transformers import AutoConfig, AutoModelForCausalLM

from shardline.config.models import model_settings, model_specs
from shardline.config.resources import Resources
from shardline.config.schema import Config, ModelConfig
from shardline.model import base
from shardline.model.sharded import ShardedModel
from shardline.parallel.mesh import Mesh

SIZES = dict(hidden_size=1024, intermediate_size=3584, num_attention_heads=8, num_key_value_heads=2)
SIZES |= dict(linear_num_value_heads=16, num_hidden_layers=4, vocab_size=8192)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        hf_config = AutoConfig.for_model("qwen3_5_text", **SIZES)
        AutoModelForCausalLM.from_config(hf_config).save_pretrained(folder)
        config = Config(model=ModelConfig(folder))
        arguments = (
            model_specs(config)["actor"],
            model_settings(config),
            Mesh(config.parallel),
            Resources(max_tokens=1024),
        )
        packed = ShardedModel(*arguments)
        # The second model is built as if the probe had found that it cannot be packed.
        without_packing = replace(packed.base.capabilities, supports_packing=False, attention=None)
        base.probe_model = lambda *_: without_packing
        models = {"packs": packed, "one sequence at a time": ShardedModel(*arguments)}
    batch = random_batch([(256, [64] * 8)], SIZES["vocab_size"])
    seconds = {name: [] for name in models}
    norms = []
    for _ in range(3):
        for name, model in models.items():
            start = time.perf_counter()
            model.backward(batch, lambda _, output: output.log_probs.sum())
            norms.append(model.grad_norm())
            model.step(0.0, norms[-1])
            seconds[name].append(time.perf_counter() - start)
    torch.testing.assert_close(norms[0], norms[1], rtol=1e-3, atol=0)
    fast, slow = (median(times) for times in seconds.values())
    print(f"Packed: {fast:.2f} s. One sequence at a time: {slow:.2f} s. {slow / fast:.1f}x.")


if __name__ == "__main__":
    main()
