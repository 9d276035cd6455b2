"""The built-in loop's updates, with real models on a fixed batch."""

import json
import math
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from shardline.algorithm import advantages as advantages_module
from shardline.algorithm.ragged import per_token
from shardline.config.schema import Config, ModelConfig, OutputConfig, ParallelConfig
from shardline.config.user_objects import UserObjects
from shardline.data import batch as batch_module
from shardline.data.batch import Batch
from shardline.data.samples import Prompt, Sample
from shardline.errors import UserError
from shardline.lifecycle import job
from shardline.parallel.mesh import Mesh
from shardline.training.functions import check_functions_of_built_in_loop, load_advantage
from shardline.training.kl_control import KLController
from support.plain_learner import PlainLearner
from support.ranks import on_ranks
from support.steps import Watcher, assert_same_gradients, start_run, take_step

# Four uneven groups, interleaved. Group 5 has equal scores, and one response of group 9 is empty.
GROUPS = [7, 5, 7, 2, 9, 5, 7, 9, 2, 9, 7, 5]
LENGTHS = [1, 3, 2, 5, 0, 4, 9, 6, 1, 2, 20, 2]
SCORES = [1, 0.35, 0, 0.2, 1, 0.35, 0.5, 0, 0.9, 0.4, -1, 0.35]
BASE = {
    "kl.coef": 0,
    "actor.lr": 3e-3,
    "critic.lr": 3e-3,
    "train.prompts_per_step": 4,
    "rollout.max_new_tokens": 20,
    "rollout.max_logprob_gap": None,  # The engine's log-probs are made up.
    "data.train": ("<rows>",),
    "data.max_prompt_tokens": 64,
    "output.trackers": (),
}
SPLIT = {"train.prompts_per_update": 2}
GRPO = {"algorithm.advantage": "grpo"}
CLIP_COV = {"algorithm.loss": "clip_cov", "algorithm.clip_cov_min": 0.1}
CASES = {
    "ppo": {**SPLIT, "kl.coef": 0.1, "algorithm.gamma": 0.9, "algorithm.value_clip": 0.02},
    "ppo, one update": {"algorithm.aggregation": "seq-mean-token-mean", "algorithm.entropy_bonus": 0.1},
    "grpo, kl in the loss": {**GRPO, "kl.coef": 0.1, "kl.placement": "loss", "algorithm.importance": "token"},
    "dr. grpo": {
        **GRPO,
        "algorithm.divide_by_std": False,
        "algorithm.aggregation": "seq-mean-token-sum-norm",
    },
    "rloo": {
        "algorithm.advantage": "rloo",
        "algorithm.aggregation": "seq-mean-token-sum",
        "train.prompts_per_update": 1,  # one update has no gradient at all
    },
    "reinforce++": {"algorithm.advantage": "reinforce_plus_plus", "kl.coef": 0.1, "algorithm.epochs": 2},
    "gspo": {
        **GRPO,
        **SPLIT,
        "algorithm.loss": "gspo",
        "algorithm.aggregation": "seq-mean-token-mean",
        "algorithm.clip_high": 0.02,
        "algorithm.importance": "sequence",
        "algorithm.importance_normalize": True,
        "kl.coef": 0.1,
    },
    "kl_cov": {**GRPO, "algorithm.epochs": 2, "algorithm.loss": "kl_cov", "algorithm.cov_ratio": 0.6},
    "clip_cov": {**GRPO, **CLIP_COV, "algorithm.epochs": 2, "algorithm.cov_ratio": 1},
    "kl_cov, one update": {**GRPO, "algorithm.loss": "kl_cov", "algorithm.cov_ratio": 0.6},
    "clip_cov, drawn": {**GRPO, **CLIP_COV, "algorithm.cov_ratio": 0.06},
}


def configured(model, overrides):
    config = Config(model=ModelConfig(path=model), output=OutputConfig(dir=f"{model}-learner"))
    for key, value in (BASE | overrides).items():
        section, name = key.split(".")
        config = replace(config, **{section: replace(getattr(config, section), **{name: value})})
    return config


