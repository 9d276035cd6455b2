"""An adapter means the same to shardline and to the real peft, in both directions."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close

from shardline.checkpoint.export import export_adapter, export_checkpoint
from shardline.config.load import from_dict
from shardline.config.models import model_settings, model_specs
from shardline.config.resources import Resources
from shardline.errors import UserError
from shardline.model.lora import peft_config
from shardline.model.lora.peft_format import SavedAdapter
from shardline.model.sharded import ShardedModel
from shardline.parallel.mesh import Mesh
from shardline.weights.building import ModelParts, empty_model, model_config
from support.families import load_plain, save_small_model
from support.jobs import Job
from support.plain import plain_model, plain_policy, random_batch
from support.ranks import on_ranks
from support.runs import tiny_config, train

pytestmark = pytest.mark.filterwarnings("error:Found missing adapter keys")

BATCH = random_batch([(3, [1, 9]), (7, [5])], prefix=4)
ATTENTION = ["q_proj", "v_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]

# The model's family and the arguments of peft's LoraConfig.
HONOURED = {
    "rank-stabilized": ("llama", dict(target_modules=ATTENTION, use_rslora=True)),
    "patterns": (
        "llama",
        dict(
            target_modules=ATTENTION + MLP,
            rank_pattern={r"0\.self_attn\.q_proj": 5, "q_proj": 1, "proj": 7, r"^model\.layers\.1\.mlp.*": 2},
            alpha_pattern={"v_proj": 11, "down_proj": 0.5},
            use_rslora=True,
        ),
    ),
    "some blocks": ("llama", dict(target_modules=MLP, layers_to_transform=[1], layers_pattern="layers")),
    "the first block": ("llama", dict(target_modules=MLP, layers_to_transform=0)),
    "all but one": ("llama", dict(target_modules="all-linear", exclude_modules=["o_proj"])),
    "expressions": ("llama", dict(target_modules=r".*\.[qk]_proj", exclude_modules=r".*\.0\..*k_proj")),
    "a layer as a parameter": (
        "llama",
        dict(
            target_modules=["v_proj"], target_parameters=["q_proj.weight"], rank_pattern={"q_proj.weight": 2}
        ),
    ),
    "no effect": (
        "llama",  # which has no biases
        dict(target_modules=ATTENTION, bias="all", lora_dropout=0.1, use_qalora=True, fan_in_fan_out=True),
    ),
    "gaussian": ("llama", dict(target_modules=ATTENTION, init_lora_weights="gaussian")),
    "orthogonal": ("llama", dict(target_modules=ATTENTION, init_lora_weights="orthogonal", r=4)),
    "nora": ("llama", dict(target_modules=ATTENTION, init_lora_weights="nora")),
    "eva": ("llama", dict(target_modules=ATTENTION, init_lora_weights="eva")),
    "experts by their old names": ("qwen3_moe", dict(target_modules=MLP)),
    "shared experts": ("deepseek_v3", dict(target_modules=MLP, use_rslora=True)),
    "one matrix of the experts": (
        "qwen3_moe",
        dict(target_modules=ATTENTION, target_parameters=["experts.down_proj"]),
    ),
}


def save_adapter(model, folder, **settings):
    """Saves an adapter with peft. Its factors are random, as if it had been trained."""
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(**{"r": 3, "lora_alpha": 5, **settings}))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def log_probs(model, adapter=None):
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)
    return plain_policy(model.eval(), BATCH)[0]


def load_and_export(cases, layout):
    """Returns shardline's log-probs under each adapter, and exports the adapter next to it."""
    results = []
    for model, adapter in cases:
        config = from_dict({"model.path": model, "actor.lora.path": adapter, "parallel": layout})
        actor = ShardedModel(
            model_specs(config)["actor"], model_settings(config), Mesh(config.parallel), Resources()
        )
        results.append(actor.forward(BATCH).log_probs)
        export_adapter(actor, Path(f"{adapter}-exported"))
    return results


def read_adapter(model, adapter):
    return SavedAdapter(str(adapter), ModelParts(empty_model(model_config(model), torch.float32, None)))


