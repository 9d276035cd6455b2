"""DPPO, GMPO, ReMax, the optimal token baseline and the teachers in real steps, against transformers."""

import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from shardline import UserError
from shardline.algorithm import advantages, losses
from shardline.algorithm.ragged import on_last_token
from shardline.config.load import from_dict
from shardline.model.probe import capabilities
from shardline.plan.anatomy import model_sizes
from shardline.plan.estimate import MemoryEstimate
from shardline.plan.planner import plan_resources
from shardline.runtime.device import kind_of
from shardline.training import teacher
from support.agents import APPENDING, save_agent_model
from support.engines import needs_sglang, needs_vllm, on_engine_ranks
from support.episode_runs import GAME, MASK, ONE_UPDATE, stop_after
from support.plain import plain_model
from support.probe import disable_packing
from support.ranks import on_ranks
from support.runs import PROMPTS, read_metrics, read_samples, tiny_config, train, train_on, vowel_share
from support.steps import Watcher, assert_same_gradients, start_run, take_step, whole_gradients
from support.survival import assert_same_run
from support.tiny import tiny_tokenizer
from support.tiny_vision import random_picture

SOURCES = ["math", "code", "v1.5"]
K = 6
CLIPS = {"clip_low": 0.01, "clip_high": 0.02}
sweep = partial(pytest.param, marks=pytest.mark.sweep)


