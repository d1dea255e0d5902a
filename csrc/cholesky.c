/* The multifrontal Cholesky factorisation, and substitution with its factor. */
#include "cholesky.h"

#include "multifrontal.h"

/* A tile of a front stays in registers while the pivots of one panel are applied to it. */
#define TILE_ROWS 4
#define TILE_COLUMNS 8
#define PANEL_SIZE 64

cf_status cf_dissect_graph(cf_thread_pool *pool, int32_t size, const int64_t *ptr,
                           const int32_t *neighbours, int32_t *fronts, int32_t *front_count,
                           int32_t *parents, int32_t *first_descendants) {
    /* The graph is that of a chain in its natural order, with an empty transpose. */
    const size_t length = (size_t)size + 1;
    int64_t *empty_ptr = calloc(length, sizeof *empty_ptr);
    double *scratch = malloc(4 * length * sizeof *scratch);
    cf_status status = CF_NO_MEMORY;
    if (empty_ptr && scratch) {
        cf_chain chain = {.states = size, .order = (int32_t *)scratch};
        chain.out = (cf_matrix){.ptr = (int64_t *)ptr, .columns = (int32_t *)neighbours};
        chain.in = (cf_matrix){.ptr = empty_ptr, .columns = (int32_t *)neighbours};
        chain.vectors[RESIDUAL] = scratch + length;
        chain.vectors[DIRECTION] = scratch + 2 * length;
        chain.vectors[DIRECTION_IMAGE] = scratch + 3 * length;
        for (int32_t i = 0; i < size; i++) chain.order[i] = i;
        cf_factors factors = {.node = fronts};
        status = cf_dissect(&(cf_subsystem){.chain = &chain, .pool = pool, .last = size}, &factors);
        for (int32_t f = 0; status == CF_OK && f < factors.front_count; f++) {
            parents[f] = factors.fronts[f].parent;
            first_descendants[f] = factors.fronts[f].first_descendant;
        }
        *front_count = factors.front_count;
        free(factors.fronts);
    }
    free(empty_ptr);
    free(scratch);
    return status;
}

typedef struct {
    int32_t pivots, size;
    int64_t stride; /* of its table, a whole number of tiles */
    const int32_t *indices;
} front_shape;

CF_INLINE front_shape get_shape(const cf_assembly_tree *tree, int32_t f) {
    const int32_t size = (int32_t)(tree->index_ptr[f + 1] - tree->index_ptr[f]);
    return (front_shape){tree->starts[f + 1] - tree->starts[f], size,
                         (size / TILE_COLUMNS + 1) * TILE_COLUMNS,
                         tree->indices + tree->index_ptr[f]};
}

/* Applies the pivots from `begin` to `end` to the upper triangle in TILE_ROWS rows from `first`. */
CF_INLINE void apply_pivots(double *table, front_shape front, int32_t first, int32_t begin,
                            int32_t end) {
    double *rows = table + first * front.stride;
    for (int32_t j = first - first % TILE_COLUMNS; j < front.size; j += TILE_COLUMNS) {
        cf_lanes tile[TILE_ROWS][2];
        for (int i = 0; i < TILE_ROWS; i++)
            for (int h = 0; h < 2; h++) tile[i][h] = ((cf_lanes *)(rows + i * front.stride + j))[h];
        for (int32_t k = begin; k < end; k++) {
            const double *pivot_row = table + k * front.stride;
            for (int i = 0; i < TILE_ROWS; i++)
                for (int h = 0; h < 2; h++)
                    tile[i][h] -= pivot_row[first + i] * ((const cf_lanes *)(pivot_row + j))[h];
        }
        for (int i = 0; i < TILE_ROWS; i++)
            for (int h = 0; h < 2; h++) ((cf_lanes *)(rows + i * front.stride + j))[h] = tile[i][h];
    }
}