def with_fields(adapter, folder, **fields):
    """Returns a copy of the adapter with these fields changed in its config."""
    file = Path(shutil.copytree(adapter, folder, dirs_exist_ok=True), "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return folder


@pytest.fixture(scope="module")
def plain_adapter(tiny, tmp_path_factory):
    return save_adapter(plain_model(tiny()), tmp_path_factory.mktemp("adapter"), target_modules=ATTENTION)


def test_every_field_of_lora_config_is_in_exactly_one_group():
    groups = [
        peft_config.HONOURED_FIELDS,
        peft_config.IGNORED_FIELDS,
        peft_config.CONDITIONAL_FIELDS,
        peft_config.REFUSED_FIELDS,
    ]
    for field in dataclasses.fields(LoraConfig):
        assert sum(field.name in group for group in groups) == 1, field.name
        if field.metadata.get("is_lora_variant"):
            assert field.name in peft_config.REFUSED_FIELDS
    compared_with_peft = {"r", "lora_alpha"}.union(*(settings for _, settings in HONOURED.values()))
    assert compared_with_peft >= peft_config.HONOURED_FIELDS


@pytest.mark.slow
def test_honoured_fields_give_pefts_log_probs_on_import_and_export(tiny, tmp_path):
    cases = {
        name: (tiny(family), save_adapter(plain_model(tiny(family)), tmp_path / name, **settings))
        for name, (family, settings) in HONOURED.items()
    }
    experts_config = json.loads((tmp_path / "experts by their old names/adapter_config.json").read_text())
    assert experts_config["rank_pattern"], "peft doubles the rank of the fused matrix"

    results = on_ranks(2, load_and_export, list(cases.values()), {"tensor": 2})[0]
    for (name, (model, adapter)), result in zip(cases.items(), results, strict=True):
        expected = log_probs(plain_model(model), adapter)
        assert (expected - log_probs(plain_model(model))).abs().max() > 1e-3, name
        assert (result - expected).abs().max() < 1e-4, name
        assert (log_probs(plain_model(model), f"{adapter}-exported") - expected).abs().max() < 1e-5, name
        assert read_adapter(model, f"{adapter}-exported").plan == read_adapter(model, adapter).plan, name


@pytest.mark.parametrize("model_type", [pytest.param("qwen3_5", marks=pytest.mark.sweep), "qwen3_5_moe"])
def test_adapters_pass_between_both_classes_of_a_model_with_a_vision_tower(model_type, tmp_path):
    model = save_small_model(tmp_path / "model", model_type)
    loaders = {"text-only": plain_model, "multimodal": load_plain}
    assert type(plain_model(model)) is not type(load_plain(model))
    settings = dict(target_modules=["q_proj", "in_proj_qkv", "up_proj"], rank_pattern={"up_proj": 2})
    if model_type == "qwen3_5_moe":
        settings["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    adapters = [save_adapter(load(model), tmp_path / name, **settings) for name, load in loaders.items()]

    results = on_ranks(1, load_and_export, [(model, adapter) for adapter in adapters], {})[0]
    for adapter, load, result in zip(adapters, loaders.values(), results, strict=True):
        expected = log_probs(load(model), adapter)
        assert (expected - log_probs(load(model))).abs().max() > 1e-2
        assert_close(result, expected, atol=1e-4, rtol=0)
        exports = {load_plain: f"{adapter}-exported", plain_model: f"{adapter}-exported/text_only"}
        for load_base, exported in exports.items():
            assert_close(log_probs(load_base(model), exported), expected, atol=1e-4, rtol=0)
            assert read_adapter(model, exported).plan == read_adapter(model, adapter).plan


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", dict(use_dora=True), "sets use_dora"),
        ("qwen2", dict(lora_bias=True), "sets lora_bias"),
        ("qwen2", dict(bias="lora_only"), "sets bias and so holds"),
        ("llama", dict(modules_to_save=["norm"]), "sets modules_to_save and so holds"),
        ("llama", dict(trainable_token_indices=[3]), "sets trainable_token_indices"),
        ("llama", dict(init_lora_weights="pissa"), "init_lora_weights to 'pissa'"),
        ("llama", dict(init_lora_weights="olora"), "init_lora_weights to 'olora'"),
        ("llama", dict(init_lora_weights="mica"), "init_lora_weights to 'mica'"),
        ("llama", dict(target_modules=["lm_head", "q_proj"]), "does not fit.*lm_head"),
        ("qwen3_moe", dict(target_modules="all-linear"), r"does not fit.*mlp\.gate\."),
    ],
    ids=str,
)
def test_what_peft_saves_beyond_plain_lora_is_refused_by_name(family, settings, message, tiny, tmp_path):
    adapter = save_adapter(plain_model(tiny(family)), tmp_path, **{"target_modules": ATTENTION, **settings})
    with pytest.raises(UserError, match=message):
        read_adapter(tiny(family), adapter)


