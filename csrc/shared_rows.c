/* Groups a model's rows into strips, and estimates from a sample whether that pays. */
#include "shared_rows.h"
#include "hash_table.h"

/* The sample holds about this many of a block's rows, and at most this fraction. */
#define SAMPLE_ROWS 2000
#define MAX_SAMPLE_FRACTION 0.05

/* The costs of a sweep, relative to that of one entry in CSR format. */
#define CSR_ROW_COST 3.5
#define LANE_COST 1.5
#define STRIP_COST 8.0
#define LOCAL_ENTRY_COST 0.8
#define SCATTERED_ENTRY_COST 2.0

#define INITIAL_TABLE_BITS 10
#define CACHE_BITS 9

/* A recent row's pattern and strip. Most rows match one, and need no hash table. */
typedef struct {
    int64_t begin, length; /* of the pattern's entries; the length is 0 if unused */
    int32_t pattern, strip;
    uint32_t group; /* base / CF_STRIP_WIDTH */
} cache_entry;

/* A pattern is identified by its first row. */
typedef struct {
    cf_dynamics model;
    cf_hash_table patterns; /* from a pattern's hash to the pattern */
    cf_hash_table strips;   /* from a pattern and a group to the index of the strip */
    int64_t entry_count;    /* summed over the strips */
    uint64_t max_sampled_hash;
    double entry_cost, max_cost;
    cache_entry cache[1 << CACHE_BITS];
} strip_search;

