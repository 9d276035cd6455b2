"""The vLLM engine: the arguments and environment variables with which vLLM is started."""

import os
from typing import Any

import torch

from shardline.engine.serving.engine import ServingEngine
from shardline.engine.serving.model_folder import ModelFolder
from shardline.engine.serving.settings import KV_CACHE_MARGIN, EngineSettings, refuse_managed_arguments
from shardline.engine.vllm.backend import VllmBackend
from shardline.engine.vllm.images import vision_arguments
from shardline.runtime.device import capacity, local_world_size

CPU_BLOCK_SIZE = 16  # tokens in a block of the KV cache
# The arguments that `rollout.vllm` may not set. Each value completes the message "use ... instead".
MANAGED_ARGUMENTS = {
    "model": "model.path",
    "dtype": "model.dtype",
    "tensor_parallel_size": "rollout.tensor_parallel",
    "enable_expert_parallel": "rollout.expert_parallel",
    "data_parallel_size": "rollout.tensor_parallel, which sets the number of engines,",
    "pipeline_parallel_size": "rollout.tensor_parallel",
    "distributed_executor_backend": "torchrun's ranks",
    "enable_sleep_mode": "rollout.release",
    "logprobs_mode": "algorithm.sampling_mask",
}


class VllmEngine(ServingEngine):
    """Generates with vLLM. Each group of `rollout.tensor_parallel` neighbouring ranks is one engine."""

    name = "vLLM"
    sleep_advice = "Choose another rollout.engine"
    prefill_shared_prompts = False

    def _create_model_folder(self) -> ModelFolder:
        # The logits are computed in float32, as the trainer's are.
        config_json = self.served_model.config_json({"head_dtype": "float32"})
        return ModelFolder(config_json, self.vision.processor if self.vision else None)

    def _start_backend(self, free_bytes: int) -> VllmBackend:
        settings = self.settings
        refuse_managed_arguments("rollout.vllm", settings.rollout.vllm, MANAGED_ARGUMENTS)
        arguments = {
            "model": str(self.model_folder.path),
            # vLLM sizes its tables by this, and its KV cache must hold one sequence of this length.
            "max_model_len": min(self.max_model_len, settings.max_sequence_length + KV_CACHE_MARGIN),
            **engine_arguments(settings, self.mesh.device, free_bytes),
        }
        if self.vision:
            arguments |= vision_arguments()
        os.environ.update(environment(self.mesh.device, self.ranks))
        backend = VllmBackend(arguments, self.mesh, settings.bucket_bytes, with_images=bool(self.vision))
        self.max_model_len = backend.config.model_config.max_model_len
        return backend


def engine_arguments(settings: EngineSettings, device: torch.device, free_bytes: int) -> dict[str, Any]:
    """Return the arguments for vLLM's `EngineArgs`. Those in `rollout.vllm` take precedence."""
    rollout = settings.rollout
    arguments: dict[str, Any] = {
        "load_format": "dummy",  # the weights come from the actor
        "dtype": settings.dtype,
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": rollout.tensor_parallel,
        "enable_expert_parallel": rollout.expert_parallel > 1,
        "max_num_seqs": rollout.max_sequences,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # ignores the model's own sampling defaults
        "logprobs_mode": "processed_logprobs",  # from the logits that `patch_sampler` returns
        "seed": 0,
    }
    if device.type == "cuda":
        # vLLM's fraction is of the whole device, and that much memory must be free when it starts.
        budget_bytes = min(settings.memory_fraction * capacity(device), 0.95 * free_bytes)
        _, total_bytes = torch.cuda.mem_get_info(device)
        arguments |= {
            "gpu_memory_utilization": budget_bytes / total_bytes,
            "enable_extensible_kv_cache": False,  # it would grow into the trainer's memory
            "enable_sleep_mode": rollout.release,
        }
    else:
        arguments |= {
            "enforce_eager": True,
            "async_scheduling": False,
            "block_size": CPU_BLOCK_SIZE,
            "num_gpu_blocks_override": settings.cpu_kv_cache_tokens // CPU_BLOCK_SIZE,
        }
    return arguments | rollout.vllm


def environment(device: torch.device, tensor_parallel: int) -> dict[str, str]:
    """Return the environment variables for vLLM. They must be set before vLLM is imported."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    engine_is_on_one_node = local_world_size() % tensor_parallel == 0
    if engine_is_on_one_node:
        defaults["VLLM_HOST_IP"] = "127.0.0.1"  # otherwise vLLM looks for a route to a public address
    variables = {name: os.environ.get(name, default) for name, default in defaults.items()}

    # The user cannot override these.
    variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    variables["VLLM_RELOAD_MODE"] = "direct"  # lets a weight update write straight into the parameters
    if device.type == "cpu":
        variables["PLAIN_CPU_VLLM"] = "1"  # turns on the plugin in tools/vllm-cpu
    return variables
