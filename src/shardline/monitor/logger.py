"""Sends each step's results to `metrics.jsonl`, `samples/`, the trackers and the progress bar."""

import math
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from shardline.config.schema import Config
from shardline.data.batch import Batch
from shardline.monitor.jsonl import parse_line, store_lines
from shardline.monitor.progress import ProgressBar
from shardline.monitor.samples import SampleWriter
from shardline.monitor.trackers import Trackers
from shardline.parallel.mesh import Mesh

# `step` is the key of the step's number, so a user's metric of that name is stored under another.
RENAMED_METRICS = {"step": "logged/step"}


class RunLogger:
    """Records a run's metrics and samples. It does nothing on ranks other than rank 0.

    A resumed run repeats the steps after its checkpoint, so the logger first discards whatever the run
    folder holds of steps after `completed_steps`.
    """

    def __init__(self, config: Config, mesh: Mesh, tokenizer: Any, completed_steps: int) -> None:
        self.is_rank0 = mesh.is_rank0
        self._cleanup = ExitStack()
        if not self.is_rank0:
            return

        self.samples = SampleWriter(config.output, tokenizer, config.reward.special_tokens)
        self.metrics_path = Path(config.output.dir) / "metrics.jsonl"
        _discard_metrics_after(self.metrics_path, completed_steps)
        self.samples.discard_after(completed_steps)

        self.trackers = Trackers(config, completed_steps)
        self._cleanup.callback(self.trackers.close)
        self.progress = ProgressBar(completed_steps, config.train.steps)
        self._cleanup.callback(self.progress.close)

    def write(
        self,
        step: int,
        metrics: dict[str, float],
        batch: Batch | None = None,
        validation: Batch | None = None,
    ) -> None:
        """Records one step. No metric is required, and a batch may be empty or have no scores."""
        if not self.is_rank0:
            return
        sample_lines = self.samples.write_training(step, batch) if batch else []
        if validation:
            self.samples.write_validation(step, validation)

        numbers = {}
        for name, value in metrics.items():
            numbers[RENAMED_METRICS.get(name, name)] = value if isinstance(value, int) else float(value)
        store_lines(self.metrics_path, "a", [{"step": step, **numbers}])  # NaN and infinity become null.

        finite_numbers = {name: value for name, value in numbers.items() if abs(value) < math.inf}
        self.trackers.write(step, finite_numbers, sample_lines)
        with suppress(OSError):  # A closed terminal must not prevent the step from being saved.
            self.progress.update(step, numbers)

    def close(self) -> None:
        with suppress(OSError):
            self._cleanup.close()


def _discard_metrics_after(path: Path, completed_steps: int) -> None:
    """Truncates the file after the last complete line of a completed step, or creates it."""
    with open(path, "a+b") as file:
        if completed_steps == 0:  # Without a checkpoint, even the validation of step 0 is repeated.
            file.truncate(0)
            return
        file.seek(0)
        valid_bytes = 0
        for line in file:
            record = parse_line(line) or {}
            if not line.endswith(b"\n") or record.get("step", 0) > completed_steps:
                break
            valid_bytes += len(line)
        file.truncate(valid_bytes)
