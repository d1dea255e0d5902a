/* Bellman sweeps and residuals: (TV)(s) = max_a r(s, a) + discount * sum_t P(t | s, a) V(t). */
#include "sweep.h"

static int64_t count_entries(const cf_dynamics *model) {
    return cf_state_offset(model, model->states) - cf_state_offset(model, 0);
}

int32_t cf_find_block_start(const cf_dynamics *model, int block, int blocks) {
    int64_t target =
        cf_state_offset(model, 0) + cf_block_start(count_entries(model), block, blocks);
    int32_t low = 0, high = model->states;
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (cf_state_offset(model, middle) < target) low = middle + 1;
        else high = middle;
    }
    return low;
}

static int run_on_rows(cf_thread_pool *pool, const cf_dynamics *model, int max_blocks, cf_task task,
                       void *job) {
    cf_count_work(pool, count_entries(model));
    return cf_run_parallel(pool, count_entries(model), max_blocks, task, job);
}

/* A model of fewer entries stays in the cache, so prefetching gains nothing. */
#define CACHED_ENTRIES 500000

/* A backward sweep reads each state's rows forwards, which defeats the hardware's prefetcher. */
#define ROWS_AHEAD 96

/* Reads `x` and writes `out`, which are the same for Gauss-Seidel. `wide`, `step` and
 * `stores_gaps` are constants at each call, so each case compiles to its own loop. Step 0 goes
 * forwards with no discount, and so reads no entries. */
CF_INLINE cf_sweep_result sweep_states(const cf_sweep_job *job, int32_t first, int32_t last,
                                       const double *x, double *out, bool wide, int step,
                                       bool stores_gaps) {
    cf_dynamics model = *job->model;
    model.wide = wide;
    const int32_t *next = model.successors;
    const double *probabilities = model.probabilities, *reward = job->reward;
    const double discount = job->discount;
    const int32_t *policy = job->policy;
    /* Hardware prefetching suffices only for wide rows, read forwards, with local successors. */
    const int64_t entries = cf_state_offset(&model, model.states),
                  prefetch_end = entries - CF_ENTRIES_AHEAD;
    const bool narrow = entries < 8 * (int64_t)model.state_ptr[model.states];
    const bool prefetches = step && last - first > 1 && entries > CACHED_ENTRIES &&
                            (step < 0 || narrow || job->scattered);
    const double *prefetch_values = job->scattered ? x : NULL;
    cf_sweep_result result = {0};
    for (int32_t s = step < 0 ? last - 1 : first, remaining = last - first; remaining--;
         s += step | 1) {
        int64_t row = model.state_ptr[s], stop = model.state_ptr[s + 1], choice = policy[s];
        int64_t k = cf_row_offset(&model, row);
        if (prefetches && k > CF_ENTRIES_AHEAD && cf_row_offset(&model, stop) < prefetch_end)
            cf_prefetch_entries(next, probabilities, k, cf_row_offset(&model, stop), step,
                                prefetch_values);
        if (prefetches && step < 0) {
            __builtin_prefetch(reward + row - ROWS_AHEAD);
            cf_prefetch_row_offset(&model, row - ROWS_AHEAD);
        }
        double best = -INFINITY, second = -INFINITY;
        for (; row < stop; row++) {
            int64_t end = cf_row_offset(&model, row + 1);
            double value =
                reward[row] + (step ? discount * cf_dot(next, probabilities, k, end, x) : 0);
            choice += (row - choice) & -(int64_t)(value > best);
            if (stores_gaps) second = cf_max(value < best ? value : best, second);
            best = cf_max(value, best);
            k = end;
        }
        double incumbent_value = best;
        if (choice != policy[s]) {
            int64_t begin = cf_row_offset(&model, policy[s]),
                    end = step ? cf_row_offset(&model, policy[s] + 1) : begin;
            incumbent_value =
                reward[policy[s]] + discount * cf_dot(next, probabilities, begin, end, x);
        }
        out[s] = cf_select_row(job, s, choice, best, incumbent_value, x[s], &result);
        if (stores_gaps) job->gaps[s] = out[s] - second;
    }
    return result;
}