def write_rows(path, sources):
    rows = [{"prompt": text, "data_source": sources[row % len(sources)]} for row, text in enumerate(PROMPTS)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def plain_table(model, sample, temperature):
    """Returns the log-probs of the whole vocabulary at each sampled token."""
    ids = torch.from_numpy(np.concatenate([sample.prompt.ids, sample.ids])).long()
    logits = model(ids[None]).logits[0, len(sample.prompt.ids) - 1 : -1] / temperature
    if sample.sampling_mask is not None:
        allowed = torch.from_numpy(sample.sampling_mask.astype(np.int64))
        logits = logits.masked_fill(
            torch.ones_like(logits, dtype=torch.bool).scatter(1, allowed, False), -1e9
        )
    return logits.log_softmax(1)


def of_sampled_ids(table, batch):
    ids = torch.from_numpy(np.concatenate([sample.ids for sample in batch.samples])).long()
    return table.gather(1, ids[:, None])[:, 0]


def assert_gradients_match(gradients, loss, model):
    weights = dict(model.named_parameters())
    expected = dict(
        zip(weights, torch.autograd.grad(loss, list(weights.values()), retain_graph=True), strict=True)
    )
    # A pipeline stage has only some of the weights.
    assert_same_gradients({"actor": [gradients]}, {"actor": [{name: expected[name] for name in gradients}]})


def distilling_step(config, shortcuts):
    """Returns a step's batch, metrics and gradient, and first the gradients of DPPO and GMPO off-policy."""
    teacher.MAX_TOP_K_NUMBERS = 2 * K * 20  # The teachers need several passes.
    if shortcuts == "no packing":
        disable_packing()
    if shortcuts == "no plain head":
        capabilities._probe_cached.cache_clear()
        capabilities._ModelProbe._has_plain_head = lambda *_: False
    off_policy = {}

    with ExitStack() as stack:
        run = start_run(config, stack)
        actor = run.actor
        watcher = Watcher(actor.sharded)
        forward_backward = actor.forward_backward

        def try_other_losses_first(batch):
            moved = batch.select(range(len(batch)))
            moved["old_log_probs"] = batch["old_log_probs"] + 0.5 * torch.arange(batch.tokens).sin()
            for name in ("dppo_tv", "dppo_kl", "geo_mean"):
                forward_backward(moved, getattr(losses, name))
                off_policy[name] = whole_gradients(actor.sharded)
                actor.zero_grad()
            return forward_backward(batch)

        actor.forward_backward = try_other_losses_first
        batch, metrics = take_step(run)
    return batch, metrics, watcher.gradients[0], off_policy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (1, {"train.max_tokens_per_rank": 24, "memory.offload": True}),
        (4, {"parallel.tensor": 2, "parallel.sequence": 2} | MASK),
        sweep(4, {"parallel.pipeline": 2, "algorithm.mask_truncated": True, "rollout.stop": list("abcdef")}),
        sweep(3, {"memory.offload_layers": ["teacher"]}),
        sweep(2, {"shortcuts": "no packing"}),
        sweep(1, {"model.fused": True}),
        sweep(2, MASK | {"shortcuts": "no plain head"}),
    ],
)
def test_the_token_baseline_two_teachers_and_each_loss_give_plain_gradients(tiny, tmp_path, ranks, keys):
    other_teacher = tiny(
        "qwen3", vocab_size=80, hidden_size=48
    )  # Its most likely ids may be unknown to the actor.
    paths = {"math": tiny("qwen2"), "code": other_teacher, "v1.5": other_teacher}
    keys = ONE_UPDATE | keys
    keys |= {"teacher.path": paths, "teacher.top_k": K, "teacher.coef": 0.7, "teacher.min_log_prob": -5}
    keys |= {"algorithm.advantage": "optimal_token_baseline", "rollout.samples_per_prompt": 3}
    keys |= {f"algorithm.{name}": value for name, value in CLIPS.items()}
    keys |= {"data.train": write_rows(tmp_path / "rows.jsonl", SOURCES), "train.prompts_per_step": 7}
    shortcuts = keys.pop("shortcuts", "all")
    config = tiny_config(tiny(), tmp_path, keys)
    batch, metrics, gradients, off_policy = on_ranks(ranks, distilling_step, config, shortcuts)[-1]

    temperature = config.rollout.temperature
    model = plain_model(tiny())
    table = torch.cat([plain_table(model, sample, temperature) for sample in batch.samples])
    log_probs = of_sampled_ids(table, batch)
    teachers = {source: plain_model(path).requires_grad_(False) for source, path in paths.items()}
    teacher_table = torch.cat(
        [plain_table(teachers[sample.prompt.source], sample, temperature)[:, :64] for sample in batch.samples]
    )
    top_log_probs, top_ids = teacher_table.topk(K)
    assert_close(batch.teacher_top_log_probs, top_log_probs, atol=1e-4, rtol=1e-5)
    assert_close(batch.teacher_log_probs, of_sampled_ids(teacher_table, batch), atol=1e-4, rtol=0)
    squares = table.detach().exp().square().sum(1)
    assert_close(batch.sum_pi_squared, squares, atol=1e-5, rtol=0)
    expected_advantages = advantages.optimal_token_baseline(
        on_last_token(batch.scores, batch.lengths), log_probs.detach(), squares, batch.groups, batch.lengths
    )
    assert_close(batch.advantages, expected_advantages, atol=1e-4, rtol=0)

    is_trained = torch.tensor(
        [sample.finish_reason == "stop" or not config.algorithm.mask_truncated for sample in batch.samples]
    )
    assert is_trained.all() != config.algorithm.mask_truncated
    trained = is_trained.repeat_interleave(batch.lengths)
    bounded = top_log_probs.clamp(min=-5)
    kl = (
        (bounded.exp() * (bounded - table.gather(1, top_ids).clamp(min=-5)))
        .sum(1)
        .clamp(min=0)[trained]
        .mean()
    )
    assert metrics["actor/distillation_loss"] == pytest.approx(kl.item(), abs=1e-4)
    assert metrics["teacher/mass"] == pytest.approx(top_log_probs.exp().sum(1).mean().item(), abs=1e-4)
    is_code = torch.tensor([sample.prompt.source == "code" for sample in batch.samples])
    leads = (log_probs - batch.teacher_log_probs)[is_code.repeat_interleave(batch.lengths)]
    assert metrics["teacher/sources/code/kl"] == pytest.approx(leads.mean().item(), abs=1e-4)
    assert_gradients_match(gradients, (-batch.advantages * log_probs)[trained].mean() + 0.7 * kl, model)

    inputs = (log_probs, log_probs.detach() + 0.5 * torch.arange(batch.tokens).sin(), batch.advantages)
    for name in ("dppo_tv", "dppo_kl"):
        token_losses, _ = getattr(losses, name)(*inputs, **CLIPS, dual_clip=3.0)
        assert_gradients_match(off_policy[name], token_losses[trained].mean() + 0.7 * kl, model)
    token_losses, _ = losses.geo_mean(*inputs, batch.lengths, **CLIPS)
    response_losses = token_losses[batch.lengths.cumsum(0) - 1]
    assert_gradients_match(off_policy["geo_mean"], response_losses[is_trained].mean() + 0.7 * kl, model)


