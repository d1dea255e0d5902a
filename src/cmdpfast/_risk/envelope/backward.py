"""Backward induction on (step, state, level), with a piecewise linear function of the level.

``V_t(s, y) = max_a E[r_t + V_{t+1}(s', y + c_t)]`` ends in a payoff of the final level. The maximum
is over every action, or over a policy's. By induction, the envelope kernel keeps the stored
function above the true one at every reachable level, so one pass bounds every start level.

Each step stores only the *window* of nodes in which some state's span lies. Under a
discount that window shrinks geometrically, and a *graded* grid shrinks the spacing with it.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cmdpfast._backends.envelope_sweep import (
    PADDING,
    DecayBlock,
    NodeTable,
    Rules,
    Stage,
    StepTerms,
)
from cmdpfast._core.array_types import FloatArray, IndexArray, Int64Array
from cmdpfast._core.tolerances import EPSILON
from cmdpfast._policies.interval_policy import IntervalPolicy, IntervalTable, LevelGrid
from cmdpfast._risk.envelope.payoff import LevelFunction, Payoff
from cmdpfast._risk.envelope.safe_levels import SafeLevels
from cmdpfast._risk.envelope.sweeper import (
    INTERPOLATED,
    LOWER,
    MARGIN_NODES,
    UPPER,
    TableSweeper,
    compute_trim_factor,
    get_matrix,
)
from cmdpfast._risk.envelope.tracked_sum import TrackedSum, build_rules, check_table_size

GRADING, TIMED_POLICY_GRADING = 0.85, 0.7
"""On a graded grid the spacing follows ``discount**(step * exponent)``, by halvings. The exponent
lies between 1/2, where the steps' errors would not decay, and 1, where their work would not. A
policy with a layer for each step is found on the grading of its evaluation, so it needs less."""

ROUNDING_OPERATIONS = 16  # in one step, besides one for each entry of a row


@dataclass(frozen=True, eq=False)
class PassResult:
    start_values: LevelFunction  # the expectation over the initial states
    rounding_error: float
    work: float  # entries times nodes
    max_width: int


class BackwardPass:
    """Maximises the expectation of ``weights . terms + payoff(final level)``.

    With `safe_levels`, the maximum is over the policies whose final level is never positive.
    """

    def __init__(
        self,
        tracked: TrackedSum,
        grid: LevelGrid,
        weights: FloatArray,
        payoff: Payoff,
        safe_levels: SafeLevels | None = None,
    ) -> None:
        self._safe_levels = safe_levels
        self._tracked, self._grid, self._weights, self._payoff = tracked, grid, weights, payoff
        self._certifier = tracked.build_certifier(grid.steps)
        self._increments = tracked.compute_increments(grid.steps)[:-1]
        self._reachable = np.vstack([[0.0, 0.0], self._increments.cumsum(axis=0)])
        self._reachable += grid.min_start, grid.max_start
        self._remainders = tracked.compute_remainders(grid.steps)
        self._units: list[float] = []  # the spacing at each step
        self._trim_factor = compute_trim_factor(tracked.spec.discount, grid.steps)
        self._all_states = np.arange(tracked.model.n_states, dtype=np.int32)
        self._greedy_layers: list[IntervalTable] = []

    def compute_bound(
        self, policy: IntervalPolicy | None = None, overshoot: float | None = None
    ) -> PassResult:
        """An upper bound for `policy`, or for every policy.

        For a hinge at 0, `overshoot` bounds what a whole sum adds to the level's positive part,
        in expectation. It then replaces the worst remainder at the truncation.
        """
        rewards = self._bound_remaining_rewards()
        if overshoot is not None:
            weight = self._tracked.spec.discount**self._grid.steps
            rewards = rewards + weight * self._payoff.right_slope * overshoot
            self._remainders = 0 * self._remainders
        sweeper = self._run_steps(rewards, policy, UPPER)
        table = sweeper.table
        initial = self._tracked.model.initial
        starts = np.flatnonzero(initial)
        levels = self._list_start_levels(table)
        values = np.einsum("s,sj->j", initial[starts], get_matrix(table)[starts])
        function = LevelFunction(levels, values, self._payoff.slope, self._payoff.right_slope)
        operations = ROUNDING_OPERATIONS + 4 * self._certifier.operator.sweep_roundoff + len(starts)
        _, magnitude, work, max_width = sweeper.totals
        return PassResult(function, EPSILON * operations * magnitude, work, max_width)

    def estimate_state_values(self, policy: IntervalPolicy) -> FloatArray:
        """(states,) The interpolated values of `policy` at its start level."""
        table = self._run_steps(0.0, policy, INTERPOLATED).table
        levels = self._list_start_levels(table)
        rows = get_matrix(table)
        return np.array([np.interp(policy.start_level, levels, row) for row in rows])

    def find_greedy_layers(self, remaining_rewards: FloatArray | float) -> list[IntervalTable]:
        """The best actions of each step.

        The upper envelope would let a policy overspend by part of a node. At a step of the payoff,
        even interpolation would leave it too little margin for its bounds to prove anything.
        """
        side = LOWER if self._payoff.steps else INTERPOLATED
        self._run_steps(remaining_rewards, None, side, is_greedy=True)
        return self._greedy_layers[::-1]

    def _list_start_levels(self, table: NodeTable) -> FloatArray:
        return np.arange(table.first, table.first + table.width, dtype=np.float64) * self._grid.unit

    def _bound_remaining_rewards(self) -> FloatArray | float:
        """(states,) An upper bound on the rewards after the truncation of an infinite sum."""
        form, steps = self._tracked.form, self._grid.steps
        if not self._tracked.is_infinite:
            return 0.0
        terms = zip(self._weights, form.terms, strict=True)
        max_reward = float(np.max(sum(weight * term.coefficients for weight, term in terms)))
        discount = form.criterion.discount
        return np.where(form.model.terminal, 0.0, max_reward * discount**steps / (1 - discount))

    def _run_steps(
        self,
        remaining_rewards: FloatArray | float,
        policy: IntervalPolicy | None,
        side: float,
        is_greedy: bool = False,
    ) -> TableSweeper:
        """Sweep back to step 0. If `is_greedy`, each step's best actions are recorded."""
        tracked, steps = self._tracked, self._grid.steps
        layer_count = steps * is_greedy if policy is None else policy.layer_count
        self._units = self._list_units(TIMED_POLICY_GRADING if layer_count > 1 else GRADING)
        starts = self._list_block_starts(policy, layer_count)
        rewards = self._iter_block_rewards(starts)
        states, state_counts = self._list_states(side)
        reachable = self._reachable / np.array(self._units)[:, None] + [-MARGIN_NODES, MARGIN_NODES]
        terms, table = self._build_final_step(side, next(rewards) + remaining_rewards)
        sweeper = TableSweeper(tracked, table, side)
        low, high = terms.stage.costs.min(), terms.stage.costs.max()
        for end, first in itertools.pairwise([steps + 1, *reversed(starts)]):
            unit = self._units[first]
            if first < steps:
                rules, scale = self._build_rules(policy, first), tracked.get_cost_weight(first)
                terms = StepTerms(tracked.get_stage(first), next(rewards), scale / unit, rules)
                for _ in range(round(math.log2(unit / self._units[end]))):
                    sweeper.double_spacing(states[: state_counts[end]])
                low, high = self._increments[first]
            decays = tracked.spec.discount ** np.arange(float(end - first))
            counts, shifts = state_counts[first : end + 1], (low / unit, high / unit)
            block = DecayBlock(
                decays, reachable[first:end], states, counts, shifts, self._trim_factor
            )
            if is_greedy and first < steps:
                self._greedy_layers.append(sweeper.sweep_greedily(terms, block, unit))
            else:
                sweeper.sweep_block(terms, block)
        return sweeper

    def _list_block_starts(self, policy: IntervalPolicy | None, layer_count: int) -> list[int]:
        """The first step of each block. Within one, steps differ only by their discount."""
        tracked, steps = self._tracked, self._grid.steps
        discounts = tracked.spec.discount ** np.arange(steps + 1.0)
        terms = zip(self._weights, tracked.form.terms, self._certifier.step_weights, strict=True)
        is_uniform = tracked.is_stationary and all(
            term.coefficients.ndim == 1 and np.array_equal(step_weights, discounts)
            for weight, term, step_weights in terms
            if weight
        )
        # The safe levels of an infinite sum decay with the discount, as a policy's intervals do.
        if not is_uniform or (policy is None and self._safe_levels and not tracked.is_infinite):
            return list(range(steps + 1))
        is_start = np.diff(self._units, prepend=0.0) != 0
        is_start[: max(layer_count, 1)] = True
        is_start[steps] = True
        return list(np.flatnonzero(is_start).tolist())

    def _iter_block_rewards(self, starts: list[int]) -> Iterator[FloatArray]:
        """The rewards of each block's first step, from the last block back."""
        lengths = np.diff([*starts, self._grid.steps + 1])
        first_steps = np.repeat(starts, lengths)  # equal weights are applied only once
        step_weights = self._certifier.step_weights[:, first_steps]
        rewards = self._certifier.iter_rewards(self._weights, step_weights)
        for length in reversed(lengths.tolist()):
            yield next(itertools.islice(rewards, length - 1, None))

    def _list_units(self, exponent: float) -> list[float]:
        grid, rate = self._grid, -exponent * math.log2(self._tracked.spec.discount)
        halvings = np.minimum(rate * np.arange(grid.steps + 1), grid.max_halvings) // 1
        return list((grid.unit / 2**halvings).tolist())

    def _build_rules(self, policy: IntervalPolicy | None, step: int) -> Rules:
        if policy is not None:
            return build_rules(policy, step, self._units[step])
        if self._safe_levels is not None:
            return self._safe_levels.build_rules(step, self._units[step])
        return self._tracked.all_actions

    def _list_states(self, side: float) -> tuple[IndexArray, Int64Array]:
        """A policy must act in every state, but a bound needs only the reachable ones."""
        if side == UPPER:
            return self._tracked.list_reachable_states(self._grid.steps + 1)
        return self._all_states, np.full(self._grid.steps + 2, len(self._all_states), np.int64)

    def _build_final_step(self, side: float, rewards: FloatArray) -> tuple[StepTerms, NodeTable]:
        """The step that adds each state's remainder to the level, and the payoff that follows."""
        payoff, unit = self._payoff, self._units[-1]
        first = math.floor(min(payoff.knots, default=0) / unit) - 2
        last = math.ceil(max(payoff.knots, default=0) / unit) + 2
        check_table_size(last - first, 1)
        # A policy aims at the payoff that its own bounds will give it.
        sign = side or LOWER
        values = sign * (sign * payoff).compute_majorant(first, last, unit)
        slopes = payoff.slope * unit, payoff.right_slope * unit
        spans = np.tile([float(first), last], (len(self._all_states), 1))
        table = NodeTable(
            np.append(values, np.zeros(PADDING)), spans, 0, first, len(values), *slopes
        )
        # Over an interval of remainders, the payoff exceeds its value at the better end by at most
        # its steepest slope in the other direction.
        differences = sign * np.append(np.diff(values), slopes) / unit
        rise, fall = max(differences.max(), 0.0), max(-differences.min(), 0.0)
        lows, highs = self._remainders
        excess = min(rise, fall) * (highs - lows) * side
        if side != UPPER:  # a margin, since the worst remainder may be certain
            lows, highs = 2 * lows - highs, 2 * highs - lows
        ptr, zeros = np.arange(len(lows) + 1), 0 * self._all_states
        costs = (highs if rise > fall else lows).copy()
        stage = Stage(ptr.astype(np.int32), ptr, zeros, np.ones(len(lows)), costs)
        rules = Rules(ptr, np.full(len(lows), np.inf), zeros, 1.0, False)
        return StepTerms(stage, rewards + excess, 1 / unit, rules), table
