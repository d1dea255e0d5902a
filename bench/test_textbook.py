"""Queues, long chains, optimal stopping and goal reaching, solved and verified on 2 threads.

The unit is one Bellman sweep of the same model by SciPy. The growth is that of the solve alone.
"""

from functools import partial

import pytest

from bench import yardstick
from bench.sweep_count import time_in_scipy_sweeps


@yardstick.requires_shared_data
@pytest.mark.parametrize("name", yardstick.list_textbook_names("BY_STATE_COUNT"))
def test_model(benchmark, name):
    time_in_scipy_sweeps(benchmark, partial(yardstick.build_textbook_case, name))
