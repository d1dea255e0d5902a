/* The structure of the fronts, and the stages of a sparse solve. */
#include "multifrontal.h"

/* A tree is rebuilt once changes of the graph have raised its cost by this factor. */
#define MAX_COST_GROWTH 1.5
/* Above this cost per state, a new tree takes little time by comparison, and may be far better. */
#define MAX_REUSED_COST 5000.0
/* A tree also serves a component that is smaller by this factor, such as a recurrent class. */
#define MAX_SIZE_RATIO 8
/* The time of a front's parts, in entries of a sweep. */
#define COST_PER_FRONT 200
#define COST_PER_ENTRY 0.7
#define COST_PER_PRODUCT 0.1
/* The memory limit: this many factor entries, and this many more for each state. */
#define MAX_ENTRIES 2e8
#define MAX_ENTRIES_PER_STATE 100

void cf_factors_free(cf_factors *factors) {
    if (!factors) return;
    free(factors->fronts);
    free(factors->node);
    free(factors->indices);
    free(factors->values);
    free(factors);
}

int32_t cf_count_factorised(const cf_factors *factors) {
    return factors && factors->stage == FACTORISED ? factors->last - factors->first : 0;
}

void cf_factors_invalidate(cf_factors *factors) {
    if (factors) factors->stage = STALE;
}

static bool has_reached_stage(const cf_subsystem *subsystem, unsigned stage) {
    const cf_factors *factors = subsystem->chain->factors;
    return factors && factors->stage >= stage && factors->first == subsystem->first &&
           factors->last == subsystem->last;
}

bool cf_is_factorised(const cf_subsystem *subsystem) {
    return has_reached_stage(subsystem, FACTORISED);
}

/* Writes each position's node. One end of a transition between two subtrees moves up to their
 * common ancestor, which keeps the tree valid for all of that state's other transitions. */
static void repair_tree(const cf_subsystem *subsystem, cf_factors *factors, int32_t *node) {
    const cf_chain *chain = subsystem->chain;
    const cf_front *fronts = factors->fronts;
    for (int32_t i = subsystem->first; i < subsystem->last; i++)
        node[i] = factors->node[chain->order[i]];
    for (int32_t i = subsystem->first; i < subsystem->last; i++)
        for (int64_t k = chain->out.ptr[i]; k < chain->out.ptr[i + 1]; k++) {
            const int32_t j = chain->out.columns[k];
            if (j < subsystem->first) continue;
            const int32_t later = node[j] > node[i] ? j : i, earlier_node = node[i + (j - later)];
            while (fronts[node[later]].first_descendant > earlier_node)
                factors->node[chain->order[later]] = node[later] = fronts[node[later]].parent;
        }
}

/* Counts each front's pivots, and writes the positions to `members` in the order of their nodes. */
static void sort_by_node(const cf_subsystem *subsystem, cf_factors *factors, const int32_t *node,
                         int32_t *members) {
    cf_front *fronts = factors->fronts;
    for (int32_t f = 0; f < factors->front_count; f++) fronts[f].pivots = 0;
    for (int32_t i = subsystem->first; i < subsystem->last; i++) fronts[node[i]].pivots++;
    for (int32_t f = 0, offset = 0; f < factors->front_count; offset += fronts[f++].pivots)
        fronts[f].index_offset = offset;
    for (int32_t i = subsystem->first; i < subsystem->last; i++)
        members[fronts[node[i]].index_offset++] = i;
}

static bool reserve_indices(cf_factors *factors, int64_t count) {
    if (count <= factors->index_capacity) return true;
    int32_t *indices = realloc(factors->indices, 2 * (size_t)count * sizeof *indices);
    if (!indices) return false;
    factors->indices = indices;
    factors->index_capacity = 2 * count;
    return true;
}

/* Appends the boundary to the pivots in `indices`, and returns the size of front `f`. `last_front`
 * holds the last front that listed each position. */
static int32_t find_boundary(const cf_subsystem *subsystem, const cf_factors *factors, int32_t f,
                             const int32_t *node, int32_t *last_front, int32_t *indices) {
    const cf_front *fronts = factors->fronts;
    int32_t size = fronts[f].pivots;
    FOR_EACH_CHILD(fronts, f, child) {
        for (int32_t k = fronts[child].pivots; k < fronts[child].size; k++) {
            const int32_t j = factors->indices[fronts[child].index_offset + k];
            if (node[j] > f && last_front[j] != f) last_front[indices[size++] = j] = f;
        }
    }
    for (int32_t k = 0; k < fronts[f].pivots; k++) {
        FOR_EACH_NEIGHBOUR(subsystem, indices[k], j) {
            if (node[j] > f && last_front[j] != f) last_front[indices[size++] = j] = f;
        }
    }
    return size;
}

