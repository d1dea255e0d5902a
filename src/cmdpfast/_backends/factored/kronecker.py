"""Products with selected rows of F_1 ⊗ ... ⊗ F_K, taken one factor at a time.

Item i selects row u_k(i) of each factor, so that its element of the product with a tensor x is

    y(i) = Σ_c F_1[u_1(i), c_1] ... F_K[u_K(i), c_K] x[c_1, ..., c_K].

This is variable elimination. After k factors, a table holds one block over (c_{k+1}, ..., c_K) for
each distinct prefix (u_1, ..., u_k) among the items. A deterministic factor only selects a part of
a block. The last factors are applied to each item directly, where a table would save no work.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cmdpfast._backends.cpu import KroneckerRows, ThreadPool, find_row_patterns
from cmdpfast._core.array_types import AnyArray, BoolArray, FloatArray, IndexArray, Int64Array

VECTOR_LENGTH = 4  # the kernels multiply this many dense columns for the cost of one
EXPANSION_COST = 2  # of an entry that is a product of several factors' entries, in plain entries
ITEM_COST = 4  # the overhead of a row of any width, in entries
MAX_MARKING_RATIO = 8  # up to this many possible keys for each item, marking is faster than sorting


@dataclass(frozen=True, eq=False)
class Factor:
    """A stochastic matrix in CSR form. Every stored probability is positive."""

    column_count: int
    row_ptr: Int64Array
    columns: IndexArray
    probabilities: FloatArray

    @classmethod
    def build_identity(cls, size: int) -> Factor:
        return cls(size, np.arange(size + 1), np.arange(size, dtype=np.int32), np.ones(size))

    @property
    def row_count(self) -> int:
        return len(self.row_ptr) - 1

    @property
    def mean_width(self) -> float:
        return len(self.columns) / self.row_count

    @cached_property
    def max_width(self) -> int:
        return int(np.diff(self.row_ptr).max())

    @cached_property
    def is_identity(self) -> bool:
        is_square = self.row_count == self.column_count == len(self.columns)
        return is_square and np.array_equal(self.columns, np.arange(self.row_count))

    @cached_property
    def patterns(self) -> IndexArray:
        """(rows,) Consecutive rows with the same columns have the same number."""
        return find_row_patterns(self.row_ptr, self.columns)

    def get_widths(self, rows: AnyArray) -> Int64Array:
        return self.row_ptr[1:].take(rows) - self.row_ptr.take(rows)


@dataclass(frozen=True, eq=False)
class Stage:
    """One sparse-times-dense product, whose dense operand has `inner` columns."""

    matrix: KroneckerRows
    inner: int
    cost: float  # in entries
    max_width: int
    column_count: int


def build_stage(
    blocks: IndexArray,
    block_count: int,
    factors: Sequence[Factor],
    selected: Sequence[IndexArray],
    inner: int,
    is_sorted: bool = False,
) -> Stage:
    """The product of each item's block with the Kronecker product of its rows of `factors`."""
    width = math.prod(factor.mean_width for factor in factors)
    entry_count = math.ceil(len(blocks) * width)
    matrix = KroneckerRows(blocks, block_count, is_sorted, factors, selected, entry_count)
    width *= EXPANSION_COST if len(factors) > 1 else 1
    cost = len(blocks) * (width + ITEM_COST) * math.ceil(inner / VECTOR_LENGTH)
    max_width = math.prod(factor.max_width for factor in factors)
    column_count = block_count * math.prod(factor.column_count for factor in factors)
    return Stage(matrix, inner, cost, max_width, column_count)


def find_distinct_keys(keys: AnyArray, key_count: int) -> tuple[AnyArray, IndexArray]:
    """The distinct `keys`, which are below `key_count`, and each key's index among them."""
    if key_count > MAX_MARKING_RATIO * len(keys):
        distinct, inverse = np.unique(keys, return_inverse=True)
        return distinct, inverse.astype(np.int32)
    is_used = np.zeros(key_count, np.bool_)
    is_used[keys] = True
    return np.flatnonzero(is_used), (is_used.cumsum(dtype=np.int32) - 1).take(keys)


