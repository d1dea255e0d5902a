"""The oracle interface, and the data types that the solvers share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from cmdpfast._backends.protocols import Backend
from cmdpfast._certification.base import Certifier, EvaluatedReturns, PolicyEvaluation
from cmdpfast._certification.certificate import DualBound
from cmdpfast._certification.classification import classify_result
from cmdpfast._core.array_types import FloatArray, IndexArray
from cmdpfast._core.status import Status, TerminationReason
from cmdpfast._policies.policy import BasePolicy
from cmdpfast._problem.standard_form import ExpectedReturns, LagrangianForm, StandardForm
from cmdpfast._solvers.highs import CscArrays

SMALL_MODEL_ENTRIES = 2_000  # up to this size, a pass costs less than the calls around it

MIN_ESTIMATE_EQUATIONS = 100
"""From this many equations, estimating the multipliers saves more pivots than its solve costs."""

OCCUPANCY_THRESHOLDS = (1e-11, 1e-15, 0.0)
"""Fractions of the total occupancy below which a state takes the greedy action, tried in turn."""

type ActionArray = NDArray[np.unsignedinteger[Any]]
"""Per state (and step), the offset of a row within that state's rows."""


@dataclass(eq=False)
class Column:
    """A deterministic policy with its returns, or a ray: a recurrent class with its averages."""

    actions: ActionArray
    expectations: ExpectedReturns
    exact: bool
    state_occupancy: FloatArray | None = None  # stored only while the column is basic or recent
    # For a ray, its states; `actions` and `state_occupancy` then cover only these.
    ray_states: NDArray[np.intp] | None = None

    @property
    def is_ray(self) -> bool:
        return self.ray_states is not None

    def set_exact_returns(self, means: ExpectedReturns, occupancy: FloatArray | None) -> None:
        self.expectations, self.state_occupancy, self.exact = means, occupancy, True

    def discard_occupancy(self) -> None:
        self.state_occupancy = None


type ColumnMixture = list[tuple[float, Column]]
type Candidates[Policy = BasePolicy, Result = PolicyEvaluation] = Iterator[tuple[Policy, Result]]
type PricedBound = tuple[DualBound, list[Column]]  # with the columns that it generated


class CandidatePolicy(NamedTuple):
    policy: BasePolicy
    occupancy_guess: FloatArray | None = None  # warm-starts the policy's evaluation


@dataclass(frozen=True, eq=False)
class OccupancyLp:
    """The occupancy LP without its constraints: ``x >= 0`` and ``x @ balance = supply``."""

    balance: CscArrays
    supply: FloatArray
    coefficients: FloatArray | sp.csr_array  # (terms, variables)
    normalised: bool = False  # whether x must also sum to 1
    basis: IndexArray | None = None  # an initial policy's variables, at most one per equation
    triangular: bool = False  # whether every policy's basis is triangular, so simplex is fast


@dataclass(frozen=True, eq=False)
class WarmStart:
    """What a solve can start from: multipliers, or the state of an earlier solve."""

    multipliers: FloatArray | None = None  # signed
    form: LagrangianForm | None = None  # the problem that the rest came from, if that may differ
    columns: Sequence[Column] = ()
    # The Lagrangian weights at which one of the columns is optimal, latest first.
    trial_points: Sequence[FloatArray] = ()
    curvature: FloatArray | None = None  # the Hessian estimate of the dual function
    oracle_state: Mapping[str, Any] | None = None  # from `Oracle.export_state`
    is_regional: bool = False  # whether the search stayed in a region of an `Average` model


COLD_START = WarmStart()


@dataclass(frozen=True, eq=False)
class SolverResult[PolicyType = BasePolicy, Evaluation: EvaluatedReturns = PolicyEvaluation]:
    """A solver's output. Its status follows only from the certifier's checks."""

    dual_bound: DualBound
    policy: PolicyType | None = None  # feasible, or of minimum violation if none is
    evaluation: Evaluation | None = None
    warm_start: WarmStart | None = None
    stop_reason: TerminationReason = TerminationReason.NUMERICAL_PRECISION  # if it is "stopped"

    def classify_status(self, form: LagrangianForm, rtol: float) -> Status:
        expectations = self.evaluation.expectations if self.evaluation else None
        return classify_result(form, self.dual_bound, expectations, rtol)

    def get_objective(self, form: LagrangianForm) -> float:
        """The policy's objective, signed so that more is better; -inf if there is no policy."""
        if self.evaluation is None:
            return -np.inf
        return float(form.sense * self.evaluation.expectations.returns[0])


