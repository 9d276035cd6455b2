"""A temporary file of records. One rank of each node writes it, and all ranks of the node map it.

Records are pickled in blocks, so that any of them can be read without an object per row in each process.
"""

import hashlib
import mmap
import pickle
import zlib
from array import array
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.config.schema import DataConfig
from shardline.data.records import LocatedRecord, Record

BLOCK_ROWS = 16


class EntryEnd(NamedTuple):
    """Where the rows of one entry of data.train or data.validation end."""

    name: str
    end: int


@dataclass(frozen=True)
class RecordIndex:
    """What the rank that wrote a record file tells the other ranks about it."""

    path: str
    digest: str  # of all records
    num_rows: int
    block_offsets: NDArray[np.int64]  # [num_blocks + 1], in bytes
    may_be_overlong: NDArray[np.uint8]  # one bit per row
    checksums: NDArray[np.uint32]  # [num_rows], which tell a resumed run which rows have changed
    entries: list[EntryEnd]
    columns: set[str]  # the names that any row has, apart from the prompt's


class RecordWriter:
    def __init__(self, file: IO[bytes], config: DataConfig) -> None:
        self._file = file
        self._config = config
        self._block: list[tuple[Any, ...]] = []
        self._block_offsets = array("q", [0])
        self._digest = hashlib.sha256()
        self._checksums = array("I")
        self._may_be_overlong = bytearray()
        self._entries: list[EntryEnd] = []
        self._columns: set[str] = set()

    def add(self, located: LocatedRecord, may_be_overlong: bool) -> None:
        record = located.record
        self._may_be_overlong.append(may_be_overlong)
        self._columns.update(record.extra)
        if record.answer is not None:
            self._columns.add(self._config.answer_key)
        if record.source:
            self._columns.add(self._config.source_key)
        self._block.append((tuple(record), *located[1:]))  # plain tuples pickle several times faster
        if len(self._block) == BLOCK_ROWS:
            self._write_block()

    def end_entry(self, name: str) -> None:
        self._entries.append(EntryEnd(name, len(self._may_be_overlong)))

    def finish(self) -> RecordIndex:
        if self._block:
            self._write_block()
        self._file.flush()
        return RecordIndex(
            path=self._file.name,
            digest=self._digest.hexdigest(),
            num_rows=len(self._may_be_overlong),
            block_offsets=np.asarray(self._block_offsets),
            may_be_overlong=np.packbits(np.frombuffer(self._may_be_overlong, dtype=np.uint8)),
            checksums=np.asarray(self._checksums),
            entries=self._entries,
            columns=set(map(str, self._columns)),
        )

    def _write_block(self) -> None:
        # Checkpoints hold the digest and the checksums, so these bytes must never change.
        serialized = [ascii(row[0]).encode() for row in self._block]
        self._digest.update(b"[%b]" % b", ".join(serialized))
        self._checksums.extend(map(zlib.crc32, serialized))

        num_bytes = self._file.write(pickle.dumps(self._block))
        self._block_offsets.append(self._block_offsets[-1] + num_bytes)
        self._block = []


class RecordFile:
    """Reads records by their row. The mapping stays valid after the file has been deleted."""

    def __init__(self, index: RecordIndex) -> None:
        self.index = index
        with open(index.path, "rb") as file:
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def read(self, row: int) -> LocatedRecord:
        block_number, index_in_block = divmod(row, BLOCK_ROWS)
        start, end = self.index.block_offsets[block_number : block_number + 2]
        block = pickle.loads(self._memory[start:end])  # safe, because this job has just written it
        record, *details = block[index_in_block]
        return LocatedRecord(Record(*record), *details)
