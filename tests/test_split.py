"""`rollout.ranks` only places the work: a run is the same on any split, also if it is broken off."""

import json
import os
import random
import signal
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForSequenceClassification

import shardline
from shardline.algorithm import losses
from shardline.checkpoint import archive
from shardline.config.load import load_config
from shardline.errors import UserError
from shardline.monitor.report import write_report
from shardline.plan.anatomy import model_sizes
from shardline.plan.estimate import peak
from shardline.plan.fitting import choose
from shardline.plan.sides import SamplerEstimate, TrainerEstimate
from shardline.runtime.device import GPU
from support.agents import APPENDING, CALL, save_agent_model
from support.big import save_big_config
from support.engines import needs_sglang, needs_vllm, on_engine_ranks
from support.jobs import Job, alive, launched, until
from support.lagged import (
    EPISODES,
    GRPO,
    assert_same_placed_run,
    lagged_config,
    train_each_watched,
    train_into_trouble,
    train_watched,
)
from support.ranks import free_port, on_ranks
from support.runs import read_metrics, read_samples
from support.survival import assert_same_run
from support.tiny_vision import random_picture

sweep = pytest.mark.sweep


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("model"), APPENDING, ["</s>", CALL])


@pytest.fixture(scope="module")
def on_one_rank(model, tmp_path_factory):
    """`on_one_rank(lag)` is the config of a finished run with episodes and carry-over."""

    @cache
    def finished(lag):
        config = lagged_config(model, tmp_path_factory.mktemp("one"), lag, overrides=EPISODES)
        on_ranks(1, train_watched, config)
        assert any(
            line["training/off_policy/trajectory_spans/max"] > 1 for line in read_metrics(config.output.dir)
        )
        return config

    return finished


