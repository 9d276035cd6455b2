"""What a script and a user control: rewards and data from Python, callbacks, the best model, mended runs."""

import json
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import shardline
from shardline.cli import main
from support.jobs import Job
from support.ranks import on_ranks
from support.runs import PROMPTS, read_metrics, read_samples, tiny_config, train_each

GRPO = {"algorithm.advantage": "grpo", "kl.coef": 0, "output.trackers": [], "rollout.samples_per_prompt": 3}
ROWS = [
    {"prompt": text, "solution": "aeiou"[i % 5], "task": ["math", "code"][i % 2]}
    for i, text in enumerate(PROMPTS)
]


def format_reward(completions, **kwargs):
    return [float(text[:1].isalpha()) for text in completions]


def accuracy_reward(completions, solution, **kwargs):
    return [text.count(letter) for text, letter in zip(completions, solution, strict=True)]


async def rank_in_group(completions, task, **kwargs):
    return [
        sorted(completions).index(text) if kind == "math" else None
        for text, kind in zip(completions, task, strict=True)
    ]


def train_from_a_script(config):
    seen = []

    def on_step(step, metrics):
        seen.append((step, metrics["rewards/accuracy_reward"]))
        return step == 2 and os.environ["RANK"] == str(int(os.environ["WORLD_SIZE"]) - 1)

    rewards = [format_reward, accuracy_reward, rank_in_group]
    return shardline.train(config, rewards, data=ROWS, validation=ROWS[:3], callbacks=[on_step]), seen


@pytest.mark.slow
def test_trls_functions_rows_and_callbacks_give_the_same_run_on_one_and_three_ranks(tiny, tmp_path):
    runs = []
    for ranks in (1, 3):
        config = tiny_config(tiny(), tmp_path / str(ranks), GRPO | {"reward.weights": [0.5, 2, -0.25]})
        result, seen = on_ranks(ranks, train_from_a_script, config)[0]
        assert [step for step, _ in seen] == [1, 2] and result.metrics == read_metrics(result.folder)[-1]
        assert (result.model / "model.safetensors").exists() and (
            result.folder / "checkpoints/step-000002"
        ).exists()
        runs.append(result.folder)
    assert read_samples(runs[0]) == read_samples(runs[1])
    assert_same_model(*runs, tolerance=1e-4)
    for sample in read_samples(runs[0])[0]:
        parts = sample["rewards"]
        assert parts["accuracy_reward"] == sample["response"].count(ROWS[sample["row"]]["solution"])
        assert (parts["rank_in_group"] is None) == bool(sample["row"] % 2)
        assert (
            sample["score"]
            == parts["format_reward"] / 2 + 2 * parts["accuracy_reward"] - (parts["rank_in_group"] or 0) / 4
        )
    validated = (runs[0] / "samples/validation-000000.jsonl").read_text().splitlines()
    assert [json.loads(line)["prompt"] for line in validated] == PROMPTS[:3]


def assert_same_model(run, other, tolerance=0):
    weights = [load_file(Path(folder, "model/model.safetensors")) for folder in (run, other)]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)


REWARD = """
def judge(completions, trainer_state, prompts):
    if trainer_state.global_step == {fails_after} and "the" not in prompts[0]:
        raise ValueError("the judge said \\x1b[31mno")
    return [sum(letter in "aeiou" for letter in text) for text in completions]
"""


@pytest.mark.slow
def test_a_reward_that_raises_loses_no_step_and_the_mended_run_ends_in_the_same_model(tiny, tmp_path):
    done, file = random.Random(0).randint(2, 4), tmp_path / "judge.py"
    settings = {"reward.function": f"{file}:judge", "train.steps": 5, "output.trackers": []}
    broken, unbroken = (tiny_config(tiny(), tmp_path / name, settings) for name in ("broken", "unbroken"))
    file.write_text(REWARD.format(fails_after=done))
    with Job(tmp_path, 2, train_each, broken) as job:
        assert job.statuses() == [2, 2]
    assert job.output.count(f"Step {done} is saved") == 1 and r"said \x1b[31mno" in job.output
    assert "\x1b" not in job.output and os.listdir(f"{broken.output.dir}/checkpoints") == [f"step-{done:06}"]

    file.write_text(REWARD.format(fails_after=-100))
    with Job(tmp_path, 2, train_each, broken, unbroken) as job:
        assert job.statuses() == [0, 0]
    assert "judge.py: edited" in job.output
    assert (
        f"The model is in {broken.output.dir}/model" in job.output
        and f"report {broken.output.dir}" in job.output
    )
    assert_same_model(broken.output.dir, unbroken.output.dir)
    assert read_samples(broken.output.dir) == read_samples(unbroken.output.dir)


def outcome(config, **arguments):
    try:
        return shardline.train(config, **arguments).metrics["step"]
    except shardline.UserError as error:
        return str(error)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def longer(config, steps):
    return replace(config, train=replace(config.train, steps=steps))


