"""Models that compute in bfloat16 still sum and store in float32, and logits take little memory."""

import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from shardline.config.load import load_config
from shardline.config.resources import Resources
from shardline.data.batch import Batch
from shardline.data.samples import Prompt, Sample
from shardline.model.kernels.logprobs import Head, head_outputs
from shardline.parallel.mesh import Mesh
from support.live_memory import LiveMemory
from support.models import sharded
from support.plan_check import full_length_batch
from support.ranks import on_ranks


def in_bfloat16(role, path, resources):
    config = load_config(None, [f"model.path={path}", "model.dtype=bfloat16", "actor.weight_decay=0"])
    return sharded(role, path, config, Mesh(config.parallel), resources)


def ten_small_updates(path):
    actor = in_bfloat16("actor", path, Resources())
    before = actor.state()["weights/model.norm.weight"].full_tensor().clone()
    for _ in range(10):
        actor.backward(full_length_batch(1, 64), lambda _, output: output.log_probs.sum())
        actor.step(1e-6, actor.grad_norm())
    state = actor.state()
    after = state["weights/model.norm.weight"].full_tensor()
    return {tensor.dtype for tensor in state.values()}, after - before


def test_a_bfloat16_checkpoint_trains_in_float32(tiny, tmp_path):
    path = shutil.copytree(tiny(), tmp_path / "model")
    AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.bfloat16).save_pretrained(path)
    [(dtypes, change)] = on_ranks(1, ten_small_updates, str(path))
    assert dtypes == {torch.float32}
    # Near 1, a bfloat16 weight would move by 4e-3 or not at all.
    assert 5e-6 < change.abs().min() <= change.abs().max() < 2e-5


def sum_of_gradient_parts(path):
    """Each sample is a pack of its own, and adds its part to the gradient of the value head's bias."""
    ids = np.array([5, 6], np.int32)
    batch = Batch([Sample(Prompt(position, position, ids), 0, ids) for position in range(257)])
    parts, sums = torch.tensor([1.0] + [0.001] * 256), []
    for keep_gathered in (False, True):
        critic = in_bfloat16("critic", path, Resources(max_tokens=1, keep_gathered=keep_gathered))
        sizes = []

        def loss(samples, values, sizes=sizes):
            sizes.append(len(samples))
            return (parts[samples] * values[::2]).sum()

        critic.backward(batch, loss)
        assert max(sizes) == 1
        sums.append(critic.module.score.bias.grad.full_tensor().item())
    return sums


@pytest.mark.slow
def test_gradients_add_up_in_float32(tiny):
    for sums in on_ranks(2, sum_of_gradient_parts, tiny(num_hidden_layers=1)):
        assert_close(sums, [1.256, 1.256], atol=1e-3, rtol=0)


def test_peak_memory_follows_the_chunk_of_logits():
    torch.manual_seed(0)
    tokens, vocabulary = 2048, 32000
    hidden, weight = (
        torch.randn(tokens, 16, requires_grad=True),
        torch.randn(vocabulary, 16, requires_grad=True),
    )
    targets = torch.randint(vocabulary, (tokens,))
    for chunk in (32, 128):
        with LiveMemory() as memory:
            head = Head(logits_per_chunk=chunk * vocabulary)
            outputs = head_outputs(hidden, weight, None, targets, head, True)
            gradients = torch.autograd.grad((outputs.log_probs + outputs.entropies).mean(), [hidden, weight])
        assert 4 * chunk * vocabulary < memory.peak < 5 * 4 * chunk * vocabulary + 2 * weight.nbytes

    whole = (hidden @ weight.T).log_softmax(1)
    expected = whole.gather(1, targets[:, None])[:, 0], -(whole.exp() * whole).sum(1)
    assert_close((outputs.log_probs, outputs.entropies), expected, atol=1e-4, rtol=1e-5)
    assert_close(gradients, torch.autograd.grad(sum(expected).mean(), [hidden, weight]), atol=1e-5, rtol=1e-4)