@pytest.mark.slow
def test_a_finished_run_continues_on_other_splits_and_reports_both_sides(model, tmp_path, on_one_rank):
    first = lagged_config(model, tmp_path, lag=1, ranks=1, overrides=EPISODES | {"train.steps": 2})
    second = lagged_config(model, tmp_path, lag=1, ranks=2, overrides=EPISODES)
    on_ranks(3, train_each_watched, first, second)
    assert_same_placed_run(second, on_one_rank(1))

    for line in read_metrics(second.output.dir):
        seconds = line["timing_s/step"]
        assert line["perf/throughput"] == pytest.approx(line["perf/total_num_tokens"] / seconds / 3)
        assert line["perf/trainer_wait_s"] == pytest.approx(line["timing_s/wait_for_rollout"], abs=0.05)
        assert line["perf/sampler_s/gen"] > 0
        assert line["perf/reshard_bytes"] > 0
    write_report([Path(second.output.dir)], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Age of the samples" in page and "Sampling ranks wait" in page


def train_on_two_nodes(*configs):
    """With 1 or 3 sampling ranks, one of the nodes has ranks of both sides."""
    os.environ.update(LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(int(os.environ["RANK"]) % 2))
    train_each_watched(*configs)


@sweep
@pytest.mark.parametrize("lag", [1, 2])
def test_four_colocated_ranks_and_three_splits_give_the_run_of_one_rank(model, tmp_path, on_one_rank, lag):
    placements = [(0, {}), (1, {}), (2, {"parallel.sequence": 2}), (3, {})]
    configs = [
        lagged_config(model, tmp_path / str(ranks), lag, ranks, EPISODES | sizes)
        for ranks, sizes in placements
    ]
    on_ranks(4, train_on_two_nodes, *configs)
    for config in configs:
        assert_same_placed_run(config, on_one_rank(lag))


# The trouble: the exit status, the step that is saved, whether its new batch is missing, and the message.
TROUBLES = {
    "reward error": (2, 3, True, "the judge is down"),
    "reward error before the update": (2, 2, False, "the judge is down"),
    "sampler crash": (1, 3, True, "ZeroDivisionError: the engine broke"),
    "trainer error": (1, 2, False, "KeyError: 'my own mistake'"),
    "SIGTERM to a sampler": (143, 3, True, "Stopped after step 3"),
    "SIGTERM to a trainer": (143, 3, True, "Stopped after step 3"),
    "SIGUSR1 to a sampler": (0, 3, False, "Stopped after step 3"),
    "stuck reward": (143, 3, True, "Stopped after step 3"),
    "stuck tool": (143, 3, True, "Stopped after step 3"),
}


@pytest.mark.parametrize(
    ("trouble", "size", "samplers", "lag", "resumed_size", "resumed_samplers"),
    [
        ("reward error", 2, 1, 1, 1, 0),
        pytest.param("reward error", 4, 2, 2, 3, 2, marks=sweep),
        pytest.param("reward error before the update", 3, 1, 1, 1, 0, marks=sweep),
        pytest.param("sampler crash", 3, 2, 1, 2, 0, marks=sweep),
        pytest.param("trainer error", 3, 1, 2, 1, 0, marks=sweep),
        pytest.param("SIGTERM to a sampler", 3, 2, 2, 3, 1, marks=sweep),
        pytest.param("SIGTERM to a trainer", 3, 1, 1, 1, 0, marks=sweep),
        pytest.param("SIGUSR1 to a sampler", 2, 1, 1, 1, 0, marks=sweep),
        pytest.param("stuck reward", 2, 1, 1, 1, 0, marks=sweep),
        pytest.param("stuck tool", 2, 1, 1, 1, 0, marks=sweep),
    ],
)
def test_trouble_on_either_side_ends_all_ranks_and_keeps_the_finished_steps(
    model, tmp_path, on_one_rank, trouble, size, samplers, lag, resumed_size, resumed_samplers
):
    status, saved_step, is_unfinished, message = TROUBLES[trouble]
    patient = EPISODES | {"reward.timeout": 900, "agent.timeout": 900, "output.save_every": 100}
    config = lagged_config(model, tmp_path, lag, samplers, patient)
    with Job(tmp_path, size, train_into_trouble, config, trouble) as job:
        job.wait_for((tmp_path / "step-1.pt").exists)
        children = job.children()
        assert job.statuses() == [status] * size
        assert job.output.count(message) == 1
        assert "TCPStore" not in job.output
    until(lambda: not any(map(alive, children)), "the workers to end")

    run = Path(config.output.dir)
    assert archive.saved_steps(run) == [saved_step]
    queue = archive.read_state(archive.checkpoint_path(run, saved_step))["parts"]["queue"]
    assert (queue["batches"], bool(queue["unfinished"])) == (lag - is_unfinished, is_unfinished)

    resumed = lagged_config(model, tmp_path, lag, resumed_samplers, patient)
    on_ranks(resumed_size, train_watched, resumed)
    assert_same_placed_run(resumed, on_one_rank(lag))


@sweep
@pytest.mark.parametrize("seed", range(4))
def test_a_run_that_is_killed_at_random_moments_resumes_on_other_splits(model, tmp_path, on_one_rank, seed):
    generator = random.Random(seed)
    lag = 1 + seed % 2
    placements = generator.sample([(2, 1), (3, 1), (3, 2), (2, 0)], 3)
    overrides = EPISODES | {"output.save_every": 1}
    for (size, samplers), step in zip(placements[:2], (2, 4), strict=True):
        config = lagged_config(model, tmp_path, lag, samplers, overrides)
        with Job(tmp_path, size, train_watched, config) as job:
            job.wait_for((tmp_path / f"step-{step}.pt").exists)
            time.sleep(generator.uniform(0, 0.3))
            os.kill(generator.choice(job.ranks).pid, generator.choice([signal.SIGKILL, signal.SIGTERM]))
            job.statuses()
    size, samplers = placements[2]
    config = lagged_config(model, tmp_path, lag, samplers, overrides)
    on_ranks(size, train_watched, config)
    assert_same_placed_run(config, on_one_rank(lag))


@sweep
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_the_training_ranks_save_when_torchrun_ends(model, tmp_path, on_one_rank, number):
    """torchrun passes SIGTERM on. After SIGKILL, its store is gone, through which the sides talk."""
    overrides = EPISODES | {"train.steps": 1000, "output.save_every": 1000}
    config = lagged_config(model, tmp_path, 1, 1, overrides)
    run = Path(config.output.dir)
    launcher = ["torchrun", "--nproc_per_node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with launched([*launcher, "-m", "shardline", "--config", "config.yaml"], tmp_path / "log") as torchrun:
        until((run / "samples/step-000002.jsonl").exists, "step 2", 600)
        ranks = psutil.Process(torchrun.pid).children()
        torchrun.send_signal(number)
        until(lambda: not any(alive(rank.pid) for rank in ranks), "the ranks to end")
        saved_step = len(read_metrics(run))
        assert archive.saved_steps(run) == [saved_step]
    assert saved_step <= 5, "the reference ends there"
    resumed = lagged_config(model, tmp_path, 1, 0, EPISODES)
    on_ranks(1, train_watched, resumed)
    assert_same_run(run, on_one_rank(1).output.dir, tolerance=1e-4)


def scheduled_share(completions, trainer_state, **_):
    """Depends on the step and the epoch, and is the same for about half of the groups."""
    return [("a" in text) * (1 + trainer_state.global_step + trainer_state.epoch) / 4 for text in completions]


def features(tiny, folder):
    """By name: the model, the settings, the settings of the split alone, its ranks and its sampling ranks."""
    classifier = tiny(kind=AutoModelForSequenceClassification)
    reward_model = {"reward.model": classifier, "reward.label": "LABEL_1"}
    validation = {"data.validation": str(folder / "one" / "prompts.jsonl"), "output.validate_every": 2}
    filtering = {"algorithm.filter_groups": "score", "reward.function": "test_split:scheduled_share"}
    lora = {"actor.lora.rank": 4, "critic.lora.rank": 4}
    replay = {"algorithm.routing_replay": True, "algorithm.sampling_mask": True, "rollout.top_k": 12}
    return {
        "ppo": (tiny(), reward_model | validation, {"parallel.tensor": 2, "memory.offload": True}, 4, 2),
        "filter": (tiny(), GRPO | filtering | validation | {"rollout.carry_over": 0.5}, {}, 3, 2),
        "lora": (tiny(), lora | validation, {}, 2, 1),
        "experts": (tiny("qwen3_moe"), GRPO | replay, {"parallel.pipeline": 2}, 3, 1),
        "remax": (tiny(), {"algorithm.advantage": "remax", "kl.coef": 0}, {}, 2, 1),
        "teacher": (tiny(), GRPO | validation | {"teacher.path": tiny("qwen2")}, {}, 2, 1),
        "gdpo": (tiny(), GRPO | reward_model | {"algorithm.advantage": "gdpo"}, {}, 2, 1),
    }


def validations(config):
    lines = read_metrics(config.output.dir)
    return [{name: value for name, value in line.items() if name.startswith("val-")} for line in lines]


@sweep
@pytest.mark.parametrize("name", ["ppo", "filter", "lora", "experts", "remax", "teacher", "gdpo"])
def test_other_features_give_the_same_run_on_a_split_and_after_a_resume(tiny, tmp_path, monkeypatch, name):
    # A sharded reward model rounds differently. The metrics compare the scores, with a tolerance.
    monkeypatch.setattr("support.survival.SAMPLE_FIELDS", ("row", "sample", "response_ids"))
    model, settings, sizes, size, samplers = features(tiny, tmp_path)[name]
    settings = settings | {"train.steps": 4, "actor.lr": 3e-4}
    reference = lagged_config(model, tmp_path / "one", 1, 0, settings)
    on_ranks(1, train_watched, reference)
    start = lagged_config(model, tmp_path / "split", 1, samplers, settings | sizes | {"train.steps": 2})
    config = lagged_config(model, tmp_path / "split", 1, samplers, settings | sizes)
    on_ranks(size, train_each_watched, start, config)
    if name == "experts":  # A pipeline stage has only its own layers' gradients.
        assert_same_run(config.output.dir, reference.output.dir, tolerance=1e-4)
    else:
        assert_same_placed_run(config, reference)
    for ours, expected in zip(validations(config), validations(reference), strict=True):
        assert ours == pytest.approx(expected, abs=1e-4)


@sweep
def test_validation_uses_the_current_weights(tiny, tmp_path):
    """The first step is the same with any lag, and so must be the validation after it."""
    settings = GRPO | {
        "data.validation": str(tmp_path / "0/prompts.jsonl"),
        "train.steps": 1,
        "actor.lr": 0.03,
    }
    on_ranks(1, train_watched, lagged_config(tiny(), tmp_path / "0", 0, 0, settings))
    on_ranks(2, train_watched, lagged_config(tiny(), tmp_path / "2", 2, 1, settings))
    before, after, lagged = (
        (tmp_path / folder / "run/samples" / f"validation-00000{step}.jsonl").read_text()
        for folder, step in (("0", 0), ("0", 1), ("2", 1))
    )
    assert before != after == lagged


@sweep
@pytest.mark.parametrize("train_vision", [False, True])
def test_queued_batches_keep_the_images_of_the_data_and_of_environments(tiny_vision, tmp_path, train_vision):
    rows = []
    for seed in range(5):
        random_picture(seed).save(tmp_path / f"{seed}.png")
        rows.append(json.dumps({"prompt": "<image>Who?", "images": [f"{seed}.png"]}))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    settings = EPISODES | {
        "data.train": str(tmp_path / "rows.jsonl"),
        "data.max_prompt_tokens": 128,
        "agent.environment": "support.image_agents:Gallery",
        "model.train_vision": train_vision,
        "train.steps": 4,
    }
    reference = lagged_config(tiny_vision(), tmp_path / "one", 1, 0, settings)
    on_ranks(1, train_watched, reference)
    assert all(any("response_images" in line for line in step) for step in read_samples(reference.output.dir))
    # Each start has new processes, so the images can only come from the checkpoint.
    for size, samplers, steps in ((3, 2, 2), (2, 0, 3), (2, 1, 4)):
        config = lagged_config(
            tiny_vision(), tmp_path / "split", 1, samplers, settings | {"train.steps": steps}
        )
        on_ranks(size, train_watched, config)
    assert_same_placed_run(config, reference)


def test_each_side_is_planned_with_only_what_it_holds(tmp_path):
    path = save_big_config(tmp_path, "lora_7b")  # The same model.
    config = load_config("dapo_7b_split.yaml", [f"model.path={path}", "rollout.engine=sglang"])
    models = model_sizes(config)
    owners = {}
    for kind, ranks in ((TrainerEstimate, 24), (SamplerEstimate, 40)):
        estimate = kind(config, models, ranks, 80e9, GPU)
        resources = choose(estimate)
        phases = estimate.phases(resources)
        assert peak(phases) < 0.8 * 80e9
        assert not resources.offload
        owners[kind] = {key for usage in phases.values() for key, size in usage.items() if size}
    assert {owner for owner, _ in owners[TrainerEstimate]} == {"actor"}
    assert {key for key in owners[SamplerEstimate] if key[0] != "engine"} == {("actor", "weights")}
    staged_bytes = 2 * models["actor"].parameters / 40
    assert phases["gen"]["actor", "weights"] == pytest.approx(staged_bytes)
    assert resources.engine_fraction == pytest.approx(0.85 - staged_bytes / 80e9, abs=1e-3)


def own_loop(config):
    """Samples rows of its own, scores a batch again, and leaves by `break`. Returns what this rank saw."""
    steps = []
    with shardline.Run(config) as run:
        actor = run.actor
        assert run.critic is None and run.reference is None and run.tokenizer.encode("a")
        if not run.trains:
            with pytest.raises(UserError, match=r"only the training ranks can use run\.actor\.log_probs"):
                actor.log_probs(None)
        for step in run.steps():
            shardline.reshard(actor, run.engine)
            batch = run.rollout()
            if not config.rollout.lag:
                own_batch = run.rollout(iter(["so what", "a dog"]))
                run.score(batch)
                run.score(own_batch)
                batch = shardline.Batch.join([batch, own_batch])
            scores = run.score(batch).clone()
            del batch["scores"]
            assert torch.equal(run.score(batch), scores)
            batch["advantages"] = (scores - scores.mean()).repeat_interleave(batch["lengths"])
            run.log(actor.forward_backward(batch, losses.plain))
            run.log(actor.optim_step())
            steps.append((step, dist.get_world_size()))
            if step == 2:
                break
    return steps, run.rank, run.result, dist.get_world_size()


@sweep
@pytest.mark.parametrize("lag", [0, 1])
def test_a_loops_body_runs_only_on_the_training_ranks(tiny, tmp_path, lag):
    reference = lagged_config(tiny(), tmp_path / "one", lag, 0, GRPO)
    config = lagged_config(tiny(), tmp_path / "split", lag, 1, GRPO)
    on_ranks(1, own_loop, reference)
    steps, ranks, results, sizes_afterwards = zip(*on_ranks(3, own_loop, config), strict=True)
    assert steps == ([(1, 2), (2, 2)], [(1, 2), (2, 2)], [])
    assert ranks == (0, 1, 2) and sizes_afterwards == (3, 3, 3)
    assert results[0] == results[2] and results[2].metrics["step"] == 2
    assert_same_run(config.output.dir, reference.output.dir, tolerance=1e-4)


def slow_reward(solution_str):
    time.sleep(0.5 if "a" in solution_str else 0)
    return len(solution_str)


def train_and_fail(*configs):
    messages = []
    for config in configs:
        with pytest.raises(UserError) as raised:
            train_watched(config)
        messages.append(str(raised.value))
    return messages


@sweep
def test_a_mistake_on_either_side_at_start_up_reaches_all_ranks(tiny, tmp_path):
    no_tool = lagged_config(tiny(), tmp_path / "a", 1, 1, {"agent.tools": ["support.lagged:no_such_tool"]})
    no_loss = lagged_config(tiny(), tmp_path / "b", 1, 1, {"algorithm.loss": "support.lagged:no_such_loss"})
    trainer, sampler = on_ranks(2, train_and_fail, no_tool, no_loss)
    assert trainer == sampler
    assert "no_such_tool" in trainer[0] and "no_such_loss" in trainer[1]


@sweep
def test_the_sampling_ranks_warnings_are_recorded(tiny, tmp_path):
    slow = {"reward.function": "test_split:slow_reward", "reward.timeout": 0.2, "reward.max_timeouts": 1}
    config = lagged_config(tiny(), tmp_path, 1, 1, GRPO | slow | {"train.steps": 1})
    on_ranks(2, train_watched, config)
    assert "longer than reward.timeout" in Path(config.output.dir, "events.jsonl").read_text()


@sweep
@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        pytest.param("sglang", {}, marks=needs_sglang, id="sglang"),
        pytest.param("vllm", {}, marks=needs_vllm, id="vllm"),
        pytest.param("sglang", {"rollout.sglang_process": "child"}, marks=needs_sglang, id="child"),
    ],
)
def test_a_tensor_parallel_engine_samples_on_ranks_of_its_own(tiny, tmp_path, engine, settings):
    settings = GRPO | settings | {"rollout.engine": engine, "rollout.max_logprob_gap": 1e-3, "actor.lr": 3e-4}
    reference = lagged_config(tiny("qwen2"), tmp_path / "one", 1, 0, settings)
    config = lagged_config(tiny("qwen2"), tmp_path / "split", 1, 2, settings)
    config = replace(config, rollout=replace(config.rollout, tensor_parallel=2))
    on_engine_ranks(engine, 1, train_watched, reference)
    on_engine_ranks(engine, 3, train_watched, config)
    assert_same_placed_run(config, reference)
