"""Adapts SGLang or vLLM to the `Engine` interface.

The engine and the trainer take turns in the device's memory. The engine's weights and its KV cache wake up
separately, so that the KV cache never has to fit beside the actor:

    update_weights   allocates the weights and fills them; the actor can then be offloaded
    run              allocates the KV cache and generates
    sleep            frees both
"""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from enum import Enum
from typing import Protocol

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from shardline.config.schema import RolloutConfig
from shardline.engine.images import EngineVision
from shardline.engine.interface import RequestSource
from shardline.engine.requests import RequestTracker
from shardline.engine.serving.dispatch import Dispatcher
from shardline.engine.serving.image_text_model import ImageTextModel
from shardline.engine.serving.job_images import JobImages
from shardline.engine.serving.model_folder import ModelFolder
from shardline.engine.serving.settings import EngineSettings
from shardline.engine.serving.text_model import TextModel
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard
from shardline.runtime.device import empty_cache

UNLIMITED_LENGTH = 1 << 30  # for a model whose config gives no number of positions
NUM_EXPERTS_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
# Sleeping counts as working if it frees this much, or a quarter of what the engine took.
MIN_FREED_BYTES = 2**28


class MemoryTag(Enum):
    """A part of an engine's memory that wakes up separately. The values are vLLM's tags."""

    WEIGHTS = "weights"
    KV_CACHE = "kv_cache"


class Backend(Protocol):
    """The calls into one library. All ranks of an engine make each call together."""

    def generate(self, dispatcher: Dispatcher) -> None:
        """Run jobs until none is left and `dispatcher` has no new ones."""

    def load_weights(self, shards: list[Shard]) -> int:
        """Overwrite all weights and return the bytes received. This is a collective of the whole run."""

    def reset_prefix_cache(self) -> None:
        """Discard the cached keys, values and image features, which were computed with older weights."""

    def sleep(self) -> None:
        """Free the weights and the KV cache. This also empties the prefix cache."""

    def wake_up(self, tag: MemoryTag) -> None:
        """Allocate one part of the memory again. Its contents are undefined."""

    def close(self) -> None:
        """End any processes that the backend has started."""


