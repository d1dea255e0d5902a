/* Graph algorithms on the support of the transitions. */
#include "internal.h"

typedef struct {
    int32_t state, number, choice, last_choice;
    int64_t entry, last_entry;
} search_frame;

/* A stack frame at a state's first entry. Consecutive rows are read as one range. */
CF_INLINE search_frame make_frame(const cf_dynamics *model, const cf_sparse_policy *choices,
                                  const uint8_t *stopped, int32_t state, int32_t number) {
    const int32_t first = cf_first_choice(choices, state),
                  last = cf_first_choice(choices, state + 1);
    if (first == last || (stopped && stopped[state]))
        return (search_frame){state, number, 0, 0, 0, 0};
    const int32_t row = cf_chosen_row(choices, first);
    const int32_t rows =
        cf_chosen_row(choices, last - 1) - row == last - 1 - first ? last - first : 1;
    return (search_frame){state,
                          number,
                          first + rows,
                          last,
                          cf_row_offset(model, row),
                          cf_row_offset(model, row + rows)};
}

/* Tarjan's SCC algorithm (1972), with one word per state (Pearce, 2016). `low` is 0 before a visit,
 * the lowest visit number reached while the component is open, and a high count once it is
 * closed. */
int32_t cf_run_tarjan(const cf_dynamics *input_model, const cf_sparse_policy *input_choices,
                      const uint8_t *stopped, const double *roots, void *workspace,
                      int32_t *label) {
    _Static_assert(sizeof(search_frame) + sizeof(int32_t) <= CF_SCC_WORKSPACE_BYTES,
                   "workspace too small");
    const cf_dynamics model = *input_model;
    const cf_sparse_policy choices = *input_choices;
    search_frame *path = workspace;
    int32_t *open = (int32_t *)(path + model.states);
    uint32_t *low = memset(label, 0, (size_t)model.states * sizeof *label);
    int32_t count = 0, open_count = 0, visit_count = 0;
    for (int32_t root = 0; root < model.states; root++) {
        if (roots ? roots[root] == 0 : choices.ptr && choices.ptr[root] == choices.ptr[root + 1])
            continue;
        if (low[root]) continue;
        search_frame top = make_frame(&model, &choices, stopped, root, ++visit_count);
        uint32_t lowest = low[root] = (uint32_t)visit_count;
        for (int32_t depth = 0;;) {
            if (top.entry < top.last_entry) {
                const int32_t next = model.successors[top.entry++];
                if (low[next]) {
                    lowest = low[next] < lowest ? low[next] : lowest;
                    continue;
                }
                low[top.state] = lowest;
                path[depth++] = top;
                top = make_frame(&model, &choices, stopped, next, ++visit_count);
                lowest = low[next] = (uint32_t)visit_count;
            } else if (top.choice < top.last_choice) {
                const int32_t row = cf_chosen_row(&choices, top.choice++);
                top.entry = cf_row_offset(&model, row);
                top.last_entry = cf_row_offset(&model, row + 1);
            } else {
                if (lowest == (uint32_t)top.number) {
                    const uint32_t closed = UINT32_MAX - (uint32_t)count++;
                    while (open_count && low[open[open_count - 1]] >= lowest)
                        low[open[--open_count]] = closed;
                    lowest = closed;
                } else {
                    open[open_count++] = top.state;
                }
                low[top.state] = lowest;
                if (!depth) break;
                top = path[--depth];
                lowest = low[top.state] < lowest ? low[top.state] : lowest;
            }
        }
    }
    for (int32_t s = 0; s < model.states; s++) label[s] = (int32_t)(UINT32_MAX - low[s]);
    return count;
}

int32_t cf_find_strong_components(const cf_dynamics *model, const cf_sparse_policy *choices,
                                  const double *roots, int32_t *label) {
    void *workspace = malloc((size_t)model->states * CF_SCC_WORKSPACE_BYTES);
    int32_t count = workspace ? cf_run_tarjan(model, choices, NULL, roots, workspace, label) : -1;
    free(workspace);
    return count;
}

