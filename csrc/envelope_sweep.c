/* The Bellman backup on functions that are piecewise linear in a real-valued level.
 *
 * Adjacent entries of a row with equal costs form a group. Its successors' functions are mixed
 * first, and the mixture is shifted once. */
#include "envelope_shift.h"

#define SCRATCH_ROWS 5
#define MAX_RESTORED_NODES 2         /* that two adjacent rules of a policy share */
#define MIN_PREFETCH_NODES (1 << 19) /* a smaller table stays in the caches */
#define WORK_PER_POLL 200000000      /* in entries times nodes */
#define STATES_PER_CHUNK 32 /* threads take chunks in turn, since the spans differ in width */

/* The noise in a function that is affine, relative to its magnitude. */
#define ROUNDING_RTOL (64 * DBL_EPSILON)

typedef struct {
    const cf_envelope_step *step;
    int64_t first, last; /* a range of `step->states` */
    double *const *scratch;
    cf_envelope_summary summaries[CF_MAX_THREADS];
} envelope_job;

typedef struct {
    double *partial, *mixed, *sums, *best_cells, *cell_actions;
    bool prefetches;
} workspace;

typedef struct {
    int64_t first, last;
} node_span;

CF_INLINE double min_double(double a, double b) { return a < b ? a : b; }

CF_INLINE double clip_double(double x, double low, double high) {
    return min_double(cf_max(x, low), high);
}

CF_INLINE double reduce_max(const cf_lanes *values) {
    const cf_lanes pairs = CF_MAX_LANES(*values, ADVANCE_TWO(*values, *values));
    return cf_max(pairs[0], pairs[1]);
}

/* The lower envelope is minus the upper one of the negated function. */
CF_INLINE double get_sign(const cf_envelope_step *step) { return step->side < 0 ? -1 : 1; }

CF_INLINE int64_t get_first_entry(const cf_envelope_step *step, int32_t state) {
    return step->row_ptr[step->state_ptr[state]];
}

CF_INLINE void write_line(double *out, int64_t count, double value, double slope) {
    cf_lanes ramp = RAMP;
    FOR_EACH_VECTOR(j, count) {
        AT(out, j) = value + slope * ramp;
        ramp += LANES;
    }
}

CF_INLINE void fill_values(double *out, int64_t count, double value) {
    FOR_EACH_VECTOR(j, count) AT(out, j) = CF_BROADCAST(value);
}

/* Makes `size` entries from `entry` the operands, and adds their signed weights to `mass`. */
CF_INLINE void set_operands(const cf_envelope_step *step, int64_t entry, int size, mixture *mix,
                            double *mass) {
    FOR_EACH_OPERAND(k) {
        mix->rows[k] = step->source.values + step->source.stride * step->successors[entry + k];
        mix->weights[k] = get_sign(step) * step->probabilities[entry + k];
        *mass += mix->weights[k];
    }
}

/* Writes the mixture of the entries `begin` to `end`, whose number is a multiple of MAX_OPERANDS,
 * at the nodes of the table that are nearest to `start` and the `count` after it. */
CF_INLINE void mix_into_row(const cf_envelope_step *step, int64_t begin, int64_t end, int64_t start,
                            int64_t count, double *row, double *mass) {
    const int64_t width = step->source.width;
    const int64_t first = cf_min_index(cf_max_index(start, 0), width - 1),
                  stop = cf_min_index(cf_max_index(start + count, first + 1), width);
    for (int64_t entry = begin; entry < end; entry += MAX_OPERANDS) {
        mixture mix;
        set_operands(step, entry, MAX_OPERANDS, &mix, mass);
        for (int64_t node = first; node < stop; node += LANES) {
            cf_lanes values;
            mix_vector(&mix, MAX_OPERANDS, node, &values);
            if (entry > begin) values += AT(row, node);
            AT(row, node) = values;
        }
    }
}

/* Adjacent entries with one cost, which moves node j of the output to `start + j + fraction`. */
typedef struct {
    int64_t begin, end, start;
    double fraction;
    bool needs_envelope;
} entry_group;

/* Outputs the group's interpolation, or else writes its mixture from `start - 1` to `mixed`. The
 * last `size` entries are the operands, but any earlier ones are added to the first of those. */
