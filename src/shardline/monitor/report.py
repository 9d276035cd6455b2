"""Writes the report: one HTML file, without scripts or links, that shows runs and evaluations."""

import os
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import jinja2

from shardline.errors import UserError
from shardline.monitor import charts
from shardline.monitor.conversations import Comparison, Entry, compare, compare_each
from shardline.monitor.evaluation_records import EvaluationRecords, find_evaluations
from shardline.monitor.jsonl import Line
from shardline.monitor.report_charts import draw_evaluations, draw_runs
from shardline.monitor.run_records import RunRecords

# These settings have no effect on the result of an evaluation, or are shown beside its name.
NOT_OF_EVALUATIONS = (
    "model.path",
    "data.train",
    "actor.",
    "critic.",
    "output.",
    "teacher.",
    "train.steps",
    "train.prompts_per_",
    "train.data_passes",
)


def write_report(folders: list[Path], out: Path) -> None:
    """Writes a report to the file `out`. Each folder is a run, an evaluation or a folder of evaluations."""
    runs, evaluations = _read_folders(folders)
    settings = _settings_table(runs)
    evaluation_settings = {
        key: values
        for key, values in _settings_table(evaluations).items()
        if not key.startswith(NOT_OF_EVALUATIONS)
    }

    template_text = Path(__file__).with_name("report.jinja").read_text("utf-8")
    template = jinja2.Template(template_text, autoescape=True, trim_blocks=True)
    page = template.render(
        runs=runs,
        run_charts=draw_runs(runs),
        settings=settings,
        differences=_differences(settings),
        evaluations=evaluations,
        evaluation_charts=draw_evaluations(evaluations),
        evaluation_metrics=dict.fromkeys(name for evaluation in evaluations for name in evaluation.estimates),
        evaluation_differences=_differences(evaluation_settings),
        evaluation_responses=_compare_evaluations(evaluations),
        plot=charts,
        compare=_compare_samples,
        compare_pairs=_compare_early_and_late,
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8", errors="replace")  # Samples may hold lone surrogates.
    except OSError as error:
        raise UserError(f"Cannot write the report to {out}: {error}") from None


def _read_folders(folders: list[Path]) -> tuple[list[RunRecords], list[EvaluationRecords]]:
    """Reads each folder once. A run folder brings the evaluations that are saved in it."""
    if not folders:
        raise UserError("Name at least one run folder.")
    run_paths = []
    evaluation_paths = []
    for folder in folders:
        path = Path(os.path.abspath(folder))
        found = find_evaluations(path)
        evaluation_paths += found
        if not found or (path / "metrics.jsonl").exists():
            run_paths.append(path)
    runs = [RunRecords(path, name) for path, name in _names(run_paths).items()]

    names = {path: path.name for path in evaluation_paths}
    if len(set(names.values())) < len(names):
        names = _names(evaluation_paths)
    return runs, [EvaluationRecords(path, name) for path, name in names.items()]


def _names(paths: list[Path]) -> dict[Path, str]:
    """Names each folder by its path below the folders' common parent."""
    if not paths:
        return {}
    common_parent = os.path.commonpath([path.parent for path in paths])
    return {path: os.path.relpath(path, common_parent) for path in paths}


def _settings_table(owners: Sequence[RunRecords | EvaluationRecords]) -> dict[str, list[str]]:
    """Returns each setting's value in each run or evaluation."""
    keys = dict.fromkeys(key for owner in owners for key in owner.config)
    keys.pop("output.dir", None)
    return {key: [owner.config.get(key, "(not set)") for owner in owners] for key in keys}


def _differences(settings: dict[str, list[str]]) -> dict[str, list[str]]:
    return {key: values for key, values in settings.items() if len(set(values)) > 1}


def _compare_samples(run: RunRecords, samples: Sequence[Line]) -> Comparison:
    return compare(Entry(run, sample) for sample in samples)


def _compare_early_and_late(run: RunRecords) -> list[Comparison]:
    return compare_each([Entry(run, sample) for sample in pair] for pair in run.early_and_late)


def _compare_evaluations(evaluations: list[EvaluationRecords]) -> list[Comparison]:
    """Puts the evaluations' responses to their first prompt side by side, then to their second, and so on."""
    columns = [
        [Entry(evaluation, sample) for sample in evaluation.first_responses] for evaluation in evaluations
    ]
    return compare_each(filter(None, entries) for entries in zip_longest(*columns))
