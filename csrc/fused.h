/* Fused multiply-add, for files that hold no exact sums. It must be the first include.
 *
 * Fusing removes a rounding, so every error bound still holds. The last bits of a result depend on
 * the instruction set. */
#ifndef CMDPFAST_FUSED_H
#define CMDPFAST_FUSED_H

#ifdef __clang__
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("fp-contract=fast")
#endif

#include "internal.h"

#ifdef __x86_64__
#define CF_FUSED_TARGET __attribute__((target("avx2,fma")))
#define CF_HAS_FMA() __builtin_cpu_supports("fma")
#else
#define CF_FUSED_TARGET
#define CF_HAS_FMA() true
#endif

/* As CF_TASK and CF_SELECT_TASK. */
#define CF_FUSED_TASK(name)                                                                        \
    CF_INLINE void name(void *argument, int block, int blocks);                                    \
    static void name##_baseline(void *a, int b, int n) { name(a, b, n); }                          \
    CF_FUSED_TARGET static void name##_fused(void *a, int b, int n) { name(a, b, n); }             \
    CF_INLINE void name(void *argument, int block, int blocks)
#define CF_SELECT_FUSED_TASK(pool, name)                                                           \
    (cf_uses_simd(pool) && CF_HAS_FMA() ? name##_fused : name##_baseline)

CF_INLINE int64_t cf_min_index(int64_t a, int64_t b) { return a < b ? a : b; }
CF_INLINE int64_t cf_max_index(int64_t a, int64_t b) { return a > b ? a : b; }

/* The lanes of `a` and then `b` at these indices, which form a vector of `index_type`. */
#ifdef __clang__
#define CF_SHUFFLE(index_type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define CF_SHUFFLE(index_type, a, b, ...) __builtin_shuffle(a, b, (index_type){__VA_ARGS__})
#endif

#define CF_BROADCAST(x) ((x) - (cf_lanes){0})

/* Lane by lane, `a` if it compares so with `b`, and otherwise `b`. Compilers turn this loop into
 * one instruction, unlike a blend by a mask. These are macros, since passing a vector by value
 * would depend on the instruction set. */
#define CF_SELECT_LANES(a, comparison, b)                                                          \
    __extension__({                                                                                \
        union {                                                                                    \
            cf_lanes vector;                                                                       \
            double lanes[4];                                                                       \
        } x_ = {a}, y_ = {b};                                                                      \
        _Pragma("omp simd") for (int i = 0; i < 4; i++) x_.lanes[i] =                              \
            x_.lanes[i] comparison y_.lanes[i] ? x_.lanes[i] : y_.lanes[i];                        \
        x_.vector;                                                                                 \
    })
#define CF_MAX_LANES(a, b) CF_SELECT_LANES(a, >, b)
#define CF_MIN_LANES(a, b) CF_SELECT_LANES(a, <, b)

CF_INLINE void cf_replace_lanes(cf_lanes *values, const cf_lanes *others,
                                const cf_lane_bits *mask) {
    *values = (cf_lanes)(((cf_lane_bits)*others & *mask) | ((cf_lane_bits)*values & ~*mask));
}

#endif
