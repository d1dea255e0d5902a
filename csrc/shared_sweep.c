/* A Jacobi sweep over shared rows: each block evaluates its strips, then maximises by state. */
#include "shared_rows.h"
#include "sweep.h"

/* How many strips ahead to prefetch their patterns, which are not contiguous in the model. */
#define STRIPS_AHEAD 8

typedef struct {
    cf_sweep_job sweep;
    const cf_shared_rows *shared;
} shared_sweep_job;

CF_INLINE void prefetch_patterns(const cf_dynamics *model, const cf_strip *strips) {
    cf_prefetch_row_offset(model, strips[2 * STRIPS_AHEAD].row);
    const int64_t begin = cf_row_offset(model, strips[STRIPS_AHEAD].row);
    __builtin_prefetch(model->successors + begin);
    __builtin_prefetch(model->probabilities + begin);
    __builtin_prefetch(model->probabilities + begin + 8);
}

/* out = discount * E[x] in each lane. Even and odd entries have separate sums, which keeps the
 * rounding error of a row of n entries within n / 4 + 2 machine epsilons. */
CF_INLINE void evaluate_strip(const cf_dynamics *model, cf_strip strip, double discount,
                              const double *x, double *restrict out) {
    const int64_t end = cf_row_offset(model, strip.row + 1);
    int64_t k = cf_row_offset(model, strip.row);
    double even[CF_STRIP_WIDTH] = {0}, odd[CF_STRIP_WIDTH] = {0};
    if ((end - k) % 2) {
        const double *values = x + (strip.shift + model->successors[k]);
#pragma omp simd
        for (int lane = 0; lane < CF_STRIP_WIDTH; lane++)
            even[lane] = model->probabilities[k] * values[lane];
        k++;
    }
    for (; k < end; k += 2) {
        const double *odd_values = x + (strip.shift + model->successors[k]);
        const double *even_values = x + (strip.shift + model->successors[k + 1]);
#pragma omp simd
        for (int lane = 0; lane < CF_STRIP_WIDTH; lane++) {
            odd[lane] += model->probabilities[k] * odd_values[lane];
            even[lane] += model->probabilities[k + 1] * even_values[lane];
        }
    }
#pragma omp simd
    for (int lane = 0; lane < CF_STRIP_WIDTH; lane++)
        out[lane] = discount * (even[lane] + odd[lane]);
}

/* Most states keep their row, so the maximum is found first, and its row only if it is another. */
CF_INLINE cf_sweep_result maximise_states(const cf_sweep_job *job, int32_t first, int32_t last,
                                          const int32_t *row_to_lane, const double *lane_values) {
    const int32_t *state_ptr = job->model->state_ptr;
    const double *reward = job->reward;
    cf_sweep_result result = {0};
    for (int32_t s = first; s < last; s++) {
        int64_t choice = job->policy[s], row = state_ptr[s];
        const int64_t stop = state_ptr[s + 1];
        const double incumbent_value = reward[choice] + lane_values[row_to_lane[choice]];
        double best = incumbent_value, other_best = incumbent_value;
        for (; row + 1 < stop; row += 2) {
            best = cf_max(reward[row] + lane_values[row_to_lane[row]], best);
            other_best = cf_max(reward[row + 1] + lane_values[row_to_lane[row + 1]], other_best);
        }
        best = cf_max(reward[stop - 1] + lane_values[row_to_lane[stop - 1]], best);
        best = cf_max(other_best, best);
        if (best > incumbent_value)
            for (choice = state_ptr[s]; reward[choice] + lane_values[row_to_lane[choice]] != best;)
                choice++;
        job->after[s] =
            cf_select_row(job, s, choice, best, incumbent_value, job->before[s], &result);
    }
    return result;
}

CF_WIDE_TASK(sweep_shared_block) {
    shared_sweep_job *job = argument;
    const cf_dynamics model = *job->sweep.model;
    const cf_strip_block strips = job->shared->blocks[block];
    const double *x = job->shared->padded_values + CF_STRIP_WIDTH, discount = job->sweep.discount;
    for (int64_t i = 0; i < strips.strip_count; i++) {
        if (i + 2 * STRIPS_AHEAD < strips.strip_count) prefetch_patterns(&model, strips.strips + i);
        evaluate_strip(&model, strips.strips[i], discount, x,
                       strips.lane_values + i * CF_STRIP_WIDTH);
    }
    const int32_t first = cf_find_block_start(&model, block, blocks);
    const int32_t last = cf_find_block_start(&model, block + 1, blocks);
    job->sweep.results[block] =
        maximise_states(&job->sweep, first, last, job->shared->row_to_lane, strips.lane_values);
}

cf_sweep_result cf_run_shared_sweep(cf_thread_pool *pool, const cf_dynamics *model,
                                    cf_shared_rows *shared, const double *reward, double discount,
                                    double margin, const double *state_weights,
                                    const double *before, double *after, int32_t *policy) {
    shared_sweep_job job = {
        cf_create_sweep_job(model, reward, discount, margin, state_weights, before, after, policy),
        shared};
    memcpy(shared->padded_values + CF_STRIP_WIDTH, before, (size_t)model->states * sizeof *before);
    cf_count_work(pool, model->state_ptr[model->states]);
    for (int block = 0; block < shared->block_count; block++)
        cf_count_work(pool, shared->blocks[block].entry_count);
    const int blocks =
        cf_run_parallel(pool, cf_state_offset(model, model->states), shared->block_count,
                        CF_SELECT_WIDE_TASK(pool, sweep_shared_block), &job);
    return cf_merge_sweep_results(&job.sweep, blocks);
}
