"""An object of every serializable kind, with helpers to compare objects and to edit files."""

import enum
import json
import struct
import warnings
import zlib
from collections import namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import numpy as np
import scipy.sparse as sp

import cmdpfast as cf
from cmdpfast._model.inputs.names import PackedLabels
from cmdpfast._policies.policy import BasePolicy
from tiny import FAST_OR_SLOW, Tiny

SAVED_FILES_DIRECTORY = Path(__file__).parent / "saved_files"
Cell = namedtuple("Cell", ["row", "column"])

LABELS = (
    *("a", "", "1", "é\0😀\ud83d\ude00", 1, -(2**63), 10**30, 2.5, 3.0, -np.inf, False, None),
    *(b"\0\xff", (), (1, ("b", None), 2.0), Cell(4, (5,)), frozenset({"x", 2}), date(2020, 2, 29)),
    Fraction(1, 3),
    (np.int8(-3), np.uint64(2**64 - 1), np.float32(0.1), np.True_, np.str_("s"), np.bytes_(b"t")),
)


class Move(enum.Enum):
    UP = (0, 1)
    STAY = "stay"


@dataclass(frozen=True)
class Stock:
    count: int
    last: object


RICH_LABELS = (
    *(datetime(2020, 2, 29, 8, 30, 0, 7), datetime(2020, 2, 29, tzinfo=UTC), time(8, 30)),
    *(timedelta(-1, 5, 7), Decimal("1.50"), UUID(int=7), 1 - 2j, Move.UP, Move.STAY),
    *(Stock(2, Move.UP), (Stock(2, Stock(0, None)), frozenset({Move.STAY}))),
)


def build_ring(labels, **options):
    count = len(labels)
    return cf.Model.from_pairs(
        np.roll(np.eye(count), 1, axis=1),
        state=np.arange(count),
        action=np.arange(count),
        signals={"reward": np.arange(count)},
        initial=np.eye(count)[0],
        state_labels=labels,
        action_labels=labels,
        **options,
    )


def build_workshop():
    """Pairs out of order, one of them forbidden, and a terminal state with none."""
    transitions = np.array(
        [[0, 0.5, 0.5], [0.75, 0.25, 0], [1, 0, 0], [0.25, 0.25, 0.5], [0, 0, 1]],
    )
    return cf.Model.from_pairs(
        transitions,
        state=np.array([1, 0, 1, 0, 0], np.int16),
        action=["run", "run", "mend", "rush", "sell"],
        signals={
            "reward": [2, 3, 0, 7, -np.inf],
            "cost": cf.per_outcome((transitions > 0) * np.array([0, 1, 3])),
            "wear": [1, 0, 0.5, 2**0.5, 0],
            "price": cf.per_step([[1, 2, 3, 4, 5], cf.per_state([6, 7, 0]), [0, 0, 1, 1, 0]]),
        },
        initial={"new": 0.75, "worn": 0.25},
        terminal=["scrap"],
        sets={"bad": ["worn", "scrap"], "none": []},
        state_labels=["new", "worn", "scrap"],
    )


def build_models():
    table = {0: {0: [(0.5, 0, 1.0, False), (0.5, 1, 2.0, False)]}, 1: {0: [(1.0, 0, 5.0, True)]}}
    ids = {"idstatefrom": [10, 30], "idaction": [7, 7], "idstateto": [30, 10], "reward": [1, 2]}
    cells = build_ring(range(2))
    vars(cells)["_names"] = type(cells._names)(2, PackedLabels(np.array([[0, 1], [2, 3]]), Cell))
    return {
        "workshop": build_workshop(),
        "labels": build_ring(LABELS),
        "twins": cf.Model.from_gymnasium(table, initial=0),
        "integers": cf.Model.from_table(ids, probability=None, initial=10),
        "cells": cells,
    }


