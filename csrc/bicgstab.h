/* BiCGStab (van der Vorst, 1992), preconditioned by a Gauss-Seidel sweep.
 *
 * With G the sweep and K = I - G (no right-hand side), the step e solves K e = G(x) - x. Inner
 * products weight each state by the reciprocal of its tolerance, so rare states are as accurate as
 * common ones. For values, the constant vector is the slowest mode, and is deflated.
 *
 * This file is compiled once for each precision of the step. The including file defines:
 *   real               the type of the step, and REAL_EPSILON
 *   IS_SINGLE          whether that is float
 *   RESTART_REDUCTION  the reduction of the residual after which a cycle restarts from the true one
 *   MULTIPLY_ROW       the product of a matrix's row and a vector */

/* A cycle is aborted once its residual has grown by this factor. */
#define DIVERGENCE_FACTOR 1e9
/* A cycle in single precision restarts after this many iterations, in case it has stagnated. */
#define MAX_SINGLE_ITERATIONS 150
/* The cosine between a residual and its image below which a minimising step is too short. */
#define MIN_COSINE 0.1
/* After this fraction of its sweeps, a solve extrapolates its rate of convergence, which may still
 * grow by the second factor. */
#define TRIAL_FRACTION 0.15
#define MAX_ACCELERATION 1.5

/* Threads copy the values that they read in segments of this many states. */
#define SEGMENT_SIZE 32
/* Solving a metastable set costs about as much as sweeping this many states. */
#define METASTABLE_SET_COST 150

#define SELECT_TASK(task) CF_SELECT_TASK(job->subsystem.pool, task)

typedef struct {
    double first, second, largest, padding[5];
} sums;

typedef struct {
    cf_subsystem subsystem;
    real *vectors[VECTOR_COUNT]; /* the chain's, from RESIDUAL on */
    const real *source, *rhs;
    const double *inflow; /* from other ranks, or NULL */
    real *target;
    double unit; /* of the steps and residuals */
    int blocks;
    double *const *copies; /* what each block sweeps, as `real` */
    cf_metastable_set *metastable_sets;
    int32_t metastable_count;
    bool inexact; /* use the direct residual, with roundoff of about DBL_EPSILON * |x| */
    double alpha, beta, omega, mean;
    double max_sweeps, first_size, min_size; /* of the whole solve; sizes are weighted residuals */
    sums sums[CF_MAX_THREADS];
} krylov_job;

static sums run_pass(krylov_job *job, cf_task task) {
    const cf_subsystem *subsystem = &job->subsystem;
    int64_t entries =
        subsystem->matrix->ptr[subsystem->last] - subsystem->matrix->ptr[subsystem->first];
    int blocks = cf_run_parallel(subsystem->pool, entries, job->blocks, task, job);
    sums total = job->sums[0];
    for (int block = 1; block < blocks; block++) {
        total.first += job->sums[block].first;
        total.second += job->sums[block].second;
        total.largest = cf_max(job->sums[block].largest, total.largest);
    }
    return total;
}

/* Runs a pass and reduces its sums, over all ranks if the chain is distributed. */
static sums run_and_reduce(krylov_job *job, cf_task task) {
    const sums local = run_pass(job, task);
    double all[] = {local.first, local.second, local.largest};
    if (job->subsystem.chain->halo) cf_halo_reduce(job->subsystem.chain, all);
    return (sums){.first = all[0], .second = all[1], .largest = all[2]};
}

CF_INLINE int32_t find_block_start(const cf_subsystem *subsystem, int block, int blocks) {
    return subsystem->first +
           (int32_t)cf_block_start(subsystem->last - subsystem->first, block, blocks);
}

/* Declares a block's range and vectors. */
#define BEGIN_BLOCK                                                                                \
    krylov_job *job = argument;                                                                    \
    real *const *v = job->vectors;                                                                 \
    const int32_t first = find_block_start(&job->subsystem, block, blocks),                        \
                  last = find_block_start(&job->subsystem, block + 1, blocks)

