"""Reads an image in any of the forms that data sets and tools use, and returns the bytes of its file."""

import base64
import binascii
import os
import re
import stat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardline.errors import UserError
from shardline.rendering.pictures import MAX_BYTES, encode_image, is_pil_image
from shardline.text import short_repr

IMAGE_PART_TYPES = ("image", "image_url", "input_image")
VIDEO_PART_TYPES = ("video", "video_url", "input_video")
AUDIO_PART_TYPES = ("audio", "audio_url", "input_audio")
# Where a dict holds its image: in the datasets library, in verl, in TRL, and in the APIs' typed parts.
SOURCE_KEYS = ("bytes", "image", "image_url", "path", "url", "source", "base64", "data")
BASE64_KEYS = ("base64", "data")
# qwen-vl-utils reads these beside an image. Ignoring them would silently change what the model sees.
RESIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")


class ImageFile(NamedTuple):
    data: bytes
    path: Path | None = None  # Set if the bytes were read from a file of their own.


def read_image(value: Any, folder: Path | None) -> ImageFile:
    """Relative paths start at `folder`. If that is None, paths are refused."""
    if is_pil_image(value):
        return ImageFile(encode_image(value))
    if is_pixel_array(value):
        import PIL.Image

        return ImageFile(encode_image(PIL.Image.fromarray(value)))
    if isinstance(value, bytes | bytearray | memoryview):
        return ImageFile(bytes(value))
    if isinstance(value, dict):
        return _read_dict(value, folder)
    if isinstance(value, str) and value.startswith("data:"):
        return ImageFile(_read_data_url(value))
    if isinstance(value, str | os.PathLike):
        return _read_path(os.fsdecode(value), folder)
    raise UserError(f"an image must be a path, bytes or a PIL image, not {short_repr(value)}.")


def is_pixel_array(value: Any) -> bool:
    """Recognizes [height, width, 3 or 4] bytes, which is how Gymnasium renders."""
    if not isinstance(value, np.ndarray):
        return False
    return value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (3, 4)


def has_source(part: dict[str, Any]) -> bool:
    """A typed part without an image of its own only marks the place of one."""
    return _source_key(part) is not None


def _source_key(fields: dict[str, Any]) -> str | None:
    return next((key for key in SOURCE_KEYS if fields.get(key) is not None), None)


def _read_dict(fields: dict[str, Any], folder: Path | None) -> ImageFile:
    for key in RESIZE_KEYS:
        if fields.get(key) is not None:
            raise UserError(f"an image cannot have its own {key}. Set the size in data.image_args.")
    source_key = _source_key(fields)
    if source_key is None:
        raise UserError(f"an image must have bytes or a path, unlike {short_repr(fields)}.")
    source = fields[source_key]
    if source_key in BASE64_KEYS and isinstance(source, str) and not source.startswith("data:"):
        return ImageFile(decode_base64(source))
    return read_image(source, folder)


def _read_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if header.startswith("data:video/"):
        raise UserError("videos are not supported.")
    if not header.endswith(";base64"):
        raise UserError("an image's data URL must have the form data:image/png;base64,... .")
    return decode_base64(payload)


def decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError):
        raise UserError(f"the image is not valid base64: {short_repr(text)}.") from None


def _read_path(name: str, folder: Path | None) -> ImageFile:
    name = name.strip().removeprefix("file://")
    if URL.match(name):
        raise UserError(f"the image {short_repr(name)} is a URL, and none is fetched. Download it first.")
    if folder is None:
        raise UserError(f"the image must be a data URL, not {short_repr(name)}.")
    path = Path(os.path.expanduser(name))
    # The second candidate is for a path that was written on Windows.
    candidates = [folder / path, folder / name.replace("\\", "/")]
    path = next(filter(os.path.exists, candidates), candidates[0]).absolute()
    return ImageFile(read_image_file(path), path)


def read_image_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UserError(f"the image {path} is not a file.")
        if status.st_size > MAX_BYTES:
            raise UserError(f"the image {path} has {status.st_size:,} bytes, and the limit is {MAX_BYTES:,}.")
        return path.read_bytes()
    except FileNotFoundError:
        raise UserError(f"there is no image {short_repr(str(path), 300)}.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UserError(f"cannot read the image {short_repr(str(path), 300)}: {reason}.") from None