def runs_with_missing_teachers(good, bad):
    train(good)
    with pytest.raises(UserError, match=r"rows\.jsonl.* line 3: .*no model for its data source 'v1\.5'"):
        train(bad)


def test_a_training_row_needs_a_teacher_and_a_validation_row_does_not(tiny, tmp_path):
    """One of the teachers is the actor's own base model, which LoRA shares."""
    keys = ONE_UPDATE | {"algorithm.advantage": "none", "reward.function": None, "actor.lora.rank": 2}
    keys |= {"teacher.path": {"math": tiny("qwen2"), "code": tiny()}, "teacher.top_k": 64, "actor.lr": 1e-2}
    keys |= {"data.validation": write_rows(tmp_path / "rows.jsonl", SOURCES), "train.prompts_per_step": 8}
    keys |= {"output.best": "val-core/teacher/top_k_kl"}
    good = tiny_config(
        tiny(), tmp_path / "good", keys | {"data.train": write_rows(tmp_path / "two.jsonl", SOURCES[:2])}
    )
    bad = tiny_config(tiny(), tmp_path / "bad", keys | {"data.train": keys["data.validation"]})
    on_ranks(1, runs_with_missing_teachers, good, bad)

    before, first, *_, last = read_metrics(good.output.dir)
    assert first["teacher/sources/code/kl"] == pytest.approx(0, abs=1e-5)
    assert first["teacher/sources/math/kl"] > 0.05
    assert 0 < last["val-core/teacher/top_k_kl"] < before["val-core/teacher/top_k_kl"]
    best = json.loads(Path(good.output.dir, "best", "best.json").read_text())
    assert best["value"] == pytest.approx(last["val-core/teacher/top_k_kl"])  # A lower KL is better.


def test_the_memory_plan_counts_each_teacher_once(tiny):
    paths = {"math": tiny("qwen2"), "code": tiny("qwen3", hidden_size=480), "v1.5": tiny("qwen2")}
    plans = {}
    for top_k in (0, 32):
        config = from_dict({"model.path": tiny(), "teacher.path": paths, "teacher.top_k": top_k})
        estimate = MemoryEstimate(config, model_sizes(config), 1, 1e10, kind_of(torch.device("cpu")))
        resources = plan_resources(config, 1, int(1e10), estimate.kind, True)
        plans[top_k] = (estimate.phases(resources)["teacher"], estimate.host_bytes(resources))
    usage, host_bytes = plans[0]
    weights = {
        owner: size for (owner, purpose), size in usage.items() if purpose == "weights" and "teacher" in owner
    }
    assert sorted(weights.values()) == pytest.approx(
        [4 * plain_model(paths[source]).num_parameters() for source in ("math", "code")]
    )
    step_tokens = 256 * 512
    assert plans[32][1] - host_bytes == 8 * 32 * step_tokens
    assert plans[32][0]["teacher 2", "activations"] > usage["teacher 2", "activations"]


# ReMax

REMAX = ONE_UPDATE | {"algorithm.advantage": "remax"}


def one_step(config):
    with ExitStack() as stack:
        return take_step(start_run(config, stack))


@pytest.mark.parametrize(
    ("engine", "ranks"),
    [
        ("torch", 2),
        pytest.param("sglang", 1, marks=[needs_sglang, pytest.mark.sweep]),
        pytest.param("vllm", 1, marks=[needs_vllm, pytest.mark.sweep]),
    ],
)
def test_remax_subtracts_the_score_of_plain_greedy_decoding(tiny, tmp_path, engine, ranks):
    keys = (
        REMAX | MASK | {"rollout.engine": engine, "train.prompts_per_step": 7, "rollout.max_new_tokens": 16}
    )
    if engine != "torch":
        keys["algorithm.sampling_mask"] = False
    batch, metrics = on_engine_ranks(engine, ranks, one_step, tiny_config(tiny(), tmp_path, keys))[-1]

    model = plain_model(tiny())
    expected = []
    for sample in batch.samples[::2]:
        prompt = torch.from_numpy(sample.prompt.ids.astype(np.int64))
        ids = model.generate(prompt[None], do_sample=False, max_new_tokens=16)[0, len(prompt) :]
        expected.append(vowel_share(tiny_tokenizer().decode(ids, skip_special_tokens=True)))
    baselines = torch.tensor(expected).repeat_interleave(2)
    assert len(batch) == 14 and len(set(expected)) > 2
    assert_close(batch.advantages, (batch.scores - baselines).repeat_interleave(batch.lengths))
    assert metrics["rollout/greedy_score"] == pytest.approx(np.mean(expected))
    assert metrics["rewards/vowel_share"] == pytest.approx(batch.scores.mean().item())