class PricingOracle[PolicyType, Evaluation: EvaluatedReturns](ABC):
    """Solves the pricing problem: ``max weights @ returns(policy)``, an unconstrained MDP."""

    form: LagrangianForm
    backend: Backend

    @property
    @abstractmethod
    def entry_count(self) -> int:
        """The number of entries that one pass of dynamic programming reads."""

    @abstractmethod
    def solve_pricing_problem(self, weights: FloatArray, accuracy: float) -> list[Column]:
        """A policy within about `accuracy` of the optimum, or improving rays."""

    @abstractmethod
    def compute_dual_bound(self, weights: FloatArray, slack: float, target: float) -> PricedBound:
        """A dual bound, if possible within `slack` of the optimum, and the columns generated.

        If the bound is at most `target`, the columns may be omitted.
        """

    @abstractmethod
    def get_best_bound(self) -> DualBound:
        """The best dual bound that is available with almost no further work."""

    @abstractmethod
    def refine_column(self, column: Column) -> None:
        """Make a column's returns exact."""

    @abstractmethod
    def iter_evaluated_policies(self, mixture: ColumnMixture) -> Candidates[PolicyType, Evaluation]:
        """Candidate policies for `mixture`, the simplest first, as the certifier evaluates them."""

    def evaluate_current_policy(self) -> list[Column]:
        """The policy at which pricing was interrupted, if it had one."""
        return []

    def repair_columns(self, columns: list[Column], dual: DualBound, margin: float) -> list[Column]:  # noqa: ARG002
        """Each column, or a copy that is greedy wherever its action loses more than `margin`."""
        return columns

    def export_state(self) -> dict[str, Any]:
        """The state that warm-starts another oracle on a problem with the same graph."""
        return {}

    def restore_state(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Warm-start from the output of `export_state`, without modifying it."""


class Oracle(PricingOracle[BasePolicy, PolicyEvaluation]):
    """The pricing oracle of one model."""

    form: StandardForm

    def __init__(self, certifier: Certifier) -> None:
        self.certifier, self.form, self.backend = certifier, certifier.form, certifier.backend
        self.operator, self.layout = certifier.operator, certifier.layout
        self._first_rows = self.layout.state_ptr[:-1]
        max_action_count = int((self.layout.state_ptr[1:] - self._first_rows).max())
        self._action_dtype = np.min_scalar_type(max_action_count - 1)

    @abstractmethod
    def iter_mixture_policies(self, mixture: ColumnMixture) -> Iterator[CandidatePolicy]:
        """Candidate policies with the returns of `mixture`, the simplest first."""

    def iter_evaluated_policies(self, mixture: ColumnMixture) -> Candidates:
        for policy, guess in self.iter_mixture_policies(mixture):
            yield policy, self.certifier.evaluate_policy(policy, guess)

    @property
    def entry_count(self) -> int:
        return self.operator.entry_count

    def compute_gap(self, dual_bound: DualBound, column: Column) -> float:
        """How far the column's Lagrangian is below the bound."""
        weights, returns = dual_bound.certificate.weights, column.expectations.returns
        return dual_bound.bound - self.form.evaluate_lagrangian(weights, returns)

    def pack_actions(self, policy: IndexArray) -> ActionArray:
        return (policy - self._first_rows).astype(self._action_dtype)

    def unpack_actions(self, actions: ActionArray) -> IndexArray:
        return (self._first_rows + actions).astype(np.int32, copy=False)


class LpOracle(Oracle):
    """An oracle that can also build the occupancy LP, and extract policies from its solution."""

    @abstractmethod
    def build_lp(self, weights: FloatArray) -> OccupancyLp:
        """The LP, possibly with an initial basis that is optimal for `weights`."""

    @abstractmethod
    def iter_lp_policies(self, occupancy: FloatArray) -> Iterator[CandidatePolicy]:
        """Candidate policies with the returns of `occupancy`, a solution of `build_lp`."""

    @property
    def estimate_round_count(self) -> int:
        """The calls of `estimate_returns` that cost less than the pivots that they save."""
        return int(self.equation_count >= MIN_ESTIMATE_EQUATIONS)

    def estimate_returns(self, weights: FloatArray) -> FloatArray | None:
        """The returns of a policy that is nearly optimal for `weights`; None if a ray improves."""
        column = self.solve_pricing_problem(weights, math.inf)[0]
        return None if column.is_ray else column.expectations.returns

    def warm_start_from_lp(self, occupancy: FloatArray, duals: FloatArray) -> None:
        """Warm-start the next dual bound from the LP's solution and its equations' duals."""

    @property
    def equation_count(self) -> int:
        """The approximate number of flow-balance equations in the LP."""
        return self.layout.global_state_count * self.entry_count // self.operator.entry_count
