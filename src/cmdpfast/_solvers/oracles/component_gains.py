"""The optimal gain (long-run average reward) within each maximal end component."""

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.dynamics import Dynamics, compute_max_by_label
from cmdpfast._backends.factored.row_function import RowFunction
from cmdpfast._backends.protocols import PolicySystem, TransitionOperator
from cmdpfast._certification.base import Guess
from cmdpfast._core.array_types import FloatArray, IndexArray
from cmdpfast._core.tolerances import EPSILON, EVALUATION_RTOL, TINY
from cmdpfast._solvers.policy_iteration import ROUNDOFF_MARGIN, PolicyIteration
from cmdpfast._transforms.quotient import EndComponents

EXIT_PROBABILITIES = (1e-8, 1e-8, 1e-11, 1e-14)
"""1 - discount for each pass. A slowly mixing chain needs the later ones."""

RARE_OCCUPANCY = 1e-13  # the occupancy below which a state may lead to a metastable set unnoticed

STALE_BIAS_RATIO = 1e10
"""A bias above this multiple of the reward is left from another reward, and is reset."""

MAX_CENTRING_PASSES = 4

STRICT_MARGIN = 1e3
"""The slack of each row under a strict bias, in multiples of its residual's rounding error."""

MAX_STRICT_SWEEPS = 200  # the work limit of rounding a bias up, in passes over the components

INITIAL_TOLERANCE_RATIO = 1e3
"""The residual to which a given initial policy is evaluated, relative to the tolerance."""