/* Each block's copy is followed by a mask of the segments that it reads. */
CF_INLINE uint8_t *get_read_mask(const krylov_job *job, int block) {
    return (uint8_t *)(job->copies[block] + job->subsystem.chain->states);
}

/* Marks the segments that these states read. Other components are solved, so their steps are
 * zero. */
static void mark_reads(const krylov_job *job, int block, int32_t first, int32_t last) {
    const cf_matrix matrix = *job->subsystem.matrix;
    const int32_t component_start = job->subsystem.first;
    real *copy = (real *)job->copies[block];
    uint8_t *read_mask = get_read_mask(job, block);
    for (int32_t segment = first / SEGMENT_SIZE; segment <= (last - 1) / SEGMENT_SIZE; segment++)
        read_mask[segment] = true;
    if (job->blocks == 1 && (job->subsystem.transposed || !component_start)) return;
    for (int64_t k = matrix.ptr[first], end = matrix.ptr[last]; k < end; k++)
        if (matrix.columns[k] < component_start) copy[matrix.columns[k]] = 0;
        else read_mask[(uint32_t)matrix.columns[k] / SEGMENT_SIZE] = true;
}

static void mark_reads_block(void *argument, int block, int blocks) {
    const krylov_job *job = argument;
    const cf_subsystem *subsystem = &job->subsystem;
    memset(get_read_mask(job, block) + subsystem->first / SEGMENT_SIZE, 0,
           (size_t)((subsystem->last - 1) / SEGMENT_SIZE - subsystem->first / SEGMENT_SIZE + 1));
    mark_reads(job, block, find_block_start(subsystem, block, blocks),
               find_block_start(subsystem, block + 1, blocks));
    for (const cf_metastable_set *set = job->metastable_sets;
         set < job->metastable_sets + job->metastable_count; set++)
        for (int32_t i = 0; i < set->size; i++)
            mark_reads(job, block, set->members[i], set->members[i] + 1);
}

/* Solves for each set's states exactly, given the rest of `x`. */
static void solve_metastable_sets(const krylov_job *job, real *x) {
    const cf_matrix matrix = *job->subsystem.matrix;
    double b[MAX_METASTABLE_SIZE];
    for (const cf_metastable_set *set = job->metastable_sets;
         set < job->metastable_sets + job->metastable_count; set++) {
        const int32_t *members = set->members;
        for (int32_t i = 0; i < set->size; i++) x[members[i]] = 0;
        for (int32_t i = 0; i < set->size; i++)
            b[i] = (job->rhs ? job->rhs[members[i]] : 0) + MULTIPLY_ROW(matrix, members[i], 0, x);
        cf_substitute(set->table, set->size, job->subsystem.transposed, b);
        for (int32_t i = 0; i < set->size; i++) x[members[i]] = (real)b[i];
    }
}

static void copy_read_segments(const krylov_job *job, int block) {
    const cf_subsystem *subsystem = &job->subsystem;
    const real *source = job->source;
    const uint8_t *read_mask = get_read_mask(job, block);
    for (int64_t from = subsystem->first, to; from < subsystem->last; from = to) {
        bool needed = read_mask[from / SEGMENT_SIZE];
        for (to = from - from % SEGMENT_SIZE;
             to < subsystem->last && read_mask[to / SEGMENT_SIZE] == needed;)
            to += SEGMENT_SIZE;
        size_t bytes =
            (size_t)((to < subsystem->last ? to : subsystem->last) - from) * sizeof *source;
        if (needed) memcpy((real *)job->copies[block] + from, source + from, bytes);
    }
}