CF_INLINE void mix_group(const cf_envelope_step *step, const workspace *scratch, entry_group group,
                         int size, int64_t count, const group_output *out) {
    mixture mix = {.last_node = step->source.width - 1};
    const int64_t first_operand = group.end - size;
    double mass = 0;
    set_operands(step, first_operand, size, &mix, &mass);
    if (group.begin < first_operand) {
        mass -= mix.weights[0];
        mix.rows[0] = scratch->partial;
        mix.weights[0] = 1;
        mix_into_row(step, group.begin, first_operand + 1, group.start - 1, count + 2 * LANES,
                     scratch->partial, &mass);
    }
    mix.left_slope = mass * step->source.left_slope;
    mix.right_slope = mass * step->source.right_slope;
    if (!group.needs_envelope) {
        write_interpolation(&mix, size, group.start, group.fraction, count, out);
        return;
    }
    FOR_EACH_VECTOR(j, count + 3) {
        cf_lanes values;
        load_mixture(&mix, size, group.start - 1 + j, &values);
        AT(scratch->mixed, j) = values;
    }
}

CF_INLINE void back_up_group(const cf_envelope_step *step, const workspace *scratch,
                             entry_group group, int64_t count, const group_output *out) {
    const int64_t entry_count = group.end - group.begin;
    const int size = entry_count > MAX_OPERANDS ? entry_count % MAX_OPERANDS + 1 : entry_count;
    if (size == 1) mix_group(step, scratch, group, 1, count, out);
    else if (size == 2) mix_group(step, scratch, group, 2, count, out);
    else if (size == 3) mix_group(step, scratch, group, 3, count, out);
    else mix_group(step, scratch, group, 4, count, out);
    if (group.needs_envelope) write_envelope(scratch->mixed, group.fraction, count, out);
}

/* The group from entry `begin` of a row that ends at `stop`, for an output from node `first`. */
CF_INLINE entry_group find_group(const cf_envelope_step *step, int64_t begin, int64_t stop,
                                 int64_t first) {
    int64_t end = begin;
    while (++end < stop && step->costs[end] == step->costs[begin]) continue;
    const double shift = step->costs[begin] * step->nodes_per_cost, nearest = floor(shift + 0.5);
    /* Just below 0, the fraction would round to 1. */
    const bool is_whole =
        fabs(shift - nearest) <= cf_max(step->lattice_rtol * fabs(shift), DBL_EPSILON);
    const double nodes = is_whole ? nearest : floor(shift);
    return (entry_group){begin, end, first + (int64_t)nodes - step->source.first,
                         is_whole ? 0 : shift - nodes, !is_whole && step->side != 0};
}

/* Raises the `count` cells from `low` to the mean of an action's values at their two ends, and
 * records `action` where that is better. The values are in `sums`, and also raise `best`. */
CF_INLINE void select_actions(const cf_envelope_step *step, const workspace *scratch, double *best,
                              double reward, double action, int64_t low, int64_t count) {
    double *cells = scratch->best_cells + low, *actions = scratch->cell_actions + low;
    const double sign = get_sign(step);
    fill_values(scratch->sums + count + 1, LANES, -sign * INFINITY);
    FOR_EACH_VECTOR(j, count + 1) {
        const cf_lanes left = AT(scratch->sums, j), right = AT(scratch->sums, j + 1);
        const cf_lanes values = reward + 0.5 * sign * (left + right);
        /* The margin keeps rounding errors from splitting a tie into many intervals. */
        const cf_lanes margins = step->lattice_rtol * ABS_LANES(values);
        const cf_lane_bits is_better = (cf_lane_bits)(values - AT(cells, j) > margins);
        const cf_lanes candidates = (cf_lanes)(is_better & (cf_lane_bits)CF_BROADCAST(action));
        AT(actions, j) = CF_MAX_LANES(candidates, AT(actions, j));
        AT(cells, j) = CF_MAX_LANES(values, AT(cells, j));
        AT(best, low + j) = CF_MAX_LANES(reward + sign * left, AT(best, low + j));
    }
}

CF_INLINE int64_t get_rule_row(const cf_envelope_step *step, int32_t state, int64_t rule) {
    return step->state_ptr[state] + step->rule_actions[rule];
}

/* The state and the rule in progress, and the state after it. */
typedef struct {
    int32_t state, next_state;
    int64_t rule;
} sweep_position;

/* Selects the rows to prefetch during `group`: those of the next group that covers the same nodes.
 * Most states of a policy read the same nodes as the one before, by their rule of the same rank. */
