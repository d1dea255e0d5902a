/* Products of selected rows of a Kronecker product with dense matrices, and Richardson steps. */
#include "kronecker.h"

/* From this many dense columns, threads split the columns instead of the rows. */
#define MIN_SPLIT_COLUMNS 1024

#define RECENT_KEY_COUNT 128
#define MARKING_BATCH 8

int64_t cf_expand_kronecker_row(const cf_kronecker_rows *matrix, int64_t item, int32_t *columns,
                                double *probabilities) {
    int64_t width = 1;
    columns[0] = 0;
    probabilities[0] = 1;
    for (int k = 0; k < matrix->factor_count; k++) {
        const cf_factor *factor = &matrix->factors[k];
        const int64_t begin = factor->ptr[factor->selected[item]],
                      length = factor->ptr[factor->selected[item] + 1] - begin;
        /* Going backwards, no entry is overwritten before it is read. */
        for (int64_t i = width; i--;) {
            const int32_t column = columns[i] * factor->column_count;
            const double probability = probabilities[i];
            for (int64_t j = 0; j < length; j++) {
                columns[i * length + j] = column + factor->columns[begin + j];
                probabilities[i * length + j] = probability * factor->probabilities[begin + j];
            }
        }
        width *= length;
    }
    return width;
}

void cf_find_row_patterns(int32_t rows, const int64_t *ptr, const int32_t *columns,
                          int32_t *patterns) {
    for (int32_t row = 0; row < rows; row++) {
        const int64_t width = ptr[row + 1] - ptr[row];
        const bool repeats =
            row && width == ptr[row] - ptr[row - 1] &&
            !memcmp(columns + ptr[row - 1], columns + ptr[row], (size_t)width * sizeof *columns);
        patterns[row] = repeats ? patterns[row - 1] : row;
    }
}

void cf_kronecker_expand(const cf_kronecker_rows *matrix, int32_t *columns, double *probabilities) {
    for (int64_t item = 0; item < matrix->count; item++) {
        const int64_t width = cf_expand_kronecker_row(matrix, item, columns, probabilities);
        for (int64_t k = 0; k < width; k++) {
            columns[k] += (int32_t)(matrix->blocks[item] * matrix->block_size);
            probabilities[k] = cf_max(probabilities[k], DBL_TRUE_MIN); /* it may have underflowed */
        }
        columns += width;
        probabilities += width;
    }
}

typedef struct {
    const cf_kronecker_rows *matrix;
    int64_t inner;
    const double *x;
    double *out, *const *scratch;
    cf_run_schedule runs;
    int copy_count; /* how many threads add to their own copy of `out` */
    int64_t work[CF_MAX_THREADS];
} product_job;

static int64_t estimate_work(const product_job *job) {
    return job->matrix->entries * ((job->inner + CF_VECTOR_LENGTH - 1) / CF_VECTOR_LENGTH);
}

static int64_t find_column_start(int64_t inner, int block, int blocks) {
    if (block == blocks) return inner;
    return cf_block_start(inner / CF_VECTOR_LENGTH, block, blocks) * CF_VECTOR_LENGTH;
}

static cf_status run_product(cf_thread_pool *pool, product_job *job, int blocks,
                             int64_t copy_length, cf_task task) {
    job->scratch = cf_get_scratch(pool, blocks, cf_row_scratch_length(job->matrix) + copy_length);
    if (!job->scratch) return CF_NO_MEMORY;
    cf_run_parallel(pool, estimate_work(job), blocks, task, job);
    for (int block = 0; block < blocks; block++) cf_count_work(pool, job->work[block]);
    return CF_OK;
}

