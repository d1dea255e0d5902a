"""The base of the infinite-horizon oracles, whose columns are stationary policies."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._certification.certificate import Certificate, DualBound
from cmdpfast._certification.stationary import Occupancy, StationaryCertifier
from cmdpfast._core.array_types import AnyArray, FloatArray, IndexArray
from cmdpfast._core.tolerances import EVALUATION_RTOL, FEASIBILITY_RTOL
from cmdpfast._policies.policy import MixedPolicy, Policy
from cmdpfast._solvers.oracles import base
from cmdpfast._solvers.oracles.base import CandidatePolicy, Column, ColumnMixture, LpOracle

MAX_RELATIVE_ERROR = 1e-3  # the largest error of a column's returns, over its Lagrangian's scale
LP_NOISE = 1e-8  # an occupancy below this may be within the LP's feasibility tolerance of zero
MAX_EXACT_STATES = 500  # up to this size, an exact occupancy costs less than refining a rough one

type RowScorer = Callable[[AnyArray], FloatArray]


class StationaryOracle(LpOracle):
    certifier: StationaryCertifier
    is_single_flow = False
    """Whether a policy's returns follow from one occupancy, with no rays or choice of component."""

    def __init__(self, certifier: StationaryCertifier) -> None:
        super().__init__(certifier)
        self.greedy_policy = self.layout.get_first_rows()
        """The latest priced policy, which acts in the states that no column visits."""
        self._latest_column: Column | None = None
        self._reward = self.form.allocate_row_buffer(self.backend)

    @property
    def _latest_occupancy(self) -> FloatArray | None:
        return None if self._latest_column is None else self._latest_column.state_occupancy

    def export_state(self) -> dict[str, Any]:
        return {"latest": self._latest_column and replace(self._latest_column, exact=False)}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        # Being inexact, it is never returned as a column: it only gives scales and warm starts.
        self._latest_column = state["latest"]

    def set_greedy_policy(self, column: Column) -> None:
        self.greedy_policy = self.unpack_actions(column.actions)

    def _compute_reward(self, weights: FloatArray, roundoff_factor: float = 0) -> FloatArray:
        """(rows,) The Lagrangian's reward, in a buffer that the next call overwrites."""
        return self.certifier.signals.compute_weighted_sum(weights, roundoff_factor, self._reward)

    def _compute_basis_tolerance(self, weights: FloatArray) -> float:
        """The Bellman residual of the policy that simplex starts from."""
        return FEASIBILITY_RTOL * self.form.compute_reward_bound(weights)

    def _estimate_scale(self, weights: FloatArray) -> float:
        """The Lagrangian's absolute return under the latest column; 0 if there is none."""
        latest = self._latest_column
        return latest.expectations.compute_scale(weights) if latest else 0.0

    def _clamp_accuracy(self, weights: FloatArray, accuracy: float, steps: float) -> float:
        """`accuracy`, capped at MAX_RELATIVE_ERROR times the Lagrangian's scale."""
        scale = self._estimate_scale(weights) or self.form.compute_reward_bound(weights) * steps
        return min(accuracy, MAX_RELATIVE_ERROR * scale)

    def _build_column(self, policy: IndexArray, weights: FloatArray, accuracy: float) -> Column:
        """Evaluate `policy` so that its Lagrangian has an error of about `accuracy`."""
        self.greedy_policy, actions = policy, self.pack_actions(policy)
        if cached := self._find_cached_column(actions):
            return cached
        rtol = MAX_RELATIVE_ERROR
        if self.layout.global_state_count <= MAX_EXACT_STATES or accuracy == 0:
            rtol = EVALUATION_RTOL
        elif scale := self._estimate_scale(weights):
            rtol = min(max(accuracy / scale, EVALUATION_RTOL), MAX_RELATIVE_ERROR)
        flow = self._evaluate_priced_policy(SparsePolicy(policy), weights, rtol)
        occupancy = self._get_state_occupancy(flow)
        self._latest_column = Column(actions, flow.expectations, flow.exact, occupancy)
        return self._latest_column

    def _evaluate_priced_policy(
        self,
        choices: SparsePolicy,
        weights: FloatArray,  # noqa: ARG002
        rtol: float,
    ) -> Occupancy:
        """The occupancy of the policy just priced, whose Lagrangian has a relative error `rtol`."""
        return self.certifier.compute_occupancy(choices, rtol, self._latest_occupancy)

    def _find_cached_column(self, actions: base.ActionArray) -> Column | None:
        """The latest column, if it is exact and has these actions."""
        latest = self._latest_column
        is_same = latest and latest.exact and not self.backend.reduce_any(actions != latest.actions)
        return latest if is_same else None

    def _get_state_occupancy(self, flow: Occupancy) -> FloatArray:
        return flow.state_occupancy

    def get_occupancy_guess(self, column: Column) -> FloatArray | None:
        return self._latest_occupancy if column.state_occupancy is None else column.state_occupancy

    def refine_column(self, column: Column) -> None:
        choices = SparsePolicy(self.unpack_actions(column.actions))
        flow = self.certifier.compute_occupancy(choices, guess=self.get_occupancy_guess(column))
        column.set_exact_returns(flow.expectations, self._get_state_occupancy(flow))

    def _restore_occupancy(self, column: Column) -> FloatArray:
        if column.state_occupancy is None:
            self.refine_column(column)
        assert column.state_occupancy is not None
        return column.state_occupancy

    def repair_columns(self, columns: list[Column], dual: DualBound, margin: float) -> list[Column]:
        greedy, backend = self.pack_actions(self.greedy_policy), self.backend
        differing_states = [np.flatnonzero(column.actions != greedy) for column in columns]
        has_differences = backend.reduce_any(np.any([len(s) for s in differing_states]))
        if dual.certificate.values is None or not has_differences:
            return columns
        row_count = 2 * sum(map(len, differing_states))
        score_rows, repaired_columns = self._build_row_scorer(dual.certificate, row_count), []
        for column, states in zip(columns, differing_states, strict=True):
            column_scores = score_rows(self._first_rows[states] + column.actions[states])
            suboptimal = states[score_rows(self.greedy_policy[states]) - column_scores > margin]
            is_visited = np.ones(len(suboptimal), np.bool_)
            # Repairing an exact column costs another occupancy solve.
            if column.exact and (occupancy := column.state_occupancy) is not None:
                is_visited = occupancy[suboptimal] > self._compute_occupancy_threshold(occupancy)
            repaired_columns.append(column)
            if backend.reduce_any(is_visited):
                actions = column.actions.copy()
                actions[suboptimal] = greedy[suboptimal]
                repaired_columns[-1] = replace(column, actions=actions, exact=False)
        return repaired_columns

    def _compute_occupancy_scale(self, state_occupancy: FloatArray) -> float:
        return self.backend.reduce_sum(state_occupancy) / math.sqrt(self.layout.global_state_count)

    def _compute_occupancy_threshold(self, state_occupancy: FloatArray) -> float:
        """The occupancy up to which a policy built from a column is greedy in any case."""
        return base.OCCUPANCY_THRESHOLDS[0] * self._compute_occupancy_scale(state_occupancy)

    def _build_row_scorer(self, certificate: Certificate, row_count: int) -> RowScorer:  # noqa: ARG002
        """A function that gives the scores of some rows; it is asked for `row_count` in all."""
        return self._compute_action_scores(certificate).take

    def _compute_action_scores(self, certificate: Certificate) -> FloatArray:
        """(rows,) The scores by which `certificate` ranks each state's actions."""
        assert certificate.values is not None
        values = self.form.sense * certificate.values
        return self.certifier.compute_residuals(certificate.weights, values, 0, self._reward)

    def iter_mixture_policies(self, mixture: ColumnMixture) -> Iterator[CandidatePolicy]:
        greedy = self.pack_actions(self.greedy_policy)
        differing = np.flatnonzero(np.any([c.actions != greedy for _, c in mixture], axis=0))
        used = self._first_rows[differing] + np.array([c.actions[differing] for _, c in mixture])
        rows, inverse = np.unique(used.astype(np.int32, copy=False), return_inverse=True)
        pair_occupancy, state_occupancy = np.zeros(len(rows)), np.zeros(self.layout.state_count)
        for (weight, column), indices in zip(mixture, inverse.reshape(used.shape), strict=True):
            weighted = weight * self._restore_occupancy(column)
            pair_occupancy[indices] += weighted[differing]
            state_occupancy += weighted
        return self._iter_stationary_policies(rows, pair_occupancy, state_occupancy)

    def _iter_occupancy_policies(self, pair_occupancy: FloatArray) -> Iterator[CandidatePolicy]:
        """Policies from an LP solution, first without its noise in unvisited states."""
        noise = (pair_occupancy > 0) & (pair_occupancy < LP_NOISE)
        noise[self.greedy_policy] = False
        for x in [pair_occupancy * ~noise, pair_occupancy] if noise.any() else [pair_occupancy]:
            rows = x.nonzero()[0]
            yield from self._iter_stationary_policies(rows, x[rows], self.layout.sum_by_state(x))

    def _iter_stationary_policies(
        self, rows: AnyArray, pair_occupancy: FloatArray, state_occupancy: FloatArray
    ) -> Iterator[CandidatePolicy]:
        """Policies π(a | s) = x(s, a) / x(s) on the ascending `rows`, and greedy in other states.

        Occupancies must be mixed, not action probabilities. The first candidates are also greedy
        wherever the occupancy is negligible.
        """
        states = self._first_rows.searchsorted(rows, "right") - 1
        scale, previous = self._compute_occupancy_scale(state_occupancy), None
        for threshold in base.OCCUPANCY_THRESHOLDS:
            selected = (pair_occupancy > 0) & (state_occupancy[states] > threshold * scale)
            if previous is None or self.backend.reduce_any(selected != previous):
                probabilities = pair_occupancy[selected] / state_occupancy[states[selected]]
                policy = self._override_greedy(states[selected], rows[selected], probabilities)
                yield CandidatePolicy(policy, state_occupancy)
            previous = selected

    def _override_greedy(
        self, states: AnyArray, rows: AnyArray, probabilities: FloatArray
    ) -> Policy:
        """The greedy policy, except in `states`, where it takes `rows` with `probabilities`."""
        if not len(rows):
            return self.build_deterministic_policy(self.greedy_policy)
        counts = np.bincount(states, minlength=self.layout.state_count)
        is_overridden, counts = counts > 0, np.maximum(counts, 1)
        ptr = np.zeros(len(counts) + 1, np.int32)
        counts.cumsum(out=ptr[1:])
        all_rows, all_probabilities = self.greedy_policy.repeat(counts), np.ones(ptr[-1])
        indices = is_overridden.repeat(counts)
        all_rows[indices], all_probabilities[indices] = rows, probabilities
        return Policy._from_choices(self.form.model, SparsePolicy(all_rows, ptr, all_probabilities))

    def build_deterministic_policy(self, policy: IndexArray) -> Policy:
        return Policy._from_choices(self.form.model, SparsePolicy(self.backend.to_host(policy)))

    def _build_mixed_policy(self, mixture: ColumnMixture) -> CandidatePolicy:
        """A policy that samples one column at the start, and is greedy where that never goes."""
        components, system = [], self.certifier.system
        for _, column in mixture:
            rows = self.unpack_actions(column.actions)
            system.set_policy(SparsePolicy(rows), 1.0, roots=self.form.model.initial)
            rows = np.where(system.find_reached_states(), rows, self.greedy_policy)
            components.append(self.build_deterministic_policy(rows))
        if len(mixture) == 1:
            return CandidatePolicy(components[0])
        return CandidatePolicy(MixedPolicy([weight for weight, _ in mixture], components))
