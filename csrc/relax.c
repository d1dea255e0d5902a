/* Richardson iteration x <- rhs + discount P x, or its transpose. Each step corrects the dominant
 * mode: the constant offset of the values, or the total of the occupancy.
 *
 * The change of one step is discount P times that of the last. On a large system a step in double
 * precision starts a cycle, which sums those changes in single precision. */
#include "chain.h"

/* Stop if this many steps reduce neither the total nor the maximum residual to this fraction. */
#define TRIAL_STEPS 5
#define MIN_REDUCTION 0.4

/* The number of rows per prefetch. */
#define PREFETCH_ROWS 4

/* A cycle starts from at least this multiple of the tolerance, and ends at this fraction of it. */
#define MIN_CYCLE_RESIDUAL 10
#define CYCLE_REDUCTION 1e-6

typedef struct {
    double total, change_norm, largest, padding[5];
} change_sums;

typedef struct {
    const cf_chain *chain;
    const double *rhs, *x;
    double *next, *const *scratch;
    double shift, atol, rtol;
    int32_t prefetch_end; /* the states below this index prefetch */
    int blocks;
    /* The vectors of a cycle. Changes are in units of `atol`, and `step` is their sum. */
    float *change, *next_change, *step, *weight, *self_loop, mean;
    change_sums sums[CF_MAX_THREADS];
} richardson_job;

#define BEGIN_BLOCK                                                                                \
    richardson_job *job = argument;                                                                \
    const cf_chain chain = *job->chain;                                                            \
    const int32_t first = (int32_t)cf_block_start(chain.size, block, blocks);                      \
    const int32_t last = (int32_t)cf_block_start(chain.size, block + 1, blocks)

/* The block's change: its sum, its 1-norm, and its maximum relative to the tolerance. */
CF_INLINE void measure_change(richardson_job *job, int block, int32_t first, int32_t last) {
    const double *x = job->x, *next = job->next, atol = job->atol, rtol = job->rtol;
    double total = 0, change_norm = 0, largest = 0;
#pragma omp simd reduction(+ : total, change_norm) reduction(max : largest)
    for (int32_t i = first; i < last; i++) {
        double size = fabs(next[i] - x[i]) / (atol + rtol * fabs(next[i]));
        total += next[i] - x[i];
        change_norm += fabs(next[i] - x[i]);
        largest = size > largest ? size : largest;
    }
    job->sums[block].total = total;
    job->sums[block].change_norm = change_norm;
    job->sums[block].largest = largest;
}

CF_INLINE void prefetch_rows(const richardson_job *job, const cf_matrix *out, int32_t i,
                             const double *x) {
    if (i % PREFETCH_ROWS == 0 && i < job->prefetch_end)
        cf_prefetch_entries(out->columns, out->values, out->ptr[i], out->ptr[i + PREFETCH_ROWS], 1,
                            x);
}

/* Values are stored minus a constant offset, which subtracts `shift` from each step's reward. */
CF_TASK(pull_block) {
    BEGIN_BLOCK;
    const cf_matrix out = chain.out;
    const double *rhs = job->rhs, *x = job->x, shift = job->shift;
    double *next = job->next;
    /* Random reads are faster from a private copy than from lines that other cores just wrote. */
    if (job->scratch) x = memcpy(job->scratch[block], x, (size_t)chain.size * sizeof *x);
    for (int32_t i = first; i < last; i++) {
        prefetch_rows(job, &out, i, x);
        next[i] = rhs[i] - shift + (1 - chain.diagonal[i]) * x[i] +
                  cf_dot(out.columns, out.values, out.ptr[i], out.ptr[i + 1], x);
    }
    measure_change(job, block, first, last);
}

