/* The Bellman backup on states and levels.
 *
 * A job is a chunk of one line of cells along the last axis, in one state. Consecutive rows with
 * the same successors and shifts form a group, which loads each next value once. Its sums over a
 * block of cells stay in registers until their maximum is taken. */
#include "fused.h"

#define CHUNK_CELLS 512
#define LANES 4
#define WORK_PER_POLL 200000000 /* in entries times cells */

/* A block has up to MAX_VECTORS vectors of cells, as far as its sums fit in the registers. */
#define MIN_VECTORS 2
#define MAX_VECTORS 8
#define MAX_GROUP_ROWS 4
#define MIN_BLOCK_CELLS (MIN_VECTORS * LANES)

/* Unrolled loops over the constants `vectors` and `height`, whose arrays become registers. */
#define FOR_EACH_VECTOR(v) _Pragma("GCC unroll 8") for (int v = 0; v < vectors; v++)
#define FOR_EACH_ROW(h) _Pragma("GCC unroll 4") for (int h = 0; h < height; h++)

/* Cell j of a chunk reads element `offset + j` of the entry's line, clipped to that line. */
typedef struct {
    int64_t offset;
    uintptr_t address; /* of element `offset`, which may lie outside the next table */
    double probabilities[MAX_GROUP_ROWS];
} operand;

typedef struct {
    int64_t first_entry, width;       /* each of its rows has `width` entries */
    int64_t first_action;             /* the index of its first row within the state */
    int64_t inside_first, inside_end; /* the cells in which no entry is clipped or penalised */
    double constants[MAX_GROUP_ROWS]; /* each row's reward, and its overflow on other axes */
} row_group;

/* One thread's view of the step, and its current job. */
typedef struct {
    cf_lattice_step step;
    int last_axis;
    int64_t next_width; /* along the last axis */
    int64_t *levels;    /* (axes,) of the chunk's first cell */
    operand *operands;  /* of the current group */
    int64_t cell_count; /* at least MIN_BLOCK_CELLS */
    int64_t state_cells; /* in the table; the next state's output is prefetched */
    double *best;
    int64_t *actions;
} chunk_job;

typedef struct {
    const cf_lattice_step *step;
    int64_t first, last;
    double *const *scratch;
} lattice_job;

CF_INLINE int64_t get_width(const int64_t *window, int axis) {
    return window[2 * axis + 1] - window[2 * axis] + 1;
}

CF_INLINE int64_t clip_index(int64_t index, int64_t low, int64_t high) {
    return cf_min_index(cf_max_index(index, low), high);
}

/* The next values of `vectors` vectors of cells from `cell`, with their overflow and their penalty.
 * A load may run into a neighbouring line, since those lanes are replaced. */
CF_INLINE void load_clipped(const chunk_job *job, const operand *source, int64_t entry,
                            int64_t cell, int vectors, cf_lanes *out) {
    const cf_lattice_step *step = &job->step;
    const double *line = (const double *)(source->address - source->offset * sizeof(double));
    const double *slopes = step->slopes + 2 * job->last_axis;
    const int64_t first = source->offset + cell, top = job->next_width - 1, count = vectors * LANES;
    double padded[MAX_VECTORS * LANES];
    const int64_t index = line - step->next_values + first;
    const bool is_in_table = index >= 0 && index + count <= step->next_size;
    if (__builtin_expect(!is_in_table, 0))
        for (int64_t j = 0; j < count; j++) padded[j] = line[clip_index(first + j, 0, top)];
    const cf_lanes *loaded = (const cf_lanes *)(is_in_table ? line + first : padded);
    const cf_lanes start = (double)first + (cf_lanes){0, 1, 2, 3};
    FOR_EACH_VECTOR(v) out[v] = loaded[v];
    if (first < 0) FOR_EACH_VECTOR(v) {
        const cf_lanes excess = start + v * LANES, edge = line[0] - slopes[0] * excess;
        const cf_lane_bits is_clipped = (cf_lane_bits)(excess < 0);
        cf_replace_lanes(&out[v], &edge, &is_clipped);
    }
    if (first + count - 1 > top) FOR_EACH_VECTOR(v) {
        const cf_lanes excess = start + (double)(v * LANES - top),
                       edge = line[top] + slopes[1] * excess;
        const cf_lane_bits is_clipped = (cf_lane_bits)(excess > 0);
        cf_replace_lanes(&out[v], &edge, &is_clipped);
    }
    if (step->penalties) FOR_EACH_VECTOR(v) {
        const int64_t threshold = step->penalty_threshold - step->next_window[2 * job->last_axis];
        const cf_lanes penalised = out[v] + step->penalties[entry];
        const cf_lane_bits is_over = (cf_lane_bits)(start + v * LANES > (double)threshold);
        cf_replace_lanes(&out[v], &penalised, &is_over);
    }
}

