"""Real ranks over gloo, forked from a server that has imported torch once."""

import multiprocessing
import os
import pickle
import secrets
import socket
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait

PRELOADED = [
    "support.cold",
    "pytest",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.utils.tensorboard",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen2", "qwen3_moe", "gpt2")),
    "shardline.trainer",
    "tensorboard.backend.event_processing.plugin_event_accumulator",
]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([*PRELOADED, "support.warm"])


def free_port():
    """From below the range that the kernel hands out, or one of gloo's connections might take it first."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 20000 + secrets.randbelow(12000)))
            return probe.getsockname()[1]


def rank_environment(rank, size, port):
    numbers = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_PORT=port)
    fixed = dict(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    return {**os.environ, **fixed, **{name: str(number) for name, number in numbers.items()}}


def _rank_main(environment, pipe, function, args):
    import torch

    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        outcome = (True, function(*args))
    except BaseException:
        outcome = (False, traceback.format_exc())
    pipe.send_bytes(pickle.dumps(outcome))
    pipe.recv_bytes()  # stay until the others no longer need this rank
    os._exit(0)


def on_ranks(size, function, *args, timeout=400):
    """Calls a module-level `function(*args)` on `size` ranks and returns their results, in rank order."""
    port, pipes, processes, results = free_port(), {}, [], {}
    try:
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            arguments = (rank_environment(rank, size, port), theirs, function, args)
            processes.append(CONTEXT.Process(target=_rank_main, args=arguments))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        deadline = time.monotonic() + timeout
        while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[pipes[pipe] for pipe in waiting]} hang"
            for pipe in ready:
                succeeded, results[pipes[pipe]] = pickle.loads(pipe.recv_bytes())
                assert succeeded, f"rank {pipes[pipe]} failed:\n{results[pipes[pipe]]}"
        return [results[rank] for rank in range(size)]
    finally:
        for process in processes:
            process.kill()
            process.join()
