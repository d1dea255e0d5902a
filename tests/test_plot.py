"""The data that the plots contain, and the literal rendering of user-supplied names."""

import importlib
import io
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import fromstring

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from numpy.testing import assert_allclose, assert_array_equal

import cmdpfast as cf
from cmdpfast import gallery, one_step, plot, risk
from cmdpfast import primal_dual as pd

TWO_STATE = gallery.two_state()


@pytest.fixture
def ax():
    return Figure().subplots()


def get_line_data(ax, start):
    (matching_line,) = [drawn for drawn in ax.lines if drawn.get_label().startswith(start)]
    return np.array(matching_line.get_data(), float)


def get_grey_span(ax):
    (patch,) = ax.patches
    corners = patch.get_patch_transform().transform(patch.get_path().vertices)
    return corners[:, 0].min(), corners[:, 0].max()


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_rendered_texts(figure):
    """Each piece of text as it is rendered. Mathematics would come out letter by letter."""
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    texts = fromstring(svg.getvalue()).iterfind(".//{*}text")
    return {(text.text or "").lstrip("\N{ZERO WIDTH SPACE}") for text in texts}


def test_frontier_shows_breakpoints_and_prices(ax):
    assert plot.frontier(cf.frontier(TWO_STATE), ax) is ax
    budgets, values = get_line_data(ax, "best value")
    assert_allclose([budgets[:3], values[:3]], [[0, 4 / 3, 8 / 3], [0, 4 / 3, 2]], atol=1e-9)
    assert budgets[3] > 8 / 3
    assert values[3] == pytest.approx(2)
    assert [text.get_text() for text in ax.texts] == ["price 1", "price 0.5"]
    assert_allclose([text.xy for text in ax.texts], [(2 / 3, 2 / 3), (2, 5 / 3)])
    assert get_line_data(ax, "budget")[0, 0] == 1.2
    assert_allclose(get_grey_span(ax), [ax.get_xlim()[0], 0], atol=1e-9)


def test_a_lower_limit_is_infeasible_on_the_right(ax):
    curve = cf.frontier(gallery.search_ranking(), "margin")
    plot.prices(curve, ax)
    budgets, prices = get_line_data(ax, "price")
    assert_allclose([budgets[1:], prices[1:]], [[1.25, 1.25, 2.75], [0, 1, 1]], atol=1e-9)
    assert_allclose(get_grey_span(ax), [2.75, ax.get_xlim()[1]])
    assert ax.get_xlabel() == "margin, at least"


def test_large_prices_at_the_boundary_do_not_set_the_y_limits(ax):
    steep = one_step.ranking({"revenue": [0, 1, 2], "cost": [0, 1e-4, 1]}, caps={"cost": 0.5})
    assert get_line_data(plot.prices(cf.frontier(steep), ax), "price")[1].max() == pytest.approx(
        1e4
    )
    assert 1 < ax.get_ylim()[1] < 1.1


def test_a_coarse_frontier_shows_its_bound_and_few_prices(ax):
    curve = cf.frontier(gallery.garnet(states=100), rtol=0.03)
    plot.frontier(curve, ax, prices=3)
    assert_array_equal(get_line_data(ax, "bound"), [curve.outer_budgets, curve.outer_values])
    assert len(ax.texts) == 3
    for text in ax.texts:
        segment = curve.budgets.searchsorted(text.xy[0]) - 1
        assert text.get_text() == f"price {curve.prices[segment]:.3g}"


def test_frontiers_share_axes_and_one_may_be_flat(ax):
    flat = one_step.ranking({"revenue": [1, 2], "cost": [1, 1]}, caps={"cost": 1.2})
    plot.frontier(cf.frontier(TWO_STATE), ax, label="steep")
    plot.frontier(cf.frontier(flat), ax, label="flat")
    assert_allclose(get_line_data(ax, "flat")[1], 2)
    assert sorted(get_legend_labels(ax)) == ["budget 1.2", "flat", "infeasible", "steep"]


def test_heatmap_is_grey_only_where_certified_infeasible(ax):
    grid = cf.frontier(gallery.search_ranking(), (0, 1), grid=([1, 2, 2.8], [0, 0.5]))
    plot.frontier(grid, ax)
    values, grey = ax.collections[0].get_array(), ax.collections[-1].get_array()
    assert_allclose(values.filled(np.nan), [[10, 9, 8.2], [9, 8.25, np.nan]])
    assert_array_equal(~grey.mask, values.mask)
    assert_array_equal(get_line_data(ax, "budgets"), [[2], [0.5]])
    undecided_axes = plot.frontier(replace(grid, bounds=np.full((3, 2), 10.0)), Figure().subplots())
    assert get_legend_labels(undecided_axes) == ["budgets"]


