"""The seeds of the tests that draw their cases. HEADLONG_EFFORT=50 runs fifty times as many."""

import os

import pytest

EFFORT = int(os.environ.get("HEADLONG_EFFORT", "1"))


def over_seeds(count):
    return pytest.mark.parametrize("seed", range(count * EFFORT))
