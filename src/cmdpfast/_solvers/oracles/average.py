"""The pricing oracle for `Average`, on multichain models (Puterman, 1994, chapter 9).

It solves the optimality equations g = max_a P_a g and g + h = max_a (r_a + P_a h) for the gain g
and the bias h in two stages: the optimal gain of each maximal end component, then a stopping
problem on the quotient model, in which stopping in a component pays its gain.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from cmdpfast._backends.dynamics import compute_max_by_label
from cmdpfast._certification.average import AverageCertifier
from cmdpfast._certification.certificate import Certificate, DualBound, select_tightest_bound
from cmdpfast._core.array_types import FloatArray, IndexArray
from cmdpfast._core.tolerances import EPSILON
from cmdpfast._solvers.highs import to_csc_arrays
from cmdpfast._solvers.oracles import base
from cmdpfast._solvers.oracles.base import CandidatePolicy, Column, ColumnMixture, PricedBound
from cmdpfast._solvers.oracles.component_gains import ComponentGainSolver
from cmdpfast._solvers.oracles.episodic_iteration import MAX_EPISODE_LENGTH, EpisodeIteration
from cmdpfast._solvers.oracles.stationary import StationaryOracle
from cmdpfast._solvers.policy_iteration import MARGIN_FRACTION
from cmdpfast._transforms.quotient import Quotient

logger = logging.getLogger(__name__)

BIG_M_PENALTY = 1e9  # acts as a prohibition; relative to the objective's largest coefficient
TRANSIENT_TOLERANCE_FRACTION = 1e-3  # the fraction of the total tolerance for each transient step

BIAS_ROUNDOFF_RTOL = 1e-11  # a gap that rounding may explain, relative to the largest bias

MIN_SHARED_OCCUPANCY = 1e-30
"""If columns share no state with this occupancy, one stationary policy for all is metastable."""


def _has_connected_support(occupancies: FloatArray) -> bool:
    """Whether a stationary policy could move between these (columns, states) occupancies."""
    supports = occupancies > MIN_SHARED_OCCUPANCY
    return bool(connected_components(supports @ supports.T)[0] == 1)


class ComponentSelection(EpisodeIteration):
    """The stopping problem on the quotient. A component's stop row represents staying in it."""

    def __init__(self, certifier: AverageCertifier) -> None:
        components, is_recurrent = certifier.components, certifier.components.label >= 0
        rows, labels = np.ones_like(components.rows), (components.scc_label, components.label)
        quotient = Quotient(certifier.dynamics, rows, components.rows, is_recurrent, *labels)
        super().__init__(quotient, certifier.backend, prefers_short_episodes=True)
        self._stop_rows = np.empty(components.count, np.intp)
        last_rows = self.dynamics.state_ptr[quotient.node[is_recurrent] + 1] - 1
        self._stop_rows[components.label[is_recurrent]] = last_rows

    def select_components(self, gains: FloatArray, tolerance: float) -> FloatArray:
        """Solve for these gains, and return the reward that pays them."""
        reward = np.zeros(self.dynamics.row_count)
        reward[self._stop_rows] = gains
        self.solve(reward, TRANSIENT_TOLERANCE_FRACTION * tolerance)
        return reward

    def bound_state_gains(self, gains: FloatArray, tolerance: float) -> FloatArray:
        """(states,) An upper bound g on the best reachable gain, with g >= Pg in floating point."""
        if gains.min() == gains.max():
            return np.full(len(self.quotient.node), gains[0])
        reward = self.select_components(gains, tolerance)
        policy = self.policy.copy()
        values = self.round_up_values(reward, tolerance) if self.is_regularised else None
        if values is None:
            bonus = TRANSIENT_TOLERANCE_FRACTION * tolerance
            values = self.compute_supersolution(reward, self.values, bonus)
        self.policy = policy
        # Capping keeps g >= Pg, and makes equal gains come out equal.
        return np.minimum(values[self.quotient.node], float(gains.max()))

    def compute_bias_offsets(self, residuals: FloatArray, tolerance: float) -> FloatArray | float:
        """A constant for each component's bias, which satisfies the rows between components too."""
        reward = self.quotient.map_coefficients(residuals)
        self.solve(reward, tolerance)
        if np.abs(self.values).max() <= MAX_EPISODE_LENGTH * np.abs(reward).max():
            offsets = self.compute_supersolution(reward, self.values, tolerance)
            return offsets[self.quotient.node]
        self.restart_with_exact_evaluation()  # such offsets would make the bias imprecise
        return 0.0


