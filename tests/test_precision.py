"""Problems at the limits of double precision."""

import math
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast._solvers.column_generation import ColumnGeneration
from draws import ProblemSampler
from guarantees import approx_value
from tiny import Tiny, build_cost_budget

SIGNAL_NAMES = ("reward", "fuel", "wear")


@pytest.mark.parametrize("fuel", [1e-9, 2.5e-13, 1e-15])
def test_a_tiny_budget_allows_a_rare_visit_to_a_loop(solve, fuel):
    rows = [(0, 2, 1, 0, 0), (0, 1, 1, 1, 0), (1, 1, 0, 0, 1), (1, 2, 0, 0, 0)]
    limits = [cf.Expected("fuel", at_most=fuel), cf.Expected("wear", at_least=5)]
    assert solve(Tiny(rows, SIGNAL_NAMES), cf.Total(), limits).value == approx_value(1)


def test_a_budget_missed_by_exactly_its_tolerance_is_not_met(solve):
    # Leaving at once misses the target by one step's wear, in a horizon of 1e9 steps.
    discount = 1 - 1e-9
    rows = [(0, 0, 0, 0, 1e9), (0, 0, 0, 0, 2e9), (0, 1, 0, 0, 0), (1, 1, 1, 0, 1e9)]
    limits = [cf.Expected("wear", equal_to=1e9 / (1 - discount))]
    solution = solve(Tiny(rows, SIGNAL_NAMES), cf.Discounted(discount), limits)
    assert solution.achieved[0] == pytest.approx(limits[0].equal_to, rel=0.95e-9)


def test_an_access_policy_cannot_exploit_the_feasibility_tolerance(solve):
    # Every policy uses the whole budget, and the path to the loop uses more.
    rows = [(0, 2, 0, 1, 0), (0, 1, -1, 2, 0), (1, 1, 1, 0, 1), (1, 2, 0, 0, 0)]
    limits = [cf.Expected("fuel", at_most=1), cf.Expected("wear", at_most=1e-4)]
    assert solve(Tiny(rows, SIGNAL_NAMES), cf.Total(), limits).value == 0


def test_a_line_of_dead_ends_is_pruned_with_no_more_calls_than_a_short_one():
    def count_calls(length):
        """Each state may stay, or advance with probability 1/2 of ending. The last never ends."""
        line = np.arange(length)
        advance = sp.eye_array(length, length + 2, k=1) + sp.csr_array(
            (np.ones(length), (line, np.full(length, length + 1)))
        )
        model = cf.Model.from_pairs(
            sp.vstack([advance / 2, sp.eye_array(length + 1, length + 2)]),
            state=[*line, *line, length],
            action=[0] * length + [1] * (length + 1),
            signals={"time": np.ones(2 * length + 1)},
            initial=0,
            terminal=[length + 1],
        )
        problem, calls = cf.Problem(model, cf.Total(must_end=True), minimize="time"), []
        threading.setprofile(count := lambda *_: calls.append(None))
        sys.setprofile(count)
        try:
            assert cf.solve(problem).status == "infeasible"
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
        return len(calls)

    assert count_calls(2000) < 2 * count_calls(100)


def test_a_zero_budget_excludes_rows_that_need_an_infinite_multiplier(method):
    model = Tiny([(0, 1, 1, 0), (0, 1, 1e20, 1e-300)]).model()
    problem = cf.Problem(model, cf.Total(), maximize="reward", subject_to=build_cost_budget(0))
    solution = cf.solve(problem, method=method)
    assert (solution.status, solution.value, solution.multipliers[0]) == ("optimal", 1, math.inf)
    assert cf.verify(solution)


def test_the_rounding_of_a_huge_multiplier_does_not_mask_a_gap():
    model = Tiny([(0, 0, 2, 1), (0, 0, 1, 1)]).model()
    problem = cf.Problem(
        model, cf.Discounted(0), maximize="reward", subject_to=build_cost_budget(1)
    )
    multiplier, suboptimal = 2.0**44, cf.Policy(model, [0, 1])
    certificate = cf.Certificate(np.array([1, -multiplier]), np.array([2 - multiplier]))
    claimed = replace(
        cf.solve(problem),
        value=1.0,
        bound=2.1,
        multipliers=np.array([multiplier]),
        certificate=certificate,
        _policy=suboptimal,
        _occupancy=None,
    )
    assert cf.verify(replace(claimed, status=cf.Status.STOPPED))
    assert not cf.verify(claimed)


