"""The package in a clean environment, away from the checkout, at both ends of the versions that it allows."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from transformers import AutoModelForSequenceClassification

from support.ranks import free_port
from support.runs import read_metrics

ROOT = Path(__file__).parents[2]
ONE_SMALL_STEP = ["train.steps=1", "train.prompts_per_step=2", "train.prompts_per_update=2"]
DEPENDENCIES = map(
    Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
)
BOUNDS = {
    each.name: {bound.operator: Version(bound.version) for bound in each.specifier}
    for each in DEPENDENCIES
    if each.name in ("torch", "transformers")
}


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_wheel(folder):
    """Builds it by way of the source archive, as a release is built."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, folder=folder)
    [wheel] = folder.glob("*.whl")
    return wheel


def check_recipes_train(python, folder, rl_overrides, sft_overrides):
    """Runs an RL recipe under torchrun and an SFT recipe by itself, each with the data that comes with it."""
    folder.mkdir()
    shardline = python.with_name("shardline")
    printed = run(shardline, "--config", "ppo.yaml", "--print-config", folder=folder)
    assert "site-packages/shardline/recipes" in printed

    torchrun = [python, "-m", "torch.distributed.run", f"--master_port={free_port()}"]
    run(*torchrun, "-m", "shardline", "--config", "ppo.yaml", *ONE_SMALL_STEP, *rl_overrides, folder=folder)
    assert 0 < json.loads((folder / "runs/ppo/metrics.jsonl").read_text())["critic/score/mean"] < 1

    run(shardline, "--config", "sft.yaml", *ONE_SMALL_STEP, *sft_overrides, folder=folder)
    before, after = read_metrics(folder / "runs/sft")
    assert after["val/loss"] < before["val/loss"]

    run(shardline, "report", "runs/ppo", "runs/sft", folder=folder)
    assert (folder / "report.html").exists()
    shutil.rmtree(folder / "runs")  # It can take gigabytes.


@pytest.mark.timeout(1500)  # each torch is some 3 GB to download
@pytest.mark.parametrize("versions", ["newest", pytest.param("oldest", marks=pytest.mark.sweep)])
def test_a_wheel_and_a_git_url_train(tiny, tmp_path, versions):
    """The two installs share an environment, because installing torch takes most of the time."""
    oldest = [f"{name}=={bounds['>=']}" for name, bounds in BOUNDS.items()] * (versions == "oldest")
    uv = [sys.executable, "-m", "uv"]
    python = tmp_path / "env/bin/python"
    run(*uv, "venv", "--python", sys.executable, "env", folder=tmp_path)
    run(*uv, "pip", "install", "--python", python, build_wheel(tmp_path), *oldest, folder=tmp_path)

    listing = json.loads(run(*uv, "pip", "list", "--python", python, "--format=json", folder=tmp_path))
    installed = {package["name"]: Version(package["version"]) for package in listing}
    for name, bounds in BOUNDS.items():  # a bound that is not reached here would allow untested releases
        minor = bounds[">="].minor if oldest else bounds["<"].minor - 1
        assert installed[name].minor == minor, name

    # Only the first RL run has its real models. A tiny model tests the package's files just as well.
    tiny_actor = [f"model.path={tiny()}"]
    tiny_reward = [f"reward.model={tiny(kind=AutoModelForSequenceClassification)}", "reward.label=LABEL_1"]
    check_recipes_train(python, tmp_path / "from_wheel", [], tiny_actor)

    run(*uv, "pip", "uninstall", "--python", python, "shardline", folder=tmp_path)
    run(*uv, "pip", "install", "--python", python, f"git+{ROOT.as_uri()}", *oldest, folder=tmp_path)
    check_recipes_train(python, tmp_path / "from_git", tiny_actor + tiny_reward, tiny_actor)
    shutil.rmtree(tmp_path / "env")
