"""Adapters against peft on plain transformers, on every layout; and distillation."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close

from shardline import cli, reshard
from shardline.config.load import from_dict
from shardline.config.models import model_settings, model_specs
from shardline.config.resources import Resources
from shardline.config.user_objects import UserObjects
from shardline.errors import UserError
from shardline.model.probe.checks import check_models
from shardline.model.sharded import ShardedModel
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local_shards
from shardline.runtime import cpu
from shardline.weights.reshard import whole_tensors
from support.families import save_small_model
from support.plain import plain_model, plain_policy, random_batch
from support.ranks import on_ranks
from support.runs import read_metrics, read_samples, tiny_config, train, train_on
from support.steps import start_run, take_step
from support.sweeps import in_sweep, sample_then_rest
from support.tiny import FAMILIES, TOKENS, tiny_tokenizer

LORA = {"actor.lora.rank": 4, "critic.lora.rank": 2, "actor.lr": 1e-2, "critic.lr": 1e-2}
IDS = torch.tensor([[1, 5, 9, 4, 30, 7]])


def save_peft_adapter(path, folder, **settings):
    torch.manual_seed(0)
    plain = plain_model(path)
    layers = [
        name
        for name, module in plain.base_model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
    ]
    stacks = [name for name, weight in plain.named_parameters() if weight.ndim == 3 and "experts" in name]
    config = LoraConfig(
        r=3,
        lora_alpha=5,
        target_modules=layers,
        target_parameters=stacks or None,
        init_lora_weights=False,
        **settings,
    )
    get_peft_model(plain, config).save_pretrained(folder)
    return str(folder)


def check_against_peft(cases):
    batch = random_batch([(3, [1, 9, 20]), (7, [5]), (1, [6, 3])], prefix=9)
    weights = torch.randn(batch.tokens, generator=torch.Generator().manual_seed(0)) / batch.tokens
    for path, adapter, layout in cases:
        config = from_dict(
            {"model.path": path, "actor.lora.path": adapter, "parallel": layout, "rollout.max_new_tokens": 8}
        )
        mesh, specs = Mesh(config.parallel), model_specs(check_models(config))
        actor = ShardedModel(
            specs["actor"], model_settings(config), mesh, Resources(max_tokens=30, recompute=True)
        )
        reference = ShardedModel(
            specs["reference"], model_settings(config), mesh, Resources(), base=actor.base
        )
        plain = PeftModel.from_pretrained(plain_model(path), adapter, is_trainable=True)
        expected = plain_policy(plain, batch)[0]
        (expected * weights).sum().backward()
        close = dict(atol=1e-4, rtol=0, msg=lambda text, case=(path, layout): f"{case}: {text}")

        output = actor.backward(
            batch, lambda some, out: (out.log_probs * weights[batch.token_index(some)]).sum()
        )
        assert_close(output.log_probs, expected.detach(), **close)
        assert not any(
            weight.requires_grad or weight.grad is not None for weight in actor.module.parameters()
        )
        gradients = local_shards((name, weight.grad) for name, weight in actor.optimizer.named.items())
        ours = actor.adapter.plan.to_peft(dict(whole_tensors(gradients, mesh, 1 << 20)))
        theirs = {
            name.replace(".default", ""): w.grad for name, w in plain.named_parameters() if w.requires_grad
        }
        assert_close(ours, theirs, **close)
        assert actor.grad_norm() == pytest.approx(
            torch.nn.utils.get_total_norm(theirs.values()).item(), rel=1e-4
        )

        merged = plain.merge_and_unload().state_dict()
        for name, tensor in whole_tensors(actor.shards(), mesh, 1 << 20):
            assert_close(tensor, merged[name], **close)
        actor.step(0.1, actor.grad_norm())
        assert (actor.forward(batch).log_probs - expected).abs().max() > 1e-2
        assert_close(reference.forward(batch).log_probs, expected.detach(), **close)


@sample_then_rest(5)
def test_log_probs_and_gradients_are_pefts_on_every_layout(tiny, tmp_path, part):
    layouts = [
        ("gpt2", {}),
        ("qwen2", {"tensor": 2}),
        ("qwen2", {"pipeline": 2}),
        ("qwen3_5_text", {"sequence": 2}),
        ("gpt_oss", {"expert": 2}),
        ("lfm2", {}),
        ("qwen2", {"shard": 1}),
        ("qwen3_moe", {"tensor": 2}),
        ("deepseek_v3", {"tensor": 2}),
    ][part]
    models = {}
    for kind in dict(layouts):
        path = tiny(kind) if kind in FAMILIES else save_small_model(tmp_path / kind, kind)
        models[kind] = (path, save_peft_adapter(path, tmp_path / f"{kind}-lora"))
    cases = [(*models[kind], layout) for kind, layout in layouts]
    on_ranks(2, check_against_peft, cases)


@pytest.fixture(scope="module")
def alone(tiny, tmp_path_factory):
    config = tiny_config(tiny("qwen3_moe"), tmp_path_factory.mktemp("alone"), LORA | {"train.steps": 4})
    train_on(1, config)
    return config


def train_until(config, last):
    train(config, UserObjects(callbacks=[lambda step, _: step == last]))


def a_step_on_each(config, layouts):
    for step, layout in enumerate(layouts, 1):
        train_until(replace(config, parallel=replace(config.parallel, **layout)), step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [dict(expert=2), dict(pipeline=2), dict(shard=1), dict(tensor=2)]),
        in_sweep(
            4,
            [dict(sequence=2, expert=2), dict(tensor=2, pipeline=2), dict(shard=1), dict(expert=2, tensor=2)],
        ),
    ],
)
def test_a_run_is_the_same_when_each_step_resumes_on_another_layout(alone, tmp_path, ranks, layouts):
    config = replace(alone, output=replace(alone.output, dir=str(tmp_path)))
    on_ranks(ranks, a_step_on_each, config, layouts)
    ids = [
        [[s["response_ids"] for s in step] for step in read_samples(run)]
        for run in (tmp_path, alone.output.dir)
    ]
    assert ids[0] == ids[1]
    for ours, theirs in zip(read_metrics(tmp_path), read_metrics(alone.output.dir), strict=True):
        assert ours["training/rollout_logprob_gap/max"] < 1e-4
        for name in ("actor/grad_norm", "critic/grad_norm", "actor/ref_kl"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5)


def test_the_adapter_on_the_base_is_the_merged_model_from_a_run_and_from_a_checkpoint(alone, tmp_path):
    run, base = Path(alone.output.dir), alone.model.path
    cli.main(["export", str(run), str(tmp_path / "model")])
    cli.main(["export", str(run), str(tmp_path / "adapter"), "--adapter"])
    cli.main(["export", str(run), str(tmp_path / "critic"), "--role", "critic"])
    expected = plain_model(run / "model")(IDS).logits
    assert (expected - plain_model(base)(IDS).logits).abs().max() > 1e-2
    assert_close(plain_model(tmp_path / "model")(IDS).logits, expected, atol=1e-5, rtol=0)
    for folder in (run, tmp_path):
        adapted = PeftModel.from_pretrained(plain_model(base), folder / "adapter")
        assert_close(adapted(IDS).logits, expected, atol=1e-4, rtol=0)
    assert load_file(tmp_path / "critic/model.safetensors")["score.weight"].any()
    assert b"embed_tokens" not in (run / "checkpoints/step-000004/.metadata").read_bytes()


def twenty_steps(config):
    cpu.REPACK_WEIGHTS = False  # or decoding would copy the weights
    with ExitStack() as stack:
        run = start_run(config, stack)
        assert len({id(model.base) for model in run._job.components.models.values()}) == 1
        gaps = [take_step(run)[1]["training/rollout_logprob_gap/mean"] for _ in range(1, 21)]
        reshard(run.actor, run.engine)
        assert run.engine.backend.weight_bytes == 0
        assert max(gaps) < 0.05, gaps
        assert take_step(run)[1]["actor/ref_kl"] > 0.02
        return run.actor.sharded.base.tensors()


@pytest.mark.slow
def test_the_one_base_is_unchanged_after_twenty_steps_in_bfloat16(tiny, tmp_path):
    config = tiny_config(
        tiny(), tmp_path, LORA | {"model.dtype": "bfloat16", "train.steps": 21, "actor.lr": 3e-3}
    )
    stored = {name: x.bfloat16() for name, x in load_file(Path(tiny()) / "model.safetensors").items()}
    assert_close(on_ranks(1, twenty_steps, config)[0], stored, atol=0, rtol=0)


def test_what_cannot_be_adapted_is_refused_by_name(tiny, tmp_path):
    adapter = save_peft_adapter(tiny(), tmp_path / "plain")
    for keys, message in [
        ({"rank": 2, "targets": ["q_proj", "query"]}, "query names no layer.*q_proj, k_proj"),
        ({"rank": 2, "targets": "(q"}, "no regular expression"),
        ({"rank": 8, "path": adapter}, "rank is 8, but the adapter .* has 3"),
        ({"path": save_peft_adapter(tiny(), tmp_path / "dora", use_dora=True)}, "sets use_dora"),
        ({"path": save_peft_adapter(tiny("gpt2"), tmp_path / "other")}, "does not fit"),
        ({"path": tiny()}, "Cannot read adapter_config.json"),
    ]:
        with pytest.raises(UserError, match=message):
            check_models(from_dict({"model.path": tiny(), "actor": {"lora": keys}}))


def test_verls_keys_turn_it_on():
    keys = {"lora_rank": 8, "lora_alpha": 4, "target_modules": ["q_proj"], "exclude_modules": ".*visual.*"}
    config = from_dict({"actor_rollout_ref": {"model": keys}, "critic.model.lora_rank": 2})
    lora = config.actor.lora
    assert (lora.rank, lora.alpha, lora.targets, lora.exclude) == (8, 4, ("q_proj",), ".*visual.*")
    assert config.critic.lora.rank == 2


def one_step(config):
    with ExitStack() as stack:
        return take_step(start_run(config, stack))


@pytest.mark.parametrize("advantage", ["none", "rloo"])
def test_a_teachers_lead_joins_each_tokens_advantage(tiny, tmp_path, advantage):
    teacher = tiny("gpt2", vocab_size=80, hidden_size=48)  # another family, size and padding
    keys = {"teacher.path": teacher, "teacher.coef": 0.5, "algorithm.advantage": advantage, "kl.coef": 0}
    keys |= (
        {"reward.function": None, "teacher.clamp": 0.3} if advantage == "none" else {"parallel.sequence": 2}
    )
    most = keys.get("teacher.clamp", 100)
    batch, metrics = on_ranks(2, one_step, tiny_config(tiny(), tmp_path, keys))[0]
    lead = (
        plain_policy(plain_model(teacher), batch)[0] - plain_policy(plain_model(tiny()), batch)[0]
    ).detach()
    others = batch.scores.view(-1, 2).flip(1).flatten()
    assert_close(
        batch.advantages,
        0.5 * lead.clamp(-most, most) + (batch.scores - others).repeat_interleave(batch.lengths),
        atol=1e-4,
        rtol=0,
    )
    assert lead.abs().max() > 0.3
    assert metrics["teacher/kl"] == pytest.approx(-lead.mean().item(), abs=1e-4)


def test_a_teacher_whose_tokens_mean_something_else_is_refused(tiny, tmp_path):
    other = shutil.copytree(tiny(), tmp_path / "teacher")
    tiny_tokenizer([*TOKENS[:3], *TOKENS[:2:-1]]).save_pretrained(other)
    with pytest.raises(UserError, match=r"teacher\.path=.* another vocabulary.*'a' is 3"):
        check_models(from_dict({"model.path": tiny(), "teacher.path": str(other)}))
