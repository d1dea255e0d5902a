/* Nested dissection with breadth-first levels as separators (George and Liu, 1978). */
#include "multifrontal.h"

#define MAX_LEAF_SIZE 12
/* Only a nearly complete graph, which has no useful separator, gets this deep. */
#define MAX_DEPTH 64

/* Values of `level` for a state outside the current part, and for one that is not yet visited. */
enum { OUTSIDE = -2, UNVISITED = -1 };

typedef struct {
    const cf_subsystem *subsystem;
    cf_factors *factors;
    int32_t *level; /* by position */
    int32_t *queue;
    int32_t front_capacity;
    cf_status status;
} dissection;

/* Sorts `part` by the distance from its last state. Each further connected component starts at its
 * own last state, after an empty level. */
static void sort_by_level(dissection *d, int32_t *part, int32_t size) {
    int32_t *level = d->level, *queue = d->queue, end = 0, root = size;
    for (int32_t i = 0; i < size; i++) level[part[i]] = UNVISITED;
    for (int32_t i = 0; i < size; i++) {
        if (i == end) {
            while (level[part[--root]] != UNVISITED) continue;
            level[queue[end++] = part[root]] = i ? level[queue[i - 1]] + 2 : 0;
        }
        const int32_t next_level = level[queue[i]] + 1;
        FOR_EACH_NEIGHBOUR(d->subsystem, queue[i], j) {
            if (level[j] == UNVISITED) level[queue[end++] = j] = next_level;
        }
    }
    memcpy(part, queue, (size_t)size * sizeof *part);
}

typedef struct {
    int32_t begin, end;
} range;

/* The level of a sorted part that gives the sparsest cut, among those that leave at most three
 * quarters on either side. It is empty between two connected components. */
static range choose_separator(const int32_t *level, const int32_t *part, int32_t size) {
    range best = {0, size};
    double best_ratio = INFINITY;
    for (int32_t begin = 0, end = 0; end < size; begin = end) {
        while (end < size && level[part[end]] == level[part[begin]]) end++;
        if (end == size) break;
        if (level[part[end]] > level[part[begin]] + 1) begin = end;
        if (!begin) continue;
        const double ratio = (end - begin + 1.0) / ((double)begin * (size - end));
        const bool is_balanced = size - end <= size - size / 4 && begin <= size - size / 4;
        if (is_balanced ? ratio < best_ratio : isinf(best_ratio)) best = (range){begin, end};
        if (is_balanced && ratio < best_ratio) best_ratio = ratio;
    }
    return best;
}

/* Moves the separator's states with no neighbour on its far side to the near side. */
static range trim_separator(const dissection *d, int32_t *part, range separator) {
    for (int32_t i = separator.begin; i < separator.end; i++) {
        const int32_t position = part[i];
        bool is_needed = false;
        FOR_EACH_NEIGHBOUR(d->subsystem, position, j) is_needed |= d->level[j] > d->level[position];
        if (is_needed) continue;
        part[i] = part[separator.begin];
        part[separator.begin++] = position;
    }
    return separator;
}

/* Appends a node with these states, as the parent of the subtrees from `first_descendant` on. */
static void add_node(dissection *d, const int32_t *members, int32_t count,
                     int32_t first_descendant) {
    cf_factors *factors = d->factors;
    if (factors->front_count == d->front_capacity) {
        cf_front *fronts =
            realloc(factors->fronts, (2 * (size_t)d->front_capacity + 1) * sizeof *fronts);
        if (!fronts) {
            d->status = CF_NO_MEMORY;
            return;
        }
        factors->fronts = fronts;
        d->front_capacity = 2 * d->front_capacity + 1;
    }
    const int32_t node = factors->front_count++;
    factors->fronts[node] = (cf_front){.parent = -1, .first_descendant = first_descendant};
    FOR_EACH_CHILD(factors->fronts, node, child) factors->fronts[child].parent = node;
    for (int32_t i = 0; i < count; i++)
        factors->node[d->subsystem->chain->order[members[i]]] = node;
}

static void dissect_part(dissection *d, int32_t *part, int32_t size, int depth) {
    if (d->status == CF_OK && cf_check_interrupt(d->subsystem->pool)) d->status = CF_INTERRUPTED;
    if (!size || d->status != CF_OK) return;
    const int32_t first_descendant = d->factors->front_count;
    range separator = {0, size};
    if (size > MAX_LEAF_SIZE && depth < MAX_DEPTH) {
        /* The first search ends at a peripheral state, from which the levels are many and small. */
        sort_by_level(d, part, size);
        sort_by_level(d, part, size);
        separator = choose_separator(d->level, part, size);
        if (separator.end < size) separator = trim_separator(d, part, separator);
        for (int32_t i = 0; i < size; i++) d->level[part[i]] = OUTSIDE;
        const int64_t *ptr = d->subsystem->chain->out.ptr;
        cf_count_work(d->subsystem->pool, (ptr[part[0] + 1] - ptr[part[0]]) * size * 4);
    }
    dissect_part(d, part, separator.begin, depth + 1);
    dissect_part(d, part + separator.end, size - separator.end, depth + 1);
    if (d->status == CF_OK)
        add_node(d, part + separator.begin, separator.end - separator.begin, first_descendant);
}

static int64_t count_neighbours(const cf_chain *chain, int32_t first, int32_t last) {
    return chain->out.ptr[last] - chain->out.ptr[first] + chain->in.ptr[last] -
           chain->in.ptr[first];
}

cf_status cf_dissect(const cf_subsystem *subsystem, cf_factors *factors) {
    const cf_chain *chain = subsystem->chain;
    const int32_t first = subsystem->first, last = subsystem->last, size = last - first;
    int32_t *part = (int32_t *)chain->vectors[RESIDUAL], count = 0;
    dissection d = {subsystem, factors, (int32_t *)chain->vectors[DIRECTION],
                    (int32_t *)chain->vectors[DIRECTION_IMAGE]};
    /* A hub, such as the state after a replacement, would put most states in one level. */
    const double hub_degree = sqrt(size) + 4 * (double)count_neighbours(chain, first, last) / size;
    for (int32_t i = first; i < last; i++) {
        d.level[i] = OUTSIDE;
        if ((double)count_neighbours(chain, i, i + 1) <= hub_degree) part[count++] = i;
    }
    factors->front_count = factors->dissected_size = 0;
    memset(factors->node, -1, (size_t)chain->states * sizeof *factors->node);
    dissect_part(&d, part, count, 0);
    if (d.status == CF_OK) add_node(&d, NULL, 0, 0);
    if (d.status != CF_OK) return d.status;
    for (int32_t s = 0; s < chain->states; s++)
        if (factors->node[s] < 0) factors->node[s] = factors->front_count - 1;
    factors->dissected_size = size;
    return CF_OK;
}
