"""Finds out where SGLang or vLLM keeps each weight, and checks that all of them were written.

No model's layout is written down here. Instead, the engine model's own `load_weights` runs once on meta
tensors, which have no data, while a dispatch mode watches its operators. Suppose that the loader does this:

    qkv_proj.weight[64:96].copy_(checkpoint["k_proj.weight"][32:64])

The trace records that view of `qkv_proj.weight` as a `Shard` of `k_proj.weight`, at row 32. From then on,
the reshard writes straight into the view. This covers fused, transposed, replicated, padded and per-expert
weights alike. If the loader does more with a tensor than copy slices of it, that tensor is gathered whole and
passed to `load_weights` at every update.

An engine reports success even for names that it ignores. So before the first update its weights are filled
with NaN, and afterwards none may be left.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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

NAN_CHECKED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_NAMES_SHOWN = 3


class Padding(NamedTuple):
    """A part of an engine's parameter that the loader sets to a constant."""

    view: Tensor
    value: float


@dataclass
class EngineLayout:
    """Where the checkpoint's tensors go in an engine's model."""

    # Views of the engine's parameters, each named after the checkpoint tensor that it is a slice of.
    targets: list[Shard] = field(default_factory=list)
    # The parts of the parameters that no tensor fills.
    paddings: list[Padding] = field(default_factory=list)
    # The names of the tensors that have to go through `load_weights` whole.
    whole: set[str] = field(default_factory=set)


class WeightLoader:
    """Updates the weights of an engine's model that lives in this process.

    Args:
        engine: The engine's name, for messages.
        model: The engine's model, which has a `load_weights` method.
        mesh: All ranks of the run.
        dtype: The dtype of the engine's weights.
        bucket_bytes: About the most that a rank receives at once.
        unused: Matches the names of the engine's weights that are never read, and so need not be written.
    """

    def __init__(
        self,
        engine: str,
        model: Any,
        mesh: Mesh,
        dtype: torch.dtype,
        bucket_bytes: int,
        unused: re.Pattern[str] | None = None,
    ) -> None:
        self.unused = unused
        self.engine = engine
        self.model = model
        self.mesh = mesh
        self.dtype = dtype
        self.bucket_bytes = bucket_bytes
        self.resharder = Resharder(mesh, bucket_bytes)
        self.layout = EngineLayout()
        # The parameters' addresses and the shards' names at the last trace. The layout holds views of the
        # parameters, so it is valid only while these stay the same.
        self.traced_for: object = None

    @torch.no_grad()
    def load(self, shards: list[Shard]) -> int:
        """Overwrites all weights, and returns the number of bytes received. This is a collective call."""
        addresses = [(parameter.data_ptr(), parameter.shape) for parameter in self.model.parameters()]
        fingerprint = (addresses, [shard.name for shard in shards])
        needs_trace = self.mesh.any(fingerprint != self.traced_for)
        if needs_trace:
            _refuse_quantized(self.engine, self.model)
            self.layout = self._trace_on_all_ranks(shards)
            self.traced_for = fingerprint
            mark_unwritten(self.model)

        for padding in self.layout.paddings:
            padding.view.fill_(padding.value)
        bytes_before = self.mesh.traffic.bytes.get("reshard", 0)
        self.resharder.fill(self.layout.targets, shards)
        if self.layout.whole:
            to_gather = [shard for shard in shards if shard.name in self.layout.whole]
            self.model.load_weights(whole_weights(to_gather, self.mesh, self.dtype, self.bucket_bytes))

        if needs_trace:
            require_written(self.engine, self.model, self.unused)
        return self.mesh.traffic.bytes.get("reshard", 0) - bytes_before

    def _trace_on_all_ranks(self, shards: list[Shard]) -> EngineLayout:
        shapes: dict[str, tuple[int, ...]] = {}
        for rank_shapes in self.mesh.all_gather_object({shard.name: shard.shape for shard in shards}):
            shapes |= rank_shapes
        layout = trace(self.model, shapes, self.dtype)

        # Gathering a tensor is collective, so if one rank needs it whole, all ranks take it whole.
        layout.whole = set().union(*self.mesh.all_gather_object(layout.whole))
        layout.targets = [target for target in layout.targets if target.name not in layout.whole]
        self._require_used(list(shapes), layout)
        return layout

    def _require_used(self, names: list[str], layout: EngineLayout) -> None:
        """Checks that each of the actor's tensors is used by the engine on at least one rank."""
        used = layout.whole | {target.name for target in layout.targets}
        unused_here = np.packbits([name not in used for name in names])  # as bits, since every rank sends it
        unused_everywhere = np.unpackbits(np.bitwise_and.reduce(self.mesh.all_gather_object(unused_here)))
        ignored = [name for name, unused in zip(names, unused_everywhere, strict=False) if unused]
        if ignored:
            raise UserError(
                f"{self.engine} has no place for the actor's {_list_names(ignored)}. "
                "Set rollout.engine=torch."
            )


