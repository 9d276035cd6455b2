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
from typing import Any, NamedTuple

import numpy as np

from shardline.config.schema import DataConfig
from shardline.data.columns import ABSENT, decode_cell, get_column
from shardline.data.image_file_set import ImageFileWriter
from shardline.data.image_values import (
    AUDIO_PART_TYPES,
    IMAGE_PART_TYPES,
    VIDEO_PART_TYPES,
    ImageFile,
    has_source,
    is_pixel_array,
    read_image,
)
from shardline.data.rows import NumberedRows, normalize_name
from shardline.data.sources import Table
from shardline.errors import UserError
from shardline.rendering import image_tags
from shardline.rendering.image_tags import READABLE
from shardline.rendering.pictures import ImageInfo, inspect_image

MAX_IMAGES_PER_ROW = 256
READ_THREADS = 8  # They hide the latency of a network file system. Hashing runs in parallel too.
ROWS_AHEAD = 32
DEFAULT_COLUMNS = ("images", "image")


class TaggedRow(NamedTuple):
    row: dict[str, Any]
    images: list[tuple[ImageInfo, ImageFile]]


def with_image_tags(
    table: Table, text_keys: Sequence[str], config: DataConfig, files: ImageFileWriter
) -> Table:
    """Returns the table with its images stored in `files`, and with tags in their places.

    `text_keys` are the columns that hold text or messages, in the order in which they use the row's images.
    """
    return table._replace(rows=_tagged_rows(table, tuple(text_keys), config.image_key, files))


def _tagged_rows(
    table: Table, text_keys: tuple[str, ...], image_key: str, files: ImageFileWriter
) -> NumberedRows:
    folder = _folder_of(table)
    pending: deque[tuple[int, Any]] = deque()  # Rows, or futures of them, in the table's order.
    has_named_column = image_key == DataConfig.image_key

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
        return number, tagged.row

    with ThreadPoolExecutor(READ_THREADS) as threads:  # It starts no thread for a table without images.
        for number, row in table.rows:
            if has_named_column and not pending and _is_plain_text(row, text_keys, image_key):
                yield number, row
                continue
            columns = row if isinstance(row, dict) else {text_keys[0]: row}
            try:
                has_named_column = has_named_column or get_column(columns, image_key) is not ABSENT
                has_media = _has_media(columns, text_keys, image_key)
                if not has_media and _mentions_image(columns, text_keys):
                    has_column = bool(_image_columns(tuple(columns), image_key))
                    files.note_row_without_image(f"{table.location_prefix} {number}", has_column)
            except UserError as error:
                raise UserError(f"{table.location_prefix} {number}: {error}") from None
            if has_media:
                files.check_allowed(f"{table.location_prefix} {number}")
                row = threads.submit(_tag_row, columns, text_keys, image_key, folder)
            else:
                row = _without_padded_images(columns, image_key)
            pending.append((number, row))
            while pending and (len(pending) > ROWS_AHEAD or not isinstance(pending[0][1], Future)):
                yield finish_oldest()
        while pending:
            yield finish_oldest()
    if not has_named_column:
        raise UserError(f"{table.name} has no column {image_key!r} (data.image_key).")


def _folder_of(table: Table) -> Path:
    """Paths are relative to the data file. For a script's own rows, that is the working directory."""
    path = Path(table.name).expanduser()
    if path.is_file():
        return path.parent
    return path if path.is_dir() else Path()


# Finding a row's images


@lru_cache(maxsize=1024)
def _image_columns(names: tuple[str, ...], image_key: str) -> tuple[str, ...]:
    wanted = {normalize_name(image_key), *DEFAULT_COLUMNS}
    return tuple(name for name in names if normalize_name(name) in wanted)


def _images_by_column(row: dict[str, Any], image_key: str) -> dict[str, list[Any]]:
    """Returns the columns that hold images. A column that is empty in this row is left out."""
    cells = {name: row[name] for name in _image_columns(tuple(row), image_key)}
    if "." in image_key and not cells:
        cells[image_key] = get_column(row, image_key)
    found = {}
    for name, cell in cells.items():
        # Text in a column named `image` may well name a container image.
        is_only_a_name = normalize_name(name) == "image" and normalize_name(image_key) != "image"
        if isinstance(cell, str) and (is_only_a_name or not cell.strip()):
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


def _without_padded_images(row: dict[str, Any], image_key: str) -> dict[str, Any]:
    """Turns what stands for a missing image, such as NaN or [None], into None. The row has no images."""
    for name in _image_columns(tuple(row), image_key):
        is_empty_list = isinstance(row[name], list) and not row[name]
        if not isinstance(row[name], str) and not is_empty_list:
            row = row | {name: None}
    return row


def _is_plain_text(row: Any, text_keys: tuple[str, ...], image_key: str) -> bool:
    """A quick test that most rows without images pass, so that they load as fast as they can."""
    if type(row) is not dict or "." in image_key or _image_columns(tuple(row), image_key):
        return False
    for key in text_keys:
        cell = row[key] if key in row else get_column(row, key)
        if type(cell) is list:
            for message in cell:
                content = message.get("content") if type(message) is dict else None
                if type(content) is not str or READABLE in content:
                    return False
        elif type(cell) is str and (READABLE in cell or cell[:1] == "["):
            return False
    return True


