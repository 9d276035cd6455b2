"""Which models load, which are refused, and what a reward model scores."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForSequenceClassification

from shardline.config.load import from_dict
from shardline.config.resources import Resources
from shardline.config.schema import Config, ParallelConfig, RewardConfig
from shardline.errors import UserError
from shardline.model.network import Network
from shardline.model.probe.checks import check_models
from shardline.parallel.mesh import Mesh
from shardline.weights.building import materialize, stored_tensors
from shardline.weights.loading import StoredModel
from support.models import sharded
from support.plain import plain_model, random_batch
from support.ranks import on_ranks
from support.sweeps import in_sweep
from support.tiny import TOKENS, tiny_tokenizer

CLASSIFIER = {"kind": AutoModelForSequenceClassification}


def load(path):
    stored = StoredModel(str(path))
    model = stored.empty(torch.float32, None).model
    materialize(model, torch.device("cpu"))
    stored.fill(stored_tensors(model))
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen2", {"max_shard_size": "10KB"}), ("mixtral", {"save_original_format": False})],
)
def test_other_ways_of_saving(tiny, tmp_path, family, options):
    plain = plain_model(tiny(family))
    plain.save_pretrained(tmp_path, **options)
    assert_close(load(tmp_path).state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_names_without_the_prefix_as_in_the_first_gpt2(tiny, tmp_path):
    plain = plain_model(tiny("gpt2"))
    plain.config.save_pretrained(tmp_path)
    save_file(plain.transformer.state_dict(), tmp_path / "model.safetensors")
    assert_close(load(tmp_path).state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_faulty_weights_are_named(tiny, tmp_path):
    file = Path(shutil.copytree(tiny(), tmp_path / "model")) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({**weights, "model.norm.weight": torch.ones(3)}, file)
    with pytest.raises(UserError, match=r"model\.norm\.weight .* has shape \[3\], not \[32\]"):
        load(file.parent)
    del weights["model.norm.weight"]
    save_file(weights, file)
    with pytest.raises(UserError, match=r"lack model\.norm\.weight"):
        load(file.parent)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match="Cannot read"):
        load(file.parent)
    file.unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        load(file.parent)


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("gpt2", {"parallel.tensor": 2}, "no tensor-parallel plan"),
        ("llama", {"parallel.tensor": 4}, "4 heads, 2 KV heads. 2 does"),
        ("llama", {"parallel.sequence": 8}, "parallel.sequence=8 is more than its 4 heads"),
        ("llama", {"parallel.sequence": 4, "parallel.tensor": 2}, "more than its 2 heads"),
        ("llama", {"parallel.pipeline": 3}, "more than its 2 blocks"),
        ("llama", {"parallel.expert": 2}, "no experts"),
        ("mixtral", {"parallel.expert": 3}, "4 experts per tensor rank. 2 does"),
        ("gpt2", {"rollout.max_new_tokens": 256}, "takes 256 tokens"),
    ],
)
def test_impossible_layouts_are_refused(tiny, family, keys, message):
    with pytest.raises(UserError, match=message):
        check_models(from_dict({"model.path": tiny(family), **keys}))


@pytest.mark.parametrize(("family", "message"), [("t5", "cannot load"), ("bert", "no causal language model")])
def test_what_is_no_causal_model_is_refused_by_name(tmp_path, family, message):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=rf"{family}.*{message}"):
        check_models(from_dict({"model.path": str(tmp_path)}))


def test_sequences_stay_within_positions_that_end_or_depend_on_the_length(tiny):
    def prompt_limit(path):
        return check_models(
            from_dict({"model.path": path, "rollout.max_new_tokens": 56})
        ).data.max_prompt_tokens

    assert prompt_limit(tiny("gpt2")) == 200
    assert (
        prompt_limit(tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})) == 200
    )
    assert prompt_limit(tiny()) == 1024


def test_a_critic_must_read_the_actors_ids(tiny, tmp_path):
    other = shutil.copytree(tiny(), tmp_path / "critic")
    tiny_tokenizer([*TOKENS[:3], *TOKENS[:2:-1]]).save_pretrained(other)
    with pytest.raises(UserError, match="another vocabulary"):
        check_models(from_dict({"model.path": tiny(), "critic.path": str(other)}))
    check_models(from_dict({"model.path": tiny(), "critic.path": tiny("qwen3")}))


def test_a_classifier_with_several_classes_needs_a_label(tiny):
    with pytest.raises(UserError, match=r"reward\.label must name .* LABEL_0, LABEL_1"):
        check_models(from_dict({"model.path": tiny(), "reward.model": tiny(**CLASSIFIER)}))


def check_classifiers(cases):
    texts = [[5, 6, 7], [9] * 12, [9] * 11 + [4], [8, 3, 0, 0], [7]]
    for path, label, layout, packed in cases:
        config = Config(reward=RewardConfig(model=path, label=label), parallel=layout)
        model = sharded("reward", path, config, Mesh(layout), Resources(max_tokens_no_grad=14))
        plain = AutoModelForSequenceClassification.from_pretrained(path)
        logits = torch.cat([plain(torch.tensor([text])).logits for text in texts])
        assert_close(
            model.score(texts), logits.softmax(1)[:, 1] if label else logits[:, 0], atol=1e-5, rtol=0
        )
        assert isinstance(model.module, Network) == packed


def test_reward_models_score_as_in_plain_transformers(tiny):
    decoder, encoder = (
        tiny(**CLASSIFIER, num_labels=1, pad_token_id=0),
        tiny("bert", **CLASSIFIER, pad_token_id=0),
    )
    cases = [
        (decoder, None, ParallelConfig(), True),
        (decoder, None, ParallelConfig(sequence=2), True),
        (decoder, None, ParallelConfig(pipeline=2), True),
        (decoder, None, ParallelConfig(tensor=2), True),
        (encoder, "LABEL_1", ParallelConfig(), False),
        (encoder, "LABEL_1", ParallelConfig(tensor=2), False),
        (tiny("gpt2", **CLASSIFIER), "LABEL_1", ParallelConfig(), True),
        (tiny("gpt2", **CLASSIFIER), "LABEL_1", ParallelConfig(tensor=2), False),
    ]
    on_ranks(2, check_classifiers, cases)


def saved_head(path):
    critic = sharded("critic", path, Config(), Mesh(ParallelConfig()), Resources())
    return critic.module.score.weight.full_tensor()


def test_a_saved_value_head_is_loaded(tiny):
    path = tiny(**CLASSIFIER, num_labels=1, pad_token_id=0)
    for head in on_ranks(2, saved_head, path):
        assert torch.equal(head, load_file(Path(path) / "model.safetensors")["score.weight"])


def variants_of_a_pass(path, variants):
    batch, results = random_batch([(3, [4, 9]), (5, [2, 6])]), []
    for keys in variants:
        config = from_dict(keys)
        actor = sharded("actor", path, config, Mesh(config.parallel), Resources(recompute=True))
        output = actor.backward(batch, lambda _, output: output.log_probs.sum())
        results.append((output.log_probs, actor.grad_norm()))
    return batch, results


@pytest.mark.parametrize("family", [in_sweep("gemma3_text"), "qwen3_moe"])
def test_bfloat16_stays_near_float32(tiny, family):
    layouts = [{}, {"parallel.sequence": 2}, {"parallel.tensor": 2}, {"parallel.pipeline": 2}]
    variants = [{"model.dtype": "bfloat16", **layout} for layout in layouts]
    _, (exact, *rounded) = on_ranks(2, variants_of_a_pass, tiny(family), [{}, *variants])[0]
    for log_probs, norm in rounded:
        assert 0 < (log_probs - exact[0]).abs().mean() < 0.03
        assert norm == pytest.approx(exact[1], rel=0.05)
