"""The SGLang engine: the arguments and environment with which SGLang is started, and its limits."""

import os
import sys
from typing import Any

import torch
from transformers import PreTrainedConfig

from shardline.engine.serving.engine import ServingEngine
from shardline.engine.serving.model_folder import ModelFolder
from shardline.engine.serving.settings import (
    KV_CACHE_ADVICE,
    KV_CACHE_MARGIN,
    EngineSettings,
    refuse_managed_arguments,
)
from shardline.engine.sglang.in_child import ChildProcessBackend
from shardline.engine.sglang.in_process import InProcessBackend
from shardline.errors import UserError
from shardline.runtime.device import capacity, local_world_size

# SGLang's implementations of these model types attend to the whole sequence, whatever the config says.
MODEL_TYPES_WITHOUT_SLIDING_WINDOW = ("mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
# The arguments that `rollout.sglang` may not set. Each value completes the message "use ... instead".
MANAGED_ARGUMENTS = {
    "model_path": "model.path",
    "dtype": "model.dtype",
    "tp_size": "rollout.tensor_parallel",
    "ep_size": "rollout.expert_parallel",
    "dp_size": "rollout.tensor_parallel, which sets the number of engines,",
    "pp_size": "rollout.tensor_parallel",
}


class SglangEngine(ServingEngine):
    """Generates with SGLang. Each group of `rollout.tensor_parallel` neighbouring ranks is one engine."""

    name = "SGLang"
    sleep_advice = "Set rollout.sglang_process=child"
    prefill_shared_prompts = True

    def _create_model_folder(self) -> ModelFolder:
        config_json = self.served_model.config_json(_legacy_config_entries(self.text_config))
        if "vision_config" in config_json:
            # transformers omits this for a model without DeepStack, and SGLang would assume three levels.
            config_json["vision_config"].setdefault("deepstack_visual_indexes", [])
        # SGLang reports tokens only now and then, or in a child process only at the end. With a tokenizer
        # it finds the stop strings itself, and wastes no steps after them.
        if not self.settings.rollout.stop:
            return ModelFolder(config_json)
        # For an image-text model, SGLang takes the tokenizer from the processor.
        return ModelFolder(config_json, self.vision.processor if self.vision else self.tokenizer)

    def _start_backend(self, free_bytes: int) -> InProcessBackend | ChildProcessBackend:
        settings = self.settings
        refuse_managed_arguments("rollout.sglang", settings.rollout.sglang, MANAGED_ARGUMENTS)
        _check_sliding_window(self.text_config, settings.max_sequence_length)
        arguments = server_arguments(settings, self.mesh.device, free_bytes)
        arguments["model_path"] = str(self.model_folder.path)
        self.max_model_len = arguments.get("context_length") or self.max_model_len
        if "linear_attention" in (getattr(self.text_config, "layer_types", None) or ()):
            self._configure_linear_attention(arguments)

        os.environ.pop("SGLANG_RETURN_ORIGINAL_LOGPROB", None)  # it would leave out the temperature
        if self.mesh.device.type == "cpu":
            os.environ.update(cpu_environment())

        backend: InProcessBackend | ChildProcessBackend
        if settings.rollout.sglang_process == "child":
            # This backend cannot add requests to a running batch, so it takes all of them at once.
            self.max_active_requests = sys.maxsize
            self.sleep_advice = "Reinstall torch-memory-saver"
            backend = ChildProcessBackend(arguments, self.mesh, settings.bucket_bytes)
        else:
            backend = InProcessBackend(
                arguments, self.mesh, settings.bucket_bytes, with_images=bool(self.vision)
            )

        # SGLang would wait for ever to admit a request that barely fits into its KV cache.
        longest_sequence = min(settings.max_sequence_length, self.max_model_len)
        if backend.kv_cache_tokens < longest_sequence + KV_CACHE_MARGIN:
            backend.close()
            raise UserError(
                f"SGLang's KV cache ({backend.kv_cache_tokens} tokens) is too small for a sequence of "
                f"{longest_sequence} tokens. {KV_CACHE_ADVICE}, or rollout.sglang.max_total_tokens."
            )
        return backend

    def _configure_linear_attention(self, arguments: dict[str, Any]) -> None:
        # By default, SGLang rounds the states of the convolutions to bfloat16.
        os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", self.settings.dtype)
        if self.mesh.device.type == "cpu":
            # Without a limit, the recurrent states would take most of the host's memory. SGLang reserves
            # three states for each running request.
            arguments.setdefault("max_mamba_cache_size", 4 * self.settings.rollout.max_sequences)
            arguments.setdefault("mamba_radix_cache_strategy", "no_buffer")


def server_arguments(settings: EngineSettings, device: torch.device, free_bytes: int) -> dict[str, Any]:
    """Return the arguments for SGLang's `ServerArgs`. Those in `rollout.sglang` take precedence."""
    rollout = settings.rollout
    arguments = {
        "load_format": "dummy",  # the weights come from the actor
        "dtype": settings.dtype,
        "device": device.type,
        "tp_size": rollout.tensor_parallel,
        "ep_size": rollout.expert_parallel,
        "max_running_requests": rollout.max_sequences,
        "skip_tokenizer_init": not rollout.stop,
        "enable_fp32_lm_head": True,  # as in the trainer: rounded logits would skew every importance ratio
        "random_seed": 0,
        "host": "127.0.0.1",
        "log_level": "error",
    }
    if settings.return_routed_experts:
        arguments["enable_return_routed_experts"] = True
    if device.type == "cuda":
        # Our fraction is of the whole device. SGLang's is of the memory that is free when it starts.
        budget_bytes = settings.memory_fraction * capacity(device)
        arguments["mem_fraction_static"] = min(0.95, budget_bytes / free_bytes)
        arguments["enable_memory_saver"] = rollout.release
    else:
        arguments["max_total_tokens"] = settings.cpu_kv_cache_tokens
        arguments["attention_backend"] = "torch_native"
        arguments["disable_overlap_schedule"] = True
    return arguments | rollout.sglang


def cpu_environment() -> dict[str, str]:
    """Return the environment variables with which SGLang runs on a CPU."""
    return {
        "SGLANG_PLATFORM": "plain_cpu",  # the plugin in tools/sglang-cpu
        # SGLang requires one entry for each rank of the node, but the plugin pins no threads.
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join(["0"] * local_world_size()),
        "SGLANG_HOST_IP": "127.0.0.1",  # otherwise SGLang may look for a route to a public address
    }


def _legacy_config_entries(model_config: PreTrainedConfig) -> dict[str, Any]:
    """Return the config entries that transformers no longer writes but some SGLang models still read.

    Without these entries, those models would silently use default values.
    """
    config = model_config.to_dict()
    entries: dict[str, Any] = {}
    rope = config.get("rope_parameters") or {}
    if model_config.model_type == "olmo3":
        # This config is read by transformers' class, and then by one of SGLang's that has a single RoPE.
        rope = rope.get("full_attention", rope)
        entries["rope_parameters"] = None
        entries["rope_scaling"] = rope
    if "rope_theta" in rope:
        entries["rope_theta"] = rope["rope_theta"]
    if "partial_rotary_factor" in rope and "partial_rotary_factor" in config:
        # Where the two differ, transformers uses the inner one, and SGLang the outer one.
        entries["partial_rotary_factor"] = rope["partial_rotary_factor"]

    layer_types = config.get("layer_types") or []
    if "linear_attention" in layer_types and "full_attention" in layer_types:
        entries["full_attention_interval"] = layer_types.index("full_attention") + 1
    return entries


def _check_sliding_window(model_config: PreTrainedConfig, max_sequence_length: int) -> None:
    if model_config.model_type not in MODEL_TYPES_WITHOUT_SLIDING_WINDOW:
        return
    window = getattr(model_config, "sliding_window", None)
    if window and window < max_sequence_length:
        raise UserError(
            f"SGLang ignores this model's sliding window of {window} tokens, and sequences may reach "
            f"{max_sequence_length} tokens. Lower data.max_prompt_tokens or rollout.max_new_tokens, "
            "or set rollout.engine=torch."
        )
