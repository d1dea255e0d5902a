"""Round trips with Storm: each side's files give the other side's values."""

import numpy as np
import pytest
import scipy.sparse as sp

import cmdpfast as cf
from checker_files import STORM, get_action_ids, snapshot_model, write_files

stormpy = pytest.importorskip("stormpy")

PROGRAM = """
mdp
const int N;
module courier
  x : [-1..N] init 0;
  tired : bool init false;
  [walk] x>=0 & x<N -> 2/3:(x'=x+1) + 1/3:(tired'=false);
  [run]  x>=0 & x<N & !tired -> 0.7:(x'=min(x+2,N)) + 0.2:(tired'=true) + 0.1:(x'=-1);
  [run]  x>=0 & x<N & tired -> 0.8:(x'=x+1) + 0.2:(x'=-1);
  [run]  x=1 -> 0.5:(x'=N) + 0.5:(x'=-1);
  []     x>=0 & x<N & tired -> (tired'=false);
endmodule
label "fallen" = x=-1;
label "over" = x=-1 | x=N;
rewards "time" x>=0 & x<N : 1; [walk] true : 1/7; endrewards
rewards "sweat" [run] true : 2.5; endrewards
"""
CONSTANTS = {"N": 7}


def compute_storm_value(model, query):
    """The value of `query` at each initial state."""
    environment = stormpy.environments.sound()
    environment.modelchecker().multi().precision = stormpy.Rational(1e-7)
    formula = stormpy.parse_properties(query)[0]
    result = stormpy.model_checking(model, formula, environment=environment)
    return np.array([float(result.get_value(state)) for state in model.initial_states])


def solve_value(model, criterion, **objective):
    solution = cf.solve(cf.Problem(model, criterion, **objective), rtol=1e-9)
    assert solution.status == "optimal"
    return solution.value


def build_storm_model(path, value_type=float):
    program, _ = stormpy.instantiate_constants(stormpy.parse_prism_program(path), CONSTANTS)
    return stormpy.build_model[value_type](program, options=stormpy.BuilderOptions(build_full=True))


def build_drn_reader(value_type):
    def read_model(path):
        stormpy.io.export_to_drn(build_storm_model(path, value_type), path.with_suffix(".drn"))
        return cf.read_drn(path.with_suffix(".drn"))

    return read_model


def build_umb_reader(compression):
    def read_model(path):
        options = stormpy.io.UmbExportOptions()
        options.compression = getattr(stormpy.io.CompressionMode, compression)
        stormpy.io.export_to_umb(build_storm_model(path), path.with_suffix(".umb"), options=options)
        return cf.read_umb(path.with_suffix(".umb"))

    return read_model


READERS = {
    "DRN": build_drn_reader(float),
    "exact DRN": build_drn_reader(stormpy.Rational),
    "UMB": build_umb_reader("NO_COMPRESSION"),
    "UMB, gzip": build_umb_reader("GZIP"),
    "UMB, xz": build_umb_reader("XZ"),
    "program": lambda path: cf.read_prism(path, constants=CONSTANTS),
}


@pytest.fixture
def program(tmp_path):
    return write_files(tmp_path, {"courier.nm": PROGRAM})


@pytest.mark.parametrize("route", READERS)
def test_storms_models_give_storms_values(program, route):
    model, storm_model = READERS[route](program), build_storm_model(program)
    fallen = model.sets["fallen"]
    budgets = [cf.Reach(fallen, at_most=0.2), cf.Expected("sweat", at_most=4)]
    values = {
        'Pmax=? [F "fallen"]': solve_value(model, cf.Total(), maximize=cf.Reach(fallen)),
        'R{"time"}min=? [F "over"]': solve_value(model, cf.Total(), minimize="time"),
        'R{"sweat"}max=? [C<=5]': solve_value(model, cf.FiniteHorizon(5), maximize="sweat"),
        'R{"time"}max=? [Cdiscount=0.9]': solve_value(model, cf.Discounted(0.9), maximize="time"),
        'multi(R{"time"}min=? [C], P<=0.2 [F "fallen"], R{"sweat"}<=4 [C])': solve_value(
            model, cf.Total(), minimize="time", subject_to=budgets
        ),
    }
    for query, number in values.items():
        assert compute_storm_value(storm_model, query) == pytest.approx([number], rel=2e-6), query
    assert {"walk", "run", "run#2"} <= set(get_action_ids(model))


def test_a_program_saved_on_windows_and_constants_from_numpy(tmp_path):
    path = tmp_path / "walk.nm"
    moves = "[] x<N -> p:(x'=x+1) + 1-p:true;"
    text = f"mdp\nconst int N;\nconst double p;\nmodule m\nx:[0..N];\n{moves}\nendmodule\n"
    path.write_text(text + "rewards x<N:1; endrewards", "utf-8-sig", newline="\r\n")
    model = cf.read_prism(path, constants={"N": np.int64(3), "p": np.float64(0.25)})
    assert cf.solve(cf.Problem(model, cf.Total(), minimize="reward")).value == pytest.approx(12)


