/* Writes a chain's matrix, and the transpose of one component. */
#include "chain.h"

static bool reserve_entries(cf_matrix *matrix, int64_t entries) {
    if (entries < matrix->capacity) return true;
    int64_t capacity = entries + entries / 4 + 1;
    free(matrix->values);
    const size_t entry_bytes = sizeof(double) + sizeof(int32_t) + sizeof(float);
    matrix->capacity = 0;
    if (!(matrix->values = cf_allocate((size_t)capacity * entry_bytes))) return false;
    matrix->columns = (int32_t *)(matrix->values + capacity);
    matrix->rounded = (float *)(matrix->columns + capacity);
    matrix->capacity = capacity;
    return true;
}

/* The distance in rows between the stages of prefetching. */
#define ROWS_AHEAD 8

#define BEGIN_BLOCK(count)                                                                         \
    const cf_chain_input p = *(cf_chain_input *)job;                                               \
    const cf_chain chain = *p.chain;                                                               \
    const cf_dynamics model = *p.model;                                                            \
    const cf_sparse_policy choices = *p.choices;                                                   \
    const int32_t first = (int32_t)cf_block_start(count, block, blocks);                           \
    const int32_t last = (int32_t)cf_block_start(count, block + 1, blocks)

/* Sentinels in `stored_row`, for a state without a single row. */
enum { RANDOMIZED = -1, STOPPED = -2 };

/* An incremental update needs the old offsets too, so the new ones use the transpose's array. */
static int64_t *get_new_offsets(const cf_chain_input *p) {
    return p->incremental ? p->chain->in.ptr : p->chain->out.ptr;
}

/* By position, the first entry in the model of each row that has changed; -1 for the others. */
static int64_t *get_source_offsets(const cf_chain *chain) {
    return (int64_t *)chain->vectors[RESIDUAL];
}

/* Records the length and the source of each changed row. It reads the model in its own order. */
static void find_changed_rows_block(void *job, int block, int blocks) {
    BEGIN_BLOCK(chain.states);
    int64_t *lengths = get_new_offsets(&p) + 1, *sources = get_source_offsets(&chain);
    const bool is_deterministic = choices.rows && !choices.ptr && !choices.probabilities;
    const bool compares_rows = p.incremental && is_deterministic && !p.stopped;
    for (int32_t state = first; state < last; state++) {
        if (compares_rows && choices.rows[state] == chain.stored_row[state]) continue;
        const int32_t begin = cf_first_choice(&choices, state),
                      end = cf_first_choice(&choices, state + 1);
        const bool stops = p.stopped && p.stopped[state];
        const bool single = end - begin == 1 && cf_chosen_probability(&choices, begin) == 1;
        const int32_t stored_row = stops    ? STOPPED
                                   : single ? cf_chosen_row(&choices, begin)
                                            : RANDOMIZED;
        if (p.incremental && stored_row != RANDOMIZED && stored_row == chain.stored_row[state])
            continue;
        const int32_t i = chain.position[state];
        if (i < 0) continue;
        int64_t length = 0;
        for (int32_t c = begin; !stops && c < end; c++) {
            int32_t row = cf_chosen_row(&choices, c);
            length += cf_row_offset(&model, row + 1) - cf_row_offset(&model, row);
        }
        if (!p.is_copy) chain.stored_row[state] = stored_row;
        chain.stops[i] = stops;
        lengths[i] = length;
        sources[i] = stops ? 0 : cf_row_offset(&model, cf_chosen_row(&choices, begin));
    }
}

/* Copies `count` of a state's entries from `source` in the model to `index`. Returns their sum. */
CF_INLINE double copy_entries(const cf_chain *chain, const cf_dynamics *model, int32_t state,
                              double weight, int64_t source, int64_t count, int64_t index) {
    /* A self-loop stays as a zero, since rows of equal length help branch prediction. */
    const double weights[] = {weight, 0};
    double outflow = 0;
    for (int64_t k = source; k < source + count; k++, index++) {
        const int32_t next = model->successors[k];
        const double value = weights[next == state] * model->probabilities[k];
        chain->out.columns[index] = chain->natural ? next : chain->position[next];
        chain->out.values[index] = value;
        chain->out.rounded[index] = cf_round_entry(value);
        outflow += value;
    }
    return outflow;
}