/* `sign` is a constant at each call, and so is whether `rhs` is NULL. */
CF_INLINE void sweep_rows(const cf_subsystem *subsystem, int32_t first, int32_t last, int sign,
                          const real *rhs, real *x) {
    const cf_matrix matrix = *subsystem->matrix;
    const double *inverse = subsystem->chain->inverse;
    for (int64_t i = sign < 0 ? last - 1 : first, left = last - first; left--; i += sign) {
        /* A negligible term keeps a step that decays with distance from becoming subnormal. */
        const real constant = rhs ? rhs[i] : IS_SINGLE ? 1e-7f : 0;
        x[i] = (constant + MULTIPLY_ROW(matrix, i, sign, x)) * (real)inverse[i];
    }
}

/* Returns G(source), with `rhs` if there is one. Each thread sweeps its own copy, for determinism.
 * Occupancies are swept in the reverse order of values. */
CF_INLINE const real *run_gauss_seidel(const krylov_job *job, int block, int32_t first,
                                       int32_t last) {
    const cf_subsystem *subsystem = &job->subsystem;
    real *x = (real *)job->copies[block];
    copy_read_segments(job, block);
    if (!subsystem->transposed) solve_metastable_sets(job, x);
    if (job->rhs) sweep_rows(subsystem, first, last, subsystem->transposed ? -1 : 1, job->rhs, x);
    else if (subsystem->transposed) sweep_rows(subsystem, first, last, -1, NULL, x);
    else sweep_rows(subsystem, first, last, 1, NULL, x);
    if (subsystem->transposed) solve_metastable_sets(job, x);
    return x;
}

/* The shadow residual is the weights times a pseudorandom factor. This avoids the breakdown of the
 * usual choice when the residual is concentrated in a few states. */
CF_INLINE real compute_shadow(const real *weight, int32_t i) {
    uint32_t hash = (uint32_t)i * 2654435761u;
    return weight[i] * (1 + (real)(int32_t)(hash * (hash >> 13)) * 0x1p-31f);
}

/* target = K source + mean * CONSTANT_IMAGE, and the inner products that BiCGStab needs next. */
CF_TASK(apply_block) {
    BEGIN_BLOCK;
    const real *swept = run_gauss_seidel(job, block, first, last);
    const real *source = job->source, *constant_image = v[CONSTANT_IMAGE], *weight = v[WEIGHT];
    const real mean = (real)job->mean;
    real *target = job->target;
    double dot = 0, square = 0;
    if (target == v[DIRECTION_IMAGE]) {
#pragma omp simd reduction(+ : dot)
        for (int32_t i = first; i < last; i++) {
            target[i] = source[i] - swept[i] + mean * constant_image[i];
            dot += compute_shadow(weight, i) * target[i];
        }
    } else {
#pragma omp simd reduction(+ : dot, square)
        for (int32_t i = first; i < last; i++) {
            target[i] = source[i] - swept[i] + mean * constant_image[i];
            const double weighted = weight[i] * target[i];
            dot += weighted * (weight[i] * source[i]);
            square += weighted * weighted;
        }
    }
    job->sums[block] = (sums){.first = dot, .second = square};
}

CF_TASK(update_direction_block) {
    BEGIN_BLOCK;
    const real *residual = v[RESIDUAL], *image = v[DIRECTION_IMAGE];
    const real beta = (real)job->beta, omega = (real)job->omega;
    real *direction = v[DIRECTION];
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (int32_t i = first; i < last; i++) {
        direction[i] = residual[i] + beta * (direction[i] - omega * image[i]);
        total += direction[i];
    }
    job->sums[block] = (sums){.first = total};
}

CF_TASK(half_step_block) {
    BEGIN_BLOCK;
    const real *image = v[DIRECTION_IMAGE], *weight = v[WEIGHT], alpha = (real)job->alpha;
    real *residual = v[RESIDUAL];
    double total = 0, square = 0;
#pragma omp simd reduction(+ : total, square)
    for (int32_t i = first; i < last; i++) {
        residual[i] -= alpha * image[i];
        total += residual[i];
        const double weighted = weight[i] * residual[i];
        square += weighted * weighted;
    }
    job->sums[block] = (sums){.first = total, .second = square};
}

