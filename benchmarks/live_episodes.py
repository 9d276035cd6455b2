"""Measures what thousands of live episodes of a light environment cost, and what a killed rank leaves behind.

A scripted policy stands in for the engine, so the figures cover the scheduler, the episodes and their
workers. Memory is the proportional set size (PSS) of the rank and all its descendants while every episode is
live, less the same figure before the first episode. Time is the CPU time of the same processes.
"""

import argparse
import os
import signal
import sys
import time
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil
from kit.ranks import CONTEXT

from shardline.config.episode_memory import live_episode_bytes
from shardline.parallel.mesh import Mesh
from support.agents import ScriptedEngine, make_agent, scripted_batch

TURNS = 4
MAX_BYTES = 10**9
MAX_GROWTH = 1.25  # Of the CPU time per episode, from a quarter of the episodes to all. It allows for noise.
MAX_SECONDS_TO_END = 10


class Counter:
    def reset(self, seed: int) -> str:
        self.count = seed % 10
        return f" from {self.count}"

    def step(self, response: str) -> tuple[str, float, bool]:
        self.count += len(response)
        return f"now {self.count}", 1.0, False


class Cost(NamedTuple):
    memory_bytes: int
    estimated_bytes: int
    cpu_seconds: float
    processes: int


def process_tree() -> list[psutil.Process]:
    rank = psutil.Process()
    return [rank, *rank.children(recursive=True)]


def memory_bytes() -> int:
    return sum(process.memory_full_info().pss for process in process_tree())


def cpu_seconds() -> float:
    return sum(process.cpu_times().user + process.cpu_times().system for process in process_tree())


class HoldingEngine(ScriptedEngine):
    """Holds back every last turn until all episodes have asked for theirs, and then calls `at_peak`."""

    def __init__(self, tokenizer: Any, episodes: int, at_peak: Any) -> None:
        super().__init__(tokenizer, ["a short answer</s>"] * TURNS)
        self.episodes = episodes
        self.at_peak = at_peak

    def run(self, feed: Any) -> None:
        held: list[Any] = []
        finished: list[Any] = []
        while True:
            requests, _ = feed.poll(finished, {request.key: 0 for request in held}, self.episodes)
            if not requests and not held:
                return
            held += [request for request in requests if not request.continues]
            ready = [request for request in requests if request.continues]
            if len(held) == self.episodes:
                self.at_peak()
                ready += held
                held = []
            finished = [self.respond(request.key, self.texts[0]) for request in ready]
            if not finished:
                time.sleep(0.02)  # As long as a decoding step of a real engine.


def rank_main(pipe: Connection, episodes: int, episodes_per_process: int, stay_at_peak: bool) -> None:
    keys = {
        "agent.tools": [],
        "agent.environment": "<given>",
        "agent.max_turns": TURNS,
        "agent.episodes_per_process": episodes_per_process,
    }
    peak = {}

    def at_peak() -> None:
        if stay_at_peak:
            pipe.send([process.pid for process in process_tree()[1:]])
            time.sleep(600)
        start = time.process_time()
        peak["bytes"] = memory_bytes()
        peak["seconds_measuring"] = time.process_time() - start

    with closing(make_agent(keys, environment=Counter)) as agent:
        mesh = Mesh(agent.config.parallel)
        engine = HoldingEngine(agent.renderer.tokenizer, episodes, at_peak)
        idle_bytes = memory_bytes()
        start = cpu_seconds()
        batch = scripted_batch(agent, engine, mesh, [{}] * episodes)
        seconds = cpu_seconds() - start - peak["seconds_measuring"]
        assert [sample.episode.reward for sample in batch.samples] == [TURNS] * episodes
        tokens = len(batch.samples[0].prompt.ids) + len(batch.samples[0].ids)
        estimate = live_episode_bytes(agent.config.agent, episodes, tokens)
        pipe.send(Cost(peak["bytes"] - idle_bytes, estimate, seconds, len(process_tree()) - 2))


def start_rank(*arguments: Any) -> tuple[Any, Any]:
    """Returns a new rank and its first message."""
    pipe, rank_pipe = CONTEXT.Pipe()
    rank = CONTEXT.Process(target=rank_main, args=(rank_pipe, *arguments))
    rank.start()
    rank_pipe.close()
    return rank, pipe.recv()


def measure(episodes: int, episodes_per_process: int) -> Cost:
    rank, cost = start_rank(episodes, episodes_per_process, False)
    rank.join()
    print(
        f"{episodes:,} episodes in {cost.processes} workers: {cost.memory_bytes / 1e6:.0f} MB "
        f"(the plan estimates {cost.estimated_bytes / 1e6:.0f}), "
        f"{1000 * cost.cpu_seconds / episodes:.1f} ms of CPU time per episode."
    )
    return cost


def is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def seconds_until_workers_end(episodes: int, episodes_per_process: int) -> float:
    rank, pids = start_rank(episodes, episodes_per_process, True)
    start = time.monotonic()
    os.kill(rank.pid, signal.SIGKILL)
    while any(map(is_running, pids)) and time.monotonic() - start < 10 * MAX_SECONDS_TO_END:
        time.sleep(0.02)
    seconds = time.monotonic() - start
    rank.join()
    print(f"After a SIGKILL of the rank, its {len(pids)} processes were gone in {seconds:.2f} s.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2000)
    parser.add_argument("--episodes-per-process", type=int, default=100)
    options = parser.parse_args()
    CONTEXT.set_forkserver_preload(["support.agents"])

    quarter = measure(options.episodes // 4, options.episodes_per_process)
    whole = measure(options.episodes, options.episodes_per_process)
    growth = whole.cpu_seconds / quarter.cpu_seconds / 4
    print(f"Four times the episodes take {4 * growth:.2f} times the CPU time.")
    seconds = seconds_until_workers_end(options.episodes, options.episodes_per_process)
    sys.exit(whole.memory_bytes > MAX_BYTES or growth > MAX_GROWTH or seconds > MAX_SECONDS_TO_END)


if __name__ == "__main__":
    main()
