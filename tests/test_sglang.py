"""What is particular to real SGLang inside the ranks. test_engines.py has what all engines share."""

import os
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from shardline.engine.interface import SamplingParams
from shardline.engine.serving.text_model import supports_model
from shardline.engine.start import with_chosen_engine
from shardline.errors import UserError
from shardline.parallel.shards import Shard
from support.engines import (
    Group,
    adding_an_fp8_parameter,
    check_all_ranks_stop_together,
    engine_config,
    follows_updates,
    generate,
    installed,
    lose_weights_on_sleep,
    needs_sglang,
    on_sglang_ranks,
    shards_of,
    some_requests,
    start,
)
from support.families import save_small_model
from support.runs import tiny_config, train
from support.sweeps import in_sweep

pytestmark = needs_sglang
DEEPSEEK = {
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}  # as in the published model
OLMO_ROPE = {
    "full_attention": {
        "rope_type": "yarn",
        "rope_theta": 50.0,
        "factor": 4.0,
        "original_max_position_embeddings": 32,
    },
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}


def family_follows_updates(config):
    engine, model = start(config)
    lose_weights_on_sleep(engine)
    ids = follows_updates(engine, model)
    layout = engine.backend.weight_loader.layout
    if model.config.model_type != "deepseek_v3":
        assert not layout.whole, "a known layout gets slices"
        local_names = {shard.name for shard in engine.served_model.to_checkpoint_format(shards_of(model))}
        remote_bytes = sum(
            target.tensor.nbytes for target in layout.targets if target.name not in local_names
        )
        assert (
            engine.update_weights(shards_of(model))
            == remote_bytes
            < sum(weight.nbytes for weight in model.parameters())
        )
    engine.update_weights(shards_of(model))
    check_all_ranks_stop_together(engine)
    return ids


@pytest.mark.parametrize(
    ("family", "settings", "rollout"),
    [
        ("llama", {"num_key_value_heads": 1}, {}),  # both ranks hold the one KV head
        pytest.param("qwen2", {"vocab_size": 70}, {}, marks=pytest.mark.sweep),  # tied, and padded unevenly
        ("qwen3", {}, {"sglang": {"disable_overlap_schedule": False}}),  # the loop that a GPU runs
        pytest.param("mistral", {"sliding_window": None}, {}, marks=pytest.mark.sweep),
        pytest.param("gemma3_text", {}, {}, marks=pytest.mark.sweep),
        pytest.param("gpt2", {}, {}, marks=pytest.mark.sweep),
        pytest.param("mixtral", {}, {}, marks=pytest.mark.sweep),
        pytest.param("qwen3_moe", {}, {"expert_parallel": 2}, marks=pytest.mark.sweep),
        ("deepseek_v3", DEEPSEEK, {"expert_parallel": 2}),
    ],
)
def test_each_family_follows_updates_on_two_ranks(tiny, family, settings, rollout):
    config = engine_config(tiny(family, **settings), tensor_parallel=2, **rollout)
    first, second = on_sglang_ranks(2, family_follows_updates, config)
    assert first == second


def one_engine(config):
    os.environ["SGLANG_RETURN_ORIGINAL_LOGPROB"] = "1"
    engine, model = start(config)
    with pytest.raises(RuntimeError, match="Call update_weights"):
        generate(engine, some_requests(), SamplingParams(4))
    engine.update_weights(shards_of(model))

    prefilled, forward = [], engine.backend.model.forward

    def counting(input_ids, positions, batch, **options):
        prefilled.append(len(input_ids) * batch.forward_mode.is_extend())
        return forward(input_ids, positions, batch, **options)

    with mock.patch.object(engine.backend.model, "forward", counting):
        generate(engine, [Group(np.arange(3, 43, dtype=np.int32), tuple(range(8)))], SamplingParams(2))
    assert 40 <= sum(prefilled) <= 40 + 8, "the prompt once, and its last token for each response"

    follows_updates(engine, model)  # it never sleeps, so only the weight update can empty the prefix cache
    (last,) = generate(engine, [Group(np.full(240, 5, np.int32), (1,))], SamplingParams(64))
    assert (len(last.ids), last.finish_reason) == (16, "length"), "the model's 256 positions cut it off"
    with pytest.raises(UserError, match="SGLang refused a request"):
        generate(engine, [Group(np.full(254, 5, np.int32), (1,))], SamplingParams(4))

    shards, loader = shards_of(model), engine.backend.weight_loader
    with pytest.raises(
        UserError, match=r"did not fill SGLang's model\.layers\.1\.self_attn\.qkv_proj\.weight\."
    ):
        loader.load([shard for shard in shards if shard.name != "model.layers.1.self_attn.k_proj.weight"])
    with pytest.raises(UserError, match=r"no place for the actor's model\.extra\.weight\."):
        loader.load([*shards, Shard("model.extra.weight", (2,), (0,), torch.ones(2))])


