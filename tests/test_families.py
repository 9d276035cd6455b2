"""Today's models: a sample of all types, their fast paths on several layouts, and their files."""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.testing import assert_close
from transformers import PreTrainedTokenizerFast

from shardline import cli
from shardline.checkpoint.export import export_checkpoint
from shardline.config.load import from_dict
from shardline.config.resources import Resources
from shardline.config.schema import Config, ParallelConfig
from shardline.data.batch import Batch
from shardline.data.samples import Prompt, Sample
from shardline.errors import UserError
from shardline.model.probe.capabilities import probe_model
from shardline.model.probe.checks import check_models
from shardline.parallel.mesh import Mesh
from shardline.rendering.tokenizer import load_tokenizer
from shardline.rendering.types import Fork
from shardline.training.gap import band_gaps
from shardline.weights.building import materialize, stored_tensors
from shardline.weights.loading import StoredModel
from support.agents import plain_log_probs
from support.families import load_plain, save_small_model, try_type
from support.model_cases import case, check_cases
from support.models import sharded
from support.plain import plain_model
from support.ranks import on_ranks
from support.runs import read_metrics, read_samples, tiny_config, train, train_each, train_on
from support.sweeps import sample_then_rest

PACKED = {
    "qwen3_5": "packed recurrent",
    "gemma4_text": "packed attention",
    "mistral3": "packed attention",
    "granitemoe": "packed attention",
}
SAMPLE = ["falcon_h1", "bert", *PACKED, "llama4_text", "deepseek_v32"]


def try_types(kinds, folder):
    return [try_type(kind, folder) for kind in kinds]


@pytest.mark.slow
@sample_then_rest(4)
def test_a_sample_of_all_types_trains_as_in_plain_transformers(tmp_path, part):
    kinds = SAMPLE[part]
    for kind, result in zip(kinds, on_ranks(2, try_types, kinds, tmp_path)[0], strict=True):
        assert result["route"].startswith(PACKED.get(kind, "one sequence at a time")), (kind, result)
        assert max(result["errors"].values()) < 1e-4, (kind, result)


def test_a_config_whose_sections_refuse_unknown_keys_can_be_probed(small):
    assert probe_model(StoredModel(small("dbrx")).config).supports_packing


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    # A random mixer gives outputs near 0, whose rounding a norm with a smaller epsilon would blow up.
    sizes = {kind: {"head_dim": 32, "rms_norm_eps": 1e-2} for kind in ("qwen3_5_text", "qwen3_next")}
    return lambda kind: (
        str(folder / kind)
        if (folder / kind).exists()
        else save_small_model(folder / kind, kind, **sizes.get(kind, {}))
    )


@pytest.mark.slow
def test_every_gradient_of_the_fast_paths_and_of_the_slow_one(small):
    past_a_chunk = {"groups": [(70, [3, 140]), (2, [65])], "prefix": 9}
    cases = [
        case(small("qwen3_5_text"), past_a_chunk, {"recompute": True}, sequence=2),
        case(small("qwen3_next"), expert=2),
        case(small("qwen3_next"), pipeline=2),
        case(small("gpt_oss"), sequence=2, expert=2),
        case(small("lfm2_moe"), {"groups": [(2, [3, 5, 1])]}, expert=2),  # one rank runs a filler
    ]
    on_ranks(2, check_cases, cases, {"atol": 1e-4, "rtol": 1e-4})


@pytest.mark.sweep
def test_hybrids_and_sinks_give_the_same_run_on_one_rank_and_four(small, tmp_path):
    keys = {"train.steps": 2, "actor.lr": 1e-4, "critic.lr": 1e-4}
    alone = [tiny_config(small(kind), tmp_path / kind, keys) for kind in ("qwen3_5_text", "gpt_oss")]
    spread = [
        replace(
            each, parallel=ParallelConfig(sequence=2), output=replace(each.output, dir=f"{each.output.dir}-4")
        )
        for each in alone
    ]
    train_on(1, *alone)
    train_on(4, *spread)
    for one, four in ((a.output.dir, b.output.dir) for a, b in zip(alone, spread, strict=True)):
        assert read_samples(one) == read_samples(four)
        for ours, theirs in zip(read_metrics(one), read_metrics(four), strict=True):
            assert ours["actor/grad_norm"] == pytest.approx(theirs["actor/grad_norm"], rel=1e-4)