CF_INLINE void select_upcoming_rows(const cf_envelope_step *step, sweep_position at,
                                    entry_group group, int64_t stop, int64_t low,
                                    group_output *out) {
    int32_t state = at.state;
    int64_t entry = group.end, rule = at.rule + 1;
    if (entry == stop) {
        if (step->is_partition || rule == step->rule_ptr[state + 1]) {
            const int64_t rank = step->is_partition ? at.rule - step->rule_ptr[state] : 0;
            state = at.next_state;
            rule = cf_min_index(step->rule_ptr[state] + rank, step->rule_ptr[state + 1] - 1);
        }
        entry = step->row_ptr[get_rule_row(step, state, rule)];
        stop = step->row_ptr[get_rule_row(step, state, rule) + 1];
    }
    out->upcoming[0] = step->target.values + step->target.stride * state + low;
    for (int k = 1; k < PREFETCHED_ROWS; k++) {
        const int64_t successor = step->successors[cf_min_index(entry + k, stop) - 1];
        out->upcoming[k] = step->source.values + step->source.stride * successor + group.start;
    }
}

/* Raises the `count` nodes of `best` from `low` to the values of the rule's action. Only the first
 * `overlap` of them hold a value. */
CF_INLINE void back_up_rule(const cf_envelope_step *step, const workspace *scratch,
                            sweep_position at, int64_t low, int64_t count, int64_t overlap,
                            double *best) {
    const int64_t row = get_rule_row(step, at.state, at.rule), stop = step->row_ptr[row + 1];
    const double reward = step->reward_factor * step->rewards[row];
    /* A short overlap, as between a policy's rules, is overwritten and then restored. */
    const bool keeps_larger = overlap > MAX_RESTORED_NODES || step->greedy_actions;
    double earlier[MAX_RESTORED_NODES] = {0};
    cf_lanes following = {0}; /* the last vector may overwrite these */
    if (overlap > count) following = AT(best, low + count);
    if (keeps_larger) fill_values(best + low + overlap, count - overlap, -INFINITY);
    for (int j = 0; !keeps_larger && j < overlap; j++) earlier[j] = best[low + j];
    group_output out = {.values = scratch->sums, .factor = 1, .prefetches = scratch->prefetches};
    for (int64_t entry = step->row_ptr[row]; entry < stop; out.sums = scratch->sums) {
        const entry_group group = find_group(step, entry, stop, step->target.first + low);
        if (out.prefetches) select_upcoming_rows(step, at, group, stop, low, &out);
        entry = group.end;
        if (entry == stop && !step->greedy_actions) {
            out.values = best + low;
            out.offset = reward;
            out.factor = get_sign(step);
            out.keeps_larger = keeps_larger;
        }
        back_up_group(step, scratch, group, count, &out);
    }
    if (step->greedy_actions)
        select_actions(step, scratch, best, reward, step->rule_actions[at.rule], low, count - 1);
    if (overlap > count) AT(best, low + count) = following;
    for (int j = 0; !keeps_larger && j < cf_min_index(overlap, count); j++)
        best[low + j] = cf_max(best[low + j], earlier[j]);
}

/* The range of nodes in which the successors of the entries `begin` to `end` bend, shifted back. */
CF_INLINE cf_interval find_kinks(const cf_envelope_step *step, int64_t begin, int64_t end) {
    cf_interval kinks = {INFINITY, -INFINITY};
    for (int64_t entry = begin; entry < end; entry++) {
        const double *span = step->source.spans + 2 * (int64_t)step->successors[entry];
        const double shift = step->costs[entry] * step->nodes_per_cost;
        kinks.low = min_double(kinks.low, span[0] - shift);
        kinks.high = cf_max(kinks.high, span[1] - shift);
    }
    return kinks;
}

CF_INLINE cf_interval find_rule_kinks(const cf_envelope_step *step, int32_t state, int64_t rule) {
    const int64_t row = get_rule_row(step, state, rule);
    return find_kinks(step, step->row_ptr[row], step->row_ptr[row + 1]);
}

/* The indices in the target around `kinks` and the finite ends of the state's rules. */
CF_INLINE node_span build_span(const cf_envelope_step *step, int32_t state, cf_interval kinks) {
    double low = kinks.low, high = kinks.high;
    for (int64_t rule = step->rule_ptr[state]; rule < step->rule_ptr[state + 1]; rule++) {
        const double upper_end = step->upper_ends[rule] * step->nodes_per_level;
        if (upper_end < INFINITY) {
            low = min_double(low, upper_end);
            high = cf_max(high, upper_end);
        }
    }
    const cf_node_table *target = &step->target;
    const double first = floor(clip_double(low - 1 - target->first, 0, target->width - 2));
    return (node_span){first,
                       ceil(clip_double(high + 1 - target->first, first + 1, target->width - 1))};
}

