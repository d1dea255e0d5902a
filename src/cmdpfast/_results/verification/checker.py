"""Check a solution's fields against values recomputed from its policy and certificate."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from numbers import Integral, Real

import numpy as np

from cmdpfast._certification.base import Certifier
from cmdpfast._certification.certificate import BranchTree, Certificate
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._certification.total import TotalCertifier
from cmdpfast._core import tolerances
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.formatting import format_bracket
from cmdpfast._core.status import Status, TerminationReason
from cmdpfast._core.tolerances import DEFAULT_RTOL, FEASIBILITY_RTOL, MAX_GAP_FLOOR, VERIFY_RTOL
from cmdpfast._policies.interval_policy import has_interval_policy
from cmdpfast._policies.policy import (
    BasePolicy,
    MixedPolicy,
    Policy,
    TimedPolicy,
    TwoPhasePolicy,
    check_policy,
    flatten_policy,
)
from cmdpfast._problem.constraints import Risk
from cmdpfast._problem.criteria import FiniteHorizon
from cmdpfast._problem.risk_measures import AlmostSure
from cmdpfast._problem.standard_form import ExpectedReturns, LagrangianForm, StandardForm
from cmdpfast._results.conflict import Conflict, is_least_violating
from cmdpfast._results.evaluation import EvaluatedPolicy
from cmdpfast._results.solution import Solution
from cmdpfast._risk import certificate as risk_certificate
lazy from cmdpfast._certification.branch_tree import compute_tree_bound

CERTIFICATE_MISMATCH = "the certificate does not fit the problem"
WRONG_OCCUPANCY = "the occupancy is not the policy's"

type Checks = dict[str, bool | np.bool_]  # each possible fault, and whether it is absent


def find_violations(solution: Solution, checker: ClaimChecker) -> list[str]:
    """The faults of a solution whose certificate is well formed for its problem."""
    if solution.status not in tuple(Status):
        return [f"there is no status {solution.status!r}"]
    if faults := _list_violations(_check_types(solution)):
        return faults
    if solution.status in (Status.OPTIMAL, Status.STOPPED):
        faults = _find_bound_violations(solution, checker)
    elif solution._policy is not None or not math.isnan(solution.value):
        return [f"an {solution.status} problem has no policy and no value"]
    elif solution.status == Status.INFEASIBLE:
        faults = _find_conflict_violations(solution, checker)
    else:
        faults = _find_ray_violations(solution, checker)
    if not checker.has_valid_values():
        faults.append("the certificate's values are not the Lagrangian's at step 0")
    return faults + _list_violations(_check_absent_fields(solution, checker.form.sense))


def _list_violations(checks: Checks) -> list[str]:
    return [fault for fault, passed in checks.items() if not passed]


@dataclass(frozen=True, eq=False)
class PolicyReturns:
    """The recomputed returns of a solution's policy."""

    expectations: ExpectedReturns
    brackets: FloatArray  # (measures, 2)
    faults: list[str]  # of the solution's fields that are derived from the policy


class ClaimChecker(ABC):
    """Recomputes the returns of a policy, and the bound or conflict that a certificate proves."""

    certificate: Certificate

    @property
    @abstractmethod
    def form(self) -> LagrangianForm: ...

    @abstractmethod
    def evaluate_policy(self, solution: Solution) -> PolicyReturns:
        """Raises if the solution's policy is invalid for the problem."""

    @abstractmethod
    def evaluate_conflict(self, solution: Solution, conflict: Conflict) -> ExpectedReturns | None:
        """The policy's returns, if a claim needs them. Raises if it does not match the model."""

    @abstractmethod
    def compute_bound(self) -> float: ...

    @abstractmethod
    def get_ray_certificate(self) -> tuple[Certificate, Certifier] | None: ...

    def has_valid_values(self) -> bool:
        return True

    def compute_conflict(self) -> tuple[float, FloatArray, BoolArray]:
        """The minimum violation, the weights, and the mask of conflicting constraints."""
        weights = self.certificate.weights
        total = float(np.abs(weights).sum()) or 1.0
        signed_multipliers = self.form.convert_multiplier_signs(-weights[1:]) / total
        return -self.compute_bound() / total, signed_multipliers, self.certificate.prices() != 0


