"""The problems of `draws`, for Hypothesis."""

from hypothesis import strategies as st

from draws import ProblemSampler

DRAWS = st.integers(0, 2**32).map(ProblemSampler)


def draw_discounted_problems():
    return DRAWS.map(ProblemSampler.draw_discounted)


def draw_average_problems(graph):
    return DRAWS.map(lambda draws: draws.draw_average(graph))


def draw_total_problems(**options):
    return DRAWS.map(lambda draws: draws.draw_total(**options))


def draw_finite_horizon_problems(**options):
    return DRAWS.map(lambda draws: draws.draw_finite_horizon(**options))


def get_multichain_graph_generator():
    return ProblemSampler.draw_multichain_graph
