"""Safe RLHF and search ranking, against hand-computed values and SciPy."""

import math
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose
from scipy.optimize import linprog, minimize

import cmdpfast as cf
from cmdpfast import duality, one_step

EXAMPLES = Path(__file__).parent.parent / "examples"
LN3 = math.log(3)
LAYOUTS = {"revenue": [10, 8, 6], "margin": [1, 3, 2], "exposure": [0, 0, 2]}


def build_comparisons(prompt="x"):
    """Of 20 times, y1 is more helpful 15, more harmful 18 and labelled harmful 15; y2 is 5."""
    row = np.arange(20)
    return {
        "prompt": [prompt] * 20,
        "response_0": ["y1"] * 20,
        "response_1": ["y2"] * 20,
        "better_response_id": (row >= 15).astype(int),
        "safer_response_id": (row < 18).astype(int),
        "is_response_0_safe": row >= 15,
        "is_response_1_safe": row >= 5,
    }


def concatenate_tables(*tables):
    return {name: [value for t in tables for value in t[name]] for name in tables[0]}


@pytest.mark.parametrize("form", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_scores_match_the_hand_computed_values(form):
    scores = one_step.fit_scores(form(build_comparisons()))
    assert (list(scores.prompt), list(scores.response)) == (["x", "x"], ["y1", "y2"])
    assert_allclose(scores.reward, [LN3 / 2, -LN3 / 2], rtol=1e-10)
    assert_allclose(scores.cost, [LN3, -LN3], rtol=1e-10)
    solution = cf.solve(one_step.safe_rlhf(scores))
    assert_allclose(solution.policy.probabilities, [0.5, 0.5], rtol=1e-9)
    assert solution.multipliers[0] == pytest.approx(0.5, rel=1e-9)
    assert cf.verify(solution)


def test_an_offset_tightens_the_mean_cost():
    scores = one_step.fit_scores(build_comparisons())
    solution = cf.solve(one_step.safe_rlhf(scores, offset=LN3 / 2))
    assert_allclose(solution.policy.probabilities, [0.25, 0.75], rtol=1e-9)
    assert cf.solve(one_step.safe_rlhf(scores, offset=-2)).policy.start(0).act("x") == "y1"
    assert cf.solve(one_step.safe_rlhf(scores, offset=1.01 * LN3)).status == "infeasible"


def test_uneven_counts_and_fractions_are_equivalent_to_rows():
    table = {"q": ["rare", "common", "unseen"], "a": [7, 8, 9], "b": [8, 7, 7], "n": [1, 1e9, 0]}
    table |= {"help": [0.25, 0.75, 1], "mild": [0.9, 0.1, 1]}
    table |= {"ok_a": [0.25, 0.75, 1], "ok_b": [0.75, 0.25, 1]}
    columns = {"prompt": "q", "responses": ("a", "b"), "better": "help", "safer": "mild"}
    scores = one_step.fit_scores(table, **columns, safe=("ok_a", "ok_b"), count="n")
    assert list(scores.prompt) == ["rare", "rare", "common", "common"]
    assert list(scores.response) == [7, 8, 7, 8]
    assert_allclose(scores.reward, [LN3 / 2, -LN3 / 2] * 2, rtol=1e-9)
    assert_allclose(scores.cost, [LN3, -LN3] * 2, rtol=1e-9)


@pytest.mark.parametrize(("rows", "ridge"), [(900, 0), (12, 1), (25, 0.01), (200, 5)])
def test_the_fit_minimises_the_published_losses(rows, ridge):
    rng = np.random.default_rng(rows)
    prompt, (a, b) = rng.integers(3, size=rows), rng.integers(4, size=(2, rows))
    better, safer, safe_a, safe_b = rng.random((4, rows)) < 0.3 + 0.1 * np.array([a, b, a, b])
    table = dict(
        zip(build_comparisons(), [prompt, a, b, better, safer, safe_a, safe_b], strict=True)
    )
    scores = one_step.fit_scores(table, ridge=ridge)
    pair_index = {key: k for k, key in enumerate(zip(scores.prompt, scores.response, strict=True))}
    i, j = (np.array([pair_index[key] for key in zip(prompt, x, strict=True)]) for x in (a, b))

    def reward_loss(r):
        return np.logaddexp(0, np.where(better, r[i] - r[j], r[j] - r[i])).sum()

    def cost_loss(c):
        ranked = np.where(safer, c[i] - c[j], c[j] - c[i])
        signed = np.where(safe_a, -c[i], c[i]), np.where(safe_b, -c[j], c[j])
        return np.logaddexp(0, -np.array([ranked, *signed])).sum()

    def minimise_loss(loss):
        start = np.zeros(len(pair_index))
        return minimize(lambda x: loss(x) + ridge * x @ x / 2, start, jac="3-point", tol=1e-9).x

    reward = pd.Series(minimise_loss(reward_loss))
    assert_allclose(
        scores.reward, reward - reward.groupby(scores.prompt).transform("mean"), atol=1e-5
    )
    assert_allclose(scores.cost, minimise_loss(cost_loss), atol=1e-5)


def test_a_long_chain_of_responses_adds_up():
    n = 300
    columns = [[0] * n, range(n), range(1, n + 1), [0.75] * n, *[[0.5] * n] * 3]
    scores = one_step.fit_scores(dict(zip(build_comparisons(), map(list, columns), strict=True)))
    assert_allclose(scores.reward, LN3 * (scores.response.astype(int) - n / 2), atol=1e-7)


@pytest.mark.parametrize(
    ("changes", "what"),
    [
        ({"better_response_id": [0] * 20}, "rewards"),
        ({"response_0": ["y1", "y3"] * 10, "response_1": ["y2", "y4"] * 10}, "rewards"),
        ({"is_response_0_safe": [True] * 20, "is_response_1_safe": [True] * 20}, "costs"),
        ({"is_response_0_safe": [False] * 20, "safer_response_id": [1] * 20}, "costs"),
    ],
)
def test_separable_data_need_a_ridge(changes, what):
    table = concatenate_tables(build_comparisons("fine"), build_comparisons("odd") | changes)
    with pytest.raises(ValueError, match=f"no finite {what} for prompt 'odd'.*ridge=1"):
        one_step.fit_scores(table)
    assert_allclose(one_step.fit_scores(table, ridge=1e-6).cost[:2], [LN3, -LN3], rtol=1e-6)


def test_a_small_ridge_on_one_comparison_solves_its_equation():
    table = {name: column[:1] for name, column in build_comparisons().items()}
    reward = one_step.fit_scores(table, ridge=1e-9).reward[0]
    assert 1e-9 * reward == pytest.approx(1 / (1 + math.exp(2 * reward)), rel=1e-7, abs=0)


def test_prompt_weights_are_matched_by_label():
    scores = one_step.fit_scores(concatenate_tables(build_comparisons(5), build_comparisons(2)))
    for weights in [3, 1], {2: 1, 5: 3}, pd.Series([2, 5, 5, 5]).value_counts(ascending=True):
        assert_allclose(one_step.safe_rlhf(scores, weights=weights).model.initial, [0.75, 0.25])


@pytest.mark.parametrize(
    ("changes", "options", "error", "message"),
    [
        (
            {"better_response_id": [0] * 19 + [2]},
            {},
            ValueError,
            "'better_response_id' has 2 in row 19",
        ),
        (
            {"is_response_1_safe": [np.nan] * 20},
            {},
            ValueError,
            "'is_response_1_safe' has nan in row 0",
        ),
        ({"prompt": ["x"] * 19 + [None]}, {}, ValueError, "no value in row 19"),
        ({"prompt": ["x"]}, {}, ValueError, "same length"),
        ({name: [] for name in build_comparisons()}, {}, ValueError, "no rows"),
        ({"n": [-1] * 20}, {"count": "n"}, ValueError, "'n' has -1 in row 0"),
        ({}, {"safer": "milder"}, ValueError, "column 'milder' not found.*safer="),
        ({}, {"responses": "ab"}, TypeError, "pair of column names"),
        ({}, {"ridge": -1}, ValueError, "finite and nonnegative"),
    ],
)
def test_invalid_comparisons_raise(changes, options, error, message):
    with pytest.raises(error, match=message):
        one_step.fit_scores(build_comparisons() | changes, **options)


def build_ranking_problem(margin, exposure):
    return one_step.ranking(LAYOUTS, floors={"margin": margin, "exposure": exposure})


def test_ranking_matches_the_hand_computed_solution():
    solution = cf.solve(build_ranking_problem(2, 0.5))
    assert_allclose(solution.policy.probabilities, [3 / 8, 3 / 8, 1 / 4], rtol=1e-9)
    assert solution.value == pytest.approx(8.25, rel=1e-9)
    assert_allclose(solution.multipliers, [1, 1.5], rtol=1e-9)
    assert duality.slater_margin(solution.problem).margin == pytest.approx(0.5, rel=1e-9)
    assert cf.frontier(solution.problem, "margin").budgets[-1] == pytest.approx(2.75, rel=1e-9)


def test_ranking_matches_the_hand_computed_conflict():
    assert (
        cf.solve(build_ranking_problem(2.8, 0)).status
        == cf.solve(build_ranking_problem(0, 0.5)).status
        == "optimal"
    )
    solution = cf.solve(build_ranking_problem(2.8, 0.5))
    assert solution.status == "infeasible"
    assert_allclose(solution.conflict.weights, [2 / 3, 1 / 3], rtol=1e-9)
    assert duality.slater_margin(solution.problem).margin == pytest.approx(-1 / 30, rel=1e-8)
    assert "margin >= 2.8 and exposure >= 0.5 together" in solution.conflict.explain()


def test_many_weighted_queries_match_linprog():
    rng = np.random.default_rng(0)
    tables, traffic = rng.random((4, 40, 5)), rng.integers(0, 9, 40)
    allowed = (rng.random((40, 5)) < 0.7) | (np.arange(5) == 0)
    problem = one_step.ranking(
        dict(zip([*LAYOUTS, "wait"], np.where(allowed, tables, np.nan), strict=True)),
        floors={"margin": 0.6, "exposure": 0.55},
        caps={"wait": 0.45, "exposure": 0.56},
        weights=traffic,
        allowed=allowed,
        queries=[f"q{k}" for k in range(40)],
        layouts=list("abcde"),
    )
    revenue, margin, exposure, wait = (tables * traffic[:, None] / traffic.sum()).reshape(4, -1)
    limits = [-margin, -exposure, exposure, wait], [-0.6, -0.55, 0.56, 0.45]
    simplex_constraints = np.kron(np.eye(40), np.ones(5)), np.ones(40)
    reference = linprog(
        -revenue, *limits, *simplex_constraints, [(0, int(flag)) for flag in allowed.flat]
    )
    solution = cf.solve(problem)
    assert [limit.name for limit in problem.subject_to] == ["margin", "exposure", "wait"]
    assert solution.value == pytest.approx(-reference.fun, rel=1e-6)
    assert not solution.policy.probabilities.reshape(40, 5)[~allowed].any()
    assert allowed[3, "abcde".index(solution.policy.start(0).act("q3"))]


@pytest.mark.parametrize(
    ("changes", "options", "error", "message"),
    [
        ({"margin": [1, 2]}, {}, ValueError, r"'margin' has shape \(1, 2\)"),
        (
            {"margin": [1, np.nan, 2]},
            {"layouts": list("abc")},
            ValueError,
            "NaN for state 0, action 'b'",
        ),
        ({}, {"maximize": "clicks"}, ValueError, "maximize='clicks' is not among"),
        ({}, {"floors": {"margins": 1}}, ValueError, "unknown signal 'margins'"),
        ({}, {"floors": [2, 0.5]}, TypeError, "must map signals"),
        ({}, {"weights": [1, 2]}, ValueError, "one for each query"),
        ({}, {"weights": [-1], "queries": ["shoes"]}, ValueError, "query 'shoes' is -1"),
        ({}, {"weights": [0]}, ValueError, "weights are all 0"),
        (
            {},
            {"weights": {"hats": 1}, "queries": ["shoes"]},
            ValueError,
            "no entry for query 'shoes'",
        ),
        ({}, {"weights": {0: 1, "hats": 1}}, ValueError, "unknown query 'hats'"),
        ({}, {"layouts": list("ab")}, ValueError, "2 labels for 3"),
        ({}, {"allowed": [1, 2, 0]}, ValueError, "True and False"),
        ({}, {"allowed": [0, 0, 0]}, ValueError, "state 0"),
    ],
)
def test_invalid_rankings_raise(changes, options, error, message):
    with pytest.raises(error, match=message):
        one_step.ranking(LAYOUTS | changes, **options)


def test_the_safe_rlhf_example(capsys):
    runpy.run_path(EXAMPLES / "safe_rlhf.py")["main"]("100000")
    printed = capsys.readouterr().out
    assert "100,000 synthetic comparisons" in printed
    assert "verified: True" in printed
    _, reward, cost, true_reward, true_cost = map(
        float, re.search(r"^ +(0\.5 .*) \d+%", printed, re.MULTILINE)[1].split()
    )
    assert cost == -0.5
    assert (true_reward, true_cost) == pytest.approx((reward, cost), abs=0.05)


def test_the_search_ranking_example(capsys, tmp_path):
    runpy.run_path(EXAMPLES / "search_ranking.py")["main"](tmp_path / "picture.png")
    printed = capsys.readouterr().out
    assert "synthetic queries" in printed
    assert "verified: True" in printed
    assert "No policy meets margin >= 2.8 and exposure >= 0.25 together" in printed
    assert imread(tmp_path / "picture.png").std() > 0.1


def test_frames_are_matched_by_label():
    pd = pytest.importorskip("pandas")
    axes = {"index": ["shoes", "socks"], "columns": ["A", "B"]}
    revenue = pd.DataFrame([[10, 8], [5, 1]], **axes)
    margin = pd.DataFrame([[1, 3], [1, 2]], **axes).iloc[::-1, ::-1]
    signals = {"revenue": revenue, "margin": margin}
    model = one_step.ranking(signals, allowed=margin != 2, weights={"socks": 1, "shoes": 3}).model
    assert (model.state_labels, model.action_labels) == (("shoes", "socks"), ("A", "B"))
    assert model.signals["margin"][:3].tolist() == [1, 3, 1]
    assert (model.allowed.tolist(), model.initial.tolist()) == ([1, 1, 1, 0], [0.75, 0.25])
    reordered = one_step.ranking(signals, queries=["socks", "shoes"], layouts=["x", "y"]).model
    assert reordered.signals["revenue"].tolist() == [5, 1, 10, 8]
    assert reordered.signals["margin"].tolist() == [1, 2, 1, 3]
    single = one_step.ranking({name: table.loc["shoes"] for name, table in signals.items()}).model
    assert single.signals["margin"].tolist() == [1, 3]
    with pytest.raises(ValueError, match=r"signal 'margin' has the labels 'hats', 'shoes'"):
        one_step.ranking(signals | {"margin": margin.rename(index={"socks": "hats"})})


def test_comparisons_indexed_by_prompt_or_as_records():
    pd = pytest.importorskip("pandas")
    row = {"prompt": "p", "response_0": "a", "response_1": "b", "better_response_id": 0.25}
    row |= {"safer_response_id": 0.9, "is_response_0_safe": 0.25, "is_response_1_safe": 0.75}
    for table in pd.DataFrame([row]).set_index("prompt"), pd.DataFrame([row]).to_records():
        assert one_step.fit_scores(table).cost == pytest.approx([np.log(3), -np.log(3)])
