"""The memory plan against measured tensors, and the choices that it makes."""

import re
from dataclasses import replace

import psutil
import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

from shardline.config.checks import check_layout
from shardline.config.episode_memory import EPISODE_BYTES, PROCESS_BYTES, TOKEN_BYTES
from shardline.config.load import load_config
from shardline.config.resources import Resources
from shardline.errors import UserError
from shardline.model.probe.capabilities import probe_model
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local
from shardline.plan.anatomy import model_sizes
from shardline.plan.estimate import MemoryEstimate, peak
from shardline.plan.fitting import choose
from shardline.plan.planner import GB, describe_plan, plan_resources
from shardline.runtime import device
from shardline.weights.building import model_config
from support.big import SHAPES, save_big_config
from support.models import sharded
from support.plan_check import full_length_batch, planned_and_measured, worst_of_ranks
from support.ranks import on_ranks
from support.sweeps import in_sweep, sample_then_rest

RECIPES = {"dapo_32b": 32, "llama_70b": 64, "qwen3_30b_a3b": 32, "deepseek_v3_671b": 512}
RECIPES |= {"lora_7b": 1, "lora_24gb": 1, "gpt_oss_20b": 8, "qwen3_5_2b": 1}
# Large enough that weights, activations and logits all count.
SMALL = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 8,
    "head_dim": 16,
}


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    return {name: save_big_config(tmp_path_factory.mktemp(name), name) for name in SHAPES}


def config_of(path, overrides="", recipe=None):
    return load_config(recipe and f"{recipe}.yaml", [f"model.path={path}", *overrides.split()])


def measure_each(cases):
    return [planned_and_measured(*case) for case in cases]


@pytest.mark.slow
@sample_then_rest(4)
def test_within_15_percent_of_live_tensors(tiny, part):
    llama, tied = tiny("llama", **SMALL), tiny("qwen2", **SMALL | {"vocab_size": 8192})
    moe = tiny("qwen3_moe", **SMALL, num_experts=8, moe_intermediate_size=96)
    cases = [
        (llama, "parallel.sequence=2 memory.recompute=true"),
        (llama, "parallel.tensor=2"),
        (tied, "parallel.pipeline=2"),
        (moe, "parallel.expert=2"),
        (tied, "memory.keep_gathered=true"),
        *((path, "") for path in (llama, tied, moe)),
        *((path, "parallel.tensor=2") for path in (tied, moe)),
    ][part]
    for case, results in zip(cases, zip(*on_ranks(2, measure_each, cases), strict=True), strict=True):
        ratios = worst_of_ranks(results)
        assert all(0.85 < ratio < 1.15 for ratio in ratios.values()), (case, ratios)


def bytes_after_an_update(cases):
    sizes = []
    for path, overrides in cases:
        config = config_of(path, overrides)
        actor = sharded("actor", path, config, Mesh(config.parallel), Resources())
        actor.backward(full_length_batch(1, 64), lambda _, output: output.log_probs.sum())
        actor.step(1e-3, actor.grad_norm())
        moments = [
            tensor for state in actor.optimizer.state.values() for tensor in state.values() if tensor.ndim
        ]
        # Storages, since a slice that kept the whole tensor alive would save nothing.
        groups = actor.module.parameters(), moments
        sizes.append([sum(local(tensor).untyped_storage().nbytes() for tensor in group) for group in groups])
    return sizes


@sample_then_rest(3)
def test_parameters_and_optimizer_state_shrink_as_the_layout_promises(tiny, part):
    dense, moe = tiny(), tiny("qwen3_moe")
    promises = [
        (dense, "parallel.shard=2", 2),
        (dense, "parallel.tensor=2 parallel.pipeline=2", 4),
        (moe, "parallel.expert=2", 4),
        (dense, "parallel.shard=1", 1),
        (dense, "parallel.sequence=2", 4),
        (dense, "parallel.tensor=2 parallel.shard=1", 2),
        (dense, "parallel.pipeline=2 parallel.shard=1", 2),
        (dense, "parallel.tensor=2", 4),
        (moe, "parallel.expert=2 parallel.shard=2", 2),
    ][part]
    whole = {path: 4 * model_sizes(config_of(path))["actor"].parameters for path in (dense, moe)}
    for sizes in on_ranks(4, bytes_after_an_update, [promise[:2] for promise in promises]):
        for (path, layout, factor), (weights, moments) in zip(promises, sizes, strict=True):
            assert whole[path] / weights == pytest.approx(factor, rel=0.02), layout  # norms are not split
            assert moments == 2 * weights