def build_problems():
    shop, horizon = build_workshop(), cf.FiniteHorizon(3)

    def build_problem(criterion, *limits, model=shop):
        return cf.Problem(model, criterion, maximize="reward", subject_to=limits)

    loop = Tiny([(0, 1, 0, 0), (0, 2, 0, 0), (1, 1, 1, 1), (1, 2, 0, 0)]).model()
    forks = Tiny([(0, 0, 1, 0), (0, 1, 0, 0), (1, 1, 3, 2)]).model()
    dice = Tiny([(0, {0: 0.5, 1: 0.5}, 2, 1), (0, 1, 1, 0)]).model()
    cost = cf.Expected("cost", at_most=3)
    final = cf.FiniteHorizon(3, 0.5, {"reward": [4, 1, 0]})
    return {
        "discounted": build_problem(cf.Discounted(0.9), cf.Expected("cost", at_most=2.5)),
        "average": build_problem(cf.Average(), cf.Expected("cost", equal_to=1), model=forks),
        "capped loop": build_problem(cf.Total(must_end=True), cost, model=loop),
        "banned": build_problem(cf.Total(), cf.Expected("cost", at_most=0), model=loop),
        "unbounded": build_problem(cf.Total(), model=loop),
        "timed": build_problem(final, cf.Expected("price", at_least=4, at_most=5, step=1)),
        "reach": build_problem(horizon, cf.Reach(["worn"], at_most=0.6)),
        "infeasible": build_problem(cf.Discounted(0.9), cost, cf.Expected("reward", at_least=100)),
        "cvar": build_problem(horizon, cf.CVaR("cost", 0.5, at_most=3.2)),
        "chance": build_problem(cf.Total(), cf.Chance("cost", exceeds=2, at_most=0.1), model=dice),
        "risk unbounded": build_problem(cf.Total(), cf.Chance("cost", exceeds=3, at_most=0.8)),
        "grid": build_problem(cf.Discounted(0.5), cf.Chance("wear", exceeds=1.5, at_most=0.2)),
        "risk conflict": build_problem(horizon, cf.AlmostSure("cost", at_most=0.5)),
        "spectral": cf.Problem(shop, horizon, minimize=cf.Spectral("cost", {0: 0.5, 0.5: 1.5})),
    }


def build_solutions():
    problem_by_name = build_problems()
    solved = {
        name: cf.solve(p, rtol=0.1 if name == "grid" else None)
        for name, p in problem_by_name.items()
    }
    with warnings.catch_warnings(action="ignore", category=cf.StoppedWarning):
        solved["stopped"] = cf.solve(problem_by_name["cvar"], time_limit=0)
    return solved


def build_frontiers():
    limits = [cf.Expected("cost", at_most=3), cf.Expected("wear", at_most=2)]
    problem = cf.Problem(build_workshop(), cf.Discounted(0.5), maximize="reward", subject_to=limits)
    return {
        "curve": cf.frontier(problem, 1),
        "no curve": cf.frontier(build_problems()["infeasible"], 0),
        "surface": cf.frontier(problem, (0, 1), grid=3),
    }


def build_other_objects():
    shop = build_workshop()
    deterministic, randomized = (
        cf.Policy(shop, [0, 1, 1, 0, 0]),
        cf.Policy(shop, [0.3, 0.1, 0.7, 0.9, 0]),
    )
    phased = cf.TwoPhasePolicy(shop, deterministic.probabilities, [0.1, 1, 0], randomized)
    inner = cf.MixedPolicy([0.1, 0.9], [phased, deterministic])
    coupled_problem = cf.Coupled(
        {"north": shop, ("south", 2): shop},
        [cf.FiniteHorizon(2, final={"reward": [k, 0, 0]}) for k in (1, 2)],
        counts=[3, 0.5],
        maximize="reward",
        subject_to=[cf.Expected("cost", at_most=5)],
    )
    sets = ["worn", {"worn"}, ("new", "worn"), np.array([False, True, True])]
    reaches = [cf.Reach(states, at_least=0) for states in sets]
    return {
        "nested": cf.MixedPolicy([1 / 3, 2 / 3], [inner, randomized]),
        "fleet": coupled_problem,
        "reaches": cf.Problem(shop, cf.Total(), minimize=cf.Reach("scrap"), subject_to=reaches),
        "collection": [deterministic, (randomized, shop), {}],
    }


def build_tail_risk_objects():
    limit, dice = cf.CVaR("cost", 0.5, at_most=2.5), build_problems()["chance"].model
    short = cf.Problem(build_workshop(), cf.FiniteHorizon(3), maximize="reward", subject_to=[limit])
    return {
        "learnt": cf.primal_dual.srcpo(short, 5).last.policy,
        "total": cf.solve(cf.Problem(dice, cf.Total(), maximize="reward", subject_to=[limit])),
    }


