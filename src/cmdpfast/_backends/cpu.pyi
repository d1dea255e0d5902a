from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, final

import numpy as np
from numpy.typing import NDArray

from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray

type _Int64Array = NDArray[np.int64]

JACOBI: int
FORWARD: int
BACKWARD: int
COMPONENT_ORDER: int
CACHED_ORDER: int
NATURAL_ORDER: int

@final
class ThreadPool:
    def __init__(self, threads: int, on_poll: Callable[[], None] | None = None) -> None: ...
    def close(self) -> None: ...
    @property
    def work(self) -> int: ...
    def set_simd(self, enabled: bool) -> bool: ...
    def check_interrupt(self) -> None: ...

@final
class SparsePolicy:
    rows: IndexArray | None
    ptr: IndexArray | None
    probabilities: FloatArray | None
    def __init__(
        self,
        rows: IndexArray | None,
        ptr: IndexArray | None = None,
        probabilities: FloatArray | None = None,
    ) -> None: ...

@final
class Signals:
    arrays: tuple[FloatArray, ...]
    def __init__(self, thread_pool: ThreadPool, arrays: Iterable[FloatArray]) -> None: ...
    def compute_weighted_sum(
        self, weights: FloatArray, roundoff_factor: float = 0, out: FloatArray | None = None
    ) -> FloatArray: ...
    def compute_returns(
        self, choices: SparsePolicy, state_occupancy: FloatArray
    ) -> tuple[FloatArray, FloatArray]: ...

@final
class StepKernels:
    def __init__(
        self, thread_pool: ThreadPool, stages: list[Kernels], arrays: list[FloatArray]
    ) -> None: ...
    def run_backward_sweeps(
        self,
        first_step: int,
        weights: FloatArray,
        roundoff_factor: float,
        discount: float,
        values: FloatArray,
        policy: IndexArray,
        with_residuals: bool,
    ) -> tuple[IndexArray, FloatArray]: ...
    def propagate_mass(
        self, first_step: int, count: int, choices: SparsePolicy, mass: FloatArray
    ) -> tuple[FloatArray, FloatArray]: ...
    def compute_returns(
        self, first_step: int, choices: SparsePolicy, masses: FloatArray
    ) -> FloatArray: ...
    def run_policy_backups(
        self, first_step: int, weights: FloatArray, choices: SparsePolicy, values: FloatArray
    ) -> FloatArray: ...

@final
class Kernels:
    def __init__(
        self,
        state_ptr: IndexArray,
        row_ptr: IndexArray | _Int64Array,
        successors: IndexArray,
        probabilities: FloatArray,
    ) -> None: ...
    def run_bellman_sweep(
        self,
        thread_pool: ThreadPool,
        reward: FloatArray,
        discount: float,
        order: int,
        before: FloatArray,
        after: FloatArray,
        policy: IndexArray,
        margin: float = 0,
        state_weights: FloatArray | None = None,
    ) -> tuple[float, float, int]: ...
    def run_partial_sweep(
        self,
        thread_pool: ThreadPool,
        reward: FloatArray,
        discount: float,
        before: FloatArray,
        after: FloatArray,
        policy: IndexArray,
        margin: float,
        state_weights: FloatArray | None,
        gaps: FloatArray,
        drift: float,
    ) -> tuple[float, float, int]: ...
    def estimate_shared_speedup(self, thread_pool: ThreadPool, min_speedup: float) -> float: ...
    def find_shared_rows(
        self, thread_pool: ThreadPool, min_speedup: float
    ) -> SharedRows | None: ...
    def solve_topological(
        self,
        thread_pool: ThreadPool,
        reward: FloatArray,
        margin: float,
        ranges: IndexArray,
        values: FloatArray,
        policy: IndexArray,
    ) -> bool: ...
    def compute_topological_occupancy(
        self,
        thread_pool: ThreadPool,
        ranges: IndexArray,
        policy: IndexArray,
        min_occupancy: float,
        x: FloatArray,
    ) -> bool: ...
    def compute_supersolution(
        self,
        thread_pool: ThreadPool,
        reward: FloatArray,
        resolution: float,
        max_entries: int,
        values: FloatArray,
    ) -> bool: ...
    def compute_bellman_residuals(
        self,
        thread_pool: ThreadPool,
        reward: FloatArray,
        discount: float,
        values: FloatArray,
        roundoff_factor: float = 0,
        value_roundoff_factor: float = 0,
        out: FloatArray | None = None,
    ) -> FloatArray: ...
    def propagate_mass(
        self, thread_pool: ThreadPool, choices: SparsePolicy, mass: FloatArray
    ) -> FloatArray: ...
    def build_balance_matrix(
        self, discount: float
    ) -> tuple[FloatArray, IndexArray, _Int64Array]: ...
    def find_strong_components(
        self, choices: SparsePolicy, roots: FloatArray | None = None
    ) -> tuple[int, IndexArray]: ...
    def find_end_components(
        self, allowed: BoolArray, components: IndexArray | None = None
    ) -> tuple[int, IndexArray]: ...
    def prune_dead_ends(self, allowed: BoolArray) -> None: ...
    def compute_distances(self, reached: BoolArray, distance: IndexArray) -> None: ...
    def compute_attractor(
        self, allowed: BoolArray, reached: BoolArray, policy: IndexArray
    ) -> None: ...
    def expand_region(self, max_states: int, inside: BoolArray) -> None: ...
    def order_breadth_first(
        self, max_frontier: int
    ) -> tuple[IndexArray, NDArray[np.uint32]] | None: ...
    def number_quotient_states(
        self, component: IndexArray, label: IndexArray
    ) -> tuple[int, IndexArray]: ...
    def find_cycle_ranges(self) -> IndexArray: ...
    def build_quotient(
        self, selected: BoolArray, state_map: IndexArray, stops: BoolArray
    ) -> tuple[IndexArray, _Int64Array, IndexArray, FloatArray, IndexArray]: ...

