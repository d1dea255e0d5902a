"""Programs that PRISM accepts keep PRISM's meaning, where Storm's differs."""

import gzip
from fractions import Fraction

import numpy as np
import pytest

import cmdpfast as cf
from checker_files import snapshot_model, write_files

pytest.importorskip("stormpy")

DOOR = """module door
  open : bool init false;
  [push] !open -> 0.25:(open'=true) + 0.75:true;
endmodule
"""
COST = 'rewards "cost" [push] true : price; endrewards\n'


def read_program(directory, text, name="door.prism", **options):
    return cf.read_prism(write_files(directory, {name: text}), **options)


def solve_value(model, criterion, **objective):
    solution = cf.solve(cf.Problem(model, criterion, **objective))
    assert solution.status == "optimal"
    return solution.value


@pytest.mark.parametrize("model_type", ["mdp", "dtmc"])
def test_deadlock_keeps_state_reward(tmp_path, model_type):
    module = "module m s:[0..1]; [a] s=0 -> (s'=1); endmodule"
    model = read_program(tmp_path, f'{model_type}\n{module}\nrewards "r" true:1; endrewards')
    assert solve_value(model, cf.FiniteHorizon(10), maximize="r") == pytest.approx(10)
    assert model.sets["deadlock"].tolist() == [False, True]


@pytest.mark.parametrize("model_type", ["mdp", "dtmc"])
def test_each_deadlock_has_its_state_reward_and_no_action_reward(tmp_path, model_type):
    text = f"""{model_type}
        const int N;
        formula height = 10 * x + y;
        module a x:[0..N]; [up] x<N & y!=2 -> 0.5:(x'=x+1) + 0.5:true; endmodule
        module b y:[0..N]; [] y<N & x!=1 -> (y'=y+1); [up] true -> true; endmodule
        rewards "height" true : height; x=1 : 0.5; endrewards
        rewards "only_stuck" x=1 & y=2 : 7; endrewards
        rewards "moves" [] true : 1; [up] true : 1; endrewards
    """
    model = read_program(tmp_path, text, constants={"N": 4}, valuations=True)
    x, y = np.array([[dict(label)[name] for label in model.state_labels] for name in "xy"])
    is_deadlock = ~((x < 4) & (y != 2) | (y < 4) & (x != 1))
    assert model.sets["deadlock"].tolist() == is_deadlock.tolist()
    assert snapshot_model(model)["signals"] == {
        "height": (10 * x + y + 0.5 * (x == 1))[model.state].tolist(),
        "only_stuck": (7 * (x == 1) * (y == 2))[model.state].tolist(),
        "moves": (1 - is_deadlock)[model.state].tolist(),
    }


def test_reward_that_is_nonzero_only_in_a_deadlock(tmp_path):
    model = read_program(tmp_path, f"mdp {DOOR} rewards open : 3; endrewards")
    assert model.signals["reward"].tolist() == [0, 3]
    terminated = read_program(tmp_path, f"mdp {DOOR} rewards open : 3; endrewards", terminal=[1])
    assert terminated.signals["reward"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ([""], ["reward"]),
        (["", ""], ["reward1", "reward2"]),
        (['"time"', ""], ["time", "reward"]),
        (["", '"time"', '// "old"\n'], ["reward1", "time", "reward3"]),
        (['"reward"', ""], ["reward", "reward2"]),
        (["", "", '"reward1"'], ["reward1_", "reward2", "reward1"]),
        (['"default"', ""], ["default", "reward"]),
    ],
)
def test_every_reward_structure_is_kept(tmp_path, headers, expected):
    rewards = (f"rewards {h} [push] true:{n}; endrewards\n" for n, h in enumerate(headers, 1))
    model = read_program(tmp_path, f"mdp // rewards\n{DOOR}{''.join(rewards)}")
    signals = [(name, values[0]) for name, values in model.signals.items()]
    assert signals == [(name, n) for n, name in enumerate(expected, 1)]


