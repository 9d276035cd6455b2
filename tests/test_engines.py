"""One set of tests for all three engines, each of them real, against plain transformers."""

import json
import logging
import random
import shutil
import signal
from contextlib import ExitStack
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from shardline.engine.interface import SamplingParams
from shardline.engine.start import start_engine
from support.agents import FORGETTING, save_agent_model
from support.engine_contract import check_pause_across_ranks, check_requests
from support.engines import (
    engine_config,
    follows_updates,
    generate,
    lose_weights_on_sleep,
    needs_sglang,
    needs_vllm,
    on_engine_ranks,
    shards_of,
    some_requests,
    start,
)
from support.episode_runs import GAME, MASK, ONE_UPDATE, step_against_plain
from support.runs import tiny_config
from support.steps import start_run, take_step

ENGINES = ["torch", pytest.param("sglang", marks=needs_sglang), pytest.param("vllm", marks=needs_vllm)]
GRPO = {"algorithm.advantage": "grpo", "kl.coef": 0, "actor.lr": 1e-2, "rollout.temperature": 0.6}
FSDP_LAYOUTS = [{}, {"parallel.shard": 2}, {"parallel.sequence": 2}]  # full, hybrid, Ulysses
SPLIT_LAYOUTS = {"qwen2": {"parallel.tensor": 2, "parallel.pipeline": 2}, "qwen3_moe": {"parallel.expert": 2}}
sweep = pytest.mark.sweep


def process_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return handlers, generators, torch.get_num_threads(), torch.is_grad_enabled(), list(logging.root.handlers)


def serves_requests(config):
    torch.set_num_threads(2)
    before = process_state()
    engine, model = start(config)
    engine.update_weights(shards_of(model))
    generate(engine, some_requests(), SamplingParams(4))
    assert process_state() == before
    assert not psutil.Process().children()
    torch.set_num_threads(1)
    check_requests(engine, model)
    check_pause_across_ranks(engine)
    follows_updates(engine, model)  # without a release, so only the refresh can empty the prefix cache


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_requests_pauses_and_updates_leave_the_process_as_it_was(tiny, tmp_path, engine):
    path = shutil.copytree(tiny(), tmp_path / "model")
    leaks = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.3, "eos_token_id": [2, 3, 4, 5]}
    (path / "generation_config.json").write_text(json.dumps(leaks))
    own = {"sglang": {"disable_overlap_schedule": False}} if engine == "sglang" else {}  # as on a GPU
    config = engine_config(str(path), engine=engine, release=False, stop=("ab",), max_new_tokens=150, **own)
    on_engine_ranks(engine, 2, serves_requests, config)


def each_run(configs, run):
    """A process can start SGLang or vLLM only once, so the runs share the first one's engine."""
    engines = []

    def shared_engine(config, *args):
        if config.rollout.engine == "torch":
            return start_engine(config, *args)
        if not engines:
            engines.append(start_engine(config, *args))
            lose_weights_on_sleep(engines[0])
        return engines[0]

    with mock.patch("shardline.lifecycle.startup.start_engine", shared_engine):
        return [run(config) for config in configs]


def gaps_over_three_updates(config):
    gaps = []
    with ExitStack() as stack:
        run = start_run(config, stack)
        for _ in range(1, 5):
            batch, _ = take_step(run)
            gaps.append((batch.sampler_log_probs - batch.old_log_probs).abs().max().item())
        drift = (run.actor.sharded.forward(batch).log_probs - batch.old_log_probs).abs().max().item()
    assert all(gap < 1e-4 for gap in gaps), (config.parallel, gaps)
    assert drift > 1e-2, "an update is too small to show a stale engine"
    return max(gaps)


