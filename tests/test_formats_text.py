"""DRN and PRISM's explicit files: valid, in common encodings, and corrupt."""

import bz2
import gzip
import lzma

import numpy as np
import pytest

import child
import cmdpfast as cf
from checker_files import (
    DRN,
    PEXP,
    PRISM,
    ROVER,
    ROW_FORM,
    STORM,
    VALUATIONS,
    build_tar,
    get_action_ids,
    snapshot_model,
    write_files,
)
from cmdpfast._io.formats import text as text_module

FORMATS = {
    "drn": {"rover.drn": DRN},
    "prism": PRISM,
    "rows": PRISM | {"rover.tra": ROW_FORM},
    "storm": STORM,
    "pexp": {"rover.pexp": PEXP},
}

ENCODERS = {
    "clean": str.encode,
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "spaced": lambda text: text.replace(" ", " \t").replace("\n", " \n\n ").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "an archive of one": lambda text: gzip.compress(build_tar({"model": text.encode()})),
}


def read_model(directory, files, **options):
    path = write_files(directory, files)
    return (cf.read_drn if path.suffix == ".drn" else cf.read_prism)(path, **options)


def replace_in_file(files, name, old, new):
    assert old in files[name]
    return files | {name: files[name].replace(old, new, 1)}


def build_drn_files(*changes):
    files = FORMATS["drn"]
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        files = replace_in_file(files, "rover.drn", old, new)
    return files


@pytest.mark.parametrize("saved", ENCODERS)
@pytest.mark.parametrize("form", FORMATS)
def test_every_form_gives_the_same_model(tmp_path, form, saved):
    files = {name: ENCODERS[saved](text) for name, text in FORMATS[form].items()}
    assert snapshot_model(read_model(tmp_path, files)) == snapshot_model(ROVER)


def test_a_decimal_comma_is_not_a_second_reward(tmp_path):
    text = (
        "@type: MDP\n@reward_models\nr\n@nr_states\n1\n@model\nstate 0 [1,5] init\naction a\n0 : 1"
    )
    with pytest.raises(cf.FormatError, match=r"line 7: .* decimals need a point"):
        read_model(tmp_path, {"rover.drn": text})
    model = read_model(tmp_path, {"rover.drn": text.replace("1,5", "1, 5")})
    assert dict(model.signals) == {"r": 1, "reward": 5}


@pytest.mark.parametrize("block", [1, 7, 40])
@pytest.mark.parametrize("form", FORMATS)
def test_blocks_may_end_anywhere(tmp_path, monkeypatch, form, block):
    monkeypatch.setattr(text_module, "BLOCK_SIZE", block)
    assert snapshot_model(read_model(tmp_path, FORMATS[form])) == snapshot_model(ROVER)
    with pytest.raises(cf.FormatError, match="line 22:"):
        read_model(tmp_path, build_drn_files("0.75", "0.7.5"))


def test_labels_serve_as_terminal_states_and_for_reach(tmp_path):
    model = read_model(tmp_path, build_drn_files(), terminal="stopped")
    assert model.terminal.tolist() == [True, False, False, True]
    safe = cf.Reach(model.sets["crashed"], at_most=0.1)
    problem = cf.Problem(model, cf.Total(must_end=True), minimize="fuel", subject_to=[safe])
    assert cf.solve(problem).value == pytest.approx(0.6 * 4 + 0.4 * 1.5)
    assert read_model(
        tmp_path, build_drn_files(), terminal=["crashed", "init"]
    ).terminal.tolist() == [1, 1, 0, 0]
    assert read_model(tmp_path, build_drn_files(), terminal=[3]).terminal.tolist() == [0, 0, 0, 1]
    with pytest.raises(ValueError, match="no label 'goal'; its labels are 'crashed', 'init'"):
        read_model(tmp_path, build_drn_files(), terminal="goal")