def fixed_batch(lengths=LENGTHS, scores=SCORES):
    random = np.random.default_rng(0)
    prompts = {
        group: Prompt(group, 0, random.integers(3, 50, group, dtype=np.int32)) for group in set(GROUPS)
    }
    samples = [
        Sample(
            prompts[group],
            index,
            random.integers(3, 50, length, dtype=np.int32),
            finish_reason="stop" if length < 20 else "length",
        )
        for index, (group, length) in enumerate(zip(GROUPS, lengths, strict=True))
    ]
    sampler, reference = torch.from_numpy(random.normal(-4.3, 0.3, (2, sum(lengths)))).float()
    return Batch(samples, torch.tensor(scores), sampler_log_probs=sampler, ref_log_probs=reference)


def fixed_rollout(run, batch):
    """Makes the run's next rollout return this batch, with its scores and its reference log-probs."""
    run._job.components.rollouts.rollout = lambda: batch
    if run.reference:
        run.reference.log_probs = lambda _: batch["ref_log_probs"]


def learn(config, batches, budget=4096):
    config = replace(
        config, train=replace(config.train, max_tokens_per_rank=budget, max_tokens_no_grad=budget)
    )
    history = []
    with ExitStack() as stack:
        run = start_run(config, stack, UserObjects([lambda solution_str: 0], {"<rows>": ["a"]}))
        watchers = {model.sharded.role: Watcher(model.sharded) for model in (run.actor, run.critic) if model}
        for batch in batches:
            fixed_rollout(run, batch)
            history.append(take_step(run)[1])
        return {
            "metrics": history,
            "gradients": {role: watcher.gradients for role, watcher in watchers.items()},
            "passes": {role: watcher.passes for role, watcher in watchers.items()},
            "state": json.loads(json.dumps(run._job.roles.state_dict())),
        }


def learn_cases(model, sequence, budget):
    mesh = Mesh(ParallelConfig(sequence=sequence))
    job.Mesh = lambda *_: mesh  # Making the process groups anew for each case would take most of the time.
    batch_module.CHUNK_TOKENS = budget
    layout = {"parallel.sequence": sequence}
    return {
        name: learn(configured(model, case | layout), [fixed_batch(), fixed_batch()], budget)
        for name, case in CASES.items()
    }


@pytest.fixture(scope="module")
def one_rank(tiny):
    return on_ranks(1, learn_cases, tiny(), 1, 4096)[0]


@pytest.fixture(scope="module")
def four_ranks(tiny):
    return on_ranks(4, learn_cases, tiny(), 2, 6)


@pytest.fixture
def run(tiny):
    def steps(overrides, *batches):
        return on_ranks(1, learn, configured(tiny(), overrides), batches or [fixed_batch()])[0]

    return steps


@pytest.mark.parametrize("case", [name for name in CASES if "drawn" not in name])
def test_updates_equal_those_of_plain_transformers(tiny, one_rank, case):
    plain, batch = PlainLearner(configured(tiny(), CASES[case])), fixed_batch()
    plain.step(fixed_batch())
    plain.step(batch)
    assert_same_gradients(one_rank[case]["gradients"], plain.gradients)
    updates = len(plain.losses["actor"]) // 2
    expected = {
        "actor/pg_loss": np.mean(plain.losses["actor"][updates:]),
        "actor/entropy": batch.entropy.mean().item(),
        "actor/ref_kl": (batch.old_log_probs - batch.ref_log_probs).mean().item(),
        "training/rollout_logprob_gap/max": (batch.old_log_probs - batch.sampler_log_probs)
        .abs()
        .max()
        .item(),
        "critic/advantages/max": batch.advantages.max().item(),
    }
    if plain.losses["critic"]:
        expected["critic/vf_loss"] = np.mean(plain.losses["critic"][updates:])
        expected["critic/values/mean"] = batch.values.mean().item()
        expected["critic/returns/min"] = batch.returns.min().item()
    assert {name: one_rank[case]["metrics"][1][name] for name in expected} == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_four_ranks_with_ulysses_and_a_tiny_budget_equal_one(one_rank, four_ranks, case):
    assert_same_gradients(four_ranks[0][case]["gradients"], one_rank[case]["gradients"])
    for ours, expected in zip(four_ranks[0][case]["metrics"], one_rank[case]["metrics"], strict=True):
        assert ours == pytest.approx(expected, abs=1e-4, rel=1e-4)
    assert all(rank[case]["metrics"] == four_ranks[0][case]["metrics"] for rank in four_ranks)