/* Writes in the chain's order, since scattered reads can be prefetched and touch fewer arrays. */
static void fill_block(void *job, int block, int blocks) {
    BEGIN_BLOCK(chain.size);
    const double scale = p.is_copy ? 1 : chain.discount;
    const int64_t *sources = get_source_offsets(&chain), *ptr = chain.out.ptr;
    for (int32_t i = first; i < last; i++) {
        const int32_t ahead = i + ROWS_AHEAD;
        if (ahead < last && sources[ahead] >= 0) {
            const int64_t begin = sources[ahead], length = ptr[ahead + 1] - ptr[ahead];
            __builtin_prefetch(model.successors + begin);
            __builtin_prefetch(model.successors + begin + length - 1);
            __builtin_prefetch(model.probabilities + begin);
            __builtin_prefetch(model.probabilities + begin + length / 2);
            __builtin_prefetch(model.probabilities + begin + length - 1);
        }
        if (sources[i] < 0) continue;
        const int32_t state = chain.order[i];
        double outflow = 0;
        if (!choices.ptr && !choices.probabilities)
            outflow =
                copy_entries(&chain, &model, state, scale, sources[i], ptr[i + 1] - ptr[i], ptr[i]);
        else
            for (int64_t index = ptr[i], c = cf_first_choice(&choices, state); index < ptr[i + 1];
                 c++) {
                const int32_t row = cf_chosen_row(&choices, (int32_t)c);
                const int64_t begin = cf_row_offset(&model, row),
                              count = cf_row_offset(&model, row + 1) - begin;
                const double weight = scale * cf_chosen_probability(&choices, (int32_t)c);
                outflow += copy_entries(&chain, &model, state, weight, begin, count, index);
                index += count;
            }
        double exit_probability =
            chain.stops[i] || (chain.discount == 1 && outflow == 0) ? 1 : 1 - chain.discount;
        chain.exit_probability[i] = exit_probability;
        chain.diagonal[i] = exit_probability + outflow;
        chain.inverse[i] = 1 / (exit_probability + outflow);
    }
}

/* Two blocks move equal numbers of bytes. */
static void move_rows(const cf_matrix *matrix, int32_t first, int32_t last, int64_t to, int block,
                      int blocks) {
    const int64_t from = matrix->ptr[first];
    const size_t count = (size_t)(matrix->ptr[last] - from);
    if (block == 0) memmove(matrix->values + to, matrix->values + from, count * sizeof(double));
    if (block < blocks - 1) return;
    memmove(matrix->columns + to, matrix->columns + from, count * sizeof *matrix->columns);
    memmove(matrix->rounded + to, matrix->rounded + from, count * sizeof *matrix->rounded);
}

/* Moves each run of rows that keep their lengths to its new offset. None overwrites another, since
 * those that move down go from the bottom, and those that move up from the top. */
static void shift_rows_block(void *job, int block, int blocks) {
    const cf_chain *chain = job;
    const int64_t *old = chain->out.ptr, *new = chain->in.ptr;
    for (int32_t first = 0, last; first < chain->size; first = last + 1) {
        const int64_t shift = new[first] - old[first];
        for (last = first; last < chain->size && new[last + 1] - old[last + 1] == shift;) last++;
        if (shift < 0 && first < last)
            move_rows(&chain->out, first, last, new[first], block, blocks);
    }
    for (int32_t last = chain->size, first; last > 0; last = first - 1) {
        const int64_t shift = new[last] - old[last];
        for (first = last; first > 0 && new[first - 1] - old[first - 1] == shift;) first--;
        if (shift > 0 && first < last)
            move_rows(&chain->out, first, last, new[first], block, blocks);
    }
}

/* Turns the lengths of the changed rows into the offsets of all. Returns the number of changed
 * entries, and whether any row has moved. */
static int64_t accumulate_offsets(const cf_chain_input *p, bool *has_moved) {
    const int64_t *sources = get_source_offsets(p->chain), *old = p->chain->out.ptr;
    int64_t *new = get_new_offsets(p), offset = new[0] = 0, changed = 0, shifts = 0;
    for (int32_t i = 0; i < p->chain->size; i++) {
        const int64_t length = sources[i] < 0 ? old[i + 1] - old[i] : new[i + 1];
        changed += sources[i] < 0 ? 0 : length;
        new[i + 1] = offset += length;
        shifts |= offset - old[i + 1];
    }
    *has_moved = shifts != 0;
    return changed;
}