void cf_predecessors_free(cf_predecessors *in) {
    free(in->ptr);
    free(in->rows);
    free(in->row_to_state);
    free(in->queue);
    free(in->exits);
}

bool cf_predecessors_init(cf_predecessors *in, const cf_dynamics *input_model,
                          const uint8_t *allowed) {
    const cf_dynamics model = *input_model;
    const size_t states = (size_t)model.states;
    *in = (cf_predecessors){calloc(states + 2, sizeof(int64_t)), NULL,
                            malloc((size_t)model.state_ptr[states] * sizeof(int32_t)),
                            malloc(states * sizeof(int32_t)), calloc(states, sizeof(int32_t))};
    if (!in->ptr || !in->row_to_state || !in->queue || !in->exits) return false;
    int64_t *const ptr = in->ptr;
    for (int32_t s = 0; s < model.states; s++) {
        int32_t exits = 0;
        for (int32_t row = model.state_ptr[s], stop = model.state_ptr[s + 1]; row < stop; row++) {
            if (allowed && !allowed[row]) continue;
            bool leaves = false;
            in->row_to_state[row] = s;
            for (int64_t k = cf_row_offset(&model, row), end = cf_row_offset(&model, row + 1);
                 k < end; k++) {
                ptr[model.successors[k] + (int64_t)2] += model.successors[k] != s;
                leaves |= model.successors[k] != s;
            }
            exits += leaves;
        }
        in->exits[s] = exits;
    }
    for (size_t s = 0; s < states; s++) ptr[s + 2] += ptr[s + 1];
    int32_t *const rows = in->rows = malloc((size_t)(ptr[states + 1] + 1) * sizeof(int32_t));
    if (!rows) return false;
    for (int32_t s = 0; s < model.states; s++)
        for (int32_t row = model.state_ptr[s], stop = in->exits[s] ? model.state_ptr[s + 1] : 0;
             row < stop; row++) {
            if (allowed && !allowed[row]) continue;
            for (int64_t k = cf_row_offset(&model, row), end = cf_row_offset(&model, row + 1);
                 k < end; k++)
                if (model.successors[k] != s) rows[ptr[model.successors[k] + 1]++] = row;
        }
    return true;
}

/* Removes the rows that lead to the `queued` states, and repeats from each state whose count in
 * `exits` falls to zero. */
static void remove_predecessors(cf_predecessors *in, int32_t queued, uint8_t *allowed) {
    while (queued) {
        int32_t state = in->queue[--queued];
        for (int64_t k = in->ptr[state]; k < in->ptr[state + 1]; k++) {
            int32_t row = in->rows[k];
            if (allowed[row] && !--in->exits[in->row_to_state[row]])
                in->queue[queued++] = in->row_to_state[row];
            allowed[row] = false;
        }
    }
}

cf_status cf_prune_dead_ends(const cf_dynamics *model, uint8_t *allowed) {
    cf_predecessors in;
    bool allocated = cf_predecessors_init(&in, model, allowed);
    int32_t queued = 0;
    for (int32_t s = 0; allocated && s < model->states; s++) {
        in.exits[s] = 0; /* here a self-loop counts too */
        for (int32_t row = model->state_ptr[s]; row < model->state_ptr[s + 1]; row++)
            in.exits[s] += allowed[row];
        if (!in.exits[s]) in.queue[queued++] = s;
    }
    remove_predecessors(&in, queued, allowed);
    cf_predecessors_free(&in);
    return allocated ? CF_OK : CF_NO_MEMORY;
}

/* Removes the rows that leave their component. Returns whether a component may have split. */
static bool remove_crossing_rows(const cf_dynamics *input_model, const int32_t *label,
                                 uint8_t *allowed) {
    const cf_dynamics model = *input_model;
    bool split = false;
    for (int32_t s = 0; s < model.states; s++) {
        const int32_t state_label = label[s], first = model.state_ptr[s],
                      stop = model.state_ptr[s + 1];
        int32_t has_crossing = 0; /* most states of a large component have no row that leaves it */
        for (int64_t k = cf_row_offset(&model, first), end = cf_row_offset(&model, stop);
             state_label >= 0 && !has_crossing && k < end; k++)
            has_crossing = label[model.successors[k]] ^ state_label;
        for (int32_t row = first; has_crossing && row < stop; row++) {
            if (!allowed[row]) continue;
            bool crosses = false, links = false;
            for (int64_t k = cf_row_offset(&model, row), end = cf_row_offset(&model, row + 1);
                 k < end; k++) {
                const int32_t next = model.successors[k];
                crosses |= label[next] != state_label;
                links |= (label[next] == state_label) & (next != s);
            }
            allowed[row] = !crosses;
            split |= crosses & links;
        }
    }
    return split;
}