def test_dual_function_has_exact_breakpoints(ax):
    assert plot.dual_function(TWO_STATE, ax) is ax
    assert_allclose(get_line_data(ax, "dual"), [[0, 0.5, 1, 2.5], [2, 19 / 15, 1.2, 3]], atol=1e-8)
    assert_allclose(get_line_data(ax, "optimal multiplier"), [[1], [1.2]])


@pytest.mark.parametrize(
    ("margin", "held", "other"), [(2, None, 1), (2, [3, 0], 3), (2.8, None, 0)]
)
def test_a_slice_of_the_dual_function(ax, margin, held, other):
    problem = gallery.search_ranking(margin)
    plot.dual_function(problem, ax, constraint="exposure", span=(0, 4), held=held)
    x = np.linspace(0, 4, 101)
    layouts = [10, 8, 6] + other * (np.array([1, 3, 2]) - margin) + np.outer(x, [-0.5, -0.5, 1.5])
    assert_allclose(np.interp(x, *get_line_data(ax, "dual")), layouts.max(axis=1), atol=1e-8)


def test_a_concave_dual_function_within_its_evaluations(ax):
    solution = cf.solve(gallery.speed_queue())
    plot.dual_function(solution, ax, points=5)
    values = get_line_data(ax, "dual")[1]
    assert len(values) == 5
    assert values.max() == pytest.approx(60.459465, abs=1e-5)


def test_dual_function_is_drawn_only_where_finite(ax):
    signals = {"reward": [1, 0], "cost": [1, 0]}
    model = cf.Model.from_pairs(
        np.eye(2), state=[0, 0], action=[0, 1], signals=signals, initial=0, terminal=1
    )
    limit = cf.Expected("cost", at_most=3)
    problem = cf.Problem(model, cf.Total(), maximize="reward", subject_to=[limit])
    x, y = get_line_data(plot.dual_function(problem, ax, span=(0, 3)), "dual")
    assert np.isnan(y[x < 0.999]).all()
    assert_allclose(y[x > 1], 3 * x[x > 1], rtol=1e-6)
    assert "infinite" in get_legend_labels(ax)

    unbounded_axes = plot.frontier(cf.frontier(problem), Figure().subplots())
    budgets, values = get_line_data(unbounded_axes, "best value")
    assert budgets[-1] > 3
    assert_allclose(values, budgets, atol=1e-9)
    assert [text.get_text() for text in unbounded_axes.texts] == ["price 1"]


@pytest.fixture(scope="module")
def runs():
    return [pd.dual_descent(TWO_STATE, 40, burn_in=0.5), pd.pid_lagrangian(TWO_STATE, 40)]


def test_traces_default_to_each_results_output(runs):
    descent, pid = runs
    value, cost, multiplier = plot.traces(runs, Figure().subplots(1, 3))
    averages = descent.average_trace
    assert_array_equal(
        get_line_data(value, "dual descent, averaged"), [averages.iterations, averages.values]
    )
    assert_array_equal(value.lines[1].get_ydata(), descent.trace.values[:22])
    assert_array_equal(get_line_data(cost, "PID")[1], pid.trace.achieved[:, 0])
    assert_array_equal(
        get_line_data(multiplier, "dual descent")[1], descent.trace.multipliers[:, 0]
    )
    reference_lines = (
        get_line_data(value, "exact"),
        get_line_data(cost, "budget"),
        get_line_data(multiplier, "exact"),
    )
    assert_allclose([guide[1, 0] for guide in reference_lines], [1.2, 1.2, 1])
    assert get_legend_labels(multiplier)[:2] == ["dual descent, averaged", "PID Lagrangian"]
    assert sorted(get_legend_labels(multiplier)[2:]) == [
        "budget",
        "exact optimum",
        "iterates before averaging",
    ]


def test_errors_of_the_last_iterates(runs, ax):
    assert list(plot.traces(runs[0], ax, show="error", policy="last")) == [ax]
    assert_array_equal(get_line_data(ax, "dual descent")[1], runs[0].trace.errors)
    assert ax.get_yscale() == "log"


