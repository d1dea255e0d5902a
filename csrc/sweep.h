/* What the Bellman sweeps over CSR rows, shared rows and factors have in common. */
#ifndef CMDPFAST_SWEEP_H
#define CMDPFAST_SWEEP_H

#include "internal.h"

/* The arguments of `cf_run_bellman_sweep`, and each block's result. */
typedef struct {
    const cf_dynamics *model;
    const double *reward, *state_weights, *before;
    double discount, margin, *after, *const *copies;
    double *gaps, drift; /* only for `cf_run_partial_sweep` */
    cf_sweep_order order;
    int32_t *policy;
    cf_sweep_result results[CF_MAX_THREADS];
    bool scattered;
} cf_sweep_job;

CF_INLINE cf_sweep_job cf_create_sweep_job(const cf_dynamics *model, const double *reward,
                                           double discount, double margin,
                                           const double *state_weights, const double *before,
                                           double *after, int32_t *policy) {
    return (cf_sweep_job){.model = model,
                          .reward = reward,
                          .state_weights = state_weights,
                          .before = before,
                          .discount = discount,
                          .margin = margin,
                          .after = after,
                          .policy = policy};
}

/* Switches state `s` to the row `choice` if its value, `best`, exceeds the incumbent's by the
 * margin. Returns the state's new value. */
CF_INLINE double cf_select_row(const cf_sweep_job *job, int32_t s, int64_t choice, double best,
                               double incumbent_value, double old_value, cf_sweep_result *result) {
    const double rounding = 4 * DBL_EPSILON * (fabs(best) + fabs(job->reward[choice]));
    if (choice != job->policy[s]) {
        const bool improves = best - incumbent_value > job->margin + rounding;
        job->policy[s] = improves ? (int32_t)choice : job->policy[s];
        best = improves ? best : incumbent_value;
        result->switch_count += improves;
        if (job->state_weights)
            result->improvement += job->state_weights[s] * (best - incumbent_value);
    }
    result->residual = cf_max(fabs(best - old_value) - 4 * rounding, result->residual);
    return best;
}

CF_INLINE void cf_add_sweep_result(cf_sweep_result part, cf_sweep_result *total) {
    total->residual = cf_max(part.residual, total->residual);
    total->improvement += part.improvement;
    total->switch_count += part.switch_count;
    total->entry_count += part.entry_count;
}

CF_INLINE cf_sweep_result cf_merge_sweep_results(const cf_sweep_job *job, int blocks) {
    cf_sweep_result total = {0};
    for (int block = 0; block < blocks; block++) cf_add_sweep_result(job->results[block], &total);
    return total;
}

#endif
