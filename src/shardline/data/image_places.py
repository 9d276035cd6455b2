"""Finds the places of images in a row's text and messages, and puts the images' tags there.

A *place* is `<image>`, or a typed part such as {"type": "image"} that has no image of its own. The images in
the row's column fill the places in order. rendering/image_tags.py describes tags.

`cells` maps the names of a row's text columns to their text or messages. The first cell is the prompt.
A supervised row may have further cells, such as `completion`, `chosen` and `rejected`.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardline.data.columns import ABSENT, decode_cell, get_column
from shardline.data.image_values import (
    AUDIO_PART_TYPES,
    IMAGE_PART_TYPES,
    VIDEO_PART_TYPES,
    ImageFile,
    has_source,
    read_image,
)
from shardline.data.rows import normalize_name
from shardline.errors import UserError
from shardline.rendering import image_tags
from shardline.rendering.image_tags import READABLE_TAG
from shardline.rendering.pictures import ImageInfo, inspect_image

MAX_IMAGES_PER_ROW = 256
PLACE = "@@image-place@@"  # Stands for an image of the row's column, until its tag replaces it.
USER_ROLES = ("user", "human")
MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class TaggedCells(NamedTuple):
    cells: dict[str, Any]
    images: list[tuple[ImageInfo, ImageFile]]


def tag_cells(cells: dict[str, Any], column_images: list[Any], folder: Path) -> TaggedCells:
    """Reads a row's images, and puts their tags in its cells. Relative paths start at `folder`."""
    tagger = _Tagger(folder)
    tags = [tagger.tag_for(value) for value in column_images]
    marked = {key: tagger.mark_places(cell) for key, cell in cells.items()}
    return TaggedCells(_fill_places(marked, tags), tagger.images)


def has_media_parts(cell: Any) -> bool:
    contents = map(_content, _as_messages(cell) or ())
    return any(isinstance(content, list) and any(map(_media_type, content)) for content in contents)


def mentions_image(cell: Any) -> bool:
    texts = map(_content, cell) if isinstance(cell, list) else [cell]
    return any(isinstance(text, str) and READABLE_TAG in text for text in texts)


def _fill_places(cells: dict[str, Any], tags: list[str]) -> dict[str, Any]:
    """Replaces the places in a row's cells with `tags`, which are those of the column's images.

    The prompt takes the first images, and each answer takes those that follow, so both answers of a pair
    get the same ones. A cell starts from the first image again if it repeats the prompt, or if it has
    a place for every image.
    """
    first_key = next(iter(cells))
    counts = {key: _count_places(cell) for key, cell in cells.items()}
    filled = {}
    num_used = 0
    for key, cell in cells.items():
        starts_over = key == first_key or counts[key] == len(tags) or _repeats_prompt(key, cells)
        lacks_places = starts_over and bool(tags) and counts[key] == 0
        if lacks_places and not (key == first_key and _answers_have_places(cells, counts)):
            # TRL's convention: without any place, the images go at the start of the user's first message.
            filled[key] = _prepend("".join(tags), cell)
            num_used = max(num_used, len(tags))
            continue
        start = 0 if starts_over else counts[first_key]
        num_used = max(num_used, start + counts[key])
        filled[key] = _with_tags(cell, iter(tags[start:]))
    if num_used != len(tags):
        raise UserError(
            f"the text has {_count(num_used, 'place')} for an image ({READABLE_TAG} or a typed part), "
            f"but the row has {_count(len(tags), 'image')}."
        )
    return filled


def _repeats_prompt(key: str, cells: dict[str, Any]) -> bool:
    """Tells whether a cell holds the prompt again, rather than only what follows it.

    That is so for a whole conversation, and for `rejected` in a pair that has no column for its prompt.
    """
    first_key, prompt = next(iter(cells.items()))
    cell = cells[key]
    if not isinstance(cell, list):
        return (first_key, key) == ("chosen", "rejected")
    # If the prompt does not end with the user's turn, a cell that starts with one may be its continuation.
    awaits_user = first_key != "chosen" and isinstance(prompt, list) and _role(prompt[-1]) not in USER_ROLES
    return _role(cell[0]) in ("system", *USER_ROLES) and (not awaits_user or cell[0] == prompt[0])


