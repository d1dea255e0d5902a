"""Transitions ``P(s' | s, a) = Π_k F_k[u_k(s, a), s'_k]``, with states in C order over the s'_k."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from cmdpfast._backends.cpu import (
    KroneckerRows,
    SparsePolicy,
    ThreadPool,
    find_policy_offsets,
    transpose_and_pad,
)
from cmdpfast._backends.dynamics import Dynamics, gather_group_members
from cmdpfast._backends.factored.kronecker import (
    VECTOR_LENGTH,
    Factor,
    KroneckerProduct,
    build_stage,
)
from cmdpfast._core.array_types import AnyArray, FloatArray, IndexArray, Int64Array, OffsetArray
from cmdpfast._core.array_validation import compute_offsets, set_read_only
from cmdpfast._core.resource_limits import get_memory_limit

MAX_EXPANDED_ENTRIES = 100_000_000
ENTRY_BYTES = 12  # a probability and a successor
MAX_MEMORY_FRACTION = 1 / 8  # of the process's limit, for an expansion or for one table

MIN_TABLE_LENGTH = 1 << 22  # a table of this length is allowed in any model
BLOCK_ROWS = 1 << 18  # the rows that a NumPy pass over all of them handles at a time

ROW_SUM_EPSILONS = 48
"""A bound on the error of a factor's computed row sums, which covers those of a saved file."""

type Axis = Literal["state", "action", "row"]


class PostDecisionIndex(NamedTuple):
    """The row of one factor that each state, action or row of the model selects."""

    axis: Axis
    values: IndexArray


class Choices(NamedTuple):
    """Some of the rows that a policy uses, each with its state."""

    rows: IndexArray
    states: AnyArray
    probabilities: FloatArray | None  # None if all are 1


