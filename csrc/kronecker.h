/* Rows of a Kronecker product, and their products with dense matrices. */
#ifndef CMDPFAST_KRONECKER_H
#define CMDPFAST_KRONECKER_H

#include "fused.h"

/* Rows are multiplied in chunks, by one tile of dense columns at a time. Neighbouring rows usually
 * share their columns, so the tile stays in the first-level cache. */
#define CF_CHUNK_ROWS 32
#define CF_TILE_VECTORS 4
#define CF_VECTOR_LENGTH 4

/* Rows with the same columns form a group, which loads each dense vector once. Its 12 sums and 4
 * operands fill the 16 registers. */
#define CF_GROUP_ROWS 4
#define CF_GROUP_VECTORS 3

#define CF_MIN_WIDE_ROW 8

/* Row widths often grow with the index, so threads take turns at groups of runs of rows. */
#define CF_RUN_ROWS 256
#define CF_MAX_GROUP_RUNS 32

/* The runs of a range of rows, sorted by the row of the last factor that each starts at. Runs that
 * read the same part of that factor then find it in the cache. */
typedef struct {
    int64_t count, last;
    int64_t *keys; /* the factor's row in the high 32 bits, and the run's first row in the low */
} cf_run_schedule;

/* `matrix` may be NULL. Returns false if allocation fails; otherwise `keys` must be freed. */
bool cf_schedule_runs(cf_run_schedule *schedule, const cf_kronecker_rows *matrix, int64_t first,
                      int64_t last);

/* Writes the range of a thread's run number `k`, or returns false if it has no more. */
CF_INLINE bool cf_get_run(const cf_run_schedule *schedule, int block, int blocks, int64_t k,
                          int64_t *first, int64_t *last) {
    const int64_t quarter = 1 + schedule->count / (4 * blocks);
    const int64_t group = quarter < CF_MAX_GROUP_RUNS ? quarter : CF_MAX_GROUP_RUNS;
    const int64_t run = (k / group * blocks + block) * group + k % group;
    if (run >= schedule->count) return false;
    *first = schedule->keys[run] & UINT32_MAX;
    *last = *first + CF_RUN_ROWS < schedule->last ? *first + CF_RUN_ROWS : schedule->last;
    return true;
}

/* Entries `begin` to `end` - 1 of the arrays, with columns relative to the row's block. */
typedef struct {
    const int32_t *columns;
    const double *probabilities;
    int64_t begin, end;
} cf_sparse_row;

/* The length of the scratch vector that `cf_get_kronecker_row` needs. */
CF_INLINE int64_t cf_row_scratch_length(const cf_kronecker_rows *matrix) {
    return 2 * matrix->max_width;
}

/* Writes the Kronecker product of the factors' rows for `item`, and returns its width. */
int64_t cf_expand_kronecker_row(const cf_kronecker_rows *matrix, int64_t item, int32_t *columns,
                                double *probabilities);

CF_INLINE cf_sparse_row cf_get_kronecker_row(const cf_kronecker_rows *matrix, int64_t item,
                                             double *scratch) {
    if (matrix->factor_count == 1) {
        const cf_factor *factor = matrix->factors;
        const int32_t row = factor->selected[item];
        const int64_t *ptr = factor->ptr + row;
        /* The first row with these columns is more likely to be in the cache. */
        if (ptr[1] - ptr[0] >= CF_MIN_WIDE_ROW)
            return (cf_sparse_row){factor->columns + factor->ptr[factor->patterns[row]],
                                   factor->probabilities + ptr[0], 0, ptr[1] - ptr[0]};
        return (cf_sparse_row){factor->columns, factor->probabilities, ptr[0], ptr[1]};
    }
    int32_t *columns = (int32_t *)(scratch + matrix->max_width);
    return (cf_sparse_row){columns, scratch, 0,
                           cf_expand_kronecker_row(matrix, item, columns, scratch)};
}

/* With one factor, the first probability of row `item`. */
CF_INLINE const double *cf_get_probabilities(const cf_kronecker_rows *matrix, int64_t item) {
    const cf_factor *factor = matrix->factors;
    return factor->probabilities + factor->ptr[factor->selected[item]];
}

/* The product of one row and a vector. Adds the entries that it reads to `work`. */
CF_INLINE double cf_multiply_row(const cf_kronecker_rows *matrix, int64_t item, const double *x,
                                 double *scratch, int64_t *work) {
    x += matrix->blocks[item] * matrix->block_size;
    if (!matrix->factor_count) return ++*work, x[0];
    const cf_sparse_row row = cf_get_kronecker_row(matrix, item, scratch);
    *work += row.end - row.begin;
    return cf_dot(row.columns, row.probabilities, row.begin, row.end, x);
}

/* A product with a row-major matrix of `inner` columns. */
typedef struct {
    const cf_kronecker_rows *matrix;
    int64_t inner;
    const double *x;
    double *scratch;
    int64_t work;
} cf_dense_product;

/* With one factor, whether row `item` has the same columns as the next. */
CF_INLINE bool cf_shares_columns(const cf_kronecker_rows *matrix, int64_t item) {
    const int32_t *patterns = matrix->factors->patterns, *selected = matrix->factors->selected;
    return (matrix->blocks[item] == matrix->blocks[item + 1]) &
           (patterns[selected[item]] == patterns[selected[item + 1]]);
}

