# The part of `cpu.pyx` that forwards to the backup on piecewise linear functions.

cdef extern from "cmdpfast.h" nogil:
    ctypedef struct cf_node_table:
        double *values
        double *spans
        int64_t stride, first, width
        double left_slope, right_slope

    ctypedef struct cf_envelope_step:
        const int32_t *state_ptr
        const int64_t *row_ptr
        const int32_t *successors
        const double *probabilities
        const double *costs
        const double *rewards
        double nodes_per_cost
        const int64_t *rule_ptr
        const double *upper_ends
        const int32_t *rule_actions
        double nodes_per_level
        bint is_partition
        double side, tolerance, lattice_rtol
        cf_node_table source, target
        int32_t *greedy_actions
        const int32_t *states
        int64_t state_count
        double reward_factor

    ctypedef struct cf_envelope_summary:
        double amplitude, magnitude

    ctypedef struct cf_interval:
        double low, high

    ctypedef struct cf_envelope_block:
        int64_t remaining_steps
        const double *decays
        const cf_interval *reachable
        const int64_t *state_counts
        int64_t state_count
        cf_interval shifts
        int64_t capacities[2]
        int64_t padding, overhead_nodes
        double trim_factor, amplitude, magnitude, work
        int64_t max_width, required_stride

    cf_status cf_run_envelope_steps(cf_thread_pool *, cf_envelope_step *, cf_envelope_block *)
    cf_status cf_run_envelope_sweep(cf_thread_pool *, const cf_envelope_step *, int64_t,
                                    cf_envelope_summary *)
    cf_status cf_double_spacing(cf_thread_pool *, const cf_node_table *, const cf_node_table *,
                                double, const int32_t *, int64_t)


cdef cf_node_table borrow_node_table(table) except *:
    """Pointers into a `NodeTable`, which must outlive them."""
    cdef double[::1] values = table.values
    cdef double[:, ::1] spans = table.spans
    return cf_node_table(&values[0], &spans[0, 0], table.stride, table.first, table.width,
                         table.left_slope, table.right_slope)


cdef cf_envelope_step borrow_envelope_step(terms, double side, double lattice_rtol, source, target,
                                           int32_t[::1] greedy_actions,
                                           const int32_t[::1] states) except *:
    """Pointers into a `StepTerms` and the other arguments, which must outlive them."""
    stage, rules = terms.stage, terms.rules
    cdef const int32_t[::1] state_ptr = stage.state_ptr, successors = stage.successors
    cdef const int32_t[::1] rule_actions = rules.actions
    cdef const int64_t[::1] row_ptr = stage.row_ptr, rule_ptr = rules.ptr
    cdef const double[::1] probabilities = stage.probabilities, upper_ends = rules.upper_ends
    cdef const double[::1] costs = stage.costs, rewards = terms.rewards
    cdef cf_envelope_step c = cf_envelope_step(
        &state_ptr[0], &row_ptr[0], &successors[0], &probabilities[0], &costs[0], &rewards[0],
        terms.nodes_per_cost, &rule_ptr[0], &upper_ends[0], &rule_actions[0], rules.nodes_per_level,
        rules.is_partition, side, 0, lattice_rtol, borrow_node_table(source),
        borrow_node_table(target), NULL, &states[0], states.shape[0], 1)
    if greedy_actions.shape[0]:
        c.greedy_actions = &greedy_actions[0]
    return c


def run_envelope_sweep(ThreadPool thread_pool, terms, double side, double tolerance,
                       double lattice_rtol, source, target, greedy_actions, states, int64_t work):
    """Returns the fields of a `cf_envelope_summary`."""
    cdef cf_envelope_step c = borrow_envelope_step(terms, side, lattice_rtol, source, target,
                                                   greedy_actions, states)
    c.tolerance = tolerance
    cdef cf_envelope_summary summary
    cdef cf_thread_pool *pool = thread_pool.get_handle()
    with nogil:
        status = cf_run_envelope_sweep(pool, &c, work, &summary)
    thread_pool.check_status(status)
    thread_pool.check_interrupt()
    return summary.amplitude, summary.magnitude


def run_envelope_steps(ThreadPool thread_pool, terms, block, double side, double lattice_rtol,
                       source, target, greedy_actions, totals, int64_t padding,
                       int64_t overhead_nodes):
    """`block` is a `StepBlock`, and `totals` a `PassTotals`.

    Returns the remaining steps, the stride that the next of them requires, the latest table's
    stride, first node and width, and the new totals.
    """
    cdef cf_envelope_step c = borrow_envelope_step(terms, side, lattice_rtol, source, target,
                                                   greedy_actions, block.states)
    cdef const double[::1] decays = block.decays
    cdef const double[:, ::1] reachable = block.reachable
    cdef const int64_t[::1] state_counts = block.state_counts
    cdef cf_envelope_block b
    b.remaining_steps, b.state_count = decays.shape[0], len(target.spans)
    b.decays, b.state_counts = &decays[0], &state_counts[0]
    b.reachable = <const cf_interval *>&reachable[0, 0]
    b.shifts.low, b.shifts.high = block.shifts
    b.capacities[0], b.capacities[1] = len(target.values), len(source.values)
    b.padding, b.overhead_nodes, b.trim_factor = padding, overhead_nodes, block.trim_factor
    b.amplitude, b.magnitude, b.work, b.max_width = totals
    b.required_stride = 0
    cdef cf_thread_pool *pool = thread_pool.get_handle()
    with nogil:
        status = cf_run_envelope_steps(pool, &c, &b)
    thread_pool.check_status(status)
    thread_pool.check_interrupt()
    return (b.remaining_steps, b.required_stride, (c.source.stride, c.source.first, c.source.width),
            (b.amplitude, b.magnitude, b.work, b.max_width))


def double_spacing(ThreadPool thread_pool, source, target, double side, const int32_t[::1] states):
    cdef cf_node_table fine = borrow_node_table(source), coarse = borrow_node_table(target)
    cdef cf_thread_pool *pool = thread_pool.get_handle()
    with nogil:
        status = cf_double_spacing(pool, &fine, &coarse, side, &states[0], states.shape[0])
    thread_pool.check_status(status)
