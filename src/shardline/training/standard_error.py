"""The standard error of a mean whose values come in groups, such as the responses to one prompt."""

import math
from collections.abc import Sequence

import numpy as np

SUFFIX = "/stderr"  # A metric's standard error has the metric's name with this ending.


def standard_error(totals: Sequence[float], counts: Sequence[float] | None = None) -> float | None:
    """Returns the standard error of `sum(totals) / sum(counts)`, or None for fewer than two groups.

    Each group gives the sum of its values and their number, which is 1 by default. The values of a group may
    be correlated, so only the groups count as independent. If all counts are equal, the result is the sample
    standard deviation of the groups' means, divided by the square root of the number of groups.
    """
    group_totals = np.asarray(totals, dtype=np.float64)
    group_counts = np.ones_like(group_totals) if counts is None else np.asarray(counts, dtype=np.float64)
    num_groups = int(np.count_nonzero(group_counts))
    if num_groups < 2:
        return None
    with np.errstate(over="ignore", invalid="ignore"):  # A user's extras may be huge or NaN.
        mean = group_totals.sum() / group_counts.sum()
        residuals = group_totals - mean * group_counts
        sum_of_squares = np.square(residuals).sum()
    return math.sqrt(sum_of_squares * num_groups / (num_groups - 1)) / float(group_counts.sum())


def named_errors(errors: dict[str, float | None]) -> dict[str, float]:
    """Turns standard errors by metric name into metrics of their own, and leaves out the missing ones."""
    return {name + SUFFIX: error for name, error in errors.items() if error is not None}
