"""Policies, and the agents that run them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property, partial
from operator import attrgetter
from types import SimpleNamespace as Memory
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.dynamics import sample_index
from cmdpfast._core.array_types import AnyArray, BoolArray, FloatArray
from cmdpfast._core.array_validation import set_read_only
from cmdpfast._core.formatting import format_count, format_list
from cmdpfast._core.scalar_validation import validate_real
from cmdpfast._model.frames import Columns, TableBuilders, Tabular
from cmdpfast._model.model import Model
from cmdpfast._model.model_data import check_model
from cmdpfast._policies import tables, validation
from cmdpfast._policies.tables import FlagTrigger, TableChunks
from cmdpfast._problem.discretisation import CostDiscretizer

MAX_CHUNK_ROWS = 10_000  # steps share a chunk of a table up to about this size

# One episode of a policy: called once a step with the state's index, it returns a row. It is a
# `partial` and never a closure, so that a copy of an agent has its own state.
_RowSampler = Callable[[int], int]
type _Table = sp.csr_array[np.float64]
type _Completion = Callable[[_Table], _Table]
Observations = dict[str, float]  # the signals that the agent has observed since its last action


class Agent:
    """One episode of a policy. Get one from `policy.start(rng)`.

    A copy or a pickle resumes from the same step, and leaves the original unchanged.
    """

    def __init__(self, model: Model, sampler: _RowSampler, observations: Observations) -> None:
        self._model, self._sampler, self._observations = model, sampler, observations

    def act(self, state: Any) -> Hashable:
        """The action for this step, in the model's own ids; None in a terminal state with none."""
        row = self._sampler(self._model._get_state_index(state))
        self._observations.clear()
        return self._model._get_action_id(row)

    def observe(self, signals: Mapping[str, float]) -> None:
        """Report the signals of the last step. Only a policy with a running cost needs them."""
        if not hasattr(signals, "keys"):
            expected = "a mapping of signal names to values, such as {'cost': 1.0}"
            raise TypeError(f"signals must be {expected}, not a {type(signals).__name__}")
        self._observations.update(signals)

    def __copy__(self) -> Self:
        return deepcopy(self, {id(self._model): self._model})

    def __repr__(self) -> str:
        return f"<Agent on {format_count(self._model.n_states, 'state')}>"


def read_observation(observations: Observations, signal: str) -> float:
    """The value of `signal` that the agent observed in the last step."""
    if signal not in observations:
        hint = f"after each step, call agent.observe({{{signal!r}: value}})"
        raise ValueError(f"this policy requires the running sum of {signal!r}; {hint}")
    value = validate_real(observations[signal], f"the observed {signal!r}")
    if math.isinf(value):
        raise ValueError(f"the observed {signal!r} is {value}; pass a finite number")
    return value


