# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Forwards arrays to the C core. `csrc/cmdpfast.h` documents each kernel."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t
from libc.stdlib cimport free, malloc

import numpy as np

cdef extern from "cmdpfast.h" nogil:
    ctypedef bint flag "bool"
    ctypedef enum cf_status:
        CF_OK, CF_NO_MEMORY, CF_INTERRUPTED, CF_INACCURATE
    ctypedef enum cf_sweep_order:
        CF_JACOBI, CF_FORWARD, CF_BACKWARD
    ctypedef enum cf_chain_order:
        CF_COMPONENT_ORDER, CF_CACHED_ORDER, CF_NATURAL_ORDER
    ctypedef struct cf_thread_pool
    ctypedef struct cf_chain
    ctypedef struct cf_shared_rows
    ctypedef struct cf_dynamics:
        int32_t states
        const int32_t *state_ptr
        const void *row_ptr
        flag wide
        const int32_t *successors
        const double *probabilities
    ctypedef struct cf_sparse_policy:
        const int32_t *ptr
        const int32_t *rows
        const double *probabilities
    ctypedef struct cf_sweep_result:
        double residual, improvement
        int64_t switch_count
    ctypedef struct cf_model_buffers:
        int32_t states
        int32_t *state_ptr
        int64_t *row_ptr
        int32_t *successors
        double *probabilities
        int32_t *source
    ctypedef struct cf_small_models:
        int32_t models
        const int64_t *starts
        int count
        const double **signals
        const double *initial
        double discount
        int32_t *policy
        double *by_signal
        double *values
        double *occupancy
        flag solved, presweep
    ctypedef struct cf_halo:
        int32_t local_count
        int64_t border_count
        const int32_t *border_states
        double *border_buffer
        double *ghost_buffer
        void *host
        flag (*exchange_buffers)(void *, flag) noexcept
        flag (*reduce_scalars)(void *, double *) noexcept

    cf_thread_pool *cf_thread_pool_new(int, flag (*)(void *) noexcept, void *)
    void cf_thread_pool_free(cf_thread_pool *)
    int64_t cf_thread_pool_get_work(const cf_thread_pool *)
    flag cf_thread_pool_set_simd(cf_thread_pool *, flag)
    cf_sweep_result cf_run_bellman_sweep(cf_thread_pool *, const cf_dynamics *, const double *,
                                         double, cf_sweep_order, double, const double *,
                                         const double *, double *, int32_t *)
    cf_sweep_result cf_run_partial_sweep(cf_thread_pool *, const cf_dynamics *, const double *,
                                         double, double, const double *, const double *, double *,
                                         int32_t *, double *, double)
    double cf_estimate_shared_speedup(cf_thread_pool *, const cf_dynamics *, double)
    cf_shared_rows *cf_shared_rows_new(cf_thread_pool *, const cf_dynamics *, double)
    void cf_shared_rows_free(cf_shared_rows *)
    cf_sweep_result cf_run_shared_sweep(cf_thread_pool *, const cf_dynamics *, cf_shared_rows *,
                                        const double *, double, double, const double *,
                                        const double *, double *, int32_t *)
    cf_status cf_solve_topological(cf_thread_pool *, const cf_dynamics *, const double *, double,
                                   int32_t, const int32_t *, double *, int32_t *)
    cf_status cf_solve_small_models(cf_thread_pool *, const cf_dynamics *, const cf_small_models *,
                                    const double *, const double *, double)
    cf_status cf_compute_topological_occupancy(cf_thread_pool *, const cf_dynamics *, int32_t,
                                               const int32_t *, const int32_t *, double, double *)
    cf_status cf_compute_supersolution(cf_thread_pool *, const cf_dynamics *, const double *,
                                       double, int64_t, double *)
    cf_status cf_chain_solve_stationary(cf_chain *, cf_thread_pool *, flag, double *)
    flag cf_chain_is_exact(const cf_chain *)
    void cf_chain_force_direct_solve(cf_chain *)
    void cf_compute_bellman_residuals(cf_thread_pool *, const cf_dynamics *, const double *, double,
                                      const double *, double, double, double *)
    void cf_compute_weighted_sum(cf_thread_pool *, int64_t, int, const double **, const double *,
                                 double, double *)
    cf_status cf_compute_returns(cf_thread_pool *, int32_t, const cf_sparse_policy *,
                                 const double *, int, const double **, double *, double *)
    void cf_propagate_mass(cf_thread_pool *, const cf_dynamics *, const cf_sparse_policy *,
                           const double *, double *)
    cf_status cf_build_balance_matrix(const cf_dynamics *, double, int64_t *, int32_t *, double *)
    cf_chain *cf_chain_new()
    void cf_chain_free(cf_chain *)
    cf_status cf_chain_set_policy(cf_chain *, cf_thread_pool *, const cf_dynamics *, flag,
                                  const cf_sparse_policy *, double, const uint8_t *, const double *,
                                  cf_chain_order)
    int32_t cf_chain_find_recurrent_classes(const cf_chain *, int32_t *)
    void cf_chain_find_reached(const cf_chain *, const double *, uint8_t *)
    double cf_chain_multiply(cf_chain *, cf_thread_pool *, const double *, const double *)
    cf_status cf_chain_solve(cf_chain *, cf_thread_pool *, flag, const double *, double, double,
                             double *)
    cf_status cf_chain_solve_richardson(cf_chain *, cf_thread_pool *, flag, const double *, double,
                                        double, double *)
    cf_status cf_chain_solve_distributed(cf_chain *, cf_thread_pool *, const cf_halo *, flag,
                                         const double *, double, double, double *)
    int32_t cf_find_strong_components(const cf_dynamics *, const cf_sparse_policy *, const double *,
                                      int32_t *)
    int32_t cf_find_end_components(const cf_dynamics *, uint8_t *, flag, int32_t *)
    cf_status cf_prune_dead_ends(const cf_dynamics *, uint8_t *)
    cf_status cf_compute_distances(const cf_dynamics *, uint8_t *, int32_t *)
    cf_status cf_compute_attractor(const cf_dynamics *, const uint8_t *, uint8_t *, int32_t *)
    cf_status cf_expand_region(const cf_dynamics *, int32_t, uint8_t *)
    flag cf_order_breadth_first(const cf_dynamics *, int32_t, int32_t *, uint32_t *)
    int32_t cf_number_quotient_states(int32_t, const int32_t *, const int32_t *, int32_t *)
    int32_t cf_find_cycle_ranges(const cf_dynamics *, int32_t *)
    void cf_build_quotient(const cf_dynamics *, const uint8_t *, const int32_t *, const uint8_t *,
                           const cf_model_buffers *)

