/* Mixes piecewise linear functions, and shifts the mixture by a real number of nodes.
 *
 * Loops run over whole vectors, so they read and write past the end of a range: up to three vectors
 * in a scratch row, and two in a table. As `fused.h`, this must be the first include. */
#ifndef CMDPFAST_ENVELOPE_SHIFT_H
#define CMDPFAST_ENVELOPE_SHIFT_H

#include "fused.h"

#define LANES 4
#define PREFETCHED_ROWS 4
#define MAX_OPERANDS 4 /* rows that one loop mixes */

#define AT(array, index) (*(cf_lanes *)((array) + (index)))
#define FOR_EACH_VECTOR(j, count) for (int64_t j = 0; j < (count); j += LANES)
#define FOR_EACH_OPERAND(k) _Pragma("GCC unroll 4") for (int k = 0; k < size; k++)
#define ABS_LANES(x) ((cf_lanes)((cf_lane_bits)(x) & INT64_MAX))
#define RAMP ((cf_lanes){0, 1, 2, 3})

/* The last 3 or 2 lanes of `a`, and then the first of `b`. AVX2 has no single shuffle for 3. */
#define ADVANCE_TWO(a, b) CF_SHUFFLE(cf_lane_bits, a, b, 2, 3, 4, 5)
#define ADVANCE_ONE(a, b) CF_SHUFFLE(cf_lane_bits, a, ADVANCE_TWO(a, b), 1, 4, 3, 6)

/* A weighted sum of rows with the nodes of the source table, and its asymptotes. */
typedef struct {
    const double *rows[MAX_OPERANDS];
    double weights[MAX_OPERANDS];
    double left_slope, right_slope;
    int64_t last_node;
} mixture;

CF_INLINE void mix_vector(const mixture *mix, int size, int64_t node, cf_lanes *out) {
    FOR_EACH_OPERAND(k) {
        const cf_lanes values = mix->weights[k] * AT(mix->rows[k], node);
        if (k) *out += values;
        else *out = values;
    }
}

/* The asymptote through node `edge`, at a vector of nodes from `node`. */
CF_INLINE void extend_mixture(const mixture *mix, int size, int64_t edge, double slope,
                              int64_t node, cf_lanes *out) {
    *out = slope * ((double)(node - edge) + RAMP);
    FOR_EACH_OPERAND(k) *out += mix->weights[k] * CF_BROADCAST(mix->rows[k][edge]);
}

/* The mixture at a vector of nodes from `node`, which may lie beyond the table. */
CF_INLINE void load_mixture(const mixture *mix, int size, int64_t node, cf_lanes *out) {
    const int64_t last = mix->last_node;
    if (__builtin_expect((uint64_t)node < (uint64_t)cf_max_index(last + 2 - LANES, 0), 1)) {
        mix_vector(mix, size, node, out);
    } else if (node >= last) {
        extend_mixture(mix, size, last, mix->right_slope, node, out);
    } else if (node + LANES <= 1) {
        extend_mixture(mix, size, 0, mix->left_slope, node, out);
    } else {
        cf_lanes line;
        mix_vector(mix, size, cf_max_index(node, 0), out);
        if (node < 0) {
            line = (*out)[0] + mix->left_slope * (RAMP - LANES);
            if (node == -2) *out = ADVANCE_TWO(line, *out);
            else *out = CF_SHUFFLE(cf_lane_bits, line, *out, 3, 4, 5, 6);
        }
        if (node + LANES - 1 > last) {
            const cf_lane_bits is_beyond = (cf_lane_bits)(RAMP > (double)(last - node));
            extend_mixture(mix, size, last, mix->right_slope, node, &line);
            cf_replace_lanes(out, &line, &is_beyond);
        }
    }
}

/* The output is `offset + factor * (the shifted mixture + sums)`. */
typedef struct {
    double *values;
    const double *sums; /* of the row's earlier groups, or NULL */
    double offset, factor;
    bool keeps_larger; /* whether a larger number in `values` stays */
    bool prefetches;
    const double *upcoming[PREFETCHED_ROWS]; /* are prefetched while the arithmetic runs */
} group_output;