/* A state that cannot be left shares no end component with another, so rows into it are removed at
 * once. Without this step a birth-death chain would lose one state in each search. */
static bool remove_dead_ends(const cf_dynamics *model, uint8_t *allowed) {
    cf_predecessors in;
    bool allocated = cf_predecessors_init(&in, model, allowed);
    int32_t queued = 0;
    for (int32_t s = 0; allocated && s < model->states; s++)
        if (!in.exits[s]) in.queue[queued++] = s;
    remove_predecessors(&in, queued, allowed);
    cf_predecessors_free(&in);
    return allocated;
}

int32_t cf_find_end_components(const cf_dynamics *model, uint8_t *allowed, bool labelled,
                               int32_t *label) {
    const int32_t states = model->states;
    int32_t *ptr = malloc(((size_t)states + 1) * sizeof *ptr);
    int32_t *rows = malloc(((size_t)model->state_ptr[states] + 1) * sizeof *rows);
    int32_t count = -1;
    for (; ptr && rows; labelled = false) {
        int32_t used = ptr[0] = 0;
        for (int32_t s = 0; !labelled && s < states; ptr[++s] = used)
            for (int32_t row = model->state_ptr[s]; row < model->state_ptr[s + 1]; row++) {
                rows[used] = row;
                used += allowed[row];
            }
        count = labelled ? states
                         : cf_find_strong_components(model, &(cf_sparse_policy){ptr, rows, NULL},
                                                     NULL, label);
        if (count < 0 || !remove_crossing_rows(model, label, allowed)) break;
        count = -1;
        if (!remove_dead_ends(model, allowed)) break;
    }
    if (count >= 0) {
        int32_t *number = memset(ptr, -1, (size_t)count * sizeof *ptr);
        count = 0;
        for (int32_t s = 0; s < states; s++) {
            bool stays = false;
            for (int32_t row = model->state_ptr[s]; row < model->state_ptr[s + 1]; row++)
                stays |= allowed[row];
            if (stays && number[label[s]] < 0) number[label[s]] = count++;
            label[s] = stays ? number[label[s]] : -1;
        }
    }
    free(ptr);
    free(rows);
    return count;
}

static int32_t find_progress_row(const cf_dynamics *model, int32_t state, const uint8_t *allowed,
                                 const int32_t *distance) {
    int32_t choice = -1;
    double best = -INFINITY;
    for (int32_t row = model->state_ptr[state]; row < model->state_ptr[state + 1]; row++) {
        bool closer = false;
        double progress = 0;
        for (int64_t k = cf_row_offset(model, row);
             allowed[row] && k < cf_row_offset(model, row + 1); k++) {
            int32_t steps = distance[state] - distance[model->successors[k]];
            closer |= steps > 0;
            progress += model->probabilities[k] * steps;
        }
        if (closer && progress > best) {
            best = progress;
            choice = row;
        }
    }
    return choice;
}

/* Breadth-first search backwards. Marks each state that can reach the `reached` ones, and sets its
 * `distance` from them; that of any other state is the state count. */
static void search_backwards(cf_predecessors *in, int32_t states, uint8_t *reached,
                             int32_t *distance) {
    int32_t queued = 0;
    for (int32_t s = 0; s < states; s++) {
        distance[s] = reached[s] ? 0 : states;
        if (reached[s]) in->queue[queued++] = s;
    }
    for (int32_t head = 0; head < queued; head++) {
        int32_t state = in->queue[head];
        for (int64_t k = in->ptr[state]; k < in->ptr[state + 1]; k++) {
            int32_t source = in->row_to_state[in->rows[k]];
            if (reached[source]) continue;
            reached[source] = true;
            distance[source] = distance[state] + 1;
            in->queue[queued++] = source;
        }
    }
}

