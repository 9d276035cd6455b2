"""The reshard against plain slicing of whole tensors, on real ranks."""

import random
from itertools import pairwise, product
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardline.config.schema import ParallelConfig
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import Shard
from shardline.weights import reshard as module
from shardline.weights.reshard import Resharder, whole_tensors
from shardline.weights.tracing import WeightLoader, mark_unwritten, require_written
from support.ranks import on_ranks


def piece(name, whole, bounds):
    return Shard(name, tuple(whole.shape), tuple(side.start for side in bounds), whole[bounds].clone())


def blank(name, whole, bounds, dtype=torch.float32, transposed=False):
    shape = whole[bounds].shape
    tensor = torch.full(shape[::-1] if transposed else shape, torch.nan, dtype=dtype)
    if transposed:
        tensor = tensor.permute(tuple(reversed(range(tensor.ndim))))
    return Shard(name, tuple(whole.shape), tuple(side.start for side in bounds), tensor)


def random_case(seed, mesh):
    """Grids of slices on random ranks, some replicated and some overlapping; targets anywhere."""
    dice, wholes, sources, targets = random.Random(seed), {}, [], []

    def any_box(shape):
        return tuple(slice(*sorted(dice.choices(range(size + 1), k=2))) for size in shape)

    for name in "abcdef":
        shape = [dice.randint(1, 9) for _ in range(dice.randint(0, 3))]
        whole = wholes[name] = torch.randn(
            shape, generator=torch.Generator().manual_seed(dice.getrandbits(30))
        )
        cuts = [sorted({0, size, *dice.choices(range(size), k=dice.randint(0, 2))}) for size in shape]
        grid = product(*([slice(*ends) for ends in pairwise(cut)] for cut in cuts))
        for bounds in [any_box(shape), *grid]:
            if mesh.rank in dice.sample(range(mesh.size), dice.randint(1, min(2, mesh.size))):
                sources.append(piece(name, whole, bounds))
        for rank in dice.choices(range(mesh.size), k=5):
            bounds = any_box(shape) if dice.random() < 0.5 else tuple(slice(0, size) for size in shape)
            target = blank(
                name, whole, bounds, dice.choice([torch.float32, torch.bfloat16]), dice.random() < 0.3
            )
            targets += [target] if rank == mesh.rank else []
    return wholes, sources, targets, dice.choice([16, 52, 300, 10**6])


def random_layouts():
    mesh = Mesh(ParallelConfig())
    for seed in range(20):
        wholes, sources, targets, bucket = random_case(seed, mesh)
        Resharder(mesh, bucket).fill(targets, sources)
        for target in targets:
            assert torch.equal(target.tensor, wholes[target.name][target.slices].to(target.tensor.dtype)), (
                seed
            )
        only_rank, dtype = [None, 0, mesh.size - 1][seed % 3], [None, torch.bfloat16][seed % 2]
        got = dict(whole_tensors(sources, mesh, bucket, dtype, only_rank))
        expected = {name: whole.to(dtype) for name, whole in wholes.items()}
        torch.testing.assert_close(got, expected if only_rank in (None, mesh.rank) else {}, rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [1, 3])
def test_any_layout_reaches_any_other(ranks):
    on_ranks(ranks, random_layouts)


def hybrid_rows_to_columns():
    """Two replicas of two row halves feed two engines of two column halves."""
    mesh, whole = Mesh(ParallelConfig()), torch.arange(64.0 * 64).view(64, 64)
    half, everything = slice(32 * (mesh.rank % 2), 32 * (mesh.rank % 2 + 1)), slice(0, 64)
    sources = [piece("w", whole, (half, everything))]
    targets = [blank("w", whole, (everything, half), torch.bfloat16)]
    resharder = Resharder(mesh, 200)
    resharder.fill(targets, sources)

    sources[0].tensor.neg_()
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as calls,
        mock.patch.object(module, "plan_reshard", side_effect=AssertionError("planned again")),
    ):
        received = resharder.fill(targets, sources)
    assert torch.equal(targets[0].tensor, -whole[:, half].bfloat16())
    assert received == 32 * 32 * 2, "only the quarter that this rank keeps and lacks, already cast"
    inboxes, outboxes, senders, _ = zip(*(call.args for call in calls.call_args_list), strict=True)
    assert max(bucket.nbytes for bucket in inboxes + outboxes) <= 200
    assert sum(bucket.nbytes for bucket in outboxes) == received, "the replicas share the sending"
    assert all(sum(sizes) == sizes[mesh.rank ^ 1] for sizes in senders), "the nearest replica sends"

    if mesh.rank == 3:  # one rank's new layout makes all of them plan again
        targets = [blank("w", whole, (everything, everything))]
    resharder.fill(targets, sources)
    assert torch.equal(targets[0].tensor, -whole[targets[0].slices].to(targets[0].tensor.dtype))

    mistakes = {
        "no rank holds v": (sources, blank("v", whole, (half, half))),
        r"shape \(64, 64\), not \(63, 64\)": (sources, blank("w", whole[1:], (half, half))),
        r"no rank holds the part \(\(32, 64\)": (
            sources * (half.start == 0),
            blank("w", whole, (half, half)),
        ),
    }
    for message, (held, target) in mistakes.items():
        with pytest.raises(LookupError, match=f"rank 1 .*{message}"):
            resharder.fill([target] * (mesh.rank == 1), held)

    counts = [Shard("count", (2,), (0,), torch.tensor([2**40 + 1, 3]))]
    assert dict(whole_tensors(counts, mesh, 200, torch.bfloat16))["count"].tolist() == [2**40 + 1, 3]


