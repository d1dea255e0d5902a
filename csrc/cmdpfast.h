/* The C core of cmdpfast: Bellman sweeps, Markov chain solves and graph searches.
 *
 * Kernels neither validate nor own their input. A row is a state-action pair, and an entry is one
 * of its outcomes. Results depend on the number of threads, never on their timing. */
#ifndef CMDPFAST_H
#define CMDPFAST_H

#include <stdbool.h>
#include <stdint.h>

typedef enum { CF_OK, CF_NO_MEMORY, CF_INTERRUPTED, CF_INACCURATE } cf_status;

/* Transitions in CSR format, with rows grouped by state. Each thread processes one block of states.
 * The last states may be ghosts, which represent states of other MPI ranks. They have no rows, so
 * the Bellman operators only read their values. */
typedef struct {
    int32_t states;
    const int32_t *state_ptr;
    const void *row_ptr; /* int64_t if `wide`, else int32_t */
    bool wide;
    const int32_t *successors;
    const double *probabilities;
} cf_dynamics;

/* A policy as the ascending rows of each state. If `ptr` is NULL, state s uses only rows[s]; if
 * `rows` is NULL, choice k is row k; if `probabilities` is NULL, all are 1. For a cf_chain, every
 * state must have a choice. */
typedef struct {
    const int32_t *ptr;
    const int32_t *rows;
    const double *probabilities;
} cf_sparse_policy;

/* ---- Threads ---- */

/* A pool for one calling thread. Workers start on first use and exit when the pool is freed. */
typedef struct cf_thread_pool cf_thread_pool;

/* Long kernels call `poll` periodically, on the calling thread, and stop if it returns true. */
cf_thread_pool *cf_thread_pool_new(int threads, bool (*poll)(void *), void *host);
void cf_thread_pool_free(cf_thread_pool *pool);

/* The number of entries read so far: a deterministic measure of work. */
int64_t cf_thread_pool_get_work(const cf_thread_pool *pool);

/* Enables or disables SIMD instructions. Returns whether they are in use. */
bool cf_thread_pool_set_simd(cf_thread_pool *pool, bool enabled);

/* ---- Bellman operators ---- */

typedef enum {
    CF_JACOBI,  /* reads only the old values */
    CF_FORWARD, /* Gauss-Seidel within each thread's block */
    CF_BACKWARD
} cf_sweep_order;

typedef struct {
    double residual;    /* max |after - before|, minus its roundoff */
    double improvement; /* sum of state_weights * improvement from switching */
    int64_t switch_count;
    int64_t entry_count; /* that a partial sweep has read */
} cf_sweep_result;

/* after[s] = max over rows of reward + discount * E[value]. A state keeps policy[s] unless another
 * row exceeds it by more than `margin` plus roundoff. `state_weights` may be NULL. */
cf_sweep_result cf_run_bellman_sweep(cf_thread_pool *pool, const cf_dynamics *model,
                                     const double *reward, double discount, cf_sweep_order order,
                                     double margin, const double *state_weights,
                                     const double *before, double *after, int32_t *policy);

/* `cf_run_bellman_sweep` in the order CF_JACOBI, which first subtracts `drift` from `gaps`. A state
 * whose gap stays positive may keep its value. Any other gets a new gap: the value of its row minus
 * the largest of another. */
cf_sweep_result cf_run_partial_sweep(cf_thread_pool *pool, const cf_dynamics *model,
                                     const double *reward, double discount, double margin,
                                     const double *state_weights, const double *before,
                                     double *after, int32_t *policy, double *gaps, double drift);

/* A model's rows, grouped where they are equal or equal up to a shift of their successors. It holds
 * scratch memory for the threads of the pool that built it, and serves only that pool. */
typedef struct cf_shared_rows cf_shared_rows;

/* From a sample, how many times as fast a sweep over shared rows is; 0 if below `min_speedup`. */
double cf_estimate_shared_speedup(cf_thread_pool *pool, const cf_dynamics *model,
                                  double min_speedup);

/* NULL if a sweep would not be `min_speedup` times as fast, or if allocation fails. */
cf_shared_rows *cf_shared_rows_new(cf_thread_pool *pool, const cf_dynamics *model,
                                   double min_speedup);