def interleaved_batch():
    """The same trained tokens, with others before, between and after them, as a tool's answers would be."""
    batch, random, samples = fixed_batch(), np.random.default_rng(1), []
    for sample in batch.samples:
        loss_mask = random.permutation(len(sample.ids) + 4) < len(sample.ids)
        ids = random.integers(3, 50, len(loss_mask), dtype=np.int32)
        ids[loss_mask] = sample.ids
        samples.append(replace(sample, ids=ids, loss_mask=loss_mask))
    return Batch(samples, **{name: batch[name] for name in batch.columns})


def learn_interleaved(configs):
    return [learn(config, [interleaved_batch(), interleaved_batch()], 16) for config in configs]


def test_untrained_tokens_are_read_but_get_no_loss_kl_or_value(tiny):
    configs = [
        configured(tiny(), CASES[case] | {"parallel.sequence": 2})
        for case in ("ppo", "grpo, kl in the loss", "gspo")
    ]
    for config, ours in zip(configs, on_ranks(2, learn_interleaved, configs)[0], strict=True):
        plain = PlainLearner(config)
        for _ in range(2):
            plain.step(interleaved_batch())
        assert_same_gradients(ours["gradients"], plain.gradients)
        assert ours["metrics"][0]["response_length/mean"] == pytest.approx(np.mean(LENGTHS))


def tokens_through_gae(config):
    with mock.patch.object(advantages_module, "raw_gae", wraps=advantages_module.raw_gae) as gae:
        learn(config, [fixed_batch()])
    return sum(len(call.args[0]) for call in gae.call_args_list)


def test_gae_is_computed_once_a_step(tiny):
    config = configured(tiny(), {**SPLIT, "algorithm.epochs": 2})
    assert on_ranks(1, tokens_through_gae, config) == [sum(LENGTHS)]


def test_the_cases_reach_the_clips(one_rank):
    for case in ("ppo", "reinforce++", "gspo", "clip_cov"):
        assert one_rank[case]["metrics"][1]["actor/pg_clipfrac"] > 0, case
    assert one_rank["ppo"]["metrics"][1]["critic/vf_clipfrac"] > 0
    assert one_rank["clip_cov, drawn"]["metrics"][0]["actor/pg_clipfrac"] == pytest.approx(3 / sum(LENGTHS))


def test_one_update_takes_one_pass_per_model(one_rank):
    assert one_rank["ppo, one update"]["passes"] == {
        "actor": [("backward", 12)] * 2,
        "critic": [("backward", 12)] * 2,
    }


def test_samples_without_a_gradient_skip_the_backward_pass(one_rank):
    assert one_rank["dr. grpo"]["passes"]["actor"][:2] == [("forward", 3), ("backward", 8)]
    assert one_rank["dr. grpo"]["metrics"][0]["actor/zero_gradient_ratio"] == pytest.approx(4 / 12)
    assert one_rank["kl_cov, one update"]["passes"]["actor"][:2] == [("forward", 3), ("backward", 8)]
    assert one_rank["grpo, kl in the loss"]["passes"]["actor"] == [("backward", 12)] * 2


