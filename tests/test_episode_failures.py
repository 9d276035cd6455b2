"""Episodes that raise, hang or crash: how they are scored, and that the trouble stays in them."""

import asyncio
import json
import os
import resource
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from shardline.agent.start import episode_metrics
from shardline.agent.trajectory import GenerateTurn, ReplayMismatch
from shardline.data.samples import Prompt
from shardline.engine.interface import Response, SamplingParams
from shardline.errors import StepFailed
from shardline.runtime.worker_pool import CallResult
from support.agents import call, make_agent, play, tool_results
from support.ranks import on_ranks

ENVIRONMENT = {"agent.tools": [], "agent.environment": "given:Environment", "agent.failure_score": -7}
FUNCTION = {"agent.tools": [], "agent.function": "test_episode_failures:agent", "agent.failure_score": -7}
SCORE_ERRORS = {"agent.on_error": "score", "agent.max_failures": 1}
TURNS = ["ok"] * 8


def rows_for(*faults, **columns):
    return [{"fault": fault, **columns} for fault in faults]


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Faulty:
    """Scores 3 in two steps, unless the row's `fault` names a hook and what goes wrong in it."""

    def reset(self, fault):
        self.fault = fault
        self.steps = 0
        self._misbehave("reset")

    def step(self, response):
        self.steps += 1
        if self.steps == 2:
            self._misbehave("step")
        return "next", 1, self.steps == 2

    def get_reward(self):
        self._misbehave("get_reward")
        return 1

    def close(self):
        self._misbehave("close")

    def _misbehave(self, hook):
        if self.fault == f"{hook} raises":
            raise KeyError(f"bug in {hook}")
        if self.fault == f"{hook} exits":
            os._exit(3)
        if self.fault == f"{hook} hangs":
            time.sleep(600)


def count_steps(environments):
    return [10.0 * environment.steps for environment in environments]


def check_an_environment_that_raises_stops_the_run_or_is_scored():
    faults = ["reset raises", "step raises", "step exits", "get_reward raises", "close raises"]
    for fault in faults:
        with pytest.raises(StepFailed, match=f"{fault.split()[0]} failed on row 0"):
            play(TURNS, ENVIRONMENT, rows_for(fault), environment=Faulty)

    rows = rows_for("none", *faults)
    batch = play(TURNS, ENVIRONMENT | SCORE_ERRORS, rows, 2, environment=Faulty, rewards=[count_steps])
    assert batch.scores.tolist() == [23] * 2 + [-7] * 10
    assert not any(sample.episode.steps for sample in batch.samples[2:])
    assert "bug in step" in batch.samples[4].episode.error and batch.samples[0].episode.error is None
    metrics = episode_metrics(batch)
    assert metrics["agent/failures"] == metrics["agent/exceptions"] == 10


def check_a_hook_that_times_out_is_scored_and_is_no_exception():
    rows = rows_for("reset hangs", "step hangs", "get_reward hangs", "close hangs")
    keys = ENVIRONMENT | {"agent.timeout": 1, "agent.max_failures": 0}
    batch = play(TURNS, keys, rows, environment=Faulty, rewards=[count_steps])
    assert batch.scores.tolist() == [-7, 1 + 1 + 20, 2 - 7 + 20, 3 + 20]
    metrics = episode_metrics(batch)
    assert [metrics[f"agent/{name}"] for name in ("tool_timeouts", "failures", "exceptions")] == [4, 2, 0]


def check_an_environment_whose_step_is_never_reached_is_scored():
    class Room:
        def reset(self):
            pass

        def step(self, response):
            return "", 1, True

        def look(self) -> str:
            """Looks around."""
            return "walls"

    for limit in ({"agent.max_turns": 2}, {"agent.max_tokens": 60}):
        batch = play([call("look")] * 8, ENVIRONMENT | limit, environment=Room)
        assert batch.scores.tolist() == [-7] and next(iter(limit)) in batch.samples[0].episode.error


async def agent(client, fault="none", requests=1):
    async def ask(**options):
        messages = [{"role": "user", "content": "x" * 5000 if fault == "huge prompt" else "Go"}]
        return await client.chat.completions.create(model="policy", messages=messages, **options)

    if fault == "reads calls":
        choice = (await ask(tools=[{"type": "function", "function": {"name": "look"}}])).choices[0]
        return {"score": 1, "calls": len(choice.message.tool_calls or ()), "text": choice.message.content}
    for _ in range(requests):
        await ask()
    if fault == "raises":
        raise KeyError("bug in the agent")
    if fault == "hangs in a thread":
        await asyncio.to_thread(time.sleep, 1000)
    if fault == "blocks":
        time.sleep(1000)
    while fault == "retries forever":
        with suppress(Exception):
            await ask()
    try:
        while fault.endswith("limit"):
            await ask()
    except Exception as error:
        if fault == "wraps the limit":
            raise RuntimeError("The framework has failed.") from error
    results = {
        "numpy": np.float32(5),
        "tensor": torch.tensor(5),
        "dict": {"score": 5, "acc": True},
        "wrong key": {"reward": 5},
        "nan": float("nan"),
        "text": "The final answer.",
    }
    return results.get(fault, 1)


