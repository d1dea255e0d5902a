# The part of `cpu.pyx` that calls a kernel for each step of a block (`step_blocks.py`).

from libc.string cimport memcmp, memcpy


cdef class StepKernels:
    """Kernels over consecutive steps. A signal is (rows,) or (steps, rows), and is not copied."""

    cdef ThreadPool thread_pool
    cdef list stages
    cdef Signals signals  # of step 0
    cdef Signals step_signals  # its pointers move to the current step
    cdef int64_t[::1] strides
    cdef int32_t[::1] step_ptr, step_rows  # one step's part of a block's policy
    cdef int32_t state_count, row_count
    cdef bint is_static

    def __cinit__(self, ThreadPool thread_pool, list stages, arrays):
        cdef Kernels model = stages[0]
        self.thread_pool, self.stages = thread_pool, stages
        self.state_count, self.row_count = model.c.states, model.c.state_ptr[model.c.states]
        first_arrays = [array[0] if array.ndim == 2 else array for array in arrays]
        self.signals = Signals(thread_pool, first_arrays)
        self.step_signals = Signals(thread_pool, first_arrays)
        strides = [array.strides[0] // sizeof(double) * (array.ndim == 2) for array in arrays]
        self.strides, self.is_static = np.array(strides, np.int64), not any(strides)
        self.step_ptr = np.empty(self.state_count + 1, np.int32)
        self.step_rows = np.empty(self.row_count, np.int32)

    cdef const cf_dynamics *get_stage(self, int64_t step) except NULL:
        return &(<Kernels>self.stages[step if len(self.stages) > 1 else 0]).c

    cdef const double **select_signals(self, int64_t step) noexcept:
        cdef int k
        for k in range(self.signals.count):
            self.step_signals.pointers[k] = self.signals.pointers[k] + step * self.strides[k]
        return self.step_signals.pointers

    cdef cf_sparse_policy select_choices(self, const cf_sparse_policy *block, int32_t k) noexcept:
        """The policy at step `k` of a block, in the model's own rows."""
        cdef int32_t i, first = k * self.state_count, last = first + self.state_count
        cdef cf_sparse_policy choices = cf_sparse_policy(NULL, &self.step_rows[0], NULL)
        if block.ptr:
            for i in range(self.state_count + 1):
                self.step_ptr[i] = block.ptr[first + i] - block.ptr[first]
            choices.ptr, first, last = &self.step_ptr[0], block.ptr[first], block.ptr[last]
        for i in range(last - first):
            self.step_rows[i] = block.rows[first + i] - k * self.row_count
        if block.probabilities:
            choices.probabilities = block.probabilities + first
        return choices

    def run_backward_sweeps(self, int64_t first_step, const double[:, ::1] weights,
                            double roundoff_factor, double discount, double[::1] values,
                            int32_t[::1] policy, bint with_residuals):
        """The greedy rows, and the residuals. Updates `values`, and `policy` for its ties."""
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        cdef int32_t i, k, count = weights.shape[0], n = self.state_count, m = self.row_count
        cdef double[::1] reward = np.empty(m), before = np.empty(n)
        cdef double[::1] residuals = np.empty(count * m * with_residuals)
        cdef int32_t[::1] rows = np.empty(count * n, np.int32)
        cdef size_t weight_bytes = weights.shape[1] * sizeof(double)
        cdef const cf_dynamics *model
        for k in range(count - 1, -1, -1):
            model = self.get_stage(first_step + k)
            if (k == count - 1 or not self.is_static
                    or memcmp(&weights[k, 0], &weights[k + 1, 0], weight_bytes)):
                cf_compute_weighted_sum(pool, m, self.signals.count,
                                        self.select_signals(first_step + k), &weights[k, 0],
                                        roundoff_factor, &reward[0])
            memcpy(&before[0], &values[0], n * sizeof(double))
            if with_residuals:
                cf_compute_bellman_residuals(pool, model, &reward[0], discount, &before[0], 0, 0,
                                             &residuals[k * m])
            cf_run_bellman_sweep(pool, model, &reward[0], discount, CF_JACOBI, 0, NULL, &before[0],
                                 &values[0], &policy[0])
            for i in range(n):
                rows[k * n + i] = policy[i] + k * m
        self.thread_pool.check_interrupt()
        return rows.base, residuals.base

    def propagate_mass(self, int64_t first_step, int32_t count, SparsePolicy choices, mass):
        """The distribution at each step, and the one after the last."""
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        cdef int32_t k, n = self.state_count
        cdef cf_sparse_policy step_choices
        out = np.zeros((count + 1) * n)
        out[:n] = mass
        cdef double[::1] masses = out
        for k in range(count):
            step_choices = self.select_choices(&choices.c, k)
            cf_propagate_mass(pool, self.get_stage(first_step + k), &step_choices, &masses[k * n],
                              &masses[(k + 1) * n])
        return out[:count * n], out[count * n:]

    def compute_returns(self, int64_t first_step, SparsePolicy choices, const double[::1] masses):
        """(steps, 2, signals) The mean of each signal and of its absolute value."""
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        cdef int32_t k, n = self.state_count
        cdef cf_sparse_policy step_choices
        cdef double[:, :, ::1] out = np.empty((masses.shape[0] // n, 2, self.signals.count))
        for k in range(out.shape[0]):
            step_choices = self.select_choices(&choices.c, k)
            status = cf_compute_returns(pool, n, &step_choices, &masses[k * n], self.signals.count,
                                        self.select_signals(first_step + k), &out[k, 0, 0],
                                        &out[k, 1, 0])
            check_allocation(status == CF_OK)
        return out.base

    def run_policy_backups(self, int64_t first_step, const double[:, ::1] weights,
                           SparsePolicy choices, double[::1] values):
        """The action values of `choices`, which has all three arrays. Updates `values`."""
        cdef cf_thread_pool *pool = self.thread_pool.get_handle()
        cdef int32_t k, s, row, c, m = self.row_count
        cdef double[::1] out = np.empty(weights.shape[0] * m)
        cdef double *by_row
        cdef const cf_dynamics *model
        cdef cf_sparse_policy policy
        for k in range(weights.shape[0] - 1, -1, -1):
            model, by_row = self.get_stage(first_step + k), &out[k * m]
            cf_compute_weighted_sum(pool, m, self.signals.count,
                                    self.select_signals(first_step + k), &weights[k, 0], 0, by_row)
            for row in range(m):
                by_row[row] += compute_expected_value(model, row, &values[0])
            policy = self.select_choices(&choices.c, k)
            for s in range(self.state_count):
                values[s] = 0
                for c in range(policy.ptr[s], policy.ptr[s + 1]):
                    values[s] += policy.probabilities[c] * by_row[policy.rows[c]]
        self.thread_pool.check_interrupt()
        return out.base


cdef inline int64_t get_row_offset(const cf_dynamics *model, int32_t row) noexcept:
    if model.wide:
        return (<const int64_t *>model.row_ptr)[row]
    return (<const int32_t *>model.row_ptr)[row]


cdef inline double compute_expected_value(const cf_dynamics *model, int32_t row,
                                          const double *values) noexcept:
    cdef double total = 0
    cdef int64_t k
    for k in range(get_row_offset(model, row), get_row_offset(model, row + 1)):
        total += model.probabilities[k] * values[model.successors[k]]
    return total
