"""What `rollout.quantization` means for the other settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from shardline.config.schema import Config, RolloutConfig
from shardline.text import warn_rank0

# How much each format may add to the mean gap between the engine's and the trainer's log-probs. That is about
# twice what it adds for SmolLM2-135M, and small models suffer the most from quantization.
GAP_ALLOWANCE = {None: 0.0, "int8": 0.25, "fp8": 0.35}


def with_importance_default(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turns importance correction on for a quantized engine, unless the user has chosen a correction.

    `values` has only the settings that the config gives explicitly, by their dotted keys.
    """
    # With the engine's log-probs as the old ones, the policy ratio itself makes the correction.
    if values.get("rollout.quantization") and values.get("algorithm.old_logprobs") != "engine":
        return {"algorithm.importance": "token", **values}
    return dict(values)


def warn_if_quantization_is_uncorrected(config: Config) -> None:
    """Warns if a run trains on a quantized engine's samples without any importance correction.

    A saved config.yaml and a `Config` object set every key, so `with_importance_default` cannot tell their
    `algorithm.importance=none` from the user's own choice.
    """
    algorithm = config.algorithm
    if config.rollout.quantization and algorithm.importance == "none" and algorithm.old_logprobs != "engine":
        warn_rank0(
            f"rollout.quantization={config.rollout.quantization} runs without importance correction, because "
            "the config sets algorithm.importance=none. A saved config.yaml or a Config object sets it even "
            "if you did not. Set algorithm.importance=token to correct for the quantized engine."
        )


def check_quantization(rollout: RolloutConfig) -> Iterator[str]:
    if not rollout.quantization:
        return
    setting = f"rollout.quantization={rollout.quantization}"
    if rollout.engine in ("sglang", "vllm"):
        yield (
            f"{setting} works only with the torch engine, not with rollout.engine={rollout.engine}. "
            "Set rollout.engine=torch, or remove rollout.quantization."
        )
    elif rollout.engine == "auto" and rollout.tensor_parallel > 1:
        yield f"{setting} needs the torch engine, which runs on one rank. Set rollout.tensor_parallel=1."
