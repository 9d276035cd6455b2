"""Chooses the engine and starts it."""

import logging
import os
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from transformers import PreTrainedTokenizerBase

from shardline.config.checks import ONE_RANK
from shardline.config.engines import NAMES, beyond_vllm, why_missing
from shardline.config.resources import Resources
from shardline.config.schema import Config, RolloutConfig
from shardline.engine.builtin.engine import TorchEngine
from shardline.engine.interface import Engine
from shardline.engine.serving.quantization import refuse_quantization_arguments
from shardline.engine.serving.text_model import knows
from shardline.engine.sglang.engine import SglangEngine
from shardline.engine.vllm.engine import VllmEngine
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.weights.building import model_config

log = logging.getLogger(__name__)
SGLANG_FLOAT32_BACKENDS = ("triton", "torch_native", "flex_attention")
ENGINES: dict[str, Any] = {"sglang": SglangEngine, "vllm": VllmEngine, "torch": TorchEngine}


def with_chosen_engine(config: Config, mesh: Mesh, so_far: str | None = None) -> Config:
    """Resolves `rollout.engine: auto`. A resumed run keeps the engine that it has used `so_far`."""
    if config.rollout.engine == "auto":
        config = _resolve_auto(config, mesh, so_far)
    if config.rollout.engine in NAMES:
        refuse_quantization_arguments(config.rollout.engine, getattr(config.rollout, config.rollout.engine))
    return config


def _resolve_auto(config: Config, mesh: Mesh, so_far: str | None) -> Config:
    order = [*NAMES, "torch"] if mesh.device.type == "cuda" else ["torch"]
    if so_far == "auto":  # a checkpoint that does not name its engine is from a release without vLLM
        order, so_far = [name for name in order if name != "vllm"], None
    reasons: dict[str, str | None] = {}
    engine: Any
    for engine in [so_far, *order] if so_far else order:
        if not reasons.setdefault(engine, _obstacle(engine, config, mesh)):
            break
    why = ", and ".join(filter(None, reasons.values()))
    if mesh.is_rank0 and so_far and engine != so_far:
        log.warning(f"The run goes on with the {engine} engine, which draws other samples: {why}.")
    elif mesh.is_rank0 and engine == "torch" and why and mesh.device.type == "cuda":
        log.warning(f"The slower torch engine samples: {why}.")
    return replace(config, rollout=replace(config.rollout, engine=engine))


def _obstacle(engine: str, config: Config, mesh: Mesh) -> str | None:
    if engine == "torch":
        return None
    why = why_missing(engine, mesh.device.type == "cuda") or (
        beyond_vllm(config) if engine == "vllm" else None
    )
    if not (why or knows(engine, config.model.path)):
        return f"{NAMES[engine]} has no text model like {config.model.path}"
    if not why and mesh.device.type == "cuda" and config.model.dtype == "float32":
        return _why_no_float32(engine, config.model.path, config.rollout)
    return why


def _why_no_float32(engine: str, model_path: str, rollout: RolloutConfig) -> str | None:
    """Return why the engine's GPU kernels cannot run this model in float32, or None if they can."""
    if engine == "sglang":
        # SGLang picks its kernels whatever the dtype, so float32 is left to users who pick them themselves.
        default = rollout.sglang.get("attention_backend")
        prefill = rollout.sglang.get("prefill_attention_backend") or default
        decode = rollout.sglang.get("decode_attention_backend") or default
        if prefill in SGLANG_FLOAT32_BACKENDS and decode in SGLANG_FLOAT32_BACKENDS:
            return None
        return "SGLang's default GPU kernels do not support model.dtype=float32"

    # vLLM picks an attention backend that supports the dtype, but has none for these two kinds of layer.
    text_config = model_config(model_path).get_text_config()
    if getattr(text_config, "kv_lora_rank", None):
        return "vLLM's GPU kernels for latent attention do not support model.dtype=float32"
    if getattr(text_config, "linear_num_value_heads", None):
        return "vLLM's GPU kernels for Gated DeltaNet layers do not support model.dtype=float32"
    return None


def prepare_environment(rollout: RolloutConfig) -> None:
    """Sets what SGLang's launcher would set for a scheduler, unless the user has.

    NCCL and torch read these once, so this must come before the first process group.
    """
    if rollout.engine in ("torch", "vllm") or rollout.sglang_process != "same" or not find_spec("sglang"):
        return
    symmetric = bool(rollout.sglang.get("enable_symm_mem"))
    defaults = {
        "NCCL_CUMEM_ENABLE": int(symmetric),
        "NCCL_NVLS_ENABLE": int(symmetric or bool(rollout.sglang.get("enable_nccl_nvls"))),
        "TORCH_DIST_USE_NCCL2": 0,
        "CUDA_DEVICE_MAX_CONNECTIONS": 8,
        "TRTLLM_ENABLE_PDL": 1,
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))


def start_engine(
    config: Config, mesh: Mesh, tokenizer: PreTrainedTokenizerBase, resources: Resources
) -> Engine:
    """Collective. The engine has no weights until its first `update_weights`."""
    config = with_chosen_engine(config, mesh)
    engine = config.rollout.engine
    if why := _obstacle(engine, config, mesh):
        raise UserError(f"rollout.engine={engine} cannot run: {why}. Or set rollout.engine=torch.")
    if engine == "torch" and config.rollout.tensor_parallel > 1:
        raise UserError(ONE_RANK)
    return ENGINES[engine](config, mesh, tokenizer, resources)
