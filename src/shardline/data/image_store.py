"""Each rank's access to the images that `ImageRef`s name.

Samples hold only digests, so every rank can hold the whole batch. The pixels stay where they are:

- An image of the data files can be read by any rank, through the `ImageSource` of its prompts.
- An image that a tool made is kept by the rank that ran the episode. `fetch` brings it to the ranks that
  need its pixels.

An episode's image is freed by reference counting. A new image is kept until the next `release`, which follows
each rollout. After that, it lives only as long as an owner that `retain` has tied it to, such as the prompt
of a sample.

A "file" here is the bytes of an image in its file format, such as PNG, whether or not they are on disk.
"""

import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardline.errors import UserError
from shardline.rendering.image_processor import ImageProcessor
from shardline.rendering.pictures import ImageInfo, decode_image, encode_image, inspect_image
from shardline.rendering.types import ImageRef, TokenIds

if TYPE_CHECKING:
    from PIL.Image import Image

CACHE_BYTES = 1 << 30


class ImageSource(Protocol):
    """Image files that every rank can read."""

    def __contains__(self, digest: str) -> bool: ...

    def read(self, digest: str) -> bytes: ...

    def place(self, digest: str) -> str:
        """Returns the location of the first row that has the image, for error messages."""


@dataclass
class _OwnFile:
    """Wraps the bytes, to which no weak reference is possible."""

    data: bytes


class ImageStore:
    """Decodes and processes an image on first use, and caches the tensors of the most recent ones."""

    def __init__(self, processor: ImageProcessor, cache_bytes: int = CACHE_BYTES) -> None:
        self.processor = processor
        self.num_processed = 0  # How often this rank has decoded and processed an image.
        self._sources: weakref.WeakSet[ImageSource] = weakref.WeakSet()
        self._own_files: weakref.WeakValueDictionary[str, _OwnFile] = weakref.WeakValueDictionary()
        # These two hold the only strong references to the files.
        self._unreleased: dict[str, _OwnFile] = {}
        # For each owner and digest, the `_OwnFile` or the `ImageSource` that has the image.
        self._retained: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._cache: OrderedDict[str, dict[str, Tensor]] = OrderedDict()  # The least recently used is first.
        self._free_cache_bytes = cache_bytes

    def __contains__(self, digest: str) -> bool:
        return digest in self._own_files or self._source_of(digest) is not None

    def add_source(self, source: ImageSource) -> None:
        """The source is used for as long as its prompts, or anything that retains its images, are alive."""
        self._sources.add(source)

    def add_files(self, files: Mapping[str, bytes]) -> None:
        """Keeps image files, given by digest, that have been checked already."""
        for digest, data in files.items():
            self._unreleased[digest] = self._own_files.setdefault(digest, _OwnFile(data))

    def retain(self, owner: Any, digests: Iterable[str]) -> None:
        """Keeps those of the images that this rank has for as long as `owner` is alive."""
        for digest in digests:
            holder = self._source_of(digest) or self._own_files.get(digest)
            if holder is not None:
                self._retained.setdefault(owner, {})[digest] = holder

    def release(self) -> None:
        """Forgets the images that nothing retains."""
        self._unreleased = {}

    def is_in_data(self, digest: str) -> bool:
        return self._source_of(digest) is not None

    def add(self, image: "bytes | Image") -> ImageInfo:
        """Keeps an image file or a PIL image on this rank."""
        data = image if isinstance(image, bytes) else encode_image(image)
        info = inspect_image(data)
        self.add_files({info.digest: data})
        return info

    def encode(self, text: str, images: Sequence["bytes | Image"]) -> tuple[TokenIds, tuple[ImageRef, ...]]:
        """Adds images, and tokenizes a text that has one `processor.marker` for each of them."""
        infos = [self.add(image) for image in images]
        expanded = self.processor.expand(text, infos)
        ids = np.array(
            self.processor.processor.tokenizer.encode(expanded, add_special_tokens=False), np.int32
        )
        return ids, self.processor.locate(ids, infos)

    def file(self, digest: str) -> bytes:
        """Returns an image in its file format."""
        own_file = self._own_files.get(digest)
        if own_file:
            return own_file.data
        source = self._source_of(digest)
        if source:
            return source.read(digest)
        raise KeyError(f"This rank does not have the image {digest}. ImageStore.fetch must come first.")

    def picture(self, digest: str) -> "Image":
        """Decodes an image, in RGB and at its own size. The result is not cached."""
        return decode_image(self.file(digest))

    def tensors(self, digest: str) -> dict[str, Tensor]:
        """Returns the processor's outputs for this image alone, on the host. Do not change them in place.

        They are the model's keyword arguments for a batch with one image, such as `pixel_values` and
        `image_grid_thw`, without those that have an entry for each token.
        """
        if digest in self._cache:
            self._cache.move_to_end(digest)
            return self._cache[digest]
        tensors = self._process(digest)
        self._cache[digest] = tensors
        self._free_cache_bytes -= _num_bytes(tensors)
        while self._free_cache_bytes < 0 and len(self._cache) > 1:
            _, oldest = self._cache.popitem(last=False)
            self._free_cache_bytes += _num_bytes(oldest)
        return tensors

    def fetch(self, digests: Iterable[str], mesh: Any) -> None:
        """Makes these images available on this rank. All ranks must call it, each with its own digests."""
        missing_by_rank = mesh.all_gather_object(sorted({digest for digest in digests if digest not in self}))
        wanted = set().union(*missing_by_rank)
        if not wanted:
            return
        own_sizes = {digest: len(self.file(digest)) for digest in wanted if digest in self._own_files}
        sizes_by_rank = mesh.all_gather_object(own_sizes)
        owners = {digest: rank for rank, sizes in enumerate(sizes_by_rank) for digest in sizes}
        if len(owners) < len(wanted):
            raise UserError(f"No rank has the image {min(wanted - owners.keys())} any more.")

        # Both ends of a transfer list its files in the same order, so each pair of ranks needs one message.
        transfers = []
        received: list[tuple[str, Tensor]] = []
        for peer in range(mesh.size):
            outgoing = [digest for digest in missing_by_rank[peer] if owners[digest] == mesh.rank]
            if outgoing:
                data = bytearray().join(self.file(digest) for digest in outgoing)
                transfers.append(dist.isend(torch.frombuffer(data, dtype=torch.uint8), peer))
            incoming = [digest for digest in missing_by_rank[mesh.rank] if owners[digest] == peer]
            if incoming:
                sizes = [sizes_by_rank[peer][digest] for digest in incoming]
                buffer = torch.empty(sum(sizes), dtype=torch.uint8)
                transfers.append(dist.irecv(buffer, peer))
                received += zip(incoming, buffer.split(sizes), strict=True)
        with mesh.traffic.timed("objects", sum(part.nbytes for _, part in received)):
            for transfer in transfers:
                assert transfer is not None
                transfer.wait()
        self.add_files({digest: part.numpy().tobytes() for digest, part in received})

    def _source_of(self, digest: str) -> ImageSource | None:
        return next((source for source in self._sources if digest in source), None)

    def _process(self, digest: str) -> dict[str, Tensor]:
        try:
            picture = self.picture(digest)
            processed = self.processor.process(picture)
            if processed.expansion != self.processor.expansion(*picture.size):
                raise UserError(
                    "the model's processor gives images of one size different tokens, which is not supported."
                )
        except UserError as error:
            source = self._source_of(digest)
            place = source.place(digest) if source else "An image of an episode"
            raise UserError(f"{place}: {error}") from None
        self.num_processed += 1
        return processed.tensors


def _num_bytes(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