CF_TASK(full_step_block) {
    BEGIN_BLOCK;
    const real *direction = v[DIRECTION], *residual_image = v[RESIDUAL_IMAGE], *weight = v[WEIGHT];
    const real alpha = (real)job->alpha, omega = (real)job->omega;
    real *residual = v[RESIDUAL], *step = v[STEP], largest = 0;
    double dot = 0;
#pragma omp simd reduction(+ : dot) reduction(max : largest)
    for (int32_t i = first; i < last; i++) {
        step[i] += alpha * direction[i] + omega * residual[i];
        residual[i] -= omega * residual_image[i];
        dot += compute_shadow(weight, i) * residual[i];
        const real size = (real)fabs(weight[i] * residual[i]);
        largest = size > largest ? size : largest;
    }
    job->sums[block] = (sums){.first = dot, .largest = largest};
}

/* Starts a cycle from the residual in `rhs`. The second sum is the residual's 1-norm. */
CF_TASK(start_block) {
    BEGIN_BLOCK;
    const real *swept = run_gauss_seidel(job, block, first, last);
    const double *x = job->subsystem.chain->vectors[X];
    const double atol = job->subsystem.atol, rtol = job->subsystem.rtol, unit = job->unit;
    real *residual = v[RESIDUAL], *weight = v[WEIGHT];
    double dot = 0, norm = 0, largest = 0;
#pragma omp simd reduction(+ : dot, norm) reduction(max : largest)
    for (int32_t i = first; i < last; i++) {
        residual[i] = swept[i];
        weight[i] = (real)(unit / (atol + rtol * fabs(x[i] + unit * residual[i])));
        dot += compute_shadow(weight, i) * residual[i];
        norm += fabs(residual[i]);
        const double size = fabs(weight[i] * residual[i]);
        largest = size > largest ? size : largest;
    }
    job->sums[block] = (sums){.first = dot, .second = norm, .largest = largest};
}

static void clear_block(void *argument, int block, int blocks) {
    BEGIN_BLOCK;
    size_t bytes = (size_t)(last - first) * sizeof(real);
    memset(v[DIRECTION] + first, 0, bytes);
    memset(v[RESIDUAL] + first, 0, bytes);
    memset(v[DIRECTION_IMAGE] + first, 0, bytes);
    memset(v[STEP] + first, 0, bytes);
}

/* RESIDUAL_IMAGE = each state's exit probability from the component: K 1 without cancellation. */
static void sum_exits_block(void *argument, int block, int blocks) {
    BEGIN_BLOCK;
    const cf_chain *chain = job->subsystem.chain;
    for (int32_t i = first; i < last; i++) v[RESIDUAL_IMAGE][i] = (real)chain->exit_probability[i];
    for (int32_t i = first; job->subsystem.first && i < last; i++)
        for (int64_t k = chain->out.ptr[i]; k < chain->out.ptr[i + 1]; k++)
            if (chain->out.columns[k] < job->subsystem.first)
                v[RESIDUAL_IMAGE][i] += (real)chain->out.values[k];
    /* Mass that reaches a ghost continues on another rank. */
    for (int32_t i = first; chain->halo && i < last; i++)
        if (chain->stops[i]) v[RESIDUAL_IMAGE][i] = 0;
}

/* CONSTANT_IMAGE = K 1 for values, and zero for occupancies. */
CF_TASK(constant_image_block) {
    BEGIN_BLOCK;
    const real *swept =
        job->subsystem.transposed ? v[STEP] : run_gauss_seidel(job, block, first, last);
    double total = 0;
    real *constant_image = v[CONSTANT_IMAGE];
#pragma omp simd reduction(+ : total)
    for (int32_t i = first; i < last; i++) total += constant_image[i] = swept[i];
    job->sums[block] = (sums){.first = total};
}

