"""The occupancy LP in standard form: ``min c·x`` subject to ``A x = b`` and ``x >= 0``.

The rows of A are the flow-balance equations, then one for each finite limit, or for each equality.
Its columns are the occupancies, then the inequalities' slacks. Phase one minimises the largest
violation instead. A single variable for that would couple all the limits, so each limit has its own
copy, and equations chain the copies together.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order

from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._problem.criteria import Average
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._solvers.interior import work_estimates
from cmdpfast._solvers.interior.band_ordering import Ordering, find_linking_rows, order_band
from cmdpfast._solvers.interior.dissection import dissect_rows
from cmdpfast._solvers.interior.limits import Limits
from cmdpfast._solvers.interior.work_estimates import estimate_occupancy_step
from cmdpfast._solvers.oracles.base import LpOracle

MIN_DISSECTION_FLOPS = 100
"""A dissection is tried if the band takes this many operations for each product in A D Aᵀ."""


def order_rows(
    matrix: sp.csr_array, equation_count: int, check_interrupt: Callable[[], None]
) -> Ordering:
    """The band or the dissection, whichever makes a step faster."""
    is_linking = find_linking_rows(matrix, equation_count)
    band = order_band(matrix, is_linking)
    if band.flop_count < MIN_DISSECTION_FLOPS * work_estimates.count_products(matrix[~is_linking]):
        return band
    orderings = band, dissect_rows(matrix, is_linking, check_interrupt)
    return min(orderings, key=lambda ordering: estimate_occupancy_step(matrix, ordering, 0))


class FlowEquations:
    """The equations of an oracle's LP, without the variables that must be zero or affect nothing.

    Those would leave the LP without an interior.
    """

    def __init__(self, oracle: LpOracle) -> None:
        self.form = form = oracle.form
        self.check_interrupt = oracle.backend.check_interrupt
        lp = oracle.build_lp(form.build_objective_weights())
        self.coefficients, supply = lp.coefficients, lp.supply
        balance = sp.csc_array(lp.balance, shape=(len(supply), lp.coefficients.shape[1])).tocsr()
        balance.eliminate_zeros()
        if lp.normalised:
            balance = _stack_rows([balance, sp.csr_array(np.ones((1, balance.shape[1])))])
            supply = np.append(supply, 1.0)
        self.is_used = np.bincount(balance.indices, minlength=balance.shape[1]) > 0
        if not isinstance(form.criterion, Average):
            self.is_used &= _find_reachable_variables(balance, supply)
        if not self.is_used.all():
            balance = balance[:, self.is_used]
        is_nonempty = np.diff(balance.indptr) > 0
        self.balance, self.supply = balance[is_nonempty], supply[is_nonempty]

    def estimate_step_work(self) -> float:
        """A lower estimate of a step's work, which does not convert the constraints."""
        values = self.coefficients.data if sp.issparse(self.coefficients) else self.coefficients
        entry_count = self.balance.nnz + int(np.count_nonzero(values))
        if entry_count <= 2 * self.balance.nnz:  # converting them costs less than an ordering
            return 0.0
        ordering = order_rows(self.balance, len(self.supply), self.check_interrupt)
        return estimate_occupancy_step(self.balance, ordering, entry_count)


