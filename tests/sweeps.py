"""Divides a sweep between `make test` and `make test-all`."""

import pytest


def sweep(values, quick):
    """Returns a parameter for each value. Those that are not in `quick` are marked as slow."""
    assert set(quick) <= set(values)
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]
