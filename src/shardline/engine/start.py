"""Chooses the engine that a run samples with, and starts it."""

import logging
import os
from dataclasses import replace
from importlib.util import find_spec

import torch
from transformers import PreTrainedTokenizerBase

from shardline.config.checks import TORCH_ENGINE_NEEDS_ONE_RANK
from shardline.config.engines import NAMES, why_missing, why_vllm_cannot_run
from shardline.config.resources import Resources
from shardline.config.schema import Config, RolloutConfig
from shardline.data.image_store import ImageStore
from shardline.engine.builtin.engine import TorchEngine
from shardline.engine.builtin.quantized_kernels import require_kernels
from shardline.engine.images import EngineVision
from shardline.engine.interface import Engine
from shardline.engine.serving.image_text_model import why_no_images
from shardline.engine.serving.quantization import refuse_quantization_arguments
from shardline.engine.serving.settings import EngineSettings
from shardline.engine.serving.speculative import refuse_speculative_arguments
from shardline.engine.serving.text_model import supports_model
from shardline.engine.sglang.engine import SglangEngine
from shardline.engine.sglang.in_process import InProcessBackend
from shardline.engine.vllm.engine import VllmEngine
from shardline.errors import UserError
from shardline.model.probe.images import probe_with_images
from shardline.model.vision.vision import Vision
from shardline.parallel.mesh import Mesh
from shardline.weights.building import model_config

log = logging.getLogger(__name__)

# SGLang's attention backends that support float32 on a GPU.
SGLANG_FLOAT32_BACKENDS = ("triton", "torch_native", "flex_attention")
# SGLang loads the unquantized experts of these model types as one tensor, without picking out a rank's share.
SGLANG_TYPES_WITHOUT_EXPERT_PARALLEL = ("gpt_oss",)


def prepare_environment(rollout: RolloutConfig) -> None:
    """Set the environment variables that SGLang's launcher would set, unless the user has set them.

    NCCL and torch read them only once, so this must be called before the first process group is created.
    """
    may_use_sglang_in_process = rollout.engine in ("sglang", "auto") and rollout.sglang_process == "same"
    if not (may_use_sglang_in_process and find_spec("sglang")):
        return
    symmetric_memory = bool(rollout.sglang.get("enable_symm_mem"))
    nvls = symmetric_memory or bool(rollout.sglang.get("enable_nccl_nvls"))
    defaults = {
        "NCCL_CUMEM_ENABLE": int(symmetric_memory),
        "NCCL_NVLS_ENABLE": int(nvls),
        "TORCH_DIST_USE_NCCL2": 0,
        "CUDA_DEVICE_MAX_CONNECTIONS": 8,
        "TRTLLM_ENABLE_PDL": 1,
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))


def with_chosen_engine(
    config: Config, mesh: Mesh, previous_engine: str | None = None, images: ImageStore | None = None
) -> Config:
    """Return `config` with `rollout.engine=auto` resolved, and check the chosen engine's arguments.

    `previous_engine` is the engine that a resumed run has used. The run keeps that engine if it can.
    `images` is None in a text-only run.
    """
    rollout = config.rollout
    if rollout.quantization:
        require_kernels(rollout.quantization, mesh.device)
    if rollout.engine == "auto":
        engine = _choose_engine(config, mesh, previous_engine, images)
        rollout = replace(rollout, engine=engine)  # type: ignore[arg-type]
        config = replace(config, rollout=rollout)
    if rollout.engine == "sglang":
        refuse_quantization_arguments("sglang", rollout.sglang)
        refuse_speculative_arguments("sglang", rollout.sglang)
    elif rollout.engine == "vllm":
        refuse_quantization_arguments("vllm", rollout.vllm)
        refuse_speculative_arguments("vllm", rollout.vllm)
    return config


def start_engine(
    config: Config,
    mesh: Mesh,
    tokenizer: PreTrainedTokenizerBase,
    resources: Resources,
    vision: Vision | None = None,
) -> Engine:
    """Start the engine. This is a collective. The engine has no weights until its first `update_weights`."""
    if config.model.uses_vision and vision is None:
        raise ValueError("In a run with images, start_engine needs the rank's Vision.")
    images = vision.store if vision else None
    config = with_chosen_engine(config, mesh, images=images)
    engine = config.rollout.engine
    reason = _why_unusable(engine, config, mesh.device, images)
    if reason:
        raise UserError(f"rollout.engine={engine} cannot run: {reason}. Or set rollout.engine=torch.")
    if engine != "torch":
        engine_class = SglangEngine if engine == "sglang" else VllmEngine
        engine_vision = EngineVision(vision, config, mesh) if vision else None
        return engine_class(engine_settings(config, mesh, resources), mesh, tokenizer, engine_vision)
    if config.rollout.tensor_parallel > 1:
        raise UserError(TORCH_ENGINE_NEEDS_ONE_RANK)
    return TorchEngine(config, mesh, tokenizer, resources, vision)


