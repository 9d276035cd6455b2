"""Offloading changes no result, and really lets go of what it moves."""

import os
import weakref

import pytest
import torch
from safetensors.torch import load_file

from shardline.config.load import load_config
from shardline.config.resources import Resources
from shardline.model.offload import Offloader
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local
from support.models import sharded
from support.plan_check import full_length_batch
from support.ranks import on_ranks
from support.runs import read_metrics, read_samples, tiny_config, train_on


@pytest.mark.slow
def test_same_run_with_and_without_and_across_a_resume(tiny, tmp_path):
    model = tiny("qwen2", vocab_size=65)  # tied, and FSDP2 must pad its shards
    on = {"memory.offload": True}
    train_on(
        2,
        tiny_config(model, tmp_path / "off", {"memory.offload": False}),
        tiny_config(model, tmp_path / "on", on | {"train.steps": 2}),
        tiny_config(model, tmp_path / "on", on),
        tiny_config(model, tmp_path / "layers", on | {"memory.offload_layers": ["actor", "reference"]}),
    )
    off, *others = (tmp_path / name / "run" for name in ("off", "on", "layers"))
    for run in others:
        weights, expected = (load_file(folder / "model" / "model.safetensors") for folder in (run, off))
        torch.testing.assert_close(weights, expected, atol=0, rtol=0)
        assert read_samples(run) == read_samples(off)
        for key in ("actor/grad_norm", "critic/grad_norm", "actor/reward_kl_penalty"):
            assert [step[key] for step in read_metrics(run)] == [step[key] for step in read_metrics(off)]
        assert all(step["perf/offload_bytes"] > 0 < step["timing_s/onload"] for step in read_metrics(run))
    assert "perf/offload_bytes" not in read_metrics(off)[0]


def models_of(path, overrides="", roles=("actor",)):
    config = load_config(None, [f"model.path={path}", *overrides.split()])
    mesh = Mesh(config.parallel)
    return [sharded(role, path, config, mesh, Resources()) for role in roles]


def update(model):
    model.backward(full_length_batch(2, 64), lambda _, output: output.log_probs.sum())
    model.step(1e-3, model.grad_norm())


def held(model):
    """Parameters, gradients and Adam's moments."""
    weights = list(model.module.parameters())
    moments = [state[key] for state in model.optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    return [
        local(tensor) for tensor in (*weights, *(w.grad for w in weights if w.grad is not None), *moments)
    ]


def check_freed(cases):
    for path, overrides in cases:
        [actor] = models_of(path, f"kl.coef=0 {overrides}")
        offloader = Offloader([actor], True)
        for _ in range(2):
            offloader.onload(actor, optimizer=True)
            update(actor)
            actor.backward(full_length_batch(1, 64), lambda _, output: output.log_probs.sum())
            storages = [weakref.ref(tensor.untyped_storage()) for tensor in held(actor)]
            values = [tensor.detach().clone() for tensor in held(actor)]
            offloader.offload(actor)
            assert len(storages) == 4 * len(actor.optimizer.state) > 0
            assert [storage for storage in storages if storage()] == [], overrides
            torch.testing.assert_close(held(actor), values, atol=0, rtol=0)
            actor.zero_grad()


def test_moved_tensors_are_freed(tiny):
    tied, moe = tiny("qwen2", vocab_size=65), tiny("deepseek_v3")
    cases = [
        (tied, ""),
        (tied, "model.dtype=bfloat16"),
        (tied, "parallel.tensor=2"),
        (tied, "parallel.pipeline=2"),
    ]
    on_ranks(2, check_freed, [*cases, (moe, "parallel.expert=2")])


def bytes_moved(path):
    actor, critic = models_of(path, roles=("actor", "critic"))
    offloader = Offloader([actor, critic], True)
    moved = []

    def count():
        metrics = offloader.metrics()
        moved.append((metrics["perf/onload_bytes"], metrics["perf/offload_bytes"]))

    offloader.metrics()
    for model in (actor, actor, critic, actor):
        offloader.onload(model)
        count()
    actor.state()
    for optimizer in (True, True, False):
        offloader.onload(actor, optimizer)
        count()
    sizes = [sum(t.nbytes for t in (*m.module.parameters(), *m.module.buffers())) for m in (actor, critic)]
    return moved, *sizes, sum(t.nbytes for state in actor.optimizer.state.values() for t in state.values())


def test_a_model_stays_until_another_comes(tiny):
    [(moved, actor, critic, adam)] = on_ranks(1, bytes_moved, tiny())
    assert moved == [(actor, 0), (0, 0), (critic, actor), (actor, critic), (adam, 0), (0, 0), (0, adam)]


def check_on_gpu(path, visible):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    [actor] = models_of(path, "kl.coef=0 algorithm.advantage=reinforce_plus_plus")
    offloader = Offloader([actor], True)
    for _ in range(2):
        offloader.onload(actor, optimizer=True)
        update(actor)
        assert all(tensor.is_cuda for tensor in held(actor))
        values = [tensor.detach().cpu() for tensor in held(actor)]
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        offloader.offload(actor)
        size = sum(tensor.nbytes for tensor in values)
        assert allocated - torch.cuda.memory_allocated() >= size
        assert reserved - torch.cuda.memory_reserved() >= size / 2  # handed back, so that SGLang can have it
        assert all(tensor.is_pinned() for tensor in held(actor))
        torch.testing.assert_close(held(actor), values, atol=0, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_memory_is_freed_and_host_memory_pinned(tiny):
    path = tiny(vocab_size=32768, hidden_size=512)
    on_ranks(1, check_on_gpu, path, os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