class _Halo(Protocol):
    border_states: IndexArray
    border_buffer: FloatArray
    ghost_buffer: FloatArray
    def exchange_buffers(self, transposed: bool) -> None: ...
    def reduce_scalars(
        self, first: float, second: float, maximum: float
    ) -> tuple[float, float, float]: ...

@final
class SharedRows:
    def run_jacobi_sweep(
        self,
        reward: FloatArray,
        discount: float,
        before: FloatArray,
        after: FloatArray,
        policy: IndexArray,
        margin: float = 0,
        state_weights: FloatArray | None = None,
    ) -> tuple[float, float, int]: ...

@final
class SmallModels:
    policy: IndexArray
    values: FloatArray
    state_occupancy: FloatArray
    def __init__(
        self,
        model: Kernels,
        starts: _Int64Array,
        signals: Signals,
        initial: FloatArray,
        discount: float,
        policy: IndexArray,
    ) -> None: ...
    def set_policy(self, policy: IndexArray) -> None: ...
    def solve(
        self, thread_pool: ThreadPool, weights: FloatArray, reward: FloatArray, margin: float
    ) -> None: ...

@final
class Chain:
    def __init__(self, thread_pool: ThreadPool, model: Kernels) -> None: ...
    def set_policy(
        self,
        choices: SparsePolicy,
        discount: float,
        order: int,
        stopped: BoolArray | None = None,
        roots: FloatArray | None = None,
    ) -> None: ...
    @property
    def is_exact(self) -> bool: ...
    def force_direct_solve(self) -> None: ...
    def find_recurrent_classes(self) -> tuple[int, IndexArray]: ...
    def multiply_vectors(self, occupancy: FloatArray, values: FloatArray) -> float: ...
    def find_reached_states(self, roots: FloatArray) -> BoolArray: ...
    def solve(
        self, transposed: bool, rhs: FloatArray, x: FloatArray, atol: float, rtol: float
    ) -> bool: ...
    def solve_stationary(self, banded_only: bool, x: FloatArray) -> bool: ...
    def solve_distributed(
        self,
        halo: _Halo,
        transposed: bool,
        rhs: FloatArray,
        x: FloatArray,
        atol: float,
        rtol: float,
    ) -> bool: ...

class _Factor(Protocol):
    @property
    def column_count(self) -> int: ...
    @property
    def max_width(self) -> int: ...
    @property
    def row_ptr(self) -> _Int64Array: ...
    @property
    def columns(self) -> IndexArray: ...
    @property
    def patterns(self) -> IndexArray: ...
    @property
    def probabilities(self) -> FloatArray: ...

