"""Every script in examples/ trains for two steps, and every other file there belongs to a tested example."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

from support.manual import commands
from support.ranks import on_ranks
from support.runs import read_metrics

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
# A new script is found here by itself. It must take --restart, and settings of the form key.path=value.
SCRIPTS = sorted(EXAMPLES.glob("*.py"))
# The scripts whose recipe has a reward model, which the test replaces with a tiny one.
WITH_REWARD_MODEL = {"ppo_loop.py"}


def run_script(script, arguments, folder):
    os.chdir(folder)
    sys.argv = [str(script), *arguments]
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_script_trains_from_the_start_again(script, tiny, tmp_path):
    arguments = [f"model.path={tiny()}", "train.steps=2", "output.dir=run", "--restart"]
    if script.name in WITH_REWARD_MODEL:
        arguments += [f"reward.model={tiny(kind=AutoModelForSequenceClassification)}", "reward.label=LABEL_1"]
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.lock").touch()  # This marks the folder as that of an earlier run.
    on_ranks(1, run_script, script, arguments, tmp_path)
    assert (tmp_path / "run.earlier").is_dir()
    metrics = read_metrics(tmp_path / "run")
    assert [row["step"] for row in metrics] == [1, 2]
    assert all(row["actor/updates"] > 0 for row in metrics)
    assert (tmp_path / "run/model/config.json").exists()


def test_the_tutorials_data_is_what_its_script_writes(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "tutorial/write_data.py", tmp_path], check=True)
    for name in ("tickets.csv", "held_out.csv"):
        assert (tmp_path / name).read_text() == (EXAMPLES / "tutorial" / name).read_text()


def test_every_file_belongs_to_an_example_that_a_test_runs():
    tutorial_words = " ".join(commands(ROOT / "docs/tutorial.md")).split()
    tested = {
        *SCRIPTS,
        EXAMPLES / "tutorial/write_data.py",
        *EXAMPLES.glob("agents/*.yaml"),  # extra/test_agent_sdks.py runs these,
        EXAMPLES / "tutorial.ipynb",  # and extra/test_tutorial.py runs the rest.
        *(ROOT / word for word in tutorial_words if word.startswith("examples/")),
    }
    leftovers = {"runs", "__pycache__", ".ipynb_checkpoints"}
    for file in EXAMPLES.rglob("*"):
        if file.is_dir() or file in tested or leftovers & set(file.relative_to(EXAMPLES).parts):
            continue
        configs = [path for path in tested if path.suffix == ".yaml" and path.parent == file.parent]
        assert any(f" {file.name}" in config.read_text() for config in configs), f"no test runs {file}"
