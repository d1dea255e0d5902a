"""The validation families at 1e5 states."""

import pytest

from bench.settings import scale_size
from bench.unconstrained import time_against_unconstrained_peers
from bench.validation import VALIDATION_FAMILIES


@pytest.mark.parametrize("name", VALIDATION_FAMILIES)
def test_family(benchmark, name):
    time_against_unconstrained_peers(benchmark, VALIDATION_FAMILIES[name](scale_size(100_000)))
