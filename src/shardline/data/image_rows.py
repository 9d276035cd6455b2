"""Moves a row's images into its text, as tags. After that, a row with images is read like any other.

These rows all give the same prompt:

    {"prompt": [{"role": "user", "content": "<image>What is it?"}], "images": ["cat.png"]}       verl
    {"prompt": [{"role": "user", "content": "What is it?"}], "image": PIL.Image.open("cat.png")}  TRL
    {"prompt": [{"role": "user", "content": [{"type": "image", "path": "cat.png"},
                                             {"type": "text", "text": "What is it?"}]}]}          typed parts
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from shardline.config.schema import DataConfig
from shardline.data.columns import ABSENT, decode_cell, get_column
from shardline.data.image_file_set import ImageFileWriter
from shardline.data.image_places import TaggedCells, has_media_parts, mentions_image, tag_cells
from shardline.data.image_values import is_pixel_array
from shardline.data.rows import NumberedRows, normalize_name
from shardline.data.sources import Table
from shardline.errors import UserError
from shardline.rendering.image_tags import READABLE_TAG

READ_THREADS = 8  # They hide the latency of a network file system. Hashing runs in parallel too.
ROWS_AHEAD = 32
DEFAULT_COLUMNS = ("images", "image")


def with_image_tags(
    table: Table, text_keys: Sequence[str], config: DataConfig, files: ImageFileWriter
) -> Table:
    """Returns the table with its images stored in `files`, and with tags in their places.

    `text_keys` are the columns that hold text or messages, with the prompt's first.
    """
    return table._replace(rows=_tagged_rows(table, tuple(text_keys), config.image_key, files))


def _tagged_rows(
    table: Table, text_keys: tuple[str, ...], image_key: str, files: ImageFileWriter
) -> NumberedRows:
    """Yields the rows in their order, while threads read the images of the next ones."""
    folder = _folder_of(table)
    pending: deque[tuple[int, Any]] = deque()  # Rows, or futures of them, in the table's order.
    # The default column may be missing. One that the user has named must appear in some row.
    is_key_valid = image_key == DataConfig.image_key

    def finish_oldest() -> tuple[int, Any]:
        number, row = pending.popleft()
        if not isinstance(row, Future):
            return number, row
        location = f"{table.location_prefix} {number}"
        try:
            tagged = row.result()
        except UserError as error:
            raise UserError(f"{location}: {error}") from None
        for info, file in tagged.images:
            files.add(info, file, location)
        return number, tagged.cells

    with ThreadPoolExecutor(READ_THREADS) as threads:  # It starts no thread for a table without images.
        for number, row in table.rows:
            if is_key_valid and not pending and _is_plain_text(row, text_keys, image_key):
                yield number, row
                continue
            columns = row if isinstance(row, dict) else {text_keys[0]: row}
            try:
                is_key_valid = is_key_valid or get_column(columns, image_key) is not ABSENT
                has_media = _has_media(columns, text_keys, image_key)
                if not has_media and any(mentions_image(get_column(columns, key)) for key in text_keys):
                    has_column = bool(_image_columns(tuple(columns), image_key))
                    files.note_row_without_image(f"{table.location_prefix} {number}", has_column)
            except UserError as error:
                raise UserError(f"{table.location_prefix} {number}: {error}") from None
            if has_media:
                files.check_allowed(f"{table.location_prefix} {number}")
                row = threads.submit(_tag_row, columns, text_keys, image_key, folder)
            elif isinstance(row, dict):
                row = _with_missing_images_as_none(row, image_key)
            pending.append((number, row))
            while pending and (len(pending) > ROWS_AHEAD or not isinstance(pending[0][1], Future)):
                yield finish_oldest()
        while pending:
            yield finish_oldest()
    if not is_key_valid:
        raise UserError(f"{table.name} has no column {image_key!r} (data.image_key).")


def _folder_of(table: Table) -> Path:
    """Paths are relative to the data file. For a script's own rows, that is the working directory."""
    path = Path(table.name).expanduser()
    if path.is_file():
        return path.parent
    return path if path.is_dir() else Path()


