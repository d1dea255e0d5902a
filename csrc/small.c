/* Policy iteration on each of many small models in turn, while it is in the L1 cache.
 *
 * One elimination gives a policy's values under every signal, and so under any weights. A model
 * whose policy is still optimal at new weights then costs one sweep. The elimination is GTH, as in
 * dense.c. */
#include "internal.h"

#define LANES 4
#define MAX_SWEEPS 6        /* between two eliminations */
#define MAX_ELIMINATIONS 50 /* beyond this, only roundoff switches the policy */

typedef struct {
    const cf_dynamics *model;
    const cf_small_models *batch;
    const double *weights, *reward;
    double margin;
    int32_t first, n; /* the states of the current model */
    /* A row of `table` holds its state's exit probability and signals in the first `head` columns,
     * and then its transitions to the `n` states. */
    int64_t head, width;
    double *table, *next_values, *inverse;
    int32_t *rows;
    int64_t work;
} workspace;

CF_INLINE int64_t round_up_to_lanes(int64_t length) { return (length + LANES - 1) / LANES * LANES; }

CF_INLINE cf_lanes *as_lanes(const double *address) { return (cf_lanes *)address; }

CF_INLINE void fill_table(const workspace *w) {
    const cf_dynamics model = *w->model;
    const cf_small_models batch = *w->batch;
    memset(w->table, 0, (size_t)(w->n * w->width) * sizeof *w->table);
    for (int32_t i = 0; i < w->n; i++) {
        const int32_t chosen = batch.policy[w->first + i];
        double *row = w->table + i * w->width, *transitions = row + w->head;
        row[0] = 1 - batch.discount;
        for (int t = 0; t < batch.count; t++) row[1 + t] = batch.signals[t][chosen];
        for (int64_t k = cf_row_offset(&model, chosen); k < cf_row_offset(&model, chosen + 1); k++)
            transitions[model.successors[k] - w->first] += batch.discount * model.probabilities[k];
    }
}

/* Eliminates the states from the last to the first. */
CF_INLINE void eliminate_states(workspace *w) {
    const int64_t head = w->head, width = w->width;
    double *table = w->table;
    int32_t *rows = w->rows;
    for (int32_t k = w->n; k--;) {
        const double *pivot_row = table + k * width;
        const int64_t aligned_end = head + k / LANES * LANES, remaining = k % LANES;
        const cf_lanes tail = *as_lanes(pivot_row + aligned_end) *
                              (cf_lanes){remaining > 0, remaining > 1, remaining > 2, 0};
        cf_lanes sum = tail;
        for (int64_t j = head; j < aligned_end; j += LANES) sum += *as_lanes(pivot_row + j);
        const double inverse = 1 / (pivot_row[0] + (sum[0] + sum[2]) + (sum[1] + sum[3]));
        w->inverse[k] = inverse;
        int32_t count = 0;
        for (int32_t i = 0; i < k; i++) {
            rows[count] = i;
            count += table[i * width + head + k] > 0;
        }
        for (int32_t r = 0; r < count; r++) {
            double *row = table + rows[r] * width;
            const double factor = row[head + k] * inverse;
            for (int64_t j = 0; j < aligned_end; j += LANES)
                *as_lanes(row + j) += factor * *as_lanes(pivot_row + j);
            *as_lanes(row + aligned_end) += factor * tail;
        }
        w->work += (count + 1) * aligned_end / LANES;
    }
}

/* Turns each row's signals into their values. */
CF_INLINE void solve_signals(const workspace *w) {
    const int64_t head = w->head, width = w->width, count = w->batch->count;
    double *table = w->table;
    for (int32_t k = 0; k < w->n; k++) {
        double *row = table + k * width;
        for (int64_t t = 0; t < head; t += LANES) {
            cf_lanes even = *as_lanes(row + t), odd = {0};
            for (int32_t j = 0; j + 1 < k; j += 2) {
                even += row[head + j] * *as_lanes(table + j * width + t);
                odd += row[head + j + 1] * *as_lanes(table + (j + 1) * width + t);
            }
            if (k % 2) odd += row[head + k - 1] * *as_lanes(row - width + t);
            *as_lanes(row + t) = (even + odd) * w->inverse[k];
        }
        for (int64_t t = 0; t < count; t++)
            w->batch->by_signal[(w->first + k) * count + t] = row[1 + t];
    }
}

CF_INLINE void solve_occupancy(const workspace *w) {
    double *restrict x = w->batch->occupancy + w->first;
    memcpy(x, w->batch->initial + w->first, (size_t)w->n * sizeof *x);
    for (int32_t k = w->n; k--;) {
        const double *restrict transitions = w->table + k * w->width + w->head;
        const double scaled = x[k] * w->inverse[k];
        for (int32_t j = 0; j < k; j++) x[j] += scaled * transitions[j];
    }
    for (int32_t k = 0; k < w->n; k++) {
        const double *restrict transitions = w->table + k * w->width + w->head;
        const double occupancy = x[k] *= w->inverse[k];
        for (int32_t j = k + 1; j < w->n; j++) x[j] += occupancy * transitions[j];
    }
}

