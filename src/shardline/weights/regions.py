"""Rectangular regions of tensors, and which rank holds which.

A region is a (start, stop) pair for each dimension of the whole tensor. `((0, 32), (16, 64))` stands for
`tensor[0:32, 16:64]`.

*Sources* are the shards that hold the values, and *targets* the shards that are to be filled. The *catalog*
lists the sources of all ranks.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from shardline.errors import UserError
from shardline.parallel.mesh import Communicator
from shardline.parallel.shards import Shard

Region = tuple[tuple[int, int], ...]
# The ranks that hold a region, each with the index of that shard in its list of sources.
Holders = dict[int, int]


class ShardSpec(NamedTuple):
    """A shard without its data."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    dtype: torch.dtype
    region: Region


@dataclass
class CatalogEntry:
    """Where the shards of one tensor are."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    holders: dict[Region, Holders] = field(default_factory=dict)


def region_of(shard: Shard) -> Region:
    return tuple((dim_slice.start, dim_slice.stop) for dim_slice in shard.slices)


def region_numel(region: Region) -> int:
    return math.prod(stop - start for start, stop in region)


def shard_specs(shards: list[Shard]) -> list[ShardSpec]:
    return [
        ShardSpec(shard.name, tuple(shard.shape), shard.tensor.dtype, region_of(shard)) for shard in shards
    ]


def region_view(shard: Shard, region: Region) -> Tensor:
    """Returns a view for writing to a region that lies within the shard."""
    return shard.tensor[_local_slices(shard, region)]


def region_values(shard: Shard, region: Region) -> Tensor:
    """Returns the values of a region that lies within the shard, with its LoRA update merged in."""
    return shard.values(_local_slices(shard, region))


def _local_slices(shard: Shard, region: Region) -> tuple[slice, ...]:
    bounds_and_offsets = zip(region, shard.offsets, strict=True)
    return tuple(slice(start - offset, stop - offset) for (start, stop), offset in bounds_and_offsets)


def gather_catalog(sources: list[Shard], mesh: Communicator) -> dict[str, CatalogEntry]:
    """Tells every rank where all ranks' sources are, by tensor name. This is a collective call."""
    catalog: dict[str, CatalogEntry] = {}
    for rank, specs in enumerate(mesh.all_gather_object(shard_specs(sources))):
        for index, spec in enumerate(specs):
            entry = catalog.setdefault(spec.name, CatalogEntry(spec.shape, spec.dtype))
            entry.holders.setdefault(spec.region, {})[rank] = index
    return catalog


def check_cast(name: str, source: torch.dtype, target: torch.dtype) -> None:
    """Refuses to cast a float to FP8 or to an integer, which represent a weight only with a scale."""
    is_wide_float = target.is_floating_point and target.itemsize >= 2
    if source.is_floating_point and target != source and not is_wide_float:
        raise UserError(
            f"Cannot copy {name} from {source} to {target}: that dtype needs a scale, and quantized "
            "weights are not supported. Turn the engine's quantization off."
        )


def choose_sender(holders: Holders, receiver: int, world_size: int) -> int:
    """Picks the rank that sends a region. A receiver that holds it takes it from itself.

    Otherwise neighbouring receivers use the same replica. That spreads the sending over the replicas, and
    tends to keep it within a node.
    """
    if receiver in holders:
        return receiver
    return list(holders)[receiver * len(holders) // world_size]


def cover_target(target: Shard, entry: CatalogEntry | None, receiver: int) -> list[tuple[Region, Holders]]:
    """Cuts a target into disjoint regions, each of which lies within one source shard.

    The shards that `receiver` holds itself are used first. Raises `LookupError` if the sources do not cover
    the target.
    """
    if entry is None:
        raise LookupError(f"no rank holds {target.name}")
    if entry.shape != tuple(target.shape):
        raise LookupError(f"{target.name} has the shape {entry.shape}, not {tuple(target.shape)}")

    covered = []
    uncovered = [region_of(target)] if target.tensor.numel() else []
    local_first = sorted(entry.holders, key=lambda region: receiver not in entry.holders[region])
    for source_region in local_first:
        still_uncovered = []
        for region in uncovered:
            overlap = _intersect(region, source_region)
            if overlap is None:
                still_uncovered.append(region)
            else:
                covered.append((overlap, entry.holders[source_region]))
                still_uncovered += _subtract(region, overlap)
        uncovered = still_uncovered
    if uncovered:
        raise LookupError(f"no rank holds the part {uncovered[0]} of {target.name}")
    return covered


def _intersect(first: Region, second: Region) -> Region | None:
    overlap = []
    for (first_start, first_stop), (second_start, second_stop) in zip(first, second, strict=True):
        start = max(first_start, second_start)
        stop = min(first_stop, second_stop)
        if start >= stop:
            return None
        overlap.append((start, stop))
    return tuple(overlap)


def _subtract(outer: Region, inner: Region) -> list[Region]:
    """Cuts what is left of `outer` around `inner` into disjoint regions, up to two for each dimension."""
    remainder = []
    for dim, (outer_start, outer_stop) in enumerate(outer):
        inner_start, inner_stop = inner[dim]
        for start, stop in ((outer_start, inner_start), (inner_stop, outer_stop)):
            if start < stop:
                remainder.append((*inner[:dim], (start, stop), *outer[dim + 1 :]))
    return remainder