class FactoredDynamics(Dynamics):
    """Its rows are those of its expansion, so that the two share policies and signals.

    The CSR arrays are built on first use. A large model raises ValueError instead.

    Attributes
    ----------
    row_actions : (rows,) the action of each row; None if every state's actions are 0, 1, ...
    """

    is_factored = True

    def __init__(
        self,
        state_ptr: IndexArray,
        factors: Sequence[Factor],
        indices: Sequence[PostDecisionIndex],
        action_count: int,
        row_actions: IndexArray | None = None,
    ) -> None:
        object.__setattr__(self, "state_ptr", set_read_only(state_ptr))
        self.factors, self.indices = tuple(factors), tuple(indices)
        self.action_count, self.row_actions = action_count, row_actions
        self.has_all_pairs = self.row_count == self.state_count * action_count

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.state_ptr, self.factors, self.indices, self.action_count, self.row_actions
        return FactoredDynamics, fields

    def __repr__(self) -> str:
        return f"<FactoredDynamics: states of shape {self.shape}>"

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of values of each component of the state."""
        return tuple(factor.column_count for factor in self.factors)

    def find_states(self, rows: AnyArray) -> AnyArray:
        if self.has_all_pairs:
            return rows // self.action_count
        return self.state_ptr.searchsorted(rows.astype(np.int32, copy=False), "right") - 1

    def locate_rows(self, rows: AnyArray) -> tuple[AnyArray | slice, AnyArray]:
        """The state and the action of each row. One row for each state gives a slice of all."""
        states: AnyArray | slice = slice(None)
        offsets = None
        if len(rows) == self.state_count:
            offsets = find_policy_offsets(self.state_ptr, np.ascontiguousarray(rows, np.int32))
        if offsets is None:
            states = self.find_states(rows).astype(np.intp, copy=False)
            offsets = np.subtract(rows, self.state_ptr.take(states), dtype=np.intp)
        return states, offsets if self.row_actions is None else self.row_actions.take(rows)

    def select_choices(self, choices: SparsePolicy, states: AnyArray | None = None) -> Choices:
        """The rows that a policy uses in the ascending `states`; by default in every state."""
        rows, probabilities = choices.rows, choices.probabilities
        assert rows is not None
        if choices.ptr is None:
            if states is None:
                return Choices(rows, np.arange(self.state_count), None)
            return Choices(rows.take(states), states, None)
        if states is not None:
            positions = gather_group_members(choices.ptr, states)[1]
            rows = rows.take(positions)
            probabilities = None if probabilities is None else probabilities.take(positions)
        return Choices(rows, self.find_states(rows), probabilities)

    def find_factor_rows(self, rows: AnyArray) -> list[IndexArray]:
        """The row of each factor that `rows` select."""
        positions: dict[Axis, AnyArray | slice] = {}
        if any(index.axis == "row" for index in self.indices):
            positions["row"] = rows.astype(np.intp, copy=False)
        if any(index.axis != "row" for index in self.indices):
            positions["state"], positions["action"] = self.locate_rows(rows)
        return [take_elements(index.values, positions[index.axis]) for index in self.indices]

    def select_rows(self, rows: AnyArray) -> KroneckerProduct:
        """The transition matrix of some rows."""
        # If no table pays for all rows together, none pays for a few.
        max_length = self.max_table_length if self.sweep_plan.has_tables else 0
        selected = self.find_factor_rows(rows)
        return KroneckerProduct(self.factors, selected, len(rows), 1, max_length)

    @property
    def max_table_length(self) -> float:
        """Tables stay shorter than the rows, unless an index of that length is stored anyway."""
        has_row_index = any(index.axis == "row" for index in self.indices)
        length = max(self.row_count * (4 if has_row_index else 0.5), MIN_TABLE_LENGTH)
        return min(length, MAX_MEMORY_FRACTION * get_memory_limit() / 8)

    @cached_property
    def sweep_plan(self) -> SweepPlan:
        return SweepPlan(self)

    def iter_state_blocks(self, row_count: float = BLOCK_ROWS) -> Iterator[tuple[int, int]]:
        """Consecutive ranges of states, each with about `row_count` rows."""
        size = math.ceil(row_count * self.state_count / self.row_count)
        for first in range(0, self.state_count, size):
            yield first, min(first + size, self.state_count)

    def count_entries(self, selected: Sequence[IndexArray]) -> float:
        """The number of explicit entries of the rows that select these rows of the factors."""
        return float(_compute_widths(self.factors, selected).sum())

    @cached_property
    def entry_count(self) -> int:
        """The number of entries of the expansion."""
        if self.has_all_pairs and all(index.axis != "row" for index in self.indices):
            widths = {"state": np.ones(self.state_count), "action": np.ones(self.action_count)}
            for factor, index in zip(self.factors, self.indices, strict=True):
                widths[index.axis] *= factor.get_widths(index.values)
            return int(widths["state"].sum()) * int(widths["action"].sum())
        blocks = (np.arange(*self.state_ptr[[*span]]) for span in self.iter_state_blocks())
        return sum(int(self.count_entries(self.find_factor_rows(rows))) for rows in blocks)

    def expand_rows(
        self, selected: Sequence[IndexArray]
    ) -> tuple[Int64Array, IndexArray, FloatArray]:
        """The CSR arrays of the rows that select these rows of the factors."""
        row_ptr = compute_offsets(_compute_widths(self.factors, selected).astype(np.int64))
        stage = build_stage(np.zeros(len(row_ptr) - 1, np.int32), 1, self.factors, selected, 1)
        return row_ptr, *stage.matrix.expand_rows(int(row_ptr[-1]))

    def check_expandable(self, operation: str = "this operation") -> None:
        if self.entry_count <= get_max_expanded_entries():
            return
        size = f"{self.entry_count:,} entries ({self.entry_count * ENTRY_BYTES / 1e9:,.1f} GB)"
        cause = f"this factored model would have {size}, over the limit of"
        hint = "solve with Expected measures under Discounted, FiniteHorizon or Average"
        raise ValueError(
            f"{operation} requires explicit transitions, but {cause} "
            f"{get_max_expanded_entries():,}; {hint}, or use a smaller model"
        )

    @cached_property
    def expansion(self) -> Dynamics:
        self.check_expandable()
        selected = self.find_factor_rows(np.arange(self.row_count, dtype=np.int32))
        row_ptr, successors, probabilities = self.expand_rows(selected)
        arrays = row_ptr.astype(np.int32), successors, probabilities
        return Dynamics(self.state_ptr, *map(set_read_only, arrays))  # type: ignore[arg-type]

    @property
    def row_ptr(self) -> OffsetArray:
        return self.expansion.row_ptr

    @property
    def successors(self) -> IndexArray:
        return self.expansion.successors

    @property
    def probabilities(self) -> FloatArray:
        return self.expansion.probabilities

    def map_stages(self, transform: Callable[[Dynamics], Dynamics]) -> Dynamics:
        return transform(self.expansion)


def take_elements(values: AnyArray, indices: AnyArray | slice) -> AnyArray:
    """``values[indices]``, without the overhead of advanced indexing."""
    return values[indices] if isinstance(indices, slice) else values.take(indices, mode="wrap")


def are_factors_equal(first: Dynamics, second: Dynamics, compares_probabilities: bool) -> bool:
    """Whether both are factored, with the same rows, indices and sparsity patterns."""
    if not (isinstance(first, FactoredDynamics) and isinstance(second, FactoredDynamics)):
        return False

    def list_arrays(dynamics: FactoredDynamics) -> Iterator[Any]:
        yield from (dynamics.shape, dynamics.state_ptr, dynamics.row_actions)
        for factor, index in zip(dynamics.factors, dynamics.indices, strict=True):
            yield from (*index, factor.row_ptr, factor.columns)
            yield factor.probabilities if compares_probabilities else None

    pairs = zip(list_arrays(first), list_arrays(second), strict=False)  # the shapes come first
    return all(a is b or np.array_equal(a, b) for a, b in pairs)


def get_max_expanded_entries() -> int:
    return min(MAX_EXPANDED_ENTRIES, int(MAX_MEMORY_FRACTION * get_memory_limit() / ENTRY_BYTES))


def _compute_widths(factors: Sequence[Factor], selected: Sequence[IndexArray]) -> FloatArray:
    """Each row's number of entries, as a float so that no product overflows."""
    widths = np.ones(len(selected[0]))
    for factor, rows in zip(factors, selected, strict=True):
        if factor.max_width > 1:
            widths *= factor.get_widths(rows)
    return widths


