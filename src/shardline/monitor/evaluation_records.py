"""Names the files of an evaluation's folder, and reads them for the report."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from shardline.errors import UserError
from shardline.monitor.charts import Estimate
from shardline.monitor.jsonl import Line, parse_line
from shardline.monitor.run_records import MAX_MAGNITUDE, read_settings
from shardline.monitor.thumbnails import data_urls

PARENT_FOLDER = "evaluations"  # In `output.dir`.
METRICS_FILE = "metrics.json"
SAMPLES_FILE = "samples.jsonl"
CONFIG_FILE = "config.yaml"
SUMMARY_FILE = "evaluation.json"  # It is written last, so it marks a finished evaluation.

ERROR_SUFFIX = "/stderr"  # The ending that `training/standard_error.py` gives to a standard error's name.
NUM_SHOWN_PROMPTS = 4  # The report shows the responses to this many prompts.


def estimates(metrics: dict[str, Any]) -> dict[str, Estimate]:
    """Pairs each finite metric with its standard error. Those under `val-core/` come first."""
    numbers = {
        name: value
        for name, value in metrics.items()
        if isinstance(value, int | float) and abs(value) < MAX_MAGNITUDE
    }
    names = [name for name in numbers if not name.endswith(ERROR_SUFFIX)]
    names.sort(key=lambda name: not name.startswith("val-core/"))
    return {name: Estimate(numbers[name], numbers.get(name + ERROR_SUFFIX)) for name in names}


def format_metrics(metrics: dict[str, float]) -> str:
    """Returns a table for the terminal, with one metric in each line."""
    rows = estimates(metrics)
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {name:<{width}}  {estimate}" for name, estimate in rows.items())


def find_evaluations(folder: Path) -> list[Path]:
    """Returns the folder if it is an evaluation, and otherwise the evaluations in it, oldest first."""
    if (folder / SUMMARY_FILE).is_file():
        return [folder]
    summaries = [*folder.glob(f"{PARENT_FOLDER}/*/{SUMMARY_FILE}"), *folder.glob(f"*/{SUMMARY_FILE}")]
    summaries.sort(key=lambda file: (file.stat().st_mtime, file))
    return [file.parent for file in summaries]


class EvaluationRecords:
    """What one evaluation has written to its folder. The template `report.jinja` reads it directly."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        try:
            self.summary = dict(json.loads((folder / SUMMARY_FILE).read_bytes()))
            self.estimates = estimates(dict(json.loads((folder / METRICS_FILE).read_bytes())))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"Cannot read the evaluation in {folder}: {error}") from None
        self.config = read_settings(folder / CONFIG_FILE)

    @cached_property
    def first_responses(self) -> list[Line]:
        """The first response to each of the first prompts."""
        path = self.folder / SAMPLES_FILE
        if not path.is_file():
            return []
        responses = []
        with open(path, "rb") as file:  # The file may be large, so only its beginning is read.
            for line in file:
                sample = parse_line(line)
                if sample and not sample.get("sample"):  # That field numbers a prompt's responses from 0.
                    responses.append(sample)
                if len(responses) == NUM_SHOWN_PROMPTS:
                    break
        return responses

    def image_urls(self, digests: Any) -> list[str]:
        return data_urls(self.folder, digests)