void cf_shared_rows_free(cf_shared_rows *shared);

/* `cf_run_bellman_sweep` in the order CF_JACOBI, over the `shared` rows of `model`. */
cf_sweep_result cf_run_shared_sweep(cf_thread_pool *pool, const cf_dynamics *model,
                                    cf_shared_rows *shared, const double *reward, double discount,
                                    double margin, const double *state_weights,
                                    const double *before, double *after, int32_t *policy);

/* Topological policy iteration: solves an undiscounted model in one pass over `count` small ranges
 * of states, given as (begin, end) pairs. Outside its range a state has only lower-numbered
 * successors, and state 0 has value 0. `policy` must exit every range; CF_INACCURATE means that an
 * improved policy would not. */
cf_status cf_solve_topological(cf_thread_pool *pool, const cf_dynamics *model, const double *reward,
                               double margin, int32_t count, const int32_t *ranges, double *values,
                               int32_t *policy);

/* Replaces the initial distribution `x` by the state occupancy of `policy` on such a model, until
 * it reaches state 0. A reachable state gets at least `min_occupancy`. CF_INACCURATE means that the
 * policy may be improper. */
cf_status cf_compute_topological_occupancy(cf_thread_pool *pool, const cf_dynamics *model,
                                           int32_t count, const int32_t *ranges,
                                           const int32_t *policy, double min_occupancy, double *x);

/* out[row] = reward + discount * E[value] - value of the row's state, computed from differences of
 * values. Adds `roundoff_factor` times a bound on its rounding error, and `value_roundoff_factor`
 * times the effect of rounding the values themselves. */
void cf_compute_bellman_residuals(cf_thread_pool *pool, const cf_dynamics *model,
                                  const double *reward, double discount, const double *values,
                                  double roundoff_factor, double value_roundoff_factor,
                                  double *out);

/* Raises the values of an undiscounted model until no row has a positive Bellman residual, each
 * time to a multiple of `resolution`, a power of two. Returns CF_INACCURATE once it has read
 * `max_entries`. */
cf_status cf_compute_supersolution(cf_thread_pool *pool, const cf_dynamics *model,
                                   const double *reward, double resolution, int64_t max_entries,
                                   double *values);

/* out = sum of weights[k] * signals[k], plus `roundoff_factor` times a bound on its rounding
 * error. */
void cf_compute_weighted_sum(cf_thread_pool *pool, int64_t length, int count,
                             const double *const *signals, const double *weights,
                             double roundoff_factor, double *out);

/* sums[k] and absolute_sums[k] = the expected signals[k] and |signals[k]| under `occupancy` and
 * `choices`. */
cf_status cf_compute_returns(cf_thread_pool *pool, int32_t states, const cf_sparse_policy *choices,
                             const double *occupancy, int count, const double *const *signals,
                             double *sums, double *absolute_sums);

/* out += mass P, where P is the transition matrix under `choices`. */
void cf_propagate_mass(cf_thread_pool *pool, const cf_dynamics *model,
                       const cf_sparse_policy *choices, const double *mass, double *out);

/* Writes the flow-balance matrix E - discount P in CSR format without duplicates, where E maps a
 * row to its state. The outputs need capacity for the model's entries plus one per row. */
cf_status cf_build_balance_matrix(const cf_dynamics *model, double discount, int64_t *ptr,
                                  int32_t *columns, double *values);

/* A batch of small discounted models, with a policy, its values and its occupancy. */
typedef struct {
    int32_t models;
    const int64_t *starts; /* each model's first state, and then the number of states */
    int count;
    const double *const *signals;
    const double *initial;
    double discount;
    int32_t *policy;
    double *by_signal; /* (states, count) the values under each signal */
    double *values, *occupancy;
    bool solved;   /* whether `by_signal` and `occupancy` match `policy` */
    bool presweep; /* if not, whether sweeps from `values` select the first policy */
} cf_small_models;

/* Makes the policy optimal to within `margin` per step for `reward`, the sum of the signals times
 * `weights`. Its values and occupancy are exact. */
