"""Checks of the trainer's fast paths against plain torch and plain transformers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kit.reference import (
    BFLOAT16_FACTOR,
    FLOAT32_TOLERANCE,
    load_plain_model,
    max_error,
    plain_log_probs,
    relative_error,
)
from kit.report import Finding, at_most
from kit.synthetic import grpo_config, random_batch
from shardline.config.resources import Resources
from shardline.data.batch import Batch
from shardline.data.packing import Pack
from shardline.model.kernels import flash
from shardline.model.kernels.attention import attend_pack
from shardline.model.offload import Offloader
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local, shard_of
from shardline.runtime.device import claim_device
from support.models import sharded

GROUPS = [(40, [1, 17, 90]), (3, [30, 30]), (300, [5])]  # the lengths of a prompt and of its responses
PREFIX_LENGTH = 12  # tokens that all prompts share
NUM_HEADS = 14
NUM_KV_HEADS = 2
HEAD_DIM = 64


@dataclass(frozen=True)
class Precision:
    dtype: str
    fused: bool = False

    def __str__(self) -> str:
        return f"fused {self.dtype}" if self.fused else self.dtype


def precisions(on_gpu: bool) -> list[Precision]:
    unfused = [Precision("float32"), Precision("bfloat16")]
    return [*unfused, Precision("bfloat16", fused=True)] if on_gpu else unfused


def check_attention() -> Iterator[Finding]:
    """Compares attention over a pack with a masked softmax. On a GPU it runs on FlashAttention."""
    device = claim_device()
    pack = Pack(random_batch(GROUPS, 1000, PREFIX_LENGTH).sequences, device)
    scale = HEAD_DIM**-0.5

    def random_heads(num_heads: int) -> Tensor:
        return torch.randn(pack.length, num_heads, HEAD_DIM, device=device).bfloat16()

    for window in (None, 20):
        torch.manual_seed(0)
        inputs = [random_heads(heads).requires_grad_() for heads in (NUM_HEADS, NUM_KV_HEADS, NUM_KV_HEADS)]
        output_grad = random_heads(NUM_HEADS)
        output = attend_pack(*inputs, pack, scale, window)
        grads = torch.autograd.grad(output, inputs, output_grad)

        exact_inputs = [tensor.detach().float().requires_grad_() for tensor in inputs]
        exact_output = _masked_attention(*exact_inputs, _attention_mask(pack, window), scale)
        exact_grads = torch.autograd.grad(exact_output, exact_inputs, output_grad.float())

        name = "packed attention, window" if window else "packed attention"
        yield at_most(f"{name}: output", relative_error([output], [exact_output]), 0.01)
        errors = [relative_error([grad], [exact]) for grad, exact in zip(grads, exact_grads, strict=True)]
        yield at_most(f"{name}: gradients", torch.tensor(errors).max().item(), 0.02)  # keeps a NaN


def _attention_mask(pack: Pack, window: int | None) -> Tensor:
    """Returns which keys each query sees: [queries, keys]."""
    device = pack.positions.device
    same_sequence = torch.zeros(pack.length, pack.length, dtype=torch.bool, device=device)
    segment_queries = torch.arange(pack.length, device=device).split(pack.seqlens_q)
    segment_keys = pack.key_indices.split(pack.seqlens_k)
    for queries, keys in zip(segment_queries, segment_keys, strict=True):
        same_sequence[queries[:, None], keys] = True
    distance = pack.positions[:, None] - pack.positions
    return same_sequence & (distance >= 0) & (distance < (window or pack.length))


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """The inputs and the output are [tokens, heads, head_dim]."""
    key = key.repeat_interleave(NUM_HEADS // NUM_KV_HEADS, dim=1)
    value = value.repeat_interleave(NUM_HEADS // NUM_KV_HEADS, dim=1)
    scores = scale * torch.einsum("qhd,khd->hqk", query, key)
    probs = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", probs, value)


def check_training(path: str, precisions: list[Precision], ulysses: int = 1) -> Iterator[Finding]:
    """Compares log-probs and gradients over several packs. On several ranks it covers FSDP2 and Ulysses."""
    layout = {"parallel.sequence": ulysses}
    mesh = Mesh(grpo_config(path, layout).parallel)
    exact_model = load_plain_model(path, torch.float32)
    batch = random_batch(GROUPS, exact_model.config.vocab_size, PREFIX_LENGTH)
    token_weights = torch.linspace(-1, 1, int(batch.lengths.sum()), device=mesh.device)
    exact_log_probs, exact_grads = _plain_backward(exact_model, batch, token_weights)

    def loss(samples: list[int], output: Any) -> Tensor:
        return (output.log_probs * token_weights[batch.token_index(samples)]).sum()

    # With these limits, the pack of the long prompt recomputes some of the blocks.
    resources = Resources(max_tokens=384, keep_gathered=True, fitting_tokens=(128, 1024))
    for precision in precisions:
        log_prob_limit = grad_limit = FLOAT32_TOLERANCE
        if precision.dtype == "bfloat16":
            log_probs, grads = _plain_backward(load_plain_model(path, torch.bfloat16), batch, token_weights)
            log_prob_limit = BFLOAT16_FACTOR * max_error(log_probs, exact_log_probs)
            grad_limit = BFLOAT16_FACTOR * relative_error(list(grads.values()), list(exact_grads.values()))

        config = grpo_config(path, layout | {"model.dtype": precision.dtype, "model.fused": precision.fused})
        actor = sharded("actor", path, config, mesh, resources)
        name = f"{precision}, {mesh.size} rank(s), Ulysses {ulysses}"
        if precision.fused:
            flash.activate_newest(mesh.device, actor.flop_counter.head_dims)
            name += f", {flash.kernel_name()}"
        output = actor.backward(batch, loss)
        yield at_most(f"{name}: log-probs", max_error(output.log_probs, exact_log_probs), log_prob_limit)

        shards = [shard_of(key, weight.grad) for key, weight in actor.trainable_tensors().items()]
        expected = [exact_grads[shard.name][shard.slices] for shard in shards]
        grad_error = relative_error([shard.tensor for shard in shards], expected)
        yield at_most(f"{name}: gradients", grad_error, grad_limit)


def _plain_backward(model: Any, batch: Batch, token_weights: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the log-probs, and the gradients of their weighted sum."""
    log_probs = plain_log_probs(model, batch.samples)
    (log_probs * token_weights).sum().backward()
    return log_probs.detach(), {name: parameter.grad for name, parameter in model.named_parameters()}


