"""Run episodes on several threads. Per-episode seeds make results independent of the partition."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from cmdpfast._backends.dynamics import gather_group_members
from cmdpfast._backends.jit import rollout
from cmdpfast._backends.jit.rollout import DiscretizerArrays, EpisodeBuffers, FiniteStateController
from cmdpfast._backends.runtime import REFRESH_INTERVAL, SolveContext
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray, Int64Array
from cmdpfast._core.array_validation import compute_group_indices, compute_offsets, set_read_only
from cmdpfast._model.model import Model
from cmdpfast._policies import policy as policies
from cmdpfast._policies import running_cost
from cmdpfast._policies.interval_policy import IntervalPolicy
from cmdpfast._policies.policy import BasePolicy, Policy, TimedPolicy, TwoPhasePolicy
from cmdpfast._policies.running_cost import LevelledPolicy, TabledPolicy
from cmdpfast._problem import discretisation
from cmdpfast._problem.constraints import Constraint, Expected, Reach, SumConstraint
from cmdpfast._problem.criteria import Average, FiniteHorizon, Total, get_final
from cmdpfast._problem.discretisation import Clock
from cmdpfast._problem.problem import Problem
from cmdpfast._simulation.model_arrays import (
    build_accumulator_spec,
    pack_holding_times,
    pack_transitions,
)
from cmdpfast._transforms.reach_flags import compute_state_flags

RANGES_PER_THREAD = 8  # episodes differ in length, so threads that finish early take another range


class Sampler:
    """Collects `totals`, with a column for each signal and then for each other measure."""

    def __init__(self, problem: Problem, steps: int, threads: int, context: SolveContext) -> None:
        self._model, self._criterion = problem.model, problem.criterion
        self._max_steps, self._threads, self._context = steps, threads, context
        self.signal_names = problem._summable_signals
        measures = [_strip_limits(measure) for measure in problem._measures]
        distinct = dict.fromkeys([*map(Expected, self.signal_names), *measures])
        self._columns = sorted(distinct, key=lambda measure: isinstance(measure, Reach))
        self.measure_columns = [self._columns.index(measure) for measure in measures]
        self._pack_model(problem)

    def _pack_model(self, problem: Problem) -> None:
        self._transitions = pack_transitions(problem.model)
        self._holding_times = pack_holding_times(problem)
        self._accumulators = build_accumulator_spec(problem, self._columns, self._transitions)

    def sample_episodes(
        self, policy: BasePolicy, episode_count: int, record_count: int, rng: np.random.Generator
    ) -> None:
        """Sample `episode_count` episodes, and store the paths of the first `record_count`."""
        components = list(policies.flatten_policy(policy))
        for _, component, _ in components:
            running_cost.check_policy_horizon(component, self._criterion)
        selected = rng.choice(len(components), episode_count, p=[w for w, _, _ in components])
        self._starts = rng.choice(self._model.n_states, episode_count, p=self._model.initial)
        self._seeds = rng.integers(2**64, size=episode_count, dtype=np.uint64)
        self._paths: dict[int, Int64Array] = {}
        self._path_durations: dict[int, FloatArray] = {}
        self.durations = np.zeros(episode_count)
        self.totals = np.zeros((episode_count, len(self._columns)))
        self.lengths = np.zeros(episode_count, np.int64)
        self.terminated = np.zeros(episode_count, np.bool_)
        for k in np.unique(selected):
            self._sample_component(components[k], np.flatnonzero(selected == k), record_count)

    def replay_episode(self, episode: int) -> tuple[Int64Array, Int64Array, dict[str, FloatArray]]:
        """A recorded episode's states, rows and signals."""
        entries = self._paths[episode]
        states = np.append(self._starts[episode], self._transitions.successors[entries])
        rows = self._transitions.row_ptr.searchsorted(entries, "right") - 1
        rows %= self._model._dynamics.row_count
        get_rewards = partial(self._get_rewards, rows, entries, np.arange(len(entries)))
        signals = {name: get_rewards(k) for k, name in enumerate(self.signal_names)}
        if (holding_times := self.get_holding_times(episode)) is not None:
            accruals = holding_times / self._holding_times.means[rows]
            for name in self.signal_names:
                if self._model._signals[name].outcomes is None:
                    signals[name] = signals[name] * accruals
        return states, rows, signals

    def get_holding_times(self, episode: int) -> FloatArray | None:
        """The time between the jumps of a recorded episode; None in discrete time."""
        return self._path_durations[episode] if len(self._holding_times.means) else None

    def _get_rewards(
        self, rows: Int64Array, entries: Int64Array, steps: Int64Array | int, column: int
    ) -> FloatArray:
        """The undiscounted rewards of accumulator `column` at these rows, entries and steps."""
        spec = self._accumulators
        stages = np.minimum(steps, len(spec.offsets) - 1)
        first = spec.offsets[stages, spec.signals[column]] + steps * spec.strides[column]
        return np.asarray(spec.coefficients[first + (entries if spec.by_entry[column] else rows)])

    def _sample_component(
        self, component: policies.PolicyComponent, episodes: Int64Array, record_count: int
    ) -> None:
        model, criterion, (_, policy, _) = self._model, self._criterion, component
        controller = _build_controller(model, component, self.signal_names)
        discretizers = _pack_discretizers(model, policy, self.signal_names)
        absorbing = np.zeros(0, np.bool_)
        if isinstance(criterion, Total):
            labels, is_absorbing, tails = self._find_absorbing_classes(policy, controller)
            absorbing = is_absorbing[labels]
        dynamics = self._transitions, self._holding_times
        intervals = _pack_intervals(policy, self.signal_names)
        inputs = *dynamics, controller, discretizers, intervals, self._accumulators, absorbing
        kernel = partial(rollout.run_episodes, *inputs, self._max_steps)

        buffers = self._run_kernel(kernel, episodes, np.zeros(1, np.int64))
        totals, last_states = buffers.totals, buffers.last_nodes % model.n_states
        durations = buffers.elapsed_times
        terminated = model.terminal[last_states] | (durations >= self._holding_times.max_time)
        if isinstance(criterion, Total):
            terminated |= absorbing[buffers.last_nodes]
            totals += tails[labels[buffers.last_nodes]]
            visited = totals[:, len(self._accumulators.signals) :]
            np.minimum(visited, 1, out=visited)
        elif isinstance(criterion, Average):
            if criterion.duration is not None:
                durations = totals[:, self.signal_names.index(criterion.duration)].copy()
            if criterion.duration is None and model._exit_rates is None:
                totals /= self._max_steps
            else:  # a terminal state lasts for ever
                totals /= np.where(terminated, np.inf, durations)[:, None]
        elif isinstance(criterion, FiniteHorizon):
            finals, weights = get_final(criterion), self._accumulators.discounts**criterion.steps
            for k, column in enumerate(self._columns):
                if isinstance(column, Expected) and column.step is None and column.signal in finals:
                    totals[:, k] += weights[k] * finals[column.signal][last_states]
        self.totals[episodes], self.terminated[episodes] = totals, terminated
        self.lengths[episodes], self.durations[episodes] = buffers.lengths, durations

        # Rerun with the same seeds to record the paths, whose lengths are now known.
        if len(recorded := episodes[episodes < record_count]):
            path_ptr = compute_offsets(self.lengths[recorded])
            buffers = self._run_kernel(kernel, recorded, path_ptr)
            for episode, start, stop in zip(
                recorded.tolist(), path_ptr, path_ptr[1:], strict=False
            ):
                self._paths[episode] = buffers.paths[start:stop]
                self._path_durations[episode] = buffers.path_durations[start:stop]

    def _find_absorbing_classes(
        self, policy: BasePolicy, controller: FiniteStateController
    ) -> tuple[IndexArray, BoolArray, FloatArray]:
        """Find the recurrent classes in which all measures' signals are zero, so episodes can stop.

        Returns each (mode, state) node's strongly connected component, the mask of those classes,
        and (components, columns) their returns, or 0 for other components. A sum's is 0, an
        infinity, or NaN if both signs occur; a set's is 1 if the class intersects it.
        """
        node_count, state_count = len(controller.ptr) - 1, self._model.n_states
        ptr, entries = gather_group_members(self._transitions.row_ptr, controller.rows)
        choice = compute_group_indices(ptr)
        rows, successors = controller.rows[choice], self._transitions.successors[entries]
        source = compute_group_indices(controller.ptr)[choice]
        modes = controller.next_modes[choice] | controller.state_flags[successors]
        for column, bit in controller.signal_flags.tolist():
            modes |= bit * (self._get_rewards(rows, entries, 0, column) != 0)
        if isinstance(policy, LevelledPolicy):
            levels = discretisation.list_window_levels(policy._window)
            levels = levels[source // policy.model.n_states % len(levels)]
            levels += discretisation.compute_clocked_shifts(
                self._model, policy._meters, levels, entries
            )
            cells = discretisation.find_nearest_cell(levels, policy._window)
            modes += cells * (policy.model.n_states // state_count)
        target = modes * state_count + successors
        graph = sp.csr_array((np.ones(len(rows)), (source, target)), shape=(node_count, node_count))
        count, labels = connected_components(graph, connection="strong")

        def find_components_with_edges(edges: BoolArray) -> BoolArray:
            return np.bincount(labels[source[edges]], minlength=count) > 0

        is_absorbing = ~find_components_with_edges(labels[source] != labels[target])
        tails, sum_count = np.zeros((count, len(self._columns))), len(self._accumulators.signals)
        for column in range(sum_count):
            rewards = self._get_rewards(rows, entries, 0, column)
            tails[find_components_with_edges(rewards > 0), column] += np.inf
            tails[find_components_with_edges(rewards < 0), column] -= np.inf
            if column in self.measure_columns:
                is_absorbing &= tails[:, column] == 0
        nodes, sets = np.nonzero(self._accumulators.sets[np.arange(node_count) % state_count])
        tails[labels[nodes], sum_count + sets] = 1
        tails[~is_absorbing] = 0
        return labels, is_absorbing, tails

    def _run_kernel(
        self, kernel: Callable[..., None], episodes: Int64Array, path_ptr: Int64Array
    ) -> EpisodeBuffers:
        count, stop = len(episodes), np.zeros(1, np.bool_)
        seeds, starts = self._seeds[episodes], self._starts[episodes]
        totals, paths = np.zeros((count, len(self._columns))), np.empty(path_ptr[-1], np.int64)
        lengths, last_nodes = np.empty((2, count), np.int64)
        times = np.zeros(count), np.empty(len(paths))
        buffers = EpisodeBuffers(
            seeds, starts, totals, lengths, last_nodes, path_ptr, paths, *times
        )
        ranges = np.array_split(np.arange(count), min(count, self._threads * RANGES_PER_THREAD))
        with ThreadPoolExecutor(self._threads) as pool:
            try:
                futures = [pool.submit(kernel, buffers, indices, stop) for indices in ranges]
                while wait(futures, REFRESH_INTERVAL).not_done:
                    self._context.check_interrupt()
            finally:
                stop[0] = True
        for future in futures:
            future.result()
        return buffers


def _strip_limits(measure: Constraint) -> Constraint:
    """The measure without its limits, so that equal ones share a column."""
    if isinstance(measure, Reach):
        return measure
    assert isinstance(measure, SumConstraint)
    return Expected(measure.signal, step=getattr(measure, "step", None), discount=measure.discount)


def _build_controller(
    model: Model, component: policies.PolicyComponent, names: Sequence[str]
) -> FiniteStateController:
    """The mode is ``stage * copies + flags``, where a stage is a step, or a phase and a cell.

    `names` are the first accumulator columns.
    """
    _, policy, sets = component
    probabilities, stage, next_stage = _build_moves(policy)
    flagged = policy.model._dynamics
    nodes = stage[probabilities.row] * flagged.state_count + flagged.row_to_state[probabilities.col]
    order = nodes.argsort(kind="stable")
    flags, rows = np.divmod(probabilities.col[order].astype(np.int64), model._dynamics.row_count)
    modes = next_stage[probabilities.row[order]] << len(sets) | flags
    ptr = compute_offsets(np.bincount(nodes))
    state_flags = compute_state_flags(sets, model.n_states)
    pairs = [(names.index(x), 1 << bit) for bit, x in enumerate(sets) if isinstance(x, str)]
    signal_flags = np.array(pairs, np.int64).reshape(-1, 2)
    # Numba compiles a kernel again for a writable array.
    cumulative = rollout.compute_segment_cumsum(ptr, set_read_only(probabilities.data[order]))
    return FiniteStateController(ptr, rows, modes, cumulative, state_flags, signal_flags)


def _build_moves(policy: BasePolicy) -> tuple[sp.coo_array[np.float64], Int64Array, Int64Array]:
    """(moves, rows) probabilities, with the stage that each move leaves and the one it enters."""
    if isinstance(policy, TimedPolicy):
        steps = np.arange(policy.steps)
        return sp.coo_array(policy._rows), steps, steps + 1
    if isinstance(policy, TwoPhasePolicy):
        probabilities = sp.coo_array(policy._compute_phase_probabilities())
        return probabilities, np.array([0, 0, 1]), np.array([0, 1, 1])
    if isinstance(policy, LevelledPolicy):
        sparse_moves = policy._list_moves()
        moves, cells, rows = sparse_moves.shape
        move, cell = np.divmod(np.arange(moves * cells), cells)
        probabilities = sp.coo_array(sparse_moves.reshape(moves * cells, rows))
        return probabilities, (move == 2) * cells + cell, (move > 0) * cells
    if isinstance(policy, TabledPolicy | IntervalPolicy):
        unused_rows = np.ones(policy.model._dynamics.row_count)
        policy = getattr(policy, "_tail", None) or Policy._from_rows(policy.model, unused_rows)
    assert isinstance(policy, Policy)
    return sp.coo_array(policy._rows[None]), np.array([0]), np.array([0])


def _pack_discretizers(model: Model, policy: BasePolicy, names: Sequence[str]) -> DiscretizerArrays:
    """The running costs that `policy` tracks; `names` are the first accumulator columns."""
    discretizers = policy._meters if isinstance(policy, TabledPolicy | LevelledPolicy) else ()
    windows, copies = np.zeros((1, 0, 2), np.int64), 0
    tables: Sequence[NDArray[Any]] = []
    if isinstance(policy, TabledPolicy) and policy.steps == 0:
        discretizers = ()  # the kernel reads a window per discretizer, even if it takes no step
    elif isinstance(policy, TabledPolicy):
        windows, tables = policy._windows, policy._tables
    elif isinstance(policy, LevelledPolicy):
        step_count = discretisation.count_clocked_steps(discretizers, policy._window[:, 1])
        windows = policy._window[None].repeat(step_count, axis=0)
        copies = policy.model.n_states // model.n_states
    scales = [[d.compute_scale(step) for d in discretizers] for step in range(len(windows))]
    columns = [-1 if isinstance(d, Clock) else names.index(d.signal) for d in discretizers]
    exact = np.array([discretizer.exact for discretizer in discretizers], np.bool_)
    grid = np.array(columns, np.int64), np.array(scales, np.float64), exact, windows.copy()
    actions = np.concatenate([np.empty(0, np.uint8), *(table.ravel() for table in tables)])
    table_ptr = compute_offsets(np.array([table.size for table in tables], np.int64))
    return DiscretizerArrays(*grid, copies, actions, table_ptr, model._dynamics.state_ptr)


def _pack_intervals(policy: BasePolicy, names: Sequence[str]) -> rollout.IntervalArrays:
    """`names` are the first accumulator columns."""
    if not isinstance(policy, IntervalPolicy):
        empty = np.empty(0, np.int64), np.empty(0), np.empty(0, np.int32)
        return rollout.IntervalArrays._make((*empty, 1, 0, 1.0, 1.0, 0.0))
    table, (signal, sign, discount) = policy.table, policy.running_sum
    arrays = table.ptr.copy(), table.upper_ends.copy(), table.actions.copy()
    recurrence = float(sign), float(discount), float(policy.start_level)
    return rollout.IntervalArrays._make(
        (*arrays, policy.layer_count, names.index(signal), *recurrence)
    )