def whole_weights(
    shards: list[Shard], mesh: Mesh, dtype: torch.dtype, bucket_bytes: int
) -> Iterator[tuple[str, Tensor]]:
    """Yields whole tensors for an engine's `load_weights`, with the matrices cast to `dtype`.

    Vectors are small, and are not cast because the engine may keep a router's bias in float32.
    """
    vectors = [shard for shard in shards if len(shard.shape) < 2]
    matrices = [shard for shard in shards if len(shard.shape) >= 2]
    yield from whole_tensors(vectors, mesh, bucket_bytes)
    yield from whole_tensors(matrices, mesh, bucket_bytes, dtype)


def mark_unwritten(model: nn.Module) -> None:
    """Fills the weights with NaN, so that `require_written` can find those that an update has missed."""
    for weight in _float_weights(model).values():
        weight.fill_(torch.nan)


def require_written(engine: str, model: nn.Module, unused: re.Pattern[str] | None = None) -> None:
    """Raises an error if a weight still holds a NaN, or has a dtype that this check cannot cover."""
    _refuse_quantized(engine, model)
    unwritten = [name for name, weight in _float_weights(model).items() if weight.amax().isnan()]
    if unused:
        unwritten = [name for name in unwritten if not unused.search(name)]
    if unwritten:
        raise UserError(
            f"The actor's weights did not fill {engine}'s {_list_names(unwritten)}. Either they hold NaN, or "
            f"{engine} lays this model out differently. In that case, set rollout.engine=torch."
        )


def quantized_parameters(model: nn.Module) -> dict[str, torch.dtype]:
    """FP8, int8 and the packed 4-bit types all take one byte. Wider integers may be index tables."""
    return {
        name: weight.dtype
        for name, weight in model.named_parameters()
        if weight.dtype.itemsize == 1 and weight.dtype != torch.bool and weight.numel()
    }


def _refuse_quantized(engine: str, model: nn.Module) -> None:
    """Refuses quantized weights, because the actor has no scales for them."""
    quantized = quantized_parameters(model)
    if quantized:
        dtype = next(iter(quantized.values()))
        raise UserError(
            f"{engine} keeps {_list_names(list(quantized))} in {dtype}: that dtype needs a scale, and "
            "quantized weights are not supported. Turn the engine's quantization off."
        )


def _float_weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns the floating-point tensors that a checkpoint fills."""
    weights = {}
    for name, weight in model.state_dict().items():
        is_private = "._" in name  # such as the scales of vLLM's attention layers
        if weight.dtype in NAN_CHECKED_DTYPES and weight.numel() and not is_private:
            weights[name] = weight
    return weights


def _list_names(names: list[str]) -> str:
    text = ", ".join(names[:MAX_NAMES_SHOWN])
    if len(names) > MAX_NAMES_SHOWN:
        text += f" and {len(names) - MAX_NAMES_SHOWN} more"
    return text


def trace(model: Any, shapes: dict[str, tuple[int, ...]], dtype: torch.dtype) -> EngineLayout:
    """Runs the model's `load_weights` on meta tensors of these names and shapes, and returns its layout."""
    placeholders = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}
    tracer = _Tracer(model, placeholders)
    try:
        with tracer:
            model.load_weights(tracer.weights())
    except Exception as error:
        # The loader may need real data. If something else is wrong, it will fail again when it gets them.
        log.warning(
            "The engine's weight loader could not be traced (%r), so weight updates send whole tensors, "
            "which is slower.",
            error,
        )
        return EngineLayout(whole=set(shapes))
    return tracer.layout