bool cf_fill_rows(cf_chain_input p, cf_thread_pool *pool) {
    cf_chain *chain = p.chain;
    int64_t *ptr = get_new_offsets(&p);
    if (p.incremental) memset(get_source_offsets(chain), -1, (size_t)chain->size * sizeof *ptr);
    cf_run_parallel(pool, 4 * (int64_t)chain->size, CF_MAX_THREADS, find_changed_rows_block, &p);
    bool has_moved;
    const int64_t changed = accumulate_offsets(&p, &has_moved), entries = ptr[chain->size];
    if (p.incremental && entries >= chain->out.capacity) {
        p.incremental = false;
        return cf_fill_rows(p, pool);
    }
    if (!reserve_entries(&chain->out, entries)) return false;
    if (has_moved) {
        cf_run_parallel(pool, entries, 2, shift_rows_block, chain);
        chain->in.ptr = chain->out.ptr;
        chain->out.ptr = ptr;
    }
    const int64_t work = changed + (p.incremental ? chain->states : 0);
    cf_run_parallel(pool, work, CF_MAX_THREADS, fill_block, &p);
    cf_count_work(pool, work);
    return true;
}

typedef struct {
    const cf_subsystem *subsystem;
    double *const *scratch; /* for each block, its count of each column, then its next offset */
} transpose_job;

#define BEGIN_ROWS                                                                                 \
    const cf_subsystem subsystem = *((transpose_job *)job)->subsystem;                             \
    const cf_matrix out = subsystem.chain->out;                                                    \
    int64_t *next = (int64_t *)((transpose_job *)job)->scratch[block];                             \
    const int32_t size = subsystem.last - subsystem.first;                                         \
    const int32_t first = subsystem.first + (int32_t)cf_block_start(size, block, blocks);          \
    const int32_t last = subsystem.first + (int32_t)cf_block_start(size, block + 1, blocks)

static void count_columns_block(void *job, int block, int blocks) {
    BEGIN_ROWS;
    memset(next, 0, (size_t)size * sizeof *next);
    for (int64_t k = out.ptr[first], end = out.ptr[last]; k < end; k++)
        if (out.columns[k] >= subsystem.first) next[out.columns[k] - subsystem.first]++;
}

static void scatter_block(void *job, int block, int blocks) {
    BEGIN_ROWS;
    const cf_matrix in = subsystem.chain->in;
    for (int32_t i = first; i < last; i++)
        for (int64_t k = out.ptr[i], end = out.ptr[i + 1]; k < end; k++) {
            if (out.columns[k] < subsystem.first) continue;
            const int64_t index = next[out.columns[k] - subsystem.first]++;
            in.columns[index] = i;
            in.values[index] = out.values[k];
            in.rounded[index] = cf_round_entry(out.values[k]);
        }
}

bool cf_transpose(const cf_subsystem *subsystem) {
    cf_chain *chain = subsystem->chain;
    const int32_t size = subsystem->last - subsystem->first;
    if (!size || (chain->in_first == subsystem->first && chain->in_last == subsystem->last))
        return true;
    const int64_t entries = chain->out.ptr[subsystem->last] - chain->out.ptr[subsystem->first];
    const int blocks =
        cf_count_blocks(subsystem->pool, entries, cf_max_copies(entries, size, CF_MAX_THREADS));
    transpose_job job = {subsystem, cf_get_scratch(subsystem->pool, blocks, size)};
    chain->in_last = -1;
    if (!job.scratch || !reserve_entries(&chain->in, entries)) return false;
    cf_run_parallel(subsystem->pool, entries, blocks, count_columns_block, &job);
    int64_t index = 0;
    for (int32_t i = 0; i < size; i++) {
        chain->in.ptr[subsystem->first + i] = index;
        for (int block = 0; block < blocks; block++) {
            int64_t *next = (int64_t *)job.scratch[block] + i, count = *next;
            *next = index;
            index += count;
        }
    }
    chain->in.ptr[subsystem->last] = index;
    cf_run_parallel(subsystem->pool, entries, blocks, scatter_block, &job);
    cf_count_work(subsystem->pool, entries);
    chain->in_first = subsystem->first;
    chain->in_last = subsystem->last;
    return true;
}