def check_an_agents_result_is_read_like_a_reward_functions():
    batch = play(TURNS, FUNCTION, rows_for("numpy", "tensor", "dict", "text"), rewards=[lambda: 10])
    assert batch.scores.tolist() == [15, 15, 15, 10] and batch.reward_extras[2] == {"acc": 1}
    for fault, given in [("wrong key", {"rewards": [lambda: 10]}), ("nan", {}), ("text", {})]:
        with pytest.raises(StepFailed, match="not a finite number or a dict"):
            play(TURNS, FUNCTION, rows_for(fault), **given)


def check_an_agent_that_reaches_a_limit_is_scored():
    faults = ["catches the limit", "wraps the limit", "retries forever", "huge prompt"]
    batch = play(TURNS, FUNCTION | {"agent.max_turns": 2}, [*rows_for(*faults), {"requests": 3}])
    assert batch.scores.tolist() == [1, -7, -7, -7, -7]
    assert episode_metrics(batch)["agent/exceptions"] == 0


def check_an_agent_reads_a_malformed_call_as_text():
    text = call("look", "{oops")
    batch = play([text], FUNCTION, rows_for("reads calls"))
    assert batch.reward_extras == [{"calls": 0, "text": text}] and batch.samples[0].episode.errors == 1
    assert play([call("look")], FUNCTION, rows_for("reads calls")).reward_extras[0]["calls"] == 1


def drive(agent, row, record):
    """Runs an episode and appends to `record`. Entries that it already has are sent in place of new ones."""
    prompt = Prompt(0, 0, np.ones(1, np.int32), content="Go", extra=row)
    steps = agent.run_episode(prompt, 0, SamplingParams(9), "training")
    ids = np.array(agent.renderer.encode("ok</s>"), np.int32)
    result = None
    position = 0
    try:
        while True:
            action = steps.send(result)
            if isinstance(action, GenerateTurn):
                result = Response(0, ids, np.zeros(len(ids), np.float32), "stop")
                continue
            result = [future.result(60) for future in action.futures]
            if action.recorded:
                if position == len(record):
                    record.append(json.loads(json.dumps(result)))
                result = [CallResult(*fields) for fields in record[position]]
                position += 1
    except StopIteration as stop:
        return stop.value


def check_a_replay_follows_its_record_or_raises():
    environment_record = []
    with closing(make_agent(ENVIRONMENT, environment=Faulty)) as games:
        for _ in range(2):
            assert drive(games, {"fault": "none"}, environment_record).episode.reward == 3
        values = ["", ["next", 1.0, False], ["next", 1.0, True]]
        assert environment_record == [[[{"value": value}, "", False]] for value in values]
        with pytest.raises(ReplayMismatch):
            drive(games, {"fault": "none"}, [[[{"value": " in another world"}, "", False]]])

    record = []
    with closing(make_agent(FUNCTION)) as function:
        for _ in range(2):
            assert drive(function, {"requests": 3}, record).episode.turns == 3
        for row, other_record in [({"requests": 1}, record), ({}, environment_record)]:
            with pytest.raises(ReplayMismatch):
                drive(function, row, other_record)


def check_agent_functions():
    """These share a rank, because each new rank takes seconds to import the client."""
    check_an_agents_result_is_read_like_a_reward_functions()
    check_an_agent_that_reaches_a_limit_is_scored()
    check_an_agent_reads_a_malformed_call_as_text()
    check_a_replay_follows_its_record_or_raises()


@pytest.mark.parametrize(
    "check",
    [
        check_an_environment_that_raises_stops_the_run_or_is_scored,
        check_a_hook_that_times_out_is_scored_and_is_no_exception,
        check_an_environment_whose_step_is_never_reached_is_scored,
        check_agent_functions,
    ],
)
def test_failed_episodes(check):
    on_ranks(1, check)


def scores_or_error(keys, rows, **given):
    try:
        return play(TURNS, keys, rows, **given).scores.tolist()
    except StepFailed as error:
        return str(error)


def play_faulty(*faults):
    return scores_or_error(ENVIRONMENT | {"agent.on_error": "score"}, rows_for(*faults), environment=Faulty)


def test_max_failures_is_a_share_of_the_whole_step():
    # The two ranks take alternate rows, so one of them sees nothing but failures.
    assert on_ranks(2, play_faulty, "step raises", "none", "step raises", "none") == [[-7, 3, -7, 3]] * 2
    first, second = on_ranks(2, play_faulty, "none", "step raises", "reset raises", "reset raises")
    assert first == second and "3 of 4 episodes" in first and "bug in step" in first


def play_hanging_agents(episodes_per_process):
    keys = FUNCTION | SCORE_ERRORS | {"agent.timeout": 2, "agent.episodes_per_process": episodes_per_process}
    return play(TURNS, keys, rows_for("hangs in a thread", "blocks", "raises", "none"))


