"""The device's fast paths against plain torch and plain transformers, one sequence at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from kit.synthetic import grpo_config, random_batch
from shardline.config.resources import Resources
from shardline.data.batch import Sample
from shardline.data.packing import Pack
from shardline.engine.builtin.engine import TorchEngine
from shardline.engine.interface import SamplingParams
from shardline.model.kernels import flash
from shardline.model.kernels.attention import attend_pack
from shardline.model.offload import Offloader
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local, shard_of
from shardline.runtime.device import claim_device, is_gpu
from support.engines import Group, generate
from support.models import sharded

GROUPS = [(40, [1, 17, 90]), (3, [30, 30]), (300, [5])]
PREFIX = 12
ROUNDING = 3  # a path may be this many times as far from float32 as plain transformers in bfloat16 is


class Finding(NamedTuple):
    what: str
    error: float
    bound: float


def _gap(ours: Tensor, exact: Tensor) -> float:
    return float((ours.detach().to(exact) - exact.detach()).abs().max())


def _relative(ours: list[Tensor], exact: list[Tensor]) -> float:
    pairs = list(zip(ours, exact, strict=True))
    errors = sum((a.detach().to(b) - b.detach()).square().sum() for a, b in pairs)
    return float((errors / sum(b.detach().square().sum() for _, b in pairs)).sqrt())


def _plain_model(path: str, dtype: torch.dtype) -> Any:
    model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, attn_implementation="eager")
    return model.to(claim_device())


def _plain_log_probs(model: Any, samples: list[Sample]) -> Tensor:
    parts = []
    for sample in samples:
        ids, count = (
            torch.tensor([*sample.prompt.ids, *sample.ids], device=model.device).long(),
            len(sample.ids),
        )
        logits = model(ids[None, :-1], logits_to_keep=count).logits[0].float()
        parts.append(logits.log_softmax(-1).gather(1, ids[-count:, None])[:, 0])
    return torch.cat(parts)


def attention(path: str) -> Iterator[Finding]:
    """On a GPU this is the variable-length flash kernel."""
    device = claim_device()
    pack = Pack(random_batch(GROUPS, 1000, PREFIX).sequences, device)
    visible = torch.zeros(pack.length, pack.length, dtype=torch.bool, device=device)
    rows = torch.arange(pack.length, device=device).split(pack.seqlens_q)
    for queries, keys in zip(rows, pack.key_indices.split(pack.seqlens_k), strict=True):
        visible[queries[:, None], keys] = True
    back = pack.positions[:, None] - pack.positions
    for window in (None, 20):
        torch.manual_seed(0)
        *inputs, push = (torch.randn(pack.length, n, 64, device=device).bfloat16() for n in (14, 2, 2, 14))
        exact = [tensor.float().requires_grad_() for tensor in inputs]
        query, key, value = (x.repeat_interleave(14 // x.shape[1], 1).transpose(0, 1) for x in exact)
        shown = visible & (back >= 0) & (back < (window or pack.length))
        expected = ((query @ key.mT / 8).masked_fill(~shown, -torch.inf).softmax(-1) @ value).transpose(0, 1)
        output = attend_pack(*(tensor.requires_grad_() for tensor in inputs), pack, 1 / 8, window)
        name = f"packed attention{', window' if window else ''}"
        yield Finding(f"{name}: output", _relative([output], [expected]), 0.01)
        gradients = (
            torch.autograd.grad(output, inputs, push),
            torch.autograd.grad(expected, exact, push.float()),
        )
        yield Finding(
            f"{name}: gradients", max(_relative([a], [b]) for a, b in zip(*gradients, strict=True)), 0.02
        )


def training(path: str, sequence: int = 1) -> Iterator[Finding]:
    """Shared prompts and several micro-batches; with more ranks, FSDP2 and Ulysses too."""
    mesh = Mesh(grpo_config(path, {"parallel.sequence": sequence}).parallel)
    plain = {dtype: _plain_model(path, getattr(torch, dtype)) for dtype in ("float32", "bfloat16")}
    batch = random_batch(GROUPS, plain["float32"].config.vocab_size, PREFIX)
    weights = torch.linspace(-1, 1, int(batch.lengths.sum()), device=mesh.device)
    log_probs = {dtype: _plain_log_probs(model, batch.samples) for dtype, model in plain.items()}
    for values in log_probs.values():
        (values * weights).sum().backward()
    exact, rounded = ({name: p.grad for name, p in model.named_parameters()} for model in plain.values())
    rounding = (
        _gap(log_probs["bfloat16"], log_probs["float32"]),
        _relative([*rounded.values()], [*exact.values()]),
    )

    def loss(samples: list[int], output: Any) -> Tensor:
        return (output.log_probs * weights[batch.token_index(samples)]).sum()

    # The long prompt's pack recomputes some of the blocks.
    resources = Resources(max_tokens=384, keep_gathered=True, fitting_tokens=(128, 1024))
    ways = [("float32", False), ("bfloat16", False)] + [("bfloat16", True)] * is_gpu(mesh.device)
    for dtype, fused in ways:
        bounds = (1e-3, 1e-3) if dtype == "float32" else [ROUNDING * gap for gap in rounding]
        config = grpo_config(
            path, {"model.dtype": dtype, "model.fused": fused, "parallel.sequence": sequence}
        )
        actor = sharded("actor", path, config, mesh, resources)
        if fused:
            flash.activate_newest(mesh.device, [actor.flop_counter.head_width])
        kernels = f", fused, {flash.kernel_name()}" if fused else ""
        output = actor.backward(batch, loss)
        name = f"{dtype}{kernels}, {mesh.size} rank(s), Ulysses {sequence}"
        yield Finding(f"{name}: log-probs", _gap(output.log_probs, log_probs["float32"]), bounds[0])
        shards = [shard_of(name, weight.grad) for name, weight in actor.trainable_tensors().items()]
        error = _relative(
            [shard.tensor for shard in shards], [exact[shard.name][shard.slices] for shard in shards]
        )
        yield Finding(f"{name}: gradients", error, bounds[1])


def offload(path: str) -> Iterator[Finding]:
    config, results = grpo_config(path, {"model.dtype": "bfloat16", "model.fused": False}), []
    mesh = Mesh(config.parallel)
    for enabled in (False, True):
        actor = sharded("actor", path, config, mesh, Resources())
        batch, offloader = random_batch(GROUPS, actor.base.parts.vocabulary), Offloader([actor], enabled)
        for _ in range(2):
            with offloader.onloaded(actor, optimizer=True):
                first = actor.backward(batch, lambda _, output: output.log_probs.sum()).log_probs
                actor.step(1e-5, actor.grad_norm())
                held = torch.cuda.memory_allocated()
        if enabled and mesh.device.type == "cuda":
            state = sum(local(tensor).nbytes for tensor in actor.state().values())
            left = 1 - (held - torch.cuda.memory_allocated()) / state
            yield Finding("offload: share of weights and moments left on the GPU", left, 0.02)
        with offloader.onloaded(actor):
            results.append(actor.forward(batch).log_probs)
    moved = _relative([results[1] - first], [results[0] - first])
    yield Finding("offload: effect of the second update, against no offload", moved, 0.3)


@torch.no_grad()
def sampling(path: str) -> Iterator[Finding]:
    """Few slots and frequent stops, so that rows leave and join between replays."""
    mesh, plain = Mesh(grpo_config(path, {}).parallel), _plain_model(path, torch.float32)
    vocabulary, tokenizer = plain.config.vocab_size, AutoTokenizer.from_pretrained(path)
    samples = random_batch(GROUPS * 2, vocabulary, PREFIX).samples
    prompts = [sample.prompt for sample in samples if sample.index == 0]
    requests = [Group(prompt.ids, tuple(range(4 * prompt.row, 4 * prompt.row + 4))) for prompt in prompts]
    settings = SamplingParams(48, stop_ids=tuple(range(vocabulary // 40)))
    weights = [shard_of(name, weight) for name, weight in plain.named_parameters()]
    for dtype in ("float32", "bfloat16"):
        config = grpo_config(path, {"model.dtype": dtype, "rollout.max_sequences": 10})
        engine = TorchEngine(config, mesh, tokenizer, Resources())
        engine.burst = 16  # as on a GPU
        engine.update_weights(weights)
        replay = torch.cuda.CUDAGraph.replay
        with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
            responses = generate(engine, requests, settings)
        if mesh.device.type == "cuda":
            yield Finding(f"engine, {dtype}: no CUDA graph was replayed", float(not replays.called), 0)
        drawn = [Sample(prompts[i // 4], i % 4, response.ids) for i, response in enumerate(responses)]
        ours = torch.cat([torch.from_numpy(response.log_probs) for response in responses])
        exact, bound = _plain_log_probs(plain, drawn), 1e-3
        if dtype == "bfloat16":
            bound = ROUNDING * _gap(_plain_log_probs(_plain_model(path, torch.bfloat16), drawn), exact)
        yield Finding(f"engine, {dtype}: log-probs", _gap(ours, exact), bound)


def findings(check: Any, *args: Any) -> list[Finding]:
    return list(check(*args))
