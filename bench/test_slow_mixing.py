"""Other models of the textbook models' kinds, measured in the same way but never tuned on."""

import pytest

from bench.held_out_families import SLOWLY_MIXING_FAMILIES
from bench.sweep_count import time_in_scipy_sweeps


@pytest.mark.parametrize("name", SLOWLY_MIXING_FAMILIES)
def test_model(benchmark, name):
    time_in_scipy_sweeps(benchmark, SLOWLY_MIXING_FAMILIES[name])