@dataclass(frozen=True, eq=False)
class CertificateChecker(ClaimChecker):
    """The checker for one model."""

    certifier: Certifier
    certificate: Certificate

    @property
    def form(self) -> StandardForm:
        return self.certifier.form

    def evaluate_policy(self, solution: Solution) -> PolicyReturns:
        problem, backend = solution.problem, self.certifier.backend
        check_policy(solution.policy, problem.model)
        brackets, budgets = solution.brackets, np.append(0, self.form.budgets)
        indices = range(len(problem._measures))
        tests = {k: partial(_is_claim_decided, brackets[k], budgets[k]) for k in indices}
        known = None
        if has_interval_policy(solution.policy):  # the bound and the value have their own checks
            claims = self.form.sense * solution.bound, self.form.sense * solution.value
            known = risk_certificate.derive_brackets(problem, self.certificate, *claims)
        evaluated = EvaluatedPolicy.from_policy(problem, solution.policy, backend, tests, known)
        # An occupancy that is not cached yet will be computed from the policy.
        occupancies = [solution.occupancy] if "occupancy" in vars(solution) else []
        if solution._occupancy is not None:
            occupancies.append(replace(solution).occupancy)
        faults = []
        if self.certificate.tree is not None and not _is_deterministic(solution.policy):
            faults.append(
                "the certificate is for deterministic policies, but the policy is not one"
            )
        if occupancies:
            expected = evaluated.compute_occupancy()
            tolerance = DEFAULT_RTOL * backend.reduce_sum(expected[np.isfinite(expected)])
            if not all(is_close(claimed, expected, tolerance) for claimed in occupancies):
                faults.append(WRONG_OCCUPANCY)
        return PolicyReturns(evaluated.evaluation.expectations, evaluated.brackets, faults)

    def evaluate_conflict(self, solution: Solution, conflict: Conflict) -> ExpectedReturns | None:
        problem, policy, backend = solution.problem, conflict.policy, self.certifier.backend
        assert policy is not None
        check_policy(policy, problem.model)
        if not conflict._is_policy_least:
            return None
        return EvaluatedPolicy.from_policy(problem, policy, backend).evaluation.expectations

    def compute_bound(self) -> float:
        bound = self.certifier.compute_bound(self.certificate)
        if self.certificate.tree is None:
            return bound
        return min(bound, compute_tree_bound(self.certifier, self.certificate, is_well_formed))

    def has_valid_values(self) -> bool:
        """A finite horizon's bound does not read the certificate's values, so they are compared."""
        certifier, values = self.certifier, self.certificate.values
        if not isinstance(certifier, FiniteHorizonCertifier) or values is None:
            return True
        expected = self.form.sense * certifier.compute_start_values(self.certificate.weights)
        scale = np.abs(expected).max(initial=0, where=~np.isnan(expected))
        return is_close(values, expected, FEASIBILITY_RTOL * scale)

    def get_ray_certificate(self) -> tuple[Certificate, Certifier] | None:
        return self.certificate, self.certifier


def _is_deterministic(policy: BasePolicy) -> bool:
    (_, inner, _), *others = flatten_policy(policy)
    if isinstance(inner, TimedPolicy):
        return not others and bool((inner._get_stored_rows().data == 1).all())
    return not others and isinstance(inner, Policy) and bool(np.isin(inner._rows, (0, 1)).all())