static void push_block(void *argument, int block, int blocks) {
    BEGIN_BLOCK;
    double *arrivals = memset(job->scratch[block], 0, (size_t)chain.size * sizeof *arrivals);
    for (int32_t i = first; i < last; i++) {
        const double mass = job->x[i];
        prefetch_rows(job, &chain.out, i, arrivals);
        for (int64_t k = chain.out.ptr[i], end = chain.out.ptr[i + 1]; k < end; k++)
            arrivals[chain.out.columns[k]] += mass * chain.out.values[k];
    }
}

CF_TASK(collect_block) {
    BEGIN_BLOCK;
    double *restrict next = job->next;
    const double *rhs = job->rhs, *x = job->x;
    for (int32_t i = first; i < last; i++)
        next[i] =
            rhs[i] + (chain.discount - (chain.diagonal[i] - chain.exit_probability[i])) * x[i];
    for (int other = 0; other < blocks; other++) {
        const double *arrivals = job->scratch[other];
        for (int32_t i = first; i < last; i++) next[i] += arrivals[i];
    }
    measure_change(job, block, first, last);
}

CF_TASK(start_cycle_block) {
    BEGIN_BLOCK;
    const double *x = job->x, *next = job->next, atol = job->atol, rtol = job->rtol;
    float *change = job->change, *step = job->step, *weight = job->weight;
    float *self_loop = job->self_loop;
#pragma omp simd
    for (int32_t i = first; i < last; i++) {
        change[i] = (float)((next[i] - x[i]) * (1 / atol));
        step[i] = 0;
        weight[i] = (float)(atol / (atol + rtol * fabs(next[i])));
        self_loop[i] = (float)(1 - chain.diagonal[i]);
    }
}

/* Completes the next change, which holds the flow from other states, and adds it to the step. */
CF_INLINE void accumulate_change(richardson_job *job, int block, int32_t first, int32_t last) {
    const float *change = job->change, *weight = job->weight, *self_loop = job->self_loop;
    float *next = job->next_change, *step = job->step, largest = 0;
    /* A negligible term keeps a change that decays with distance from becoming subnormal. */
    const float constant = 1e-7f - job->mean;
    double total = 0, change_norm = 0;
#pragma omp simd reduction(+ : total, change_norm) reduction(max : largest)
    for (int32_t i = first; i < last; i++) {
        step[i] += next[i] += self_loop[i] * change[i] + constant;
        total += next[i];
        change_norm += fabsf(next[i]);
        const float size = fabsf(weight[i] * next[i]);
        largest = size > largest ? size : largest;
    }
    job->sums[block] = (change_sums){job->atol * total, job->atol * change_norm, largest};
}

CF_TASK(pull_change_block) {
    BEGIN_BLOCK;
    const cf_matrix out = chain.out;
    const float *change = job->change;
    float *next = job->next_change;
    if (job->scratch) change = memcpy(job->scratch[block], change, chain.size * sizeof *change);
    for (int32_t i = first; i < last; i++) {
        CF_PREFETCH_ROW(out.columns, out.rounded, out.ptr[i], 1);
        next[i] = cf_dot_single(out.columns, out.rounded, out.ptr[i], out.ptr[i + 1], change);
    }
    accumulate_change(job, block, first, last);
}

static void push_change_block(void *argument, int block, int blocks) {
    BEGIN_BLOCK;
    const cf_matrix out = chain.out;
    const float *change = job->change;
    float *arrivals = memset(job->scratch[block], 0, (size_t)chain.size * sizeof *arrivals);
    for (int32_t i = first; i < last; i++) {
        const float mass = change[i];
        CF_PREFETCH_ROW(out.columns, out.rounded, out.ptr[i], 1);
#pragma GCC unroll 4
        for (int64_t k = out.ptr[i], end = out.ptr[i + 1]; k < end; k++)
            arrivals[out.columns[k]] += mass * out.rounded[k];
    }
}

CF_TASK(collect_change_block) {
    BEGIN_BLOCK;
    float *restrict next = job->next_change;
    memset(next + first, 0, (size_t)(last - first) * sizeof *next);
    for (int other = 0; other < blocks; other++) {
        const float *arrivals = (const float *)job->scratch[other];
        for (int32_t i = first; i < last; i++) next[i] += arrivals[i];
    }
    accumulate_change(job, block, first, last);
}

