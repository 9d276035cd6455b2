"""Runs with `rollout.lag` and `rollout.ranks`, and what must be equal between their placements."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

import shardline
from shardline.engine.builtin.engine import TorchEngine
from shardline.loops.rl import train_step
from support.agents import Counting
from support.jobs import until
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
    "rollout.max_logprob_gap": 1e-3,  # Only equal versions are this close.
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
    """Is true for one call in step 3 of `train_into_trouble`. It returns once that step has updated."""
    if os.environ.get("TROUBLE") not in kinds:
        return False
    folder = Path(os.environ["TROUBLE_FOLDER"])
    try:
        (folder / "armed").unlink()
    except FileNotFoundError:
        return False
    if os.environ["TROUBLE"] != "reward error before the update":
        until((folder / "step-3.pt").exists, "the update")
    return True


def signal_own_rank(number):
    os.kill(int(os.environ["RANK_PID"]), number)


class Game(Counting):
    def step(self, response):
        if trouble_is_due("SIGTERM to a sampler", "stuck tool"):
            signal_own_rank(signal.SIGTERM)
            time.sleep(600 if os.environ["TROUBLE"] == "stuck tool" else 2)
        if trouble_is_due("SIGUSR1 to a sampler"):
            signal_own_rank(signal.SIGUSR1)
            time.sleep(2)
        if trouble_is_due("SIGTERM to a trainer"):
            os.kill(int(Path(os.environ["TROUBLE_FOLDER"], "trainer").read_text()), signal.SIGTERM)
            time.sleep(2)
        return super().step(response)


def fragile_reward(solution_str):
    if trouble_is_due("reward error", "reward error before the update"):
        message = "the judge is down"  # A traceback would repeat a literal on the next line.
        raise ConnectionError(message)
    if trouble_is_due("stuck reward"):
        signal_own_rank(signal.SIGTERM)
        time.sleep(600)
    return vowel_share(solution_str)


def train_into_trouble(config, trouble):
    """Meets the `trouble` in step 3, on one rank only."""
    folder = Path(config.output.dir).parent
    os.environ.update(TROUBLE=trouble, TROUBLE_FOLDER=str(folder), RANK_PID=str(os.getpid()))
    rank = int(os.environ["RANK"])
    last_trainer = int(os.environ["WORLD_SIZE"]) - config.rollout.ranks - 1

    if trouble == "sampler crash" and rank == last_trainer + 1:
        run_engine = TorchEngine.run

        def crashing_run(engine, feed):
            if trouble_is_due("sampler crash"):
                raise ZeroDivisionError("the engine broke")
            run_engine(engine, feed)

        TorchEngine.run = crashing_run

    def body(run, step):
        if step == 3 and rank == last_trainer:
            (folder / "trainer").write_text(str(os.getpid()))
            (folder / "armed").touch()
        if step == 3 and trouble in ("trainer error", "reward error before the update"):
            shardline.reshard(run.actor, run.engine)
            batch = run.rollout()
            if trouble == "trainer error" and rank == last_trainer:
                raise KeyError("my own mistake")
            while True:  # only the other side's failure can end this
                run.actor.log_probs(batch)
        return train_step(run, step)

    try:
        train_watched(config, body)
    except shardline.UserError as error:
        sys.exit(error.code)