@lru_cache(maxsize=1024)
def _image_columns(names: tuple[str, ...], image_key: str) -> tuple[str, ...]:
    wanted = {normalize_name(image_key), *DEFAULT_COLUMNS}
    return tuple(name for name in names if normalize_name(name) in wanted)


def _images_by_column(row: dict[str, Any], image_key: str) -> dict[str, list[Any]]:
    """Returns the columns that hold images. A column that is empty in this row is left out."""
    cells = {name: row[name] for name in _image_columns(tuple(row), image_key)}
    is_nested = "." in image_key and normalize_name(image_key) not in map(normalize_name, cells)
    if is_nested:
        cells[image_key] = get_column(row, image_key)
    found = {}
    for name, cell in cells.items():
        # Text in a column named `image` is often the name of a Docker image, so it is ignored by default.
        ignores_text = normalize_name(name) == "image" and normalize_name(image_key) != "image"
        if isinstance(cell, str) and (ignores_text or not cell.strip()):
            continue
        cell = decode_cell(cell)
        is_list = isinstance(cell, list | tuple | np.ndarray) and not is_pixel_array(cell)
        values = [value for value in (cell if is_list else [cell]) if not _is_missing(value)]
        if values:
            found[name] = values
    return found


def _is_missing(value: Any) -> bool:
    if isinstance(value, dict):  # Arrow pads a missing image to {"bytes": None, "path": None}.
        return all(field is None for field in value.values())
    is_nan = isinstance(value, float) and value != value  # This is pandas' empty cell.
    return value is None or value is ABSENT or is_nan


def _with_missing_images_as_none(row: dict[str, Any], image_key: str) -> dict[str, Any]:
    """Turns what stands for a missing image, such as NaN or [None], into None."""
    for name in _image_columns(tuple(row), image_key):
        is_empty_list = isinstance(row[name], list) and not row[name]
        if not isinstance(row[name], str) and not is_empty_list:
            row = row | {name: None}
    return row


def _is_plain_text(row: Any, text_keys: tuple[str, ...], image_key: str) -> bool:
    """A quick test that most rows without images pass, so that they load as fast as they can."""
    if type(row) is str:
        return READABLE_TAG not in row and row[:1] != "["
    if type(row) is not dict or "." in image_key or _image_columns(tuple(row), image_key):
        return False
    for key in text_keys:
        cell = row[key] if key in row else get_column(row, key)
        if type(cell) is list:
            for message in cell:
                content = message.get("content") if type(message) is dict else None
                if type(content) is not str or READABLE_TAG in content:
                    return False
        elif type(cell) is dict or (type(cell) is str and (READABLE_TAG in cell or cell[:1] == "[")):
            return False
    return True


def _has_media(row: dict[str, Any], text_keys: tuple[str, ...], image_key: str) -> bool:
    return bool(_images_by_column(row, image_key)) or any(
        has_media_parts(get_column(row, key)) for key in text_keys
    )


def _tag_row(row: dict[str, Any], text_keys: tuple[str, ...], image_key: str, folder: Path) -> TaggedCells:
    """Returns all the row's cells, apart from its column of images."""
    columns = _images_by_column(row, image_key)
    if len(columns) > 1:
        raise UserError(f"the columns {' and '.join(map(repr, columns))} both hold images. Keep one.")
    cells = {key: get_column(row, key) for key in text_keys}
    cells = {key: cell for key, cell in cells.items() if isinstance(cell, str | list | dict) and cell}
    if not cells:
        names = ", ".join(map(str, row))
        raise UserError(
            f"the row has images, but no text in {text_keys[0]!r} (data.prompt_key). It has: {names}."
        )
    tagged = tag_cells(cells, next(iter(columns.values()), []), folder)
    others = {name: cell for name, cell in row.items() if name not in columns}
    others = _with_missing_images_as_none(others, image_key)
    return tagged._replace(cells=others | tagged.cells)
