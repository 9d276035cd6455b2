"""Moves weights from any layout to any other. Both are only lists of `Shard`s.

Each rank works out once which slices it needs from whom. What one rank then owes another is a flat
stream of numbers, and every round of all-to-all moves the same share of every stream: all links are
busy at once, and a bucket may end in the middle of a tensor.
"""

import math
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.errors import UserError
from shardline.parallel import flat
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard

Slice = tuple[tuple[int, int], ...]  # start and stop in each dimension of the whole tensor
Piece = tuple[int, Slice]  # a slice of the shard that has this index in its rank's list
BYTE_ALIGNMENT = 8  # bytes: any dtype can start at a multiple


@dataclass
class _Stored:
    """Where one tensor is: for each slice, the ranks that hold it and its index in their sources."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    holders: dict[Slice, dict[int, int]] = field(default_factory=dict)


@dataclass
class _Route:
    """The pieces of one dtype that this rank exchanges with each rank."""

    sends: list[list[Piece]]
    receives: list[list[Piece]]
    busiest: int  # the most elements that any rank sends or receives


class Resharder:
    """Keeps its plan for as long as the layouts stay the same."""

    def __init__(self, mesh: Mesh, bucket_bytes: int) -> None:
        self.mesh, self.bucket_bytes, self.layouts = mesh, bucket_bytes, object()

    @torch.no_grad()
    def fill(self, targets: list[Shard], sources: list[Shard]) -> int:
        """Fills every rank's targets from all ranks' sources. Collective. Returns the bytes received."""
        layouts = (_layout(sources), _layout(targets))
        if self.mesh.any(layouts != self.layouts):
            (self.copies, self.routes), self.layouts = _plan(sources, targets, self.mesh), layouts
        for source, (target, bounds) in self.copies:
            _view(targets[target], bounds).copy_(_values(sources[source], bounds))
        transfers = self.routes.items()
        return sum(
            _transfer(route, dtype, sources, targets, self.mesh, self.bucket_bytes)
            for dtype, route in transfers
        )


def whole_tensors(
    sources: list[Shard],
    mesh: Mesh,
    bucket_bytes: int,
    dtype: torch.dtype | None = None,
    only_rank: int | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in turn, with floats cast to `dtype`. Every rank must exhaust the iterator.

    They come on every rank's device, or else in the host memory of `only_rank` alone. A bucket holds whole
    tensors, so it may pass `bucket_bytes` by one.
    """
    bucket: dict[str, _Stored] = {}
    size, catalog = 0, _catalog(sources, mesh)
    for count, (name, stored) in enumerate(catalog.items(), 1):
        _check_cast(name, stored.dtype, dtype or stored.dtype)
        bucket[name] = replace(stored, dtype=dtype) if dtype and stored.dtype.is_floating_point else stored
        size += math.prod(stored.shape) * bucket[name].dtype.itemsize
        if size >= bucket_bytes or count == len(catalog):
            yield from _assemble(bucket, sources, mesh, only_rank)
            bucket, size = {}, 0


