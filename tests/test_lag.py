"""`rollout.lag` on one rank: which weights sample what, the loss's correction, and the saved queue."""

import copy
import datetime
import os
import random
import shutil
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import shardline
from shardline.agent.function_agent import FunctionEpisode
from shardline.algorithm import losses
from shardline.config.checks import check_layout
from shardline.config.load import from_dict
from shardline.data.batch import Batch
from shardline.data.samples import Episode, Prompt, Sample
from shardline.data.sequences import RoutedExperts
from shardline.errors import UserError
from shardline.rendering.types import Fork, ImageRef
from shardline.rollout.batch_file import ScoredBatch, read_batches, write_batches
from support.agents import APPENDING, CALL, plain_log_probs, save_agent_model
from support.lagged import EPISODES, GRPO, lagged_config
from support.plain import plain_model
from support.ranks import on_ranks
from support.runs import read_metrics, read_samples, train
from support.steps import Watcher


def train_against_plain(config):
    """Holds each token against plain transformers with the weights that are said to have sampled it."""
    lag = config.rollout.lag
    plain_versions = []
    ages = set()
    with shardline.Run(config) as run:
        watcher = Watcher(run.actor.sharded)
        for step in run.steps():
            plain = plain_model(config.model.path)
            plain.load_state_dict({shard.name: shard.tensor for shard in run.actor.sharded.shards()})
            plain_versions.append(plain)
            shardline.reshard(run.actor, run.engine)
            with pytest.raises(UserError, match=r"run.rollout\(rows\) cannot work with rollout.lag"):
                run.rollout(["a cat"])
            batch = run.rollout()
            with pytest.raises(UserError, match="at most once in each step"):
                run.rollout()

            versions = batch["policy_versions"]
            assert versions.max() == max(0, step - 1 - lag)
            ages |= set((step - 1 - versions).tolist())
            by_version = torch.stack([plain_log_probs(model, batch).detach() for model in plain_versions])
            sampled = by_version[versions.long(), torch.arange(batch.tokens)]
            assert_close(batch["sampler_log_probs"], sampled, atol=1e-4, rtol=0)

            batch["advantages"] = (run.score(batch) - 0.5).repeat_interleave(batch["lengths"])
            run.actor.forward_backward(batch, losses.ppo)
            run.actor.optim_step()
            current = plain_log_probs(plain, batch)
            ratios = (current.detach() - sampled).exp()
            assert step == 1 or ratios.max() > config.algorithm.importance_cap
            weights = ratios.clamp(max=config.algorithm.importance_cap)
            (-weights * batch["advantages"] * current).mean().backward()
            expected = {name: weight.grad for name, weight in plain.named_parameters()}
            largest = max(float(gradient.abs().max()) for gradient in expected.values())
            assert_close(watcher.gradients[-1], expected, atol=1e-4 * largest, rtol=0)
    return ages


@pytest.mark.parametrize("lag", [2, pytest.param(1, marks=pytest.mark.sweep)])
def test_each_token_names_the_weights_that_sampled_it_and_the_loss_corrects_for_them(tmp_path, lag):
    model = save_agent_model(tmp_path / "model", APPENDING, ["</s>", CALL])
    overrides = {"train.steps": 6, "actor.lr": 3e-3, "algorithm.importance_cap": 1.1}
    config = lagged_config(model, tmp_path, lag, overrides=EPISODES | overrides)
    ages = on_ranks(1, train_against_plain, config)[0]
    assert max(ages) > lag, "some tokens were carried over"

    steps = zip(read_metrics(config.output.dir), read_samples(config.output.dir), strict=True)
    for metrics, samples in steps:
        version = metrics["step"] - 1
        versions = [sample["policy_versions"] for sample in samples]
        assert [len(each) for each in versions] == [sum(sample["response_mask"]) for sample in samples]
        prefix = "training/off_policy/trajectory"
        assert metrics[f"{prefix}_staleness/min"] == min(lag, version)
        assert metrics[f"{prefix}_staleness_worst/max"] == version - min(each[0] for each in versions)
        assert metrics[f"{prefix}_spans/max"] == max(each[-1] - each[0] + 1 for each in versions)
        assert metrics["rollout/stale_tokens"] == sum(old < version for each in versions for old in each)
        assert ("training/rollout_logprob_gap/mean" in metrics) == (version == 0)


def continued(config, **rollout):
    steps = config.train.steps + 3
    return replace(
        config, train=replace(config.train, steps=steps), rollout=replace(config.rollout, **rollout)
    )


def resume_in_several_ways(config):
    train(config)
    # The queued batches are much further from the actor than this limit, and the new one is much closer.
    strict = continued(config, max_logprob_gap=1e-3)
    with pytest.raises(UserError, match="engine and the trainer disagree"):
        train(continued(config, max_logprob_gap=1e-12))
    for lag in (0, 3):
        folder = Path(shutil.copytree(config.output.dir, f"{config.output.dir}-{lag}"))
        changed = continued(config, lag=lag, max_logprob_gap=1e-3)
        train(replace(changed, output=replace(config.output, dir=str(folder))))
    train(strict)


