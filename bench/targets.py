"""Performance targets, as ratios within one run."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean


def format_ratio(ratio):
    return f"{ratio:.3g}x" if ratio < 999 else f"{ratio:,.0f}x"


@dataclass(frozen=True)
class Target:
    description: str
    group: str
    measure: Callable  # of a result, and of a suffix that names the thread count
    at_least: bool
    mean: float | None = None  # the limit on the geometric mean
    worst_case: float | None = None  # the limit on every case
    is_selected: Callable = lambda _: True
    format_value: Callable = format_ratio
    has_one_thread_figures: bool = True

    def select_results(self, groups):
        return [result for result in groups[self.group] if self.is_selected(result)]

    def compute_ratios(self, groups, suffix=""):
        return [self.measure(r, suffix) for r in self.select_results(groups) if r.figures]

    def find_worst(self, values):
        return min(values) if self.at_least else max(values)

    def format_verdict(self, groups):
        values, expected = self.compute_ratios(groups), len(self.select_results(groups))
        if not values:
            return "not measured"
        if len(values) < expected:
            return f"**only {len(values)} of {expected} cases**"
        pairs = [(geometric_mean(values), self.mean), (self.find_worst(values), self.worst_case)]
        met = [x >= limit if self.at_least else x <= limit for x, limit in pairs if limit]
        if not met:
            return ""
        return "met" if all(met) else "**missed**"

    def __str__(self):
        limits = {"in the mean": self.mean, "on each": self.worst_case}
        parts = [f"{self.format_value(limit)} {where}" for where, limit in limits.items() if limit]
        return (
            ("at least " if self.at_least else "at most ") + ", ".join(parts) if parts else "none"
        )


def build_cost_ratio(ours="ours"):
    return lambda result, suffix: result.compute_ratio(ours + suffix, "peer")


def build_speedup_ratio(ours="ours"):
    return lambda result, suffix: result.compute_ratio("peer", ours + suffix)


def compute_growth(result, suffix):
    return result.compute_ratio("ours" + suffix, "before" + suffix)


def compute_bandwidth_fraction(result, suffix):
    return result.compute_ratio("reading" + suffix, "ours" + suffix)


def compute_memory_ratio(result, _):
    return result.figures["added"] / result.figures["inputs"]


def compute_sweep_count(result, _):
    """The time to solve and verify, in Bellman sweeps by SciPy."""
    return result.compute_ratio("ours", "sweep") + result.compute_ratio("verify", "sweep")


def build_unconstrained_peer_targets(group, subject, max_cost, min_speedup):
    return [
        Target(
            f"{subject}, with budgets: our time over the fastest peer's without them",
            group,
            build_cost_ratio(),
            False,
            max_cost,
        ),
        Target(
            f"{subject}, without budgets: speed-up on the fastest peer",
            group,
            build_speedup_ratio("unconstrained"),
            True,
            min_speedup,
            2,
        ),
    ]


def build_sweep_count_targets(group, subject):
    return [
        Target(
            f"{subject}, 1e5 states: SciPy sweeps to solve and verify",
            group,
            compute_sweep_count,
            False,
            600,
            1500,
            format_value="{:,.0f}".format,
            has_one_thread_figures=False,
        ),
        Target(
            f"{subject}, 1e4 to 1e5 states: growth in time",
            group,
            compute_growth,
            False,
            worst_case=20,
            has_one_thread_figures=False,
        ),
    ]


def build_path_target(description, group, test, job, max_ratio):
    """The time of `job` in `test`, over that of an ordinary solve."""
    return Target(
        f"{description}, over an ordinary solve",
        group,
        lambda result, _: result.compute_ratio(job, "solve"),
        False,
        worst_case=max_ratio,
        is_selected=lambda result: result.test == test,
        has_one_thread_figures=False,
    )


TARGETS = [
    *build_unconstrained_peer_targets("budgets", "Gallery families", 0.5, 6),
    *build_unconstrained_peer_targets("tuning", "Tuning families", 1.5, 4),
    *build_unconstrained_peer_targets("held_out", "Held-out families", 1.5, 4),
    *build_unconstrained_peer_targets("validation", "Validation families", 5, None),
    *build_sweep_count_targets("textbook", "Textbook models"),
    *build_sweep_count_targets("slow_mixing", "Held-out slowly mixing models"),
    Target(
        "Many constraints, 1,000 states: our time over HiGHS's",
        "constraints",
        build_cost_ratio(),
        False,
        worst_case=1.5,
        is_selected=lambda result: result.case.endswith("-1000"),
    ),
    Target(
        "Many constraints, 10,000 states: speed-up on HiGHS",
        "constraints",
        build_speedup_ratio(),
        True,
        worst_case=3,
        is_selected=lambda result: result.case.endswith("-10000"),
    ),
    Target(
        "A cap on each of 365 steps: time to certify",
        "constraints",
        lambda result, suffix: result.figures["seconds"]["ours" + suffix],
        False,
        worst_case=5,
        is_selected=lambda result: result.test == "step_caps",
        format_value="{:.3g} s".format,
    ),
    build_path_target("An infeasible solve", "paths", "conflict", "infeasible", 1.5),
    build_path_target("`explain`", "paths", "conflict", "explain", 2),
    build_path_target("`vertex=True`", "paths", "vertex", "vertex", 2),
    build_path_target("A horizon with the clock in the state", "paths", "clock", "clock", None),
    build_path_target("A frontier", "duality", "frontier", "frontier", 15),
    build_path_target("A warm re-solve", "duality", "resolve", "warm", 0.4),
    Target("1e4 states: speed-up on HiGHS", "highs", build_speedup_ratio(), True, 100, 20),
    Target(
        "Real models: speed-up on the faster of Storm and HiGHS",
        "real",
        build_speedup_ratio(),
        True,
        10,
        2,
    ),
    Target(
        "Small models, built and solved: speed-up on `linprog`",
        "small",
        build_speedup_ratio(),
        True,
        worst_case=1,
    ),
    Target(
        "Banded sweep: fraction of memory bandwidth",
        "sweep",
        compute_bandwidth_fraction,
        True,
        worst_case=0.7,
        is_selected=lambda result: "banded" in result.case,
        format_value="{:.0%}".format,
    ),
    Target(
        "Random sweep: fraction of memory bandwidth",
        "sweep",
        compute_bandwidth_fraction,
        True,
        is_selected=lambda result: "random" in result.case,
        format_value="{:.0%}".format,
    ),
    Target(
        "1e5 to 1e6 states: growth in time",
        "scaling",
        compute_growth,
        False,
        worst_case=15,
        is_selected=lambda result: result.test == "states",
    ),
    Target(
        "1 to 10 constraints: growth in time",
        "scaling",
        compute_growth,
        False,
        worst_case=5,
        is_selected=lambda result: result.test == "constraints",
    ),
    Target(
        "1e6 states: peak memory added, over the input arrays",
        "memory",
        compute_memory_ratio,
        False,
        worst_case=2.5,
        has_one_thread_figures=False,
    ),
]