def test_a_negligible_multiplier_does_not_mask_an_exclusion(solve):
    rows = [(0, 2, 0, 1), (0, 1, 0, 4), (1, 1, 1, 0), (1, 1, 1, 1), (1, 2, 1, 1)]
    limits = [cf.Expected("reward", at_most=2 / 3), cf.Expected("cost", at_least=-0.25, at_most=1)]
    assert solve(Tiny(rows), cf.Total(), limits).value == 0


@pytest.mark.parametrize("net_reward", [1e-3, 1e-5])
def test_a_loop_whose_reward_nearly_cancels_the_exit_cost(solve, net_reward):
    rows = [(0, 0, 3, 1), (0, 1, net_reward - 30, 0)]
    assert solve(Tiny(rows), cf.Total(), build_cost_budget(10)).value == approx_value(net_reward)


@pytest.mark.parametrize("seed", [638, 804])
def test_a_fine_tolerance_with_a_loop_of_zero_net_reward(solve, seed):
    assert solve(**ProblemSampler(seed).draw_total(), rtol=1e-9).status == "optimal"


def test_no_search_for_an_access_policy_starts_after_the_time_limit(monkeypatch):
    rows = [(0, 2, 0, 0), (0, 1, -1, 0), (1, 1, 1, 1), (1, 2, 0, 0)]
    problem = cf.Problem(
        Tiny(rows).model(), cf.Total(), maximize="reward", subject_to=build_cost_budget(5)
    )
    timed_out_flags, original_solve = [], ColumnGeneration.solve

    def solve_and_time_out(self):
        timed_out_flags.append(self.context.timed_out)
        result = original_solve(self)
        self.context.stop_search()
        return result

    monkeypatch.setattr(ColumnGeneration, "solve", solve_and_time_out)
    with pytest.warns(cf.StoppedWarning, match="time limit"):
        solution = cf.solve(problem, method="lagrangian")
    assert timed_out_flags == [False]
    assert 5 <= solution.bound < math.inf


@pytest.mark.parametrize("ulps", [1, 4, 20])
def test_a_budget_within_rounding_of_where_the_optimum_leaves_zero(solve, ulps):
    rows = [(0, 1, 0, 0.3), (0, 1, -1, 0.7), (0, 1, 0, 0)]
    limit = cf.Expected("cost", at_least=0.3 + ulps * math.ulp(0.3))
    assert solve(Tiny(rows), cf.Total(), [limit]).value == approx_value(0)


def test_a_zero_cost_path_to_a_loop_is_found_beside_a_shorter_one(solve):
    paths = [(0, 3, 0, 0), (0, 2, -1, 0), (0, 1, 0, 0), (1, 3, 0, 0), (1, 2, 0, 0)]
    tiny = Tiny([*paths, (2, 3, 0, 0), (2, 2, 0, 1)])
    assert solve(tiny, cf.Total(must_end=True), [cf.Expected("cost", at_least=5)]).value == 0


@pytest.mark.parametrize("probability", [1e-6, 2e-12])
def test_a_long_episode_with_zero_return_does_not_widen_the_gap(solve, probability):
    rows = [(0, {0: 1 - probability, 1: probability}, 0, 0), (1, 2, 1, 1), (1, 2, 0, 0)]
    assert solve(Tiny(rows), cf.Total(), build_cost_budget(0.5)).value == approx_value(0.5)
    assert solve(Tiny(rows), cf.Total(), build_cost_budget(0)).gap <= 1e-6


def test_an_equality_is_met_by_a_tiny_fraction_of_a_huge_cost(solve):
    rows = [
        (0, 1, 0, 0, 0),
        (0, 0, 0, 0, 0),
        (1, 0, -4e5, 0, -1),
        (1, {0: 0.5, 1: 0.5}, -4e5, 2e9, -2),
        (0, 1, -2e5, 1e9, 4),
    ]
    limits = {"fuel": 502.5125628140699, "wear": -49.74874170854267}
    equalities = [cf.Expected(signal, equal_to=limit) for signal, limit in limits.items()]
    solution = solve(Tiny(rows, ("reward", *limits)), cf.Discounted(0.99), equalities)
    assert solution.value == approx_value(-19899496.5829)
