"""A serving library as an `Engine`: its turns in memory, and what it asks of a layout."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from transformers import PreTrainedTokenizerBase

from shardline.config.schema import Config
from shardline.engine.interface import RequestSource
from shardline.engine.requests import RequestTracker
from shardline.engine.serving.dispatch import Dispatch
from shardline.engine.serving.model_folder import ModelFolder
from shardline.engine.serving.text_model import TextModel
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard
from shardline.runtime.device import empty_cache

WEIGHTS, CACHE = "weights", "kv_cache"
CPU_CACHE_TOKENS = 16384  # left alone, the KV cache takes most of the host's memory
CACHE_MARGIN = 256  # tokens: two of the largest pages


class Backend(Protocol):
    def serve(self, dispatch: Dispatch) -> None:
        """Runs jobs until none is under way and `dispatch` gives no more."""

    def load(self, shards: list[Shard]) -> int:
        """Collective. Returns the bytes received."""

    def forget_prefixes(self) -> None: ...

    def release(self) -> None:
        """Frees the weights and the cache, whose prefixes go with it."""

    def resume(self, part: str) -> None:
        """Allocates `WEIGHTS` or `CACHE` again."""

    def close(self) -> None: ...


class ServingEngine:
    """A subclass checks its own settings, then calls `start`."""

    name: str
    folder: ModelFolder
    advice: str  # on a release that frees nothing
    primes: bool  # jobs that start together share a prompt only if it is in the cache beforehand

    def __init__(self, config: Config, mesh: Mesh, tokenizer: PreTrainedTokenizerBase) -> None:
        rollout = config.rollout
        self.mesh, self.tokenizer, self.ranks = mesh, tokenizer, rollout.tensor_parallel
        self.releases, self.released, self.loaded = rollout.release, set[str](), False
        self.slots, self.bucket_bytes = rollout.max_sequences, int(rollout.bucket_mb * 2**20)
        self.text = TextModel(config.model.path, self.name)
        _check_layout(config, self.text.config, mesh)
        self.context: int = getattr(self.text.config, "max_position_embeddings", 1 << 30)
        self.free_before = free_memory(mesh.device)

    def start(self, backend: Backend, check: Callable[[], None] = lambda: None) -> None:
        self.backend = backend
        try:
            check()
            free_awake = free_memory(self.mesh.device)
            self.sleep()
            if self.releases and self.mesh.device.type == "cuda":
                freed = free_memory(self.mesh.device) - free_awake
                check_release(self.name, self.free_before - free_awake, freed, self.advice)
        except BaseException:
            self.close()
            raise

    def update_weights(self, shards: list[Shard]) -> int:
        self._wake(WEIGHTS)
        received = self.backend.load(self.text.stored(shards))
        if CACHE not in self.released:
            self.backend.forget_prefixes()
        self.loaded = True
        return received

    def run(self, feed: RequestSource) -> None:
        if not self.loaded:
            raise RuntimeError("the engine has no weights: refresh it before it generates")
        self._wake(CACHE)
        drafts = RequestTracker(feed, self.slots, self.context, self.tokenizer)
        self.backend.serve(Dispatch(drafts, self.name, self.primes))

    def sleep(self) -> None:
        if self.releases:
            self.backend.release()
            self.released, self.loaded = {WEIGHTS, CACHE}, False

    def _wake(self, part: str) -> None:
        if part in self.released:
            empty_cache(self.mesh.device)  # the engine cannot use what torch keeps for the trainer
            self.backend.resume(part)
            self.released.remove(part)

    def close(self) -> None:
        self.backend.close()
        self.folder.close()


def check_release(engine: str, taken: int, freed: int, advice: str) -> None:
    """An engine reports success for a release of memory that its allocator never saw."""
    if freed < min(taken // 4, 2**28):
        raise UserError(
            f"{engine} took {taken / 1e9:.1f} GB of the GPU, but a release freed only {freed / 1e9:.1f} GB. "
            f"{advice}, or keep the engine in memory with rollout.release=false."
        )


def free_memory(device: torch.device) -> int:
    empty_cache(device)
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def longest_sampled(config: Config) -> int:
    return config.data.max_prompt_tokens + max(config.rollout.longest_response, config.response_tokens)


def cpu_cache_tokens(config: Config) -> int:
    longest = longest_sampled(config) + CACHE_MARGIN
    return max(2 * longest, min(CPU_CACHE_TOKENS, longest * config.rollout.max_sequences))


def refuse_own_keys(section: str, given: Mapping[str, Any], own: Mapping[str, str]) -> None:
    """`own` maps an engine's arguments to the settings that decide them."""
    for key in own.keys() & given.keys():
        raise UserError(f"{section}.{key} cannot be set: use {own[key]} instead.")


def _check_layout(config: Config, model: Any, mesh: Mesh) -> None:
    rollout, size = config.rollout, config.rollout.tensor_parallel
    heads = model.num_attention_heads
    kv_heads = model.to_dict().get("num_key_value_heads") or heads
    sizes = [
        k for k in range(1, heads + 1) if not (mesh.size % k or heads % k or (kv_heads % k and k % kv_heads))
    ]
    if size not in sizes:
        raise UserError(
            f"rollout.tensor_parallel={size} does not fit {mesh.size} ranks and a model with {heads} heads "
            f"and {kv_heads} KV heads. These do: {', '.join(map(str, sizes))}."
        )
    experts = max(getattr(model, f"{kind}_experts", None) or 1 for kind in ("num", "num_local", "n_routed"))
    if experts % rollout.expert_parallel:
        raise UserError(
            f"rollout.expert_parallel={rollout.expert_parallel} must divide a layer's experts ({experts})."
        )
