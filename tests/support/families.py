"""A tiny model of any type that transformers knows, and one step on it against plain transformers."""

import shutil
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.models.auto import modeling_auto

from shardline.checkpoint.export import export_model
from shardline.config.schema import ParallelConfig
from shardline.errors import UserError
from shardline.model.probe.tiny_model import shrunken_configs
from shardline.parallel.mesh import Mesh
from support.runs import tiny_config
from support.steps import start_run, take_step
from support.tiny import tiny_tokenizer

WITH_TOWERS = ("qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "mistral3", "idefics3")  # no causal LMs by name
DEPTHS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks", "depth"
TOWER_SIZES = dict(intermediate_size=16, num_hidden_layers=1, depth=1, deepstack_visual_indexes=[0])
TOWER_SIZES |= dict(position_embedding_size=16, conf_num_hidden_layers=1, num_blocks=1, num_global_layers=1)

# What a type's default config lacks, or what shrinking it by the names of its sizes gets wrong.
HYBRID = ["linear_attention", "full_attention"]
WINDOWED = dict(num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, head_dim=16)
GEMMA_4 = WINDOWED | dict(per_layer_config={"1": {"head_dim": 32}, "3": {"head_dim": 32}})
ROUTED = dict(num_experts_per_tok=2, n_routed_experts=8, n_shared_experts=1, first_k_dense_replace=1)
SETTINGS = {
    **{kind: dict(head_dim=16) for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{kind: dict(hidden_size=64) for kind in ("glm4_moe", "glm4_moe_lite")},
    # Their random mixers give outputs near 0, whose rounding a norm with a smaller epsilon would blow up.
    **{kind: dict(rms_norm_eps=1e-2) for kind in ("qwen3_5_moe_text", "qwen4_moe_text")},
    "biogpt": dict(scale_embedding=False),
    "cohere_compass_text": dict(
        rope_parameters={"full_attention": dict(rope_type="default", rope_theta=1e4)}
    ),
    "dbrx": dict(attn_config=dict(rope_theta=1e4, clip_qkv=8.0, kv_n_heads=2)),
    "deepseek_v2": ROUTED,
    "doge": dict(keep_window_size=2048),  # in a shorter one, equal tokens tie
    "dory": dict(
        n_input_layers=1,
        n_recurrent_layers=1,
        n_output_layers=1,
        num_hidden_layers=3,
        layer_types=["full_attention"] * 3,
    ),
    "dots1": ROUTED,
    "gemma3n_text": WINDOWED
    | dict(num_kv_shared_layers=2, intermediate_size=32, activation_sparsity_pattern=[0.5, 0.0, 0.0, 0.0]),
    "gemma4_text": GEMMA_4 | dict(num_kv_shared_layers=2),
    "gemma4_unified_text": GEMMA_4,
    "granitemoehybrid": dict(num_hidden_layers=2, layer_types=["mamba", "attention"]),
    "kolibri1_1": dict(
        num_hidden_layers=2,
        layer_types=["sliding_attention", "indexed_attention"],
        index_layers=[1],
        index_num_heads=2,
        kv_source_layers=[0, 1],
    ),
    "lfm2": dict(num_hidden_layers=2, layer_types=["conv", "full_attention"], full_attn_idxs=[1]),
    "lfm2_moe": dict(num_hidden_layers=2, layer_types=["conv", "full_attention"], num_dense_layers=1),
    "minicpm3": dict(scale_emb=1, dim_model_base=256),
    "qwen4_exp_text": dict(
        head_dim=32,
        indexer_n_heads=8,
        indexer_kv_heads=1,
        indexer_head_dim=64,
        indexer_budget=8,
        indexer_compress_ratio=2,
    ),
    "youtu": dict(pad_token_id=None),  # transformers zeroes that token's embedding whenever it loads one
    "xlm": dict(causal=True),
    "xmod": dict(default_language="en_XX"),
    "zamba": dict(num_hidden_layers=4, layers_block_type=["mamba", "hybrid"] * 2, rms_norm_eps=1e-2),
    "nemotron": dict(num_key_value_heads=2),
}
LEFT_OUT = {
    **dict.fromkeys(["musicgen", "musicgen_melody"], "it generates audio"),
    **dict.fromkeys(["gemma4_assistant", "gemma4_unified_assistant"], "it only drafts for another model"),
    **dict.fromkeys(["blt", "dots3_note", "emu3", "reformer"], "the sweep cannot build a tiny one that runs"),
    "gemma3n": "its vision tower needs timm (its text model is listed above)",
}


def all_types():
    return sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WITH_TOWERS})


def shallow(settings):
    """A few layers, of every kind that the model has."""
    depth = next((settings[key] for key in DEPTHS if isinstance(settings.get(key), int)), 0)
    lists = {
        key: value
        for key, value in settings.items()
        if isinstance(value, list | tuple) and len(value) == depth > 4
    }
    kinds = [value for value in lists.values() if len(set(map(str, value))) <= 4]
    firsts = [value.index(kind) + 1 for value in kinds for kind in value]
    period = settings.get("attn_layer_offset", 0) + 1, settings.get("first_k_dense_replace", 0) + 1
    kept = min(depth, 8, max([2, *firsts, *period]))
    settings = settings | {key: value[:kept] for key, value in lists.items()}
    settings |= {key: kept for key in (*DEPTHS, "encoder_layers") if settings.get(key) == depth}
    if depth and settings.get("per_layer_config"):
        settings["per_layer_config"] = {
            k: v for k, v in settings["per_layer_config"].items() if int(k) < kept
        }
    return settings


