"""Where a pass truncates an infinite sum, and where its spacing stops shrinking.

A policy's grid has the horizon that its expectations need. A payoff of the level needs a remainder
that is small relative to a node, which may take more steps, or fewer.
"""

import math
from dataclasses import replace

import numpy as np

from cmdpfast._backends.dynamics import gather_group_members
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import compute_group_indices
from cmdpfast._policies.interval_policy import MAX_HALVINGS, IntervalPolicy, LevelGrid
from cmdpfast._risk.envelope.backward import BackwardPass, PassResult
from cmdpfast._risk.envelope.payoff import Payoff
from cmdpfast._risk.envelope.tracked_sum import TrackedSum

EVALUATION_REMAINDER = 1 / 256  # in nodes; it is charged as an excess, which a CVaR magnifies

OUTLIER_RATIO, OUTLIER_HALVINGS = 2**8, 5
"""If the range of the sum is this multiple of the first window, an outlying cost keeps the window
from shrinking for many steps. The spacing then halves only so many times."""


def count_max_halvings(tracked: TrackedSum, anchor: float, payoff: Payoff) -> int:
    """A window shrinks only to the span of the knots, so each further halving would double it."""
    low, high = tracked.sum_range
    has_outlier = high - low > OUTLIER_RATIO * max(anchor - low, tracked.max_unit)
    limit = OUTLIER_HALVINGS if has_outlier else MAX_HALVINGS
    if not (knot_span := float(np.ptp([0.0, *payoff.knots]))):
        return limit
    ratio = (anchor - low) / (2 * knot_span)
    return int(min(math.log2(max(ratio, 1.0)), limit))


def bound_policy_return(
    tracked: TrackedSum,
    policy: IntervalPolicy,
    grid: LevelGrid,
    weights: FloatArray,
    payoff: Payoff,
) -> PassResult:
    """An upper bound on ``weights . terms + payoff`` in expectation, at each start level."""
    tolerance, overshoot = EVALUATION_REMAINDER * grid.unit, None
    if tracked.has_geometric_remainder and (payoff.knots or payoff.slope):
        steps = tracked.count_remainder_steps(tolerance)
        if steps > grid.steps:
            if _is_hinge(payoff) and policy.layer_count == 1:
                overshoot = bound_overshoot(tracked, policy)
                # That bound ignores the costs that reduce an excess.
                max_error = overshoot - min(tracked.sum_range[0], 0.0)
                hinge_steps = tracked.count_remainder_steps(tolerance, max_error)
                steps, overshoot = (
                    (hinge_steps, overshoot) if hinge_steps < steps else (steps, None)
                )
            grid = replace(grid, steps=max(steps, grid.steps) if weights.any() else steps)
    return BackwardPass(tracked, grid, weights, payoff).compute_bound(policy, overshoot)


def _is_hinge(payoff: Payoff) -> bool:
    """Whether it is a constant plus a positive multiple of ``y+``."""
    return not (payoff.slope or payoff.steps or any(payoff.knots)) and payoff.right_slope > 0


def bound_overshoot(tracked: TrackedSum, policy: IntervalPolicy) -> float:
    """A bound on ``E(y + sum)+ - y+`` under a stationary policy, from any state and level y.

    One step adds at most ``E(min(y, 0) + cost)+`` to ``y+``. That rises with y, so it is largest at
    the upper end of an interval. It is 0 for a policy that never overspends.
    """
    stage, table = tracked.get_stage(0), policy.table
    rows = stage.state_ptr[compute_group_indices(table.ptr)] + table.actions
    offsets, entries = gather_group_members(stage.row_ptr, rows)
    levels = table.upper_ends.clip(max=0).repeat(np.diff(offsets))
    excesses = (levels + tracked.get_cost_weight(0) * stage.costs[entries]).clip(min=0)
    means = np.add.reduceat(stage.probabilities[entries] * excesses, offsets[:-1])
    return float(means.max()) / (1 - tracked.spec.discount)
