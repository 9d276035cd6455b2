"""Writes the report: one HTML file, without scripts or links, that shows one or several runs."""

import os
from pathlib import Path

import jinja2

from shardline.errors import UserError
from shardline.monitor import charts
from shardline.monitor.run_records import RunRecords, turns_of

# The titles of the built-in metrics that follow the charts of scores and validations.
CHART_TITLES = {
    "actor/ref_kl": "KL to the reference",
    "actor/entropy": "Entropy",
    "response_length/mean": "Response length",
    "actor/grad_norm": "Gradient norm",
    "teacher/kl": "KL to the teacher",
    "actor/distillation_loss": "KL over the teacher's most likely tokens",
    "rollout/greedy_score": "Score of the greedy responses",
    "num_turns/mean": "Turns",
    "agent/tool_errors": "Failed tool calls",
    "agent/failures": "Failed episodes",
    "agent/exceptions": "Episodes that raised an exception",
    "training/rollout_logprob_gap/mean": "Gap between engine and trainer",
    "training/off_policy/trajectory_staleness_worst/mean": "Age of the samples, in steps",
    "training/off_policy/logprob_gap/mean": "Gap to the older weights that sampled",
    "perf/trainer_wait_s": "Training ranks wait, in seconds",
    "perf/sampler_wait_s": "Sampling ranks wait, in seconds",
    "actor/pg_loss": "Policy loss",
    "critic/vf_loss": "Value loss",
}
# The metrics of the supervised methods, which come first. Each may also have a value from validation.
SUPERVISED_TITLES = {
    "mean_token_accuracy": "Token accuracy",
    "rewards/accuracies": "Pairs ranked correctly",
    "accuracy": "Pairs ranked correctly",
    "rewards/margins": "Margin of the chosen answer",
    "margin": "Margin of the chosen answer",
    "logps/chosen": "Log-prob of the chosen answer",
    "logps/rejected": "Log-prob of the rejected answer",
    "mean_reward": "Mean score",
    "entropy": "Entropy",
}
# The first parts of the supervised methods' other metric names.
SUPERVISED_GROUPS = {"data", "max_reward", "min_reward", "num_tokens", "rewards", "val"}
# The first parts of shardline's metric names. Any other metric is the user's own, and gets a chart.
BUILT_IN_GROUPS = {
    "actor",
    "agent",
    "critic",
    "filter",
    "num_turns",
    "perf",
    "prompt_length",
    "response_length",
    "reward",
    "reward_errors",
    "rewards",
    "rollout",
    "sources",
    "teacher",
    "timing_s",
    "training",
    "val-aux",
    "val-core",
}


def write_report(folders: list[Path], out: Path) -> None:
    """Writes a report of the runs in `folders` to the file `out`."""
    runs = _read_runs(folders)
    settings = _settings_table(runs)
    differences = {key: values for key, values in settings.items() if len(set(values)) > 1}

    template_text = Path(__file__).with_name("report.jinja").read_text("utf-8")
    template = jinja2.Template(template_text, autoescape=True, trim_blocks=True)
    page = template.render(
        runs=runs,
        charts=_draw_charts(runs),
        plot=charts,
        settings=settings,
        differences=differences,
        turns_of=turns_of,
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8", errors="replace")  # Samples may hold lone surrogates.
    except OSError as error:
        raise UserError(f"Cannot write the report to {out}: {error}") from None


def _read_runs(folders: list[Path]) -> list[RunRecords]:
    """Reads each folder once, and names its run by the path below the folders' common parent."""
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    if not paths:
        raise UserError("Name at least one run folder.")
    common_parent = os.path.commonpath([path.parent for path in paths])
    return [RunRecords(path, os.path.relpath(path, common_parent)) for path in paths]


def _settings_table(runs: list[RunRecords]) -> dict[str, list[str]]:
    """Returns each setting's value in each run."""
    keys = dict.fromkeys(key for run in runs for key in run.config)
    keys.pop("output.dir", None)
    return {key: [run.config.get(key, "") for run in runs] for key in keys}


def _draw_charts(runs: list[RunRecords]) -> list[charts.Chart]:
    run_names = [run.name for run in runs]
    titles = {}
    other_names: set[str] = set()
    for run in runs:
        if not run.is_supervised:
            other_names |= run.metric_names
            continue
        titles = _supervised_titles()
        other_names |= {
            name
            for name in run.metric_names - titles.keys()
            if name.partition("/")[0] not in SUPERVISED_GROUPS
        }
    drawn = []
    for metric, title in (titles | _choose_metrics(sorted(other_names))).items():
        series = {}
        for index, run in enumerate(runs):
            points = run.series(metric)
            if points:
                series[index] = points
        if series:
            drawn.append(charts.draw(title, metric, series, run_names))
    return drawn


def _supervised_titles() -> dict[str, str]:
    titles = {"train/loss": "Training loss", "val/loss": "Validation loss"}
    for name, title in SUPERVISED_TITLES.items():
        titles[name] = title
        titles[f"val/{name}"] = f"{title}, in validation"
    return titles


def _choose_metrics(names: list[str]) -> dict[str, str]:
    """Returns the metrics to draw, with their titles, in the order of the page."""
    titles = {"critic/score/mean": "Score"}
    for name in names:
        if name.startswith("val-core/") and not name.endswith("/pass@1"):
            titles[name] = "Validation"
    titles_by_prefix = {
        "rewards/": "Reward",
        "sources/": "Score of a source",
        "teacher/sources/": "KL to the teacher of a source",
    }
    for prefix, title in titles_by_prefix.items():
        matches = [name for name in names if name.startswith(prefix)]
        if len(matches) > 1:  # A single reward or source would only repeat the score.
            titles |= dict.fromkeys(matches, title)
    own_metrics = [name for name in names if name.partition("/")[0] not in BUILT_IN_GROUPS]
    return titles | CHART_TITLES | dict.fromkeys(own_metrics, "Your metric")
