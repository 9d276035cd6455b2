"""Running out of memory costs time, never the result, and never ends in a hang."""

import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardline.config.load import load_config
from shardline.config.resources import Resources
from shardline.errors import UserError
from shardline.model import retry_vote
from shardline.model.budget import RECORD, TokenBudget, is_out_of_memory
from shardline.model.network import Network
from shardline.model.passes import ModelPass
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local
from support.jobs import Job
from support.models import sharded
from support.plan_check import full_length_batch
from support.ranks import on_ranks
from support.runs import read_samples, tiny_config, train_on
from support.sweeps import sample_then_rest

can_redo = pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="needs a newer torch")
SETTINGS = {"train.max_tokens_per_rank": 64, "output.save_every": 1, "train.prompts_per_update": 4}


def recorded(run):
    return json.loads((run / RECORD).read_text())["tokens"]["max_tokens_per_rank"]


def train_short_of_memory(config, ranks, patience):
    """From step 2 on, these ranks cannot take the backward pass of a pack made for more than 32 tokens."""
    from support.runs import train

    retry_vote.VOTE_SECONDS = patience
    attempt, forward, updates = ModelPass.run, Network.forward, []

    def refuse(_):
        raise torch.OutOfMemoryError("injected")

    def fail_in_backward(self, *args):
        outputs = forward(self, *args)
        outputs[0].register_hook(refuse)
        return outputs

    def watched(self, max_tokens):
        updates.extend([self] if self.loss else [])
        short = self.loss and len(updates) > 2 and max_tokens > 32 and self.mesh.rank in ranks
        Network.forward = fail_in_backward if short else forward
        return attempt(self, max_tokens)

    ModelPass.run = watched
    train(config)