def small_tower(settings):
    settings = {key: value for key, value in settings.items() if key != "per_layer_config"}
    return {
        key: small_tower(x) if isinstance(x, dict) else TOWER_SIZES.get(key, x) for key, x in settings.items()
    }


def _configs(kind):
    default = AutoConfig.for_model(kind)
    for settings in shrunken_configs(default):
        for key in default.sub_configs:
            if ("vision" in key or "audio" in key) and settings.get(key):
                settings[key] = small_tower(settings[key])
        text = shallow(settings.get("text_config") or settings) | dict(
            bos_token_id=1, eos_token_id=2, pad_token_id=0
        )
        text |= {"is_decoder": True} if "is_decoder" in text else {}
        text |= SETTINGS.get(kind, SETTINGS.get(text.get("model_type"), {}))
        text = {key: value for key, value in text.items() if value is not ...}
        if settings.get("text_config"):  # an image's tokens lie beyond those that are sampled
            marks = {
                key: 1000 + at
                for at, key in enumerate(settings)
                if key.endswith(("_token_id", "_token_index"))
            }
            marks = {key: mark for key, mark in marks.items() if not key.startswith(("pad", "eos", "bos"))}
            text = settings | marks | {"text_config": text}
        yield type(default), text


def _auto(config):
    towers = (
        config.get_text_config() is not config
        and type(config) in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING
    )
    return AutoModelForMultimodalLM if towers and not config.is_encoder_decoder else AutoModelForCausalLM


@torch.no_grad()
def save_small_model(folder, kind, **overrides):
    for config_class, settings in _configs(kind):
        try:
            torch.manual_seed(0)
            (settings.get("text_config") or settings).update(overrides)
            config = config_class.from_dict(settings)
            model = _auto(config).from_config(config, dtype=torch.float32).eval()
            for weight in model.parameters():
                if weight.ndim > 1:
                    weight.normal_(std=max(weight.shape[1:]) ** -0.5)
                else:
                    weight.add_(0.1 * torch.randn_like(weight))
            assert model(input_ids=torch.arange(3, 20)[None], use_cache=False).logits.isfinite().all()
        except Exception as error:
            failure = error
            continue
        model.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        return str(folder)
    raise LookupError(f"no tiny {kind} runs in plain transformers") from failure


def load_plain(path):
    auto = _auto(AutoConfig.from_pretrained(path))
    model, info = auto.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not info["missing_keys"] and not info["mismatched_keys"], info
    return model


def plain_log_probs(model, batch):
    parts = []
    for sample in batch.samples:
        ids = torch.tensor([[*sample.prompt.ids, *sample.ids]])
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0, len(sample.prompt.ids) - 1 :]
        parts.append(logits.log_softmax(-1)[range(len(sample.ids)), sample.ids.tolist()])
    return torch.cat(parts)


STEP = {
    "algorithm.advantage": "grpo",
    "kl.coef": 0,
    "train.steps": 1,
    "train.prompts_per_step": 3,
    "train.prompts_per_update": None,
    "rollout.max_new_tokens": 10,
    "rollout.max_logprob_gap": None,
    "reward.function": "support.families:id_sum",
    "output.trackers": [],
}


def id_sum(response_ids):
    return sum(response_ids) % 7


def try_type(kind, folder, overrides=None):
    """On every rank. Returns how the model ran and its largest error, or else the refusal."""
    folder = Path(folder) / kind
    with ExitStack() as stack:
        mesh = Mesh(ParallelConfig())
        if mesh.is_rank0:
            save_small_model(folder / "source", kind)
            stack.callback(shutil.rmtree, folder)
        config = mesh.is_rank0 and tiny_config(str(folder / "source"), folder, STEP | (overrides or {}))
        config = mesh.all_gather_object(config)[0]
        try:
            run = start_run(config, stack)
        except UserError as error:
            return {"refused": str(error).replace(f"model.path={folder / 'source'} ", "")}
        batch, metrics = take_step(run)
        after = run.actor.sharded.forward(batch).log_probs
        export_model(run.actor.sharded, folder / "export")
        if not mesh.is_rank0:
            return None
        plain = load_plain(folder / "source")
        with torch.device("meta"):  # loading thaws what a model freezes, such as its sinusoids
            built = _auto(plain.config).from_config(deepcopy(plain.config))
        for name, weight in built.named_parameters():
            plain.get_parameter(name).requires_grad &= weight.requires_grad
        expected = plain_log_probs(plain, batch)
        (-batch.advantages * expected).mean().backward()
        norm = (
            torch.stack([w.grad.double().square().sum() for w in plain.parameters() if w.grad is not None])
            .sum()
            .sqrt()
        )
        with torch.no_grad():
            exported = plain_log_probs(load_plain(folder / "export"), batch)
        assert (after - expected).abs().max() > 1e-3, "the step changed nothing"
        errors = {
            "trainer": float((batch.old_log_probs - expected.detach()).abs().max()),
            "engine": float((batch.sampler_log_probs - expected.detach()).abs().max()),
            "gradient": abs(metrics["actor/grad_norm"] / float(norm) - 1),
            "export": float((exported - after).abs().max()),
        }
        capabilities = run.actor.sharded.base.capabilities
        return {
            "route": str(capabilities),
            "errors": errors,
            "batching": getattr(run.engine.backend, "batching", None),
        }