/* Turns row k into a row of Lᵀ, and applies it to the rest of its tile, which ends at row `end`. */
CF_INLINE void eliminate_pivot(double *table, front_shape front, int32_t k, int32_t end,
                               double dropped_pivot) {
    double *restrict pivot_row = table + k * front.stride;
    pivot_row[k] = sqrt(pivot_row[k] > 0 ? pivot_row[k] : dropped_pivot);
    const double inverse = 1 / pivot_row[k];
    for (int32_t j = k + 1; j < front.size; j++) pivot_row[j] *= inverse;
    for (int32_t i = k + 1; i < end && i < front.size; i++) {
        double *restrict row = table + i * front.stride;
        for (int32_t j = i; j < front.size; j++) row[j] -= pivot_row[i] * pivot_row[j];
    }
}

typedef struct {
    cf_thread_pool *pool;
    const cf_assembly_tree *tree;
    double dropped_pivot, *factor;
    double **tables; /* each front, from its elimination until its parent has added it */
    int32_t *local;  /* by unknown: its index in the current front; then as many for scratch */
    cf_status status;
} factorisation;

/* Adds what the elimination of `child` has left on its later unknowns. */
CF_INLINE void add_child(const factorisation *job, double *table, int64_t stride, int32_t child) {
    const front_shape shape = get_shape(job->tree, child);
    int32_t *targets = job->local + job->tree->starts[job->tree->front_count];
    for (int32_t j = shape.pivots; j < shape.size; j++) targets[j] = job->local[shape.indices[j]];
    for (int32_t i = shape.pivots; i < shape.size; i++) {
        const double *source = job->tables[child] + i * shape.stride;
        double *row = table + targets[i] * stride;
        for (int32_t j = i; j < shape.size; j++) row[targets[j]] += source[j];
    }
    free(job->tables[child]);
    job->tables[child] = NULL;
}

CF_INLINE cf_status factorise_front(const factorisation *job, int32_t f) {
    const cf_assembly_tree *tree = job->tree;
    const front_shape front = get_shape(tree, f);
    const size_t row_bytes = (size_t)front.size * sizeof(double);
    double *rows = job->factor + tree->offsets[f];
    double *table = job->tables[f] = calloc((size_t)(front.stride * front.stride), sizeof *table);
    if (!table) return CF_NO_MEMORY;
    for (int64_t i = 0; i < front.pivots; i++)
        memcpy(table + i * front.stride, rows + i * front.size, row_bytes);
    for (int32_t i = 0; i < front.size; i++) job->local[front.indices[i]] = i;
    for (int32_t child = f - 1; child >= tree->first_descendants[f];
         child = tree->first_descendants[child] - 1)
        add_child(job, table, front.stride, child);
    for (int32_t begin = 0; begin < front.pivots; begin += PANEL_SIZE) {
        const int32_t end = front.pivots - begin > PANEL_SIZE ? begin + PANEL_SIZE : front.pivots;
        for (int32_t i = begin; i < front.size; i += TILE_ROWS) {
            if (i > begin) apply_pivots(table, front, i, begin, i < end ? i : end);
            for (int32_t k = i; k < end && k < i + TILE_ROWS; k++)
                eliminate_pivot(table, front, k, i + TILE_ROWS, job->dropped_pivot);
        }
        cf_count_work(job->pool, (front.size - begin) * front.stride);
        if (cf_check_interrupt(job->pool)) return CF_INTERRUPTED;
    }
    for (int64_t i = 0; i < front.pivots; i++)
        memcpy(rows + i * front.size, table + i * front.stride, row_bytes);
    return CF_OK;
}

CF_TASK(factorise_fronts) {
    factorisation *job = argument;
    for (int32_t f = 0; f < job->tree->front_count && job->status == CF_OK; f++)
        job->status = factorise_front(job, f);
}

cf_status cf_compute_cholesky(cf_thread_pool *pool, const cf_assembly_tree *tree,
                              double dropped_pivot, double *factor) {
    const size_t size = (size_t)tree->starts[tree->front_count];
    double **tables = calloc((size_t)tree->front_count, sizeof *tables);
    int32_t *local = malloc((2 * size + 1) * sizeof *local);
    factorisation job = {pool, tree, dropped_pivot, factor, tables, local, CF_OK};
    if (tables && local) CF_SELECT_TASK(pool, factorise_fronts)(&job, 0, 1);
    else job.status = CF_NO_MEMORY;
    for (int32_t f = 0; tables && f < tree->front_count; f++) free(tables[f]);
    free(tables);
    free(local);
    return job.status;
}