/* Backs up `vectors` vectors of cells from `cell`, for a group of `height` rows. */
CF_INLINE void back_up_block(const chunk_job *job, const row_group *group, int64_t cell, int height,
                             int vectors, bool is_inside, bool is_first) {
    const operand *source = job->operands, *end = source + group->width;
    cf_lanes sums[MAX_GROUP_ROWS][MAX_VECTORS], x[MAX_VECTORS];
    FOR_EACH_ROW(h) FOR_EACH_VECTOR(v) sums[h][v] = group->constants[h] + (cf_lanes){0};
    do {
        const cf_lanes *inside = (const cf_lanes *)(source->address + cell * sizeof(double));
        const int64_t entry = group->first_entry + (source - job->operands);
        if (is_inside) FOR_EACH_VECTOR(v) x[v] = inside[v];
        else load_clipped(job, source, entry, cell, vectors, x);
        FOR_EACH_ROW(h) FOR_EACH_VECTOR(v) sums[h][v] += source->probabilities[h] * x[v];
    } while (++source < end);
    cf_lanes *best = (cf_lanes *)(job->best + cell);
    cf_lane_bits *best_actions = (cf_lane_bits *)(job->actions + cell);
    const int64_t last_action = (is_first ? 0 : group->first_action) + height - 1;
    FOR_EACH_VECTOR(v) {
        if (v % 2 == 0) __builtin_prefetch(job->best + cell + v * LANES + job->state_cells, 1);
        /* The first best row is the first whose running maximum has the bits of the last. Integer
         * comparisons find it without the units that the multiply-adds need. Each gives -1. */
        cf_lanes maxima[MAX_GROUP_ROWS];
        FOR_EACH_ROW(h) {
            if (h) maxima[h] = CF_MAX_LANES(sums[h][v], maxima[h - 1]);
            else if (is_first) maxima[h] = sums[h][v];
            else maxima[h] = CF_MAX_LANES(sums[h][v], best[v]);
        }
        const cf_lane_bits maximum = (cf_lane_bits)maxima[height - 1];
        cf_lane_bits actions = last_action + (cf_lane_bits){0};
        FOR_EACH_ROW(h)
            if (h < height - 1) actions += (cf_lane_bits)((cf_lane_bits)maxima[h] == maximum);
        if (!is_first) {
            const cf_lane_bits is_kept = (cf_lane_bits)((cf_lane_bits)best[v] == maximum);
            actions = (best_actions[v] & is_kept) | (actions & ~is_kept);
        }
        best[v] = maxima[height - 1];
        best_actions[v] = actions;
    }
}

/* Backs up the unclipped cells `first` to `end` - 1, which fill at least one block. The last block
 * overlaps the one before it, which changes no maximum. */
CF_INLINE void back_up_interior(const chunk_job *job, const row_group *group, int64_t first,
                                int64_t end, int height, int vectors, bool is_first) {
    for (int64_t cell = first; cell < end; cell += vectors * LANES)
        back_up_block(job, group, cf_min_index(cell, end - vectors * LANES), height, vectors, true,
                      is_first);
}

