"""Decides when an interior-point method takes over from column generation.

Column generation needs a few rounds for each limit that binds, and its master grows with them. An
interior-point method needs a few dozen steps in any case, but each costs far more than a round. So
column generation starts, and is replaced once its projected work exceeds a method's estimate. If
that method fails, column generation continues.

Work is counted in matrix entries, like `Backend.work`, so the choice is deterministic.
"""

import logging
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial

from threadpoolctl import threadpool_limits

from cmdpfast._backends.runtime import SolveContext
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._certification.stationary import StationaryCertifier
from cmdpfast._solvers.interior import work_estimates
from cmdpfast._solvers.interior.barrier_solver import BarrierSolver
from cmdpfast._solvers.interior.horizon_process import HorizonProcess
from cmdpfast._solvers.interior.interior_point import InteriorPoint
from cmdpfast._solvers.interior.policy_method import PolicyMethod
from cmdpfast._solvers.interior.processes import SlowMixingError
from cmdpfast._solvers.interior.recurrent_method import create_occupancy_method
from cmdpfast._solvers.interior.standard_lp import FlowEquations, StandardLp
from cmdpfast._solvers.interior.stationary_process import StationaryProcess
from cmdpfast._solvers.oracles.base import LpOracle, SolverResult
from cmdpfast._solvers.settings import SolverSettings

logger = logging.getLogger(__name__)

EXPECTED_ROUNDS_PER_CONSTRAINT = 2
EXPECTED_ROUND_GROWTH = 1.5  # the expected rounds, relative to those of an unfinished search
EXPECTED_OCCUPANCY_STEPS, EXPECTED_POLICY_STEPS = 20, 35

MIN_WORK_FRACTION = 0.05
"""Column generation gets this fraction of a method's estimate, in case few limits bind."""


class Alternative(ABC):
    """A method with a lower estimate of its work, which more analysis may raise."""

    name: str
    work: float

    def refine_estimate(self) -> bool:
        """Run the next stage of analysis; False if there is none."""
        return False

    @abstractmethod
    def create_method(self, is_phase_one: bool) -> InteriorPoint:
        """The method at its initial point."""


class OccupancyAlternative(Alternative):
    """Each stage of analysis costs a small fraction of the estimate before it."""

    name = "occupancies"

    def __init__(self, oracle: LpOracle) -> None:
        self._oracle = oracle
        self._equations: FlowEquations | None = None
        self._lp: StandardLp | None = None
        self.work = EXPECTED_OCCUPANCY_STEPS * work_estimates.estimate_min_occupancy_step(oracle)

    def refine_estimate(self) -> bool:
        if self._equations is None:
            self._equations = FlowEquations(self._oracle)
            step_work = self._equations.estimate_step_work()
        elif self._lp is None:
            self._lp = StandardLp(self._equations)
            step_work = self._lp.estimate_step_work()
        else:
            return False
        self.work = max(self.work, EXPECTED_OCCUPANCY_STEPS * step_work)
        return True

    def create_method(self, is_phase_one: bool) -> InteriorPoint:
        assert self._equations is not None
        assert self._lp is not None
        lp = StandardLp(self._equations, is_phase_one=True) if is_phase_one else self._lp
        return create_occupancy_method(self._oracle, lp)


class PolicyAlternative(Alternative):
    name = "policies"

    def __init__(self, oracle: LpOracle) -> None:
        self._certifier = oracle.certifier
        self.work = EXPECTED_POLICY_STEPS * work_estimates.estimate_policy_step(oracle.form)

    def create_method(self, is_phase_one: bool) -> InteriorPoint:
        if isinstance(self._certifier, FiniteHorizonCertifier):
            return PolicyMethod(HorizonProcess(self._certifier), is_phase_one)
        assert isinstance(self._certifier, StationaryCertifier)
        return PolicyMethod(StationaryProcess(self._certifier), is_phase_one)


class Takeover:
    def __init__(self, oracle: LpOracle, settings: SolverSettings, context: SolveContext) -> None:
        self._oracle, self._settings, self._context = oracle, settings, context
        self._alternatives = [OccupancyAlternative(oracle), PolicyAlternative(oracle)]
        self._solver: BarrierSolver | None = None  # one that was interrupted by a checkpoint
        self._round_count, self._rounds_work, self._last_work = -1, 0, context.backend.work

    def try_solvers(self) -> SolverResult | None:
        """Call it before each round. It returns None while column generation should continue."""
        self._round_count += 1
        self._rounds_work += self._context.backend.work - self._last_work
        try:
            return self._run_cheapest()
        finally:
            self._last_work = self._context.backend.work

    def _run_cheapest(self) -> SolverResult | None:
        while self._alternatives:
            cheapest = min(self._alternatives, key=lambda alternative: alternative.work)
            if not self._is_slower_than(cheapest.work):
                break
            self._context.check_interrupt()
            if cheapest.refine_estimate():
                continue
            message = "slow convergence after %d rounds; trying interior point over %s"
            logger.info(message, self._round_count, cheapest.name)
            arguments = self._oracle, cheapest.create_method, self._settings, self._context
            self._solver = self._solver or BarrierSolver(*arguments)
            # BLAS threads gain nothing on small blocks, and are ten times slower on busy cores.
            with threadpool_limits(1, "blas"), suppress(SlowMixingError):
                if result := self._solver.solve():
                    return result
            self._solver = None
            self._alternatives.remove(cheapest)
        return None

    def _is_slower_than(self, work: float) -> bool:
        """Whether column generation has had its share of `work`, and is projected to exceed it."""
        if not (round_count := self._round_count):
            return False
        form = self._oracle.form
        estimate = partial(work_estimates.estimate_rounds, form, self._rounds_work / round_count)
        expected_count = EXPECTED_ROUNDS_PER_CONSTRAINT * form.constraint_count
        projected = estimate(max(EXPECTED_ROUND_GROWTH * round_count, expected_count))
        return projected >= work and estimate(round_count) >= MIN_WORK_FRACTION * work