def test_shared_prompts_limits_and_unfilled_weights(tiny):
    config = engine_config(tiny(), release=False, sglang={"max_total_tokens": 340})
    on_sglang_ranks(1, one_engine, config)


def unknown_layout_across_nodes(config):
    os.environ.update(LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
    engine, model = start(config)
    lose_weights_on_sleep(engine)
    load = engine.backend.model.load_weights
    engine.backend.model.load_weights = lambda weights: load(pair for pair in weights if pair[1].any())
    follows_updates(engine, model)
    assert not engine.backend.weight_loader.layout.targets


def test_a_loader_that_reads_values_gets_whole_tensors_in_an_engine_that_spans_nodes(tiny):
    on_sglang_ranks(2, unknown_layout_across_nodes, engine_config(tiny("qwen3_moe"), tensor_parallel=2))


def refusals(dense, windowed):
    def refused(message, path=dense, **rollout):
        with pytest.raises(UserError, match=message):
            start(engine_config(path, **rollout))

    refused(r"tensor_parallel=3 does not fit .* 4 heads .* These sizes do: 1\.", tensor_parallel=3)
    refused(r"expert_parallel=2 must divide the number of experts in a layer \(1\)", expert_parallel=2)
    refused("ignores this model's sliding window of 4", windowed)
    refused("use rollout.tensor_parallel", sglang={"tp_size": 2})
    refused("no_such_option", sglang={"no_such_option": 1})
    refused("needs rollout.engine=sglang", engine="auto", tensor_parallel=2)
    with mock.patch("shardline.engine.sglang.in_process.version", return_value="1.1.0"):
        refused(r"1\.1\.0 is installed.*sglang_process=child")
    for lacking in ("sglang", "sglang_plain_cpu"):
        with mock.patch("shardline.config.engines.find_spec", lacking.__ne__):
            refused("tools/sglang-cpu/setup.sh")
    refused(r"\(100 tokens\) is too small for a sequence of 80", sglang={"max_total_tokens": 100})


def test_what_cannot_work_is_refused_by_name(tiny):
    on_sglang_ranks(1, refusals, tiny(), tiny("mistral"))


def start_twice(config):
    start(config)[0].close()
    with pytest.raises(UserError, match=r"only once in a process.*sglang_process=child"):
        start(config)
    auto = replace(config, rollout=replace(config.rollout, engine="auto"))
    with installed("sglang"):
        gpu_mesh = SimpleNamespace(device=torch.device("cuda"), is_rank0=True)
        assert with_chosen_engine(auto, gpu_mesh).rollout.engine == "torch"


def test_a_second_run_in_one_process_is_told_how_to_get_sglang(tiny):
    on_sglang_ranks(1, start_twice, engine_config(tiny()))


def start_with_an_fp8_parameter(config):
    from sglang.srt.model_loader.loader import DummyModelLoader

    with adding_an_fp8_parameter(DummyModelLoader), pytest.raises(UserError, match="SGLang stores packed as"):
        start(config)


def test_a_model_that_turns_out_to_be_quantized_is_refused(tiny):
    on_sglang_ranks(1, start_with_an_fp8_parameter, engine_config(tiny()))


def gap_of_a_run(config):
    return train(config).metrics["training/rollout_logprob_gap/max"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_5", {"head_dim": 64}),  # with its tower
        in_sweep(
            "olmo3", {"head_dim": 16, "hidden_size": 64, "sliding_window": 64, "rope_parameters": OLMO_ROPE}
        ),
    ],
)
def test_sglang_is_shown_a_config_that_it_reads_rightly(tmp_path, kind, settings):
    path = save_small_model(tmp_path / "model", kind, **settings)
    keys = {"rollout.engine": "sglang", "rollout.max_sequences": 8, "train.steps": 2, "actor.lora.rank": 4}
    assert on_sglang_ranks(1, gap_of_a_run, tiny_config(path, tmp_path, keys))[0] < 1e-3


def test_a_model_that_sglang_lacks_is_told_apart(tiny):
    assert supports_model("sglang", tiny()) and not supports_model(
        "sglang", tiny("ctrl", dff=16, head_dim=..., num_key_value_heads=...)
    )
