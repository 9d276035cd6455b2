"""Checks a run's models against its settings and against each other, before any weights are loaded."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardline.config.models import ModelSpec, model_specs
from shardline.config.schema import Config, RewardConfig
from shardline.errors import UserError
from shardline.model.lora.peft_format import adapter_plan
from shardline.model.probe.capabilities import Capabilities, probe_model
from shardline.model.probe.layout import layout_problem
from shardline.model.routing_replay import can_replay
from shardline.rendering.tokenizer import load_tokenizer, stop_ids
from shardline.text import warn_rank0
from shardline.weights.building import ModelParts, empty_model, model_config
from shardline.weights.loading import DEQUANTIZED, quantization


def check_models(config: Config, training: bool = True) -> Config:
    """Raises a `UserError` if one of the run's models cannot do what the config asks of it.

    Returns the config, with `data.max_prompt_tokens` lowered if a model cannot take sequences that long.
    For a supervised method, it resolves `data.max_tokens` instead.
    """
    for spec in model_specs(config, training).values():
        hf_config = model_config(spec.path)
        model_name = f"{spec.key}={spec.path} ({hf_config.model_type})"
        _check_quantization(model_name, hf_config)
        if spec.head == "classes":
            label_index(hf_config, config.reward)  # raises if reward.label is not one of the classes
            continue

        parts, capabilities = _build_and_probe(model_name, hf_config)
        problem = layout_problem(parts, capabilities, config.parallel)
        if problem:
            raise UserError(f"{model_name}: {problem}")
        if spec.role == "actor":
            if training and config.algorithm.routing_replay:
                _check_routing_replay(model_name, capabilities)
            if config.algorithm.sampling_mask:
                _check_top_k(model_name, config.rollout.top_k, parts.vocab_size)
        if spec.role in ("actor", "teacher") and config.teacher.top_k > parts.vocab_size:
            raise UserError(
                f"{model_name} has {parts.vocab_size} tokens, so teacher.top_k must not be larger."
            )
        if spec.adapter:
            adapter_plan(spec, parts)  # raises if the LoRA settings do not fit the model
        if spec.key != "model.path":
            _check_vocabulary(model_name, spec.path, config.model.path)
            if spec.head == "tokens":
                _warn_about_other_stop_tokens(spec, config.model.path)

        if spec.is_trained_reward_model:
            _check_sequence_classifier(model_name, hf_config)
        if config.is_supervised:
            max_tokens = _fit_row_length(model_name, parts, config.data.max_tokens)
            config = replace(config, data=replace(config.data, max_tokens=max_tokens))
            continue
        max_prompt_tokens = _fit_prompt_length(
            model_name, parts, config.data.max_prompt_tokens, config.rollout.longest_response
        )
        if max_prompt_tokens != config.data.max_prompt_tokens:
            config = replace(config, data=replace(config.data, max_prompt_tokens=max_prompt_tokens))
    return config


def max_context_length(config: Config) -> int:
    """Returns the longest sequence that all language models of the run were made for."""
    paths = {spec.path for spec in model_specs(config).values() if spec.head != "classes"}
    max_length = sys.maxsize
    for path in paths:
        parts = ModelParts(empty_model(model_config(path), torch.float32, None))
        limit = _hard_length_limit(parts) or parts.layer_setting(0, "max_position_embeddings")
        if limit:
            max_length = min(max_length, limit)
    return max_length


def label_index(hf_config: Any, reward: RewardConfig) -> int | None:
    """Returns the index of the class that `reward.label` names, or None to use a model's only output."""
    index_by_label = {label: int(index) for index, label in hf_config.id2label.items()}
    if reward.label is None and len(index_by_label) == 1:
        return None
    if reward.label not in index_by_label:
        raise UserError(f"reward.label must name a class of {reward.model}: {', '.join(index_by_label)}.")
    return index_by_label[reward.label]


def _check_quantization(model_name: str, hf_config: Any) -> None:
    method = quantization(hf_config).get("quant_method")
    if method is not None and method not in DEQUANTIZED:
        raise UserError(
            f"{model_name}: its weights are quantized by {method}, which cannot be loaded. "
            "Use a bfloat16 or float32 copy of the model."
        )


def _build_and_probe(model_name: str, hf_config: Any) -> tuple[ModelParts, Capabilities]:
    """Returns the model on the meta device, and its capabilities."""
    try:
        parts = ModelParts(empty_model(hf_config, torch.float32, None))
        return parts, probe_model(hf_config)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{model_name}: transformers cannot build it here. {str(error).strip()}") from error


