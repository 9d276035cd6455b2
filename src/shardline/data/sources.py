"""Finds the rows behind an entry of data.train: files, a saved dataset, the hub, or a script's own rows."""

import glob
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from shardline.config.schema import DataConfig
from shardline.data.readers import read_rows
from shardline.data.rows import COLUMNAR_SUFFIXES, NumberedRows, location_prefix
from shardline.errors import UserError
from shardline.text import did_you_mean

HUB_PREFIX = "hf://"


@dataclass(frozen=True)
class ReadOptions:
    """What decides how rows are read, besides the config."""

    # The rows that a script passed, by the name that stands for them in data.train or data.validation.
    given: Mapping[str, Iterable[Any]] = field(default_factory=dict)
    # Gets each row's source and answer, and raises UserError if the rewards cannot use them.
    check: Callable[[str, Any], None] | None = None
    # The run began in checkpoint format 1. It keeps the prompts that it had, and skips the newer checks.
    format_1: bool = False
    # The fingerprint of the prompts in the checkpoint that the run resumes, if there is one.
    resumed_fingerprint: str | None = None
    # Columns besides data.prompt_key by which a CSV file's header, or a JSON file's only row, is recognised.
    other_key_columns: tuple[str, ...] = ()


class Table(NamedTuple):
    """The rows of one file or dataset."""

    name: str
    location_prefix: str  # stands before a row's number in messages
    rows: NumberedRows
    padded: bool  # Arrow has given each nested object the fields of all the others, as nulls


def open_tables(entry: str, config: DataConfig, options: ReadOptions) -> Iterator[Table]:
    """Yields the tables of one entry of data.train or data.validation. A pattern can match several."""
    folder = Path(entry).expanduser()
    if entry in options.given:
        yield _table_from_rows(entry, options.given[entry])
    elif entry.startswith(HUB_PREFIX):
        yield _table_from_rows(entry, _load_from_hub(entry))
    elif (folder / "state.json").is_file():
        yield _table_from_saved_dataset(entry, folder, config)
    else:
        for path in find_files(entry):
            rows = read_rows(path, config, options.format_1, options.other_key_columns)
            yield Table(
                str(path), location_prefix(path), rows, padded=path.suffix.lower() in COLUMNAR_SUFFIXES
            )


def _table_from_rows(name: str, rows: Any) -> Table:
    """Takes any iterable of rows, including a dataset of the datasets library."""
    padded = False
    if hasattr(rows, "with_format"):
        rows = rows.with_format(None)  # plain Python values instead of tensors
        # A dataset without features does not pass through Arrow. Its Json feature keeps objects as they are.
        features = getattr(rows, "features", None)
        padded = features is not None and "Json(" not in repr(features)
        rows = _with_undecoded_images(rows, features or {})
    plain_rows = (dict(row) if isinstance(row, Mapping) else row for row in rows)
    return Table(name, f"{name}, row", enumerate(plain_rows), padded)


def _with_undecoded_images(dataset: Any, features: Mapping[str, Any]) -> Any:
    """The datasets library would decode every image. Its file is all that start-up needs."""
    for name, feature in features.items():
        if "Image(" in repr(feature):
            import datasets

            if isinstance(feature, datasets.Image):
                dataset = dataset.cast_column(name, datasets.Image(decode=False))
            elif isinstance(getattr(feature, "feature", None), datasets.Image):
                dataset = dataset.cast_column(name, datasets.Sequence(datasets.Image(decode=False)))
    return dataset


def _table_from_saved_dataset(name: str, folder: Path, config: DataConfig) -> Table:
    try:
        state = json.loads((folder / "state.json").read_bytes())
        files = [folder / file["filename"] for file in state["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{name} is not a folder that save_to_disk wrote ({error!r}).") from None
    numbered_by_file = chain.from_iterable(read_rows(file, config) for file in files)
    return Table(name, f"{name}, row", enumerate(row for _, row in numbered_by_file), padded=True)


def _load_from_hub(entry: str) -> Any:
    """Loads hf://owner/name:split, or hf://owner/name/subset:split."""
    path, _, split = entry.removeprefix(HUB_PREFIX).partition(":")
    owner, _, name_and_subset = path.partition("/")
    if not (name_and_subset and split):
        raise UserError(f"Write {entry} as hf://owner/name:split, or hf://owner/name/subset:split.")
    try:
        import datasets
    except ImportError:
        raise UserError(f"{entry} needs the datasets library: pip install datasets") from None
    name, _, subset = name_and_subset.partition("/")
    try:
        return datasets.load_dataset(f"{owner}/{name}", subset or None, split=split)
    except Exception as error:  # the hub, the network and each file format raise their own errors
        raise UserError(f"Cannot load {entry}: {error}") from error


def find_files(pattern: str) -> list[Path]:
    """Returns the file with this name, or else the files that match it as a pattern, in sorted order."""
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    if (path / "dataset_dict.json").is_file():
        splits = sorted(str(state.parent) for state in path.glob("*/state.json"))
        raise UserError(f"{path} holds several splits. Name one: {', '.join(splits)}.")
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name its files, or a pattern such as {path}/*.parquet.")

    matches = [Path(name) for name in glob.glob(str(path))]
    files = sorted(match for match in matches if match.is_file())
    if not files:
        hint = did_you_mean(path.name, (sibling.name for sibling in path.parent.glob("*")))
        raise UserError(f"There is no prompt file {path.absolute()}.{hint}")
    return files
