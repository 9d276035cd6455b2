"""Makes a new folder for each evaluation, and saves its results there.

    <output.dir>/evaluations/<name>/
        metrics.json      the metrics
        samples.jsonl     every response
        config.yaml       the settings, with `model.path` as the user gave it
        images/           small copies of the images that the report shows
        evaluation.json   which weights and data were used; it is written last

Nothing else in `output.dir` is written or locked, so a run may be training there at the same time.
"""

import itertools
import shutil
import tempfile
from pathlib import Path
from typing import Any

from shardline.checkpoint import archive
from shardline.monitor import evaluation_records as files
from shardline.monitor.jsonl import Line, store_lines, store_record
from shardline.text import warn_rank0

MAX_NAME_CHARACTERS = 60  # File systems allow 255 bytes, and a character has up to four.
EXPORT_FOLDER = "exported-checkpoint"


def create_folder(output_dir: str, name: str) -> Path:
    """Creates `name`, or else `name-2`, `name-3` and so on. Evaluations that start together get one each."""
    parent = Path(output_dir) / files.PARENT_FOLDER
    name = name[-MAX_NAME_CHARACTERS:] or "model"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return _create_numbered(parent, name)
    except OSError as error:  # Someone else's run folder, for example, can still be evaluated.
        with archive.writing("a temporary folder for the evaluation", "Change output.dir."):
            folder = Path(tempfile.mkdtemp(prefix="shardline-evaluation-"))
        warn_rank0(f"Cannot write to output.dir ({error}), so the results are saved in {folder}.")
        return folder


def _create_numbered(parent: Path, name: str) -> Path:
    numbers = itertools.count(2)
    folder = parent / name
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            folder = parent / f"{name}-{next(numbers)}"


def save_results(
    folder: Path, metrics: dict[str, float], samples: list[Line], config_text: str, summary: dict[str, Any]
) -> None:
    """Writes `summary` last, because its file marks the evaluation as finished."""
    with archive.writing(f"the evaluation's results in {folder}"):
        if samples:
            store_lines(folder / files.SAMPLES_FILE, "w", samples)
        store_record(folder / files.METRICS_FILE, metrics)
        (folder / files.CONFIG_FILE).write_text(config_text, encoding="utf-8")
        store_record(folder / files.SUMMARY_FILE, summary)


def clean_up(folder: Path) -> None:
    """Deletes a checkpoint's export, or the whole folder if the evaluation has not finished."""
    has_finished = (folder / files.SUMMARY_FILE).exists()
    shutil.rmtree(folder / EXPORT_FOLDER if has_finished else folder, ignore_errors=True)