CF_FUSED_TASK(multiply_block) {
    product_job *job = argument;
    const cf_kronecker_rows matrix = *job->matrix;
    const int64_t inner = job->inner;
    cf_dense_product product = {&matrix, inner, job->x, job->scratch[block], 0};
    const bool splits_columns = inner >= MIN_SPLIT_COLUMNS;
    const int64_t column = splits_columns ? find_column_start(inner, block, blocks) : 0,
                  end = splits_columns ? find_column_start(inner, block + 1, blocks) : inner;
    for (int64_t first = splits_columns ? 0 : block * CF_CHUNK_ROWS; first < matrix.count;
         first += (splits_columns ? 1 : blocks) * CF_CHUNK_ROWS)
        cf_multiply_chunk(&product, first, cf_min_index(first + CF_CHUNK_ROWS, matrix.count),
                          column, end, job->out + first * inner);
    job->work[block] = product.work;
}

static int compare_keys(const void *a, const void *b) {
    const int64_t left = *(const int64_t *)a, right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

bool cf_schedule_runs(cf_run_schedule *schedule, const cf_kronecker_rows *matrix, int64_t first,
                      int64_t last) {
    const int64_t count = (last - first + CF_RUN_ROWS - 1) / CF_RUN_ROWS;
    int64_t *keys = malloc((size_t)count * sizeof *keys + 1);
    *schedule = (cf_run_schedule){count, last, keys};
    if (!keys) return false;
    const bool has_factor = matrix && matrix->factor_count;
    for (int64_t run = 0, item = first; run < count; run++, item += CF_RUN_ROWS) {
        const int64_t row =
            has_factor ? matrix->factors[matrix->factor_count - 1].selected[item] : 0;
        keys[run] = row << 32 | item;
    }
    if (has_factor) qsort(keys, (size_t)count, sizeof *keys, compare_keys);
    return true;
}

/* Multiplies the rows from `item` that share its columns, of which there are at least
 * CF_VECTOR_LENGTH. The operand is gathered once. Returns the next row. */
CF_INLINE int64_t multiply_row_group(cf_dense_product *product, int64_t item, int64_t last,
                                     double *out) {
    const cf_kronecker_rows *matrix = product->matrix;
    const cf_sparse_row shared = cf_get_kronecker_row(matrix, item, NULL);
    const double *x = product->x + matrix->blocks[item] * matrix->block_size;
    const int64_t width = shared.end - shared.begin, tail = width - CF_VECTOR_LENGTH;
    double *gathered = product->scratch;
    for (int64_t k = 0; k < width; k++) gathered[k] = x[shared.columns[shared.begin + k]];
    /* The last vector ends with the row. It is zero where it overlaps the others. */
    const int64_t body = (width - 1) / CF_VECTOR_LENGTH * CF_VECTOR_LENGTH;
    const cf_lane_bits is_new = (cf_lane_bits)((cf_lane_bits){0, 1, 2, 3} >= body - tail);
    const cf_lanes last_vector = (cf_lanes)(*(const cf_lane_bits *)(gathered + tail) & is_new);
    do {
        const double *row = cf_get_probabilities(matrix, item);
        cf_lanes sum = last_vector * *(const cf_lanes *)(row + tail);
        for (int64_t k = 0; k < body; k += CF_VECTOR_LENGTH) {
            __builtin_prefetch(row + k + CF_ENTRIES_AHEAD);
            sum += *(const cf_lanes *)(gathered + k) * *(const cf_lanes *)(row + k);
        }
        out[item] = (sum[0] + sum[2]) + (sum[1] + sum[3]);
        product->work += width;
    } while (++item < last && cf_shares_columns(matrix, item - 1));
    return item;
}

CF_INLINE void multiply_run(cf_dense_product *product, int64_t item, int64_t last, double *out) {
    const cf_kronecker_rows *matrix = product->matrix;
    while (item < last) {
        if (matrix->factor_count == 1 && item + 1 < last && cf_shares_columns(matrix, item)) {
            const cf_sparse_row row = cf_get_kronecker_row(matrix, item, NULL);
            if (row.end - row.begin >= CF_VECTOR_LENGTH) {
                item = multiply_row_group(product, item, last, out);
                continue;
            }
        }
        out[item] = cf_multiply_row(matrix, item, product->x, product->scratch, &product->work);
        item++;
    }
}

CF_FUSED_TASK(multiply_vector_block) {
    product_job *job = argument;
    const cf_kronecker_rows matrix = *job->matrix;
    cf_dense_product product = {&matrix, 1, job->x, job->scratch[block], 0};
    for (int64_t k = 0, first, last; cf_get_run(&job->runs, block, blocks, k, &first, &last); k++)
        multiply_run(&product, first, last, job->out);
    job->work[block] = product.work;
}

cf_status cf_kronecker_multiply(cf_thread_pool *pool, const cf_kronecker_rows *matrix,
                                int64_t inner, const double *x, double *out) {
    product_job job = {.matrix = matrix, .inner = inner, .x = x, .out = out};
    const int blocks = cf_count_blocks(pool, estimate_work(&job), CF_MAX_THREADS);
    if (inner > 1)
        return run_product(pool, &job, blocks, 0, CF_SELECT_FUSED_TASK(pool, multiply_block));
    if (!cf_schedule_runs(&job.runs, matrix, 0, matrix->count)) return CF_NO_MEMORY;
    const cf_status status =
        run_product(pool, &job, blocks, 0, CF_SELECT_FUSED_TASK(pool, multiply_vector_block));
    free(job.runs.keys);
    return status;
}

/* Adds the contributions of rows `first` to `last` - 1 to columns `column` to `end` - 1. */
CF_INLINE void scatter_rows(product_job *job, int block, int64_t first, int64_t last,
                            int64_t column, int64_t end, double *out) {
    const cf_kronecker_rows matrix = *job->matrix;
    const int64_t inner = job->inner;
    int64_t entries = 0;
    for (int64_t item = first; item < last; item++) {
        const double *restrict source = job->x + item * inner, mass = source[0];
        if (inner == 1 && mass == 0) continue;
        const cf_sparse_row row = cf_get_kronecker_row(&matrix, item, job->scratch[block]);
        double *target = out + matrix.blocks[item] * matrix.block_size * inner;
        entries += row.end - row.begin;
        if (inner == 1) {
            for (int64_t k = row.begin; k < row.end; k++)
                target[row.columns[k]] += row.probabilities[k] * mass;
            continue;
        }
        for (int64_t k = row.begin; k < row.end; k++) {
            double *restrict line = target + row.columns[k] * inner;
            const double probability = row.probabilities[k];
            for (int64_t j = column; j < end; j++) line[j] += probability * source[j];
        }
    }
    job->work[block] += entries * ((end - column + CF_VECTOR_LENGTH - 1) / CF_VECTOR_LENGTH);
}

static int64_t get_output_length(const product_job *job) {
    return job->matrix->block_count * job->matrix->block_size * job->inner;
}

static double *get_output_copy(const product_job *job, int block) {
    return block ? job->scratch[block] + cf_row_scratch_length(job->matrix) : job->out;
}

/* The first row of a thread's share, moved forwards so that no block of columns is split. */
static int64_t find_row_start(const cf_kronecker_rows *matrix, int block, int blocks) {
    int64_t item = cf_block_start(matrix->count, block, blocks);
    while (item && item < matrix->count && matrix->blocks[item] == matrix->blocks[item - 1]) item++;
    return item;
}

/* Threads write to separate copies, to separate dense columns, or to separate blocks. */
CF_FUSED_TASK(scatter_block) {
    product_job *job = argument;
    const cf_kronecker_rows *matrix = job->matrix;
    const int64_t inner = job->inner;
    if (job->copy_count) {
        double *out = get_output_copy(job, block);
        memset(out, 0, (size_t)get_output_length(job) * sizeof *out);
        for (int64_t first = block * CF_RUN_ROWS; first < matrix->count;
             first += blocks * CF_RUN_ROWS)
            scatter_rows(job, block, first, cf_min_index(first + CF_RUN_ROWS, matrix->count), 0,
                         inner, out);
    } else if (inner >= MIN_SPLIT_COLUMNS) {
        scatter_rows(job, block, 0, matrix->count, find_column_start(inner, block, blocks),
                     find_column_start(inner, block + 1, blocks), job->out);
    } else {
        scatter_rows(job, block, find_row_start(matrix, block, blocks),
                     find_row_start(matrix, block + 1, blocks), 0, inner, job->out);
    }
}

CF_FUSED_TASK(sum_copies_block) {
    const product_job *job = argument;
    const int64_t first = cf_block_start(get_output_length(job), block, blocks),
                  last = cf_block_start(get_output_length(job), block + 1, blocks);
    double *restrict out = job->out;
    for (int other = 1; other < job->copy_count; other++) {
        const double *copy = get_output_copy(job, other);
        for (int64_t i = first; i < last; i++) out[i] += copy[i];
    }
}

cf_status cf_kronecker_multiply_transposed(cf_thread_pool *pool, const cf_kronecker_rows *matrix,
                                           int64_t inner, const double *x, double *out) {
    product_job job = {.matrix = matrix, .inner = inner, .x = x, .out = out};
    const int64_t length = get_output_length(&job), work = estimate_work(&job);
    const cf_task scatter = CF_SELECT_FUSED_TASK(pool, scatter_block);
    int blocks = cf_count_blocks(pool, work, CF_MAX_THREADS);
    if (inner >= MIN_SPLIT_COLUMNS || (matrix->sorted && matrix->block_count >= blocks)) {
        memset(out, 0, (size_t)length * sizeof *out);
        return run_product(pool, &job, blocks, 0, scatter);
    }
    job.copy_count = blocks = cf_count_blocks(pool, work, cf_max_copies(work / 4, length, blocks));
    const cf_status status = run_product(pool, &job, blocks, blocks > 1 ? length : 0, scatter);
    if (!status)
        cf_run_parallel(pool, length, blocks, CF_SELECT_FUSED_TASK(pool, sum_copies_block), &job);
    return status;
}

typedef struct {
    const cf_kronecker_rows *matrix;
    uint8_t *marks;
    double *const *scratch;
    int64_t work[CF_MAX_THREADS];
} marking_job;

/* Columns are loaded in batches, since a load may wait for the address of every earlier store. */
CF_INLINE void mark_row(const cf_sparse_row *row, uint8_t *marks) {
    for (int64_t k = row->begin; k < row->end; k += MARKING_BATCH) {
        int32_t columns[MARKING_BATCH];
#pragma GCC unroll 8
        for (int j = 0; j < MARKING_BATCH; j++)
            columns[j] = row->columns[cf_min_index(k + j, row->end - 1)];
#pragma GCC unroll 8
        for (int j = 0; j < MARKING_BATCH; j++)
            __atomic_store_n(marks + columns[j], 1, __ATOMIC_RELAXED);
    }
}

/* With one factor, a row is skipped if a recent one had the same block and the same columns. */
static void mark_block(void *argument, int block, int blocks) {
    marking_job *job = argument;
    const cf_kronecker_rows matrix = *job->matrix;
    const int64_t last = cf_block_start(matrix.count, block + 1, blocks);
    int64_t recent_keys[RECENT_KEY_COUNT], entries = 0;
    memset(recent_keys, -1, sizeof recent_keys);
    for (int64_t item = cf_block_start(matrix.count, block, blocks); item < last; item++) {
        const uint32_t column_block = (uint32_t)matrix.blocks[item];
        if (matrix.factor_count == 1) {
            const int64_t pattern = matrix.factors->patterns[matrix.factors->selected[item]],
                          key = pattern << 32 | column_block;
            if (recent_keys[column_block % RECENT_KEY_COUNT] == key) continue;
            recent_keys[column_block % RECENT_KEY_COUNT] = key;
        }
        const cf_sparse_row row = cf_get_kronecker_row(&matrix, item, job->scratch[block]);
        mark_row(&row, job->marks + column_block * matrix.block_size);
        entries += row.end - row.begin;
    }
    job->work[block] = entries;
}

cf_status cf_mark_kronecker_columns(cf_thread_pool *pool, const cf_kronecker_rows *matrix,
                                    uint8_t *marks) {
    const int blocks = cf_count_blocks(pool, matrix->entries, CF_MAX_THREADS);
    marking_job job = {.matrix = matrix, .marks = marks};
    job.scratch = cf_get_scratch(pool, blocks, cf_row_scratch_length(matrix));
    if (!job.scratch) return CF_NO_MEMORY;
    cf_run_parallel(pool, matrix->entries, blocks, mark_block, &job);
    for (int block = 0; block < blocks; block++) cf_count_work(pool, job.work[block]);
    return CF_OK;
}

typedef struct {
    int64_t rows, columns, out_columns;
    const double *x;
    double *out;
} transpose_job;

static void transpose_block(void *argument, int block, int blocks) {
    const transpose_job job = *(const transpose_job *)argument;
    const int64_t last = cf_block_start(job.columns, block + 1, blocks);
    for (int64_t column = cf_block_start(job.columns, block, blocks); column < last; column++) {
        double *line = job.out + column * job.out_columns;
        for (int64_t row = 0; row < job.out_columns; row++)
            line[row] = row < job.rows ? job.x[row * job.columns + column] : 0;
    }
}

void cf_transpose_and_pad(cf_thread_pool *pool, int64_t rows, int64_t columns, const double *x,
                          int64_t out_columns, double *out) {
    transpose_job job = {rows, columns, out_columns, x, out};
    cf_run_parallel(pool, columns * out_columns, CF_MAX_THREADS, transpose_block, &job);
}

typedef struct {
    int64_t length;
    const double *rhs, *x;
    double shift, discount, atol, rtol, *product;
    cf_step_result results[CF_MAX_THREADS];
} step_job;

CF_FUSED_TASK(finish_step_block) {
    step_job *job = argument;
    const double *rhs = job->rhs, *x = job->x;
    const double shift = job->shift, discount = job->discount, atol = job->atol, rtol = job->rtol;
    const int64_t last = cf_block_start(job->length, block + 1, blocks);
    double *product = job->product, total = 0, norm = 0, largest = 0, magnitude = 0;
    double low = INFINITY, high = -INFINITY;
#pragma omp simd reduction(+ : total, norm) reduction(max : largest, high, magnitude)              \
    reduction(min : low)
    for (int64_t i = cf_block_start(job->length, block, blocks); i < last; i++) {
        const double value = rhs[i] - shift + discount * product[i], change = value - x[i];
        const double size = fabs(change) / (atol + rtol * fabs(value));
        product[i] = value;
        total += change;
        norm += fabs(change);
        largest = size > largest ? size : largest;
        low = change < low ? change : low;
        high = change > high ? change : high;
        magnitude = fabs(value) > magnitude ? fabs(value) : magnitude;
    }
    job->results[block] = (cf_step_result){total, norm, largest, low, high, magnitude};
}

cf_step_result cf_finish_richardson_step(cf_thread_pool *pool, int64_t length, const double *rhs,
                                         double shift, double discount, const double *x,
                                         double atol, double rtol, double *product) {
    step_job job = {length, rhs, x, shift, discount, atol, rtol, product, {{0}}};
    const int blocks = cf_run_parallel(pool, length, CF_MAX_THREADS,
                                       CF_SELECT_FUSED_TASK(pool, finish_step_block), &job);
    cf_step_result result = {.low = INFINITY, .high = -INFINITY};
    for (int block = 0; block < blocks; block++) {
        result.total += job.results[block].total;
        result.norm += job.results[block].norm;
        result.largest = cf_max(job.results[block].largest, result.largest);
        result.low = -cf_max(-job.results[block].low, -result.low);
        result.high = cf_max(job.results[block].high, result.high);
        result.magnitude = cf_max(job.results[block].magnitude, result.magnitude);
    }
    return result;
}