/* For Gauss-Seidel each thread sweeps its own copy of the values, for determinism. */
CF_TASK(sweep_block) {
    cf_sweep_job *job = argument;
    int32_t first = cf_find_block_start(job->model, block, blocks);
    int32_t last = cf_find_block_start(job->model, block + 1, blocks);
    double *out = job->copies ? job->copies[block] : job->after;
    const double *x = job->before;
    if (job->order != CF_JACOBI) x = memcpy(out, x, (size_t)job->model->states * sizeof *x);
    bool wide = job->model->wide;
    cf_sweep_result *result = &job->results[block];
    if (job->discount == 0) *result = sweep_states(job, first, last, x, out, wide, 0, false);
    else if (job->order == CF_BACKWARD && wide)
        *result = sweep_states(job, first, last, x, out, true, -1, false);
    else if (job->order == CF_BACKWARD)
        *result = sweep_states(job, first, last, x, out, false, -1, false);
    else if (wide) *result = sweep_states(job, first, last, x, out, true, 1, false);
    else *result = sweep_states(job, first, last, x, out, false, 1, false);
    if (job->copies) memcpy(job->after + first, out + first, (size_t)(last - first) * sizeof *out);
}

cf_sweep_result cf_run_bellman_sweep(cf_thread_pool *pool, const cf_dynamics *model,
                                     const double *reward, double discount, cf_sweep_order order,
                                     double margin, const double *state_weights,
                                     const double *before, double *after, int32_t *policy) {
    cf_sweep_job job =
        cf_create_sweep_job(model, reward, discount, margin, state_weights, before, after, policy);
    job.order = order;
    job.scattered = cf_is_scattered(model->successors, count_entries(model), model->states);
    int max_blocks = CF_MAX_THREADS;
    if (order != CF_JACOBI) {
        max_blocks =
            cf_count_blocks(pool, count_entries(model),
                            cf_max_copies(count_entries(model), model->states, max_blocks));
        job.copies = max_blocks > 1 ? cf_get_scratch(pool, max_blocks, model->states) : NULL;
        max_blocks = job.copies ? max_blocks : 1;
    }
    int blocks = run_on_rows(pool, model, max_blocks, CF_SELECT_TASK(pool, sweep_block), &job);
    return cf_merge_sweep_results(&job, blocks);
}

/* A partial sweep lists a tile's states before it reads them, so that it can prefetch this far. */
#define TILE_STATES 4096
#define STATES_AHEAD 4

/* Prefetches the rows of one state, and the entries of another whose rows have arrived. */
CF_INLINE void prefetch_states(const cf_sweep_job *job, int32_t far_state, int32_t near_state) {
    const cf_dynamics *model = job->model;
    for (int32_t s = far_state; s <= far_state + 1; s++) {
        __builtin_prefetch(job->reward + model->state_ptr[s]);
        cf_prefetch_row_offset(model, model->state_ptr[s]);
    }
    const int64_t begin = cf_state_offset(model, near_state);
    const int64_t length = cf_state_offset(model, near_state + 1) - begin;
    for (int64_t k = 0; k < length + 8 && k < CF_VALUES_AHEAD; k += 8) {
        __builtin_prefetch(model->probabilities + begin + k);
        __builtin_prefetch(model->successors + begin + k);
    }
}

CF_INLINE void sweep_and_store_gaps(const cf_sweep_job *job, int32_t first, int32_t last,
                                    cf_sweep_result *total) {
    cf_add_sweep_result(
        job->model->wide ? sweep_states(job, first, last, job->before, job->after, true, 1, true)
                         : sweep_states(job, first, last, job->before, job->after, false, 1, true),
        total);
    total->entry_count += cf_state_offset(job->model, last) - cf_state_offset(job->model, first);
}