cf_status cf_compute_distances(const cf_dynamics *model, uint8_t *reached, int32_t *distance) {
    cf_predecessors in;
    bool allocated = cf_predecessors_init(&in, model, NULL);
    if (allocated) search_backwards(&in, model->states, reached, distance);
    cf_predecessors_free(&in);
    return allocated ? CF_OK : CF_NO_MEMORY;
}

cf_status cf_compute_attractor(const cf_dynamics *model, const uint8_t *allowed, uint8_t *reached,
                               int32_t *policy) {
    cf_predecessors in;
    bool allocated = cf_predecessors_init(&in, model, allowed);
    int32_t *distance = in.exits;
    if (allocated) search_backwards(&in, model->states, reached, distance);
    for (int32_t s = 0; allocated && s < model->states; s++)
        if (reached[s] && distance[s]) policy[s] = find_progress_row(model, s, allowed, distance);
    cf_predecessors_free(&in);
    return allocated ? CF_OK : CF_NO_MEMORY;
}

cf_status cf_expand_region(const cf_dynamics *model, int32_t max_states, uint8_t *inside) {
    int32_t *queue = malloc((size_t)model->states * sizeof *queue), count = 0;
    if (!queue) return CF_NO_MEMORY;
    for (int32_t s = 0; s < model->states; s++)
        if (inside[s]) queue[count++] = s;
    for (int32_t head = 0; head < count && count < max_states; head++) {
        int64_t end = cf_state_offset(model, queue[head] + 1);
        for (int64_t k = cf_state_offset(model, queue[head]); k < end; k++) {
            int32_t next = model->successors[k];
            if (!inside[next]) queue[count++] = next;
            inside[next] = true;
        }
    }
    free(queue);
    return CF_OK;
}

int32_t cf_number_quotient_states(int32_t states, const int32_t *component, const int32_t *label,
                                  int32_t *node) {
    int32_t *next = calloc((size_t)states + 1, sizeof *next);
    int32_t *label_to_node = calloc((size_t)states, sizeof *label_to_node), count = -1;
    if (next && label_to_node) {
        for (int32_t s = 0; s < states; s++)
            if (component[s] >= 0)
                next[component[s] + 1] += label[s] < 0 || !label_to_node[label[s]]--;
        for (int32_t c = 0; c < states; c++) next[c + 1] += next[c];
        count = next[states];
        for (int32_t s = 0; s < states; s++) {
            if (component[s] < 0) node[s] = 0;
            else if (label[s] < 0) node[s] = ++next[component[s]];
            else if (label_to_node[label[s]] > 0) node[s] = label_to_node[label[s]];
            else node[s] = label_to_node[label[s]] = ++next[component[s]];
        }
    }
    free(next);
    free(label_to_node);
    return count;
}

int32_t cf_find_cycle_ranges(const cf_dynamics *model, int32_t *ranges) {
    int32_t *end = ranges, range_end = 0;
    for (int32_t s = 1; s < model->states; s++) {
        int32_t highest = 0;
        for (int64_t k = cf_state_offset(model, s), last = cf_state_offset(model, s + 1); k < last;
             k++)
            highest = model->successors[k] > highest ? model->successors[k] : highest;
        if (highest < s) continue;
        if (s >= range_end) {
            *end = s;
            end += 2;
        }
        end[-1] = range_end = highest < range_end ? range_end : highest + 1;
    }
    return (int32_t)((end - ranges) / 2);
}

/* The distance in a list of states or rows between the stages of prefetching. */
#define ITEMS_AHEAD 6
#define UNLISTED UINT32_MAX

