"""Resuming a run while episodes are carried over: with the same settings, and with others."""

import logging
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from shardline.config.user_objects import UserObjects
from shardline.errors import UserError
from support.agents import APPENDING, CALL, Counting, save_agent_model
from support.jobs import Job, until
from support.ranks import on_ranks
from support.runs import read_metrics, read_samples, tiny_config, train, train_on, vowel_share
from support.survival import assert_same_run

GRPO = {"algorithm.advantage": "grpo", "kl.coef": 0, "train.prompts_per_update": None}
CARRYING = GRPO | {"rollout.carry_over": 1, "data.max_prompt_tokens": 64, "train.steps": 4}
GAME = {"agent.environment": "test_carried_episodes:Game", "agent.max_turns": 4}
DISTURBED = CARRYING | GAME | {"reward.function": "test_carried_episodes:fragile_reward"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("model"), APPENDING, ["</s>", CALL])


def trouble_is_due(*kinds):
    """Returns the kind of trouble and the rank's process id, to one caller only, once step 2 is over."""
    if os.environ.get("TROUBLE") in kinds:
        with suppress(FileNotFoundError):
            os.unlink(os.environ["TROUBLE_FLAG"])
            return os.environ["TROUBLE"], int(os.environ["RANK_PID"])
    return None


class Game(Counting):
    def step(self, response):
        trouble = trouble_is_due("SIGTERM", "SIGKILL")
        if trouble:
            os.kill(trouble[1], signal.Signals[trouble[0]])
        observation, reward, _ = super().step(response)
        return observation, reward, False


def fragile_reward(solution_str):
    if trouble_is_due("reward error"):
        raise ConnectionError("the judge is down")
    return vowel_share(solution_str)


def train_into_trouble(config, trouble):
    run = Path(config.output.dir)
    flag = run.parent / "trouble"
    os.environ.update(TROUBLE=trouble, TROUBLE_FLAG=str(flag), RANK_PID=str(os.getpid()))

    def after_step(step, metrics):
        if step == 2 and os.environ["RANK"] == "0":
            flag.touch()
        return step == 2 and trouble == "clean stop"

    try:
        train(config, UserObjects(callbacks=[after_step]))
    except UserError as error:
        print(error, flush=True)


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    config = tiny_config(model, tmp_path_factory.mktemp("unbroken"), DISTURBED)
    train_on(1, config)
    assert all(line["rollout/stale_tokens"] > 0 for line in read_metrics(config.output.dir)[1:])
    return config.output.dir


DEFAULT_CASES = {("reward error", 1), ("SIGTERM", 2)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "ranks"),
    [
        pytest.param(trouble, ranks, marks=[] if (trouble, ranks) in DEFAULT_CASES else [pytest.mark.sweep])
        for trouble in ("clean stop", "reward error", "SIGTERM", "SIGKILL")
        for ranks in (1, 2)
    ],
)
def test_a_resumed_run_with_carried_episodes_is_the_unbroken_run(model, unbroken, tmp_path, trouble, ranks):
    # Only a killed run gets periodic checkpoints. The others must save step 2 after step 3 has begun.
    config = tiny_config(model, tmp_path, DISTURBED | {"output.save_every": 1 if trouble == "SIGKILL" else 0})
    with Job(tmp_path, ranks, train_into_trouble, config, trouble) as job:
        until(lambda: job.ended or any(rank.exitcode for rank in job.ranks), "the trouble")
        assert len(read_metrics(config.output.dir)) == 2, job.output
        assert ("the judge is down" in job.output) == (trouble == "reward error")
    with Job(tmp_path, ranks, train, config) as job:
        assert job.statuses() == [0] * ranks
        assert "Resuming after step" in job.output and "start again" not in job.output
    assert_same_run(config.output.dir, unbroken, tolerance=1e-4)


class OtherGame(Counting):
    def reset(self, prompt, seed):
        super().reset(prompt, seed)
        return " go"


class Fickle(Counting):
    """Takes its process down once, if asked to."""

    def step(self, response):
        if trouble_is_due("crash"):
            os._exit(3)
        observation, reward, _ = super().step(response)
        return observation, reward, False