def engine_settings(config: Config, mesh: Mesh, resources: Resources) -> EngineSettings:
    """Collect what SGLang and vLLM need to know about the run."""
    max_response_length = max(config.rollout.longest_response, config.response_tokens)
    return EngineSettings(
        model_path=config.model.path,
        dtype=str(mesh.device_kind.compute_dtype(config.model.dtype)).removeprefix("torch."),
        rollout=config.rollout,
        max_sequence_length=config.data.max_prompt_tokens + max_response_length,
        memory_fraction=resources.engine_fraction,
        return_routed_experts=config.algorithm.routing_replay,
    )


def _choose_engine(config: Config, mesh: Mesh, previous_engine: str | None, images: ImageStore | None) -> str:
    """Return the first engine that can run, and warn if the choice may surprise the user."""
    on_gpu = mesh.device.type == "cuda"
    candidates = [*NAMES, "torch"] if on_gpu else ["torch"]
    if previous_engine == "auto":
        # A checkpoint that does not name its engine comes from a release that had no vLLM.
        candidates = [name for name in candidates if name != "vllm"]
        previous_engine = None
    if previous_engine:
        candidates = [previous_engine, *(name for name in candidates if name != previous_engine)]

    reasons = []
    for engine in candidates:  # this always ends with a break, since the torch engine can run anywhere
        reason = _why_unusable(engine, config, mesh.device, images)
        if reason is None:
            break
        reasons.append(reason)

    if reasons and mesh.is_rank0:
        explanation = ", and ".join(reasons)
        if previous_engine:
            log.warning(
                f"The run goes on with the {engine} engine, which draws other samples: {explanation}."
            )
        elif engine == "torch":
            log.warning(f"The run uses the slower torch engine: {explanation}.")
    return engine


def _why_unusable(engine: str, config: Config, device: torch.device, images: ImageStore | None) -> str | None:
    """Return why `engine` cannot sample for this run, or None if it can."""
    if engine == "torch":
        return None
    if config.rollout.quantization:
        return f"{NAMES[engine]} does not support rollout.quantization"
    on_gpu = device.type == "cuda"
    reason = why_missing(engine, on_gpu)
    if reason:
        return reason
    reason = why_vllm_cannot_run(config) if engine == "vllm" else _why_sglang_cannot_run(config)
    if reason:
        return reason
    if images is not None:
        reason = _why_no_images(engine, config, images)
        if reason:
            return reason
    elif not supports_model(engine, config.model.path):
        return f"{NAMES[engine]} has no text model like {config.model.path}"
    if on_gpu and config.model.dtype == "float32":
        return _why_no_float32(engine, config.model.path, config.rollout)
    return None


def _why_no_images(engine: str, config: Config, images: ImageStore) -> str | None:
    if engine == "sglang" and config.rollout.sglang_process == "child":
        return "SGLang takes images only with rollout.sglang_process=same"
    path = config.model.path
    reason = why_no_images(engine, path)
    if reason is None and not probe_with_images(model_config(path), images.processor).supports_packing:
        return f"{NAMES[engine]} needs image features, and the vision tower of {path} cannot run on its own"
    return reason


def _why_sglang_cannot_run(config: Config) -> str | None:
    rollout = config.rollout
    if rollout.expert_parallel > 1:
        model_type = model_config(config.model.path).get_text_config().model_type
        if model_type in SGLANG_TYPES_WITHOUT_EXPERT_PARALLEL:
            return (
                f"SGLang cannot load the unquantized experts of {model_type} with "
                f"rollout.expert_parallel={rollout.expert_parallel} (set it to 1, or use vLLM)"
            )
    if rollout.sglang_process == "same" and InProcessBackend.has_started:
        return (
            "SGLang can start only once in a process, and an earlier run has started it "
            "(restart Python, or set rollout.sglang_process=child)"
        )
    return None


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
