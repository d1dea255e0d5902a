"""The `Model` class, its constructors and its converters."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._model.exploration.search import ModelSpec, PythonSearch
from cmdpfast._model.inputs import array_formats
from cmdpfast._model.inputs.array_formats import Order, StackedTransitions
from cmdpfast._model.inputs.distributions import parse_initial
from cmdpfast._model.inputs.gymnasium import convert_environment
from cmdpfast._model.inputs.layout import RawModel, build_layout, parse_pairs
from cmdpfast._model.inputs.names import Names, parse_sets
from cmdpfast._model.inputs.outcome_table import ColumnRoles, group_outcomes, parse_columns
from cmdpfast._model.inputs.rates import build_jump_chain, convert_rate_matrix, convert_rate_signals
from cmdpfast._model.inputs.signals import check_signal_names, check_terminal_values, parse_signal
from cmdpfast._model.inputs.time_varying import build_time_varying_parts, convert_pair_transitions
from cmdpfast._model.model_data import StoredModel
from cmdpfast._model.signals import Outcome, RowSignal, RowSignals, Signal
lazy from cmdpfast._model.environment import ModelEnv
lazy from cmdpfast._model.exploration.compiled_search import run_compiled_search
lazy from cmdpfast._model.factored.inputs import check_initial_components, parse_factored_model
lazy from cmdpfast._model.factored.signals import needs_entries


@dataclass(frozen=True, eq=False, repr=False)
class Model(StoredModel):
    """A finite Markov decision process with named rewards and costs.

    Build one with `explore` or a method whose name starts with `from_`. It is validated once, is
    stored sparsely and is immutable; all of its arrays are read-only.

    Attributes
    ----------
    initial : (states,) ndarray
        The initial state distribution.
    terminal : (states,) ndarray of bool
        The absorbing states, in which every signal is 0.
    sample_counts : (pairs,) ndarray or None
        How many samples each pair has, if the model was estimated from a log.
    """

    @classmethod
    def from_pairs(
        cls,
        transitions: Any,
        *,
        state: ArrayLike,
        action: ArrayLike,
        signals: Mapping[str, Signal],
        initial: Any,
        terminal: Any = None,
        sets: Mapping[str, Any] | None = None,
        normalize: bool = False,
        copy: bool = True,
        state_labels: Iterable[Hashable] | None = None,
        action_labels: Iterable[Hashable] | None = None,
    ) -> Model:
        """Build a model from one row of transition probabilities for each state-action pair.

        Parameters
        ----------
        transitions : (pairs, states) array_like, or any SciPy sparse form
            Each row must sum to 1, up to rounding (at most 1e-4). Repeated entries stay separate.
            For a `FiniteHorizon`, `per_step` gives one such matrix for each step.
        state : (pairs,) array_like of int
            The state of each pair, as a column number of `transitions`, in any order.
        action : (pairs,) array_like of int or str
            The action of each pair. States may have different actions.
        signals : mapping
            Rewards and costs by name: a (pairs,) array, `per_state`, `on_entry`, `per_outcome` or
            `per_step`. A value of -inf in any of them forbids the pair.
        initial : state, (states,) array_like or mapping
            The start state, or the probability of starting in each.
        terminal : state, collection of states or (states,) array_like of bool, optional
            Absorbing states with zero signals. Their rows are ignored, and may be omitted.
        sets : mapping, optional
            Sets of states by name, each given like `terminal`. They become `Model.sets`.
        normalize : bool
            If true, divide each row of `transitions`, and `initial`, by its sum.
        copy : bool
            If false, share the input arrays that need no conversion. Do not write to them then.
        state_labels, action_labels : sequence of hashable, optional
            Names for states 0, 1, ... and actions 0, 1, ..., used in arguments and results.

        Examples
        --------
        >>> Model.from_pairs(
        ...     [[1, 0], [0, 1]],
        ...     state=[0, 0],
        ...     action=["stay", "leave"],
        ...     signals={"reward": [1, 5]},
        ...     initial=0,
        ...     terminal=[1],
        ... )
        <Model: 2 states (1 terminal), 2 pairs, 3 outcomes; signals 'reward'>
        """
        matrix, step_matrices, names = convert_pair_transitions(
            transitions, state_labels, action_labels
        )
        raw = RawModel(matrix, state, action, signals, names, initial, terminal, sets, copy=copy)
        return cls._from_raw_model(replace(raw, step_matrices=step_matrices), normalize)

    @classmethod
    def from_arrays(
        cls,
        transitions: Any,
        *,
        order: Order,
        signals: Mapping[str, Signal],
        initial: Any,
        allowed: ArrayLike | None = None,
        terminal: Any = None,
        sets: Mapping[str, Any] | None = None,
        normalize: bool = False,
        state_labels: Iterable[Hashable] | None = None,
        action_labels: Iterable[Hashable] | None = None,
    ) -> Model:
        """Build a model from arrays with a state axis and an action axis.

        Pairs are ordered state by state, so a result by pair reshapes to (states, actions).

        Parameters
        ----------
        transitions : array_like with three axes, or list of sparse matrices
            A list runs along the first axis. For a `FiniteHorizon`, `per_step` gives one such
            array or list for each step.
        order : {"state-action-next", "action-state-next"}
            The axes of `transitions` and of `per_outcome` signals.
        signals : mapping
            Rewards and costs by name: a (states, actions) array whatever the `order`, `per_state`,
            `on_entry`, `per_outcome` or `per_step`. A value of -inf in any forbids the pair.
        allowed : (states, actions) array_like of bool, optional
            False where a state lacks an action. That pair's probabilities and signals are ignored.
        initial, terminal, sets, normalize, state_labels, action_labels
            As in `from_pairs`.
        """
        labels = state_labels, action_labels
        stacked = StackedTransitions(transitions, order, "transitions", labels)
        raw = stacked.build_raw_model(signals, allowed).replace_states(initial, terminal, sets)
        return cls._from_raw_model(raw, normalize)

    @classmethod
    def from_rates(
        cls,
        rates: Any,
        *,
        state: ArrayLike,
        action: ArrayLike,
        signals: Mapping[str, Signal],
        initial: Any,
        terminal: Any = None,
        sets: Mapping[str, Any] | None = None,
        state_labels: Iterable[Hashable] | None = None,
        action_labels: Iterable[Hashable] | None = None,
    ) -> Model:
        """Build a continuous-time model from one row of rates for each state-action pair.

        An action is drawn after each jump, and holds until the next. `Average` and `Discounted`
        refer to units of time.

        Parameters
        ----------
        rates : (pairs, states) array_like, or any SciPy sparse form
            The rate of jumps to each state. A positive rate to the pair's own state is an event
            too, such as a blocked arrival; a negative one is read as a generator's diagonal.
        signals : mapping
            A (pairs,) array or `per_state` accrues per unit of time. `per_outcome` and `on_entry`
            are paid for each jump.
        state, action, initial, terminal, sets, state_labels, action_labels
            As in `from_pairs`.

        Examples
        --------
        >>> machine = Model.from_rates(
        ...     [[0, 0.1], [2, 0]], state=[0, 1], action=[0, 0], signals={"up": [1, 0]}, initial=0
        ... )
        >>> machine.exit_rates
        array([0.1, 2. ])
        """
        matrix, names = convert_rate_matrix(rates, state_labels, action_labels)
        raw = RawModel(matrix, state, action, signals, names, initial, terminal, sets)
        jump_chain, pair_rates = build_jump_chain(raw)
        model = cls._from_raw_model(jump_chain, normalize=False)
        exit_rates = model._to_rows(pair_rates * ~model.terminal[model.state])
        row_signals = convert_rate_signals(model._signals, model._dynamics, exit_rates)
        return replace(model, _signals=row_signals, _exit_rates=exit_rates)

    @classmethod
    def from_factors(
        cls,
        factors: Sequence[Any],
        *,
        post_decision: Sequence[ArrayLike],
        signals: Mapping[str, Signal],
        initial: Any,
        allowed: ArrayLike | None = None,
        sets: Mapping[str, Any] | None = None,
        normalize: bool = False,
        copy: bool = True,
        state_labels: Iterable[Hashable] | None = None,
        action_labels: Iterable[Hashable] | None = None,
    ) -> Model:
        """Build a model in which each component of the next state is drawn independently.

        ``P(s' | s, a) = prod_k factors[k][post_decision[k][s, a], s'_k]``. Only the factors are
        stored. States are numbered in C order over their columns, and labelled with the tuple of
        their components if there are several. Every state and action make a pair, in C order.

        Parameters
        ----------
        factors : list of matrices and ints
            For each component, a dense or sparse matrix whose rows are distributions over its
            values. An int n is the n x n identity.
        post_decision : list of array_like of int
            The row of each factor that a pair selects. Each broadcasts to (states, actions).
        signals : mapping
            Rewards and costs by name: `per_state`, `per_action`, `on_entry`, a (states, actions)
            array, a sum of those, or `per_step`. A value of -inf forbids the pair.
        allowed : array_like of bool, optional
            It broadcasts to (states, actions). A forbidden pair's indices and signals are ignored.
        initial, sets, normalize, copy, state_labels, action_labels
            As in `from_pairs`. With ``copy=False``, only the factors are shared.

        Examples
        --------
        >>> Model.from_factors(
        ...     [2, [[0.9, 0.1], [0.2, 0.8]]],
        ...     post_decision=[[[0, 1]], [[0], [1], [0], [1]]],
        ...     signals={"reward": [[0], [1], [2], [3]]},
        ...     initial=(0, 1),
        ... )
        <Model: 4 states, 8 pairs, 16 outcomes in factors; signals 'reward'>
        """
        _check_normalize(normalize)
        labels = state_labels, action_labels
        parts = parse_factored_model(
            factors, post_decision, signals, allowed, labels, normalize, copy
        )
        names, terminal = parts.names, np.zeros(parts.names.states, np.bool_)
        check_initial_components(initial, names)
        fields = (
            parse_initial(initial, names, True, normalize),
            terminal,
            parts.dynamics,
            parts.signals,
        )
        return cls(*fields, names, None, parts.pair_of_row, parse_sets(sets, names))

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        initial: Any,
        state: str = "idstatefrom",
        action: str = "idaction",
        next_state: str = "idstateto",
        probability: str | None = "probability",
        count: str | None = None,
        signals: Sequence[str] | None = None,
        terminal: Any = None,
        sets: Mapping[str, Any] | None = None,
        normalize: bool = False,
    ) -> Model:
        """Build a model from a table with one row for each outcome, or for each logged transition.

        Parameters
        ----------
        table : pandas or Polars data frame, Arrow table, or mapping of columns
        state, action, next_state : str
            The names of those columns, which hold integers or any other labels.
        probability : str or None
            The column of probabilities; None if each row is one observed sample.
        count : str, optional
            The column of observation counts, used instead of `probability`.
        signals : sequence of str, optional
            The columns that are signals. By default, every other numeric one.
        terminal : state, collection of states or "auto", optional
            The states in which episodes end, or "auto" for all that no row leaves. Any other such
            state is an error, except by default in CRAAM's format, which defines it as terminal.
        initial, sets, normalize
            As in `from_pairs`.
        """
        roles = ColumnRoles([state, action, next_state], probability, count, signals)
        raw = group_outcomes(parse_columns(table, roles), initial, terminal, sets)
        return cls._from_raw_model(raw, normalize)

    @classmethod
    def from_quantecon(
        cls,
        ddp: Any,
        *,
        initial: Any,
        signals: Mapping[str, Signal] | None = None,
        s_indices: ArrayLike | None = None,
        a_indices: ArrayLike | None = None,
        terminal: Any = None,
        sets: Mapping[str, Any] | None = None,
        normalize: bool = False,
    ) -> Model:
        """Build a model from QuantEcon's `DiscreteDP`, in either form; `R` becomes "reward".

        Parameters
        ----------
        ddp : DiscreteDP
            Its `beta` is ignored: pass it to `Discounted`. Its `state_values` and
            `action_values` become the model's labels, if they are distinct.
        signals : mapping, optional
            More signals by name, each shaped like `R` or marked.
        s_indices, a_indices : (pairs,) array_like of int, optional
            In the pair form, the order of the pairs in `signals` and in results. A `DiscreteDP`
            sorts its own, so signals other than `per_state` and `on_entry` need them.
        initial, terminal, sets, normalize
            As in `from_pairs`.
        """
        raw = array_formats.convert_quantecon(ddp, signals, s_indices, a_indices)
        initial = array_formats.parse_ddp_initial(initial, raw.names)
        return cls._from_raw_model(raw.replace_states(initial, terminal, sets), normalize)

    @classmethod
    def from_mdptoolbox(
        cls,
        transitions: Any,
        reward: Any,
        *,
        initial: Any,
        signals: Mapping[str, Any] | None = None,
        terminal: Any = None,
        sets: Mapping[str, Any] | None = None,
        normalize: bool = False,
    ) -> Model:
        """Build a model from pymdptoolbox's `P` and `R`; `R` becomes "reward".

        Parameters
        ----------
        transitions : (actions, states, states) array_like, or a matrix for each action
            The matrices may be in a Matlab cell array, as `scipy.io.loadmat` gives it.
        reward : (states,) or (states, actions) ndarray, or shaped like `transitions`
        signals : mapping, optional
            More signals by name, in any of the forms of `reward`.
        initial, terminal, sets, normalize
            As in `from_pairs`.
        """
        raw = array_formats.convert_mdptoolbox(transitions, reward, signals)
        return cls._from_raw_model(raw.replace_states(initial, terminal, sets), normalize)

    @classmethod
    def from_mdpsolver(
        cls,
        *,
        initial: Any,
        signals: Mapping[str, Any] | None = None,
        terminal: Any = None,
        sets: Mapping[str, Any] | None = None,
        normalize: bool = False,
        **arrays: Any,
    ) -> Model:
        """Build a model from the lists that mdpsolver's `mdp` takes; its rewards become "reward".

        Parameters
        ----------
        **arrays
            `rewards` or `rewardsElementwise`; and `tranMatWithZeros`, `tranMatElementwise`, or
            `tranMatProbs` with `tranMatColumns`.
        signals : mapping, optional
            More signals by name, in the same form as the rewards.
        initial, terminal, sets, normalize
            As in `from_pairs`.
        """
        raw = array_formats.convert_mdpsolver(arrays, signals)
        return cls._from_raw_model(raw.replace_states(initial, terminal, sets), normalize)

    @classmethod
    def from_gymnasium(
        cls,
        env: Any,
        *,
        signals: Mapping[str, Callable[[Outcome], float]] | None = None,
        initial: Any = None,
        sets: Mapping[str, Any] | None = None,
        normalize: bool = False,
    ) -> Model:
        """Build a model from a tabular Gymnasium environment, with the same states and actions.

        An outcome flagged `terminated` ends the episode. The state that it names becomes terminal,
        unless an episode can also start or continue there: then the outcome leads to a terminal
        copy of it, numbered after the environment's own states, which `Reach` counts as the state
        itself. A wrapper that overrides `step` is rejected, except for Gymnasium's own that only
        check, record, render, reset or limit the time, which are not read. So is a subclass of a
        toy-text environment that overrides `step` and inherits `P`.

        Parameters
        ----------
        env : environment, or its table `P`
            `P[state][action]` lists `(probability, next_state, reward, terminated)`. The reward
            becomes the signal "reward".
        signals : mapping, optional
            More signals by name, each a function of an `Outcome`.
        initial : optional
            As in `from_pairs`. By default, the environment's `initial_state_distrib`. Required if
            a wrapper or such a subclass overrides `reset`.
        sets, normalize
            As in `from_pairs`. Sets are of the environment's states, and terminal copies join them.
        """
        return cls._from_raw_model(convert_environment(env, signals, initial, sets), normalize)

    @classmethod
    def explore(
        cls,
        start: Any,
        actions: Callable[[Any], Iterable[Hashable]] | Iterable[Hashable],
        step: Callable[[Any, Any], Iterable[Sequence[Any]]],
        *,
        signals: Sequence[str] | None = None,
        terminal: Callable[[Any], bool] | None = None,
        sets: Mapping[str, Callable[[Any], bool]] | None = None,
        action_labels: Iterable[Hashable] | None = None,
        normalize: bool = False,
        post_decision: Callable[[Any, Any], Hashable] | None = None,
        check_post_decision: bool = True,
        merge_outcomes: bool = False,
        max_states: int = 10_000_000,
        progress: bool | None = None,
    ) -> Model:
        """Build the model of every state that a function's outcomes can reach.

        States are numbered breadth first, and labelled with themselves.

        Parameters
        ----------
        start : hashable, or mapping
            The first state, or the probability of starting in each of several.
        actions : list, or function of a state that gives one
            Any hashable values. A state with none is terminal.
        step : function of a state and an action
            Yields or lists ``(probability, next_state, value, ...)`` with a value for each signal,
            or ``(probability, next_state, {signal: value})``. If it is jitted with Numba, the
            whole search is compiled: states and actions are then integers or tuples of them.
        signals : sequence of str, optional
            The names of the values. A single value is "reward" by default. Without it, two keys
            that are nearly equal and never in the same dict are rejected as a misspelling.
        terminal : function of a state, optional
            True in absorbing states with zero signals, which the search does not expand.
        sets : mapping, optional
            Functions of a state by name, true in the states of each of `Model.sets`.
        action_labels : sequence of hashable, optional
            Names for actions 0, 1, ...
        normalize : bool
            If true, divide each pair's probabilities, and those of `start`, by their sum.
        post_decision : function of a state and an action, optional
            Gives a hashable name that alone decides the outcomes, signal values included. They
            are stored once for each name. Add what depends on the pair with `with_signals`. The
            result is a factored model.
        check_post_decision : bool
            If true, call `step` for every pair, and raise ValueError if two pairs of one name
            differ. If false, call it only for the first pair of each name.
        merge_outcomes : bool
            If true, keep one outcome for each successor, and each pair's mean of each signal.
            Expectations are unchanged; risks and sampled returns lose the variation in a step.
        max_states : int
            Finding more states than this raises ValueError.
        progress : bool, optional
            As in `solve`. The bar shows the projected size.

        Raises
        ------
        MemoryError
            Before memory runs out. A RuntimeWarning comes first, once the projection exceeds it.

        Examples
        --------
        >>> def step(stock, order):
        ...     yield 0.5, stock + order, -order
        ...     yield 0.5, 0, 2 * stock + order
        >>> Model.explore(0, lambda stock: range(3 - stock), step)
        <Model: 3 states, 6 pairs, 12 outcomes; signals 'reward'>
        """
        _check_normalize(normalize)
        options = action_labels, max_states, post_decision, merge_outcomes, check_post_decision
        spec = ModelSpec(start, actions, step, signals, terminal, sets, *options)
        result = run_compiled_search(spec, progress) if spec.is_jitted else None
        raw, shared = result or PythonSearch(spec).run(progress)
        if shared is None:
            return cls._from_raw_model(raw, normalize)
        parts = shared.build_factor(raw, normalize)
        return shared.attach_factor(cls._from_raw_model(raw, normalize), *parts)

    @classmethod
    def _from_raw_model(cls, raw: RawModel, normalize: bool) -> Model:
        """Validate `raw` and build the model. Every public constructor calls this."""
        _check_normalize(normalize)
        matrix, names, copy = raw.matrix, raw.names, raw.copy
        if names.states == 0:
            raise ValueError("transitions has no columns; a model requires at least one state")
        check_signal_names(raw.signals)
        pairs = parse_pairs(raw.state, raw.action, matrix.shape[0], names, copy)
        initial = parse_initial(raw.initial, names, copy, normalize)
        terminal = np.zeros(names.states, np.bool_)
        if raw.terminal is not None:
            terminal = names.build_state_mask(raw.terminal)
        if raw.step_matrices:
            layout, row_signals = build_time_varying_parts(raw, pairs, terminal, normalize)
        else:
            signals = [parse_signal(*item, matrix, pairs, copy) for item in raw.signals.items()]
            forbidden = raw.merge_forbidden(signal.forbidden for signal in signals)
            layout = build_layout(raw, pairs, terminal, forbidden, normalize)
            row_signals = {signal.name: signal.to_row_signal(layout) for signal in signals}
        check_terminal_values(raw.signals, names, terminal, raw.allgather)
        fields = initial, terminal, layout.dynamics, row_signals, names, (pairs.state, pairs.action)
        sets = parse_sets(raw.sets, names)
        return cls(*fields, layout.pair_of_row, sets, sample_counts=raw.sample_counts)

    @classmethod
    def _from_dynamics(
        cls, dynamics: Dynamics, signals: RowSignals, initial: FloatArray, terminal: BoolArray
    ) -> Model:
        """Build a derived model, unvalidated, whose pairs are its rows. Freezes the arrays."""
        return cls(initial, terminal, dynamics, signals, Names(dynamics.state_count))

    def with_signals(self, signals: Mapping[str, Signal]) -> Model:
        """The same model with some signals replaced or added, as in `cf.with_signals`."""
        model = self
        if self._dynamics.is_factored and needs_entries(signals, self._grid_width is not None):
            model = self._expand_factors()
        return replace(model, _signals=model._signals | model._validate_signals(signals))

    def _expand_factors(self) -> Model:
        """The same factored model with explicit transitions."""
        self._dynamics.check_expandable("a signal that depends on the outcome")
        dynamics = self._dynamics.map_stages(lambda stage: stage)
        signals = {name: RowSignal(s.expected, s.outcomes) for name, s in self._signals.items()}
        return replace(self, _dynamics=dynamics, _signals=signals, _given=(self.state, self.action))

    def to_gymnasium(
        self,
        reward: str | Mapping[str, float] = "reward",
        *,
        max_steps: int | None = None,
        strict: bool = False,
    ) -> ModelEnv:
        """A Gymnasium environment, whose `info` has each signal's value and an "action_mask".

        Parameters
        ----------
        reward : str or mapping
            The signal that is the reward, or the weights of several, such as ``{"cost": -1}``.
        max_steps : int, optional
            Truncate an episode after this many steps. By default, only `per_step` input does.
        strict : bool
            Raise ValueError for an action that the state lacks. By default the state's first
            action is taken instead and ``info["action_replaced"]`` is true, since Gymnasium
            expects every action of the space to work.
        """
        self._dynamics.check_expandable("to_gymnasium")
        return ModelEnv(self, reward, max_steps, strict)


def _check_normalize(normalize: object) -> None:
    """A truthy value such as "no" would rescale the rows without an error."""
    if not isinstance(normalize, bool | np.bool_):
        raise TypeError(f"normalize must be True or False, not {normalize!r}")
