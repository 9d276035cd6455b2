"""Reads the rows of a prompt file, in the format that its extension names."""

import re
import zlib
from itertools import chain
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from shardline.config.schema import DataConfig
from shardline.data.csv_files import read_csv
from shardline.data.json_files import read_json, read_json_lines
from shardline.data.rows import (
    BLANK,
    COLUMNAR_SUFFIXES,
    FENCE,
    MAX_DEPTH,
    NumberedRows,
    bounded_lines,
    row_too_deep,
)
from shardline.errors import UserError
from shardline.text import open_text

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
BATCH_ROWS = 256  # of a columnar file, converted to Python objects at a time


def read_rows(
    path: Path, config: DataConfig, format_1: bool = False, other_key_columns: tuple[str, ...] = ()
) -> NumberedRows:
    """Yields each row with its number. `ReadOptions` describes the last two arguments."""
    key_columns = (config.prompt_key, *other_key_columns)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in TEXT_SUFFIXES + COLUMNAR_SUFFIXES:
        raise UserError(f"Cannot read {path}: save it as jsonl, json, parquet, arrow, csv, tsv or txt.")
    try:
        if suffix == ".parquet":
            yield from _read_parquet(path)
        elif suffix == ".arrow":
            yield from _read_arrow(path)
        else:
            with open_text(path, config.encoding) as file:
                yield from _read_text_file(file, path, suffix, key_columns, format_1)
    except UnicodeError as error:
        raise UserError(f"{path} is not in data.encoding={config.encoding}: {error}.") from None
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _read_text_file(
    file: IO[str], path: Path, suffix: str, key_columns: tuple[str, ...], format_1: bool
) -> NumberedRows:
    if suffix in (".jsonl", ".ndjson"):
        return read_json_lines(file, path, key_columns)
    if suffix == ".json":
        return read_json(file, path, key_columns)
    if suffix in (".csv", ".tsv"):
        return read_csv(file, path, key_columns, check_last_row=not format_1)
    return _read_plain_lines(file, path)


def _read_plain_lines(file: IO[str], path: Path) -> NumberedRows:
    for number, line in enumerate(bounded_lines(file, path), 1):
        prompt = line.strip(BLANK)
        if prompt and not re.fullmatch(FENCE + r"\w*", prompt):
            yield number, prompt


def _read_parquet(path: Path) -> NumberedRows:
    with pq.ParquetFile(path) as file:
        # Each level of a list takes two parts of a column's path.
        if any(column.path.count(".") > 2 * MAX_DEPTH for column in file.schema):
            raise row_too_deep(path, 0)
        # Converting maps is slow even where there are none, so it is requested only when needed.
        maps_as_dicts = "lossy" if "map<" in str(file.schema_arrow.types) else None
        batches = file.iter_batches(batch_size=BATCH_ROWS, use_threads=False)
        rows = chain.from_iterable(batch.to_pylist(maps_as_pydicts=maps_as_dicts) for batch in batches)
        yield from enumerate(rows)


def _read_arrow(path: Path) -> NumberedRows:
    with pa.memory_map(str(path)) as file:
        is_file_format = file.read_at(6, 0) == b"ARROW1"  # the datasets library writes the stream format
        reader = pa.ipc.open_file(file) if is_file_format else pa.ipc.open_stream(file)
        batches = reader.read_all().to_batches(BATCH_ROWS)
        yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches))
