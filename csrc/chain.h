/* The data layout of a policy's linear system, shared by the files that build and solve it.
 *
 * States are renumbered to positions, with components in reverse topological order. The matrix is
 * D - A, where A holds the discounted transitions between different states, and
 * D[i] = exit_probability[i] + the sum of row i of A. Computing D by addition avoids cancellation
 * when a state is rarely left. */
#ifndef CMDPFAST_CHAIN_H
#define CMDPFAST_CHAIN_H

#include "internal.h"

typedef struct {
    int64_t *ptr, capacity;
    int32_t *columns;
    double *values; /* and the allocation that holds the other entries too */
    float *rounded; /* `values` in single precision */
} cf_matrix;

/* Iteration is limited by memory traffic, so a large system computes its corrections in single
 * precision, from residuals in double precision (iterative refinement). The unit of a correction is
 * the absolute tolerance, and its size is limited so that it neither overflows nor is affected by
 * the term that keeps rounded entries from being subnormal, and so slow. */
#define MAX_SINGLE_RESIDUAL 1e22
CF_INLINE float cf_round_entry(double value) { return (float)(value + 1e-30); }

/* Whether the entries and vectors far exceed the L2 cache in double precision. */
CF_INLINE bool cf_prefers_single(int64_t entries, int64_t states) {
    return entries + 8 * states > 200000;
}

/* The work of a pass in single precision, which takes 0.4 to 0.7 of the time. */
CF_INLINE int64_t cf_single_work(int64_t entries) { return 2 * entries / 3; }

/* Prefetches ahead of entry `k` of a matrix that is read in `direction` (1 or -1). */
#define CF_PREFETCH_ROW(columns, values, k, direction)                                             \
    (__builtin_prefetch((columns) + (k) + (direction) * CF_ENTRIES_AHEAD / 2),                     \
     __builtin_prefetch((values) + (k) + (direction) * CF_ENTRIES_AHEAD / 2))

/* Work vectors by position. They are undefined between solves, and scratch during a build. */
enum {
    X,
    RHS,
    RESIDUAL,
    DIRECTION,
    DIRECTION_IMAGE,
    RESIDUAL_IMAGE,
    STEP,
    WEIGHT,
    CONSTANT_IMAGE,
    VECTOR_COUNT
};

typedef struct cf_factors cf_factors;

/* After iteration has been slower than a factorisation at `discount`, the next `interval` systems
 * with at least that discount skip it. */
typedef struct {
    double discount;
    int interval, remaining;
} cf_backoff;

struct cf_chain {
    int32_t states, size, components, largest;
    void *memory; /* backs every per-state array */
    int32_t *order, *position, *label, *starts;
    int32_t *stored_row; /* by state: the model's row that the matrix holds */
    uint8_t *stops;      /* by position */
    double *exit_probability, *diagonal, *inverse, discount;
    cf_matrix out, in;         /* A, and the transpose of one component */
    int32_t in_first, in_last; /* the range of that component */
    uint8_t *is_cycle_root;    /* by position: one state of each likeliest-move cycle */
    bool lumpable, natural, force_direct;
    int searches_to_skip;
    enum { UNKNOWN, NARROW, WIDE } band_status; /* of the last slowly converging component */
    double *vectors[VECTOR_COUNT];
    cf_factors *factors;     /* of the last component that sparse elimination was considered for */
    double cost_ratio;       /* of that component, over that of a planar one */
    cf_backoff backoffs[2];  /* with and without a discount */
    int32_t iterated_last;   /* the end of the component that was last iterated on, */
    int64_t iterated_sweeps; /* and its sweeps under this policy */
    const cf_halo *halo;     /* only during a distributed solve, like the next two */
    double *inflow;          /* by position */
    bool host_failed;        /* whether a call to the host has failed */
};

/* The inputs from which a chain is built. */
typedef struct {
    cf_chain *chain;
    const cf_dynamics *model;
    const cf_sparse_policy *choices;
    const uint8_t *stopped;
    bool incremental; /* whether the matrix holds an earlier policy, whose rows may be reused */
    bool is_copy;     /* whether `model` is the chain's own, already discounted, matrix */
} cf_chain_input;

/* The first computes the positions, as one component unless `find_components`. The second writes
 * the rows, and returns false if allocation fails. */
