"""Estimates of each method's time, in entries of a Bellman sweep. They affect only speed.

An estimate is infinite if the method would take over MAX_MEMORY_FRACTION of the memory.
"""

import math

import numpy as np
import scipy.sparse as sp

from cmdpfast._core.resource_limits import get_memory_limit
from cmdpfast._core.tolerances import MIN_ATOL
from cmdpfast._problem.criteria import FiniteHorizon
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._solvers.interior.band_ordering import MIN_BLOCK_SIZE, Ordering
from cmdpfast._solvers.oracles.base import LpOracle

MAX_MEMORY_FRACTION = 0.25

WORK_PER_FLOP = 1 / 40  # in a dense matrix product

# A round of column generation: the interpreter's time, and that of the master and the bundle step.
WORK_PER_ROUND, WORK_PER_ROUND_STAGE, WORK_PER_MASTER_ENTRY = 400_000, 15_000, 300

# A step over occupancies: the interpreter's time, the solves, the products with A, and A D Aᵀ.
WORK_PER_STEP, WORK_PER_BLOCK = 500_000, 40_000
WORK_PER_FACTOR_ENTRY, WORK_PER_LP_ENTRY, WORK_PER_PRODUCT = 5, 8, 1
BYTES_PER_SPARSE_ENTRY, LP_COPY_COUNT = 12, 4

# A step over policies: the interpreter's time, the evaluations, and those of all the constraints.
WORK_PER_SWEEP_STEP, WORK_PER_SWEPT_ENTRY, WORK_PER_SWEPT_COEFFICIENT = 5_000_000, 800, 18
WORK_PER_STAGE, WORK_PER_STAGE_ENTRY, WORK_PER_STAGE_COEFFICIENT = 300_000, 150, 2
BYTES_PER_ROW, BYTES_PER_COEFFICIENT = 300, 32


def _limit_memory(work: float, required_bytes: float) -> float:
    return work if required_bytes <= MAX_MEMORY_FRACTION * get_memory_limit() else math.inf


def estimate_rounds(form: StandardForm, pricing_work: float, round_count: float) -> float:
    """The first `round_count` rounds of column generation, each with this `pricing_work`."""
    stage_count = form.criterion.steps if isinstance(form.criterion, FiniteHorizon) else 0
    overhead = WORK_PER_ROUND + WORK_PER_ROUND_STAGE * stage_count
    mean_master_work = WORK_PER_MASTER_ENTRY * form.constraint_count * round_count / 2
    return round_count * (overhead + pricing_work + mean_master_work)


def estimate_min_occupancy_step(oracle: LpOracle) -> float:
    """A lower estimate of `estimate_occupancy_step`, which needs no pass over the model."""
    overhead = WORK_PER_STEP + WORK_PER_BLOCK * oracle.equation_count / MIN_BLOCK_SIZE
    required_bytes = BYTES_PER_SPARSE_ENTRY * LP_COPY_COUNT * oracle.entry_count
    return _limit_memory(overhead + WORK_PER_LP_ENTRY * oracle.entry_count, required_bytes)


def count_products(matrix: sp.csr_array) -> int:
    """The multiplications that form one triangle of A D Aᵀ."""
    column_lengths = np.bincount(matrix.indices)
    return int(column_lengths @ (column_lengths + 1)) // 2


def estimate_occupancy_step(matrix: sp.csr_array, ordering: Ordering, entry_count: int) -> float:
    """A step of `OccupancyMethod`, on an LP with the rows of `matrix` and `entry_count` entries."""
    product_count = count_products(matrix[ordering.sparse_rows])
    factor_size = ordering.factor_size + len(ordering.border_rows) * matrix.shape[0]
    overhead = WORK_PER_STEP + WORK_PER_BLOCK * ordering.call_count
    assembly = WORK_PER_LP_ENTRY * entry_count + WORK_PER_PRODUCT * product_count
    factorisation = WORK_PER_FLOP * ordering.flop_count + WORK_PER_FACTOR_ENTRY * factor_size
    stored_count = factor_size + product_count + LP_COPY_COUNT * entry_count
    return _limit_memory(overhead + assembly + factorisation, BYTES_PER_SPARSE_ENTRY * stored_count)


def estimate_policy_step(form: StandardForm) -> float:
    """A step of `PolicyMethod`. Over an infinite horizon, it assumes fast mixing."""
    entry_count, row_count = form.dynamics.entry_count, form.dynamics.row_count
    coefficient_count = row_count * form.constraint_count
    schur_work = WORK_PER_FLOP * coefficient_count * form.constraint_count / 4  # most rows drop out
    if isinstance(form.criterion, FiniteHorizon):
        stage_count = form.criterion.steps
        if form.criterion.discount**stage_count < MIN_ATOL:  # the method divides by this
            return math.inf
        work = (
            WORK_PER_STAGE
            + WORK_PER_STAGE_ENTRY * entry_count
            + WORK_PER_STAGE_COEFFICIENT * coefficient_count
        )
    else:
        stage_count = 1
        work = (
            WORK_PER_SWEEP_STEP
            + WORK_PER_SWEPT_ENTRY * entry_count
            + WORK_PER_SWEPT_COEFFICIENT * coefficient_count
        )
    required_bytes = (
        BYTES_PER_ROW * row_count * stage_count + BYTES_PER_COEFFICIENT * coefficient_count
    )
    return _limit_memory(stage_count * (work + schur_work), required_bytes)