def test_each_constraint_has_a_panel():
    run = pd.cal(gallery.search_ranking(), 20)
    for k, ax in enumerate(plot.traces(run, Figure().subplots(2), show="violation")):
        assert_array_equal(get_line_data(ax, "CAL")[1], run.trace.violations[:, k])
    (ax,) = plot.traces(run, Figure().subplots(), show="achieved", constraint="exposure")
    assert get_line_data(ax, "budget")[1, 0] == 0.5


@pytest.mark.parametrize(
    ("tail", "worst", "at_risk", "cvar"),
    [("upper", [0, 0.1, 0.1], 1, 2.5), ("lower", [0.2, 0, 0], 0, 0)],
)
def test_a_tail_takes_part_of_a_bar(ax, tail, worst, at_risk, cvar):
    plot.distribution(risk.Distribution([0, 1, 4], [0.5, 0.4, 0.1]), ax, level=0.8, tail=tail)
    red, body = ax.containers
    assert_allclose([bar.get_center()[0] for bar in red], [0, 1, 4], atol=1e-12)
    assert_allclose(red.datavalues, worst, atol=1e-12)
    assert_allclose(red.datavalues + body.datavalues, [0.5, 0.4, 0.1])
    marks = [get_line_data(ax, name)[0, 0] for name in ("mean", "VaR", "CVaR")]
    assert_allclose(marks, [0.8, at_risk, cvar])


def test_lattice_samples_are_binned_evenly(ax):
    plot.distribution(np.arange(200) / 10, ax, bars=60)
    red, body = ax.containers
    assert_allclose(red.datavalues + body.datavalues, np.full(50, 0.02))
    assert red.datavalues.sum() == pytest.approx(0.05)


def test_a_rare_sum_is_left_out_only_if_it_does_not_matter(ax):
    plot.distribution(risk.Distribution([0, 1, 1e3], [0.5, 0.5, 1e-30]), ax)
    assert ax.get_xlim()[1] < 2
    assert ax.get_xlabel() == "cost (rare sums out to 1000 not shown)"
    outlier_axes = plot.distribution(risk.Distribution([0, 1e9], [1, 1e-9]), Figure().subplots())
    assert outlier_axes.get_xlim()[1] > 1e9


def test_simulated_and_constant_sums(ax):
    sampled = cf.simulate(TWO_STATE, cf.solve(TWO_STATE).policy, episodes=50, rng=0).achieved[0]
    assert get_line_data(plot.distribution(sampled, ax), "mean")[0, 0] == pytest.approx(
        sampled.mean
    )
    assert get_line_data(plot.distribution([3, 3], Figure().subplots()), "CVaR")[0, 0] == 3


def evaluate_corridor(criterion):
    """Cells (2, 5) to (2, 7). Moving right earns 1, and the last cell is terminal."""

    def step(cell, action):
        yield 1, (2, cell[1] + (action == "right")), float(action == "right")

    model = cf.Model.explore((2, 5), ["up", "right"], step, terminal=lambda cell: cell[1] == 7)
    problem = cf.Problem(model, criterion, maximize="reward")
    return cf.evaluate(problem, cf.Policy(model, [0.75, 0.25, 0, 1]))


def get_arrows(ax):
    """By cell, the direction and length of each."""
    quiver, arrows_by_cell = ax.collections[0], {}
    for x, y, u, v in zip(quiver.X, quiver.Y, quiver.U, quiver.V, strict=True):
        arrows_by_cell.setdefault((round(y), round(x)), {})[np.sign(v), np.sign(u)] = np.hypot(u, v)
    return arrows_by_cell


def test_arrows_at_labelled_cells(ax):
    assert plot.policy(evaluate_corridor(cf.Total()).policy, ax) is ax
    drawn = get_arrows(ax)
    assert {cell: set(directions) for cell, directions in drawn.items()} == {
        (2, 5): {(-1, 0), (0, 1)},
        (2, 6): {(0, 1)},
    }
    assert drawn[2, 5][-1, 0] > drawn[2, 5][0, 1]
    assert ax.yaxis_inverted()
    assert_array_equal(ax.images[0].get_array().mask, [[True, True, False]])
    assert ax.images[0].get_extent() == [4.5, 7.5, 2.5, 1.5]


def test_colours_match_the_legend(ax):
    plot.policy(evaluate_corridor(cf.Total()), ax, actions={"up": "wait", "right": "go"})
    swatches = dict(zip(get_legend_labels(ax), ax.get_legend().legend_handles, strict=True))
    colours = ax.images[-1].to_rgba(ax.images[-1].get_array())[0]
    assert_allclose(colours[:2], [swatches[name].get_facecolor() for name in ("wait", "go")])
    assert_array_equal(get_line_data(ax, "several"), [[5], [2]])