void cf_order_states(cf_chain_input p, cf_thread_pool *pool, const double *roots,
                     bool find_components);
bool cf_fill_rows(cf_chain_input p, cf_thread_pool *pool);

/* Merges adjacent components until no transition leads to a later one. Returns false, and leaves
 * the components invalid, if one would grow much larger than the previous maximum. */
bool cf_merge_components(cf_chain *chain);

/* Whether the chain never leaves this component. */
bool cf_is_closed(const cf_chain *chain, int32_t component);

/* One component of one solve. */
typedef struct {
    cf_chain *chain;
    cf_thread_pool *pool;
    const cf_matrix *matrix;
    bool transposed;
    int32_t first, last;
    double atol, rtol;
    bool stationary;  /* a recurrent class, solved for its stationary distribution */
    bool may_abandon; /* whether iteration ends as soon as it is unlikely to finish in time */
} cf_subsystem;

/* Stores the transpose of the subsystem in `in`. The inflow from other components must be in its
 * right-hand side. Returns false if allocation fails. */
bool cf_transpose(const cf_subsystem *subsystem);

/* By position, the right-hand side plus the contribution of the solved components. Clears the
 * subsystem's part of X. */
void cf_gather_inflow(const cf_subsystem *subsystem, double *out);

/* Returns CF_INACCURATE if the solution has overflowed, and makes it finite. */
cf_status cf_clamp_overflow(const cf_subsystem *subsystem);

/* Components up to this size always use dense elimination. */
#define DENSE_THRESHOLD 40
cf_status cf_eliminate_dense(const cf_subsystem *subsystem);

/* Banded elimination for any size. If no bandwidth up to `max_bandwidth` is found, it leaves x
 * unchanged, sets the chain's `band_status` to WIDE, and returns CF_INACCURATE. */
cf_status cf_eliminate_band(const cf_subsystem *subsystem, int32_t max_bandwidth);

/* Sparse elimination for any size. The factors are reused until they are invalidated. If they would
 * be too large, it leaves x unchanged and returns CF_INACCURATE. */
cf_status cf_eliminate_sparse(const cf_subsystem *subsystem);

/* Sets `cost` to the time of that factorisation in entries of a sweep, or to infinity. */
cf_status cf_analyse_sparse(const cf_subsystem *subsystem, double *cost);

bool cf_is_factorised(const cf_subsystem *subsystem);

/* `factors` may be NULL. */
int32_t cf_count_factorised(const cf_factors *factors);
void cf_factors_invalidate(cf_factors *factors);
void cf_factors_free(cf_factors *factors);

/* Estimates the bandwidth by a short breadth-first search, which stops above `max_bandwidth`. */
int32_t cf_estimate_bandwidth(const cf_subsystem *subsystem, int32_t max_bandwidth);

/* Ranks a transposed subsystem's states in Cuthill-McKee fashion, and returns the bandwidth. */
int32_t cf_reduce_bandwidth(const cf_subsystem *subsystem, int32_t *rank);

/* A few states around a cycle of likeliest moves, on which sweeps converge slowly. */
#define MAX_METASTABLE_SIZE 16
typedef struct {
    int32_t size, members[MAX_METASTABLE_SIZE];
    double table[MAX_METASTABLE_SIZE * (MAX_METASTABLE_SIZE + 1)];
} cf_metastable_set;

void cf_metastable_set_build(const cf_subsystem *subsystem, int32_t seed, cf_metastable_set *set);

/* Runs up to `sweeps` Gauss-Seidel sweeps, accelerated by BiCGStab. It never makes x worse. */
cf_status cf_solve_bicgstab(const cf_subsystem *subsystem, int64_t sweeps);

/* The same with corrections in single precision. It subtracts the sweeps that it runs, and returns
 * CF_INACCURATE as soon as they stop reducing the residual. */
cf_status cf_solve_bicgstab_single(const cf_subsystem *subsystem, int64_t *sweeps);

/* By position, the other ranks' contribution to each equation, given the local part of `x`. */
const double *cf_halo_exchange_inflow(const cf_subsystem *subsystem, const double *x);

/* Reduces two sums and a maximum over all ranks. */
void cf_halo_reduce(cf_chain *chain, double sums[3]);

#endif
