"""The schema of saved files: each kind of object, its fields, and their source attributes.

The quoted names and the keywords are the file format, which docs/saved-format.md specifies: they
never change. When a class changes, update its `Sourced` fields and its builder.
"""

import numpy as np

from cmdpfast._api.frontiers.curve import Frontier
from cmdpfast._api.frontiers.risk_curve import RiskFrontier
from cmdpfast._api.frontiers.surface import FrontierGrid
from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._backends.factored.dynamics import FactoredDynamics
from cmdpfast._backends.factored.kronecker import Factor
from cmdpfast._backends.factored.row_function import RowFunction
from cmdpfast._backends.time_varying import TimeVaryingDynamics
from cmdpfast._certification.certificate import BranchTree, Certificate
from cmdpfast._certification.ratio_certificate import RatioCertificate
from cmdpfast._core.status import Status, TerminationReason
from cmdpfast._coupled.certifier import CoupledCertificate, CoupledPolicy
from cmdpfast._coupled.problem import Coupled
from cmdpfast._coupled.solution import CoupledConflict, CoupledSolution
from cmdpfast._io.storage import builders, envelopes, factored, models, records
from cmdpfast._io.storage.container import INTEGER_TYPES, UNSIGNED_TYPES
from cmdpfast._io.storage.intervals import Intervals, list_interval_lengths, list_interval_values
from cmdpfast._io.storage.labels import get_named_tuple_spec
from cmdpfast._io.storage.records import ArrayRef, Kind, ListOf, Nullable, ObjectRef, Sourced
from cmdpfast._model.factored.labels import ProductLabels
from cmdpfast._model.factored.signals import FactoredSignal
from cmdpfast._model.inputs.names import Names, PackedLabels
from cmdpfast._model.model import Model
from cmdpfast._model.signals import RowSignal
from cmdpfast._policies import policy
from cmdpfast._policies.interval_policy import IntervalPolicy, LevelGrid
from cmdpfast._policies.running_cost import LevelledPolicy, LevelTablePolicy, TabledPolicy
from cmdpfast._problem.constraints import Expected, Ratio, Reach
from cmdpfast._problem.criteria import Average, Discounted, FiniteHorizon, Total
from cmdpfast._problem.discretisation import Clock, CostDiscretizer
from cmdpfast._problem.problem import Problem
from cmdpfast._problem.risk_measures import AlmostSure, Chance, CVaR, Spectral, Spectrum
from cmdpfast._results.conflict import Conflict
from cmdpfast._results.solution import Solution
from cmdpfast._risk.certificate import (
    Cover,
    EnvelopeCertificate,
    EnvelopeCover,
    Grid,
    RiskCertificate,
)

ROOT_OBJECT = ObjectRef("model", "problem", "policy", "solution", "frontier", "fleet", "collection")

NUMBER, COUNT, TEXT, LABELS = records.NUMBER, records.COUNT, records.TEXT, records.LABELS
FLOATS, MASK = ArrayRef(["float64"]), ArrayRef(["bool"])
MATRIX, VECTOR_OR_MATRIX = ArrayRef(["float64"], [2]), ArrayRef(["float64"], [1, 2])
INDICES, OFFSETS = ArrayRef(["int32"]), ArrayRef(["int32", "int64"])
MODEL, PROBLEM, POLICY = ObjectRef("model"), ObjectRef("problem"), ObjectRef("policy")
CRITERION, MEASURE, CERTIFICATE = ObjectRef("criterion"), ObjectRef("measure"), ObjectRef("proof")
DISCRETIZERS = Sourced(ListOf(ObjectRef("meter")), "_meters")
STATUS = records.build_enum_codec(*Status)
LIMIT_NAMES = "at_most", "at_least", "equal_to"
LIMIT = records.build_enum_codec(*LIMIT_NAMES)
INDEX_AXIS = records.build_enum_codec("state", "action", "row")
TRANSITIONS = ObjectRef("transitions", "time-varying transitions", "factored transitions")