def _is_claim_decided(claimed: FloatArray, budget: float, bracket: tuple[float, float]) -> bool:
    """Whether a recomputed bracket lies inside the claimed one, or outside it altogether."""
    low, high = bracket
    tolerance = FEASIBILITY_RTOL * max(min(abs(low), abs(high)), budget)
    overlaps = claimed[0] - tolerance <= high and low <= claimed[1] + tolerance
    if low == high or not (overlaps and claimed[0] <= claimed[1]):
        return True
    return bool(claimed[0] - tolerance <= low and high <= claimed[1] + tolerance)


def _find_bound_violations(solution: Solution, checker: ClaimChecker) -> list[str]:
    form, weights = checker.form, solution.certificate.weights
    bound, claimed_bound = checker.compute_bound(), form.sense * solution.bound
    tolerance = 0.0 if math.isinf(bound) else VERIFY_RTOL * abs(bound)
    is_proven = claimed_bound >= bound - tolerance
    checks: Checks = {
        "the certificate is not for the objective": weights[0] == form.sense,
        "the multipliers are not the certificate's": _has_valid_multipliers(solution, form),
        f"the certificate proves only the bound {form.sense * bound}": is_proven,
    }
    if solution._policy is None:
        is_required = solution.status == Status.OPTIMAL or not math.isnan(solution.value)
        return _list_violations(checks | {"there is no policy": not is_required})
    try:
        recomputed = checker.evaluate_policy(solution)
    except (TypeError, ValueError) as error:
        return [*_list_violations(checks), str(error)]
    faults = _list_violations(checks) + recomputed.faults
    claims, (lows, highs) = np.append(solution.value, solution.achieved), solution.brackets.T
    scales = np.maximum(recomputed.expectations.absolute_returns, np.append(0, form.budgets))
    # Each claimed bracket must contain the recomputed one, and end at the claimed number.
    for k, measure in enumerate(solution.problem._measures):
        bracket, ends = recomputed.brackets[k], solution.brackets[k]
        slack = FEASIBILITY_RTOL * scales[k] if scales[k] < math.inf else 0.0
        is_enclosed = lows[k] - slack <= bracket[0] and bracket[1] <= highs[k] + slack
        if isinstance(measure, Risk):
            ends = ends[risk_certificate.get_conservative_index(solution.problem, k)]
        elif bracket[0] < bracket[1]:  # an expectation under an interval policy
            ends = ends[int(form.safe_signs[k] > 0)]
        if not (is_enclosed and np.all(ends == claims[k])):
            actual = f"{format_bracket(bracket, '')} of {measure.name}"
            claim = f"{claims[k]} with the bracket ({lows[k]}, {highs[k]})"
            faults.append(f"the policy achieves {actual}, not {claim}")
    # A wider bracket than the recomputed one is true, but the status must hold at its safe end.
    safe_ends = np.where(lows < np.append(-np.inf, form.lower), lows, claims)  # under two limits
    returns = np.where(lows < highs, safe_ends, recomputed.expectations.returns)
    expectations = replace(recomputed.expectations, returns=returns)
    bound = max(bound, claimed_bound - tolerance)
    rtol = solution.rtol * (1 + tolerances.VERIFY_GAP_RTOL)
    is_closed = form.is_gap_closed(expectations, bound, weights, rtol)
    if solution.status == Status.OPTIMAL and not is_closed:
        faults.append(f"the gap between {returns[0]} and {form.sense * bound} is too wide")
    return faults + form.list_violations(expectations)


def _has_valid_multipliers(solution: Solution, form: LagrangianForm) -> bool:
    """Under a risk a multiplier may be NaN, for unknown; that of `AlmostSure` always is."""
    problem, certificate, claimed = solution.problem, solution.certificate, solution.multipliers
    matches = claimed == form.convert_multiplier_signs(certificate.prices())
    if not any(isinstance(measure, Risk) for measure in problem._measures):
        return bool(matches.all())
    if not isinstance(certificate, risk_certificate.RiskCertificate):
        # The mean relaxation's weights belong to another problem, so only signs can be checked.
        matches |= solution.gap > MAX_GAP_FLOOR * abs(solution.value)
    is_excluding = risk_certificate.find_excluding_constraints(certificate)
    matches = np.where(np.isinf(claimed), is_excluding, matches)
    signed_multipliers = form.convert_multiplier_signs(claimed)
    matches &= signed_multipliers == form.project_multipliers(signed_multipliers)
    matches &= np.array([not isinstance(c, AlmostSure) for c in problem.subject_to], np.bool_)
    return bool((matches | np.isnan(claimed)).all())