class BasePolicy(Tabular, ABC):
    """The base class of all policies. Each has the `model` that it acts on."""

    model: Model
    _meters: tuple[CostDiscretizer, ...] = ()  # of the running sums that it acts on
    _has_flags = False

    def start(self, rng: np.random.Generator | int | None = None) -> Agent:
        """Begin an episode, drawing random choices from a generator or a seed."""
        observations: Observations = {}
        sampler = self._create_sampler(np.random.default_rng(rng), observations)
        return Agent(self.model, sampler, observations)

    @abstractmethod
    def _create_sampler(self, rng: np.random.Generator, observations: Observations) -> _RowSampler:
        """The sampler of one episode, which may read the agent's `observations` at each step."""

    def _iter_components(self) -> Iterator[PolicyComponent]:
        yield 1.0, self, ()

    def _tile_states(self, model: Model, copies: int) -> BasePolicy:
        """The same policy, which has no flags, in each copy of the states that make up `model`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        states = format_count(self.model.n_states, "state")
        return f"<{type(self).__name__} on {states}: {self._format_summary()}>"

    @abstractmethod
    def _format_summary(self) -> str: ...

    def _get_table_builders(self) -> TableBuilders:
        return {"policy": self._build_preview}

    def _build_preview(self, count: int | None = None) -> Columns:
        components = [(w, p._iter_table_chunks(), sets) for w, p, sets in self._iter_components()]
        return tables.build_policy_table(self.model, components, count)

    def _iter_table_chunks(self) -> TableChunks:
        raise TypeError(f"tabular output is not supported for {type(self).__name__}")


class Policy(BasePolicy):
    """A stationary policy.

    Parameters
    ----------
    model : Model
    probabilities : (pairs,) array_like
        The probability of each pair's action in its state, in the order of the model's pairs.
    """

    def __init__(self, model: Model, probabilities: ArrayLike) -> None:
        check_model(model)
        rows = validation.parse_probabilities(model, probabilities)
        self.model, self._choices = model, model._dynamics.to_sparse_policy(rows)

    @classmethod
    def from_actions(cls, model: Model, actions: Mapping[Any, Any] | Iterable[Any]) -> Self:
        """The policy that takes one given action in each state.

        Parameters
        ----------
        model : Model
        actions : (states,) sequence, or mapping from states
            In the model's own ids or labels, as `Agent.act` gives them. Terminal states need none.
        """
        check_model(model)
        if model._grid_width is not None:
            return cls._from_choices(model, SparsePolicy(validation.find_grid_rows(model, actions)))
        return cls(model, validation.parse_actions(model, actions))

    @classmethod
    def _from_choices(cls, model: Model, choices: SparsePolicy) -> Self:
        policy = cls.__new__(cls)
        policy.model, policy._choices = model, choices
        return policy

    @classmethod
    def _from_rows(cls, model: Model, rows: FloatArray) -> Self:
        return cls._from_choices(model, model._dynamics.to_sparse_policy(rows))

    @cached_property
    def _rows(self) -> FloatArray:
        """(rows,) Each row's probability in its state."""
        rows, weights = np.zeros(self.model._dynamics.row_count), self._choices.probabilities
        rows[self._choices.rows] = 1 if weights is None else weights
        return set_read_only(rows)

    @cached_property
    def _support(self) -> tuple[AnyArray, FloatArray]:
        """The rows with positive probability, ascending, and their probabilities."""
        rows, weights = self._choices.rows, self._choices.probabilities
        assert rows is not None
        if weights is None:
            return rows, np.ones(len(rows))
        return (rows, weights) if weights.all() else (rows[weights > 0], weights[weights > 0])

    @cached_property
    def probabilities(self) -> FloatArray:
        """(pairs,) The probability of each pair's action in its state."""
        return set_read_only(self.model._to_pairs(self._rows))

    def _create_sampler(self, rng: np.random.Generator, observations: Observations) -> _RowSampler:  # noqa: ARG002
        return partial(self._sample_row, rng)

    def _sample_row(self, rng: np.random.Generator, state: int) -> int:
        rows, probabilities = self._support
        bounds = self.model._dynamics.state_ptr[state : state + 2]
        first, end = rows.searchsorted(bounds.astype(rows.dtype))
        return int(rows[first + sample_index(probabilities[first:end], rng)])

    def _tile_states(self, model: Model, copies: int) -> Policy:
        return Policy._from_rows(model, np.tile(self._rows, copies))

    def _iter_table_chunks(self) -> TableChunks:
        rows, probabilities = self._support
        yield {"row": rows, "probability": probabilities}

    def _format_summary(self) -> str:
        support_sizes = np.bincount(self.model._dynamics.find_states(self._support[0]))
        randomized_count = np.count_nonzero((support_sizes > 1) & ~self.model.terminal)
        return f"random in {randomized_count:,}" if randomized_count else "deterministic"


