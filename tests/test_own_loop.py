"""A user's own loop over the public phases, against the built-in loop and against plain transformers."""

import ast
import random
import runpy
import signal
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import shardline
from shardline import Batch, UserError
from shardline.algorithm import advantages, losses
from shardline.algorithm.ragged import sequence_sums
from shardline.lifecycle.steps import StepLoop
from shardline.loops import rl
from shardline.runtime import roll_call
from support.batches import batch_of
from support.jobs import ROOT, Job
from support.plain import plain_model, plain_policy
from support.ranks import on_ranks
from support.runs import read_metrics, read_samples, tiny_config
from support.steps import Watcher, assert_same_gradients, start_run, take_step, whole_gradients
from support.survival import assert_same_run, killed_in_step_three, names
from support.sweeps import in_sweep

PPO = {"kl.coef": 0.1, "kl.target": 0.005, "kl.horizon": 24, "output.save_every": 1}
GRPO = PPO | {"algorithm.advantage": "grpo", "kl.placement": "loss", "train.prompts_per_update": None}


def grpo_loop(config):
    """The loop of docs/own_loop.md."""
    with shardline.Run(config) as run:
        actor, engine = run.actor, run.engine
        for _ in run.steps():
            shardline.reshard(actor, engine)
            actor.offload()
            batch = run.rollout()
            engine.sleep()
            if run.reference:
                batch["ref_log_probs"] = run.reference.log_probs(batch)
            scores = run.score(batch)
            batch["advantages"] = advantages.grpo(
                scores, batch["groups"], batch["lengths"], divide_by_std=True
            )
            actor.onload()
            run.log(actor.forward_backward(batch, losses.plain))
            run.log(actor.optim_step())


def ppo_loop(config):
    runpy.run_path(str(ROOT / "examples/ppo_loop.py"))["train"](config)


LOOPS = {"ppo": (ppo_loop, PPO), "grpo": (grpo_loop, GRPO)}


def gradients_of(loop, config):
    watchers = {}
    steps = StepLoop.steps

    def watched_steps(self, state):
        watchers.update({model.sharded.role: Watcher(model.sharded) for model in self.job.roles.trained})
        return steps(self, state)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepLoop, "steps", watched_steps)
        loop(config)
    return {role: watcher.gradients for role, watcher in watchers.items()}


def gradients_of_each(runs):
    return [gradients_of(loop, config) for loop, config in runs]


@pytest.fixture(scope="module")
def built_in(tiny, tmp_path_factory):
    """For each algorithm, the run folder and the gradients of the built-in loop on one rank."""
    configs = [tiny_config(tiny(), tmp_path_factory.mktemp(name), keys) for name, (_, keys) in LOOPS.items()]
    [gradients] = on_ranks(1, gradients_of_each, [(shardline.train, config) for config in configs])
    return dict(
        zip(LOOPS, zip([config.output.dir for config in configs], gradients, strict=True), strict=True)
    )


def sampled_ids(run):
    return [[sample["response_ids"] for sample in step] for step in read_samples(run)]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {}),
        (2, {"parallel.sequence": 2, "memory.offload": True}),
        in_sweep(4, {"parallel.sequence": 2, "memory.offload": True}),
    ],
)
def test_own_loops_give_the_built_in_loops_ids_and_gradients(tiny, tmp_path, built_in, ranks, layout):
    runs = [
        (loop, tiny_config(tiny(), tmp_path / name, keys | layout)) for name, (loop, keys) in LOOPS.items()
    ]
    for name, gradients in zip(LOOPS, on_ranks(ranks, gradients_of_each, runs)[0], strict=True):
        run = tmp_path / name / "run"
        expected_run, expected_gradients = built_in[name]
        assert len(gradients["actor"]) >= 3 and gradients.keys() == expected_gradients.keys()
        assert_same_gradients(gradients, expected_gradients)
        assert sampled_ids(run) == sampled_ids(expected_run)
        for line, expected in zip(read_metrics(run), read_metrics(expected_run), strict=True):
            for metric in ("actor/ref_kl", "actor/kl_coef", "actor/entropy", "critic/score/mean"):
                assert line[metric] == pytest.approx(expected[metric], abs=1e-4), metric
        assert line["actor/ref_kl"] != 0 and line["actor/kl_coef"] != 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", in_sweep("grpo")])
