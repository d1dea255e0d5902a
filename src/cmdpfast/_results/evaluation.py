"""The exact returns of any policy, and the tables that show them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from cmdpfast._backends.protocols import Backend
from cmdpfast._backends.runtime import SolveContext, run_job
from cmdpfast._certification.base import (
    Certifier,
    PolicyEvaluation,
    mix_evaluations,
    project_evaluation,
)
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._certification.reachable_horizon import restrict_to_reachable
from cmdpfast._core import formatting
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._core.formatting import Report, format_bracket, format_list, format_objective
from cmdpfast._model import frames
from cmdpfast._model.frames import Columns, TableBuilders, Tabular, to_label_array
from cmdpfast._model.model import Model
from cmdpfast._policies.interval_policy import has_interval_policy
from cmdpfast._policies.policy import (
    BasePolicy,
    FlaggedPolicy,
    MixedPolicy,
    TimedPolicy,
    check_policy,
    flatten_policy,
    is_markov,
)
from cmdpfast._problem.constraints import Constraint, Expected, Ratio, Reach, format_budget_rows
from cmdpfast._problem.criteria import FiniteHorizon
from cmdpfast._problem.factored_form import build_form
from cmdpfast._problem.problem import Problem, check_problem
from cmdpfast._transforms.problem_changes import replace_objective
from cmdpfast._transforms.reach_flags import FlagProduct
from cmdpfast._transforms.uniformisation import Uniformisation
lazy from cmdpfast._results.action_values import compute_action_values
lazy from cmdpfast._risk.envelope.evaluation import IntervalMixture
lazy from cmdpfast._risk.refinement import Predicates, bracket_risks
lazy from cmdpfast._transforms.ratios import divide_returns, expand_ratios

FEASIBILITY_LABELS = {True: "feasible", False: "not feasible", None: "undecided"}


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Tabular):
    """The exact returns of a policy.

    Under `Total`, a divergent sum is infinite. A sum that oscillates without a limit is NaN in
    `returns`; `evaluate` raises if it is the objective or a constraint.

    Attributes
    ----------
    problem : Problem
    value : float
        The objective. Where a risk needs a grid, this and `achieved` are the safe ends of
        `brackets`.
    achieved : (constraints,) ndarray
    feasible : bool or None
        Whether every constraint holds, and the policy terminates if required. None if undecided,
        because a limit lies within the narrowest bracket that could be computed.
    brackets : (1 + constraints, 2) ndarray
        Lower and upper bounds on `value` and on each of `achieved`. They differ only where a
        risk needs a grid.
    """

    problem: Problem = field(repr=False)
    policy: BasePolicy = field(repr=False)
    value: float
    achieved: FloatArray
    feasible: bool | None
    brackets: FloatArray = field(repr=False)
    _threads: int | None = field(repr=False)
    _occupancy: FloatArray | None = field(repr=False)

    @cached_property
    def returns(self) -> Mapping[str, float]:
        """The expected sum of each of the model's signals that the criterion can sum."""
        names = self.problem._summable_signals
        returns = self._compute_quantity(lambda result: result.expectations.returns, *names)
        return dict(zip(names, returns[len(returns) - len(names) :].tolist(), strict=True))

    @cached_property
    def occupancy(self) -> FloatArray:
        """(pairs,) or (steps, pairs) The occupancy measure under the criterion."""
        if self._occupancy is not None:
            return set_read_only(self._occupancy)
        row_occupancy = self._compute_quantity(lambda result: result.occupancy())
        return set_read_only(self.problem.model._to_pairs(row_occupancy))

    @cached_property
    def state_values(self) -> FloatArray:
        """(states,) The objective for an episode that starts in each state.

        A ratio is NaN where its denominator is not positive.
        """
        objective = self.problem.objective
        if 0 in self.problem._risks:
            hint = "evaluate a model whose initial state is the state of interest"
            raise ValueError(f"state_values is undefined for risk objective {objective}; {hint}")
        if isinstance(objective, Ratio):
            numerators, denominators = map(self._compute_part_values, objective._parts)
            return np.where(denominators > 0, numerators, np.nan) / denominators
        values = self._compute_quantity(lambda result: result.state_values())
        if isinstance(objective, Reach):  # a start in the set counts
            return values + self.problem.model._build_state_mask(objective.states)
        return values

    @cached_property
    def action_values(self) -> FloatArray:
        """(pairs,) or (steps, pairs) The objective if a pair is taken once, and then the policy.

        Under `Average` they are relative values, whose long-run mean is 0. Under `FiniteHorizon`
        they count from their own step. A forbidden pair has the worst value, an infinity.
        """
        return run_job(
            lambda c: compute_action_values(self.problem, self.policy, c.backend), self._threads
        )

    def _compute_part_values(self, part: Constraint) -> FloatArray:
        problem = replace_objective(self.problem, part, upwards=True)
        return replace(self, problem=problem).state_values

    def __repr__(self) -> str:
        text = f"value {format_bracket(self.brackets[0], '.8g')}"
        if self.problem.subject_to:
            text += f", achieved {format_list(self.brackets[1:], format_bracket)}"
        return f"<Evaluation: {FEASIBILITY_LABELS[self.feasible]}, {text}>"

    def __str__(self) -> str:
        return self._build_report().to_text()

    def _build_report(self) -> Report:
        lines = [f"{FEASIBILITY_LABELS[self.feasible]}: {format_objective(self.problem)}"]
        lines.append(f"value  {format_bracket(self.brackets[0], '.8g')}")
        rows = format_budget_rows(self.problem.subject_to, self.achieved)
        for row, bracket in zip(rows, self.brackets[1:], strict=True):
            row[-1] = format_bracket(bracket)
        return Report(lines, ["constraint", "budget", "achieved"], rows)

    def _get_table_builders(self) -> TableBuilders:
        model = self.problem.model
        states = np.arange(model.n_states - len(model._names.twins))
        return {
            "summary": lambda: build_measure_table(self.problem, self.value, self.achieved),
            "policy": self.policy._build_table,
            "occupancy": lambda: build_occupancy_table(model, self.occupancy),
            "returns": lambda: {
                "signal": to_label_array(self.returns),
                "value": np.array(list(self.returns.values())),
            },
            "state_values": lambda: {
                **frames.build_state_columns(model, states),
                "value": self.state_values[states],
            },
        }

    def _compute_quantity(
        self, get: Callable[[PolicyEvaluation], FloatArray], *names: str
    ) -> FloatArray:
        def evaluate_quantity(context: SolveContext) -> FloatArray:
            extra = [Expected(name) for name in names]
            return get(_evaluate_means(self.problem, self.policy, context.backend, extra)[1])

        return run_job(evaluate_quantity, self._threads)


