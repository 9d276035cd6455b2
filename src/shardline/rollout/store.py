"""Lets engines share counters and progress while they generate.

Engines run at their own pace, so a collective would make all of them wait for the slowest. They use the
job's key-value store (torch's `TCPStore`) instead.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from shardline.compat import private_api
from shardline.parallel.mesh import Mesh


class RoundStore:
    """The keys of one round of generation. All ranks pass the same `name`, which no other round uses."""

    def __init__(self, name: str, mesh: Mesh, ranks_per_engine: int) -> None:
        self.engine_index = mesh.rank // ranks_per_engine
        self.num_engines = mesh.size // ranks_per_engine
        self._mesh = mesh
        self._store = dist.PrefixStore(f"rollout/{name}", private_api.default_store())

    def claim(self, queue_index: int, count: int) -> range:
        """Reserves the next `count` positions in an engine's queue. No other caller gets the same ones."""
        end = sys.maxsize  # If the store is gone, the result lies past the end of any queue.
        with self._shutdown_if_disconnected():
            end = self._store.add(f"queue/{queue_index}", count)
        return range(end - count, end)

    def empty_queues(self) -> None:
        """Claims all episodes that no engine has started, so that a failed round ends soon."""
        for index in range(self.num_engines):
            self.claim(index, 1 << 40)

    def publish(self, progress: NDArray[np.int32]) -> None:
        """Replaces the array that the other engines read from this one."""
        with self._shutdown_if_disconnected():
            self._store.set(f"progress/{self.engine_index}", progress.tobytes())  # type: ignore[arg-type]

    def read_others(self) -> list[NDArray[np.int32]]:
        """Returns the flattened arrays of the other engines, or nothing until all of them have published."""
        keys = [f"progress/{index}" for index in range(self.num_engines) if index != self.engine_index]
        with self._shutdown_if_disconnected():
            if self._store.check(keys):
                return [np.frombuffer(value, np.int32) for value in self._store.multi_get(keys)]
        return []

    def close(self) -> None:
        """Deletes the keys. Call it after a collective, when no engine can still be using them."""
        if not self._mesh.is_rank0:
            return
        with self._shutdown_if_disconnected():
            for index in range(self.num_engines):
                self._store.delete_key(f"queue/{index}")
                self._store.delete_key(f"progress/{index}")

    @contextmanager
    def _shutdown_if_disconnected(self) -> Iterator[None]:
        """The store dies with the torchrun that hosts it. The ranks can still save if they stop at once."""
        try:
            yield
        except dist.DistNetworkError:
            self._mesh.heartbeat.shutdown_requested = True
