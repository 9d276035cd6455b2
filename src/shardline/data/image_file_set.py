"""The image files of a data set. One rank of each node lists them, and all ranks of the node can read them.

An image with a path stays where it is. Any other, such as one inside a parquet file, is copied once to a
temporary file that the node's ranks map.
"""

import mmap
import os
import pickle
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.data.image_values import ImageFile, read_image_file
from shardline.errors import UserError
from shardline.rendering.image_tags import READABLE_TAG
from shardline.rendering.pictures import DIGEST_BYTES, ImageInfo, digest_of
from shardline.text import warn_rank0

DIGEST_DTYPE = f"S{2 * DIGEST_BYTES}"


class _Entry(NamedTuple):
    location: str  # The first row that has the image.
    path: str | None
    data: bytes | None  # Only for an image without a path.


@dataclass(frozen=True)
class ImageIndex:
    """What the rank that wrote the temporary file tells the other ranks about it."""

    path: str
    digests: NDArray[np.bytes_]  # [images], sorted
    ranges: NDArray[np.int64]  # [images, 2]: where each entry starts and ends in the file


class ImageFileWriter:
    """Collects the images while the rows are read.

    Args:
        file: The temporary file.
        takes_images: False in a run that has no vision tower, and will not load one.
    """

    def __init__(self, file: IO[bytes], takes_images: bool) -> None:
        self._file = file
        self._takes_images = takes_images
        self._digests: dict[str, None] = {}  # In the order of the file.
        self._offsets = array("q", [0])
        # The locations of rows whose text mentions <image>, but that have no image.
        self._first_mention: str | None = None
        self._first_mention_with_empty_column: str | None = None

    def check_allowed(self, location: str) -> None:
        if not self._takes_images:
            raise UserError(f"{location}: the row has images or other media. Images need model.vision=true.")

    def add(self, info: ImageInfo, file: ImageFile, location: str) -> None:
        if info.digest in self._digests:
            return
        self._digests[info.digest] = None
        entry = _Entry(location, str(file.path), None) if file.path else _Entry(location, None, file.data)
        self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(tuple(entry))))

    def note_row_without_image(self, location: str, has_column: bool) -> None:
        """Records a row that mentions <image> but has none. `has_column`: its column of images is empty."""
        if self._first_mention is None:
            self._first_mention = location
        if has_column and self._first_mention_with_empty_column is None:
            self._first_mention_with_empty_column = location

    def finish(self) -> ImageIndex | None:
        """Returns None if no row had an image."""
        self._check_rows_without_image()
        if not self._digests:
            return None
        self._file.flush()
        digests = np.array(list(self._digests), DIGEST_DTYPE)
        offsets = np.asarray(self._offsets)
        order = digests.argsort()
        return ImageIndex(self._file.name, digests[order], np.stack([offsets[order], offsets[order + 1]], 1))

    def _check_rows_without_image(self) -> None:
        """Refuses <image> beside an empty column if other rows have images, since an image was then lost.

        Any other mention gets only a warning, because it may be ordinary text, as in a question about SVG.
        """
        if self._digests and self._first_mention_with_empty_column is not None:
            location = self._first_mention_with_empty_column
            raise UserError(f"{location}: the text has {READABLE_TAG}, but no image.")
        if self._first_mention is not None:
            warn_rank0(
                f"Some rows have {READABLE_TAG} but no image (first: {self._first_mention}), so the model "
                "reads it as text. If a column holds their images, name it in data.image_key."
            )


class ImageFileSet:
    """The `ImageSource` of a data set. The mapping stays valid after the temporary file has been deleted."""

    def __init__(self, index: ImageIndex) -> None:
        self._index = index
        with open(index.path, "rb") as file:
            self._memory = mmap.mmap(file.fileno(), os.fstat(file.fileno()).st_size, access=mmap.ACCESS_READ)

    def __contains__(self, digest: str) -> bool:
        return self._find(digest) is not None

    def read(self, digest: str) -> bytes:
        entry = self._entry(digest)
        if entry.data is not None:
            return entry.data
        assert entry.path is not None
        data = read_image_file(Path(entry.path))
        if digest_of(data) != digest:
            raise UserError(f"the image {entry.path} has changed since the run started.")
        return data

    def place(self, digest: str) -> str:
        return self._entry(digest).location

    def _find(self, digest: str) -> int | None:
        digests = self._index.digests
        position = int(np.searchsorted(digests, digest.encode()))
        return position if position < len(digests) and digests[position] == digest.encode() else None

    def _entry(self, digest: str) -> _Entry:
        start, end = self._index.ranges[self._find(digest)]
        return _Entry(*pickle.loads(self._memory[start:end]))  # Safe, because this job has just written it.