@dataclass(frozen=True, eq=False)
class EvaluatedPolicy:
    """A policy's returns on a problem, with a bracket around each."""

    problem: Problem
    certifier: Certifier
    evaluation: PolicyEvaluation
    brackets: FloatArray  # (measures, 2)

    @classmethod
    def from_policy(
        cls,
        problem: Problem,
        policy: BasePolicy,
        backend: Backend,
        predicates: Predicates = None,
        known: FloatArray | None = None,
    ) -> EvaluatedPolicy:
        """Evaluate `policy`, refining each risk's bracket to decide its limit and `predicates`.

        `known` is as in `from_interval_mixture`.
        """
        if problem._risks and (split := _split_signal_flags(problem.model, policy)):
            product, inner_policy = split  # on which a `Chance` of a flag is linear, and so exact
            arguments = product.map_problem(problem), inner_policy, backend, predicates, known
            inner = cls.from_policy(*arguments)
            return replace(
                inner, problem=problem, evaluation=project_evaluation(product, inner.evaluation)
            )
        if has_interval_policy(policy):
            mixture = build_interval_mixture(problem, policy, backend)
            return cls.from_interval_mixture(mixture, predicates, known=known)
        certifier, evaluation = _evaluate_means(problem, policy, backend)
        means = evaluation.expectations
        if not problem._risks:
            return cls(problem, certifier, evaluation, means.returns[:, None].repeat(2, axis=1))
        expectations, brackets = bracket_risks(problem, policy, means, backend, predicates)
        return cls(problem, certifier, replace(evaluation, expectations=expectations), brackets)

    @classmethod
    def from_interval_mixture(
        cls,
        mixture: IntervalMixture,
        predicates: Predicates = None,
        safe_ends: FloatArray | None = None,
        known: FloatArray | None = None,
        narrows_brackets: bool = True,
    ) -> EvaluatedPolicy:
        """`safe_ends` are the bounds on the policy's own grid, if they are already computed.

        `known` has (measures, 2) brackets that hold if the policy is feasible.
        Without `narrows_brackets`, a grid is refined only to decide a comparison.
        """
        problem, estimates = mixture.problem, mixture.estimate_returns()
        certifier = create_certifier(mixture.form, mixture.backend)
        expectations, brackets = mixture.bracket_measures(
            estimates.expectations, predicates, safe_ends, known, narrows_brackets
        )
        return cls(problem, certifier, replace(estimates, expectations=expectations), brackets)

    def decide_feasibility(self) -> bool | None:
        """None if the brackets' conservative ends are infeasible, but their other ends are not."""
        expectations = self.evaluation.expectations
        if not self.certifier.form.list_violations(expectations):
            return True
        lows, highs = self.brackets.T
        other_ends = np.where(expectations.returns == lows, highs, lows)
        optimistic = replace(expectations, returns=other_ends)
        return False if self.certifier.form.list_violations(optimistic) else None

    def compute_occupancy(self) -> FloatArray:
        return self.problem.model._to_pairs(self.evaluation.occupancy())


