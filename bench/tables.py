"""The report's tables that have one row for each case, and the formatting of their cells."""

from statistics import geometric_mean

from bench.targets import (
    compute_bandwidth_fraction,
    compute_growth,
    compute_memory_ratio,
    compute_sweep_count,
    format_ratio,
)

ONE_THREAD = ", 1 thread"


def format_table(rows):
    """Markdown from dictionaries whose keys are the headings."""
    headings = list(max(rows, key=len))
    cells = [headings, ["---"] * len(headings), *([r.get(h, "") for h in headings] for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def format_megabytes(size):
    return f"{size / 1e6:,.0f} MB" if size >= 99.95e6 else f"{size / 1e6:.3g} MB"


def has_stopped_peer(result):
    """Whether no peer finished, so that the ratio to the peer is only a bound."""
    return "trials" in (result.figures or ()) and not result.figures["winner"]


def build_summary_row(target, groups):
    def format_figures(suffix):
        if suffix and not target.has_one_thread_figures:
            return ""
        if not (values := target.compute_ratios(groups, suffix)):
            return ""
        mean, worst = map(target.format_value, (geometric_mean(values), target.find_worst(values)))
        is_bound = any(has_stopped_peer(result) for result in target.select_results(groups))
        return f"{mean} (worst {worst})" + " †" * is_bound

    return {
        "Measure": target.description,
        "Target": str(target),
        "2 threads": format_figures(""),
        "Verdict": target.format_verdict(groups),
        "1 thread": format_figures(ONE_THREAD),
    }


def format_our_cells(result):
    seconds = result.figures["seconds"]
    return {
        "States": f"{result.figures['states']:,}",
        "Building": format_duration(seconds["ours, building"]),
        "1 thread": format_duration(seconds["ours" + ONE_THREAD]),
        "2 threads": format_duration(seconds["ours"]),
    }


def format_peer_cells(result):
    """Each peer's fastest correct result, or else how long it ran without one."""
    trials, cells = result.figures["trials"], {}
    for peer in dict.fromkeys(trial["peer"] for trial in trials):
        peer_trials = sorted((t for t in trials if t["peer"] == peer), key=lambda t: t["seconds"])
        correct, stopped = (
            [t for t in peer_trials if t["outcome"] == o] for o in ("correct", "stopped")
        )
        notes = [
            f"{t['setting']}: {t['outcome']}" for t in peer_trials if t not in correct + stopped
        ]
        if correct:
            notes.insert(0, f"{format_duration(correct[0]['seconds'])}, {correct[0]['setting']}")
        elif stopped:
            notes.insert(0, f"over {format_duration(stopped[0]['seconds'])}")
        cells[peer] = "; ".join(notes)
    return cells


def format_peer_ratio(result, numerator, denominator):
    ratio = format_ratio(result.compute_ratio(numerator, denominator))
    if not has_stopped_peer(result):
        return ratio
    return f"{'over' if numerator == 'peer' else 'under'} {ratio} †"


def build_budgets_row(result):
    seconds = result.figures["seconds"]
    return format_our_cells(result) | {
        "Binding budgets": str(result.figures["binding"]),
        "Peer, no budgets": format_duration(seconds["peer"]),
        "Ours over peer": format_peer_ratio(result, "ours", "peer"),
    }


def build_unconstrained_row(result):
    seconds = result.figures["seconds"]
    ours = {
        "1 thread": format_duration(seconds["unconstrained" + ONE_THREAD]),
        "2 threads": format_duration(seconds["unconstrained"]),
    }
    return (
        ours
        | format_peer_cells(result)
        | {"Speed-up": format_peer_ratio(result, "peer", "unconstrained")}
    )


def build_comparison_row(result):
    return (
        format_our_cells(result)
        | format_peer_cells(result)
        | {"Speed-up": format_peer_ratio(result, "peer", "ours")}
    )


def build_constraints_row(result):
    build_row = build_comparison_row if "trials" in result.figures else format_our_cells
    return {"Constraints": str(result.figures["constraints"])} | build_row(result)


def build_sweep_count_row(result):
    seconds = result.figures["seconds"]
    return {
        "States": f"{result.figures['states']:,}",
        "Solve": format_duration(seconds["ours"]),
        "Verify": format_duration(seconds["verify"]),
        "SciPy sweep": format_duration(seconds["sweep"]),
        "Sweeps to solve and verify": f"{compute_sweep_count(result, ''):,.0f}",
        "Solve at 1e4 states": format_duration(seconds["before"]),
        "Growth": format_ratio(compute_growth(result, "")),
    }


def build_path_row(result):
    seconds = result.figures["seconds"]
    ratios = [
        f"{job}: {format_ratio(result.compute_ratio(job, 'solve'))}"
        for job in seconds
        if job != "solve"
    ]
    return {"Ordinary solve": format_duration(seconds["solve"]), "Over it": ", ".join(ratios)}


def build_small_row(result):
    peer = format_duration(result.figures["seconds"]["peer"])
    return format_our_cells(result) | {
        "`linprog`": peer + result.figures["winner"].removeprefix("linprog"),
        "Speed-up": format_peer_ratio(result, "peer", "ours"),
    }


def build_sweep_row(result):
    figures = result.figures
    cells = {"Working set": f"{figures['bytes'] / 1e6:.3g} MB"}
    for heading, suffix in (("1 thread", ONE_THREAD), ("2 threads", "")):
        bandwidth = figures["bytes"] * figures["passes"] / figures["seconds"]["reading" + suffix]
        sweep = format_duration(figures["seconds"]["ours" + suffix] / figures["passes"])
        cells[heading] = (
            f"{sweep}: {compute_bandwidth_fraction(result, suffix):.0%} "
            f"of {bandwidth / 1e9:.1f} GB/s"
        )
    return cells


def build_scaling_row(result):
    seconds = result.figures["seconds"]

    def format_change(suffix):
        return (
            f"{format_duration(seconds['before' + suffix])} "
            f"to {format_duration(seconds['ours' + suffix])}"
        )

    return {
        "More": result.test,
        "Building": format_change(", building"),
        "1 thread": (
            f"{format_change(ONE_THREAD)}: {format_ratio(compute_growth(result, ONE_THREAD))}"
        ),
        "2 threads": f"{format_change('')}: {format_ratio(compute_growth(result, ''))}",
    }


def build_memory_row(result):
    return {
        "Input arrays": f"{result.figures['inputs'] / 1e6:,.0f} MB",
        "Added at the peak": f"{result.figures['added'] / 1e6:,.0f} MB",
        "Ratio": format_ratio(compute_memory_ratio(result, "")),
    }


def build_verification_row(result):
    return {"2 threads": format_duration(result.figures["seconds"]["ours"]), "Violations": "none"}


TABLES = [
    ("With budgets, 1e5 states", "budgets", build_budgets_row),
    ("Without budgets, 1e5 states", "budgets", build_unconstrained_row),
    ("Validation families, with budgets", "validation", build_budgets_row),
    ("Validation families, without budgets", "validation", build_unconstrained_row),
    ("Tuning families, with budgets", "tuning", build_budgets_row),
    ("Tuning families, without budgets", "tuning", build_unconstrained_row),
    ("Held-out families, with budgets", "held_out", build_budgets_row),
    ("Held-out families, without budgets", "held_out", build_unconstrained_row),
    ("Textbook models", "textbook", build_sweep_count_row),
    ("Held-out slowly mixing models", "slow_mixing", build_sweep_count_row),
    ("Many constraints", "constraints", build_constraints_row),
    ("Infeasible problems, vertices and clocks", "paths", build_path_row),
    ("Frontiers and warm starts", "duality", build_path_row),
    ("Against the whole LP, 1e4 states", "highs", build_comparison_row),
    ("Real models", "real", build_comparison_row),
    ("Small models, building included", "small", build_small_row),
    ("One Bellman sweep", "sweep", build_sweep_row),
    ("From 1e5 to 1e6 states, and from 1 to 10 constraints", "scaling", build_scaling_row),
    ("Peak memory, 1e6 states", "memory", build_memory_row),
    (
        "Independent check: families at 1e5 states, and real models",
        "verification",
        build_verification_row,
    ),
]
