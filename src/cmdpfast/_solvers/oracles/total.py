"""The pricing oracle for `Total`: proper policies, and improving rays.

End components with zero Lagrangian reward are collapsed (de Alfaro, 1997), which leaves a
stochastic shortest path problem V = max_a (r_a + P_a V). A recurrent class with positive average
reward is an extreme ray of the occupancy LP. Any V >= TV that is nonnegative in the absorbing
states gives a dual bound.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.dynamics import Dynamics, gather_rows
from cmdpfast._certification.certificate import Certificate, DualBound, select_tightest_bound
from cmdpfast._certification.stationary import Occupancy
from cmdpfast._certification.total import TotalCertifier
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._core.tolerances import DEFAULT_RTOL, GAP_FLOOR, MIN_ATOL
from cmdpfast._model.model import Model
from cmdpfast._policies.policy import Policy, TwoPhasePolicy
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._solvers.highs import to_csc_arrays
from cmdpfast._solvers.oracles import base, episodic_iteration
from cmdpfast._solvers.oracles.base import CandidatePolicy, Column, ColumnMixture, PricedBound
from cmdpfast._solvers.oracles.episodic_iteration import EpisodeIteration, ImproperPolicyError
from cmdpfast._solvers.oracles.goal_policy import GoalPolicy
from cmdpfast._solvers.oracles.quotient_iteration import (
    QuotientIteration,
    RoundingBudget,
    TargetReachedError,
)
from cmdpfast._solvers.oracles.stationary import (
    MAX_EXACT_STATES,
    MAX_RELATIVE_ERROR,
    StationaryOracle,
)
from cmdpfast._transforms.quotient import Quotient, merge_into_sink

ROUNDING_WORK_RATIO = 2
"""The work that rounding up may take before a bonus is tried, relative to the work so far."""

TIE_TOLERANCE_RATIO = 1 / 256
"""The Bellman residual among ties, relative to the slack per step. Rounding up is fast only if the
gains that the policy forgoes are well below one step of its grid."""

EPISODE_GROWTH = 8  # episodes that grow by this factor need a tighter solve

RETRY_BONUS_FRACTIONS = (1e-3, 1e-7)
"""The bonus per step must be below the loss per step of each ray, which may be only its margin."""

INITIAL_RETURN_FRACTION = 0.01
"""The first guess at the Lagrangian's absolute return, relative to its largest reward."""


def _find_absorbing_states(dynamics: Dynamics, state_mask: BoolArray) -> NDArray[np.intp]:
    """The states in `state_mask` whose only transition is a self-loop."""
    states = np.flatnonzero(state_mask)
    first, end = (dynamics.row_ptr[dynamics.state_ptr[states + side]] for side in (0, 1))
    return states.compress((end - first == 1) & (dynamics.successors[first] == states))


def select_rays(mixture: ColumnMixture, is_ray: bool = True) -> ColumnMixture:
    """The rays of `mixture`, or else its policies."""
    return [(weight, column) for weight, column in mixture if column.is_ray == is_ray]


