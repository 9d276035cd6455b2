"""gpt-oss reaches SGLang and vLLM through the reshard exactly as through their own loaders.

Neither engine can sample this model on a CPU, so the weights are compared in place of log-probs. Its
experts are stored transposed and interleaved, with biases that only one rank of an engine may add.
"""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline.config.resources import Resources
from shardline.errors import UserError
from support.engines import engine_config, needs_sglang, needs_vllm, on_engine_ranks, start
from support.families import save_small_model
from support.models import sharded

sweep = pytest.mark.sweep


def erase(model):
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)


def copy_weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def with_an_unused_attention_backend(config):
    """SGLang starts gpt-oss only on a backend that has attention sinks, so the plain one borrows a name."""
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    ATTENTION_BACKENDS["triton"] = ATTENTION_BACKENDS["torch_native"]
    return replace(config, rollout=replace(config.rollout, sglang={"attention_backend": "triton"}))


def compare_with_the_engines_loader(config):
    if config.rollout.engine == "sglang":
        config = with_an_unused_attention_backend(config)
    engine, _ = start(config)
    model = engine.backend.model
    actor = sharded("actor", config.model.path, config, engine.mesh, Resources())
    resharded = []
    for _ in range(2):  # the second update reuses the first one's plan
        erase(model)
        engine.update_weights(actor.shards())
        resharded.append(copy_weights(model))

    erase(model)
    with torch.no_grad():
        model.load_weights(load_file(Path(config.model.path) / "model.safetensors").items())
    expected = copy_weights(model)

    for part in ("sinks", "router", "w13_weight", "w2_weight"):
        assert any(part in name for name in expected), part
    for weights in resharded:
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)  # a NaN fails too


def bfloat16_config(folder, **rollout):
    path = save_small_model(folder, "gpt_oss")
    # From a float32 checkpoint, SGLang would keep digits of the experts' biases that the trainer rounds off.
    checkpoint = folder / "model.safetensors"
    rounded = {name: tensor.bfloat16() for name, tensor in load_file(checkpoint).items()}
    save_file(rounded, checkpoint, metadata={"format": "pt"})
    config = engine_config(path, **rollout)
    return replace(config, model=replace(config.model, dtype="bfloat16"))


@pytest.mark.parametrize(
    ("engine", "ranks", "expert_parallel"),
    [
        pytest.param("sglang", 2, 1, marks=needs_sglang),
        pytest.param("sglang", 1, 1, marks=[needs_sglang, sweep]),
        pytest.param("vllm", 2, 1, marks=needs_vllm),
        pytest.param("vllm", 2, 2, marks=[needs_vllm, sweep]),
        pytest.param("vllm", 1, 1, marks=[needs_vllm, sweep]),
    ],
)
def test_the_weights_are_equal_bit_for_bit(tmp_path, engine, ranks, expert_parallel):
    config = bfloat16_config(tmp_path, engine=engine, tensor_parallel=ranks, expert_parallel=expert_parallel)
    on_engine_ranks(engine, ranks, compare_with_the_engines_loader, config)


def be_refused_and_try_sglangs_loader(config):
    config = with_an_unused_attention_backend(config)
    with pytest.raises(UserError, match=r"experts of gpt_oss with rollout\.expert_parallel=2"):
        start(config)

    # If a new version of SGLang loads the checkpoint, the refusal can go.
    with mock.patch("shardline.engine.start.SGLANG_TYPES_WITHOUT_EXPERT_PARALLEL", ()):
        engine, _ = start(config)
    checkpoint = load_file(Path(config.model.path) / "model.safetensors")
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"\(4\) must match .* \(8\) .* dimension 0"):
        engine.backend.model.load_weights(checkpoint.items())


@sweep
@needs_sglang
def test_expert_parallelism_is_refused_because_sglangs_own_loader_fails(tmp_path):
    config = bfloat16_config(tmp_path, engine="sglang", tensor_parallel=2, expert_parallel=2)
    on_engine_ranks("sglang", 2, be_refused_and_try_sglangs_loader, config)
