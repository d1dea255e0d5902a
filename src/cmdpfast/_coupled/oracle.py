"""The pricing oracle of a coupled problem: the sum of the blocks' results at the same weights."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest

import numpy as np

from cmdpfast._certification.certificate import Certificate, DualBound, select_tightest_bound
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.deadline import Deadline, TimeLimitError
from cmdpfast._coupled import block_solver
from cmdpfast._coupled.block_solver import BlockOperation, BlockRequest, BlockSolver
from cmdpfast._coupled.certifier import CoupledCertifier, CoupledEvaluation, CoupledPolicy
from cmdpfast._coupled.remote import RemoteDispatcher
from cmdpfast._problem.standard_form import ExpectedReturns
from cmdpfast._solvers.oracles import base
from cmdpfast._solvers.oracles.base import Column, ColumnMixture, PricedBound, SolverResult

type CoupledResult = SolverResult[CoupledPolicy, CoupledEvaluation]
type CoupledCandidate = tuple[CoupledPolicy, CoupledEvaluation]
type Replies = list[block_solver.BlockReply]


class CoupledColumn(Column):
    """The sum of one column of each block. Only those `parts` have actions and occupancies."""

    def __init__(self, request: BlockRequest, parts: list[Column], total: ExpectedReturns) -> None:
        super().__init__(block_solver.OMITTED_ACTIONS, total, all(part.exact for part in parts))
        self.request, self.parts = request, parts

    def set_exact_parts(self, parts: list[Column], total: ExpectedReturns) -> None:
        self.parts, self.expectations, self.exact = parts, total, True

    def discard_occupancy(self) -> None:
        for part in self.parts:
            part.discard_occupancy()


class CoupledOracle(base.PricingOracle[CoupledPolicy, CoupledEvaluation]):
    def __init__(self, certifier: CoupledCertifier, remote: RemoteDispatcher | None = None) -> None:
        self.certifier, self._remote = certifier, remote
        self._dispatcher, context = certifier.dispatcher, certifier.dispatcher.context
        self.form, self.backend = certifier.form, context.backend
        arguments = certifier.blocks, self._dispatcher.backends
        with context.use_deadline(Deadline()):
            self._solvers = self._dispatcher.map_blocks(BlockSolver, *arguments)
        self._columns: list[CoupledColumn] = []

    @property
    def entry_count(self) -> int:
        return sum(solver.oracle.entry_count for solver in self._solvers)

    def solve_pricing_problem(self, weights: FloatArray, accuracy: float) -> list[Column]:
        self._add_column(BlockSolver.solve_pricing_problem, weights, accuracy)
        return [self._columns[-1]]

    def compute_dual_bound(self, weights: FloatArray, slack: float, target: float) -> PricedBound:
        replies = self._add_column(BlockSolver.compute_dual_bound, weights, slack)
        parts, bounds = zip(*(part for _, part in replies if part is not None), strict=True)
        if self._remote is None:
            certificate = self.certifier.combine_certificates(weights, *parts)
            dual_bound = DualBound(certificate, self.certifier.combine_bounds(weights, bounds))
        else:  # only this process certifies
            dual_bound = self.certifier.build_dual_bound(weights, parts)
        return dual_bound, [] if dual_bound.bound <= target else [self._columns[-1]]

    def refine_column(self, column: Column) -> None:
        assert isinstance(column, CoupledColumn)
        replies = self._run_operation(BlockSolver.refine_column, column.request, column.parts)
        column.set_exact_parts(*self._sum_columns(replies))

    def _add_column(self, operation: BlockOperation, weights: FloatArray, slack: float) -> Replies:
        request = BlockRequest(weights, slack / self.certifier.total_counts.sum())
        latest = self._columns[-1].parts if self._columns else [None] * len(self._solvers)
        replies = self._run_operation(operation, request, latest)
        self._columns.append(CoupledColumn(request, *self._sum_columns(replies)))
        return replies

    def _run_operation(
        self, operation: BlockOperation, request: BlockRequest, columns: Sequence[Column | None]
    ) -> Replies:
        # A blocked executor must not consume the grace period.
        if self._remote is not None and not self._dispatcher.context.timed_out:
            return self._remote.map_blocks(operation, request, columns)
        requests = [request] * len(columns)
        return self._dispatcher.map_blocks(operation, self._solvers, requests, columns)

    def _sum_columns(self, replies: Replies) -> tuple[list[Column], ExpectedReturns]:
        parts = [reply.column for reply in replies]
        return parts, self.certifier.combine_returns([part.expectations for part in parts])

    def get_best_bound(self) -> DualBound:
        """Blocks may have stopped at different weights, but any values give a valid bound."""

        def compute_dual_value(column: CoupledColumn) -> float:
            returns = column.expectations.returns
            return self.form.evaluate_lagrangian(column.request.weights, returns)

        weights, build_bound = self.form.build_objective_weights(), self.certifier.build_dual_bound
        zeros = [Certificate(weights, np.zeros(s.oracle.layout.state_count)) for s in self._solvers]
        bounds = [build_bound(weights, zeros)]
        columns = [column for column in self._columns if column.request.weights[0]]
        candidates = [min(columns, key=compute_dual_value), columns[-1]] if columns else []
        with suppress(TimeLimitError):  # which must not discard the bounds computed so far
            latest = self._dispatcher.map_blocks(BlockSolver.get_certificate, self._solvers, zeros)
            bounds.extend(build_bound(c.request.weights, latest) for c in dict.fromkeys(candidates))
        return select_tightest_bound(*bounds)

    def iter_evaluated_policies(self, mixture: ColumnMixture) -> Iterator[CoupledCandidate]:
        """Combine the blocks' candidates in order; an exhausted block repeats its last one."""
        latest, iterators = self._columns[-1], []
        columns = [(weight, c) for weight, c in mixture if isinstance(c, CoupledColumn)]
        for k, solver in enumerate(self._solvers):
            block_mixture = [(weight, column.parts[k]) for weight, column in columns]
            iterators.append(solver.iter_candidates(block_mixture, latest.request, latest.parts[k]))
        current: list[block_solver.BlockCandidate] = []
        while any(new := self._dispatcher.map_blocks(lambda it: next(it, None), iterators)):
            current = [candidate or previous for candidate, previous in zip_longest(new, current)]
            yield self.certifier.combine_policies(current)
