"""Ranks that have SGLang or vLLM imported, and plain transformers as the judge of an engine."""

import os
from functools import partial
from importlib.util import find_spec
from multiprocessing import forkserver
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardline.config.engines import NAMES, VERSIONS
from shardline.config.resources import Resources
from shardline.config.schema import Config, DataConfig, ModelConfig, RolloutConfig
from shardline.engine.fixed_requests import FixedRequests
from shardline.engine.interface import Request, SamplingParams
from shardline.engine.start import start_engine
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local_shards
from shardline.runtime.heartbeat import Interrupted
from support.ranks import PRELOADED, on_ranks

needs_sglang, needs_vllm = (
    pytest.mark.skipif(
        not (find_spec(name) and find_spec(f"{name}_plain_cpu")),
        reason=f"run tools/{name}-cpu/setup.sh .venv",
    )
    for name in NAMES
)
_SERVERS = {name: forkserver.ForkServer() for name in NAMES}


def on_engine_ranks(engine, size, function, *args):
    """`on_ranks`, without the seconds that each rank would spend on importing the engine."""
    if not (server := _SERVERS.get(engine)):
        return on_ranks(size, function, *args)
    server.set_forkserver_preload([*PRELOADED, f"support.{engine}_preload", "support.warm"])
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        server.ensure_running()
    with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
        return on_ranks(size, function, *args)


on_sglang_ranks = partial(on_engine_ranks, "sglang")


def installed(*engines, vllm_version=None):
    """Makes the choice of an engine see just these."""
    return mock.patch.multiple(
        "shardline.config.engines",
        find_spec=lambda name: name.removesuffix("_plain_cpu") in engines,
        version=lambda name: vllm_version or VERSIONS[name],
    )


class Group(NamedTuple):
    prompt: np.ndarray
    seeds: tuple[int, ...]


def generate(engine, groups, sampling):
    """One response per seed, in order, on all of the engine's ranks."""
    pairs = enumerate((group.prompt, seed) for group in groups for seed in group.seeds)
    feed = FixedRequests([Request(key, ids, seed, sampling) for key, (ids, seed) in pairs])
    engine.run(feed)
    responses = [response for _, response in sorted(feed.responses.items())]
    if engine.ranks > 1:
        return engine.mesh.all_gather_object(responses)[engine.mesh.rank // engine.ranks * engine.ranks]
    return responses


def some_requests(seed=0, prompts=3, samples=2):
    dice = np.random.default_rng(seed)
    return [
        Group(
            dice.integers(3, 48, dice.integers(1, 9), dtype=np.int32),
            tuple(dice.integers(0, 2**63, samples).tolist()),
        )
        for _ in range(prompts)
    ]


@torch.no_grad()
def gap(model, requests, responses, temperature=1.0):
    """The largest difference between the engine's log-probs and those of a plain transformers model."""
    prompts = [request.prompt.tolist() for request in requests for _ in request.seeds]
    gaps = []
    for prompt, response in zip(prompts, responses, strict=True):
        ids = response.ids.tolist()
        logits = model(torch.tensor([prompt + ids], device=model.device)).logits[0, len(prompt) - 1 : -1]
        expected = (logits.float().cpu() / temperature).log_softmax(-1)[range(len(ids)), ids]
        gaps.append((expected - torch.from_numpy(response.log_probs)).abs().max())
    return torch.stack(gaps).max().item()


def engine_config(path, **rollout):
    return Config(
        model=ModelConfig(path),
        data=DataConfig(max_prompt_tokens=16),
        rollout=RolloutConfig(**{"engine": "sglang", "max_new_tokens": 64, "bucket_mb": 0.004, **rollout}),
    )


def start(config, resources=None):
    """The engine, and a plain copy of the model that stands in for the actor."""
    mesh, path = Mesh(config.parallel), config.model.path
    engine = start_engine(config, mesh, AutoTokenizer.from_pretrained(path), resources or Resources())
    return engine, AutoModelForCausalLM.from_pretrained(path).requires_grad_(False).to(mesh.device)


def shards_of(model):
    """Each tensor is on one rank only, as under pipeline parallelism."""
    weights = model.state_dict()
    if model.config.tie_word_embeddings:
        del weights["lm_head.weight"]
    return local_shards(weights.items())[dist.get_rank() :: dist.get_world_size()]


def perturb(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.state_dict().values():
        weight += 0.05 * torch.randn(weight.shape, generator=generator).to(weight.device)


def lose_weights_on_sleep(engine):
    """Make sleeping lose the weights, as on a GPU. On a CPU they would hide any that an update misses."""
    sleep = engine.backend.sleep

    def sleep_and_lose_weights():
        sleep()
        for parameter in engine.backend.model.parameters():
            parameter.data.fill_(torch.nan)

    engine.backend.sleep = sleep_and_lose_weights


def follows_updates(engine, model, bound=1e-4, stale=1e-2):
    """The same prompts each time, so a prefix cached under the old weights would show."""
    requests = some_requests()
    for update in range(3):
        engine.update_weights(shards_of(model))
        responses = generate(engine, requests, SamplingParams(10, temperature=0.7))
        engine.sleep()
        assert [len(response.ids) for response in responses] == [10] * 6
        assert gap(model, requests, responses, 0.7) < bound
        perturb(model, update)
        assert gap(model, requests, responses, 0.7) > stale, "a stale engine would pass too"
    return [response.ids.tolist() for response in responses]


def check_all_ranks_stop_together(engine):
    """Ask one of two ranks to shut down while they generate. Both must stop in the same step."""
    steps = []
    heartbeat = engine.mesh.heartbeat

    def beat():
        steps.append(None)
        heartbeat.shutdown_requested = len(steps) >= 5 and engine.mesh.rank == 1

    with mock.patch.object(heartbeat, "beat", beat), pytest.raises(Interrupted):
        generate(engine, some_requests(samples=1), SamplingParams(64))
    first, second = engine.mesh.all_gather_object(len(steps))
    assert 5 <= first == second < 40


def adding_an_fp8_parameter(loader_class):
    """Make an engine's model loader return a model with an FP8 parameter. A CPU has no quantized kernels."""
    load_model = loader_class.load_model

    def load_with_fp8_parameter(*args, **kwargs):
        model = load_model(*args, **kwargs)
        model.packed = torch.nn.Parameter(torch.zeros(2, dtype=torch.float8_e4m3fn), requires_grad=False)
        return model

    return mock.patch.object(loader_class, "load_model", load_with_fp8_parameter)
