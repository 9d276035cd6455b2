"""What a model's config shows to be impossible, found before any weights load."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import gcd
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardline.config.models import ModelSpec, model_specs
from shardline.config.schema import Config, ParallelConfig, RewardConfig
from shardline.errors import UserError
from shardline.model.flops import Heads, heads_of
from shardline.model.kernels.delta_net import delta_nets
from shardline.model.lora.peft_format import adapter_plan
from shardline.model.probe.capabilities import Capabilities, probe_model
from shardline.model.routing_replay import can_replay
from shardline.parallel.expert import expert_modules
from shardline.parallel.tensor import STYLES, dense_plan, planned_styles
from shardline.rendering.tokenizer import load_tokenizer, stop_ids
from shardline.text import warn_rank0
from shardline.weights.building import ModelParts, empty_model, model_config
from shardline.weights.loading import DEQUANTIZED, quantization


def check_models(config: Config, training: bool = True) -> Config:
    """Returns the config, with a lower `data.max_prompt_tokens` if a model has no room for that many."""
    specs, response = model_specs(config, training).values(), config.rollout.longest_response
    for spec in specs:
        hf_config = model_config(spec.path)
        named = f"{spec.key}={spec.path} ({hf_config.model_type})"
        if (method := quantization(hf_config).get("quant_method")) not in (None, *DEQUANTIZED):
            raise UserError(
                f"{named}: its weights are quantized by {method}. Use a bfloat16 or float32 copy."
            )
        if spec.head == "classes":
            label_index(hf_config, config.reward)
            continue
        try:
            parts, capabilities = (
                ModelParts(empty_model(hf_config, torch.float32, None)),
                probe_model(hf_config),
            )
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{named}: transformers cannot build it here. {str(error).strip()}") from error
        if problem := layout_problem(parts, capabilities, config.parallel):
            raise UserError(f"{named}: {problem}")
        if (
            training
            and spec.role == "actor"
            and config.algorithm.routing_replay
            and not can_replay(capabilities)
        ):
            raise UserError(f"{named} has no experts whose routes algorithm.routing_replay could set.")
        if (
            spec.role == "actor"
            and config.algorithm.sampling_mask
            and config.rollout.top_k > parts.vocabulary
        ):
            raise UserError(f"{named} has {parts.vocabulary} tokens. Lower rollout.top_k to that.")
        if spec.adapter:
            adapter_plan(spec, parts)
        if spec.key != "model.path" and (problem := _other_tokens(spec.path, config.model.path)):
            raise UserError(
                f"{named} has another vocabulary than the actor, whose ids it must read: {problem}."
            )
        if spec.key != "model.path" and spec.head == "tokens":
            _warn_about_other_stop_tokens(spec, config.model.path)
        if (limit := longest_sequence(parts)) and config.data.max_prompt_tokens + response > limit:
            if response >= limit:
                raise UserError(
                    f"{named} takes {limit} tokens in all. Lower rollout.max_new_tokens ({response})."
                )
            warn_rank0(f"{named} takes {limit} tokens, so data.max_prompt_tokens is {limit - response}.")
            config = replace(config, data=replace(config.data, max_prompt_tokens=limit - response))
    return config


def max_context_length(config: Config) -> int:
    """The longest sequence that all models of the run were made for."""
    limits = [sys.maxsize]
    for path in {spec.path for spec in model_specs(config).values() if spec.head != "classes"}:
        parts = ModelParts(empty_model(model_config(path), torch.float32, None))
        limits.append(longest_sequence(parts) or parts.layer_setting(0, "max_position_embeddings"))
    return min(filter(None, limits))


def _lacks_tokenizer(path: str) -> bool:
    return Path(path).is_dir() and not any(Path(path).glob("tokenizer*"))


def _warn_about_other_stop_tokens(spec: ModelSpec, actor_path: str) -> None:
    """Warns if a teacher or a reference model can end a response with a token that does not stop the actor.

    Training pulls the actor towards that model's distribution, so the actor learns to write the other token
    in place of its own. One shared stop token is not enough: a chat model often lists its base model's stop
    token without ever using it. Stop tokens that only the actor has do no harm.
    """
    if _lacks_tokenizer(actor_path):  # a memory plan needs only the configs
        return
    actor_tokenizer = load_tokenizer(actor_path)
    tokenizer = actor_tokenizer if _lacks_tokenizer(spec.path) else load_tokenizer(spec.path)
    actor_stop_ids = stop_ids(actor_path, actor_tokenizer)
    other_stop_ids = [
        token_id for token_id in stop_ids(spec.path, tokenizer) if token_id not in actor_stop_ids
    ]
    if not other_stop_ids:
        return
    warn_rank0(
        f"{spec.key}={spec.path} stops on {_describe_tokens(other_stop_ids, tokenizer)}, but the actor stops "
        f"only on {_describe_tokens(actor_stop_ids, actor_tokenizer)}. Training towards the {spec.role} can "
        f"teach the actor never to stop. Add {other_stop_ids} to eos_token_id in the actor's "
        f"generation_config.json, or choose a {spec.role} with the same stop tokens."
    )


def _describe_tokens(token_ids: Sequence[int], tokenizer: Any) -> str:
    """Lists tokens for a message, as in "id 2 ('</s>') and id 7 ('<end>')"."""
    token_by_id = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    descriptions = []
    for token_id in token_ids:
        description = f"id {token_id}"
        if token_id in token_by_id:  # a config may name an id that the tokenizer does not have
            description += f" ({token_by_id[token_id]!r})"
        descriptions.append(description)
    return " and ".join(descriptions) or "the length limit"


def _other_tokens(path: str, actor: str) -> str | None:
    """The first of the actor's tokens that this model knows by another id, or not at all."""
    if _lacks_tokenizer(path):
        return None
    theirs, ours = (load_tokenizer(each).get_vocab() for each in (path, actor))
    token = min(
        (token for token in ours if theirs.get(token) != ours[token]), key=ours.__getitem__, default=None
    )
    return (
        None
        if token is None
        else f"{token!r} is {ours[token]} there, and {theirs.get(token, 'unknown')} here"
    )


