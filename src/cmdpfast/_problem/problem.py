"""A model, a criterion, an objective and budgets."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

from cmdpfast._core import formatting
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import check_shape
from cmdpfast._core.formatting import HtmlReprMixin, Report, format_list, format_objective
from cmdpfast._model.model import Model
from cmdpfast._model.model_data import check_model
from cmdpfast._problem import constraints, criteria
from cmdpfast._problem.constraints import (
    Combination,
    Constraint,
    Expected,
    Ratio,
    Reach,
    Risk,
    SumConstraint,
    format_budget,
    get_own_discount,
)
from cmdpfast._problem.criteria import Average, Criterion, Discounted, FiniteHorizon, Total
from cmdpfast._problem.risk_measures import AlmostSure, Chance, CVaR, Spectral
from cmdpfast._problem.total_sums import check_total_sum

SUPPORTED_CRITERIA: dict[type, tuple[type, ...]] = {
    Expected: (Discounted, Total, Average, FiniteHorizon),
    Ratio: (Discounted, Total, Average, FiniteHorizon),
    Reach: (Total, FiniteHorizon),
    **dict.fromkeys((CVaR, Chance, AlmostSure, Spectral), (Discounted, Total, FiniteHorizon)),
}

BYTES_PER_ENTRY = 100  # a solve's derived models, policy systems and arrays over rows
BYTES_PER_STATE = 1_000  # its vectors, and the factors of a grid's policy
BYTES_PER_STATE_AND_LIMIT = 50  # the actions and occupancies of each constraint's columns


@dataclass(frozen=True, eq=False, repr=False)
class Problem(HtmlReprMixin):
    """What to optimise, and within which budgets.

    Parameters
    ----------
    model : Model
    criterion : Discounted, Total, Average or FiniteHorizon
    maximize, minimize : str or measure
        Give one: a signal's name, or one of the measures below with no limit.
    subject_to : sequence of Expected, Ratio, Reach, CVaR, Chance, AlmostSure or Spectral
    """

    model: Model
    criterion: Criterion
    _: KW_ONLY
    maximize: str | Constraint | None = None
    minimize: str | Constraint | None = None
    subject_to: Sequence[Constraint] = ()

    def __post_init__(self) -> None:
        check_model(self.model)
        if not isinstance(self.criterion, Criterion):
            choices = "Discounted(discount), Total(), Average() or FiniteHorizon(steps)"
            raise TypeError(f"criterion must be {choices}, not {self.criterion!r}")
        _check_transition_steps(self.model, self.criterion)
        if (self.maximize is None) == (self.minimize is None):
            found = f"maximize={self.maximize!r}, minimize={self.minimize!r}"
            raise ValueError(f"exactly one of maximize and minimize is required; got {found}")
        object.__setattr__(self, "subject_to", constraints.validate_constraints(self.subject_to))
        for measure in self._measures:
            self._check_measure(measure)
        self._check_durations()
        if self._ratios and self._risks:
            ratio, risk = next(iter(self._ratios.values())), next(iter(self._risks.values()))
            hint = "limit Expected of the signal numerator - budget * denominator to 0 instead"
            raise ValueError(f"{ratio} cannot be combined with the risk {risk}; {hint}")
        if self.objective._get_limits():
            raise ValueError(f"the objective {self.objective} has a limit; move it to subject_to")
        for constraint in self.subject_to:
            if not constraint._get_limits():
                raise ValueError(f"{constraint} has no limit; set at_most, at_least or equal_to")
        labels = self.model._names.state_labels
        object.__setattr__(self, "criterion", criteria.align_final(self.criterion, labels))
        for name, values in criteria.get_final(self.criterion).items():
            self._check_signal(name)
            hint = "pass one value for each state"
            check_shape(values, (self.model.n_states,), f"final[{name!r}]", hint)

    @cached_property
    def objective(self) -> Constraint:
        """What is maximised or minimised, as a measure with no limit."""
        objective = self.minimize if self.maximize is None else self.maximize
        assert objective is not None
        return Expected(objective) if isinstance(objective, str) else objective

    def __repr__(self) -> str:
        budgets = format_list(self.subject_to, lambda limit: f"{limit.name} {format_budget(limit)}")
        states = formatting.format_count(self.model.n_states, "state")
        return f"<Problem on {states}: {format_objective(self)}; budgets {budgets}>"

    def _build_report(self) -> Report:
        lines = [f"Problem: {format_objective(self)}", formatting.format_title(self.model)]
        rows = constraints.format_budget_rows(self.subject_to)
        return Report(lines, ["constraint", "budget"], rows)

    @property
    def _measures(self) -> tuple[Constraint, ...]:
        return (self.objective, *self.subject_to)

    @property
    def _risks(self) -> dict[int, Risk]:
        """The risk measures, by their index in `_measures`."""
        return {k: m for k, m in enumerate(self._measures) if isinstance(m, Risk)}

    @cached_property
    def _ratios(self) -> dict[int, Ratio]:
        """The ratios, by their index in `_measures`."""
        return {k: m for k, m in enumerate(self._measures) if isinstance(m, Ratio)}

    @property
    def _has_durations(self) -> bool:
        """Whether the returns depend on how long each step takes."""
        if isinstance(self.criterion, Average) and self.criterion.duration is not None:
            return True
        return self.model._exit_rates is not None and not isinstance(self.criterion, Total)

    def _get_durations(self) -> FloatArray:
        """(rows,) The mean duration of each step, if `_has_durations`."""
        if (holding_times := self.model._holding_times) is not None:
            return holding_times
        assert isinstance(self.criterion, Average)
        assert self.criterion.duration is not None
        return self.model._signals[self.criterion.duration].expected

    @property
    def _pass_entry_count(self) -> int:
        """The transition entries that one pass of dynamic programming reads."""
        steps = self.criterion.steps if isinstance(self.criterion, FiniteHorizon) else 1
        return self.model._dynamics.entry_count * steps

    def _estimate_solve_bytes(self) -> int:
        """A high estimate of a solve's peak memory, including factorisations and columns."""
        bytes_per_state = BYTES_PER_STATE + BYTES_PER_STATE_AND_LIMIT * len(self.subject_to)
        state_bytes = self.model.n_states * bytes_per_state
        # Each set that can be left doubles the model.
        set_count = sum(isinstance(measure, constraints.Reach) for measure in self._measures)
        return (BYTES_PER_ENTRY * self._pass_entry_count + state_bytes) << set_count

    @property
    def _sense(self) -> float:
        """1 when maximising, and -1 when minimising."""
        return 1.0 if self.minimize is None else -1.0

    def _get_discount(self, k: int) -> float:
        """The discount of the sum that the measure at index `k` refers to."""
        discount = get_own_discount(self._measures[k])
        return self.criterion.discount if discount is None else discount

    def _get_sum_problem(self, k: int) -> Problem:
        """A problem whose criterion sums a signal as the measure at index `k` does."""
        measure, discount = self._measures[k], self._get_discount(k)
        if discount == self.criterion.discount:
            return self
        assert isinstance(self.criterion, FiniteHorizon)
        assert isinstance(measure, SumConstraint)
        criterion = replace(self.criterion, discount=discount)
        return Problem(self.model, criterion, maximize=measure.signal)

    def _get_tail_sign(self, k: int) -> int:
        """1 if larger sums are adverse for the risk at index `k`, else -1."""
        risk = self._risks[k]
        is_minimized = risk.at_most is not None if k else self.maximize is None
        return 1 if is_minimized == risk._is_increasing else -1

    @property
    def _summable_signals(self) -> list[str]:
        return [name for name in self.model._signals if can_sum(self.model, self.criterion, name)]

    def _check_durations(self) -> None:
        model, criterion = self.model, self.criterion
        duration = criterion.duration if isinstance(criterion, Average) else None
        if model._exit_rates is not None:
            if (
                isinstance(criterion, FiniteHorizon)
                or duration is not None
                or not criterion.discount
            ):
                hint = "use Average(), Total() or Discounted with a positive discount"
                raise ValueError(f"a model from rates does not support {criterion}; {hint}")
            for risk in self._risks.values():
                model._check_discrete_time(repr(risk))
        if duration is None:
            return
        self._check_measure(Expected(duration))
        model._dynamics.check_expandable("duration=")
        durations, layout = self._get_durations(), model._dynamics
        if (invalid := (durations <= 0) & ~model.terminal[layout.row_to_state]).any():
            row = int(invalid.argmax())
            state = model._get_state_id(layout.row_to_state[row])
            pair = f"state {state!r}, action {model._get_action_id(row)!r}"
            hint = "merge an instantaneous action with the one that follows it"
            cause = f"duration={duration!r} must have a positive mean, but it is {durations[row]:g}"
            raise ValueError(f"{cause} for {pair}; {hint}")

    def _check_measure(self, measure: Constraint) -> None:
        if isinstance(measure, Ratio | Combination):
            for part in constraints.list_parts(measure):
                self._check_measure(part)
            return
        supported = SUPPORTED_CRITERIA.get(type(measure))
        if supported is None:
            names = ", ".join(kind.__name__ for kind in SUPPORTED_CRITERIA)
            reason = f"a {type(measure).__name__} is neither an objective nor a constraint"
            raise TypeError(f"{reason}; use a signal's name, or one of {names}")
        if not isinstance(self.criterion, supported):
            names = " or ".join(kind.__name__ for kind in supported)
            raise ValueError(f"{measure} is not supported with {self.criterion}; use {names}")
        if isinstance(measure, Reach):
            self.model._build_state_mask(measure.states)
            return
        self._check_signal(measure.signal)
        _check_own_discount(measure, self.criterion)
        steps = self.criterion.steps if isinstance(self.criterion, FiniteHorizon) else 0
        if isinstance(measure, Expected) and measure.step is not None and measure.step >= steps:
            raise ValueError(f"{measure} requires a FiniteHorizon with steps > {measure.step}")
        if (count := self.model._signals[measure.signal].step_count) not in (None, steps):
            reason = f"the signal {measure.signal!r} has values for {count} steps"
            raise ValueError(f"{reason}; expected FiniteHorizon({count}), not {self.criterion}")
        if isinstance(measure, Risk) and isinstance(self.criterion, Total):
            check_total_sum(self.model, measure.signal)

    def _check_signal(self, name: str) -> None:
        if name not in (signals := list(self.model._signals)):
            matches = [signal for signal in signals if signal.lower() == str(name).lower()]
            hint = f"did you mean {matches[0]!r}?" if matches else f"the model has {signals}"
            raise ValueError(f"unknown signal {name!r}; {hint}")


