/* Consecutive steps of the envelope sweep, each on the window of nodes that it needs. */
#include "internal.h"

#define MAX_NODE 0x1p60 /* sums of a few indices must not overflow */

static cf_interval find_finite_range(const double *values, int64_t count) {
    cf_interval range = {INFINITY, -INFINITY};
    for (int64_t k = 0; k < count; k++) {
        if (values[k] < range.low && values[k] > -INFINITY) range.low = values[k];
        if (values[k] > range.high && values[k] < INFINITY) range.high = values[k];
    }
    return range;
}

static cf_interval merge_spans(const double *spans, const int32_t *states, int64_t state_count) {
    cf_interval range = {INFINITY, -INFINITY};
    for (int64_t k = 0; k < state_count; k++) {
        const double *span = spans + 2 * (int64_t)states[k];
        if (span[0] < range.low) range.low = span[0];
        range.high = cf_max(span[1], range.high);
    }
    return range;
}

/* The first and the last of the `reachable` nodes at which a rule ends, or that lead to a kink. */
static cf_interval find_window(cf_interval kinks, cf_interval shifts, cf_interval rule_ends,
                               cf_interval reachable) {
    double low = fmin(kinks.low - shifts.high, rule_ends.low),
           high = fmax(kinks.high - shifts.low, rule_ends.high);
    if (low > high) low = high = 0; /* every function is affine, so any nodes will do */
    const double first = floor(fmin(fmax(low - 1, reachable.low), reachable.high - 1));
    return (cf_interval){first, fmax(ceil(fmin(high + 1, reachable.high)), first + 1)};
}

static cf_interval scale_interval(cf_interval interval, double factor) {
    return (cf_interval){factor * interval.low, factor * interval.high};
}

cf_status cf_run_envelope_steps(cf_thread_pool *pool, cf_envelope_step *step,
                                cf_envelope_block *block) {
    const int64_t first_rule = step->rule_ptr[0];
    const cf_interval ends = find_finite_range(step->upper_ends + first_rule,
                                               step->rule_ptr[block->state_count] - first_rule);
    const double nodes_per_cost = step->nodes_per_cost, nodes_per_level = step->nodes_per_level;
    const int64_t entry_count = step->row_ptr[step->state_ptr[block->state_count]];
    cf_node_table *source = &step->source, *target = &step->target;
    for (int turn = 0; block->remaining_steps; turn ^= 1) {
        const int64_t k = block->remaining_steps - 1;
        const double decay = step->reward_factor = block->decays[k];
        step->nodes_per_cost = decay * nodes_per_cost;
        step->nodes_per_level = cf_max(decay * nodes_per_level, DBL_MIN); /* 0 * inf is NaN */
        step->state_count = block->state_counts[k];
        const cf_interval shifts = scale_interval(block->shifts, decay);
        const cf_interval window =
            find_window(merge_spans(source->spans, step->states, block->state_counts[k + 1]),
                        shifts, scale_interval(ends, step->nodes_per_level), block->reachable[k]);
        const bool is_valid =
            fmin(window.low, shifts.low) > -MAX_NODE && fmax(window.high, shifts.high) < MAX_NODE;
        const int64_t width = is_valid ? window.high - window.low + 1 : MAX_NODE;
        const int64_t stride = (width / block->padding + 2) * block->padding;
        if (stride > (block->capacities[turn] - block->padding) / block->state_count) {
            block->required_stride = stride;
            break;
        }
        target->first = window.low;
        target->width = width;
        target->stride = stride;
        step->tolerance = block->trim_factor * block->amplitude / ((double)width * width);
        const int64_t work =
            entry_count * step->state_count / block->state_count * (width + block->overhead_nodes);
        cf_envelope_summary summary;
        const cf_status status = cf_run_envelope_sweep(pool, step, work, &summary);
        if (status != CF_OK) return status;
        block->amplitude = summary.amplitude;
        block->magnitude += summary.magnitude;
        block->work += work;
        if (width > block->max_width) block->max_width = width;
        const cf_node_table latest = *target;
        *target = *source;
        *source = latest;
        if (--block->remaining_steps && cf_check_interrupt(pool)) return CF_INTERRUPTED;
    }
    return CF_OK;
}