def test_the_batch_is_described_under_verls_names(one_rank):
    metrics = one_rank["ppo"]["metrics"][0]
    names = [f"critic/{name}" for name in ("score", "rewards", "advantages", "returns", "values")]
    assert {f"{name}/{kind}" for name in names for kind in ("mean", "max", "min")} < set(metrics)
    assert {"critic/vpred_mean", "critic/vf_explained_var", "critic/grad_norm", "actor/ppo_kl"} < set(metrics)
    expected = {
        "critic/score/mean": np.mean(SCORES),
        "critic/rewards/mean": np.mean(SCORES) - 0.1 * metrics["actor/ref_kl"] * np.mean(LENGTHS),
        "response_length/mean": np.mean(LENGTHS),
        "response_length/clip_ratio": 1 / 12,
        "prompt_length/max": 9,
        "actor/reward_kl_penalty_coeff": 0.1,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_an_early_stop_drops_the_update_that_found_it(run):
    result = run({**GRPO, "algorithm.epochs": 4, "kl.early_stop": 1e-4}, fixed_batch(), fixed_batch())
    assert [(step["actor/updates"], step["actor/early_stop"]) for step in result["metrics"]] == [(1, 1)] * 2
    assert_same_gradients(result["gradients"], run(GRPO, fixed_batch(), fixed_batch())["gradients"])


def test_non_finite_gradients_are_skipped_counted_and_leave_no_trace(run):
    broken = [fixed_batch(scores=[math.inf] * 12) for _ in range(2)]
    result = run(SPLIT, *broken, fixed_batch())
    for role in ("actor", "critic"):
        assert [step[f"{role}/nonfinite_updates"] for step in result["metrics"]] == [2, 1, 0]
    assert [step["training/nonfinite_in_a_row"] for step in result["metrics"]] == [2, 3, 0]
    assert_same_gradients(result["gradients"], run(SPLIT)["gradients"])


def test_schedules_advance_once_per_step_and_the_actors_after_the_critics_warm_up(run):
    settings = {
        "train.steps": 3,
        "algorithm.critic_warmup": 1,
        "actor.warmup": 2,
        "critic.schedule": "linear",
    }
    clips = {"algorithm.clip_low": 0.3, "algorithm.clip_final": 0.1}
    metrics = run(SPLIT | settings | clips, *(fixed_batch() for _ in range(3)))["metrics"]
    assert [(step["actor/updates"], step["critic/updates"]) for step in metrics] == [(0, 2), (2, 2), (2, 2)]
    assert [step["critic/lr"] for step in metrics] == pytest.approx([3e-3, 2e-3, 1e-3])
    assert [step["actor/lr"] for step in metrics[1:]] == pytest.approx([1.5e-3, 3e-3])
    assert [step["actor/clip_low"] for step in metrics[1:]] == pytest.approx([0.2, 0.1])


@pytest.mark.parametrize("settings", [{"algorithm.critic_warmup": 1}, GRPO | SPLIT | CLIP_COV])
def test_a_batch_of_empty_responses_has_a_zero_gradient(run, settings):
    result = run({"kl.coef": 0.1, **settings}, *(fixed_batch(lengths=[0] * 12) for _ in range(2)))
    assert result["metrics"][1]["actor/grad_norm"] == 0
    assert all(math.isfinite(value) for step in result["metrics"] for value in step.values())


def test_a_resume_keeps_an_adapted_coefficient_unless_the_user_changed_it(tiny, run):
    adaptive = {**GRPO, "kl.coef": 0.1, "kl.estimator": "k2", "kl.target": 1e-3, "kl.horizon": 24}
    state = run(adaptive)["state"]
    for change, expected in [({}, 0.11), ({"kl.coef": 0.5}, 0.5), ({"kl.target": None}, 0.1)]:
        controller = KLController(configured(tiny(), adaptive | change).kl)
        controller.load_state_dict(state)
        assert controller.coef == pytest.approx(expected)


def own_advantage(scores, groups, lengths, old_log_probs):
    assert old_log_probs is not None
    same = (groups[:, None] == groups).float()
    return per_token(scores - same @ scores / same.sum(1), lengths)


def own_loss(log_probs, advantages, entropy, entropy_bonus, weight=0.1):
    return -advantages * log_probs - (weight + entropy_bonus) * entropy, {"positive": advantages > 0}


def per_sample(scores):
    return scores


def wants_values(values):
    return values


def test_own_functions_can_rebuild_a_built_in_algorithm(run):
    own = run({"algorithm.advantage": f"{__file__}:own_advantage", "algorithm.loss": f"{__file__}:own_loss"})
    built_in = run({**GRPO, "algorithm.divide_by_std": False, "algorithm.entropy_bonus": 0.1})
    assert_same_gradients(own["gradients"], built_in["gradients"])
    assert own["metrics"][0]["actor/positive"] > 0


def test_mistakes_in_own_functions_are_named():
    wants = {"algorithm.advantage": "test_updates:wants_values"}
    with pytest.raises(UserError, match=r"asks for 'values'.*algorithm.critic=true"):
        check_functions_of_built_in_loop(configured("", wants))
    check_functions_of_built_in_loop(configured("", wants | {"algorithm.critic": True}))
    advantage = load_advantage(configured("", {"algorithm.advantage": "test_updates:per_sample"}))
    with pytest.raises(UserError, match=r"one number per token, here of shape \(55,\).*shape \(12,\)"):
        advantage.checked(advantage({"scores": torch.zeros(12)}), 55)