/* Adds the step, and measures the last change and the rounding errors by the new tolerances. */
CF_TASK(finish_cycle_block) {
    BEGIN_BLOCK;
    const float *change = job->change, *step = job->step;
    const double atol = job->atol, rtol = job->rtol;
    double *next = job->next, largest = 0;
#pragma omp simd reduction(max : largest)
    for (int32_t i = first; i < last; i++) {
        next[i] += atol * step[i];
        const double residual = cf_max(fabsf(change[i]), 8 * FLT_EPSILON * fabsf(step[i]));
        largest = cf_max(atol * residual / (atol + rtol * fabs(next[i])), largest);
    }
    job->sums[block] = (change_sums){.largest = largest};
}

static change_sums run_pass(richardson_job *job, cf_thread_pool *pool, cf_task task) {
    cf_run_parallel(pool, job->chain->out.ptr[job->chain->size], job->blocks, task, job);
    change_sums sums = {0};
    for (int block = 0; block < job->blocks; block++) {
        sums.total += job->sums[block].total;
        sums.change_norm += job->sums[block].change_norm;
        sums.largest = cf_max(job->sums[block].largest, sums.largest);
    }
    return sums;
}

/* Computes `next` from `x`; or in a cycle, the next change. */
static change_sums run_step(richardson_job *job, cf_thread_pool *pool, bool transposed,
                            bool is_in_cycle) {
    const int64_t entries = job->chain->out.ptr[job->chain->size];
    cf_count_work(pool, is_in_cycle ? cf_single_work(entries) : entries);
    if (transposed) run_pass(job, pool, is_in_cycle ? push_change_block : push_block);
    if (!is_in_cycle)
        return run_pass(job, pool,
                        transposed ? CF_SELECT_TASK(pool, collect_block)
                                   : CF_SELECT_TASK(pool, pull_block));
    const change_sums sums = run_pass(job, pool,
                                      transposed ? CF_SELECT_TASK(pool, collect_change_block)
                                                 : CF_SELECT_TASK(pool, pull_change_block));
    float *change = job->next_change;
    job->next_change = job->change;
    job->change = change;
    return sums;
}

static double compute_sum(const double *x, int32_t length) {
    double total = 0;
    for (int64_t first = 0; first < length; first += 1024) {
        double tile_sum = 0;
        int64_t last = length - first < 1024 ? length : first + 1024;
#pragma omp simd reduction(+ : tile_sum)
        for (int64_t i = first; i < last; i++) tile_sum += x[i];
        total += tile_sum;
    }
    return total;
}

/* Stores `scale * source - offset` in `target`, which may be the same vector. */
static void transform_vector(const double *source, double scale, double offset, int32_t length,
                             double *target) {
#pragma omp simd
    for (int32_t i = 0; i < length; i++) target[i] = scale * source[i] - offset;
}

/* Applies a cycle whose largest change was `peak`, and restores an occupancy's total to `mass`.
 * Returns the larger of the residual and its rounding error, relative to the tolerance. */
static double finish_cycle(richardson_job *job, cf_thread_pool *pool, double peak, bool transposed,
                           double mass) {
    const int32_t size = job->chain->size;
    const double largest = run_pass(job, pool, CF_SELECT_TASK(pool, finish_cycle_block)).largest;
    if (transposed)
        transform_vector(job->next, mass / compute_sum(job->next, size), 0, size, job->next);
    return cf_max(8 * FLT_EPSILON * peak, largest);
}

