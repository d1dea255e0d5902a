"""What each process of test_ranks.py runs: it reads its own states from a directory, and solves."""

import json
import sys
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
import scipy.sparse as sp

import cmdpfast as cf
from bench.memory import get_resident_bytes
from bench.settings import RTOL
from cmdpfast import distributed


def save_case(case, directory):
    matrix = case.transitions
    arrays = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}
    arrays |= {name: getattr(case, name) for name in ("state_ptr", "state", "action", "initial")}
    for name, array in (arrays | {"reward": case.reward, "cost": case.costs[0]}).items():
        np.save(directory / name, array)
    (directory / "case.json").write_text(json.dumps([case.states, case.discount, case.budgets[0]]))


def read_local_pairs(directory, states, state_count):
    def read_slice(name, start, stop):
        return np.load(directory / f"{name}.npy", mmap_mode="r")[start:stop].copy()

    first, last = read_slice("state_ptr", states.start, states.stop + 1)[[0, -1]]
    indptr = read_slice("indptr", first, last + 1)
    data, indices = (read_slice(name, indptr[0], indptr[-1]) for name in ("data", "indices"))
    return {
        "transitions": sp.csr_array(
            (data, indices, indptr - indptr[0]), (last - first, state_count)
        ),
        "state": read_slice("state", first, last),
        "action": read_slice("action", first, last),
        "signals": {name: read_slice(name, first, last) for name in ("reward", "cost")},
        "initial": read_slice("initial", states.start, states.stop),
        "copy": False,
    }


def main(directory, is_split):
    state_count, discount, budget = json.loads((directory / "case.json").read_text())
    if is_split:
        api, states = distributed, distributed.own_states(state_count)
        model_type, problem_type = distributed.Block, distributed.SplitProblem
    else:
        api, states, model_type, problem_type = cf, range(state_count), cf.Model, cf.Problem
    model = model_type.from_pairs(**read_local_pairs(directory, states, state_count))
    limits = [cf.Expected("cost", at_most=budget)]
    problem = problem_type(model, cf.Discounted(discount), maximize="reward", subject_to=limits)
    started, cpu_started = perf_counter(), process_time()
    solution = api.solve(problem, rtol=RTOL, threads=1, progress=False)
    figures = {"seconds": perf_counter() - started, "processor": process_time() - cpu_started}
    figures |= {name: getattr(solution, name) for name in ("value", "rounds", "work")}
    figures |= {"peak": get_resident_bytes("VmHWM")} | (vars(solution.traffic) if is_split else {})
    assert solution.status == "optimal"
    assert api.verify(solution, threads=1)
    (directory / f"{'split' if is_split else 'whole'}-{states.start}.json").write_text(
        json.dumps(figures)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] == "split")