def test_traffic_is_minimal_and_bounded_and_gaps_fail_on_every_rank():
    on_ranks(4, hybrid_rows_to_columns)


SCALED_DTYPES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8]


class OneWeight(torch.nn.Module):
    """An engine's model, whose loader either copies its weight or computes with it first."""

    def __init__(self, dtype, computes=False):
        super().__init__()
        self.computes = computes
        self.w = torch.nn.Parameter(torch.zeros(4, 4, dtype=dtype), requires_grad=False)
        self.register_buffer("expert_map", torch.zeros(4, dtype=torch.uint8))

    def load_weights(self, weights):
        for _, tensor in weights:
            self.w.copy_(tensor + 0 if self.computes else tensor)


def targets_of_each_dtype():
    mesh = Mesh(ParallelConfig())
    whole = torch.arange(16.0).view(4, 4)
    sources = [piece("w", whole, (slice(2 * mesh.rank, 2 * mesh.rank + 2), slice(0, 4)))]
    for dtype in [*SCALED_DTYPES, torch.int32]:
        target = Shard("w", (4, 4), (0, 0), torch.zeros(4, 4, dtype=dtype))
        with pytest.raises(UserError, match=f"w from torch.float32 to {dtype}.*needs a scale"):
            Resharder(mesh, 200).fill([target] if mesh.rank == 1 else [], sources)
        assert not target.tensor.float().any()
        with pytest.raises(UserError, match="needs a scale"):
            dict(whole_tensors(sources, mesh, 200, dtype))

    for computes in (False, True):
        for dtype in SCALED_DTYPES:
            loader = WeightLoader("SGLang", OneWeight(dtype, computes), mesh, torch.float32, 200)
            with pytest.raises(UserError, match=f"SGLang keeps w in {dtype}.*needs a scale"):
                loader.load(sources)
        model = OneWeight(torch.float16, computes)
        WeightLoader("SGLang", model, mesh, torch.float32, 200).load(sources)
        assert torch.equal(model.w, whole.half())

    counts = Shard("counts", (2,), (0,), torch.zeros(2, dtype=torch.int32))
    Resharder(mesh, 200).fill([counts], [Shard("counts", (2,), (0,), torch.tensor([7, 3]))])
    assert counts.tensor.tolist() == [7, 3], "integers need no scale"


def test_a_target_that_needs_a_scale_is_refused_on_every_rank():
    on_ranks(2, targets_of_each_dtype)


@pytest.mark.parametrize("dtype", SCALED_DTYPES)
def test_the_nan_check_does_not_pass_a_quantized_weight(dtype):
    model = OneWeight(dtype)
    mark_unwritten(model)
    with pytest.raises(UserError, match="needs a scale"):
        require_written("SGLang", model)


def collectives_for_many_tensors():
    mesh, wholes = Mesh(ParallelConfig()), torch.arange(300 * 12.0).view(300, 4, 3)
    rows = slice(2 * (mesh.rank % 2), 2 * (mesh.rank % 2 + 1))
    # Two ranks hold the first half of the tensors, as a pipeline stage would, and the others the rest.
    mine = range(150 * (mesh.rank // 2), 150 * (mesh.rank // 2 + 1))
    sources = [piece(str(index), wholes[index], (rows, slice(0, 3))) for index in mine]
    with mock.patch.object(mesh.traffic, "record", wraps=mesh.traffic.record) as record:
        got = dict(whole_tensors(sources, mesh, wholes.nbytes // 3))
    assert torch.equal(torch.stack([got[str(index)] for index in range(300)]), wholes)
    return sum(call.args[0] == "reshard" for call in record.call_args_list), mesh.traffic.bytes["reshard"]


def test_whole_tensors_travel_by_buckets():
    assert on_ranks(4, collectives_for_many_tensors) == [(3, 300 * 48 * 3 // 4)] * 4
