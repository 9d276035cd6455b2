"""Runs a measurement on fresh ranks, so that it starts with empty devices and cannot take others down."""

import multiprocessing
import os
import socket
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from kit.steps import timed_step, unsaved_run
from kit.synthetic import random_reward
from shardline.config.schema import Config
from shardline.config.user_objects import UserObjects

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch.distributed.fsdp", "transformers.models.qwen2.modeling_qwen2"])


class Failed(Exception):
    pass


def on_ranks(size: int, function: Callable[..., Any], *args: Any, seconds: float = 1800) -> list[Any]:
    """Each rank's `function(*args)`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    deadline, pipes, processes, results = time.monotonic() + seconds, [], [], {}
    try:
        for rank in range(size):
            place = shared | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            ours, theirs = CONTEXT.Pipe()
            processes.append(CONTEXT.Process(target=_rank, args=(place, theirs, function, args)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            if not (ready := wait(waiting, max(0, deadline - time.monotonic()))):
                raise Failed(f"not finished after {seconds:.0f} s")
            for pipe in ready:
                try:
                    succeeded, results[pipe] = pipe.recv()
                except EOFError:
                    raise Failed(f"rank {pipes.index(pipe)} died") from None
                if not succeeded:
                    raise Failed(results[pipe])
        return [results[pipe] for pipe in pipes]
    finally:
        for pipe in pipes:
            pipe.close()
        for process in processes:
            process.join(5 if len(results) == size else 0)
            process.kill()
            process.join()


def _rank(place: dict[str, Any], pipe: Connection, function: Callable[..., Any], args: tuple) -> None:
    os.environ.update({name: str(value) for name, value in place.items()})
    try:
        pipe.send((True, function(*args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    pipe.poll(None)  # the others may still need this rank


def run_steps(config: Config, steps: int) -> list[dict[str, float]]:
    """The trainer's own steps, without checkpoints. Adds each model's FLOPs to their metrics."""
    with unsaved_run(config, UserObjects([random_reward])) as run:
        return [timed_step(run)[1] for _ in range(steps)]