class StandardLp:
    def __init__(self, equations: FlowEquations, is_phase_one: bool = False) -> None:
        form, balance, supply = equations.form, equations.balance, equations.supply
        self._form, self._is_used, self.is_phase_one = form, equations.is_used, is_phase_one
        self._check_interrupt = equations.check_interrupt
        coefficients = sp.csr_array(equations.coefficients)
        self._coefficients = coefficients if self._is_used.all() else coefficients[:, self._is_used]
        self._magnitudes = abs(self._coefficients)
        self.equation_count, self.occupancy_count = balance.shape
        self._scales = self._magnitudes.max(axis=1).toarray()
        self._scales[self._scales == 0] = 1

        # Neighbours in the chain of violations should be close in the band.
        keys = self._magnitudes.argmax(axis=1) if is_phase_one else None
        self._limits = limits = Limits.from_form(form, is_phase_one, keys)
        self._terms, self._factors = limits.terms, limits.signs / self._scales[limits.terms]
        self._limit_rows = slice(len(supply), len(supply) + len(self._terms))

        rows = self._coefficients[self._terms]
        rows.data *= self._factors.repeat(np.diff(rows.indptr))
        has_slack = ~limits.is_equality | (np.diff(rows.indptr) == 0)
        slacks = sp.eye_array(len(self._terms), format="csr")[:, has_slack]
        self.rhs = np.append(supply, self._factors * (limits.values - form.offsets[self._terms]))
        if is_phase_one:
            self._set_phase_one(balance, rows, slacks)
            return
        self.matrix = _stack_rows([balance, sp.hstack([rows, slacks], format="csr")])
        objective = form.sense * self._coefficients[[0]].toarray()[0] / self._scales[0]
        # A unit of zero gives a feasibility problem zero multipliers and no gap.
        self.objective_unit = float(self._scales[0]) if objective.any() else 0.0
        self.cost = np.pad(-objective, (0, slacks.shape[1]))

    def _set_phase_one(
        self, balance: sp.csr_array, rows: sp.csr_array, slacks: sp.csr_array
    ) -> None:
        count = len(self._terms)
        self.objective_unit, units = self._limits.compute_violation_units(self._scales)
        chain = sp.eye_array(count - 1, count) - sp.eye_array(count - 1, count, k=1)
        blocks: list[list[Any]] = [[rows, slacks, sp.diags_array(-units)], [None, None, chain]]
        self.matrix = _stack_rows([balance, sp.block_array(blocks, format="csr")])
        self.rhs = np.pad(self.rhs, (0, count - 1))
        self.cost = np.pad(np.full(count, 1 / count), (self.occupancy_count + count, 0))

    @cached_property
    def ordering(self) -> Ordering:
        return order_rows(self.matrix, self.equation_count, self._check_interrupt)

    def estimate_step_work(self) -> float:
        return estimate_occupancy_step(self.matrix, self.ordering, self.matrix.nnz)

    def extract_occupancy(self, x: FloatArray) -> FloatArray:
        """The variables of the `OccupancyLp`."""
        occupancy = np.zeros(len(self._is_used))
        occupancy[self._is_used] = x[: self.occupancy_count].clip(0)
        return occupancy

    def extract_weights(self, y: FloatArray) -> FloatArray:
        """The Lagrangian weights of the dual variables `y`."""
        form, duals = self._form, -y[self._limit_rows] * abs(self._factors) * self.objective_unit
        multipliers = form.project_multipliers(self._limits.combine_multipliers(duals))
        return form.build_lagrangian_weights(multipliers, float(not self.is_phase_one))

    def compute_expectations(self, x: FloatArray) -> ExpectedReturns:
        occupancy, offsets = x[: self.occupancy_count], self._form.offsets
        returns, absolute_returns = self._coefficients @ occupancy, self._magnitudes @ occupancy
        return ExpectedReturns(returns + offsets, absolute_returns + abs(offsets), occupancy.sum())

    def build_residual(self, changes: FloatArray) -> FloatArray:
        """The change in A x that changes the terms' returns by `changes`, and conserves flow."""
        residual = np.zeros(len(self.rhs))
        residual[self._limit_rows] = self._factors * changes[self._terms]
        return residual


def _stack_rows(blocks: list[sp.csr_array]) -> sp.csr_array:
    """Stack `blocks`, padded with empty columns to the width of the last."""
    width = blocks[-1].shape[1]
    padded = [sp.csr_array((b.data, b.indices, b.indptr), (b.shape[0], width)) for b in blocks]
    return sp.vstack(padded, format="csr")


def _find_reachable_variables(balance: sp.csr_array, supply: FloatArray) -> BoolArray:
    """Flow enters a variable by its positive entry, and leaves by its negative ones."""
    if supply.all():
        return np.ones(balance.shape[1], np.bool_)
    source = sp.csr_array(supply[None] > 0)
    blocks: list[list[Any]] = [
        [None, balance > 0, None],
        [(balance < 0).T, None, None],
        [source, None, sp.csr_array((1, 1))],
    ]
    graph = sp.block_array(blocks, format="csr")
    is_reached = np.zeros(graph.shape[0], np.bool_)
    is_reached[breadth_first_order(graph, graph.shape[0] - 1, return_predecessors=False)] = True
    return is_reached[len(supply) : -1]