def build_coupled_solutions():
    shop, limit = build_workshop(), cf.Expected("cost", at_most=5)
    loop, dice = build_problems()["unbounded"].model, build_problems()["chance"].model

    def solve_coupled(criterion, *limits, models=(shop, dice, shop)):
        named = dict(zip("abc", models, strict=False))
        counts = [3, 0.5, 0][: len(named)]
        coupled_problem = cf.Coupled(
            named, criterion, counts=counts, maximize="reward", subject_to=limits
        )
        return cf.solve(coupled_problem)

    return {
        "timed": cf.solve(build_other_objects()["fleet"]),
        "discounted": solve_coupled(cf.Discounted(0.9), cf.Expected("cost", at_most=8)),
        "average": solve_coupled(cf.Average(), limit),
        "capped loop": solve_coupled(cf.Total(), limit, models=(loop, dice)),
        "banned": solve_coupled(cf.Total(), cf.Expected("cost", at_most=0), models=(loop, loop)),
        "unbounded": solve_coupled(cf.Total(), models=(loop, dice)),
        "infeasible": solve_coupled(
            cf.Discounted(0.9), limit, cf.Expected("reward", at_least=1000)
        ),
    }


def build_terminal_final_objects():
    """Objects whose `final` is nonzero in a terminal state, which format version 1 ignored."""
    shop, dice = build_workshop(), build_problems()["chance"].model
    horizon = cf.FiniteHorizon(3, 0.5, {"reward": [4, 1, 100], "cost": [0, 2, 0.5]})
    limit, infeasible_limit = cf.Expected("cost", at_most=1.5), cf.Expected("reward", at_least=1000)

    def build_problem(*limits, model=shop):
        return cf.Problem(model, horizon, maximize="reward", subject_to=limits)

    def build_coupled(*limits):
        criteria = [horizon, cf.FiniteHorizon(3, 0.5, {"reward": [1, -50]})]
        models = {"shop": shop, "dice": dice}
        return cf.Coupled(models, criteria, counts=[2, 1], maximize="reward", subject_to=limits)

    other_terminal = Tiny([(1, {0: 0.5, 2: 0.5}, 1, 0), (2, 2, 0, 0)], initial=1).model()
    coupled = build_coupled(cf.Expected("cost", at_most=4))
    return {
        "problem": build_problem(limit),
        "shared criterion": build_problem(model=other_terminal),
        "solution": cf.solve(build_problem(limit)),
        "reach": cf.solve(build_problem(cf.Reach(["worn"], at_most=0.6))),
        "cvar": cf.solve(build_problem(cf.CVaR("cost", 0.5, at_most=2.5))),
        "infeasible": cf.solve(build_problem(limit, infeasible_limit)),
        "curve": cf.frontier(build_problem(limit), 0),
        "surface": cf.frontier(
            build_problem(limit, cf.Expected("wear", at_most=2)), (0, 1), grid=3
        ),
        "coupled": coupled,
        "coupled solution": cf.solve(coupled),
        "coupled conflict": cf.solve(build_coupled(infeasible_limit)),
    }


def build_time_varying_objects():
    """Objects with `per_step` transitions, and a measure with its own discount."""
    outer, inner = [[1, 0], [0.5, 0.5], [0, 1]], [[0.75, 0.25], [0, 1], [0.5, 0.5]]
    model = cf.Model.from_pairs(
        cf.per_step([outer, inner, outer]),
        state=[0, 0, 1],
        action=[0, 1, 0],
        signals={"reward": [1, 3, 2], "cost": cf.on_entry([0, 1])},
        initial=0,
    )
    limit = cf.Expected("cost", at_most=1, discount=1)
    problem = cf.Problem(model, cf.FiniteHorizon(3, 0.5), maximize="reward", subject_to=[limit])
    return {"solution": cf.solve(problem)}


def build_factored_objects():
    """Models from factors, with a forbidden pair, and from a search with shared rows."""
    weather = np.array([[0], [1]] * 2)
    signals = {
        "reward": cf.per_state([0, 1, 2, 3]) + cf.on_entry([1, 0, 0, 2]),
        "cost": cf.per_action([0, 1]) + np.arange(8).reshape(4, 2) / 8,
        "toll": cf.per_step([cf.per_action([1, 2]), cf.per_action([3, 4])]),
    }
    model = cf.Model.from_factors(
        [2, [[0.75, 0.25], [0.5, 0.5]]],
        post_decision=[[0, 1], weather],
        signals=signals,
        initial=(0, 1),
        allowed=np.arange(8).reshape(4, 2) != 6,
    )
    limit = cf.Expected("cost", at_most=2)
    problem = cf.Problem(model, cf.Discounted(0.5), maximize="reward", subject_to=[limit])
    shared = cf.Model.explore(
        0,
        [0, 1],
        lambda stock, order: [(0.5, stock + order, 1), (0.5, 0, 2 * (stock + order))],
        terminal=lambda stock: stock == 2,
        post_decision=lambda stock, order: stock + order,
    )
    return {"solution": cf.solve(problem), "shared": shared}