/* Sets the values to the policy's at the current weights. Returns a bound on their roundoff. */
CF_INLINE double combine_values(const workspace *w) {
    const cf_small_models batch = *w->batch;
    double largest = 0;
    for (int64_t s = w->first; s < w->first + w->n; s++) {
        double sum = 0, size = 0;
        for (int t = 0; t < batch.count; t++) {
            const double term = w->weights[t] * batch.by_signal[s * batch.count + t];
            sum += term;
            size += fabs(term);
        }
        batch.values[s] = sum;
        largest = cf_max(size, largest);
    }
    return 16 * DBL_EPSILON * largest;
}

/* Writes one Bellman backup to `next_values`. Returns whether the policy changed. */
CF_INLINE bool improve_policy(workspace *w, double margin) {
    const cf_dynamics model = *w->model;
    const double *reward = w->reward, *values = w->batch->values, discount = w->batch->discount;
    int32_t *policy = w->batch->policy;
    bool switched = false;
    for (int32_t s = w->first; s < w->first + w->n; s++) {
        int64_t row = model.state_ptr[s], choice = policy[s], k = cf_row_offset(&model, row);
        const int64_t incumbent = choice, stop = model.state_ptr[s + 1];
        double best = -INFINITY;
        for (; row < stop; row++) {
            const int64_t end = cf_row_offset(&model, row + 1);
            const double value =
                reward[row] +
                discount * cf_dot(model.successors, model.probabilities, k, end, values);
            choice += (row - choice) & -(int64_t)(value > best);
            best = cf_max(value, best);
            k = end;
        }
        if (choice != incumbent) {
            const double value =
                reward[incumbent] + discount * cf_dot(model.successors, model.probabilities,
                                                      cf_row_offset(&model, incumbent),
                                                      cf_row_offset(&model, incumbent + 1), values);
            if (best - value > margin) policy[s] = (int32_t)choice, switched = true;
            else best = value;
        }
        w->next_values[s - w->first] = best;
    }
    w->work += cf_state_offset(&model, w->first + w->n) - cf_state_offset(&model, w->first);
    return switched;
}

/* Sweeps are much cheaper than elimination, so they continue while the policy changes. */
CF_INLINE bool run_sweeps(workspace *w, double margin) {
    int sweeps = 0;
    for (; sweeps < MAX_SWEEPS && improve_policy(w, margin); sweeps++)
        memcpy(w->batch->values + w->first, w->next_values, (size_t)w->n * sizeof *w->next_values);
    return sweeps;
}

CF_TASK(solve_model) {
    workspace *w = argument;
    (void)block, (void)blocks;
    const bool solved = w->batch->solved;
    if (!solved && w->batch->presweep) run_sweeps(w, w->margin);
    if (solved && !run_sweeps(w, w->margin + combine_values(w))) return;
    int remaining = MAX_ELIMINATIONS;
    double rounding;
    do {
        fill_table(w);
        eliminate_states(w);
        solve_signals(w);
        rounding = combine_values(w);
    } while (--remaining && run_sweeps(w, w->margin + rounding));
    solve_occupancy(w);
}

cf_status cf_solve_small_models(cf_thread_pool *pool, const cf_dynamics *model,
                                const cf_small_models *batch, const double *weights,
                                const double *reward, double margin) {
    int64_t max_states = 0;
    for (int32_t m = 0; m < batch->models; m++)
        if (batch->starts[m + 1] - batch->starts[m] > max_states)
            max_states = batch->starts[m + 1] - batch->starts[m];
    workspace w = {model,  batch,  weights,
                   reward, margin, .head = round_up_to_lanes(1 + batch->count)};
    const int64_t max_width = w.head + round_up_to_lanes(max_states);
    w.table =
        aligned_alloc(sizeof(cf_lanes), (size_t)((max_states + 3) * max_width) * sizeof(double));
    if (!w.table) return CF_NO_MEMORY;
    w.next_values = w.table + max_states * max_width;
    w.inverse = w.next_values + max_width;
    w.rows = (int32_t *)(w.inverse + max_width);
    const cf_task solve = CF_SELECT_TASK(pool, solve_model);
    for (int32_t m = 0; m < batch->models; m++) {
        w.first = (int32_t)batch->starts[m];
        w.n = (int32_t)(batch->starts[m + 1] - w.first);
        w.width = w.head + round_up_to_lanes(w.n);
        solve(&w, 0, 1);
    }
    cf_count_work(pool, w.work);
    free(w.table);
    return CF_OK;
}
