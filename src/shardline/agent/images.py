"""How images enter an episode, and how a row's images reach users' agents.

A worker or the endpoint that receives an image puts a tag in the text (see rendering/image_tags.py).
The image's file travels beside the text, under `FILES_KEY` in the dict that the worker returns. The rank
moves the files to its `ImageStore` before the episode sees that dict, so no episode's history holds pixels.
"""

import base64
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardline.data.image_values import read_image
from shardline.errors import UserError
from shardline.rendering import image_tags
from shardline.rendering.pictures import ImageInfo, decode_image, inspect_image, media_type_of
from shardline.rendering.types import Content
from shardline.runtime.worker_protocol import CallResult

if TYPE_CHECKING:  # It needs torch, and the endpoint does not.
    from shardline.data.image_store import ImageStore

FILES_KEY = "image_files"
MAX_IMAGES = 256  # In one result or request.
NEEDS_VISION = "Set model.vision=true to let it see images"


class ImageCollector:
    """Gathers the images of one result or request.

    Args:
        folder: Where relative paths start. None refuses paths.
        checked: The digests of images that are known to be intact. New ones are added to it.
    """

    def __init__(self, folder: Path | None, checked: set[str] | None = None) -> None:
        self.folder = folder
        self.files: dict[str, bytes] = {}  # By digest.
        self._checked = set() if checked is None else checked
        self._count = 0

    def tag(self, value: Any) -> str:
        """Returns the tag of an image in any form. Raises UserError if the image cannot be used."""
        self._count += 1
        if self._count > MAX_IMAGES:
            raise UserError(f"there are more than {MAX_IMAGES} images at once.")
        data = read_image(value, self.folder).data
        info = inspect_image(data)
        if info.digest not in self._checked:
            decode_image(data)  # Later, a damaged image would fail in an engine, and stop the whole run.
            self._checked.add(info.digest)
        self.files[info.digest] = data
        return image_tags.tag_for(info)


def with_files(value: dict[str, Any], files: dict[str, bytes]) -> dict[str, Any]:
    return value | {FILES_KEY: files} if files else value


def move_files(results: Iterable[CallResult], store: "ImageStore") -> None:
    """Takes the files out of the calls' values, in place."""
    for result in results:
        if isinstance(result.value, dict):
            store.add_files(result.value.pop(FILES_KEY, {}))


def with_data_urls(content: Content, store: "ImageStore") -> Any:
    """Returns a prompt as an agent can send it to chat completions. Text with images becomes typed parts."""
    if not isinstance(content, str):
        return [
            message | {"content": with_data_urls(message["content"], store)}
            if message["content"]
            else message
            for message in content
        ]
    if not image_tags.images_in(content):
        return content
    return [_openai_part(piece, store) for piece in image_tags.split(content)]


def _openai_part(piece: str | ImageInfo, store: "ImageStore") -> dict[str, Any]:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    data = store.file(piece.digest)
    url = f"data:{media_type_of(data)};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
