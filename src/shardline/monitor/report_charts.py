"""Chooses the metrics that the report draws, and gives each a unique title."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from shardline.monitor import charts
from shardline.monitor.evaluation_records import EvaluationRecords
from shardline.monitor.run_records import SUPERVISED_VALIDATION_MEANS, RunRecords

SCORE = "critic/score/mean"
# The titles of RL's built-in metrics. Their charts follow those of the scores and validations, in this order.
CHART_TITLES = {
    "actor/ref_kl": "KL to the reference",
    "actor/entropy": "Entropy",
    "response_length/mean": "Response length",
    "actor/grad_norm": "Gradient norm",
    "teacher/kl": "KL to the teacher",
    "actor/distillation_loss": "KL over the teacher's most likely tokens",
    "rollout/greedy_score": "Score of the greedy responses",
    "curriculum/uniform_groups": "Groups whose responses all scored alike",
    "curriculum/reduced_prompts": "Prompts that the curriculum samples less",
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
TEACHER_VALIDATION_TITLES = {
    "val-core/teacher/kl": "KL to the teacher, in validation",
    "val-core/teacher/top_k_kl": "KL over the teacher's most likely tokens, in validation",
}
# A supervised run's metric with one of these prefixes is built in, and is drawn only if it has a title above.
SUPERVISED_PREFIXES = {"data", "max_reward", "min_reward", "num_tokens", "rewards", "val"}
# What comes before the first slash in shardline's metrics. Any other metric is the user's, and gets a chart.
BUILT_IN_PREFIXES = {
    "actor",
    "agent",
    "critic",
    "curriculum",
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
# These extras of the rewards count errors, or repeat a metric under `rewards/`.
UNCHARTED_EXTRAS = {"timeouts", "model_score", "function_score", "model_input_cut"}
VALIDATION_NAME = re.compile(r"val-core/(?P<source>.*)/(?P<key>acc|reward)/(?P<kind>mean|pass)@(?P<k>\d+)")
# Matches the metrics that are shares, whose axis runs from 0 to 1.
SHARE_NAME = re.compile(r".*(/acc|/acc/mean@\d+|/pass@\d+|accuracy|accuracies)")
# With one update a step, GRPO's policy loss is 0 apart from rounding errors, which a chart would magnify.
POLICY_LOSS_NOISE = 1e-6


class ConstantMetric(NamedTuple):
    """A metric that has the same value in every step of every run, and so is listed and not drawn."""

    title: str
    metric: str
    value: float


class RunCharts(NamedTuple):
    drawn: list[charts.Chart]
    constant: list[ConstantMetric]


def draw_runs(runs: list[RunRecords]) -> RunCharts:
    run_names = [run.name for run in runs]
    last_step = max((run.last_step for run in runs), default=0)
    score_series = _series(runs, SCORE)
    result = RunCharts([], [])
    for metric, title in _titles(runs).items():
        series = _series(runs, metric)
        if metric.startswith("rewards/") and _repeats_score(series, score_series):
            continue
        value = _constant_value(metric, series)
        if value is not None:
            result.constant.append(ConstantMetric(title, metric, value))
            continue
        chart = charts.draw(title, metric, series, run_names, last_step, _axis_must_show(metric))
        num_missing = sum(run.count_non_finite(metric) for run in runs)
        if num_missing:
            chart.notes.append(f"Values that were not finite are left out: {num_missing}.")
        result.drawn.append(chart)
    return result


def draw_evaluations(evaluations: list[EvaluationRecords]) -> list[charts.BarChart]:
    """Returns one chart for each core metric, with a bar for each evaluation that has the metric."""
    names = dict.fromkeys(name for evaluation in evaluations for name in evaluation.estimates)
    titles = {name: _supervised_titles()[name] for name in SUPERVISED_VALIDATION_MEANS if name in names}
    drawn = []
    for metric, title in _made_unique(_validation_titles(names) | titles).items():
        estimates = {}
        for index, evaluation in enumerate(evaluations):
            if metric in evaluation.estimates:
                estimates[index] = evaluation.estimates[metric]
        must_show = (0.0, 1.0) if SHARE_NAME.fullmatch(metric) else (0.0,)
        drawn.append(charts.draw_bars(f"{title}, by evaluation", metric, estimates, must_show))
    return drawn


def _series(runs: list[RunRecords], metric: str) -> dict[int, charts.Points]:
    """Returns the points of each run that has any, by the run's index."""
    by_run = {index: run.series(metric) for index, run in enumerate(runs)}
    return {index: points for index, points in by_run.items() if points}