cf_status cf_solve_small_models(cf_thread_pool *pool, const cf_dynamics *model,
                                const cf_small_models *small, const double *weights,
                                const double *reward, double margin);

/* ---- The linear system of one policy ---- */

/* (I - discount P), decomposed into strongly connected components. A state that is `stopped`, or
 * absorbing with discount 1, exits the chain after one step. */
typedef struct cf_chain cf_chain;

cf_chain *cf_chain_new(void);
void cf_chain_free(cf_chain *chain);

typedef enum {
    CF_COMPONENT_ORDER, /* compute the components, and order each by its likeliest moves */
    CF_CACHED_ORDER,    /* if discounted, reuse the last order where it is valid */
    CF_NATURAL_ORDER    /* the model's numbering, for `cf_chain_solve_richardson` */
} cf_chain_order;

/* Loads a policy. With `roots`, only states reachable from its non-zero entries are included.
 * `stopped` and `roots` may be NULL. If `same_model` is true, only the rows that differ from the
 * last call are read. */
cf_status cf_chain_set_policy(cf_chain *chain, cf_thread_pool *pool, const cf_dynamics *model,
                              bool same_model, const cf_sparse_policy *choices, double discount,
                              const uint8_t *stopped, const double *roots, cf_chain_order order);

/* Labels the recurrent classes and returns their count. Transient states get -1, and states
 * unreachable from the roots get -2. */
int32_t cf_chain_find_recurrent_classes(const cf_chain *chain, int32_t *label);

/* Marks the loaded states that the policy reaches from the non-zero entries of `roots`. */
void cf_chain_find_reached(const cf_chain *chain, const double *roots, uint8_t *reached);

/* Solves for values, or for occupancies if `transposed`, from the initial guess in `x`, until each
 * state's residual is within atol + rtol * |x|. */
cf_status cf_chain_solve(cf_chain *chain, cf_thread_pool *pool, bool transposed, const double *rhs,
                         double atol, double rtol, double *x);

/* The scalar occupancy (I - discount P) values. */
double cf_chain_multiply(cf_chain *chain, cf_thread_pool *pool, const double *occupancy,
                         const double *values);

/* Writes the stationary distribution of each recurrent class of an undiscounted chain to `x`, by
 * GTH elimination, and 0 for other states. Every entry has a small relative error. Returns
 * CF_INACCURATE if a class is too large or, with `banded_only`, has no small bandwidth. */
cf_status cf_chain_solve_stationary(cf_chain *chain, cf_thread_pool *pool, bool banded_only,
                                    double *x);

/* Whether every component is eliminated, which is exact at any tolerance. */
bool cf_chain_is_exact(const cf_chain *chain);

/* Forces elimination for large components of an undiscounted chain too, until the next policy. */
void cf_chain_force_direct_solve(cf_chain *chain);

/* Solves a chain in natural order by Richardson iteration. This is the fastest method on a
 * fast-mixing chain, and returns CF_INACCURATE early on others. With discount 1, it computes the
 * stationary distribution. */
cf_status cf_chain_solve_richardson(cf_chain *chain, cf_thread_pool *pool, bool transposed,
                                    const double *rhs, double atol, double rtol, double *x);

/* The halo exchange of a chain whose states from `local_count` on are stopped ghosts. Every rank
 * makes the same host calls in the same order; each returns false on error. */
typedef struct {
    int32_t local_count;
    int64_t border_count;
    const int32_t *border_states; /* the local state of each remote ghost; may repeat */
    double *border_buffer, *ghost_buffer;
    void *host;
    /* Fills `ghost_buffer` from the other ranks' `border_buffer`, or the reverse if
     * `transposed`. */
    bool (*exchange_buffers)(void *host, bool transposed);
    /* Replaces sums[0] and sums[1] by their sums over the ranks, and sums[2] by its maximum. */
    bool (*reduce_scalars)(void *host, double *sums);
} cf_halo;

/* `cf_chain_solve` for a discounted chain distributed over ranks, by iteration only. `rhs` and `x`
 * exclude the ghosts. The pool must not poll, since all ranks have to stop together. */
