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

from support.ranks import free_port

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


@pytest.mark.timeout(1500)  # each torch is some 3 GB to download
@pytest.mark.parametrize(
    ("source", "versions"), [("wheel", "newest"), pytest.param("git", "oldest", marks=pytest.mark.sweep)]
)
def test_an_install_trains(tmp_path, source, versions):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":  # by way of the source archive, as a release is built
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT, folder=tmp_path)
        [requirement] = tmp_path.glob("*.whl")
    oldest = [f"{name}=={bounds['>=']}" for name, bounds in BOUNDS.items()] * (versions == "oldest")
    uv, python = [sys.executable, "-m", "uv"], tmp_path / "env/bin/python"
    run(*uv, "venv", "--python", sys.executable, "env", folder=tmp_path)
    run(*uv, "pip", "install", "--python", python, requirement, *oldest, folder=tmp_path)

    listing = json.loads(run(*uv, "pip", "list", "--python", python, "--format=json", folder=tmp_path))
    installed = {package["name"]: Version(package["version"]) for package in listing}
    for name, bounds in BOUNDS.items():  # a bound that is not reached here would allow untested releases
        minor = bounds[">="].minor if oldest else bounds["<"].minor - 1
        assert installed[name].minor == minor, name

    printed = run(tmp_path / "env/bin/shardline", "--config", "ppo.yaml", "--print-config", folder=tmp_path)
    assert "site-packages/shardline/recipes" in printed
    torchrun = [python, "-m", "torch.distributed.run", f"--master_port={free_port()}"]
    run(*torchrun, "-m", "shardline", "--config", "ppo.yaml", *ONE_SMALL_STEP, folder=tmp_path)
    assert 0 < json.loads((tmp_path / "runs/ppo/metrics.jsonl").read_text())["critic/score/mean"] < 1
    run(python, "-m", "shardline", "report", "runs/ppo", folder=tmp_path)
    assert (tmp_path / "report.html").exists()
    for gigabytes in ("runs", "env"):
        shutil.rmtree(tmp_path / gigabytes)
