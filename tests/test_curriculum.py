"""`data.curriculum`: which prompts it skips, and that every layout and every resume skips the same ones."""

import json
import os
import random
import re
import runpy
import signal
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import shardline
from shardline import UserError
from shardline.algorithm import losses
from shardline.config.load import from_dict
from shardline.data.curriculum import CurriculumStream, GroupOutcome, Streak
from shardline.data.samples import Prompt
from shardline.data.stream import PromptStream, counts_before, entry_at, position_of
from support import lagged
from support.agents import APPENDING, CALL, save_agent_model
from support.jobs import ROOT, Job
from support.ranks import on_ranks
from support.runs import PROMPTS, read_metrics, read_samples, tiny_config, train, train_on
from support.survival import assert_same_run, train_disturbed, train_until

# The stream alone


class Numbers:
    """Stands for the prompts of several files."""

    def __init__(self, *sizes):
        self.entries = [range(start, end) for start, end in pairwise([0, *accumulate(sizes)])]

    def __len__(self):
        return self.entries[-1].stop

    def prompt(self, index, position):
        return Prompt(position, index, np.zeros(1, np.int32))


VARIED = (False, 1.0)
FAILED = (True, 0.0)
SOLVED = (True, 1.0)


def take_and_learn(stream, count, result_of):
    prompts = stream.take(count)
    stream.apply(stream.update_for(GroupOutcome(each.position, *result_of(each.row)) for each in prompts))
    return prompts


def places(prompts):
    return [(prompt.position, prompt.row) for prompt in prompts]


def random_stream_arguments(generator):
    sizes = [generator.randint(1, 9) for _ in range(generator.randint(1, 4))]
    weights = [generator.choice([0, 0.1, 1, 2.5]) for _ in sizes]
    return (
        Numbers(*sizes),
        generator.randrange(9),
        generator.random() < 0.8,
        weights if any(weights) else None,
    )


@pytest.mark.parametrize("seed", range(20))
def test_positions_can_be_found_from_their_entries(seed):
    generator = random.Random(seed)
    weights = [Fraction(generator.randint(0, 9), 7) for _ in range(4)]
    weights[seed % 4] += 1
    counts = [0] * 4
    for position in range(100):
        assert counts_before(position, weights) == counts
        entry, number = entry_at(position, weights)
        assert position_of(entry, number, weights) == position
        counts[entry] += 1


@pytest.mark.parametrize("seed", range(20))
def test_the_stream_keeps_the_weights_and_resumes_with_or_without_a_curriculum(seed):
    generator = random.Random(seed)
    arguments = random_stream_arguments(generator)
    rows, _, _, weights = arguments

    def resumed(kind, saved, arguments=arguments):
        stream = kind(*arguments)
        stream.load_state_dict(stream.state_dict() | json.loads(json.dumps(saved.state_dict())))
        return stream

    plain = PromptStream(*arguments)
    plain.take(generator.randrange(20))
    stream = resumed(CurriculumStream, plain)
    assert places(stream.take(30)) == places(plain.take(30)), "without streaks, nothing is skipped"
    assert stream.epoch == plain.epoch

    taken = []
    for _ in range(30):
        copy = resumed(CurriculumStream, stream)
        copy.streaks[:] = stream.streaks
        prompts = take_and_learn(stream, 3, lambda row: generator.choice([VARIED, FAILED, SOLVED][row % 3 :]))
        assert places(copy.take(3)) == places(prompts)
        taken += prompts
    assert places(taken) == places(plain.at(prompt.position) for prompt in taken)
    if weights:
        for ours, theirs in zip(taken, plain.take(len(taken)), strict=True):
            assert any(ours.row in entry and theirs.row in entry for entry in rows.entries)

    # A position names a group that may still be in flight, so it must never be used again.
    reweighted = (*arguments[:3], [3] * len(rows.entries))
    for later in (resumed(PromptStream, stream), resumed(CurriculumStream, stream, reweighted)):
        positions = [prompt.position for prompt in taken + later.take(30)]
        assert len(set(positions)) == len(positions)