static richardson_job create_job(cf_chain *chain, cf_thread_pool *pool, bool transposed) {
    const int32_t size = chain->size;
    const int64_t entries = chain->out.ptr[size];
    richardson_job job = {
        .chain = chain,
        .blocks = cf_count_blocks(pool, entries, cf_max_copies(entries, size, CF_MAX_THREADS)),
        .next = chain->vectors[X],
        .change = (float *)chain->vectors[DIRECTION],
        .next_change = (float *)chain->vectors[DIRECTION] + size,
        .step = (float *)chain->vectors[STEP],
        .weight = (float *)chain->vectors[RESIDUAL],
        .self_loop = (float *)chain->vectors[RESIDUAL] + size};
    if (cf_is_scattered(chain->out.columns, entries, size))
        for (job.prefetch_end = size - PREFETCH_ROWS;
             chain->out.ptr[job.prefetch_end + PREFETCH_ROWS] > entries - CF_ENTRIES_AHEAD;)
            job.prefetch_end--;
    if (transposed || job.blocks > 1) job.scratch = cf_get_scratch(pool, job.blocks, size);
    return job;
}

cf_status cf_chain_solve_richardson(cf_chain *chain, cf_thread_pool *pool, bool transposed,
                                    const double *rhs, double atol, double rtol, double *x) {
    const int32_t size = chain->size;
    const double decay = 1 - chain->discount;
    const bool uses_cycles = cf_prefers_single(chain->out.ptr[size], size);
    richardson_job job = create_job(chain, pool, transposed);
    if (transposed && !job.scratch) return CF_NO_MEMORY;
    job.rhs = rhs;
    job.atol = atol;
    job.rtol = rtol;
    /* The iteration preserves the total occupancy once it is correct. */
    const double mass = transposed && decay ? compute_sum(rhs, size) / decay : 1;
    const double sum = compute_sum(x, size), offset = transposed ? 0 : sum / size;
    transform_vector(x, transposed ? mass / sum : 1, offset, size, job.next);
    job.shift = decay * offset;
    /* The discount alone shrinks the total, however slowly the chain mixes. */
    double norm_reduction = MIN_REDUCTION;
    for (int i = 0; i < TRIAL_STEPS; i++) norm_reduction *= chain->discount;
    change_sums history[TRIAL_STEPS], sums;
    double cycle_peak = 0; /* the largest change of the cycle, or 0 outside one */
    for (int count = 0;; count++) {
        if (!cycle_peak) {
            job.x = job.next;
            job.next = chain->vectors[job.x == chain->vectors[X] ? RHS : X];
        }
        sums = run_step(&job, pool, transposed, cycle_peak > 0);
        if (!isfinite(sums.total)) return CF_INACCURATE;
        if (cf_check_interrupt(pool)) return CF_INTERRUPTED;
        change_sums *earlier = &history[count % TRIAL_STEPS];
        const bool is_slow = count >= TRIAL_STEPS && sums.largest > 1 &&
                             sums.change_norm > norm_reduction * earlier->change_norm &&
                             sums.largest > MIN_REDUCTION * earlier->largest;
        /* An offset estimated on a slow-mixing chain can be much worse than the initial guess. */
        if (is_slow && count < 3 * TRIAL_STEPS) return CF_INACCURATE;
        *earlier = sums;
        if (cycle_peak) {
            cycle_peak = cf_max(sums.largest, cycle_peak);
            if (is_slow || sums.largest <= cf_max(CYCLE_REDUCTION * cycle_peak, 1)) {
                sums.largest = finish_cycle(&job, pool, cycle_peak, transposed, mass);
                cycle_peak = 0;
            }
        } else if (uses_cycles && !is_slow && sums.largest > MIN_CYCLE_RESIDUAL &&
                   sums.change_norm < MAX_SINGLE_RESIDUAL * atol) {
            run_pass(&job, pool, CF_SELECT_TASK(pool, start_cycle_block));
            cycle_peak = sums.largest;
        }
        if (sums.largest <= 1 || is_slow) break;
        if (transposed) continue;
        job.shift += sums.total / size;
        job.mean = (float)(sums.total / size / atol);
    }
    transform_vector(job.next, 1, transposed ? 0 : -job.shift / decay, size, x);
    return sums.largest <= 1 ? CF_OK : CF_INACCURATE;
}
