"""What a script or a notebook does between two runs, and the text that an episode's reward reads."""

import os

import pytest

import shardline
from shardline.config.arguments import resolve_arguments
from shardline.plugins import load_function
from support.agents import Counting, call, dawdle, play
from support.ranks import on_ranks

SETTINGS = ["data.train=prompts.txt", "reward.function=gsm8k"]


def resolved(config, validation=None, tools=(), environment=None):
    return resolve_arguments(config, None, None, validation, tools, environment, (), needs_reward=True)[0]


@pytest.mark.parametrize(
    ("key", "given"),
    [
        ("agent.max_turns", {"environment": Counting}),
        ("agent.timeout", {"tools": [dawdle]}),
        ("output.validate_every", {"validation": ["a prompt"]}),
    ],
)
def test_an_override_may_belong_to_a_later_argument(caplog, key, given):
    config = shardline.load_config(None, [*SETTINGS, f"{key}=3"])
    section, name = key.split(".")
    assert getattr(getattr(resolved(config, **given), section), name) == 3
    assert "no effect" not in caplog.text
    resolved(config)
    assert f"{key} has no effect" in caplog.text


def test_an_edited_file_is_imported_again_and_an_unchanged_one_is_not(tmp_path):
    file = tmp_path / "edited_reward.py"
    file.write_text("def score(): return 1")
    first = load_function(f"{file}:score")
    assert load_function(f"{file}:score") is first
    times = (file.stat().st_atime_ns, file.stat().st_mtime_ns)
    file.write_text("def score(): return 2")
    os.utime(file, ns=times)
    assert load_function(f"{file}:score")() == 2


def texts_of_an_episode():
    def reward(model_text, solution_str):
        return {"score": 0, "model_text": model_text, "solution_str": solution_str}

    return play([call("dawdle", '{"word": "no"}'), "done"], tools=[dawdle], rewards=[reward]).reward_extras


def test_model_text_leaves_out_what_a_tool_has_said():
    [[texts]] = on_ranks(1, texts_of_an_episode)
    assert texts["model_text"] == call("dawdle", '{"word": "no"}') + "\ndone"
    assert "ononon" in texts["solution_str"]
