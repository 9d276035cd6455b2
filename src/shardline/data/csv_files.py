"""Reads rows from CSV and TSV files as spreadsheets export them: with titles, totals and any delimiter."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise, zip_longest
from pathlib import Path
from typing import IO, Any, NamedTuple

from shardline.data.rows import BLANK, FENCE, MAX_ROW, NumberedRows, bounded_lines, location, normalize_name
from shardline.errors import UserError
from shardline.text import short_repr, warn_rank0

MAX_TITLE_LINES = 50
NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text
DELIMITERS = (NO_DELIMITER, "\t", ",", ";", "|")
TOTALS_LABEL = re.compile(r"(?i)(grand |sub)?totals?:?|sum:?|summe|gesamt|totale?")


class Header(NamedTuple):
    line: int  # counted from 1
    names: list[str]
    delimiter: str
    skips_spaces: bool  # whether a space follows each delimiter


def read_csv(file: IO[str], path: Path, key_columns: tuple[str, ...], check_last_row: bool) -> NumberedRows:
    """Reads the rows under the header. `check_last_row` looks for totals, and for a cut-off file."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    header = _find_header(list(islice(bounded_lines(file, path), MAX_TITLE_LINES)), path, key_columns)
    names = header.names
    records = _read_cells(file, path, header, _choose_quoting(file, path, header))
    rows = ((line, cells) for line, cells in records if _holds_data(cells, names))

    min_cells = len(names)  # the shortest row so far; some exports omit empty cells at a row's end
    rows_with_next: Iterator[tuple[Any, Any]] = pairwise(chain(rows, [None]))
    for index, ((line, cells), next_row) in enumerate(rows_with_next):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{location(path, line)}: {len(cells)} cells under {len(names)} column names. "
                f"Put quotes around a cell that contains {header.delimiter!r}."
            )
        if check_last_row and index > 0 and next_row is None:
            if len(names) > 1 and _is_totals_row(cells):
                warn_rank0(f"{location(path, line)} looks like a row of totals, and is left out.")
                return
            if len(cells) < min_cells:
                raise UserError(
                    f"{location(path, line)}: the last row has {len(cells)} cells under {len(names)} column "
                    "names. Was the file cut off? Complete the row, or remove it."
                )
        min_cells = min(min_cells, len(cells))
        yield line, {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}


def _holds_data(cells: list[str], names: list[str]) -> bool:
    """An empty row, a code fence and a repeated header hold no data."""
    if "".join(cells).strip(BLANK) in ("", FENCE):
        return False
    return [cell.strip(BLANK) for cell in cells] != names


def _is_totals_row(cells: list[str]) -> bool:
    first_filled = next((cell.strip() for cell in cells if cell.strip()), "")
    return TOTALS_LABEL.fullmatch(first_filled) is not None


def _read_cells(file: IO[str], path: Path, header: Header, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """Yields the cells of each row under the header, with the line on which the row begins."""
    file.seek(0)
    reader = csv.reader(
        islice(bounded_lines(file, path), header.line, None),
        strict=True,
        delimiter=header.delimiter,
        skipinitialspace=header.skips_spaces,
        quoting=quoting,
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{location(path, line)}: a quote is not closed ({error}). "
            'Put the cell in quotes, and write each quote inside it twice ("").'
        ) from None


def _choose_quoting(file: IO[str], path: Path, header: Header) -> int:
    """Files with tabs or with one column are often written with no quoting at all."""
    if header.delimiter not in ("\t", NO_DELIMITER):
        return csv.QUOTE_MINIMAL
    try:
        for _ in _read_cells(file, path, header, csv.QUOTE_MINIMAL):
            pass
    except UserError:
        warn_rank0(f"The quotes in {path} do not pair up, so they are all read as text.")
        return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _find_header(lines: list[str], path: Path, key_columns: tuple[str, ...]) -> Header:
    """Returns the first line that names one of `key_columns`. Any lines above it are a title."""
    header = _first_line_naming(key_columns, lines)
    if header and not _is_inside_table(header, lines):
        for name in header.names:
            if name and header.names.count(name) > 1:
                raise UserError(f"{location(path, header.line)}: two columns are named {name!r}.")
        return header

    first_line = next((line.strip() for line in lines if line.strip(BLANK)), None)
    if first_line is None:
        raise UserError(f"{path} holds no prompts.")
    wanted = " or ".join(map(repr, key_columns))
    raise UserError(
        f"{path}: no header names a column {wanted}; the file begins with {short_repr(first_line)}. "
        "Set data.prompt_key to the prompts' column."
    )


def _first_line_naming(columns: tuple[str, ...], lines: list[str]) -> Header | None:
    wanted = set(map(normalize_name, columns))
    for number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            names = _split(line, delimiter)
            if wanted.intersection(map(normalize_name, names)):
                return Header(number, names, delimiter, skips_spaces=f"{delimiter} " in line)
    return None


def _is_inside_table(header: Header, lines: list[str]) -> bool:
    """If the line above is a full row of the same width, the supposed header is only a row of data."""
    if header.line == 1:
        return False
    above = _split(lines[header.line - 2], header.delimiter)
    return len(above) == len(header.names) > 1 and all(above)


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip(BLANK) for cell in cells]
