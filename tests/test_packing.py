"""Properties of micro-batches, packs and pipeline stages."""

from itertools import combinations, pairwise
from unittest import mock

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.data.balance import BY_TOKENS, micro_batches
from shardline.data.batch import Batch
from shardline.data.packing import Pack
from shardline.data.samples import Prompt, Sample
from shardline.parallel.pipeline import partition_blocks
from support.plain import random_batch

CPU = torch.device("cpu")
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
# Runs of two tokens, so that prompts often share prefixes, or are prefixes of each other.
prompts = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 12)), min_size=1, max_size=3)
responses = st.lists(st.lists(st.integers(0, 9), max_size=12), min_size=1, max_size=4)


def with_attention(load):
    return 25 * load.tokens + load.pairs


@st.composite
def samples(draw):
    drawn = []
    for position, (runs, replies) in enumerate(draw(st.lists(st.tuples(prompts, responses), max_size=6))):
        prompt = Prompt(position, 0, np.repeat(*zip(*runs, strict=True)).astype(np.int32))
        for index, reply in enumerate(replies):
            mask = draw(st.none() | st.lists(st.booleans(), min_size=len(reply), max_size=len(reply)))
            mask = None if mask is None else np.array(mask, bool)
            drawn.append(Sample(prompt, index, np.array(reply, np.int32), loss_mask=mask))
    return drawn


def loss_mask(sample):
    return [i for i in range(len(sample.ids)) if sample.loss_mask is None or sample.loss_mask[i]]


@seeded
@given(samples(), st.integers(1, 5), st.integers(1, 80), st.integers(1, 4))
def test_micro_batches_hold_each_sample_once_within_the_budget(samples, ranks, budget, min_rounds):
    rounds = micro_batches(Batch(samples).sequences, ranks, budget, min_rounds, with_attention)
    assert {len(packs) for packs in rounds} == {ranks}
    batches = [batch for packs in rounds for batch in packs if batch.members]
    assert sorted(i for b in batches for i in b.members) == [i for i, s in enumerate(samples) if loss_mask(s)]
    for batch in batches:
        pack = Pack([samples[i].sequence for i in batch.members], CPU)
        assert len(batch.members) == 1 or batch.load.tokens <= budget
        pairs = sum(k - i for q, k in zip(pack.seqlens_q, pack.seqlens_k, strict=True) for i in range(q))
        assert pack.length <= batch.load.tokens and pairs <= batch.load.pairs
        assert (pack.predictions, batch.cost) == (batch.load.predictions, with_attention(batch.load))


def test_ranks_get_equal_costs_rather_than_equal_tokens():
    samples = random_batch([(2, [100]), *[(2, [20])] * 13]).sequences

    def imbalance(cost):
        [packs] = micro_batches(samples, 2, 1000, cost=cost)
        costs = [with_attention(pack.load) for pack in packs]
        return max(costs) / min(costs)

    assert imbalance(with_attention) < 1.1 < 1.4 < imbalance(BY_TOKENS)


@seeded
@given(samples(), st.integers(1, 4))
def test_each_prediction_sees_exactly_its_own_sequence(samples, num_shards):
    samples = [sample for sample in samples if loss_mask(sample)]
    packs = [Pack(Batch(samples).sequences, CPU, shard, num_shards) for shard in range(num_shards)]
    row, positions = (torch.cat([getattr(pack, name) for pack in packs]) for name in ("ids", "positions"))
    key_indices = packs[0].key_indices if packs[0].key_indices is not None else torch.arange(len(row))
    sees = [
        keys[: len(keys) - count + 1 + i]
        for keys, count in zip(key_indices.split(packs[0].seqlens_k), packs[0].seqlens_q, strict=True)
        for i in range(count)
    ]
    found = {}
    for shard, pack in enumerate(packs):
        for slot, source, target in zip(
            pack.prediction_slots, pack.prediction_indices, pack.targets, strict=True
        ):
            seen = sees[shard * pack.length + source]
            assert positions[seen].tolist() == list(range(len(seen)))
            found[int(slot)] = [*row[seen].tolist(), int(target)]
    expected = [[*s.prompt.ids, *s.ids[: i + 1]] for s in samples for i in loss_mask(s)]
    assert found == dict(enumerate(expected))


