"""Training with vLLM works with the versions that `pip install ".[vllm]"` gives a user."""

import re
import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

import torch
from packaging.requirements import Requirement

GPU_CHECK = Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"


def test_the_environment_has_the_versions_that_vllm_asks_for():
    """The ordinary test environment does not, because it shares its torch with SGLang."""
    assert torch.version.cuda, "This needs a CUDA build of torch. Run tools/test-cuda-build.sh."
    requirements = {requirement.name: requirement for requirement in map(Requirement, requires("vllm"))}
    for name in ("torch", "transformers"):
        assert version(name) in requirements[name].specifier


def test_a_job_trains_resumes_and_exits_under_torchrun(tmp_path):
    arguments = ["--small", "--engines", "vllm", "--only", "jobs", "--minutes", "30"]
    report = tmp_path / "report.md"
    run = subprocess.run([sys.executable, GPU_CHECK, *arguments, "--report", report])
    assert run.returncode == 0, report.read_text()
    for check in ("job: exit status", "job: engine against trainer", "resume: share of episodes"):
        assert re.search(rf"^ok +vllm, {check}", report.read_text(), re.MULTILINE)
