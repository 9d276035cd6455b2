"""The settings from which SGLang and vLLM are started."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardline.config.schema import RolloutConfig
from shardline.errors import UserError

# The tokens of KV cache that a sequence needs beyond its own length: two of the libraries' largest pages.
KV_CACHE_MARGIN = 256
# The usual size of the KV cache on a CPU. Without a limit, an engine takes most of the host's memory.
CPU_KV_CACHE_TOKENS = 16384
KV_CACHE_ADVICE = "Raise rollout.memory_fraction or rollout.tensor_parallel"


@dataclass(frozen=True)
class EngineSettings:
    """The part of a run's configuration that concerns a serving engine, with every `auto` resolved."""

    model_path: str  # the actor's checkpoint, of which only the config is read
    dtype: str  # of the engine's weights, such as "bfloat16"
    rollout: RolloutConfig
    max_sequence_length: int  # the longest prompt plus the longest response or episode, in tokens
    memory_fraction: float  # the share of the device for the engine's weights and KV cache
    return_routed_experts: bool  # whether requests may ask which experts their tokens were routed to

    @property
    def bucket_bytes(self) -> int:
        """How many bytes of weights a rank receives at a time."""
        return int(self.rollout.bucket_mb * 2**20)

    @property
    def cpu_kv_cache_tokens(self) -> int:
        """The size of the KV cache on a CPU, which is enough for at least two of the longest sequences."""
        per_sequence = self.max_sequence_length + KV_CACHE_MARGIN
        full_batch = per_sequence * self.rollout.max_sequences
        return max(2 * per_sequence, min(CPU_KV_CACHE_TOKENS, full_batch))


def refuse_managed_arguments(section: str, arguments: Mapping[str, Any], managed: Mapping[str, str]) -> None:
    """Raise if the user's `arguments` include one that shardline must set itself.

    `managed` maps each such argument to the setting that the user should change instead.
    """
    for name in arguments:
        if name in managed:
            raise UserError(f"{section}.{name} cannot be set: use {managed[name]} instead.")