CF_TASK(sweep_partial_block) {
    cf_sweep_job *job = argument;
    const int32_t end = cf_find_block_start(job->model, block + 1, blocks);
    const double drift = job->drift;
    cf_sweep_result total = {0};
    for (int32_t first = cf_find_block_start(job->model, block, blocks), last; first < end;
         first = last) {
        int32_t states[TILE_STATES], count = 0;
        last = end - first > TILE_STATES ? first + TILE_STATES : end;
        for (int32_t s = first; s < last; s++) {
            states[count] = s;
            count += !((job->gaps[s] -= drift) > 0);
            job->after[s] = job->before[s];
        }
        /* Contiguous states take about half as long each. */
        if (2 * count > last - first) sweep_and_store_gaps(job, first, last, &total);
        else
            for (int32_t i = 0; i < count; i++) {
                if (i + 2 * STATES_AHEAD < count)
                    prefetch_states(job, states[i + 2 * STATES_AHEAD], states[i + STATES_AHEAD]);
                sweep_and_store_gaps(job, states[i], states[i] + 1, &total);
            }
    }
    job->results[block] = total;
}

cf_sweep_result cf_run_partial_sweep(cf_thread_pool *pool, const cf_dynamics *model,
                                     const double *reward, double discount, double margin,
                                     const double *state_weights, const double *before,
                                     double *after, int32_t *policy, double *gaps, double drift) {
    cf_sweep_job job =
        cf_create_sweep_job(model, reward, discount, margin, state_weights, before, after, policy);
    job.gaps = gaps;
    job.drift = drift;
    job.scattered = cf_is_scattered(model->successors, count_entries(model), model->states);
    const int blocks = cf_run_parallel(pool, count_entries(model), CF_MAX_THREADS,
                                       CF_SELECT_TASK(pool, sweep_partial_block), &job);
    const cf_sweep_result result = cf_merge_sweep_results(&job, blocks);
    cf_count_work(pool, model->states + result.entry_count);
    return result;
}

/* The policy iteration limit in one range; beyond it, the caller falls back to its own. */
#define MAX_LOCAL_STEPS 100

static int64_t sweep_in_place(const cf_sweep_job *job, int32_t first, int32_t last) {
    double *x = job->after;
    return job->model->wide ? sweep_states(job, first, last, x, x, true, 1, false).switch_count
                            : sweep_states(job, first, last, x, x, false, 1, false).switch_count;
}

/* Allocates the dense matrix of the largest range. */
static double *allocate_table(int32_t count, const int32_t *ranges) {
    size_t max_size = 0;
    for (const int32_t *range = ranges; range < ranges + 2 * (int64_t)count; range += 2)
        max_size =
            (size_t)(range[1] - range[0]) > max_size ? (size_t)(range[1] - range[0]) : max_size;
    return malloc((max_size + 1) * (max_size + 1) * sizeof(double));
}

static void factorise_range(const cf_dynamics *model, const int32_t *policy, int32_t first,
                            int32_t n, double *table) {
    memset(table, 0, (size_t)n * (size_t)(n + 1) * sizeof *table);
    for (int32_t i = 0; i < n; i++) {
        int32_t row = policy[first + i];
        for (int64_t k = cf_row_offset(model, row); k < cf_row_offset(model, row + 1); k++) {
            int32_t next = model->successors[k];
            table[i * (n + 1) + (next < first ? n : next - first)] += model->probabilities[k];
        }
    }
    cf_factorise(table, n);
}

/* The maximum number of substitution passes before a range is eliminated instead. */
#define MAX_SUBSTITUTION_PASSES 8

/* Evaluates the policy on a range by substitution, if it is acyclic there and a few passes suffice.
 * NaN marks an unknown value, and propagates to every value that depends on it. */
