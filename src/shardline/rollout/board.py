"""How engines tell each other things while they sample: through the job's store, never by a collective."""

import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from shardline.compat import private_api
from shardline.parallel.mesh import Mesh


class Board:
    """For one round of sampling. Making it and closing it are collective."""

    def __init__(self, mesh: Mesh, engine_ranks: int) -> None:
        self.engine, self.engines, self.is_rank0 = (
            mesh.rank // engine_ranks,
            mesh.size // engine_ranks,
            mesh.is_rank0,
        )
        name = mesh.all_gather_object(uuid.uuid4().hex)[0]  # the store may outlive a restart
        self.store = dist.PrefixStore(f"board/{name}", private_api.default_store())
        self.heartbeat = mesh.heartbeat

    @contextmanager
    def _unless_gone(self) -> Iterator[None]:
        """The store ends with the torchrun that holds it. The ranks can still save, if they hurry."""
        try:
            yield
        except dist.DistNetworkError:
            self.heartbeat.shutdown_requested = True

    def claim(self, queue: int, count: int) -> range:
        """The next places in an engine's queue, which no other engine gets."""
        end = sys.maxsize
        with self._unless_gone():
            end = self.store.add(f"queue/{queue}", count)
        return range(end - count, end)

    def post(self, numbers: NDArray[np.int32]) -> None:
        with self._unless_gone():
            self.store.set(f"post/{self.engine}", numbers.tobytes())  # type: ignore[arg-type]

    def read_others(self) -> list[NDArray[np.int32]] | None:
        """For several engines. None until all have posted."""
        keys = [f"post/{engine}" for engine in range(self.engines) if engine != self.engine]
        with self._unless_gone():
            if self.store.check(keys):
                return [np.frombuffer(each, np.int32) for each in self.store.multi_get(keys)]
        return None

    def close(self) -> None:
        """After a collective that all engines have joined."""
        with self._unless_gone():
            for engine in range(self.engines) if self.is_rank0 else ():
                self.store.delete_key(f"queue/{engine}")
                self.store.delete_key(f"post/{engine}")