def test_dots_never_hide_a_large_policy(ax):
    model = one_step.ranking({"revenue": np.zeros((900, 2))}).model
    plot.policy(cf.Policy(model, np.tile([0.4, 0.6], 900)), ax, shape=(30, 30))
    assert get_legend_labels(ax) == ["action 1", "several actions in 900 cells"]
    assert not ax.lines


def test_time_dependent_policy(ax):
    solution = cf.solve(gallery.cliff_walk(budget=None))
    expected_path = {(3, 0): (-1, 0), **{(2, k): (0, 1) for k in range(11)}, (2, 11): (1, 0)}
    drawn = get_arrows(plot.policy(solution, ax, shape=(4, 12)))
    assert {cell: next(iter(directions)) for cell, directions in drawn.items()} == expected_path
    assert (
        len(get_arrows(plot.policy(solution.policy, Figure().subplots(), shape=(4, 12), step=0)))
        == 47
    )
    visits = plot.occupancy(solution, Figure().subplots(), shape=(4, 12), step=3).images[-1]
    assert_allclose(visits.get_array().filled(0).ravel(), np.arange(48) == 26)


def test_numbered_actions_get_a_colour_bar(ax):
    problem = one_step.ranking({"revenue": np.eye(12)[::-1]})
    image = plot.policy(cf.solve(problem), ax, shape=(3, 4)).images[-1]
    assert_array_equal(image.get_array(), np.arange(12)[::-1].reshape(3, 4))
    assert image.colorbar is not None


@pytest.mark.parametrize(
    ("criterion", "options", "visits", "unit"),
    [
        (cf.Total(), {}, [4, 1, 0], "expected visits"),
        (cf.Total(), {"cells": [(0, 0), (0, 0), (0, 1)], "log": True}, [5, 0], "expected visits"),
        (cf.Discounted(0.5), {}, [1.6, 0.2, 0], "discounted visits"),
        (cf.FiniteHorizon(2), {}, [1.75, 0.25, 0], "expected visits"),
    ],
)
def test_occupancy_by_cell(ax, criterion, options, visits, unit):
    image = plot.occupancy(evaluate_corridor(criterion), ax, **options).images[-1]
    assert_allclose(image.get_array().filled(0), [visits])
    assert unit in get_rendered_texts(ax.figure)


def test_infinite_occupancy_is_marked(ax):
    problem = cf.with_signals(evaluate_corridor(cf.Total()).problem, {"reward": np.ones(4)})
    looping = cf.evaluate(problem, cf.Policy(problem.model, [0, 1, 1, 0]))
    plot.occupancy(looping, ax)
    assert_array_equal(ax.images[1].get_array().mask, [[True, False, True]])
    assert "visited for ever" in get_legend_labels(ax)
    pooled = plot.policy(looping, Figure().subplots(), cells=[(0, 0), (0, 0), (0, 1)])
    assert list(get_arrows(pooled)[0, 0]) == [(-1, 0)]


def test_a_terminal_copy_lies_on_its_own_cell(ax):
    table = {0: {0: [(1, 1, 0, False)]}, 1: {0: [(1, 0, 1, True)]}}
    model = cf.Model.from_gymnasium(table, initial=0)
    assert model.n_states == 3
    plot.occupancy(cf.solve(cf.Problem(model, cf.Total(), maximize="reward")), ax, shape=(1, 2))
    assert_allclose(ax.images[-1].get_array(), [[1, 1]])


@pytest.mark.parametrize("parse_math", [True, False])
def test_names_are_rendered_literally(parse_math):
    gain, cost, act = "_gain $a^$", r"$5 or \$6 $x", "_$do$"
    signals = {gain: [1, 0], cost: [2, 0], "other": [0, 1]}
    problem = one_step.ranking(
        signals, maximize=gain, caps={cost: 1, "other": 1}, layouts=[act, "_"]
    )
    with mpl.rc_context({"text.parse_math": parse_math}):
        axes = Figure().subplots(7)
        plot.frontier(cf.frontier(problem), axes[0], label="_one$ $")
        axes[0].legend()
        plot.prices(cf.frontier(problem), axes[1], label="_two")
        plot.frontier(cf.frontier(problem, (0, 1), grid=2), axes[2], label="$map$")
        plot.dual_function(problem, axes[3])
        plot.traces({"_run $1$": pd.cal(problem, 3)}, axes[4], show="violation", constraint=0)
        plot.distribution([1, 2], axes[5], name="$sum$")
        plot.policy(cf.Policy(problem.model, [1, 0]), axes[6], shape=(1, 1))
        texts = get_rendered_texts(axes[0].figure)
    names = {gain, act, "_one$ $", "_two", "$map$", "_run $1$", "$sum$", f"{cost}, at most"}
    names |= {f"multiplier of {cost}", f"violation of {cost}", f"price: {gain} per unit of {cost}"}
    assert names <= texts