def check_random_forks(path):
    actor, plain = sharded("actor", path, Config(), Mesh(ParallelConfig()), Resources()), plain_model(path)

    @settings(derandomize=True, max_examples=8, deadline=None)
    @given(st.lists(st.tuples(st.integers(0, 30), st.integers(2, 9)), min_size=1, max_size=3))
    def check(turns):
        ids, forks, length = np.random.default_rng(0).integers(3, 60, 40, np.int32), [], 14
        loss_mask = [True] * 4
        for kept, tokens in turns:
            forks.append(Fork(len(loss_mask), min(kept, length)))
            loss_mask, length = [*loss_mask, False, *[True] * (tokens - 1)], min(kept, length) + tokens
        sample = Sample(
            Prompt(0, 0, ids[-10:]), 0, ids[: len(loss_mask)], True, np.array(loss_mask), tuple(forks)
        )
        batch = Batch([sample, Sample(sample.prompt, 1, ids[5:9])])
        assert_close(
            actor.forward(batch).log_probs, plain_log_probs(plain, batch).detach(), atol=1e-4, rtol=0
        )

    check()


def test_a_state_forks_anywhere(small):
    on_ranks(1, check_random_forks, small("qwen3_5_text"))


@pytest.mark.parametrize(
    ("kind", "key", "message"),
    [
        ("lfm2", "sequence", r"one sequence at a time.*Use parallel\.sequence=1"),
        ("gpt_oss", "tensor", r"Use parallel\.tensor=1"),
        ("gemma4_text", "pipeline", "more than their hidden states"),
    ],
)
def test_a_layout_that_a_path_cannot_serve_is_refused_with_one_that_works(small, kind, key, message):
    with pytest.raises(UserError, match=message):
        check_models(from_dict({"model.path": small(kind), f"parallel.{key}": 2}))


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(
        json.dumps({k: v for k, v in (json.loads(file.read_text()) | changes).items() if v is not ...})
    )


def loaded(path):
    stored = StoredModel(str(path))
    model = stored.empty(torch.float32, None).model
    materialize(model, torch.device("cpu"))
    stored.fill(stored_tensors(model))
    return model