def test_an_own_loop_resumes_exactly_after_a_kill(tiny, tmp_path, name):
    loop, keys = LOOPS[name]
    keys = keys | {"train.steps": 4, "rollout.carry_over": 0.5, "rollout.stop": ["e", "a", "o"]}
    killed, unbroken = (tiny_config(tiny(), tmp_path / folder, keys) for folder in ("killed", "unbroken"))
    with Job(tmp_path, 2, killed_in_step_three, loop, killed) as job:
        assert job.statuses() == [-signal.SIGKILL] * 2
    assert names(killed.output.dir)[-1] == "step-000002"
    on_ranks(2, gradients_of_each, [(loop, killed), (loop, unbroken)])
    # A carried response may continue on another engine, whose log-probs round differently.
    assert_same_run(killed.output.dir, unbroken.output.dir, 1e-5)


class Curriculum:
    """Makes prompts that depend on every earlier step."""

    def __init__(self):
        self.random = random.Random(0)
        self.history = []

    def rows(self):
        self.history.append(self.random.randrange(1, 5))
        return [{"prompt": "ab" * sum(self.history)}, "so"]

    def state_dict(self):
        return {"random": self.random.getstate(), "history": np.array(self.history, int)}

    def load_state_dict(self, state):
        self.random.setstate(state["random"])
        self.history = state["history"].tolist()


def broken_loss(log_probs):
    if log_probs.requires_grad and torch.distributed.get_rank() == 1:
        raise ZeroDivisionError("a bug in the loop")
    return -log_probs


def curriculum_loop(config, trouble=None):
    roll_call.WAIT_SECONDS = 120
    curriculum = Curriculum()
    with shardline.Run(config) as run:
        for step in run.steps(state={"curriculum": curriculum}):
            shardline.reshard(run.actor, run.engine)
            batch = run.rollout(curriculum.rows())
            if step == 3 and (trouble == "all ranks" or (trouble == "one rank" and run.rank == 1)):
                raise ZeroDivisionError("a bug in the loop")
            if step == 3 and trouble == "loss":
                run.actor.forward_backward(batch, broken_loss)
            batch["advantages"] = advantages.rloo(run.score(batch), batch["groups"], batch["lengths"])
            run.log(run.actor.forward_backward(batch, losses.plain))
            if step == 3 and trouble == "break before the update":
                break
            run.log(run.actor.optim_step() | {"own/level": torch.tensor(sum(curriculum.history))})
            if step == 3 and trouble == "after the update":
                raise ZeroDivisionError("a bug in the loop")
            if step == 3 and trouble == "break":
                break


CURRICULUM = GRPO | {
    "kl.coef": 0,
    "kl.target": None,
    "kl.horizon": 10000,
    "train.steps": 4,
    "output.save_every": 0,
}


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    config = tiny_config(tiny(), tmp_path_factory.mktemp("unbroken"), CURRICULUM)
    on_ranks(2, curriculum_loop, config)
    assert [len(step) for step in read_samples(config.output.dir)] == [4] * 4
    return config.output.dir


@pytest.mark.parametrize(
    ("trouble", "saved_step"),
    [
        ("all ranks", 2),
        ("one rank", 2),
        ("loss", 2),
        ("after the update", None),
        ("break", 3),
        pytest.param("break before the update", 2, marks=pytest.mark.sweep),
    ],
)
def test_finished_steps_and_own_state_outlast_an_error_or_a_break(
    tiny, tmp_path, unbroken, trouble, saved_step
):
    config = tiny_config(tiny(), tmp_path, CURRICULUM)
    with Job(tmp_path, 2, curriculum_loop, config, trouble) as job:
        assert job.statuses() == ([0, 0] if "break" in trouble else [1, 1]), job.output
    if "break" not in trouble:
        assert "ZeroDivisionError: a bug in the loop" in job.output
        assert ("Step 2 is saved" in job.output) == bool(saved_step)
    saved = [path.name for path in (tmp_path / "run").glob("checkpoints/*")]
    assert saved == ([f"step-{saved_step:06d}"] if saved_step else [])
    if saved_step:
        on_ranks(2, curriculum_loop, config)
        assert_same_run(config.output.dir, unbroken)