def _check_transition_steps(model: Model, criterion: Criterion) -> None:
    count = model._transition_steps
    if count is not None and not (
        isinstance(criterion, FiniteHorizon) and criterion.steps == count
    ):
        reason = f"the model has per_step transitions for {formatting.format_count(count, 'step')}"
        raise ValueError(f"{reason}; expected FiniteHorizon({count}), not {criterion}")


def _check_own_discount(measure: SumConstraint, criterion: Criterion) -> None:
    if measure.discount in (None, criterion.discount) or isinstance(criterion, FiniteHorizon):
        return
    reason = f"{measure} has its own discount, which {criterion} does not support"
    raise ValueError(f"{reason}; use FiniteHorizon, or omit discount=")


def can_sum(model: Model, criterion: Criterion, name: str) -> bool:
    """Whether the model has this signal and, if it is time-varying, its length is the horizon."""
    steps = criterion.steps if isinstance(criterion, FiniteHorizon) else None
    return name in model._signals and model._signals[name].step_count in (None, steps)


def check_problem(problem: object) -> None:
    if not isinstance(problem, Problem):
        attribute = getattr(problem, "problem", None)
        hint = "build one with Problem(model, criterion, maximize=...)"
        if callable(attribute):
            hint = "use its .problem(name) for one model, or simulate it with a Controller"
        elif attribute is not None:
            hint = "pass its .problem"
        raise TypeError(f"problem must be a Problem, not a {type(problem).__name__}; {hint}")
