"""The piece of a parameter that a rank holds.

Loading, resharding and export work only with these pieces, so they need not know the parallel layout.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardline.compat import private_api


@dataclass(frozen=True)
class Shard:
    """A rectangular piece of a parameter."""

    name: str  # of the parameter
    shape: tuple[int, ...]  # of the whole parameter
    offsets: tuple[int, ...]  # where the piece starts in each dimension of the whole parameter
    tensor: Tensor  # a view, so writing to it changes the parameter
    # LoRA factors [..., rows, rank] and [..., rank, columns], whose product is to be added to the piece.
    lora_factors: tuple[Tensor, Tensor] | None = None

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that selects this piece from the whole parameter."""
        extents = zip(self.offsets, self.tensor.shape, strict=True)
        return tuple(slice(offset, offset + size) for offset, size in extents)

    def cut(self, index: tuple[int | slice, ...]) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """Returns `tensor[index]` and the factors of its update. `index` has an entry for every dimension."""
        if self.lora_factors is None:
            return self.tensor[index], None
        left, right = self.lora_factors
        *experts, rows, columns = index
        left = left[(*experts, rows)]
        right = right[(*experts, slice(None), columns)]
        return self.tensor[index], (left, right)

    def values(self, index: tuple[slice, ...]) -> Tensor:
        """Returns `tensor[index]` with the update added.

        The parameter is not changed, because subtracting the update again would leave rounding errors in it.
        """
        part, update = self.cut(index)
        if update is None:
            return part
        left, right = update
        return (left @ right).to(part.device).add_(part)


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's piece of a DTensor, and anything else unchanged."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_of(name: str, parameter: Tensor) -> Shard:
    """Returns this rank's piece of the parameter, which may be all of it or empty."""
    tensor = parameter.detach()
    shape = tuple(parameter.shape)
    if not isinstance(tensor, DTensor):
        return Shard(name, shape, (0,) * len(shape), tensor)
    return Shard(name, shape, private_api.shard_offsets(tensor), tensor.to_local())


def local_shards(parameters: Iterable[tuple[str, Tensor]]) -> list[Shard]:
    """Returns this rank's pieces of the named parameters, leaving out empty ones."""
    shards = (shard_of(name, parameter) for name, parameter in parameters)
    return [shard for shard in shards if shard.tensor.numel()]
