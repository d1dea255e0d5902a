# The part of `cpu.pyx` that forwards to the backup on states and levels.

cdef extern from "cmdpfast.h" nogil:
    ctypedef struct cf_lattice_step:
        const cf_dynamics *model
        int axis_count
        const int64_t *shifts
        const int64_t *window
        const int64_t *next_window
        const double *rewards
        const double *slopes
        const double *penalties
        int64_t penalty_threshold
        const double *next_values
        int64_t next_size
        double *values
        void *actions
        int action_bytes

    cf_status cf_run_lattice_sweep(cf_thread_pool *, const cf_lattice_step *)


def run_lattice_sweep(ThreadPool thread_pool, step, stage_rewards, const double[::1] next_values,
                      double[::1] out, actions):
    """`step` is an `AugmentedStep`, and `stage_rewards` a `StageRewards`."""
    cdef Kernels model = Kernels(step.state_ptr, step.row_ptr, step.successors, step.probabilities)
    cdef const int64_t[:, ::1] shifts = np.ascontiguousarray(step.shifts)
    cdef const int64_t[:, ::1] window = np.ascontiguousarray(step.window)
    cdef const int64_t[:, ::1] next_window = np.ascontiguousarray(step.next_window)
    cdef const double[::1] rewards = np.ascontiguousarray(stage_rewards.rewards)
    cdef const double[:, ::1] slopes = np.ascontiguousarray(stage_rewards.slopes)
    cdef const double[::1] penalties = np.ascontiguousarray(stage_rewards.penalties)
    cdef uint8_t[::1] action_bytes = actions.view(np.uint8)
    cdef cf_lattice_step c = cf_lattice_step(
        &model.c, window.shape[0], &shifts[0, 0], &window[0, 0], &next_window[0, 0], &rewards[0],
        &slopes[0, 0], NULL, stage_rewards.penalty_threshold, &next_values[0], next_values.shape[0],
        &out[0], &action_bytes[0], actions.itemsize)
    if penalties.shape[0]:
        c.penalties = &penalties[0]
    cdef cf_thread_pool *pool = thread_pool.get_handle()
    with nogil:
        status = cf_run_lattice_sweep(pool, &c)
    thread_pool.check_status(status)
    thread_pool.check_interrupt()