def _assemble(
    bucket: dict[str, _Stored], sources: list[Shard], mesh: Mesh, only_rank: int | None
) -> Iterator[tuple[str, Tensor]]:
    """All ranks know where each piece lies in one stream of bytes, in which every sender has a stretch."""
    device, keeps = mesh.device if only_rank is None else torch.device("cpu"), only_rank in (None, mesh.rank)
    wholes, pieces, sizes = {}, [], [0] * mesh.size
    for name, stored in bucket.items():
        whole = torch.empty(stored.shape, dtype=stored.dtype, device=device if keeps else "meta")
        target = wholes[name] = Shard(name, stored.shape, (0,) * whole.ndim, whole)
        for bounds, holders in _cover(target, stored, only_rank or 0):
            sender, place = _pick(holders, only_rank or 0, mesh.size), _view(target, bounds)
            pieces.append((sender, sizes[sender], holders[sender], bounds, place))
            sizes[sender] += -(-place.nbytes // BYTE_ALIGNMENT) * BYTE_ALIGNMENT

    def slot(stream: Tensor, start: int, like: Tensor) -> Tensor:
        return stream[start : start + like.nbytes].view(like.dtype).view(like.shape)

    mine = torch.empty(sizes[mesh.rank], dtype=torch.uint8, device=device)
    for sender, start, index, bounds, place in pieces:
        if sender == mesh.rank:
            slot(mine, start, place).copy_(_values(sources[index], bounds))
    stream = _join_stretches(mine, sizes, mesh, only_rank)
    if keeps:
        starts = list(accumulate(sizes, initial=0))
        for sender, start, _, _, place in pieces:
            place.copy_(slot(stream, starts[sender] + start, place))
        del mine, stream
        yield from ((name, shard.tensor) for name, shard in wholes.items())


def _join_stretches(mine: Tensor, sizes: list[int], mesh: Mesh, only_rank: int | None) -> Tensor:
    """Senders may be few, so for all ranks to get the stream it is first dealt out evenly, then gathered."""
    if mesh.size == 1:
        return mine
    total = sum(sizes)
    share = -(-total // mesh.size)
    parts = [(rank * share, (rank + 1) * share) for rank in range(mesh.size)]
    if only_rank is not None:
        parts = [(0, total * (rank == only_rank)) for rank in range(mesh.size)]
    stretches = list(pairwise(accumulate(sizes, initial=0)))

    def overlaps(one: tuple[int, int], others: list[tuple[int, int]]) -> list[int]:
        return [max(0, min(one[1], stop) - max(one[0], start)) for start, stop in others]

    sent, received = overlaps(stretches[mesh.rank], parts), overlaps(parts[mesh.rank], stretches)
    part = mine.new_empty(parts[mesh.rank][1] - parts[mesh.rank][0])
    with mesh.traffic.timed("reshard", (total - len(mine)) * (only_rank in (None, mesh.rank))):
        dist.all_to_all_single(part[: sum(received)], mine, received, sent)
        if only_rank is not None:
            return part
        stream = mine.new_empty(share * mesh.size)
        flat.all_gather(stream, part, dist.group.WORLD)
    return stream


def _slice(shard: Shard) -> Slice:
    return tuple((side.start, side.stop) for side in shard.slices)


def _within(shard: Shard, bounds: Slice) -> tuple[slice, ...]:
    return tuple(
        slice(start - at, stop - at) for (start, stop), at in zip(bounds, shard.offsets, strict=True)
    )


def _view(shard: Shard, bounds: Slice) -> Tensor:
    return shard.tensor[_within(shard, bounds)]


def _values(shard: Shard, bounds: Slice) -> Tensor:
    return shard.values(_within(shard, bounds))


def _elements(pieces: list[Piece]) -> int:
    return sum(math.prod(stop - start for start, stop in bounds) for _, bounds in pieces)


def _layout(shards: list[Shard]) -> list[tuple[str, tuple[int, ...], torch.dtype, Slice]]:
    return [(shard.name, tuple(shard.shape), shard.tensor.dtype, _slice(shard)) for shard in shards]


def _catalog(sources: list[Shard], mesh: Mesh) -> dict[str, _Stored]:
    catalog: dict[str, _Stored] = {}
    for rank, layout in enumerate(mesh.all_gather_object(_layout(sources))):
        for index, (name, shape, dtype, bounds) in enumerate(layout):
            catalog.setdefault(name, _Stored(shape, dtype)).holders.setdefault(bounds, {})[rank] = index
    return catalog


def _check_cast(name: str, source: torch.dtype, target: torch.dtype) -> None:
    """Refuses to cast a float to FP8 or to an integer, which stand for a weight only beside a scale."""
    is_wide_float = target.is_floating_point and target.itemsize >= 2
    if source.is_floating_point and target != source and not is_wide_float:
        raise UserError(
            f"Cannot copy {name} from {source} to {target}: that dtype needs a scale, and quantized "
            "weights are not supported. Turn the engine's quantization off."
        )


def _pick(holders: dict[int, int], rank: int, size: int) -> int:
    """Neighbouring receivers share a replica, which spreads the sending and tends to keep it in the node."""
    return rank if rank in holders else list(holders)[rank * len(holders) // size]


def _cover(target: Shard, stored: _Stored | None, rank: int) -> list[tuple[Slice, dict[int, int]]]:
    """Cuts the target into slices that some rank holds, taking all it can from `rank`."""
    if stored is None:
        raise LookupError(f"no rank holds {target.name}")
    if stored.shape != tuple(target.shape):
        raise LookupError(f"{target.name} has the shape {stored.shape}, not {tuple(target.shape)}")
    found, missing = [], [_slice(target)] if target.tensor.numel() else []
    for held, holders in sorted(stored.holders.items(), key=lambda item: rank not in item[1]):
        wanted, missing = missing, []
        for bounds in wanted:
            common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(bounds, held, strict=True))
            if any(start >= stop for start, stop in common):
                missing.append(bounds)
                continue
            found.append((common, holders))
            for dim, (outer, inner) in enumerate(zip(bounds, common, strict=True)):
                margins = ((outer[0], inner[0]), (inner[1], outer[1]))
                missing += [(*common[:dim], (a, b), *bounds[dim + 1 :]) for a, b in margins if a < b]
    if missing:
        raise LookupError(f"no rank holds the part {missing[0]} of {target.name}")
    return found


def _plan(
    sources: list[Shard], targets: list[Shard], mesh: Mesh
) -> tuple[list[tuple[int, Piece]], dict[torch.dtype, _Route]]:
    """Only the sources are gathered. A rank plans its own targets, and places its orders with the senders."""
    catalog, copies = _catalog(sources, mesh), []
    problem: Exception | None = None
    orders: dict[tuple[torch.dtype, int], list[Piece]] = defaultdict(list)
    receives: dict[tuple[torch.dtype, int], list[Piece]] = defaultdict(list)
    try:
        for index, target in enumerate(targets):
            for bounds, holders in _cover(target, catalog.get(target.name), mesh.rank):
                _check_cast(target.name, catalog[target.name].dtype, target.tensor.dtype)
                sender = _pick(holders, mesh.rank, mesh.size)
                if sender == mesh.rank:
                    copies.append((holders[sender], (index, bounds)))
                else:
                    orders[target.tensor.dtype, sender].append((holders[sender], bounds))
                    receives[target.tensor.dtype, sender].append((index, bounds))
    except LookupError as error:
        problem = LookupError(f"rank {mesh.rank} cannot get its weights: {error}")
    except UserError as error:
        problem = error
    problems, dtypes = zip(*mesh.all_gather_object((problem, {dtype for dtype, _ in orders})), strict=True)
    if any(problems):
        raise next(filter(None, problems))
    routes = {}
    for dtype in sorted(set().union(*dtypes), key=str):
        sent = _swap([orders[dtype, rank] for rank in range(mesh.size)], mesh)
        received = [receives[dtype, rank] for rank in range(mesh.size)]
        load = max(sum(map(_elements, sent)), sum(map(_elements, received)))
        routes[dtype] = _Route(sent, received, max(mesh.all_gather_object(load)))
    return copies, routes


def _swap(orders: list[list[Piece]], mesh: Mesh) -> list[list[Piece]]:
    """Gives each rank its entry. Equal orders, as from the same rank of many engines, are stored once."""
    packed = [pickle.dumps(order) for order in orders]
    sizes, their_sizes = torch.tensor([len(order) for order in packed]), torch.zeros(mesh.size).long()
    with mesh.traffic.timed("objects"):
        dist.all_to_all_single(their_sizes, sizes)
        ours = torch.frombuffer(bytearray().join(packed), dtype=torch.uint8)
        theirs = ours.new_empty(int(their_sizes.sum()))
        dist.all_to_all_single(theirs, ours, their_sizes.tolist(), sizes.tolist())
    packed = [part.numpy().tobytes() for part in theirs.split(their_sizes.tolist())]
    distinct = {order: pickle.loads(order) for order in set(packed)}
    return [distinct[order] for order in packed]


class _Stream:
    """The pieces' elements end to end, taken in `rounds` equal shares."""

    def __init__(self, shards: list[Shard], pieces: list[Piece], rounds: int) -> None:
        self.views = (_values(shards[index], bounds) for index, bounds in pieces)
        self.left = _elements(pieces)
        self.share = -(-self.left // rounds)
        self.view, self.at = torch.empty(0), 0

    def take(self) -> tuple[int, list[Tensor]]:
        wanted = size = min(self.share, self.left)
        self.left -= size
        parts: list[Tensor] = []
        while wanted:
            if self.at == self.view.numel():
                self.view, self.at = next(self.views), 0
            stop = min(self.view.numel(), self.at + wanted)
            parts += _flat_range(self.view, self.at, stop)
            wanted, self.at = wanted - (stop - self.at), stop
        return size, parts


def _flat_range(tensor: Tensor, start: int, stop: int) -> list[Tensor]:
    """Views of `tensor.flatten()[start:stop]`, also where flattening would copy."""
    if start == stop:
        return []
    if tensor.ndim < 2 or tensor.is_contiguous():
        return [tensor.view(-1)[start:stop]]
    width = tensor[0].numel()
    (first, head), (last, tail) = divmod(start, width), divmod(stop, width)
    if first == last:
        return _flat_range(tensor[first], head, tail)
    before = _flat_range(tensor[first], head, width) if head else []
    after = _flat_range(tensor[last], 0, tail) if tail else []
    return [*before, tensor[first + bool(head) : last], *after]


def _slots(bucket: Tensor, shares: Iterable[list[Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each part beside its place in the bucket."""
    parts = [part for share in shares for part in share]
    for slot, part in zip(bucket.split([part.numel() for part in parts]), parts, strict=True):
        yield slot.view_as(part), part


def _transfer(
    route: _Route, dtype: torch.dtype, sources: list[Shard], targets: list[Shard], mesh: Mesh, limit: int
) -> int:
    rounds = -(-route.busiest // max(1, limit // dtype.itemsize))
    outgoing = [_Stream(sources, pieces, rounds) for pieces in route.sends]
    incoming = [_Stream(targets, pieces, rounds) for pieces in route.receives]
    total = sum(stream.left for stream in incoming) * dtype.itemsize
    outboxes, inboxes = (
        torch.empty(min(2, rounds), sum(stream.share for stream in streams), dtype=dtype, device=mesh.device)
        for streams in (outgoing, incoming)
    )

    def start(turn: int) -> tuple[dist.Work, Tensor, Iterable[list[Tensor]]]:
        send_sizes, sends = zip(*(stream.take() for stream in outgoing), strict=True)
        sizes, places = zip(*(stream.take() for stream in incoming), strict=True)
        outbox, inbox = outboxes[turn % 2, : sum(send_sizes)], inboxes[turn % 2, : sum(sizes)]
        for slot, part in _slots(outbox, sends):
            slot.copy_(part)  # casts, and crosses from the host if the source is offloaded
        work = dist.all_to_all_single(inbox, outbox, list(sizes), list(send_sizes), async_op=True)
        return work, inbox, places

    following = start(0)
    for turn in range(1, rounds + 1):
        work, inbox, places = following
        if turn < rounds:
            following = start(turn)
        with mesh.traffic.timed("reshard", inbox.nbytes):
            work.wait()
        for slot, part in _slots(inbox, places):
            part.copy_(slot)
    return total
