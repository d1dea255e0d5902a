"""The discounted families at 1e5 states, with and without their budgets."""

import pytest

from bench.cases import DISCOUNTED, build_family
from bench.settings import scale_size
from bench.unconstrained import time_against_unconstrained_peers


@pytest.mark.parametrize("name", DISCOUNTED)
def test_family(benchmark, name):
    time_against_unconstrained_peers(benchmark, build_family(name, scale_size(100_000)))
