"""What a script passes to `train` besides its config, and what it gets back. Imports no torch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardline.errors import UserError

Callback = Callable[[int, dict[str, float]], Any]  # called with a step's number and its metrics


@dataclass(frozen=True)
class UserObjects:
    """The Python objects of a run, which a config cannot hold."""

    rewards: Sequence[Callable[..., Any]] = ()
    # Datasets, by the placeholder that stands for each in the config, such as "<data>".
    rows: Mapping[str, Iterable[Any]] = field(default_factory=dict)
    callbacks: Sequence[Callback] = ()
    tools: Sequence[Callable[..., Any]] = ()
    environment: Any = None  # a class, or a mapping from data source to class


NO_USER_OBJECTS = UserObjects()


@dataclass(frozen=True)
class Result:
    """The outcome of a finished run. `train` returns it, and a loop of your own finds it in `run.result`."""

    model: Path  # The folder of the final model, in the Hugging Face format.
    folder: Path  # The run folder, which `output.dir` names.
    metrics: dict[str, Any]  # The metrics of the last step, by name.


def callables(name: str, given: Any) -> list[Callable[..., Any]]:
    """Returns the argument `name` as a list. The user may give None, one function, or several."""
    if given is None:
        return []
    functions = list(given) if isinstance(given, list | tuple) else [given]
    for function in functions:
        if not callable(function):
            raise UserError(f"{name} takes a function or a list of functions, not {function!r}.")
    return functions


def named_rows(name: str, given: Any) -> dict[str, Iterable[Any]]:
    """Returns the datasets in the argument `name`, each under a placeholder for the config.

    The user may give a dataset, a list of rows, or a list of several of those to mix them.
    """
    if isinstance(given, Mapping):
        splits = ", ".join(map(str, given))
        raise UserError(f"{name} takes rows, not a mapping. Pass one of the splits: {splits}.")
    if isinstance(given, str | Path) or not isinstance(given, Iterable):
        raise UserError(f"{name} takes a dataset or a list of dicts. To read a file, name it in the config.")
    if hasattr(given, "to_dict") and hasattr(given, "iloc"):  # Iterating a pandas table yields its columns.
        return {f"<{name}>": given.to_dict("records")}
    if isinstance(given, list | tuple) and given and all(map(_is_dataset, given)):
        return {f"<{name} {number}>": rows for number, rows in enumerate(given, 1)}
    return {f"<{name}>": given}


def _is_dataset(item: Any) -> bool:
    """Tells a dataset from a single row, which is text, a dict or a list of chat messages."""
    if not isinstance(item, list | tuple):
        return hasattr(item, "column_names")
    if not item:
        return False
    is_conversation = isinstance(item[0], Mapping) and "role" in item[0]
    return not is_conversation
