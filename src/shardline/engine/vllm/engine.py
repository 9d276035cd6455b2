"""vLLM as an `Engine`: its arguments and its environment."""

import os
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from shardline.config.resources import Resources
from shardline.config.schema import Config
from shardline.engine.serving.engine import (
    CACHE_MARGIN,
    ServingEngine,
    cpu_cache_tokens,
    longest_sampled,
    refuse_own_keys,
)
from shardline.engine.serving.model_folder import ModelFolder
from shardline.engine.vllm.core import Core
from shardline.parallel.mesh import Mesh
from shardline.runtime.device import capacity, local_ranks

CPU_BLOCK = 16  # tokens
OWN_KEYS = {
    "model": "model.path",
    "dtype": "model.dtype",
    "tensor_parallel_size": "rollout.tensor_parallel",
    "enable_expert_parallel": "rollout.expert_parallel",
    "data_parallel_size": "rollout.tensor_parallel, which sets the number of engines,",
    "pipeline_parallel_size": "rollout.tensor_parallel",
    "distributed_executor_backend": "torchrun's ranks",
    "enable_sleep_mode": "rollout.release",
    "logprobs_mode": "algorithm.sampling_mask",
    "speculative_config": "rollout.engine=torch, which drafts,",
}


class VllmEngine(ServingEngine):
    name, advice, primes = "vLLM", "Choose another rollout.engine", False

    def __init__(
        self, config: Config, mesh: Mesh, tokenizer: PreTrainedTokenizerBase, resources: Resources
    ) -> None:
        refuse_own_keys("rollout.vllm", config.rollout.vllm, OWN_KEYS)
        super().__init__(config, mesh, tokenizer)
        # vLLM sizes its tables by this, and its cache must hold one such sequence.
        self.context = min(self.context, longest_sampled(config) + CACHE_MARGIN)
        self.folder = ModelFolder(
            self.text.config_json() | {"head_dtype": "float32"}
        )  # as the trainer's logits
        arguments = {"model": str(self.folder.path), "max_model_len": self.context}
        arguments |= engine_arguments(
            config, mesh, resources.engine_fraction, min(mesh.all_gather_object(self.free_before))
        )
        os.environ.update(environment(mesh.device, self.ranks))
        self.start(core := Core(arguments, mesh, self.bucket_bytes))
        self.context = core.context


def engine_arguments(config: Config, mesh: Mesh, fraction: float, free: int) -> dict[str, Any]:
    rollout, device = config.rollout, mesh.device
    arguments: dict[str, Any] = {
        "load_format": "dummy",  # the weights come from the actor
        "dtype": str(mesh.kind.compute_dtype(config.model.dtype)).removeprefix("torch."),
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": rollout.tensor_parallel,
        "enable_expert_parallel": rollout.expert_parallel > 1,
        "max_num_seqs": rollout.max_sequences,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "seed": 0,
    }
    if device.type == "cuda":
        # vLLM's fraction is of the whole device, and all of it must be free when it starts.
        share = min(fraction * capacity(device), 0.95 * free) / torch.cuda.mem_get_info(device)[1]
        arguments |= {
            "gpu_memory_utilization": share,
            "enable_extensible_kv_cache": False,  # it would grow into the trainer's memory
            "enable_sleep_mode": rollout.release,
        }
    else:
        arguments |= {
            "enforce_eager": True,
            "async_scheduling": False,
            "block_size": CPU_BLOCK,
            "num_gpu_blocks_override": cpu_cache_tokens(config) // CPU_BLOCK,
        }
    return arguments | rollout.vllm


def environment(device: torch.device, ranks: int) -> dict[str, str]:
    """vLLM reads some of these as it is imported."""
    needed = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_RELOAD_MODE": "direct"}
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    if device.type == "cpu":
        needed["PLAIN_CPU_VLLM"] = "1"
    if local_ranks() % ranks == 0:
        defaults["VLLM_HOST_IP"] = "127.0.0.1"  # unset, vLLM looks for a route to a public address
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | needed