def check_offloading(path: str) -> Iterator[Finding]:
    """Compares two updates with and without offloading. The second needs the optimizer's restored state."""
    config = grpo_config(path, {"model.dtype": "bfloat16", "model.fused": False})
    mesh = Mesh(config.parallel)
    changes = {}  # how the second update moved the log-probs, by whether offloading is on
    for enabled in (False, True):
        actor = sharded("actor", path, config, mesh, Resources())
        batch = random_batch(GROUPS, actor.base.parts.vocab_size)
        offloader = Offloader([actor], enabled)
        for _ in range(2):
            offloader.onload(actor, optimizer=True)
            before_update = actor.backward(batch, lambda _, output: output.log_probs.sum()).log_probs
            actor.step(1e-5, actor.grad_norm())
            onloaded_bytes = torch.cuda.memory_allocated()
            offloader.offload(actor)
        if enabled and mesh.device.type == "cuda":
            state_bytes = sum(local(tensor).nbytes for tensor in actor.state().values())
            freed_share = (onloaded_bytes - torch.cuda.memory_allocated()) / state_bytes
            yield at_most("offload: share of weights and moments left on the GPU", 1 - freed_share, 0.02)
        offloader.onload(actor)
        changes[enabled] = actor.forward(batch).log_probs - before_update
    error = relative_error([changes[True]], [changes[False]])
    yield at_most("offload: effect of the second update, against no offload", error, 0.3)
