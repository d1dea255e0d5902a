/* Raises values until V >= TV holds in floating point, with a work list of the states to check. */
#include "internal.h"

/* The least increment of values[state] that leaves none of its rows a positive residual. */
static double compute_increment(const cf_dynamics *model, const double *reward,
                                const double *values, int32_t state) {
    double increment = 0;
    for (int32_t row = model->state_ptr[state]; row < model->state_ptr[state + 1]; row++) {
        const int64_t begin = cf_row_offset(model, row), end = cf_row_offset(model, row + 1);
        double residual = reward[row], exit_probability = 0;
        for (int64_t k = begin; k < end; k++)
            residual += model->probabilities[k] * (values[model->successors[k]] - values[state]);
        if (!(residual > 0)) continue;
        for (int64_t k = begin; k < end; k++)
            exit_probability += model->probabilities[k] * (model->successors[k] != state);
        increment = cf_max(residual / exit_probability, increment);
    }
    return increment;
}

cf_status cf_compute_supersolution(cf_thread_pool *pool, const cf_dynamics *model,
                                   const double *reward, double resolution, int64_t max_entries,
                                   double *values) {
    cf_predecessors in;
    cf_status status = cf_predecessors_init(&in, model, NULL) ? CF_OK : CF_NO_MEMORY;
    const int32_t states = model->states;
    int32_t *queue = in.queue, *is_queued = in.exits, head = 0, tail = 0;
    int32_t length = status == CF_OK ? states : 0;
    for (int32_t s = 0; s < length; s++) queue[s] = s;
    for (int32_t s = 0; s < length; s++) is_queued[s] = true;
    for (; length && status == CF_OK; length--) {
        const int32_t state = queue[head];
        const int64_t entries = cf_state_offset(model, state + 1) - cf_state_offset(model, state);
        const double value = values[state];
        const double increment = compute_increment(model, reward, values, state);
        head = head + 1 < states ? head + 1 : 0;
        is_queued[state] = false;
        cf_count_work(pool, entries);
        if ((max_entries -= entries) < 0) status = CF_INACCURATE;
        if (cf_check_interrupt(pool)) status = CF_INTERRUPTED;
        if (increment == 0) continue;
        const double target = cf_max(value + increment, nextafter(value, INFINITY));
        values[state] = ceil(target / resolution) * resolution;
        for (int64_t k = in.ptr[state]; k < in.ptr[state + 1]; k++) {
            const int32_t source = in.row_to_state[in.rows[k]];
            if (is_queued[source]) continue;
            is_queued[source] = true;
            queue[tail] = source;
            tail = tail + 1 < states ? tail + 1 : 0;
            length++;
        }
    }
    cf_predecessors_free(&in);
    return status;
}