/* Searches from order[first]. Returns the end of the queue, or -1 if the frontier is too large. */
static int32_t search_from(const cf_dynamics *model, int32_t first, int32_t max_frontier,
                           int32_t *order, uint32_t *anchors) {
    int32_t end = first + 1;
    const uint32_t states = (uint32_t)model->states;
    uint32_t earlier = UNLISTED;
    anchors[order[first]] = (uint32_t)first;
    for (int32_t i = first; i < end; i++) {
        if (end - i > max_frontier) return -1;
        if (end - i > 3 * ITEMS_AHEAD) {
            __builtin_prefetch(model->state_ptr + order[i + 3 * ITEMS_AHEAD]);
            cf_prefetch_row_offset(model, model->state_ptr[order[i + 2 * ITEMS_AHEAD]]);
            __builtin_prefetch(model->successors + cf_state_offset(model, order[i + ITEMS_AHEAD]));
        }
        const int64_t stop = cf_state_offset(model, order[i] + 1);
        for (int64_t k = cf_state_offset(model, order[i]); k < stop; k++) {
            const int32_t next = model->successors[k];
            if (anchors[next] == UNLISTED) {
                anchors[next] = (uint32_t)end;
                order[end++] = next;
            } else if (first && earlier == UNLISTED &&
                       (anchors[next] < (uint32_t)first || anchors[next] >= states))
                earlier = anchors[next];
        }
    }
    for (int32_t i = first; earlier != UNLISTED && i < end; i++)
        anchors[order[i]] = earlier % states + states;
    return end;
}

bool cf_order_breadth_first(const cf_dynamics *model, int32_t max_frontier, int32_t *order,
                            uint32_t *anchors) {
    memset(anchors, -1, (size_t)model->states * sizeof *anchors);
    for (int32_t root = 0, end = 0; root < model->states; root++) {
        if (anchors[root] != UNLISTED) continue;
        order[end] = root;
        if ((end = search_from(model, end, max_frontier, order, anchors)) < 0) return false;
    }
    return true;
}

/* The rows of a renumbered model are read in no order. */
CF_INLINE void prefetch_source_rows(const cf_dynamics *model, const int32_t *source) {
    if (source[8 * ITEMS_AHEAD] >= 0) cf_prefetch_row_offset(model, source[8 * ITEMS_AHEAD]);
    if (source[4 * ITEMS_AHEAD] < 0) return;
    const int64_t begin = cf_row_offset(model, source[4 * ITEMS_AHEAD]);
    __builtin_prefetch(model->successors + begin);
    __builtin_prefetch(model->probabilities + begin);
    __builtin_prefetch(model->probabilities + begin + 8);
}

void cf_build_quotient(const cf_dynamics *model, const uint8_t *selected, const int32_t *state_map,
                       const uint8_t *stops, const cf_model_buffers *out) {
    int32_t *ptr = memset(out->state_ptr, 0, ((size_t)out->states + 1) * sizeof *ptr);
    for (int32_t s = 0; s < model->states; s++)
        for (int32_t row = model->state_ptr[s]; row < model->state_ptr[s + 1]; row++)
            if (selected[row]) ptr[state_map[s]]++;
    int32_t rows = 0;
    for (int32_t s = 0; s < out->states; s++) ptr[s] = rows += ptr[s] + stops[s];
    ptr[out->states] = rows;
    /* Filling each state from its end leaves `ptr` at the starts. */
    for (int32_t s = 0; s < out->states; s++)
        if (stops[s]) out->source[--ptr[s]] = -1;
    for (int32_t s = model->states; s--;)
        for (int32_t row = model->state_ptr[s + 1]; row-- > model->state_ptr[s];)
            if (selected[row]) out->source[--ptr[state_map[s]]] = row;
    int64_t index = out->row_ptr[0] = 0;
    for (int32_t i = 0; i < rows; out->row_ptr[++i] = index) {
        int32_t row = out->source[i];
        if (rows - i > 8 * ITEMS_AHEAD) prefetch_source_rows(model, out->source + i);
        if (row < 0) {
            out->successors[index] = 0;
            out->probabilities[index++] = 1;
            continue;
        }
        for (int64_t k = cf_row_offset(model, row), end = cf_row_offset(model, row + 1); k < end;
             k++) {
            out->successors[index] = state_map[model->successors[k]];
            out->probabilities[index++] = model->probabilities[k];
        }
    }
}
