"""Constraints on the expected returns of a policy, and the base class of risk measures."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

from cmdpfast._core.scalar_validation import validate_count, validate_real

MIN_PERCENTAGE = 2.0  # a limit on a probability from here up is a mistyped percentage


@dataclass(frozen=True)
class _BaseConstraint:
    """The limits that every kind of constraint takes."""

    _: KW_ONLY
    at_most: float | None = None
    at_least: float | None = None
    equal_to: float | None = None

    def __post_init__(self) -> None:
        limits = self._get_limits()
        for name, limit in limits.items():
            object.__setattr__(self, name, validate_real(limit, name))
        if self.equal_to is not None and len(limits) > 1:
            raise ValueError(f"{self} combines equal_to with at_most or at_least; remove one")
        if self.lower > self.upper or self.lower == math.inf or self.upper == -math.inf:
            reason = f"no finite value lies in [{self.lower}, {self.upper}]"
            raise ValueError(f"{self} has an empty interval: {reason}; correct the limits")

    @property
    def name(self) -> str:
        """A short label for the measured quantity."""
        raise NotImplementedError

    @property
    def lower(self) -> float:
        """The lower limit, or -inf."""
        limit = self.at_least if self.equal_to is None else self.equal_to
        return -math.inf if limit is None else limit

    @property
    def upper(self) -> float:
        """The upper limit, or inf."""
        limit = self.at_most if self.equal_to is None else self.equal_to
        return math.inf if limit is None else limit

    @property
    def _is_range(self) -> bool:
        """Whether both limits are finite."""
        return self.lower > -math.inf and self.upper < math.inf

    def _get_limits(self) -> dict[str, float]:
        limits = {"at_least": self.at_least, "at_most": self.at_most, "equal_to": self.equal_to}
        return {name: limit for name, limit in limits.items() if limit is not None}

    def _replace_fields(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def _format_call(self, *arguments: str, **keywords: float | None) -> str:
        keywords |= self._get_limits()
        pairs = [f"{name}={value!r}" for name, value in keywords.items() if value is not None]
        return f"{type(self).__name__}({', '.join([*arguments, *pairs])})"


@dataclass(frozen=True, repr=False)
class SumConstraint(_BaseConstraint):
    """The base class of the measures of a signal's sum, which may have its own discount."""

    signal: str
    _: KW_ONLY
    discount: float | None = None

    def __post_init__(self) -> None:
        _check_signal_name(self.signal)
        if self.discount is not None:
            discount = validate_real(self.discount, "discount")
            if not 0 <= discount <= 1:
                raise ValueError(f"discount must be from 0 to 1, not {discount}")
            object.__setattr__(self, "discount", discount)
        super().__post_init__()

    @property
    def _discount_suffix(self) -> str:
        """The end of `name` that distinguishes sums of one signal with different discounts."""
        return "" if self.discount is None else f" (discount {self.discount:.12g})"

    def _format_call(self, *arguments: str, **keywords: float | None) -> str:
        return super()._format_call(*arguments, **keywords, discount=self.discount)


@dataclass(frozen=True, repr=False)
class Expected(SumConstraint):
    """A budget on the expected sum of a signal, as the criterion sums it.

    Parameters
    ----------
    signal : str
    at_most, at_least, equal_to : float, optional
        Give one of them, or the first two for a range.
    step : int, optional
        Count only this step of a finite horizon, from 0, and do not discount it.
    discount : float, optional
        Under `FiniteHorizon`, this sum's own discount, from 0 to 1, final values included.
    """

    _: KW_ONLY
    step: int | None = None

    def __post_init__(self) -> None:
        if self.step is not None:
            object.__setattr__(self, "step", validate_count(self.step, "step", 0))
        super().__post_init__()
        if self.step is not None and self.discount is not None:
            raise ValueError(f"{self} counts one step, which is never discounted; omit discount=")

    @property
    def name(self) -> str:
        step_suffix = "" if self.step is None else f" at step {self.step}"
        return self.signal + step_suffix + self._discount_suffix

    def __repr__(self) -> str:
        return self._format_call(repr(self.signal), step=self.step)


@dataclass(frozen=True, repr=False, eq=False)
class Reach(_BaseConstraint):
    """The probability of ever being in a set of states, as a constraint or as an objective.

    A start in the set counts, and so does the state in which a finite horizon ends. It is never
    discounted. It works with `Total` and `FiniteHorizon`.

    Parameters
    ----------
    states : state, collection of states or (states,) array_like of bool
    at_most, at_least, equal_to : float, optional
        For a constraint, give one of them, or the first two for a range.
    """

    states: Any

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        states = list(self.states) if isinstance(self.states, Iterator) else copy.copy(self.states)
        object.__setattr__(self, "states", states)
        super().__post_init__()
        if self.at_most is not None and MIN_PERCENTAGE <= self.at_most < math.inf:
            hint = f"for {self.at_most:g}% it is {self.at_most / 100:g}"
            raise ValueError(f"at_most must be in [0, 1], not {self.at_most:g}; {hint}")

    def _replace_fields(self, **changes: Any) -> Self:
        clone = copy.copy(self)  # skips the percentage check, since a computed limit may be large
        vars(clone).update(changes)
        _BaseConstraint.__post_init__(clone)
        return clone

    @property
    def name(self) -> str:
        return f"reach {self._format_states()}"

    def _format_states(self) -> str:
        text = " ".join(repr(self.states).split())
        return text if len(text) <= 30 else "..."

    def __repr__(self) -> str:
        return self._format_call(self._format_states())