def test_fp8_blocks_and_mxfp4_are_dequantized(tiny, tmp_path):
    source = Path(shutil.copytree(tiny("qwen3_moe"), tmp_path / "fp8"))
    weights, exact = load_file(source / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scales = torch.rand(*(size // 16 for size in weights[name].shape)) / 8 + 0.05
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        weights[name], weights[f"{name}_scale_inv"] = (weights[name] / spread).to(torch.float8_e4m3fn), scales
        exact[name] = weights[name].float() * spread
    save_file(
        load_file(source / "model.safetensors") | exact,
        shutil.copytree(source, tmp_path / "exact") / "model.safetensors",
    )
    save_file(weights, source / "model.safetensors")
    edit_config(source, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    assert_close(loaded(source).state_dict(), plain_model(tmp_path / "exact").state_dict(), atol=0, rtol=1e-2)

    source = Path(save_small_model(tmp_path / "mxfp4", "gpt_oss"))
    weights, exact = load_file(source / "model.safetensors"), {}
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(0, 16, (experts, outputs, inputs // 32, 16, 2), dtype=torch.uint8)
        weights[f"{name}_blocks"] = codes[..., 0] + 16 * codes[..., 1]
        weights[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 5, dtype=torch.uint8)
        exact[name] = torch.cat([values, -values])[codes.long()].flatten(2).mT / 32
    save_file(weights, source / "model.safetensors")
    edit_config(source, quantization_config={"quant_method": "mxfp4"})
    assert_close({name: loaded(source).get_parameter(name) for name in exact}, exact, atol=0, rtol=0)
    train_on(1, config := tiny_config(str(source), tmp_path, {"train.steps": 1, "actor.lr": 0}))
    assert_close(
        {name: load_plain(Path(config.output.dir, "model")).get_parameter(name) for name in exact}, exact
    )
    edit_config(source, quantization_config={"quant_method": "awq"})
    with pytest.raises(UserError, match="quantized by awq"):
        check_models(config)


def test_a_head_stored_apart_is_kept_and_the_sources_files_stay_as_they_were(tiny, tmp_path):
    apart, plain = (Path(shutil.copytree(tiny(), tmp_path / name)) for name in ("apart", "plain"))
    edit_config(apart, tie_word_embeddings=True)
    edit_config(
        plain, rope_parameters=..., rope_theta=1000000, dtype=..., torch_dtype="float32"
    )  # as transformers 4
    configs = [
        tiny_config(str(each), tmp_path / f"{each.name}-run", {"train.steps": 1, "actor.lr": 0})
        for each in (apart, plain)
    ]
    train_on(2, *configs)
    ids, (one, other) = torch.tensor([[1, 5, 9]]), (Path(each.output.dir, "model") for each in configs)
    assert_close(plain_model(one)(ids).logits, plain_model(apart)(ids).logits)
    assert read_metrics(one.parent)[0]["training/rollout_logprob_gap/max"] < 1e-4
    assert json.loads((one / "config.json").read_text())["tie_word_embeddings"] is False
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (other / name).read_bytes() == (plain / name).read_bytes()


def test_a_tower_takes_no_memory_and_is_exported_unchanged(tmp_path):
    source = Path(save_small_model(tmp_path / "source", "gemma3", head_dim=16))
    (source / "preprocessor_config.json").write_text('{"size": 1}')
    train_on(1, config := tiny_config(str(source), tmp_path, {"train.steps": 1}))
    cli.main(["export", config.output.dir, str(tmp_path / "out")])
    before = load_file(source / "model.safetensors")
    assert b"vision" not in Path(config.output.dir, "checkpoints/step-000001/.metadata").read_bytes()
    for folder in (Path(config.output.dir, "model"), tmp_path / "out"):
        after = load_file(folder / "model.safetensors")
        changed = {name for name in before if not torch.equal(before[name], after[name])}
        assert after.keys() == before.keys() and changed == {name for name in before if "language" in name}
        assert (folder / "preprocessor_config.json").read_text() == '{"size": 1}'
    shutil.rmtree(source)
    with pytest.raises(UserError, match="needs the weights that were not trained"):
        export_checkpoint(Path(config.output.dir), tmp_path / "again")


def test_a_tokenizer_that_garbles_text_is_repaired(tiny, tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: at for at, token in enumerate([*alphabet, "Ġt"])}, [("Ġ", "t")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    shutil.copy(Path(tiny(), "config.json"), tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizerFast", "eos_token": "</s>"}'
    )
    tokenizer, text = load_tokenizer(str(tmp_path)), "a  tree\n\tend"
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


def with_a_wrong_engine(configs):
    """The engine has a window that the trainer lacks, so only late positions are wrong."""
    from shardline.engine.builtin import forward_mode

    forward_mode.sliding_window, messages = lambda *_: 100, []
    with pytest.raises(UserError) as caught:
        train(configs[0])
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("shardline.training.gap").addHandler(handler)
    train_each(*configs[1:])
    return str(caught.value), messages


def test_a_mismatch_stops_the_run_unless_it_chose_its_gap(tiny, tmp_path):
    keys = {"rollout.max_new_tokens": 100, "rollout.ignore_eos": True, "train.steps": 1}
    keys |= {"algorithm.advantage": "grpo", "kl.coef": 0, "train.prompts_per_update": None}
    choices = [{}, {"algorithm.importance": "token"}, {"rollout.max_logprob_gap": None}]
    configs = [tiny_config(tiny(), tmp_path / str(at), keys | each) for at, each in enumerate(choices)]
    [(refusal, warnings)] = on_ranks(1, with_a_wrong_engine, configs)
    assert "sliding window" in refusal and "The actor has not been updated" in refusal
    assert len(warnings) == 1 and not read_metrics(configs[0].output.dir)


def test_a_fault_in_the_last_hundredth_of_the_positions_has_a_band_to_itself():
    positions = torch.randperm(10_000)
    assert max(band_gaps((positions >= 9_900).float(), positions))[0] == 1