CF_TASK(measure_step_block) {
    BEGIN_BLOCK;
    const real *step = v[STEP], *weight = v[WEIGHT];
    double total = 0, largest = 0;
#pragma omp simd reduction(+ : total) reduction(max : largest)
    for (int32_t i = first; i < last; i++) {
        double size = fabs(weight[i] * step[i]);
        total += step[i];
        largest = size > largest ? size : largest;
    }
    job->sums[block] = (sums){.first = total, .largest = largest};
}

/* Adding the residual is one more Gauss-Seidel sweep, at no cost. */
CF_TASK(apply_step_block) {
    BEGIN_BLOCK;
    const real *step = v[STEP], *residual = v[RESIDUAL];
    const double unit = job->unit, mean = job->mean;
    double *x = job->subsystem.chain->vectors[X];
    for (int32_t i = first; i < last; i++) x[i] += unit * (step[i] + mean + residual[i]);
}

CF_INLINE void add_compensated(double term, double *sum, double *error) {
    double next = *sum + term, addend = next - *sum;
    *error += (*sum - (next - addend)) + (term - addend);
    *sum = next;
}

/* Values enter as differences. Occupancies enter as fluxes, each rounded identically at both ends.
 */
CF_TASK(compute_residual_block) {
    BEGIN_BLOCK;
    const cf_chain *chain = job->subsystem.chain;
    const cf_matrix out = chain->out, in = chain->in;
    const double *x = chain->vectors[X], scale = 1 / job->unit;
    for (int32_t i = first; i < last; i++) {
        double sum = chain->vectors[RHS][i], error = 0;
        if (job->inflow) add_compensated(job->inflow[i], &sum, &error);
        if (job->inexact) {
            const cf_matrix *matrix = job->subsystem.matrix;
            CF_PREFETCH_ROW(matrix->columns, matrix->values, matrix->ptr[i], 1);
            sum += cf_dot(matrix->columns, matrix->values, matrix->ptr[i], matrix->ptr[i + 1], x);
            error = -chain->diagonal[i] * x[i];
        } else if (job->subsystem.transposed) {
            add_compensated(-chain->exit_probability[i] * x[i], &sum, &error);
            for (int64_t k = in.ptr[i]; k < in.ptr[i + 1]; k++)
                add_compensated(in.values[k] * x[in.columns[k]], &sum, &error);
            for (int64_t k = out.ptr[i]; k < out.ptr[i + 1]; k++)
                add_compensated(-out.values[k] * x[i], &sum, &error);
        } else {
            sum -= chain->exit_probability[i] * x[i];
            for (int64_t k = out.ptr[i]; k < out.ptr[i + 1]; k++)
                sum += out.values[k] * (x[out.columns[k]] - x[i]);
        }
        v[RESIDUAL_IMAGE][i] = (real)(scale * (sum + error));
    }
}

/* Runs a pass that contains a sweep, and charges it to `budget`. With `rhs`, `source` is zero. */
static sums run_sweep(krylov_job *job, cf_task task, const real *source, const real *rhs,
                      int64_t *budget) {
    const cf_subsystem *subsystem = &job->subsystem;
    const int64_t *ptr = subsystem->matrix->ptr;
    const int64_t entries = ptr[subsystem->last] - ptr[subsystem->first];
    cf_count_work(subsystem->pool, IS_SINGLE ? cf_single_work(entries) : entries);
    job->source = source;
    job->rhs = rhs;
#if !IS_SINGLE
    if (subsystem->chain->halo && !rhs) job->rhs = cf_halo_exchange_inflow(subsystem, source);
#endif
    --*budget;
    return run_and_reduce(job, task);
}

/* The step that minimises the residual. If that is tiny, BiCGStab stagnates (Sleijpen and van der
 * Vorst, 1995), so a plain Gauss-Seidel step is taken, which is a contraction in another norm. */
static double choose_omega(double dot, double image_square, double residual_square) {
    if (!(image_square > 0)) return 0;
    return dot < MIN_COSINE * sqrt(image_square) * sqrt(residual_square) ? 1 : dot / image_square;
}

