"""Plain responses: how they are shared out and exchanged, validation, and dynamic sampling."""

import json
from collections import Counter
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline.config.schema import ParallelConfig
from shardline.engine.interface import Response
from shardline.errors import UserError
from shardline.parallel.mesh import Mesh
from shardline.rollout.episode import sample_seed
from shardline.rollout.exchange import all_gather_responses
from shardline.rollout.queues import assign_to_engines
from shardline.rollout.validation import pass_at
from support.ranks import on_ranks
from support.runs import read_metrics, read_samples, tiny_config, train_each, train_on

GRPO = {"algorithm.advantage": "grpo", "kl.coef": 0, "train.prompts_per_update": None, "output.trackers": []}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=12), st.integers(1, 5), st.integers(1, 9))
def test_every_sample_goes_to_one_engine_and_the_shares_are_even(lengths, count, engines):
    shares = assign_to_engines(dict(enumerate(lengths)), count, engines)
    assert sorted(episode for share in shares for episode in share) == [
        (group, sample) for group in range(len(lengths)) for sample in range(count)
    ]
    assert len(shares) == engines and max(map(len, shares)) - min(map(len, shares)) <= 1
    prefills = sum(len({episode.group for episode in share}) for share in shares)
    assert prefills <= len(lengths) + (engines - 1 if len(lengths) % engines else 0)


def test_seeds_differ_in_every_part_of_their_key():
    keys = [
        (s, u, p, i)
        for s in (0, 1, 11)
        for u in ("training", "validation")
        for p in (0, 1, 11)
        for i in (0, 1)
    ]
    seeds = {sample_seed(*key) for key in keys}
    assert len(seeds) == len(keys) and all(0 <= seed < 2**63 for seed in seeds)


def test_pass_at_k_equals_counting_the_subsets():
    for passed in range(6):
        for k in range(1, 6):
            subsets = combinations([i < passed for i in range(5)], k)
            assert pass_at(k, 5, passed) == pytest.approx(fmean(map(any, subsets)))


