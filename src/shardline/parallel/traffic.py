"""Measures the time and bytes of collectives."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.parallel import flat
from shardline.runtime.device import moment, seconds_between


class _Span(NamedTuple):
    """The time during which one collective ran."""

    kind: str
    start: Any  # a `moment` (a CUDA event or a clock time), or seconds once `Traffic.drain` has read it
    end: Any


class Traffic:
    """Records this rank's collectives by kind, such as "all_gather" or "pipeline"."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.bytes: dict[str, int] = {}  # received since the start of the run, by kind
        self._spans: list[_Span] = []  # since the last `drain`

    @contextmanager
    def timed(self, kind: str, size: int = 0) -> Iterator[None]:
        """Wraps one blocking collective, in which this rank receives `size` bytes."""
        start = moment(self.device)
        yield
        self.record(kind, size, start)

    def watch(self, module: Any, replicas: int) -> None:
        """Records the collectives of an FSDP2 unit from now on, and runs them through `flat`."""
        reduce_scatter = _ReduceScatter(self)
        module.set_custom_all_gather(_AllGather(self))
        module.set_custom_reduce_scatter(reduce_scatter)

        def record_all_reduce(summed: Tensor) -> None:
            # FSDP2 all-reduces over the replicas right after the reduce-scatter, and then calls this hook.
            self.record("all_reduce", _ring_all_reduce_bytes(summed, replicas), reduce_scatter.last_active)

        if replicas > 1:
            module.set_all_reduce_hook(record_all_reduce)

    def all_reduce(self, tensor: Tensor, op: Any, group: Any, kind: str = "all_reduce") -> None:
        """Runs an all-reduce in place, and records it."""
        with self.timed(kind, _ring_all_reduce_bytes(tensor, dist.get_world_size(group))):
            dist.all_reduce(tensor, op, group)

    def record(self, kind: str, size: int, start: Any) -> None:
        """Records a collective that began at the moment `start`, ends now, and received `size` bytes."""
        self.bytes[kind] = self.bytes.get(kind, 0) + size
        self._spans.append(_Span(kind, start, moment(self.device)))

    def drain(self) -> tuple[dict[str, float], float]:
        """Summarizes the collectives since the last call. The device must have finished its work.

        Returns:
            The seconds spent in each kind of collective, and the seconds of the slowest all-gather. Streams
            overlap and spans may nest, so shared time counts only for the collective that started first.
        """
        origin = self._spans[0].start if self._spans else None
        spans = [
            _Span(span.kind, seconds_between(origin, span.start), seconds_between(origin, span.end))
            for span in self._spans
        ]
        self._spans = []

        seconds_by_kind: dict[str, float] = defaultdict(float)
        counted_until = -math.inf
        for span in sorted(spans, key=lambda span: span.start):
            seconds_by_kind[span.kind] += max(0.0, span.end - max(span.start, counted_until))
            counted_until = max(counted_until, span.end)
        all_gather_seconds = [span.end - span.start for span in spans if span.kind == "all_gather"]
        return seconds_by_kind, max(all_gather_seconds, default=0.0)


def _ring_all_reduce_bytes(tensor: Tensor, num_ranks: int) -> int:
    """Returns the bytes that each rank receives in a ring all-reduce of this tensor."""
    return 2 * tensor.nbytes * (num_ranks - 1) // num_ranks


class _FSDPCollective:
    """The base of the objects that FSDP2 calls to allocate a buffer and then to run a collective on it."""

    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic
        # The moment of the latest allocation or reduce-scatter. The replicas' all-reduce is timed from it.
        self.last_active: Any = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        self.last_active = moment(device)  # With a single shard, FSDP2 allocates but skips the collective.
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_FSDPCollective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        with self.traffic.timed("all_gather", output_tensor.nbytes - input_tensor.nbytes):
            return flat.all_gather(output_tensor, input_tensor, group, async_op)


class _ReduceScatter(_FSDPCollective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> Any:
        with self.traffic.timed("reduce_scatter", input_tensor.nbytes - output_tensor.nbytes):
            work = flat.reduce_scatter(output_tensor, input_tensor, op, group, async_op)
        self.last_active = moment(output_tensor.device)
        return work
