"""The pricing oracle for `FiniteHorizon` (Puterman, 1994, chapter 4).

Backward induction solves V_t = max_a (r_{t,a} + P_a V_{t+1}), and a forward pass gives the returns.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import scipy.sparse as sp

from cmdpfast._backends.cpu import Kernels, SparsePolicy
from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._backends.step_blocks import BlockRows, StepBlock, build_step_table
from cmdpfast._certification.certificate import DualBound, select_tightest_bound
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier, Schedule
from cmdpfast._core.array_types import AnyArray, FloatArray, IndexArray
from cmdpfast._core.array_validation import compute_offsets
from cmdpfast._policies.policy import TimedPolicy
from cmdpfast._solvers.highs import CscArrays
from cmdpfast._solvers.oracles import base
from cmdpfast._solvers.oracles.base import OCCUPANCY_THRESHOLDS, ActionArray, Column, PricedBound


class FiniteHorizonOracle(base.LpOracle):
    certifier: FiniteHorizonCertifier

    def __init__(self, certifier: FiniteHorizonCertifier) -> None:
        super().__init__(certifier)
        self._best_bound = DualBound.build_infinite(self.form.build_objective_weights())
        # The latest backward pass: its actions, its dual bound and, once requested, its column.
        self._greedy_actions: ActionArray = np.empty((0, 0), self._action_dtype)
        self._latest_bound: DualBound | None = None
        self._latest_column: Column | None = None

    @property
    def entry_count(self) -> int:
        return self.operator.entry_count * self.certifier.steps

    def solve_pricing_problem(self, weights: FloatArray, accuracy: float) -> list[Column]:
        return self.compute_dual_bound(weights, accuracy, -math.inf)[1]

    def compute_dual_bound(self, weights: FloatArray, slack: float, target: float) -> PricedBound:  # noqa: ARG002
        dual_bound = self._latest_bound
        if dual_bound is None or not np.array_equal(weights, dual_bound.certificate.weights):
            dual_bound = self._run_backward_induction(weights)
        if self._latest_column is None and not dual_bound.bound <= target:
            self._latest_column = self._build_column(self._greedy_actions)
        return dual_bound, [] if self._latest_column is None else [self._latest_column]

    def evaluate_current_policy(self) -> list[Column]:
        return [self._build_column(self._greedy_actions)] if self._latest_bound else []

    def _run_backward_induction(self, weights: FloatArray) -> DualBound:
        actions = np.empty((self.certifier.steps, self.layout.state_count), self._action_dtype)

        def record_actions(block: StepBlock, policy: IndexArray) -> None:
            actions[block.steps].reshape(-1)[:] = policy - block.layout.state_ptr[:-1]

        values = self.certifier.run_backward_induction(weights, record_actions)
        dual_bound = self.certifier.build_induction_bound(weights, values)
        self._greedy_actions, self._latest_bound, self._latest_column = actions, dual_bound, None
        if weights[0]:
            self._best_bound = select_tightest_bound(self._best_bound, dual_bound)
        return dual_bound

    def _build_schedule(self, actions: ActionArray) -> Schedule:
        return lambda block: SparsePolicy(_unpack_block(block, actions))

    def _build_column(self, actions: ActionArray) -> Column:
        expectations = self.certifier.compute_expectations(self._build_schedule(actions))
        return Column(actions, expectations, exact=True)

    def get_best_bound(self) -> DualBound:
        return self._best_bound

    def refine_column(self, column: Column) -> None:
        """Every column is exact from the start."""

    def repair_columns(self, columns: list[Column], dual: DualBound, margin: float) -> list[Column]:
        min_gap = OCCUPANCY_THRESHOLDS[0] * margin * self.certifier.steps
        others = [column for column in columns if column is not self._latest_column]
        suboptimal = [column for column in others if self.compute_gap(dual, column) > min_gap]
        if not suboptimal:
            return columns
        tables = np.array([column.actions for column in suboptimal])

        def repair_actions(block: StepBlock, action_values: FloatArray) -> None:
            actions = tables[:, block.steps].reshape(len(tables), -1, copy=False)
            greedy = self._greedy_actions[block.steps].ravel()
            indices, states = (actions != greedy).nonzero()
            first_rows = block.layout.state_ptr[states]
            own_values = action_values[first_rows + actions[indices, states]]
            is_worse = action_values[first_rows + greedy[states]] - own_values > margin
            actions[indices[is_worse], states[is_worse]] = greedy[states[is_worse]]

        self.certifier.run_backward_induction(dual.certificate.weights, None, repair_actions)
        pairs, reduce_any = zip(suboptimal, tables, strict=True), self.backend.reduce_any
        repaired = {c: self._build_column(t.copy()) for c, t in pairs if reduce_any(t != c.actions)}
        return [repaired.get(column, column) for column in columns]

    def iter_mixture_policies(self, mixture: base.ColumnMixture) -> Iterator[base.CandidatePolicy]:
        if self._latest_bound is None:  # warm-start columns, with no time for a backward pass
            self._greedy_actions = mixture[0][1].actions
        for threshold in OCCUPANCY_THRESHOLDS:
            yield self._build_candidate(self._iter_occupancies(mixture), threshold)

    def _iter_occupancies(self, mixture: base.ColumnMixture) -> Iterator[BlockRows]:
        """Each block's occupancy in the states where some column is not greedy."""
        tables, greedy = [column.actions for _, column in mixture], self._greedy_actions
        if all(table is greedy for table in tables):
            yield from [(np.empty(0, np.int32), np.empty(0))] * len(self.certifier.blocks)
            return
        passes = (self.certifier.iter_distributions(self._build_schedule(t)) for t in tables)
        weights = np.array([[weight] for weight, _ in mixture])
        for block, *parts in zip(self.certifier.blocks, *passes, strict=True):
            used = np.array([part.choices.rows for part in parts])
            states = np.flatnonzero((used != _unpack_block(block, greedy)).any(axis=0))
            rows, indices = np.unique(used[:, states], return_inverse=True)
            masses = weights * [part.mass[states] for part in parts]
            yield rows, np.bincount(indices.ravel(), masses.ravel(), len(rows)).astype(float)

    def _build_candidate(self, by_block: Iterable[BlockRows], floor: float) -> base.CandidatePolicy:
        """The policy with the occupancies `by_block`, greedy in states below `floor`."""
        threshold = floor / math.sqrt(self.layout.global_state_count)

        def normalise_block(block: StepBlock, occupancy: BlockRows) -> tuple[StepBlock, BlockRows]:
            used, pair_occupancy = occupancy
            states = block.layout.find_states(used)
            state_occupancy = np.bincount(states, pair_occupancy, block.layout.state_count)
            rare = state_occupancy <= threshold
            selected = (pair_occupancy != 0) & ~rare[states]
            greedy_rows = _unpack_block(block, self._greedy_actions)[rare]
            fractions = pair_occupancy[selected] / state_occupancy[states[selected]]
            rows = np.concatenate([used[selected].astype(np.int32), greedy_rows])
            order = rows.argsort(kind="stable")
            probabilities = np.concatenate([fractions, np.ones(len(greedy_rows))])
            return block, (rows[order], probabilities[order])

        parts = map(normalise_block, self.certifier.blocks, by_block, strict=True)
        table = build_step_table(parts, self.layout.row_count)
        return base.CandidatePolicy(TimedPolicy._from_rows(self.form.model, table))

    def build_lp(self, weights: FloatArray) -> base.OccupancyLp:
        form, layout, steps = self.form, self.layout, self.certifier.steps
        supply = np.append(form.model.initial, np.zeros((steps - 1) * layout.state_count))
        self.compute_dual_bound(weights, 0, math.inf)
        rows = self.unpack_actions(self._greedy_actions)
        basis = (rows + layout.row_count * np.arange(steps, dtype=np.int32)[:, None]).ravel()
        balance, coefficients = self._build_balance_matrix(), self._build_coefficient_matrix()
        return base.OccupancyLp(balance, supply, coefficients, basis=basis, triangular=True)

    def _build_coefficient_matrix(self) -> FloatArray | sp.csr_array:
        """(terms, steps * rows) It is sparse if some terms count only one step."""
        row_count, steps, terms = self.layout.row_count, self.certifier.steps, self.form.terms
        values, columns, last_operator = [], [], self.certifier.get_operator(steps - 1)
        for term, timing in zip(terms, self.certifier.step_weights, strict=True):
            active = slice(0, steps) if term.step is None else slice(term.step, term.step + 1)
            coefficients = np.broadcast_to(term.coefficients, (steps, row_count))
            by_step = timing[active, None] * coefficients[active]
            if term.final is not None:
                by_step[-1] += timing[-1] * last_operator.compute_expected_values(term.final)
            values.append(by_step.ravel())
            columns.append(range(active.start * row_count, active.stop * row_count))
        if all(term.step is None for term in terms):
            return np.array(values)
        offsets = np.cumsum([0, *map(len, columns)])
        indices = np.concatenate([np.arange(span.start, span.stop) for span in columns])
        matrix = sp.csr_array(
            (np.concatenate(values), indices, offsets), (len(terms), steps * row_count)
        )
        matrix.eliminate_zeros()
        return matrix

    def _build_balance_matrix(self) -> CscArrays:
        """Flow balance: a row leaves its state at step t and, except at the last, enters t + 1."""
        dynamics, steps = self.certifier.dynamics, self.certifier.steps
        build_block, state_count = cache(_build_step_balance), dynamics.state_count
        blocks = [build_block(dynamics.get_stage(step)) for step in range(steps - 1)]
        row_count = dynamics.row_count
        blocks.append((np.ones(row_count), dynamics.row_to_state, np.ones(row_count, np.int64)))
        values, states, column_sizes = map(np.concatenate, zip(*blocks, strict=True))
        first_states = (state_count * np.arange(steps)).repeat([len(block[0]) for block in blocks])
        return values, states + first_states, compute_offsets(column_sizes)

    def iter_lp_policies(self, occupancy: FloatArray) -> Iterator[base.CandidatePolicy]:
        by_step = occupancy.reshape(self.certifier.steps, -1)
        parts = (by_step[block.steps].ravel() for block in self.certifier.blocks)
        by_block = [(x.nonzero()[0], x[x != 0]) for x in parts]
        return (self._build_candidate(by_block, limit) for limit in OCCUPANCY_THRESHOLDS)


def _unpack_block(block: StepBlock, actions: ActionArray) -> IndexArray:
    """The block's rows that the (steps, states) `actions` select."""
    return (block.layout.state_ptr[:-1] + actions[block.steps].ravel()).astype(np.int32, copy=False)


def _build_step_balance(stage: Dynamics) -> tuple[FloatArray, AnyArray, AnyArray]:
    """One step's columns of the balance matrix: their values, their states and their sizes."""
    # Each row moves from the states to a second copy of them, which has no rows.
    empty_offsets = np.full(stage.state_count, stage.row_count, np.int32)
    state_ptr = np.append(stage.state_ptr, empty_offsets)
    successors = stage.successors + stage.state_count
    kernels = Kernels(state_ptr, stage.row_ptr, successors, stage.probabilities)
    values, states, ptr = kernels.build_balance_matrix(1.0)
    return values, states, np.diff(ptr)
