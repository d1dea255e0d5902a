/* Assembles and eliminates the fronts. As in dense.c, nothing is subtracted. */
#include <stdatomic.h>

#include "multifrontal.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

/* A tile of a front stays in registers while the pivots of one panel are applied to it. */
#define TILE_ROWS 4
#define TILE_COLUMNS 8
#define PANEL_SIZE 64

/* The most work between two checks for an interrupt, in entries of a sweep. */
#define MAX_BATCH_COST 4e7
#define TASKS_PER_THREAD 8

/* A row holds the transitions within the front, then the exit probability, then zeros. */
CF_INLINE int64_t get_stride(const cf_front *front) {
    return (front->size / TILE_COLUMNS + 1) * TILE_COLUMNS;
}

/* Redirects the transitions of TILE_ROWS `rows` that lead to the pivots from `begin` to `end`. */
CF_INLINE void apply_pivots(const double *table, int64_t stride, double *rows, int32_t begin,
                            int32_t end) {
    static const int64_t masks[2 * TILE_COLUMNS] = {
        [TILE_COLUMNS] = -1, -1, -1, -1, -1, -1, -1, -1};
    for (int32_t j = begin; begin < end && j < stride; j += TILE_COLUMNS) {
        cf_lanes tile[TILE_ROWS][2];
        for (int i = 0; i < TILE_ROWS; i++)
            for (int h = 0; h < 2; h++) tile[i][h] = ((cf_lanes *)(rows + i * stride + j))[h];
        for (int32_t k = begin; k < (j < end ? j : end); k++) {
            const cf_lanes *pivot_row = (const cf_lanes *)(table + k * stride + j);
            for (int i = 0; i < TILE_ROWS; i++)
                for (int h = 0; h < 2; h++) tile[i][h] += rows[i * stride + k] * pivot_row[h];
        }
        /* The pivots within the tile depend on each other, and change only later columns. */
#pragma GCC unroll 8
        for (int c = 0; c < TILE_COLUMNS - 1; c++) {
            if (j + c >= end) break;
            const cf_lane_bits *pivot_row = (const cf_lane_bits *)(table + (j + c) * stride + j),
                               *mask = (const cf_lane_bits *)(masks + TILE_COLUMNS - 1 - c);
            for (int i = 0; i < TILE_ROWS; i++) {
                const double factor = tile[i][c / 4][c % 4];
                for (int h = c / 4; h < 2; h++)
                    tile[i][h] += factor * (cf_lanes)(pivot_row[h] & mask[h]);
            }
        }
        for (int i = 0; i < TILE_ROWS; i++)
            for (int h = 0; h < 2; h++) ((cf_lanes *)(rows + i * stride + j))[h] = tile[i][h];
    }
}

/* Divides row k by its pivot, and applies it to the rest of its tile, which ends at row `end`. */
CF_INLINE void eliminate_pivot(double *table, int64_t stride, int32_t k, int32_t end) {
    double *restrict pivot_row = table + k * stride, pivot = 0;
    for (int64_t j = k + 1; j < stride; j++) pivot += pivot_row[j];
    const double inverse = pivot_row[k] = 1 / pivot;
    for (int64_t j = k + 1; j < stride; j++) pivot_row[j] *= inverse;
    for (int32_t i = k + 1; i < end; i++) {
        double *restrict row = table + i * stride;
        const double factor = row[k];
        for (int64_t j = k + 1; j < stride; j++) row[j] += factor * pivot_row[j];
    }
}

/* The probability of a long path against the drift underflows, and subnormal arithmetic is slow on
 * x86. Returns the previous mode. */
static bool set_flush_to_zero(bool enabled) {
#ifdef __x86_64__
    const bool previous = _MM_GET_FLUSH_ZERO_MODE() == _MM_FLUSH_ZERO_ON;
    _MM_SET_FLUSH_ZERO_MODE(enabled ? _MM_FLUSH_ZERO_ON : _MM_FLUSH_ZERO_OFF);
    return previous;
#else
    return enabled;
#endif
}

