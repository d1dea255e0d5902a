/* Orders a chain's states: components in reverse topological order, each by its likeliest moves. */
#include "chain.h"

/* If an SCC search finds this fraction of the states in one component, the next few are skipped. */
#define GIANT_COMPONENT_FRACTION 0.8
#define SKIPPED_SEARCHES 4

/* The number of states visited to estimate a component's bandwidth. */
#define BANDWIDTH_SAMPLE_SIZE 256

/* The likeliest other state of the same component, or `state` itself. */
static int32_t find_likeliest_successor(const cf_chain_input *p, int32_t state) {
    const int32_t *label = p->chain->label;
    int32_t best = state;
    double maximum = 0;
    for (int32_t c = cf_first_choice(p->choices, state); c < cf_first_choice(p->choices, state + 1);
         c++) {
        int32_t row = cf_chosen_row(p->choices, c);
        for (int64_t k = cf_row_offset(p->model, row); k < cf_row_offset(p->model, row + 1); k++) {
            int32_t next = p->model->successors[k];
            double probability = cf_chosen_probability(p->choices, c) * p->model->probabilities[k];
            if (probability > maximum && next != state && label[next] == label[state]) {
                maximum = probability;
                best = next;
            }
        }
    }
    return best;
}

static int32_t *get_parents(const cf_chain *chain) { return (int32_t *)chain->vectors[WEIGHT]; }

static void find_parents_block(void *job, int block, int blocks) {
    const cf_chain_input *p = job;
    const int32_t states = p->chain->states,
                  last = (int32_t)cf_block_start(states, block + 1, blocks);
    const int32_t *label = p->chain->label, *starts = p->chain->starts + 1;
    for (int32_t s = (int32_t)cf_block_start(states, block, blocks); s < last; s++) {
        if (label[s] < 0) continue;
        const bool is_singleton = starts[label[s] + 1] - starts[label[s]] == 1;
        get_parents(p->chain)[s] = is_singleton ? s : find_likeliest_successor(p, s);
    }
}

/* Makes a root, with parent -1, of one state on each cycle of likeliest moves. */
static void cut_cycles(const cf_chain *chain, int32_t *parent) {
    int32_t *walk = memset(chain->position, -1, (size_t)chain->states * sizeof *walk);
    for (int32_t s = 0; s < chain->states; s++) {
        if (chain->label[s] < 0 || walk[s] >= 0) continue;
        int32_t node = s;
        while (walk[node] = s, walk[parent[node]] < 0) node = parent[node];
        if (walk[parent[node]] == s) parent[node] = -1;
    }
}

/* Lists each tree of likeliest moves breadth first. One sweep then carries values along a whole
 * path, adjacent states seldom depend on each other, and the states around a cycle stay together in
 * one thread's block. */
static void order_by_trees(cf_chain_input *p, cf_thread_pool *pool, int32_t *next_of_component) {
    cf_chain *chain = p->chain;
    int32_t *parent = get_parents(chain), *child = parent + chain->states,
            *sibling = chain->position;
    cf_run_parallel(pool, 4 * (int64_t)chain->size, CF_MAX_THREADS, find_parents_block, p);
    cut_cycles(chain, parent);
    memset(child, -1, (size_t)chain->states * sizeof *child);
    for (int32_t s = chain->states; s--;)
        if (chain->label[s] >= 0 && parent[s] >= 0) {
            sibling[s] = child[parent[s]];
            child[parent[s]] = s;
        }
    for (int32_t root = 0; root < chain->states; root++) {
        if (chain->label[root] < 0 || parent[root] >= 0) continue;
        int32_t *order = chain->order, i = next_of_component[chain->label[root]], end = i + 1;
        for (order[i] = root; i < end; i++) {
            chain->is_cycle_root[i] = order[i] == root && child[root] >= 0;
            for (int32_t s = child[order[i]]; s >= 0; s = sibling[s]) order[end++] = s;
        }
        next_of_component[chain->label[root]] = end;
    }
}