def build_one_rank(config, rank, ranks):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    actor = sharded("actor", config.model.path, config, Mesh(config.parallel), Resources(), weights=False)
    return sum(local(weight).nbytes for weight in actor.module.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "rank"), [in_sweep("dapo_32b", 5), ("deepseek_v3_671b", 511)])
def test_one_rank_of_a_large_recipe_builds_what_the_plan_says(big, recipe, rank):
    config, ranks = config_of(big[recipe], recipe=recipe), RECIPES[recipe]
    [built] = on_ranks(1, build_one_rank, config, rank, ranks)
    stage = rank * config.parallel.pipeline // ranks
    planned = MemoryEstimate(config, model_sizes(config), ranks, 80 * GB, device.GPU).stages[stage]["actor"]
    assert built == pytest.approx(planned.weight_bytes, rel=0.001)


@pytest.mark.parametrize("recipe", RECIPES)
def test_large_recipes_fit_the_ranks_that_they_name(big, recipe):
    config = config_of(big[recipe], recipe=recipe)
    check_layout(config, RECIPES[recipe])
    plan = describe_plan(config, RECIPES[recipe], (24 if "24gb" in recipe else 80) * GB)
    assert f"{SHAPES[recipe][2]:g}B parameters" in plan
    assert "It fits:" in plan


@pytest.mark.parametrize(
    ("recipe", "ranks", "response"),
    [
        ("dapo_32b", 32, 20480),
        in_sweep("dapo_32b", 32, 120000),
        ("llama_70b", 2, 1024),
        in_sweep("deepseek_v3_671b", 512, 8192),
    ],
)
def test_the_suggested_layout_fits(big, recipe, ranks, response):
    task = f"rollout.max_new_tokens={response}"
    plan = describe_plan(config_of(big[recipe], task), ranks, 80 * GB)
    assert "It fits:" not in plan
    where, overrides = re.search(r"\nOn (\w+) ranks, this would take .* GB:\n((?s:.*))", plan).groups()
    assert where == "these" or recipe != "dapo_32b"
    ranks = ranks if where == "these" else int(where)
    config = config_of(big[recipe], f"{task} {overrides}")
    check_layout(config, ranks)
    assert "It fits:" in describe_plan(config, ranks, 80 * GB)


def test_says_so_when_nothing_fits_or_the_layout_is_impossible(big):
    assert "No layout" in describe_plan(config_of(big["dapo_32b"]), 1024, GB)
    with pytest.raises(UserError, match="no experts"):
        describe_plan(config_of(big["dapo_32b"], "parallel.expert=2"), 8, 80 * GB)


def test_auto_gives_up_speed_only_as_memory_gets_short(big):
    config = config_of(big["dapo_32b"], "rollout.tensor_parallel=8")
    models = model_sizes(config)
    estimates = [MemoryEstimate(config, models, 32, size * GB, device.GPU) for size in (2000, 300, 80, 45)]
    ample, *_, short = chosen = [choose(estimate) for estimate in estimates]
    assert (ample.offload, ample.keep_gathered, short.offload, short.keep_gathered) == (
        False,
        True,
        True,
        False,
    )
    shares = [resources.recomputed_share(estimates[0].sequence_tokens) for resources in chosen]
    assert shares == sorted(shares) and shares[0] == 0 < shares[-1]
    for estimate, resources in zip(estimates, chosen, strict=True):
        assert peak(estimate.phases(resources)) <= 0.8 * estimate.device_bytes
        if resources.offload:
            assert peak(estimate.phases(replace(resources, offload=False))) > 0.8 * estimate.device_bytes


def test_the_recomputed_share_is_the_least_that_fits(big):
    config = config_of(big["dapo_32b"], "rollout.max_new_tokens=16000 rollout.tensor_parallel=8")
    estimate = MemoryEstimate(config, model_sizes(config), 32, 80 * GB, device.GPU)
    resources = choose(estimate)
    assert resources.recomputed_share(resources.max_tokens) == 0
    for tokens in (8000, 12000, 17000):
        assert 0 < resources.recomputed_share(tokens) < 1
        assert 0.75 < peak(estimate.updating_on(tokens, resources)) / (80 * GB) <= 0.8


def test_the_engine_leaves_room_for_adam(big):
    def fraction(offload):
        config = config_of(big["dapo_32b"], f"memory.offload={offload}", "dapo_32b")
        return plan_resources(config, 32, 80 * GB, device.GPU).engine_fraction

    weights_and_moments = 12 * 32.76e9 / 32
    assert fraction("false") == pytest.approx(0.85 - weights_and_moments / (80 * GB), abs=0.002)
    assert fraction("true") == 0.85