def test_initial_state_must_be_unambiguous(tmp_path):
    two_initial_states = build_drn_files("[0, 8]", "[0, 8] init")
    with pytest.raises(cf.FormatError, match=r"2 states have the label 'init'.*initial="):
        read_model(tmp_path, two_initial_states)
    assert read_model(tmp_path, two_initial_states, initial="init").initial.tolist() == [
        0,
        0.5,
        0.5,
        0,
    ]
    assert read_model(tmp_path, two_initial_states, initial=2).initial.tolist() == [0, 0, 1, 0]
    with pytest.raises(cf.FormatError, match="no state has the label 'init'"):
        read_model(tmp_path, build_drn_files(" init", ""))
    with pytest.raises(cf.FormatError, match=r"export them as rover\.lab, or pass initial="):
        read_model(tmp_path, {"rover.tra": PRISM["rover.tra"]})


def test_numbers_are_read_to_the_last_bit(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(500) * 10.0 ** rng.integers(-300, 300, 500)
    lines = (f"action {i} [{value!r}]\n0 : 1\n" for i, value in enumerate(values.tolist()))
    text = "@type: MDP\n@nr_states\n1\n@model\nstate 0 init\n" + "".join(lines)
    model = read_model(tmp_path, {"wide.drn": text})
    assert np.array_equal(model.signals["reward"], values)
    assert (get_action_ids(model), model.action_labels) == (list(range(500)), None)


def test_fractions_placeholders_and_comments(tmp_path):
    files = build_drn_files(
        *("@reward_models", "@placeholders\n$crash : 1/4\n@reward_models"),
        *("0 : 0.25", "0:$crash // rocks"),
        *("0.75", "3" + "0" * 400 + "/4" + "0" * 400),
        *("[0.5, 0]", "[.5,0e0]"),
        *("[0, 8]", "[-0, 16/2]"),
    )
    assert snapshot_model(read_model(tmp_path, files)) == snapshot_model(ROVER)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("fuel  ", ["fuel", "reward"]),
        (" science ", ["reward", "science"]),
        ("fuel", ["fuel", "reward"]),
        ("", ["reward1", "reward2"]),
    ],
)
def test_rewards_with_no_name(tmp_path, line, names):
    model = read_model(tmp_path, build_drn_files("fuel science", line))
    assert snapshot_model(model)["signals"] == dict(
        zip(names, snapshot_model(ROVER)["signals"].values(), strict=True)
    )


def test_names_with_special_characters(tmp_path):
    files = build_drn_files(
        *("crashed stopped", '"(x = 0) & y" a//b état'),
        *("road", "go(1,2):é"),
        *("ridge", "a[1] b"),
        *("drill", "__NOLABEL__"),
    )
    model = read_model(tmp_path, files)
    assert set(model.sets) == {"(x = 0) & y", "a//b", "état", "init", "stopped"}
    assert get_action_ids(model) == ["wait", "go(1,2):é", "a[1] b", "0", "wait"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a a a | a", ["a", "a#2", "a#3", "a"]),
        ("a b | b a", ["a", "b", "b", "a"]),
        ("a a#2 a | b", ["a", "a#2", "a#2'", "b"]),
        ("__NOLABEL__ __NOLABEL__ | __NOLABEL__", [0, 1, 0]),
        ("7 -2 | 10", [7, -2, 10]),
    ],
)
def test_each_choice_gets_a_distinct_action(tmp_path, names, expected):
    text = "@type: MDP\n@nr_states\n2\n@model\n"
    for state, choices in enumerate(names.split("|")):
        text += f"state {state}\n" + "".join(f"action {n}\n0 : 1\n" for n in choices.split())
    assert get_action_ids(read_model(tmp_path, {"names.drn": text}, initial=0)) == expected


def test_per_outcome_rewards_are_preserved(tmp_path):
    model = read_model(
        tmp_path, replace_in_file(STORM, "rover.fuel.trans.rew", "1 1 0 0.5", "1 1 0 9")
    )
    assert model._signals["fuel"].outcomes.tolist() == [0, 4, 10, 1.5, 0, 0]
    assert read_model(tmp_path, STORM)._signals["fuel"].outcomes is None