/* Polls `pool` unless it is NULL, and returns false if interrupted. */
CF_INLINE bool eliminate_front(const cf_front *front, cf_thread_pool *pool) {
    const int64_t stride = get_stride(front);
    for (int32_t begin = 0; begin < front->pivots; begin += PANEL_SIZE) {
        const int32_t end = front->pivots - begin > PANEL_SIZE ? begin + PANEL_SIZE : front->pivots;
        const bool previous_mode = set_flush_to_zero(true);
        for (int32_t i = begin; i < front->size; i += TILE_ROWS) {
            apply_pivots(front->table, stride, front->table + i * stride, begin, i < end ? i : end);
            for (int32_t k = i; k < end && k < i + TILE_ROWS; k++)
                eliminate_pivot(front->table, stride, k, i + TILE_ROWS);
        }
        set_flush_to_zero(previous_mode);
        if (pool) cf_count_work(pool, (front->size - end) * (stride - end));
        if (pool && cf_check_interrupt(pool)) return false;
    }
    return true;
}

/* Adds the chain's transitions from and to the pivots. `local` maps a position to its index in the
 * front; that is stale for the states of descendants, whose transitions are already included. */
CF_INLINE void add_transitions(const cf_subsystem *subsystem, const cf_front *front,
                               const int32_t *indices, const int32_t *local) {
    const cf_matrix out = subsystem->chain->out, in = subsystem->chain->in;
    const int64_t stride = get_stride(front);
    for (int32_t p = 0; p < front->pivots; p++) {
        const int32_t i = indices[p];
        double *row = front->table + p * stride;
        row[front->size] += subsystem->chain->exit_probability[i];
        for (int64_t k = out.ptr[i]; k < out.ptr[i + 1]; k++) {
            const int32_t j = out.columns[k];
            if (j < subsystem->first) row[front->size] += out.values[k];
            else if (local[j] >= 0) row[local[j]] += out.values[k];
        }
        for (int64_t k = in.ptr[i]; k < in.ptr[i + 1]; k++)
            if (local[in.columns[k]] >= front->pivots)
                front->table[local[in.columns[k]] * stride + p] += in.values[k];
    }
}

/* Adds what the elimination of `child` has left on its boundary. `targets` is scratch. */
CF_INLINE void add_child(const cf_factors *factors, const cf_front *front, cf_front *child,
                         const int32_t *local, int32_t *targets) {
    const int32_t *boundary = factors->indices + child->index_offset + child->pivots,
                  count = child->size - child->pivots;
    for (int32_t j = 0; j < count; j++) targets[j] = local[boundary[j]];
    targets[count] = front->size;
    for (int32_t i = 0; i < count; i++) {
        const double *source =
            child->table + (child->pivots + i) * get_stride(child) + child->pivots;
        double *row = front->table + targets[i] * get_stride(front);
        for (int32_t j = 0; j <= count; j++) row[targets[j]] += source[j];
    }
    free(child->table);
    child->table = NULL;
}

/* `local` is -1 for every position, before and after. */
CF_INLINE cf_status factorise_front(const cf_subsystem *subsystem, cf_factors *factors, int32_t f,
                                    int32_t *local, cf_thread_pool *pool) {
    cf_front *front = factors->fronts + f;
    const int32_t *indices = factors->indices + front->index_offset;
    const int64_t stride = get_stride(front);
    front->table = calloc((size_t)((front->size + TILE_ROWS) * stride), sizeof(double));
    if (!front->table) return CF_NO_MEMORY;
    for (int32_t i = 0; i < front->size; i++) local[indices[i]] = i;
    add_transitions(subsystem, front, indices, local);
    FOR_EACH_CHILD(factors->fronts, f, child) {
        add_child(factors, front, factors->fronts + child, local, local + subsystem->last);
    }
    for (int32_t i = 0; i < front->size; i++) local[indices[i]] = -1;
    if (!eliminate_front(front, pool)) return CF_INTERRUPTED;
    double *target = factors->values + front->factor_offset;
    for (int32_t i = 0; i < front->size; i++) {
        const int32_t length = i < front->pivots ? front->size : front->pivots;
        memcpy(target, front->table + i * stride, (size_t)length * sizeof *target);
        target += length;
    }
    return CF_OK;
}

/* Fronts that do not depend on each other: small subtrees, or single fronts above those. */
typedef struct {
    const cf_subsystem *subsystem;
    cf_factors *factors;
    double *const *scratch;
    const int32_t *roots;
    int32_t count;
    bool has_subtrees;
    atomic_int next, status;
} front_batch;

