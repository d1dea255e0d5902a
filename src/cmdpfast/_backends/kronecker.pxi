# The part of `cpu.pyx` that forwards to the kernels for Kronecker products.

cdef extern from "cmdpfast.h" nogil:
    ctypedef struct cf_factor:
        int32_t column_count
        const int64_t *ptr
        const int32_t *columns
        const double *probabilities
        const int32_t *patterns
        const int32_t *selected
    ctypedef struct cf_kronecker_rows:
        int64_t count, block_count
        const int32_t *blocks
        flag sorted
        int factor_count
        const cf_factor *factors
        int64_t block_size, max_width, entries
    ctypedef struct cf_factored_values:
        const int32_t *state_ptr
        const int32_t *row_actions
        const double *by_state
        const double *by_action
        const double *by_row
        double offset
        flag has_ordered_lanes
        const cf_kronecker_rows *matrix
        const double *table
        const int32_t *lanes
        int64_t lane_count
    ctypedef struct cf_action_range:
        pass
    ctypedef struct cf_action_ranges:
        cf_action_range *by_state
        double drift
    ctypedef struct cf_step_result:
        double total, norm, largest, low, high, magnitude

    void cf_find_row_patterns(int32_t, const int64_t *, const int32_t *, int32_t *)
    cf_status cf_kronecker_multiply(cf_thread_pool *, const cf_kronecker_rows *, int64_t,
                                    const double *, double *)
    cf_status cf_kronecker_multiply_transposed(cf_thread_pool *, const cf_kronecker_rows *, int64_t,
                                               const double *, double *)
    cf_status cf_mark_kronecker_columns(cf_thread_pool *, const cf_kronecker_rows *, uint8_t *)
    void cf_transpose_and_pad(cf_thread_pool *, int64_t, int64_t, const double *, int64_t, double *)
    void cf_kronecker_expand(const cf_kronecker_rows *, int32_t *, double *)
    cf_status cf_run_factored_sweep(cf_thread_pool *, const cf_factored_values *,
                                    const cf_action_ranges *, int32_t, int32_t, double,
                                    const double *, const double *, double *, int32_t *,
                                    cf_sweep_result *)
    cf_status cf_tabulate_factored_values(cf_thread_pool *, const cf_factored_values *, int32_t,
                                          int32_t, double *)
    cf_step_result cf_finish_richardson_step(cf_thread_pool *, int64_t, const double *, double,
                                             double, const double *, double, double, double *)


def allocate_aligned(int64_t length):
    """An uninitialised vector that starts on a cache line, so that no vector load spans two."""
    cdef double[::1] buffer = np.empty(length + 8)
    cdef int64_t start = (-<size_t>&buffer[0] % 64) // sizeof(double)
    return buffer.base[start:start + length]


def transpose_and_pad(ThreadPool thread_pool, const double[:, ::1] x, int64_t column_count):
    cdef double[::1] out = allocate_aligned(x.shape[1] * column_count)
    cdef cf_thread_pool *pool = thread_pool.get_handle()
    with nogil:
        cf_transpose_and_pad(pool, x.shape[0], x.shape[1], &x[0, 0], column_count, &out[0])
    return out.base


def find_policy_offsets(const int32_t[::1] state_ptr, const int32_t[::1] rows):
    """The index of rows[s] among the rows of state s; None unless each state has exactly one."""
    cdef Py_ssize_t state
    cdef Py_ssize_t[::1] offsets = np.empty(rows.shape[0], np.intp)
    cdef int32_t offset, sign_bits = 0
    for state in range(rows.shape[0]):  # with no branch, so that it is vectorised
        offsets[state] = offset = rows[state] - state_ptr[state]
        sign_bits |= offset | (state_ptr[state + 1] - 1 - rows[state])
    return offsets.base if sign_bits >= 0 else None


def find_row_patterns(const int64_t[::1] row_ptr, const int32_t[::1] columns):
    cdef int32_t[::1] patterns = np.empty(row_ptr.shape[0] - 1, np.int32)
    with nogil:
        cf_find_row_patterns(patterns.shape[0], &row_ptr[0], &columns[0], &patterns[0])
    return patterns.base


