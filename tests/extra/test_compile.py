"""Inductor's fused kernels change no result, and serve packs of any length. They need a C++ compiler."""

import pytest

from support.ranks import on_ranks
from support.runs import read_metrics, tiny_config, train_each


def graphs_after_each(*configs):
    from torch._dynamo.utils import counters

    return [train_each(config) or counters["stats"]["unique_graphs"] for config in configs]


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [1, 2])
def test_fused_kernels_give_the_same_run_and_are_compiled_once(tiny, tmp_path, ranks):
    settings = {"algorithm.advantage": "grpo", "kl.coef": 0, "train.steps": 2, "train.prompts_per_update": 4}
    longer = {"model.fused": True, "rollout.max_new_tokens": 40, "train.max_tokens_per_rank": 60}
    runs = [
        tiny_config(tiny(), tmp_path / str(number), settings | change)
        for number, change in enumerate([{}, {"model.compile": True}, longer])
    ]
    for none, first, later in on_ranks(ranks, graphs_after_each, *runs):
        assert none == 0 < first == later
    for plain, fused in zip(*(read_metrics(run.output.dir) for run in runs[:2]), strict=True):
        assert plain["actor/grad_norm"] > 0.01
        for name in ("actor/grad_norm", "actor/entropy", "critic/score/mean"):
            assert fused[name] == pytest.approx(plain[name], abs=1e-4)
