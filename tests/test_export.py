"""Exports, as plain transformers reads them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer

from shardline import cli
from shardline.checkpoint import archive, export, writer
from shardline.checkpoint.folder import RunFolder
from shardline.checkpoint.saving import Checkpoints
from shardline.config.resources import Resources
from shardline.config.schema import Config, CriticConfig, ModelConfig, OutputConfig
from shardline.data.prompts import PromptSet
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.rendering.encoder import PromptEncoder
from shardline.runtime.supervisor import supervised
from support.models import sharded
from support.ranks import on_ranks
from support.tiny import tiny_tokenizer

FAMILIES = ["qwen2", "gpt2", "mixtral", "deepseek_v3"]
TEMPLATE = "{% for message in messages %}#{{ message.content }}{% endfor %}="
IDS = torch.tensor([[1, 5, 9, 4, 30, 7]])


def change_and_save(folder, families):
    """Doubles every actor weight and sets the critic's head, then exports and saves."""
    writer.MAX_PARAMETERS_PER_FILE = 5000
    for family in families:
        source, run = str(folder / family / "source"), folder / family / "run"
        config = Config(model=ModelConfig(path=source), output=OutputConfig(dir=str(run)))
        with supervised(config) as supervisor:
            mesh = Mesh(config.parallel, supervisor.heartbeat)
            models = {role: sharded(role, source, config, mesh, Resources()) for role in ("actor", "critic")}
            for shard in models["actor"].shards():
                shard.tensor.mul_(2)
            for shard in models["critic"].shards():
                if shard.name.startswith("score."):
                    shard.tensor.fill_(0.5)
            checkpoints = Checkpoints(
                RunFolder(config, mesh, PromptSet(PromptEncoder(config.data, tiny_tokenizer())), {}),
                mesh,
                models.values(),
                {},
                "torch",
            )
            checkpoints.save(1)
            export.export_model(models["actor"], run / "model")
            checkpoints.wait()


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for family in FAMILIES:
        source = Path(shutil.copytree(tiny(family), folder / family / "source"))
        (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3], "top_k": 1}))
        (source / "chat_template.jinja").write_text(TEMPLATE)
    on_ranks(2, change_and_save, folder, FAMILIES)
    for family in FAMILIES:
        shutil.rmtree(folder / family / "source")  # a checkpoint needs nothing outside itself
    return folder


def load(kind, path):
    model, info = kind.from_pretrained(path, output_loading_info=True)
    assert not any(info.values()), info
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_the_final_model_and_an_exported_checkpoint_are_the_actor(folder, tiny, tmp_path, family):
    expected = AutoModelForCausalLM.from_pretrained(tiny(family))
    for tensor in {tensor.data_ptr(): tensor for tensor in expected.state_dict().values()}.values():
        tensor.mul_(2)
    cli.main(["export", str(folder / family / "run"), str(tmp_path / "out")])
    assert len(list((folder / family / "run/model").glob("*.safetensors"))) > 2
    for path in (folder / family / "run/model", tmp_path / "out"):
        model, tokenizer = load(AutoModelForCausalLM, path), AutoTokenizer.from_pretrained(path)
        torch.testing.assert_close(model(IDS).logits, expected(IDS).logits)
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        assert tied == (family in ("qwen2", "gpt2"))
        assert model.generation_config.eos_token_id == [2, 3]
        assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "#hi="
        assert tokenizer("a cat").input_ids == AutoTokenizer.from_pretrained(tiny(family))("a cat").input_ids


def head_of(path):
    config = Config(critic=CriticConfig(path=path))
    with supervised(config) as supervisor:
        critic = sharded("critic", path, config, Mesh(config.parallel, supervisor.heartbeat), Resources())
        return {
            value
            for s in critic.shards()
            if s.name.startswith("score.")
            for value in s.tensor.flatten().tolist()
        }


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "mixtral"])
def test_the_critic_loads_as_a_token_classifier_and_as_critic_path(folder, tiny, tmp_path, family):
    export.export_checkpoint(folder / family / "run/checkpoints/step-000001", tmp_path / "out", "critic")
    hidden = AutoModelForCausalLM.from_pretrained(tiny(family)).base_model(IDS).last_hidden_state
    values = load(AutoModelForTokenClassification, tmp_path / "out")(IDS).logits
    torch.testing.assert_close(values, 0.5 * hidden.sum(-1, keepdim=True) + 0.5)
    assert on_ranks(1, head_of, str(tmp_path / "out")) == [{0.5}]


def test_a_bfloat16_export_keeps_the_router_s_bias_exact(folder, tmp_path):
    export.export_checkpoint(folder / "deepseek_v3/run", tmp_path, dtype="bfloat16")
    assert load(AutoModelForCausalLM, tmp_path).dtype == torch.bfloat16
    stored = load_file(tmp_path / "model.safetensors")
    assert stored["lm_head.weight"].dtype == torch.bfloat16
    assert stored["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32


def test_a_bad_export_is_refused_and_leaves_nothing(folder, tmp_path):
    run = Path(shutil.copytree(folder / "gpt2/run", tmp_path / "run"))
    with pytest.raises(UserError, match="exists already"):
        export.export_checkpoint(run, run / "model")
    with pytest.raises(UserError, match="neither a checkpoint"):
        export.export_checkpoint(run / "model", tmp_path / "out")
    with pytest.raises(UserError, match="has no reference"):
        export.export_checkpoint(run, tmp_path / "out", "reference")
    with pytest.raises(UserError, match="Cannot write"):
        export.export_checkpoint(run, run / "config.yaml" / "out")
    (archive.checkpoint_path(run, 1) / "__0_0.distcp").write_bytes(b"")
    with pytest.raises(UserError, match="is damaged"):
        export.export_checkpoint(run, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_the_users_state_is_covered_by_the_checksums(folder, tmp_path):
    checkpoint = shutil.copytree(archive.checkpoint_path(folder / "gpt2/run", 1), tmp_path / "checkpoint")
    state = archive.read_state(checkpoint)
    file = checkpoint / "user_state.pt"
    torch.save({"count": 1}, file)
    with pytest.raises(archive.Damaged, match=r"user_state\.pt does not match"):  # it was added after sealing
        archive.verify(checkpoint)

    (checkpoint / archive.CHECKSUMS).unlink()
    archive.seal(checkpoint, state, {})
    archive.verify(checkpoint)
    torch.save({"count": 2}, file)
    with pytest.raises(archive.Damaged, match=r"user_state\.pt does not match"):
        archive.verify(checkpoint)
    file.unlink()
    with pytest.raises(archive.Damaged, match=r"user_state\.pt is missing"):
        archive.verify(checkpoint)
