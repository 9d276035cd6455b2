"""Where rows come from: files, saved datasets, the hub, or a script."""

import glob
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from shardline.config.schema import DataConfig
from shardline.data.readers import TokenRows, label_of, read_rows
from shardline.errors import UserError
from shardline.text import did_you_mean


@dataclass(frozen=True)
class ReadOptions:
    """What decides how rows are read, besides the config."""

    given: Mapping[str, Iterable[Any]] = field(default_factory=dict)  # a script's rows, by their entry's name
    check: Callable[[str, Any], None] | None = None  # of a row's source and answer
    format_1: bool = False  # a run that began in that format keeps the prompts that it had


class Table(NamedTuple):
    name: str
    label: str  # stands before a row's number in messages
    rows: TokenRows


def tables(entry: str, config: DataConfig, reading: ReadOptions) -> Iterator[Table]:
    """Those of one entry of data.train or data.validation."""
    if entry in reading.given or entry.startswith("hf://"):
        rows = reading.given[entry] if entry in reading.given else _from_hub(entry)
        rows = rows.with_format(None) if hasattr(rows, "with_format") else rows  # not tensors
        yield Table(entry, f"{entry}, row", enumerate(dict(r) if isinstance(r, Mapping) else r for r in rows))
    elif (state := Path(entry).expanduser() / "state.json").is_file():
        try:
            files = [
                state.parent / file["filename"] for file in json.loads(state.read_bytes())["_data_files"]
            ]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UserError(f"{entry} is not a folder that save_to_disk wrote ({error!r}).") from None
        saved = chain.from_iterable(read_rows(file, config) for file in files)
        yield Table(entry, f"{entry}, row", enumerate(row for _, row in saved))
    else:
        for path in expand([entry]):
            yield Table(str(path), label_of(path), read_rows(path, config, reading.format_1))


def _from_hub(entry: str) -> Any:
    """hf://owner/name:split, or hf://owner/name/subset:split."""
    name, _, split = entry.removeprefix("hf://").partition(":")
    owner, _, rest = name.partition("/")
    if not (rest and split):
        raise UserError(f"Write {entry} as hf://owner/name:split, or hf://owner/name/subset:split.")
    try:
        import datasets
    except ImportError:
        raise UserError(f"{entry} needs the datasets library: pip install datasets") from None
    dataset, _, subset = rest.partition("/")
    try:
        return datasets.load_dataset(f"{owner}/{dataset}", subset or None, split=split)
    except Exception as error:  # the hub, the network and each file format have their own
        raise UserError(f"Cannot load {entry}: {error}") from error


def expand(patterns: Iterable[str]) -> list[Path]:
    paths = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        found = [path] if path.is_file() else sorted(filter(Path.is_file, map(Path, glob.glob(str(path)))))
        if (path / "dataset_dict.json").is_file():
            splits = sorted(str(state.parent) for state in path.glob("*/state.json"))
            raise UserError(f"{path} holds several splits. Name one: {', '.join(splits)}.")
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name its files, or a pattern such as {path}/*.parquet.")
        if not found:
            hint = did_you_mean(path.name, (other.name for other in path.parent.glob("*")))
            raise UserError(f"There is no prompt file {path.absolute()}.{hint}")
        paths += found
    return paths