JACOBI, FORWARD, BACKWARD = CF_JACOBI, CF_FORWARD, CF_BACKWARD
COMPONENT_ORDER, CACHED_ORDER, NATURAL_ORDER = CF_COMPONENT_ORDER, CF_CACHED_ORDER, CF_NATURAL_ORDER


cdef inline const double *get_double_pointer(const double[::1] array) noexcept nogil:
    if array is None:
        return NULL
    return &array[0]


cdef inline const int32_t *get_int32_pointer(const int32_t[::1] array) noexcept nogil:
    if array is None:
        return NULL
    return &array[0]


cdef inline const uint8_t *get_uint8_pointer(const uint8_t[::1] array) noexcept nogil:
    if array is None:
        return NULL
    return &array[0]


cdef int check_allocation(bint success) except -1:
    if not success:
        raise MemoryError("cmdpfast ran out of memory: an allocation in the C core failed")


cdef class ThreadPool:
    """Threads for one caller. Kernels call `on_poll` periodically, and propagate errors."""

    cdef cf_thread_pool *thread_pool
    cdef object on_poll, error

    def __cinit__(self, int threads, on_poll=None):
        self.on_poll = on_poll
        self.thread_pool = cf_thread_pool_new(threads, poll_host, <void *>self)
        check_allocation(self.thread_pool != NULL)

    def __dealloc__(self):
        if self.thread_pool:
            cf_thread_pool_free(self.thread_pool)

    def close(self):
        cf_thread_pool_free(self.get_handle())
        self.thread_pool, self.on_poll = NULL, None

    cdef cf_thread_pool *get_handle(self) except NULL:
        if not self.thread_pool:
            raise RuntimeError("the ThreadPool is closed, because its job has ended")
        return self.thread_pool

    cdef bint check_status(self, cf_status status) except -1:
        check_allocation(status != CF_NO_MEMORY)
        if status == CF_INTERRUPTED:
            error, self.error = self.error, None
            raise error
        return status == CF_OK

    @property
    def work(self):
        return cf_thread_pool_get_work(self.get_handle())

    def set_simd(self, bint enabled):
        return cf_thread_pool_set_simd(self.get_handle(), enabled)

    def check_interrupt(self):
        if self.on_poll is not None:
            self.on_poll()


