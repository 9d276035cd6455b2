"""Image files as bytes: what identifies them, and how they are decoded. Pillow is imported on first use.

An image stays in its file format, such as PNG or JPEG, until a model needs its pixels. It is smallest in
that form, so that is what is stored and sent between ranks.
"""

import hashlib
import io
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from shardline.errors import UserError

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MAX_BYTES = 64 << 20
MAX_PIXELS = 64_000_000
# Pillow knows many more, but it reads some of them by starting other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
DIGEST_BYTES = 16
EXIF_ORIENTATION = 0x0112
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
JPEG_END = b"\xff\xd9"


@dataclass(frozen=True)
class ImageInfo:
    """What is known of an image without decoding it. The size is the one after any EXIF rotation."""

    digest: str
    width: int
    height: int


def inspect_image(data: bytes) -> ImageInfo:
    """Checks an image file as far as that is possible without decoding it."""
    picture = _open(data)
    try:
        width, height = picture.size
        if _is_sideways(picture):
            width, height = height, width
        if picture.format == "PNG":
            _open(data).verify()  # This compares checksums, and decodes nothing.
        elif picture.format not in ("JPEG", "MPO") or not data.endswith(JPEG_END):
            width, height = decode_image(data).size  # Only decoding tells whether this file is complete.
    except UserError:
        raise
    except Exception as error:  # Each of Pillow's readers raises its own errors.
        raise UserError(f"the image is damaged ({error}).") from None
    return ImageInfo(digest_of(data), width, height)


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[: 2 * DIGEST_BYTES]


def decode_image(data: bytes) -> "Image":
    """Returns the image as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    picture = _open(data)
    try:
        picture.load()
        return _as_it_looks(picture)
    except Exception as error:
        raise UserError(f"the image is damaged ({error}).") from None


def encode_image(picture: "Image") -> bytes:
    """Returns a PIL image as a PNG file, which loses nothing of how it looks."""
    _check_size(*picture.size)
    file = io.BytesIO()
    try:
        plain = _as_it_looks(picture)
        plain.info = {}  # The digest should depend on nothing but the pixels.
        plain.save(file, "PNG", compress_level=1)
    except Exception as error:
        raise UserError(f"the image is damaged ({error}).") from None
    return file.getvalue()


def media_type_of(data: bytes) -> str:
    return f"image/{str(_open(data).format).lower().replace('mpo', 'jpeg')}"


def is_pil_image(value: Any) -> bool:
    """Works without importing Pillow, which a run without images does not need."""
    return any(base.__module__ == "PIL.Image" and base.__name__ == "Image" for base in type(value).__mro__)


def _open(data: bytes) -> "ImageFile":
    """Reads the file's header."""
    try:
        import PIL.Image
    except ImportError:
        raise UserError("images need Pillow: pip install pillow.") from None

    if len(data) > MAX_BYTES:
        raise UserError(f"the image has {len(data):,} bytes, and the limit is {MAX_BYTES:,}.")
    PIL.Image.init()
    formats = [name for name in FORMATS if name in PIL.Image.OPEN]
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=formats)
    except PIL.Image.DecompressionBombError:
        raise UserError(f"the image has more pixels than the limit of {MAX_PIXELS:,}.") from None
    except Exception:
        raise UserError(f"the image is damaged, or is none of {', '.join(formats)}.") from None
    _check_size(*picture.size)
    return picture


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise UserError(f"the image has {width:,} x {height:,} pixels, and may have 1 to {MAX_PIXELS:,}.")


def _is_sideways(picture: "ImageFile") -> bool:
    if picture.format == "PNG" and "exif" not in picture.info:
        # Pillow would decode the whole file, to look for EXIF data after the pixels.
        assert isinstance(picture.fp, io.BytesIO)
        data = picture.fp.getvalue()
        if not any(mark in data for mark in (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")):
            return False
    return picture.getexif().get(EXIF_ORIENTATION) in SIDEWAYS_ORIENTATIONS


def _as_it_looks(picture: "Image") -> "Image":
    import PIL.Image
    import PIL.ImageOps

    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16") or (picture.mode == "I" and np.asarray(picture).max() > 255):
        # Pillow converts 16-bit grey by clipping, which would turn nearly all of it white.
        picture = PIL.Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
