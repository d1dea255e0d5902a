/* Turns a policy into an ordered linear system. */
#include "chain.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#define LARGE_MODEL_ENTRIES 500000

cf_chain *cf_chain_new(void) { return calloc(1, sizeof(cf_chain)); }

static void release_buffers(cf_chain *chain) {
    free(chain->memory);
    free(chain->out.values);
    free(chain->in.values);
    cf_factors_free(chain->factors);
    *chain = (cf_chain){0};
}

void cf_chain_free(cf_chain *chain) {
    release_buffers(chain);
    free(chain);
}

static void *take_from_arena(char **next, size_t bytes) {
    void *array = *next;
    *next += bytes;
#ifdef __SANITIZE_ADDRESS__
    __asan_poison_memory_region(*next - 8, 8); /* padding, to detect overruns */
#endif
    return array;
}

static bool resize_buffers(cf_chain *chain, int32_t states) {
    /* An odd number of cache lines apart, so that the vectors do not share cache sets. */
    const size_t length = ((size_t)states + 2 + 15) / 16 * 16 + 8,
                 vector_bytes = length * sizeof(double);
    release_buffers(chain);
    char *next = chain->memory = cf_allocate((VECTOR_COUNT + 8) * vector_bytes);
    if (!next) return false;
    chain->order = take_from_arena(&next, vector_bytes / 2);
    chain->position = take_from_arena(&next, vector_bytes / 2);
    chain->out.ptr = take_from_arena(&next, vector_bytes);
    chain->exit_probability = take_from_arena(&next, vector_bytes);
    chain->diagonal = take_from_arena(&next, vector_bytes);
    chain->inverse = take_from_arena(&next, vector_bytes);
    chain->stored_row = take_from_arena(&next, vector_bytes / 2);
    chain->stops = take_from_arena(&next, vector_bytes / 4);
    chain->is_cycle_root = take_from_arena(&next, vector_bytes / 4);
    chain->vectors[X] = take_from_arena(&next, vector_bytes);
    chain->vectors[RHS] = take_from_arena(&next, vector_bytes);
    /* The rest lie in one piece, which the SCC search uses as its workspace. */
    _Static_assert((VECTOR_COUNT - RESIDUAL) * sizeof(double) >= CF_SCC_WORKSPACE_BYTES,
                   "workspace too small");
    double *rest = take_from_arena(&next, (VECTOR_COUNT - RESIDUAL) * vector_bytes);
    for (int i = RESIDUAL; i < VECTOR_COUNT; i++, rest += length) chain->vectors[i] = rest;
    chain->in.ptr = take_from_arena(&next, vector_bytes);
    chain->label = take_from_arena(&next, vector_bytes / 2);
    chain->starts = take_from_arena(&next, vector_bytes / 2);
    chain->states = states;
    return true;
}

static void set_natural_order(cf_chain *chain) {
    for (int32_t s = 0; !chain->natural && s < chain->states; s++)
        chain->order[s] = chain->position[s] = s;
    chain->natural = true;
    chain->size = chain->states;
    chain->lumpable = false;
}

/* The SCC search accesses memory at random, so on a large model it is faster on the chain's own
 * rows. They are compact and, once ordered, local for any numbering of the model. */
static bool reorder_from_copy(cf_chain *chain, cf_thread_pool *pool, const double *roots,
                              bool find_components) {
    const size_t states = (size_t)chain->states;
    int32_t *old_order = memcpy(chain->vectors[RHS], chain->order, states * sizeof *old_order);
    const uint8_t *stopped = memcpy(old_order + states, chain->stops, states);
    for (size_t i = 0; roots && i < states; i++) chain->vectors[X][i] = roots[old_order[i]];
    const cf_matrix copy = chain->out;
    chain->out = chain->in;
    chain->in = copy;
    const cf_dynamics compact = {chain->states, NULL, copy.ptr, true, copy.columns, copy.values};
    const cf_chain_input p = {chain, &compact, &(cf_sparse_policy){0}, stopped, .is_copy = true};
    cf_order_states(p, pool, roots ? chain->vectors[X] : NULL, find_components);
    if (!cf_fill_rows(p, pool)) return false;
    memset(chain->position, -1, states * sizeof *chain->position);
    for (int32_t i = 0; i < chain->size; i++)
        chain->position[chain->order[i] = old_order[chain->order[i]]] = i;
    return true;
}

/* Whether a search of the model's own rows would miss the cache: because it is large and most rows
 * are skipped, or because its numbering is not local. */
static bool is_copy_faster(const cf_dynamics *model) {
    const int64_t entries = cf_state_offset(model, model->states);
    const bool skips_rows = model->state_ptr[model->states] > 2 * (int64_t)model->states;
    return (skips_rows && entries > LARGE_MODEL_ENTRIES) ||
           cf_is_scattered(model->successors, entries, model->states);
}

