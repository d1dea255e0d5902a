"""Checks that every rank runs: `python rank_checks.py DIRECTORY CHECK...` writes the outcomes."""

import math
import os
import signal
import sys
import traceback
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import cmdpfast as cf
from cmdpfast import distributed, gallery
from cmdpfast._model.inputs import layout
from cmdpfast._solvers.restricted_master import RestrictedMaster
from cmdpfast.distributed import _backend, _halo

STATES, ACTIONS = 24, 3


@cache
def get_world():
    from mpi4py import MPI  # importing it starts MPI, which pytest's own process must not

    return MPI.COMM_WORLD


def is_last_rank():
    return get_world().rank == get_world().size - 1


def check_matches_serial(problem, part=None):
    """Compare with a serial solve. Returns the split solution and, on rank 0, the gathered one."""
    solution, serial = distributed.solve(part or distributed.split(problem)), cf.solve(problem)
    assert solution.status == serial.status != "stopped"
    assert (
        len(set(get_world().allgather((repr(solution.value), solution.bound, solution.rounds))))
        == 1
    )
    assert distributed.verify(solution).faults == ()
    gathered = solution.gather()
    assert (gathered is None) == (get_world().rank > 0)
    if gathered is not None:
        assert cf.verify(gathered).faults == ()
        assert cf.verify(replace(gathered, problem=problem)).faults == ()
    if solution.status == "optimal":
        assert solution.value == pytest.approx(serial.value, rel=1e-6, abs=1e-12)
    return solution, gathered


def check_value_matches_serial_solve():
    grid = gallery.terrain(100, discount=0.9)
    solution, _ = check_matches_serial(grid)
    assert solution.multipliers[0] > 0
    # A block meets each neighbour along one row of the grid, and sends nothing else.
    neighbours = (get_world().rank > 0) + (not is_last_rank())
    assert solution.problem.block.n_ghosts == 10 * neighbours
    assert solution.traffic.messages == neighbours * solution.traffic.exchanges
    assert solution.traffic.bytes == 8 * 10 * solution.traffic.messages
    check_matches_serial(
        replace(grid, criterion=cf.FiniteHorizon(4), subject_to=[cf.Expected("hazard0", at_most=1)])
    )


def draw_arrays(seed=0):
    """Dense arrays by pair, shuffled. One pair is forbidden, and the last state has no pair."""
    rng, pairs = np.random.default_rng(seed), ACTIONS * (STATES - 1)
    probabilities = rng.random((pairs, STATES)) * (rng.random((pairs, STATES)) < 0.1)
    probabilities[np.arange(pairs), rng.integers(STATES, size=pairs)] += 0.5
    state, action = np.divmod(rng.permutation(pairs), ACTIONS)
    reward = rng.random(pairs)
    reward[0] = -np.inf
    return {
        "transitions": probabilities / probabilities.sum(axis=1, keepdims=True),
        "state": state,
        "action": np.array(["a", "b", "c"])[action],
        "reward": reward,
        "toll": rng.random((pairs, STATES)),
        "rent": rng.random(STATES),
    }


def build_arguments(inputs, states):
    """Those of `from_pairs` for some states, in the order that gathering gives their pairs."""
    pairs = np.concatenate([np.flatnonzero(np.isin(inputs["state"], part)) for part in states])
    toll, rent = cf.per_outcome(inputs["toll"][pairs]), inputs["rent"][np.concatenate(states)]
    return {
        "transitions": sp.csr_array(inputs["transitions"][pairs]),
        "state": inputs["state"][pairs],
        "action": inputs["action"][pairs],
        "signals": {
            "reward": inputs["reward"][pairs],
            "toll": toll,
            "rent": cf.per_state(rent),
            "fare": cf.per_step([toll, cf.per_state(rent), toll]),
        },
        "initial": {1: 0.25, 20: 0.75},
        "terminal": [4, STATES - 1],
    }


UNEVEN_RANGES = [range(7), range(7, STATES)]


def build_uneven_block(**changes):
    local = UNEVEN_RANGES[get_world().rank]
    return distributed.Block.from_pairs(
        **build_arguments(draw_arrays(), [local]) | {"states": local} | changes
    )


