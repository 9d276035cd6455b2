"""SFT, DPO and reward models, against plain transformers and against one rank."""

import json
import signal
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import shardline
from shardline import UserError
from shardline.checkpoint.export import export_checkpoint
from shardline.config.load import from_dict
from shardline.data.joined_groups import join_group
from shardline.data.samples import Prompt, Sample
from shardline.monitor.report import write_report
from shardline.plan.gpus import named
from shardline.plan.planner import describe_plan
from shardline.rendering.types import Fork
from shardline.trainer import LOOPS
from support.jobs import Job
from support.ranks import on_ranks
from support.runs import read_metrics, read_samples, tiny_config, train_each, train_on
from support.steps import Watcher, start_run, take_step
from support.supervised import (
    PAIRS,
    pair_scores,
    plain_loss_and_gradients,
    saved_tokenizer,
    supervised_config,
)
from support.survival import killed_in_step_three
from support.tiny import save_tiny_model

METHODS = ("sft", "dpo", "reward_model")
DPO_SETTINGS = [
    {"dpo.loss": "hinge"},
    {"dpo.loss": "ipo"},
    {"dpo.loss": "sigmoid_norm", "dpo.beta": 2.0},
    {"dpo.loss": "robust", "dpo.label_smoothing": 0.2},
    {"dpo.loss": "apo_zero", "dpo.sft_weight": 0.5},
]
TINY_BUDGET = {"train.max_tokens_per_rank": 4, "train.max_tokens_no_grad": 4}


def first_step_config(method, family, tiny, folder, overrides):
    """The reward model has a random head, and DPO another reference, so that no gradient is trivial."""
    model = tiny(family)
    if method == "reward_model":
        model = save_tiny_model(folder / "start", family, AutoModelForSequenceClassification, num_labels=1)
    if method == "dpo":
        overrides = overrides | {"kl.reference": tiny(family, initializer_range=0.15)}
    return supervised_config(method, model, folder, overrides)


def first_steps(configs):
    results = []
    for config in configs:
        with ExitStack() as stack:
            run = start_run(config, stack)
            watcher = Watcher(run.actor.sharded)
            _, metrics = take_step(run, LOOPS[config.train.method].train_step)
            results.append((metrics, watcher.gradients[0], watcher.passes))
    return results


def assert_first_steps_are_plain(ranks, configs):
    by_rank = on_ranks(ranks, first_steps, configs)
    for index, config in enumerate(configs):
        metrics, _, passes = by_rank[0][index]
        gradients = {name: value for results in by_rank for name, value in results[index][1].items()}
        loss, expected = plain_loss_and_gradients(config)
        assert metrics["train/loss"] == pytest.approx(loss, rel=1e-5)
        largest = max(float(gradient.abs().max()) for gradient in expected.values())
        torch.testing.assert_close(gradients, expected, atol=1e-4 * largest, rtol=0)
        assert passes == [("backward", len(PAIRS))]  # A pair is one sequence, and needs no second pass.


def test_first_steps_on_one_rank_equal_plain_transformers(tiny, tmp_path):
    cases = [(method, {}) for method in METHODS] + [("dpo", keys | TINY_BUDGET) for keys in DPO_SETTINGS]
    configs = [
        first_step_config(method, "llama", tiny, tmp_path / str(index), keys)
        for index, (method, keys) in enumerate(cases)
    ]
    assert_first_steps_are_plain(1, configs)


@pytest.mark.parametrize(
    ("ranks", "family", "layout"),
    [
        (4, "llama", {"parallel.sequence": 2, **TINY_BUDGET}),
        pytest.param(4, "llama", {"parallel.tensor": 2, "parallel.pipeline": 2}, marks=pytest.mark.sweep),
        pytest.param(4, "qwen3_moe", {"parallel.expert": 2, "memory.offload": True}, marks=pytest.mark.sweep),
        pytest.param(2, "gpt2", {}, marks=pytest.mark.sweep),
        pytest.param(2, "mistral", {}, marks=pytest.mark.sweep),
    ],
)
def test_first_steps_on_several_ranks_equal_plain_transformers(tiny, tmp_path, ranks, family, layout):
    configs = [first_step_config(method, family, tiny, tmp_path / method, layout) for method in METHODS]
    assert_first_steps_are_plain(ranks, configs)


