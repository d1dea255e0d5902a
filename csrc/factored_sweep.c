/* Bellman sweeps over factored transitions. Action values exist for one chunk of states at a time.
 */
#include "kronecker.h"
#include "sweep.h"

typedef struct {
    cf_sweep_job sweep; /* with no model or reward */
    const cf_factored_values *values;
    const cf_action_ranges *ranges;
    int32_t first, last;
    double *by_row; /* if not NULL, the sweep only writes every row's value here */
    cf_run_schedule runs;
    double *const *scratch;
} factored_job;

typedef struct {
    int64_t first, end;
} action_span;

/* The value of `row` of state `s`, without the terms that all of the state's rows share.
 * `by_lane` is the state's row of the dense product, or NULL if there are no lanes. */
CF_INLINE double compute_row_value(const cf_factored_values *values, cf_dense_product *product,
                                   const double *by_lane, int32_t s, int64_t row) {
    const int64_t action =
        values->row_actions ? values->row_actions[row] : row - values->state_ptr[s];
    double value = values->by_action[action];
    if (values->by_row) value += values->by_row[row];
    if (by_lane) return value + by_lane[values->lanes[action]];
    if (!values->matrix) return value;
    return value +
           cf_multiply_row(values->matrix, row, values->table, product->scratch, &product->work);
}

/* With ordered lanes, `compute_row_value` for an action. */
CF_INLINE double compute_lane_value(const cf_factored_values *values, const double *by_lane,
                                    int32_t s, int64_t action) {
    double value = values->by_action[action];
    if (values->by_row) value += values->by_row[values->state_ptr[s] + action];
    return by_lane ? value + by_lane[action] : value;
}

/* The largest of those values in a `span` of at least CF_VECTOR_LENGTH actions, with the same sums.
 * The last vector overlaps the one before it. */
CF_INLINE double maximise_lanes(const cf_factored_values *values, const double *by_lane, int32_t s,
                                action_span span) {
    const int64_t first_row = values->state_ptr[s], last = span.end - CF_VECTOR_LENGTH;
    cf_lanes best = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    for (int64_t start = span.first; start < span.end; start += CF_VECTOR_LENGTH) {
        const int64_t action = start < last ? start : last;
        cf_lanes value = *(const cf_lanes *)(values->by_action + action);
        if (values->by_row) value += *(const cf_lanes *)(values->by_row + first_row + action);
        if (by_lane) value += *(const cf_lanes *)(by_lane + action);
        best = CF_MAX_LANES(value, best);
    }
    return cf_max(cf_max(best[0], best[1]), cf_max(best[2], best[3]));
}

/* The first row of state `s` with the `value` that `maximise_lanes` returned. */
CF_INLINE int64_t find_row_with_value(const cf_factored_values *values, const double *by_lane,
                                      int32_t s, action_span span, double value) {
    int64_t action = span.first;
    while (action + 1 < span.end && compute_lane_value(values, by_lane, s, action) != value)
        action++;
    return values->state_ptr[s] + action;
}

/* Applies the drift to the ranges of states `first` to `last` - 1, and returns the actions to
 * compute: whole vectors that cover those ranges and the policy's actions. */
CF_INLINE action_span widen_ranges(const factored_job *job, int64_t first, int64_t last) {
    const int32_t *state_ptr = job->values->state_ptr, action_count = state_ptr[1];
    int64_t lowest = action_count - CF_VECTOR_LENGTH, highest = 0;
    for (int64_t s = first; s < last; s++) {
        cf_action_range *range = &job->ranges->by_state[s];
        range->gap -= job->ranges->drift;
        if (!(range->gap > 0)) *range = (cf_action_range){INFINITY, 0, action_count};
        const int64_t action = job->sweep.policy[s] - state_ptr[s];
        lowest = cf_min_index(lowest, cf_min_index(range->first, action));
        highest = cf_max_index(highest, cf_max_index(range->end - 1, action));
    }
    const int64_t end = (highest / CF_VECTOR_LENGTH + 1) * CF_VECTOR_LENGTH;
    return (action_span){lowest / CF_VECTOR_LENGTH * CF_VECTOR_LENGTH,
                         cf_min_index(end, action_count)};
}

/* Drops the actions at each end of the range of state `s` that are below `best` by more than the
 * drift. The next drift is usually smaller. */
