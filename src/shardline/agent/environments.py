"""What each environment class offers, which one a row gets, and the copy that reward functions read."""

import inspect
import pickle
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from shardline.agent.tools import schema_of, tool_name
from shardline.errors import UserError
from shardline.plugins import load_function
from shardline.rendering.types import Schema
from shardline.text import did_you_mean

ENVIRONMENT_COLUMN = "environment"  # In TRL's data sets, it names each row's environment.
GYM_PACKAGES = ("gymnasium", "gym", "gem")
GYM_RESET_PARAMETERS = {"self", "seed", "options"}


class EnvironmentSpec:
    """An environment class, or a function that creates an environment.

    Its `hooks` are those of `reset`, `step`, `get_reward` and `close` that the trainer calls. Its other
    public methods are tools for the policy. A subclass of Gymnasium's, Gym's or GEM's `Env` has no tools.
    """

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.factory = factory
        environment_class = factory if inspect.isclass(factory) else type(factory())
        if not hasattr(environment_class, "reset"):
            raise UserError(
                f"The environment {environment_class.__name__} needs a method reset(self, **row)."
            )
        methods = dict(inspect.getmembers(environment_class, inspect.isfunction))

        self.hooks = {"reset", "step", "get_reward", "close"} & methods.keys()
        self.schemas: list[Schema] = []
        if not _extends_gym_class(environment_class):
            self._find_tools(methods)
        self.tool_names = {tool_name(schema) for schema in self.schemas}

    @property
    def gives_rewards(self) -> bool:
        return "step" in self.hooks or "get_reward" in self.hooks

    def _find_tools(self, methods: Mapping[str, Callable[..., Any]]) -> None:
        # In TRL's environments, `step` or `close` may be a tool, whose docstring then has "Args:".
        for name in self.hooks & {"step", "close"}:
            if "Args:" in (methods[name].__doc__ or ""):
                self.hooks.remove(name)
        # A class in Gymnasium's style has methods such as `render`, which were never meant as tools.
        # Only its documented methods become tools.
        gym_style = "step" in self.hooks and _has_gym_reset(methods)
        for name, method in methods.items():
            if name.startswith("_") or name in self.hooks:
                continue
            if method.__doc__ or hasattr(method, "tool_schema") or not gym_style:
                self.schemas.append(schema_of(method))


def _extends_gym_class(environment_class: type) -> bool:
    return any(
        base.__name__ == "Env" and base.__module__.partition(".")[0] in GYM_PACKAGES
        for base in environment_class.__mro__
    )


def _has_gym_reset(methods: Mapping[str, Callable[..., Any]]) -> bool:
    if "reset" not in methods:
        return False
    parameters = inspect.signature(methods["reset"]).parameters
    return "seed" in parameters and parameters.keys() <= GYM_RESET_PARAMETERS


class Environments:
    """A run's environments: none, one for all rows, or a mapping from data source to environment."""

    def __init__(self, setting: Any) -> None:
        setting = setting or {}
        factories = setting if isinstance(setting, Mapping) else {None: setting}
        self.specs: dict[str | None, EnvironmentSpec] = {}  # Under None if all rows have the same.
        for name, factory in factories.items():
            self.specs[name] = EnvironmentSpec(
                load_function(factory) if isinstance(factory, str) else factory
            )

    def name_for(self, source: str, columns: Mapping[str, Any]) -> str | None:
        """Returns the key of a row's environment. If the row has no environment, `specs` lacks that key."""
        if None in self.specs:
            return None
        column = columns.get(ENVIRONMENT_COLUMN)
        if source not in self.specs and isinstance(column, str) and column:
            return column
        return source

    def check_rows(self, rows: Iterable[tuple[str, Mapping[str, Any]]], has_all_rows: bool) -> None:
        """Refuses a mapping that seems to be misspelled. Each row is its data source and its other columns.

        Rows without an environment are allowed, and so are environments without a row, but not both at once.
        """
        if not self.specs or None in self.specs:
            return
        row_names = {str(self.name_for(source, columns)) for source, columns in rows}
        unmatched = sorted(row_names - self.specs.keys())
        unused = sorted(str(name) for name in self.specs if name not in row_names)
        if not unmatched or not unused:
            return
        # Rows that were not loaded may use a key. Without them, it is a mistake only if no key is used.
        if has_all_rows or len(unused) == len(self.specs):
            raise UserError(
                f"agent.environment has the key {unused[0]!r}, but no row has that data source or that value "
                f"in its {ENVIRONMENT_COLUMN!r} column. Rows with these would play without an environment: "
                f"{', '.join(map(repr, unmatched[:10]))}.{did_you_mean(unused[0], unmatched)}"
            )


class EnvironmentSnapshot(SimpleNamespace):
    """A copy of an environment's attributes at the end of its episode, for TRL's `environments` argument."""

    def __getattr__(self, name: str) -> Any:
        reason = vars(self).get("_copy_errors", {}).get(name)
        if reason:
            raise AttributeError(
                f"The environment's attribute {name!r} could not be copied to the reward function "
                f"({reason}). Compute what you need from it in get_reward, or store that in a plain "
                "attribute."
            )
        raise AttributeError(
            f"The copy of the environment has no attribute {name!r}. "
            "A reward function gets the environment's data, but not its methods."
        )


def take_snapshot(environment: Any) -> EnvironmentSnapshot:
    """Copies the data attributes that survive pickling, and notes the error for those that do not."""
    snapshot = EnvironmentSnapshot()
    copy_errors = {}
    for name in dir(environment):
        if name.startswith("__"):
            continue
        try:
            value = getattr(environment, name)
            if inspect.isroutine(value):
                continue
            copy = pickle.loads(pickle.dumps(value))
            if not callable(value):
                setattr(snapshot, name, copy)
        except Exception as error:
            copy_errors[name] = f"{type(error).__name__}: {error}"
    if copy_errors:
        snapshot._copy_errors = copy_errors
    return snapshot