def build_deterministic_objects():
    model = FAST_OR_SLOW.model()
    limits = {"optimal": {"at_most": 1.5}, "infeasible": {"equal_to": 1.2}}
    return {
        name: cf.solve(
            cf.Problem(
                model,
                cf.Discounted(0.5),
                maximize="reward",
                subject_to=[cf.Expected("cost", **limit)],
            ),
            deterministic=True,
        )
        for name, limit in limits.items()
    }


def build_ratio_objects():
    """Objects with ratios, durations and rates."""
    arrays = {"state": [0, 0, 1], "action": [0, 1, 0], "initial": 0}
    signals = {"reward": [1, 3, 0], "cost": cf.on_entry([0, 1]), "time": [1, 2, 4]}
    rates = cf.Model.from_rates([[0, 1], [0, 4], [2, 0]], signals=signals, **arrays)
    jumps = cf.Model.from_pairs(rates.transitions, signals=signals, **arrays)
    ratio = cf.Ratio("reward", cf.Expected("cost"))

    def solve_within(model, criterion, budget):
        limit = cf.Ratio("cost", "time", at_most=budget)
        return cf.solve(cf.Problem(model, criterion, maximize=ratio, subject_to=[limit]))

    return {
        "rates": solve_within(rates, cf.Average(), 0.35),
        "durations": solve_within(jumps, cf.Average("time"), 0.18),
        "infeasible": solve_within(rates, cf.Discounted(0.5), 0.1),
    }


def build_risk_frontier_objects():
    pairs = {"state": [0, 0], "action": [0, 1], "signals": {"cost": [1, 2], "reward": [1, 5]}}
    model = cf.Model.from_pairs([[1], [1]], **pairs, initial=0)
    limit = cf.AlmostSure("cost", at_most=3)
    problem = cf.Problem(model, cf.FiniteHorizon(2), maximize="reward", subject_to=[limit])
    return {"curve": cf.frontier(problem)}


def build_envelope_objects():
    """A stationary and a timed interval policy with their certificates, and a conflict."""
    pairs = {
        "state": [0, 0],
        "action": [0, 1],
        "signals": {"cost": [0.3, 2**0.5], "reward": [1, 5]},
    }
    model = cf.Model.from_pairs([[1], [1]], **pairs, initial=0)
    cases = {
        "stationary": (cf.Discounted(0.6), cf.CVaR("cost", 0.5, at_most=2)),
        "timed": (cf.FiniteHorizon(3), cf.Chance("cost", exceeds=2.5, at_most=0.25)),
        "conflict": (cf.Discounted(0.6), cf.Chance("cost", exceeds=0.5, at_most=0.25)),
    }
    return {
        name: cf.solve(cf.Problem(model, criterion, maximize="reward", subject_to=[limit]))
        for name, (criterion, limit) in cases.items()
    }


def build_reduction_objects():
    """Envelope certificates with a dropped constraint, with fewer tails, and with chords."""
    signals = {"cost": [0.3, 2**0.5, 0.1, 1.9], "reward": [1, 5, 0, 4]}
    pairs = {"state": [0, 0, 1, 1], "action": [0, 1, 0, 1], "signals": signals}
    model = cf.Model.from_pairs(np.full((4, 2), 0.5), **pairs, initial=0)
    cases = {
        "dropped": [cf.CVaR("cost", 0.9, at_most=4), cf.CVaR("cost", 0.5, at_most=2)],
        "smooth": [cf.Spectral("cost", lambda u: 2 * u, at_most=2)],
        "chords": [cf.Spectral("cost", [0.5, 1, 1.5], at_most=2)],
    }
    problem = cf.Problem(model, cf.Discounted(0.6), maximize="reward")
    return {
        name: cf.solve(replace(problem, subject_to=limits), rtol=0.03)
        for name, limits in cases.items()
    }


