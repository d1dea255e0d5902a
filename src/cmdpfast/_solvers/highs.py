"""Linear and integer programs in HiGHS. No other module imports highspy."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import highspy
import numpy as np
from numpy.typing import NDArray

from cmdpfast._core.array_types import FloatArray

MAX_LP_ENTRIES = int(np.iinfo(np.int32).max)  # HiGHS's indices are 32-bit, and overflow silently

MAX_POOLED_ENTRIES = 10_000
"""An instance that has held more entries is not reused, since it would keep their memory."""

MIN_WARM_START_ROWS = 32
"""From this many rows, a dense LP with added variables is solved faster from its last basis."""

_STRATEGIES = highspy.simplex_constants.SimplexStrategy
_DUAL, _PRIMAL = int(_STRATEGIES.kSimplexStrategyDual), int(_STRATEGIES.kSimplexStrategyPrimal)
_BY_COLUMN, _MAXIMISE = int(highspy.MatrixFormat.kColwise), int(highspy.ObjSense.kMaximize)
_NONBASIC, _BASIC = highspy.HighsBasisStatus.kLower, highspy.HighsBasisStatus.kBasic


type CscArrays = tuple[FloatArray, NDArray[Any], NDArray[Any]]
"""A matrix in compressed sparse column form: values, row indices and column offsets."""


def to_csc_arrays(transposed: Any) -> CscArrays:
    """Convert a SciPy (variables, rows) matrix that has no duplicate entries."""
    matrix = transposed.tocsr()
    return matrix.data, matrix.indices, matrix.indptr


@contextmanager
def isolate_highs_scheduler() -> Iterator[bool]:
    """Yield whether this thread has no HiGHS scheduler; if so, reset the scheduler on exit.

    The first run creates a per-thread scheduler, whose thread count later runs must match and which
    a fork breaks. An existing scheduler belongs to the caller.
    """
    has_no_scheduler = not highspy.Highs.getThreadSchedulerNumThreads()
    try:
        yield has_no_scheduler
    finally:
        if has_no_scheduler:
            highspy.Highs.resetThreadScheduler(True)


@dataclass(frozen=True, eq=False)
class LpSolution:
    x: FloatArray
    duals: FloatArray  # the derivative of the objective in each row's bound


class LinearSolver:
    """Maximises ``objective @ x`` over ``x >= 0`` and ``lower <= A @ x <= upper``."""

    _instance_pool: ClassVar[deque[tuple[weakref.ref[Any], highspy.Highs]]] = deque(maxlen=2)
    """Instances to reuse after their owners are collected: creating one costs a small LP.

    No finaliser returns them to the pool, because Python discards a KeyboardInterrupt in one.
    """

    def __init__(self, poll: Callable[[], None] | None = None, **options: Any) -> None:
        self._highs, self._poll, self._loaded = self._acquire_instance(), poll, False
        self._error: Exception | None = None
        self._basis: Any = None
        self.set_options(output_flag=False, threads=1, small_matrix_value=1e-12, **options)
        if poll is not None:
            # A strong reference would keep a large LP in memory until the cycle collector runs.
            proxy = weakref.proxy(self)
            highs = self._highs
            for callback in highs.cbSimplexInterrupt, highs.cbIpmInterrupt, highs.cbMipInterrupt:
                callback.subscribe(lambda event: proxy._poll_interrupt(event))  # noqa: PLW0108

    def _acquire_instance(self) -> highspy.Highs:
        with suppress(IndexError):
            owner, highs = self._instance_pool.popleft()
            if owner() is None:
                highs.clear()
                return highs
        return highspy.Highs()  # type: ignore[no-untyped-call]

    def set_options(self, **options: Any) -> None:
        for name, value in options.items():
            if self._highs.setOptionValue(name, value) != highspy.HighsStatus.kOk:
                raise RuntimeError(f"HiGHS rejected the option {name}={value!r}")

    def solve(
        self, objective: FloatArray, columns: CscArrays, lower: FloatArray, upper: FloatArray
    ) -> LpSolution | None:
        """The optimum, if HiGHS finds one."""
        return self.solve_loaded_lp() if self.load_lp(objective, columns, lower, upper) else None

    def solve_dense(
        self, objective: FloatArray, transposed: FloatArray, lower: FloatArray, upper: FloatArray
    ) -> LpSolution | None:
        """`solve` from A's dense transpose, (variables, rows), warm-started from the last basis."""
        lp_data, solution = (objective, _dense_to_csc_arrays(transposed), lower, upper), None
        if len(lower) < MIN_WARM_START_ROWS:
            return self.solve(*lp_data)
        basis, self._basis = self._basis, None
        added_count = len(objective) - len(basis.col_status) if basis else -1
        if added_count >= 0 and len(basis.row_status) == len(lower) and self.load_lp(*lp_data):
            basis.col_status += [_NONBASIC] * added_count
            self._highs.setBasis(basis)
            self.set_options(simplex_strategy=_PRIMAL)  # new variables leave the basis feasible
            solution = self.solve_loaded_lp()
            self.set_options(simplex_strategy=_DUAL)
        if solution := solution or self.solve(*lp_data):
            self._basis = self._highs.getBasis()
        return solution

    def load_lp(
        self, objective: FloatArray, columns: CscArrays, lower: FloatArray, upper: FloatArray
    ) -> bool:
        count, (values, rows, starts) = len(objective), columns
        if not self._loaded and self._poll is None and len(values) <= MAX_POOLED_ENTRIES:
            self._instance_pool.append((weakref.ref(self), self._highs))
        self._loaded = True
        sizes, bounds = (count, len(lower), len(values)), (np.zeros(count), np.full(count, np.inf))
        matrix = starts.astype(np.int32), rows.astype(np.int32, copy=False), values
        lp = *sizes, _BY_COLUMN, _MAXIMISE, 0.0, objective, *bounds, lower, upper, *matrix
        status = self._highs.passModel(*lp, np.zeros(count, np.int32))
        return status != highspy.HighsStatus.kError

    def add_rows(self, rows: FloatArray, lower: FloatArray, upper: FloatArray) -> bool:
        """Add dense (rows, variables) constraints."""
        values, variables, starts = _dense_to_csc_arrays(rows)
        arguments = len(rows), lower, upper, len(values), starts, variables, values
        return self._highs.addRows(*arguments) != highspy.HighsStatus.kError

    def add_fixed_variables(self, objective: FloatArray, rows: NDArray[Any]) -> NDArray[np.int32]:
        """Add a variable, fixed at zero, to each of `rows`, and return their indices.

        They do not change the optimum, but while one is basic, its row's dual equals its objective
        coefficient.
        """
        count, first_index = len(rows), self._highs.getNumCol()
        zeros, order = np.zeros(count), np.arange(count, dtype=np.int32)
        rows = rows.astype(np.int32)
        self._highs.addCols(count, objective, zeros, zeros, count, order, rows, zeros + 1)
        return first_index + order

    def set_upper_bounds(self, variables: NDArray[Any], upper: FloatArray) -> None:
        """The next solve starts from the last basis."""
        count = len(variables)
        self._highs.changeColsBounds(count, variables.astype(np.int32), np.zeros(count), upper)

    def set_basis(self, variables: NDArray[Any], rows: list[int]) -> None:
        """Start simplex with these variables, and these rows' slacks, in the basis."""
        basis = highspy.HighsBasis()
        row_count = self._highs.getNumRow()
        basis.col_status = _list_statuses(self._highs.getNumCol(), variables.tolist())
        basis.row_status = _list_statuses(row_count, rows)
        basis.alien = len(variables) + len(rows) != row_count  # HiGHS completes an alien one
        self._highs.setBasis(basis)

    def solve_loaded_lp(self) -> LpSolution | None:
        self._highs.run()
        if self._error is not None:
            raise self._error
        if self._highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            return None
        solution = self._highs.getSolution()
        return LpSolution(np.array(solution.col_value), np.array(solution.row_dual))

    @property
    def pivot_count(self) -> int:
        """The simplex iterations of the last solve."""
        return int(self._highs.getInfoValue("simplex_iteration_count")[1])

    def solve_integer_program(self, variables: NDArray[Any]) -> FloatArray | None:
        """The best point found with integer `variables`; None if none was, up to any limit set."""
        integrality = np.full(len(variables), int(highspy.HighsVarType.kInteger), np.uint8)
        self._highs.changeColsIntegrality(len(variables), variables.astype(np.int32), integrality)
        self._highs.run()
        if self._error is not None:
            raise self._error
        if self._highs.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
            return None
        return np.array(self._highs.getSolution().col_value)

    def _poll_interrupt(self, event: Any) -> None:
        assert self._poll is not None
        try:
            self._poll()
        except Exception as error:  # noqa: BLE001 (raised again once HiGHS has returned)
            self._error = error
            event.interrupt()


def _list_statuses(count: int, basic_indices: list[int]) -> list[highspy.HighsBasisStatus]:
    statuses = [_NONBASIC] * count
    for index in basic_indices:
        statuses[index] = _BASIC
    return statuses


def _dense_to_csc_arrays(matrix: FloatArray) -> CscArrays:
    width, entries = matrix.shape[1], np.arange(matrix.size + 1, dtype=np.int32)
    return matrix.ravel(), entries[:-1] % width, entries[::width].copy()
