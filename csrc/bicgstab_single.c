/* BiCGStab with steps in single precision. */
#include "chain.h"

typedef float real;
#define REAL_EPSILON FLT_EPSILON
#define IS_SINGLE 1
#define RESTART_REDUCTION 1e-5
#define MULTIPLY_ROW(matrix, i, direction, x)                                                      \
    (CF_PREFETCH_ROW(matrix.columns, matrix.rounded, matrix.ptr[i], direction),                    \
     cf_dot_single(matrix.columns, matrix.rounded, matrix.ptr[i], matrix.ptr[i + 1], x))

#include "bicgstab.h"

cf_status cf_solve_bicgstab_single(const cf_subsystem *subsystem, int64_t *sweeps) {
    return solve_iteratively(subsystem, sweeps);
}