def test_settings_that_are_given_stay(tiny):
    overrides = (
        "train.max_tokens_per_rank=7 train.max_tokens_no_grad=9 rollout.memory_fraction=0.3 "
        "memory.recompute=true memory.keep_gathered=false memory.offload=true"
    )
    assert plan_resources(config_of(tiny(), overrides), 2, GB, device.CPU) == Resources(
        7, 9, True, False, True, 0.3
    )


def test_this_machine_with_an_encoder_as_reward_model(tiny):
    reward = tiny("bert", kind=AutoModelForSequenceClassification, num_labels=1)
    config = config_of(tiny(), f"reward.model={reward} parallel.pipeline=2 rollout.max_new_tokens=8")
    plan = describe_plan(config, 2, None)
    assert all(f"\n  {phase} " in plan for phase in ("gen", "ref", "reward", "values", "update_critic"))
    assert "It fits:" in plan


def test_chosen_budgets_stay_within_the_limit(big):
    models = model_sizes(config_of(big["qwen3_30b_a3b"]))

    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(
        st.integers(20, 400),
        st.integers(1, 30000),
        st.sampled_from(["sequence", "tensor", "pipeline", "expert"]),
    )
    def check(size, response, split):
        overrides = f"parallel.{split}=4 rollout.max_new_tokens={response} rollout.tensor_parallel=8"
        estimate = MemoryEstimate(
            config_of(big["qwen3_30b_a3b"], overrides), models, 32, size * GB, device.GPU
        )
        resources = choose(estimate)
        assert 0 < resources.engine_fraction <= 0.85
        if resources.max_tokens > estimate.sequence_tokens:
            assert peak(estimate.updating(resources)) <= 0.8 * size * GB
        if resources.max_tokens_no_grad > estimate.sequence_tokens:
            assert peak(estimate.scoring(resources)) <= 0.8 * size * GB

    check()


def test_lora_is_suggested_where_nothing_else_fits_these_ranks(big):
    plan = describe_plan(config_of(big["lora_7b"], "actor.lora.rank=0", "lora_7b"), 1, 80 * GB)
    assert "It does not fit" in plan and "With LoRA, these ranks would do" in plan
    assert "LoRA" not in describe_plan(config_of(big["lora_7b"], "actor.lora.rank=0", "lora_7b"), 8, 80 * GB)


@pytest.mark.parametrize(
    ("recipe", "capabilities"),
    [
        ("qwen3_5_2b", "packed recurrent"),
        *((name, "packed attention") for name in ("gpt_oss_20b", "deepseek_v3_671b")),
    ],
)
def test_the_probe_finds_the_capabilities_of_a_real_config(big, recipe, capabilities):
    assert str(probe_model(model_config(big[recipe]))) == capabilities


@pytest.mark.parametrize(
    ("overrides", "episodes", "processes"),
    [
        ("", 2000, 2000),
        ("agent.episodes_per_process=10", 2000, 200),
        # 2,048 episodes are carried over, and each of 2 engines starts 4,096.
        ("rollout.carry_over=0.25", 6144, 6144),
        ("rollout.carry_over=0.25 algorithm.filter_groups=score algorithm.filter_prompts=2048", 12288, 12288),
    ],
)
def test_the_plan_counts_the_host_memory_of_live_episodes(tiny, overrides, episodes, processes):
    task = (
        "agent.environment=game.py:Game agent.concurrency=2000 agent.max_tokens=100 "
        "data.max_prompt_tokens=100 train.prompts_per_step=1024 "
        "rollout.samples_per_prompt=8 rollout.tensor_parallel=2"
    )
    plan = describe_plan(config_of(tiny(), f"{task} {overrides}"), 4, 80 * GB)
    count, size = re.search(r"Up to (\d+) live episodes take another ([\d.]+) GB", plan).groups()
    assert int(count) == episodes
    expected_bytes = processes * PROCESS_BYTES + episodes * (EPISODE_BYTES + 200 * TOKEN_BYTES)
    assert float(size) == pytest.approx(expected_bytes / GB, abs=0.05)


def test_a_run_warns_if_its_episodes_do_not_fit_the_node(tiny, caplog, monkeypatch):
    def warnings_for(overrides):
        caplog.clear()
        task = f"agent.environment=game.py:Game agent.max_tokens=8 agent.concurrency={episodes} {overrides}"
        plan_resources(config_of(tiny(), task), 8, 80 * GB, device.GPU)
        return caplog.text

    # With a process each, one engine's episodes take about a third of this machine.
    episodes = psutil.virtual_memory().total // (3 * PROCESS_BYTES)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert "Raise agent.episodes_per_process or lower agent.concurrency" in warnings_for("")
    assert not warnings_for("agent.episodes_per_process=16")
    assert not warnings_for("rollout.tensor_parallel=2")
    assert "episodes" not in describe_plan(config_of(tiny()), 1, 80 * GB)