class MixedPolicy(BasePolicy):
    """One of several policies, drawn once at the start of an episode.

    Parameters
    ----------
    weights : (components,) array_like
        The probability of each.
    components : sequence of policies
    """

    def __init__(self, weights: ArrayLike, components: Sequence[BasePolicy]) -> None:
        self.components = tuple(components)
        self.weights = set_read_only(validation.validate_weights(weights, len(self.components)))
        for component in self.components:
            check_policy(component, getattr(self.components[0], "model", None))
        self.model = self.components[0].model
        self._has_flags = any(component._has_flags for component in self.components)

    @classmethod
    def _from_exact_weights(cls, weights: FloatArray, components: Sequence[BasePolicy]) -> Self:
        """Keep the read-only `weights`, whose last bits the constructor's rescaling may change."""
        policy = cls(weights, components)
        policy.weights = weights
        return policy

    def _create_sampler(self, rng: np.random.Generator, observations: Observations) -> _RowSampler:
        return self.components[sample_index(self.weights, rng)]._create_sampler(rng, observations)

    def _iter_components(self) -> Iterator[PolicyComponent]:
        for weight, component in zip(self.weights.tolist(), self.components, strict=True):
            for inner_weight, inner, sets in component._iter_components():
                yield weight * inner_weight, inner, sets

    def _tile_states(self, model: Model, copies: int) -> MixedPolicy:
        return MixedPolicy(self.weights, [p._tile_states(model, copies) for p in self.components])

    def _format_summary(self) -> str:
        return f"weights {format_list(self.weights, '{:.6g}'.format)}"


class TwoPhasePolicy(BasePolicy):
    """Follows `probabilities` until a random switch, drawn before each action, to `then`.

    Parameters
    ----------
    model : Model
    probabilities : (pairs,) array_like
        The first phase, as in `Policy`.
    switch : (states,) array_like
        The probability of switching in each state. It is taken as 0 in terminal states.
    then : Policy
    """

    def __init__(
        self, model: Model, probabilities: ArrayLike, switch: ArrayLike, then: Policy
    ) -> None:
        if not isinstance(then, Policy):
            raise TypeError(f"then must be a stationary Policy, not {then!r}")
        self.model, self._first = model, Policy(model, probabilities)
        check_policy(then, model)
        self.switch = set_read_only(validation.parse_switch_probabilities(model, switch))
        self.then = then

    @classmethod
    def _from_phases(cls, first: Policy, switch: FloatArray, then: Policy) -> Self:
        policy = cls.__new__(cls)
        policy.model, policy._first, policy.switch, policy.then = first.model, first, switch, then
        return policy

    @property
    def probabilities(self) -> FloatArray:
        """(pairs,) The first phase's probability of each pair's action in its state."""
        return self._first.probabilities

    def _compute_phase_probabilities(self) -> FloatArray:
        """(3, rows) Each row's probability in phase 1, at the switch, and in phase 2."""
        switch, second_phase = self.switch[self.model._dynamics.row_to_state], self.then._rows
        return np.array([(1 - switch) * self._first._rows, switch * second_phase, second_phase])

    def _create_sampler(self, rng: np.random.Generator, observations: Observations) -> _RowSampler:  # noqa: ARG002
        return partial(self._sample_row, rng, Memory(switched=False))

    def _sample_row(self, rng: np.random.Generator, memory: Memory, state: int) -> int:
        memory.switched = memory.switched or rng.random() < self.switch[state]
        return (self.then if memory.switched else self._first)._sample_row(rng, state)

    def _tile_states(self, model: Model, copies: int) -> TwoPhasePolicy:
        first, switch = np.tile(self._first._rows, copies), np.tile(self.switch, copies)
        return TwoPhasePolicy(model, first, switch, self.then._tile_states(model, copies))

    def _iter_table_chunks(self) -> TableChunks:
        probabilities = self._compute_phase_probabilities()[:, None]
        yield tables.build_levelled_chunk(self.model, (), np.zeros((0, 2), np.int64), probabilities)

    def _format_summary(self) -> str:
        return f"can switch in {np.count_nonzero(self.switch):,}"


