"""Finds out where an engine keeps each weight, and proves that all of them were written.

No layout is written down here. The model's own `load_weights` runs once on tensors without data,
and its copies show which slice of which checkpoint tensor lands where. That covers fused, transposed,
replicated, padded and per-expert weights alike.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardline.compat import private_api
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard
from shardline.weights.reshard import Resharder, whole_tensors

log = logging.getLogger(__name__)
aten = torch.ops.aten


@dataclass
class Placement:
    targets: list[Shard] = field(default_factory=list)  # views into the engine's parameters
    fills: list[tuple[Tensor, float]] = field(default_factory=list)  # their padding
    whole: set[str] = field(default_factory=set)  # names with which the loader does more than copy slices


class WeightLoader:
    """Refreshes a model that lives in this process."""

    def __init__(self, engine: str, model: Any, mesh: Mesh, dtype: torch.dtype, bucket_bytes: int) -> None:
        self.engine = engine
        self.model, self.mesh, self.dtype, self.bucket_bytes = model, mesh, dtype, bucket_bytes
        self.layout, self.traced_for, self.resharder = Placement(), object(), Resharder(mesh, bucket_bytes)

    @torch.no_grad()
    def load(self, shards: list[Shard]) -> int:
        """Collective. Returns the bytes received."""
        places = [(weight.data_ptr(), weight.shape) for weight in self.model.parameters()]
        state = (places, [shard.name for shard in shards])
        if new := self.mesh.any(state != self.traced_for):
            _refuse_quantized(self.engine, self.model)
            self.layout, self.traced_for = self._agree_on_layout(shards), state
            mark_unwritten(self.model)
        for padding, value in self.layout.fills:
            padding.fill_(value)
        before = self.mesh.traffic.bytes.get("reshard", 0)
        self.resharder.fill(self.layout.targets, shards)
        if self.layout.whole:
            rest = [shard for shard in shards if shard.name in self.layout.whole]
            self.model.load_weights(whole_weights(rest, self.mesh, self.dtype, self.bucket_bytes))
        if new:
            require_written(self.engine, self.model)
        return self.mesh.traffic.bytes.get("reshard", 0) - before

    def _agree_on_layout(self, shards: list[Shard]) -> Placement:
        held = self.mesh.all_gather_object({shard.name: shard.shape for shard in shards})
        shapes = {name: shape for part in held for name, shape in part.items()}
        layout = trace(self.model, shapes, self.dtype)
        layout.whole = set().union(*self.mesh.all_gather_object(layout.whole))
        layout.targets = [target for target in layout.targets if target.name not in layout.whole]
        used = layout.whole | {target.name for target in layout.targets}
        unused = np.packbits([name not in used for name in shapes])  # as bits: every rank sends this list
        nowhere = np.unpackbits(np.bitwise_and.reduce(self.mesh.all_gather_object(unused)))
        if ignored := [name for name, bit in zip(shapes, nowhere, strict=False) if bit]:
            raise UserError(
                f"{self.engine} has no place for the actor's {_some(ignored)}. Set rollout.engine=torch."
            )
        return layout


def whole_weights(
    shards: list[Shard], mesh: Mesh, dtype: torch.dtype, bucket_bytes: int
) -> Iterator[tuple[str, Tensor]]:
    """Vectors are small and travel uncast, since the engine may keep a router's bias in float32."""
    yield from whole_tensors([shard for shard in shards if len(shard.shape) < 2], mesh, bucket_bytes)
    yield from whole_tensors([shard for shard in shards if len(shard.shape) >= 2], mesh, bucket_bytes, dtype)


def mark_unwritten(model: nn.Module) -> None:
    for weight in _floats(model).values():
        weight.fill_(torch.nan)


def require_written(engine: str, model: nn.Module) -> None:
    """An engine reports success for names that it ignores. A NaN that is left tells the truth."""
    _refuse_quantized(engine, model)
    if missed := [name for name, weight in _floats(model).items() if weight.amax().isnan()]:
        raise UserError(
            f"The actor's weights did not fill {engine}'s {_some(missed)}. "
            f"Either they hold NaN, or {engine} lays this model out differently: set rollout.engine=torch."
        )