def weighted(log_probs, weights, scale):
    """Reads a per-token and a per-sample column. With `lengths` unread, it must get whole samples anyway."""
    return -weights * log_probs * (1 + 0 * scale.sum())


def preference(log_probs, lengths, signs):
    margins = (signs * sequence_sums(log_probs, lengths)).view(-1, 2).sum(1)
    return -F.logsigmoid(0.1 * margins), {"wins": margins > 0}


def accumulate(run, step):
    """Checks two accumulated calls against one call that weights the tokens alike."""
    shardline.reshard(run.actor, run.engine)
    batch = run.rollout()
    batch["weights"] = torch.linspace(-1, 2, batch.tokens)
    batch["scale"] = torch.ones(len(batch))
    run.actor.forward_backward(batch, weighted)
    expected = whole_gradients(run.actor.sharded)
    run.actor.zero_grad()
    for half in batch.minibatches(2):
        run.actor.forward_backward(half, weighted, weight=half.tokens / batch.tokens)
        run.actor.offload()
    assert_same_gradients({"actor": [whole_gradients(run.actor.sharded)]}, {"actor": [expected]})
    run.actor.optim_step()


def check_accumulation(configs):
    for config in configs:
        with ExitStack() as stack:
            run = start_run(config, stack)
            for _ in range(2):  # In the first step, half of an adapter's gradients are zero.
                take_step(run, accumulate)


@pytest.mark.slow
def test_gradients_accumulate_under_tensor_and_pipeline_parallelism_and_lora(tiny, tmp_path):
    layouts = [
        {"parallel.tensor": 2},
        {"parallel.pipeline": 2},
        {"actor.lora.rank": 2},
        {"actor.lora.rank": 2, "parallel.tensor": 2},
        {"parallel.shard": 1, "memory.offload": True},
    ]
    models = [tiny("qwen3"), *[tiny("qwen2")] * 4]  # Qwen3 has per-head norms, and Qwen2 a tied embedding.
    configs = [
        tiny_config(model, tmp_path / str(number), CURRICULUM | layout)
        for number, (model, layout) in enumerate(zip(models, layouts, strict=True))
    ]
    on_ranks(2, check_accumulation, configs)