/* Where the state's function can bend under any actions. */
CF_INLINE node_span find_full_span(const cf_envelope_step *step, int32_t state) {
    const int64_t begin = get_first_entry(step, state), end = get_first_entry(step, state + 1);
    return build_span(step, state, find_kinks(step, begin, end));
}

/* Where it can bend under a policy. Any other rule lies between the ends of the outer two. */
CF_INLINE node_span find_policy_span(const cf_envelope_step *step, int32_t state) {
    const int64_t first_rule = step->rule_ptr[state], last_rule = step->rule_ptr[state + 1] - 1;
    cf_interval kinks = find_rule_kinks(step, state, first_rule);
    if (last_rule > first_rule) kinks.high = find_rule_kinks(step, state, last_rule).high;
    return build_span(step, state, kinks);
}

/* Moves `index` towards `end` over the nodes within `tolerance` of its asymptote, which is raised
 * to cover them. */
CF_INLINE int64_t trim_end(double *best, int64_t index, int64_t end, int direction, double slope,
                           double tolerance) {
    const double intercept = best[index] - slope * index;
    cf_lanes maxima = CF_BROADCAST(intercept);
    for (; direction * (end - index) >= LANES; index += direction * LANES) {
        const int64_t first = direction > 0 ? index + 1 : index - LANES;
        const cf_lanes intercepts = AT(best, first) - slope * ((double)first + RAMP);
        const cf_lane_bits is_near = (cf_lane_bits)(ABS_LANES(intercepts - intercept) <= tolerance);
        const cf_lane_bits pairs = is_near & ADVANCE_TWO(is_near, is_near);
        if (!(pairs[0] & pairs[1])) break;
        maxima = CF_MAX_LANES(intercepts, maxima);
    }
    double max_intercept = reduce_max(&maxima);
    for (; index != end; index += direction) {
        const double next_intercept = best[index + direction] - slope * (index + direction);
        if (!(fabs(next_intercept - intercept) <= tolerance)) break;
        max_intercept = cf_max(max_intercept, next_intercept);
    }
    best[index] = max_intercept + slope * index;
    return index;
}

/* Trims the span, and writes every node beyond it, since predecessors read those too. */
CF_INLINE void finish_function(const cf_envelope_step *step, int32_t state, node_span span,
                               double *best, cf_envelope_summary *summary) {
    const cf_node_table *target = &step->target;
    const double left_slope = target->left_slope, right_slope = target->right_slope;
    double rise = best[span.last] - best[span.first], length = span.last - span.first;
    if (step->is_partition && left_slope != right_slope) { /* the amplitude is of the full span */
        const node_span full = find_full_span(step, state);
        rise += left_slope * (span.first - full.first) + right_slope * (full.last - span.last);
        length = full.last - full.first;
    }
    summary->amplitude = cf_max(fabs(rise - left_slope * length), summary->amplitude);
    summary->amplitude = cf_max(fabs(rise - right_slope * length), summary->amplitude);
    const double scale =
        fabs(best[span.first]) + fabs(best[span.last]) + fabs(left_slope) * span.last;
    const double tolerance = cf_max(ROUNDING_RTOL * scale, step->tolerance);
    const int64_t first = trim_end(best, span.first, span.last, 1, left_slope, tolerance),
                  last = trim_end(best, span.last, first, -1, right_slope, tolerance);
    const cf_lanes start = AT(best, first);
    write_line(best, first, best[first] - left_slope * first, left_slope);
    AT(best, first) = start;
    write_line(best + last, target->width - last, best[last], right_slope);
    cf_lanes magnitudes = CF_BROADCAST(summary->magnitude);
    _Pragma("GCC unroll 4") FOR_EACH_VECTOR(j, last + 1 - first)
        magnitudes = CF_MAX_LANES(ABS_LANES(AT(best, first + j)), magnitudes);
    summary->magnitude = reduce_max(&magnitudes);
    const bool is_affine = first == last && left_slope == right_slope;
    target->spans[2 * (int64_t)state] = is_affine ? INFINITY : (double)(target->first + first);
    target->spans[2 * (int64_t)state + 1] = is_affine ? -INFINITY : (double)(target->first + last);
}