@final
class KroneckerRows:
    def __init__(
        self,
        blocks: IndexArray,
        block_count: int,
        is_sorted: bool,
        factors: Sequence[_Factor],
        selected: Sequence[IndexArray],
        entry_count: int,
    ) -> None: ...
    def multiply(self, thread_pool: ThreadPool, x: FloatArray, inner: int) -> FloatArray: ...
    def multiply_transposed(
        self, thread_pool: ThreadPool, x: FloatArray, inner: int
    ) -> FloatArray: ...
    def mark_columns(self, thread_pool: ThreadPool) -> BoolArray: ...
    def expand_rows(self, entry_count: int) -> tuple[IndexArray, FloatArray]: ...

@final
class ActionRanges:
    drift: float
    def __init__(self, state_count: int) -> None: ...

class FactoredValues:
    def __init__(
        self,
        thread_pool: ThreadPool,
        state_ptr: IndexArray,
        row_actions: IndexArray | None,
        by_state: FloatArray,
        by_action: FloatArray,
        by_row: FloatArray | None,
        offset: float,
        has_ordered_lanes: bool,
        matrix: KroneckerRows | None = None,
        table: FloatArray | None = None,
        lanes: IndexArray | None = None,
        lane_count: int = 1,
    ) -> None: ...
    def run_sweep(
        self,
        first: int,
        last: int,
        before: FloatArray,
        after: FloatArray,
        policy: IndexArray | None,
        margin: float,
        state_weights: FloatArray | None,
        ranges: ActionRanges | None,
    ) -> tuple[float, float, int]: ...
    def tabulate_rows(self, first: int, last: int, out: FloatArray) -> None: ...

def find_row_patterns(row_ptr: _Int64Array, columns: IndexArray) -> IndexArray: ...
def allocate_aligned(length: int) -> FloatArray: ...
def transpose_and_pad(thread_pool: ThreadPool, x: FloatArray, column_count: int) -> FloatArray: ...
def find_policy_offsets(state_ptr: IndexArray, rows: IndexArray) -> _Int64Array | None: ...
def run_lattice_sweep(
    thread_pool: ThreadPool,
    step: tuple[object, ...],
    stage_rewards: tuple[object, ...],
    next_values: FloatArray,
    out: FloatArray,
    actions: NDArray[np.uint8 | np.uint16 | np.uint32],
) -> None: ...
def run_envelope_sweep(
    thread_pool: ThreadPool,
    terms: tuple[object, ...],
    side: float,
    tolerance: float,
    lattice_rtol: float,
    source: tuple[object, ...],
    target: tuple[object, ...],
    greedy_actions: IndexArray,
    states: IndexArray,
    work: int,
) -> tuple[float, float]: ...
def run_envelope_steps(
    thread_pool: ThreadPool,
    terms: tuple[object, ...],
    block: tuple[object, ...],
    side: float,
    lattice_rtol: float,
    source: tuple[object, ...],
    target: tuple[object, ...],
    greedy_actions: IndexArray,
    totals: tuple[float, float, float, int],
    padding: int,
    overhead_nodes: int,
) -> tuple[int, int, tuple[int, int, int], tuple[float, float, float, int]]: ...
def double_spacing(
    thread_pool: ThreadPool,
    source: tuple[object, ...],
    target: tuple[object, ...],
    side: float,
    states: IndexArray,
) -> None: ...
def finish_richardson_step(
    thread_pool: ThreadPool,
    rhs: FloatArray,
    shift: float,
    discount: float,
    x: FloatArray,
    atol: float,
    rtol: float,
    product: FloatArray,
) -> tuple[float, float, float, float, float, float]: ...
def dissect_graph(
    thread_pool: ThreadPool, ptr: _Int64Array, neighbours: IndexArray
) -> tuple[IndexArray, IndexArray, IndexArray]: ...

@final
class AssemblyTree:
    def __init__(
        self,
        thread_pool: ThreadPool,
        first_descendants: IndexArray,
        starts: NDArray[Any],
        indices: IndexArray,
        index_ptr: NDArray[Any],
        offsets: _Int64Array,
    ) -> None: ...
    def compute_cholesky(self, factor: FloatArray, dropped_pivot: float) -> None: ...
    def solve_lower(self, factor: FloatArray, x: FloatArray) -> None: ...
    def solve_upper(self, factor: FloatArray, x: FloatArray) -> None: ...