def test_transitions_may_come_in_any_order(tmp_path):
    head, *lines = PRISM["rover.tra"].splitlines(keepends=True)
    files = PRISM | {"rover.tra": head + "".join(reversed(lines))}
    assert snapshot_model(read_model(tmp_path, files)) == snapshot_model(ROVER)


def test_a_deadlock_loops_and_keeps_its_state_reward(tmp_path):
    files = {
        "chain.tra": "4 2\n1 0 0.5 left\n1 2 0.5 right\n",
        "chain.lab": '0="init" 1="deadlock"\n1: 0\n',
        "chain.srew": "4 1\n2 3\n",
        "chain.trew": "4 1\n1 0 10\n",
    }
    model = read_model(tmp_path, files)
    assert model.sets["deadlock"].tolist() == [True, False, True, True]
    problem = cf.Problem(model, cf.Discounted(0.5), maximize="reward")
    assert cf.solve(problem).value == pytest.approx(0.5 * 10 + 0.5 * 3)


@pytest.mark.parametrize("form", ["prism", "pexp"])
def test_valuations_label_the_states(tmp_path, form):
    assert read_model(tmp_path, FORMATS[form], valuations=True).state_labels == VALUATIONS


def test_files_of_other_models_are_ignored(tmp_path):
    unrelated_files = {
        "rover3.tra": "",
        "rover3.srew": "",
        "rover.v2.tra": "",
        "rover.v2.a.srew": "",
    }
    assert snapshot_model(
        read_model(tmp_path, PRISM | unrelated_files | {"rover10.trew": ""})
    ) == snapshot_model(ROVER)


def test_suffixes_are_case_insensitive(tmp_path):
    files = {name[:5] + name[5:].upper(): text for name, text in PRISM.items()}
    assert snapshot_model(read_model(tmp_path, files)) == snapshot_model(ROVER)


