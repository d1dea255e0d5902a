/* Weighted sums of signals, expected returns, and flow propagation. */
#include "internal.h"

/* Short enough that the running sum stays in the first-level cache. */
#define TILE_SIZE 512

typedef struct {
    int64_t length;
    int count;
    const double *const *signals, *weights;
    double roundoff_factor, *out;
} combine_job;

CF_TASK(combine_block) {
    const combine_job job = *(combine_job *)argument;
    const double roundoff = job.roundoff_factor * DBL_EPSILON * job.count;
    int64_t last = cf_block_start(job.length, block + 1, blocks);
    for (int64_t first = cf_block_start(job.length, block, blocks); first < last;
         first += TILE_SIZE) {
        int64_t size = last - first < TILE_SIZE ? last - first : TILE_SIZE;
        double *restrict out = job.out + first;
        memset(out, 0, (size_t)size * sizeof *out);
        for (int k = 0; k < job.count; k++) {
            const double *signal = job.signals[k] + first, weight = job.weights[k];
            if (weight == 0) continue;
            for (int64_t i = 0; i < size; i++) {
                double term = weight * signal[i];
                out[i] += term + roundoff * fabs(term);
            }
        }
    }
}

void cf_compute_weighted_sum(cf_thread_pool *pool, int64_t length, int count,
                             const double *const *signals, const double *weights,
                             double roundoff_factor, double *out) {
    combine_job job = {length, count, signals, weights, roundoff_factor, out};
    cf_count_work(pool, length * count);
    cf_run_parallel(pool, length * count / 4, CF_MAX_THREADS, CF_SELECT_TASK(pool, combine_block),
                    &job);
}

typedef struct {
    int32_t states;
    const cf_sparse_policy *choices;
    const double *occupancy, *const *signals;
    int count;
    double *partial_sums; /* (blocks, count, 2) */
} returns_job;

static void sum_returns_block(void *argument, int block, int blocks) {
    const returns_job job = *(returns_job *)argument;
    const cf_sparse_policy choices = *job.choices;
    int64_t last = cf_block_start(job.states, block + 1, blocks);
    for (int k = 0; k < job.count; k++) {
        const double *signal = job.signals[k];
        double *partial = job.partial_sums + 2 * ((int64_t)block * job.count + k);
        /* Summing in tiles keeps the rounding error small on long vectors. */
        for (int64_t first = cf_block_start(job.states, block, blocks); first < last;
             first += TILE_SIZE) {
            double sum = 0, size = 0;
            for (int32_t s = (int32_t)first; s < last && s < first + TILE_SIZE; s++) {
                if (job.occupancy[s] == 0) continue;
                for (int32_t c = cf_first_choice(&choices, s); c < cf_first_choice(&choices, s + 1);
                     c++) {
                    double term = job.occupancy[s] * cf_chosen_probability(&choices, c) *
                                  signal[cf_chosen_row(&choices, c)];
                    sum += term;
                    size += fabs(term);
                }
            }
            partial[0] += sum;
            partial[1] += size;
        }
    }
}

cf_status cf_compute_returns(cf_thread_pool *pool, int32_t states, const cf_sparse_policy *choices,
                             const double *occupancy, int count, const double *const *signals,
                             double *sums, double *absolute_sums) {
    double *partial_sums = calloc((size_t)count * 2 * CF_MAX_THREADS + 1, sizeof *partial_sums);
    if (!partial_sums) return CF_NO_MEMORY;
    returns_job job = {states, choices, occupancy, signals, count, partial_sums};
    cf_count_work(pool, (int64_t)states * count);
    int blocks =
        cf_run_parallel(pool, (int64_t)states * count, CF_MAX_THREADS, sum_returns_block, &job);
    for (int k = 0; k < count; k++) {
        sums[k] = absolute_sums[k] = 0;
        for (int64_t block = 0; block < blocks; block++) {
            sums[k] += partial_sums[2 * (block * count + k)];
            absolute_sums[k] += partial_sums[2 * (block * count + k) + 1];
        }
    }
    free(partial_sums);
    return CF_OK;
}

/* A policy skips most rows, at uneven strides that the hardware's prefetcher cannot follow. */
#define STATES_AHEAD 16
#define MAX_PREFETCHED_ENTRIES 32

/* The first row of `state`, or -1 if it has no mass, in which case it may have no choices. */
CF_INLINE int32_t find_used_row(const cf_sparse_policy *choices, const double *mass,
                                int32_t state) {
    if (mass[state] == 0) return -1;
    const int32_t choice = cf_first_choice(choices, state);
    return choice < cf_first_choice(choices, state + 1) ? cf_chosen_row(choices, choice) : -1;
}

/* Prefetches the entries of `state`, and the offsets of a later one, which must exist. */
CF_INLINE void prefetch_choices(const cf_dynamics *model, const cf_sparse_policy *choices,
                                const double *mass, int32_t state) {
    const int32_t later_row = find_used_row(choices, mass, state + STATES_AHEAD);
    const int32_t row = find_used_row(choices, mass, state);
    if (later_row >= 0) cf_prefetch_row_offset(model, later_row);
    if (row < 0) return;
    const int64_t begin = cf_row_offset(model, row), length = cf_row_offset(model, row + 1) - begin;
    for (int64_t k = 0; k < length + 7 && k < MAX_PREFETCHED_ENTRIES; k += 8) {
        __builtin_prefetch(model->successors + begin + k);
        __builtin_prefetch(model->probabilities + begin + k);
    }
}

void cf_propagate_mass(cf_thread_pool *pool, const cf_dynamics *model,
                       const cf_sparse_policy *choices, const double *mass, double *out) {
    const int32_t prefetch_end = model->states - 2 * STATES_AHEAD;
    int64_t entries = 0;
    for (int32_t s = 0; s < model->states; s++) {
        if (mass[s] == 0) continue;
        if (s < prefetch_end) prefetch_choices(model, choices, mass, s + STATES_AHEAD);
        for (int32_t c = cf_first_choice(choices, s); c < cf_first_choice(choices, s + 1); c++) {
            int32_t row = cf_chosen_row(choices, c);
            int64_t begin = cf_row_offset(model, row), end = cf_row_offset(model, row + 1);
            double flow = mass[s] * cf_chosen_probability(choices, c);
            for (int64_t k = begin; k < end; k++)
                out[model->successors[k]] += flow * model->probabilities[k];
            entries += end - begin;
        }
    }
    cf_count_work(pool, entries);
}

cf_status cf_build_balance_matrix(const cf_dynamics *model, double discount, int64_t *ptr,
                                  int32_t *columns, double *values) {
    int64_t *entry_index = calloc((size_t)model->states, sizeof *entry_index), index = ptr[0] = 0;
    if (!entry_index) return CF_NO_MEMORY;
    for (int32_t s = 0; s < model->states; s++)
        for (int32_t row = model->state_ptr[s]; row < model->state_ptr[s + 1]; ptr[++row] = index) {
            const int64_t diagonal = index++;
            columns[diagonal] = s;
            values[diagonal] = 1 - discount;
            for (int64_t k = cf_row_offset(model, row); k < cf_row_offset(model, row + 1); k++) {
                int32_t next = model->successors[k];
                if (next == s) continue;
                if (entry_index[next] <= diagonal) {
                    columns[entry_index[next] = index++] = next;
                    values[entry_index[next]] = 0;
                }
                values[entry_index[next]] -= discount * model->probabilities[k];
                values[diagonal] += discount * model->probabilities[k];
            }
        }
    free(entry_index);
    return CF_OK;
}