/* Writes the height of each group of a chunk at its first row. Returns the number of groups. */
CF_INLINE int cf_find_row_groups(const cf_kronecker_rows *matrix, int64_t first, int64_t last,
                                 int *heights) {
    int count = 0;
    for (int64_t item = first; item < last; item += heights[item - first], count++) {
        int height = 1;
        while (matrix->factor_count == 1 && height < CF_GROUP_ROWS && item + height < last &&
               cf_shares_columns(matrix, item + height - 1))
            height++;
        heights[item - first] = height;
    }
    return count;
}

/* `height` rows from `item`, which have the same columns, times `vectors` vectors of columns. Both
 * are constants at each call, so that the sums stay in registers. */
CF_INLINE void cf_multiply_registers(cf_dense_product *product, int64_t item, int height,
                                     int64_t column, int vectors, double *out) {
    const cf_kronecker_rows *matrix = product->matrix;
    const int64_t inner = product->inner;
    const cf_sparse_row row = cf_get_kronecker_row(matrix, item, product->scratch);
    const int32_t *columns = row.columns + row.begin;
    const double *probabilities[CF_GROUP_ROWS] = {row.probabilities + row.begin};
#pragma GCC unroll 4
    for (int h = 1; h < height; h++) probabilities[h] = cf_get_probabilities(matrix, item + h);
    const double *x = product->x + matrix->blocks[item] * matrix->block_size * inner + column;
    cf_lanes sums[CF_GROUP_ROWS][CF_TILE_VECTORS] = {{{0}}};
    for (int64_t k = 0; k < row.end - row.begin; k++) {
        const cf_lanes *source = (const cf_lanes *)(x + columns[k] * inner);
#pragma GCC unroll 4
        for (int h = 0; h < height; h++)
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++) sums[h][v] += probabilities[h][k] * source[v];
    }
#pragma GCC unroll 4
    for (int h = 0; h < height; h++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) ((cf_lanes *)(out + h * inner + column))[v] = sums[h][v];
    product->work += (row.end - row.begin) * vectors * height;
}

CF_INLINE void cf_multiply_tile(cf_dense_product *product, int64_t first, int64_t last,
                                const int *heights, int64_t column, int vectors, double *out) {
    for (int64_t item = first; item < last; item += heights[item - first]) {
        double *target = out + (item - first) * product->inner;
        const int height = vectors > CF_GROUP_VECTORS ? 1 : heights[item - first];
        if (height == 4) cf_multiply_registers(product, item, 4, column, vectors, target);
        else if (height == 3) cf_multiply_registers(product, item, 3, column, vectors, target);
        else if (height == 2) cf_multiply_registers(product, item, 2, column, vectors, target);
        else cf_multiply_registers(product, item, 1, column, vectors, target);
    }
}

/* The same for fewer columns than one vector holds. */
CF_INLINE void cf_multiply_remainder(cf_dense_product *product, int64_t first, int64_t last,
                                     int64_t column, int64_t end, double *out) {
    const cf_kronecker_rows *matrix = product->matrix;
    const int64_t inner = product->inner;
    for (int64_t item = first; item < last; item++, out += inner) {
        const cf_sparse_row row = cf_get_kronecker_row(matrix, item, product->scratch);
        const double *x = product->x + matrix->blocks[item] * matrix->block_size * inner;
        for (int64_t j = column; j < end; j++) {
            double sum = 0;
            for (int64_t k = row.begin; k < row.end; k++)
                sum += row.probabilities[k] * x[row.columns[k] * inner + j];
            out[j] = sum;
        }
        product->work += row.end - row.begin;
    }
}

/* Columns `column` to `end` - 1 of rows `first` to `last` - 1. `out` points to row `first`.
 * With several dense columns, there are at most CF_CHUNK_ROWS rows. */
CF_INLINE void cf_multiply_chunk(cf_dense_product *product, int64_t first, int64_t last,
                                 int64_t column, int64_t end, double *out) {
    if (product->inner == 1) {
        int64_t work = 0;
        for (int64_t item = first; item < last; item++)
            out[item - first] =
                cf_multiply_row(product->matrix, item, product->x, product->scratch, &work);
        product->work += work;
        return;
    }
    int heights[CF_CHUNK_ROWS];
    const int group_count = cf_find_row_groups(product->matrix, first, last, heights);
    const int64_t max_vectors = group_count < last - first ? CF_GROUP_VECTORS : CF_TILE_VECTORS;
    while (end - column >= CF_VECTOR_LENGTH) {
        const int64_t remaining = (end - column) / CF_VECTOR_LENGTH;
        const int64_t vectors = remaining < max_vectors ? remaining : max_vectors;
        switch (vectors) {
        case 1:
            cf_multiply_tile(product, first, last, heights, column, 1, out);
            break;
        case 2:
            cf_multiply_tile(product, first, last, heights, column, 2, out);
            break;
        case 3:
            cf_multiply_tile(product, first, last, heights, column, 3, out);
            break;
        default:
            cf_multiply_tile(product, first, last, heights, column, CF_TILE_VECTORS, out);
        }
        column += vectors * CF_VECTOR_LENGTH;
    }
    if (column < end) cf_multiply_remainder(product, first, last, column, end, out);
}

#endif
