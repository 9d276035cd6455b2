"""Small copies of the images in a run's samples, in `samples/images/`, for the report."""

import base64
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from shardline.errors import UserError
from shardline.text import warn_rank0

if TYPE_CHECKING:  # It needs torch, and the report does not.
    from shardline.data.image_store import ImageStore

MAX_SIDE = 384  # pixels
JPEG_QUALITY = 88
DIGEST = re.compile("[0-9a-f]+")


def thumbnail_path(samples_folder: Path, digest: str) -> Path:
    return samples_folder / "images" / f"{digest}.jpg"


def write_thumbnails(samples_folder: Path, digests: Iterable[str], store: "ImageStore") -> None:
    """Writes the missing thumbnails of the images that this rank has."""
    for digest in digests:
        path = thumbnail_path(samples_folder, digest)
        if path.exists() or digest not in store:
            continue
        try:
            picture = store.picture(digest)
        except UserError as error:  # Raising would lose a finished step, only for a thumbnail.
            warn_rank0(f"The report will lack an image: {error}")
            continue
        picture.thumbnail((MAX_SIDE, MAX_SIDE))
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=JPEG_QUALITY)
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(file.getvalue())
        partial.replace(path)


def data_urls(samples_folder: Path, digests: object) -> list[str]:
    """Returns the thumbnails that exist. `digests` comes from a samples file, and may have any shape."""
    urls = []
    for digest in digests if isinstance(digests, list) else ():
        if isinstance(digest, str) and DIGEST.fullmatch(digest):
            path = thumbnail_path(samples_folder, digest)
            if path.is_file():
                urls.append(f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}")
    return urls