def _split_signal_flags(model: Model, policy: BasePolicy) -> tuple[FlagProduct, BasePolicy] | None:
    """The product and the policy on it, if all components have the same flags, some of signals."""
    weights, components, triggers = zip(*flatten_policy(policy), strict=True)
    keys = {tuple(x if isinstance(x, str) else x.tobytes() for x in each) for each in triggers}
    if len(keys) > 1 or not any(isinstance(trigger, str) for trigger in triggers[0]):
        return None
    inner = MixedPolicy(weights, components) if len(components) > 1 else components[0]
    return FlagProduct(model, triggers[0]), inner


def _evaluate_means(
    problem: Problem, policy: BasePolicy, backend: Backend, extra: Sequence[Constraint] = ()
) -> tuple[Certifier, PolicyEvaluation]:
    """Evaluate `policy`, with each risk replaced by its mean. The certifier has the limits."""
    if has_interval_policy(policy):
        mixture = build_interval_mixture(problem, policy, backend, extra)
        return create_certifier(mixture.form, backend), mixture.estimate_returns(is_graded=True)
    if problem._ratios:
        certifier, inner = _evaluate_means(expand_ratios(problem), policy, backend, extra)
        return certifier, replace(inner, expectations=divide_returns(problem, inner.expectations))
    uniformisation = Uniformisation(problem)
    mapped = uniformisation.map_policy(policy)
    certifier, inner = _evaluate_with_flags(uniformisation.problem, mapped, backend, extra)
    return certifier, replace(
        inner, occupancy=lambda: uniformisation.project_occupancy(inner.occupancy())
    )


def build_interval_mixture(
    problem: Problem, policy: BasePolicy, backend: Backend, extra: Sequence[Constraint] = ()
) -> IntervalMixture:
    if problem._ratios:
        reason = "a policy that tracks a real-valued sum cannot be evaluated on a Ratio"
        raise TypeError(f"{reason}; evaluate its numerator and denominator, or use simulate")

    def evaluate_exactly(component: BasePolicy) -> PolicyEvaluation:
        return _evaluate_means(problem, component, backend, extra)[1]

    return IntervalMixture(problem, policy, backend, evaluate_exactly, extra)


