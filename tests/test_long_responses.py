"""Carry-over, speculative decoding, and the options that keep long runs stable."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from shardline.algorithm.advantages import grpo
from shardline.algorithm.ragged import whiten
from shardline.checkpoint.export import export_model
from shardline.engine.interface import SamplingParams
from support.engines import generate
from support.episode_runs import LONG, stop_after
from support.plain import plain_model, plain_policy
from support.ranks import on_ranks
from support.runs import tiny_config, train_on
from support.steps import start_run, take_step
from support.survival import assert_same_run
from support.torch_engine import requests_for, start


def steps_of(config, count):
    with ExitStack() as stack:
        run = start_run(config, stack)
        return [take_step(run) for _ in range(1, count + 1)]


def test_carry_over_trains_on_the_groups_that_a_plain_loop_picks(tiny, tmp_path):
    """With weights that stand still, a paused response is the response that would have been."""
    still = LONG | {"actor.lr": 0}
    whole = tiny_config(tiny(), tmp_path / "whole", still | {"train.prompts_per_step": 28})
    [[(plain, _)]] = on_ranks(1, steps_of, whole, 1)
    carrying = tiny_config(tiny(), tmp_path / "carry", still | {"rollout.carry_over": 0.75})
    left, waits = plain.lengths.view(-1, 2).clone(), {}
    for step, (batch, metrics) in enumerate(on_ranks(2, steps_of, carrying, 6)[0]):
        waits |= dict.fromkeys(range(4 * step + 3 * bool(step), 4 * step + 7), 0)
        chosen = sorted(sorted(waits, key=lambda at: (waits[at] < 2, int(left[at].max()), at))[:4])
        expected = plain.select([2 * at + index for at in chosen for index in range(2)])
        assert [s.ids.tolist() for s in batch.samples] == [s.ids.tolist() for s in expected.samples]
        assert metrics["rollout/stale_tokens"] == expected.tokens - left[chosen].sum()
        waits = {at: count + 1 for at, count in waits.items() if at not in chosen}
        left[list(waits)] = (left[list(waits)] - left[chosen].max()).clamp(min=0)
        assert metrics["rollout/carried_groups"] == 3 and max(waits.values()) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{}, pytest.param({"algorithm.filter_groups": "score"}, marks=pytest.mark.sweep)]
)
def test_carry_over_is_the_same_run_on_four_ranks_and_after_a_resume(tiny, tmp_path, keys):
    one, four = (
        tiny_config(tiny(), tmp_path / name, LONG | keys | {"rollout.carry_over": 0.5}) for name in "14"
    )
    train_on(1, one)
    on_ranks(4, stop_after, four, 3)
    train_on(2, four)
    assert_same_run(one.output.dir, four.output.dir, 1e-4)


def gradient_norm(model, batch, per_token):
    (per_token(plain_policy(model, batch)[0]).sum()).backward()
    return torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()


def second_step(config):
    with ExitStack() as stack:
        run = start_run(config, stack)
        take_step(run)
        export_model(run.actor.sharded, Path(config.output.dir) / "moved")
        return *take_step(run), Path(config.output.dir) / "moved"


@pytest.mark.parametrize("old", ["trainer", "engine"])
def test_stale_tokens_are_corrected_for_and_cut_off_responses_are_masked(tiny, tmp_path, old):
    keys = LONG | {
        "rollout.carry_over": 1,
        "actor.lr": 2e-2,
        "rollout.max_new_tokens": 40,
        "train.prompts_per_step": 8,
    }
    keys |= {"algorithm.mask_truncated": True, "algorithm.old_logprobs": old, "algorithm.loss": "cispo"}
    [(batch, metrics, moved)] = on_ranks(1, second_step, tiny_config(tiny(), tmp_path, keys))
    counted = torch.tensor([(sample.finish_reason == "stop") for sample in batch.samples]).repeat_interleave(
        batch.lengths
    )
    assert (batch.off_policy_mask & counted).any() and not counted.all()

    def loss(log_probs):
        ratios = (log_probs.detach() - batch.sampler_log_probs).exp()
        weights = ratios.clamp(max=2) if old == "trainer" else ratios.clamp(0.8, 1.2)
        return -weights * batch.advantages * log_probs * counted / counted.sum()

    assert metrics["actor/grad_norm"] == pytest.approx(
        gradient_norm(plain_model(moved), batch, loss), rel=1e-4
    )
    assert metrics["training/rollout_logprob_gap/max"] < 1e-4 and metrics["actor/entropy"] > 0


def hundredfold_length(solution_str):
    return 100 * len(solution_str)


def test_gdpo_normalises_each_reward_by_itself(tiny, tmp_path):
    functions = ["support.runs:vowel_share", "test_long_responses:hundredfold_length"]
    keys = LONG | {"algorithm.advantage": "gdpo", "reward.function": functions, "reward.weights": [1, 0.3]}
    [[(batch, _)]] = on_ranks(1, steps_of, tiny_config(tiny(), tmp_path, keys), 1)
    first, second = (
        grpo(row, batch.groups, batch.lengths, True)
        for row in torch.tensor([list(p.values()) for p in batch.reward_parts]).T
    )
    assert_close(batch.advantages, whiten(first + 0.3 * second), atol=1e-4, rtol=0)


def with_and_without_drafting(path):
    results = []
    for drafting in (False, True):
        engine, steps = start(path, drafting=drafting)[0], []
        engine.parts.embedding.register_forward_hook(lambda *_, steps=steps: steps.append(1))
        responses = generate(
            engine, requests_for([[4, 5, 6], [9]], (1, 1)), SamplingParams(150, temperature=0.15)
        )
        results.append(
            (
                [each.ids.tolist() for each in responses],
                np.concatenate([r.log_probs for r in responses]),
                len(steps),
            )
        )
    return results


def test_drafting_takes_fewer_steps_to_the_same_ids(tiny):
    [(plain, drafted)] = on_ranks(1, with_and_without_drafting, tiny("gemma3_text"))
    assert plain[0] == drafted[0] and drafted[2] < 0.8 * plain[2]
    np.testing.assert_allclose(plain[1], drafted[1], atol=1e-4)