CF_INLINE uint64_t get_bits(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static uint64_t hash_pattern(const cf_dynamics *model, int64_t begin, int64_t end) {
    uint64_t hash = 0;
    for (int64_t k = begin; k < end; k++) {
        const uint32_t offset = (uint32_t)(model->successors[k] - model->successors[begin]);
        hash = (hash << 13 | hash >> 51) + get_bits(model->probabilities[k]) +
               offset * CF_HASH_MULTIPLIER;
    }
    return hash ? hash : 1;
}

typedef int32_t index_lanes __attribute__((vector_size(16), aligned(4), may_alias));
typedef int64_t index_lane_pairs __attribute__((vector_size(16)));

/* Whether the `length` entries from `begin` and from `other` have the same pattern. */
CF_INLINE bool match_patterns(const cf_dynamics *model, int64_t begin, int64_t other,
                              int64_t length) {
    const int32_t *columns = model->successors + begin, *other_columns = model->successors + other;
    const double *weights = model->probabilities + begin;
    const double *other_weights = model->probabilities + other;
    const int32_t shift = columns[0] - other_columns[0];
    if (length < 4) {
        /* These three indices cover every entry, without a branch on the length. */
        const int64_t middle = length / 2, last = length - 1;
        return columns[middle] - other_columns[middle] == shift &&
               columns[last] - other_columns[last] == shift &&
               get_bits(weights[0]) == get_bits(other_weights[0]) &&
               get_bits(weights[middle]) == get_bits(other_weights[middle]) &&
               get_bits(weights[last]) == get_bits(other_weights[last]);
    }
    index_lanes column_bits = {0};
    cf_lane_bits weight_bits = {0};
    for (int64_t next = 0; next < length; next += 4) {
        const int64_t k = next < length - 4 ? next : length - 4;
        column_bits |= shift ^ (*(const index_lanes *)(columns + k) -
                                *(const index_lanes *)(other_columns + k));
        weight_bits |=
            *(const cf_lane_bits *)(weights + k) ^ *(const cf_lane_bits *)(other_weights + k);
    }
    const index_lane_pairs pairs = (index_lane_pairs)column_bits;
    return !(pairs[0] | pairs[1] | weight_bits[0] | weight_bits[1] | weight_bits[2] |
             weight_bits[3]);
}

/* Loads the pattern of `row` into `cached`. Returns false if allocation fails. */
static bool find_pattern(strip_search *search, int32_t row, cache_entry *cached) {
    const cf_dynamics *model = &search->model;
    const int64_t begin = cf_row_offset(model, row), length = cf_row_offset(model, row + 1) - begin;
    const uint64_t hash = hash_pattern(model, begin, begin + length);
    const int32_t pattern = cf_hash_get_or_insert(&search->patterns, hash, row);
    if (pattern < 0) return false;
    const int64_t other = cf_row_offset(model, pattern);
    const bool is_collision = cf_row_offset(model, pattern + 1) - other != length ||
                              !match_patterns(model, begin, other, length);
    *cached = (cache_entry){is_collision ? begin : other, length, is_collision ? row : pattern,
                            .group = UINT32_MAX};
    return true;
}

CF_INLINE double compute_strip_cost(const strip_search *search) {
    return STRIP_COST * (double)search->strips.count +
           search->entry_cost * (double)search->entry_count;
}

/* Loads the strip of `group` into `cached`. Returns false if allocation fails, or if the strips
 * exceed `max_cost`. */
CF_INLINE bool find_strip(strip_search *search, uint32_t group, cache_entry *cached) {
    const uint64_t key = (uint64_t)(cached->pattern + 1) << 32 | group;
    const int32_t new_strip = (int32_t)search->strips.count;
    cached->strip = cf_hash_get_or_insert(&search->strips, key, new_strip);
    cached->group = group;
    if (cached->strip != new_strip) return cached->strip >= 0;
    search->entry_count += cached->length;
    return compute_strip_cost(search) <= search->max_cost;
}

/* Assigns the rows from `first` to `last` to lanes; if `row_to_lane` is NULL, only a sample. The
 * sample is chosen by what the rows of a strip have in common, so it holds whole strips. Returns
 * the row at which the search failed, or `last`. */
CF_INLINE int32_t assign_lanes(strip_search *search, int32_t first, int32_t last,
                               int32_t *row_to_lane) {
    const cf_dynamics model = search->model;
    int64_t end = cf_row_offset(&model, first);
    for (int32_t row = first; row < last; row++) {
        const int64_t begin = end;
        end = cf_row_offset(&model, row + 1);
        const uint32_t base = (uint32_t)model.successors[begin], group = base / CF_STRIP_WIDTH;
        const uint64_t span = (uint64_t)((uint32_t)model.successors[end - 1] - base);
        const uint64_t strip_hash = ((span << 32) + group + 1) * CF_HASH_MULTIPLIER;
        if (!row_to_lane && strip_hash > search->max_sampled_hash) continue;
        const uint64_t summary = span + get_bits(model.probabilities[begin]) +
                                 3 * get_bits(model.probabilities[end - 1]);
        cache_entry *cached = &search->cache[summary * CF_HASH_MULTIPLIER >> (64 - CACHE_BITS)];
        const bool is_hit = cached->length == end - begin &&
                            match_patterns(&model, begin, cached->begin, end - begin);
        if (!is_hit && !find_pattern(search, row, cached)) return row;
        if (cached->group != group && !find_strip(search, group, cached)) return row;
        if (row_to_lane)
            row_to_lane[row] = cached->strip * CF_STRIP_WIDTH + (int32_t)(base % CF_STRIP_WIDTH);
    }
    return last;
}

static bool store_strips(const strip_search *search, cf_strip_block *block) {
    const cf_dynamics *model = &search->model;
    const size_t count = (size_t)search->strips.count;
    *block = (cf_strip_block){cf_allocate((count + 1) * sizeof(cf_strip)), search->strips.count,
                              search->entry_count,
                              cf_allocate((count + 1) * CF_STRIP_WIDTH * sizeof(double))};
    if (!block->strips || !block->lane_values) return false;
    for (int64_t i = 0; i < (int64_t)1 << search->strips.bits; i++) {
        const cf_hash_entry entry = search->strips.entries[i];
        if (!entry.key) continue;
        const int32_t row = (int32_t)(entry.key >> 32) - 1;
        const int32_t first_base = (int32_t)(uint32_t)entry.key * CF_STRIP_WIDTH;
        block->strips[entry.value] =
            (cf_strip){row, first_base - model->successors[cf_row_offset(model, row)]};
    }
    return true;
}

typedef struct {
    const cf_dynamics *model;
    double min_speedup;
    cf_shared_rows *shared; /* NULL for an estimate */
    struct {
        double speedup; /* 0 on failure */
        int64_t work;
    } results[CF_MAX_THREADS];
} search_job;

CF_TASK(search_block) {
    search_job *job = argument;
    const cf_dynamics *model = job->model;
    const int32_t first = model->state_ptr[cf_find_block_start(model, block, blocks)];
    const int32_t last = model->state_ptr[cf_find_block_start(model, block + 1, blocks)];
    const int64_t entries = cf_row_offset(model, last) - cf_row_offset(model, first);
    const double csr_cost = (double)entries + CSR_ROW_COST * (last - first);
    const double lane_cost = LANE_COST * (last - first);
    const double sample_fraction = fmin(SAMPLE_ROWS / (last - first + 1.0), MAX_SAMPLE_FRACTION);
    const double fraction = job->shared ? 1 : sample_fraction;
    const double max_strip_cost = csr_cost / job->min_speedup - lane_cost;
    const double max_addressable_cost = STRIP_COST * (INT32_MAX / CF_STRIP_WIDTH - 1);
    const bool is_scattered =
        cf_is_scattered(model->successors, cf_state_offset(model, model->states), model->states);
    strip_search search = {.model = *model,
                           .entry_cost = is_scattered ? SCATTERED_ENTRY_COST : LOCAL_ENTRY_COST,
                           .max_sampled_hash = (uint64_t)(sample_fraction * 0x1p64),
                           .max_cost = fraction * fmin(max_strip_cost, max_addressable_cost)};
    if (cf_hash_resize(&search.patterns, INITIAL_TABLE_BITS) &&
        cf_hash_resize(&search.strips, INITIAL_TABLE_BITS)) {
        const int32_t stop = job->shared
                                 ? assign_lanes(&search, first, last, job->shared->row_to_lane)
                                 : assign_lanes(&search, first, last, NULL);
        const double cost = lane_cost + compute_strip_cost(&search) / fraction;
        job->results[block].work = job->shared ? entries : stop - first;
        if (stop == last && (!job->shared || store_strips(&search, &job->shared->blocks[block])))
            job->results[block].speedup = entries ? csr_cost / cost : INFINITY;
    }
    free(search.patterns.entries);
    free(search.strips.entries);
}

/* Returns the speed-up of the slowest block. */
static double run_search(cf_thread_pool *pool, search_job *job) {
    const int64_t entries = cf_state_offset(job->model, job->model->states);
    const int blocks =
        cf_run_parallel(pool, entries, CF_MAX_THREADS, CF_SELECT_TASK(pool, search_block), job);
    if (job->shared) job->shared->block_count = blocks;
    double speedup = INFINITY;
    for (int block = 0; block < blocks; block++) {
        speedup = fmin(speedup, job->results[block].speedup);
        cf_count_work(pool, job->results[block].work);
    }
    return speedup;
}

double cf_estimate_shared_speedup(cf_thread_pool *pool, const cf_dynamics *model,
                                  double min_speedup) {
    return run_search(pool, &(search_job){.model = model, .min_speedup = min_speedup});
}

cf_shared_rows *cf_shared_rows_new(cf_thread_pool *pool, const cf_dynamics *model,
                                   double min_speedup) {
    cf_shared_rows *shared = calloc(1, sizeof *shared);
    if (!shared) return NULL;
    const size_t padded_length = (size_t)model->states + 2 * CF_STRIP_WIDTH;
    shared->row_to_lane = cf_allocate((size_t)model->state_ptr[model->states] * sizeof(int32_t));
    shared->padded_values = cf_allocate(padded_length * sizeof(double));
    search_job job = {.model = model, .min_speedup = min_speedup, .shared = shared};
    if (shared->row_to_lane && shared->padded_values && run_search(pool, &job) > 0) return shared;
    cf_shared_rows_free(shared);
    return NULL;
}

void cf_shared_rows_free(cf_shared_rows *shared) {
    if (!shared) return;
    for (int block = 0; block < shared->block_count; block++) {
        free(shared->blocks[block].strips);
        free(shared->blocks[block].lane_values);
    }
    free(shared->row_to_lane);
    free(shared->padded_values);
    free(shared);
}
