/* Solves a chain that is distributed over MPI ranks, in lockstep with the other ranks.
 *
 * Each ghost is one more unknown. For values it equals the remote state; for occupancies it
 * collects the flow to that state. The other ranks therefore only add an inflow to the right-hand
 * side of each sweep, and their terms to each reduction. */
#include "chain.h"

/* The sweep limit of one distributed solve. */
#define MAX_SWEEPS 50000

const double *cf_halo_exchange_inflow(const cf_subsystem *subsystem, const double *x) {
    cf_chain *chain = subsystem->chain;
    const cf_halo *halo = chain->halo;
    const int32_t *ghosts = chain->position + halo->local_count,
                  *border_states = halo->border_states;
    const int64_t ghost_count = chain->states - halo->local_count;
    double *inflow = chain->inflow;
    if (chain->host_failed) return inflow;
    /* A state that the roots cannot reach has no position, and nothing flows through it. */
    if (subsystem->transposed)
        for (int64_t k = 0; k < ghost_count; k++)
            halo->ghost_buffer[k] = ghosts[k] < 0 ? 0 : x[ghosts[k]];
    else
        for (int64_t k = 0; k < halo->border_count; k++)
            halo->border_buffer[k] =
                chain->position[border_states[k]] < 0 ? 0 : x[chain->position[border_states[k]]];
    chain->host_failed = !halo->exchange_buffers(halo->host, subsystem->transposed);
    if (!subsystem->transposed) {
        for (int64_t k = 0; k < ghost_count; k++)
            if (ghosts[k] >= 0) inflow[ghosts[k]] = halo->ghost_buffer[k];
        return inflow;
    }
    for (int64_t k = 0; k < halo->border_count; k++)
        if (chain->position[border_states[k]] >= 0) inflow[chain->position[border_states[k]]] = 0;
    for (int64_t k = 0; k < halo->border_count; k++)
        if (chain->position[border_states[k]] >= 0)
            inflow[chain->position[border_states[k]]] += halo->border_buffer[k];
    return inflow;
}

void cf_halo_reduce(cf_chain *chain, double sums[3]) {
    chain->host_failed =
        chain->host_failed || !chain->halo->reduce_scalars(chain->halo->host, sums);
    /* NaN terminates the iteration. */
    if (chain->host_failed) sums[0] = sums[1] = sums[2] = NAN;
}

/* Initialises the ghosts from the guess; otherwise the first sweep would corrupt the border. */
static void initialise_ghosts(const cf_subsystem *subsystem) {
    const cf_chain *chain = subsystem->chain;
    const cf_matrix in = chain->in;
    double *x = chain->vectors[X];
    const double *inflow = subsystem->transposed ? NULL : cf_halo_exchange_inflow(subsystem, x);
    for (int32_t ghost = chain->halo->local_count; ghost < chain->states; ghost++) {
        const int32_t i = chain->position[ghost];
        if (i >= 0)
            x[i] = inflow ? inflow[i] : cf_dot(in.columns, in.values, in.ptr[i], in.ptr[i + 1], x);
    }
}

cf_status cf_chain_solve_distributed(cf_chain *chain, cf_thread_pool *pool, const cf_halo *halo,
                                     bool transposed, const double *rhs, double atol, double rtol,
                                     double *x) {
    const cf_subsystem subsystem = {
        chain, pool, transposed ? &chain->in : &chain->out, transposed, 0, chain->size, atol, rtol};
    if (transposed && !cf_transpose(&subsystem)) return CF_NO_MEMORY;
    /* Only the border's pages are ever written. */
    if (!(chain->inflow = calloc((size_t)chain->size + 1, sizeof(double)))) return CF_NO_MEMORY;
    chain->halo = halo;
    chain->host_failed = false;
    for (int32_t i = 0; i < chain->size; i++) {
        const int32_t state = chain->order[i];
        chain->vectors[X][i] = state < halo->local_count ? x[state] : 0;
        chain->vectors[RHS][i] = state < halo->local_count ? rhs[state] : 0;
    }
    initialise_ghosts(&subsystem);
    cf_status status = cf_solve_bicgstab(&subsystem, MAX_SWEEPS);
    chain->halo = NULL;
    free(chain->inflow);
    if (chain->host_failed) return CF_INTERRUPTED;
    if (status != CF_OK && status != CF_INACCURATE) return status;
    for (int32_t state = 0; state < halo->local_count; state++)
        x[state] = chain->position[state] < 0 ? 0 : chain->vectors[X][chain->position[state]];
    return status;
}
