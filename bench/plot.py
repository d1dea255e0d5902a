"""Our times beside the fastest peer's."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

PANELS = {
    "budgets": "1e5 states: we have budgets, the peer has none",
    "validation": "Validation families: we have budgets, the peer has none",
    "highs": "1e4 states: the peer is HiGHS",
    "real": "Real models: the peer is Storm or HiGHS",
}
CMDPFAST_STYLES = {
    "ours": {"label": "cmdpfast, 2 threads", "color": "#0072b2"},
    "ours, 1 thread": {"label": "cmdpfast, 1 thread", "edgecolor": "#0072b2", "facecolor": "none"},
}


def draw_results(groups, path):
    """Save the plot, and return whether there were any results to draw."""
    panels = {title: [r for r in groups[group] if r.figures] for group, title in PANELS.items()}
    panels = {title: results for title, results in panels.items() if results}
    if not panels:
        return False
    heights = [len(results) + 1 for results in panels.values()]
    figure = Figure((8, 1 + 0.3 * len(panels) + 0.2 * sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, results) in zip(column, panels.items(), strict=True):
        _draw_panel(axes, title, results)
    column[-1].set_xlabel("seconds to solve (less is better)")
    figure.legend(
        *column[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=4,
        frameon=False,
        fontsize=9,
    )
    figure.savefig(path, dpi=120)
    return True


def _draw_panel(axes, title, results):
    def plot_points(solver_name, selected, **style):
        times = [result.figures["seconds"][solver_name] for result in selected]
        axes.scatter(times, [result.case for result in selected], zorder=2, **style)

    for solver_name, style in CMDPFAST_STYLES.items():
        plot_points(solver_name, results, **style)
    finished = [result for result in results if result.figures["winner"]]
    stopped = [result for result in results if not result.figures["winner"]]
    plot_points("peer", finished, label="fastest peer", color="#d55e00", marker="s")
    plot_points("peer", stopped, label="peer stopped at the limit", color="#d55e00", marker=">")
    axes.set(xscale="log", ylim=(len(results) - 0.4, -0.6))
    axes.set_title(title, loc="left", fontsize=10)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(labelsize=9, labelbottom=True)
    axes.grid(color="0.9")
