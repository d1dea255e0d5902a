/* GTH elimination (Grassmann, Taksar and Heyman, 1985): each pivot is the sum of its state's
 * outgoing probabilities, so there is no subtraction, and every entry has a small relative
 * error. */
#include "chain.h"

/* A band that takes more multiplications or entries than these is not eliminated. */
#define MAX_BAND_STEPS 2e10
#define MAX_BAND_ENTRIES 2e8

/* The finite substitute for an overflowed solution, which may be the next solve's initial guess. */
#define OVERFLOW_LIMIT 1e290

/* A product of two smaller entries may underflow. The lost path is negligible while the stationary
 * probabilities span fewer than MAX_UNSAFE_EXPONENT powers of two. */
#define MIN_SAFE_FACTOR 1e-150
#define MAX_UNSAFE_EXPONENT 900

/* The transition from i to j is transitions[i * stride + j], if they are at most `band` apart. The
 * exit probability of i is exits[i * exit_stride]. */
typedef struct {
    int32_t n, band;
    double *transitions, *exits;
    int64_t stride, exit_stride;
} band_matrix;

CF_INLINE band_matrix view_as_dense(double *table, int32_t n) {
    return (band_matrix){n, n, table, table + n, n + 1, n + 1};
}

CF_INLINE int32_t band_end(band_matrix t, int32_t k) {
    return t.n - k > t.band ? k + t.band + 1 : t.n;
}

CF_INLINE void eliminate_state(band_matrix t, int32_t k) {
    const int32_t end = band_end(t, k);
    const double *restrict pivot_row = t.transitions + k * t.stride,
                           exit_probability = t.exits[k * t.exit_stride];
    double pivot = 0;
    for (int32_t j = k + 1; j < end; j++) pivot += pivot_row[j];
    pivot += exit_probability;
    for (int32_t i = k + 1; i < end; i++) {
        double *restrict row = t.transitions + i * t.stride;
        if (row[k] == 0) continue;
        double factor = row[k] / pivot;
        for (int32_t j = k + 1; j < end; j++) row[j] += factor * pivot_row[j];
        t.exits[i * t.exit_stride] += factor * exit_probability;
    }
    t.transitions[k * t.stride + k] = 1 / pivot;
}

CF_INLINE bool substitute_band(band_matrix t, bool transposed, double *b) {
    const int64_t row_stride = transposed ? 1 : t.stride, column_stride = transposed ? t.stride : 1;
    for (int32_t k = 0; k < t.n; k++) {
        double scaled = b[k] * t.transitions[k * t.stride + k];
        for (int32_t i = k + 1; i < band_end(t, k); i++)
            b[i] += t.transitions[i * row_stride + k * column_stride] * scaled;
    }
    bool finite = true;
    for (int32_t k = t.n; k--;) {
        finite &= isfinite(b[k] *= t.transitions[k * t.stride + k]) != 0;
        for (int32_t i = k > t.band ? k - t.band : 0; i < k; i++)
            b[i] += t.transitions[i * row_stride + k * column_stride] * b[k];
    }
    return finite;
}

/* value * 2^exponent, for exponent <= 0. */
CF_INLINE double scale_by_exponent(double value, double exponent) {
    return ldexp(value, (int)cf_max(exponent, 2 * DBL_MIN_EXP));
}

/* The stationary distribution from an eliminated closed class: b[k] is the sum of b[i]
 * transitions[i, k] over i > k, divided by the pivot. Each b[k] has its own binary exponent, stored
 * in exits[k], since the ratio of two probabilities may exceed the range of doubles. */