@dataclass(frozen=True, repr=False)
class Risk(SumConstraint):
    """The base class of risk measures: functions of the distribution of a signal's sum."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._get_limits()) > 1 or self.equal_to is not None:
            raise ValueError(f"{self} requires one limit, at_most or at_least; use two constraints")

    def _get_signed_limit(self, side: int) -> float:
        """The upper limit on ``side * risk``, where `side` is 1 if large sums are adverse."""
        return self.upper if side > 0 else -self.lower

    @property
    def _is_increasing(self) -> bool:
        """Whether the risk is nondecreasing in the sum."""
        return True


@dataclass(frozen=True, repr=False)
class Ratio(_BaseConstraint):
    """The ratio of two expected sums, as a constraint or as an objective.

    It is ``E[numerator] / E[denominator]``, not the expectation of a ratio. The denominator must be
    positive under every policy that the other constraints allow.

    ``Ratio("cost", Reach(goal))`` includes the cost of episodes that miss the goal. For the
    expected cost given that the goal is reached, pay the episode's whole cost on entering it.

    Parameters
    ----------
    numerator, denominator : str, Expected or Reach
        A signal's name, or a measure with no limit.
    at_most, at_least, equal_to : float, optional
        For a constraint, give one of them, or the first two for a range.

    Examples
    --------
    >>> Ratio("sold", "demand", at_least=0.95).name
    'sold / demand'
    """

    numerator: str | Expected | Reach
    denominator: str | Expected | Reach

    def __post_init__(self) -> None:
        for name, part in ("numerator", self.numerator), ("denominator", self.denominator):
            if not isinstance(part, str | Expected | Reach):
                raise TypeError(f"{name} must be a signal's name, Expected or Reach, not {part!r}")
            if not isinstance(part, str) and part._get_limits():
                raise ValueError(f"the {name} {part} has a limit; move it to subject_to")
        super().__post_init__()

    @property
    def name(self) -> str:
        return " / ".join(part.name for part in self._parts)

    @property
    def _parts(self) -> tuple[Expected | Reach, ...]:
        parts = self.numerator, self.denominator
        return tuple(Expected(part) if isinstance(part, str) else part for part in parts)

    def _subtract_level(self, level: float) -> Combination:
        """``numerator - level * denominator``, with no limit."""
        return Combination(self._parts, (1.0, -level))

    def __repr__(self) -> str:
        return self._format_call(repr(self.numerator), repr(self.denominator))


@dataclass(frozen=True)
class Combination(_BaseConstraint):
    """A weighted sum of measures, which only derived problems have."""

    parts: tuple[Expected | Reach, ...]
    weights: tuple[float, ...]
    scale: float = 0.0  # as in `Term`

    @property
    def name(self) -> str:
        terms = zip(self.weights, self.parts, strict=True)
        return " ".join(f"{weight:+.6g} {part.name}" for weight, part in terms)


def list_parts(measure: Constraint) -> tuple[Expected | Reach | Risk, ...]:
    """The measures that a ratio or a combination consists of, or else the measure itself."""
    if isinstance(measure, Combination):
        return measure.parts
    return measure._parts if isinstance(measure, Ratio) else (measure,)


def _check_signal_name(signal: object) -> None:
    if not isinstance(signal, str):
        raise TypeError(f"signal must be the name of one of the model's signals, not {signal!r}")


Linear = Expected | Reach | Combination  # those that are linear in the occupancy, as duality needs
Constraint = Linear | Ratio | Risk
type Constraints = Sequence[Constraint]


def get_own_discount(measure: Constraint) -> float | None:
    return measure.discount if isinstance(measure, SumConstraint) else None


def validate_constraints(subject_to: Any) -> tuple[Constraint, ...]:
    if isinstance(subject_to, str | Mapping) or not isinstance(subject_to, Iterable):
        is_single = isinstance(subject_to, _BaseConstraint)
        example = f"subject_to=[{subject_to if is_single else "Expected('cost', at_most=1)"}]"
        raise TypeError(f"subject_to must be a list, not {subject_to!r}: write {example}")
    return tuple(subject_to)


def format_budget(constraint: Constraint, format_spec: str = ".6g") -> str:
    lower, upper = format(constraint.lower, format_spec), format(constraint.upper, format_spec)
    if constraint.lower == constraint.upper:
        return f"= {upper}"
    if constraint.at_least is None:
        return f"<= {upper}"
    return f">= {lower}" if constraint.at_most is None else f"{lower} to {upper}"


def format_budget_rows(constraints: Constraints, *columns: Iterable[float]) -> list[list[str]]:
    """Each constraint's name and budget, and its value from each column."""
    texts = [[f"{number:.6g}" for number in column] for column in columns]
    return [[c.name, format_budget(c), *row] for c, *row in zip(constraints, *texts, strict=True)]