def _find_conflict_violations(solution: Solution, checker: ClaimChecker) -> list[str]:
    conflict, form = solution.conflict, checker.form
    if not isinstance(conflict, Conflict) or solution.certificate.weights[0]:
        return ["there is no proof of infeasibility"]
    violation, weights, mask = checker.compute_conflict()
    claimed = conflict.violation
    has_weights = is_close(conflict.weights, weights, VERIFY_RTOL * np.abs(weights))
    has_constraints = conflict.constraints == tuple(compress(solution.problem.subject_to, mask))
    is_proven = claimed > 0 and violation >= claimed * (1 - tolerances.VERIFY_VIOLATION_RTOL)
    checks: Checks = {
        "the conflict's weights are not the certificate's": has_weights,
        "the conflict's constraints are not those that the proof uses": has_constraints,
        f"the certificate proves a violation of only {violation}": is_proven,
    }
    if conflict.policy is None:
        achieved = getattr(conflict, "achieved", np.nan)  # which a coupled problem's conflict has
        is_absent = not conflict._is_policy_least and np.isnan(achieved).all()
        return _list_violations(checks | {"the conflict's policy is missing": is_absent})
    try:
        expectations = checker.evaluate_conflict(solution, conflict)
    except (TypeError, ValueError) as error:
        return [*_list_violations(checks), f"the conflict's policy: {error}"]
    if conflict._is_policy_least:
        is_least = is_least_violating(form, expectations, claimed, margin=2)
        checks[f"the conflict's policy exceeds a budget by more than {claimed}"] = is_least
    return _list_violations(checks)


def _find_ray_violations(solution: Solution, checker: ClaimChecker) -> list[str]:
    if checker.form.sense * solution.bound != math.inf:
        return ["an unbounded problem has no finite bound"]
    part = checker.get_ray_certificate()
    if part is None or not is_ray_well_formed(*part):
        return ["the certificate has no loop that fits the problem"]
    return part[1].list_ray_violations(part[0])


def is_well_formed(certificate: object, form: StandardForm) -> bool:
    """Whether the arrays of `certificate` have the types and shapes that the kernels require."""
    if not isinstance(certificate, Certificate) or not isinstance(certificate.exclusions, tuple):
        return False
    if certificate.tree is not None and not _is_tree_well_formed(certificate.tree):
        return False
    values = certificate.values
    if isinstance(form.criterion, FiniteHorizon) and _is_real_array(
        values, form.model.initial.shape
    ):
        assert values is not None
        values = np.where(np.isnan(values) & (form.model.initial == 0), 0, values)  # not computed
    by_state = [array for array in (values, certificate.gains) if array is not None]
    is_valid = is_finite_vector(certificate.weights, len(form.terms))
    is_valid &= all(is_finite_vector(array, form.dynamics.state_count) for array in by_state)
    return is_valid and all(is_well_formed(part, form) for part in certificate.exclusions)


def _is_tree_well_formed(tree: object) -> bool:
    """Its leaves are checked with their bounds, since they belong to another form."""
    if not (isinstance(tree, BranchTree) and isinstance(tree.leaves, tuple)):
        return False
    rows: object = tree.branch_rows
    return isinstance(rows, np.ndarray) and (rows.dtype, rows.ndim) == (np.int64, 1)