/* Whether the residual, which is `size` with `budget` sweeps left, falls too slowly to reach 1. */
static bool is_too_slow(krylov_job *job, double size, int64_t budget) {
    if (!job->first_size) job->first_size = job->min_size = size;
    job->min_size = fmin(size, job->min_size);
    const double used = job->max_sweeps - (double)budget;
    if (!job->subsystem.may_abandon || used < TRIAL_FRACTION * job->max_sweeps) return false;
    const double rate = log(job->first_size / job->min_size) / used;
    return MAX_ACCELERATION * rate * (double)budget < log(job->min_size);
}

/* One BiCGStab cycle. Returns the final maximum weighted residual, and in `peak` the maximum over
 * all iterations. `deflation` maps the sum of a vector to its coefficient on the constant mode. */
static double run_cycle(krylov_job *job, sums start, double deflation, int64_t *budget,
                        double *peak) {
    real *const *v = job->vectors;
    double rho = start.first, size = *peak = start.largest;
    job->beta = job->omega = 0;
    for (int count = 0; size > 1 && *budget > 0; count++) {
        /* In single precision, the rounding errors of the peak soon dominate. */
        if (size <= RESTART_REDUCTION * (IS_SINGLE ? *peak : start.largest)) break;
        if (IS_SINGLE && count >= MAX_SINGLE_ITERATIONS) break;
        if (cf_check_interrupt(job->subsystem.pool)) return -1;
        if (is_too_slow(job, size, *budget)) {
            *budget = 0;
            break;
        }
        job->mean = deflation * run_and_reduce(job, SELECT_TASK(update_direction_block)).first;
        job->target = v[DIRECTION_IMAGE];
        job->alpha =
            rho / run_sweep(job, SELECT_TASK(apply_block), v[DIRECTION], NULL, budget).first;
        if (!isfinite(job->alpha) || job->alpha == 0) break;
        const sums half = run_and_reduce(job, SELECT_TASK(half_step_block));
        job->mean = deflation * half.first;
        job->target = v[RESIDUAL_IMAGE];
        sums residual_image = run_sweep(job, SELECT_TASK(apply_block), v[RESIDUAL], NULL, budget);
        job->omega = choose_omega(residual_image.first, residual_image.second, half.second);
        sums next = run_and_reduce(job, SELECT_TASK(full_step_block));
        size = isfinite(next.first) ? next.largest : INFINITY;
        *peak = cf_max(size, *peak);
        job->beta = next.first / rho * job->alpha / job->omega;
        rho = next.first;
        if (!isfinite(job->beta) || size > DIVERGENCE_FACTOR * start.largest) break;
    }
    return size;
}

static sums restart_cycle(krylov_job *job, int64_t *budget) {
    real *const *v = job->vectors;
    const cf_chain *chain = job->subsystem.chain;
    run_pass(job, clear_block);
    job->inflow = chain->halo ? cf_halo_exchange_inflow(&job->subsystem, chain->vectors[X]) : NULL;
    run_pass(job, SELECT_TASK(compute_residual_block));
    return run_sweep(job, SELECT_TASK(start_block), v[DIRECTION], v[RESIDUAL_IMAGE], budget);
}

/* The largest factor by which a sweep magnifies the absolute error of a rounded entry. */
static double find_max_inverse(const cf_subsystem *subsystem) {
    const double *inverse = subsystem->chain->inverse;
    double maximum = 0;
#pragma omp simd reduction(max : maximum)
    for (int32_t i = subsystem->first; i < subsystem->last; i++)
        maximum = inverse[i] > maximum ? inverse[i] : maximum;
    return maximum;
}

