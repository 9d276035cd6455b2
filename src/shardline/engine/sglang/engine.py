"""SGLang as an `Engine`: its arguments, its environment and what it cannot do."""

import os
import sys
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from shardline.config.resources import Resources
from shardline.config.schema import Config
from shardline.engine.serving.dispatch import MORE_CACHE
from shardline.engine.serving.engine import (
    CACHE_MARGIN,
    ServingEngine,
    cpu_cache_tokens,
    longest_sampled,
    refuse_own_keys,
)
from shardline.engine.serving.model_folder import ModelFolder
from shardline.engine.sglang.in_child import InChild
from shardline.engine.sglang.in_process import InProcess
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.runtime.device import capacity, local_ranks

WINDOW_IGNORED = ("mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")  # by SGLang's version of the model
OWN_KEYS = {
    "model_path": "model.path",
    "dtype": "model.dtype",
    "tp_size": "rollout.tensor_parallel",
    "ep_size": "rollout.expert_parallel",
    "dp_size": "rollout.tensor_parallel, which sets the number of engines,",
    "pp_size": "rollout.tensor_parallel",
}


class SglangEngine(ServingEngine):
    name, advice, primes = "SGLang", "Set rollout.sglang_process=child", True

    def __init__(
        self, config: Config, mesh: Mesh, tokenizer: PreTrainedTokenizerBase, resources: Resources
    ) -> None:
        rollout = config.rollout
        refuse_own_keys("rollout.sglang", rollout.sglang, OWN_KEYS)
        super().__init__(config, mesh, tokenizer)
        _check_window(config, model := self.text.config)
        self.folder = ModelFolder(
            self.text.config_json() | _older_keys(model), tokenizer if rollout.stop else None
        )
        free = min(mesh.all_gather_object(self.free_before))
        arguments = server_arguments(config, mesh, resources.engine_fraction, free)
        arguments["model_path"] = str(self.folder.path)
        if "linear_attention" in (getattr(model, "layer_types", None) or ()):
            # SGLang would round the convolutions' states to bfloat16, and on a CPU take most of the memory.
            os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", arguments["dtype"])
            sizes = {
                "max_mamba_cache_size": 4 * rollout.max_sequences,
                "mamba_radix_cache_strategy": "no_buffer",
            }
            arguments = (sizes if mesh.device.type == "cpu" else {}) | arguments
        self.context = arguments.get("context_length") or self.context
        os.environ.pop("SGLANG_RETURN_ORIGINAL_LOGPROB", None)  # would leave out the temperature
        if mesh.device.type == "cpu":
            os.environ.update(cpu_environment())
        if rollout.sglang_process == "child":  # it takes its requests a batch at a time, so it gets them all
            self.slots, self.advice = sys.maxsize, "Reinstall torch-memory-saver"
        kind = InProcess if rollout.sglang_process == "same" else InChild
        backend: InProcess | InChild = kind(arguments, mesh, self.bucket_bytes)
        self.start(
            backend, lambda: _check_cache(backend.cache_tokens, min(longest_sampled(config), self.context))
        )


def server_arguments(config: Config, mesh: Mesh, fraction: float, free: int) -> dict[str, Any]:
    rollout, device = config.rollout, mesh.device
    arguments = {
        "load_format": "dummy",  # the weights come from the actor
        "dtype": str(mesh.kind.compute_dtype(config.model.dtype)).removeprefix("torch."),
        "device": device.type,
        "tp_size": rollout.tensor_parallel,
        "ep_size": rollout.expert_parallel,
        "max_running_requests": rollout.max_sequences,
        "skip_tokenizer_init": not rollout.stop,
        "enable_fp32_lm_head": True,  # as the trainer's logits: rounding them would skew every ratio
        "random_seed": 0,
        "host": "127.0.0.1",
        "log_level": "error",
    }
    if config.algorithm.routing_replay:
        arguments["enable_return_routed_experts"] = True
    if device.type == "cuda":
        # Our fraction is of the device. SGLang's is of what is free when it starts.
        arguments["mem_fraction_static"] = min(0.95, fraction * capacity(device) / free)
        arguments["enable_memory_saver"] = rollout.release
    else:
        arguments["max_total_tokens"] = cpu_cache_tokens(config)
        arguments |= {"attention_backend": "torch_native", "disable_overlap_schedule": True}
    return arguments | rollout.sglang


def cpu_environment() -> dict[str, str]:
    return {
        "SGLANG_PLATFORM": "plain_cpu",
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * local_ranks()),  # counted, but nothing is pinned
        "SGLANG_HOST_IP": "127.0.0.1",  # unset, SGLang may look for a route to a public address
    }


def _older_keys(model: PreTrainedConfig) -> dict[str, Any]:
    """Some of SGLang's models read these, and would else take defaults."""
    settings, keys = model.to_dict(), dict[str, Any]()
    rope, kinds = settings.get("rope_parameters") or {}, settings.get("layer_types") or []
    if model.model_type == "olmo3":  # read by transformers' class, then by one of SGLang's with a single RoPE
        rope = rope.get("full_attention", rope)
        keys |= {"rope_parameters": None, "rope_scaling": rope}
    if "rope_theta" in rope:
        keys["rope_theta"] = rope["rope_theta"]
    if "linear_attention" in kinds and "full_attention" in kinds:
        keys["full_attention_interval"] = kinds.index("full_attention") + 1
    return keys


def _check_cache(tokens: int, longest: int) -> None:
    """SGLang would wait for ever to admit a request that barely fits."""
    if tokens < longest + CACHE_MARGIN:
        raise UserError(
            f"SGLang's KV cache ({tokens} tokens) is too small for a sequence of {longest} tokens. "
            f"{MORE_CACHE}, or rollout.sglang.max_total_tokens."
        )


def _check_window(config: Config, model: PreTrainedConfig) -> None:
    window = getattr(model, "sliding_window", None)
    if model.model_type in WINDOW_IGNORED and window and window < longest_sampled(config):
        raise UserError(
            f"SGLang ignores this model's sliding window of {window} tokens, and sequences may reach "
            f"{longest_sampled(config)}. Lower data.max_prompt_tokens or rollout.max_new_tokens, "
            "or set rollout.engine=torch."
        )
