"""Prompt files as people save them. Each reader yields rows with their line numbers."""

import csv
import json
import re
import zlib
from collections.abc import Generator, Iterator
from functools import partial
from itertools import chain, islice, pairwise, product, zip_longest
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardline.config.schema import DataConfig
from shardline.errors import UserError
from shardline.text import open_text, short_repr, warn_rank0

TokenRows = Iterator[tuple[int, Any]]

MAX_ROW = 16 << 20  # characters
MAX_DEPTH = 64
MAX_TITLE_LINES = 50
NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are text
BLANK = " \t\r\n\ufeff\x1a"  # also the marks that joined files and DOS leave behind
FENCE = "```"  # around text that was copied from a page or a chat
TOTAL = re.compile(r"(?i)(grand |sub)?totals?:?|sum:?|summe|gesamt|totale?")
SKIP_BLANK = re.compile(f"(?:[{BLANK}]+|(?://|#|{FENCE}).*)*")  # and comments, between the rows of JSON


def label_of(path: Path) -> str:
    return f"{path}, row" if path.suffix.lower() in COLUMNAR_READERS else f"{path}, line"


def place(path: Path, line: int) -> str:
    return f"{label_of(path)} {line}"


def fold(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip(BLANK + "\xa0").casefold())


def read_rows(path: Path, config: DataConfig, format_1: bool = False) -> TokenRows:
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind not in TEXT_READERS | COLUMNAR_READERS:
        raise UserError(f"Cannot read {path}: save it as jsonl, json, parquet, arrow, csv, tsv or txt.")
    try:
        if kind in COLUMNAR_READERS:
            yield from COLUMNAR_READERS[kind](path)
        else:
            with open_text(path, config.encoding) as file:
                options = {"checks_end": not format_1} if TEXT_READERS[kind] is _read_table else {}
                yield from TEXT_READERS[kind](file, path, config.prompt_key, **options)
    except UnicodeError as error:
        raise UserError(f"{path} is not in data.encoding={config.encoding}: {error}.") from None
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            raise _too_large(path, number)
        yield line


def _too_large(path: Path, line: int) -> UserError:
    return UserError(f"{place(path, line)}: the row is over the limit of {MAX_ROW:,} characters.")


def _too_deep(path: Path, line: int) -> UserError:
    return UserError(f"{place(path, line)}: the row is nested more than {MAX_DEPTH} deep.")


def _read_text(file: IO[str], path: Path, prompt_key: str) -> TokenRows:
    for number, line in enumerate(_lines(file, path), 1):
        if (prompt := line.strip(BLANK)) and not re.fullmatch(FENCE + r"\w*", prompt):
            yield number, prompt


def _read_parquet(path: Path) -> TokenRows:
    with pq.ParquetFile(path) as file:
        if any(column.path.count(".") > 2 * MAX_DEPTH for column in file.schema):
            raise _too_deep(path, 0)
        maps = "lossy" if "map<" in str(file.schema_arrow.types) else None  # asking for it is slow
        batches = file.iter_batches(batch_size=256, use_threads=False)
        yield from enumerate(chain.from_iterable(batch.to_pylist(maps_as_pydicts=maps) for batch in batches))


def _read_arrow(path: Path) -> TokenRows:
    with pa.memory_map(str(path)) as file:
        random_access = file.read_at(6, 0) == b"ARROW1"  # the datasets library writes the other kind
        table = (pa.ipc.open_file if random_access else pa.ipc.open_stream)(file).read_all()
        yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in table.to_batches(256)))


def _read_json_lines(file: IO[str], path: Path, prompt_key: str) -> TokenRows:
    stripped = enumerate((line.strip(BLANK) for line in _lines(file, path)), 1)
    lines = ((number, text) for number, text in stripped if text and text[0] not in "/#`")
    head = list(islice(lines, 2))
    if len(head) < 2 or head[0][1][-1] in "[{" or (head[0][1][0] == "[" and head[0][1][-1] == ","):
        file.seek(0)
        yield from _read_json(file, path, prompt_key)  # one document, despite the file's name
        return
    for number, text in chain(head, lines):
        row, end = _decode(text, 0, path, number)
        if text[end:].strip() not in ("", ","):
            raise UserError(f"{place(path, number)}: {short_repr(text[end:])} follows the row's end.")
        yield number, row


def _read_json(file: IO[str], path: Path, prompt_key: str) -> TokenRows:
    """An array of rows, an object that holds one, or rows one after another."""
    text = file.read()
    at = _skip(text, 0)
    if start := _wrapped_array(text, at, path, prompt_key):
        yield from _json_values(text, start + 1, "]", path)
        return
    while text.startswith("[", at):
        at = _skip(text, (yield from _json_values(text, at + 1, "]", path)))
    yield from _json_values(text, at, "", path)


def _wrapped_array(text: str, at: int, path: Path, prompt_key: str) -> int | None:
    """Where the rows begin, if the file is one object such as {"version": 1, "data": [rows]}."""
    try:
        wrapper = json.loads(text[at:]) if text.startswith("{", at) else {}
    except (ValueError, RecursionError):
        return None
    arrays = [key for key, value in wrapper.items() if value and isinstance(value, list)]
    if len(arrays) != 1 or fold(prompt_key.partition(".")[0]) in map(fold, wrapper):
        return None
    if len(wrapper) > 1 and not isinstance(wrapper[arrays[0]][0], dict):  # one row, with a list in it
        return None
    match = re.search(re.escape(json.dumps(arrays[0])) + r"\s*:\s*\[", text)
    return match.end() - 1 if match else None


