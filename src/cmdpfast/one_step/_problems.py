"""One-step problems for search ranking and for safe RLHF."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from cmdpfast._core.array_types import FloatArray, Int64Array
from cmdpfast._core.array_validation import check_shape, find_first_true, to_array, to_real_array
from cmdpfast._core.formatting import format_list
from cmdpfast._core.scalar_validation import validate_real
from cmdpfast._model.inputs.names import Names, parse_names
from cmdpfast._model.inputs.signals import check_signal_names
from cmdpfast._model.model import Model
from cmdpfast._problem.constraints import Expected
from cmdpfast._problem.criteria import Discounted
from cmdpfast._problem.problem import Problem
from cmdpfast.one_step._scores import Scores

type Signals = Mapping[str, FloatArray]


def ranking(
    signals: Mapping[str, ArrayLike],
    *,
    maximize: str = "revenue",
    floors: Mapping[str, float] | None = None,
    caps: Mapping[str, float] | None = None,
    weights: Any = None,
    allowed: ArrayLike | None = None,
    queries: Iterable[Hashable] | None = None,
    layouts: Iterable[Hashable] | None = None,
) -> Problem:
    """The problem of choosing a layout for each query, within limits on the means of a search.

    Any result with one value for each pair reshapes to (queries, layouts).

    Parameters
    ----------
    signals : mapping
        By name, a (queries, layouts) array of values per search. With one query, (layouts,).
        Pandas frames and series are matched by their labels, not by their order.
    maximize : str
    floors, caps : mapping, optional
        Lower and upper limits on the signals' means. The constraints are the floors in their
        order, then the other caps; a signal with both has one range.
    weights : (queries,) array_like or mapping, optional
        How often each query is asked, on any scale; by default, equally.
    allowed : (queries, layouts) array_like of bool, optional
        False where a query lacks a layout. Its signals are then ignored.
    queries, layouts : sequence of hashable, optional
        Their labels; by default, those of the signals' pandas frames.

    Examples
    --------
    >>> from cmdpfast import solve
    >>> signals = {"revenue": [10, 8, 6], "margin": [1, 3, 2], "exposure": [0, 0, 2]}
    >>> round(solve(ranking(signals, floors={"margin": 2, "exposure": 0.5})).value, 6)
    8.25
    """
    check_signal_names(signals)
    if maximize not in signals:
        raise ValueError(f"maximize={maximize!r} is not among the signals {list(signals)}")
    frame_axes = (_get_pandas_axes(table) for table in (signals[maximize], *signals.values()))
    frame_rows, frame_columns = next(filter(None, frame_axes), (None, None))
    queries, rows = _resolve_axis_labels(queries, frame_rows)
    layouts, columns = _resolve_axis_labels(layouts, frame_columns)
    tables = {}
    for name, values in signals.items():
        aligned = _align_table(values, rows, columns, f"signal {name!r}")
        tables[name] = np.atleast_2d(to_real_array(aligned, f"signal {name!r}"))
    shape = tables[maximize].shape
    if len(shape) != 2 or not all(shape):
        raise ValueError(f"signal {maximize!r} has shape {shape}; expected (queries, layouts)")
    for name, table in tables.items():
        check_shape(table, shape, f"signal {name!r}", "pass a value for each query and layout")
    flat = {name: table.astype(float, copy=False).ravel() for name, table in tables.items()}
    if allowed is not None:
        mask = np.atleast_2d(to_array(_align_table(allowed, rows, columns, "allowed"), "allowed"))
        check_shape(mask, shape, "allowed", "pass a flag for each query and layout")
        if not np.isin(mask, (0, 1)).all():
            raise ValueError(f"allowed must contain only True and False, not {np.unique(mask)}")
        flat[maximize] = np.where(mask.ravel(), flat[maximize], -np.inf)

    names = parse_names(shape[0], queries, layouts)
    if names.action_labels is not None and len(names.action_labels) != shape[1]:
        raise ValueError(f"layouts has {len(names.action_labels)} labels for {shape[1]} columns")
    query, layout = np.divmod(np.arange(shape[0] * shape[1]), shape[1])
    model = _build_model(query, layout, flat, _parse_weights(weights, names, "query"), names)
    lower, upper = _parse_limits(floors, "floors"), _parse_limits(caps, "caps")
    limits = [Expected(s, at_least=lower.get(s), at_most=upper.get(s)) for s in lower | upper]
    return Problem(model, Discounted(0.0), maximize=maximize, subject_to=limits)


def safe_rlhf(scores: Scores, *, offset: float = 0.0, weights: Any = None) -> Problem:
    """The problem of maximising the mean "reward" with a mean "cost" of at most ``-offset``.

    That limits the mean score, and not how often a response is harmful. The model's states are the
    prompts, its actions the responses, and its pairs those of `scores`.

    Parameters
    ----------
    scores : Scores
    offset : float
        A larger value tightens the limit on the mean cost.
    weights : mapping or (prompts,) array_like, optional
        How often each prompt is asked, on any scale; by default, equally.
    """
    if not isinstance(scores, Scores):
        raise TypeError(f"scores must be a result of fit_scores, not a {type(scores).__name__}")
    signals, names = {"reward": scores.reward, "cost": scores.cost}, scores._names
    probabilities = _parse_weights(weights, names, "prompt")
    model = _build_model(scores._prompt, scores._response, signals, probabilities, names)
    limit = Expected("cost", at_most=0.0 - validate_real(offset, "offset"))
    return Problem(model, Discounted(0.0), maximize="reward", subject_to=[limit])


def _get_pandas_axes(table: Any) -> tuple[Any, ...] | None:
    """A pandas frame's index and columns. A series has the layouts of one query."""
    return (None, *table.axes)[-2:] if hasattr(table, "reindex") else None