CF_INLINE void back_up_state(const cf_envelope_step *step, const workspace *scratch,
                             int32_t state, int32_t next_state, cf_envelope_summary *summary) {
    const cf_node_table *target = &step->target;
    const node_span span =
        step->is_partition ? find_policy_span(step, state) : find_full_span(step, state);
    const int64_t first = span.first, last = span.last;
    double *best = target->values + target->stride * state, upper_end = -INFINITY;
    int64_t end = first; /* of the nodes that hold a value */
    if (step->greedy_actions) {
        fill_values(scratch->best_cells + first, last - first, -INFINITY);
        fill_values(scratch->cell_actions + first, last - first, 0);
    }
    for (int64_t rule = step->rule_ptr[state]; rule < step->rule_ptr[state + 1]; rule++) {
        const double lower_end = step->is_partition ? upper_end : -INFINITY;
        upper_end = step->upper_ends[rule] * step->nodes_per_level - target->first;
        if (upper_end < first || lower_end > last) continue;
        const int64_t low = cf_max(lower_end, first);
        const double top = min_double(upper_end, last);
        /* A greedy action must be allowed in the whole of its cell. */
        const int64_t high = step->greedy_actions ? floor(top) : ceil(top);
        const sweep_position at = {state, next_state, rule};
        back_up_rule(step, scratch, at, low, high + 1 - low, end - low, best);
        end = cf_max_index(end, high + 1);
    }
    if (step->greedy_actions) {
        int32_t *actions = step->greedy_actions + target->stride * state;
        const double *cells = scratch->cell_actions;
        for (int64_t j = 0; j < first; j++) actions[j] = cells[first];
        for (int64_t j = first; j < last; j++) actions[j] = cells[j];
        for (int64_t j = last; j < target->width - 1; j++) actions[j] = cells[last - 1];
    }
    finish_function(step, state, span, best, summary);
}

static int64_t get_scratch_stride(const cf_node_table *source, const cf_node_table *target) {
    return (cf_max_index(source->width, target->width) / LANES + 4) * LANES;
}

static double *const *get_scratch(cf_thread_pool *pool, int blocks, int64_t stride) {
    return cf_get_scratch(pool, blocks, SCRATCH_ROWS * stride + LANES);
}

/* Each row is aligned to a vector. */
CF_INLINE workspace build_workspace(double *memory, int64_t stride) {
    memory += -(uintptr_t)memory / sizeof(double) % LANES;
    return (workspace){.partial = memory + 4 * stride,
                       .mixed = memory,
                       .sums = memory + stride,
                       .best_cells = memory + 2 * stride,
                       .cell_actions = memory + 3 * stride};
}

CF_FUSED_TASK(sweep_envelope_block) {
    envelope_job *job = argument;
    const cf_envelope_step step = *job->step;
    workspace scratch =
        build_workspace(job->scratch[block], get_scratch_stride(&step.source, &step.target));
    scratch.prefetches = step.state_count * step.source.stride >= MIN_PREFETCH_NODES;
    cf_envelope_summary summary = job->summaries[block];
    for (int64_t chunk = job->first + block * STATES_PER_CHUNK; chunk < job->last;
         chunk += blocks * STATES_PER_CHUNK)
        for (int64_t k = chunk; k < cf_min_index(chunk + STATES_PER_CHUNK, job->last); k++) {
            const int32_t next_state = step.states[cf_min_index(k + 1, job->last - 1)];
            back_up_state(&step, &scratch, step.states[k], next_state, &summary);
        }
    job->summaries[block] = summary;
}

cf_status cf_run_envelope_sweep(cf_thread_pool *pool, const cf_envelope_step *step, int64_t work,
                                cf_envelope_summary *summary) {
    const int64_t rounds = cf_min_index(1 + work / WORK_PER_POLL, step->state_count + 1);
    const int64_t vector_work = work / rounds / LANES;
    const int blocks = cf_count_blocks(pool, vector_work, CF_MAX_THREADS);
    const int64_t stride = get_scratch_stride(&step->source, &step->target);
    envelope_job job = {.step = step, .scratch = get_scratch(pool, blocks, stride)};
    if (!job.scratch) return CF_NO_MEMORY;
    for (int64_t round = 1; round <= rounds; round++) {
        job.first = job.last;
        job.last = step->state_count * round / rounds;
        cf_run_parallel(pool, vector_work, blocks, CF_SELECT_FUSED_TASK(pool, sweep_envelope_block),
                        &job);
        cf_count_work(pool, work / rounds);
        if (round < rounds && cf_check_interrupt(pool)) return CF_INTERRUPTED;
    }
    *summary = (cf_envelope_summary){0, 0};
    for (int block = 0; block < blocks; block++) {
        summary->amplitude = cf_max(job.summaries[block].amplitude, summary->amplitude);
        summary->magnitude = cf_max(job.summaries[block].magnitude, summary->magnitude);
    }
    const cf_node_table *target = &step->target;
    summary->magnitude += fmax(fabs(target->left_slope), fabs(target->right_slope)) * target->width;
    return CF_OK;
}