def _refuse_quantized(engine: str, model: nn.Module) -> None:
    """Refuses one-byte weights. The actor has no scales for them, and the NaN check cannot cover them."""
    quantized = {
        name: weight.dtype
        for name, weight in model.named_parameters()
        if weight.dtype.itemsize == 1 and weight.dtype != torch.bool and weight.numel()
    }
    if quantized:
        dtype = next(iter(quantized.values()))
        raise UserError(
            f"{engine} keeps {_some(list(quantized))} in {dtype}: that dtype needs a scale, and quantized "
            "weights are not supported. Turn the engine's quantization off."
        )


def _floats(model: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint fills. vLLM's attention has scales of its own, under private names."""
    kinds = (torch.float32, torch.bfloat16, torch.float16)
    return {
        name: weight
        for name, weight in model.state_dict().items()
        if weight.dtype in kinds and weight.numel() and "._" not in name
    }


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def trace(model: Any, shapes: dict[str, tuple[int, ...]], dtype: torch.dtype) -> Placement:
    tracer = _Tracer(
        model, {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}
    )
    try:
        with tracer:
            model.load_weights(tracer.weights())
    except Exception as error:  # the loader needs real data; a real fault will show again then
        log.warning("The engine's layout of this model is unknown (%r), so it gets whole tensors.", error)
        return Placement(whole=set(shapes))
    return tracer.layout


class _Tracer(private_api.dispatch_mode()):  # type: ignore[misc]
    """Sees every operator that the loader calls."""

    def __init__(self, model: nn.Module, blanks: dict[str, Tensor]) -> None:
        super().__init__()
        self.blanks, self.layout = blanks, Placement()
        self.names = {private_api.storage_id(blank): name for name, blank in blanks.items()}
        self.parameters = {private_api.storage_id(parameter) for parameter in model.parameters()}
        self.current: list[str] = []

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, blank in self.blanks.items():
            self.current = [name]
            yield name, blank
        self.current = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        storages = [
            private_api.storage_id(leaf)
            for leaf in private_api.leaves((args, kwargs))
            if isinstance(leaf, Tensor)
        ]
        read = [self.names[key] for key in storages if key in self.names]
        if not func.is_view and (read or not self.parameters.isdisjoint(storages)):
            plain = storages[0] in self.parameters and self._record(func, read, *args[:2])
            self.layout.whole.update([] if plain else read + self.current)
        return args[0] if func is aten.copy_.default and args[1].is_meta else func(*args, **kwargs or {})

    def _record(self, func: Any, read: list[str], place: Tensor, value: Any = 0) -> bool:
        """Notes a write into a parameter. False if it is neither padding nor the copy of a slice."""
        if func in (aten.zero_.default, aten.fill_.Scalar):
            self.layout.fills.append((place, value))
        elif func is aten.copy_.default and read and (target := self._target(read[0], place, value)):
            self.layout.targets.append(target)
        else:
            return False
        return True

    def _target(self, name: str, place: Tensor, part: Tensor) -> Shard | None:
        """`place` with its dimensions in the checkpoint's order, if `part` is a slice of the tensor."""
        blank = self.blanks[name]
        if place.shape != part.shape or part.dtype != blank.dtype:
            return None
        offsets = np.unravel_index(int(part.storage_offset()) if part.numel() else 0, blank.shape)
        sizes, strides = [1] * blank.ndim, [1] * blank.ndim
        free = {stride: dim for dim, stride in enumerate(blank.stride()) if blank.shape[dim] > 1}
        for size, stride, place_stride in zip(part.shape, part.stride(), place.stride(), strict=True):
            if size != 1:
                dim = free.pop(stride, None)
                if dim is None or offsets[dim] + size > blank.shape[dim]:
                    return None
                sizes[dim], strides[dim] = size, place_stride
        return Shard(name, tuple(blank.shape), tuple(map(int, offsets)), place.as_strided(sizes, strides))