def test_files_may_be_listed(tmp_path):
    path = write_files(tmp_path, PRISM | {"time.srew": "4 1\n1 7\n"})
    model = cf.read_prism(path, tmp_path / "time.srew")
    assert snapshot_model(model) == snapshot_model(ROVER) | {"signals": {"time": [0, 7, 7, 0, 0]}}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("MDP", "POMDP", "line 2: unsupported .*a POMDP"),
        ("MDP", "CTMC", "line 2: unsupported .*a continuous-time model"),
        ("double", "double-interval", "line 3: 'double-interval' values are not supported"),
        ("@parameters\n", "@parameters\np", "line 5: parametric models are not supported"),
        ("@type: MDP\n", "", "line 11: @type must come before @model"),
        ("@nr_choices\n5", "@nr_choices\n6", "line 28: .* after 5 choices, but @nr_choices is 6"),
        ("states\n4", "states\n2000000000", "after 4 states, but @nr_states is 2,000,000,000"),
        ("states\n4", "states\n" + "9" * 30, "line 9: expected the number of states"),
        ("0 : 0.25", "0 : [0.2, 0.3]", "line 21: .*intervals are not supported"),
        ("0.25", "0,25", "line 21: .*decimals need a point"),
        ("0.25", "nan", "line 21: expected a finite number, but found 'nan'"),
        ("0.25", "1/0", "line 21: expected a finite number"),
        ("0.25", "0.35", "state 1, action 'ridge' sum to 1.1"),
        ("0 : 0.25", "4 : 0.25", "line 21: expected a state below 4, but found 4"),
        ("0 : 0.25", "-1 : 0.25", "line 21: expected a state, but found '-1'"),
        ("state 2", "state 3", "line 23: expected state 2 next"),
        ("[3, 0]", "[3]", "line 18: expected 2 rewards"),
        ("[3, 0]", "[3, 0", "line 18: expected 2 rewards"),
        ("[3, 0]", "(3, 0)", r"line 18: expected 'action name \[rewards\]'"),
        ("road [3, 0]", "road[3,0]", r"line 18: expected 'action name \[rewards\]'"),
        ("[1, 0] init", "init [1, 0]", r"line 16: expected \[rewards\] and then labels"),
        ("\taction drill [0, 0]\n", "", "line 24: expected 'action'"),
        ("fuel science", "fuel fuel", "@reward_models: duplicate reward name"),
    ],
)
def test_a_bad_drn_file(tmp_path, old, new, message):
    with pytest.raises(cf.FormatError, match=rf"rover\.drn.*{message}"):
        read_model(tmp_path, build_drn_files(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("rover.tra", "4 5 6", "4 5 6 2", "line 1: .*POMDP"),
        (
            "rover.tra",
            "4 5 6",
            "# Transitions (CTMC)\n4 6",
            "line 1: unsupported .*a continuous-time",
        ),
        ("rover.tra", "4 5 6", "4 5 7", "line 7: 6 transitions .* line 1 declares 7"),
        ("rover.tra", "4 5 6", "4 4 6", "5 choices .* line 1 declares 4"),
        ("rover.tra", "4 5 6", "2000000000 5 6", "line 1: 2,000,000,000 states would exceed"),
        ("rover.tra", "0.25", "[0.2,0.3]", "line 4: .*intervals are not supported"),
        ("rover.tra", "0.25", "0,25", "line 4: .*decimals need a point"),
        ("rover.tra", "0.25 ridge", "0.25 road", "state 1, choice 1: .* different actions"),
        ("rover.tra", "2 0 3", "2 1 3", "state 2, choice 1: the state has no choice 0"),
        ("rover.lab", "3: 2", "3: 5", "line 4: label '5' is not declared"),
        ("rover.lab", "3: 2", "4: 2", "line 4: expected a state below 4"),
        ("rover.sta", "(2,true)", "(2)", "line 5: expected 2 integers or booleans"),
        ("rover1.srew", "4 1\n", "5 1\n", "line 3: expected the model's sizes '4'"),
        ("rover1.srew", "4 1\n", "4 2\n1 2\n", "state 1: duplicate reward entry"),
        ("rover1.trew", "1 0 2 3", "1 0 3 3", "choice 0, target 3: .* no such transition"),
        ("rover1.trew", "1 0 2 3", "1 2 3 3", "choice 2, target 3: .* no such transition"),
        ("rover1.trew", "1 0 2 3", "1 1 2 3", "target 2: duplicate reward entry"),
        ("rover2.srew", "science", "fuel", "duplicate section: state rewards of 'fuel'"),
    ],
)
def test_a_bad_prism_file(tmp_path, name, old, new, message):
    with pytest.raises(cf.FormatError, match=rf"{name}.*{message}"):
        read_model(tmp_path, replace_in_file(PRISM, name, old, new), valuations=True)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(cf.FormatError, match=r"line (1|18): .*save the file as UTF-8"):
        read_model(tmp_path, {"rover.drn": DRN.replace("road", "côte").encode(encoding)})


def test_comments_may_be_in_another_encoding(tmp_path):
    data = DRN.replace("A rover", "côte").encode("cp1252")
    assert snapshot_model(read_model(tmp_path, {"rover.drn": data})) == snapshot_model(ROVER)


@pytest.mark.parametrize("read", [cf.read_drn, cf.read_prism, cf.read_umb])
def test_unsupported_compression_names_the_supported_ones(tmp_path, read):
    path = write_files(tmp_path, {"rover.tra": bz2.compress(PRISM["rover.tra"].encode())})
    with pytest.raises(cf.FormatError, match="gzip or xz"):
        read(path)


@pytest.mark.parametrize(
    ("files", "name"),
    [(FORMATS["drn"], "rover.drn"), (PRISM, "rover1.trew"), (FORMATS["rows"], "rover.tra")],
)
def test_file_truncated_between_lines_is_rejected(tmp_path, files, name):
    lines = files[name].splitlines(keepends=True)
    for line_count in range(len(lines)):
        with pytest.raises(cf.FormatError, match=name):
            read_model(tmp_path, files | {name: "".join(lines[:line_count])})