Fields = dict[str, records.Codec]
OBJECTIVE, MEASURES = Nullable(MEASURE, (str,)), ListOf(MEASURE)
LIMIT_FIELDS: Fields = dict.fromkeys(LIMIT_NAMES, Nullable(NUMBER))
SUM_FIELDS: Fields = {"discount": Nullable(NUMBER), **LIMIT_FIELDS}
PROBLEM_FIELDS: Fields = {"maximize": OBJECTIVE, "minimize": OBJECTIVE, "subject_to": MEASURES}
RESULT_FIELDS: Fields = {"problem": PROBLEM, "status": STATUS, "rounds": COUNT, "work": COUNT}
SOLUTION_FIELDS: Fields = {
    "termination_reason": Nullable(records.build_enum_codec(*TerminationReason)),
    **dict.fromkeys(["value", "bound", "rtol"], NUMBER),
    **dict.fromkeys(["achieved", "multipliers"], FLOATS),
}
FRONTIER_FIELDS: Fields = {
    **RESULT_FIELDS,
    "constraint": COUNT,
    "limit": LIMIT,
    **dict.fromkeys(["budgets", "values", "prices", "end_prices"], FLOATS),
    **dict.fromkeys(["outer_budgets", "outer_values"], FLOATS),
    **dict.fromkeys(["gap", "tolerance"], NUMBER),
    "conflict": Nullable(ObjectRef("conflict")),
}
CERTIFICATE_FIELDS: Fields = {
    "weights": FLOATS,
    "values": Nullable(FLOATS),
    "gains": Nullable(FLOATS),
    "exclusions": ListOf(CERTIFICATE),
    "entry": Nullable(POLICY),
    "loop": Nullable(FLOATS),
}
TREE = records.Omittable(ObjectRef("branch tree"))
INTERVALS = ObjectRef("intervals")
TABLED_FIELDS: dict[str, records.Field] = {
    "model": MODEL,
    "meters": DISCRETIZERS,
    "windows": Sourced(ArrayRef(["int64"], [3]), "_windows"),
    "tail": Sourced(Nullable(POLICY), "_tail"),
}
LEVELLED_FIELDS: dict[str, records.Field] = {
    "model": MODEL,
    "meters": DISCRETIZERS,
    "window": Sourced(ArrayRef(["int64"], [2]), "_window"),
}
BLOCK_SIZES = Sourced(ListOf(COUNT), lambda blockwise: map(len, blockwise.members))
ITEMS = Sourced(ListOf(ROOT_OBJECT), iter)