def build_signal_flag_objects():
    """Solutions with a flag for a signal, alone and beside a real-valued sum."""
    signals = {"cost": [0.3, 2**0.5, 0.1, 1.9], "reward": [1, 5, 0, 4], "fault": [0, 0, 0, np.pi]}
    pairs = {"state": [0, 0, 1, 1], "action": [0, 1, 0, 1], "signals": signals}
    model = cf.Model.from_pairs(np.full((4, 2), 0.5), **pairs, initial=0)
    chance = cf.Chance("fault", exceeds=0, at_most=0.2)
    cases = {"alone": [chance], "with cvar": [chance, cf.CVaR("cost", 0.5, at_most=3.3)]}
    problem = cf.Problem(model, cf.FiniteHorizon(4, 0.93), maximize="reward")
    return {
        name: cf.solve(replace(problem, subject_to=limits), rtol=0.03)
        for name, limits in cases.items()
    }


GROUPS = {
    "models": build_models,
    "solutions": build_solutions,
    "frontiers": build_frontiers,
    "others": build_other_objects,
    "tails": build_tail_risk_objects,
}


def snapshot_object(obj):
    """An object's state without its caches, as plain values that compare bit for bit."""
    if isinstance(obj, np.ndarray):
        return obj.dtype.name, obj.shape, obj.tobytes()
    if isinstance(obj, PackedLabels):
        return "packed", snapshot_object(list(obj))
    if isinstance(obj, Mapping):
        return "mapping", snapshot_object(list(obj.items()))
    if isinstance(obj, list | tuple):
        return type(obj).__name__, getattr(obj, "_fields", ()), [snapshot_object(x) for x in obj]
    if isinstance(obj, set | frozenset):
        return type(obj), sorted(map(repr, obj))
    if isinstance(obj, cf.Policy | cf.TimedPolicy):
        rows = obj._rows.toarray() if sp.issparse(obj._rows) else obj._rows
        return type(obj), snapshot_object([obj.model, rows])
    if is_dataclass(obj):
        unsaved = "_occupancy", "_solve", "_is_policy_least", "_warm_start", "_thread_count"
        field_names = [field.name for field in fields(obj) if field.name not in unsaved]
        return type(obj), {name: snapshot_object(getattr(obj, name)) for name in field_names}
    if isinstance(obj, BasePolicy | cf.Coupled):
        return type(obj), {name: snapshot_object(part) for name, part in vars(obj).items()}
    if isinstance(obj, str | float):  # outside labels, NumPy scalars load as Python scalars
        return str.__repr__(obj) if isinstance(obj, str) else (float, obj.hex())
    return type(obj), repr(obj)