def _check_routing_replay(model_name: str, capabilities: Capabilities) -> None:
    if not can_replay(capabilities):
        raise UserError(
            f"{model_name} has no experts whose routing can be replayed. Set algorithm.routing_replay=false."
        )


def _check_sequence_classifier(model_name: str, hf_config: Any) -> None:
    """A reward model is exported as transformers' classifier, whose head must be the one that is trained."""
    try:
        classifier = empty_model(hf_config, torch.float32, None, classifier=True)
    except UserError:
        classifier = None
    head = getattr(classifier, "score", None)
    if not isinstance(head, nn.Linear) or head.bias is not None:
        raise UserError(
            f"{model_name} cannot be trained with train.method=reward_model. That needs a decoder for which "
            "transformers has a sequence classifier with a linear `score` head, such as Llama, Qwen or GPT-2."
        )


def _check_top_k(model_name: str, top_k: int, vocab_size: int) -> None:
    if top_k > vocab_size:
        raise UserError(
            f"{model_name} has only {vocab_size} tokens, but the sampling mask needs {top_k}. "
            f"Lower rollout.top_k to {vocab_size} or less."
        )


def _lacks_tokenizer(path: str) -> bool:
    return Path(path).is_dir() and not any(Path(path).glob("tokenizer*"))


def _check_vocabulary(model_name: str, path: str, actor_path: str) -> None:
    """Checks that a model gives each of the actor's tokens the same id. It may have more tokens."""
    if _lacks_tokenizer(path):
        return
    vocabulary = load_tokenizer(path).get_vocab()
    actor_vocabulary = load_tokenizer(actor_path).get_vocab()
    mismatches = [token for token, token_id in actor_vocabulary.items() if vocabulary.get(token) != token_id]
    if not mismatches:
        return
    token = min(mismatches, key=lambda token: actor_vocabulary[token])
    raise UserError(
        f"{model_name} has another vocabulary than the actor, whose token ids it must read: the id of "
        f"{token!r} is {actor_vocabulary[token]} for the actor, but {vocabulary.get(token, 'unknown')} for "
        "this model. Choose a model with the actor's tokenizer."
    )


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


def _fit_prompt_length(
    model_name: str, parts: ModelParts, max_prompt_tokens: int, max_response_tokens: int
) -> int:
    """Returns `max_prompt_tokens`, or with a warning a lower limit at which prompt and response fit."""
    limit = _hard_length_limit(parts)
    if not limit or max_prompt_tokens + max_response_tokens <= limit:
        return max_prompt_tokens
    if max_response_tokens >= limit:
        raise UserError(
            f"{model_name} takes {limit} tokens at most, and a response of {max_response_tokens} leaves none "
            "for the prompt. Lower rollout.max_new_tokens."
        )
    lowered = limit - max_response_tokens
    warn_rank0(
        f"{model_name} takes {limit} tokens at most, so data.max_prompt_tokens is lowered to {lowered}."
    )
    return lowered


def _fit_row_length(model_name: str, parts: ModelParts, max_tokens: int | None) -> int | None:
    """Returns the limit on a supervised row, or None if neither the user nor the model has one."""
    hard_limit = _hard_length_limit(parts)
    if max_tokens is None:
        return hard_limit or parts.layer_setting(0, "max_position_embeddings") or None
    if hard_limit and max_tokens > hard_limit:
        warn_rank0(f"{model_name} takes {hard_limit} tokens at most, so data.max_tokens is lowered to that.")
        return hard_limit
    return max_tokens


def _hard_length_limit(parts: ModelParts) -> int | None:
    """Returns the length beyond which a model would fail or give wrong results, if there is one.

    A table of learned positions simply ends. Dynamic RoPE and LongRoPE change their frequencies once the
    longest input passes a limit, so a sequence's results would then depend on the others in its pack.
    """
    max_positions = parts.layer_setting(0, "max_position_embeddings", "max_target_positions")
    rope_parameters = getattr(parts.config, "rope_parameters", None) or {}
    limits = []
    num_embeddings = sum(isinstance(module, nn.Embedding) for module in parts.backbone.modules())
    if num_embeddings > 1 and not rope_parameters:  # the second embedding holds learned positions
        limits.append(max_positions)

    # A config has either one set of RoPE parameters, or one for each type of layer.
    rope_by_layer_type = [value for value in rope_parameters.values() if isinstance(value, dict)]
    for rope in rope_by_layer_type or [rope_parameters]:
        if rope.get("rope_type") == "dynamic":
            limits.append(max_positions)
        elif rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
    return min(filter(None, limits), default=None)