def _repeats_score(reward: dict[int, charts.Points], scores: dict[int, charts.Points]) -> bool:
    """Whether a reward makes up the whole score in each run that has it, apart from float32's rounding."""
    for run, points in reward.items():
        score_by_step = dict(scores.get(run, ()))
        for step, value in points:
            if not math.isclose(value, score_by_step.get(step, math.nan), rel_tol=1e-5):
                return False
    return True


def _constant_value(metric: str, series: dict[int, charts.Points]) -> float | None:
    """Returns the value of a metric that never changes. A flat score or validation is drawn all the same."""
    if metric in (SCORE, "train/loss") or metric.startswith(("val-core/", "val/")):
        return None
    values = [value for points in series.values() for _, value in points]
    if len(values) < 2:
        return None
    if metric == "actor/pg_loss" and max(map(abs, values)) < POLICY_LOSS_NOISE:
        return 0.0
    return values[0] if min(values) == max(values) else None


def _axis_must_show(metric: str) -> tuple[float, ...]:
    """Returns values that the y axis must include, so that a small change does not look large."""
    if SHARE_NAME.fullmatch(metric):
        return (0.0, 1.0)
    # For a log-prob, a supervised loss or a user's own metric, 0 may be far from all values of interest.
    is_built_in = metric.partition("/")[0] in BUILT_IN_PREFIXES
    return (0.0,) if is_built_in else ()


def _titles(runs: list[RunRecords]) -> dict[str, str]:
    """Returns the titles of the metrics that have values, in the order of the page."""
    titles = {}
    rl_and_user_names: set[str] = set()
    for run in runs:
        if not run.is_supervised:
            rl_and_user_names |= run.metric_names
            continue
        titles = _supervised_titles()
        rl_and_user_names |= {
            name
            for name in run.metric_names - titles.keys()
            if name.partition("/")[0] not in SUPERVISED_PREFIXES
        }
    titles |= _rl_and_user_titles(sorted(rl_and_user_names))
    return _made_unique({metric: title for metric, title in titles.items() if _series(runs, metric)})


def _made_unique(titles: dict[str, str]) -> dict[str, str]:
    """Adds the metric's name to each title that several metrics share."""
    counts = Counter(titles.values())
    return {
        metric: title if counts[title] == 1 else f"{title} ({metric})" for metric, title in titles.items()
    }


def _supervised_titles() -> dict[str, str]:
    titles = {"train/loss": "Training loss", "val/loss": "Validation loss"}
    for name, title in SUPERVISED_TITLES.items():
        titles[name] = title
        titles[f"val/{name}"] = f"{title}, in validation"
    return titles


def _validation_titles(names: Iterable[str]) -> dict[str, str]:
    """Returns the titles of the `val-core/` metrics. pass@1 is left out, as it mostly repeats the mean."""
    titles = {}
    for name in names:
        if not name.startswith("val-core/") or name.endswith("/pass@1"):
            continue
        match = VALIDATION_NAME.fullmatch(name)
        if not match:
            titles[name] = TEACHER_VALIDATION_TITLES.get(
                name, f"Validation: {name.removeprefix('val-core/')}"
            )
            continue
        if match["kind"] == "pass":
            measure = f"pass@{match['k']}"
        else:
            measure = "accuracy" if match["key"] == "acc" else "score"
        source = "" if match["source"] == "default" else f" on {match['source']}"
        titles[name] = f"Validation {measure}{source}"
    return titles


def _rl_and_user_titles(names: list[str]) -> dict[str, str]:
    """Returns the titles of RL's metrics and of the user's own. It may include metrics that no run logged."""
    titles = {SCORE: "Score in training", "reward/acc": "Accuracy in training"} | _validation_titles(names)
    # A metric under `rewards/` is the score that one reward returns, whatever that reward's name suggests.
    templates_by_prefix = {
        "rewards/": "Score from the reward “{}”",  # report.jinja looks for the first two words.
        "sources/": "Score on {}",
        "teacher/sources/": "KL to the teacher on {}",
    }
    for prefix, template in templates_by_prefix.items():
        matches = [name for name in names if name.startswith(prefix)]
        if len(matches) < 2:  # A single reward or source would only repeat the total.
            continue
        for name in matches:
            subject = name.removeprefix(prefix)
            if prefix != "rewards/":
                subject = subject.rpartition("/")[0]
            titles[name] = template.format(subject)
    for name in names:
        extra = name.removeprefix("reward/")
        if name.startswith("reward/") and extra not in UNCHARTED_EXTRAS:
            titles.setdefault(name, f"“{extra}”, as the reward reports it")
    own_metrics = [name for name in names if name.partition("/")[0] not in BUILT_IN_PREFIXES]
    return titles | CHART_TITLES | {name: f"Your metric “{name}”" for name in own_metrics}