@pytest.fixture(scope="module")
def undisturbed(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    train_on(2, tiny_config(tiny(), folder, SETTINGS))
    return folder / "run"


def assert_same_run(run, expected):
    weights = [load_file(folder / "model" / "model.safetensors") for folder in (run, expected)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
    assert read_samples(run) == read_samples(expected)


@can_redo
def test_on_all_ranks_the_update_is_redone(tiny, tmp_path, undisturbed):
    on_ranks(2, train_short_of_memory, tiny_config(tiny(), tmp_path, SETTINGS), (0, 1), 60)
    assert recorded(tmp_path / "run") == 32
    assert_same_run(tmp_path / "run", undisturbed)


@pytest.mark.slow
def test_on_one_rank_the_job_ends_and_its_restart_fits(tiny, tmp_path, undisturbed):
    config = tiny_config(tiny(), tmp_path, SETTINGS)
    with Job(tmp_path, 2, train_short_of_memory, config, (1,), 0.2) as job:
        assert job.statuses() == [1, 1]
        assert "resumes with train.max_tokens_per_rank=32" in job.output
    assert recorded(tmp_path / "run") == 32
    assert not (tmp_path / "run" / "model").exists()
    on_ranks(2, train_short_of_memory, config, (1,), 0.2)
    assert_same_run(tmp_path / "run", undisturbed)


class FailingAllocation(TorchDispatchMode):
    """Fails at one place: after so many collectives, at so many more operators that allocate."""

    def __init__(self, at):
        super().__init__()
        self.at, self.places = at, [(0, 0)]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        collectives, allocations = self.places[-1]
        if function.namespace == "c10d":
            self.places.append((collectives + 1, 0))
        elif function.namespace == "aten" and not function.is_view and not function._schema.is_mutable:
            self.places.append((collectives, allocations + 1))
            if self.places[-1] == self.at:
                raise torch.OutOfMemoryError("injected")
        return function(*args, **(kwargs or {}))


def check_failures_anywhere(path, folder, cases):
    retry_vote.VOTE_SECONDS = 60
    batch, chance = full_length_batch(4, 64), random.Random(0)
    for overrides, resources in cases:
        config = load_config(None, [f"model.path={path}", f"output.dir={folder}", *overrides.split()])
        model = sharded("actor", path, config, Mesh(config.parallel), resources)

        def gradients(at, model=model, resources=resources):
            model.zero_grad()
            model.budget.tokens["max_tokens_per_rank"] = resources.max_tokens
            model.budget.vote_prefix = str(chance.random())
            model.backward(batch.select([0, 1]), lambda _, output: output.log_probs.sum() / 50)
            with FailingAllocation(at) as mode:  # A retry must not lose the gradient of the call before.
                model.backward(batch, lambda _, output: output.log_probs.sum() / 100)
            return [local(weight.grad) for weight in model.module.parameters()], mode.places

        gradients(None)  # whatever happens only once
        expected, places = gradients(None)
        within = {place for place in places if place[1] and place[0] < places[-1][0] - 1}
        for at in chance.sample(sorted(set.intersection(*model.mesh.all_gather_object(within))), 4):
            torch.testing.assert_close(gradients(at)[0], expected, atol=1e-5, rtol=1e-4)
            assert model.budget.tokens["max_tokens_per_rank"] < resources.max_tokens


@pytest.mark.slow
@can_redo
@sample_then_rest(2)
def test_a_failure_at_any_allocation_leaves_the_gradient_as_it_was(tiny, tmp_path, part):
    plain = Resources(max_tokens=256)
    cases = [
        ("", plain),
        ("parallel.shard=1", replace(plain, recompute=True)),
        ("", replace(plain, keep_gathered=True)),
        ("parallel.sequence=2", plain),
    ]
    on_ranks(2, check_failures_anywhere, tiny("qwen2"), tmp_path, cases[part])


def new_budget(folder, overrides="", tokens=1000):
    config = load_config(None, [f"output.dir={folder}", *overrides.split()])
    return TokenBudget(Mesh(config.parallel), Resources(tokens, tokens), config.memory, config.output.dir)


def tried(budget, fits, longest=1, gradients=True):
    sizes = []

    def attempt(tokens):
        sizes.append(tokens)
        if tokens > fits:
            raise torch.OutOfMemoryError

    budget.run(attempt, gradients=gradients, longest=longest, reset=lambda: None)
    return sizes


def check_halving(folder):
    retry_vote.VOTE_SECONDS = 60
    first = new_budget(folder, "parallel.sequence=2")
    assert tried(first, 400, longest=299) == [2000, 1000, 500, 300]
    assert tried(first, 400) == [300]
    assert tried(first, 2000, gradients=False) == [2000]
    assert tried(new_budget(folder, "parallel.sequence=2"), 400) == [300]  # as after a restart
    assert tried(new_budget(folder), 1000) == [1000]  # another layout starts afresh
    with pytest.raises(UserError, match=r"sequence of 299 tokens.*parallel\.sequence=4"):
        tried(first, 200, longest=299)


def test_budget_halves_down_to_the_longest_sequence_and_is_remembered(tmp_path):
    on_ranks(2, check_halving, tmp_path)


def check_last_resort(folder):
    def shares(budget):
        tried = []

        def attempt(_):
            tried.append(budget.recomputed_share(100))
            if not tried[-1]:
                raise torch.OutOfMemoryError

        budget.run(attempt, gradients=True, longest=500, reset=lambda: None)
        return tried

    assert shares(new_budget(folder)) == [0, 0, 1]
    assert shares(new_budget(folder)) == [1]  # as after a restart
    with pytest.raises(UserError, match=r"try memory\.recompute=true"):
        shares(new_budget(folder, "memory.recompute=false"))


def test_every_block_is_recomputed_once_the_budget_cannot_shrink(tmp_path):
    on_ranks(1, check_last_resort, tmp_path)


def fail_after_different_collectives(folder):
    retry_vote.VOTE_SECONDS = 60
    tokens = new_budget(folder)

    def attempt(_):
        if tokens.mesh.rank == 0:
            torch.distributed.all_reduce(torch.zeros(1), async_op=True)  # like FSDP2's prefetch
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError, match=r"resumes with train\.max_tokens_per_rank=500"):
        tokens.run(attempt, gradients=True, longest=1, reset=lambda: None)


def test_ranks_do_not_redo_with_a_collective_half_joined(tmp_path):
    on_ranks(2, fail_after_different_collectives, tmp_path)


def check_other_errors(folder):
    with pytest.raises(RuntimeError, match="size of tensor"):
        new_budget(folder).run(lambda _: torch.ones(2) + torch.ones(3), gradients=True, longest=1, reset=None)
    assert not (folder / RECORD).exists()
    with pytest.raises(RuntimeError) as real:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(real.value)
    (folder / RECORD).write_text("{")
    with pytest.raises(UserError, match="damaged"):
        tried(new_budget(folder), 1000)


def test_other_errors_pass_through(tmp_path):
    on_ranks(1, check_other_errors, tmp_path)