typedef struct {
    const cf_node_table *source, *target;
    double side;
    const int32_t *states;
    int64_t state_count;
    double *const *scratch;
} doubling_job;

/* out[j] = sign * the value at node `first + 2 j`. */
CF_INLINE void gather_nodes(const cf_node_table *table, int32_t state, int64_t first, int64_t count,
                            double sign, double *restrict out) {
    const double *row = table->values + table->stride * state;
    const int64_t start = first - table->first, top = table->width - 1;
    int64_t j = 0;
    for (; j < count && start + 2 * j < 0; j++)
        out[j] = sign * (row[0] + table->left_slope * (start + 2 * j));
    for (const int64_t end = cf_min_index((top + 2 - start) / 2, count); j < end; j++)
        out[j] = sign * row[start + 2 * j];
    for (; j < count; j++) out[j] = sign * (row[top] + table->right_slope * (start + 2 * j - top));
}

CF_FUSED_TASK(double_spacing_block) {
    const doubling_job *job = argument;
    const cf_node_table source = *job->source, target = *job->target;
    const workspace scratch =
        build_workspace(job->scratch[block], get_scratch_stride(&source, &target));
    double *even = scratch.mixed, *odd = scratch.sums, *from_left = scratch.best_cells;
    const double side = job->side;
    const int64_t end = cf_block_start(job->state_count, block + 1, blocks);
    for (int64_t k = cf_block_start(job->state_count, block, blocks); k < end; k++) {
        const int64_t state = job->states[k];
        double *out = target.values + target.stride * state;
        target.spans[2 * state] = floor(source.spans[2 * state] / 2) - 1;
        target.spans[2 * state + 1] = ceil(source.spans[2 * state + 1] / 2) + 1;
        if (side == 0) {
            gather_nodes(&source, state, 2 * target.first, target.width, 1, out);
            continue;
        }
        gather_nodes(&source, state, 2 * target.first, target.width + 1, side, even);
        gather_nodes(&source, state, 2 * target.first + 1, target.width, side, odd);
        from_left[0] = -INFINITY;
        FOR_EACH_VECTOR(j, target.width) {
            const cf_lanes before = AT(odd, j) - AT(even, j), after = AT(even, j + 1) - AT(odd, j);
            cf_lanes slopes, zeros = {0};
            limit_slopes(&before, &after, 0.5, &slopes);
            /* That may overshoot, which suits a payoff with a hinge, but grows peaks at a step. */
            if (source.left_slope == source.right_slope) {
                slopes = CF_MIN_LANES(CF_MAX_LANES(after, zeros), slopes);
                slopes = CF_MAX_LANES(CF_MIN_LANES(before, zeros), slopes);
            }
            AT(from_left, j + 1) = AT(odd, j) + slopes;
            AT(out, j) = CF_MAX_LANES(AT(even, j), AT(odd, j) - slopes);
        }
        FOR_EACH_VECTOR(j, target.width)
            AT(out, j) = side * CF_MAX_LANES(AT(out, j), AT(from_left, j));
    }
}

cf_status cf_double_spacing(cf_thread_pool *pool, const cf_node_table *source,
                            const cf_node_table *target, double side, const int32_t *states,
                            int64_t state_count) {
    const int64_t work = state_count * target->width;
    const int blocks = cf_count_blocks(pool, work, CF_MAX_THREADS);
    double *const *scratch = get_scratch(pool, blocks, get_scratch_stride(source, target));
    doubling_job job = {source, target, side, states, state_count, scratch};
    if (!job.scratch) return CF_NO_MEMORY;
    cf_run_parallel(pool, work, blocks, CF_SELECT_FUSED_TASK(pool, double_spacing_block), &job);
    return CF_OK;
}