def is_ray_well_formed(certificate: Certificate, certifier: Certifier) -> bool:
    """The entry policy's model may add one exit row to each state that cannot terminate."""
    entry = certificate.entry
    support = certifier.get_support() if isinstance(certifier, TotalCertifier) else None
    if support is None or not isinstance(entry, Policy | MixedPolicy | TwoPhasePolicy):
        return False
    dynamics, entry_dynamics = certifier.dynamics, entry.model._dynamics
    has_loop = is_finite_vector(certificate.loop, entry_dynamics.row_count)
    if entry_dynamics.state_count != dynamics.state_count or not has_loop:
        return False
    added = np.diff(entry_dynamics.state_ptr - dynamics.state_ptr)
    return bool(((added == 0) | (added == support.nonterminating)).all())


def is_finite_vector(array: object, length: int) -> bool:
    """Whether `array` is a contiguous vector of `length` finite floats."""
    if not isinstance(array, np.ndarray) or (array.dtype, array.shape) != (np.float64, (length,)):
        return False
    return array.flags.c_contiguous and bool(np.isfinite(array).all())


def _is_real_array(array: object, shape: tuple[int, ...]) -> bool:
    return isinstance(array, np.ndarray) and array.shape == shape and array.dtype.kind in "fiu"


def is_close(claimed: object, expected: FloatArray, tolerance: FloatArray | float) -> bool:
    """Whether `claimed` is within `tolerance` of `expected`, and equal where that is not finite."""
    if not _is_real_array(claimed, expected.shape):
        return False
    claimed = np.asarray(claimed)
    same = (claimed == expected) | (np.isnan(claimed) & np.isnan(expected))
    return bool((same | (np.isfinite(expected) & (np.abs(claimed - expected) <= tolerance))).all())


def _check_types(solution: Solution) -> Checks:
    """The types, shapes and ranges of the fields, which every other check depends on."""
    count, brackets, rtol = len(solution.problem.subject_to), solution._brackets, solution.rtol
    numbers, counters = (solution.value, solution.bound), (solution.rounds, solution.work)
    are_counts = all(isinstance(number, Integral) and number >= 0 for number in counters)
    has_brackets = brackets is None or _is_real_array(brackets, (1 + count, 2))
    checks: Checks = {
        "value or bound is not a number": all(isinstance(number, Real) for number in numbers),
        "rtol is not a finite nonnegative number": isinstance(rtol, Real) and 0 <= rtol < math.inf,
        "rounds or work is not a nonnegative integer": are_counts,
        "brackets does not have two numbers for each measure": has_brackets,
    }
    for name in "achieved", "multipliers":
        is_valid = _is_real_array(getattr(solution, name), (count,))
        checks[f"{name} does not have one number for each constraint"] = is_valid
    return checks


def _check_absent_fields(solution: Solution, sense: float) -> Checks:
    """The fields that the status, or the absence of a policy, forbids."""
    status, reason = solution.status, solution.termination_reason
    prefix, converged = f"the status is '{status}', but", TerminationReason.CONVERGED
    reasons = [None, *TerminationReason] if status == Status.STOPPED else [converged]
    checks: Checks = {f"{prefix} termination_reason is {reason}": reason in reasons}
    if solution._policy is None:
        returns = np.append(solution.achieved, solution.brackets)
        checks["achieved and brackets must be NaN without a policy"] = np.isnan(returns).all()
        has_occupancy = solution._occupancy is not None or "occupancy" in vars(solution)
        checks["there is an occupancy without a policy"] = not has_occupancy
    if status in (Status.INFEASIBLE, Status.UNBOUNDED):
        checks[f"an {status} problem has no multipliers"] = np.isnan(solution.multipliers).all()
    if status == Status.INFEASIBLE:
        checks["an infeasible problem has no finite bound"] = sense * solution.bound == -math.inf
    else:
        checks[f"{prefix} there is a conflict"] = solution.conflict is None
    has_ray = solution.certificate.loop is not None or solution.certificate.entry is not None
    checks[f"{prefix} the certificate has a loop"] = status == Status.UNBOUNDED or not has_ray
    return checks