static double estimate_front_cost(const cf_front *front) {
    const double size = front->size, boundary = front->size - front->pivots;
    const double products = (size * size * size - boundary * boundary * boundary) / 3;
    return COST_PER_FRONT + COST_PER_ENTRY * size * size + COST_PER_PRODUCT * products;
}

/* Lists each front's states, and sets the cost; to infinity if the factors would be too large. */
static cf_status analyse_fronts(const cf_subsystem *subsystem, cf_factors *factors) {
    double *const *v = subsystem->chain->vectors;
    const int32_t size = subsystem->last - subsystem->first;
    int32_t *node = (int32_t *)v[DIRECTION], *last_front = (int32_t *)v[DIRECTION_IMAGE],
            *members = (int32_t *)v[RESIDUAL];
    repair_tree(subsystem, factors, node);
    sort_by_node(subsystem, factors, node, members);
    memset(last_front + subsystem->first, -1, (size_t)size * sizeof *last_front);
    int64_t index_count = factors->value_count = 0;
    factors->cost = INFINITY;
    for (int32_t f = 0; f < factors->front_count; f++) {
        cf_front *front = factors->fronts + f;
        if (!reserve_indices(factors, index_count + size)) return CF_NO_MEMORY;
        int32_t *indices = factors->indices + index_count;
        memcpy(indices, members, (size_t)front->pivots * sizeof *members);
        members += front->pivots;
        front->size = find_boundary(subsystem, factors, f, node, last_front, indices);
        front->index_offset = index_count;
        front->factor_offset = factors->value_count;
        front->subtree_cost = estimate_front_cost(front);
        FOR_EACH_CHILD(factors->fronts, f, child) {
            front->subtree_cost += factors->fronts[child].subtree_cost;
        }
        index_count += front->size;
        factors->value_count += front->pivots * (2 * (int64_t)front->size - front->pivots);
        const double entries = (double)factors->value_count + (double)front->size * front->size;
        if (entries > MAX_ENTRIES + (double)MAX_ENTRIES_PER_STATE * size) return CF_OK;
    }
    factors->cost = factors->fronts[factors->front_count - 1].subtree_cost;
    cf_count_work(subsystem->pool, 4 * index_count);
    return CF_OK;
}

static cf_factors *create_factors(int32_t states) {
    cf_factors *factors = calloc(1, sizeof *factors);
    if (factors && (factors->node = malloc((size_t)states * sizeof *factors->node))) return factors;
    free(factors);
    return NULL;
}

cf_status cf_analyse_sparse(const cf_subsystem *subsystem, double *cost) {
    cf_chain *chain = subsystem->chain;
    if (!chain->factors && !(chain->factors = create_factors(chain->states))) return CF_NO_MEMORY;
    cf_factors *factors = chain->factors;
    if (!cf_transpose(subsystem)) return CF_NO_MEMORY;
    if (!has_reached_stage(subsystem, ANALYSED)) {
        const int32_t size = subsystem->last - subsystem->first, old_size = factors->dissected_size;
        const bool is_similar = size > old_size / MAX_SIZE_RATIO && size / 2 < old_size;
        factors->stage = STALE;
        cf_status status = is_similar ? analyse_fronts(subsystem, factors) : CF_OK;
        const double max_cost =
            fmin(MAX_COST_GROWTH * factors->dissected_cost, MAX_REUSED_COST * size);
        if (!is_similar || factors->cost > max_cost) {
            if (status == CF_OK) status = cf_dissect(subsystem, factors);
            if (status == CF_OK) status = analyse_fronts(subsystem, factors);
            factors->dissected_cost = factors->cost;
        }
        if (status != CF_OK) return status;
        factors->stage = ANALYSED;
        factors->first = subsystem->first;
        factors->last = subsystem->last;
    }
    *cost = factors->cost;
    return CF_OK;
}

cf_status cf_eliminate_sparse(const cf_subsystem *subsystem) {
    cf_chain *chain = subsystem->chain;
    if (!cf_is_factorised(subsystem)) {
        double cost;
        cf_status status = cf_analyse_sparse(subsystem, &cost);
        if (status == CF_OK)
            status = isinf(cost) ? CF_INACCURATE : cf_factorise_fronts(subsystem, chain->factors);
        if (status != CF_OK) return status;
        chain->factors->stage = FACTORISED;
    }
    cf_gather_inflow(subsystem, chain->vectors[STEP]);
    memcpy(chain->vectors[X] + subsystem->first, chain->vectors[STEP] + subsystem->first,
           (size_t)(subsystem->last - subsystem->first) * sizeof(double));
    const cf_status status = cf_substitute_fronts(subsystem, chain->factors);
    return status == CF_OK ? cf_clamp_overflow(subsystem) : status;
}