def build_small_problem(budget=3.0):
    limits = [cf.Expected("toll", at_most=budget)]
    return distributed.SplitProblem(
        build_uneven_block(), cf.Discounted(0.9), maximize="reward", subject_to=limits
    )


def check_block_input_forms():
    block, model = (
        build_uneven_block(),
        cf.Model.from_pairs(**build_arguments(draw_arrays(), UNEVEN_RANGES)),
    )
    is_local, final = np.isin(model.state, block.states), np.arange(STATES) / STATES
    assert_array_equal(block.state, model.state[is_local])
    assert_array_equal(block.action, model.action[is_local])
    cases = [
        (cf.Discounted(0.9), cf.Discounted(0.9), cf.Expected("toll", at_most=2.5)),
        (
            cf.FiniteHorizon(3, 0.9, {"reward": final}),
            cf.FiniteHorizon(3, 0.9, {"reward": final[block.states]}),
            cf.Expected("fare", equal_to=0.5, step=1),
        ),
    ]
    for criterion, local, limit in cases:
        objective = {"maximize": "reward", "subject_to": [limit]}
        problem = cf.Problem(model, criterion, **objective)
        solution, gathered = check_matches_serial(
            problem, distributed.SplitProblem(block, local, **objective)
        )
        assert solution.status == "optimal"
        assert solution.multipliers[0] != 0
        probabilities, occupancy = get_world().bcast(
            gathered and (gathered.policy.probabilities, gathered.occupancy)
        )
        assert_array_equal(solution.probabilities, probabilities[..., is_local])
        assert_allclose(solution.occupancy(), occupancy[..., is_local], atol=1e-9)
        # Cut from the whole model, the same pairs come grouped by state, less the forbidden one.
        split_solution, _ = check_matches_serial(
            problem, distributed.split(problem, states=block.states)
        )
        pairs = sorted(
            zip(
                split_solution.problem.block.state, split_solution.problem.block.action, strict=True
            )
        )
        selected = is_local & model.allowed
        assert pairs == sorted(zip(model.state[selected], model.action[selected], strict=True))


def check_terminal_values_across_ranks():
    """Terminal state 4 is on rank 0, and the largest value of the other states is on rank 1."""
    local, values = UNEVEN_RANGES[get_world().rank], np.arange(1.0, STATES + 1)
    values[[4, -1]] = 20, 0
    signals = {"rent": cf.per_state(values[local]), "prize": cf.on_entry(values[local])}
    block = build_uneven_block(signals=dict(sorted(signals.items(), reverse=is_last_rank())))
    gathered = build_arguments(draw_arrays(), UNEVEN_RANGES)
    prize = cf.per_outcome(np.broadcast_to(values, gathered["transitions"].shape))
    model = cf.Model.from_pairs(**gathered | {"signals": {"prize": prize}})
    expected = cf.solve(cf.Problem(model, cf.Discounted(0.9), maximize="prize")).value
    problem = distributed.SplitProblem(block, cf.Discounted(0.9), maximize="prize")
    assert distributed.solve(problem).value == pytest.approx(expected, rel=2e-6)
    values[4] = 100
    with pytest.raises(ValueError, match=r"100 in terminal state 4,.*on_entry"):
        build_uneven_block(signals={"rent": cf.per_state(values[local])})
    with pytest.raises(ValueError, match="the same on_entry signals"):
        build_uneven_block(signals={"x": signals["prize" if is_last_rank() else "rent"]})


def check_final_values_across_ranks():
    """Episodes start in a terminal state on either rank, whose final value is its number."""
    block = build_uneven_block(initial={4: 0.5, STATES - 1: 0.5})
    for steps in 0, 2:
        horizon = cf.FiniteHorizon(steps, 0.5, {"reward": np.array(block.states)})
        solution = distributed.solve(distributed.SplitProblem(block, horizon, maximize="reward"))
        assert solution.value == pytest.approx(0.5**steps * (4 + STATES - 1) / 2)
        assert distributed.verify(solution).faults == ()