cdef flag poll_host(void *host) noexcept with gil:
    try:
        (<ThreadPool>host).check_interrupt()
    except BaseException as error:
        (<ThreadPool>host).error = error
        return True
    return False


cdef class SparsePolicy:
    """The rows of each state, with their probabilities. The arrays are not copied."""

    cdef cf_sparse_policy c
    cdef readonly object rows, ptr, probabilities

    def __cinit__(self, rows, ptr=None, probabilities=None):
        self.rows, self.ptr, self.probabilities = rows, ptr, probabilities
        self.c = cf_sparse_policy(get_int32_pointer(ptr), get_int32_pointer(rows),
                                  get_double_pointer(probabilities))

    def __reduce__(self):
        return SparsePolicy, (self.rows, self.ptr, self.probabilities)


cdef class Signals:
    """Per-row arrays of equal length, which are not copied."""

    cdef const double **pointers
    cdef int count
    cdef ThreadPool thread_pool
    cdef readonly tuple arrays

    def __cinit__(self, ThreadPool thread_pool, arrays):
        self.thread_pool, self.arrays = thread_pool, tuple(arrays)
        self.count = len(self.arrays)
        self.pointers = <const double **>malloc((self.count + 1) * sizeof(double *))
        check_allocation(self.pointers != NULL)
        for k in range(self.count):
            self.pointers[k] = get_double_pointer(self.arrays[k])

    def __dealloc__(self):
        free(self.pointers)

    def compute_weighted_sum(self, const double[::1] weights, double roundoff_factor=0, out=None):
        if out is None:
            out = np.empty(len(self.arrays[0]))
        cdef double[::1] target = out
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        with nogil:
            cf_compute_weighted_sum(pool, target.shape[0], self.count, self.pointers, &weights[0],
                                    roundoff_factor, &target[0])
        return out

    def compute_returns(self, SparsePolicy choices, const double[::1] state_occupancy):
        out = np.empty((2, self.count))
        cdef double[:, ::1] target = out
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        with nogil:
            status = cf_compute_returns(pool, state_occupancy.shape[0], &choices.c,
                                        &state_occupancy[0], self.count, self.pointers,
                                        &target[0, 0], &target[1, 0])
        check_allocation(status == CF_OK)
        return out[0], out[1]