def random_sample(random, prompt, index):
    ids = random.integers(0, 64, random.integers(1, 9)).astype(np.int32)
    mask = random.random(len(ids)) < 0.6
    mask[-1] = True
    forks = ()
    if len(ids) > 3 and random.random() < 0.5:
        start = int(random.integers(1, len(ids) - 1))
        mask[start] = False  # A turn's first token after a fork is context.
        forks = (Fork(start, int(random.integers(1, len(prompt.ids) + start + 1))),)
    return Sample(prompt, index, ids, loss_mask=mask, forks=forks)


def contexts_and_targets(sample):
    """Each trained token, with all the ids that it sees."""
    found = []
    for sequence in sample.sequence.unforked():
        ids = np.concatenate([sequence.prompt, sequence.continuation]).tolist()
        ends = np.flatnonzero(sequence.loss_mask) + len(sequence.prompt)
        found += [(ids[:end], target) for end, target in zip(ends, sequence.targets.tolist(), strict=True)]
    return found


def test_a_joined_group_predicts_each_token_from_the_same_context():
    random = np.random.default_rng(0)
    for _ in range(300):
        prompts = [Prompt(0, 0, random.integers(0, 64, random.integers(1, 6)).astype(np.int32)) for _ in "ab"]
        size = random.integers(2, 5)
        group = [random_sample(random, prompts[int(random.random() < 0.1)], index) for index in range(size)]
        expected = [pair for sample in group for pair in contexts_and_targets(sample)]
        assert contexts_and_targets(join_group(group)) == expected


def whole_run(method, model, folder, overrides=None):
    settings = {
        "train.steps": 4,
        "train.prompts_per_step": 4,
        "train.prompts_per_update": 2,
        "data.validation": str(folder / "rows.jsonl"),
        "output.validate_every": 1,
        "output.save_every": 1,
        "output.best": "val/loss",
    }
    return supervised_config(method, model, folder, settings | (overrides or {}))