# fmt: off
KINDS = (
    # Name, family, class, and the builder if it is not the class's constructor.
    Kind("transitions", "transitions", Dynamics, models.build_transitions,
        state_starts=Sourced(INDICES, "state_ptr"), row_starts=Sourced(OFFSETS, "row_ptr"),
        next_states=Sourced(INDICES, "successors"), probabilities=FLOATS),
    Kind("time-varying transitions", "time-varying transitions", TimeVaryingDynamics,
        models.build_time_varying_transitions,
        steps=Sourced(ListOf(ObjectRef("transitions")), "stages")),
    Kind("signal", "signal", RowSignal, models.build_signal,
        by_row=Sourced(VECTOR_OR_MATRIX, "expected"),
        by_outcome=Sourced(Nullable(VECTOR_OR_MATRIX), "outcomes"),
        outcome_spans=Nullable(ArrayRef(["int64"], [2]))),
    Kind("integer labels", "integer labels", PackedLabels, models.build_integer_labels,
        values=Sourced(ArrayRef(["int64"], [1, 2]), "array"),
        named_tuple=Sourced(Nullable(ListOf(TEXT)), lambda x: get_named_tuple_spec(x.kind))),
    Kind("product labels", "integer labels", ProductLabels, factored.build_product_labels,
        shape=ListOf(COUNT)),
    Kind("factor", "factor", Factor, factored.build_factor,
        column_count=COUNT, row_starts=Sourced(ArrayRef(["int64"]), "row_ptr"),
        columns=INDICES, probabilities=FLOATS),
    Kind("factored transitions", "factored transitions", FactoredDynamics,
        factored.build_transitions,
        state_starts=Sourced(INDICES, "state_ptr"), factors=ListOf(ObjectRef("factor")),
        index_axes=Sourced(ListOf(INDEX_AXIS), lambda x: [index.axis for index in x.indices]),
        indices=Sourced(ListOf(INDICES), lambda x: [index.values for index in x.indices]),
        action_count=COUNT, row_actions=Nullable(INDICES)),
    Kind("factored values", "factored values", RowFunction, factored.build_values,
        transitions=Sourced(ObjectRef("factored transitions"), "dynamics"),
        by_state=FLOATS, by_action=FLOATS, by_row=Nullable(FLOATS),
        on_entry=Sourced(Nullable(FLOATS), "by_next_state")),
    Kind("factored signal", "signal", FactoredSignal, factored.build_signal,
        steps=ListOf(ObjectRef("factored values")),
        is_per_step=Sourced(records.BOOLEAN, lambda signal: signal.step_count is not None),
        by_entry=Nullable(FLOATS)),
    Kind("names", "names", Names, models.build_names,
        states=COUNT, state_labels=Sourced(Nullable(LABELS), models.get_unpacked_labels),
        integer_state_labels=Sourced(
            Nullable(ObjectRef("integer labels")), models.get_packed_labels),
        action_labels=Nullable(LABELS), terminal_copies=Sourced(ListOf(COUNT), "twins")),
    Kind("model", "model", Model, models.build_model,
        transitions=Sourced(TRANSITIONS, "_dynamics"),
        names=Sourced(ObjectRef("names"), models.get_names),
        initial=FLOATS, terminal=MASK,
        signals=Sourced(records.DictOf(ObjectRef("signal")), "_signals"),
        sets=records.DictOf(MASK),
        pair_states=Sourced(Nullable(ArrayRef(INTEGER_TYPES)), lambda m: m._given and m.state),
        pair_actions=Sourced(
            Nullable(ArrayRef((*INTEGER_TYPES, "text"))), lambda m: m._given and m.action),
        pair_of_row=Sourced(Nullable(ArrayRef(["int64"])), "_pair_of_row"),
        sample_counts=Nullable(FLOATS), exit_rates=Sourced(Nullable(FLOATS), "_exit_rates")),

    Kind("discounted", "criterion", Discounted, discount=NUMBER),
    Kind("total", "criterion", Total, must_end=records.BOOLEAN),
    Kind("average", "criterion", Average, duration=Nullable(TEXT)),
    Kind("finite horizon", "criterion", FiniteHorizon,
        steps=COUNT, discount=NUMBER, final=Nullable(records.DictOf(FLOATS))),

    Kind("expected", "measure", Expected, signal=TEXT, step=Nullable(COUNT), **SUM_FIELDS),
    Kind("reach", "measure", Reach, Reach(())._replace_fields,
        states=records.StateSet(), **LIMIT_FIELDS),
    Kind("ratio", "measure", Ratio, numerator=OBJECTIVE, denominator=OBJECTIVE, **LIMIT_FIELDS),
    Kind("cvar", "measure", CVaR, signal=TEXT, level=NUMBER, **SUM_FIELDS),
    Kind("chance", "measure", Chance,
        signal=TEXT, exceeds=Nullable(NUMBER), below=Nullable(NUMBER), **SUM_FIELDS),
    Kind("almost sure", "measure", AlmostSure, signal=TEXT, **SUM_FIELDS),
    Kind("spectral", "measure", Spectral,
        signal=TEXT, spectrum=ObjectRef("spectrum"), **SUM_FIELDS),
    Kind("spectrum", "spectrum", Spectrum, builders.build_spectrum,
        tail_masses=Sourced(FLOATS, "edges"),
        first_heights=Sourced(FLOATS, "first"), last_heights=Sourced(FLOATS, "last")),

    Kind("problem", "problem", Problem, model=MODEL, criterion=CRITERION, **PROBLEM_FIELDS),
    Kind("fleet", "fleet", Coupled, builders.build_coupled_problem,
        models=ListOf(MODEL), names=Nullable(LABELS),
        criteria=Sourced(ListOf(CRITERION), "_criteria"), counts=FLOATS, **PROBLEM_FIELDS),

    Kind("stationary policy", "policy", policy.Policy, builders.build_stationary_policy,
        model=MODEL, rows=Sourced(OFFSETS, lambda p: builders.get_support(p)[0]),
        probabilities=Sourced(Nullable(FLOATS), builders.get_probabilities)),
    Kind("timed policy", "policy", policy.TimedPolicy, builders.build_timed_policy,
        model=MODEL,
        step_starts=Sourced(OFFSETS, "_rows.indptr"), rows=Sourced(OFFSETS, "_rows.indices"),
        probabilities=Sourced(Nullable(FLOATS), builders.get_probabilities)),
    Kind("mixed policy", "policy", policy.MixedPolicy, builders.build_mixed_policy,
        weights=FLOATS, components=ListOf(POLICY)),
    Kind("two-phase policy", "policy", policy.TwoPhasePolicy, builders.build_two_phase_policy,
        first=Sourced(POLICY, "_first"), switch=FLOATS, then=POLICY),
    Kind("flagged policy", "policy", policy.FlaggedPolicy, builders.build_flagged_policy,
        model=MODEL, sets=ListOf(MASK), inner=POLICY, signals=ListOf(TEXT)),
    Kind("meter", "meter", CostDiscretizer, builders.build_discretizer,
        signal=TEXT, unit=NUMBER, discount=NUMBER, exact=records.BOOLEAN),
    Kind("clock", "meter", Clock, lambda signal: Clock(signal, 1.0), signal=TEXT),
    Kind("intervals", "intervals", np.ndarray, Intervals,
        lengths=Sourced(ArrayRef(UNSIGNED_TYPES), list_interval_lengths),
        values=Sourced(ArrayRef((*UNSIGNED_TYPES[:3], "float64")), list_interval_values)),
    Kind("tabled policy", "policy", TabledPolicy, builders.build_tabled_policy,
        **TABLED_FIELDS, tables=Sourced(ListOf(INTERVALS), "_tables")),
    Kind("interval policy", "policy", IntervalPolicy, envelopes.build_interval_policy,
        model=MODEL, signal=Sourced(TEXT, "running_sum.signal"),
        sign=Sourced(NUMBER, "running_sum.sign"), discount=Sourced(NUMBER, "running_sum.discount"),
        interval_starts=Sourced(OFFSETS, "table.ptr"),
        upper_ends=Sourced(FLOATS, "table.upper_ends"), actions=Sourced(INDICES, "table.actions"),
        repeats=records.BOOLEAN, start_level=NUMBER, grid=ObjectRef("level grid"),
        thresholds=MATRIX),
    Kind("level grid", "level grid", LevelGrid, envelopes.build_level_grid,
        unit=NUMBER, steps=COUNT, min_start=NUMBER, max_start=NUMBER, max_halvings=COUNT),
    Kind("level table policy", "policy", LevelTablePolicy, builders.build_level_table_policy,
        **LEVELLED_FIELDS, table=Sourced(INTERVALS, "_table.T")),
    Kind("levelled policy", "policy", LevelledPolicy, builders.build_levelled_policy,
        **LEVELLED_FIELDS, moves=Sourced(ListOf(INTERVALS), "_moves.mT")),

    Kind("certificate", "proof", Certificate, **CERTIFICATE_FIELDS, tree=TREE),
    Kind("branch tree", "branch tree", BranchTree,
        branch_rows=ArrayRef(["int64"]), leaves=ListOf(CERTIFICATE)),
    Kind("ratio certificate", "ratio proof", RatioCertificate, **CERTIFICATE_FIELDS, tree=TREE,
        level=NUMBER, linear_weights=FLOATS, linear_exclusions=ListOf(CERTIFICATE)),
    Kind("risk certificate", "risk proof", RiskCertificate,
        weights=FLOATS, grid=Nullable(ObjectRef("risk grid")), covers=ListOf(ObjectRef("cover"))),
    Kind("envelope certificate", "risk proof", EnvelopeCertificate,
        weights=FLOATS, envelopes=ListOf(ObjectRef("envelope")), is_kept=Nullable(MASK),
        tail_masses=Nullable(FLOATS)),
    Kind("envelope", "envelope", EnvelopeCover,
        box=MATRIX, certificate=CERTIFICATE, unit=NUMBER, steps=COUNT,
        uses_chords=records.BOOLEAN),
    Kind("risk grid", "risk grid", Grid, builders.build_grid,
        units=records.DictOf(NUMBER), exact_signals=Sourced(ListOf(TEXT), "lattices"),
        steps=COUNT, spectrum_steps=Sourced(COUNT, "pieces"), reach=ListOf(NUMBER)),
    Kind("cover", "cover", Cover, box=ArrayRef(["int64"], [2]), certificate=CERTIFICATE,
        resolution=NUMBER),
    Kind("conflict", "conflict", Conflict, builders.build_conflict,
        problem=Sourced(Nullable(PROBLEM), "_problem"),
        weights=VECTOR_OR_MATRIX, violation=NUMBER, constraints=MEASURES, policy=Nullable(POLICY)),

    Kind("solution", "solution", Solution, builders.build_solution,
        **RESULT_FIELDS, **SOLUTION_FIELDS,
        brackets=Sourced(Nullable(MATRIX), "_brackets"),
        policy=Sourced(Nullable(POLICY), "_policy"),
        certificate=ObjectRef("proof", "ratio proof", "risk proof"),
        conflict=Nullable(ObjectRef("conflict"))),
    Kind("frontier", "frontier", Frontier, builders.build_frontier, **FRONTIER_FIELDS),
    Kind("risk frontier", "frontier", RiskFrontier, builders.build_risk_frontier,
        **FRONTIER_FIELDS, is_concave=records.BOOLEAN, resolution=NUMBER),
    Kind("frontier grid", "frontier", FrontierGrid, builders.build_frontier_grid,
        **RESULT_FIELDS,
        constraints=ListOf(COUNT, 2), limits=ListOf(LIMIT, 2), budgets=ListOf(FLOATS, 2),
        values=MATRIX, bounds=MATRIX, multipliers=ArrayRef(["float64"], [3])),

    Kind("fleet policy", "fleet policy", CoupledPolicy, builders.build_coupled_policy,
        sizes=BLOCK_SIZES, parts=ListOf(POLICY)),
    Kind("fleet certificate", "fleet proof", CoupledCertificate, builders.build_coupled_certificate,
        **CERTIFICATE_FIELDS, sizes=BLOCK_SIZES, parts=ListOf(CERTIFICATE)),
    Kind("fleet conflict", "fleet conflict", CoupledConflict,
        weights=FLOATS, violation=NUMBER, constraints=MEASURES,
        policy=Nullable(ObjectRef("collection")), achieved=FLOATS),
    Kind("fleet solution", "solution", CoupledSolution, builders.build_coupled_solution,
        **RESULT_FIELDS | {"problem": ObjectRef("fleet")},
        **SOLUTION_FIELDS,
        policy=Sourced(Nullable(ObjectRef("fleet policy")), "_policy"),
        certificate=ObjectRef("fleet proof"),
        conflict=Nullable(ObjectRef("fleet conflict"))),

    Kind("list", "collection", list, lambda items: [*items], items=ITEMS),
    Kind("tuple", "collection", tuple, lambda items: items, items=ITEMS),
    Kind("dict", "collection", dict, builders.build_mapping,
        keys=Sourced(LABELS, dict.keys), values=Sourced(ListOf(ROOT_OBJECT), dict.values)),
)

VERSION4_LEVEL_GRID = Kind("level grid", "level grid", LevelGrid, envelopes.build_version4_grid,
    unit=NUMBER, steps=COUNT, min_start=NUMBER, max_start=NUMBER, is_graded=records.BOOLEAN)

DENSE_POLICY_KINDS = (  # before version 4
    Kind("tabled policy", "policy", TabledPolicy, builders.build_dense_tabled_policy,
        **TABLED_FIELDS, tables=ListOf(ArrayRef(UNSIGNED_TYPES[:3], [2]))),
    Kind("levelled policy", "policy", LevelledPolicy, builders.build_dense_levelled_policy,
        **LEVELLED_FIELDS, moves=ArrayRef(["float64"], [3])),
)
# fmt: on
