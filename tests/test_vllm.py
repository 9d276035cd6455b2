"""What is particular to real vLLM. test_engines.py has what all engines share."""

import gc
import os
import subprocess
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from shardline.engine.fixed_requests import FixedRequests
from shardline.engine.interface import Request, SamplingParams
from shardline.errors import UserError
from support.engines import (
    Group,
    adding_an_fp8_parameter,
    check_all_ranks_stop_together,
    engine_config,
    follows_updates,
    gap,
    generate,
    lose_weights_on_sleep,
    needs_vllm,
    on_engine_ranks,
    shards_of,
    some_requests,
    start,
)
from support.runs import tiny_config, train
from support.survival import assert_same_run

pytestmark = [needs_vllm, pytest.mark.xdist_group("vllm")]


def family_follows_updates(config):
    engine, model = start(config)
    lose_weights_on_sleep(engine)
    ids = follows_updates(engine, model)
    engine.update_weights(shards_of(model))
    engine.sleep()  # with the cache still asleep
    engine.update_weights(shards_of(model))
    whole = engine.backend.weight_loader.layout.whole
    check_all_ranks_stop_together(engine)
    return ids, whole


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"num_key_value_heads": 1}),  # both ranks hold the one KV head
        ("mistral", {}),  # with a sliding window
        pytest.param("qwen2", {"vocab_size": 70}, marks=pytest.mark.sweep),  # tied, and padded unevenly
        *(
            pytest.param(name, {}, marks=pytest.mark.sweep)
            for name in ("qwen3", "gemma3_text", "gpt2", "mixtral")
        ),
    ],
)
def test_each_family_gets_its_slices_and_follows_updates_on_two_ranks(tiny, family, settings):
    config = engine_config(tiny(family, **settings), engine="vllm", tensor_parallel=2)
    first, second = on_engine_ranks("vllm", 2, family_follows_updates, config)
    assert first == second and not first[1]


def one_engine(config):
    engine, model = start(config)
    with pytest.raises(RuntimeError, match="Call update_weights"):
        generate(engine, some_requests(), SamplingParams(4))
    engine.update_weights(shards_of(model))

    computed, forward = [], engine.backend.model.forward

    def counting(input_ids, **options):
        computed.append(len(input_ids))
        return forward(input_ids=input_ids, **options)

    with mock.patch.object(engine.backend.model, "forward", counting):
        generate(engine, [Group(np.arange(3, 36, dtype=np.int32), tuple(range(8)))], SamplingParams(1))
    assert sum(computed) == 32 + 8, "the prompt's two full blocks once, and the rest for each response"

    (last,) = generate(engine, [Group(np.full(240, 5, np.int32), (1,))], SamplingParams(64))
    assert (len(last.ids), last.finish_reason) == (16, "length"), "the model's 256 positions cut it off"
    crowd = some_requests(prompts=6)
    assert gap(model, crowd, generate(engine, crowd, SamplingParams(60))) < 1e-4, (
        "too many for the cache at once"
    )
    cold = generate(engine, crowd, SamplingParams(4, temperature=0.005))
    assert gap(model, crowd, cold, 0.005) < 1e-2, "vLLM's front end would raise it to 0.01"

    plain, group = SamplingParams(8, top_k=5, top_p=0.9), crowd[0]
    mixed = [
        Request(key, group.prompt, 7, replace(plain, return_sampling_mask=bool(key))) for key in range(2)
    ]
    engine.run(feed := FixedRequests([*mixed, Request(2, group.prompt, 7, SamplingParams(8))]))
    whole, masked = feed.responses[0], feed.responses[1]
    assert whole.ids.tolist() == masked.ids.tolist() and (masked.log_probs > whole.log_probs).all()
    assert gap(model, [Group(group.prompt, (7,))], [whole]) < 1e-4

    shards = [shard for shard in shards_of(model) if shard.name != "model.layers.1.mlp.down_proj.weight"]
    with pytest.raises(UserError, match=r"did not fill vLLM's model\.layers\.1\.mlp\.down_proj\.weight\."):
        engine.update_weights(shards)


def test_shared_prompts_limits_and_mixed_requests(tiny):
    config = engine_config(tiny(), engine="vllm", vllm={"num_gpu_blocks_override": 18})
    on_engine_ranks("vllm", 1, one_engine, config)


