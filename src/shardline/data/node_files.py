"""Lists of Python objects in temporary files. One rank writes each, and all ranks of its node map it."""

import mmap
import os
import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable
from typing import IO, Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardline.data.prompts import Ranks
from shardline.errors import UserError

T = TypeVar("T")


class Node:
    """The ranks that share this rank's machine, and so its temporary files. Creating it is collective."""

    def __init__(self, mesh: Ranks) -> None:
        self.mesh = mesh
        # The ranks of a node are consecutive.
        is_first = mesh.all_gather_object(mesh.rank == 0 or os.environ.get("LOCAL_RANK", "0") == "0")
        first_ranks = [rank for rank in range(mesh.size) if is_first[rank]]
        start = max(rank for rank in first_ranks if rank <= mesh.rank)
        stop = min((rank for rank in first_ranks if rank > mesh.rank), default=mesh.size)
        self.ranks = range(start, stop)
        self.local_rank = mesh.rank - start

    def gather(self, compute: Callable[[], T]) -> list[T]:
        """Returns the results of this node's ranks. A UserError of any rank of the job is raised on all."""
        outcome: T | UserError
        try:
            outcome = compute()
        except UserError as error:
            outcome = error
        outcomes = self.mesh.all_gather_object(outcome)
        for other in outcomes:
            if isinstance(other, UserError):
                raise other
        return outcomes[self.ranks.start : self.ranks.stop]

    def share(self, items: Iterable[T]) -> list["MappedList[T]"]:
        """Writes this rank's items, and returns those of each rank of the node. Collective."""
        with tempfile.NamedTemporaryFile(prefix="shardline-examples-") as file:
            indices = self.gather(lambda: _write(items, file))
            lists: list[MappedList[T]] = [MappedList(index) for index in indices]
            # Once every rank has mapped the file, it can be deleted, so that a killed job leaves nothing.
            self.mesh.all_gather_object(None)
        return lists


class _FileIndex(NamedTuple):
    path: str
    offsets: NDArray[np.int64]  # [items + 1], in bytes


def _write(items: Iterable[Any], file: IO[bytes]) -> _FileIndex:
    offsets = array("q", [0])
    try:
        for item in items:
            offsets.append(offsets[-1] + file.write(pickle.dumps(item)))
        file.flush()
    except OSError as error:
        raise UserError(f"Cannot write the data to {file.name}: {error}. Set TMPDIR.") from None
    return _FileIndex(file.name, np.asarray(offsets))


class MappedList(Generic[T]):
    """Reads the items of a file by their index. The mapping stays valid after the file has been deleted."""

    def __init__(self, index: _FileIndex) -> None:
        self._offsets = index.offsets
        self._memory: mmap.mmap | bytes = b""  # An empty file cannot be mapped.
        if len(self):
            with open(index.path, "rb") as file:
                self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> T:
        start, end = self._offsets[index : index + 2]
        return pickle.loads(self._memory[start:end])  # safe, because this job has just written it
