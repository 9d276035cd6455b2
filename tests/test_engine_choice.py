"""Which engine samples: under auto, after a resume, and when a verl command asks for vLLM."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from shardline.checkpoint.changes import read_run_history
from shardline.config.load import load_config, to_yaml
from shardline.config.resources import Resources
from shardline.engine.start import engine_settings, start_engine, with_chosen_engine
from shardline.engine.vllm.engine import engine_arguments
from shardline.errors import UserError
from shardline.runtime.device import GPU
from support.engines import engine_config, installed, needs_sglang
from support.runs import tiny_config, train_on

ASKS = "actor_rollout_ref.rollout.name=vllm"
GB = 2**30
GPU_MESH = SimpleNamespace(device=torch.device("cuda", 0), device_kind=GPU, is_rank0=True)


def chosen(tiny, device, libraries, previous_engine=None, supporting=("sglang", "vllm")):
    mesh = SimpleNamespace(device=torch.device(device), is_rank0=True)
    with (
        installed(*libraries),
        mock.patch("shardline.engine.start.supports_model", lambda name, _: name in supporting),
    ):
        return with_chosen_engine(engine_config(tiny(), engine="auto"), mesh, previous_engine).rollout.engine


def test_auto_takes_sglang_then_vllm_then_torch_and_on_a_cpu_torch(tiny, caplog):
    assert chosen(tiny, "cuda", ["sglang", "vllm"]) == "sglang"
    assert chosen(tiny, "cuda", ["vllm"]) == "vllm"
    assert chosen(tiny, "cuda", ["sglang", "vllm"], supporting=["vllm"]) == "vllm"
    assert chosen(tiny, "cpu", ["sglang", "vllm"]) == "torch"
    assert not caplog.messages
    assert chosen(tiny, "cuda", []) == "torch"
    assert "pip install sglang==" in caplog.text and "pip install vllm==" in caplog.text


def test_a_resumed_run_keeps_its_engine_while_it_can(tiny, caplog):
    for engine in ("sglang", "vllm", "torch"):
        assert chosen(tiny, "cuda", ["sglang", "vllm"], engine) == engine
    assert not caplog.messages
    assert chosen(tiny, "cuda", ["vllm"], "auto") == "torch", "its release had no vLLM"
    assert chosen(tiny, "cuda", ["sglang"], "vllm") == "sglang"
    assert "goes on with the sglang engine, which draws other samples: vLLM is not installed" in caplog.text


def float32_config(path, **rollout):
    config = engine_config(path, **rollout)
    return replace(config, model=replace(config.model, dtype="float32"))


def test_auto_skips_an_engine_whose_gpu_kernels_lack_float32(tiny, tmp_path, caplog):
    def choose(path, **rollout):
        with (
            installed("sglang", "vllm"),
            mock.patch("shardline.engine.start.supports_model", return_value=True),
        ):
            return with_chosen_engine(float32_config(path, engine="auto", **rollout), GPU_MESH).rollout.engine

    assert choose(tiny()) == "vllm"
    assert choose(tiny(), sglang={"attention_backend": "fa3"}) == "vllm"
    assert choose(tiny(), sglang={"decode_attention_backend": "triton"}) == "vllm"
    assert choose(tiny(), sglang={"attention_backend": "triton"}) == "sglang"
    assert choose(tiny("deepseek_v3")) == "torch"
    assert "latent attention do not support model.dtype=float32" in caplog.text
    AutoConfig.for_model("qwen3_next").save_pretrained(tmp_path)
    assert choose(str(tmp_path)) == "torch"


@needs_sglang
def test_sglang_in_float32_on_a_gpu_is_refused_before_it_starts(tiny):
    with installed("sglang"), pytest.raises(UserError, match=r"model\.dtype=float32.*rollout\.engine=torch"):
        start_engine(float32_config(tiny()), GPU_MESH, None, Resources())


def test_a_checkpoint_names_the_engine_that_auto_chose(tiny, tmp_path):
    config = tiny_config(tiny(), tmp_path, {"rollout.engine": "auto", "train.steps": 1})
    assert read_run_history(tmp_path / "none")[1] is None
    train_on(1, config)
    assert read_run_history(tmp_path / config.output.dir)[1] == "torch"


def test_a_verl_command_gets_vllm_and_its_arguments_where_it_is_installed(caplog):
    words = [ASKS, "+actor_rollout_ref.rollout.engine_kwargs.vllm.block_size=32"]
    with installed("sglang", "vllm"):
        rollout = load_config(None, words).rollout
    assert (rollout.engine, rollout.vllm, caplog.messages) == ("vllm", {"block_size": 32}, [])
    with installed("sglang"):
        assert load_config(None, words).rollout == replace(rollout, engine="sglang", vllm={})
        assert load_config(None, [ASKS, "rollout.engine=vllm"]).rollout.engine == "vllm", "refused later"


@pytest.mark.parametrize(
    ("words", "version", "reason"),
    [
        ("", "0.11.0", "0.11.0 is installed"),
        ("algorithm.routing_replay=true", None, "routing_replay"),
        ("rollout.tensor_parallel=4 rollout.expert_parallel=2", None, "expert_parallel"),
        ("rollout.sglang.page_size=4", None, "settings for SGLang"),
    ],
)
def test_a_verl_command_that_vllm_cannot_serve_still_runs_on_sglang(caplog, words, version, reason):
    with installed("sglang", "vllm", vllm_version=version):
        assert load_config(None, [ASKS, *words.split()]).rollout.engine == "sglang"
    assert reason in caplog.text


def test_a_verl_run_that_began_on_sglang_stays_there(tmp_path):
    words = [ASKS, f"output.dir={tmp_path}"]
    with installed("sglang"):
        (tmp_path / "config.yaml").write_text(to_yaml(load_config(None, words)))
    with installed("sglang", "vllm"):
        assert load_config(None, words).rollout.engine == "vllm", "there is nothing to resume"
        (tmp_path / "checkpoints/step-000001").mkdir(parents=True)
        assert load_config(None, words).rollout.engine == "sglang"
        assert load_config(None, [*words, "rollout.engine=vllm"]).rollout.engine == "vllm"


def test_what_vllm_cannot_do_is_refused_by_name():
    with pytest.raises(UserError, match=r"engine=vllm cannot run this: algorithm\.routing_replay"):
        load_config(None, ["rollout.engine=vllm", "algorithm.routing_replay=true"])


@pytest.mark.parametrize(("free", "taken"), [(60, 40), (20, 19)])
def test_on_a_gpu_vllm_takes_the_planned_share_or_what_is_free(tiny, free, taken):
    settings = engine_settings(engine_config(tiny(), engine="vllm"), GPU_MESH, Resources(engine_fraction=0.5))
    with (
        mock.patch("shardline.engine.vllm.engine.capacity", return_value=80 * GB),
        mock.patch("torch.cuda.mem_get_info", return_value=(0, 80 * GB)),
    ):
        arguments = engine_arguments(settings, GPU_MESH.device, free * GB)
    assert arguments["gpu_memory_utilization"] * 80 == pytest.approx(taken)
    assert arguments["enable_sleep_mode"] and "enforce_eager" not in arguments