class TotalOracle(StationaryOracle):
    certifier: TotalCertifier

    def __init__(
        self,
        certifier: TotalCertifier,
        exclusions: tuple[Certificate, ...] = (),
        rounding_budget: RoundingBudget | None = None,
    ) -> None:
        super().__init__(certifier)
        support = certifier.get_support(exclusions)
        assert support is not None
        self.dynamics, self.support, self.exclusions = certifier.dynamics, support, exclusions
        self._cyclic_rows = np.flatnonzero(support.end_component_rows)
        cyclic_coefficients = (array[self._cyclic_rows] for array in certifier.signals.arrays)
        self._cyclic_signals = self.backend.create_signals(cyclic_coefficients)
        self._iteration: QuotientIteration | None = None
        self._is_collapsed = np.zeros(0, np.bool_)  # the cyclic rows that its quotient collapses
        self._goal_policies: dict[bytes, GoalPolicy] = {}  # of other quotients, by those rows
        self._weights = self.form.build_objective_weights()
        self._best_bound = DualBound.build_infinite(self._weights, exclusions)
        self._rays: list[Column] = []
        self._min_ray_gain = GAP_FLOOR  # relative to the ray's absolute return
        self.rounding_budget = rounding_budget or RoundingBudget()
        self._initial_episode_length = 1.0  # the estimate before any column exists

    def _prepare_iteration(self, weights: FloatArray) -> tuple[QuotientIteration, FloatArray]:
        """The iteration and its reward, on the quotient by the zero-reward end components."""
        self._weights, self._rays = weights, []
        high, low = (self._cyclic_signals.compute_weighted_sum(weights, side) for side in (1, -1))
        is_zero = (low <= 0) & (high >= 0)
        if self._iteration is None or not np.array_equal(is_zero, self._is_collapsed):
            if self._iteration and self._iteration.goal_policy:
                self._goal_policies[self._is_collapsed.tobytes()] = self._iteration.goal_policy
            self._iteration, self._is_collapsed = self._build_iteration(is_zero), is_zero
            self._iteration.goal_policy = self._goal_policies.pop(is_zero.tobytes(), None)
        return self._iteration, self._iteration.signals.compute_weighted_sum(weights)

    def _build_iteration(self, is_zero: BoolArray) -> QuotientIteration:
        support, collapsed = self.support, self.support.end_component_rows.copy()
        collapsed[self._cyclic_rows] = is_zero
        label, absorbing = support.label if is_zero.all() else None, support.absorbing_mask
        if (component := support.component) is not None:  # unlabelled states become the sink
            component = component.copy()
            component[_find_absorbing_states(self.dynamics, absorbing)] = -1
        quotient = Quotient(self.dynamics, support.rows, collapsed, absorbing, component, label)
        check_rays = None if is_zero.all() else partial(self._collect_improving_rays, quotient)
        has_signals = any(array.any(where=is_zero) for array in self._cyclic_signals.arrays)
        return QuotientIteration(quotient, self.certifier, check_rays, not has_signals)

    def _build_quotient_column(self, iteration: QuotientIteration, accuracy: float) -> Column:
        """The iteration's policy as a column, evaluated in one pass on the quotient if possible."""
        quotient, offsets = iteration.quotient, self.form.offsets
        policy, occupancy = self._lift_policy(quotient, iteration.policy), None
        self.greedy_policy, actions = policy, self.pack_actions(policy)
        if cached := self._find_cached_column(actions):
            return cached
        is_exact = True
        if iteration.collapses_only_zero_rows or quotient.preserves_occupancy:
            occupancy = iteration.compute_state_occupancy(iteration.initial)
            if occupancy is None and accuracy and self.layout.state_count > MAX_EXACT_STATES:
                occupancy, is_exact = self._estimate_occupancy(iteration, accuracy), False
        if occupancy is None:
            return self._build_column(policy, self._weights, accuracy)
        choices = SparsePolicy(iteration.policy)
        returns, scales = iteration.signals.compute_returns(choices, occupancy)
        stopped = quotient.stop_states[iteration.policy[quotient.stop_states] == quotient.stop_rows]
        steps = max(float(occupancy.sum() - occupancy[stopped].sum()), 0.0)
        expectations = ExpectedReturns(returns + offsets, scales + np.abs(offsets), steps)
        lifted = None
        if quotient.preserves_occupancy:
            lifted = occupancy.take(quotient.node)
        elif not is_exact:  # it only serves as a guess
            lifted = quotient.spread_over_states(occupancy)
        self._latest_column = Column(actions, expectations, is_exact, lifted)
        return self._latest_column

    def _estimate_occupancy(
        self, iteration: QuotientIteration, accuracy: float
    ) -> FloatArray | None:
        """A residual in the flow balance changes the Lagrangian by itself times a state's value."""
        guess, max_value = iteration.initial, float(np.abs(iteration.values).max())
        if self._latest_occupancy is not None:
            guess = iteration.quotient.aggregate_states(self._latest_occupancy)
        max_residual = min(accuracy / max(max_value, MIN_ATOL), MAX_RELATIVE_ERROR)
        return iteration.estimate_state_occupancy(iteration.initial, guess, max_residual)

    def _lift_policy(self, quotient: Quotient, policy: IndexArray) -> IndexArray:
        support = self.support
        return quotient.lift_policy(policy, support.absorbing_policy, support.absorbing_mask)

    def _collect_improving_rays(self, quotient: Quotient, policy: IndexArray) -> None:
        choices = SparsePolicy(lifted := self._lift_policy(quotient, policy))
        roots = self.support.reachable.astype(float)
        count, label = self.certifier.find_recurrent_classes(choices, roots)
        drifts, magnitudes, occupancy = self.certifier.compute_drifts(choices, count, label)
        scales, actions = magnitudes @ np.abs(self._weights), self.pack_actions(lifted)
        gains = np.where(scales > 0, drifts @ self._weights / scales, -np.inf)
        for k in np.argsort(-gains)[: len(self._weights)]:  # no more than can be basic
            if gains[k] > self._min_ray_gain:
                states = np.flatnonzero(label == k)
                means = ExpectedReturns(drifts[k], magnitudes[k], 1.0)
                self._rays.append(Column(actions[states], means, True, occupancy[states], states))
        if self._rays:
            raise ImproperPolicyError

    def _maximise_reward(
        self,
        iteration: EpisodeIteration,
        reward: FloatArray,
        tolerance: float,
        min_gain: float = 0,
        accepts_goal_policy: bool = False,
    ) -> None:
        """With `min_gain` and only proper policies, solve rare states less accurately."""
        importance = None
        if min_gain and iteration.check_rays is None and self._latest_occupancy is not None:
            importance = iteration.quotient.aggregate_states(self._latest_occupancy)
        reward[iteration.optional_stop_rows] = -tolerance  # break ties in favour of termination
        with suppress(ImproperPolicyError, TargetReachedError):
            is_goal_policy = iteration.apply_goal_policy(reward, tolerance)
            if not (is_goal_policy and accepts_goal_policy):
                iteration.solve(reward, tolerance, importance, min_gain)
        reward[iteration.optional_stop_rows] = 0

    def _estimate_episode_length(self) -> float:
        latest = self._latest_column
        return max(latest.expectations.steps if latest else self._initial_episode_length, 1.0)

    def solve_pricing_problem(self, weights: FloatArray, accuracy: float) -> list[Column]:
        iteration, reward = self._prepare_iteration(weights)
        accepts_any_policy = accuracy == math.inf and iteration.goal_policy is None
        accuracy = self._clamp_accuracy(weights, accuracy, INITIAL_RETURN_FRACTION)
        latest, tolerance = self._latest_column, accuracy / self._estimate_episode_length()
        for is_retry in False, True:
            self._maximise_reward(iteration, reward, tolerance, accuracy, accepts_any_policy)
            if self._rays:
                return self._rays
            column = self._build_quotient_column(iteration, accuracy)
            means = column.expectations
            if is_retry or (means.accurate and means.steps < episodic_iteration.MAX_EPISODE_LENGTH):
                break
            iteration.restart_with_exact_evaluation()
            self._latest_column = latest
        is_unoptimised = accepts_any_policy and iteration.goal_policy is not None
        if is_unoptimised and self.form.constraint_count and not self.form.list_violations(means):
            # A better policy may be infeasible, and a bound at these weights would then be wasted.
            return self.solve_pricing_problem(weights, accuracy)
        return [column]

    def evaluate_current_policy(self) -> list[Column]:
        return [self._build_quotient_column(self._prepare_iteration(self._weights)[0], 0)]

    def compute_dual_bound(self, weights: FloatArray, slack: float, target: float) -> PricedBound:
        iteration, reward = self._prepare_iteration(weights)
        bonus = slack / self._estimate_episode_length() / 2
        best = DualBound.build_infinite(weights, self.exclusions)
        if iteration.goal_policy and iteration.has_free_steps(reward, bonus):
            self._maximise_goal_reward(iteration, reward, slack)
        else:
            self._maximise_reward(iteration, reward, bonus / 2)
        if self._rays:
            return best, self._rays
        policy, columns = iteration.policy.copy(), list[Column]()
        self.greedy_policy = greedy = self._lift_policy(iteration.quotient, policy)
        for attempt, values in enumerate(self._iter_value_bounds(iteration, reward, bonus, slack)):
            certificate = Certificate(weights, self.form.sense * values, exclusions=self.exclusions)
            best = select_tightest_bound(best, self.certifier.build_dual_bound(certificate))
            if not attempt and best.bound == math.inf:  # the next attempt may need no column
                continue
            if best.bound > target and not columns:
                columns.append(self._build_column(greedy, weights, 0))
            if best.bound <= target or self.compute_gap(best, columns[0]) <= 2 * slack:
                iteration.set_state(policy)
                break
        else:  # a ray has zero reduced cost, or tiny improvements accumulate over many steps
            columns = columns or [self._build_column(greedy, weights, 0)]
            latest = self._lift_policy(iteration.quotient, iteration.policy)
            columns += self._rays or [self._build_column(latest, weights, 0)]
        if weights[0]:
            self._best_bound = select_tightest_bound(self._best_bound, best)
        return best, columns

    def _maximise_goal_reward(
        self, iteration: QuotientIteration, reward: FloatArray, slack: float
    ) -> None:
        """Solve until the largest payoff is within `slack` of the policy, or a bound can be.

        Near ties can make the optimal episodes far longer than those of any column so far.
        """
        constant = self._build_constant_bound(self._weights)
        if constant.bound < math.inf and constant.certificate.values is not None:
            iteration.target_value = float(np.abs(constant.certificate.values).max()) - 2 * slack
        steps, solved_steps = self._estimate_episode_length(), 0.0
        try:
            while EPISODE_GROWTH * solved_steps < steps < math.inf:
                self._maximise_reward(iteration, reward, TIE_TOLERANCE_RATIO * slack / steps)
                if self._rays or iteration.has_reached_target or not iteration.is_regularised:
                    return
                steps, solved_steps = iteration.compute_max_episode_length(), steps
        finally:
            iteration.target_value = math.inf

    def _iter_value_bounds(
        self, iteration: QuotientIteration, reward: FloatArray, bonus: float, slack: float
    ) -> Iterator[FloatArray]:
        """(states,) Candidate values for a dual bound, derived from a solved `iteration`."""
        node, values, policy = iteration.quotient.node, iteration.values.copy(), iteration.policy
        policy = policy.copy()

        def iter_rounded_values(max_entries: float) -> Iterator[FloatArray]:
            iteration.set_state(policy.copy())
            rounded = self.rounding_budget.round_up_values(iteration, reward, slack, max_entries)
            if rounded is not None:
                yield rounded.take(node)

        if self.entry_count <= base.SMALL_MODEL_ENTRIES:  # uncorrected values may be exact
            is_tie_penalty = (values < 0) & (values > -2 * bonus)
            yield np.where(is_tie_penalty, 0.0, values)[node]
        if iteration.is_regularised or iteration.goal_policy:
            constant = self._compute_constant_values(self._weights)
            if constant.max() <= iteration.initial @ values + 2 * slack:
                yield constant
        if iteration.is_regularised:  # a bonus may make cycles of free steps improving
            yield from iter_rounded_values(ROUNDING_WORK_RATIO * self.backend.work)
        yield from self._iter_superharmonic_values(iteration, reward, values, bonus)
        improved_policy = iteration.policy.copy()
        yield from iter_rounded_values(math.inf)
        iteration.set_state(improved_policy)
        for fraction in RETRY_BONUS_FRACTIONS:
            yield from self._iter_superharmonic_values(iteration, reward, values, fraction * bonus)

    def _iter_superharmonic_values(
        self, iteration: QuotientIteration, reward: FloatArray, values: FloatArray, bonus: float
    ) -> Iterator[FloatArray]:
        # A ray that only the bonus makes improving is a useful column too.
        upper_values, self._min_ray_gain = None, -DEFAULT_RTOL
        try:
            with suppress(ImproperPolicyError):
                upper_values = iteration.compute_supersolution(reward, values, bonus)
        finally:
            self._min_ray_gain = GAP_FLOOR
        if upper_values is not None:
            yield upper_values.take(iteration.quotient.node)

    def get_best_bound(self) -> DualBound:
        constant = self._build_constant_bound(self.form.build_objective_weights())
        return select_tightest_bound(self._best_bound, constant)

    def _build_constant_bound(self, weights: FloatArray) -> DualBound:
        values = self.form.sense * self._compute_constant_values(weights)
        certificate = Certificate(weights, values, exclusions=self.exclusions)
        return self.certifier.build_dual_bound(certificate)

    def _compute_constant_values(self, weights: FloatArray) -> FloatArray:
        """(states,) The largest exit payoff, which is a bound if no other step has a reward."""
        dynamics, rows, reward = self.dynamics, self.support.rows, self._compute_reward(weights)
        has_reward = dynamics.any_by_state(rows & (reward != 0))
        is_running = dynamics.compute_attractor(has_reward, rows)[0]
        exit_probabilities = dynamics.matrix @ ~is_running
        is_exit = rows & (exit_probabilities > 0)
        payoffs = reward[is_exit] / exit_probabilities[is_exit]
        return np.where(is_running, float(payoffs.max(initial=0)), 0.0)

    def _get_state_occupancy(self, flow: Occupancy) -> FloatArray:
        assert flow.absorption_probabilities is not None
        return flow.state_occupancy + flow.absorption_probabilities

    def _compute_occupancy_threshold(self, state_occupancy: FloatArray) -> float:  # noqa: ARG002
        return 0.0

    def iter_mixture_policies(self, mixture: ColumnMixture) -> Iterator[CandidatePolicy]:
        self._complete_greedy_policy()
        if select_rays(mixture):
            yield CandidatePolicy(self.build_two_phase_policy(*self.split_occupancy(mixture)))
            return
        yield from super().iter_mixture_policies(mixture)
        yield self._build_mixed_policy(mixture)

    def compute_pair_occupancy(self, mixture: ColumnMixture) -> FloatArray:
        """(rows,) The mixture's state-action occupancy."""
        occupancy = np.zeros(self.layout.row_count)
        for weight, column in mixture:
            states = slice(None) if column.ray_states is None else column.ray_states
            rows = self._first_rows[states] + column.actions
            occupancy[rows] += weight * self._restore_occupancy(column)
        return occupancy

    def split_occupancy(self, mixture: ColumnMixture) -> tuple[FloatArray, FloatArray]:
        """The mixture's (rows,) transient occupancy and (states,) absorption probabilities."""
        occupancy = self.compute_pair_occupancy(select_rays(mixture))
        absorption = np.zeros(self.layout.state_count)
        for weight, column in select_rays(mixture, False):
            choices = SparsePolicy(rows := self.unpack_actions(column.actions))
            flow = self.certifier.compute_occupancy(choices, guess=column.state_occupancy)
            assert flow.absorption_probabilities is not None
            occupancy[rows] += weight * flow.state_occupancy
            absorption += weight * flow.absorption_probabilities
        return occupancy, absorption

    def build_two_phase_policy(self, occupancy: FloatArray, absorbed: FloatArray) -> TwoPhasePolicy:
        """The policy with this `occupancy`, which switches to absorbing rows as in `absorbed`."""
        support, state_occupancy = self.support, self.layout.sum_by_state(occupancy)
        switch = np.where(absorbed > 0, absorbed / (absorbed + state_occupancy), 0.0)
        rows = np.flatnonzero(occupancy)
        states = self.layout.row_to_state[rows]
        first = self._override_greedy(states, rows, occupancy[rows] / state_occupancy[states])
        absorbing = np.where(support.absorbing_mask, support.absorbing_policy, self.greedy_policy)
        second = self.build_deterministic_policy(absorbing)
        return TwoPhasePolicy(self.form.model, first.probabilities, switch, second)

    def _complete_greedy_policy(self) -> None:
        """Optimise the greedy policy in the states that no admissible policy visits.

        Only those states are solved: entering any other ends the episode, and pays its value.
        """
        live, dynamics, latest = self.support.reachable, self.dynamics, self._iteration
        if live.all() or latest is None:
            return
        default_policy = dynamics.argmax_by_state(self._compute_reward(self._weights))  # myopic
        exit_values = dynamics.matrix @ (latest.values[latest.quotient.node] * live)
        states = np.flatnonzero(~live)
        outside, source = merge_into_sink(dynamics, ~live[dynamics.row_to_state])
        uniform = np.full(outside.state_count, 1 / outside.state_count)
        terminal = np.append(True, self.form.model.terminal[states])
        form = self.form.map_to_model(Model._from_dynamics(outside, {}, uniform, terminal), source)
        oracle = TotalOracle(TotalCertifier(form, self.backend))
        iteration, reward = oracle._prepare_iteration(self._weights)
        reward += iteration.quotient.map_coefficients(gather_rows(exit_values, source))
        oracle._maximise_reward(iteration, reward, self._compute_basis_tolerance(self._weights))
        is_proper = outside.any_by_state(oracle.support.rows)[1:]
        rows = source[oracle._lift_policy(iteration.quotient, iteration.policy)[1:]]
        default_policy[states[is_proper]] = rows[is_proper]
        self.greedy_policy = np.where(live, self.greedy_policy, default_policy)
        absorbing_policy = np.where(live, self.support.absorbing_policy, default_policy)
        self.support = replace(self.support, absorbing_policy=absorbing_policy)

    def build_lp(self, weights: FloatArray) -> base.OccupancyLp:
        """The variables are the occupancy of the usable rows, then the absorption probabilities."""
        support, dynamics = self.support, self.dynamics
        rows, absorbing = np.flatnonzero(support.rows), np.flatnonzero(support.absorbing_mask)
        values, states, ptr = dynamics.kernels.build_balance_matrix(1.0)
        if len(rows) < len(support.rows):
            values, states, ptr = to_csc_arrays(dynamics.build_balance_matrix()[rows])
        ptr = np.append(ptr, ptr[-1] + 1 + np.arange(len(absorbing)))
        balance = np.append(values, np.ones(len(absorbing))), np.append(states, absorbing), ptr
        coefficients = np.zeros((len(weights), len(rows) + len(absorbing)))
        coefficients[:, : len(rows)] = [array[rows] for array in self.certifier.signals.arrays]
        lp = base.OccupancyLp(balance, self.form.model.initial, coefficients)
        iteration, reward = self._prepare_iteration(weights)
        self._maximise_reward(iteration, reward, self._compute_basis_tolerance(weights))
        if self._rays:
            return lp
        policy = self._lift_policy(iteration.quotient, iteration.policy)
        basis = rows.searchsorted(policy).astype(np.int32)
        absorbed = np.flatnonzero(policy[absorbing] == support.absorbing_policy[absorbing])
        basis[absorbing[absorbed]] = len(rows) + absorbed
        return replace(lp, basis=basis[support.reachable])

    def warm_start_from_lp(self, occupancy: FloatArray, duals: FloatArray) -> None:  # noqa: ARG002
        self._initial_episode_length, self._latest_column = float(occupancy.sum()), None

    def iter_lp_policies(self, occupancy: FloatArray) -> Iterator[CandidatePolicy]:
        self._complete_greedy_policy()
        support, iteration, certifier = self.support, self._iteration, self.certifier
        assert iteration is not None
        pair_occupancy, count = np.zeros(self.layout.row_count), np.count_nonzero(support.rows)
        pair_occupancy[support.rows], absorption = occupancy[:count], occupancy[count:]
        pair_occupancy[support.absorbing_policy[support.absorbing_mask]] += absorption
        # The LP breaks ties arbitrarily; column generation prefers termination to idling.
        if len(stop_rows := iteration.optional_stop_rows):
            absorbed_nodes = iteration.quotient.node[support.absorbing_mask][absorption > 0]
            if np.isin(absorbed_nodes, iteration.dynamics.row_to_state[stop_rows]).any():
                return
        has_cyclic_signals = iteration.check_rays or not iteration.collapses_only_zero_rows
        for candidate in self._iter_occupancy_policies(pair_occupancy):
            if has_cyclic_signals:  # a policy must not collect them in a recurrent class
                assert isinstance(candidate.policy, Policy)
                choices = candidate.policy._choices
                label = certifier.find_recurrent_classes(choices, self.form.model.initial)[1]
                if certifier.has_nonzero_signal(choices, label >= 0):
                    continue
            yield candidate
