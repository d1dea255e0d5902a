/* Internal declarations shared by the kernels. */
#ifndef CMDPFAST_INTERNAL_H
#define CMDPFAST_INTERNAL_H

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cmdpfast.h"

#define CF_INLINE static inline __attribute__((always_inline))
#define CF_MAX_THREADS 64

/* The minimum number of entries per block that amortises waking a thread. */
#define CF_BLOCK_ENTRIES 20000

typedef void (*cf_task)(void *job, int block, int blocks);

/* Runs task(job, b, blocks) for each block b. The block count depends on `entries`, and is at most
 * `max_blocks`. Returns the block count. */
int cf_run_parallel(cf_thread_pool *pool, int64_t entries, int max_blocks, cf_task task, void *job);
int cf_count_blocks(const cf_thread_pool *pool, int64_t entries, int max_blocks);

/* Zeroed memory, on huge pages where the system offers them; free it with `free`. */
void *cf_allocate(size_t bytes);

/* A scratch vector for each block, undefined between kernels. NULL if allocation fails. */
double *const *cf_get_scratch(cf_thread_pool *pool, int blocks, int64_t length);

void cf_count_work(cf_thread_pool *pool, int64_t entries);
bool cf_check_interrupt(cf_thread_pool *pool);
bool cf_uses_simd(const cf_thread_pool *pool);
bool cf_uses_avx512(const cf_thread_pool *pool);

/* `cf_find_strong_components` in the caller's `workspace`, of CF_SCC_WORKSPACE_BYTES per state. A
 * `stopped` state has no outgoing edges; `stopped` may be NULL. */
#define CF_SCC_WORKSPACE_BYTES 36
int32_t cf_run_tarjan(const cf_dynamics *model, const cf_sparse_policy *choices,
                      const uint8_t *stopped, const double *roots, void *workspace, int32_t *label);

/* Dense GTH elimination. `table` has n rows of n + 1: the transitions between its states, then the
 * exit probability. Substitution overwrites `b` with the solution, and returns whether that is
 * finite. */
void cf_factorise(double *table, int32_t n);
bool cf_substitute(const double *table, int32_t n, bool transposed, double *b);

CF_INLINE int64_t cf_block_start(int64_t length, int block, int blocks) {
    return length * block / blocks;
}

/* The first state of a block, chosen so that blocks hold equal numbers of entries. */
int32_t cf_find_block_start(const cf_dynamics *model, int block, int blocks);

/* How many threads can each copy a whole vector before that costs more than the sweep itself. */
CF_INLINE int cf_max_copies(int64_t entries, int64_t length, int max_blocks) {
    return 2 * entries / length < max_blocks ? (int)(2 * entries / length) : max_blocks;
}

CF_INLINE int64_t cf_row_offset(const cf_dynamics *model, int64_t row) {
    return model->wide ? ((const int64_t *)model->row_ptr)[row]
                       : ((const int32_t *)model->row_ptr)[row];
}

CF_INLINE void cf_prefetch_row_offset(const cf_dynamics *model, int64_t row) {
    __builtin_prefetch((const char *)model->row_ptr + (model->wide ? 8 : 4) * row);
}

CF_INLINE int64_t cf_state_offset(const cf_dynamics *model, int32_t state) {
    return cf_row_offset(model, model->state_ptr[state]);
}

CF_INLINE int32_t cf_first_choice(const cf_sparse_policy *choices, int32_t state) {
    return choices->ptr ? choices->ptr[state] : state;
}

CF_INLINE int32_t cf_chosen_row(const cf_sparse_policy *choices, int32_t k) {
    return choices->rows ? choices->rows[k] : k;
}

CF_INLINE double cf_chosen_probability(const cf_sparse_policy *choices, int32_t k) {
    return choices->probabilities ? choices->probabilities[k] : 1.0;
}

CF_INLINE double cf_max(double a, double b) { return a > b ? a : b; }

/* Two registers on the baseline path and one with AVX2: the same sums in the same order. */
typedef double cf_lanes __attribute__((vector_size(32), aligned(8), may_alias));

typedef int64_t cf_lane_bits __attribute__((vector_size(32), aligned(8), may_alias));

#define CF_PRODUCTS(k)                                                                             \
    ((cf_lanes){x[columns[k]], x[columns[k + 1]], x[columns[k + 2]], x[columns[k + 3]]} *          \
     *(const cf_lanes *)(weights + k))

/* The sum of weights[k] * x[columns[k]] from `k` to `end`. The last four entries are always read,
 * and those before `k` are masked out: a branch on uneven lengths would cost far more. */
