"""Turns the arguments of `train`, `evaluate` and `Run` into a checked config. It imports no torch."""

import os
from collections.abc import Mapping
from typing import Any

from shardline.config.checks import check_run
from shardline.config.load import from_source, to_dict
from shardline.config.schema import Config
from shardline.config.sides import without_split
from shardline.config.user_objects import UserObjects, callables, named_rows
from shardline.errors import UserError


def resolve_arguments(
    config: Any,
    reward: Any,
    data: Any,
    validation: Any,
    tools: Any,
    environment: Any,
    callbacks: Any,
    needs_reward: bool,
    restart: bool = False,
    training: bool = True,
    model: Any = None,
) -> tuple[Config, UserObjects]:
    """Returns the checked config, and the Python objects that were passed with it.

    A config cannot hold Python objects, so a placeholder such as `<data>` stands in for the datasets, the
    tools and the environment. `needs_reward` is false for `Run`, whose user may score the samples.
    `training` is false for `evaluate`, whose argument `model` replaces `model.path`.
    """
    if not isinstance(restart, bool):  # The text "false" must not move a run.
        raise UserError(f"restart must be True or False, not {restart!r}.")
    placeholders: dict[str, Any] = {}
    tables: dict[str, Any] = {}
    for key, name, rows in (("data.train", "data", data), ("data.validation", "validation", validation)):
        if rows is not None:
            named = named_rows(name, rows)
            placeholders[key] = list(named)
            tables |= named
    user_objects = UserObjects(
        callables("reward", reward),
        tables,
        callables("callbacks", callbacks),
        callables("tools", tools),
        environment,
    )
    # This call only checks that each environment is callable.
    callables("environment", list(environment.values()) if isinstance(environment, Mapping) else environment)
    if tools:
        placeholders["agent.tools"] = ["<tools>"]
    if environment:
        placeholders["agent.environment"] = "<environment>"
    if model is not None:
        if not isinstance(model, str | os.PathLike):
            raise UserError(f"model takes a folder or a name on the Hub, not a {type(model).__name__}.")
        placeholders["model.path"] = os.fspath(model)

    if isinstance(config, Config):
        config = to_dict(config)  # A `Config` that was built by hand has not been checked yet.
    config = from_source(config, placeholders, restart=restart)
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    has_reward = bool(user_objects.rewards) or not needs_reward
    check_run(config if training else without_split(config), ranks, has_reward, training)
    return config, user_objects