class EditableFile:
    """A file parsed and serialized by the specification alone, with valid checksums."""

    def __init__(self, data):
        _, self.version, _, length = struct.unpack_from("<8sIIQ", data)
        header, base = json.loads(data[24 : 24 + length]), -(-(24 + length) // 64) * 64
        self.objects, self.arrays, self.entry_overrides = header["objects"], [], {}
        for entry in header["arrays"]:
            dtype, shape = entry["type"].replace("text", "U"), entry["shape"]
            flat = np.frombuffer(data, dtype, int(np.prod(shape)), base + entry["offset"])
            self.arrays.append(flat.reshape(shape).copy())

    def get_last_record(self, kind):
        return [record for record in self.objects if record["kind"] == kind][-1]

    def __bytes__(self):
        entries, body = [], b""
        for number, array in enumerate(self.arrays):
            body += bytes(-len(body) % 64)
            name = f"text{array.itemsize // 4}" if array.dtype.kind == "U" else array.dtype.name
            entry = {"type": name, "shape": array.shape, "offset": len(body)}
            entries.append(
                entry
                | {"crc32": zlib.crc32(array.tobytes())}
                | self.entry_overrides.get(number, {})
            )
            body += array.tobytes()
        return (
            encode_header(json.dumps({"objects": self.objects, "arrays": entries}), self.version)
            + body
        )


def encode_header(text, version=1):
    header = text.encode()
    header += b" " * (-(24 + len(header)) % 64)
    preamble = struct.pack("<8sIIQ", b"\x89CMDP\r\n\x1a", version, zlib.crc32(header), len(header))
    return preamble + header


def collect_public_values(obj):
    """An object's public values by dotted name, each a string or a flat list of numbers."""
    if isinstance(obj, Mapping | list | tuple):
        parts = dict(obj) if isinstance(obj, Mapping) else dict(enumerate(obj))
        if not isinstance(obj, Mapping) and all(isinstance(x, str) for x in obj):
            return {"": " ".join(obj)}
    else:
        names = next(
            (names for kind, names in PUBLIC_ATTRIBUTES.items() if isinstance(obj, kind)), None
        )
        if names is None:
            text = obj is None or isinstance(obj, str) or np.asarray(obj).dtype.kind == "U"
            return {"": str(obj) if text else np.ravel(obj).astype(float).tolist()}
        parts = {name: getattr(obj, name) for name in names.split() if hasattr(obj, name)}
        parts |= _compute_derived_values(obj)
    return {
        f"{name}.{key}".rstrip("."): value
        for name, part in parts.items()
        for key, value in collect_public_values(part).items()
    }


def _compute_derived_values(obj):
    if isinstance(obj, cf.Model):
        first = np.zeros(obj.n_pairs)
        usable = np.flatnonzero(obj.allowed)
        first[usable[np.unique(obj.state[usable], return_index=True)[1]]] = 1
        steps = obj._transition_steps
        criterion = cf.Discounted(0.5) if steps is None else cf.FiniteHorizon(steps)
        problem = cf.Problem(obj, criterion, maximize="reward")
        values = cf.evaluate(problem, cf.Policy(obj, first)).state_values
        return {
            "labels": ascii(_describe_label((obj.state_labels, obj.action_labels))),
            "v": values,
        }
    if isinstance(obj, cf.CoupledSolution) and not np.isnan(obj.value):
        return {"policy": obj.policies, "shares": obj.shares, "problem": obj.problem}
    if isinstance(obj, cf.Solution) and not np.isnan(obj.value):
        return {"policy": obj.policy, "occupancy": obj.occupancy, "problem": obj.problem}
    if isinstance(obj, cf.Solution):
        return {"problem": obj.problem}
    return {"states": repr(obj.states)} if isinstance(obj, cf.Reach) else {}


def _describe_label(label):
    if isinstance(label, tuple):
        return [type(label).__name__, *map(_describe_label, label)]
    return sorted(map(repr, label)) if isinstance(label, frozenset) else label


PUBLIC_ATTRIBUTES = {
    cf.Model: "state action allowed initial terminal signals sets exit_rates",
    cf.Problem: "criterion maximize minimize subject_to",
    cf.Coupled: "counts criterion maximize minimize subject_to",
    cf.Discounted
    | cf.Total
    | cf.Average
    | cf.FiniteHorizon: "discount must_end steps final duration",
    cf.Ratio: "name lower upper",
    cf.Expected | cf.Reach | cf.CVaR | cf.Chance | cf.AlmostSure | cf.Spectral: (
        "signal lower upper step level exceeds below"
    ),
    BasePolicy: "probabilities weights components switch then sets inner steps signals",
    cf.Solution: (
        "status termination_reason value bound rtol achieved multipliers brackets certificate "
        "conflict"
    ),
    cf.Certificate: "weights values gains exclusions entry loop parts",
    cf.Conflict: "weights violation constraints policy",
    cf.Frontier: (
        "status constraint limit budgets values prices end_prices outer_budgets outer_values gap "
        "tolerance conflict"
    ),
    cf.FrontierGrid: "status constraints limits budgets values bounds multipliers",
}


def write_reference_files(directory):
    """Write the reference files of a new format version, with the public values before saving."""
    directory.mkdir(parents=True)
    for name, build in (
        GROUPS
        | {"fleets": build_coupled_solutions, "terminal_finals": build_terminal_final_objects}
        | {"time_varying": build_time_varying_objects, "ratios": build_ratio_objects}
        | {"deterministic": build_deterministic_objects}
        | {"factored": build_factored_objects}
        | {"envelopes": build_envelope_objects, "reductions": build_reduction_objects}
        | {"risk_frontier": build_risk_frontier_objects, "signal_flags": build_signal_flag_objects}
    ).items():
        objects = build()
        cf.save(objects, directory / f"{name}.cmdp")
        lines = [
            f"{json.dumps(key)}: {json.dumps(collect_public_values(obj))}"
            for key, obj in objects.items()
        ]
        (directory / f"{name}.json").write_text(
            "{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8"
        )