def _evaluate_with_flags(
    problem: Problem, policy: BasePolicy, backend: Backend, extra: Sequence[Constraint]
) -> tuple[Certifier, PolicyEvaluation]:
    """Evaluate `policy` through the product with its flags."""
    if isinstance(policy, MixedPolicy) and policy._has_flags:  # each component has its own product
        parts = []
        for weight, component in zip(policy.weights, policy.components, strict=True):
            if weight > 0:
                certifier, part = _evaluate_with_flags(problem, component, backend, extra)
                parts.append((weight, part))
        return certifier, mix_evaluations(parts)
    if isinstance(policy, FlaggedPolicy):
        product = FlagProduct(problem.model, policy._triggers)
        flagged_problem = product.map_problem(problem)
        certifier, inner = _evaluate_with_flags(flagged_problem, policy.inner, backend, extra)
    else:
        product = FlagProduct.from_problem(problem)
        form = build_form(product.map_problem(problem), extra, explicit=not is_markov(policy))
        certifier = create_certifier(form, backend)
        if isinstance(policy, TimedPolicy) and policy._partial:
            certifier = restrict_to_reachable(certifier)
        inner = certifier.evaluate_policy(product.map_policy(policy))
    return certifier, project_evaluation(product, inner)


def evaluate(problem: Problem, policy: BasePolicy, *, threads: int | None = None) -> Evaluation:
    """Compute a policy's returns exactly, by solving for its occupancy measure.

    Parameters
    ----------
    problem : Problem
    policy : policy
        Of any kind, for the problem's model or one with the same pairs.
    threads : int, optional
        As in `solve`.
    """
    check_problem(problem)
    check_policy(policy, problem.model)

    def build_evaluation(context: SolveContext) -> Evaluation:
        evaluated = EvaluatedPolicy.from_policy(problem, policy, context.backend)
        expectations = evaluated.evaluation.expectations
        if not expectations.accurate:
            raise ArithmeticError(f"policy evaluation is ill-conditioned under {problem.criterion}")
        if np.isnan(expectations.returns).any():
            name = problem._measures[int(np.isnan(expectations.returns).argmax())].name
            reason = "it oscillates in a recurrent class of the policy; use Discounted or Average"
            raise ValueError(f"the sum of {name!r} does not converge: {reason}")
        is_timed = isinstance(problem.criterion, FiniteHorizon)  # then the occupancy can be large
        is_deferred = is_timed or problem.model._dynamics.is_factored or has_interval_policy(policy)
        occupancy = None if is_deferred else evaluated.compute_occupancy()
        value, achieved = float(expectations.returns[0]), expectations.returns[1:]
        feasible, brackets = evaluated.decide_feasibility(), evaluated.brackets
        return Evaluation(problem, policy, value, achieved, feasible, brackets, threads, occupancy)

    return run_job(build_evaluation, threads)


def build_measure_table(problem: Problem, value: float, achieved: FloatArray) -> Columns:
    """A row for the objective, and one for each constraint."""
    limits = np.array([(measure.lower, measure.upper) for measure in problem._measures])
    lower, upper = np.where(np.isinf(limits), np.nan, limits).T
    roles = [formatting.format_sense(problem)] + ["constraint"] * len(problem.subject_to)
    names = [measure.name for measure in problem._measures]
    labels = {"role": to_label_array(roles), "measure": to_label_array(names)}
    return labels | {"at_least": lower, "at_most": upper, "achieved": np.append(value, achieved)}


def build_occupancy_table(model: Model, occupancy: FloatArray) -> Columns:
    steps, pairs = np.divmod(np.arange(occupancy.size), model.n_pairs)
    step_column = {"step": steps} if occupancy.ndim == 2 else {}
    return step_column | frames.build_pair_columns(model, pairs) | {"occupancy": occupancy.ravel()}


def concatenate_model_tables(names: Sequence[Hashable] | None, parts: Iterable[Columns]) -> Columns:
    """Concatenate one table per model, with a "model" column."""
    tables = list(parts)
    for name in {name for table in tables for name in table}:
        # Keep one model's integer labels from being cast to another model's floats.
        if len({table[name].dtype for table in tables if name in table}) > 1:
            tables = [t | {name: t[name].astype(object)} if name in t else t for t in tables]
    row_counts = list(map(frames.count_rows, tables))
    models = to_label_array(names or range(len(tables))).repeat(row_counts)
    return {"model": models} | frames.concatenate_tables(tables)