@pytest.mark.parametrize(
    ("engine", "family", "split", "experts"),
    [
        ("torch", "qwen2", 1, 1),
        ("torch", "qwen3_moe", 1, 1),
        pytest.param("sglang", "qwen2", 2, 1, marks=needs_sglang),
        pytest.param("sglang", "qwen3_moe", 2, 2, marks=[needs_sglang, sweep]),
        pytest.param("vllm", "qwen2", 1, 1, marks=needs_vllm),
        pytest.param("vllm", "qwen2", 2, 1, marks=[needs_vllm, sweep]),
        pytest.param("vllm", "qwen3_moe", 1, 1, marks=[needs_vllm, sweep]),
        pytest.param("vllm", "qwen3_moe", 2, 1, marks=[needs_vllm, sweep]),
        pytest.param("vllm", "qwen3_moe", 2, 2, marks=needs_vllm),
    ],
)
def test_after_large_updates_the_engine_samples_from_the_actor(
    tiny, tmp_path, engine, family, split, experts
):
    keys = GRPO | {"rollout.engine": engine, "rollout.bucket_mb": 0.01}
    keys |= {"rollout.tensor_parallel": split, "rollout.expert_parallel": experts}
    configs = [
        tiny_config(tiny(family), tmp_path / str(number), keys | own)
        for number, own in enumerate([{}, {"actor.lora.rank": 4}])
    ]
    print("largest gaps:", on_engine_ranks(engine, 2, each_run, configs, gaps_over_three_updates)[0])


@sweep
@pytest.mark.parametrize("split", [1, 2])
@pytest.mark.parametrize("family", SPLIT_LAYOUTS)
@pytest.mark.parametrize("engine", ENGINES[1:])
def test_every_training_layout_feeds_the_engine(tiny, tmp_path, engine, family, split):
    keys = GRPO | {"rollout.engine": engine, "rollout.tensor_parallel": split, "rollout.bucket_mb": 0.01}
    configs = [
        tiny_config(tiny(family), tmp_path / str(number), keys | layout)
        for number, layout in enumerate([*FSDP_LAYOUTS, SPLIT_LAYOUTS[family]])
    ]
    print("largest gaps:", on_engine_ranks(engine, 4, each_run, configs, gaps_over_three_updates)[0])


def two_steps_without_learning(config):
    responses = []
    with ExitStack() as stack:
        run = start_run(config, stack)
        for _ in (1, 2):
            batch, metrics = take_step(run)
            torch.testing.assert_close(batch.sampler_log_probs, batch.old_log_probs, rtol=0, atol=1e-4)
            assert metrics["training/rollout_logprob_gap/max"] < 1e-4 and abs(metrics["actor/ref_kl"]) < 1e-4
            if not config.algorithm.sampling_mask:
                torch.testing.assert_close(batch.sampler_log_probs, batch.ref_log_probs, rtol=0, atol=1e-4)
            responses += [tuple(sample.ids) for sample in batch.samples]
    assert len(set(responses)) == 16


@pytest.mark.parametrize("engine", ENGINES)
def test_engine_actor_and_reference_share_one_distribution_and_all_responses_differ(tiny, tmp_path, engine):
    (tmp_path / "one.txt").write_text("a cat\n")
    common = GRPO | {
        "data.train": str(tmp_path / "one.txt"),
        "actor.lr": 0,
        "kl.coef": 0.1,
        "algorithm.importance": "token",
        "train.prompts_per_step": 1,
        "train.prompts_per_update": 1,
        "rollout.engine": engine,
        "rollout.samples_per_prompt": 8,
        "rollout.max_new_tokens": 16,
        "rollout.ignore_eos": True,
    }
    samplings = [{"rollout.top_p": 0.5}, {"rollout.temperature": 1.5, "rollout.top_k": 3}, MASK]
    configs = [
        tiny_config(tiny(), tmp_path / str(number), common | own) for number, own in enumerate(samplings)
    ]
    on_engine_ranks(engine, 2, each_run, configs, two_steps_without_learning)


@pytest.mark.parametrize("engine", ENGINES)
def test_episodes_with_carry_over_agree_with_plain_transformers_in_every_turn(tmp_path, engine):
    path = save_agent_model(tmp_path / "model", FORGETTING, ["</s>", "</think>"])
    keys = GAME | ONE_UPDATE | {"rollout.engine": engine, "rollout.carry_over": 0.5}
    keys["rollout.tensor_parallel"] = 1 if engine == "torch" else 2
    batch, _ = on_engine_ranks(engine, 2, step_against_plain, tiny_config(path, tmp_path, keys))[0]
    assert any(sample.forks for sample in batch.samples)