cf_status cf_chain_solve_distributed(cf_chain *chain, cf_thread_pool *pool, const cf_halo *halo,
                                     bool transposed, const double *rhs, double atol, double rtol,
                                     double *x);

/* ---- Kronecker products ---- */

/* A CSR matrix, and the row of it that each item selects. */
typedef struct {
    int32_t column_count;
    const int64_t *ptr;
    const int32_t *columns;
    const double *probabilities;
    const int32_t *patterns; /* by row; rows with equal numbers have the same columns */
    const int32_t *selected;
} cf_factor;

/* Numbers each row by the first of the consecutive rows that have its columns. */
void cf_find_row_patterns(int32_t rows, const int64_t *ptr, const int32_t *columns,
                          int32_t *patterns);

/* A sparse matrix whose row i is the Kronecker product of the unit vector blocks[i], of length
 * `block_count`, and row selected[i] of each factor. */
typedef struct {
    int64_t count, block_count;
    const int32_t *blocks;
    bool sorted; /* whether `blocks` is nondecreasing */
    int factor_count;
    const cf_factor *factors;
    int64_t block_size, max_width; /* the products of the factors' column counts and row widths */
    int64_t entries;               /* about how many it has, which sets the number of threads */
} cf_kronecker_rows;

/* out = matrix x, where x and out are row-major with `inner` columns. */
cf_status cf_kronecker_multiply(cf_thread_pool *pool, const cf_kronecker_rows *matrix,
                                int64_t inner, const double *x, double *out);

/* The same with the transpose of `matrix`. With one column, zeros of x cost nothing. */
cf_status cf_kronecker_multiply_transposed(cf_thread_pool *pool, const cf_kronecker_rows *matrix,
                                           int64_t inner, const double *x, double *out);

/* Sets `marks` to 1 in each column that has an entry. */
cf_status cf_mark_kronecker_columns(cf_thread_pool *pool, const cf_kronecker_rows *matrix,
                                    uint8_t *marks);

/* Writes the transpose of the row-major matrix x, with rows padded by zeros to `out_columns`. */
void cf_transpose_and_pad(cf_thread_pool *pool, int64_t rows, int64_t columns, const double *x,
                          int64_t out_columns, double *out);

/* Writes the entries of every row, consecutively. */
void cf_kronecker_expand(const cf_kronecker_rows *matrix, int32_t *columns, double *probabilities);

/* The value of a row is by_state[s] + offset + by_action[a] + by_row[row] + an element of the
 * product of `matrix` and `table`: element (s, lanes[a]) or, if `lanes` is NULL, element `row`.
 * With `lanes` and no `row_actions`, every state has every action. */
typedef struct {
    const int32_t *state_ptr;
    const int32_t *row_actions;                  /* if NULL, each state's actions are 0, 1, ... */
    const double *by_state, *by_action, *by_row; /* `by_row` may be NULL */
    double offset;
    bool has_ordered_lanes; /* each state has all of at least 4 actions, and lanes[a] = a */
    const cf_kronecker_rows *matrix; /* NULL for a product of 0 */
    const double *table;
    const int32_t *lanes;
    int64_t lane_count; /* the number of columns of `table` */
} cf_factored_values;

/* A state's actions outside `first` to `end` - 1 are at least `gap` below its best. */
typedef struct {
    double gap;
    int32_t first, end;
} cf_action_range;

typedef struct {
    cf_action_range *by_state;
    double drift; /* the most that the difference of two actions' values has changed since */
} cf_action_ranges;

/* `cf_run_bellman_sweep` in the order CF_JACOBI, on states `first` to `last` - 1. If `policy` is
 * NULL, `after` holds the exact maxima. `ranges` may be NULL; otherwise it requires a policy and
 * ordered lanes, and is updated. */
cf_status cf_run_factored_sweep(cf_thread_pool *pool, const cf_factored_values *values,
                                const cf_action_ranges *ranges, int32_t first, int32_t last,
                                double margin, const double *state_weights, const double *before,
                                double *after, int32_t *policy, cf_sweep_result *result);

/* Writes the value of every row of those states to `out`. */
cf_status cf_tabulate_factored_values(cf_thread_pool *pool, const cf_factored_values *values,
                                      int32_t first, int32_t last, double *out);

