"""Compares the log-probs, values and gradients of sharded models with those of plain transformers."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardline.config.resources import Resources
from shardline.config.schema import Config, ModelConfig, ParallelConfig, RolloutConfig
from shardline.model.probe.checks import check_models
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import shard_of
from support.models import sharded
from support.plain import plain_model, plain_policy, plain_values, random_batch

TEMPERATURE = 0.7
GROUPS = [(3, [1, 2, 9, 20]), (0, [4]), (7, [0, 5]), (1, [6, 3])]
BATCH = {"groups": GROUPS, "prefix": 9}
CLOSE = {"atol": 1e-5, "rtol": 1e-5}


def case(path, batch=BATCH, resources=None, **layout):
    """Describes one comparison: a model, the shape of a random batch, token budgets and a parallel layout."""
    return path, batch, Resources(**(resources or {})), ParallelConfig(**layout)


def compare_gradients(model, expected):
    for name, parameter in model.optimizer.named.items():
        shard = shard_of(name, parameter.grad)
        assert_close(
            shard.tensor, expected[name].grad[shard.slices], **CLOSE, msg=lambda m, n=name: f"{n}: {m}"
        )
    norm = torch.nn.utils.get_total_norm(
        [weight.grad for weight in expected.values() if weight.requires_grad]
    )
    assert model.grad_norm() == pytest.approx(norm.item(), rel=CLOSE["rtol"])


def check_actor(path, config, mesh, resources, batch, weights):
    plain = plain_model(path)
    log_probs, entropy = plain_policy(plain, batch, TEMPERATURE)
    ((log_probs + 0.3 * entropy) * weights).sum().backward()

    reference = sharded("reference", path, config, mesh, resources)
    assert_close(reference.forward(batch).log_probs, log_probs, **CLOSE)
    actor = sharded("actor", path, config, mesh, resources)
    assert_close(actor.forward(batch, entropy=True)[:2], (log_probs, entropy), **CLOSE)

    def loss(samples, output):
        return ((output.log_probs + 0.3 * output.entropy) * weights[batch.token_index(samples)]).sum()

    assert_close(actor.backward(batch, loss, entropy_grad=True)[:2], (log_probs, entropy), **CLOSE)
    compare_gradients(actor, dict(plain.named_parameters()))

    # One clipped update, then a second pass: gathered weights must not be stale, nor ties broken.
    actor.step(1e-4, actor.grad_norm())
    nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    torch.optim.AdamW(plain.parameters(), 1e-4).step()
    moved = plain_policy(plain, batch, TEMPERATURE)[0]
    assert (moved - log_probs).abs().max() > 1e-3
    assert_close(actor.forward(batch).log_probs, moved, atol=10 * CLOSE["atol"], rtol=0)


def check_critic(path, config, mesh, resources, batch, weights):
    plain = plain_model(path)
    torch.manual_seed(1)
    head = nn.Linear(plain.config.hidden_size, 1)
    values = plain_values(plain, head, batch)
    (values * weights).sum().backward()

    critic = sharded("critic", path, config, mesh, resources)
    assert not critic.forward(batch).any(), "a new head is zero, on every rank"
    for shard in critic.shards():
        if shard.name.startswith("score."):
            shard.tensor.copy_(head.get_parameter(shard.name.removeprefix("score.")).detach()[shard.slices])
    output = critic.backward(batch, lambda samples, v: (v * weights[batch.token_index(samples)]).sum())
    assert_close(output, values, **CLOSE)
    expected = {**dict(plain.named_parameters()), **dict(head.named_parameters("score"))}
    compare_gradients(critic, {name: weight for name, weight in expected.items() if name != "lm_head.weight"})


def check_cases(cases, close=None):
    """Checks an actor, a reference and a critic for each case. All ranks must pass the same cases."""
    CLOSE.update(close or {})
    for path, shape, resources, layout in cases:
        config = Config(
            model=ModelConfig(path), rollout=RolloutConfig(temperature=TEMPERATURE), parallel=layout
        )
        batch = random_batch(**shape)
        tokens = int(batch.lengths.sum())
        weights = torch.randn(tokens, generator=torch.Generator().manual_seed(0)) / tokens
        try:
            check_models(replace(config, rollout=RolloutConfig(max_new_tokens=1)))
            mesh = Mesh(layout)
            check_actor(path, config, mesh, resources, batch, weights)
            check_critic(path, config, mesh, resources, batch, weights)
        except Exception as error:
            error.add_note(f"in {path}, {shape}, {resources}, {layout}")
            raise