def test_uniform_prompts_are_rare_but_return_and_recover():
    stream = CurriculumStream(Numbers(200), seed=0, shuffle=True)
    passes_by_row = {row: [] for row in range(200)}

    def result_of(row):
        """Rows from 40 fail until pass 50, rows from 100 always fail, and rows from 150 are always solved."""
        if row < (40 if stream.epoch < 50 else 100):
            return VARIED
        return FAILED if row < 150 else SOLVED

    while stream.epoch < 140:
        [prompt] = take_and_learn(stream, 1, result_of)
        passes_by_row[prompt.row].append(stream.epoch)
    for row, passes in passes_by_row.items():
        gaps = [later - earlier for earlier, later in pairwise(passes)]
        assert passes[0] == 0 and 1 <= min(gaps) <= max(gaps) <= (8 if row < 150 else 64)
        if row < 100:
            assert set(range(0 if row < 40 else 58, 140)) <= set(passes)
        elif row < 150:
            assert gaps[0] <= 2 and gaps[1] <= 4 and set(gaps[3:]) == {8}
        else:
            assert set(gaps[1:]) == {64}
    returns = Counter(epoch for row in range(100, 200) for epoch in passes_by_row[row] if epoch > 20)
    assert max(returns.values()) < 20, "the skipped prompts do not all return in one pass"


def test_a_prompt_that_has_varied_is_not_skipped_for_a_little_bad_luck():
    stream = CurriculumStream(Numbers(1), seed=0, shuffle=False)
    for result in [VARIED, FAILED, FAILED] * 10:
        take_and_learn(stream, 1, {0: result}.get)
    assert stream.epoch == 29
    for _ in range(5):
        take_and_learn(stream, 1, {0: FAILED}.get)
    assert stream.streaks[0] == Streak.FAILED_OFTEN


def test_prompts_stop_counting_as_solved_when_a_higher_score_appears():
    stream = CurriculumStream(Numbers(4), seed=0, shuffle=False)
    results = [(True, -1.0), (True, -2.0), (True, -0.5), (True, -1.0)]
    take_and_learn(stream, 2, results.__getitem__)
    assert list(stream.streaks) == [Streak.SOLVED, Streak.FAILED, Streak.UNSEEN, Streak.UNSEEN]
    take_and_learn(stream, 2, results.__getitem__)
    assert list(stream.streaks) == [Streak.FAILED, Streak.FAILED, Streak.SOLVED, Streak.FAILED]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout.samples_per_prompt": 1}, "rollout.samples_per_prompt to 2"),
        ({"train.method": "sft"}, "train.method=sft"),
        ({"train.method": "dpo"}, "train.method=dpo"),
        ({"algorithm.advantage": "none", "teacher.path": "any", "kl.coef": 0}, "algorithm.advantage=none"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=f"data.curriculum .*{message}"):
        from_dict({"model.path": "any", "data.curriculum": True, **settings})


# Whole runs

VARIED_ROWS = {0, 3}
SETTINGS = lagged.GRPO | {
    "data.curriculum": True,
    "reward.function": "test_curriculum:mostly_constant",
    "rollout.max_new_tokens": 4,
    "train.steps": 8,
    "train.prompts_per_update": None,
    "output.trackers": [],
}


def score_of(prompt, response_ids):
    is_varied = any(prompt.startswith(PROMPTS[row]) for row in VARIED_ROWS)
    return random.Random(str(list(map(int, response_ids)))).randrange(4096) / 4096 if is_varied else 1.0


def mostly_constant(prompt, response_ids, solution_str):
    lagged.fragile_reward(solution_str)  # It fails if `train_into_trouble` asks for that.
    return score_of(prompt, response_ids)


def config_in(folder, model, **settings):
    return tiny_config(
        model, folder, SETTINGS | {key.replace("__", "."): each for key, each in settings.items()}
    )


def changed(config, steps, **data):
    return replace(config, train=replace(config.train, steps=steps), data=replace(config.data, **data))


def rows_by_step(config):
    return [[sample["row"] for sample in step[::2]] for step in read_samples(config.output.dir)]


def varied_share(steps):
    rows = [row for step in steps for row in step]
    return sum(row in VARIED_ROWS for row in rows) / len(rows)


def fail_after_sampling(run):
    shardline.reshard(run.actor, run.engine)
    run.score(run.rollout())
    raise KeyError("a mistake")


def own_loop(config, scores):
    """Also samples rows of its own, whose uniform scores must not count against the data's prompts."""
    with shardline.Run(config) as run:
        for _ in run.steps():
            shardline.reshard(run.actor, run.engine)
            run.rollout(["a", "b"])
            batch = run.rollout()
            if scores == "own":
                values = [score_of(sample.prompt.content, sample.ids) for sample in batch.samples]
                batch["scores"] = torch.tensor(values)
            batch["advantages"] = torch.zeros(batch.tokens)
            run.actor.forward_backward(batch, losses.plain)
            run.actor.optim_step()