def test_a_label_for_each_state_cannot_take_quadratic_memory(tmp_path):
    lines = (f"state {i} at{i}\naction 0\n0 : 1\n" for i in range(2000))
    files = {"many.drn": "@type: MDP\n@nr_states\n2000\n@model\n" + "".join(lines)}
    assert len(read_model(tmp_path, files, initial=0).sets) == 2000
    with pytest.raises(cf.FormatError, match="2,000 sets of 2,000 states would exceed"):
        read_model(tmp_path, files, initial=0, max_bytes=10**6)


def test_explicit_files_need_neither_numba_nor_storm(tmp_path):
    write_files(tmp_path, PRISM | FORMATS["drn"] | {"rover.nm": "mdp"})
    script = """
        import sys
        sys.modules["stormpy"] = sys.modules["numba"] = None
        cf.write_umb(cf.read_drn("rover.drn"), "rover.umb")
        cf.read_umb("rover.umb"), cf.read_prism("rover.tra")
        try:
            cf.read_prism("rover.nm")
        except ImportError as error:
            print(error)
    """
    assert "cmdpfast[storm]" in child.run_script(script, cwd=tmp_path).stdout


@pytest.mark.parametrize("form", FORMATS)
def test_normalize_divides_each_row_by_its_sum(tmp_path, form):
    files = {
        name: text.replace("0.25", "2").replace("0.75", "6") for name, text in FORMATS[form].items()
    }
    with pytest.raises(cf.FormatError, match="normalize=True"):
        read_model(tmp_path, files)
    assert snapshot_model(read_model(tmp_path, files, normalize=True)) == snapshot_model(ROVER)


@pytest.mark.parametrize(
    "models",
    [
        {"plant": ["1", "2"], "plant.big": ["1", "2"]},
        {"plant": ["1", "2"], "plant2": ["1", "2"]},
        {"plant": ["1", "2"], "plant1": ["1", "2", "3"]},
        {"plant": [""], "plant1": [""], "plant11": [""]},
        {"plant": [".cost", ".bigger"], "plant.big": ["", ".cost"], "plant.big.v2": ["1", "2"]},
        {"p.0": [""], "p.0.1": ["1", "2"], "p.0.15": ["1", "2"], "p.0.12": ["1", "2"]},
    ],
    ids=" ".join,
)
def test_each_model_in_a_directory_gets_its_own_rewards(tmp_path, models):
    for index, (stem, suffixes) in enumerate(models.items()):
        files = {f"{stem}{suffix}.srew": f"1 1\n0 {index + 1}\n" for suffix in suffixes}
        write_files(tmp_path, files | {f"{stem}.tra": "1 1 1\n0 0 0 1\n"})
    for index, (stem, suffixes) in enumerate(models.items()):
        names = [suffix[1:] if "." in suffix else f"reward{suffix}" for suffix in suffixes]
        signals = snapshot_model(cf.read_prism(tmp_path / f"{stem}.tra", initial=0))["signals"]
        assert signals == {name: [index + 1] for name in names}, stem


PARALLEL = "2 4\n1 1 1\n0 1 0.25 a\n0 0 0.125 c\n0 1 0.625 b\n"


@pytest.mark.parametrize(
    ("transitions", "rewards", "expected"),
    [
        (PARALLEL, "2 2\n0 1 4\n0 1 8\n", 0.25 * 4 + 0.625 * 8),
        (PARALLEL, "2 3\n0 1 4\n0 0 16\n0 1 0\n", 0.25 * 4 + 0.125 * 16),
        (PARALLEL, "2 2\n0 0 16\n0 1 0\n", 0.125 * 16),
        (PARALLEL.replace(" b", " a"), "2 1\n0 1 4\n", 0.875 * 4),
        ("2 2 3\n0 0 1 0.5\n0 0 1 0.5\n1 0 1 1\n", "2 2 1\n0 0 1 4\n", 4),
        ("2 2 3\n0 0 1 0.5\n0 0 1 0.5\n1 0 1 1\n", "2 2 2\n0 0 1 4\n0 0 1 4\n", 4),
    ],
)
def test_rewards_of_transitions_with_one_target(tmp_path, transitions, rewards, expected):
    model = read_model(tmp_path, {"c.tra": transitions, "c.trew": rewards}, initial=0)
    assert model.signals["reward"].tolist() == [expected, 0]


