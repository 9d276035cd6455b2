"""Runs each check in processes of its own, so that one that raises, crashes or hangs cannot hide the others.

A check is a generator of `Finding`s:

    def check_sum(size):
        yield at_most("sum of ones", abs(torch.ones(size).sum().item() - size), 0)

    checker.check("sums", 2, check_sum, 100)  # on two ranks

Each rank writes its findings to a file as it makes them, so they survive a later crash.
"""

import faulthandler
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kit.ranks import CONTEXT, Failed, on_ranks
from kit.report import Finding, Report

CPU_RANKS = 2
MAX_TIME_SHARE = 0.4  # of the whole time limit, for one check


class Checker:
    """Runs checks within a time limit of `seconds`, and adds their results to the report."""

    def __init__(self, report: Report, folder: Path, seconds: float) -> None:
        self.report = report
        self.folder = folder  # for models, logs and run folders
        self.num_gpus = torch.cuda.device_count()
        self.num_ranks = self.num_gpus or CPU_RANKS
        self._deadline = time.monotonic() + seconds
        self._seconds_per_check = MAX_TIME_SHARE * seconds
        _preload_modules()

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    def time_limit(self) -> float:
        """Returns the seconds that the next check may take."""
        if self.out_of_time:
            raise Failed("the time ran out before it started; raise --minutes")
        return min(self._seconds_per_check, self._deadline - time.monotonic())

    @contextmanager
    def isolated(self, name: str, optional: bool = False) -> Iterator[Path]:
        """Reports an exception in the block as a failure of `name`, and carries on after the block.

        It yields a log file, which goes into the report if anything fails within the block. An `optional`
        block is skipped, and does not fail, when the script's time runs out.
        """
        log = Path(tempfile.mkdtemp(dir=self.folder)) / "output.log"
        log.touch()
        earlier_failures = len(self.report.failures)
        details = ""
        try:
            yield log
        except Exception as error:
            if optional and self.out_of_time:
                self.report.skip(name, "the time ran out; raise --minutes")
                return
            # A `Failed` already holds the traceback of the rank.
            details = str(error) if isinstance(error, Failed) else traceback.format_exc()
            self.report.fail(name, _error_line(details))
        output = log.read_text(errors="replace")
        if len(self.report.failures) > earlier_failures and (output or "\n" in details):
            self.report.attach_output(name, f"{output}\n{details}")

    def run_on_ranks(self, log: Path, ranks: int, function: Callable[[], Any]) -> Any:
        """Returns the first rank's result. Whatever the ranks print goes to `log`."""
        return on_ranks(ranks, _call_with_log, log, function, seconds=self.time_limit())[0]

    def call(self, name: str, ranks: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Returns the first rank's result, or reports a failure and returns None."""
        with self.isolated(name) as log:
            return self.run_on_ranks(log, ranks, partial(function, *args, **kwargs))
        return None

    def check(self, name: str, ranks: int, check: Callable[..., Iterator[Finding]], *args: Any) -> None:
        """Reports the findings of `check(*args)`. A finding passes only if it passes on every rank."""
        with self.isolated(name) as log:
            try:
                self.run_on_ranks(log, ranks, partial(_save_findings, log.parent, check, *args))
            finally:
                for finding in _load_findings(log.parent):
                    self.report.add(finding)


def _preload_modules() -> None:
    """Lets the fork server import the trainer once for all checks."""
    # Older Pythons do not hand our import path to the fork server.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    CONTEXT.set_forkserver_preload(["kit.ranks", "transformers.models.qwen2.modeling_qwen2"])


def _error_line(details: str) -> str:
    """Returns the line of a traceback that names the exception. Its message may go on for more lines."""
    lines = details.rpartition("Traceback (most recent call last):")[2].splitlines()
    return next((line for line in lines if line and not line.startswith(" ")), "see the report")


def _call_with_log(log: Path, function: Callable[[], Any]) -> Any:
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())  # CUDA and NCCL write to the descriptors directly
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    return function()


def _save_findings(folder: Path, check: Callable[..., Iterator[Finding]], *args: Any) -> None:
    with open(folder / f"findings-{os.environ['RANK']}.jsonl", "w") as file:
        for finding in check(*args):
            print(json.dumps(asdict(finding)), file=file, flush=True)


def _load_findings(folder: Path) -> list[Finding]:
    """Returns one finding per name: that of a rank on which it failed, or else the first rank's."""
    findings: dict[str, Finding] = {}
    for path in sorted(folder.glob("findings-*.jsonl")):
        for line in path.read_text().splitlines():
            finding = Finding(**json.loads(line))
            if finding.name not in findings or not finding.passed:
                findings[finding.name] = finding
    return list(findings.values())
