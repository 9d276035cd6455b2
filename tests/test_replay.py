"""The trainer follows the engine: its routes through the experts, and the tokens that it could draw."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from shardline import reshard
from shardline.errors import UserError
from shardline.model.probe.checks import check_models
from shardline.model.routing_replay import RoutingRecorder
from shardline.weights.building import ModelParts
from support.agents import FORGETTING, save_agent_model
from support.engines import needs_sglang, on_sglang_ranks
from support.episode_runs import GAME, LONG, MASK, ONE_UPDATE, stop_after
from support.families import save_small_model
from support.plain import plain_model
from support.ranks import on_ranks
from support.runs import read_metrics, tiny_config, train_on
from support.steps import start_run, take_step
from support.survival import assert_same_run

REPLAY = {"algorithm.routing_replay": True}
ROUNDED = ONE_UPDATE | REPLAY | {"model.dtype": "bfloat16", "rollout.max_new_tokens": 100}
ROUNDED |= {"rollout.ignore_eos": True, "train.prompts_per_step": 8}


def step_against_plain(config):
    """In float32, the routes and masks are those that plain transformers would choose."""
    with ExitStack() as stack:
        batch, metrics = take_step(start_run(config, stack))
    plain, rollout, expected = plain_model(config.model.path), config.rollout, []
    recorder = RoutingRecorder(ModelParts(plain))
    for branch in (each for sample in batch.samples for each in sample.sequence.unforked()):
        ids = torch.from_numpy(np.concatenate([branch.prompt, branch.continuation])).long()
        logits = plain(ids[None]).logits[0, len(branch.prompt) - 1 :] / rollout.temperature
        logits = logits if branch.loss_mask is None else logits[branch.loss_mask]
        best, order = logits.softmax(-1).sort(descending=True)
        inside = (best.cumsum(-1) - best <= rollout.top_p) & (
            torch.arange(best.shape[1]) < (rollout.top_k or 1e9)
        )
        table = logits.masked_fill(~inside.scatter(1, order, inside), -torch.inf).log_softmax(-1)
        expected.append(table[range(len(table)), branch.targets.tolist()])
        end = (
            len(ids)
            if branch.loss_mask is None
            else len(branch.prompt) + np.flatnonzero(branch.loss_mask)[-1]
        )
        ours = torch.from_numpy(np.concatenate(branch.routed_experts))
        assert by_layer(ours[:end], recorder) == by_layer(recorder.routed_experts()[:end], recorder)
    expected = torch.cat(expected)
    for ours in (batch.sampler_log_probs, batch.old_log_probs):
        assert_close(ours, expected.detach(), atol=1e-4, rtol=0)
    (-batch.advantages * expected).mean().backward()
    norm = torch.nn.utils.get_total_norm([w.grad for w in plain.parameters() if w.grad is not None])
    assert metrics["actor/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    return batch


def by_layer(routed_experts, recorder):
    return (
        routed_experts.view(len(routed_experts), recorder.layers, -1)[:, list(recorder.chosen)]
        .sort()
        .values.tolist()
    )


def each_against_plain(configs):
    return [step_against_plain(config) for config in configs]


@pytest.mark.slow
def test_routes_and_masks_line_up_with_the_tokens_on_every_way_through_a_model(tiny, tmp_path):
    thinker = save_agent_model(tmp_path / "thinker", FORGETTING, ["</s>", "</think>"], family="qwen3_moe")
    cases = [
        (thinker, GAME),
        (tiny("deepseek_v3"), {"parallel.sequence": 2, "memory.recompute": True}),
        (tiny("qwen3_moe"), {"parallel.tensor": 2}),
        (save_small_model(tmp_path / "hybrid", "qwen3_5_moe_text"), {"parallel.expert": 2}),
        (save_small_model(tmp_path / "alone", "lfm2_moe"), {}),
    ]
    configs = [
        tiny_config(path, tmp_path / str(at), ONE_UPDATE | REPLAY | MASK | keys)
        for at, (path, keys) in enumerate(cases)
    ]
    episodes = on_ranks(2, each_against_plain, configs)[0][0]
    assert any(sample.forks for sample in episodes.samples)


def replayed_in_bfloat16(config):
    with ExitStack() as stack:
        run = start_run(config, stack)
        reshard(run.actor, run.engine)
        batch, recorder = run.rollout(), RoutingRecorder(run.actor.sharded.base.parts)
        gaps, agreeing = {True: 0.0, False: 0.0}, {True: 0, False: 0}
        for at, sample in enumerate(batch.samples):
            one = batch.select([at])
            engines = torch.from_numpy(np.concatenate(sample.routed_experts))
            for replays in gaps:
                one.samples = [replace(sample, routed_experts=sample.routed_experts if replays else None)]
                gaps[replays] += (
                    (run.actor.sharded.forward(one).log_probs - one.sampler_log_probs).abs().sum()
                )
                agreeing[replays] += by_layer(recorder.routed_experts(), recorder) == by_layer(
                    engines, recorder
                )
    assert agreeing[False] < agreeing[True] == len(batch)
    assert gaps[True] < gaps[False]


def test_in_bfloat16_the_trainer_takes_the_engines_routes_and_the_gap_shrinks(tiny, tmp_path):
    on_ranks(1, replayed_in_bfloat16, tiny_config(tiny("qwen3_moe"), tmp_path, ROUNDED))


@needs_sglang
@pytest.mark.sweep
def test_in_bfloat16_the_trainer_takes_sglangs_routes(tiny, tmp_path):
    config = tiny_config(tiny("qwen3_moe"), tmp_path, ROUNDED | {"rollout.engine": "sglang"})
    on_sglang_ranks(1, replayed_in_bfloat16, config)


@needs_sglang
@pytest.mark.parametrize("process", ["same", pytest.param("child", marks=pytest.mark.sweep)])
def test_sglang_reports_routes_and_masks(tiny, tmp_path, process):
    keys = ONE_UPDATE | REPLAY | {"rollout.engine": "sglang", "rollout.sglang_process": process}
    keys |= MASK | {"rollout.max_new_tokens": 70} if process == "same" else {}
    on_sglang_ranks(1, step_against_plain, tiny_config(tiny("qwen3_moe"), tmp_path, keys))


@pytest.mark.slow
def test_with_carry_over_a_resumed_run_on_pipeline_stages_is_the_same(tiny, tmp_path):
    keys = LONG | REPLAY | MASK | {"rollout.carry_over": 0.5, "train.steps": 3, "rollout.max_new_tokens": 40}
    keys |= {"kl.coef": 0.1, "rollout.top_k": 40, "rollout.top_p": 0.95, "memory.recompute": True}
    one, two = (tiny_config(tiny("qwen3_moe"), tmp_path / name, keys) for name in "12")
    train_on(1, one)
    on_ranks(2, stop_after, replace(two, parallel=replace(two.parallel, pipeline=2)), 2)
    train_on(1, two)
    assert_same_run(one.output.dir, two.output.dir, 1e-4)
    lines = read_metrics(two.output.dir)
    assert abs(lines[0]["actor/ref_kl"]) < 1e-5 and lines[-1]["rollout/stale_tokens"] > 0
    assert max(line["training/rollout_logprob_gap/max"] for line in lines) < 1e-4


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (REPLAY, "has no experts"),
        (MASK | {"rollout.top_k": 0}, "from 2 to 4096"),
        (MASK | {"rollout.top_k": 4000}, "Lower rollout.top_k"),
    ],
)
def test_what_cannot_be_followed_is_refused(tiny, tmp_path, keys, words):
    with pytest.raises(UserError, match=words):
        check_models(tiny_config(tiny(), tmp_path, keys))