def test_a_resumed_run_checks_its_engine_and_loses_no_prompt_whatever_its_new_lag(tiny, tmp_path):
    overrides = GRPO | {
        "train.steps": 2,
        "actor.lr": 1e-2,
        "train.prompts_per_step": 3,
        "output.trackers": [],
    }
    config = lagged_config(tiny(), tmp_path, lag=2, overrides=overrides)
    on_ranks(1, resume_in_several_ways, config)

    def rows(folder):
        return [[sample["row"] for sample in step] for step in read_samples(folder)]

    def ages(folder):
        return [line.get("training/off_policy/trajectory_staleness/max") for line in read_metrics(folder)]

    run = config.output.dir
    assert rows(run) == rows(f"{run}-0") == rows(f"{run}-3")
    assert ages(run) == [0, 1, 2, 2, 2]
    assert ages(f"{run}-0") == [0, 1, 2, 2, None]
    assert ages(f"{run}-3") == [0, 1, 2, 2, 2]
    assert read_metrics(run)[2]["training/off_policy/logprob_gap/mean"] > 0.05
    assert [line["training/epoch"] for line in read_metrics(run)] == [0, 0, 1, 1, 1]  # of 8 prompts


def random_batch(generator, prompt_at):
    def ids(length):
        return np.array([generator.randrange(100) for _ in range(length)], np.int32)

    samples = []
    for position in range(generator.randint(1, 3)):
        image = ImageRef("ab" * 16, 0, 1, 1, (("grid", ((1, 4, 6),)),))
        prompt = replace(prompt_at(position), ids=ids(3), text="changed by a reset", images=(image,))
        prompt_experts = np.ones((3, 2), np.uint16)
        for index in range(2):
            length = generator.randint(0, 5)
            kind = generator.choice([None, Episode, FunctionEpisode])
            messages = [{"role": "tool", "content": "\ud800 é", "record": {"array": [1.5, None]}}]
            sample = Sample(
                prompt,
                index,
                ids(length),
                generator.choice(["stop", "length"]),
                loss_mask=ids(length) % 2 == 0 if kind else None,
                forks=(Fork(1, 2),) if kind else (),
                episode=kind(messages, steps=[(0, 0.25)], visible_ids=ids(2)) if kind else None,
                routed_experts=RoutedExperts(prompt_experts, np.ones((length, 2), np.uint8)),
            )
            samples.append(sample)
    batch = Batch(samples, scores=torch.rand(len(samples)), reward_extras=[{"acc": 1.0}] * len(samples))
    batch.add("sampler_log_probs", torch.rand(batch.tokens), per="token")
    return ScoredBatch(batch, {"reward/acc": 1.0}, epoch=2, image_files={"ab" * 16: generator.randbytes(9)})


def described(value):
    """Nested lists that are equal if the values and their types are."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return [str(value.dtype), value.shape, value.tolist()]
    if isinstance(value, Batch):
        return described([value.samples, value.columns])
    if is_dataclass(value):
        return [type(value), *(described(getattr(value, each.name)) for each in fields(value))]
    if isinstance(value, list | tuple | dict):
        return [type(value), *map(described, value.items() if isinstance(value, dict) else value)]
    return value


@pytest.mark.parametrize("seed", range(10))
def test_queued_batches_come_back_from_their_file_as_they_were(tmp_path, seed):
    def prompt_at(position):
        return Prompt(position, position + 7, np.zeros(1, np.int32), answer=datetime.date(2020, 1, 1))

    generator = random.Random(seed)
    batches = [random_batch(generator, prompt_at) for _ in range(2)]
    expected = copy.deepcopy(described(batches))
    write_batches(batches, tmp_path / "queue.pt")
    loaded = read_batches(tmp_path / "queue.pt", prompt_at)
    assert described(loaded) == described(batches) == expected
    first, second = loaded[0].batch.samples[:2]
    assert first.prompt is second.prompt
    assert first.routed_experts.prompt is second.routed_experts.prompt


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ({"rollout.ranks": 4}, 4, "rollout.ranks=4 leaves no rank to train"),
        ({"rollout.ranks": 1, "parallel.tensor": 2}, 4, r"rank count, 3 \(the ranks that rollout.ranks=1"),
        ({"rollout.ranks": 3, "rollout.tensor_parallel": 2}, 5, "does not divide rollout.ranks, 3"),
        ({"rollout.ranks": 4, "rollout.tensor_parallel": 4}, 10, "unevenly across nodes"),
    ],
)
def test_a_split_that_cannot_work_is_refused(monkeypatch, settings, ranks, message):
    monkeypatch.setitem(os.environ, "LOCAL_WORLD_SIZE", "5")
    with pytest.raises(UserError, match=message):
        check_layout(from_dict({"model.path": "any", **settings}), ranks)
