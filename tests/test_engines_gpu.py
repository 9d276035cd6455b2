"""What only a GPU shows: CUDA graphs, seeded sampling, CUDA IPC, and memory that sleeping really frees."""

import os
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from shardline.config.resources import Resources
from shardline.engine.interface import SamplingParams
from shardline.engine.serving.engine import check_memory_freed
from shardline.engine.sglang.engine import SglangEngine, server_arguments
from shardline.engine.sglang.memory_saver import install_memory_saver
from shardline.engine.start import engine_settings
from shardline.errors import UserError
from shardline.runtime.device import GPU
from support.engines import Group, engine_config, follows_updates, generate, shards_of, some_requests, start
from support.ranks import on_ranks

GB = 2**30
KERNEL_SIZES = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "initializer_range": 0.02}


def on_gpus(visible, config):
    del os.environ["CUDA_VISIBLE_DEVICES"]  # `on_ranks` hides the GPUs
    os.environ.update(visible)
    engine, model = start(config, Resources(engine_fraction=0.3))
    assert model.device.type == "cuda"
    ids = follows_updates(engine, model, bound=0.1, stale=0.2)  # the engine computes in bfloat16

    asleep, total = torch.cuda.mem_get_info()
    engine.update_weights(shards_of(model))
    assert asleep - torch.cuda.mem_get_info()[0] < 0.1 * total, "the KV cache must wake last"
    request = Group(some_requests()[0].prompt, (1,))
    first, again = (generate(engine, [request], SamplingParams(16))[0].ids.tolist() for _ in range(2))
    assert first == again
    awake = torch.cuda.mem_get_info()[0]
    engine.sleep()
    assert torch.cuda.mem_get_info()[0] - awake > 0.2 * total
    engine.close()
    return ids


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("engine", "process"), [("sglang", "same"), ("sglang", "child"), ("vllm", "same")])
def test_on_gpus_the_weights_return_after_a_sleep_that_frees_memory(tiny, engine, process, ranks):
    if torch.cuda.device_count() < ranks or not find_spec(engine):
        pytest.skip(f"needs {engine} and {ranks} GPUs")
    visible = {name: value for name, value in os.environ.items() if name == "CUDA_VISIBLE_DEVICES"}
    config = engine_config(tiny(**KERNEL_SIZES), engine=engine, sglang_process=process, tensor_parallel=ranks)
    results = on_ranks(ranks, on_gpus, visible, config)
    assert results[0] == results[-1]


def test_a_sleep_that_frees_nothing_names_the_way_out():
    check_memory_freed("SGLang", 40 * GB, 38 * GB, SglangEngine.sleep_advice)
    with pytest.raises(UserError, match=r"sglang_process=child.*release=false"):
        check_memory_freed("SGLang", 40 * GB, 2**20, SglangEngine.sleep_advice)


def test_the_engines_share_is_of_the_device_not_of_what_is_free(tiny):
    mesh = SimpleNamespace(device=torch.device("cuda", 0), device_kind=GPU)
    settings = engine_settings(engine_config(tiny()), mesh, Resources(engine_fraction=0.5))
    with mock.patch("shardline.engine.sglang.engine.capacity", return_value=80 * GB):
        arguments = server_arguments(settings, mesh.device, free_bytes=50 * GB)
    assert arguments["mem_fraction_static"] * 50 == pytest.approx(40)
    assert arguments["enable_memory_saver"] and arguments["dtype"] == "bfloat16"
    assert arguments["enable_fp32_lm_head"]
    assert not any(name.startswith("disable") for name in arguments)


def test_the_memory_saver_is_hooked_as_an_allocator_and_refuses_expandable_segments(monkeypatch):
    saver = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "torch_memory_saver", SimpleNamespace(torch_memory_saver=saver))
    install_memory_saver()
    assert saver.hook_mode == "torch"
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    with pytest.raises(UserError, match="PYTORCH_ALLOC_CONF"):
        install_memory_saver()
