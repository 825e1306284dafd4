import pytest


def sweep(cases, *ordinary):
    """Values of one parameter. Those not named as `ordinary` run only in `make soak`."""
    assert all(case in cases for case in ordinary)
    return [x if x in ordinary else pytest.param(x, marks=pytest.mark.soak) for x in cases]