typedef struct {
    double total, norm; /* the sum of the change, and that of its absolute value */
    double largest;     /* the maximum of |change| / (atol + rtol * |new value|) */
    double low, high;   /* the range of the change */
    double magnitude;   /* the maximum of |new value| */
} cf_step_result;

/* Replaces `product` by rhs - shift + discount * product, and measures its change from x. */
cf_step_result cf_finish_richardson_step(cf_thread_pool *pool, int64_t length, const double *rhs,
                                         double shift, double discount, const double *x,
                                         double atol, double rtol, double *product);

/* ---- States and levels ---- */

/* V(s, l) = max_a r(s, a) + sum_e p(e) V'(successor(e), l + shift(e)), over the entries e of a row.
 * A table is a (states, cells) array, whose cells enumerate a window of levels in row-major order.
 * A level outside the next window is clipped to its edge, and the overflow is valued linearly. */
typedef struct {
    const cf_dynamics *model;
    int axis_count;
    const int64_t *shifts;               /* (entries, axes) */
    const int64_t *window, *next_window; /* (axes, 2) the lowest and the highest level */
    const double *rewards;
    const double *slopes; /* (axes, 2) the value per level of overflow below, and above */
    /* By entry, or NULL; added where the last axis ends above the threshold. */
    const double *penalties;
    int64_t penalty_threshold;
    const double *next_values;
    int64_t next_size; /* the length of `next_values` */
    double *values;
    void *actions; /* a table of unsigned integers of 1, 2 or 4 bytes: the first best row's index */
    int action_bytes;
} cf_lattice_step;

cf_status cf_run_lattice_sweep(cf_thread_pool *pool, const cf_lattice_step *step);

/* A piecewise linear function of the level for each state, which is affine beyond its nodes. */
typedef struct {
    double *values; /* node `first + j` of state s is at s * stride + j */
    double *spans;  /* (states, 2) the first and the last node with a kink; (inf, -inf) if none */
    int64_t stride, first, width;
    double left_slope, right_slope; /* per node */
} cf_node_table;

/* V(s, y) = max_a r(s, a) + sum_e p(e) V'(successor(e), y + cost(e)), for a real-valued level y.
 * A rule makes one action a candidate up to a level. A cell that several rules overlap takes the
 * maximum of them. */
typedef struct {
    const int32_t *state_ptr;
    const int64_t *row_ptr;
    const int32_t *successors;
    const double *probabilities, *costs, *rewards;
    double nodes_per_cost;
    const int64_t *rule_ptr; /* (states + 1,) */
    const double *upper_ends;
    const int32_t *rule_actions;
    double nodes_per_level;
    bool is_partition;   /* whether each rule begins where the previous one ends */
    double side;         /* 1 for the upper envelope, -1 for the lower one, 0 for interpolation */
    double tolerance;    /* what trimming a span may add */
    double lattice_rtol; /* of a shift that counts as whole, and of a tie between actions */
    cf_node_table source, target;
    int32_t *greedy_actions; /* NULL, or receives each cell's best action, laid out as `target` */
    const int32_t *states;   /* those to back up */
    int64_t state_count;
    double reward_factor;
} cf_envelope_step;

/* Maxima over the states of a sweep. */
typedef struct {
    double amplitude; /* of the distance between a function and an asymptote, at the far end */
    double magnitude; /* of the absolute values */
} cf_envelope_summary;

/* `work` is an estimate of entries times nodes. */
cf_status cf_run_envelope_sweep(cf_thread_pool *pool, const cf_envelope_step *step, int64_t work,
                                cf_envelope_summary *summary);

typedef struct {
    double low, high; /* (inf, -inf) if empty */
} cf_interval;

