"""Settings and checks that the tests of episodes, carry-over and engines share."""

from contextlib import ExitStack

import pytest
import torch
from torch.testing import assert_close

from shardline.config.user_objects import UserObjects
from support.agents import plain_log_probs
from support.plain import plain_model
from support.probe import disable_packing
from support.runs import train
from support.steps import start_run, take_step

GAME = {"agent.environment": "support.agents:Counting", "agent.max_turns": 3, "data.max_prompt_tokens": 64}
TOOLS = GAME | {"agent.tools": ["support.agents:dawdle"]}
ONE_UPDATE = {"algorithm.advantage": "grpo", "kl.coef": 0, "train.prompts_per_update": None}
LONG = ONE_UPDATE | {"rollout.max_new_tokens": 128, "rollout.stop": ["q"], "train.steps": 5}
MASK = {
    "algorithm.sampling_mask": True,
    "rollout.top_k": 12,
    "rollout.top_p": 0.7,
    "rollout.temperature": 0.8,
}


def step_against_plain(config, packs=True):
    """Returns the batch, and the tokens that the engine computed."""
    with ExitStack() as stack:
        if not packs:
            disable_packing()
        run, computed = start_run(config, stack), []
        if config.rollout.engine == "torch":
            run.engine.backend.parts.embedding.register_forward_hook(
                lambda _, ids, __: computed.append(ids[0].numel())
            )
        batch, metrics = take_step(run)
    plain = plain_model(config.model.path)
    expected = plain_log_probs(plain, batch)
    assert_close(batch.old_log_probs, expected.detach(), atol=1e-4, rtol=0)
    assert_close(batch.sampler_log_probs, expected.detach(), atol=1e-4, rtol=0)
    (-batch.advantages * expected).mean().backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in plain.parameters()])
    assert metrics["actor/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert metrics["num_turns/max"] == 3
    return batch, sum(computed)


def stop_after(config, last):
    train(config, UserObjects(callbacks=[lambda step, _: step == last]))
