"""`debug=true`, and what `breakpoint()` does with and without it."""

import os
import pty
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from pexpect.fdpexpect import fdspawn

import shardline
from shardline.errors import UserError
from support import debugged
from support.agents import APPENDING, CALL, call, make_agent, play, save_agent_model
from support.episode_runs import ONE_UPDATE, TOOLS, stop_after
from support.jobs import Job, shell_environment
from support.ranks import on_ranks
from support.runs import read_metrics, tiny_config, train
from support.survival import assert_same_run

QUICK = ONE_UPDATE | {"train.steps": 1}
STOPS_EVERYWHERE = QUICK | {
    "debug": True,
    "reward.function": ["support.debugged:stopping_reward", "support.debugged:stopping_async_reward"],
    "agent.tools": ["support.debugged:dawdle"],
    "agent.environment": "support.debugged:StoppingGame",
    "agent.max_turns": 3,
    "data.max_prompt_tokens": 64,
    "reward.timeout": 0.001,
    "agent.timeout": 0.001,
}
AGENT = QUICK | {"agent.function": "support.debugged:stopping_agent", "agent.max_turns": 1}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("caller"), APPENDING, ["</s>", CALL])


def train_with_and_without_debug(config, switched_config):
    train(config)
    assert not debugged.CALLS
    stop_after(replace(switched_config, debug=True), 1)
    assert set(debugged.CALLS) == {os.getpid()}
    stop_after(switched_config, 2)
    train(replace(switched_config, debug=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "game", "settings"),
    [
        (1, "GlobalGame", {}),
        pytest.param(2, "CarelessGame", {"rollout.carry_over": 1.0}, marks=pytest.mark.sweep),
    ],
)
def test_a_run_is_the_same_when_debug_is_switched_at_each_resume(caller, tmp_path, ranks, game, settings):
    settings = TOOLS | ONE_UPDATE | settings
    settings["agent.environment"] = f"support.debugged:{game}"
    settings["reward.function"] = "support.debugged:careless_reward"
    configs = [tiny_config(caller, tmp_path / name, settings) for name in ("plain", "switched")]
    on_ranks(ranks, train_with_and_without_debug, *configs)
    assert_same_run(tmp_path / "switched/run", tmp_path / "plain/run", 1e-4)


OWN_CLIENT = """
import json, os, urllib.request
IMPORT_TIME_KEY = os.environ.get("OPENAI_API_KEY")

def agent(name):
    import own_client
    for key in (os.environ["OPENAI_API_KEY"], own_client.IMPORT_TIME_KEY):
        body = json.dumps({"messages": [{"role": "user", "content": name}]}).encode()
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        urllib.request.urlopen(urllib.request.Request(url, body, {"Authorization": f"Bearer {key}"}))
    os.chdir("/")
    return os.getpid()

def reward():
    return float(os.environ["OPENAI_API_KEY"] == IMPORT_TIME_KEY == "own key")
"""


