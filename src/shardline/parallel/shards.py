"""A rank's piece of a parameter. Loading, resharding and export see every layout only as these."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardline.compat import private_api


@dataclass(frozen=True)
class Shard:
    name: str
    shape: tuple[int, ...]  # of the whole parameter
    offsets: tuple[int, ...]  # of this piece within it
    tensor: Tensor  # a view: writing to it changes the parameter
    update: tuple[Tensor, Tensor] | None = None  # an adapter's factors, whose product adds to this piece

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offsets, self.tensor.shape, strict=True))

    def cut(self, index: tuple[int | slice, ...]) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """A part of the piece, and its update. `index` has an entry for every dimension."""
        if self.update is None:
            return self.tensor[index], None
        (left, right), (*experts, rows, columns) = self.update, index
        return self.tensor[index], (left[(*experts, rows)], right[(*experts, slice(None), columns)])

    def values(self, index: tuple[slice, ...]) -> Tensor:
        """A part with its update merged in: out of place, as taking it off again would round."""
        part, update = self.cut(index)
        if update is None:
            return part
        return (update[0] @ update[1]).to(part.device).add_(part)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_of(name: str, parameter: Tensor) -> Shard:
    tensor, shape = parameter.detach(), tuple(parameter.shape)
    if not isinstance(tensor, DTensor):
        return Shard(name, shape, (0,) * len(shape), tensor)
    return Shard(name, shape, private_api.shard_offsets(tensor), tensor.to_local())


def held_shards(parameters: Iterable[tuple[str, Tensor]]) -> list[Shard]:
    """The local pieces of these parameters that are not empty."""
    shards = (shard_of(name, parameter) for name, parameter in parameters)
    return [shard for shard in shards if shard.tensor.numel()]