def test_a_prefix_and_a_prompt_are_computed_once():
    batch = random_batch([(10, [5, 5, 5]), (12, [3])], prefix=20)
    assert Pack(batch.sequences, CPU).length == 20 + (10 + 3 * 4) + (12 + 2)


def test_the_example_in_the_modules_docstring():
    p0, p1, p2, a0, a1, a2, b0, b1 = range(10, 18)
    prompt = Prompt(0, 0, np.array([p0, p1, p2], np.int32))
    responses = [np.array(ids, np.int32) for ids in ([a0, a1, a2], [b0, b1])]
    pack = Pack([Sample(prompt, index, ids).sequence for index, ids in enumerate(responses)], CPU)
    assert pack.ids.tolist() == [p0, p1, p2, a0, a1, b0]
    assert pack.positions.tolist() == [0, 1, 2, 3, 4, 3]
    assert (pack.seqlens_q, pack.seqlens_k, pack.parents) == ([3, 2, 1], [3, 5, 4], [-1, 2, 2])
    assert pack.key_indices.tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 0, 1, 2, 5]
    assert pack.targets.tolist() == [a0, a1, a2, b0, b1]
    assert pack.prediction_indices.tolist() == [2, 3, 4, 2, 5]


def test_a_group_is_split_only_to_balance_the_ranks():
    samples = random_batch([(10, [41] * 4)] * 3).sequences
    assert len(micro_batches(samples, 1, 1000)) == 1
    assert [len(pack.members) for pack in micro_batches(samples, 2, 1000)[0]] == [6, 6]
    assert sorted(min(pack.members) for pack in micro_batches(samples, 3, 1000)[0]) == [0, 4, 8]


@seeded
@given(
    st.lists(st.integers(1, 9), min_size=4, max_size=8),
    st.integers(0, 30),
    st.integers(0, 30),
    st.integers(1, 4),
)
def test_the_heaviest_stage_is_as_light_as_possible(blocks, embedding, head, stages):
    def heaviest(ranges):
        return max(
            sum(blocks[i] for i in stage) + embedding * (0 in stage) + head * (len(blocks) - 1 in stage)
            for stage in ranges
        )

    found = partition_blocks(blocks, embedding, head, stages)
    assert len(found) == stages and all(found)
    assert [i for stage in found for i in stage] == list(range(len(blocks)))
    cuts = combinations(range(1, len(blocks)), stages - 1)
    best = min(heaviest([range(*ends) for ends in pairwise([0, *cut, len(blocks)])]) for cut in cuts)
    assert heaviest(found) == best


def test_selecting_and_joining_keeps_tokens_with_their_samples():
    batch = random_batch([(2, [1, 0, 3]), (2, [2])])
    batch.values, batch.scores = torch.arange(6.0), torch.arange(4.0)
    joined = Batch.join([batch.select([3, 1]), batch.select([2])])
    assert joined.values.tolist() == [4, 5, 1, 2, 3]
    assert joined.scores.tolist() == [3, 1, 2]
    assert joined.groups.tolist() == [1, 0, 0]


@seeded
@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.integers(1, 20))
def test_chunks_cover_the_batch_in_order_and_stay_near_their_size(lengths, size):
    batch = random_batch([(1, lengths)])
    batch.values = torch.arange(float(sum(lengths)))
    with mock.patch("shardline.data.batch.CHUNK_TOKENS", size):
        chunks, doubled = batch.chunks(), batch.by_chunks(lambda chunk: 2 * chunk.values)
    assert [sample for chunk in chunks for sample in chunk] == list(range(len(lengths)))
    assert all(bool(sum(lengths)) <= batch.select(chunk).tokens < size + 9 for chunk in chunks)
    assert torch.equal(doubled, 2 * batch.values)