def check_normalize_across_ranks():
    transitions = build_arguments(draw_arrays(), [UNEVEN_RANGES[get_world().rank]])["transitions"]
    block = build_uneven_block(transitions=7 * transitions, initial={1: 1, 20: 3}, normalize=True)
    scaled = distributed.SplitProblem(block, cf.Discounted(0.9), maximize="reward")
    expected = distributed.SplitProblem(build_uneven_block(), cf.Discounted(0.9), maximize="reward")
    assert distributed.solve(scaled).value == pytest.approx(distributed.solve(expected).value)


def check_mapped_file_is_split_in_place():
    path = Path(sys.argv[1], "problem.cmdp")
    if is_last_rank():
        cf.save(gallery.inventory(300, 0.9), path)
    get_world().Barrier()
    problem = cf.load(path, mmap=True)
    solution, _ = check_matches_serial(problem)
    block = solution.problem.block._model._dynamics
    assert np.shares_memory(block.probabilities, problem.model._dynamics.probabilities)


def build_path_problem(length, criterion, limits):
    """Stepping on earns 1, and costs 1 in the last state; staying earns nothing."""
    state, action = np.divmod(np.arange(2 * length), 2)
    # The path alternates between the two halves of the numbers.
    path = np.arange(length).reshape(2, -1).T.ravel()
    successor = np.empty(length, int)
    successor[path] = np.append(path[1:], path[-1])
    model = cf.Model.from_pairs(
        np.eye(length)[np.where(action, successor[state], state)],
        state=state,
        action=action,
        signals={"reward": action, "cost": state == path[-1]},
        initial=0,
    )
    return cf.Problem(model, criterion, maximize="reward", subject_to=limits)


def check_closed_forms_and_edge_cases():
    zero_budget = [cf.Expected("cost", at_most=0)]
    for discount in 0, 0.5, 0.99999:
        solution, _ = check_matches_serial(
            build_path_problem(8, cf.Discounted(discount), zero_budget)
        )
        assert solution.value == pytest.approx(sum(discount**t for t in range(6)), rel=1e-6)
        assert solution.achieved[0] == 0
    solution, _ = check_matches_serial(build_path_problem(8, cf.Discounted(0.5), []))
    assert solution.value == pytest.approx(2, rel=1e-6)
    with mock.patch.object(_backend, "MAX_REACHABILITY_ROUNDS", 0):
        check_matches_serial(
            build_path_problem(8, cf.Discounted(0.9), [cf.Expected("cost", at_most=1)])
        )
    with mock.patch.object(layout, "MAX_INT32_ENTRIES", 0):
        check_matches_serial(gallery.tandem(25, 0.9))


def check_infeasibility_certificate():
    limits = [cf.Expected("cost", at_least=1)]
    solution, gathered = check_matches_serial(build_path_problem(4, cf.Discounted(0.5), limits))
    assert solution.status == "infeasible"
    assert solution.conflict.violation == pytest.approx(0.75, rel=1e-5)
    # A block's successors include ghost states, which a serial evaluation would read out of bounds.
    with mock.patch("cmdpfast._results.conflict.evaluate", side_effect=AssertionError):
        assert "least violation" in str(solution)
    with pytest.raises(cf.NoPolicyError):
        _ = solution.probabilities
    if gathered is not None:
        assert cf.evaluate(gathered.problem, gathered.conflict.policy).achieved == pytest.approx(
            [0.25]
        )


def check_corrupted_shard_fails_verification():
    solution = distributed.solve(build_small_problem())
    warm_solution = distributed.solve(solution.problem, warm_start=solution, threads=2)
    assert warm_solution.value == pytest.approx(solution.value, rel=1e-6)
    assert distributed.verify(solution)
    for name in "value", "bound", "gap", "achieved", "multipliers":
        original = getattr(solution, name)
        setattr(solution, name, original - 1)
        assert not distributed.verify(solution), name
        if not is_last_rank():
            setattr(solution, name, original)
        assert not distributed.verify(solution), name
        setattr(solution, name, original)
    if is_last_rank():
        solution.values[3] -= 1
    assert "proves only the bound" in distributed.verify(solution).faults[0]
    if is_last_rank():
        solution.values[3] = np.nan
    assert "does not fit" in distributed.verify(solution).faults[0]


