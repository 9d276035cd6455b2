"""Runs with `rollout.lag` and `rollout.ranks`, and what must be equal between their placements."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import torch

import shardline
from shardline.loops.rl import train_step
from support.agents import Counting
from support.runs import tiny_config, vowel_share
from support.steps import Watcher, assert_same_gradients
from support.survival import assert_same_run

GRPO = {"algorithm.advantage": "grpo", "kl.coef": 0}
# Episodes of which half are carried over, with two updates a step.
EPISODES = GRPO | {
    "agent.environment": "support.lagged:Game",
    "agent.max_turns": 3,
    "agent.episodes_per_process": 16,
    "reward.function": "support.lagged:fragile_reward",
    "data.max_prompt_tokens": 64,
    "rollout.carry_over": 1,
    "train.steps": 5,
    "actor.lr": 3e-4,
}


def lagged_config(model, folder, lag, ranks=0, overrides=None):
    return tiny_config(model, folder, {"rollout.lag": lag, "rollout.ranks": ranks, **(overrides or {})})


def train_watched(config, body=train_step, last_step=None):
    """Trains, and saves each step's gradients and its batch's versions beside the run folder."""
    with shardline.Run(config, callbacks=[lambda step, _: step == last_step]) as run:
        watcher = Watcher(run.actor.sharded) if run.trains else None
        for step in run.steps():
            batch = body(run, step)
            if run.rank == 0:
                record = {"gradients": list(watcher.gradients), "versions": batch.get("policy_versions")}
                partial = Path(config.output.dir).with_name("partial.pt")
                torch.save(record, partial)
                partial.rename(partial.with_name(f"step-{step}.pt"))
            watcher.gradients.clear()
    return run.result


def train_each_watched(*configs):
    for config in configs:
        train_watched(config)


def watched(config, step):
    return torch.load(Path(config.output.dir).with_name(f"step-{step}.pt"))


def assert_same_placed_run(config, reference):
    """The same ids and versions, and gradients, metrics and final weights within 1e-4."""
    assert_same_run(config.output.dir, reference.output.dir, tolerance=1e-4)
    for step in range(1, reference.train.steps + 1):
        ours = watched(config, step)
        expected = watched(reference, step)
        assert len(expected["gradients"]) == reference.updates_per_step
        assert_same_gradients({"actor": ours["gradients"]}, {"actor": expected["gradients"]})
        if reference.rollout.lag:
            assert torch.equal(ours["versions"], expected["versions"])


def trouble_is_due(*kinds):
    """Is true for one caller only, once the flag file that TROUBLE_FLAG names exists."""
    if os.environ.get("TROUBLE") in kinds:
        with suppress(FileNotFoundError):
            os.unlink(os.environ["TROUBLE_FLAG"])
            return True
    return False


class Game(Counting):
    def step(self, response):
        if trouble_is_due("SIGTERM to a sampler", "stuck tool"):
            os.kill(int(os.environ["RANK_PID"]), signal.SIGTERM)
            time.sleep(600 if os.environ["TROUBLE"] == "stuck tool" else 1)
        return super().step(response)


def fragile_reward(solution_str):
    if trouble_is_due("reward error"):
        raise ConnectionError("the judge is down")
    if trouble_is_due("stuck reward"):
        os.kill(int(os.environ["RANK_PID"]), signal.SIGTERM)
        time.sleep(600)
    return vowel_share(solution_str)
