"""Computes the coordinates of line charts and bar charts, which the report's template draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

Points = list[tuple[float, float]]

# The edges of the plot, in a view box of 360 by 180.
LEFT = 46
RIGHT = 348
TOP = 8
BOTTOM = 158
MAX_POINTS = 150  # Longer series are averaged over windows of steps.
MAX_MARKED_POINTS = 12  # A series this short gets a dot for each value, since its line only connects them.


class Tick(NamedTuple):
    position: float
    label: str


class HoverBand(NamedTuple):
    """A vertical strip of the plot, which shows one step's values when the pointer is over it."""

    left: float
    width: float
    tooltip: str


@dataclass
class Chart:
    title: str
    metric: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: dict[int, Points]  # The (x, y) coordinates of each run's line, by the run's index.
    bands: list[HoverBand]
    notes: list[str]  # What the reader must know about how the lines were drawn.


class Estimate(NamedTuple):
    value: float
    standard_error: float | None

    def __str__(self) -> str:
        text = f"{self.value:.3f}"
        return text if self.standard_error is None else f"{text} ± {self.standard_error:.3f}"


class Span(NamedTuple):
    """A stretch of a horizontal axis, in percent of its length."""

    left: float
    width: float


class Bar(NamedTuple):
    estimate: Estimate
    span: Span  # From 0 to the value.
    error_span: Span | None  # One standard error to each side of the value.


@dataclass
class BarChart:
    title: str
    metric: str
    ticks: list[Tick]  # Their positions are in percent.
    bars: dict[int, Bar]  # By the evaluation's index.


@dataclass
class _Axes:
    """Maps steps and values to coordinates in the view box."""

    last_step: float  # The step at the right edge. The left edge is step 0.
    low: float  # The value at the bottom edge.
    high: float  # The value at the top edge.

    def x(self, step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / max(self.last_step, 1), 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - self.low) / (self.high - self.low), 1)


def draw(
    title: str,
    metric: str,
    series: dict[int, Points],
    run_names: list[str],
    last_step: float = 0,
    must_show: Sequence[float] = (),
) -> Chart:
    """Lays out one metric. `series` holds each run's (step, value) pairs, by its index in `run_names`.

    The horizontal axis reaches at least `last_step`, and the vertical one includes the values `must_show`.
    """
    longest = max(len(points) for points in series.values())
    window = math.ceil(longest / MAX_POINTS)
    series = {run: _downsample(points, window) for run, points in series.items()}

    all_points = [point for points in series.values() for point in points]
    steps = sorted({step for step, _ in all_points})
    values = [*must_show, *(value for _, value in all_points)]
    last_step = max(last_step, steps[-1])
    step_ticks = _round_ticks(0, max(last_step, 4))  # A shorter range would get fractional ticks.
    value_ticks = _round_ticks(min(values), max(values))
    axes = _Axes(last_step=last_step, low=value_ticks[0], high=value_ticks[-1])

    lines = {}
    for run, points in series.items():
        lines[run] = [(axes.x(step), axes.y(value)) for step, value in points]
    return Chart(
        title=title,
        metric=metric,
        x_ticks=[Tick(axes.x(step), f"{step:g}") for step in step_ticks if step <= axes.last_step],
        y_ticks=[Tick(axes.y(value), f"{value:.5g}") for value in value_ticks],
        lines=lines,
        bands=_hover_bands(steps, series, run_names, axes),
        notes=[f"Each point is the mean of up to {window} values."] if window > 1 else [],
    )


def draw_bars(
    title: str, metric: str, estimates: dict[int, Estimate], must_show: Sequence[float]
) -> BarChart:
    """Lays out one bar for each estimate. The axis includes the values `must_show`, which must hold 0."""
    values = [*must_show, *(estimate.value for estimate in estimates.values())]
    ticks = _round_ticks(min(values), max(values))

    def position(value: float) -> float:
        share = (value - ticks[0]) / (ticks[-1] - ticks[0])
        return round(100 * min(max(share, 0), 1), 2)

    def span(start: float, end: float) -> Span:
        left, right = sorted((position(start), position(end)))
        return Span(left, round(right - left, 2))

    bars = {}
    for index, estimate in estimates.items():
        error = estimate.standard_error
        error_span = span(estimate.value - error, estimate.value + error) if error else None
        bars[index] = Bar(estimate, span(0, estimate.value), error_span)
    return BarChart(title, metric, [Tick(position(value), f"{value:.5g}") for value in ticks], bars)


def _hover_bands(
    steps: list[float], series: dict[int, Points], run_names: list[str], axes: _Axes
) -> list[HoverBand]:
    """Returns one band per step. Neighbouring bands meet halfway between their steps."""
    tooltips = {step: f"step {step:g}" for step in steps}
    for run, points in series.items():
        for step, value in points:
            tooltips[step] += f"\n{run_names[run]}: {value:.4g}"

    midpoints = [axes.x((step + next_step) / 2) for step, next_step in pairwise(steps)]
    edges = pairwise([LEFT, *midpoints, RIGHT])
    bands = []
    for step, (left, right) in zip(steps, edges, strict=True):
        bands.append(HoverBand(left, round(right - left, 1), tooltips[step]))
    return bands


def _downsample(points: Points, window: int) -> Points:
    """Replaces every `window` points by their mean, which is placed at their last step."""
    means = []
    for start in range(0, len(points), window):
        chunk = points[start : start + window]
        last_step = chunk[-1][0]
        means.append((last_step, fmean(value for _, value in chunk)))
    return means


def _round_ticks(low: float, high: float) -> list[float]:
    """Returns about five evenly spaced round numbers that cover the range from `low` to `high`."""
    is_flat = high - low <= 1e-4 * abs(high) + 1e-30
    if is_flat:
        margin = max(abs(high) / 10, 1e-30) if high else 1
        low -= margin
        high += margin
    power_of_ten = 10.0 ** math.floor(math.log10((high - low) / 5))
    candidates = [power_of_ten * factor for factor in (1, 2, 5, 10, 20)]
    spacing = next(candidate for candidate in candidates if candidate * 5 >= high - low)
    return [
        spacing * multiple for multiple in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)
    ]
