"""One small model in every model checker's format, and helpers to compare and to edit files.

A rover goes from the dock (state 1) to a site, by the road or over the ridge, where it may crash.
"""

import io
import json
import tarfile

import numpy as np

import cmdpfast as cf

DRN = """\
// A rover
@type: MDP
@value_type: double
@parameters

@reward_models
fuel science
@nr_states
4
@nr_choices
5
@model
state 0 [0, 0] crashed stopped
\taction wait [0, 0]
\t\t0 : 1
state 1 [1, 0] init
//[x=1]
\taction road [3, 0]
\t\t2 : 1
\taction ridge [0.5, 0]
\t\t0 : 0.25
\t\t2 : 0.75
state 2 [0, 8]
\taction drill [0, 0]
\t\t3 : 1
state 3 [0, 0] stopped
\taction wait [0, 0]
\t\t3 : 1
"""

PRISM = {
    "rover.tra": "4 5 6\n0 0 0 1 wait\n1 0 2 1 road\n1 1 0 0.25 ridge\n1 1 2 0.75 ridge\n"
    "2 0 3 1 drill\n3 0 3 1 wait\n",
    "rover.lab": '0="init" 1="crashed" 2="stopped"\n0: 1 2\n1: 0\n3: 2\n',
    "rover.sta": "(x,ok)\n0:(-1,false)\n1:(0,true)\n2:(1,true)\n3:(2,true)\n",
    "rover1.srew": '# Reward structure "fuel"\n# State rewards\n4 1\n1 1\n',
    "rover1.trew": '# Reward structure "fuel"\n# Transition rewards\n4 5 3\n'
    "1 0 2 3\n1 1 0 0.5\n1 1 2 0.5\n",
    "rover2.srew": '# Reward structure "science"\n# State rewards\n4 1\n2 8\n',
    "rover2.trew": '# Reward structure "science"\n# Transition rewards\n4 5 0\n',
}

ROW_FORM = "4 5 6\n0 1:0 wait\n1 1:2 road\n1 0.25:0 0.75:2 ridge\n2 1:3 drill\n3 1:3 wait\n"

STORM = {
    "rover.tra": PRISM["rover.tra"].replace("4 5 6", "mdp"),
    "rover.lab": "#DECLARATION\ninit crashed stopped\n#END\n0 crashed stopped\n1 init\n3 stopped\n",
    "rover.fuel.state.rew": "1 1\n",
    "rover.fuel.trans.rew": "1 0 2 3\n1 1 0 0.5\n1 1 2 0.5\n",
    "rover.science.state.rew": "2 8\n",
}

TITLES = {
    "rover.tra": "# Transitions (MDP)\n",
    "rover.lab": "# Labels\n",
    "rover.sta": "# States\n",
}
PEXP = "\n".join(TITLES.get(name, "") + content for name, content in PRISM.items())

ROVER = cf.Model.from_pairs(
    [[1, 0, 0, 0], [0, 0, 1, 0], [0.25, 0, 0.75, 0], [0, 0, 0, 1], [0, 0, 0, 1]],
    state=[0, 1, 1, 2, 3],
    action=["wait", "road", "ridge", "drill", "wait"],
    signals={"fuel": [0, 4, 1.5, 0, 0], "science": [0, 0, 0, 8, 0]},
    sets={"init": [1], "crashed": [0], "stopped": [0, 3]},
    initial=1,
)


def get_action_ids(model):
    return [model._names.get_action_id(action) for action in model.action]


def snapshot_model(model):
    """All model data that a file specifies, as plain values that compare with ==."""
    return {
        "transitions": model._dynamics.matrix.toarray().tolist(),
        "state": model.state.tolist(),
        "action": get_action_ids(model),
        "signals": {name: values.tolist() for name, values in model.signals.items()},
        "sets": {name: np.flatnonzero(mask).tolist() for name, mask in model.sets.items()},
        "initial": model.initial.tolist(),
        "terminal": model.terminal.tolist(),
    }


def write_files(directory, files):
    """Write files by name, and return the path of the first."""
    for name, data in files.items():
        (directory / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return directory / next(iter(files))


def build_tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members.items():
            raw = json.dumps(data).encode() if isinstance(data, dict) else bytes(data)
            member = tarfile.TarInfo(name)
            member.size = len(raw)
            archive.addfile(member, io.BytesIO(raw))
    return buffer.getvalue()


def pack_values(*values, dtype="<u8"):
    return np.array(values, dtype).tobytes()


def build_umb_members():
    """The rover, written out by the format's specification."""

    def build_annotation(kind, *levels, **fields):
        return {"applies-to": list(levels), "type": {"type": kind}, **fields}

    system = {"time": "discrete", "#players": 1, "#states": 4, "#initial-states": 1, "#choices": 5}
    system |= {"#choice-actions": 4, "#branches": 6, "#branch-actions": 0, "#observations": 0}
    variables = [
        {"name": "x", "type": {"type": "int", "size": 9}, "offset": 1},
        {"padding": 6},
        {"name": "ok", "type": {"type": "bool"}},
    ]
    index = {
        "format-version": 1,
        "format-revision": 0,
        "transition-system": system | {"branch-probability-type": {"type": "double"}},
        "annotations": {
            "rewards": {
                "f": build_annotation("double", "states", "choices", alias="fuel"),
                "science": build_annotation("rational", "states"),
            },
            "aps": {
                "crashed": build_annotation("bool", "states"),
                "stopped": build_annotation("bool", "states"),
            },
        },
        "valuations": {"states": {"unique": True, "classes": [{"variables": variables}]}},
    }
    return {
        "index.json": index,
        "state-to-choices.bin": pack_values(0, 1, 3, 4, 5),
        "state-is-initial.bin": pack_values(0b0010),
        "choice-to-branches.bin": pack_values(0, 1, 2, 4, 5, 6),
        "branch-to-target.bin": pack_values(0, 2, 0, 2, 3, 3),
        "branch-to-probability.bin": pack_values(1, 1, 0.25, 0.75, 1, 1, dtype="<f8"),
        "actions/choices/values.bin": pack_values(3, 2, 1, 0, 3, dtype="<u4"),
        "actions/choices/string-mapping.bin": pack_values(0, 5, 10, 14, 18),
        "actions/choices/strings.bin": b"drillridgeroadwait",
        "annotations/rewards/f/states/values.bin": pack_values(0, 1, 0, 0, dtype="<f8"),
        "annotations/rewards/f/choices/values.bin": pack_values(0, 3, 0.5, 0, 0, dtype="<f8"),
        "annotations/rewards/science/states/values.bin": pack_values(0, 1, 0, 1, 16, 2, 0, 1),
        "annotations/aps/crashed/states/values.bin": pack_values(0b0001),
        "annotations/aps/stopped/states/values.bin": pack_values(0b1001),
        "valuations/states/valuations.bin": pack_values(0x1FE, 0x81FF, 0x8000, 0x8001, dtype="<u2"),
    }


VALUATIONS = tuple((("x", x), ("ok", x >= 0)) for x in (-1, 0, 1, 2))