def check_group_loss(config):
    def body(run, step):
        shardline.reshard(run.actor, run.engine)
        batch = run.rollout()
        batch["signs"] = torch.tensor([1.0, -1.0]).repeat(len(batch) // 2)
        metrics = run.actor.forward_backward(batch, preference, weight=3)

        plain = plain_model(config.model.path)
        expected, figures = preference(plain_policy(plain, batch)[0], batch["lengths"], batch["signs"])
        (3 * expected.mean()).backward()
        gradients = {name: weight.grad for name, weight in plain.named_parameters()}
        assert_same_gradients({"actor": [whole_gradients(run.actor.sharded)]}, {"actor": [gradients]})
        assert metrics["actor/pg_loss"] == pytest.approx(expected.mean().item(), abs=1e-5)
        assert metrics["actor/wins"] == figures["wins"].float().mean()
        run.actor.optim_step()

    with ExitStack() as stack:
        take_step(start_run(config, stack), body)


def test_a_loss_per_group_sees_samples_that_different_ranks_compute(tiny, tmp_path):
    on_ranks(
        3, check_group_loss, tiny_config(tiny(), tmp_path, CURRICULUM | {"train.max_tokens_per_rank": 4})
    )


def by_level(completions, level=None):
    return level or [-1] * len(completions)


def scores_of_own_rows(config):
    with shardline.Run(config, by_level) as run:
        shardline.reshard(run.actor, run.engine)
        return run.score(run.rollout([{"prompt": "a", "level": 3}, {"prompt": "b", "level": 5}])).tolist()


def test_a_reward_gets_the_columns_of_a_loops_own_rows(tiny, tmp_path):
    assert on_ranks(1, scores_of_own_rows, tiny_config(tiny(), tmp_path, GRPO)) == [[3, 3, 5, 5]]


def refused(message, call, *args):
    with pytest.raises(UserError, match=message):
        call(*args)


def check_wrong_orders(config):
    run = shardline.Run(config)
    refused("with shardline.Run", run.rollout)
    with run:
        actor, engine = run.actor, run.engine
        refused("state_dict", next, run.steps(state={"rows": []}))
        for _ in run.steps():
            refused(r"Call shardline.reshard\(", run.rollout)
            refused("in that order", shardline.reshard, engine, actor)
            refused(r"Call actor.forward_backward\(\)", actor.optim_step)
            refused("only once", next, run.steps())
            refused("'a' is 'text'", run.log, {"a": "text"})
            shardline.reshard(actor, engine)
            batch = run.rollout()
            refused(r"asks for 'advantages'.*Set batch\['advantages'\]", actor.forward_backward, batch)
            batch["advantages"] = torch.ones(batch.tokens)
            refused("kl.placement=loss needs the column 'ref_log_probs'", actor.forward_backward, batch)
            batch["ref_log_probs"] = run.reference.log_probs(batch)
            first, second = batch.minibatches(2)
            actor.forward_backward(first)
            actor.optim_step()
            refused("asks for 'old_log_probs'", actor.forward_backward, second)  # The actor has moved since.

            # Old log-probs and a clip range of the user's own are used as they are.
            second["old_log_probs"] = actor.log_probs(second)
            second["old_log_probs"] -= 0.1
            assert actor.forward_backward(second)["actor/pg_clipfrac"] == 0
            assert (
                actor.forward_backward(second, partial(losses.ppo, clip_high=0.01))["actor/pg_clipfrac"] == 1
            )
            actor.zero_grad()
        refused(r"inside `for step in run.steps\(\):`", actor.optim_step)
    refused("has ended", actor.log_probs, batch)
    assert run.result.metrics["actor/updates"] == 1 and (run.result.model / "config.json").exists()


def test_a_wrong_order_of_calls_names_the_missing_one(tiny, tmp_path):
    on_ranks(1, check_wrong_orders, tiny_config(tiny(), tmp_path, GRPO | {"train.steps": 1}))


def test_a_batch_carries_any_column_through_selection_and_minibatches():
    batch = batch_of(["ab", "", "cde", "f", "gh"])
    batch["letters"] = np.arange(8)
    batch["names"] = list("vwxyz")
    batch["vectors"] = torch.arange(10).view(5, 2)
    picked = batch.select(torch.tensor([True, False, False, True, True]))
    assert picked["letters"].tolist() == [0, 1, 5, 6, 7] and picked["names"] == ["v", "y", "z"]
    assert picked["vectors"][:, 0].tolist() == [0, 6, 8] and picked["lengths"].tolist() == [2, 1, 2]
    for count in range(1, 6):
        minibatches = list(batch.minibatches(count))
        joined = Batch.join(minibatches)
        assert len(minibatches) == count and max(map(len, minibatches)) - min(map(len, minibatches)) <= 1
        assert joined["letters"].tolist() == list(range(8)) and joined["names"] == batch["names"]
    refused("5 groups cannot be split into 6", next, batch.minibatches(6))
    refused("has 7 entries", batch.add, "other", torch.zeros(7))
    refused("one entry per token", batch.add, "advantages", torch.zeros(5))
    refused("could belong to either", batch_of(["ab", ""]).add, "other", torch.zeros(2))
    with pytest.raises(KeyError, match="Did you mean letters"):
        batch["leters"]


def test_the_built_in_loop_and_the_example_use_only_public_names():
    for path in (*Path(rl.__file__).parent.glob("*.py"), ROOT / "examples/ppo_loop.py"):
        for node in ast.walk(ast.parse(Path(path).read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "shardline":
                assert {alias.name for alias in node.names} <= set(shardline.__all__)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("shardline"):
                assert node.module.startswith("shardline.algorithm")
            elif isinstance(node, ast.Attribute):
                assert not node.attr.startswith("_") and node.attr not in ("sharded", "backend")