def test_empty_reward_structure_is_zero(tmp_path):
    model = read_program(tmp_path, f'{DOOR}rewards "a" // none yet\nendrewards rewards endrewards')
    assert snapshot_model(model)["signals"] == {"a": [0, 0], "reward": [0, 0]}


@pytest.mark.parametrize(
    ("header", "footer", "expected"),
    [
        ("", "", [4, 0]),
        ("// a dtmc; ctmc too\nconst int mdp_size = 1;", 'label "ok" = s=0;', [4, 0]),
        ("nondeterministic", "", [4, 0]),
        ("const int N = 1; mdp", "", [4, 0]),
        ("dtmc", "", [2]),
        ("probabilistic", "", [2]),
        ("const int N = 1;\ndtmc", "", [2]),
        ("", "dtmc", [2]),
    ],
)
def test_model_type_is_optional_and_valid_at_any_position(tmp_path, header, footer, expected):
    """A DTMC averages the two commands, of which one has reward 4."""
    module = "module m s:[0..1]; [a] s=0 -> true; [b] s=0 -> true; endmodule"
    text = f"{header}\n{module}\nrewards [a] true:4; endrewards\n{footer}"
    assert read_program(tmp_path, text).signals["reward"].tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no module"),
        ("mdp const int N = 1; // module", "no module"),
        (f"stochastic {DOOR}", "a continuous-time model"),
        (f"const int N = 1; ctmc {DOOR}", "a continuous-time model"),
        (f"smg player p door endplayer {DOOR}", "a game"),
        (f"observables open endobservables {DOOR}", "a POMDP"),
        ("module m x : clock; [] true -> (x'=0); endmodule", "a timed automaton"),
        (f"// one\n\n{DOOR}rewards\n true; endrewards", "Parsing error at 8:"),
    ],
)
def test_unsupported_program_is_rejected(tmp_path, text, message):
    with pytest.raises(cf.FormatError, match=rf"door\.prism: .*{message}"):
        read_program(tmp_path, text)


@pytest.mark.parametrize("declared", ["double", "int", ""])
@pytest.mark.parametrize("price", [2, 2.0, np.int32(2), np.float32(2), Fraction(2)], ids=repr)
def test_constant_is_converted_to_its_declared_type(tmp_path, declared, price):
    text = f"mdp\nconst {declared} price;\n{DOOR}{COST}"
    model = read_program(tmp_path, text, constants={"price": price})
    assert solve_value(model, cf.Total(), minimize="cost") == pytest.approx(8)


@pytest.mark.parametrize(
    ("declared", "price", "message"),
    [("int", 2.5, "price"), ("double", True, "price"), ("int", np.inf, "translate inf")],
)
def test_constant_of_another_type_is_rejected(tmp_path, declared, price, message):
    with pytest.raises(cf.FormatError, match=message):
        read_program(tmp_path, f"const {declared} price;{DOOR}{COST}", constants={"price": price})


@pytest.mark.parametrize("name", ["door.nm", "door.mdp", "door", "door.prism.txt", "door.nm.gz"])
def test_program_is_read_under_any_suffix(tmp_path, name):
    data = f"// café\r\nconst double price = 2;\r\n{DOOR}{COST}".encode("cp1252")
    model = read_program(tmp_path, gzip.compress(data) if name.endswith(".gz") else data, name)
    assert solve_value(model, cf.Total(), minimize="cost") == pytest.approx(8)


def test_normalize_divides_each_row_by_its_sum(tmp_path):
    text = f"const price = 2; {DOOR.replace('0.25', '1').replace('0.75', '3')}{COST}"
    with pytest.raises(cf.FormatError, match="normalize=True"):
        read_program(tmp_path, text)
    model = read_program(tmp_path, text, normalize=True)
    assert solve_value(model, cf.Total(), minimize="cost") == pytest.approx(8)