class ServingEngine(ABC):
    """The base class of the SGLang and vLLM engines. Constructing one is a collective of the whole run."""

    name: str  # the library's name, for messages
    sleep_advice: str  # what the user can do if sleeping frees no memory
    prefill_shared_prompts: bool  # whether the library shares a prompt only once it is in the prefix cache

    def __init__(
        self,
        settings: EngineSettings,
        mesh: Mesh,
        tokenizer: PreTrainedTokenizerBase,
        vision: EngineVision | None = None,
    ) -> None:
        self.settings = settings
        self.mesh = mesh
        self.tokenizer = tokenizer
        self.ranks = settings.rollout.tensor_parallel
        self.vision = vision
        self.served_model: TextModel | ImageTextModel
        if vision:
            self.served_model = ImageTextModel(settings.model_path)
        else:
            self.served_model = TextModel(settings.model_path, self.name)
        self.text_config = self.served_model.config
        _check_tensor_parallel(self.text_config, self.ranks, mesh.size)
        _check_expert_parallel(self.text_config, settings.rollout)

        # `_start_backend` may change these two limits.
        self.max_model_len: int = getattr(self.text_config, "max_position_embeddings", UNLIMITED_LENGTH)
        self.max_active_requests = settings.rollout.max_sequences
        self._sleeping_tags: set[MemoryTag] = set()
        self._has_weights = False

        with ExitStack() as on_failure:
            self.model_folder = self._create_model_folder()
            on_failure.callback(self.model_folder.close)
            free_before_start = _free_memory(mesh.device)
            self.backend = self._start_backend(min(mesh.all_gather_object(free_before_start)))
            on_failure.callback(self.backend.close)
            self._first_sleep(free_before_start)
            on_failure.pop_all()

    @abstractmethod
    def _create_model_folder(self) -> ModelFolder:
        """Write the model's config in the form that the library reads correctly."""

    @abstractmethod
    def _start_backend(self, free_bytes: int) -> Backend:
        """Start the library with random weights. `free_bytes` is the least free GPU memory of any rank."""

    def update_weights(self, shards: list[Shard]) -> int:
        """Wake the weights and overwrite them with the actor's shards. Return the bytes received."""
        self._wake_up(MemoryTag.WEIGHTS)
        received_bytes = self.backend.load_weights(self.served_model.to_checkpoint_format(shards))
        if self.vision:
            received_bytes += self.vision.update_weights(shards)
        if MemoryTag.KV_CACHE not in self._sleeping_tags:  # otherwise sleeping has emptied the cache
            self.backend.reset_prefix_cache()
        self._has_weights = True
        return received_bytes

    def run(self, feed: RequestSource) -> None:
        """Generate responses until `feed` has no more requests."""
        if not self._has_weights:
            raise RuntimeError("The engine has no weights. Call update_weights before it generates.")
        self._wake_up(MemoryTag.KV_CACHE)
        tracker = RequestTracker(feed, self.max_active_requests, self.max_model_len, self.tokenizer)
        images = JobImages(self.vision, self.text_config.vocab_size) if self.vision else None
        self.backend.generate(Dispatcher(tracker, self.name, self.prefill_shared_prompts, images))

    def sleep(self) -> None:
        """Free the weights and the KV cache, unless `rollout.release` is off."""
        if self.settings.rollout.release:
            self.backend.sleep()
            if self.vision:
                self.vision.sleep()
            self._sleeping_tags = set(MemoryTag)
            self._has_weights = False

    def close(self) -> None:
        self.backend.close()
        self.model_folder.close()

    def _wake_up(self, tag: MemoryTag) -> None:
        if tag in self._sleeping_tags:
            empty_cache(self.mesh.device)  # the engine cannot use memory that torch caches for the trainer
            self.backend.wake_up(tag)
            self._sleeping_tags.remove(tag)

    def _first_sleep(self, free_before_start: int) -> None:
        """Put the new engine to sleep, and check on a GPU that this really frees memory."""
        device = self.mesh.device
        free_while_awake = _free_memory(device)
        self.sleep()
        if self.settings.rollout.release and device.type == "cuda":
            taken_bytes = free_before_start - free_while_awake
            freed_bytes = _free_memory(device) - free_while_awake
            check_memory_freed(self.name, taken_bytes, freed_bytes, self.sleep_advice)


def check_memory_freed(engine_name: str, taken_bytes: int, freed_bytes: int, advice: str) -> None:
    """Raise if sleeping freed next to nothing. A library reports success even if its allocator is unused."""
    if freed_bytes < min(taken_bytes // 4, MIN_FREED_BYTES):
        raise UserError(
            f"{engine_name} took {taken_bytes / 1e9:.1f} GB of the GPU, but freed only "
            f"{freed_bytes / 1e9:.1f} GB when it went to sleep. "
            f"{advice}, or keep the engine in memory with rollout.release=false."
        )


def _free_memory(device: torch.device) -> int:
    """Return the free bytes of a GPU after emptying torch's cache, or 0 for a CPU."""
    empty_cache(device)
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def _check_tensor_parallel(model_config: PreTrainedConfig, tensor_parallel: int, world_size: int) -> None:
    num_heads = model_config.num_attention_heads
    num_kv_heads = model_config.to_dict().get("num_key_value_heads") or num_heads

    def fits(size: int) -> bool:
        kv_heads_split_or_replicate = num_kv_heads % size == 0 or size % num_kv_heads == 0
        return world_size % size == 0 and num_heads % size == 0 and kv_heads_split_or_replicate

    if not fits(tensor_parallel):
        valid_sizes = [str(size) for size in range(1, num_heads + 1) if fits(size)]
        raise UserError(
            f"rollout.tensor_parallel={tensor_parallel} does not fit {world_size} ranks and a model with "
            f"{num_heads} heads and {num_kv_heads} KV heads. These sizes do: {', '.join(valid_sizes)}."
        )


def _check_expert_parallel(model_config: PreTrainedConfig, rollout: RolloutConfig) -> None:
    num_experts = max(getattr(model_config, key, None) or 1 for key in NUM_EXPERTS_KEYS)
    if num_experts % rollout.expert_parallel != 0:
        raise UserError(
            f"rollout.expert_parallel={rollout.expert_parallel} must divide the number of experts in a "
            f"layer ({num_experts})."
        )