CF_INLINE double cf_dot(const int32_t *columns, const double *weights, int64_t k, int64_t end,
                        const double *x) {
    static const int64_t tail_masks[] = {0, 0, 0, 0, -1, -1, -1, -1};
    cf_lanes partial = {0};
    if (end - k > 4) {
        partial = CF_PRODUCTS(k);
        for (k += 4; end - k > 4; k += 4) partial += CF_PRODUCTS(k);
        if (end - k == 1)
            return (partial[0] + partial[2]) + (partial[1] + partial[3]) +
                   weights[k] * x[columns[k]];
    }
    if (__builtin_expect(end >= 4, 1)) {
        const cf_lane_bits mask = *(const cf_lane_bits *)(tail_masks + (end - k));
        partial += (cf_lanes)((cf_lane_bits)CF_PRODUCTS(end - 4) & mask);
    } else {
        double first[4] = {0};
        for (; k < end; k++) first[k + 4 - end] = weights[k] * x[columns[k]];
        partial += *(const cf_lanes *)first;
    }
    return (partial[0] + partial[2]) + (partial[1] + partial[3]);
}

typedef float cf_single_lanes __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t cf_single_bits __attribute__((vector_size(16), aligned(4), may_alias));

#define CF_SINGLE_PRODUCTS(k)                                                                      \
    ((cf_single_lanes){x[columns[k]], x[columns[k + 1]], x[columns[k + 2]], x[columns[k + 3]]} *   \
     *(const cf_single_lanes *)(weights + k))

/* `cf_dot` in single precision. */
CF_INLINE float cf_dot_single(const int32_t *columns, const float *weights, int64_t k, int64_t end,
                              const float *x) {
    static const int32_t tail_masks[] = {0, 0, 0, 0, -1, -1, -1, -1};
    cf_single_lanes partial = {0};
    for (; end - k > 4; k += 4) partial += CF_SINGLE_PRODUCTS(k);
    if (__builtin_expect(end >= 4, 1)) {
        const cf_single_bits mask = *(const cf_single_bits *)(tail_masks + (end - k));
        partial += (cf_single_lanes)((cf_single_bits)CF_SINGLE_PRODUCTS(end - 4) & mask);
    } else {
        for (; k < end; k++) partial[0] += weights[k] * x[columns[k]];
    }
    partial += (cf_single_lanes){partial[2], partial[3], partial[2], partial[3]};
    return partial[0] + partial[1];
}

/* How many entries ahead to prefetch the entries themselves, and the values that they point to. */
#define CF_ENTRIES_AHEAD 400
#define CF_VALUES_AHEAD 64

/* Prefetches ahead of the entries from `k` to `end`, in `direction` (1 or -1). `x` may be NULL;
 * otherwise the range must be at least CF_VALUES_AHEAD entries from the arrays' ends. */
CF_INLINE void cf_prefetch_entries(const int32_t *columns, const double *weights, int64_t k,
                                   int64_t end, int direction, const double *x) {
    /* Addresses that move in one direction also train the hardware's prefetcher. */
    int64_t remaining = end - k;
    for (k = direction < 0 ? end - 8 : k; remaining > 0; remaining -= 8, k += 8 * direction) {
        __builtin_prefetch(weights + k + direction * CF_ENTRIES_AHEAD);
        __builtin_prefetch(columns + k + direction * CF_ENTRIES_AHEAD);
        for (int j = 0; x && j < 8; j++)
            __builtin_prefetch(x + columns[k + direction * CF_VALUES_AHEAD + j]);
    }
}

/* Whether sampled entries index a vector non-locally, and the vector exceeds the L2 cache. */
bool cf_is_scattered(const int32_t *columns, int64_t entries, int32_t states);

/* For each state, the allowed rows of other states that can lead to it. */
typedef struct {
    int64_t *ptr;
    int32_t *rows, *row_to_state, *queue, *exits; /* exits: rows that can leave each state */
} cf_predecessors;

/* `allowed` is NULL for every row. Returns false if allocation fails; `in` must be freed either
 * way. */
bool cf_predecessors_init(cf_predecessors *in, const cf_dynamics *model, const uint8_t *allowed);
void cf_predecessors_free(cf_predecessors *in);

#ifdef __x86_64__
#define CF_VECTOR_TARGET __attribute__((target("avx2")))
#define CF_AVX512_TARGET __attribute__((target("avx512f")))
#else
#define CF_VECTOR_TARGET
#define CF_AVX512_TARGET
#endif

/* Defines a task twice from one body, with and without SIMD instructions. CF_SELECT_TASK
 * dispatches. */
#define CF_TASK(name)                                                                              \
    CF_INLINE void name(void *argument, int block, int blocks);                                    \
    static void name##_baseline(void *a, int b, int n) { name(a, b, n); }                          \
    CF_VECTOR_TARGET static void name##_simd(void *a, int b, int n) { name(a, b, n); }             \
    CF_INLINE void name(void *argument, int block, int blocks)
#define CF_SELECT_TASK(pool, name) (cf_uses_simd(pool) ? name##_simd : name##_baseline)

/* The same with a third version for AVX-512, which only loops over contiguous memory can use. */
#define CF_WIDE_TASK(name)                                                                         \
    CF_INLINE void name(void *argument, int block, int blocks);                                    \
    CF_AVX512_TARGET static void name##_avx512(void *a, int b, int n) { name(a, b, n); }           \
    CF_TASK(name)
#define CF_SELECT_WIDE_TASK(pool, name)                                                            \
    (cf_uses_avx512(pool) ? name##_avx512 : CF_SELECT_TASK(pool, name))

#endif
