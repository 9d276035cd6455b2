"""Agents and environments that were written for other libraries train unchanged.

Run tools/agents-env.sh, and then: .venv-agents/bin/python -m pytest tests/extra/test_agent_sdks.py
"""

import json
import os
from pathlib import Path

import pytest

pytest.importorskip("anthropic", reason="needs the environment from tools/agents-env.sh")
pytest.importorskip("reasoning_gym", reason="needs the environment from tools/agents-env.sh")

from shardline.config.load import load_config
from support.agents import APPENDING, CALL, REVEALING, call, play, save_agent_model, tool_results
from support.episode_runs import ONE_UPDATE
from support.ranks import on_ranks
from support.runs import read_metrics, read_samples, tiny_config, train

ROOT = Path(__file__).parents[2]
AGENTS = ROOT / "tests/support/sdk_agents"
EXAMPLES = ROOT / "examples/agents"
CLIENT_ROWS = [
    {"api": api, "stream": stream} for api in ("chat", "responses", "messages") for stream in (False, True)
]
FRAMEWORK_ROWS = [{"stream": False}, {"stream": True}]
ROWS = {"official_clients": CLIENT_ROWS, "with_agents_sdk": FRAMEWORK_ROWS, "with_langgraph": FRAMEWORK_ROWS}


def turn_tracing_settings_off():
    for name in list(os.environ):
        if name.startswith(("LANGSMITH_", "LANGCHAIN_", "OPENAI_")):
            del os.environ[name]


def check_training(model, folder, name):
    rows = [{"prompt": f"row {index}", **row} for index, row in enumerate(ROWS[name])]
    keys = ONE_UPDATE | {
        "agent.function": f"{AGENTS / name}.py:agent",
        "agent.max_turns": 3,
        "agent.concurrency": 2,
        "agent.failure_score": -1,
        "reward.function": None,
        "rollout.samples_per_prompt": 4,
        "train.prompts_per_step": len(rows),
        "train.steps": 2,
    }
    config = tiny_config(model, folder, keys)
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    result = train(config)  # agent.on_error is "stop", so no agent has raised for a cause of its own.
    assert result.metrics["actor/grad_norm"] > 0

    conversations = [sample["messages"] for step in read_samples(folder / "run") for sample in step]
    assert len(conversations) == 2 * 4 * len(rows)
    with_results = [messages for messages in conversations if any(m["content"] == "os" for m in messages)]
    assert {messages[0]["content"] for messages in with_results} == {row["prompt"] for row in rows}


def check_the_same_tokens_through_every_client():
    keys = {"agent.tools": [], "agent.function": f"{AGENTS}/official_clients.py:agent"}
    batch = play([f"<think>Hm</think>Wait{CALL}", CALL * 2, "Done"], keys, CLIENT_ROWS, template=REVEALING)
    assert batch.scores.tolist() == [4] * 6
    assert len({(*sample.prompt.ids, *sample.ids) for sample in batch.samples}) == 1
    assert tool_results(batch.samples[0]) == ["os"] * 3
    assert not any(sample.forks for sample in batch.samples)


def check_the_examples_agents():
    for name in ("agents_sdk", "langgraph"):
        config = load_config(EXAMPLES / f"{name}.yaml")
        keys = {"agent.tools": [], "agent.function": config.agent.function}
        batch = play([call("multiply", '{"a": 6, "b": 7}'), "42"], keys, [{"answer": 42}])
        assert tool_results(batch.samples[0]) == ["42"]
        assert batch.scores.tolist() == pytest.approx([1 - 2 / 500])


def check_the_examples_configs(model, folder):
    """Each config in examples/agents trains for two steps, with the tiny model in place of its own."""
    files = sorted(EXAMPLES.glob("*.yaml"))
    assert files
    for file in files:
        run = folder / file.stem
        # The tiny tokenizer has one token for each character, so prompts are longer than usual.
        overrides = [f"model.path={model}", "data.max_prompt_tokens=512", "rollout.max_new_tokens=8"]
        train(load_config(file, [*overrides, "train.steps=2", f"output.dir={run}"]))
        metrics = read_metrics(run)
        assert [row["step"] for row in metrics] == [1, 2], file.name
        assert [row["agent/exceptions"] for row in metrics] == [0, 0], file.name


def check_agents(folder):
    """These share a rank, because importing the libraries takes longer than the checks."""
    turn_tracing_settings_off()
    check_the_same_tokens_through_every_client()
    check_the_examples_agents()
    model = save_agent_model(folder / "model", APPENDING, ["</s>", CALL])
    for name in ROWS:
        check_training(model, folder / name, name)
    check_the_examples_configs(save_agent_model(folder / "plain_model", APPENDING, ["</s>"]), folder)


def check_environments():
    import reasoning_gym
    from gem.envs.game_env.guess_the_number import GuessTheNumberEnv

    environment = load_config(EXAMPLES / "reasoning_gym.yaml").agent.environment
    entry = reasoning_gym.create_dataset("gcd", size=1, seed=3, max_value=12)[0]
    keys = {"agent.tools": [], "agent.environment": environment}
    for answer, score in [(f"It is {entry['answer']}.", 1), ("no", 0)]:
        batch = play([answer], keys, [{"task": "gcd", "seed": 3}])
        assert entry["question"] in batch.samples[0].prompt.text
        assert batch.scores.tolist() == [score]

    game = GuessTheNumberEnv()
    game.reset(seed=3)
    guesses = [f"\\boxed{{{number}}}" for number in (game.game_number % 20 + 1, game.game_number)]
    steps = [game.step(guess) for guess in guesses]
    keys = {"agent.tools": [], "agent.environment": "gem.envs.game_env.guess_the_number:GuessTheNumberEnv"}
    batch = play(guesses, keys, [{"seed": 3}])
    messages = batch.samples[0].episode.messages
    assert "Guess The Number" in messages[0]["content"] and messages[2]["content"] == steps[0][0]
    assert batch.scores.tolist() == pytest.approx([sum(step[1] for step in steps)])


def test_agents_of_the_official_clients_the_agents_sdk_and_langgraph_train(tmp_path):
    on_ranks(1, check_agents, tmp_path)


def test_reasoning_gym_and_gem_run_unchanged():
    on_ranks(1, check_environments)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["agents_sdk", "langgraph", "reasoning_gym"])
def test_an_example_trains_its_real_model(tmp_path, name):
    config = load_config(EXAMPLES / f"{name}.yaml", ["train.steps=1", f"output.dir={tmp_path}/run"])
    metrics = on_ranks(1, train_without_tracing, config)[0]
    assert metrics["agent/exceptions"] == 0
    assert metrics["actor/grad_norm"] > 0
    assert (metrics["agent/tool_calls"] > 0) == bool(config.agent.function)


def train_without_tracing(config):
    turn_tracing_settings_off()
    return train(config).metrics
