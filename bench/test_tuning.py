"""The tuning families at 1e5 states, against QuantEcon."""

import pytest

from bench.settings import scale_size
from bench.tuning_families import TUNING_FAMILIES
from bench.unconstrained import time_against_unconstrained_peers


@pytest.mark.parametrize("name", TUNING_FAMILIES)
def test_family(benchmark, name):
    case = TUNING_FAMILIES[name](scale_size(100_000))
    time_against_unconstrained_peers(benchmark, case, with_mdpsolver=False)