def test_a_config_that_we_would_read_differently_is_refused_by_name(plain_adapter, tiny, tmp_path):
    cases = [
        *((field, {"some": "option"}) for field in peft_config.REFUSED_FIELDS),
        *(("init_lora_weights", name) for name in ("pissa_niter_4", "corda", "astra", "loftq", "lora_ga")),
        ("peft_type", "ADALORA"),
        ("a_future_variant", True),
        ("target_modules", ["q_proj"]),
        ("exclude_modules", ["v_proj"]),
        ("layers_to_transform", [1]),
        ("rank_pattern", {"q_proj": "many"}),
    ]
    for field, value in cases:
        with pytest.raises(UserError, match=field):
            read_adapter(tiny(), with_fields(plain_adapter, tmp_path / "edited", **{field: value}))
    with pytest.raises(UserError, match=r"q_proj.* has the shape \[3, 32\], not \[4, 32\]"):
        read_adapter(tiny(), with_fields(plain_adapter, tmp_path / "edited", rank_pattern={"q_proj": 4}))


def test_unknown_fields_that_are_not_set_are_accepted(plain_adapter, tiny, tmp_path):
    edited = with_fields(plain_adapter, tmp_path / "edited", a_flag=False, a_config=None, a_mapping={})
    assert read_adapter(tiny(), edited).plan == read_adapter(tiny(), plain_adapter).plan


# The second validation is the best one.
REWARD = """
from pathlib import Path

def reward(solution_str, data_source, run):
    if data_source == "held-out":
        return float(len(list(Path(run).glob("samples/validation-*"))) == 1)
    return sum(map(ord, solution_str)) % 7
"""


def test_the_best_adapter_is_kept_and_every_export_keeps_each_weights_rank(tiny, tmp_path):
    model = tiny("qwen3_moe")
    start = save_adapter(plain_model(model), tmp_path / "start", target_modules=ATTENTION + MLP)
    start = with_fields(start, tmp_path / "with-dropout", lora_dropout=0.05)
    (tmp_path / "held-out.jsonl").write_text(json.dumps({"prompt": "so", "data_source": "held-out"}))
    (tmp_path / "reward.py").write_text(REWARD)
    settings = {
        "actor.lora.path": str(start),
        "actor.lr": 1e-2,
        "algorithm.advantage": "grpo",
        "reward.function": f"{tmp_path}/reward.py:reward",
        "reward.kwargs": {"run": str(tmp_path / "run")},
        "data.validation": str(tmp_path / "held-out.jsonl"),
        "output.best": "val-core/held-out/reward/mean@1",
        "output.validate_first": False,
        "output.validate_every": 1,
        "output.save_every": 1,
        "output.keep": 3,
    }
    with Job(tmp_path, 2, train, tiny_config(model, tmp_path, settings)) as job:
        assert job.statuses() == [0, 0]
    assert job.output.count("sets lora_dropout") == 1

    best = tmp_path / "run/best"
    assert json.loads((best / "best.json").read_text())["step"] == 2
    export_checkpoint(tmp_path / "run/checkpoints/step-000002", tmp_path / "adapter", adapter=True)
    export_checkpoint(tmp_path / "run/checkpoints/step-000002", tmp_path / "merged")
    assert_close(
        load_file(best / "adapter/adapter_model.safetensors"),
        load_file(tmp_path / "adapter/adapter_model.safetensors"),
        atol=0,
        rtol=0,
    )
    expected = log_probs(plain_model(best))
    assert (log_probs(plain_model(model), tmp_path / "run/adapter") - expected).abs().max() > 1e-2
    assert_close(log_probs(plain_model(tmp_path / "merged")), expected, atol=1e-5, rtol=0)
    for adapter in (best / "adapter", tmp_path / "adapter"):
        assert_close(log_probs(plain_model(model), adapter), expected, atol=1e-4, rtol=0)
