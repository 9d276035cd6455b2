"""Reads a run folder's metrics, events, settings and samples for the report.

The template `report.jinja` reads the properties of `RunRecords` directly.
"""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import yaml

from shardline.config.syntax import flatten
from shardline.errors import UserError
from shardline.monitor.charts import Points
from shardline.monitor.jsonl import Line, evenly_spaced, read_lines
from shardline.monitor.thumbnails import data_urls

SUPERVISED_VALIDATION_MEANS = ("val/loss", "val/accuracy", "val/rewards/accuracies")
STEP_PREFIX = re.compile(r"^Step \d+: ")
NUMBER = re.compile(r"-?\d[\d.]*(e[+-]\d+)?")
MAX_COMPARED_PROMPTS = 4
MAX_SHOWN_FAILURES = 8
MAX_MAGNITUDE = 1e300  # Larger values count as infinite, because their means and axes would overflow.


class RunStatus(NamedTuple):
    state: str  # Such as "finished", "halted" or "failed".
    reason: str = ""


class StepSamples(NamedTuple):
    step: str
    samples: list[Line]


@dataclass
class RunWarning:
    text: str  # As it was first given.
    steps: list[int]  # The steps in which it was given. Step 0 stands for the start of the run.


class RunRecords:
    """What one run has written to its folder. Every metric is optional, since users write their own loops."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        try:
            self.records = [record for record in read_lines(folder / "metrics.jsonl") if "step" in record]
        except OSError as error:
            raise UserError(f"Cannot read the run in {folder}: {error}\nName a run's output.dir.") from None
        self.config = read_settings(folder / "config.yaml")
        if not self.records and not self.events:
            raise UserError(f"The run in {folder} has not finished a step yet.")

    @property
    def is_supervised(self) -> bool:
        return self.config.get("train.method", "rl") != "rl"

    # Events

    @cached_property
    def events(self) -> list[Line]:
        path = self.folder / "events.jsonl"
        return read_lines(path) if path.exists() else []

    @cached_property
    def status(self) -> RunStatus:
        starts_and_ends = [event for event in self.events if event.get("kind") != "warning"]
        if not starts_and_ends:
            return self._status_without_events()
        last_event = starts_and_ends[-1]
        kind = str(last_event.get("kind"))
        state = "running or killed" if kind == "started" else kind
        return RunStatus(state, last_event.get("text", ""))

    def _status_without_events(self) -> RunStatus:
        """Infers the status of an earlier release's run folder (format 1), which has no `events.jsonl`."""
        with suppress(OSError, ValueError, KeyError):
            latest_state = max(self.folder.glob("checkpoints/step-*[0-9]/state.json"))
            halt_reason = json.loads(latest_state.read_bytes())["halt"]
            if halt_reason:
                return RunStatus("halted", halt_reason)
        return RunStatus("finished" if (self.folder / "model").is_dir() else "not finished")

    @cached_property
    def warnings(self) -> list[RunWarning]:
        """Each warning once. A warning about a step's metrics is the same one if only its numbers differ."""
        by_kind: dict[str, RunWarning] = {}
        for event in self.events:
            if event.get("kind") != "warning":
                continue
            text = str(event.get("text", ""))
            kind = text
            if STEP_PREFIX.match(text):
                text = STEP_PREFIX.sub("", text)
                text = text[:1].upper() + text[1:]
                kind = NUMBER.sub("", text)
            warning = by_kind.setdefault(kind, RunWarning(text, []))
            step = event.get("step", 0)
            if step not in warning.steps:
                warning.steps.append(step)
        return list(by_kind.values())

    # Metrics

    @cached_property
    def metric_names(self) -> set[str]:
        return {name for record in self.records for name in record} - {"step"}

    @property
    def last_step(self) -> int:
        return self.records[-1]["step"] if self.records else 0

    @property
    def headline_metric(self) -> str:
        return "train/loss" if self.is_supervised else "critic/score/mean"

    @property
    def has_headline(self) -> bool:
        return bool(self.series(self.headline_metric))

    @property
    def has_kl(self) -> bool:
        return bool(self.series("actor/ref_kl"))

    @property
    def validation_means(self) -> list[str]:
        if self.is_supervised:
            return [name for name in SUPERVISED_VALIDATION_MEANS if name in self.metric_names]
        return sorted(name for name in self.metric_names if name.startswith("val-core/") and "/mean@" in name)

    def series(self, metric: str) -> Points:
        """Returns the step and value of each finite value of the metric."""
        points = []
        for record in self.records:
            value = record.get(metric)
            if isinstance(value, int | float) and abs(value) < MAX_MAGNITUDE:
                points.append((record["step"], value))
        return points

    def count_non_finite(self, metric: str) -> int:
        return sum(metric in record for record in self.records) - len(self.series(metric))

    def values(self, metric: str) -> list[float]:
        return [value for _, value in self.series(metric)]

    def recent_mean(self, metric: str) -> float | None:
        """Returns the mean of the last five steps, or of the last quarter of a short run."""
        values = self.values(metric)
        if not values:
            return None
        count = min(5, math.ceil(len(values) / 4))
        return fmean(values[-count:])

    @cached_property
    def median_step(self) -> Line | None:
        """The metrics of the step with the median duration."""
        timed = [record for record in self.records if record.get("timing_s/step")]
        timed.sort(key=lambda record: record["timing_s/step"])
        return timed[(len(timed) - 1) // 2] if timed else None

    # Samples

    def image_urls(self, digests: Any) -> list[str]:
        return data_urls(self.folder / "samples", digests)

    def _sample_files(self, kind: str) -> list[Path]:
        return sorted((self.folder / "samples").glob(f"{kind}-[0-9]*.jsonl"))

    @cached_property
    def worst_to_best(self) -> StepSamples | None:
        """Samples from the whole range of scores, of the last step that wrote samples."""
        paths = self._sample_files("step")
        if not paths:
            return None
        step_path = paths[-1]
        range_path = step_path.with_name(step_path.name.replace("step", "range"))
        samples = read_lines(range_path if range_path.exists() else step_path)
        samples.sort(key=lambda sample: sample.get("score") or 0)
        return StepSamples(_step_of(step_path), evenly_spaced(samples)) if samples else None

    @cached_property
    def latest_failures(self) -> StepSamples | None:
        """Failed episodes of the last step that wrote any."""
        paths = self._sample_files("failed")
        if not paths:
            return None
        return StepSamples(_step_of(paths[-1]), read_lines(paths[-1])[:MAX_SHOWN_FAILURES])

    @property
    def has_failures(self) -> bool:
        return self.latest_failures is not None or any(self.values("agent/failures"))

    @cached_property
    def early_and_late(self) -> list[tuple[Line, Line]]:
        """Pairs samples of the same prompt from both ends of the run.

        If no prompt was written twice, the pairs hold samples of different prompts.
        """
        paths = self._sample_files("step")
        early: dict[int, Line] = {}
        late: dict[int, Line] = {}
        shared_rows: list[int] = []
        for distance in range(len(paths) // 2):
            _add_unseen_rows(early, paths[distance])
            _add_unseen_rows(late, paths[-1 - distance])
            shared_rows = [row for row in early if row in late]
            if len(shared_rows) >= MAX_COMPARED_PROMPTS:
                break
        if shared_rows:
            pairs = [(early[row], late[row]) for row in shared_rows]
        else:
            pairs = list(zip(early.values(), late.values(), strict=False))
        return pairs[:MAX_COMPARED_PROMPTS]


def read_settings(path: Path) -> dict[str, str]:
    """Returns each setting's value as text, by its dotted key. A missing file has no settings."""
    try:
        tree = yaml.safe_load(path.read_bytes()) if path.exists() else {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if not isinstance(tree, dict):
        return {}
    return {key: _setting_text(value) for key, value in flatten(tree, ())}


def _add_unseen_rows(by_row: dict[int, Line], path: Path) -> None:
    for sample in read_lines(path):
        by_row.setdefault(sample["row"], sample | {"step": _step_of(path)})


def _step_of(path: Path) -> str:
    return path.stem.partition("-")[2].lstrip("0")


def _setting_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