@pytest.mark.parametrize(
    ("method", "resuming_ranks"),
    [("dpo", 1), *(pytest.param(method, 2, marks=pytest.mark.sweep) for method in METHODS)],
)
def test_a_killed_run_resumes_exactly_and_keeps_its_best_model(tiny, tmp_path, method, resuming_ranks):
    killed, unbroken = (whole_run(method, tiny(), tmp_path / name) for name in ("killed", "unbroken"))
    with Job(tmp_path, 1, killed_in_step_three, shardline.train, killed) as job:
        assert job.statuses() == [-signal.SIGKILL]
    train_on(resuming_ranks, killed, unbroken)

    lines, expected_lines = (read_metrics(config.output.dir) for config in (killed, unbroken))
    assert [line["step"] for line in lines] == [0, 1, 2, 3, 4]
    for line, expected in zip(lines[1:], expected_lines[1:], strict=True):
        for name in ("train/loss", "val/loss", "actor/grad_norm", "num_tokens"):
            assert line[name] == pytest.approx(expected[name], rel=0 if resuming_ranks == 1 else 1e-3), name

    best_line = min(lines, key=lambda line: line["val/loss"])
    best = Path(killed.output.dir, "best")
    assert json.loads((best / "best.json").read_text())["step"] == best_line["step"] > 0
    assert plain_loss_and_gradients(killed, best)[0] == pytest.approx(best_line["val/loss"], abs=1e-4)

    write_report([Path(killed.output.dir)], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Training loss" in page and "Validation loss" in page and "Your metric" not in page


@pytest.mark.parametrize(
    ("family", "lora", "ranks"),
    [
        ("llama", 4, 1),
        ("gpt2", 0, 1),
        pytest.param("llama", 0, 2, marks=pytest.mark.sweep),
        pytest.param("qwen2", 4, 2, marks=pytest.mark.sweep),
    ],
)
def test_a_reward_model_scores_alike_in_training_in_transformers_and_in_rl(
    tiny, tmp_path, family, lora, ranks
):
    config = whole_run("reward_model", tiny(family), tmp_path, {"actor.lora.rank": lora})
    run = Path(config.output.dir)
    keys = {"reward.function": None, "reward.model": str(run / "model"), "train.steps": 1}
    rl = tiny_config(tiny(family), tmp_path / "rl", keys | {"algorithm.advantage": "grpo", "kl.coef": 0})
    train_on(ranks, config, rl)
    export_checkpoint(run, tmp_path / "exported")

    tokenizer = saved_tokenizer(run / "model")
    last = read_metrics(run)[-1]
    assert last["val/loss"] < read_metrics(run)[0]["val/loss"]
    models = []
    for folder in (run / "model", tmp_path / "exported"):
        model, loading = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
        assert not loading["missing_keys"] and not loading["unexpected_keys"]
        assert not any("lm_head" in name for name in load_file(folder / "model.safetensors"))
        models.append(model)
    if lora:
        base = AutoModelForSequenceClassification.from_pretrained(tiny(family), num_labels=1)
        models.append(PeftModel.from_pretrained(base, run / "adapter"))
    for model in models:
        scores = pair_scores(model, tokenizer).detach()
        assert float(scores.max()) == pytest.approx(last["val/max_reward"], abs=1e-4)
        assert float((scores[:, 0] - scores[:, 1]).mean()) == pytest.approx(last["val/margin"], abs=1e-4)

    for sample in read_samples(rl.output.dir)[0]:
        ids = tokenizer.encode(sample["prompt"] + sample["response"] + tokenizer.eos_token)
        assert models[0](torch.tensor([ids])).logits.item() == pytest.approx(sample["score"], abs=1e-4)


def validate_and_make_mistakes(config, other_method):
    with shardline.Run(config) as run:
        assert run.engine is None and run.critic is None and run.reference is None
        with pytest.raises(UserError, match="no engine"):
            shardline.reshard(run.actor, run.engine)
        with pytest.raises(UserError, match=r"run.rollout\(\) needs train.method=rl"):
            run.rollout()
        with pytest.raises(UserError, match="asks for 'ref_log_probs'"):
            run.actor.forward_backward(run.next_batch(), lambda log_probs, ref_log_probs: log_probs)
    with pytest.raises(UserError, match="takes no reward"):
        shardline.train(config, reward=len)
    train_each(config)
    with pytest.raises(UserError, match=r"holds a run with another .*method"):
        train_each(other_method)
    return shardline.evaluate(config).metrics


def test_validation_alone_and_mistakes(tiny, tmp_path):
    config = whole_run("sft", tiny(), tmp_path, {"train.steps": 1, "actor.lora.rank": 2})
    other_method = supervised_config("dpo", tiny(), tmp_path / "dpo", {"output.dir": config.output.dir})
    [metrics] = on_ranks(1, validate_and_make_mistakes, config, other_method)
    assert metrics["val/loss"] == pytest.approx(plain_loss_and_gradients(config)[0], abs=1e-5)


def test_settings_of_other_methods_are_ignored_with_a_warning(caplog):
    config = from_dict(
        {"train.method": "sft", "rollout.temperature": 0.5, "algorithm.epochs": 2, "kl.coef": 0}
    )
    assert config.rollout.temperature == config.algorithm.epochs == 1
    assert "rollout.temperature, algorithm.epochs have no effect" in caplog.text
    assert "train.data_passes" in caplog.text and "kl.coef" not in caplog.text
    from_dict({"train.method": "dpo", "kl.coef": 0.5})
    assert "kl.coef has no effect, because train.method is dpo. dpo.beta" in caplog.text
    with pytest.raises(UserError, match=r"dpo.label_smoothing must be below 0.5"):
        from_dict({"train.method": "dpo", "dpo.loss": "robust", "dpo.label_smoothing": 0.5})


@pytest.mark.parametrize("method", METHODS)
def test_the_plan_has_no_engine_and_no_critic(tiny, tmp_path, method):
    plan = describe_plan(supervised_config(method, tiny(), tmp_path), 8, None, named("h100"))
    assert "update_actor" in plan and ("reference" in plan) == (method == "dpo")
    assert not any(word in plan for word in ("engine", "critic", "rollout.", "gen "))