class Seeded:
    """Its reward depends only on the seed, so ReMax's advantage is 0 if the greedy episode has that seed."""

    def reset(self, seed):
        self.seed = seed

    def step(self, response):
        return "go on", 0.0, False

    def get_reward(self):
        return self.seed % 1000 / 1000


def remax_runs(seeded, unbroken, broken):
    batch, _ = one_step(seeded)
    assert batch.scores.std() > 0.05 and not batch.advantages.any()
    train(unbroken)
    stop_after(broken, 2)


@pytest.mark.slow
def test_remax_with_carried_episodes_resumes_on_another_layout(tmp_path):
    model = save_agent_model(tmp_path / "model", APPENDING, ["</s>"])
    keys = REMAX | GAME | {"rollout.samples_per_prompt": 1, "rollout.carry_over": 0.5}
    unbroken = tiny_config(model, tmp_path / "unbroken", keys)
    broken = tiny_config(model, tmp_path / "broken", keys)
    keys |= {"agent.environment": "test_method_runs:Seeded", "reward.function": None}
    on_ranks(1, remax_runs, tiny_config(model, tmp_path / "seeded", keys), unbroken, broken)
    train_on(2, broken)

    assert_same_run(broken.output.dir, unbroken.output.dir, tolerance=1e-4)
    assert all(len(step) == 4 for step in read_samples(unbroken.output.dir))
    assert all(
        line["rollout/carried_groups"] and line["rollout/greedy_score"]
        for line in read_metrics(unbroken.output.dir)
    )


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_remax_and_top_k_teachers_with_images_from_an_environment(tiny_vision, tmp_path, dtype):
    """The teacher of one source is the actor itself, so it must see the same images to have a KL of 0."""
    random_picture(0).save(tmp_path / "picture.png")
    rows = [
        {"prompt": "Go <image>", "images": ["picture.png"], "data_source": name} for name in ("same", "other")
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = REMAX | GAME | {"agent.environment": "support.image_agents:Gallery", "model.dtype": dtype}
    keys |= {"teacher.path": {"same": tiny_vision(), "other": tiny_vision(seed=1)}, "teacher.top_k": 128}
    keys |= {"data.train": str(tmp_path / "rows.jsonl"), "data.max_prompt_tokens": 128}
    batch, metrics = on_ranks(2, one_step, tiny_config(tiny_vision(), tmp_path, keys))[0]

    assert any(sample.images for sample in batch.samples)
    assert metrics["teacher/sources/same/kl"] == pytest.approx(0, abs=1e-5 if dtype == "float32" else 0.02)
    assert metrics["teacher/mass"] == pytest.approx(1, abs=1e-4)
    assert 0.01 < metrics["actor/distillation_loss"] < 10 and 0 < metrics["actor/grad_norm"] < 100


@pytest.mark.sweep
def test_remax_with_a_lag_is_the_same_on_sampling_ranks_and_after_a_resume(tiny, tmp_path):
    keys = REMAX | {"rollout.lag": 1, "train.steps": 4, "teacher.path": tiny("qwen2"), "teacher.top_k": K}
    unbroken = tiny_config(tiny(), tmp_path / "unbroken", keys)
    broken = tiny_config(tiny(), tmp_path / "broken", keys | {"rollout.ranks": 1})
    train_on(1, unbroken)
    on_ranks(2, stop_after, broken, 2)
    train_on(2, broken)
    assert_same_run(broken.output.dir, unbroken.output.dir, tolerance=1e-4)
    assert all(line["rollout/greedy_score"] for line in read_metrics(broken.output.dir))
