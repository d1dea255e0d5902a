"""Random tiny problems. `solve` checks each solution against the exact oracle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import strategies as drawn
from draws import ProblemSampler, build_drawn_problem
from guarantees import may_be_rejected


def solve_total(solve, problem):
    try:
        solve(**problem)
    except ValueError:
        if not may_be_rejected(problem["tiny"], build_drawn_problem(problem)):
            raise


@given(drawn.draw_discounted_problems())
def test_discounted(solve, problem):
    solve(**problem)


@given(drawn.draw_discounted_problems())
def test_discounted_vertex(solve, problem):
    solution = solve(**problem, vertex=True)
    if solution.status == "optimal":
        states = len({row[0] for row in problem["tiny"].rows})
        extra = np.count_nonzero(solution.policy.probabilities) - states
        assert extra <= len(problem["subject_to"])


@pytest.mark.parametrize(
    "graphs",
    [
        ProblemSampler.draw_graph,
        ProblemSampler.draw_periodic_graph,
        ProblemSampler.draw_multichain_graph,
    ],
)
@given(data=st.data())
def test_average(solve, graphs, data):
    solve(**data.draw(drawn.draw_average_problems(graphs)))


@pytest.mark.parametrize("reach", [False, True], ids=["expected", "reach"])
@pytest.mark.parametrize("must_end", [False, True], ids=["may_idle", "must_end"])
@given(data=st.data())
def test_total(solve, must_end, reach, data):
    solve_total(solve, data.draw(drawn.draw_total_problems(must_end=must_end, reach=reach)))


@pytest.mark.parametrize("reach", [False, True], ids=["expected", "reach"])
@given(data=st.data())
def test_finite_horizon(solve, reach, data):
    solve(**data.draw(drawn.draw_finite_horizon_problems(reach=reach)))