typedef struct {
    cf_thread_pool *pool;
    const cf_assembly_tree *tree;
    const double *factor;
    int64_t width;
    double *x, *part; /* `part` holds the rows of `x` in the current front */
    cf_status status;
} substitution;

CF_INLINE void substitute_lower_front(const substitution *job, int32_t f, int64_t width) {
    const front_shape front = get_shape(job->tree, f);
    const double *restrict row = job->factor + job->tree->offsets[f];
    double *restrict part = job->part, *restrict x = job->x;
    for (int32_t j = 0; j < front.size; j++)
        for (int64_t c = 0; c < width; c++) part[j * width + c] = x[front.indices[j] * width + c];
    for (int32_t k = 0; k < front.pivots; k++, row += front.size) {
        double *restrict solved = x + front.indices[k] * width;
        for (int64_t c = 0; c < width; c++) solved[c] = part[k * width + c] / row[k];
        for (int32_t j = k + 1; j < front.size; j++)
            for (int64_t c = 0; c < width; c++) part[j * width + c] -= row[j] * solved[c];
    }
    for (int32_t j = front.pivots; j < front.size; j++)
        for (int64_t c = 0; c < width; c++) x[front.indices[j] * width + c] = part[j * width + c];
}

CF_TASK(substitute_lower) {
    substitution *job = argument;
    for (int32_t f = 0; f < job->tree->front_count && job->status == CF_OK; f++) {
        if (job->width == 1) { /* a constant width vectorises the loop along each row */
            substitute_lower_front(job, f, 1);
            continue;
        }
        substitute_lower_front(job, f, job->width);
        cf_count_work(job->pool, job->width * (job->tree->offsets[f + 1] - job->tree->offsets[f]));
        if (cf_check_interrupt(job->pool)) job->status = CF_INTERRUPTED;
    }
}

CF_TASK(substitute_upper) {
    const substitution *job = argument;
    double *restrict part = job->part;
    for (int32_t f = job->tree->front_count - 1; f >= 0; f--) {
        const front_shape front = get_shape(job->tree, f);
        for (int32_t j = 0; j < front.size; j++) part[j] = job->x[front.indices[j]];
        for (int32_t k = front.pivots - 1; k >= 0; k--) {
            const double *row = job->factor + job->tree->offsets[f] + (int64_t)k * front.size;
            cf_lanes partial = {0};
            int32_t j = front.size;
            for (; j - 4 > k; j -= 4)
                partial += *(const cf_lanes *)(row + j - 4) * *(const cf_lanes *)(part + j - 4);
            double sum = (partial[0] + partial[2]) + (partial[1] + partial[3]);
            while (--j > k) sum += row[j] * part[j];
            job->x[front.indices[k]] = part[k] = (part[k] - sum) / row[k];
        }
    }
}

static cf_status run_substitution(cf_task task, substitution job) {
    int64_t max_size = 1;
    for (int32_t f = 0; f < job.tree->front_count; f++)
        if (get_shape(job.tree, f).size > max_size) max_size = get_shape(job.tree, f).size;
    job.part = malloc((size_t)(max_size * job.width) * sizeof *job.part);
    if (!job.part) return CF_NO_MEMORY;
    task(&job, 0, 1);
    free(job.part);
    return job.status;
}

cf_status cf_solve_lower(cf_thread_pool *pool, const cf_assembly_tree *tree, const double *factor,
                         int64_t width, double *x) {
    return run_substitution(CF_SELECT_TASK(pool, substitute_lower),
                            (substitution){pool, tree, factor, width, x, NULL, CF_OK});
}

cf_status cf_solve_upper(cf_thread_pool *pool, const cf_assembly_tree *tree, const double *factor,
                         double *x) {
    return run_substitution(CF_SELECT_TASK(pool, substitute_upper),
                            (substitution){pool, tree, factor, 1, x, NULL, CF_OK});
}