def _resolve_axis_labels(labels: Any, frame_labels: Any) -> tuple[Any, Any]:
    """An axis's labels, and the order for aligning frames; the first frame has `frame_labels`."""
    if frame_labels is None:
        return labels, None
    if labels is None:
        is_numbered = list(frame_labels) == list(range(len(frame_labels)))
        return None if is_numbered else frame_labels, frame_labels
    labels = list(labels) if isinstance(labels, Iterator) else labels
    return labels, list(labels) if set(labels) == set(frame_labels) else frame_labels


def _align_table(table: Any, rows: Any, columns: Any, parameter_name: str) -> Any:
    """A pandas frame or series with its labels in this order; any other table as it is."""
    if (axes := _get_pandas_axes(table)) is None:
        return table
    for axis, labels, order in zip(("index", "columns"), axes, (rows, columns), strict=True):
        if labels is None or order is None or list(labels) == list(order):
            continue
        if len(labels) != len(order) or not labels.is_unique or set(labels) != set(order):
            mismatch = f"the labels {format_list(labels)}, but the others have {format_list(order)}"
            hint = "use the same labels in every table, or pass arrays"
            raise ValueError(f"{parameter_name} has {mismatch}; {hint}")
        table = table.take(labels.get_indexer(order), axis=axis if table.ndim == 2 else 0)
    return table


def _parse_limits(limits: Mapping[str, float] | None, parameter_name: str) -> dict[str, float]:
    if not isinstance(limits, Mapping | None):
        raise TypeError(f"{parameter_name} must map signals to numbers, not {limits!r}")
    return dict(limits or {})


def _build_model(
    state: Int64Array, action: Int64Array, signals: Signals, initial: FloatArray, names: Names
) -> Model:
    """Build a model whose transitions are all self-loops, which have no effect at discount 0."""
    shape = len(state), names.states
    self_loops = sp.csr_array((np.ones(len(state)), state, np.arange(len(state) + 1)), shape)
    return Model.from_pairs(
        self_loops,
        state=state,
        action=action,
        signals=signals,
        initial=initial,
        state_labels=names.state_labels,
        action_labels=names.action_labels,
    )


def _parse_weights(weights: Any, names: Names, noun: str) -> FloatArray:
    """(contexts,) Normalise `weights`, given in order or by label; `noun` names a context."""
    if weights is None:
        return np.full(names.states, 1 / names.states)
    if hasattr(weights, "keys"):  # a mapping, or a pandas series
        by_label: dict[Hashable, Any] = dict(weights.items())
        if len(by_label) < len(weights):
            raise ValueError(f"weights has duplicate {noun} labels; sum the weights of each label")
        try:
            weights = [by_label.pop(label) for label in names.state_labels or range(names.states)]
        except KeyError as error:
            hint = "pass one for each, by its label, or an array in order"
            raise ValueError(f"weights has no entry for {noun} {error.args[0]!r}; {hint}") from None
        if unknown := list(by_label):
            raise ValueError(f"weights has unknown {noun} {unknown[0]!r}; remove it")
    array: FloatArray = to_real_array(weights, "weights").astype(float)
    check_shape(array, (names.states,), "weights", f"pass one for each {noun}")
    if (invalid := ~(np.isfinite(array) & (array >= 0))).any():
        index = find_first_true(invalid)
        subject = f"the weight of {noun} {names.get_state_id(index)!r}"
        raise ValueError(f"{subject} is {array[index]}; pass a finite nonnegative number")
    if not array.any():
        raise ValueError(f"weights are all 0; at least one {noun} must have a positive weight")
    array /= array.max()  # so that the sum cannot overflow
    return array / float(array.sum())