class ComponentGainSolver:
    """Solves g + h = max_a (r_a + P_a h) for the gain g and bias h (Puterman, 1994, chapter 8).

    Each pass of iterative refinement solves for a correction to the bias, with a discount just
    below 1. The discount keeps every value finite under periodic, multichain and nearly
    decomposable policies, and the error that it causes shrinks with the correction.

    Attributes
    ----------
    rows : (rows,) mask of the rows that lie in end components.
    label : (states,) each state's maximal end component, or -1.
    operator : the components alone, with their states and rows in the same order.
    """

    def __init__(
        self,
        operator: TransitionOperator,
        components: EndComponents,
        system: PolicySystem | None = None,
    ) -> None:
        self.rows, self.count, self.label = components.rows, components.count, components.label
        self.members, self.operator = np.flatnonzero(self.label >= 0), operator
        self._source_rows: IndexArray | None = None
        if self.count and operator.explicit is not None and not self.rows.all():
            indices = np.cumsum(self.label >= 0, dtype=np.int32) - 1
            parts = operator.explicit.kernels.build_quotient(self.rows, indices, self.members < 0)
            self.operator = operator.backend.create_operator(Dynamics(*parts[:4]))
            self._source_rows, system = parts[4], None
        self._member_labels = self.label[self.members]
        self.iteration = PolicyIteration(self.operator, 1 - EXIT_PROBABILITIES[0], system)
        self.bias, self.gains = np.zeros(len(self.members)), np.zeros(self.count)
        self._needs_evaluation = False

    @property
    def policy(self) -> IndexArray:
        """(members,) The row that each state in a component takes."""
        policy = self.iteration.policy
        return policy.copy() if self._source_rows is None else self._source_rows[policy]

    def set_state(self, bias: FloatArray, gains: FloatArray, policy: IndexArray | None) -> None:
        """Start the next solve from these arrays, which it overwrites."""
        self.bias, self.gains = bias, gains
        self.iteration.set_state(policy)

    def set_initial_policy(self, policy: IndexArray, gain: float) -> None:
        """Start the next solve from a (states,) policy with about this gain."""
        rows = policy[self.members]
        if self._source_rows is not None:
            own_rows = self._source_rows.searchsorted(rows).astype(np.int32)
            rows = np.where(self.rows[rows], own_rows, self.iteration.policy)
        self.set_state(np.zeros(len(rows)), np.full(self.count, gain), rows)
        self._needs_evaluation = True

    def solve(
        self, reward: FloatArray, tolerance: float, to_tolerance: bool, occupancy: Guess = None
    ) -> None:
        """Update `gains`, `bias` and `policy`; by one pass unless `to_tolerance`.

        Given a similar policy's (states,) `occupancy`, rare states are solved less accurately.
        """
        occupancy = None if occupancy is None or self.count > 1 else occupancy[self.members]
        reward = reward if self._source_rows is None else reward[self._source_rows]
        iteration, layout, labels = self.iteration, self.operator.layout, self._member_labels
        max_reward = float(reward.max())
        if is_trivial := self._is_attained_everywhere(reward, max_reward):
            # For example, a cost that can always be avoided. The bias is then zero, and on a slowly
            # mixing chain a stale one would decay slowly.
            self.bias[:], self.gains[:], self._needs_evaluation = 0, max_reward, False
        elif -self.bias.min() > STALE_BIAS_RATIO * max(max_reward, -reward.min()):
            self.bias[:] = self.gains[:] = 0
        for exit_probability in EXIT_PROBABILITIES:
            residuals = self.operator.compute_residuals(reward, 1.0, self.bias)
            residuals -= self.gains if self.count == 1 else self.gains[labels][layout.row_to_state]
            iteration.restart_with_discount(1 - exit_probability)
            if self._needs_evaluation:
                self._needs_evaluation = False
                atol = INITIAL_TOLERANCE_RATIO * tolerance
                iteration.start_from_inexact_policy(residuals, atol, tolerance)
            elif not is_trivial:
                iteration.evaluate_if_cheap(residuals, tolerance)
            iteration.solve(residuals, tolerance, occupancy, tolerance)
            maxima = self._compute_component_maxima(iteration.values)
            relative_values = iteration.values - maxima[labels]
            bias = self.bias + relative_values
            self.bias = bias - self._compute_component_maxima(bias)[labels]
            self.gains = self.gains + (1 - iteration.discount) * maxima
            # The discount's error grows with the span, and that of rounding with the values.
            span, magnitude = -relative_values.min(), np.abs(maxima).max()
            error = max(exit_probability * span, EXIT_PROBABILITIES[-1] * magnitude)
            if error <= tolerance or (not to_tolerance and exit_probability * magnitude > error):
                return

    def _is_attained_everywhere(self, reward: FloatArray, max_reward: float) -> bool:
        """Whether every state has a row whose reward is `max_reward`."""
        function: object = reward
        if isinstance(function, RowFunction):
            return bool(function.compute_state_maxima().min() == max_reward)
        is_max, layout = reward == max_reward, self.operator.layout
        has_min_count = np.count_nonzero(is_max) >= layout.state_count
        return bool(has_min_count and layout.any_by_state(is_max).all())

    def compute_centred_bias(
        self, reward: FloatArray, gain: float, reference_state: int, tolerance: float
    ) -> FloatArray:
        """(members,) A bias that is 0 at `reference_state`, for one component with this `gain`.

        A transient metastable set with a higher reward has a huge bias. Rounding is harmless there,
        since a small bonus covers it; in the recurrent class, it would raise the bound.
        """
        iteration, compute_residuals = self.iteration, self.operator.compute_residuals
        reward = reward if self._source_rows is None else reward[self._source_rows]
        bias: FloatArray = self.bias - self.bias[reference_state]
        policy = iteration.policy.copy()
        for _ in range(MAX_CENTRING_PASSES):
            residuals = compute_residuals(reward, 1.0, bias, ROUNDOFF_MARGIN, ROUNDOFF_MARGIN)
            iteration.restart_with_discount(1 - EPSILON)
            iteration.solve(residuals - gain, tolerance)
            bias += iteration.values - iteration.values[reference_state]
            if compute_residuals(reward, 1.0, bias, 1).max() <= gain + 2 * tolerance:
                break
        iteration.set_state(policy)
        return bias

    def compute_strict_bias(
        self, reward: FloatArray, bias: FloatArray, gains: FloatArray, tolerance: float
    ) -> FloatArray:
        """(members,) A bias near `bias` whose residuals are at most `gains`, despite rounding.

        A gain near 0 may need a `tolerance` below the rounding of the bias. So each row that earns
        a reward or changes the bias gets slack. The others cannot have any if they form a cycle:
        their states are raised by single units of rounding until their biases are equal.
        """
        iteration, compute_residuals = self.iteration, self.operator.compute_residuals
        reward = reward if self._source_rows is None else reward[self._source_rows]
        reward = reward - gains[self._member_labels][self.operator.layout.row_to_state]
        policy, dynamics = iteration.policy.copy(), self.operator.explicit
        assert dynamics is not None
        resolution = max(float(np.spacing(np.abs(bias).max())), TINY)
        iteration.restart_with_discount(1 - EXIT_PROBABILITIES[0])
        iteration.solve(compute_residuals(reward, 1.0, bias, STRICT_MARGIN), tolerance)
        iteration.set_state(policy)
        bias = np.ceil((bias + iteration.values) / resolution) * resolution
        errors = compute_residuals(reward, 1.0, bias, ROUNDOFF_MARGIN)
        reward += errors - compute_residuals(reward, 1.0, bias)
        limit, thread_pool = MAX_STRICT_SWEEPS * dynamics.entry_count, iteration.backend.thread_pool
        dynamics.kernels.compute_supersolution(thread_pool, reward, resolution, limit, bias)
        return bias

    def build_access_policy(self) -> IndexArray:
        """The policy, redirected from the states that it rarely reaches from those of zero bias."""
        system, policy, labels = self.iteration.system, self.iteration.policy, self._member_labels
        if (dynamics := self.operator.explicit) is None:
            return policy
        exit_probability, reference_states = EXIT_PROBABILITIES[0], np.zeros(self.count, np.intp)
        best_states = np.flatnonzero(self.bias == self._compute_component_maxima(self.bias)[labels])
        reference_states[labels[best_states]] = best_states
        source = np.zeros(len(policy))
        source[reference_states] = exit_probability
        occupancy, atol = source.copy(), exit_probability * RARE_OCCUPANCY / len(policy)
        system.set_policy(SparsePolicy(policy), 1 - exit_probability)
        system.solve_occupancy(source, occupancy, atol, EVALUATION_RTOL)
        return dynamics.compute_attractor(occupancy > RARE_OCCUPANCY, policy=policy)[1]

    def _compute_component_maxima(self, values: FloatArray) -> FloatArray:
        if self.count == 1:
            return np.array([values.max()])
        return compute_max_by_label(values, self._member_labels, self.count)