CF_INLINE void back_up_group(const chunk_job *job, const row_group *group, int height,
                             int vectors) {
    const int64_t count = job->cell_count, inside_end = cf_min_index(group->inside_end, count);
    const bool is_first = !group->first_action;
    for (int64_t cell = 0; cell < count;) {
        const int64_t block_end = cell + vectors * LANES;
        const bool is_near_interior =
            cell < group->inside_first && cell + MIN_BLOCK_CELLS >= group->inside_first;
        if (cell >= group->inside_first && block_end <= inside_end) {
            if (is_first) back_up_interior(job, group, cell, inside_end, height, vectors, true);
            else back_up_interior(job, group, cell, inside_end, height, vectors, false);
            cell = inside_end;
        } else if (height == 1 && block_end <= count && !is_near_interior) {
            back_up_block(job, group, cell, height, vectors, false, is_first);
            cell = block_end;
        } else {
            back_up_block(job, group, cf_min_index(cell, count - MIN_BLOCK_CELLS), height,
                          MIN_VECTORS, false, is_first);
            cell += MIN_BLOCK_CELLS;
        }
    }
}

/* Whole words are compared inline, since a call of `memcmp` would cost more than a short row. */
CF_INLINE bool are_bytes_equal(const void *first, const void *second, int64_t size) {
    const char *a = first, *b = second;
    for (; size >= 16; size -= 16, a += 16, b += 16)
        if (memcmp(a, b, 16)) return false;
    for (; size; size -= 4, a += 4, b += 4)
        if (memcmp(a, b, 4)) return false;
    return true;
}

/* How many rows from `row`, and before `end`, have its successors and shifts. */
CF_INLINE int count_group_rows(const cf_lattice_step *step, int64_t row, int64_t end) {
    const cf_dynamics *model = step->model;
    const int64_t first = cf_row_offset(model, row), width = cf_row_offset(model, row + 1) - first;
    const int64_t shift_count = width * step->axis_count;
    const int32_t *successors = model->successors + first;
    const int64_t *shifts = step->shifts + first * step->axis_count;
    const int64_t max_height = step->penalties ? 1 : cf_min_index(MAX_GROUP_ROWS, end - row);
    int height = 1;
    while (height < max_height &&
           cf_row_offset(model, row + height + 1) == first + (height + 1) * width &&
           are_bytes_equal(successors, successors + height * width, width * sizeof *successors) &&
           are_bytes_equal(shifts, shifts + height * shift_count, shift_count * sizeof *shifts))
        height++;
    return height;
}

/* The line of the next table that `entry` leads to. Adds the value of clipping to `overflow`. */
CF_INLINE int64_t find_next_line(const chunk_job *job, int64_t entry, double *overflow) {
    const cf_lattice_step *step = &job->step;
    int64_t line = step->model->successors[entry];
    for (int axis = 0; axis < job->last_axis; axis++) {
        const int64_t *window = step->next_window + 2 * axis;
        const int64_t level = job->levels[axis] + step->shifts[entry * step->axis_count + axis],
                      clipped = clip_index(level, window[0], window[1]);
        *overflow += step->slopes[2 * axis + (level > clipped)] * (double)llabs(level - clipped);
        line = line * get_width(step->next_window, axis) + clipped - window[0];
    }
    return line;
}

/* Describes the `height` rows from `row`, and writes the job's operands. */
CF_INLINE void prepare_group(chunk_job *job, int64_t row, int height, row_group *group) {
    const cf_lattice_step *step = &job->step;
    const int last = job->last_axis;
    const int64_t first = cf_row_offset(step->model, row),
                  width = cf_row_offset(step->model, row + 1) - first;
    const int64_t origin = job->levels[last] - step->next_window[2 * last];
    int64_t min_offset = INT64_MAX, max_offset = INT64_MIN;
    FOR_EACH_ROW(h) group->constants[h] = step->rewards[row + h];
    for (int64_t k = 0; k < width; k++) {
        double overflow = 0;
        const int64_t line = find_next_line(job, first + k, &overflow),
                      offset = origin + step->shifts[(first + k) * step->axis_count + last];
        operand *source = &job->operands[k];
        source->offset = offset;
        source->address =
            (uintptr_t)step->next_values + (line * job->next_width + offset) * sizeof(double);
        const double *probabilities = step->model->probabilities + first + k;
        FOR_EACH_ROW(h) source->probabilities[h] = probabilities[h * width];
        if (overflow != 0)
            FOR_EACH_ROW(h) group->constants[h] += source->probabilities[h] * overflow;
        min_offset = cf_min_index(offset, min_offset);
        max_offset = cf_max_index(offset, max_offset);
    }
    group->first_entry = first;
    group->width = width;
    group->inside_first = -min_offset;
    group->inside_end = step->penalties ? 0 : job->next_width - max_offset;
}