def label_index(classifier: Any, reward: RewardConfig) -> int | None:
    labels = {label: int(index) for index, label in classifier.id2label.items()}
    if reward.label is None and len(labels) == 1:
        return None
    if reward.label not in labels:
        raise UserError(f"reward.label must name a class of {reward.model}: {', '.join(labels)}.")
    return labels[reward.label]


def layout_problem(parts: ModelParts, capabilities: Capabilities, parallel: ParallelConfig) -> str | None:
    """Why this model cannot be laid out so, if it cannot."""
    if capabilities.refusal:
        return f"{capabilities.refusal}, so it is no causal language model."
    split = [f"parallel.{key}" for key in ("sequence", "tensor", "pipeline") if getattr(parallel, key) > 1]
    if split and not capabilities.supports_packing:
        remedy = " ".join(f"{key}=1" for key in split)
        return f"it runs {capabilities}. That cannot be split by {' or '.join(split)}. Use {remedy}."
    attention, experts, mixer_heads, splits = _shareable(parts)
    heads = min((each.queries for each in attention), default=1)
    if parallel.tensor > 1:
        if not splits:
            return "its config has no tensor-parallel plan of column and row splits. Use parallel.tensor=1."
        counts = {"MLP units": parts.layer_setting(0, "intermediate_size")}
        counts |= {"experts": experts[0]} if experts else {}
        if any("attn" in pattern for pattern in dense_plan(parts.config)):
            counts |= {
                "heads": gcd(*(each.queries for each in attention)),
                "KV heads": gcd(*(each.kv for each in attention)),
            }
            heads //= parallel.tensor
        if problem := _indivisible("tensor", parallel.tensor, counts):
            return problem
    if parallel.expert > 1:
        if not experts:
            return "it has no experts that can be shared out. Use parallel.expert=1."
        per_rank = {"experts per tensor rank": experts[0] // parallel.tensor}
        if problem := _indivisible("expert", parallel.expert, per_rank):
            return problem
    heads = min([heads, *mixer_heads])
    if parallel.sequence > heads:
        return (
            f"parallel.sequence={parallel.sequence} is more than its {heads} heads a rank. Use at most that."
        )
    if parallel.pipeline > 1 and not capabilities.supports_pipeline:
        return "its blocks pass on more than their hidden states. Use parallel.pipeline=1."
    if parallel.pipeline > (blocks := len(parts.blocks)):
        return (
            f"parallel.pipeline={parallel.pipeline} is more than its {blocks} blocks. Use {blocks} or fewer."
        )
    return None


@lru_cache(maxsize=8)  # the search for a layout asks many times
def _shareable(parts: ModelParts) -> tuple[list[Heads], list[int], list[int], bool]:
    """Each layer's attention heads, experts and mixer heads, and whether tensor ranks can split the model."""
    return (
        [each for layer in range(len(parts.blocks)) if (each := heads_of(parts, layer)).queries],
        [len(module.down_proj) for module in expert_modules(parts.blocks).values()],
        [getattr(mixer, "num_v_heads", 1) for mixer in delta_nets(parts.blocks)],
        _splits_by_plan(parts),
    )


def _splits_by_plan(parts: ModelParts) -> bool:
    """Sinks and recurrent mixers have weights for each head that no plan's linear layers cover."""
    plan, styles = dense_plan(parts.config), planned_styles(parts.backbone)
    split = [parts.backbone.get_submodule(name) for name, style in styles.items() if style.endswith("wise")]
    owners = {name.rpartition(".")[0] for name, style in styles.items() if style == "colwise"}
    per_head = any(list(parts.backbone.get_submodule(name).parameters(recurse=False)) for name in owners)
    linear = all(type(module) is nn.Linear for module in split)
    return (
        bool(split)
        and linear
        and set(plan.values()) <= STYLES
        and not per_head
        and not delta_nets(parts.blocks)
    )


def _indivisible(key: str, size: int, counts: dict[str, int]) -> str | None:
    nearest = next(n for n in range(size, 0, -1) if all(count % n == 0 for count in counts.values()))
    listed = ", ".join(f"{count} {name}" for name, count in counts.items())
    return None if nearest == size else f"parallel.{key}={size} must divide its {listed}. {nearest} does."


def longest_sequence(parts: ModelParts) -> int | None:
    """Learned positions end, and some kinds of RoPE would change with the other sequences in a pack."""
    rope = getattr(parts.config, "rope_parameters", None) or {}
    kinds = [kind for kind in rope.values() if isinstance(kind, dict)] or [rope]
    longest = parts.layer_setting(0, "max_position_embeddings", "max_target_positions")
    learned = sum(isinstance(module, nn.Embedding) for module in parts.backbone.modules()) > 1 and not rope
    limits = [longest] if learned or any(kind.get("rope_type") == "dynamic" for kind in kinds) else []
    limits += [k["original_max_position_embeddings"] for k in kinds if k.get("rope_type") == "longrope"]
    return min(filter(None, limits), default=None)