def compile_key_and_batch_size(config, cache_home):
    from vllm.compilation.caching import compute_env_and_config_hashes
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    os.environ["XDG_CACHE_HOME"] = cache_home
    engine, _ = start(config)
    vllm_config = engine.backend.config
    default_tokens, _ = EngineArgs.get_batch_defaults(1)
    assert vllm_config.scheduler_config.max_num_batched_tokens == default_tokens[UsageContext.LLM_CLASS]
    engine.close()
    return compute_env_and_config_hashes(vllm_config)


def test_every_start_has_the_same_compile_cache_key_and_the_batch_size_of_vllms_own_class(tiny, tmp_path):
    config = engine_config(tiny(), engine="vllm")
    first = on_engine_ranks("vllm", 1, compile_key_and_batch_size, config, str(tmp_path))
    assert on_engine_ranks("vllm", 1, compile_key_and_batch_size, config, str(tmp_path)) == first


def start_with_an_empty_cache(config, cache):
    os.environ["VLLM_CACHE_ROOT"] = str(cache)
    with mock.patch("subprocess.run", wraps=subprocess.run) as run:
        start(config)
    return [str(call.args) for call in run.call_args_list]


def test_a_first_start_inspects_the_model_without_importing_vllm_in_another_process(tiny, tmp_path):
    config = engine_config(tiny("mistral"), engine="vllm")
    [commands] = on_engine_ranks("vllm", 1, start_with_an_empty_cache, config, tmp_path)
    assert list(tmp_path.glob("modelinfos/*Mistral*"))
    assert not any("vllm" in command for command in commands)


def collect_a_model_after_close(config):
    model = torch.nn.Linear(1, 1)
    model.cycle = [model]  # the trainer's models have reference cycles too
    reference = weakref.ref(model)
    engine, _ = start(config)
    engine.close()
    del model
    gc.collect()
    assert reference() is None


def test_the_trainers_models_can_be_freed_after_the_run(tiny):
    on_engine_ranks("vllm", 1, collect_a_model_after_close, engine_config(tiny(), engine="vllm"))


def start_with_an_fp8_parameter(config):
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    with adding_an_fp8_parameter(DummyModelLoader), pytest.raises(UserError, match="vLLM stores packed as"):
        start(config)


def test_a_model_that_turns_out_to_be_quantized_is_refused(tiny):
    on_engine_ranks("vllm", 1, start_with_an_fp8_parameter, engine_config(tiny(), engine="vllm"))


def refusals(dense, latent):
    def refused(message, path=dense, **rollout):
        with pytest.raises(UserError, match=message):
            start(engine_config(path, engine="vllm", **rollout))

    refused(r"tensor_parallel=3 does not fit .* 4 heads .* These sizes do: 1\.", tensor_parallel=3)
    refused("use rollout.tensor_parallel", vllm={"tensor_parallel_size": 2})
    refused(r"rollout\.vllm.*no_such_option", vllm={"no_such_option": 1})
    with mock.patch("shardline.config.engines.version", return_value="0.11.0"):
        refused(r"only at version 0\.35\.0, and 0\.11\.0 is installed")
    refused("no latent or sparse attention", latent)


def too_small(config):
    with pytest.raises(UserError, match=r"(?s)KV cache.*Raise rollout\.memory_fraction"):
        start(config)


def test_what_cannot_work_is_refused_by_name(tiny):
    on_engine_ranks("vllm", 1, refusals, tiny(), tiny("deepseek_v3"))
    config = engine_config(tiny(), engine="vllm", vllm={"num_gpu_blocks_override": 4})
    on_engine_ranks("vllm", 1, too_small, config)


def train_until(config, steps):
    train(replace(config, train=replace(config.train, steps=steps)))


@pytest.mark.sweep
def test_a_run_with_carry_over_that_is_resumed_on_another_layout_is_the_same(tiny, tmp_path):
    keys = {"rollout.engine": "vllm", "rollout.carry_over": 0.5, "rollout.max_new_tokens": 40}
    keys |= {"algorithm.advantage": "grpo", "output.save_every": 1}
    one, two = (tiny_config(tiny(), tmp_path / name, keys) for name in "12")
    on_engine_ranks("vllm", 1, train_until, one, 3)
    on_engine_ranks("vllm", 2, train_until, replace(two, rollout=replace(two.rollout, tensor_parallel=2)), 2)
    on_engine_ranks("vllm", 1, train_until, two, 3)
    assert_same_run(one.output.dir, two.output.dir, 1e-4)
