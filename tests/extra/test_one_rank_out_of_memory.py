"""One rank alone runs out of memory: in every layout the job ends with the cause, and never hangs."""

import pytest
import torch
from torch.distributed import distributed_c10d

from shardline import trainer
from shardline.lifecycle.steps import StepLoop
from shardline.model import retry_vote
from shardline.model.network import Network
from support.jobs import Job
from support.layouts import LAYOUTS
from support.runs import tiny_config

# Dense and expert models differ only where experts are shared out.
CASES = {
    (ranks, *keys.items()): family for ranks, runs in LAYOUTS.items() if ranks > 1 for family, keys in runs
}


def refuse(*_, **__):
    raise torch.OutOfMemoryError("injected")


def train_short_of_memory(config, victim, backward):
    retry_vote.VOTE_SECONDS = 0.2
    steps, forward = StepLoop.steps, Network.forward

    def failing(network, *args):
        if network.mesh.rank != victim or not torch.is_grad_enabled():
            return forward(network, *args)
        outputs = forward(network, *args) if backward else refuse()
        outputs[0].register_hook(refuse)
        return outputs

    def with_no_new_groups(*args):
        distributed_c10d._new_process_group_helper = lambda *_, **__: pytest.fail("a group was made late")
        return steps(*args)

    Network.forward, StepLoop.steps = failing, with_no_new_groups
    trainer.train(config)


@pytest.mark.parametrize(("number", "layout"), list(enumerate(CASES)), ids=str)
def test_the_job_ends_and_names_the_rank(tiny, tmp_path, number, layout):
    ranks, *keys = layout
    settings = {
        "algorithm.advantage": "grpo",
        "kl.coef": 0,
        "train.max_tokens_per_rank": 64,
        "output.trackers": [],
    }
    config, victim = tiny_config(tiny(CASES[layout]), tmp_path, settings | dict(keys)), (number + 1) % ranks
    with Job(tmp_path, ranks, train_short_of_memory, config, victim, number % 3 == 0) as job:
        assert job.statuses(120) == [1] * ranks
        assert f"Rank {victim} ran out of memory" in job.output and "made late" not in job.output
