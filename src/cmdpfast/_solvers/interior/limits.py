"""The finite limits of a problem's constraints, as a list of inequalities and equalities."""

from dataclasses import dataclass

import numpy as np

from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._problem.standard_form import LagrangianForm
from cmdpfast._solvers.interior.band_ordering import Indices
from cmdpfast._solvers.restricted_master import MAX_SCALE_RATIO


@dataclass(frozen=True, eq=False)
class Limits:
    """Each is ``sign * returns[term] <= sign * value``, or the same with equality."""

    terms: Indices
    signs: FloatArray
    values: FloatArray
    is_equality: BoolArray
    constraint_count: int

    @classmethod
    def from_form(
        cls, form: LagrangianForm, splits_equalities: bool, keys: Indices | None = None
    ) -> Limits:
        """The limits of `form`, in the order of their terms' `keys` if there are any."""
        count, is_equality = (
            form.constraint_count,
            (form.lower == form.upper) & (not splits_equalities),
        )
        values = np.append(form.upper, np.where(is_equality, -np.inf, form.lower))
        sides = np.flatnonzero(np.isfinite(values))
        if keys is not None:
            sides = sides[np.argsort(keys[1 + sides % count], kind="stable")]
        signs = np.where(sides < count, 1.0, -1.0)
        return cls(1 + sides % count, signs, values[sides], is_equality[sides % count], count)

    def compute_violation_units(self, term_scales: FloatArray) -> tuple[float, FloatArray]:
        """A unit of violation, and its size in each limit when terms are divided by `term_scales`.

        Violations are compared in the signals' own units, as in the restricted master.
        """
        scales = term_scales[self.terms]
        return float(scales.min()), (scales.min() / scales).clip(1 / MAX_SCALE_RATIO)

    def combine_multipliers(self, multipliers: FloatArray) -> FloatArray:
        """(constraints,) The signed multipliers, from one for each limit."""
        signed = np.bincount(self.terms - 1, self.signs * multipliers, self.constraint_count)
        return signed.astype(float)
