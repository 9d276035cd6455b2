"""What a script hands to `train` besides its config, and what it gets back. It imports no torch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardline.errors import UserError

Callback = Callable[[int, dict[str, float]], Any]


@dataclass(frozen=True)
class UserObjects:
    rewards: Sequence[Callable[..., Any]] = ()
    rows: Mapping[str, Iterable[Any]] = field(default_factory=dict)  # by the name that stands in the config
    callbacks: Sequence[Callback] = ()
    tools: Sequence[Callable[..., Any]] = ()
    environment: Any = None  # a class, or a mapping from data source to class


NO_USER_OBJECTS = UserObjects()


@dataclass(frozen=True)
class Result:
    model: Path  # the final model's folder
    folder: Path  # the run folder
    metrics: dict[str, Any]  # the last step's


def callables(name: str, given: Any) -> list[Callable[..., Any]]:
    """One, or a list of them."""
    listed = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in listed:
        if not callable(item):
            raise UserError(f"{name} takes a function or a list of them, not {item!r}.")
    return listed


def named_rows(name: str, given: Any) -> dict[str, Iterable[Any]]:
    """`given` is a dataset, a list of rows, or a list of either for a mix."""
    if isinstance(given, Mapping):
        raise UserError(
            f"{name} takes rows, not a mapping. Pass one of the splits: {', '.join(map(str, given))}."
        )
    if isinstance(given, str | Path) or not isinstance(given, Iterable):
        raise UserError(f"{name} takes a dataset or a list of dicts. Files are named in the config.")
    if hasattr(given, "to_dict") and hasattr(given, "iloc"):  # iterating a pandas table gives its columns
        return {f"<{name}>": given.to_dict("records")}
    if isinstance(given, list | tuple) and given and all(map(_is_table, given)):
        return {f"<{name} {number}>": rows for number, rows in enumerate(given, 1)}
    return {f"<{name}>": given}


def _is_table(item: Any) -> bool:
    """As opposed to a row, which is text, a dict or a list of messages."""
    if isinstance(item, list | tuple):
        return bool(item) and not (isinstance(item[0], Mapping) and "role" in item[0])
    return hasattr(item, "column_names")