def check_agent_with_own_client(folder):
    from shardline.plugins import load_function

    Path(folder, "own_client.py").write_text(OWN_CLIENT)
    os.environ["OPENAI_API_KEY"] = "own key"
    reward = load_function(f"{folder}/own_client.py:reward")
    keys = {"agent.tools": [], "agent.function": f"{folder}/own_client.py:agent", "debug": True}
    rows = [{"name": name} for name in "abc"]
    os.chdir(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardline.agent.function_agent.takes_client", lambda *_: False)
        batch = play(["one", "two"], keys, rows, rewards=[reward])
    assert [sample.episode.messages[0]["content"] for sample in batch.samples] == ["a", "b", "c"]
    assert [sample.episode.turns for sample in batch.samples] == [2, 2, 2]
    assert batch.reward_parts == [{"reward": 1.0, "environment": os.getpid()}] * 3
    assert Path.cwd() == folder

    keys["agent.function"] = f"{folder}/own_client.py:reward"
    with pytest.raises(UserError, match=r"debug=true cannot be combined with rollout\.carry_over"):
        make_agent(keys | {"rollout.carry_over": 1.0})


def test_an_agent_with_its_own_client_reaches_the_endpoint_and_a_reward_keeps_the_users_key(tmp_path):
    on_ranks(1, check_agent_with_own_client, tmp_path)


def check_breakpoints_without_debug():
    keeps_going = {"reward.on_error": "score", "agent.on_error": "score"}
    cases = [
        (["a"], {}, {"tools": [debugged.dawdle], "rewards": [debugged.stopping_reward]}),
        (["a"], {}, {"tools": [debugged.dawdle], "rewards": [debugged.stopping_async_reward]}),
        ([call("dawdle", '{"word": "a"}'), "b"], {}, {"tools": [debugged.dawdle]}),
        (["a"], {"agent.tools": [], "agent.episodes_per_process": 2}, {"environment": debugged.StoppingGame}),
    ]
    for texts, keys, given in cases:
        if "environment" in given:
            keys["agent.environment"] = "given"
        with pytest.raises(UserError, match=r"debugged.py, line \d+\).*Set debug=true"):
            play(texts, keeps_going | keys, **given)
    os.environ["PYTHONBREAKPOINT"] = "0"
    assert play(["a"], tools=[debugged.dawdle], rewards=[debugged.stopping_reward]).scores.tolist() == [1.0]


def test_without_debug_a_breakpoint_names_the_setting_whatever_catches_it():
    on_ranks(1, check_breakpoints_without_debug)


@pytest.fixture
def terminal():
    """The user's end of a real terminal. `path` names the other end."""
    ours, theirs = pty.openpty()
    screen = fdspawn(ours, encoding="utf-8", timeout=300)
    screen.path = os.ttyname(theirs)
    screen.logfile_read = sys.stdout
    yield screen
    os.close(theirs)
    screen.close()


def train_in_terminal(path, config, *callbacks):
    descriptor = os.open(path, os.O_RDWR | os.O_NOCTTY)
    for stream in (0, 1, 2):
        os.dup2(descriptor, stream)
    sys.stdin = open(0)  # noqa: SIM115 - multiprocessing has replaced it
    sys.stdout.reconfigure(line_buffering=True)
    shardline.train(config, callbacks=callbacks)


def visit_breakpoints(terminal, count, pause=0):
    """Steps once at each breakpoint, reads a local variable, and continues. Returns the variable's values."""
    secrets = []
    for _ in range(count):
        terminal.expect_exact("(Pdb) ")
        time.sleep(pause)
        pause = 0
        terminal.sendline("next")
        terminal.expect_exact("(Pdb) ")
        terminal.sendline("p secret")
        terminal.expect(r"'([\w ]+ on rank \d)'")
        secrets.append(terminal.match[1])
        terminal.expect_exact("(Pdb) ")
        terminal.sendline("continue")
    return sorted(secrets)


def expected_secrets(ranks):
    places = ("async reward", "environment", "reward", "tool")
    return [f"{place} on rank {rank}" for place in places for rank in range(ranks)]


def test_breakpoints_wait_in_a_terminal(caller, tmp_path, terminal):
    config = tiny_config(caller, tmp_path, STOPS_EVERYWHERE)
    with Job(tmp_path, 1, train_in_terminal, terminal.path, config) as job:
        assert visit_breakpoints(terminal, 4) == expected_secrets(1)
        terminal.expect("Finished after step 1")
        assert job.statuses() == [0]
    [metrics] = read_metrics(tmp_path / "run")
    assert metrics["reward/timeouts"] == metrics["agent/tool_timeouts"] == 0


def stopping_callback(step, metrics):
    debugged.stop_once("callback")


def test_a_breakpoint_in_a_callback_works_without_debug_and_names_it(tiny, tmp_path, terminal):
    config = tiny_config(tiny(), tmp_path, QUICK)
    with Job(tmp_path, 1, train_in_terminal, terminal.path, config, stopping_callback) as job:
        terminal.expect("Without debug=true")
        assert visit_breakpoints(terminal, 1) == ["callback on rank 0"]
        terminal.expect("Finished after step 1")
        assert job.statuses() == [0]


@pytest.mark.parametrize("has_terminal", [True, False])
def test_quitting_the_debugger_or_having_no_input_ends_the_run(caller, tmp_path, terminal, has_terminal):
    config = tiny_config(caller, tmp_path, STOPS_EVERYWHERE | {"agent.on_error": "score"})
    arguments = (train_in_terminal, terminal.path, config) if has_terminal else (train_without_input, config)
    with Job(tmp_path, 1, *arguments) as job:
        if has_terminal:
            terminal.expect_exact("(Pdb) ")
            terminal.sendline("quit")
            terminal.expect("You have quit the debugger")
        assert job.statuses() == [2]
        assert has_terminal or "The debugger got no input" in job.output


def train_without_input(config):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    train(config)


@pytest.mark.sweep
def test_an_agent_with_a_client_stops_in_a_terminal(caller, tmp_path, terminal):
    config = tiny_config(caller, tmp_path, AGENT | {"debug": True})
    with Job(tmp_path, 1, train_in_terminal, terminal.path, config) as job:
        assert visit_breakpoints(terminal, 1) == ["agent on rank 0"]
        terminal.expect("Finished after step 1")
        assert job.statuses() == [0]
    on_ranks(1, train_past_breakpoints, tiny_config(caller, tmp_path / "plain", AGENT))
    assert_same_run(tmp_path / "run", tmp_path / "plain/run", 1e-4)


def train_past_breakpoints(config):
    with pytest.raises(UserError, match="Set debug=true"):
        train(config)
    os.environ["PYTHONBREAKPOINT"] = "0"
    train(config)


@pytest.mark.sweep
def test_ranks_take_turns_under_torchrun_and_the_watchdog_waits(caller, tmp_path, terminal):
    tiny_config(caller, tmp_path, STOPS_EVERYWHERE | {"parallel.timeout": 1, "train.prompts_per_step": 8})
    command = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2", "-m", "shardline"]
    with open(terminal.path, "r+b", buffering=0, opener=open_terminal) as device:
        streams = {"stdin": device, "stdout": device, "stderr": device}
        command += ["--config", "config.yaml"]
        torchrun = subprocess.Popen(command, cwd=tmp_path, env=shell_environment(), **streams)
    try:
        assert visit_breakpoints(terminal, 8, pause=8) == expected_secrets(2)
        terminal.expect("Finished after step 1")
        assert torchrun.wait(120) == 0
    finally:
        torchrun.terminate()
        torchrun.wait()


def open_terminal(path, flags):
    return os.open(path, flags | os.O_NOCTTY)


def fail_at_a_prompt(config):
    sys.ps1 = ">>> "
    with pytest.raises(UserError, match="ZeroDivisionError") as caught:
        shardline.train(config, lambda: 1 / 0)
    assert type(caught.value) is UserError
    with pytest.raises(KeyboardInterrupt):
        shardline.train(config, callbacks=[lambda *_: os.kill(os.getpid(), signal.SIGINT)])


def test_an_interactive_session_is_never_asked_to_exit(tiny, tmp_path):
    on_ranks(1, fail_at_a_prompt, tiny_config(tiny(), tmp_path, ONE_UPDATE))


class Notebook:
    def __init__(self, client):
        self.client = client

    def run(self, code, answers=None):
        """Runs a cell, and types the `answers` at its prompts. Returns the kernel's reply and the output."""
        output = []
        reply = self.client.execute_interactive(
            code,
            timeout=400,
            allow_stdin=answers is not None,
            stdin_hook=lambda _: self.client.input(answers.pop(0)),
            output_hook=lambda message: output.append(message["content"].get("text", "")),
        )
        print("".join(output), reply["content"].get("evalue"))
        assert not answers
        return reply["content"], "".join(output)


@pytest.fixture
def notebook(tmp_path):
    from jupyter_client.manager import start_new_kernel

    environment = shell_environment(IPYTHONDIR=tmp_path / "ipython")
    manager, client = start_new_kernel(startup_timeout=200, cwd=str(tmp_path), env=environment)
    yield Notebook(client)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.sweep
def test_daily_work_in_a_notebook(caller, tmp_path, notebook):
    tiny_config(caller, tmp_path, STOPS_EVERYWHERE)
    tiny_config(caller, tmp_path / "agent", AGENT | {"debug": True})
    notebook.run("import shardline\nfrom support import debugged")
    cell = "debugged.CALLS.clear()\nshardline.train(shardline.load_config('config.yaml', {}))"

    reply, output = notebook.run(cell.format(["debug=false", "agent.timeout=60"]))
    assert reply["ename"] == "UserError" and "Set debug=true" in reply["evalue"]
    assert "To exit" not in output
    reply, _ = notebook.run(cell.format([]))  # As nbclient runs it.
    assert reply["ename"] == "UserError" and "got no input" in reply["evalue"]

    reply, output = notebook.run(cell.format([]), ["p secret", "c"] * 4)
    assert reply["status"] == "ok"
    assert all(f"'{secret}'" in output for secret in expected_secrets(1))
    reply, output = notebook.run(cell.format([]))
    assert reply["status"] == "ok" and "This run is already finished" in output

    reply, output = notebook.run("shardline.train('agent/config.yaml')", ["p secret", "c"])
    assert reply["status"] == "ok" and "'agent on rank 0'" in output
    own_cell = "def from_a_cell():\n    breakpoint()\n    return 1\n"
    own_cell += "debugged.CALLS += ['tool', 'environment']\n"
    own_cell += "shardline.train('config.yaml', from_a_cell, restart=True)"
    reply, output = notebook.run(own_cell, ["q"])
    assert reply["ename"] == "UserError" and "You have quit" in reply["evalue"]
    assert "from_a_cell" in output
