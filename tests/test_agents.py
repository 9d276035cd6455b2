"""Whole runs of episodes, against plain transformers and across layouts."""

import os
import re
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from shardline.config.user_objects import UserObjects
from shardline.errors import UserError
from shardline.trials import preview
from support.agents import APPENDING, CALL, FORGETTING, Counting, save_agent_model
from support.episode_runs import GAME, ONE_UPDATE, TOOLS, step_against_plain, stop_after
from support.ranks import on_ranks
from support.runs import read_metrics, tiny_config, train, train_on
from support.steps import start_run, take_step
from support.survival import assert_same_run


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("caller"), APPENDING, ["</s>", CALL])


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("thinker"), FORGETTING, ["</s>", "</think>"])


def test_a_template_that_appends_gives_the_plain_gradient_and_no_history_is_computed_twice(caller, tmp_path):
    config = tiny_config(caller, tmp_path, TOOLS | ONE_UPDATE | {"rollout.drafting": False})
    [(batch, computed)] = on_ranks(1, step_against_plain, config)
    assert not any(sample.forks for sample in batch.samples)
    assert any(
        message["content"] == "ososos" for sample in batch.samples for message in sample.episode.messages
    )
    assert computed <= sum(len(sample.prompt.ids) + len(sample.ids) for sample in batch.samples)


@pytest.mark.parametrize("packs", [True, False])
def test_a_template_that_drops_thinking_forks_and_gives_the_plain_gradient(thinker, tmp_path, packs):
    batch, _ = on_ranks(2, step_against_plain, tiny_config(thinker, tmp_path, GAME | ONE_UPDATE), packs)[0]
    assert any(len(sample.forks) == 2 for sample in batch.samples)
    assert any("reasoning_content" in message for s in batch.samples for message in s.episode.messages[:-2])


@pytest.mark.slow
@pytest.mark.parametrize("carry_over", [pytest.param(0, marks=pytest.mark.sweep), 0.5])
def test_ppo_on_episodes_is_the_same_on_any_layout_and_after_a_resume(caller, tmp_path, carry_over):
    keys = TOOLS | {"rollout.carry_over": carry_over, "train.steps": 4}
    one = tiny_config(caller, tmp_path / "one", keys)
    four = tiny_config(caller, tmp_path / "four", keys | {"parallel.sequence": 2, "agent.concurrency": 1})
    train_on(1, one)
    on_ranks(4, stop_after, four, 2)
    train_on(2, replace(four, parallel=one.parallel))
    assert_same_run(one.output.dir, four.output.dir, 1e-4)
    lines = read_metrics(one.output.dir)
    assert all(
        line["agent/tool_calls"] > 0 and line["training/rollout_logprob_gap/max"] < 1e-4 for line in lines
    )
    assert (sum(line.get("rollout/stale_tokens", 0) for line in lines) > 0) == bool(carry_over)


def rewards_of(config):
    with ExitStack() as stack:
        return take_step(start_run(config, stack))[0]


def test_a_steps_reward_lands_on_its_turns_last_token(thinker, tmp_path):
    [batch] = on_ranks(
        1, rewards_of, tiny_config(thinker, tmp_path, GAME | {"kl.coef": 0, "reward.function": None})
    )
    for sample, rewards in zip(batch.samples, batch.rewards.split(batch.lengths.tolist()), strict=True):
        ends = torch.from_numpy(sample.loss_mask & ~np.append(sample.loss_mask[1:], False))[sample.loss_mask]
        counts = [int(message["content"][4:]) for message in sample.episode.messages[2::2]]
        expected = torch.zeros_like(rewards).masked_scatter(ends, torch.tensor(counts) % 3 / 4)
        expected[-1] += len(counts) / 10
        assert_close(rewards, expected)


class Failing(Counting):
    def reset(self, prompt, seed):
        os.close(os.open(f"{os.environ['CLOSED']}/../made-{os.getpid()}-{time.monotonic_ns()}", os.O_CREAT))
        if os.path.exists(os.environ["CLOSED"] + "/../broken"):
            raise KeyError("no such level")
        return super().reset(prompt, seed)


def fail_in_step_two(config, folder):
    os.environ["CLOSED"] = str(folder / "closed")
    with pytest.raises(UserError) as caught:
        train(config, UserObjects(environment=Failing, callbacks=[lambda *_: (folder / "broken").touch()]))
    return str(caught.value)


def test_a_fault_in_reset_saves_stops_all_ranks_and_closes_every_environment(thinker, tmp_path):
    (tmp_path / "closed").mkdir()
    config = tiny_config(thinker, tmp_path, GAME | {"rollout.carry_over": 0.5})
    for message in on_ranks(2, fail_in_step_two, config, tmp_path):
        assert (
            "reset failed on row" in message and "no such level" in message and "Step 1 is saved" in message
        )
    assert len(list((tmp_path / "closed").iterdir())) == len(list(tmp_path.glob("made-*"))) > 12


async def own_agent(client, prompt):
    messages = [{"role": "user", "content": prompt}]
    for turn in range(5):  # more than agent.max_turns allows
        reply = (await client.chat.completions.create(model="any", messages=messages)).choices[0].message
        messages += [reply, {"role": "user", "content": f"again {turn}"}]
        if turn == 1:
            messages[0] = {"role": "user", "content": f"{prompt} no"}  # it edits its history
        if len(prompt) < 4:
            return len(reply.content)


def test_a_users_own_agent_is_trained_under_the_contexts_that_it_asked_with(caller, tmp_path):
    pytest.importorskip("openai")
    keys = {"agent.function": "test_agents:own_agent", "agent.max_turns": 3, "train.prompts_per_step": 8}
    batch, _ = on_ranks(2, step_against_plain, tiny_config(caller, tmp_path, keys | ONE_UPDATE))[0]
    for sample, parts in zip(batch.samples, batch.reward_parts, strict=True):
        short = len(sample.episode.messages[0]["content"]) < 4
        assert sample.episode.turns == (1 if short else 3) and bool(sample.forks) != short
        assert parts["environment"] == (len(sample.episode.messages[1]["content"]) if short else 0.0)


def test_a_preview_shows_the_prompt_with_its_tools_and_what_reset_added(caller, tmp_path):
    [text] = on_ranks(1, preview, tiny_config(caller, tmp_path, TOOLS))
    assert (
        re.search(r"#dawdle<s>u:.* from \d</s>\n<s>a:\[the response begins here\]", text)
        and '"environment": ' in text
    )