CF_INLINE void write_output(const group_output *out, int64_t j, const cf_lanes *shifted) {
    if (out->prefetches)
        for (int k = 0; k < PREFETCHED_ROWS; k++) __builtin_prefetch(out->upcoming[k] + j);
    cf_lanes values = *shifted;
    if (out->sums) values += AT(out->sums, j);
    values = out->offset + out->factor * values;
    if (out->keeps_larger) values = CF_MAX_LANES(values, AT(out->values, j));
    AT(out->values, j) = values;
}

/* The slopes of lines through kinks that are `fraction` of a node before the ends of their cells.
 * A line takes the slope of the cell's chord, unless it would then end above all three nodes around
 * the kink. Without this limiter, a steep kink would grow a peak that later steps amplify. */
CF_INLINE void limit_slopes(const cf_lanes *before, const cf_lanes *after, double fraction,
                            cf_lanes *slopes) {
    /* With a constant 0, the compiler would replace each maximum by two instructions. */
    const cf_lanes zeros = CF_BROADCAST(0 * fraction);
    const cf_lanes chords = *before + fraction * (*after - *before);
    const cf_lanes max_slopes = CF_MAX_LANES(*after, zeros) * (1 / fraction),
                   min_slopes = CF_MIN_LANES(*before, zeros) * (1 / (1 - fraction));
    *slopes = CF_MAX_LANES(min_slopes, CF_MIN_LANES(max_slopes, chords));
}

/* The values that the kinks at `mixed + 1` require of the nodes after and before them. */
CF_INLINE void cover_kinks(const double *mixed, double fraction, cf_lanes *next_nodes,
                           cf_lanes *previous_nodes) {
    const cf_lanes kinks = AT(mixed, 1);
    const cf_lanes before = kinks - AT(mixed, 0), after = AT(mixed, 2) - kinks;
    cf_lanes slopes;
    limit_slopes(&before, &after, fraction, &slopes);
    *next_nodes = kinks + fraction * CF_MAX_LANES(after, slopes);
    *previous_nodes = kinks - (1 - fraction) * slopes;
}

/* Outputs the upper envelope of mixed[j + 1 + fraction] at each j. Its kinks are covered two
 * vectors ahead, which hides the latency of that long chain of operations. */
CF_INLINE void write_envelope(const double *mixed, double fraction, int64_t count,
                              const group_output *out) {
    cf_lanes next_nodes[2], previous_nodes[2];
    cover_kinks(mixed, fraction, &next_nodes[0], &previous_nodes[0]);
    cover_kinks(mixed + LANES, fraction, &next_nodes[1], &previous_nodes[1]);
    for (int64_t j = 0;; j += LANES) {
        const cf_lanes values =
            CF_MAX_LANES(next_nodes[0], ADVANCE_ONE(previous_nodes[0], previous_nodes[1]));
        write_output(out, j, &values);
        if (j + LANES >= count) return;
        next_nodes[0] = next_nodes[1];
        previous_nodes[0] = previous_nodes[1];
        cover_kinks(mixed + j + 2 * LANES, fraction, &next_nodes[1], &previous_nodes[1]);
    }
}

/* Outputs the interpolated mixture at `start + j + fraction`. */
CF_INLINE void write_interpolation(const mixture *mix, int size, int64_t start, double fraction,
                                   int64_t count, const group_output *out) {
    cf_lanes values, next_values;
    if (fraction == 0) {
        FOR_EACH_VECTOR(j, count) {
            load_mixture(mix, size, start + j, &values);
            write_output(out, j, &values);
        }
        return;
    }
    load_mixture(mix, size, start, &values);
    FOR_EACH_VECTOR(j, count) {
        load_mixture(mix, size, start + j + LANES, &next_values);
        values += fraction * (ADVANCE_ONE(values, next_values) - values);
        write_output(out, j, &values);
        values = next_values;
    }
}

#endif