static bool substitute_range(const cf_sweep_job *job, int32_t first, int32_t n) {
    const cf_dynamics *model = job->model;
    double *x = job->after;
    for (int32_t s = first; s < first + n; s++) x[s] = NAN;
    for (int32_t pass = 0, remaining = n, before = n + 1;
         pass < MAX_SUBSTITUTION_PASSES && remaining < before; pass++) {
        before = remaining;
        for (int32_t i = 0; i < n; i++) {
            const int32_t s = first + (pass % 2 ? i : n - 1 - i), row = job->policy[s];
            if (!isnan(x[s])) continue;
            x[s] = job->reward[row] + cf_dot(model->successors, model->probabilities,
                                             cf_row_offset(model, row),
                                             cf_row_offset(model, row + 1), x);
            remaining -= !isnan(x[s]);
        }
        if (!remaining) return true;
    }
    return false;
}

/* The policy's exact values on a range. Returns false if it never exits the range. */
static bool evaluate_range(const cf_sweep_job *job, int32_t first, int32_t n, double *table) {
    const cf_dynamics *model = job->model;
    double *x = job->after;
    if (substitute_range(job, first, n)) return true;
    for (int32_t s = first; s < first + n; s++) {
        int32_t row = job->policy[s];
        x[s] = job->reward[row];
        for (int64_t k = cf_row_offset(model, row); k < cf_row_offset(model, row + 1); k++)
            if (model->successors[k] < first)
                x[s] += model->probabilities[k] * x[model->successors[k]];
    }
    factorise_range(model, job->policy, first, n, table);
    return cf_substitute(table, n, false, x + first);
}

cf_status cf_solve_topological(cf_thread_pool *pool, const cf_dynamics *model, const double *reward,
                               double margin, int32_t count, const int32_t *ranges, double *values,
                               int32_t *policy) {
    const cf_sweep_job job =
        cf_create_sweep_job(model, reward, 1, margin, NULL, NULL, values, policy);
    double *table = allocate_table(count, ranges);
    cf_status status = table ? CF_OK : CF_NO_MEMORY;
    int32_t done = 1;
    values[0] = 0;
    for (const int32_t *range = ranges; !status && range < ranges + 2 * (int64_t)count;
         range += 2) {
        sweep_in_place(&job, done, range[0]);
        done = range[1];
        int steps = 0;
        do {
            cf_count_work(pool, cf_state_offset(model, done) - cf_state_offset(model, range[0]));
            if (++steps > MAX_LOCAL_STEPS ||
                !evaluate_range(&job, range[0], done - range[0], table))
                status = CF_INACCURATE;
        } while (!status && sweep_in_place(&job, range[0], done));
        if (cf_check_interrupt(pool)) status = CF_INTERRUPTED;
    }
    if (!status) sweep_in_place(&job, done, model->states);
    cf_count_work(pool, count_entries(model));
    free(table);
    return status;
}

/* Propagates the mass of states `last` - 1 down to `first` to their successors below `limit`. */
static int64_t propagate_range(const cf_dynamics *model, const int32_t *policy, int32_t first,
                               int32_t last, int32_t limit, double min_occupancy, double *x) {
    int64_t entries = 0;
    for (int32_t s = last; s-- > first;) {
        if (x[s] == 0) continue;
        const double mass = x[s] = cf_max(x[s], min_occupancy);
        const int64_t begin = cf_row_offset(model, policy[s]),
                      end = cf_row_offset(model, policy[s] + 1);
        for (int64_t k = begin; k < end; k++)
            if (model->successors[k] < limit)
                x[model->successors[k]] += mass * model->probabilities[k];
        entries += end - begin;
    }
    return entries;
}

