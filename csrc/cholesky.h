/* Sparse Cholesky factorisation L Lᵀ by the multifrontal method (Duff and Reid, 1983). */
#ifndef CMDPFAST_CHOLESKY_H
#define CMDPFAST_CHOLESKY_H

#include "cmdpfast.h"

/* An assembly tree in postorder. Front f eliminates the unknowns from starts[f] to starts[f + 1].
 * Its ascending `indices` are those pivots, and then the later unknowns that they couple. A factor
 * holds each front's rows of Lᵀ from offsets[f], as a dense (pivots, indices) matrix. */
typedef struct {
    int32_t front_count;
    const int32_t *first_descendants, *starts, *indices;
    const int64_t *index_ptr, *offsets;
} cf_assembly_tree;

/* Dissects the undirected graph with these adjacency lists, and writes each vertex's front. The two
 * arrays by front need 2 * size + 1 elements; the root's parent is -1. */
cf_status cf_dissect_graph(cf_thread_pool *pool, int32_t size, const int64_t *ptr,
                           const int32_t *neighbours, int32_t *fronts, int32_t *front_count,
                           int32_t *parents, int32_t *first_descendants);

/* Overwrites the upper triangle in `factor` with Lᵀ. A pivot that is not positive is replaced by
 * `dropped_pivot`. */
cf_status cf_compute_cholesky(cf_thread_pool *pool, const cf_assembly_tree *tree,
                              double dropped_pivot, double *factor);

/* Multiplies the (unknowns, width) matrix `x` by L⁻¹ in place. */
cf_status cf_solve_lower(cf_thread_pool *pool, const cf_assembly_tree *tree, const double *factor,
                         int64_t width, double *x);

/* Multiplies the vector `x` by L⁻ᵀ in place. */
cf_status cf_solve_upper(cf_thread_pool *pool, const cf_assembly_tree *tree, const double *factor,
                         double *x);

#endif