def check_input_error_propagates_to_all_ranks():
    valid_arguments = build_arguments(draw_arrays(), [UNEVEN_RANGES[1]])
    state = valid_arguments["state"][0]
    halved = (
        sp.diags_array(np.where(valid_arguments["state"] == state, 0.5, 1))
        @ valid_arguments["transitions"]
    )
    negative = valid_arguments["transitions"].toarray()
    negative[valid_arguments["state"] == state, 2] = -1
    cases = [
        ({"transitions": halved}, f"rank 1: the probabilities of state {state}, .* sum to 0.5"),
        ({"transitions": negative}, f"rank 1: state {state}, .* leads to state 2 with"),
        (
            {"state": valid_arguments["state"] - 1},
            "rank 1: pair .* has state 6, outside states=range.7",
        ),
        ({"terminal": None}, "rank 1: state 23 has no action"),
        ({"initial": 0}, "initial sum to 0.25 over all ranks"),
        ({"initial": np.ones(STATES) / STATES}, "rank 1: initial has shape"),
        ({"signals": {}}, "the same signals"),
        ({"states": range(8, STATES)}, "must partition all 24 states"),
    ]
    for changes, message in cases:
        with pytest.raises(ValueError, match=message):
            build_uneven_block(**changes if is_last_rank() else {})
    with pytest.raises(ValueError, match="the same model"):
        distributed.split(gallery.garnet(10, seed=get_world().rank))
    with pytest.raises(ValueError, match="the same problem"):
        build_small_problem(3.0 + get_world().rank)
    problem = build_small_problem()
    for options, message in [({"threads": 0}, "rank 1: threads"), ({"rtol": 0.1}, "same options")]:
        with pytest.raises(ValueError, match=message):
            distributed.solve(problem, **options if is_last_rank() else {})
    with pytest.raises(ValueError, match="below the rank count 2"):
        distributed.own_states(1)
    with pytest.raises(RuntimeError, match="mismatched collective calls"):
        distributed.own_states(9) if is_last_rank() else distributed.solve(problem)


def check_gather_without_pairs():
    model = cf.Model.from_pairs(
        np.empty((0, 2)), state=[], action=[], signals={"reward": []}, initial=0, terminal=[0, 1]
    )
    split_problem = distributed.split(cf.Problem(model, cf.Discounted(0.5), maximize="reward"))
    part = distributed.SplitProblem(split_problem.block, cf.Discounted(0.5), maximize="reward")
    solution = distributed.solve(part)
    gathered = solution.gather()
    assert gathered is None or (gathered.value, gathered.problem.model.n_pairs) == (0, 0)
    assert all(len(repr(x)) < 300 and " at 0x" not in repr(x) for x in (part.block, part, solution))


def check_unsupported_problems_are_rejected():
    block, horizon = build_uneven_block(), cf.FiniteHorizon(3)
    for criterion in cf.Total(), cf.Average():
        with pytest.raises(ValueError, match="is not Discounted or FiniteHorizon"):
            distributed.SplitProblem(block, criterion, maximize="reward")
    for limit in cf.Reach([2], at_most=0.1), cf.CVaR("toll", level=0.9, at_most=1):
        with pytest.raises(ValueError, match=f"only Expected, not {type(limit).__name__}"):
            distributed.SplitProblem(block, horizon, maximize="reward", subject_to=[limit])
    with pytest.raises(ValueError, match="is not Discounted or FiniteHorizon"):
        distributed.split(gallery.freshness(9))
    with pytest.raises(TypeError, match="expected a SplitProblem"):
        distributed.solve(gallery.terrain(9))


def inject_before_call(owner, name, call, action):
    """Patch a method so that, on the last rank, `action(self)` runs before call number `call`."""
    original, calls = getattr(owner, name), iter(range(10**9))

    def call_patched(self, *inputs):
        if is_last_rank() and next(calls) == call:
            action(self)
        return original(self, *inputs)

    return mock.patch.object(owner, name, call_patched)


def check_solver_error_propagates_to_all_ranks():
    def raise_memory_error(_):
        raise MemoryError("out of memory")

    problem = build_small_problem()
    # The last two are called from inside the C iteration.
    for injection_point in (
        (RestrictedMaster, "solve", 1),
        (_halo.Halo, "exchange_buffers", 5),
        (_halo.Halo, "reduce_scalars", 9),
    ):
        with (
            inject_before_call(*injection_point, raise_memory_error),
            pytest.raises(MemoryError, match="rank 1: out of memory"),
        ):
            distributed.solve(problem)
    assert distributed.solve(problem).status == "optimal"


