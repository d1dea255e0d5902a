"""One step of dynamic programming on functions that are piecewise linear in a real-valued level.

    V(s, y) = max_a r(s, a) + sum_e p(e) V'(successor(e), y + cost(e))

Here e ranges over the entries of row (s, a). A function is stored by its values at equally spaced
*nodes*. Each state has its own *span* of nodes, beyond which its function is affine, and only those
are backed up. A cost that is not a whole number of nodes moves the kinks of V' between the nodes of
V. Interpolation then gives an estimate. The *upper envelope* instead raises the two nodes around
each concave kink until their chord covers it, which gives an upper bound at every level, with an
error of second order in the spacing.

The kernel is in the C core. It may read and write up to `PADDING` values past a row.
"""

from typing import NamedTuple

import numpy as np

from cmdpfast._backends import cpu
from cmdpfast._core.array_types import Bracket, FloatArray, IndexArray, Int64Array
from cmdpfast._core.tolerances import LATTICE_RTOL

PADDING = 8
OVERHEAD_NODES = 64  # the fixed work of a state, in nodes


class Stage(NamedTuple):
    """The transitions of one step. Adjacent entries with equal costs share one interpolation."""

    state_ptr: IndexArray
    row_ptr: Int64Array
    successors: IndexArray
    probabilities: FloatArray
    costs: FloatArray  # (entries,)


class NodeTable(NamedTuple):
    """A function for each state. Node j is at level ``j * unit``."""

    values: FloatArray  # node `first + j` of state s is at ``s * stride + j``
    spans: FloatArray  # (states, 2) the first and the last node with a kink; (inf, -inf) if none
    stride: int
    first: int
    width: int
    left_slope: float  # per node
    right_slope: float


class Rules(NamedTuple):
    """The candidate actions of each state, and the levels up to which they apply."""

    ptr: Int64Array  # (states + 1,)
    upper_ends: FloatArray  # (rules,) infinite in at least one rule of each state
    actions: IndexArray  # (rules,) the index among the state's rows
    nodes_per_level: float
    is_partition: bool  # whether each rule begins where the previous one ends, as a policy's do


class StepTerms(NamedTuple):
    stage: Stage
    rewards: FloatArray  # (rows,)
    nodes_per_cost: float
    rules: Rules


class SweepSummary(NamedTuple):
    """Maxima over the states of a sweep."""

    amplitude: float  # of the distance between a function and an asymptote, at the far end
    magnitude: float  # of the absolute values


class DecayBlock(NamedTuple):
    """Consecutive steps whose rewards, costs and rules' ends are the first's, times a decay."""

    decays: FloatArray  # (steps,)
    reachable: FloatArray  # (steps, 2) the range of nodes to which each window is limited
    states: IndexArray
    state_counts: Int64Array  # (steps + 1,) each step has that prefix of `states`
    shifts: Bracket  # the range of the first step's costs, in nodes
    trim_factor: float  # the tolerance of a step, over the latest amplitude per squared width

    def select_steps(self, first: int, end: int) -> DecayBlock:
        """The steps from `first` to before `end`, with their decays from the block's first."""
        return self._replace(
            decays=self.decays[first:end],
            reachable=self.reachable[first:end],
            state_counts=self.state_counts[first : end + 1],
        )


class PassTotals(NamedTuple):
    amplitude: float = 0.0  # of the latest step, as in `SweepSummary`
    magnitude: float = 0.0  # the sum of each step's largest absolute value
    work: float = 0.0  # an estimate of entries times nodes
    max_width: int = 0


class BlockResult(NamedTuple):
    latest: NodeTable
    spare: NodeTable
    totals: PassTotals
    remaining: DecayBlock  # the steps that did not run, since `spare` is too small
    required_stride: int  # of the last of those


def compute_stride(width: int) -> int:
    return (width // PADDING + 2) * PADDING


def sweep_backward(
    thread_pool: cpu.ThreadPool,
    terms: StepTerms,
    side: float,
    tolerance: float,
    source: NodeTable,
    target: NodeTable,
    greedy_actions: IndexArray,
    states: IndexArray,
) -> SweepSummary:
    """Back up `states` from `source` to `target`.

    `side` is 1 for the upper envelope, -1 for the lower one, and 0 for interpolation. A cell that
    several rules overlap takes the maximum of them. `tolerance` is what trimming a span may add.
    Unless it is empty, `greedy_actions` receives each cell's best action, laid out as `target`.
    """
    work = len(terms.stage.costs) * (target.width + OVERHEAD_NODES)
    arguments = side, tolerance, LATTICE_RTOL, source, target, greedy_actions, states, work
    return SweepSummary(*cpu.run_envelope_sweep(thread_pool, terms, *arguments))


def sweep_block(
    thread_pool: cpu.ThreadPool,
    terms: StepTerms,
    block: DecayBlock,
    side: float,
    source: NodeTable,
    spare: NodeTable,
    greedy_actions: IndexArray,
    totals: PassTotals,
) -> BlockResult:
    """Run `sweep_backward` from the block's last step, alternating between the two tables' arrays.

    Each step stores only the *window* of nodes in which some state's span can lie.
    """
    terms = terms._replace(
        stage=terms.stage._replace(costs=np.ascontiguousarray(terms.stage.costs))
    )
    spare = spare._replace(left_slope=source.left_slope, right_slope=source.right_slope)
    arguments = side, LATTICE_RTOL, source, spare, greedy_actions, totals, PADDING, OVERHEAD_NODES
    count, required_stride, window, sums = cpu.run_envelope_steps(
        thread_pool, terms, block, *arguments
    )
    if (len(block.decays) - count) % 2:
        source, spare = spare, source
    latest = NodeTable(source.values, source.spans, *window, source.left_slope, source.right_slope)
    remaining = block.select_steps(0, count)
    return BlockResult(latest, spare, PassTotals(*sums), remaining, required_stride)