static bool substitute_stationary(band_matrix t, double *b) {
    double largest = 0, smallest = 0, min_entry = 1, total = 0;
    b[t.n - 1] = 1;
    for (int32_t k = t.n - 1; k--;) {
        double exponent = -INFINITY, sum = 0;
        for (int32_t i = k + 1; i < band_end(t, k); i++) {
            const double in = t.transitions[i * t.stride + k],
                         out = t.transitions[k * t.stride + i];
            if (in > 0) exponent = cf_max(t.exits[i * t.exit_stride], exponent);
            if (in > 0 && in < min_entry) min_entry = in;
            if (out > 0 && out < min_entry) min_entry = out;
        }
        for (int32_t i = k + 1; i < band_end(t, k); i++)
            if (t.transitions[i * t.stride + k] > 0)
                sum += scale_by_exponent(b[i] * t.transitions[i * t.stride + k],
                                         t.exits[i * t.exit_stride] - exponent);
        int shift;
        b[k] = frexp(sum * t.transitions[k * t.stride + k], &shift);
        if (!(b[k] > 0 && b[k] < 1)) return false;
        t.exits[k * t.exit_stride] = exponent += shift;
        largest = cf_max(exponent, largest);
        smallest = exponent < smallest ? exponent : smallest;
    }
    for (int32_t k = 0; k < t.n; k++)
        total += b[k] = scale_by_exponent(b[k], t.exits[k * t.exit_stride] - largest);
    for (int32_t k = 0; k < t.n; k++) b[k] /= total;
    return min_entry > MIN_SAFE_FACTOR || largest - smallest < MAX_UNSAFE_EXPONENT;
}

void cf_factorise(double *table, int32_t n) {
    for (int32_t k = 0; k < n; k++) eliminate_state(view_as_dense(table, n), k);
}

bool cf_substitute(const double *table, int32_t n, bool transposed, double *b) {
    return substitute_band(view_as_dense((double *)table, n), transposed, b);
}

void cf_gather_inflow(const cf_subsystem *subsystem, double *out) {
    const cf_chain *chain = subsystem->chain;
    const cf_matrix matrix = chain->out;
    const double *rhs = chain->vectors[RHS];
    double *x = chain->vectors[X];
    const bool has_inflow = !subsystem->transposed && subsystem->first;
    memset(x + subsystem->first, 0, (size_t)(subsystem->last - subsystem->first) * sizeof *x);
    for (int32_t i = subsystem->first; i < subsystem->last; i++) {
        const int64_t begin = matrix.ptr[i], end = matrix.ptr[i + 1];
        out[i] = rhs[i] + (has_inflow ? cf_dot(matrix.columns, matrix.values, begin, end, x) : 0);
    }
}

cf_status cf_clamp_overflow(const cf_subsystem *subsystem) {
    double *x = subsystem->chain->vectors[X];
    bool finite = true;
    for (int32_t i = subsystem->first; i < subsystem->last; i++) finite &= isfinite(x[i]) != 0;
    for (int32_t i = subsystem->first; !finite && i < subsystem->last; i++)
        if (!(fabs(x[i]) < OVERFLOW_LIMIT)) x[i] = isnan(x[i]) ? 0 : copysign(OVERFLOW_LIMIT, x[i]);
    return finite ? CF_OK : CF_INACCURATE;
}

/* Solves the subsystem in a zeroed matrix, where state i has index rank[i], or i without `rank`. */
CF_INLINE cf_status eliminate_subsystem(const cf_subsystem *subsystem, band_matrix t,
                                        const int32_t *rank) {
    const cf_chain *chain = subsystem->chain;
    const int32_t first = subsystem->first;
    double *x = chain->vectors[X], *b = chain->vectors[STEP];
    cf_gather_inflow(subsystem, chain->vectors[WEIGHT]);
    for (int32_t index = first; index < subsystem->last; index++) {
        const int32_t i = rank ? rank[index - first] : index - first;
        t.exits[i * t.exit_stride] = chain->exit_probability[index];
        for (int64_t k = chain->out.ptr[index]; k < chain->out.ptr[index + 1]; k++) {
            const int32_t j = chain->out.columns[k] - first;
            if (j < 0) t.exits[i * t.exit_stride] += chain->out.values[k];
            else t.transitions[i * t.stride + (rank ? rank[j] : j)] += chain->out.values[k];
        }
        b[i] = chain->vectors[WEIGHT][index];
    }
    for (int32_t k = 0; k < t.n; k++) {
        eliminate_state(t, k);
        if (rank) cf_count_work(subsystem->pool, (int64_t)t.band * t.band / 8 + 4);
        if (rank && cf_check_interrupt(subsystem->pool)) return CF_INTERRUPTED;
    }
    const bool finite = subsystem->stationary ? substitute_stationary(t, b)
                                              : substitute_band(t, subsystem->transposed, b);
    for (int32_t i = 0; i < t.n; i++) x[first + i] = b[rank ? rank[i] : i];
    cf_count_work(subsystem->pool, (int64_t)t.n * t.band);
    if (!finite) cf_clamp_overflow(subsystem);
    return finite ? CF_OK : CF_INACCURATE;
}