def train_in_many_ways(model, folder):
    unbroken = config_in(folder / "unbroken", model)
    train(unbroken)
    rows = rows_by_step(unbroken)
    assert sorted(rows[0] + rows[1]) == list(range(8))
    assert varied_share(rows[3:]) > 0.6  # It is 0.25 in the data.
    lines = read_metrics(unbroken.output.dir)
    for line, step_rows in zip(lines, rows, strict=True):
        assert line["curriculum/uniform_groups"] == 1 - varied_share([step_rows])
        assert line.get("curriculum/uniform_score") == (None if varied_share([step_rows]) == 1 else 1.0)
    assert [lines[step]["curriculum/reduced_prompts"] for step in (0, 2, 7)] == [0, 0.75, 0.75]
    assert [lines[step]["curriculum/sampled_share"] for step in (0, 2)] == [1, (2 + 6 / 64) / 8]

    broken = config_in(folder / "broken", model)
    train_until(broken, 2)
    with pytest.raises(KeyError, match="a mistake"):
        train_disturbed(broken, 5, fail_after_sampling)
    train(broken)
    assert_same_run(broken.output.dir, unbroken.output.dir)

    # A row is added at the top, so that all others move. They must keep their streaks.
    data = Path(broken.data.train[0])
    data.write_text('{"prompt": "new"}\n' + data.read_text())
    train(changed(broken, 9))
    assert read_metrics(broken.output.dir)[-1]["curriculum/reduced_prompts"] == 6 / 9
    streaks = np.fromfile(Path(broken.output.dir, "checkpoints/step-000009/curriculum.bin"), np.uint8)
    assert set(np.flatnonzero(streaks != Streak.SOLVED)) == {0} | {row + 1 for row in VARIED_ROWS}

    without_reward = config_in(folder / "own", model, reward__function=None)
    with pytest.raises(UserError, match="curriculum needs the score of every sample"):
        own_loop(without_reward, scores=None)
    own_loop(without_reward, scores="own")
    never_asks = config_in(folder / "never asks", model)
    own_loop(never_asks, scores=None)
    for config in (without_reward, never_asks):
        for key in ("curriculum/sampled_share", "curriculum/uniform_groups", "training/epoch"):
            assert [line[key] for line in read_metrics(config.output.dir)] == [line[key] for line in lines]


@pytest.mark.slow
def test_a_run_skips_uniform_prompts_and_resumes_exactly(tiny, tmp_path):
    on_ranks(1, train_in_many_ways, tiny(), tmp_path)


# Carried groups, queued batches and the filter's verdicts are all in each checkpoint of these runs.
IN_FLIGHT = {"rollout.lag": 1, "rollout.carry_over": 0.5, "train.steps": 5, "train.prompts_per_step": 2}
FILTERED = {"algorithm.filter_groups": "score", "algorithm.filter_rounds": 20}


def test_a_filtered_run_with_work_in_flight_moves_to_sampling_ranks(tiny, tmp_path):
    unbroken = config_in(tmp_path / "unbroken", tiny(), **IN_FLIGHT, **FILTERED)
    moved = config_in(tmp_path / "moved", tiny(), **IN_FLIGHT, **FILTERED)
    train_on(1, unbroken, changed(moved, 2))
    train_on(2, replace(moved, rollout=replace(moved.rollout, ranks=1)))
    assert_same_run(moved.output.dir, unbroken.output.dir, tolerance=1e-4)
    assert read_metrics(unbroken.output.dir)[-1]["curriculum/reduced_prompts"] == 0.75


@pytest.mark.sweep
def test_it_can_be_switched_on_and_off_with_work_in_flight(tiny, tmp_path):
    config = config_in(tmp_path / "switched", tiny(), **IN_FLIGHT | {"train.prompts_per_step": 4})
    plain = config_in(tmp_path / "plain", tiny(), **IN_FLIGHT | {"train.prompts_per_step": 4})
    stages = [
        changed(config, 2, curriculum=False),
        changed(config, 14),
        changed(config, 22, curriculum=False),
    ]
    train_on(1, changed(plain, 4, curriculum=False), *stages)
    rows = rows_by_step(config)
    assert rows[:4] == rows_by_step(plain)
    assert varied_share(rows[8:14]) > 0.5
    assert varied_share(rows[17:]) < 0.4
    has_metrics = ["curriculum/sampled_share" in line for line in read_metrics(config.output.dir)]
    assert has_metrics == [False] * 2 + [True] * 12 + [False] * 8


