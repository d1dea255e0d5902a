"""Models and an independent checker, from the directory that CMDPFAST_SHARED names."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest

from bench.cases import Case
from bench.settings import scale_size

SHARED = os.environ.get("CMDPFAST_SHARED")
DIRECTORY = Path(SHARED or "") / "yardstick"
requires_shared_data = pytest.mark.skipif(not SHARED, reason="CMDPFAST_SHARED is not set")

INDEX = {}
if SHARED:
    sys.path.insert(0, str(DIRECTORY))  # first, since tests/ also has a `textbook` module
    INDEX = json.loads((DIRECTORY / "models" / "index.json").read_text())


def list_model_names(min_states=0):
    return [
        name for name, entry in INDEX.items() if min_states <= entry["states"] <= scale_size(10**6)
    ]


def load_model(name):
    """A real model and its recorded optimum."""
    arrays = importlib.import_module("case").load(DIRECTORY / "models" / f"{name}.npz")
    return Case(**vars(arrays)), INDEX[name]["optimum"]


def list_textbook_names(table):
    """The models of `table`, which is "BY_STATE_COUNT" or "BY_CONSTRAINT_COUNT"."""
    return list(getattr(importlib.import_module("textbook"), table)) if SHARED else []


def build_textbook_case(name, states):
    textbook = importlib.import_module("textbook")
    return Case(**vars((textbook.BY_STATE_COUNT | textbook.BY_CONSTRAINT_COUNT)[name](states)))


def build_machine_model(states):
    return importlib.import_module("risk_problems").build_machine(states)


def find_violations(case, solution, optimum):
    return importlib.import_module("check").faults(case, solution, optimum)