static cf_status run_cycles(krylov_job *job, int64_t *budget) {
    real *const *v = job->vectors;
    const double max_inverse = IS_SINGLE ? find_max_inverse(&job->subsystem) : 0;
    double deflation = NAN, last_size = INFINITY;
    for (job->inexact = job->subsystem.rtol >= 4 * DBL_EPSILON; *budget > 0;
         job->inexact &= IS_SINGLE) {
        sums start = restart_cycle(job, budget);
        if (!isfinite(start.first)) break;
        const bool is_in_range = start.second * max_inverse < MAX_SINGLE_RESIDUAL;
        if (IS_SINGLE && !(is_in_range && start.largest < last_size / 2)) break;
        last_size = start.largest;
        if (start.largest > 1 && isnan(deflation)) {
            if (!job->subsystem.transposed) run_pass(job, sum_exits_block);
            double total = run_sweep(job, SELECT_TASK(constant_image_block), v[DIRECTION],
                                     v[RESIDUAL_IMAGE], budget)
                               .first;
            deflation = total > 0 ? 1 / total : 0;
        }
        double peak, size = run_cycle(job, start, deflation, budget, &peak);
        if (size < 0) return CF_INTERRUPTED;
        if (size > 1 && !(size < start.largest / 2)) {
            if (IS_SINGLE) break;
            /* Unaccelerated sweeps always make progress, and change the next cycle's start. */
            job->mean = 0;
            for (int i = 0; i < 5; i++) {
                restart_cycle(job, budget);
                run_pass(job, SELECT_TASK(apply_step_block));
            }
            if (cf_check_interrupt(job->subsystem.pool)) return CF_INTERRUPTED;
            continue;
        }
        sums step = run_and_reduce(job, SELECT_TASK(measure_step_block));
        /* The recurrence drifts from the true residual by the rounding of what it has added. */
        const double drift = 8 * REAL_EPSILON * cf_max(step.largest, peak);
        if (IS_SINGLE && !(drift < cf_max(start.largest, 1))) break;
        job->mean = isnan(deflation) ? 0 : deflation * step.first;
        run_pass(job, SELECT_TASK(apply_step_block));
        if (size <= 1 && drift <= 1) return CF_OK;
    }
    return CF_INACCURATE;
}

/* Metastable sets are ignored if solving them all would cost as much as a sweep. */
static bool find_metastable_sets(krylov_job *job) {
    const cf_subsystem *subsystem = &job->subsystem;
    int32_t count = 0;
    for (int32_t i = subsystem->first; i < subsystem->last; i++)
        count += subsystem->chain->is_cycle_root[i];
    if (count > (subsystem->last - subsystem->first) / METASTABLE_SET_COST) count = 0;
    if (!(job->metastable_sets = malloc((size_t)count * sizeof *job->metastable_sets + 1)))
        return false;
    for (int32_t i = subsystem->first; job->metastable_count < count; i++)
        if (subsystem->chain->is_cycle_root[i])
            cf_metastable_set_build(subsystem, i, &job->metastable_sets[job->metastable_count++]);
    return true;
}

static cf_status solve_iteratively(const cf_subsystem *subsystem, int64_t *sweeps) {
    cf_chain *chain = subsystem->chain;
    if (subsystem->transposed && !cf_transpose(subsystem)) return CF_NO_MEMORY;
    int64_t entries =
        subsystem->matrix->ptr[subsystem->last] - subsystem->matrix->ptr[subsystem->first];
    krylov_job job = {.subsystem = *subsystem,
                      .max_sweeps = (double)*sweeps,
                      .unit = IS_SINGLE ? subsystem->atol : 1,
                      .blocks =
                          cf_count_blocks(subsystem->pool, entries,
                                          (subsystem->last - subsystem->first) / SEGMENT_SIZE)};
    for (int i = RESIDUAL; i < VECTOR_COUNT; i++) job.vectors[i] = (real *)chain->vectors[i];
    job.copies = cf_get_scratch(subsystem->pool, job.blocks,
                                chain->states + (int64_t)chain->states / SEGMENT_SIZE + 1);
    if (!job.copies || !find_metastable_sets(&job)) return CF_NO_MEMORY;
    run_pass(&job, mark_reads_block);
    cf_status status = run_cycles(&job, sweeps);
    free(job.metastable_sets);
    return status;
}