def _answers_have_places(cells: dict[str, Any], counts: dict[str, int]) -> bool:
    """If they do, a prompt without places leaves the images to them."""
    return any(count and not _repeats_prompt(key, cells) for key, count in counts.items())


def _count_places(cell: Any) -> int:
    texts = [_content(message) for message in cell] if isinstance(cell, list) else [cell]
    return sum(text.count(PLACE) for text in texts if isinstance(text, str))


def _with_tags(cell: Any, tags: Iterator[str]) -> Any:
    """Replaces each place with the next tag. If the tags run out, `_fill_places` refuses the row."""
    if isinstance(cell, str):
        first, *pieces = cell.split(PLACE)
        return first + "".join(next(tags, "") + piece for piece in pieces)
    return [
        _with_content(message, _with_tags(_content(message), tags))
        if isinstance(_content(message), str)
        else message
        for message in cell
    ]


class _Tagger:
    """Reads a row's images, and turns its messages' contents into text."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.images: list[tuple[ImageInfo, ImageFile]] = []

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

    def mark_places(self, cell: Any) -> Any:
        """Tags the parts that have an image of their own, and puts PLACE where one of the column belongs."""
        messages = _as_messages(cell)
        if messages is None:
            return _mark_text(cell)
        return [self._mark_message(message) for message in messages]

    def _mark_message(self, message: Any) -> Any:
        """A message of an unknown shape stays as it is, for the reader of rows to judge."""
        content = _content(message)
        if isinstance(content, str):
            return _with_content(message, _mark_text(content))
        if isinstance(content, list) and all(
            _media_type(part) or _text_of(part) is not None for part in content
        ):
            return _with_content(message, "".join(map(self._mark_part, content)))
        return message

    def _mark_part(self, part: Any) -> str:
        media_type = _media_type(part)
        if media_type == "image":
            return self.tag_for(part) if has_source(part) else PLACE
        if media_type:
            raise UserError(f"a message holds {media_type}, and only text and images are supported.")
        return _mark_text(_text_of(part) or "")


def _mark_text(text: str) -> str:
    """Turns <image> into PLACE, after altering any text that happens to look like a tag or like PLACE."""
    return image_tags.defuse(text).replace(PLACE, "@@image_place@@").replace(READABLE_TAG, PLACE)


def _prepend(tags: str, cell: Any) -> Any:
    if isinstance(cell, str):
        return tags + cell
    for index, message in enumerate(cell):
        if _role(message) in USER_ROLES and isinstance(_content(message), str):
            return [*cell[:index], _with_content(message, tags + _content(message)), *cell[index + 1 :]]
    raise UserError(
        f"the row has images, but neither {READABLE_TAG} nor a message of the user to put them in."
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


# The shapes of messages


def _as_messages(cell: Any) -> list[Any] | None:
    if isinstance(cell, str):
        if not MESSAGES_AS_TEXT.match(cell):
            return None
        cell = decode_cell(cell)
    if isinstance(cell, dict):  # Some preference data gives each answer as a single message.
        return [cell]
    return cell if isinstance(cell, list) else None


def _media_type(part: Any) -> str | None:
    """Returns "image", "video" or "audio" for a typed part that holds one. Some data sets omit the type."""
    if not isinstance(part, dict):
        return None
    for types in (IMAGE_PART_TYPES, VIDEO_PART_TYPES, AUDIO_PART_TYPES):
        if part.get("type") in types or (part.get("type") is None and part.get(types[0]) is not None):
            return types[0]
    return None


def _content(message: Any) -> Any:
    """ShareGPT's messages have `from` and `value` in place of `role` and `content`."""
    content = get_column(message, "content")
    return get_column(message, "value") if content is ABSENT else content


def _with_content(message: dict[str, Any], text: str) -> dict[str, Any]:
    key = "value" if get_column(message, "content") is ABSENT else "content"
    return {name: text if normalize_name(name) == key else value for name, value in message.items()}


def _role(message: Any) -> str:
    role = get_column(message, "role")
    return str(get_column(message, "from") if role is ABSENT else role).strip().lower()


def _text_of(part: Any) -> str | None:
    text = get_column(part, "text")
    return text if isinstance(text, str) else None
