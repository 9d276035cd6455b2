"""Refuses to quantize the weights of SGLang or vLLM.

A weight update casts the actor's values to the dtype of the engine's parameters and computes no scales,
so a quantized engine would sample from wrong weights. A quantized KV cache is unaffected and is allowed.

There are two checks. `refuse_quantization_arguments` names the responsible setting before any model is
loaded. `require_unquantized` inspects the engine's model, and so also catches quantization that was
requested through an environment variable or another config file.
"""

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from shardline.errors import UserError
from shardline.weights.tracing import quantized_parameters

# The engine arguments that quantize the weights whenever they are set.
QUANTIZING_ARGUMENTS = {
    "sglang": (
        "quantization",
        "quantize_and_serve",
        "modelopt_quant",
        "modelopt_checkpoint_restore_path",
        "rl_quant_profile",
        "kt_weight_path",
        "torchao_config",  # of other SGLang versions, which can run in a child process
    ),
    "vllm": ("quantization", "quantization_config"),
}
QUANTIZING_LOAD_FORMATS = ("bitsandbytes", "expert_pack", "flash_rl", "gguf")
NO_QUANTIZATION = "unquant"  # SGLang's way to turn quantization off explicitly

# The engine argument that overrides entries of `config.json`, and the entries that quantize the weights.
CONFIG_OVERRIDE_ARGUMENT = {"sglang": "json_model_override_args", "vllm": "hf_overrides"}
QUANTIZING_CONFIG_KEYS = ("quantization_config", "compression_config")

WHY_REFUSED = (
    "Weight updates do not compute quantization scales, so the engine would sample from wrong weights."
)


def refuse_quantization_arguments(engine: str, arguments: Mapping[str, Any]) -> None:
    """Raise if `arguments`, which are `rollout.sglang` or `rollout.vllm`, would quantize the weights."""
    for name, value in arguments.items():
        if _quantizes_weights(engine, name, value):
            raise UserError(
                f"rollout.{engine}.{name}={value} would quantize the engine's weights, which is not "
                f"supported. {WHY_REFUSED} Remove the setting. To save memory, you can quantize the KV cache "
                f"with rollout.{engine}.kv_cache_dtype."
            )


def _quantizes_weights(engine: str, name: str, value: Any) -> bool:
    if name in QUANTIZING_ARGUMENTS[engine]:
        return bool(value) and value != NO_QUANTIZATION
    if name == "load_format":
        return str(value).lower() in QUANTIZING_LOAD_FORMATS
    if name == CONFIG_OVERRIDE_ARGUMENT[engine]:
        return _has_quantization_config(value)
    return False


def _has_quantization_config(overrides: Any) -> bool:
    """Search overrides of `config.json`, which may be nested and may be given as JSON text."""
    if isinstance(overrides, str):
        try:
            overrides = json.loads(overrides)
        except ValueError:
            return False
    if not isinstance(overrides, Mapping):
        return False
    if any(overrides.get(key) for key in QUANTIZING_CONFIG_KEYS):
        return True
    return any(_has_quantization_config(value) for value in overrides.values())


def require_unquantized(engine_name: str, model: nn.Module, method: str | None = None) -> None:
    """Raise if the engine has settled on a quantization `method`, or if `model` has a quantized parameter.

    Buffers need no check, because the reshard of a weight update writes only into parameters.
    """
    remedy = "Remove the engine argument or environment variable that turns quantization on."
    if method and method != NO_QUANTIZATION:
        raise UserError(f"{engine_name} has quantized its weights with {method}. {WHY_REFUSED} {remedy}")
    for name, dtype in quantized_parameters(model).items():
        raise UserError(f"{engine_name} stores {name} as {dtype}. {WHY_REFUSED} {remedy}")