def test_valuations_are_the_programs_variables(program):
    model = cf.read_prism(program, constants=CONSTANTS, valuations=True)
    states = [dict(label) for label in model.state_labels]
    assert states[model.initial.argmax()] == {"x": 0, "tired": False}
    assert [state["x"] in (-1, 7) for state in states] == model.sets["over"].tolist()


def test_storms_explicit_files(tmp_path):
    files = STORM | {"rover.fuel.trans.rew": "1 0 2 3\n1 1 0 9\n1 1 2 0.5\n"}
    model = cf.read_prism(write_files(tmp_path, files))
    transitions, labels, by_state, by_outcome, _ = (tmp_path / name for name in files)
    storm_model = stormpy.build_model_from_explicit(
        transitions, labels, state_rewards=by_state, transition_rewards=by_outcome
    )
    expected = compute_storm_value(storm_model, 'Rmin=? [F "stopped"]')
    assert [solve_value(model, cf.Total(), minimize="fuel")] == pytest.approx(expected, rel=2e-6)


def build_random_model(seed, initial):
    """Successors come in any order and repeat, and each step may end the episode."""
    rng = np.random.default_rng(seed)
    states, pairs = 9, 24
    targets = np.column_stack([np.full(pairs, states - 1), rng.integers(states, size=(pairs, 4))])
    entries = (
        rng.dirichlet(np.ones(5), pairs).ravel(),
        (np.arange(pairs).repeat(5), targets.ravel()),
    )
    order = rng.permutation(pairs)
    return cf.Model.from_pairs(
        sp.coo_array(entries, shape=(pairs, states)),
        state=order // 3,
        action=np.array(["a", "b", "c"])[order % 3],
        signals={"gain": cf.per_outcome(rng.random(5 * pairs)), "cost": rng.random(pairs)},
        initial=initial,
        terminal=[states - 1],
        sets={"trap": [3]},
    )


@pytest.mark.parametrize(("seed", "compression"), [(0, None), (1, "gzip"), (2, "xz")])
def test_our_models_give_our_values_in_storm(tmp_path, seed, compression):
    model, path = build_random_model(seed, {0: 0.25, 5: 0.75}), tmp_path / "model.umb"
    cf.write_umb(model, path, compression=compression)
    stormpy.io.import_umb(path).validate_or_throw()
    storm_model = stormpy.build_model_from_umb(path)
    values = {
        'Pmin=? [F "trap"]': solve_value(model, cf.Total(), minimize=cf.Reach(model.sets["trap"])),
        'R{"gain"}max=? [F "terminal"]': solve_value(model, cf.Total(), maximize="gain"),
        'R{"cost"}min=? [Cdiscount=0.8]': solve_value(model, cf.Discounted(0.8), minimize="cost"),
    }
    for query, number in values.items():
        assert compute_storm_value(storm_model, query) @ [0.25, 0.75] == pytest.approx(
            number, rel=2e-6
        ), query

    cf.write_umb(model, path, compression=compression, single_start=True)
    budget = round(1.3 * solve_value(model, cf.Total(), minimize="cost"), 3)
    best = solve_value(
        model, cf.Total(), maximize="gain", subject_to=[cf.Expected("cost", at_most=budget)]
    )
    query = f'multi(R{{"gain"}}max=? [C], R{{"cost"}}<={budget} [C])'
    assert best < values['R{"gain"}max=? [F "terminal"]']
    assert compute_storm_value(stormpy.build_model_from_umb(path), query) == pytest.approx(
        [best], rel=2e-6
    )


def test_round_trip_through_storm_preserves_the_model(tmp_path, program):
    model, path = cf.read_prism(program, constants=CONSTANTS), tmp_path / "model.umb"
    cf.write_umb(model, path)
    stormpy.io.export_to_umb(stormpy.build_model_from_umb(path), path)
    assert snapshot_model(cf.read_umb(path)) == snapshot_model(model)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("const int N;", "const int N; const double p;", "undefined constants: p"),
        ("min(x+2,N)", "x+2", "outside its declared range"),
        ("0.8:", "0.7:", "action 'run' sum to 0.9"),
        ("mdp", "ctmc", "a continuous-time model"),
        ("endmodule", "", "Storm could not build the model: .*Parsing error"),
    ],
)
def test_a_bad_program(tmp_path, old, new, message):
    path = write_files(tmp_path, {"courier.nm": PROGRAM.replace(old, new)})
    with pytest.raises(cf.FormatError, match=rf"courier\.nm: .*{message}"):
        cf.read_prism(path, constants=CONSTANTS)
