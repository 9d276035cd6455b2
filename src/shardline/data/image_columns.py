"""Hands a row's images to reward functions, environments and agents, as the columns `images` and `image`.

They are sent to the worker as the bytes of their files, and decoded only for a function that takes them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from shardline.data.samples import Prompt
from shardline.rendering import image_tags
from shardline.rendering.pictures import decode_image

if TYPE_CHECKING:
    from PIL.Image import Image

    from shardline.data.image_store import ImageStore

LIST_COLUMN = "images"
SINGLE_COLUMN = "image"  # The first image, as TRL's data sets have it.


@dataclass
class UndecodedImage:
    data: bytes

    @cached_property
    def picture(self) -> "Image":
        return decode_image(self.data)


def image_columns(prompt: Prompt, store: "ImageStore") -> dict[str, Any]:
    images = [
        UndecodedImage(store.file(image.digest)) for image in image_tags.images_in(prompt.tagged_content)
    ]
    return {LIST_COLUMN: images, SINGLE_COLUMN: images[0] if images else None}


def with_decoded_images(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a user's function, with PIL images in those two columns."""
    names = [name for name in (LIST_COLUMN, SINGLE_COLUMN) if name in arguments]
    return arguments | {name: _decoded(arguments[name]) for name in names}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value.picture if isinstance(value, UndecodedImage) else value
