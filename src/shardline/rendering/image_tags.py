"""Tags carry images through code that handles a message's content as text.

    What is in @@image-9f86d081884c7d659a2feaa0c55ad015-640x480@@?

A tag names the image's content and size, which is all that tokenizing needs. Whatever compares, hashes or
saves a message therefore includes its images, without holding a pixel. `ChatTemplate` turns tags into the
typed parts that templates read. People and reward functions see `<image>` instead.

On its way from a row to the model, an image is represented by these, in this order:

    place        <image> or {"type": "image"}    Where a row wants the next image of its column.
    tag          @@image-9f86...-640x480@@       One particular image in a message's text.
    marker       <|image_pad|>                   What the chat template writes for an image.
    expansion    <|image_pad|><|image_pad|>...   What the model's processor replaces the marker with. It has
                                                 one placeholder id for each feature of the vision tower.
"""

import re
from collections.abc import Iterator
from typing import Any

from shardline.rendering.pictures import ImageInfo

PREFIX = "@@image-"
PATTERN = re.compile(rf"{PREFIX}([0-9a-f]{{32}})-([0-9]{{1,8}})x([0-9]{{1,8}})@@")
READABLE_TAG = "<image>"  # This is also how verl's data marks the place of an image.


def tag_for(image: ImageInfo) -> str:
    return f"{PREFIX}{image.digest}-{image.width}x{image.height}@@"


def image_of(tag: re.Match[str]) -> ImageInfo:
    digest, width, height = tag.groups()
    return ImageInfo(digest, int(width), int(height))


def split(text: str) -> Iterator[str | ImageInfo]:
    """Yields the images of a text and the pieces between them, in order. No piece is empty."""
    position = 0
    for tag in PATTERN.finditer(text):
        if tag.start() > position:
            yield text[position : tag.start()]
        yield image_of(tag)
        position = tag.end()
    if position < len(text):
        yield text[position:]


def images_in(value: Any) -> list[ImageInfo]:
    """Returns the images of a text, or of all texts in nested lists and dicts, in order."""
    if isinstance(value, str):
        return [image_of(tag) for tag in PATTERN.finditer(value)] if PREFIX in value else []
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [image for item in value for image in images_in(item)]
    return []


def defuse(text: str) -> str:
    """Changes whatever looks like a tag in text from outside, so that it stays text."""
    if PREFIX not in text:
        return text
    return text.replace(PREFIX, "@@image_") if PATTERN.search(text) else text


def readable(text: str, replacement: str = READABLE_TAG) -> str:
    """Replaces every tag in the text with `replacement`."""
    return PATTERN.sub(lambda _: replacement, text) if PREFIX in text else text


def readable_content(content: Any) -> Any:
    """Applies `readable` to text or messages. A message's new field `images` lists its images' digests."""
    if isinstance(content, str):
        return readable(content)
    messages = []
    for message in content:
        images = images_in(message.get("content"))
        if images:
            digests = [image.digest for image in images]
            message = message | {"content": readable(message["content"]), "images": digests}
        messages.append(message)
    return messages
