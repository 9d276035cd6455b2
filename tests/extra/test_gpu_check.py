"""benchmarks/gpu_check.py, run on a CPU as a user would run it on a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.engines import needs_sglang, needs_vllm

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
ENGINE_CHECKS = [
    r"\d rank\(s\), wake 2: log-probs",
    "job: exit status",
    "job: turns",
    "job: carried-over",
    "job: KL by which LoRA",
    "resume: exit status",
    "resume: share of episodes",
    "images: exit status",
    "images: engine against trainer",
]
# Stands in for the real checks, to show what becomes of each way to fail.
FAILING_CHECKS = """
import os, sys, time
from pathlib import Path

from kit.checker import Checker
from kit.report import Report, at_most


def raises():
    yield at_most("before the error", 0, 1)
    print("logging in with", os.environ["HF_TOKEN"], "at https://me:hunter2@example.invalid/simple")
    raise ValueError(f"{os.environ['HF_TOKEN']} was refused\\nand a second line")


def crashes():
    yield at_most("before the crash", 0, 1)
    os.write(2, b"last words\\n")
    os._exit(3)


def fails_on_one_rank():
    yield at_most("the rank", int(os.environ["RANK"]), 0)
    yield at_most("not a number", float("nan"), 1)


def hangs():
    yield at_most("before the hang", 0, 1)
    time.sleep(1000)


def passes():
    yield at_most("the last check", 0, 1)


if __name__ == "__main__":
    report = Report(Path("report.md"))
    checker = Checker(report, Path.cwd(), seconds=1000)
    checker.check("raises", 1, raises)
    checker.check("crashes", 1, crashes)
    checker.check("fails on one rank", 2, fails_on_one_rank)
    Checker(report, Path.cwd(), seconds=10).check("hangs", 1, hangs)
    checker.check("passes", 1, passes)
    report.finish()
"""


def run_python(folder, *arguments, **variables):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def gpu_check(folder, *arguments, status=0, **variables):
    """Returns the report."""
    run = run_python(folder, BENCHMARKS / "gpu_check.py", "--small", *arguments, **variables)
    report = folder / "runs" / "gpu-check.md"
    assert report.exists(), run.stderr
    assert run.returncode == status, report.read_text() + run.stderr
    return report.read_text()


def assert_lines(report, *patterns):
    for pattern in patterns:
        assert re.search(f"^{pattern}", report, re.MULTILINE), f"no line matches {pattern}:\n{report}"


def without_optional_packages(folder):
    """Returns an import path with which Python finds none of them."""
    hidden = ["pydantic", "pytest", "sglang", "vllm", "PIL", "torchvision"]
    hide = f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n"
    (folder / "sitecustomize.py").write_text(hide)
    return str(folder)


@pytest.mark.sweep
def test_the_quick_parts_pass_without_optional_packages(tmp_path):
    parts = ["--only", "trainer", "engines", "images", "speed"]
    report = gpu_check(tmp_path, *parts, "--minutes", "30", PYTHONPATH=without_optional_packages(tmp_path))
    assert_lines(report, "Every check passed", "skip sglang", "skip vllm", "skip images.*pillow")
    assert_lines(report, f"- Packages: .*torch {re.escape(torch.__version__)}")
    trainer_checks = [
        "packed attention",
        "bfloat16, 2 rank",
        "offload",
        "decoding, bfloat16",
        "int8, update 2: log-probs",
        "small, shardline",
    ]
    assert_lines(report, *(f"ok +{check}" for check in trainer_checks))
    assert_lines(report, "ok +torch, .*wake 2: log-probs")
    assert "| padded transformers |" in report and "times the baseline's speed" in report
    assert_lines(report, r"- update_actor: shardline with torch [\d.]+ s, predicted [\d.e-]+ s")


@pytest.mark.sweep
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "engine", ["torch", pytest.param("sglang", marks=needs_sglang), pytest.param("vllm", marks=needs_vllm)]
)
def test_each_engine_passes_with_its_jobs(tmp_path, engine):
    parts = ["--only", "engines", "jobs", "images", "speed"]
    report = gpu_check(tmp_path, "--engines", engine, *parts, "--minutes", "30")
    assert_lines(report, *(f"ok +{engine}, {check}" for check in ENGINE_CHECKS))
    assert_lines(report, f"ok +small, shardline with {engine}")
    assert set(re.findall(r"(\w+), job:", report)) == {engine}
    assert "packed attention" not in report


@pytest.mark.sweep
def test_a_check_that_finds_no_time_fails_but_a_timing_is_only_skipped(tmp_path):
    report = gpu_check(tmp_path, "--minutes", "0", status=1)
    assert_lines(report, "Failed: ", "FAIL .*raise --minutes", "skip timing small")


@pytest.mark.sweep
def test_a_failure_hides_no_other_check_and_the_report_holds_no_secret(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_CHECKS)
    secret = "not-a-real-token"
    run = run_python(tmp_path, "failing.py", PYTHONPATH=str(BENCHMARKS), HF_TOKEN=secret)
    assert run.returncode == 0, run.stderr
    report = (tmp_path / "report.md").read_text()
    assert_lines(report, "Failed: raises; crashes; the rank; not a number; hangs$")
    assert_lines(report, "ok +before the error", "ok +before the crash", "ok +the last check")
    assert_lines(report, r"FAIL raises: ValueError: \[redacted\] was refused", "FAIL crashes: rank 0 died")
    assert_lines(report, "logging in with", "and a second line", "last words")
    for text in (report, run.stdout + run.stderr):
        assert secret not in text and "hunter2" not in text