cf_status cf_eliminate_dense(const cf_subsystem *subsystem) {
    const int32_t n = subsystem->last - subsystem->first;
    double stack_table[DENSE_THRESHOLD * (DENSE_THRESHOLD + 1)];
    size_t bytes = (size_t)n * (size_t)(n + 1) * sizeof(double);
    double *table = n <= DENSE_THRESHOLD ? stack_table : malloc(bytes);
    if (!table) return CF_NO_MEMORY;
    const cf_status status =
        eliminate_subsystem(subsystem, view_as_dense(memset(table, 0, bytes), n), NULL);
    if (table != stack_table) free(table);
    return status;
}

cf_status cf_eliminate_band(const cf_subsystem *subsystem, int32_t max_bandwidth) {
    if (!cf_transpose(subsystem)) return CF_NO_MEMORY;
    int32_t *rank = (int32_t *)subsystem->chain->vectors[RESIDUAL];
    const int32_t n = subsystem->last - subsystem->first,
                  band = cf_reduce_bandwidth(subsystem, rank);
    const double entries = n * (2.0 * band + 1);
    const bool fits = band <= max_bandwidth && entries <= MAX_BAND_ENTRIES &&
                      (double)n * band * band <= MAX_BAND_STEPS;
    subsystem->chain->band_status = fits ? NARROW : WIDE;
    if (!fits) return CF_INACCURATE;
    double *table = cf_allocate((size_t)entries * sizeof *table);
    if (!table) return CF_NO_MEMORY;
    const band_matrix t = {
        n, band, table + band, subsystem->chain->vectors[DIRECTION_IMAGE], 2 * (int64_t)band, 1};
    const cf_status status = eliminate_subsystem(subsystem, t, rank);
    free(table);
    return status;
}

static int32_t find_index(const int32_t *list, int32_t length, int32_t item) {
    int32_t index = 0;
    while (index < length && list[index] != item) index++;
    return index;
}

void cf_metastable_set_build(const cf_subsystem *subsystem, int32_t seed, cf_metastable_set *set) {
    enum { CANDIDATES = 4 * MAX_METASTABLE_SIZE };
    const cf_matrix out = subsystem->chain->out;
    int32_t states[CANDIDATES] = {seed}, candidate_count = 1, n = 0;
    double mass[CANDIDATES] = {1};
    /* Greedily add the state that has received the largest mass from the seed. */
    for (; n < MAX_METASTABLE_SIZE && n < candidate_count; n++) {
        int32_t best = n;
        for (int32_t i = n; i < candidate_count; i++) best = mass[i] > mass[best] ? i : best;
        const int32_t state = set->members[n] = states[best];
        const double scaled = mass[best] * subsystem->chain->inverse[state];
        states[best] = states[n];
        mass[best] = mass[n];
        states[n] = state;
        for (int64_t k = out.ptr[state]; k < out.ptr[state + 1]; k++) {
            int32_t index = find_index(states, candidate_count, out.columns[k]);
            if (out.columns[k] < subsystem->first || index == CANDIDATES) continue;
            candidate_count += index == candidate_count;
            states[index] = out.columns[k];
            mass[index] += scaled * out.values[k];
        }
    }
    set->size = n;
    memset(set->table, 0, sizeof set->table);
    for (int32_t i = 0; i < n; i++) {
        double *row = set->table + i * (n + 1);
        row[n] = subsystem->chain->exit_probability[set->members[i]];
        for (int64_t k = out.ptr[set->members[i]]; k < out.ptr[set->members[i] + 1]; k++)
            row[find_index(set->members, n, out.columns[k])] += out.values[k];
    }
    cf_factorise(set->table, n);
}
