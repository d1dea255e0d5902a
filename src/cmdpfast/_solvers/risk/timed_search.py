"""Branch and bound for `FiniteHorizon` and `Discounted`, with one backward pass per visit."""

import logging
import math
import time
from dataclasses import dataclass
from functools import partial

import numpy as np

from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._policies.policy import BasePolicy, MixedPolicy
from cmdpfast._policies.running_cost import TabledPolicy
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._risk.certificate import Box
from cmdpfast._risk.threshold_tree import Leaf, contains_box
from cmdpfast._risk.timed_relaxation import BackwardPassResult, TimedRelaxation
from cmdpfast._solvers.bundle import ProximalBundle
from cmdpfast._solvers.oracles.base import Column
from cmdpfast._solvers.restricted_master import MasterSolution, RestrictedMaster
from cmdpfast._solvers.risk.branch_and_bound import BranchAndBound, Incumbent, is_point
from cmdpfast._transforms.augmentation.augmented_dp import Marginal

logger = logging.getLogger(__name__)

MAX_COLUMNS = 100  # the maximum number of stored columns, plus 3 for each constraint

INITIAL_STEP_RATIO, MAX_STEP_RATIO = 0.5, 15
"""The range of a multiplier's relative step limit, which grows while its direction is constant."""

POLICY_CACHE_BYTES = 2**28
"""The memory limit for the tables of recent policies. Evicted ones are recomputed on demand."""


@dataclass(frozen=True, eq=False)
class PolicyColumn:
    """A deterministic policy. Its marginals give its risks at each threshold in `valid_box`."""

    box: Box
    cell: Box
    weights: FloatArray
    expectations: ExpectedReturns
    marginals: list[Marginal]
    valid_box: Box


