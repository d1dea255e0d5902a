/* Sparse GTH elimination of one component, by the multifrontal method (Duff and Reid, 1983).
 *
 * Nested dissection arranges the states in a binary tree, so that a transition joins two states
 * only if the node of one is an ancestor of the other's, or the same. A node's front is the dense
 * matrix over its own states (the pivots) and the later states that they reach (the boundary). */
#ifndef CMDPFAST_MULTIFRONTAL_H
#define CMDPFAST_MULTIFRONTAL_H

#include "chain.h"

/* Nodes are numbered in postorder: a node's last child precedes it, and the root is last. */
typedef struct {
    int32_t parent, first_descendant;
    int32_t pivots, size;
    int64_t index_offset, factor_offset;
    double subtree_cost;
    double *table; /* the front, from its elimination until its parent has added it */
} cf_front;

struct cf_factors {
    /* The tree outlives a policy, since the next one mostly has the same graph. */
    cf_front *fronts;
    int32_t front_count;
    int32_t *node; /* by state; the root for a state outside the dissected component */
    int32_t dissected_size;
    double dissected_cost;

    int32_t *indices; /* each front's positions: its pivots, then its boundary */
    double *values;   /* each front's pivot rows, then the pivot columns of its other rows */
    int64_t index_capacity, value_capacity, value_count;
    double cost; /* of the factorisation, in entries of a sweep */
    int32_t first, last;
    enum { STALE, ANALYSED, FACTORISED } stage; /* for the component from `first` to `last` */
};

#define FOR_EACH_CHILD(fronts, parent, child)                                                      \
    for (int32_t child = (parent) - 1; child >= (fronts)[parent].first_descendant;                 \
         child = (fronts)[child].first_descendant - 1)

/* Visits the states of a transposed subsystem that have a transition to or from `position`. */
#define FOR_EACH_NEIGHBOUR(subsystem, position, neighbour)                                         \
    for (const cf_matrix *side_ = &(subsystem)->chain->out; side_;                                 \
         side_ = side_ == &(subsystem)->chain->out ? &(subsystem)->chain->in : NULL)               \
        for (const int32_t *next_ = side_->columns + side_->ptr[position],                         \
                           *end_ = side_->columns + side_->ptr[(position) + 1];                    \
             next_ < end_; next_++)                                                                \
            for (int32_t neighbour = *next_; neighbour >= (subsystem)->first; neighbour = -1)

/* Builds the tree for a transposed subsystem. */
cf_status cf_dissect(const cf_subsystem *subsystem, cf_factors *factors);

/* Eliminates every front of an analysed subsystem. */
cf_status cf_factorise_fronts(const cf_subsystem *subsystem, cf_factors *factors);

/* Overwrites the right-hand side in X with the solution. */
cf_status cf_substitute_fronts(const cf_subsystem *subsystem, const cf_factors *factors);

#endif
