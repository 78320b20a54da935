"""The further cases of a slow test, which `make test` leaves to `make test-thorough`."""

import pytest


def thorough(*cases):
    """Return these values of a test's one parameter, each marked as thorough."""
    return [pytest.param(case, marks=pytest.mark.thorough) for case in cases]


def sampled(cases, quick):
    """Return all the values of a test's one parameter in their order, with those outside `quick` marked as thorough."""
    assert set(quick) <= set(cases)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.thorough) for case in cases]