def mended_rows(config):
    rows = [{"prompt": f"{text} {i}"} for i in range(3) for text in PROMPTS]
    assert outcome(config, data=rows) == 1
    before = contents(config.output.dir)
    assert "24 of 24 rows differ" in outcome(longer(config, 2), data=[{"prompt": "x"}] * 24)
    assert contents(config.output.dir) == before, "a refused resume changes nothing"

    damaged = Path(config.output.dir, "checkpoints/step-000001/__0_0.distcp")
    damaged.write_bytes(b"")
    assert "No checkpoint can be resumed" in outcome(longer(config, 2), data=rows)
    damaged.write_bytes(before[damaged])
    assert contents(config.output.dir) == before

    rows[5] = {"prompt": "mended"}
    assert outcome(longer(config, 2), data=rows) == 2
    assert outcome(longer(config, 3), data=rows[1:]) == 3


def test_a_few_mended_rows_resume_and_other_data_leaves_the_folder_alone(tiny, tmp_path):
    config = tiny_config(tiny(), tmp_path, GRPO | {"train.steps": 1})
    with Job(tmp_path, 1, mended_rows, config) as job:
        assert job.statuses() == [0]
    assert (
        "1 of 24 rows differ (first: <data>, row 5)" in job.output and "23 rows in place of 24" in job.output
    )


def fail_after_the_update(config):
    def full_disk(step, metrics):
        if step == 1 and os.environ["RANK"] == "0":
            os.symlink("/dev/full", Path(config.output.dir, "samples/step-000002.jsonl"))

    said = outcome(config, callbacks=[full_disk])
    assert "No space left on device" in said and "Step 2 is saved" in said and "Traceback" not in said
    said = outcome(config, callbacks=[lambda step, metrics: 1 / int(os.environ["RANK"])])
    assert "ZeroDivisionError" in said and "Step 3 is saved" in said


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_and_a_callback_that_raises_keep_the_step(tiny, tmp_path):
    on_ranks(2, fail_after_the_update, tiny_config(tiny(), tmp_path, GRPO | {"train.steps": 5}))


def peaks_after_two_steps(completions, trainer_state, data_source):
    if data_source[0] == "held-out":
        return [{1: 0.9, 3: 0.5}.get(trainer_state.global_step, 0.1)] * len(completions)
    return [float(len(set(text))) for text in completions]


def best_through_a_resume(config):
    arguments = {"reward": peaks_after_two_steps, "validation": [{"prompt": "so", "data_source": "held-out"}]}
    outcome(longer(config, 2), **arguments)
    shutil.copytree(Path(config.output.dir, "model"), Path(config.output.dir, "../second/model"))
    assert outcome(longer(config, 4), **arguments) == 4
    misspelt = replace(config, output=replace(config.output, best="val-core/held-out/reward"))
    assert "Did you mean val-core/held-out/reward/" in outcome(longer(misspelt, 5), **arguments)


def test_the_best_model_is_kept_through_a_resume(tiny, tmp_path):
    best = {"output.best": "val-core/held-out/reward/mean@1", "output.validate_every": 1}
    on_ranks(1, best_through_a_resume, tiny_config(tiny(), tmp_path, GRPO | best))
    note = json.loads((tmp_path / "run/best/best.json").read_text())
    assert (note["step"], note["value"]) == (2, pytest.approx(0.9))
    assert (tmp_path / "run/best/model.safetensors").read_bytes() == (
        tmp_path / "second/model/model.safetensors"
    ).read_bytes()


def test_another_reference_and_the_score_of_each_source(tiny, tmp_path):
    (tmp_path / "few.txt").write_text("so\n")
    mix = {"data.train": [str(tmp_path / "prompts.jsonl"), str(tmp_path / "few.txt")], "data.weights": [1, 3]}
    config = tiny_config(
        tiny(), tmp_path, GRPO | mix | {"kl.coef": 0.1, "kl.reference": tiny("qwen3"), "train.steps": 1}
    )
    (tmp_path / "run/global_step_40").mkdir(parents=True)
    with Job(tmp_path, 1, train_each, config) as job:
        assert job.statuses() == [0] and "global_step_40 is verl's checkpoint" in job.output
    [line], [samples] = read_metrics(config.output.dir), read_samples(config.output.dir)
    few = [sample["score"] for sample in samples if sample["row"] == len(PROMPTS)]
    assert len(few) == 9 and line["sources/few.txt/score"] == pytest.approx(sum(few) / 9)
    assert line["actor/ref_kl"] > 0.01


def test_a_preview_shows_prompts_and_scores_and_a_bad_row_is_refused_before_any_model(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "sums.csv").write_text("prompt,answer\n1+2=,3\n2+2=,4\n")
    (tmp_path / "plain.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}\nso:")
    arguments = [f"model.path={model}", f"data.train={tmp_path}/sums.csv", "reward.function=[gsm8k, dapo]"]
    arguments += [f"output.dir={tmp_path}/run", f"data.template={tmp_path}/plain.jinja", "data.shuffle=false"]
    with Job(tmp_path, 1, main, ["--preview", "parallel.tensor=2", *arguments]) as job:
        assert job.statuses() == [0]
    assert (
        "1+2=so:[the response begins here]" in job.output
        and 'score -1: {"gsm8k": 0.0, "dapo": -1.0' in job.output
    )

    (tmp_path / "sums.csv").write_text("prompt,answer\n1+2=,3\n2+2=,\n3+2=,5\n")
    for reward, said in (("gsm8k", "sums.csv, line 3: the reward gsm8k cannot"), ("auto", "data_source ''")):
        with Job(tmp_path, 1, main, [*arguments, f"reward.function={reward}"]) as job:
            assert job.statuses() == [2] and said in job.output
    assert not (tmp_path / "run").exists()
