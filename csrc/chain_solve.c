/* Solves a chain one component at a time, by BiCGStab or by elimination. */
#include "chain.h"

/* The sweeps of one iterative solve: about the cost of a banded elimination, and the limit. */
#define MIN_SWEEPS 12
#define MAX_SWEEPS 20000

/* The bandwidth limit, met by queues and random walks. */
#define MAX_BANDWIDTH 16

/* Factorising n states on a two-dimensional grid takes about as long as sweeping
 * n (PLANAR_COST + PLANAR_COST_GROWTH sqrt(n)) entries. */
#define PLANAR_COST 400
#define PLANAR_COST_GROWTH 1.0
/* With wide rows, the dissection and the analysis alone take about this many sweeps. */
#define MIN_ANALYSIS_SWEEPS 40
/* The first factorisation must be this much cheaper, for its dissection and its memory. */
#define FIRST_COST_RATIO 2
/* A higher cost is estimated anew for each policy, whose graph may be far simpler. */
#define MAX_COST_RATIO 10
/* A short horizon bounds the sweeps that iteration needs, so it gets this many times the budget. */
#define MAX_SHORT_HORIZON 5e3
#define SHORT_HORIZON_RATIO 3
#define BACKOFF_GROWTH 3
#define MAX_BACKOFF 40

static void solve_singleton(const cf_subsystem *subsystem) {
    const cf_matrix *out = &subsystem->chain->out;
    double *x = subsystem->chain->vectors[X],
           sum = subsystem->chain->vectors[RHS][subsystem->first];
    x[subsystem->first] = 0;
    if (!subsystem->transposed)
        sum += cf_dot(out->columns, out->values, out->ptr[subsystem->first],
                      out->ptr[subsystem->last], x);
    x[subsystem->first] = sum / subsystem->chain->diagonal[subsystem->first];
}

/* Adds the outflow of a solved subsystem to the right-hand sides of the unsolved ones. */
static void propagate_outflow(const cf_subsystem *subsystem) {
    const cf_matrix out = subsystem->chain->out;
    double *const *v = subsystem->chain->vectors, *rhs = v[RHS];
    for (int32_t i = subsystem->first; i < subsystem->last; i++) {
        const double occupancy = v[X][i];
        for (int64_t k = out.ptr[i], end = out.ptr[i + 1]; occupancy && k < end; k++)
            if (out.columns[k] < subsystem->first) rhs[out.columns[k]] += occupancy * out.values[k];
    }
}

/* Iterates until all solves of this component and policy together have cost `budget` entries. */
static cf_status iterate_within_budget(const cf_subsystem *subsystem, double budget) {
    cf_chain *chain = subsystem->chain;
    const int64_t n = subsystem->last - subsystem->first,
                  entries = chain->out.ptr[subsystem->last] - chain->out.ptr[subsystem->first];
    if (chain->iterated_last != subsystem->last) chain->iterated_sweeps = 0;
    chain->iterated_last = subsystem->last;
    if (1 - chain->discount > 1 / MAX_SHORT_HORIZON) budget *= SHORT_HORIZON_RATIO;
    const double sweeps = budget / (double)(entries + 4 * n) - (double)chain->iterated_sweeps;
    if (sweeps < MIN_SWEEPS) return CF_INACCURATE;
    const int64_t initial_work = cf_thread_pool_get_work(subsystem->pool);
    const cf_status status = cf_solve_bicgstab(subsystem, (int64_t)fmin(sweeps, MAX_SWEEPS));
    chain->iterated_sweeps +=
        (cf_thread_pool_get_work(subsystem->pool) - initial_work) / (entries + 1);
    return status;
}

/* Iterates for the estimated time of a factorisation, which limits the time that is wasted.
 * Each time that fails, more of the following similar systems are factorised at once. */