class _Tracer(private_api.dispatch_mode()):  # type: ignore[misc]
    """Sees every operator that the loader calls. It recognizes tensors and their views by their storage."""

    def __init__(self, model: nn.Module, placeholders: dict[str, Tensor]) -> None:
        super().__init__()
        self.placeholders = placeholders
        self.name_by_storage = {private_api.storage_id(tensor): name for name, tensor in placeholders.items()}
        self.parameter_storages = {private_api.storage_id(parameter) for parameter in model.parameters()}
        self.layout = EngineLayout()
        self.current_name: str | None = None  # of the tensor that the loader was given last

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The argument for `load_weights`."""
        for name, placeholder in self.placeholders.items():
            self.current_name = name
            yield name, placeholder
        self.current_name = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self._observe(func, args, kwargs)
        if func is aten.copy_.default and args[1].is_meta:
            return args[0]  # there is no data to copy
        return func(*args, **(kwargs or {}))

    def _observe(self, func: Any, args: Any, kwargs: Any) -> None:
        tensors = [leaf for leaf in private_api.leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        storages = [private_api.storage_id(tensor) for tensor in tensors]
        names_read = [
            self.name_by_storage[storage] for storage in storages if storage in self.name_by_storage
        ]
        if not names_read and self.parameter_storages.isdisjoint(storages):
            return

        writes_parameter = storages[0] in self.parameter_storages
        if writes_parameter and self._record_write(func, names_read, *args[:2]):
            return
        # The loader computes something, so it has to run on the real tensors. The operator may name only a
        # parameter, so the tensor that is being loaded counts too.
        self.layout.whole.update(names_read)
        if self.current_name is not None:
            self.layout.whole.add(self.current_name)

    def _record_write(self, func: Any, names_read: list[str], destination: Tensor, value: Any = 0) -> bool:
        """Records a write to a parameter. Returns False if it is neither padding nor the copy of a slice.

        `value` is the operator's second argument: the source of `copy_` or the number of `fill_`. `zero_` has
        none.
        """
        if func in (aten.zero_.default, aten.fill_.Scalar):
            self.layout.paddings.append(Padding(destination, value))
            return True
        if func is aten.copy_.default and names_read:
            target = self._as_shard(names_read[0], destination, value)
            if target is not None:
                self.layout.targets.append(target)
                return True
        return False

    def _as_shard(self, name: str, destination: Tensor, source: Tensor) -> Shard | None:
        """Describes `destination.copy_(source)` as a shard, if `source` is a slice of the tensor `name`.

        The source may be transposed or may lack dimensions of size 1. Its strides tell which dimension of
        the whole tensor each of its own is, and the shard views the destination in that order.
        """
        whole = self.placeholders[name]
        if destination.shape != source.shape or source.dtype != whole.dtype:
            return None
        first_element = int(source.storage_offset()) if source.numel() else 0
        offsets = tuple(map(int, np.unravel_index(first_element, whole.shape)))

        # The dimensions of the whole tensor that no dimension of the source has matched yet, by stride.
        unmatched_dims = {stride: dim for dim, stride in enumerate(whole.stride()) if whole.shape[dim] > 1}
        sizes = [1] * whole.ndim
        strides = [1] * whole.ndim
        for source_dim, size in enumerate(source.shape):
            if size == 1:
                continue
            dim = unmatched_dims.pop(source.stride(source_dim), None)
            if dim is None or offsets[dim] + size > whole.shape[dim]:
                return None
            sizes[dim] = size
            strides[dim] = destination.stride(source_dim)
        return Shard(name, tuple(whole.shape), offsets, destination.as_strided(sizes, strides))