void cf_order_states(cf_chain_input p, cf_thread_pool *pool, const double *roots,
                     bool find_components) {
    cf_chain *chain = p.chain;
    if (!find_components) memset(chain->label, 0, (size_t)chain->states * sizeof *chain->label);
    int32_t count = find_components ? cf_run_tarjan(p.model, p.choices, p.stopped, roots,
                                                    chain->vectors[RESIDUAL], chain->label)
                                    : 1;
    int32_t *starts = memset(chain->starts, 0, ((size_t)count + 2) * sizeof *starts), largest = 0;
    for (int32_t s = 0; s < chain->states; s++)
        if (chain->label[s] >= 0) starts[chain->label[s] + (int64_t)2]++;
    for (int64_t c = 0; c < count; c++) {
        largest = starts[c + 2] > largest ? starts[c + 2] : largest;
        starts[c + 2] += starts[c + 1];
    }
    chain->size = starts[count + 1];
    if (largest > DENSE_THRESHOLD) order_by_trees(&p, pool, starts + 1);
    else
        for (int32_t s = 0; s < chain->states; s++)
            if (chain->label[s] >= 0) chain->order[starts[chain->label[s] + 1]++] = s;
    memset(chain->position, -1, (size_t)chain->states * sizeof *chain->position);
    for (int32_t i = 0; i < chain->size; i++) chain->position[chain->order[i]] = i;
    chain->components = count;
    chain->largest = largest;
    chain->natural = false;
    chain->lumpable =
        chain->size == chain->states && largest > DENSE_THRESHOLD && largest > chain->size / 2;
    if (find_components)
        chain->searches_to_skip =
            largest > GIANT_COMPONENT_FRACTION * chain->states ? SKIPPED_SEARCHES : 0;
    else chain->searches_to_skip--;
}

bool cf_merge_components(cf_chain *chain) {
    const int32_t *columns = chain->out.columns;
    const int64_t *ptr = chain->out.ptr;
    const int64_t maximum =
        chain->largest <= DENSE_THRESHOLD ? DENSE_THRESHOLD : 2 * (int64_t)chain->largest;
    int32_t *starts = chain->starts, count = 0, max_column = 0, largest = 0;
    int64_t k = 0;
    for (int32_t c = 0; c < chain->components; c++) {
        const int32_t last = starts[c + 1];
        for (; k < ptr[last]; k++) max_column = columns[k] > max_column ? columns[k] : max_column;
        if (max_column - starts[count] >= maximum) return false;
        if (max_column >= last) continue;
        largest = last - starts[count] > largest ? last - starts[count] : largest;
        starts[++count] = last;
    }
    chain->components = count;
    chain->largest = largest;
    return largest <= maximum;
}

/* Ranks the states by undirected breadth-first search from `start`, and returns the bandwidth. */
static int32_t rank_breadth_first(const cf_subsystem *subsystem, int32_t start, int32_t *rank,
                                  int32_t *queue) {
    const cf_matrix directions[] = {subsystem->chain->out, subsystem->chain->in};
    int32_t end = 1, band = 0;
    memset(rank, -1, (size_t)(subsystem->last - subsystem->first) * sizeof *rank);
    rank[queue[0] = start] = 0;
    for (int32_t i = 0, unvisited = 0; i < subsystem->last - subsystem->first; i++) {
        if (i == end) { /* a lumped or merged subsystem may be disconnected */
            while (rank[unvisited] >= 0) unvisited++;
            rank[queue[end++] = unvisited] = i;
        }
        for (const cf_matrix *direction = directions; direction < directions + 2; direction++) {
            const int64_t *ptr = direction->ptr + subsystem->first + queue[i];
            for (int64_t k = ptr[0]; k < ptr[1]; k++) {
                const int32_t j = direction->columns[k] - subsystem->first;
                if (j < 0) continue;
                if (rank[j] < 0) rank[queue[end] = j] = end, end++;
                band = rank[j] - i > band ? rank[j] - i : band;
            }
        }
    }
    return band;
}

int32_t cf_estimate_bandwidth(const cf_subsystem *subsystem, int32_t max_bandwidth) {
    const cf_matrix out = subsystem->chain->out;
    int32_t *queue = (int32_t *)subsystem->chain->vectors[DIRECTION], end = 1, band = 0;
    uint8_t *visited = memset(subsystem->chain->vectors[RESIDUAL], 0,
                              (size_t)(subsystem->last - subsystem->first));
    visited[queue[0] = (subsystem->last - subsystem->first) / 2] = true;
    for (int32_t i = 0; i < end && i < BANDWIDTH_SAMPLE_SIZE && band <= max_bandwidth; i++) {
        const int64_t *ptr = out.ptr + subsystem->first + queue[i];
        for (int64_t k = ptr[0]; k < ptr[1]; k++) {
            const int32_t j = out.columns[k] - subsystem->first;
            if (j >= 0 && !visited[j]) visited[queue[end++] = j] = true;
        }
        band = end - 1 - i > band ? end - 1 - i : band;
    }
    return band;
}

int32_t cf_reduce_bandwidth(const cf_subsystem *subsystem, int32_t *rank) {
    int32_t *queue = (int32_t *)subsystem->chain->vectors[DIRECTION];
    rank_breadth_first(subsystem, 0, rank, queue);
    return rank_breadth_first(subsystem, queue[subsystem->last - subsystem->first - 1], rank,
                              queue);
}