def train_until_killed(config, step):
    train_disturbed(
        config, step, lambda run: (run._job.checkpoints.wait(), os.kill(os.getpid(), signal.SIGKILL))
    )


@pytest.mark.sweep
def test_episodes_from_weighted_files_survive_a_kill_and_another_layout(tmp_path):
    model = save_agent_model(tmp_path / "model", APPENDING, ["</s>", CALL])
    files = [tmp_path / "first.txt", tmp_path / "second.txt"]
    files[0].write_text("\n".join(PROMPTS[:4]))
    files[1].write_text("\n".join(PROMPTS[4:]))
    settings = {
        "agent.tools": ["test_curriculum:add"],
        "agent.max_turns": 2,
        "data.train": [str(file) for file in files],
        "data.weights": [3, 1],
        "data.max_prompt_tokens": 200,
        "rollout.carry_over": 0.5,
        "output.save_every": 2,
    }
    unbroken = config_in(tmp_path / "unbroken", model, **settings)
    killed = config_in(tmp_path / "killed", model, **settings)
    train_on(1, unbroken)
    with Job(tmp_path, 1, train_until_killed, killed, 6) as job:
        assert job.statuses() == [-signal.SIGKILL], job.output
    train_on(2, killed)
    assert_same_run(killed.output.dir, unbroken.output.dir, tolerance=1e-4)
    rows = [row for step in rows_by_step(unbroken) for row in step]
    assert sum(row >= 4 for row in rows) == pytest.approx(len(rows) / 4, abs=2)
    assert read_metrics(unbroken.output.dir)[-1]["curriculum/reduced_prompts"] >= 0.75


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


@pytest.mark.sweep
@pytest.mark.parametrize("extra", [{}, FILTERED], ids=["plain", "filtered"])
def test_an_unfinished_batch_is_sampled_again_with_the_same_streaks(tiny, tmp_path, extra):
    settings = IN_FLIGHT | {"train.prompts_per_step": 4, "train.steps": 6} | extra
    unbroken = config_in(tmp_path / "unbroken", tiny(), **settings)
    failing = config_in(tmp_path / "failing", tiny(), rollout__ranks=1, **settings)
    train_on(1, unbroken)
    with Job(tmp_path, 2, lagged.train_into_trouble, failing, "reward error") as job:
        assert all(job.statuses()), job.output
    state = json.loads(Path(failing.output.dir, "checkpoints/step-000003/state.json").read_text())
    assert state["parts"]["queue"]["unfinished"]
    train_on(2, failing)
    assert_same_run(failing.output.dir, unbroken.output.dir, tolerance=1e-4)


# The example of a loop that makes its own problems


def nearly_always_right(response_ids):
    return 0.9 + sum(response_ids) % 10 / 100


def run_example(model, folder):
    script = str(ROOT / "examples/harder_problems.py")
    small = [f"model.path={model}", "rollout.engine=torch", "reward.workers=1", "output.trackers=[]"]
    small += ["train.prompts_per_step=2", "rollout.samples_per_prompt=2", "output.samples=all"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", [script, *small, "train.steps=2", f"output.dir={folder / 'script'}"])
        example = runpy.run_path(script, run_name="__main__")
    for name, steps in (("unbroken", 5), ("resumed", 2), ("resumed", 4), ("resumed", 5)):
        settings = [*example["SETTINGS"], *small, f"train.steps={steps}", f"output.dir={folder / name}"]
        example["train"](shardline.load_config(None, settings), nearly_always_right)


def test_the_example_writes_harder_problems_and_resumes_exactly(tiny, tmp_path):
    on_ranks(1, run_example, tiny(), tmp_path)
    assert [line["difficulty/digits"] for line in read_metrics(tmp_path / "script")] == [1, 1]
    assert [line["difficulty/digits"] for line in read_metrics(tmp_path / "unbroken")] == [1, 1, 1, 2, 2]
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    assert all(re.search(r"\d\d \+ \d\d", each["prompt"]) for each in read_samples(tmp_path / "resumed")[-1])
