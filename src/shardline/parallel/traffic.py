"""Counts the time and bytes of collectives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.parallel import flat
from shardline.runtime.device import moment, seconds_between


class Traffic:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.bytes: dict[str, int] = {}  # received since the start, by kind
        self._spans: list[tuple[str, Any, Any]] = []

    @contextmanager
    def timed(self, kind: str, size: int = 0) -> Iterator[None]:
        """Wraps one blocking collective, in which this rank receives `size` bytes."""
        start = moment(self.device)
        yield
        self.record(kind, size, start)

    def watch(self, module: Any, replicas: int) -> None:
        """Counts this FSDP2 unit's collectives too."""
        scatter = _ReduceScatter(self)
        module.set_custom_all_gather(_AllGather(self))
        module.set_custom_reduce_scatter(scatter)
        if replicas > 1:  # their all-reduce follows the reduce-scatter, and the hook follows that
            module.set_all_reduce_hook(
                lambda summed: self.record("all_reduce", _ring_bytes(summed, replicas), scatter.latest)
            )

    def all_reduce(self, tensor: Tensor, op: Any, group: Any, kind: str = "all_reduce") -> None:
        with self.timed(kind, _ring_bytes(tensor, dist.get_world_size(group))):
            dist.all_reduce(tensor, op, group)

    def record(self, kind: str, size: int, start: Any) -> None:
        self.bytes[kind] = self.bytes.get(kind, 0) + size
        self._spans.append((kind, start, moment(self.device)))

    def drain(self) -> tuple[dict[str, float], float]:
        """Since the last call: the seconds with a collective under way, by kind, and the slowest all-gather.

        The device must have finished its work.
        """
        origin = self._spans[0][1] if self._spans else None
        spans = [(kind, seconds_between(origin, a), seconds_between(origin, b)) for kind, a, b in self._spans]
        self._spans = []
        seconds: dict[str, float] = defaultdict(float)
        reached = -float("inf")
        for kind, start, end in sorted(spans, key=lambda span: span[1]):
            seconds[kind] += max(0.0, end - max(start, reached))  # streams overlap, and spans may nest
            reached = max(reached, end)
        return seconds, max((end - start for kind, start, end in spans if kind == "all_gather"), default=0.0)


def _ring_bytes(tensor: Tensor, ranks: int) -> int:
    return 2 * tensor.nbytes * (ranks - 1) // ranks


class _Collective:
    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        self.latest = moment(device)  # with a single shard, nothing is scattered
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        with self.traffic.timed("all_gather", output_tensor.nbytes - input_tensor.nbytes):
            return flat.all_gather(output_tensor, input_tensor, group, async_op)


class _ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> Any:
        with self.traffic.timed("reduce_scatter", input_tensor.nbytes - output_tensor.nbytes):
            work = flat.reduce_scatter(output_tensor, input_tensor, op, group, async_op)
        self.latest = moment(output_tensor.device)
        return work