class AverageOracle(StationaryOracle):
    certifier: AverageCertifier

    def __init__(self, certifier: AverageCertifier) -> None:
        super().__init__(certifier)
        self._gain_solver = solver = ComponentGainSolver(
            self.operator, certifier.components, certifier.system
        )
        is_communicating = solver.count == 1 and (
            self.operator.explicit is None or solver.rows.all()
        )
        self._selection = None if is_communicating else ComponentSelection(certifier)
        self.is_single_flow = solver.count == 1
        self._weights = self.form.build_objective_weights()
        self._best_bound = DualBound.build_infinite(self._weights)

    @property
    def bias_span(self) -> float:
        return float(np.ptp(self._gain_solver.bias))

    def solve_pricing_problem(self, weights: FloatArray, accuracy: float) -> list[Column]:
        self._weights, accuracy = weights, self._clamp_accuracy(weights, accuracy, 1.0)
        solver = self._gain_solver
        solver.solve(self._compute_reward(weights), accuracy, False, self._latest_occupancy)
        if self._selection is not None and solver.count > 1:
            self._selection.select_components(solver.gains, accuracy)
        return [self._build_column(self._assemble_policy(), weights, accuracy)]

    def _compute_reward(self, weights: FloatArray, roundoff_factor: float = 0) -> FloatArray:
        """The Lagrangian's reward, with a zero budget's huge multiplier capped by BIG_M_PENALTY.

        A column with a cost of 1e-70 gives a multiplier near 1e70, whose rounding error would
        exceed the objective. Bounds are still computed at the true weights.
        """
        contributions = np.abs(weights) * self.form.max_abs_coefficients
        is_huge = (contributions[1:] * EPSILON > contributions[0]) & (self.form.budgets == 0)
        if contributions[0] and is_huge.any():
            weights = weights.copy()
            weights[1:][is_huge] *= BIG_M_PENALTY * contributions[0] / contributions[1:][is_huge]
        return super()._compute_reward(weights, roundoff_factor)

    def evaluate_current_policy(self) -> list[Column]:
        return [self._build_column(self._assemble_policy(), self._weights, 0)]

    def export_state(self) -> dict[str, Any]:
        solver = self._gain_solver
        arrays = solver.bias, solver.gains, solver.iteration.policy
        return super().export_state() | {"gain": arrays}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        super().restore_state(state)
        self._gain_solver.set_state(*(array.copy() for array in state["gain"]))

    def _assemble_policy(self) -> IndexArray:
        solver, selection = self._gain_solver, self._selection
        if selection is None:
            return solver.policy
        component_policy = self.layout.get_first_rows()
        component_policy[solver.members] = solver.policy
        return selection.quotient.lift_policy(selection.policy, component_policy, solver.label >= 0)

    def compute_dual_bound(self, weights: FloatArray, slack: float, target: float) -> PricedBound:
        self._weights, tolerance, columns = weights, MARGIN_FRACTION * slack, []
        self._gain_solver.solve(self._compute_reward(weights), tolerance, to_tolerance=True)
        best = self.certifier.build_dual_bound(self._build_certificate(weights, tolerance))
        self.greedy_policy = self._assemble_policy()
        if not best.bound <= target:
            columns = [self._build_column(self.greedy_policy, weights, 0)]
            if not self._attains_bound(columns[0], best, slack):
                columns = [self._redirect_rare_states(columns[0])]
            if not self._attains_bound(columns[0], best, slack):
                best = self._remove_roundoff(best, columns[0], tolerance)
            if not self._attains_bound(columns[0], best, slack):
                logger.info("the bias gives a loose bound; trying a centred bias, and none")
                zero = Certificate(weights, np.zeros(self.layout.state_count))
                centred = self._compute_centred_bound(columns[0], tolerance)
                best = select_tightest_bound(best, centred, self.certifier.build_dual_bound(zero))
        if weights[0]:
            self._best_bound = select_tightest_bound(self._best_bound, best)
        return best, columns

    def _attains_bound(self, column: Column, dual_bound: DualBound, slack: float) -> bool:
        return column.expectations.accurate and self.compute_gap(dual_bound, column) <= 2 * slack

    def _redirect_rare_states(self, column: Column) -> Column:
        """`column`, or a better one that returns quickly from its rarely visited states.

        The bias has a finite effective horizon, and is inexact in rare states. A policy that does
        not return from those creates a metastable set, which takes all the stationary distribution.
        """
        iteration, old_policy = self._gain_solver.iteration, self._gain_solver.iteration.policy
        iteration.set_state(self._gain_solver.build_access_policy())
        new = self._build_column(self._assemble_policy(), self._weights, 0)
        is_better = self._weights @ (new.expectations.returns - column.expectations.returns) > 0
        if new.expectations.accurate and (is_better or not column.expectations.accurate):
            return new
        iteration.set_state(old_policy)
        self.greedy_policy, self._latest_column = self.unpack_actions(column.actions), column
        return column

    def _remove_roundoff(self, bound: DualBound, column: Column, tolerance: float) -> DualBound:
        """`bound`, or a tighter one if only the rounding of its bias separates it from `column`."""
        solver, weights, values = self._gain_solver, self._weights, bound.certificate.values
        assert values is not None
        noise = BIAS_ROUNDOFF_RTOL * float(np.abs(values).max())
        if self.operator.explicit is None or not self.compute_gap(bound, column) <= noise:
            return bound
        gain = float(weights @ column.expectations.returns) + tolerance
        is_tight = np.abs(solver.gains - gain) <= noise
        gains = np.where(is_tight, gain, solver.gains + noise)
        bias, reward = self.form.sense * values, self._compute_reward(weights, roundoff_factor=2)
        members = solver.members
        strict = solver.compute_strict_bias(reward, bias[members], gains, tolerance)
        bias[members] = np.where(is_tight[solver.label[members]], strict, bias[members])
        certificate = self._attach_gains(weights, bias, tolerance)
        return select_tightest_bound(bound, self.certifier.build_dual_bound(certificate))

    def _compute_centred_bound(self, column: Column, tolerance: float) -> DualBound:
        """A dual bound from a bias that is zero in the column's most visited state."""
        solver, weights, sense = self._gain_solver, self._weights, self.form.sense
        if solver.count > 1 or column.state_occupancy is None or not column.expectations.accurate:
            return DualBound.build_infinite(weights)
        reference = int(column.state_occupancy[solver.members].argmax())
        gain, reward = float(weights @ column.expectations.returns), self._compute_reward(weights)
        bias = self._expand_bias(solver.compute_centred_bias(reward, gain, reference, tolerance))
        gains = np.full(len(bias), sense * gain)
        return self.certifier.build_dual_bound(Certificate(weights, sense * bias, gains))

    def _build_certificate(self, weights: FloatArray, tolerance: float) -> Certificate:
        solver, selection = self._gain_solver, self._selection
        bias = self._expand_bias(solver.bias)
        if selection is not None:
            residuals = self.certifier.compute_residuals(weights, bias)
            gains = selection.bound_state_gains(solver.gains, tolerance)
            residuals -= gains[self.layout.row_to_state]
            bias += selection.compute_bias_offsets(residuals, MARGIN_FRACTION * tolerance)
        return self._attach_gains(weights, bias, tolerance)

    def _attach_gains(self, weights: FloatArray, bias: FloatArray, tolerance: float) -> Certificate:
        """The certificate of `bias`, with the least gains that bound its residuals."""
        solver, selection, sense = self._gain_solver, self._selection, self.form.sense
        residuals = self.certifier.compute_residuals(weights, bias)
        if selection is None:
            return Certificate(weights, sense * bias, np.full(len(bias), sense * residuals.max()))
        row_labels = np.where(solver.rows, solver.label[self.layout.row_to_state], -1)
        gain_bounds = compute_max_by_label(residuals, row_labels, solver.count)
        gains = selection.bound_state_gains(gain_bounds, tolerance)
        return Certificate(weights, sense * bias, sense * gains)

    def _expand_bias(self, member_bias: FloatArray) -> FloatArray:
        bias = np.zeros(self.layout.state_count)
        bias[self._gain_solver.members] = member_bias
        return bias

    def get_best_bound(self) -> DualBound:
        weights = self._weights if self._weights[0] else self._best_bound.certificate.weights
        bias = self.form.sense * self._expand_bias(self._gain_solver.bias)
        bias_bound = self.certifier.build_dual_bound(Certificate(weights, bias))
        return select_tightest_bound(self._best_bound, bias_bound)

    def _compute_occupancy_threshold(self, state_occupancy: FloatArray) -> float:
        if self._gain_solver.count > 1:  # transient states decide which component is entered
            return -np.inf
        return super()._compute_occupancy_threshold(state_occupancy)

    def _compute_action_scores(self, certificate: Certificate) -> FloatArray:
        if self._gain_solver.count == 1 or certificate.gains is None:
            return super()._compute_action_scores(certificate)
        return self.certifier.compute_gain_residuals(self.form.sense * certificate.gains)

    def iter_mixture_policies(self, mixture: ColumnMixture) -> Iterator[CandidatePolicy]:
        occupancies = np.array([self._restore_occupancy(column) for _, column in mixture])
        if self._gain_solver.count > 1 or _has_connected_support(occupancies):
            yield from super().iter_mixture_policies(mixture)
        policy = self._build_mixed_policy(mixture).policy
        yield CandidatePolicy(policy, occupancies if len(mixture) > 1 else occupancies[0])

    def build_lp(self, weights: FloatArray) -> base.OccupancyLp:
        """The multichain LP: recurrent occupancy in the components, and transient flow to them."""
        solver, dynamics = self._gain_solver, self.certifier.dynamics
        rows = np.flatnonzero(solver.rows)
        coefficients = np.array(self.certifier.signals.arrays)[:, rows]
        if self._selection is None or solver.count == 1:
            tolerance = self._compute_basis_tolerance(weights)
            solver.solve(self._compute_reward(weights), tolerance, to_tolerance=False)
            assert solver.operator.explicit is not None
            balance = solver.operator.explicit.kernels.build_balance_matrix(1.0)
            basis = solver.iteration.policy
            return base.OccupancyLp(balance, np.zeros(len(basis)), coefficients, True, basis)
        quotient = self._selection.quotient
        nodes = sp.eye_array(quotient.dynamics.state_count, format="csr")
        absorption = nodes[quotient.node[dynamics.row_to_state[rows]]]
        transient = quotient.dynamics.build_balance_matrix()[np.flatnonzero(quotient.source >= 0)]
        recurrent = dynamics.build_balance_matrix()[rows]
        blocks: list[list[Any]] = [[recurrent, absorption], [None, transient]]
        initial = quotient.aggregate_states(self.form.model.initial)
        supply = np.append(np.zeros(dynamics.state_count), initial)
        coefficients = np.pad(coefficients, ((0, 0), (0, transient.shape[0])))
        return base.OccupancyLp(to_csc_arrays(sp.block_array(blocks)), supply, coefficients)

    def warm_start_from_lp(self, occupancy: FloatArray, duals: FloatArray) -> None:  # noqa: ARG002
        if self._gain_solver.count == 1:
            self._gain_solver.set_state(duals[:-1] - duals[:-1].max(), duals[-1:].copy(), None)

    def iter_lp_policies(self, occupancy: FloatArray) -> Iterator[CandidatePolicy]:
        pair_occupancy, rows = np.zeros(self.layout.row_count), self._gain_solver.rows
        pair_occupancy[rows] = occupancy[: np.count_nonzero(rows)]
        return self._iter_occupancy_policies(pair_occupancy)
