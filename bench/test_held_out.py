"""The held-out families at 1e5 states, against QuantEcon."""

import pytest

from bench.held_out_families import HELD_OUT_FAMILIES
from bench.settings import scale_size
from bench.unconstrained import time_against_unconstrained_peers


@pytest.mark.parametrize("name", HELD_OUT_FAMILIES)
def test_family(benchmark, name):
    case = HELD_OUT_FAMILIES[name](scale_size(100_000))
    time_against_unconstrained_peers(benchmark, case, with_mdpsolver=False)
