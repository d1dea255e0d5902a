/* Rows that are equal, or equal up to a shift of their successors, are evaluated together.
 *
 * A row's pattern is its probabilities and the offsets of its successors from the first, which is
 * its base. A strip holds one pattern at CF_STRIP_WIDTH consecutive bases, so its expected values
 * take one contiguous vector load per entry. Each row maps to a lane of a strip. Equal rows, as
 * with a post-decision state, map to the same lane. Each thread's block has its own strips. */
#ifndef CMDPFAST_SHARED_ROWS_H
#define CMDPFAST_SHARED_ROWS_H

#include "internal.h"

#define CF_STRIP_WIDTH 8

/* Lane j holds the model's `row`, with shift + j added to each successor. */
typedef struct {
    int32_t row, shift;
} cf_strip;

typedef struct {
    cf_strip *strips;
    int64_t strip_count, entry_count; /* the second is summed over the strips */
    double *lane_values;              /* (strip_count, CF_STRIP_WIDTH) */
} cf_strip_block;

struct cf_shared_rows {
    int32_t *row_to_lane;  /* an index into the `lane_values` of the row's block */
    double *padded_values; /* with CF_STRIP_WIDTH zeros at each end, for lanes that have no row */
    int block_count;
    cf_strip_block blocks[CF_MAX_THREADS];
};

#endif
