"""What a user's script gets for the models on a rank that only samples, and so has none of them."""

from typing import Any

from shardline.errors import UserError


def stand_in(name: str) -> Any:
    """Returns what `run.actor` and the like are on a sampling rank. A script can name it, but not use it."""
    return _OnlyOnTrainingRanks(name)


def is_stand_in(value: object) -> bool:
    return isinstance(value, _OnlyOnTrainingRanks)


def not_a_training_rank(name: str) -> UserError:
    return UserError(
        f"With rollout.ranks, only the training ranks can use {name}. Move it into the loop over "
        "run.steps(), whose body the sampling ranks skip, or put it under `if run.trains:`."
    )


class _OnlyOnTrainingRanks:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        raise not_a_training_rank(f"{self._name}.{attribute}")

    def __call__(self, *args: object, **kwargs: object) -> object:
        raise not_a_training_rank(self._name)