static cf_status solve_wide_subsystem(const cf_subsystem *subsystem) {
    cf_chain *chain = subsystem->chain;
    cf_backoff *backoff = &chain->backoffs[chain->discount == 1];
    const double n = subsystem->last - subsystem->first;
    const int64_t entries = chain->out.ptr[subsystem->last] - chain->out.ptr[subsystem->first];
    const double planar_cost = fmax(n * (PLANAR_COST + PLANAR_COST_GROWTH * sqrt(n)),
                                    MIN_ANALYSIS_SWEEPS * (double)entries);
    const double expected_cost =
        planar_cost * (chain->factors ? chain->cost_ratio : FIRST_COST_RATIO);
    const bool is_similar = chain->discount >= backoff->discount;
    const bool skips_iteration = is_similar && backoff->remaining > 0;
    /* In three dimensions a residual stays level until the sweeps have crossed the chain, which is
     * soon, so the first rate is misleading. */
    cf_subsystem trial = *subsystem;
    trial.may_abandon = expected_cost <= FIRST_COST_RATIO * planar_cost;
    cf_status status =
        skips_iteration ? CF_INACCURATE : iterate_within_budget(&trial, expected_cost);
    if (status != CF_INACCURATE) {
        if (is_similar) backoff->interval = 0;
        return status;
    }
    double cost;
    if ((status = cf_analyse_sparse(subsystem, &cost)) != CF_OK) return status;
    chain->cost_ratio = fmin(cost / planar_cost, MAX_COST_RATIO);
    if (cost > 2 * expected_cost) {
        backoff->remaining = 0;
        status = iterate_within_budget(subsystem, cost);
        if (status != CF_INACCURATE) return status;
    } else if (skips_iteration) backoff->remaining--;
    else {
        const int interval = (int)fmin(BACKOFF_GROWTH * (backoff->interval + 1), MAX_BACKOFF);
        *backoff = (cf_backoff){chain->discount, interval, interval};
    }
    return cf_eliminate_sparse(subsystem);
}

static cf_status solve_subsystem(const cf_subsystem *subsystem) {
    cf_chain *chain = subsystem->chain;
    const int64_t n = subsystem->last - subsystem->first;
    if (n <= DENSE_THRESHOLD) return cf_eliminate_dense(subsystem);
    if (cf_is_factorised(subsystem)) return cf_eliminate_sparse(subsystem);
    const int64_t entries = chain->out.ptr[subsystem->last] - chain->out.ptr[subsystem->first];
    const int64_t band = cf_estimate_bandwidth(subsystem, MAX_BANDWIDTH);
    if (band > MAX_BANDWIDTH) chain->band_status = UNKNOWN; /* for a later policy with a band */
    if (band <= MAX_BANDWIDTH && chain->band_status != WIDE) {
        const int64_t sweep_limit = MIN_SWEEPS + n * band * band / (entries + 4 * n);
        const bool skips_iteration = chain->band_status == NARROW || chain->force_direct;
        cf_status status =
            skips_iteration ? CF_INACCURATE : cf_solve_bicgstab(subsystem, sweep_limit);
        if (status == CF_INACCURATE) status = cf_eliminate_band(subsystem, MAX_BANDWIDTH);
        if (chain->band_status != WIDE) return status;
    }
    return chain->force_direct ? cf_eliminate_sparse(subsystem) : solve_wide_subsystem(subsystem);
}

bool cf_chain_is_exact(const cf_chain *chain) {
    return chain->force_direct || chain->largest <= DENSE_THRESHOLD ||
           chain->size - cf_count_factorised(chain->factors) <= DENSE_THRESHOLD;
}

void cf_chain_force_direct_solve(cf_chain *chain) { chain->force_direct = true; }

typedef struct {
    const cf_chain *chain;
    const double *rhs;
    double *x;
} permutation_job;

static void gather_by_position_block(void *argument, int block, int blocks) {
    const permutation_job job = *(permutation_job *)argument;
    const int32_t *order = job.chain->order;
    double *x = job.chain->vectors[X], *rhs = job.chain->vectors[RHS];
    const int64_t last = cf_block_start(job.chain->size, block + 1, blocks);
    for (int64_t i = cf_block_start(job.chain->size, block, blocks); i < last; i++) {
        x[i] = job.x[order[i]];
        rhs[i] = job.rhs[order[i]];
    }
}

/* A state that the roots cannot reach gets 0. */
static void gather_by_state_block(void *argument, int block, int blocks) {
    const permutation_job job = *(permutation_job *)argument;
    const int32_t *position = job.chain->position;
    const double *x = job.chain->vectors[X];
    const int64_t last = cf_block_start(job.chain->states, block + 1, blocks);
    for (int64_t s = cf_block_start(job.chain->states, block, blocks); s < last; s++)
        job.x[s] = position[s] < 0 ? 0 : x[position[s]];
}

