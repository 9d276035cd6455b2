"""Marks the cases of a matrix that only `tools/test.sh -m sweep` runs."""

import pytest


def in_sweep(*values, marks=()):
    return pytest.param(*values, marks=[pytest.mark.sweep, *marks])


def sample_then_rest(size):
    """Gives a test the parameter `part`, a slice of its list of cases. Only the first `size` run by default.

    This suits cases that share one job, because starting the ranks for each would take longer than the case.
    """
    sample = pytest.param(slice(size), id="sample")
    rest = pytest.param(slice(size, None), id="rest", marks=pytest.mark.sweep)
    return pytest.mark.parametrize("part", [sample, rest])
