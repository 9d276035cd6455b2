"""What is checked and written before SGLang or vLLM starts. Neither library is needed here."""

import json
import tempfile
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import AutoTokenizer

from shardline.config.load import from_dict
from shardline.engine.serving.model_folder import ModelFolder
from shardline.engine.serving.quantization import require_unquantized
from shardline.engine.start import with_chosen_engine
from shardline.errors import UserError
from support.engines import engine_config, installed, needs_sglang, needs_vllm
from support.families import save_small_model
from support.tiny import tiny_tokenizer

FP8_CONFIG = {"quantization_config": {"quant_method": "fp8"}}


def choose_engine(path, device="cuda", **rollout):
    return choose_engine_for(engine_config(path, **rollout), device)


def choose_engine_for(config, device="cuda"):
    mesh = SimpleNamespace(device=torch.device(device), is_rank0=True)
    with installed("sglang", "vllm"):
        return with_chosen_engine(config, mesh).rollout.engine


@pytest.mark.parametrize(
    ("engine", "name", "value"),
    [
        ("sglang", "quantization", "fp8"),
        ("sglang", "quantize_and_serve", True),
        ("sglang", "modelopt_quant", "fp8"),
        ("sglang", "modelopt_checkpoint_restore_path", "quantized"),
        ("sglang", "rl_quant_profile", "profile.pt"),
        ("sglang", "kt_weight_path", "experts"),
        ("sglang", "torchao_config", "int8wo"),
        ("sglang", "load_format", "flash_rl"),
        ("sglang", "load_format", "bitsandbytes"),
        ("sglang", "json_model_override_args", json.dumps(FP8_CONFIG)),
        ("vllm", "quantization", "fp8"),
        ("vllm", "quantization_config", {"linear": "fp8_per_tensor"}),
        ("vllm", "load_format", "gguf"),
        ("vllm", "hf_overrides", FP8_CONFIG),
        ("vllm", "hf_overrides", {"text_config": {"compression_config": {"format": "int-quantized"}}}),
    ],
)
def test_an_argument_that_quantizes_the_weights_is_refused_by_name(tiny, engine, name, value):
    with pytest.raises(UserError, match=rf"rollout\.{engine}\.{name}=.* would quantize"):
        choose_engine(tiny(), engine=engine, **{engine: {name: value}})


@pytest.mark.parametrize(
    ("engine", "arguments"),
    [
        ("sglang", {"kv_cache_dtype": "fp8_e4m3", "quantization_param_path": "kv_scales.json"}),
        ("sglang", {"quantization": "unquant", "json_model_override_args": '{"rope_theta": 5}'}),
        ("vllm", {"kv_cache_dtype": "fp8", "quantization": None}),
        ("vllm", {"hf_overrides": {"quantization_config": None, "hidden_act": "silu"}}),
    ],
)
def test_a_quantized_kv_cache_and_other_overrides_are_allowed(tiny, engine, arguments):
    assert choose_engine(tiny(), engine=engine, **{engine: arguments}) == engine


@pytest.mark.parametrize(
    ("engine", "name", "value", "others"),
    [
        ("sglang", "speculative_algorithm", "NGRAM", {}),
        ("sglang", "speculative_algorithm", "ngram", {"sglang_process": "child"}),
        ("sglang", "speculative_algorithm", "EAGLE3", {}),
        ("vllm", "speculative_config", {"method": "ngram", "num_speculative_tokens": 3}, {}),
        ("vllm", "spec_method", "ngram", {}),
        ("vllm", "spec_model", "a/draft-model", {}),
        ("vllm", "spec_tokens", 3, {}),
    ],
)
def test_an_engines_speculative_decoding_is_refused_by_name(tiny, engine, name, value, others):
    with pytest.raises(UserError, match=rf"rollout\.{engine}\.{name}=.* speculative decoding"):
        choose_engine(tiny(), engine=engine, **{engine: {name: value}}, **others)
    assert choose_engine(tiny(), engine=engine, **{engine: {name: None}}, **others) == engine


def test_speculative_decoding_is_refused_under_verls_keys_too(tiny):
    settings = {
        "actor_rollout_ref.model.path": tiny(),
        "actor_rollout_ref.rollout.name": "sglang",
        "actor_rollout_ref.rollout.engine_kwargs.sglang.speculative_algorithm": "NGRAM",
    }
    with pytest.raises(UserError, match=r"rollout\.sglang\.speculative_algorithm=NGRAM"):
        choose_engine_for(from_dict(settings))
    with pytest.raises(UserError, match="multi-token prediction"):
        from_dict({"actor_rollout_ref.model.mtp.enable_rollout": True})


@needs_sglang
@needs_vllm
def test_auto_skips_sglang_for_gpt_oss_with_expert_parallelism(tmp_path):
    path = save_small_model(tmp_path, "gpt_oss")
    for expert_parallel, expected in ((1, "sglang"), (2, "vllm")):
        config = engine_config(path, engine="auto", tensor_parallel=2, expert_parallel=expert_parallel)
        assert choose_engine_for(config) == expected


def test_the_arguments_of_an_engine_that_is_not_used_are_not_checked(tiny):
    assert choose_engine(tiny(), "cpu", engine="auto", sglang={"quantization": "fp8"}) == "torch"


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8])
def test_a_quantized_parameter_is_refused_by_name(dtype):
    model = nn.Linear(2, 2, dtype=torch.bfloat16)
    model.index_table = nn.Parameter(torch.zeros(2, dtype=torch.int32), requires_grad=False)
    require_unquantized("vLLM", model)
    with pytest.raises(UserError, match="quantized its weights with awq"):
        require_unquantized("vLLM", model, "awq")
    model.weight = nn.Parameter(model.weight.detach().to(dtype), requires_grad=False)
    with pytest.raises(UserError, match=f"vLLM stores weight as {dtype}"):
        require_unquantized("vLLM", model)


@pytest.fixture
def temp_dir(tmp_path, monkeypatch):
    """The folder for temporary files. The cache is beside it."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


def test_the_model_folder_is_named_after_its_files(temp_dir):
    first = ModelFolder({"hidden_size": 8})
    first.close()
    (first.path / "config.json").unlink()  # as when a cluster purges old files
    assert ModelFolder({"hidden_size": 8}).path == first.path
    assert json.loads((first.path / "config.json").read_text()) == {"hidden_size": 8}
    assert ModelFolder({"hidden_size": 16}).path != first.path

    with_tokenizer = ModelFolder({"hidden_size": 8}, tiny_tokenizer())
    assert with_tokenizer.path != first.path
    assert AutoTokenizer.from_pretrained(with_tokenizer.path).get_vocab() == tiny_tokenizer().get_vocab()
    assert not list(temp_dir.iterdir())


def test_without_a_writable_cache_the_model_folder_is_temporary(temp_dir, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file where the folder should be")
    folder = ModelFolder({"hidden_size": 8})
    assert (folder.path / "config.json").is_file()
    assert "XDG_CACHE_HOME" in caplog.text
    folder.close()
    assert not list(temp_dir.iterdir())