CF_INLINE void narrow_range(const factored_job *job, const cf_factored_values *values,
                            const double *by_lane, int32_t s, double best) {
    cf_action_range range = job->ranges->by_state[s];
    const double threshold = best - job->ranges->drift;
    double largest = -INFINITY, value;
    for (; range.first + 1 < range.end; range.first++) {
        if (!((value = compute_lane_value(values, by_lane, s, range.first)) < threshold)) break;
        largest = cf_max(value, largest);
    }
    for (; range.first + 1 < range.end; range.end--) {
        if (!((value = compute_lane_value(values, by_lane, s, range.end - 1)) < threshold)) break;
        largest = cf_max(value, largest);
    }
    range.gap = best - largest < range.gap ? best - largest : range.gap;
    job->ranges->by_state[s] = range;
}

/* Returns the first row of state `s` with the largest value, which it writes to `best`. */
CF_INLINE int64_t find_best_row(const cf_factored_values *values, cf_dense_product *product,
                                const double *by_lane, int32_t s, double *best) {
    int64_t choice = values->state_ptr[s];
    *best = -INFINITY;
    for (int64_t row = choice, stop = values->state_ptr[s + 1]; row < stop; row++) {
        const double value = compute_row_value(values, product, by_lane, s, row);
        choice += (row - choice) & -(int64_t)(value > *best);
        *best = cf_max(value, *best);
    }
    return choice;
}

/* The rule is that of `cf_select_row`. Most states keep their action, so with ordered lanes the
 * best row is located only if it is taken. */
CF_INLINE void update_state(const factored_job *job, const cf_factored_values *values,
                            cf_dense_product *product, const double *by_lane, int32_t s,
                            action_span span, cf_sweep_result *result) {
    const double shared = values->by_state[s] + values->offset;
    int64_t choice = -1;
    double best;
    if (values->has_ordered_lanes) best = maximise_lanes(values, by_lane, s, span);
    else choice = find_best_row(values, product, by_lane, s, &best);
    if (job->ranges) narrow_range(job, values, by_lane, s, best);
    const double rounding = 4 * DBL_EPSILON * (fabs(best) + fabs(shared));
    if (job->sweep.policy && choice != job->sweep.policy[s]) {
        const int64_t row = job->sweep.policy[s];
        const double incumbent =
            values->has_ordered_lanes
                ? compute_lane_value(values, by_lane, s, row - values->state_ptr[s])
                : compute_row_value(values, product, by_lane, s, row);
        if (best - incumbent > job->sweep.margin + rounding) {
            if (choice < 0) choice = find_row_with_value(values, by_lane, s, span, best);
            job->sweep.policy[s] = (int32_t)choice;
            result->switch_count++;
            if (job->sweep.state_weights)
                result->improvement += job->sweep.state_weights[s] * (best - incumbent);
        } else {
            best = incumbent;
        }
    }
    job->sweep.after[s] = shared + best;
    const double residual = fabs(job->sweep.after[s] - job->sweep.before[s]) - 4 * rounding;
    result->residual = cf_max(residual, result->residual);
}

CF_INLINE void tabulate_state(const factored_job *job, const cf_factored_values *values,
                              cf_dense_product *product, const double *by_lane, int32_t s) {
    const int64_t first_row = values->state_ptr[job->first];
    for (int64_t row = values->state_ptr[s]; row < values->state_ptr[s + 1]; row++)
        job->by_row[row - first_row] = (values->by_state[s] + values->offset) +
                                       compute_row_value(values, product, by_lane, s, row);
}

static int64_t get_chunk_length(const cf_factored_values *values) {
    return CF_CHUNK_ROWS * values->lane_count;
}

/* `update_state` for a chunk of products, in the usual case of ordered lanes and no part by row.
 * The copies hold constants, which removes every test for another case from the loop. */
CF_INLINE void update_plain_chunk(const factored_job *job, const double *chunk, int32_t first,
                                  int32_t last, cf_sweep_result *result) {
    const cf_sweep_job *sweep = &job->sweep;
    const factored_job plain_job = {cf_create_sweep_job(
        NULL, NULL, 1, sweep->margin, sweep->state_weights, sweep->before, sweep->after,
        sweep->policy)};
    cf_factored_values values = *job->values;
    values.by_row = NULL;
    values.has_ordered_lanes = true;
    const action_span span = {0, values.state_ptr[1]};
    for (int32_t s = first; s < last; s++, chunk += values.lane_count)
        update_state(&plain_job, &values, NULL, chunk, s, span, result);
}

/* The end of the chunk from state `first`, in the run from `begin` to `end`. With ranges, it ends
 * where the next group of rows needs other actions. */
CF_INLINE int64_t find_chunk_end(const factored_job *job, const action_span *spans, int64_t begin,
                                 int64_t first, int64_t end) {
    const int64_t limit = cf_min_index(first + CF_CHUNK_ROWS, end);
    if (!job->ranges) return limit;
    const action_span *span = spans + (first - begin) / CF_GROUP_ROWS;
    int64_t last = first + CF_GROUP_ROWS;
    for (int k = 1; last < limit && span[k].first == span->first && span[k].end == span->end; k++)
        last += CF_GROUP_ROWS;
    return cf_min_index(last, limit);
}