def exchange_at_every_engine_size():
    mesh, dice, received = Mesh(ParallelConfig()), np.random.default_rng(0), []
    responses = [
        Response(
            key,
            dice.integers(0, 2**31, size, np.int32),
            -dice.random(size, np.float32),
            "stop" if size % 3 == 1 else "length",
        )
        for key, size in enumerate((0, 400, 1, 900, 250, 0, 49))
    ]
    for counts in ([3, 0, 2, 2], [1, 6], [7]):
        engine, follows = divmod(mesh.rank, 4 // len(counts))
        mine = [] if follows else responses[sum(counts[:engine]) :][: counts[engine]]
        before = mesh.traffic.bytes.get("objects", 0)
        for got, sent in zip(all_gather_responses({r.key: r for r in mine}, 7, mesh), responses, strict=True):
            np.testing.assert_equal(vars(got), vars(sent))
        received.append((mesh.traffic.bytes["objects"] - before) / 1600)
    return received


def test_responses_reach_every_rank_at_8_bytes_a_token_whatever_the_engines_size():
    for sizes in zip(*on_ranks(4, exchange_at_every_engine_size), strict=True):
        assert 8 <= max(sizes) < 8.1


def by_answer(ground_truth):
    return ground_truth


def parity(solution_str, data_source):
    """A coin for the source 'mixed', and always right for the others."""
    right = data_source != "mixed" or sum(map(ord, solution_str)) % 2 == 0
    return {"score": right + len(solution_str) / 100, "acc": right}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """`runs[name, ranks]` is a run folder. All runs of one rank count share a start."""
    root = tmp_path_factory.mktemp("sampling")
    seven = write_rows(
        root / "seven.jsonl", [{"prompt": "ab" * (i + 1), "answer": int(i == 6)} for i in range(7)]
    )
    one = write_rows(root / "one.jsonl", [{"prompt": "so"}])
    rows = [{"prompt": "abcdefgh"[i:], "data_source": "mixed" if i % 2 else "easy"} for i in range(8)]
    sources = write_rows(root / "sources.jsonl", rows)
    coin = {"data.train": sources, "reward.function": "test_sampling:parity", "rollout.samples_per_prompt": 4}
    cases = {
        "seven": {
            "data.train": seven,
            "data.validation": seven,
            "reward.function": "test_sampling:by_answer",
            "train.steps": 1,
        },
        "one prompt": {
            "data.train": one,
            "train.prompts_per_step": 1,
            "rollout.samples_per_prompt": 8,
            "rollout.max_new_tokens": 16,
            "rollout.ignore_eos": True,
            "actor.lr": 0,
        },
        "dapo": coin
        | {"algorithm.filter_groups": "acc", "reward.overlong_tokens": 4, "reward.overlong_penalty": 2},
        "plain": coin,
        "validated": coin
        | {
            "data.validation": sources,
            "output.validate_every": 1,
            "rollout.validation.samples_per_prompt": 3,
            "rollout.validation.temperature": 1,
            "rollout.validation.max_new_tokens": 2,
        },
        "idle engines": {"train.prompts_per_step": 1},
    }
    plan = {
        1: ["seven", "dapo", "plain", "validated"],
        2: ["seven", "one prompt"],
        3: ["seven", "dapo", "idle engines"],
    }
    folders = {}
    for ranks, names in plan.items():
        configs = [
            tiny_config(tiny(), root / f"{n}-{ranks}", GRPO | {"train.steps": 2} | cases[n]) for n in names
        ]
        train_on(ranks, *configs)
        folders |= {(name, ranks): Path(c.output.dir) for name, c in zip(names, configs, strict=True)}
    return folders


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_validation_counts_each_row_once(runs, ranks):
    lines = read_metrics(runs["seven", ranks])
    assert [line["step"] for line in lines] == [0, 1]
    for line in lines:
        assert line["val-core/default/reward/mean@1"] == pytest.approx(1 / 7)
        assert line["val-core/default/reward/pass@1"] == pytest.approx(1 / 7)


def test_validation_reports_each_source_with_its_own_settings(runs):
    first = read_metrics(runs["validated", 1])[0]
    assert first["val-core/easy/acc/mean@3"] == 1
    chances = [first[f"val-core/mixed/acc/pass@{k}"] for k in (1, 2, 3)]
    assert 0 < chances[0] < chances[1] <= chances[2] <= 1
    assert first["val-core/mixed/acc/mean@3"] == pytest.approx(chances[0])
    assert first["val-aux/mixed/reward/mean@3"] > chances[0]
    assert first["val-aux/mixed/response_length/mean@3"] <= 2


def test_validation_leaves_the_training_samples_unchanged(runs):
    assert read_samples(runs["validated", 1]) == read_samples(runs["plain", 1])


def test_a_response_is_finished_by_its_stop_token(runs):
    samples = [sample for step in read_samples(runs["plain", 1]) for sample in step]
    assert {(s["finished"], s["response_ids"][-1] == 2) for s in samples} == {(True, True), (False, False)}
    assert all(2 not in s["response_ids"][:-1] and "</s>" not in s["response"] for s in samples)


def test_ranks_do_not_seed_alike(runs):
    replies = [tuple(s["response_ids"]) for step in read_samples(runs["one prompt", 2]) for s in step]
    assert len(set(replies)) == 16 and {len(reply) for reply in replies} == {16}


def test_an_engine_may_get_no_prompt(runs):
    assert [len(step) for step in read_samples(runs["idle engines", 3])] == [2, 2]


def test_dynamic_sampling_fills_the_step_with_groups_that_vary(runs):
    samples = read_samples(runs["dapo", 1])
    assert samples == read_samples(runs["dapo", 3])
    for step, line in zip(samples, read_metrics(runs["dapo", 3]), strict=True):
        assert len(step) == 16 and all(sample["row"] % 2 for sample in step)
        assert set(Counter(row for row, _ in {(s["row"], s["extras"]["acc"]) for s in step}).values()) == {2}
        assert line["filter/rounds"] > 1
        assert 0 < line["filter/dropped_groups"] <= 4 * line["filter/rounds"] - 4


def test_the_overlong_penalty_grows_over_the_last_tokens(runs):
    for step, line in zip(read_samples(runs["dapo", 1]), read_metrics(runs["dapo", 1]), strict=True):
        penalties = [{5: 0.5, 6: 1, 7: 1.5, 8: 2}.get(len(sample["response_ids"]), 0) for sample in step]
        plain = [parity(sample["response"], "mixed")["score"] for sample in step]
        assert [sample["score"] for sample in step] == pytest.approx(np.subtract(plain, penalties), abs=1e-6)
        assert line["reward/overlong_penalty"] == pytest.approx(fmean(penalties))


def constant():
    return 1


def refusal(config):
    with pytest.raises(UserError) as error:
        train_each(config)
    return str(error.value)


@pytest.mark.parametrize(
    ("key", "phrases"),
    [
        ("score", ["dropped 12 of 12 groups in 3 rounds", "algorithm.filter_rounds"]),
        ("acc", ["'acc' was the same"]),  # a plain number is its own accuracy
        ("style", ["gives only: score"]),
    ],
)
def test_dynamic_sampling_that_cannot_succeed_stops_all_ranks_and_says_why(tiny, tmp_path, key, phrases):
    overrides = {"reward.function": "test_sampling:constant", "algorithm.filter_groups": key}
    config = tiny_config(tiny(), tmp_path, GRPO | overrides | {"algorithm.filter_rounds": 3})
    for message in on_ranks(2, refusal, config):
        assert all(words in message for words in phrases)