cdef class KroneckerRows:
    """A `cf_kronecker_rows` over arrays that are not copied."""

    cdef cf_kronecker_rows c
    cdef cf_factor *c_factors
    cdef tuple arrays

    def __cinit__(self, blocks, int64_t block_count, bint is_sorted, factors, selected,
                  int64_t entry_count):
        cdef const int64_t[::1] ptr
        self.arrays = (blocks, tuple(factors), tuple(selected))
        self.c_factors = <cf_factor *>malloc((len(factors) + 1) * sizeof(cf_factor))
        check_allocation(self.c_factors != NULL)
        self.c = cf_kronecker_rows(len(blocks), block_count, get_int32_pointer(blocks), is_sorted,
                                   len(factors), self.c_factors, 1, 1, entry_count)
        for k, factor in enumerate(factors):
            ptr = factor.row_ptr
            self.c_factors[k] = cf_factor(factor.column_count, &ptr[0],
                                          get_int32_pointer(factor.columns),
                                          get_double_pointer(factor.probabilities),
                                          get_int32_pointer(factor.patterns),
                                          get_int32_pointer(selected[k]))
            self.c.block_size *= factor.column_count
            self.c.max_width *= factor.max_width

    def __dealloc__(self):
        free(self.c_factors)

    def multiply(self, ThreadPool thread_pool, const double[::1] x, int64_t inner):
        cdef double[::1] out = allocate_aligned(self.c.count * inner)
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        with nogil:
            status = cf_kronecker_multiply(pool, &self.c, inner, &x[0], &out[0])
        thread_pool.check_status(status)
        thread_pool.check_interrupt()
        return out.base

    def multiply_transposed(self, ThreadPool thread_pool, const double[::1] x, int64_t inner):
        cdef double[::1] out = np.empty(self.c.block_count * self.c.block_size * inner)
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        with nogil:
            status = cf_kronecker_multiply_transposed(pool, &self.c, inner, &x[0], &out[0])
        thread_pool.check_status(status)
        thread_pool.check_interrupt()
        return out.base

    def mark_columns(self, ThreadPool thread_pool):
        cdef uint8_t[::1] marks = np.zeros(self.c.block_count * self.c.block_size, np.uint8)
        cdef cf_thread_pool *pool = thread_pool.get_handle()
        with nogil:
            status = cf_mark_kronecker_columns(pool, &self.c, &marks[0])
        thread_pool.check_status(status)
        thread_pool.check_interrupt()
        return marks.base.view(np.bool_)

    def expand_rows(self, int64_t entry_count):
        cdef int32_t[::1] columns = np.empty(entry_count, np.int32)
        cdef double[::1] probabilities = np.empty(entry_count)
        with nogil:
            cf_kronecker_expand(&self.c, &columns[0], &probabilities[0])
        return columns.base, probabilities.base


cdef class ActionRanges:
    """A `cf_action_ranges`. Every gap starts at 0, so the first sweep computes all actions."""

    cdef cf_action_range *by_state
    cdef uint8_t[::1] buffer
    cdef public double drift

    def __cinit__(self, int64_t state_count):
        self.buffer = np.zeros(state_count * sizeof(cf_action_range), np.uint8)
        self.by_state = <cf_action_range *>&self.buffer[0]


cdef class FactoredValues:
    """A `cf_factored_values` over arrays that are not copied."""

    cdef cf_factored_values c
    cdef ThreadPool thread_pool
    cdef tuple arrays

    def __cinit__(self, ThreadPool thread_pool, state_ptr, row_actions, by_state, by_action, by_row,
                  double offset, bint has_ordered_lanes, KroneckerRows matrix=None, table=None,
                  lanes=None, int64_t lane_count=1):
        self.thread_pool = thread_pool
        self.arrays = (state_ptr, row_actions, by_state, by_action, by_row, matrix, table, lanes)
        self.c = cf_factored_values(get_int32_pointer(state_ptr), get_int32_pointer(row_actions),
                                    get_double_pointer(by_state), get_double_pointer(by_action),
                                    get_double_pointer(by_row), offset, has_ordered_lanes, NULL,
                                    get_double_pointer(table), get_int32_pointer(lanes), lane_count)
        if matrix is not None:
            self.c.matrix = &matrix.c

    def run_sweep(self, int32_t first, int32_t last, const double[::1] before, double[::1] after,
                  int32_t[::1] policy, double margin, const double[::1] state_weights,
                  ActionRanges ranges):
        cdef cf_action_ranges c_ranges = cf_action_ranges(NULL, 0)
        if ranges is not None:
            c_ranges = cf_action_ranges(ranges.by_state, ranges.drift)
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        cdef cf_sweep_result result
        with nogil:
            status = cf_run_factored_sweep(pool, &self.c, &c_ranges if c_ranges.by_state else NULL,
                                           first, last, margin, get_double_pointer(state_weights),
                                           &before[0], &after[0],
                                           <int32_t *>get_int32_pointer(policy), &result)
        self.thread_pool.check_status(status)
        self.thread_pool.check_interrupt()
        return result.residual, result.improvement, result.switch_count

    def tabulate_rows(self, int32_t first, int32_t last, double[::1] out):
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        with nogil:
            status = cf_tabulate_factored_values(pool, &self.c, first, last, &out[0])
        self.thread_pool.check_status(status)
        self.thread_pool.check_interrupt()


def finish_richardson_step(ThreadPool thread_pool, const double[::1] rhs, double shift,
                           double discount, const double[::1] x, double atol, double rtol,
                           double[::1] product):
    cdef cf_thread_pool *pool = thread_pool.get_handle()
    with nogil:
        result = cf_finish_richardson_step(pool, x.shape[0], &rhs[0], shift, discount, &x[0], atol,
                                           rtol, &product[0])
    return result.total, result.norm, result.largest, result.low, result.high, result.magnitude
