/* Forward and backward substitution with the factors of the fronts.
 *
 * Each thread takes a range of fronts, except those with a descendant in an earlier range. These
 * few follow on one thread in the forward pass, and come first in the backward pass. */
#include "multifrontal.h"

CF_INLINE double compute_dot(const double *a, const double *b, int32_t length) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int32_t j = 0; j < length; j++) sum += a[j] * b[j];
    return sum;
}

CF_INLINE void add_multiple(double *restrict y, double factor, const double *x, int32_t length) {
    for (int32_t j = 0; j < length; j++) y[j] += factor * x[j];
}

/* Row i of a front's factors. It holds the eliminated transitions to earlier pivots. A pivot's row
 * continues with the reciprocal of the pivot, and the probabilities of moving to later states. */
CF_INLINE const double *get_factor_row(const double *values, const cf_front *front, int64_t i) {
    const int64_t pivots = front->pivots, size = front->size;
    return values + front->factor_offset + (i < pivots ? i * size : pivots * (size + i - pivots));
}

CF_INLINE void substitute_forward(const double *values, const cf_front *front, bool transposed,
                                  double *b) {
    const int32_t pivots = front->pivots, size = front->size;
    for (int32_t i = 0; i < (transposed ? pivots : size); i++) {
        const double *row = get_factor_row(values, front, i);
        if (transposed) add_multiple(b + i + 1, b[i], row + i + 1, size - i - 1);
        else if (i < pivots) b[i] = (b[i] + compute_dot(row, b, i)) * row[i];
        else b[i] += compute_dot(row, b, pivots);
    }
}

CF_INLINE void substitute_backward(const double *values, const cf_front *front, bool transposed,
                                   double *b) {
    const int32_t pivots = front->pivots, size = front->size;
    for (int32_t i = transposed ? size : pivots; i--;) {
        const double *row = get_factor_row(values, front, i);
        if (!transposed) b[i] += compute_dot(row + i + 1, b + i + 1, size - i - 1);
        else if (i < pivots) add_multiple(b, b[i] *= row[i], row, i);
        else add_multiple(b, b[i], row, pivots);
    }
}

typedef struct {
    const cf_subsystem *subsystem;
    const cf_factors *factors;
    double *const *scratch; /* each block's sums for later pivots by position, then one front */
    int blocks;
    int32_t starts[CF_MAX_THREADS + 1]; /* each block's first front */
    bool is_backward;
} substitution;

/* The pivots take the sums of the blocks from `block` to `last_block`. */
CF_INLINE void process_front(const substitution *job, int32_t f, int block, int last_block) {
    const cf_front *front = job->factors->fronts + f;
    const int32_t *indices = job->factors->indices + front->index_offset;
    const bool transposed = job->subsystem->transposed;
    double *x = job->subsystem->chain->vectors[X], *sums = job->scratch[block],
           *b = sums + job->subsystem->last;
    for (int32_t i = 0; i < front->pivots; i++) b[i] = x[indices[i]];
    const double *boundary = job->is_backward ? x : sums;
    for (int32_t i = front->pivots; i < front->size; i++) b[i] = boundary[indices[i]];
    if (job->is_backward) substitute_backward(job->factors->values, front, transposed, b);
    else {
        for (int source = block; source <= last_block; source++)
            for (int32_t i = 0; i < front->pivots; i++) b[i] += job->scratch[source][indices[i]];
        substitute_forward(job->factors->values, front, transposed, b);
        for (int32_t i = front->pivots; i < front->size; i++) sums[indices[i]] = b[i];
    }
    for (int32_t i = 0; i < front->pivots; i++) x[indices[i]] = b[i];
}

/* Processes the fronts of a block's range that are, or are not, `shared` with earlier ranges. */
CF_INLINE void process_range(const substitution *job, int block, bool shared) {
    const int32_t first = job->starts[block], last = job->starts[block + 1];
    for (int32_t step = first; step < last; step++) {
        const int32_t f = job->is_backward ? first + (last - 1 - step) : step;
        if ((job->factors->fronts[f].first_descendant < first) == shared)
            process_front(job, f, shared ? 0 : block, block);
    }
}

CF_TASK(substitute_block) {
    const substitution *job = argument;
    const int32_t first = job->subsystem->first, size = job->subsystem->last - first;
    (void)blocks;
    if (!job->is_backward) memset(job->scratch[block] + first, 0, (size_t)size * sizeof(double));
    process_range(job, block, false);
}

cf_status cf_substitute_fronts(const cf_subsystem *subsystem, const cf_factors *factors) {
    cf_thread_pool *pool = subsystem->pool;
    const int64_t entries = factors->value_count;
    substitution job = {subsystem, factors,
                        .blocks = cf_count_blocks(pool, entries, CF_MAX_THREADS)};
    job.scratch = cf_get_scratch(pool, job.blocks, 2 * (int64_t)subsystem->last);
    if (!job.scratch) return CF_NO_MEMORY;
    for (int32_t block = 1, f = 0; block < job.blocks; job.starts[block++] = f)
        while (f < factors->front_count - 1 &&
               factors->fronts[f].factor_offset < cf_block_start(entries, block, job.blocks))
            f++;
    job.starts[job.blocks] = factors->front_count;
    cf_run_parallel(pool, entries, job.blocks, CF_SELECT_TASK(pool, substitute_block), &job);
    for (int block = 1; block < job.blocks; block++) process_range(&job, block, true);
    job.is_backward = true;
    for (int block = job.blocks; --block;) process_range(&job, block, true);
    cf_run_parallel(pool, entries, job.blocks, CF_SELECT_TASK(pool, substitute_block), &job);
    cf_count_work(pool, entries);
    return CF_OK;
}