cf_status cf_compute_topological_occupancy(cf_thread_pool *pool, const cf_dynamics *model,
                                           int32_t count, const int32_t *ranges,
                                           const int32_t *policy, double min_occupancy, double *x) {
    double *table = allocate_table(count, ranges);
    cf_status status = table ? CF_OK : CF_NO_MEMORY;
    int32_t done = model->states;
    int64_t entries = 0;
    for (int64_t i = count; !status && i--;) {
        const int32_t first = ranges[2 * i], last = ranges[2 * i + 1];
        entries += propagate_range(model, policy, last, done, done, min_occupancy, x);
        done = first;
        bool entered = false;
        for (int32_t s = first; s < last; s++) entered |= x[s] != 0;
        if (!entered) continue;
        factorise_range(model, policy, first, last - first, table);
        if (!cf_substitute(table, last - first, true, x + first)) status = CF_INACCURATE;
        entries += propagate_range(model, policy, first, last, first, min_occupancy, x);
    }
    cf_count_work(pool, entries + propagate_range(model, policy, 1, done, done, min_occupancy, x));
    x[0] = 0;
    free(table);
    return status;
}

typedef struct {
    const cf_dynamics *model;
    const double *reward, *values;
    double discount, roundoff_factor, value_roundoff_factor, *out;
} residual_job;

/* Differences make each row sum to exactly 1, and make a row between equal values exactly 0. */
CF_TASK(compute_residual_block) {
    const residual_job job = *(residual_job *)argument;
    const cf_dynamics model = *job.model;
    const int32_t *next = model.successors;
    const double *probabilities = model.probabilities, *x = job.values;
    const int64_t entries = count_entries(&model);
    const int64_t prefetch_end =
        cf_is_scattered(next, entries, model.states) ? entries - CF_ENTRIES_AHEAD : 0;
    int32_t last = cf_find_block_start(&model, block + 1, blocks);
    for (int32_t s = cf_find_block_start(&model, block, blocks); s < last; s++) {
        const int64_t from = cf_state_offset(&model, s), to = cf_state_offset(&model, s + 1);
        if (to < prefetch_end) cf_prefetch_entries(next, probabilities, from, to, 1, x);
        const double value = x[s], decay = (1 - job.discount) * value;
        for (int64_t row = model.state_ptr[s], stop = model.state_ptr[s + 1]; row < stop; row++) {
            const int64_t begin = cf_row_offset(&model, row), end = cf_row_offset(&model, row + 1);
            double sum = 0, absolute_sum = 0, outflow = 0;
            int64_t k = begin;
            if (end - k >= 4) {
                cf_lanes sums = {0}, absolute_sums = {0};
                for (; end - k >= 4; k += 4) {
                    cf_lanes term = {x[next[k]], x[next[k + 1]], x[next[k + 2]], x[next[k + 3]]};
                    term = (term - value) * *(const cf_lanes *)(probabilities + k);
                    sums += term;
                    absolute_sums += (cf_lanes)((cf_lane_bits)term & INT64_MAX);
                }
                sum = (sums[0] + sums[2]) + (sums[1] + sums[3]);
                absolute_sum =
                    (absolute_sums[0] + absolute_sums[2]) + (absolute_sums[1] + absolute_sums[3]);
            }
            for (int remaining = 0; remaining < 3 && k < end; remaining++, k++) {
                double term = probabilities[k] * (x[next[k]] - value);
                sum += term;
                absolute_sum += fabs(term);
            }
            double error = job.roundoff_factor *
                           ((double)((end - begin) / 2 + 4) * job.discount * absolute_sum +
                            2 * (fabs(decay) + fabs(job.reward[row])));
            if (job.value_roundoff_factor) {
                for (k = begin; k < end; k++) outflow += probabilities[k] * (next[k] != s);
                error += job.value_roundoff_factor * job.discount * outflow * fabs(value);
            }
            job.out[row] = job.reward[row] + job.discount * sum - decay + DBL_EPSILON * error;
        }
    }
}

void cf_compute_bellman_residuals(cf_thread_pool *pool, const cf_dynamics *model,
                                  const double *reward, double discount, const double *values,
                                  double roundoff_factor, double value_roundoff_factor,
                                  double *out) {
    residual_job job = {model, reward, values, discount, roundoff_factor, value_roundoff_factor,
                        out};
    run_on_rows(pool, model, CF_MAX_THREADS, CF_SELECT_TASK(pool, compute_residual_block), &job);
}