def _json_values(text: str, at: int, closer: str, path: Path) -> Generator[tuple[int, Any], None, int]:
    """Yields the values from `at` to `closer` (or the end), and returns the position after it."""
    line, counted = 1, 0
    while True:
        at = _skip(text, at)
        line, counted = line + text.count("\n", counted, at), at
        if text[at : at + 1] == closer:
            return at + len(closer)
        row, at = _decode(text, at, path, line)
        yield line, row
        at = _skip(text, at)
        at += text.startswith(",", at)


def _skip(text: str, at: int) -> int:
    match = SKIP_BLANK.match(text, at)
    return match.end() if match else at


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs) and (twice := [key for key, value in pairs if row[key] != value]):
        raise ValueError(f"the key {twice[0]!r} is given twice")
    return row


DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_no_repeats)


def _decode(text: str, at: int, path: Path, line: int) -> tuple[Any, int]:
    try:
        row, end = DECODER.raw_decode(text, at)
    except json.JSONDecodeError as error:
        line += text.count("\n", at, error.pos)
        found = short_repr(text[error.pos : error.pos + 30]) if error.pos < len(text) else "its end"
        raise UserError(
            f"{place(path, line)}: not JSON: {error.msg.removesuffix(' at')} at {found}."
        ) from None
    except ValueError as error:
        raise UserError(f"{place(path, line)}: {error}.") from None
    except RecursionError:
        raise _too_deep(path, line) from None
    if end - at > MAX_ROW:
        raise _too_large(path, line)
    if text.count("{", at, end) + text.count("[", at, end) > MAX_DEPTH and nests_deeper(row, MAX_DEPTH):
        raise _too_deep(path, line)
    return row, end


def nests_deeper(item: Any, levels: int) -> bool:
    if not isinstance(item, dict | list):
        return False
    inner = item.values() if isinstance(item, dict) else item
    return not levels or any(nests_deeper(each, levels - 1) for each in inner)


def _read_table(file: IO[str], path: Path, prompt_key: str, checks_end: bool) -> TokenRows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    top, names, dialect = _find_header(list(islice(_lines(file, path), MAX_TITLE_LINES)), path, prompt_key)

    def records() -> Iterator[tuple[int, list[str]]]:
        file.seek(0)
        reader = csv.reader(islice(_lines(file, path), top, None), strict=True, **dialect)
        line = top + 1
        try:
            for cells in reader:
                yield line, cells
                line = top + reader.line_num + 1
        except csv.Error as error:
            remedy = 'Put the cell in quotes, and write each quote inside it twice ("").'
            raise UserError(f"{place(path, line)}: a quote is not closed ({error}). {remedy}") from None

    if dialect["delimiter"] in ("\t", NO_SEPARATOR):
        try:
            sum(1 for _ in records())
        except UserError:  # such files are often written with no quoting at all
            warn_rank0(f"The quotes in {path} do not pair up, so they are all read as text.")
            dialect["quoting"] = csv.QUOTE_NONE
    filled = (
        (line, cells)
        for line, cells in records()
        if "".join(cells).strip(BLANK) not in ("", FENCE) and [cell.strip(BLANK) for cell in cells] != names
    )
    fewest = len(names)  # cells in any row so far
    for count, ((line, cells), following) in enumerate(pairwise(chain(filled, [None]))):  # type: ignore[misc]
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{place(path, line)}: {len(cells)} cells under {len(names)} column names. "
                f"Put quotes around a cell that contains {dialect['delimiter']!r}."
            )
        if checks_end and count and not following:
            if len(names) > 1 and TOTAL.fullmatch(next(filter(None, map(str.strip, cells)))):
                warn_rank0(f"{place(path, line)} looks like a row of totals, and is left out.")
                return
            if len(cells) < fewest:
                raise UserError(
                    f"{place(path, line)}: the last row has {len(cells)} cells under {len(names)} column "
                    "names. Was the file cut off? Complete the row, or remove it."
                )
        fewest = min(fewest, len(cells))
        yield line, {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}


def _find_header(lines: list[str], path: Path, prompt_key: str) -> tuple[int, list[str], dict[str, Any]]:
    """The first line that names the prompt's column: its number, its names and its CSV dialect."""

    def cells(line: str, delimiter: str) -> list[str]:
        return [
            cell.strip(BLANK)
            for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        ]

    for (number, line), delimiter in product(enumerate(lines), (NO_SEPARATOR, "\t", ",", ";", "|")):
        if fold(prompt_key) in map(fold, names := cells(line, delimiter)):
            above = cells(lines[number - 1], delimiter) if number else []
            if len(above) == len(names) > 1 and all(above):
                break  # above is no title but the table, and this is one of its rows
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise UserError(f"{place(path, number + 1)}: two columns are named {twice[0]!r}.")
            return number + 1, names, {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
    first = next((line.strip() for line in lines if line.strip(BLANK)), None)
    if first is None:
        raise UserError(f"{path} holds no prompts.")
    raise UserError(
        f"{path}: no header names a column {prompt_key!r}; the file begins with {short_repr(first)}. "
        "Set data.prompt_key to the prompts' column."
    )


COLUMNAR_READERS = {".parquet": _read_parquet, ".arrow": _read_arrow}
TEXT_READERS: dict[str, Any] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".txt": _read_text,
}
