"""The pricing subproblem of one block, solved in this process or on a worker."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from cmdpfast._backends.cpu import Signals, SmallModels, SparsePolicy
from cmdpfast._backends.protocols import Backend
from cmdpfast._certification.base import EvaluatedReturns
from cmdpfast._certification.certificate import Certificate, DualBound
from cmdpfast._certification.discounted import DiscountedCertifier
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._core.array_types import FloatArray, Int64Array
from cmdpfast._coupled.model_block import ModelBlock
from cmdpfast._policies.policy import BasePolicy
from cmdpfast._problem.criteria import Average, FiniteHorizon
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._solvers.dispatch import ORACLES
from cmdpfast._solvers.oracles.base import ActionArray, Column, ColumnMixture, PricedBound
from cmdpfast._solvers.oracles.discounted import DiscountedOracle
from cmdpfast._solvers.oracles.stationary import StationaryOracle
from cmdpfast._solvers.policy_iteration import MARGIN_FRACTION

MAX_TINY_MODEL_STATES = 128
"""Above this many states, dense elimination can cost more than the sweeps that it saves."""

ACCURACY_SCALE = 1e-2
"""Scales the pricing accuracy of tiny models, where higher accuracy is cheap and saves rounds."""

OMITTED_ACTIONS: ActionArray = np.zeros(0, np.uint8)
"""Replaces a finite-horizon column's actions, which its weights reproduce exactly."""

type BlockOperation = Callable[[BlockSolver, BlockRequest, Any], BlockReply]
type BlockCandidate = tuple[BasePolicy, EvaluatedReturns]


class BlockRequest(NamedTuple):
    weights: FloatArray
    accuracy: float  # per copy of a model


class BlockReply(NamedTuple):
    column: Column
    dual_bound: DualBound | None = None


class TinyModelsOracle(DiscountedOracle):
    """Policy iteration on each model of a block in turn, by dense elimination in cache."""

    def __init__(self, certifier: DiscountedCertifier, state_offsets: Int64Array) -> None:
        super().__init__(certifier)
        signals = Signals(self.backend.thread_pool, certifier.signals.arrays)
        kernels, initial = certifier.dynamics.kernels, self.form.model.initial
        discount, policy = certifier.discount, self.greedy_policy.copy()
        self._models = SmallModels(kernels, state_offsets, signals, initial, discount, policy)

    def warm_start_from_column(self, column: Column, _weights: FloatArray, _atol: float) -> None:
        self._models.set_policy(self.unpack_actions(column.actions))

    def solve_pricing_problem(self, weights: FloatArray, accuracy: float) -> list[Column]:
        max_accuracy = ACCURACY_SCALE * self._clamp_accuracy(weights, np.inf, self.horizon)
        column = self._solve_models(weights, min(accuracy, max_accuracy))
        self._record_values(weights, self._models.values)
        return [column]

    def compute_dual_bound(self, weights: FloatArray, slack: float, target: float) -> PricedBound:
        column, values = self._solve_models(weights, slack), self._models.values
        dual_bound = self.certifier.build_dual_bound(self._record_values(weights, values))
        if self.compute_gap(dual_bound, column) <= 2 * slack:
            return dual_bound, [column]
        # Values of very different magnitudes need the general oracle's roundoff control.
        self._iteration.set_state(self._models.policy.copy(), values.copy())
        return super().compute_dual_bound(weights, slack, target)

    def _solve_models(self, weights: FloatArray, accuracy: float) -> Column:
        models, margin = self._models, MARGIN_FRACTION * accuracy / self.horizon
        models.solve(self.backend.thread_pool, weights, self._compute_reward(weights), margin)
        self.greedy_policy = policy = models.policy.copy()
        occupancy = models.state_occupancy.copy()
        returns = self.certifier.signals.compute_returns(SparsePolicy(policy), occupancy)
        expectations = ExpectedReturns(*returns, self.horizon)
        self._latest_column = Column(self.pack_actions(policy), expectations, True, occupancy)
        return self._latest_column


class BlockSolver:
    """A block's oracle. If `is_remote`, it serves one operation and minimises its reply."""

    def __init__(self, block: ModelBlock, backend: Backend, is_remote: bool = False) -> None:
        certifier = create_certifier(block.form, backend)
        state_counts = np.diff(block.state_offsets)
        is_tiny = len(state_counts) > 1 and state_counts.max() <= MAX_TINY_MODEL_STATES
        self._is_remote = is_remote
        self.oracle = (
            TinyModelsOracle(certifier, block.state_offsets)
            if is_tiny and isinstance(certifier, DiscountedCertifier)
            else ORACLES[type(block.form.criterion)](certifier)
        )

    def solve_pricing_problem(self, request: BlockRequest, latest: Column | None) -> BlockReply:
        self._restore_warm_start(request, latest)
        return BlockReply(self._compact_column(self.oracle.solve_pricing_problem(*request)[-1]))

    def compute_dual_bound(self, request: BlockRequest, latest: Column | None) -> BlockReply:
        self._restore_warm_start(request, latest)
        dual_bound, columns = self.oracle.compute_dual_bound(*request, -math.inf)
        return BlockReply(self._compact_column(columns[-1]), dual_bound)

    def refine_column(self, request: BlockRequest, column: Column) -> BlockReply:
        """The column for `request.weights`, evaluated exactly and with all its fields."""
        if not column.actions.size:
            return BlockReply(self.oracle.solve_pricing_problem(*request)[-1])
        column = replace(column)
        if not column.exact:
            self.oracle.refine_column(column)
        return BlockReply(column)

    def get_certificate(self, default: Certificate) -> Certificate:
        certificate = self.oracle.get_best_bound().certificate
        return default if certificate.values is None else certificate

    def iter_candidates(
        self, mixture: ColumnMixture, request: BlockRequest, latest: Column
    ) -> Iterator[BlockCandidate]:
        """Evaluated policies that follow `latest` in the states that `mixture` does not visit."""
        oracle = self.oracle
        if isinstance(oracle, StationaryOracle):
            oracle.set_greedy_policy(latest)
        else:
            oracle.solve_pricing_problem(*request)
        if isinstance(oracle.form.criterion, Average):  # the test of mixing needs the occupancies
            yield from oracle.iter_evaluated_policies(mixture)
        else:
            yield from starmap(self._evaluate_candidate, oracle.iter_mixture_policies(mixture))

    def _evaluate_candidate(self, policy: BasePolicy, guess: FloatArray | None) -> BlockCandidate:
        """Use a temporary certifier, so that the next block reuses its factorisation's memory."""
        certifier = create_certifier(self.oracle.form, self.oracle.backend)
        return policy, EvaluatedReturns(certifier.evaluate_policy(policy, guess).expectations)

    def _restore_warm_start(self, request: BlockRequest, latest: Column | None) -> None:
        if self._is_remote and latest is not None and isinstance(self.oracle, DiscountedOracle):
            self.oracle.warm_start_from_column(latest, *request)

    def _compact_column(self, column: Column) -> Column:
        """A copy without the fields that cost more to send or store than to recompute."""
        form = self.oracle.form
        is_finite = isinstance(form.criterion, FiniteHorizon)
        if is_finite and (self._is_remote or form.constraint_count > 2):
            return replace(column, actions=OMITTED_ACTIONS, exact=False)
        if self._is_remote:
            return replace(column, state_occupancy=None, exact=False)
        return replace(column)