CF_TASK(factorise_block) {
    front_batch *batch = argument;
    cf_thread_pool *pool = blocks == 1 && !batch->has_subtrees ? batch->subsystem->pool : NULL;
    for (int32_t task; (task = batch->next++) < batch->count;) {
        const int32_t root = batch->roots[task];
        int32_t f = batch->has_subtrees ? batch->factors->fronts[root].first_descendant : root;
        for (; f <= root && batch->status == CF_OK; f++) {
            const cf_status status = factorise_front(batch->subsystem, batch->factors, f,
                                                     (int32_t *)batch->scratch[block], pool);
            if (status != CF_OK) batch->status = status;
        }
    }
}

static double get_task_cost(const cf_front *fronts, int32_t root, bool is_subtree) {
    double cost = fronts[root].subtree_cost;
    FOR_EACH_CHILD(fronts, root, child) cost -= is_subtree ? 0 : fronts[child].subtree_cost;
    return cost;
}

/* Runs the tasks in batches of limited cost, since only the calling thread can poll. */
static cf_status run_tasks(front_batch batch, int32_t task_count, int threads) {
    cf_thread_pool *pool = batch.subsystem->pool;
    for (const int32_t *end = batch.roots + task_count; batch.roots < end;
         batch.roots += batch.count) {
        double cost = 0;
        for (batch.count = batch.next = 0; batch.roots + batch.count < end; batch.count++) {
            const double task_cost =
                get_task_cost(batch.factors->fronts, batch.roots[batch.count], batch.has_subtrees);
            if (batch.count && cost + task_cost > MAX_BATCH_COST) break;
            cost += task_cost;
        }
        cf_run_parallel(pool, (int64_t)cost, batch.count < threads ? batch.count : threads,
                        CF_SELECT_TASK(pool, factorise_block), &batch);
        cf_count_work(pool, (int64_t)cost);
        if (batch.status != CF_OK) return batch.status;
        if (cf_check_interrupt(pool)) return CF_INTERRUPTED;
    }
    return CF_OK;
}

/* Lists the roots of the largest subtrees up to `max_cost`; or, after those, the fronts whose
 * children are all eliminated. */
static int32_t list_tasks(const cf_factors *factors, bool has_subtrees, double max_cost,
                          int32_t *roots) {
    const cf_front *fronts = factors->fronts;
    int32_t count = 0;
    for (int32_t f = factors->front_count - 1; f >= 0; f--) {
        bool is_ready = !has_subtrees || fronts[f].subtree_cost <= max_cost;
        FOR_EACH_CHILD(fronts, f, child) is_ready &= has_subtrees || fronts[child].table;
        if (is_ready && !fronts[f].table) roots[count++] = f;
        if (is_ready || fronts[f].table) f = fronts[f].first_descendant;
    }
    return count;
}

cf_status cf_factorise_fronts(const cf_subsystem *subsystem, cf_factors *factors) {
    if (factors->value_count > factors->value_capacity) {
        const int64_t capacity = factors->value_count + factors->value_count / 4;
        free(factors->values);
        factors->values = cf_allocate((size_t)capacity * sizeof *factors->values);
        factors->value_capacity = factors->values ? capacity : 0;
    }
    const int threads = cf_count_blocks(subsystem->pool, (int64_t)factors->cost, CF_MAX_THREADS);
    double *const *scratch = cf_get_scratch(subsystem->pool, threads, subsystem->last + 1);
    if (!factors->values || !scratch) return CF_NO_MEMORY;
    for (int block = 0; block < threads; block++)
        memset((int32_t *)scratch[block] + subsystem->first, -1,
               (size_t)(subsystem->last - subsystem->first) * sizeof(int32_t));
    const double max_cost = fmin(factors->cost, MAX_BATCH_COST) / (TASKS_PER_THREAD * threads);
    int32_t *roots = (int32_t *)subsystem->chain->vectors[RESIDUAL];
    cf_status status = CF_OK;
    for (bool has_subtrees = true; status == CF_OK; has_subtrees = false) {
        const int32_t count = list_tasks(factors, has_subtrees, max_cost, roots);
        if (!count && !has_subtrees) break;
        const front_batch batch = {subsystem, factors, scratch, roots,
                                   .has_subtrees = has_subtrees};
        status = run_tasks(batch, count, threads);
    }
    for (int32_t f = 0; f < factors->front_count; f++) {
        free(factors->fronts[f].table);
        factors->fronts[f].table = NULL;
    }
    return status;
}
