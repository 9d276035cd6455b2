"""What a PPO step costs the host at 3 and 30 million tokens, and what exchanging the responses sends.

The trainer is the real one, on one rank. Random numbers stand in for the engine and for the models' passes,
which a GPU would run. It needs Linux, and exits with 1 if a figure passes its bound.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch
from kit.ranks import on_ranks
from kit.steps import timed_step, unsaved_run
from kit.synthetic import grpo_config, random_reward, save_model, save_prompts

from shardline.config.schema import ParallelConfig
from shardline.config.user_objects import UserObjects
from shardline.engine.interface import Response
from shardline.lifecycle import startup
from shardline.model.network import Network
from shardline.model.passes import ModelPass
from shardline.parallel.mesh import Mesh

GROUP, MEAN_RESPONSE, STEPS = 8, 4000, 3
PROMPTS = (96, 960)
EXCHANGING_RANKS, ENGINE_RANKS = 32, (1, 4, 32)
MOST_TIME, MOST_MEMORY, MOST_EXCHANGED = 12, 48, 12


def random_responses(count: int) -> list[Response]:
    dice = np.random.default_rng(0)
    return [
        Response(key, dice.integers(1, 27, length, np.int32), -dice.random(length, np.float32), "stop")
        for key, length in enumerate(dice.integers(1, 2 * MEAN_RESPONSE, count))
    ]


def answer_at_random(source: Any) -> None:
    """Stands in for an engine with room for all requests."""
    requests, _ = source.poll([], {}, 1 << 20)
    responses = random_responses(len(requests))
    source.poll(
        [replace(each, key=request.key) for each, request in zip(responses, requests, strict=True)],
        {},
        1 << 20,
    )


def random_outputs(network: Network, packs: Any, received: Any, entropy: bool, score: Any, extra: Any) -> Any:
    weight = (network.score or network.parts.head).weight
    return tuple(-torch.rand(packs[0].predictions) * (1 + weight[0, 0]) for _ in range(1 + entropy))


def host_costs(model: str, prompts: int) -> dict[str, float]:
    """Seconds in the passes (packing, and each pack's loss) and outside them, and the peak bytes a token."""
    torch.set_num_threads(1)
    settings = {
        "algorithm.advantage": "gae",
        "kl.placement": "reward",
        "data.train": save_prompts(Path(model, "prompts.jsonl"), [200] * prompts),
        "rollout.engine": "torch",
        "rollout.samples_per_prompt": GROUP,
        "rollout.max_new_tokens": 2 * MEAN_RESPONSE,
        "train.prompts_per_step": prompts,
        "train.prompts_per_update": prompts // 2,
        "train.max_tokens_per_rank": 16384,
        "train.max_tokens_no_grad": 32768,
        "output.dir": f"{model}/run-{prompts}",
    }
    config = grpo_config(model, settings | {"rollout.max_logprob_gap": None})
    run_pass = ModelPass.run
    in_passes, steps = [], []

    def timed(self: ModelPass, max_tokens: int) -> torch.Tensor:
        start = time.perf_counter()
        results = run_pass(self, max_tokens)
        in_passes.append(time.perf_counter() - start)
        return results

    Network.forward = random_outputs
    ModelPass.run = timed
    startup.keep_freed_memory = lambda device: None  # A GPU's rank leaves the host's allocator as it is.
    with unsaved_run(config, UserObjects([random_reward])) as run:
        run.engine.backend.run = answer_at_random
        before = psutil.Process().memory_info().rss
        for _ in range(STEPS):
            in_passes.clear()
            batch, metrics = timed_step(run)
            tokens = batch.tokens
            del batch
            outside = metrics["timing_s/step"] - metrics["timing_s/reward"] - sum(in_passes)
            peak = metrics["perf/max_memory_allocated_gb"] * 2**30 - before
            steps.append((sum(in_passes), outside, peak / tokens))
    passes, outside, peaks = zip(*steps, strict=True)
    return {"tokens": tokens, "passes": median(passes), "outside": median(outside), "memory": max(peaks)}


def exchanged_bytes() -> list[float]:
    """Per token and receiving rank, by the kernel's count of what crosses the loopback interface."""
    from shardline.rollout.exchange import all_gather_responses

    mesh, responses, sizes = Mesh(ParallelConfig()), random_responses(256), []
    for ranks in ENGINE_RANKS:
        engine, follows = divmod(mesh.rank, ranks)
        mine = {} if follows else {each.key: each for each in responses[engine :: mesh.size // ranks]}
        mesh.any(False)
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_recv
        mesh.any(False)
        shared = all_gather_responses(mine, len(responses), mesh)
        mesh.any(False)
        crossed = psutil.net_io_counters(pernic=True)["lo"].bytes_recv - before
        sizes.append(crossed / (mesh.size - 1) / sum(len(response.ids) for response in shared))
    return sizes


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        [model] = on_ranks(1, save_model, Path(folder), "small")
        [few], [many] = (on_ranks(1, host_costs, model, prompts) for prompts in PROMPTS)
    print(f"| Measure | {few['tokens'] / 1e6:.1f}M tokens | {many['tokens'] / 1e6:.1f}M tokens | Ratio |")
    print("| --- | --- | --- | --- |")
    passed = many["memory"] <= MOST_MEMORY
    for key, name in (
        ("outside", "Seconds that every rank spends"),
        ("passes", "Seconds that the ranks share out"),
    ):
        print(f"| {name} | {few[key]:.2f} | {many[key]:.2f} | {many[key] / few[key]:.1f} |")
        passed &= many[key] / few[key] <= MOST_TIME
    print(f"| Peak bytes a token | {few['memory']:.1f} | {many['memory']:.1f} | |\n", flush=True)
    for ranks, size in zip(ENGINE_RANKS, on_ranks(EXCHANGING_RANKS, exchanged_bytes)[0], strict=True):
        print(f"Exchange among {EXCHANGING_RANKS} ranks, engines of {ranks}: {size:.1f} bytes a token")
        passed &= size <= MOST_EXCHANGED
    sys.exit(not passed)


if __name__ == "__main__":
    main()
