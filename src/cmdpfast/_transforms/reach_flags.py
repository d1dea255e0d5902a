"""The product of a model with one flag for each `Reach` set, which makes every such set closed.

A flag may instead record that a signal has been nonzero. Under `FiniteHorizon`, a `Chance` that the
sum of a one-signed signal passes 0 is then the `Reach` of the flagged states.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._core.array_types import BoolArray, FloatArray, Int64Array
from cmdpfast._model.model import Model
from cmdpfast._policies.policy import BasePolicy, FlaggedPolicy
from cmdpfast._policies.tables import FlagTrigger
from cmdpfast._problem.constraints import Combination, Constraint, Reach, list_parts
from cmdpfast._problem.criteria import FiniteHorizon, map_final
from cmdpfast._problem.discretisation import get_entry_values, get_final_values, is_stationary
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import Chance

MAX_PRODUCT_ENTRIES = 2**29  # the size limit of a model with flags: about 6 GB of transitions


def compute_state_flags(sets: Sequence[FlagTrigger], states: int) -> Int64Array:
    """(states,) The flags set on entering each state: bit i stands for ``sets[i]``."""
    bits = np.zeros(states, np.int64)
    for bit, inside in enumerate(sets):
        if not isinstance(inside, str):
            bits[inside] |= 1 << bit
    return bits


def is_nonzero_event(problem: Problem, measure: Constraint) -> bool:
    """Whether `measure` is the probability that its signal is nonzero in some step."""
    model, criterion = problem.model, problem.criterion
    if not (isinstance(measure, Chance) and isinstance(criterion, FiniteHorizon)):
        return False
    discount = criterion.discount if measure.discount is None else measure.discount
    if measure._threshold or not discount or not is_stationary(model, measure.signal):
        return False
    low, high = model._signals[measure.signal].compute_range()
    has_sign = low >= 0 if measure._is_increasing else high <= 0
    return has_sign and not get_final_values(model, criterion, measure.signal).any()


class FlagProduct:
    """One copy of the model for each combination of flags; with no sets, the model itself."""

    def __init__(self, original: Model, sets: Sequence[FlagTrigger]) -> None:
        self.original, self.sets, self.copies = original, tuple(sets), 1 << len(sets)
        entry_count = sum(stage.entry_count for stage in original._dynamics.distinct_stages)
        if self.sets and self.copies * entry_count > MAX_PRODUCT_ENTRIES:
            need = f"{len(sets)} non-absorbing Reach sets require {self.copies:,} copies"
            limit = f"over the limit of {MAX_PRODUCT_ENTRIES:,} outcomes"
            hint = "use fewer sets, or make their states terminal"
            raise ValueError(f"{need} of the model, {limit}; {hint}")
        for name in self.sets:
            if isinstance(name, str) and not (
                name in original._signals and is_stationary(original, name)
            ):
                required = "a model with that signal, and with neither it nor transitions per_step"
                raise ValueError(f"a policy that flags the signal {name!r} requires {required}")
        self._bits = compute_state_flags(self.sets, original.n_states)
        self.model = self._build_product() if self.sets else original

    @classmethod
    def from_problem(cls, problem: Problem, signals: Sequence[str] = ()) -> FlagProduct:
        """With the flags that the problem's `Reach` sets need, and then those of `signals`."""
        model, dynamics, sets = problem.model, problem.model._dynamics, {}
        for measure in chain.from_iterable(map(list_parts, problem._measures)):
            if isinstance(measure, Reach):
                inside = model._build_state_mask(measure.states)
                outside, rows = ~inside * 1.0, inside[dynamics.row_to_state]
                if any((stage.matrix @ outside)[rows].any() for stage in dynamics.distinct_stages):
                    sets[inside.tobytes()] = inside
        return cls(model, [*sets.values(), *signals])

    def _build_product(self) -> Model:
        original, copies = self.original, self.copies
        dynamics = original._dynamics.map_stages(self._build_product_stage)
        signals = {name: signal.tile(copies) for name, signal in original._signals.items()}
        initial = np.zeros(dynamics.state_count)
        initial[self.starts] = original.initial
        flags = np.arange(copies)[:, None]
        terminal = original.terminal & (flags | self._bits == flags)
        return Model._from_dynamics(dynamics, signals, initial, terminal.ravel())

    def _build_product_stage(self, source: Dynamics) -> Dynamics:
        copies = self.copies
        flags = np.arange(copies, dtype=np.int32)[:, None]
        next_flags = flags | self._bits.astype(np.int32)[source.successors]
        for bit, name in enumerate(self.sets):
            if isinstance(name, str):
                next_flags[:, get_entry_values(self.original, name) != 0] |= 1 << bit
        state_starts = flags * source.row_count + source.state_ptr[:-1]
        row_starts = flags.astype(np.int64) * source.entry_count + source.row_ptr[:-1]
        state_ptr = np.append(state_starts, np.int32(copies * source.row_count))
        row_ptr = np.append(row_starts, copies * source.entry_count)
        successors = (next_flags * source.state_count + source.successors).ravel()
        return Dynamics(state_ptr, row_ptr, successors, np.tile(source.probabilities, copies))

    @property
    def starts(self) -> Int64Array:
        """Each state's copy for an episode that starts there."""
        return self._bits * len(self._bits) + np.arange(len(self._bits))

    def map_problem(self, problem: Problem) -> Problem:
        """The same problem on the product."""
        if not self.sets:
            return problem
        criterion = map_final(problem.criterion, lambda _, values: np.tile(values, self.copies))
        objective, *constraints = (
            self._map_event(measure)
            if is_nonzero_event(problem, measure)
            else self._map_measure(measure)
            for measure in problem._measures
        )
        objective_kwargs = {"minimize" if problem.maximize is None else "maximize": objective}
        return Problem(self.model, criterion, subject_to=constraints, **objective_kwargs)

    def _map_event(self, measure: Constraint) -> Constraint:
        assert isinstance(measure, Chance)
        for bit, name in enumerate(self.sets):
            if isinstance(name, str) and name == measure.signal:
                return Reach(self._find_flagged_states(bit), **measure._get_limits())
        return measure

    def _find_flagged_states(self, bit: int) -> BoolArray:
        is_set = (np.arange(self.copies) >> bit & 1).astype(np.bool_)
        return is_set.repeat(self.original.n_states)

    def _map_measure(self, measure: Constraint) -> Constraint:
        if isinstance(measure, Combination):
            return measure._replace_fields(parts=tuple(map(self._map_measure, measure.parts)))
        if not isinstance(measure, Reach):
            return measure
        inside = self.original._build_state_mask(measure.states)
        for bit, flagged in enumerate(self.sets):
            if np.array_equal(inside, flagged):
                return measure._replace_fields(states=self._find_flagged_states(bit))
        return measure._replace_fields(states=np.tile(inside, self.copies))

    def map_policy(self, policy: BasePolicy) -> BasePolicy:
        """Replicate a policy that has no flags in every copy of the model."""
        return policy._tile_states(self.model, self.copies) if self.sets else policy

    def lift_policy(self, policy: BasePolicy) -> BasePolicy:
        """A policy on the product, as one on the original model."""
        if not self.sets:
            return policy
        masks = [inside for inside in self.sets if not isinstance(inside, str)]
        signals = [name for name in self.sets if isinstance(name, str)]
        return FlaggedPolicy(self.original, masks, policy, signals)

    def project_occupancy(self, occupancy: FloatArray) -> FloatArray:
        """Sum the occupancy over the copies of each row."""
        if not self.sets:
            return occupancy
        shape = *occupancy.shape[:-1], self.copies, self.original._dynamics.row_count
        return np.asarray(occupancy.reshape(shape).sum(axis=-2))