class KroneckerProduct:
    """The (items, columns) matrix of the `selected` rows of the Kronecker product of `factors`.

    It multiplies row-major matrices with `inner` columns, which are passed flat. No intermediate
    table is longer than `max_table_length`.
    """

    def __init__(
        self,
        factors: Sequence[Factor],
        selected: Sequence[IndexArray],
        item_count: int,
        inner: int = 1,
        max_table_length: float = 0,
    ) -> None:
        def estimate_growth(k: int) -> float:
            return factors[k].row_count / factors[k].column_count

        deterministic = [k for k, factor in enumerate(factors) if factor.max_width == 1]
        random = sorted(sorted(set(range(len(factors))) - set(deterministic)), key=estimate_growth)
        self._shape = (*(factor.column_count for factor in factors), inner)
        self._axes = (*deterministic, *random, len(factors))
        blocks, block_count = np.zeros(item_count, np.int32), 1
        for k in deterministic:
            blocks *= factors[k].column_count
            blocks += (
                selected[k] if factors[k].is_identity else factors[k].columns.take(selected[k])
            )
            block_count *= factors[k].column_count
        self._blocks = blocks
        remaining = [factors[k] for k in random], [selected[k] for k in random]
        stages = _plan_stages(blocks, block_count, *remaining, inner, max_table_length)
        *self.table_stages, self.final_stage = stages
        self.cost = sum(stage.cost for stage in stages)
        self.table_length = self.final_stage.column_count * inner
        self.summation_length = sum(stage.max_width for stage in stages)
        """The number of additions that one element of a product can pass through."""

    @cached_property
    def is_identity(self) -> bool:
        """Whether item i selects column i, so that a product is a copy."""
        columns = np.arange(math.prod(self._shape[:-1]))
        return self.summation_length == 1 and np.array_equal(self._blocks, columns)

    def permute_operand(self, x: FloatArray) -> FloatArray:
        """`x` with its axes in the order in which the factors are applied. It may be a view."""
        return x.reshape(self._shape).transpose(self._axes).ravel()

    def permute_columns(self, columns: AnyArray) -> AnyArray:
        """The indices of `columns` in a permuted operand."""
        axes, shape = self._axes[:-1], self._shape[:-1]
        if axes == tuple(sorted(axes)):
            return columns
        components = np.unravel_index(columns, shape)
        return np.ravel_multi_index([components[k] for k in axes], [shape[k] for k in axes])

    def _restore_axes(self, x: AnyArray) -> AnyArray:
        shape = [self._shape[axis] for axis in self._axes]
        return x.reshape(shape).transpose(np.argsort(self._axes)).ravel()

    def compute_table(self, thread_pool: ThreadPool, permuted: FloatArray) -> FloatArray:
        """The operand of `final_stage`."""
        table = permuted
        for stage in self.table_stages:
            table = stage.matrix.multiply(thread_pool, table, stage.inner)
        return table

    def multiply(self, thread_pool: ThreadPool, x: FloatArray) -> FloatArray:
        return self.multiply_permuted(thread_pool, self.permute_operand(x))

    def multiply_permuted(self, thread_pool: ThreadPool, permuted: FloatArray) -> FloatArray:
        table, stage = self.compute_table(thread_pool, permuted), self.final_stage
        return stage.matrix.multiply(thread_pool, table, stage.inner)

    def multiply_transposed(self, thread_pool: ThreadPool, x: FloatArray) -> FloatArray:
        for stage in reversed([*self.table_stages, self.final_stage]):
            x = stage.matrix.multiply_transposed(thread_pool, x, stage.inner)
        return self._restore_axes(x)

    def find_nonzero_columns(self, thread_pool: ThreadPool) -> BoolArray:
        """(columns,) Whether some item has an entry in each. It requires `inner` to be 1."""
        marks = self.final_stage.matrix.mark_columns(thread_pool)
        for stage in reversed(self.table_stages):
            mass = marks.astype(np.float64)
            marks = stage.matrix.multiply_transposed(thread_pool, mass, stage.inner) > 0
        return self._restore_axes(marks)


def _plan_stages(
    blocks: IndexArray,
    block_count: int,
    factors: list[Factor],
    selected: list[IndexArray],
    inner: int,
    max_table_length: float,
) -> list[Stage]:
    """The cheapest plan that tabulates a prefix of `factors`, and applies the rest by item."""
    best = [build_stage(blocks, block_count, factors, selected, inner)]
    if not max_table_length:
        return best
    tables: list[Stage] = []
    for k, factor in enumerate(factors):
        keys = blocks.astype(np.int64) * factor.row_count + selected[k]
        prefixes, blocks = find_distinct_keys(keys, block_count * factor.row_count)
        block_length = inner * math.prod(later.column_count for later in factors[k + 1 :])
        if len(prefixes) * block_length > max_table_length:
            break
        parents, rows = (part.astype(np.int32) for part in np.divmod(prefixes, factor.row_count))
        tables.append(build_stage(parents, block_count, [factor], [rows], block_length, True))
        block_count = len(prefixes)
        final = build_stage(blocks, block_count, factors[k + 1 :], selected[k + 1 :], inner)
        best = min(best, [*tables, final], key=lambda plan: sum(stage.cost for stage in plan))
    return best