cdef class Kernels:
    """The kernels over one model's arrays, which are not copied."""

    cdef cf_dynamics c
    cdef tuple arrays

    def __cinit__(self, state_ptr, row_ptr, successors, probabilities):
        cdef const int64_t[::1] wide
        self.arrays = (state_ptr, row_ptr, successors, probabilities)
        self.c = cf_dynamics(len(state_ptr) - 1, get_int32_pointer(state_ptr), NULL,
                             row_ptr.itemsize == 8, get_int32_pointer(successors),
                             get_double_pointer(probabilities))
        if self.c.wide:
            wide = row_ptr
            self.c.row_ptr = &wide[0]
        else:
            self.c.row_ptr = get_int32_pointer(row_ptr)

    def run_bellman_sweep(self, ThreadPool thread_pool, const double[::1] reward, double discount,
                          int order, const double[::1] before, double[::1] after,
                          int32_t[::1] policy, double margin=0,
                          const double[::1] state_weights=None):
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        with nogil:
            result = cf_run_bellman_sweep(pool, &self.c, &reward[0], discount,
                                          <cf_sweep_order>order, margin,
                                          get_double_pointer(state_weights), &before[0], &after[0],
                                          &policy[0])
        thread_pool.check_interrupt()
        return result.residual, result.improvement, result.switch_count

    def run_partial_sweep(self, ThreadPool thread_pool, const double[::1] reward, double discount,
                          const double[::1] before, double[::1] after, int32_t[::1] policy,
                          double margin, const double[::1] state_weights, double[::1] gaps,
                          double drift):
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        with nogil:
            result = cf_run_partial_sweep(pool, &self.c, &reward[0], discount, margin,
                                          get_double_pointer(state_weights), &before[0], &after[0],
                                          &policy[0], &gaps[0], drift)
        thread_pool.check_interrupt()
        return result.residual, result.improvement, result.switch_count

    def estimate_shared_speedup(self, ThreadPool thread_pool, double min_speedup):
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        with nogil:
            speedup = cf_estimate_shared_speedup(pool, &self.c, min_speedup)
        return speedup

    def find_shared_rows(self, ThreadPool thread_pool, double min_speedup):
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        cdef SharedRows shared = SharedRows(thread_pool, self)
        with nogil:
            shared.c = cf_shared_rows_new(pool, &self.c, min_speedup)
        return shared if shared.c else None

    def solve_topological(self, ThreadPool thread_pool, const double[::1] reward, double margin,
                          const int32_t[::1] ranges, double[::1] values, int32_t[::1] policy):
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        with nogil:
            status = cf_solve_topological(pool, &self.c, &reward[0], margin, ranges.shape[0] // 2,
                                          &ranges[0], &values[0], &policy[0])
        solved = thread_pool.check_status(status)
        thread_pool.check_interrupt()
        return solved

    def compute_topological_occupancy(self, ThreadPool thread_pool, const int32_t[::1] ranges,
                                      const int32_t[::1] policy, double min_occupancy,
                                      double[::1] x):
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        with nogil:
            status = cf_compute_topological_occupancy(pool, &self.c, ranges.shape[0] // 2,
                                                      &ranges[0], &policy[0], min_occupancy, &x[0])
        return thread_pool.check_status(status)

    def compute_supersolution(self, ThreadPool thread_pool, const double[::1] reward,
                              double resolution, int64_t max_entries, double[::1] values):
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        with nogil:
            status = cf_compute_supersolution(pool, &self.c, &reward[0], resolution, max_entries,
                                              &values[0])
        return thread_pool.check_status(status)

    def compute_bellman_residuals(self, ThreadPool thread_pool, const double[::1] reward,
                                  double discount, const double[::1] values,
                                  double roundoff_factor=0, double value_roundoff_factor=0,
                                  out=None):
        if out is None:
            out = np.empty(reward.shape[0])
        cdef double[::1] target = out
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        with nogil:
            cf_compute_bellman_residuals(pool, &self.c, &reward[0], discount, &values[0],
                                         roundoff_factor, value_roundoff_factor, &target[0])
        return out

    def propagate_mass(self, ThreadPool thread_pool, SparsePolicy choices, const double[::1] mass):
        out = np.zeros(self.c.states)
        cdef double[::1] target = out
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        with nogil:
            cf_propagate_mass(pool, &self.c, &choices.c, &mass[0], &target[0])
        return out

    def build_balance_matrix(self, double discount):
        cdef int64_t[::1] ptr = np.empty(len(self.arrays[1]), np.int64)
        cdef int32_t[::1] columns = np.empty(len(self.arrays[2]) + ptr.shape[0], np.int32)
        cdef double[::1] values = np.empty(columns.shape[0])
        with nogil:
            status = cf_build_balance_matrix(&self.c, discount, &ptr[0], &columns[0], &values[0])
        check_allocation(status == CF_OK)
        entries = ptr[ptr.shape[0] - 1]
        return values.base[:entries], columns.base[:entries], ptr.base

    def find_strong_components(self, SparsePolicy choices, const double[::1] roots=None):
        out = np.empty(self.c.states, np.int32)
        cdef int32_t[::1] label = out
        with nogil:
            count = cf_find_strong_components(&self.c, &choices.c, get_double_pointer(roots),
                                              &label[0])
        check_allocation(count >= 0)
        return count, out

    def find_end_components(self, uint8_t[::1] allowed, components=None):
        cdef bint labelled = components is not None
        out = components.copy() if labelled else np.empty(self.c.states, np.int32)
        cdef int32_t[::1] label = out
        with nogil:
            count = cf_find_end_components(&self.c, &allowed[0], labelled, &label[0])
        check_allocation(count >= 0)
        return count, out

    def prune_dead_ends(self, uint8_t[::1] allowed):
        with nogil:
            status = cf_prune_dead_ends(&self.c, &allowed[0])
        check_allocation(status == CF_OK)

    def compute_distances(self, uint8_t[::1] reached, int32_t[::1] distance):
        with nogil:
            status = cf_compute_distances(&self.c, &reached[0], &distance[0])
        check_allocation(status == CF_OK)

    def compute_attractor(self, const uint8_t[::1] allowed, uint8_t[::1] reached,
                          int32_t[::1] policy):
        with nogil:
            status = cf_compute_attractor(&self.c, &allowed[0], &reached[0], &policy[0])
        check_allocation(status == CF_OK)

    def expand_region(self, int32_t max_states, uint8_t[::1] inside):
        with nogil:
            status = cf_expand_region(&self.c, max_states, &inside[0])
        check_allocation(status == CF_OK)

    def order_breadth_first(self, int32_t max_frontier):
        cdef int32_t[::1] order = np.empty(self.c.states, np.int32)
        cdef uint32_t[::1] anchors = np.empty(self.c.states, np.uint32)
        with nogil:
            is_ordered = cf_order_breadth_first(&self.c, max_frontier, &order[0], &anchors[0])
        return (order.base, anchors.base) if is_ordered else None

    def number_quotient_states(self, const int32_t[::1] component, const int32_t[::1] label):
        cdef int32_t[::1] node = np.empty(self.c.states, np.int32)
        with nogil:
            count = cf_number_quotient_states(self.c.states, &component[0], &label[0], &node[0])
        check_allocation(count >= 0)
        return count, node.base

    def find_cycle_ranges(self):
        cdef int32_t[::1] ranges = np.empty(2 * <int64_t>self.c.states, np.int32)
        cdef int64_t count
        with nogil:
            count = cf_find_cycle_ranges(&self.c, &ranges[0])
        return ranges.base[:2 * count].copy()

    def build_quotient(self, const uint8_t[::1] selected, const int32_t[::1] state_map,
                       const uint8_t[::1] stops):
        # Pages that are never written cost no memory, so the buffers can be overallocated.
        added = np.count_nonzero(stops)
        cdef int32_t[::1] state_ptr = np.empty(stops.shape[0] + 1, np.int32)
        cdef int32_t[::1] source = np.empty(np.count_nonzero(selected) + added, np.int32)
        cdef int64_t[::1] row_ptr = np.empty(source.shape[0] + 1, np.int64)
        cdef int32_t[::1] successors = np.empty(len(self.arrays[2]) + added, np.int32)
        cdef double[::1] probabilities = np.empty(successors.shape[0])
        cdef cf_model_buffers out = cf_model_buffers(stops.shape[0], &state_ptr[0], &row_ptr[0],
                                                     &successors[0], &probabilities[0], &source[0])
        with nogil:
            cf_build_quotient(&self.c, &selected[0], &state_map[0], &stops[0], &out)
        entries = row_ptr[source.shape[0]]
        return (state_ptr.base, row_ptr.base, successors.base[:entries],
                probabilities.base[:entries], source.base)