CF_INLINE void back_up_rows(chunk_job *job, int64_t row, int64_t action, int height, int vectors) {
    row_group group = {.first_action = action};
    prepare_group(job, row, height, &group);
    back_up_group(job, &group, height, vectors);
}

/* Where every action has the value -inf, copies the action of the nearest feasible level. */
static void fill_infeasible_actions(const double *best, int64_t *actions, int64_t count) {
    int64_t feasible = 0;
    while (feasible < count && best[feasible] == -INFINITY) feasible++;
    for (int64_t j = 0; feasible < count && j < count; j++)
        if (best[j] == -INFINITY) actions[j] = actions[j < feasible ? feasible : j - 1];
}

/* Narrows four vectors to bytes. Merging them first takes a quarter of the shuffles. */
CF_INLINE void pack_bytes(const int64_t *actions, uint8_t *out) {
    typedef uint32_t words __attribute__((vector_size(32)));
    typedef uint8_t bytes __attribute__((vector_size(16), aligned(1), may_alias));
    _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the shuffles assume this order");
    const cf_lane_bits *v = (const cf_lane_bits *)actions;
    const words merged = (words)(v[0] | v[1] << 8 | v[2] << 16 | v[3] << 24);
    const words compacted = CF_SHUFFLE(words, merged, merged, 0, 2, 4, 6, 0, 2, 4, 6);
    const bytes by_lane = *(const bytes *)&compacted;
    *(bytes *)out =
        CF_SHUFFLE(bytes, by_lane, by_lane, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
}

CF_INLINE void store_actions(const cf_lattice_step *step, int64_t target,
                             const int64_t *restrict actions, int64_t count) {
    if (step->action_bytes == 1) {
        uint8_t *restrict out = (uint8_t *)step->actions + target;
        int64_t j = 0;
        for (; j + 4 * LANES <= count; j += 4 * LANES) pack_bytes(actions + j, out + j);
        for (; j < count; j++) out[j] = (uint8_t)actions[j];
    } else if (step->action_bytes == 2) {
        uint16_t *restrict out = (uint16_t *)step->actions + target;
        for (int64_t j = 0; j < count; j++) out[j] = (uint16_t)actions[j];
    } else {
        uint32_t *restrict out = (uint32_t *)step->actions + target;
        for (int64_t j = 0; j < count; j++) out[j] = (uint32_t)actions[j];
    }
}

/* Backs up `count` cells of `state`, which start at index `target` of the table. */
CF_INLINE void back_up_chunk(chunk_job *job, int32_t state, int64_t target, int64_t count) {
    const cf_lattice_step *step = &job->step;
    double padded[MIN_BLOCK_CELLS];
    job->best = count < MIN_BLOCK_CELLS ? padded : step->values + target;
    job->cell_count = cf_max_index(count, MIN_BLOCK_CELLS);
    const int64_t first = step->model->state_ptr[state], end = step->model->state_ptr[state + 1];
    for (int64_t row = first; row < end;) {
        const int height = count_group_rows(step, row, end);
        if (height == 4) back_up_rows(job, row, row - first, 4, 3);
        else if (height == 3) back_up_rows(job, row, row - first, 3, 3);
        else if (height == 2) back_up_rows(job, row, row - first, 2, 4);
        else back_up_rows(job, row, row - first, 1, MAX_VECTORS);
        row += height;
    }
    if (job->best[0] == -INFINITY || job->best[count - 1] == -INFINITY)
        fill_infeasible_actions(job->best, job->actions, count);
    if (count < MIN_BLOCK_CELLS) memcpy(step->values + target, padded, count * sizeof *padded);
    store_actions(step, target, job->actions, count);
}

static int64_t count_lines(const int64_t *window, int axis_count) {
    int64_t count = 1;
    for (int axis = 0; axis < axis_count - 1; axis++) count *= get_width(window, axis);
    return count;
}

static int64_t count_line_chunks(const cf_lattice_step *step) {
    return (get_width(step->window, step->axis_count - 1) + CHUNK_CELLS - 1) / CHUNK_CELLS;
}

/* Jobs are numbered by line, then by chunk, then by state, so neighbours share their operands. */
CF_FUSED_TASK(sweep_lattice_block) {
    const lattice_job *shared = argument;
    const cf_dynamics model = *shared->step->model;
    const int last = shared->step->axis_count - 1;
    _Alignas(64) int64_t actions[CHUNK_CELLS];
    chunk_job job = {.step = *shared->step, .last_axis = last, .actions = actions};
    job.step.model = &model;
    job.next_width = get_width(job.step.next_window, last);
    job.levels = (int64_t *)shared->scratch[block];
    job.operands = (operand *)(job.levels + last + 1);
    const int64_t *window = job.step.window, width = get_width(window, last);
    const int64_t chunks = count_line_chunks(&job.step),
                  cells = count_lines(window, last + 1) * width;
    job.state_cells = cells;
    const int64_t job_count = shared->last - shared->first,
                  end = shared->first + cf_block_start(job_count, block + 1, blocks);
    for (int64_t next = shared->first + cf_block_start(job_count, block, blocks); next < end;) {
        const int64_t line = next / model.states / chunks,
                      start = next / model.states % chunks * CHUNK_CELLS;
        job.levels[last] = window[2 * last] + start;
        for (int64_t axis = last - 1, rest = line; axis >= 0; rest /= get_width(window, axis--))
            job.levels[axis] = window[2 * axis] + rest % get_width(window, axis);
        for (int32_t s = next % model.states; s < model.states && next < end; s++, next++)
            back_up_chunk(&job, s, s * cells + line * width + start,
                          cf_min_index(CHUNK_CELLS, width - start));
    }
}

cf_status cf_run_lattice_sweep(cf_thread_pool *pool, const cf_lattice_step *step) {
    const cf_dynamics *model = step->model;
    const int64_t lines = count_lines(step->window, step->axis_count),
                  job_count = model->states * lines * count_line_chunks(step);
    const int64_t cells = lines * get_width(step->window, step->axis_count - 1),
                  work = cf_state_offset(model, model->states) * cells;
    int64_t max_width = 0;
    for (int64_t row = 0, end = model->state_ptr[model->states]; row < end; row++)
        max_width =
            cf_max_index(cf_row_offset(model, row + 1) - cf_row_offset(model, row), max_width);
    const int64_t rounds = cf_min_index(1 + work / WORK_PER_POLL, job_count);
    const int64_t vector_work = work / rounds / (LANES * MAX_GROUP_ROWS);
    const int blocks = cf_count_blocks(pool, vector_work, CF_MAX_THREADS);
    const int64_t scratch_length = step->axis_count + max_width * sizeof(operand) / sizeof(double);
    lattice_job job = {step, 0, 0, cf_get_scratch(pool, blocks, scratch_length)};
    if (!job.scratch) return CF_NO_MEMORY;
    for (int64_t round = 1; round <= rounds; round++) {
        job.first = job.last;
        job.last = round == rounds ? job_count : job_count / rounds * round;
        cf_run_parallel(pool, vector_work, blocks, CF_SELECT_FUSED_TASK(pool, sweep_lattice_block),
                        &job);
        cf_count_work(pool, work / rounds);
        if (round < rounds && cf_check_interrupt(pool)) return CF_INTERRUPTED;
    }
    return CF_OK;
}
