"""Reinforcement learning for language models.

The names in `__all__` are public; everything else may change. Importing this package does not load torch.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shardline.config.checks import check_run
from shardline.config.load import Source, from_source, load_config, to_dict
from shardline.config.schema import Config
from shardline.config.user_objects import Callback, Result, UserObjects, callables, named_rows
from shardline.errors import UserError

__all__ = ["Config", "Result", "UserError", "__version__", "load_config", "train"]
__version__ = "0.1.0"


def train(
    config: Config | Mapping[str, Any] | Source,
    reward: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    *,
    data: Iterable[Any] | None = None,
    validation: Iterable[Any] | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    environment: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Trains, or resumes, on this rank. Call it on every rank.

    `config` is a `Config`, a dict shaped like the YAML, a YAML file or a recipe's name. `reward`, `data`,
    `validation`, `tools` and `environment` take the place of `reward.function`, `data.train`,
    `data.validation`, `agent.tools` and `agent.environment`. Each callback gets every step's number and
    metrics, and ends the run by returning true. Bad input raises `UserError`.
    """
    rows = {
        key: named_rows(name, given)
        for key, name, given in (("data.train", "data", data), ("data.validation", "validation", validation))
        if given is not None
    }
    if isinstance(config, Config):
        config = to_dict(config)  # one made by hand has not been checked
    tables = {name: table for named in rows.values() for name, table in named.items()}
    given = UserObjects(
        callables("reward", reward),
        tables,
        callables("callbacks", callbacks),
        callables("tools", tools),
        environment,
    )
    callables("environment", list(environment.values()) if isinstance(environment, Mapping) else environment)
    stand_ins: dict[str, Any] = {key: list(named) for key, named in rows.items()}
    stand_ins |= {"agent.tools": ["<tools>"]} if tools else {}
    stand_ins |= {"agent.environment": "<environment>"} if environment else {}
    config = from_source(config, stand_ins)
    check_run(config, int(os.environ.get("WORLD_SIZE", "1")), has_reward=bool(given.rewards))

    from shardline import trainer

    return trainer.train(config, given)