cdef class SharedRows:
    """One model's equal and shifted rows, from `Kernels.find_shared_rows`."""

    cdef cf_shared_rows *c
    cdef ThreadPool thread_pool
    cdef Kernels model

    def __cinit__(self, ThreadPool thread_pool, Kernels model):
        self.thread_pool, self.model = thread_pool, model

    def __dealloc__(self):
        cf_shared_rows_free(self.c)

    def run_jacobi_sweep(self, const double[::1] reward, double discount, const double[::1] before,
                         double[::1] after, int32_t[::1] policy, double margin=0,
                         const double[::1] state_weights=None):
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        with nogil:
            result = cf_run_shared_sweep(pool, &self.model.c, self.c, &reward[0], discount, margin,
                                         get_double_pointer(state_weights), &before[0], &after[0],
                                         &policy[0])
        self.thread_pool.check_interrupt()
        return result.residual, result.improvement, result.switch_count


cdef class SmallModels:
    """A batch of small models. Solves overwrite `policy`, `values` and `state_occupancy`."""

    cdef cf_small_models c
    cdef Kernels model
    cdef tuple arrays
    cdef readonly object policy, values, state_occupancy

    def __cinit__(self, Kernels model, const int64_t[::1] starts, Signals signals,
                  const double[::1] initial, double discount, int32_t[::1] policy):
        cdef double[::1] by_signal = np.empty(policy.shape[0] * signals.count)
        cdef double[::1] values = np.zeros(policy.shape[0]), occupancy = np.empty(policy.shape[0])
        self.model, self.arrays = model, (starts, signals, initial, by_signal)
        self.policy, self.values, self.state_occupancy = policy.base, values.base, occupancy.base
        self.c = cf_small_models(starts.shape[0] - 1, &starts[0], signals.count, signals.pointers,
                                 &initial[0], discount, &policy[0], &by_signal[0], &values[0],
                                 &occupancy[0], False, True)

    def set_policy(self, policy):
        self.policy[:] = policy
        self.c.solved = self.c.presweep = False

    def solve(self, ThreadPool thread_pool, const double[::1] weights, const double[::1] reward,
              double margin):
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        with nogil:
            status = cf_solve_small_models(pool, &self.model.c, &self.c, &weights[0], &reward[0],
                                           margin)
        self.c.solved = thread_pool.check_status(status)
        thread_pool.check_interrupt()