@pytest.mark.parametrize("episodes_per_process", [1, pytest.param(4, marks=pytest.mark.sweep)])
def test_an_agent_that_hangs_is_a_counted_timeout(episodes_per_process):
    [batch] = on_ranks(1, play_hanging_agents, episodes_per_process)
    assert batch.scores.tolist() == [-7, -7, -7, 1]
    assert [sample.episode.timeouts for sample in batch.samples] == [1, 1, 0, 0]


def wait_longer_than_the_timeout():
    with closing(make_agent(FUNCTION | {"agent.timeout": 1.5})) as function:
        steps = function.run_episode(Prompt(0, 0, np.ones(1, np.int32)), 0, SamplingParams(9), "training")
        request = next(steps).futures[0].result(60)
        time.sleep(2)
        steps.send([request])
        wait = steps.send(Response(0, np.ones(1, np.int32), np.zeros(1, np.float32), "stop"))
        return wait.futures[0].result(60)


def test_an_agents_clock_stands_still_while_it_waits_for_the_policy():
    [result] = on_ranks(1, wait_longer_than_the_timeout)
    assert not result.timed_out and result.value["score"] == 1


class Ledger:
    """Keeps its state in an object that only one thread may use."""

    def reset(self, fault):
        self.fault = fault
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table entries (amount)")

    def add(self, risky: bool) -> str:
        """Adds an entry.

        Args:
            risky: Whether the row's fault strikes.
        """
        fault = self.fault if risky else "none"
        if fault == "exits":
            os._exit(3)
        if fault == "holds the GIL":
            sum(range(10**15))
        while fault == "loops":
            pass
        time.sleep(600 if fault == "sleeps" else 0.05)
        self.database.execute("insert into entries values (1)")
        return str(os.getpid())

    def get_reward(self):
        return self.database.execute("select count(*) from entries").fetchone()[0]


def play_in_one_process(fault):
    turns = [call("add", json.dumps({"risky": risky})) for risky in (False, True, False)]
    keys = ENVIRONMENT | {"agent.episodes_per_process": 4, "agent.timeout": 1}
    return play([*turns, "ok"], keys, rows_for("none", fault, "none", "none"), environment=Ledger)


@pytest.mark.parametrize(
    "fault", ["none", "exits", "loops", "sleeps", pytest.param("holds the GIL", marks=pytest.mark.sweep)]
)
def test_episodes_that_share_a_process_are_not_harmed_by_one_of_them(fault):
    [batch] = on_ranks(1, play_in_one_process, fault)
    assert batch.scores.tolist() == [3, 3 if fault == "none" else 2, 3, 3]
    mishaps = [sample.episode.errors + sample.episode.timeouts for sample in batch.samples]
    assert mishaps == [0, fault != "none", 0, 0]
    if fault == "none":
        assert len({pid for sample in batch.samples for pid in tool_results(sample)}) == 1


class WithServer:
    """Starts two servers through a shell. One of them leaves the worker's session, as a daemon does."""

    def reset(self, fault, folder):
        self.fault = fault
        self.folder = Path(folder)
        command = "sleep 600 >/dev/null & echo $!; setsid sleep 600 >/dev/null & echo $!"
        self.servers = subprocess.check_output(command, shell=True, text=True)
        (self.folder / fault).write_text(self.servers)

    def step(self, response):
        if self.fault == "crashes":
            eventually((self.folder / "survives").exists)
            (self.folder / "crashed").write_text(self.servers)
            os._exit(3)
        crashed = self.folder / "crashed"
        eventually(lambda: crashed.exists() and crashed.read_text())
        eventually(lambda: not any(is_running(int(pid)) for pid in crashed.read_text().split()))
        time.sleep(0.2)
        return "", sum(is_running(int(pid)) for pid in self.servers.split()), True


def play_with_servers(folder):
    rows = rows_for("crashes", "survives", folder=str(folder))
    return scores_or_error(ENVIRONMENT | SCORE_ERRORS, rows, environment=WithServer)


def test_only_the_servers_of_a_lost_worker_are_killed(tmp_path):
    assert on_ranks(1, play_with_servers, tmp_path) == [[-7, 2]]
    assert not any(is_running(int(pid)) for file in tmp_path.iterdir() for pid in file.read_text().split())


def play_with_few_open_files(keys, can_be_raised):
    limit = psutil.Process().num_fds() + 30
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit if can_be_raised else limit))
    given = {} if "agent.function" in keys else {"environment": Faulty}
    return scores_or_error(keys | SCORE_ERRORS, rows_for("none") * 36, **given)


def test_the_limit_on_open_files_is_raised_or_named():
    assert on_ranks(1, play_with_few_open_files, ENVIRONMENT, True) == [[3] * 36]
    for keys in (ENVIRONMENT, FUNCTION | {"agent.episodes_per_process": 4}):
        [message] = on_ranks(1, play_with_few_open_files, keys, False)
        assert "limit on open files" in message and "ulimit -n" in message