def check_interrupt_stops_all_ranks():
    def send_interrupt(halo):
        os.kill(os.getpid(), signal.SIGINT)
        while not halo.ranks._context.is_cancelled:
            os.sched_yield()

    problem = build_small_problem()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        inject_before_call(_halo.Halo, "reduce_scalars", 20, send_interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        distributed.solve(problem)
    assert distributed.solve(problem).status == "optimal"


def check_time_limit_stops_all_ranks():
    def expire_deadline(halo):
        halo.ranks._context.stop_search()

    problem = build_small_problem(2.5)
    best, stops = distributed.solve(problem), []
    for call in 0, 30, 300:
        with (
            inject_before_call(_halo.Halo, "reduce_scalars", call, expire_deadline),
            warnings.catch_warnings(action="ignore"),
        ):
            stops.append(distributed.solve(problem))
        assert stops[-1].rounds < best.rounds
        assert stops[-1].bound >= best.value
        assert not stops[-1].value > best.bound
        assert distributed.verify(stops[-1]).faults == ()
    finite = distributed.SplitProblem(problem.block, cf.FiniteHorizon(3), maximize="reward")
    with pytest.warns(cf.StoppedWarning, match="time limit reached"):
        solution = distributed.solve(finite, time_limit=0 if is_last_rank() else None)
    assert math.isnan(solution.value)


def build_stiff_walk(initial, states=600, discount=1 - 1e-9):
    """A walk on a line, at rates far apart, which iteration does not solve."""
    rng, state, action = np.random.default_rng(0), *np.divmod(np.arange(2 * states), 2)
    up, down = 0.4 * 0.01 ** rng.random((2, states))[:, state]
    up *= 1 + 0.01 * action
    ends = np.concatenate([state + 1, state - 1, state]).clip(0, states - 1)
    pairs = np.tile(np.arange(2 * states), 3)
    model = cf.Model.from_pairs(
        sp.coo_array((np.concatenate([up, down, 1 - up - down]), (pairs, ends))),
        state=state,
        action=action,
        signals={"height": state / states, "effort": action},
        initial=initial,
    )
    limits = [cf.Expected("effort", at_most=0.3 / (1 - discount))]
    return cf.Problem(model, cf.Discounted(discount), maximize="height", subject_to=limits)


def check_stalled_system_is_solved_on_root():
    with mock.patch.object(_backend, "BASE_MAX_SWEEPS", 0):
        for initial in 0, np.full(600, 1 / 600):
            assert check_matches_serial(build_stiff_walk(initial))[0].status == "optimal"
    with mock.patch.object(_backend, "BASE_MAX_SWEEPS", -math.inf):
        assert check_matches_serial(gallery.terrain(100, 2))[0].status == "optimal"


def check_oversized_stalled_system_stops():
    class SweepLimitedLink(_backend._HaloLink):
        def __init__(self, halo, sweeps):
            super().__init__(halo, min(sweeps, 50))

    problem = build_stiff_walk(0)
    with (
        mock.patch.multiple(_backend, MAX_GATHERED_ENTRIES=0, _HaloLink=SweepLimitedLink),
        pytest.warns(cf.StoppedWarning, match="progress stalled"),
    ):
        solution = distributed.solve(distributed.split(problem))
    assert solution.traffic.exchanges < 10 * 50
    assert solution.bound >= cf.solve(problem).value
    assert distributed.verify(solution).faults == ()
    assert distributed.solve(build_small_problem()).status == "optimal"


if __name__ == "__main__":
    warnings.simplefilter("error")
    for name in sys.argv[2:]:
        try:
            globals()[name]()
            outcome = "passed"
        except Exception, pytest.fail.Exception:  # noqa: BLE001
            outcome = traceback.format_exc()
            print(outcome, flush=True)  # noqa: T201 (the others may now wait for ever)
        Path(sys.argv[1], f"{name}.{get_world().rank}").write_text(outcome)