class TimedPolicy(BasePolicy):
    """A policy for a finite horizon. Its agent counts the calls to `act`.

    Parameters
    ----------
    model : Model
    probabilities : (steps, pairs) array_like
        A stationary policy for each step.
    """

    _partial: tuple[_Table, _Completion] | None = None

    def __init__(self, model: Model, probabilities: ArrayLike) -> None:
        check_model(model)
        shape = np.shape(probabilities)
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"probabilities must have nonempty shape (steps, pairs), not {shape}")
        steps = enumerate(np.asarray(probabilities))
        rows = [validation.parse_probabilities(model, x, f" at step {t}") for t, x in steps]
        self.model, self._rows = model, sp.csr_array(np.array(rows))

    @classmethod
    def _from_rows(cls, model: Model, rows: sp.csr_array[np.float64]) -> Self:
        """From a (steps, rows) matrix with sorted indices and no stored zeros."""
        policy = cls.__new__(cls)
        policy.model, policy._rows = model, rows
        return policy

    @classmethod
    def _from_partial_rows(cls, model: Model, rows: _Table, complete: _Completion) -> Self:
        """From a matrix that omits some (step, state) pairs, which `complete` adds on request."""
        policy = cls.__new__(cls)
        policy.model, policy._partial = model, (rows, complete)
        return policy

    @cached_property
    def _rows(self) -> _Table:
        """(steps, rows) Each row's probability in its state."""
        assert self._partial is not None
        rows, complete = self._partial
        return complete(rows)

    def _get_stored_rows(self) -> _Table:
        """`_rows`, or the part of it that is available without computation."""
        return self._rows if self._partial is None else self._partial[0]

    def _replace_stored_rows(self, rows: _Table) -> TimedPolicy:
        if self._partial is None:
            return TimedPolicy._from_rows(self.model, rows)
        return TimedPolicy._from_partial_rows(self.model, rows, self._partial[1])

    @property
    def steps(self) -> int:
        """The number of steps that it covers."""
        return int(self._get_stored_rows().shape[0])

    @cached_property
    def probabilities(self) -> FloatArray:
        """(steps, pairs) The probability of each pair's action in its state, built on request."""
        return set_read_only(self.model._to_pairs(self._rows.toarray()))

    def _get_step_rows(self, step: int) -> tuple[AnyArray, FloatArray]:
        """The rows in use at a step, ascending, and their probabilities."""
        return _get_table_row(self._rows, step)

    def _create_sampler(self, rng: np.random.Generator, observations: Observations) -> _RowSampler:  # noqa: ARG002
        return partial(self._sample_row, rng, iter(range(self.steps)))

    def _sample_row(self, rng: np.random.Generator, step_counter: Iterator[int], state: int) -> int:
        if (step := next(step_counter, None)) is None:
            raise ValueError(f"policy horizon steps={self.steps} exceeded; start a new episode")
        bounds = self.model._dynamics.state_ptr[state : state + 2]
        rows, probabilities = _get_table_row(self._get_stored_rows(), step)
        first, last = rows.searchsorted(bounds)
        if first == last:
            rows, probabilities = self._get_step_rows(step)
            first, last = rows.searchsorted(bounds)
        return int(rows[first + sample_index(probabilities[first:last], rng)])

    def _tile_states(self, model: Model, copies: int) -> TimedPolicy:
        return TimedPolicy._from_rows(model, sp.hstack([self._rows] * copies, format="csr"))

    def _iter_table_chunks(self) -> TableChunks:
        table = self._rows
        length = max(MAX_CHUNK_ROWS // self.model.n_states, 1)
        for start in range(0, self.steps, length):
            ptr = table.indptr[start : start + length + 1]
            steps = np.arange(start, start + len(ptr) - 1).repeat(np.diff(ptr))
            span = slice(ptr[0], ptr[-1])
            yield {"step": steps, "row": table.indices[span], "probability": table.data[span]}

    def _format_summary(self) -> str:
        return format_count(self.steps, "step")


def _get_table_row(table: _Table, step: int) -> tuple[AnyArray, FloatArray]:
    span = slice(*table.indptr[step : step + 2])
    return table.indices[span], table.data[span]


class FlaggedPolicy(BasePolicy):
    """A policy that remembers which of some sets of states it has entered; `solve` makes these.

    Attributes
    ----------
    sets : tuple of (states,) ndarray of bool
    inner : policy
        It acts on a model with one copy of the states for each combination of flags: state
        ``flags * n_states + state``, where bit i of `flags` stands for ``sets[i]``.
    signals : tuple of str
        It also remembers whether each has been nonzero, in the bits after those of `sets`. Its
        agent then needs `observe` after each `act`.
    """

    _has_flags = True

    def __init__(
        self,
        model: Model,
        sets: Sequence[BoolArray],
        inner: BasePolicy,
        signals: Sequence[str] = (),
    ) -> None:
        check_model(model)
        check_policy(inner, None)
        self.model, self.inner = model, inner
        self.sets = tuple(set_read_only(model._build_state_mask(states)) for states in sets)
        self.signals = tuple(signals)
        if unknown := [name for name in self.signals if name not in model._signals]:
            raise ValueError(f"signals has {unknown[0]!r}, which is not a signal of the model")
        self._triggers: tuple[FlagTrigger, ...] = (*self.sets, *self.signals)
        widths = np.tile(np.diff(model._dynamics.state_ptr), 1 << len(self._triggers))
        if inner._has_flags or not np.array_equal(np.diff(inner.model._dynamics.state_ptr), widths):
            expected = "one copy of the model for each combination of flags"
            raise ValueError(f"inner must contain no FlaggedPolicy, and be defined on {expected}")

    def _create_sampler(self, rng: np.random.Generator, observations: Observations) -> _RowSampler:
        inner = self.inner._create_sampler(rng, observations)
        return partial(self._sample_row, inner, observations, Memory(flags=0, has_acted=False))

    def _sample_row(
        self, inner: _RowSampler, observations: Observations, memory: Memory, state: int
    ) -> int:
        for bit, name in enumerate(self.signals if memory.has_acted else (), len(self.sets)):
            memory.flags |= bool(read_observation(observations, name)) << bit
        memory.has_acted = True
        memory.flags |= sum(1 << bit for bit, inside in enumerate(self.sets) if inside[state])
        return inner(memory.flags * self.model.n_states + state) % self.model._dynamics.row_count

    def _iter_components(self) -> Iterator[PolicyComponent]:
        return (
            (weight, inner, self._triggers) for weight, inner, _ in self.inner._iter_components()
        )

    def _format_summary(self) -> str:
        counts = {"set": len(self.sets), "signal": len(self.signals)}
        parts = [format_count(count, noun) for noun, count in counts.items() if count]
        return f"remembers {' and '.join(parts) or format_count(0, 'set')}"


PolicyComponent = tuple[float, BasePolicy, tuple[FlagTrigger, ...]]
"""A weight, a policy that is neither mixed nor flagged, and what sets its flags."""


def flatten_policy(policy: BasePolicy) -> list[PolicyComponent]:
    """The components with positive weight."""
    return [component for component in policy._iter_components() if component[0] > 0]


def is_markov(policy: BasePolicy) -> bool:
    """Whether each component depends only on the state and the step."""
    components = flatten_policy(policy)
    return all(isinstance(p, Policy | TimedPolicy) and not sets for _, p, sets in components)


def _is_reordered(first: Sequence[Hashable] | None, second: Sequence[Hashable] | None) -> bool:
    """Whether a label common to both sequences has a different index in each."""
    if first is None or second is None or first is second or first == second:
        return False
    if tuple(first) == tuple(second):
        return False
    label_to_index = {label: index for index, label in enumerate(first)}
    return any(label_to_index.get(label, index) != index for index, label in enumerate(second))


def check_policy(policy: Any, model: Model | None) -> None:
    """Raise unless `policy` is a policy for `model`, or for a model with the same pairs."""
    if not isinstance(policy, BasePolicy):
        hint = "build one with Policy(model, probabilities) or Policy.from_actions(model, actions)"
        hint = "pass its .policy" if "policy" in dir(policy) else hint
        raise TypeError(f"policy must be a policy object, not a {type(policy).__name__}; {hint}")
    other = policy.model
    if model is None or other is model:
        return
    hint = "build it on this model"
    is_grid = model._grid_width and other._grid_width  # then the pairs are not stored
    attributes = ["_grid_width", "_pair_of_row"] if is_grid else ["state", "action", "allowed"]
    get_pairs = attrgetter("_dynamics.state_ptr", *attributes)
    if not all(map(np.array_equal, get_pairs(other), get_pairs(model), strict=True)):
        raise ValueError(f"policy.model and the model have different state-action pairs; {hint}")
    for attribute in "state_labels", "action_labels":
        if _is_reordered(getattr(other._names, attribute), getattr(model._names, attribute)):
            raise ValueError(f"policy.model.{attribute} is a permutation of the model's; {hint}")
    for name in (meter.signal for _, p, _ in policy._iter_components() for meter in p._meters):
        if name not in model._signals:
            reason = "which is not a signal of this model"
            raise ValueError(f"the policy depends on the running sum of {name!r}, {reason}")
