"""How `rollout.ranks` divides a job into training ranks and sampling ranks. It imports no torch.

The first ranks train, and the last `rollout.ranks` sample. The `parallel` section describes the training
ranks, and `rollout.tensor_parallel` the sampling ranks.
"""

import os
from collections.abc import Iterator
from dataclasses import replace

from shardline.config.schema import Config, ParallelConfig, Role, RolloutConfig

# A sampling rank keeps its share of the actor's weights on the device if that takes at most this part of it,
# and otherwise in host memory.
MAX_STAGED_FRACTION = 0.05


def num_training_ranks(rollout: RolloutConfig, ranks: int) -> int:
    return ranks - rollout.ranks


def num_sampling_ranks(rollout: RolloutConfig, ranks: int) -> int:
    return rollout.ranks or ranks


def holds_model(rollout: RolloutConfig, role: Role, only_samples: bool) -> bool:
    """Returns whether a rank has the model. The sampling ranks have the reward model, and no other."""
    return not rollout.ranks or only_samples == (role == "reward")


def sampler_config(config: Config) -> Config:
    """Returns the config as the sampling ranks use it.

    Their only model is the reward model, which FSDP2 shards over them. No trainer needs their devices, so
    the engine never frees its memory.
    """
    parallel = ParallelConfig(timeout=config.parallel.timeout)
    rollout = replace(config.rollout, release=False)
    output = replace(config.output, profile_ranks=())  # Only the training ranks have steps to profile.
    return replace(config, parallel=parallel, rollout=rollout, output=output)


def without_split(config: Config) -> Config:
    """Returns the config for a command that does not train, and so uses all its ranks alike."""
    return replace(config, rollout=replace(config.rollout, ranks=0))


def check_split(rollout: RolloutConfig, ranks: int) -> Iterator[str]:
    """Yields the reasons for which `rollout.ranks` does not suit the rank count."""
    if not rollout.ranks:
        return
    if rollout.ranks >= ranks:
        yield (
            f"rollout.ranks={rollout.ranks} leaves no rank to train, because the rank count is {ranks}. "
            "Start more ranks, or set rollout.ranks=0, which gives the same run on any number of ranks."
        )
        return
    ranks_per_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    alignment = min(rollout.tensor_parallel, ranks_per_node)
    first_sampling_rank = num_training_ranks(rollout, ranks)
    if ranks_per_node < ranks and first_sampling_rank % alignment:
        yield (
            f"With rollout.ranks={rollout.ranks}, the engines of rollout.tensor_parallel="
            f"{rollout.tensor_parallel} would lie unevenly across nodes. The number of training ranks, "
            f"{first_sampling_rank}, must be a multiple of {alignment}."
        )
