"""A whole PPO run samples the same ids and logs the same numbers on every layout."""

import pytest

from support.layouts import LAYOUTS, parallel
from support.runs import read_metrics, read_samples, tiny_config, train_on

COMPARED = [
    "actor/pg_loss",
    "actor/grad_norm",
    "actor/entropy",
    "actor/ppo_kl",
    "actor/ref_kl",
    "critic/vf_loss",
    "critic/grad_norm",
    "critic/score/mean",
    "perf/total_num_tokens",
]
SWEEP = {
    4: [
        *(("qwen2", parallel(**{size: 2})) for size in ("shard", "sequence", "tensor", "pipeline")),
        *(("qwen3_moe", parallel(**{size: 2})) for size in ("tensor", "pipeline")),
        *((family, parallel(tensor=2, sequence=2)) for family in ("qwen2", "qwen3_moe")),
        ("deepseek_v3", parallel(expert=2)),
    ],
    8: [("qwen2", parallel(tensor=2, pipeline=2)), ("qwen3_moe", parallel(tensor=2, pipeline=2))],
}


def configure(model, folder, overrides):
    return tiny_config(model, folder, {"algorithm.entropy_bonus": 0.01, "actor.lr": 3e-4, **overrides})


@pytest.fixture(scope="module")
def on_one_rank(tiny, tmp_path_factory):
    families = {family for runs in LAYOUTS.values() for family, _ in runs}
    configs = {family: configure(tiny(family), tmp_path_factory.mktemp(family), {}) for family in families}
    train_on(1, *configs.values())
    return {family: config.output.dir for family, config in configs.items()}


def sampled_ids(run):
    return [[sample["response_ids"] for sample in step] for step in read_samples(run)]


@pytest.mark.parametrize(
    ("ranks", "runs"),
    [*LAYOUTS.items(), *(pytest.param(*case, marks=pytest.mark.sweep) for case in SWEEP.items())],
)
def test_same_run_as_on_one_rank(tiny, tmp_path, on_one_rank, ranks, runs):
    configs = [configure(tiny(family), tmp_path / str(i), keys) for i, (family, keys) in enumerate(runs)]
    train_on(ranks, *configs)
    for layout, config in zip(runs, configs, strict=True):
        run, expected = config.output.dir, on_one_rank[layout[0]]
        assert len(sampled_ids(run)) == 3
        assert sampled_ids(run) == sampled_ids(expected), layout
        for got, wanted in zip(read_metrics(run), read_metrics(expected), strict=True):
            assert wanted["actor/grad_norm"] > 0.01
            for name in COMPARED:
                assert got[name] == pytest.approx(wanted[name], abs=1e-4), (layout, got["step"], name)
            assert got["training/rollout_logprob_gap/max"] < 1e-4, layout
            assert ("actor/router/max_load" in got) == (layout[0] != "qwen2")


def test_router_load_is_relative_to_an_even_share(on_one_rank):
    for step in read_metrics(on_one_rank["mixtral"]):
        assert 1 < step["actor/router/max_load"] <= 2  # a token picks two of four experts
