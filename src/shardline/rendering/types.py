"""The types that describe conversations and their tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]
Message = dict[str, Any]  # a chat message: its role, its content and any further fields
Content = str | list[Message]  # a prompt before the chat template: plain text, or messages
Schema = dict[str, Any]  # the description of a tool, in the format of OpenAI's API


class Fork(NamedTuple):
    """A place where the chat template has rewritten a conversation's history.

    From `start` on, the tokens continue only the first `prefix_length` tokens of the previous context.
    The token at `start` is never trained, because the token stored before it is not the one that it follows.
    """

    start: int  # index among the ids after the prompt
    prefix_length: int  # counts the prompt's tokens too


# The processor's small integer outputs for one image, as nested tuples: (("image_grid_thw", ((1, 4, 6),)),).
ImageValues = tuple[tuple[str, Any], ...]


class ImageRef(NamedTuple):
    """One image in a sequence of tokens. `ImageStore` has its pixels.

    The positions count from the prompt's first token. `ids[start:end]` begins and ends with a placeholder
    id. If the model cuts the image into tiles, other tokens may stand between the placeholders.
    """

    digest: str  # Identifies the image's content.
    start: int
    end: int
    num_placeholders: int  # The number of features that the vision tower makes of the image.
    values: ImageValues = ()

    def shifted(self, offset: int) -> "ImageRef":
        return self._replace(start=self.start + offset, end=self.end + offset)


def images_within(
    images: tuple[ImageRef, ...], start: int, end: int, offset: int = 0
) -> tuple[ImageRef, ...]:
    """Returns the images that lie wholly in `ids[start:end]`, with `offset` added to their positions."""
    return tuple(image.shifted(offset) for image in images if start <= image.start and image.end <= end)


def shared_with_images(num_shared: int, old: tuple[ImageRef, ...], new: tuple[ImageRef, ...]) -> int:
    """Shortens a prefix of equal ids, so that it holds only whole images that both contexts have."""
    in_both = set(old) & set(new)
    for image in (*old, *new):
        if image.start < num_shared and (image not in in_both or image.end > num_shared):
            num_shared = image.start
    return num_shared


def as_messages(content: Content) -> list[Message]:
    """Wraps plain text in a user message, and returns a list of messages unchanged."""
    if isinstance(content, str):
        return [{"role": "user", "content": content}]
    return content


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON value in which `change` is applied to every string, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return value


class ToolCall(NamedTuple):
    """A call that the model wrote. A call with an `error` must not be run."""

    name: str
    arguments: dict[str, Any]
    error: str = ""  # tells the model why the call cannot be read