cdef class Chain:
    """The linear system of one policy."""

    cdef cf_chain *chain
    cdef ThreadPool thread_pool
    cdef object halo
    cdef Kernels model
    cdef bint natural, is_loaded

    def __cinit__(self, ThreadPool thread_pool, Kernels model):
        self.thread_pool, self.model = thread_pool, model
        self.chain = cf_chain_new()
        check_allocation(self.chain != NULL)

    def __dealloc__(self):
        if self.chain:
            cf_chain_free(self.chain)

    def set_policy(self, SparsePolicy choices, double discount, int order,
                   const uint8_t[::1] stopped=None, const double[::1] roots=None):
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        cdef bint is_loaded = self.is_loaded
        self.is_loaded = True
        self.natural = order == CF_NATURAL_ORDER
        with nogil:
            status = cf_chain_set_policy(self.chain, pool, &self.model.c, is_loaded, &choices.c,
                                         discount, get_uint8_pointer(stopped),
                                         get_double_pointer(roots), <cf_chain_order>order)
        check_allocation(status == CF_OK)

    @property
    def is_exact(self):
        return cf_chain_is_exact(self.chain)

    def force_direct_solve(self):
        cf_chain_force_direct_solve(self.chain)

    def find_recurrent_classes(self):
        out = np.empty(self.model.c.states, np.int32)
        cdef int32_t[::1] label = out
        return cf_chain_find_recurrent_classes(self.chain, &label[0]), out

    def find_reached_states(self, const double[::1] roots):
        out = np.empty(self.model.c.states, np.bool_)
        cdef uint8_t[::1] reached = out
        with nogil:
            cf_chain_find_reached(self.chain, &roots[0], &reached[0])
        return out

    def multiply_vectors(self, const double[::1] occupancy, const double[::1] values):
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        with nogil:
            product = cf_chain_multiply(self.chain, pool, &occupancy[0], &values[0])
        return product

    def solve(self, bint transposed, const double[::1] rhs, double[::1] x, double atol,
              double rtol):
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        with nogil:
            if self.natural:
                status = cf_chain_solve_richardson(self.chain, pool, transposed, &rhs[0], atol,
                                                   rtol, &x[0])
            else:
                status = cf_chain_solve(self.chain, pool, transposed, &rhs[0], atol, rtol, &x[0])
        return self.thread_pool.check_status(status)

    def solve_stationary(self, bint banded_only, double[::1] x):
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        with nogil:
            status = cf_chain_solve_stationary(self.chain, pool, banded_only, &x[0])
        return self.thread_pool.check_status(status)

    def solve_distributed(self, halo, bint transposed, const double[::1] rhs, double[::1] x,
                          double atol, double rtol):
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        cdef double[::1] border_buffer = halo.border_buffer, ghost_buffer = halo.ghost_buffer
        cdef cf_halo c = cf_halo(x.shape[0], border_buffer.shape[0],
                                 get_int32_pointer(halo.border_states), &border_buffer[0],
                                 &ghost_buffer[0], <void *>self, exchange_callback, reduce_callback)
        self.halo = halo
        with nogil:
            status = cf_chain_solve_distributed(self.chain, pool, &c, transposed, &rhs[0], atol,
                                                rtol, &x[0])
        return self.thread_pool.check_status(status)


cdef flag exchange_callback(void *host, flag transposed) noexcept with gil:
    try:
        (<Chain>host).halo.exchange_buffers(transposed)
    except BaseException as error:
        (<Chain>host).thread_pool.error = error
        return False
    return True


cdef flag reduce_callback(void *host, double *sums) noexcept with gil:
    try:
        sums[0], sums[1], sums[2] = (<Chain>host).halo.reduce_scalars(sums[0], sums[1], sums[2])
    except BaseException as error:
        (<Chain>host).thread_pool.error = error
        return False
    return True


include "kronecker.pxi"
include "cholesky.pxi"
include "envelope.pxi"
include "lattice.pxi"
include "horizon.pxi"
