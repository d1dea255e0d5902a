/* BiCGStab with steps in double precision, and the choice of precision. */
#include "chain.h"

typedef double real;
#define REAL_EPSILON DBL_EPSILON
#define IS_SINGLE 0
#define RESTART_REDUCTION 1e-9
#define MULTIPLY_ROW(matrix, i, direction, x)                                                      \
    (CF_PREFETCH_ROW(matrix.columns, matrix.values, matrix.ptr[i], direction),                     \
     cf_dot(matrix.columns, matrix.values, matrix.ptr[i], matrix.ptr[i + 1], x))

#include "bicgstab.h"

cf_status cf_solve_bicgstab(const cf_subsystem *subsystem, int64_t sweeps) {
    const cf_chain *chain = subsystem->chain;
    const int64_t entries = chain->out.ptr[subsystem->last] - chain->out.ptr[subsystem->first];
    if (!chain->halo && cf_prefers_single(entries, subsystem->last - subsystem->first)) {
        int64_t single_sweeps = 3 * sweeps / 2;
        const cf_status status = cf_solve_bicgstab_single(subsystem, &single_sweeps);
        if (status != CF_INACCURATE) return status;
        sweeps = cf_single_work(single_sweeps);
    }
    return solve_iteratively(subsystem, &sweeps);
}