static bool build_system(cf_chain_input p, cf_thread_pool *pool, const double *roots,
                         cf_chain_order order) {
    cf_chain *chain = p.chain;
    const bool reuses_order = order == CF_CACHED_ORDER && chain->discount < 1 && !chain->natural;
    if (order == CF_NATURAL_ORDER || (reuses_order && chain->lumpable)) {
        p.incremental &= order != CF_NATURAL_ORDER || chain->natural;
        if (order == CF_NATURAL_ORDER) set_natural_order(chain);
        chain->components = 1;
        chain->largest = chain->starts[1] = chain->size;
        return cf_fill_rows(p, pool);
    }
    const bool find_components =
        roots || chain->discount == 1 || !chain->lumpable || !chain->searches_to_skip;
    if (!is_copy_faster(p.model) || (roots && chain->size <= chain->states / 4)) {
        p.incremental = false;
        cf_order_states(p, pool, roots, find_components);
        return cf_fill_rows(p, pool);
    }
    if (!p.incremental) set_natural_order(chain);
    if (!cf_fill_rows(p, pool)) return false;
    if (reuses_order && p.incremental && cf_merge_components(chain)) return true;
    return reorder_from_copy(chain, pool, roots, find_components);
}

static bool holds_policy(const cf_chain *chain, const cf_sparse_policy *choices) {
    const size_t bytes = (size_t)chain->states * sizeof *choices->rows;
    return !chain->natural && !choices->ptr && !choices->probabilities && choices->rows &&
           !memcmp(chain->stored_row, choices->rows, bytes);
}

cf_status cf_chain_set_policy(cf_chain *chain, cf_thread_pool *pool, const cf_dynamics *model,
                              bool same_model, const cf_sparse_policy *choices, double discount,
                              const uint8_t *stopped, const double *roots, cf_chain_order order) {
    if (chain->states != model->states && !resize_buffers(chain, model->states))
        return CF_NO_MEMORY;
    const bool incremental =
        same_model && chain->discount == discount && chain->size == chain->states;
    chain->force_direct = false;
    if (incremental && order == CF_CACHED_ORDER && !stopped && !roots &&
        holds_policy(chain, choices))
        return CF_OK; /* with its transpose and its factors */
    chain->discount = discount;
    chain->in_last = chain->iterated_last = -1;
    cf_factors_invalidate(chain->factors);
    if (build_system((cf_chain_input){chain, model, choices, stopped, .incremental = incremental},
                     pool, roots, order))
        return CF_OK;
    release_buffers(chain);
    return CF_NO_MEMORY;
}

bool cf_is_closed(const cf_chain *chain, int32_t component) {
    const int32_t first = chain->starts[component], last = chain->starts[component + 1];
    bool closed = !chain->stops[first];
    for (int64_t k = chain->out.ptr[first]; closed && k < chain->out.ptr[last]; k++)
        closed = chain->out.columns[k] >= first;
    return closed;
}

int32_t cf_chain_find_recurrent_classes(const cf_chain *chain, int32_t *label) {
    int32_t count = 0;
    for (int32_t s = 0; s < chain->states; s++) label[s] = chain->position[s] < 0 ? -2 : -1;
    for (int32_t c = 0; c < chain->components; c++) {
        if (!cf_is_closed(chain, c)) continue;
        for (int32_t i = chain->starts[c]; i < chain->starts[c + 1]; i++)
            label[chain->order[i]] = count;
        count++;
    }
    return count;
}

void cf_chain_find_reached(const cf_chain *chain, const double *roots, uint8_t *reached) {
    int32_t *queue = (int32_t *)chain->vectors[DIRECTION], end = 0;
    uint8_t *visited = memset(chain->vectors[RESIDUAL], 0, (size_t)chain->size);
    const cf_matrix out = chain->out;
    for (int32_t s = 0; s < chain->states; s++)
        if (roots[s] != 0 && chain->position[s] >= 0)
            visited[queue[end++] = chain->position[s]] = true;
    for (int32_t next = 0; next < end && end < chain->size; next++) {
        const int32_t i = queue[next];
        if (next + 8 < end) __builtin_prefetch(out.columns + out.ptr[queue[next + 8]]);
        for (int64_t k = out.ptr[i], last = out.ptr[i + 1]; k < last; k++) {
            const int32_t j = queue[end] = out.columns[k];
            end += !visited[j]; /* a branch here would often be mispredicted */
            visited[j] = true;
        }
    }
    for (int32_t s = 0; s < chain->states; s++)
        reached[s] = chain->position[s] >= 0 && visited[chain->position[s]];
}