async def chatty_agent(client, prompt):
    """Its requests depend on something that a checkpoint does not hold."""
    messages = [{"role": "user", "content": prompt}]
    for turn in range(int(os.environ.get("REQUESTS", 4))):
        reply = (await client.chat.completions.create(model="any", messages=messages)).choices[0].message
        messages += [reply, {"role": "user", "content": f"{os.environ.get('FOLLOW_UP', 'again')} {turn}"}]
    return len(messages)


AGENT = {"agent.function": "test_carried_episodes:chatty_agent", "agent.max_turns": 4}
FICKLE = GAME | {"agent.environment": "test_carried_episodes:Fickle"}
# For each case: the first run's settings, the resumed run's, its environment variables, and the warning.
CHANGES = {
    "fewer turns": (GAME, GAME | {"agent.max_turns": 1}, {}, "now ends earlier"),
    "shorter episodes": (GAME, GAME | {"agent.max_tokens": 3}, {}, "agent.max_tokens"),
    "shorter turns": (GAME, GAME | {"rollout.max_new_tokens": 2}, {}, "rollout.max_new_tokens"),
    "another environment": (
        GAME,
        GAME | {"agent.environment": "test_carried_episodes:OtherGame"},
        {},
        "changed",
    ),
    "no environment": (GAME, {}, {}, "changed"),
    "a new environment": ({}, GAME, {}, "changed"),
    "shorter responses": ({}, {"rollout.max_new_tokens": 1}, {}, "rollout.max_new_tokens"),
    "a crash in the replay": (FICKLE, FICKLE, {"TROUBLE": "crash"}, "now fails"),
    "fewer requests": (AGENT, AGENT, {"REQUESTS": "1"}, "behaves differently"),
    "other requests": (AGENT, AGENT, {"FOLLOW_UP": "go on"}, "other requests"),
}
DEFAULT_CHANGES = {"fewer turns", "fewer requests"}


def resume_with_a_change(before, after, fresh, variables):
    """Returns the warnings of the resumed run."""
    train(before)
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("shardline.rollout").addHandler(handler)
    flag = Path(after.output.dir).parent / "trouble"
    flag.touch()
    os.environ.update(variables, TROUBLE_FLAG=str(flag), RANK_PID="0")
    train(after)
    train(fresh)
    return [message for message in messages if "start again from their prompts" in message]


def episodes_in(samples):
    return {(sample["row"], tuple(sample["response_ids"]), sample["score"]) for sample in samples}


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [pytest.param(name, marks=[] if name in DEFAULT_CHANGES else [pytest.mark.sweep]) for name in CHANGES],
)
def test_episodes_that_no_longer_replay_start_again_from_their_prompts(model, tmp_path, change):
    """The weights stand still, so each episode must be the one that a new run with these settings has."""
    old_settings, new_settings, variables, expected_warning = CHANGES[change]
    if "agent.function" in old_settings:
        pytest.importorskip("openai")
    frozen = CARRYING | {"actor.lr": 0, "output.trackers": []}
    before = tiny_config(model, tmp_path, frozen | old_settings | {"train.steps": 1})
    # A carried group is overdue in step 3 at the latest.
    after = tiny_config(model, tmp_path, frozen | new_settings | {"train.steps": 3})
    all_at_once = {"train.steps": 1, "train.prompts_per_step": 16, "rollout.carry_over": 0}
    fresh = tiny_config(model, tmp_path / "fresh", frozen | new_settings | all_at_once)
    [warnings] = on_ranks(1, resume_with_a_change, before, after, fresh, variables)
    assert any(expected_warning in warning for warning in warnings), warnings
    _, second, third = read_samples(after.output.dir)
    assert len(second) == len(third) == 8
    assert episodes_in(second + third) <= episodes_in(read_samples(fresh.output.dir)[0])


def test_carried_groups_are_trained_on_after_carry_over_is_turned_off_with_dynamic_sampling(tiny, tmp_path):
    settings = GRPO | {"algorithm.filter_groups": "score", "output.trackers": []}
    before = tiny_config(tiny(), tmp_path, settings | {"rollout.carry_over": 0.5, "train.steps": 1})
    after = tiny_config(tiny(), tmp_path, settings | {"algorithm.filter_prompts": 2, "train.steps": 2})
    train_on(1, before, after)
    first, second = read_metrics(after.output.dir)
    assert first["rollout/carried_groups"] == 2 and second["rollout/carried_groups"] == 0
    assert second["filter/rounds"] >= 2 and second["rollout/stale_tokens"] > 0