class SweepPlan:
    """How to compute ``P values`` for every row, with no array over the rows.

    If no index depends on both the state and the action, the factors that the action selects are
    applied first. Each distinct selection is a lane: a dense column, over which the other factors'
    products are vectorised. Otherwise the items of the product are the rows.
    """

    def __init__(self, dynamics: FactoredDynamics) -> None:
        factors, indices = dynamics.factors, dynamics.indices
        self._shape, max_length = dynamics.shape, dynamics.max_table_length
        self._action_product: KroneckerProduct | None = None
        self.lanes: IndexArray | None = None
        """(actions,) The lane of each action."""
        self.lane_count = 1  # padded to whole vectors
        is_grid = dynamics.has_all_pairs or dynamics.row_actions is not None
        if not is_grid or any(index.axis == "row" for index in indices):
            selected = [index.values for index in indices]
            if any(index.axis != "row" for index in indices):
                selected = dynamics.find_factor_rows(np.arange(dynamics.row_count, dtype=np.int32))
            self._product = KroneckerProduct(factors, selected, dynamics.row_count, 1, max_length)
        else:
            self._plan_lanes(dynamics)
        actions = np.arange(dynamics.action_count)
        self.has_ordered_actions = dynamics.row_actions is None and dynamics.has_all_pairs
        self.has_ordered_actions &= len(actions) >= VECTOR_LENGTH
        """Whether the maximum over a state's rows can be vectorised, if it needs no product."""
        is_ordered = self.lanes is not None and np.array_equal(self.lanes, actions)
        self.has_ordered_lanes = self.has_ordered_actions and is_ordered
        """The same with a product."""
        products = [product for product in (self._action_product, self._product) if product]
        self.matrix: KroneckerRows = self._product.final_stage.matrix
        self.final_cost = self._product.final_stage.cost
        self.table_length = self._product.table_length
        self.cost = dynamics.row_count + sum(product.cost for product in products)
        random_axes = [i.axis for i, f in zip(indices, factors, strict=True) if f.max_width > 1]
        self.has_tables = bool(self._product.table_stages) or "action" in random_axes
        """Whether a product with only some of the rows could gain from a table."""
        row_sum_error = sum(factor.max_width + ROW_SUM_EPSILONS for factor in factors)
        self.roundoff = float(row_sum_error + sum(product.summation_length for product in products))
        """A bound on the error of ``P x``, in machine epsilons times ``P |x|``."""

    def _plan_lanes(self, dynamics: FactoredDynamics) -> None:
        factors, indices, max_length = dynamics.factors, dynamics.indices, dynamics.max_table_length
        by_action = [k for k, index in enumerate(indices) if index.axis == "action"]
        by_state = [k for k, index in enumerate(indices) if index.axis == "state"]
        self._axes = by_action + by_state
        selections = np.zeros((dynamics.action_count, 1 + len(by_action)), np.int32)
        for column, k in enumerate(by_action, 1):
            selections[:, column] = indices[k].values
        distinct, lanes = np.unique(selections, axis=0, return_inverse=True)
        self.lanes, self._used_lanes = lanes.astype(np.int32), len(distinct)
        if self._used_lanes > 1:
            self.lane_count = VECTOR_LENGTH * math.ceil(self._used_lanes / VECTOR_LENGTH)
        action_factors, state_factors = ([factors[k] for k in ks] for ks in (by_action, by_state))
        inner = math.prod(factor.column_count for factor in state_factors)
        selected = list(distinct.T[1:].copy())
        self._action_product = KroneckerProduct(
            action_factors, selected, self._used_lanes, inner, max_length
        )
        selected = [indices[k].values for k in by_state]
        self._product = KroneckerProduct(
            state_factors, selected, dynamics.state_count, self.lane_count, max_length
        )

    def compute_table(self, thread_pool: ThreadPool, values: FloatArray) -> FloatArray:
        """The dense operand whose product with `matrix` is ``P values``."""
        if self._action_product is not None:
            tensor = values.reshape(self._shape).transpose(self._axes).ravel()
            if not self._action_product.is_identity:
                tensor = self._action_product.multiply(thread_pool, tensor)
            by_lane = tensor.reshape(self._used_lanes, -1)
            values = transpose_and_pad(thread_pool, by_lane, self.lane_count)
        return self._product.compute_table(thread_pool, self._product.permute_operand(values))