cf_status cf_chain_solve(cf_chain *chain, cf_thread_pool *pool, bool transposed, const double *rhs,
                         double atol, double rtol, double *x) {
    cf_status result = CF_OK;
    cf_subsystem subsystem = {
        chain, pool, transposed ? &chain->in : &chain->out, transposed, 0, 0, atol, rtol, false};
    permutation_job job = {chain, rhs, x};
    cf_run_parallel(pool, chain->size, CF_MAX_THREADS, gather_by_position_block, &job);
    for (int32_t k = 0; k < chain->components; k++) {
        int32_t c = transposed ? chain->components - 1 - k : k;
        subsystem.first = chain->starts[c];
        subsystem.last = chain->starts[c + 1];
        cf_status status = CF_OK;
        if (subsystem.last - subsystem.first == 1) solve_singleton(&subsystem);
        else status = cf_check_interrupt(pool) ? CF_INTERRUPTED : solve_subsystem(&subsystem);
        if (status == CF_INACCURATE) result = status;
        else if (status != CF_OK) return status;
        if (transposed && subsystem.first) propagate_outflow(&subsystem);
    }
    cf_run_parallel(pool, chain->states, CF_MAX_THREADS, gather_by_state_block, &job);
    cf_count_work(pool, chain->out.ptr[chain->size]);
    return result;
}

typedef struct {
    const cf_chain *chain;
    double sums[CF_MAX_THREADS];
} product_job;

CF_TASK(multiply_block) {
    product_job *job = argument;
    const cf_matrix out = job->chain->out;
    const double *values = job->chain->vectors[X], *occupancy = job->chain->vectors[RHS];
    const int64_t last = cf_block_start(job->chain->size, block + 1, blocks);
    double sum = 0;
    for (int64_t i = cf_block_start(job->chain->size, block, blocks); i < last; i++) {
        CF_PREFETCH_ROW(out.columns, out.values, out.ptr[i], 1);
        const double next = cf_dot(out.columns, out.values, out.ptr[i], out.ptr[i + 1], values);
        sum += occupancy[i] * (job->chain->diagonal[i] * values[i] - next);
    }
    job->sums[block] = sum;
}

double cf_chain_multiply(cf_chain *chain, cf_thread_pool *pool, const double *occupancy,
                         const double *values) {
    const int64_t entries = chain->out.ptr[chain->size];
    permutation_job permutation = {chain, occupancy, (double *)values};
    cf_run_parallel(pool, chain->size, CF_MAX_THREADS, gather_by_position_block, &permutation);
    product_job job = {chain};
    const int blocks =
        cf_run_parallel(pool, entries, CF_MAX_THREADS, CF_SELECT_TASK(pool, multiply_block), &job);
    cf_count_work(pool, entries);
    for (int block = 1; block < blocks; block++) job.sums[0] += job.sums[block];
    return job.sums[0];
}

cf_status cf_chain_solve_stationary(cf_chain *chain, cf_thread_pool *pool, bool banded_only,
                                    double *x) {
    const int32_t max_bandwidth = banded_only ? MAX_BANDWIDTH : INT32_MAX;
    memset(x, 0, (size_t)chain->states * sizeof *x);
    for (int32_t c = 0; c < chain->components; c++) {
        if (!cf_is_closed(chain, c)) continue;
        const cf_subsystem subsystem = {chain,
                                        pool,
                                        &chain->in,
                                        true,
                                        chain->starts[c],
                                        chain->starts[c + 1],
                                        .stationary = true};
        cf_status status = CF_INACCURATE;
        memset(chain->vectors[RHS] + subsystem.first, 0,
               (size_t)(subsystem.last - subsystem.first) * sizeof *x);
        if (subsystem.last - subsystem.first <= DENSE_THRESHOLD)
            status = cf_eliminate_dense(&subsystem);
        else if (!banded_only ||
                 (chain->band_status != WIDE &&
                  cf_estimate_bandwidth(&subsystem, max_bandwidth) <= max_bandwidth))
            status = cf_eliminate_band(&subsystem, max_bandwidth);
        if (status != CF_OK) return status;
        for (int32_t i = subsystem.first; i < subsystem.last; i++)
            x[chain->order[i]] = chain->vectors[X][i];
    }
    return CF_OK;
}