def test_without_axes_there_is_a_new_figure(runs):
    plt.switch_backend("agg")
    try:
        first, panels = plot.frontier(cf.frontier(TWO_STATE)), plot.traces(runs)
        assert first.figure is not panels[0].figure
        assert list(panels) == plt.gcf().axes
    finally:
        plt.close("all")


def test_invalid_arguments_raise_before_drawing(ax, runs):
    walk, infeasible_problem = cf.solve(gallery.cliff_walk()), gallery.search_ranking(exposure=9)
    for call, error, message in [
        (lambda: plot.frontier(TWO_STATE, ax), TypeError, "cf.frontier"),
        (lambda: plot.frontier(cf.frontier(infeasible_problem), ax), ValueError, "'infeasible'"),
        (
            lambda: plot.frontier(cf.frontier(TWO_STATE), ax.figure),
            TypeError,
            "one Matplotlib Axes",
        ),
        (lambda: plot.dual_function(TWO_STATE, ax, span=(2, 1)), ValueError, "increasing order"),
        (lambda: plot.traces(runs, ax), ValueError, "1 axes for 3 panels"),
        (lambda: plot.traces(runs, ax, show="loss"), ValueError, "unknown show='loss'"),
        (lambda: plot.traces([], ax), TypeError, "results of primal_dual"),
        (
            lambda: plot.traces([runs[0], pd.cal(gallery.two_state(1), 2)], ax),
            ValueError,
            "different problems",
        ),
        (
            lambda: plot.traces(pd.cal(TWO_STATE, 2, optimum=False), ax, show="gap"),
            ValueError,
            "no optimum",
        ),
        (lambda: plot.distribution([1, np.inf], ax), ValueError, "infinite"),
        (lambda: plot.policy(walk, ax), ValueError, "pass shape="),
        (lambda: plot.policy(walk, ax, shape=(4, 11)), ValueError, "48 states"),
        (lambda: plot.policy(walk.policy, ax, shape=(4, 12)), ValueError, "pass its solution"),
        (lambda: plot.policy(walk, ax, shape=(4, 12), step=20), ValueError, "expected 0 to 19"),
        (
            lambda: plot.policy(walk, ax, shape=(4, 12), actions=["a"]),
            ValueError,
            "no name for action 1",
        ),
        (lambda: plot.occupancy(walk.policy, ax), TypeError, "cf.evaluate"),
        (
            lambda: plot.occupancy(cf.solve(TWO_STATE), ax, shape=(1, 2), step=0),
            ValueError,
            "requires FiniteHorizon",
        ),
        (
            lambda: plot.occupancy(cf.solve(TWO_STATE), ax, cells=[(0, 0), (10**6, 10**6)]),
            ValueError,
            "aggregate them",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
        assert not ax.has_data()


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "cmdpfast.plot")
    with pytest.raises(ImportError, match=r"cmdpfast\[plot\]"):
        importlib.import_module("cmdpfast.plot")


def test_the_convergence_example_draws_every_preset(tmp_path):
    example = runpy.run_path(Path(__file__).parent.parent / "examples" / "convergence.py")
    rows = example["build_experiments"]()
    used = {getattr(method, "func", method) for *_, methods in rows for method, _ in methods}
    exported = [getattr(pd, name) for name in pd.__all__]
    assert used == {f for f in exported if getattr(f, "__module__", "").endswith("presets")}

    figure = example["main"](tmp_path / "picture.png", 0.01)
    for (_, problem, methods), value in zip(rows, figure.axes[::3], strict=True):
        assert get_line_data(value, "exact optimum")[1, 0] == pytest.approx(cf.solve(problem).value)
        curves = [drawn for drawn in value.lines if drawn.get_linewidth() == 1.5]
        assert [drawn.get_xdata()[-1] for drawn in curves] == [n // 100 for _, n in methods]
    assert get_line_data(figure.axes[2], "OPG-PD")[1, -1] < 0.05
    assert imread(tmp_path / "picture.png").std() > 0.05