def _has_media(row: dict[str, Any], text_keys: tuple[str, ...], image_key: str) -> bool:
    may_have_column = _image_columns(tuple(row), image_key) or "." in image_key
    if may_have_column and _images_by_column(row, image_key):
        return True
    for key in text_keys:
        messages = _as_messages(get_column(row, key))
        for message in messages or ():
            content = get_column(message, "content")
            if isinstance(content, list) and any(map(_media_type, content)):
                return True
    return False


def _mentions_image(row: dict[str, Any], text_keys: tuple[str, ...]) -> bool:
    for key in text_keys:
        cell = get_column(row, key)
        texts = [get_column(message, "content") for message in cell] if isinstance(cell, list) else [cell]
        for text in texts:
            if isinstance(text, str) and READABLE in text:
                return True
    return False


def _as_messages(cell: Any) -> list[Any] | None:
    if isinstance(cell, str):
        if not cell.startswith("[") or "content" not in cell:
            return None
        cell = decode_cell(cell)
    return cell if isinstance(cell, list) else None


def _media_type(part: Any) -> str | None:
    """Returns "image", "video" or "audio" for a typed part that holds one. Some data sets omit the type."""
    if not isinstance(part, dict):
        return None
    for types in (IMAGE_PART_TYPES, VIDEO_PART_TYPES, AUDIO_PART_TYPES):
        if part.get("type") in types or (part.get("type") is None and part.get(types[0]) is not None):
            return types[0]
    return None


# Putting tags in their places


def _tag_row(row: dict[str, Any], text_keys: tuple[str, ...], image_key: str, folder: Path) -> TaggedRow:
    columns = _images_by_column(row, image_key)
    if len(columns) > 1:
        raise UserError(f"the columns {' and '.join(map(repr, columns))} both hold images. Keep one.")
    column_images = next(iter(columns.values()), [])
    tagger = _Tagger(column_images, folder)
    tagged = {name: value for name, value in row.items() if name not in columns}
    present_keys = [key for key in text_keys if not _is_missing(get_column(row, key))]
    for key in present_keys:
        tagged[key] = tagger.tag_cell(get_column(row, key))

    if column_images and not tagger.num_places and present_keys:
        # TRL's convention: without any placeholder, the images open the first message of the user.
        tags = "".join(tagger.tag_for(value) for value in column_images)
        tagged[present_keys[0]] = _prepend(tags, tagged[present_keys[0]])
    elif tagger.num_places != len(column_images) and present_keys:
        raise UserError(
            f"the text has {_count(tagger.num_places, 'place')} for an image ({READABLE} or a typed part), "
            f"but the row has {_count(len(column_images), 'image')}."
        )
    return TaggedRow(tagged, tagger.images)


class _Tagger:
    """Hands out a row's images, in order, to the places that its text marks."""

    def __init__(self, column_images: list[Any], folder: Path) -> None:
        self.column_images = column_images
        self.folder = folder
        self.num_places = 0
        self.images: list[tuple[ImageInfo, ImageFile]] = []

    def tag_cell(self, cell: Any) -> Any:
        messages = _as_messages(cell)
        if messages is not None:
            return [self._tag_message(message) for message in messages]
        return self._tag_text(cell) if isinstance(cell, str) else cell

    def tag_for(self, value: Any) -> str:
        if len(self.images) >= MAX_IMAGES_PER_ROW:
            raise UserError(f"the row has more than {MAX_IMAGES_PER_ROW} images.")
        file = read_image(value, self.folder)
        try:
            info = inspect_image(file.data)
        except UserError as error:
            raise UserError(f"{file.path or f'image {len(self.images) + 1}'}: {error}") from None
        self.images.append((info, file))
        return image_tags.tag_for(info)

    def _tag_message(self, message: Any) -> Any:
        """A message of an unknown shape stays as it is, for the reader of records to refuse."""
        content = get_column(message, "content")
        if isinstance(content, str):
            text = self._tag_text(content)
        elif isinstance(content, list):
            text = "".join(map(self._tag_part, content))
        else:
            return message
        others = {name: value for name, value in message.items() if normalize_name(name) != "content"}
        return others | {"content": text}

    def _tag_part(self, part: Any) -> str:
        media_type = _media_type(part)
        if media_type == "image":
            return self.tag_for(part) if has_source(part) else self._next_column_tag()
        if media_type:
            raise UserError(f"a message holds {media_type}, and only text and images are supported.")
        text = part if isinstance(part, str) else get_column(part, "text")
        if not isinstance(text, str):
            raise UserError("each part of a message must be text or an image.")
        return self._tag_text(text)

    def _tag_text(self, text: str) -> str:
        first, *pieces = image_tags.defuse(text).split(READABLE)
        return first + "".join(self._next_column_tag() + piece for piece in pieces)

    def _next_column_tag(self) -> str:
        self.num_places += 1
        if self.num_places > len(self.column_images):
            return ""  # The row is refused once all its places have been counted.
        return self.tag_for(self.column_images[self.num_places - 1])


def _prepend(tags: str, cell: Any) -> Any:
    if not isinstance(cell, list):
        return f"{tags}{cell}"
    for index, message in enumerate(cell):
        if str(get_column(message, "role")).strip().lower() == "user":
            tagged = message | {"content": tags + (message.get("content") or "")}
            return [*cell[:index], tagged, *cell[index + 1 :]]
    raise UserError(f"the row has images, but neither {READABLE} nor a message of the user to put them in.")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