/* Steps that differ only by a decay of their rewards, their costs and their rules' ends. */
typedef struct {
    int64_t remaining_steps;      /* they run from the last to the first */
    const double *decays;         /* by step */
    const cf_interval *reachable; /* by step, the nodes to which its window is limited */
    const int64_t *state_counts;  /* (steps + 1,) each step's prefix of `states` */
    int64_t state_count;          /* of the model */
    cf_interval shifts;           /* the range of the costs before their decay, in nodes */
    int64_t capacities[2];        /* of the target's values and the source's, which alternate */
    int64_t padding, overhead_nodes;
    double trim_factor; /* the tolerance, relative to the amplitude over the squared width */
    double amplitude, magnitude, work; /* of the latest step; and two sums over the steps */
    int64_t max_width;
    int64_t required_stride; /* of the next step, if a capacity was too small for it */
} cf_envelope_block;

/* Runs the block, until a table exceeds its capacity. The latest table is then `step->source`. */
cf_status cf_run_envelope_steps(cf_thread_pool *pool, cf_envelope_step *step,
                                cf_envelope_block *block);

/* Keeps the even nodes, and moves them to `side` until their chords cover the odd ones. */
cf_status cf_double_spacing(cf_thread_pool *pool, const cf_node_table *source,
                            const cf_node_table *target, double side, const int32_t *states,
                            int64_t state_count);

/* ---- Graphs ---- */

/* Labels strongly connected components in reverse topological order. States unreachable from
 * `roots` get -1; if it is NULL, every state with a choice is a root. Returns the count, or -1 if
 * allocation fails. */
int32_t cf_find_strong_components(const cf_dynamics *model, const cf_sparse_policy *choices,
                                  const double *roots, int32_t *label);

/* Restricts `allowed` to the rows in end components, and labels the maximal ones; other states get
 * -1. If `labelled`, `label` initially holds the SCCs of the allowed rows. Returns the count, or -1
 * if allocation fails. */
int32_t cf_find_end_components(const cf_dynamics *model, uint8_t *allowed, bool labelled,
                               int32_t *label);

/* Restricts `allowed` to the rows that never lead to a state with no allowed row. */
cf_status cf_prune_dead_ends(const cf_dynamics *model, uint8_t *allowed);

/* Extends `reached` to the states that can lead to it, and sets each one's least number of steps to
 * it. The distance of any other state is the state count. */
cf_status cf_compute_distances(const cf_dynamics *model, uint8_t *reached, int32_t *distance);

/* Extends `reached` to the states from which allowed rows can lead to it, and sets their policy to
 * the row with the largest expected decrease in distance. */
cf_status cf_compute_attractor(const cf_dynamics *model, const uint8_t *allowed, uint8_t *reached,
                               int32_t *policy);

/* Extends `inside` breadth first until it has `max_states` states, or no more are reachable. */
cf_status cf_expand_region(const cf_dynamics *model, int32_t max_states, uint8_t *inside);

/* Lists the states in `order` by breadth-first searches, each from the first state not yet listed.
 * A search that meets an earlier one shares the anchor of the first such state, plus the state
 * count if that is not yet included; otherwise a state's anchor is its index in `order`. Returns
 * false as soon as more than `max_frontier` states are queued. */
bool cf_order_breadth_first(const cf_dynamics *model, int32_t max_frontier, int32_t *order,
                            uint32_t *anchors);

/* Numbers states from 1 in the order of their components, with one number for all that share a
 * label, and 0 for those in no component. Returns the maximum, or -1 if allocation fails. */
int32_t cf_number_quotient_states(int32_t states, const int32_t *component, const int32_t *label,
                                  int32_t *node);

/* Writes the (begin, end) pairs for `cf_solve_topological`, at most one per state, and returns
 * their count. */
int32_t cf_find_cycle_ranges(const cf_dynamics *model, int32_t *ranges);

/* Output buffers for a model that a kernel writes. */
typedef struct {
    int32_t states, *state_ptr;
    int64_t *row_ptr;
    int32_t *successors;
    double *probabilities;
    int32_t *source; /* the row that each row came from, or -1 */
} cf_model_buffers;

/* Moves each `selected` row of state s to state state_map[s], and maps its successors likewise. A
 * new state flagged in `stops` gets a last row that leads to state 0. */
void cf_build_quotient(const cf_dynamics *model, const uint8_t *selected, const int32_t *state_map,
                       const uint8_t *stops, const cf_model_buffers *out);

#endif