class TimedSearch(BranchAndBound):
    """Column generation (Dantzig and Wolfe, 1960): one round per visit, with shared columns."""

    relaxation: TimedRelaxation

    def __post_init__(self) -> None:
        super().__post_init__()
        self.master = RestrictedMaster(self.form)
        self.bundle = ProximalBundle(self.master)
        self._pool: list[PolicyColumn] = []  # least recently used first
        self._loaded: dict[Column, PolicyColumn] = {}
        self._policies: dict[PolicyColumn, TabledPolicy] = {}
        self._incumbent_columns: list[PolicyColumn] = []
        self._visited_keys: set[bytes] = set()
        self._step_ratio, self._is_increasing = INITIAL_STEP_RATIO, True
        self._best_box_bound = math.inf
        self._evaluation_seconds = 0.0  # estimated, for the incumbent

    def _process_node(self, leaf: Leaf, cell: Box) -> None:
        solution = self._solve_master(cell)
        if solution and (solution.feasible or not self.objective):
            self._improve_incumbent(solution, cell)
            if leaf.max_open_bound <= self.cutoff:
                return
            cannot_prune = solution.value > self.cutoff or solution.feasible > self.objective
            if cannot_prune and not is_point(cell):
                self.tree.split_leaf(leaf)
                return
        cover = self.tree.get_cover(leaf, cell)
        centre = cover.certificate.weights if cover else None
        for weights in self._propose_weights(solution, centre):
            if (key := cell.tobytes() + weights.tobytes()) not in self._visited_keys:
                self._visited_keys.add(key)
                self._solve_pricing_problem(leaf, cell, weights)
                return
        self.tree.split_or_close_leaf(leaf, cell)

    def _propose_weights(
        self, solution: MasterSolution | None, centre: FloatArray | None
    ) -> list[FloatArray]:
        """Lagrangian weights for the next pass, best first. `centre` proves the current bound."""
        if solution is None:
            multipliers = self.initial_multipliers
            if multipliers is None or not self.objective:
                multipliers = np.zeros(self.form.constraint_count)
            initial_weights = self.form.build_lagrangian_weights(multipliers, self.objective)
            return [initial_weights if centre is None else centre]
        if solution.feasible > self.objective:
            return []
        stabilised = []
        if centre is not None and centre[0] and self.form.constraint_count:
            is_scalar = self.form.constraint_count == 1
            find_step = self._find_limited_step if is_scalar else self._find_bundle_step
            stabilised = find_step(solution, centre)
        return [*stabilised, solution.lagrangian_weights]

    def _find_bundle_step(self, solution: MasterSolution, centre: FloatArray) -> list[FloatArray]:
        gap = self.master.estimate_dual_values(centre[None])[0] - solution.value
        if not (solution.feasible and gap > 0) or self.bundle.is_model_accurate:
            return []
        step = self.bundle.compute_step(centre, solution.expectations, gap / 100)
        return [step[0]] if step else []

    def _find_limited_step(self, solution: MasterSolution, centre: FloatArray) -> list[FloatArray]:
        """Limit the step from `centre`: with columns on one side only, the master overshoots."""
        if not centre[1] or self.initial_multipliers is None:
            return []
        factor = solution.lagrangian_weights[1] / centre[1] if solution.feasible else math.inf
        if (factor > 1) != self._is_increasing:
            self._step_ratio, self._is_increasing = INITIAL_STEP_RATIO, factor > 1
        clipped_factor = min(max(factor, 1 / (1 + self._step_ratio)), 1 + self._step_ratio)
        if clipped_factor == factor or self._step_ratio > MAX_STEP_RATIO:
            return []
        self._step_ratio *= 3
        return [self.form.build_lagrangian_weights(-centre[1:] * clipped_factor)]

    def _run_backward_pass(self, box: Box, weights: FloatArray) -> BackwardPassResult:
        return self.relaxation.run_backward_pass(box, weights)

    def _solve_pricing_problem(self, leaf: Leaf, cell: Box, weights: FloatArray) -> None:
        result = self._run_backward_pass(leaf.compute_bounding_box(self.cutoff), weights)
        box, bound = result.cover.box, float(result.bounds.max())
        logger.debug("pass over thresholds %s: bound %.10g at %s", box.tolist(), bound, weights)
        self.context.record_progress()
        self.tree.record_cover(leaf, result.cover, result.bounds)
        # One threshold's multiplier can be extreme. The next search starts from the best overall.
        if weights[0] and bound < self._best_box_bound:
            self._best_box_bound, self.multipliers = bound, -weights[1:]
        if not self._pool and leaf.max_open_bound > self.cutoff:
            cell = leaf.select_best_cell()  # before this pass, all cells had the same bound
            self._visited_keys = {cell.tobytes() + weights.tobytes()}
        if leaf.get_bound(cell) > self.cutoff:
            self._add_column(result, cell, weights)
            self._load_columns(cell)
        self.bundle.update_curvature(weights)

    def _add_column(self, result: BackwardPassResult, cell: Box, weights: FloatArray) -> None:
        policy = self.relaxation.extract_policy(result, cell)
        # Late steps need about as many levels as there are thresholds that can still be visited.
        valid_box, shiftable = self.thresholds.root.copy(), self.thresholds.shiftable
        if len(leaves := self.tree.leaves) == 1:
            valid_box[shiftable] = leaves[0].compute_bounding_box(self.cutoff)[shiftable]
        start_time = time.monotonic()
        means, marginals = self.relaxation.run_forward_pass(policy, valid_box)
        # Final evaluation takes one pass per mixture component, and about five per risk bracket.
        pass_count = len(self.form.terms) * (1 + 5 * len(self.thresholds.risk_terms))
        self._evaluation_seconds = pass_count * (time.monotonic() - start_time)
        column = PolicyColumn(result.cover.box, cell, weights, means, marginals, valid_box)
        self._pool = [*self._pool, column][-MAX_COLUMNS - 3 * self.form.constraint_count :]
        self._policies[column] = policy
        policy_bytes = max(sum(table.nbytes for table in result.tables), 1)
        self._retain_policies(self._pool[-max(POLICY_CACHE_BYTES // policy_bytes, 1) :])

    def _retain_policies(self, columns: list[PolicyColumn]) -> None:
        self._policies = {c: self._policies[c] for c in columns if c in self._policies}

    def _compute_column_returns(
        self, pool: list[PolicyColumn], box: Box
    ) -> tuple[list[ExpectedReturns], BoolArray]:
        """Each column's returns at the thresholds of `box`, and whether it is admissible there."""
        returns = np.array([column.expectations.returns for column in pool])
        scales = np.array([column.expectations.absolute_returns for column in pool])
        is_admissible = contains_box(np.array([column.valid_box for column in pool]), box)
        for term in self.thresholds.risk_terms:
            marginals = [column.marginals[term.axis] for column in pool]
            risks, is_allowed = self.thresholds.compute_risks(term, box, marginals)
            returns[:, term.index] = risks
            scales[:, term.index] = np.maximum(scales[:, term.index], np.abs(risks))
            is_admissible &= is_allowed
        steps = [column.expectations.steps for column in pool]
        return list(map(ExpectedReturns, returns, scales, steps, strict=True)), is_admissible

    def _load_columns(self, box: Box) -> None:
        """Load the pool into the master, with each column's returns at the thresholds of `box`."""
        if not (pool := self._pool):
            return
        means, is_admissible = self._compute_column_returns(pool, box)
        self._loaded = {}
        for k in np.flatnonzero(is_admissible):
            self._loaded[Column(np.empty(0, np.uint8), means[k], exact=True)] = pool[k]
        self.master.set_columns(list(self._loaded))

    def _solve_master(self, box: Box) -> MasterSolution | None:
        self._load_columns(box)
        solution = self.master.solve()
        for column in solution.columns if solution else ():
            self._pool.remove(self._loaded[column])
            self._pool.append(self._loaded[column])
        return solution

    def _improve_incumbent(self, solution: MasterSolution, cell: Box) -> None:
        """Update the incumbent, alternating between the master and its mixture's quantiles."""
        box = cell
        while True:
            target = self.incumbent.value if self.incumbent and is_point(box) else self.cutoff
            if solution.value <= target or (is_point(box) and solution.feasible != self.objective):
                break
            mixture = {self._loaded[column]: fraction for fraction, column in solution.mixture}
            if is_point(box):
                means, weights = solution.expectations, solution.lagrangian_weights
                build_policy = partial(self._build_mixed_policy, mixture)
                self._update_incumbent(Incumbent(solution.value, means, weights, box, build_policy))
                self._incumbent_columns = list(mixture)
                self.context.reserve_time(self._evaluation_seconds)
            parts = [(fraction, column.marginals) for column, fraction in mixture.items()]
            point = self.thresholds.compute_quantiles(parts)
            if np.array_equal(point, box) or (candidate := self._solve_master(point)) is None:
                break
            box, solution = point, candidate
        self._load_columns(cell)

    def _build_mixed_policy(self, mixture: dict[PolicyColumn, float]) -> BasePolicy:
        self._retain_policies(list(mixture))
        for column in mixture:
            if column not in self._policies:
                result = self._run_backward_pass(column.box, column.weights)
                self._policies[column] = self.relaxation.extract_policy(result, column.cell)
        parts = [self._policies[column] for column in mixture]
        return parts[0] if len(parts) == 1 else MixedPolicy(list(mixture.values()), parts)