CF_FUSED_TASK(sweep_factored_block) {
    factored_job *job = argument;
    const cf_factored_values values = *job->values;
    const cf_kronecker_rows *matrix = values.matrix;
    const int64_t lane_count = values.lane_count;
    const bool has_lanes = matrix && values.lanes,
               is_tabulated = has_lanes && !matrix->factor_count;
    const bool is_plain = has_lanes && !is_tabulated && values.has_ordered_lanes &&
                          !values.by_row && !job->ranges && !job->by_row;
    double *chunk = job->scratch[block];
    cf_dense_product product = {matrix, lane_count, values.table, chunk + get_chunk_length(&values),
                                0};
    cf_sweep_result result = {0};
    action_span spans[CF_RUN_ROWS / CF_GROUP_ROWS]; /* of each group of rows in the run */
    for (int64_t k = 0, begin, end; cf_get_run(&job->runs, block, blocks, k, &begin, &end); k++) {
        for (int64_t first = begin; job->ranges && first < end; first += CF_GROUP_ROWS)
            spans[(first - begin) / CF_GROUP_ROWS] =
                widen_ranges(job, first, cf_min_index(first + CF_GROUP_ROWS, end));
        for (int64_t first = begin, last; first < end; first = last) {
            last = find_chunk_end(job, spans, begin, first, end);
            action_span span = {0, values.state_ptr[1]};
            int64_t lane_end = lane_count;
            if (job->ranges) {
                span = spans[(first - begin) / CF_GROUP_ROWS];
                lane_end = span.end % CF_VECTOR_LENGTH ? lane_count : span.end;
            }
            if (has_lanes && !is_tabulated)
                cf_multiply_chunk(&product, first, last, span.first, lane_end, chunk);
            if (is_plain) {
                update_plain_chunk(job, chunk, (int32_t)first, (int32_t)last, &result);
                continue;
            }
            for (int32_t s = (int32_t)first; s < last; s++) {
                const double *by_lane = is_tabulated ? values.table + matrix->blocks[s] * lane_count
                                        : has_lanes  ? chunk + (s - first) * lane_count
                                                     : NULL;
                if (job->by_row) tabulate_state(job, &values, &product, by_lane, s);
                else update_state(job, &values, &product, by_lane, s, span, &result);
            }
        }
    }
    result.entry_count = product.work;
    job->sweep.results[block] = result;
}

static cf_status run_factored_job(cf_thread_pool *pool, factored_job *job, cf_sweep_result *total) {
    const cf_factored_values *values = job->values;
    const int64_t rows = values->state_ptr[job->last] - values->state_ptr[job->first];
    const cf_kronecker_rows *matrix = values->matrix;
    const int64_t work = matrix ? rows * (1 + matrix->entries / matrix->count) : rows;
    const int blocks = cf_count_blocks(pool, work, CF_MAX_THREADS);
    const int64_t row_length = matrix ? cf_row_scratch_length(matrix) : 0;
    job->scratch = cf_get_scratch(pool, blocks, get_chunk_length(values) + row_length);
    if (!job->scratch) return CF_NO_MEMORY;
    if (!cf_schedule_runs(&job->runs, values->lanes ? matrix : NULL, job->first, job->last))
        return CF_NO_MEMORY;
    cf_run_parallel(pool, work, blocks, CF_SELECT_FUSED_TASK(pool, sweep_factored_block), job);
    free(job->runs.keys);
    *total = cf_merge_sweep_results(&job->sweep, blocks);
    cf_count_work(pool, rows + total->entry_count);
    return CF_OK;
}

cf_status cf_run_factored_sweep(cf_thread_pool *pool, const cf_factored_values *values,
                                const cf_action_ranges *ranges, int32_t first, int32_t last,
                                double margin, const double *state_weights, const double *before,
                                double *after, int32_t *policy, cf_sweep_result *result) {
    factored_job job = {
        cf_create_sweep_job(NULL, NULL, 1, margin, state_weights, before, after, policy), values,
        ranges, first, last};
    return run_factored_job(pool, &job, result);
}

cf_status cf_tabulate_factored_values(cf_thread_pool *pool, const cf_factored_values *values,
                                      int32_t first, int32_t last, double *out) {
    factored_job job = {.values = values, .first = first, .last = last, .by_row = out};
    cf_sweep_result unused;
    return run_factored_job(pool, &job, &unused);
}