@pytest.mark.parametrize(
    ("transitions", "rewards", "message"),
    [
        ("2 3\n0 1 0.5 a\n0 1 0.5 b\n1 1 1\n", "2 1\n0 1 4\n", "ambiguous"),
        ("2 3\n0 1 0.5\n0 1 0.5 b\n1 1 1\n", "2 1\n0 4:1\n1\n", "ambiguous"),
        (PARALLEL, "2 1\n0 1 4\n", "ambiguous"),
        (PARALLEL.replace("0 0", "0 1"), "2 2\n0 1 4\n0 1 8\n", "ambiguous"),
        (PARALLEL, "2 3\n0 1 4\n0 1 8\n0 1 9\n", "duplicate reward entry"),
    ],
)
def test_chain_reward_that_matches_no_single_transition(tmp_path, transitions, rewards, message):
    with pytest.raises(cf.FormatError, match=rf"c\.trew, state 0, .*target 1: .*{message}"):
        read_model(tmp_path, {"c.tra": transitions, "c.trew": rewards}, initial=0)


@pytest.mark.parametrize("block", [1, 1000])
@pytest.mark.parametrize("transitions", ["prism", "rows"])
def test_row_form_rewards(tmp_path, monkeypatch, transitions, block):
    monkeypatch.setattr(text_module, "BLOCK_SIZE", block)
    files = FORMATS[transitions] | {
        "rover1.trew": '# Reward structure "fuel"\n4 5 3\n0\n1 3:2\n1 0.5:0 0.5:2\n2\n3\n',
        "rover2.trew": '# Reward structure "science"\n4 5 0\n0\n1\n1\n2\n3\n',
    }
    assert snapshot_model(read_model(tmp_path, files)) == snapshot_model(ROVER)
    first_choice_free = replace_in_file(files, "rover1.trew", "3\n0\n1 3:2", "2\n0\n1")
    assert read_model(tmp_path, first_choice_free).signals["fuel"].tolist() == [0, 1, 1.5, 0, 0]
    with pytest.raises(cf.FormatError, match="state 1: row form requires one line for each of 2"):
        read_model(tmp_path, replace_in_file(files, "rover1.trew", "3\n0\n1 3:2", "2\n0"))


@pytest.mark.parametrize(
    ("transitions", "rewards"),
    [
        ("2 2 3\n0 0.75:0 0.25:1 push\n1 1:1 wait\n", "2 2 2\n0 1:0 1:1\n1\n"),
        ("2 2\n0 0.75:0 0.25:1\n1\n", "2 1\n0 4:1\n1\n"),
    ],
    ids=["mdp", "dtmc"],
)
def test_row_form_rewards_give_the_expected_total(tmp_path, transitions, rewards):
    model = read_model(tmp_path, {"door.tra": transitions, "door.trew": rewards}, initial=0)
    assert cf.solve(cf.Problem(model, cf.Total(), minimize="reward")).value == pytest.approx(4)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"rover.txt": PRISM["rover.tra"]}, r"not a PRISM program.*suffix \.tra"),
        ({"rover.storm": DRN}, "not a PRISM program.*read_drn"),
        ({"rover.umb": build_tar({"index.json": {}})}, "binary file.*read_umb"),
        ({"rover.nm": "mdp".encode("utf-16")}, "UTF-16"),
    ],
)
def test_another_format_is_not_parsed_as_a_program(tmp_path, files, message):
    with pytest.raises(cf.FormatError, match=message):
        read_model(tmp_path, files)
