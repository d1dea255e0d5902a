"""The other solvers and the settings that are tried. Building their models is never timed.

Each receives the optimum, only so that its absolute tolerance can match our relative one.
"""

import json
import os
import pickle
import tempfile
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import highspy
import highspy_extras  # noqa: F401 (without it, HiGHS has no HiPO)
import numpy as np
import scipy.sparse as sp
import stormpy
from quantecon.markov import DiscreteDP
from scipy.optimize import linprog

from bench.comparison import PEER_RTOL, Setting
from bench.occupancy_lp import build_occupancy_lp
from bench.settings import CORES, PEER_PYTHON, RTOL
from bench.timing import Job, is_within_tolerance

MDPSOLVER_SERVER = Path(__file__).with_name("mdpsolver_server.py")


def build_quantecon_settings(case, optimum):
    transitions = sp.csr_matrix(case.transitions)
    model = DiscreteDP(case.reward, transitions, case.discount, case.state, case.action)
    model.solve("mpi", max_iter=1, k=1)  # compiles its kernels

    def build_setting(k):
        job = Job(
            lambda _: model.solve("mpi", epsilon=RTOL * abs(optimum), max_iter=10**9, k=k),
            read=lambda result: case.initial @ result.v,
        )
        return Setting("QuantEcon", f"k={k}", 1, [job])

    return [build_setting(k) for k in (20, 100, 5, 400)]


@contextmanager
def open_mdpsolver_settings(case, optimum):
    """Each setting runs under `PEER_PYTHON`, which reads the model from a temporary file."""
    if not Path(PEER_PYTHON).exists():
        raise FileNotFoundError(f"mdpsolver's interpreter {PEER_PYTHON} is missing; run make bench")

    def exec_server(options, pipe):
        descriptors = pipe.fileno(), file.fileno()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        arguments = MDPSOLVER_SERVER, *map(str, descriptors), json.dumps(options)
        os.execv(PEER_PYTHON, [PEER_PYTHON, "-I", *arguments])

    def build_setting(threads, algorithm, update="standard", k=100):
        options = {
            "algorithm": algorithm,
            "tolerance": RTOL * abs(optimum),
            "update": update,
            "parIterLim": k,
            "makeFinalCheck": False,
            "parallel": threads > 1,
        }
        name = f"{algorithm} {update}" + (f" k={k}" if algorithm == "mpi" else "")
        peer = "mdpsolver" + (f" ({threads} threads)" if threads > 1 else "")
        return Setting(peer, name, threads, [], partial(exec_server, options))

    # Only its standard update runs on several threads.
    shared = [("mpi",), ("mpi", "standard", 20)]
    serial, parallel = [*shared, ("mpi", "gs"), ("vi", "gs")], [*shared, ("vi",), ("pi",)]
    with tempfile.TemporaryFile() as file:
        pickle.dump((_build_mdpsolver_arguments(case), case.initial.tolist()), file, protocol=5)
        file.flush()
        yield [build_setting(1, *s) for s in serial] + [build_setting(CORES, *s) for s in parallel]


def _build_mdpsolver_arguments(case):
    matrix = case.transitions

    def split(items, offsets):
        return [items[start:stop] for start, stop in pairwise(offsets.tolist())]

    return {
        "discount": float(case.discount),
        "rewards": split(case.reward.tolist(), case.state_ptr),
        "tranMatProbs": split(split(matrix.data.tolist(), matrix.indptr), case.state_ptr),
        "tranMatColumns": split(split(matrix.indices.tolist(), matrix.indptr), case.state_ptr),
    }


def build_highs_settings(case, optimum):
    """Simplex and the interior-point method IPX, which are serial, then the threaded HiPO."""
    program = cache(partial(build_occupancy_lp, case))
    loose = {
        "ipm_optimality_tolerance": RTOL * abs(optimum) / (1 + abs(optimum)),
        "run_crossover": "choose",
    }
    strict = {"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9}

    def load_program(multichain, options):
        return _load_highs(program(multichain), options)

    def run(highs):
        highs.run()
        return highs

    def build_setting(solver, threads):
        jobs = [
            Job(
                run,
                partial(
                    load_program, multichain, {"solver": solver, "threads": threads, **tolerances}
                ),
                lambda highs: highs.getObjectiveValue(),
            )
            for multichain in ((False, True) if case.criterion == "average" else (False,))
            for tolerances in (loose, strict)
        ]
        return Setting("HiGHS", solver, threads, jobs)

    return [build_setting("simplex", 1), build_setting("ipx", 1), build_setting("hipo", CORES)]


def _load_highs(program, options):
    highs = highspy.Highs()
    for name, value in {"output_flag": False, "small_matrix_value": 1e-12, **options}.items():
        assert highs.setOptionValue(name, value) == highspy.HighsStatus.kOk, name
    matrix = sp.vstack([program.flow, program.costs], format="csc")
    rows, columns = matrix.shape
    status = highs.passModel(
        *(columns, rows, matrix.nnz),
        *(int(highspy.MatrixFormat.kColwise), int(highspy.ObjSense.kMaximize)),
        *(0.0, program.reward, np.zeros(columns), np.full(columns, np.inf)),
        np.concatenate([program.inflow, np.full(len(program.budgets), -np.inf)]),
        np.concatenate([program.inflow, program.budgets]),
        *(matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32), matrix.data),
        np.zeros(columns, np.int32),
    )
    assert status != highspy.HighsStatus.kError
    return highs


def build_storm_settings(case, optimum):
    # Storm takes no negative rewards, so such a signal is negated and its direction reversed.
    signals = np.vstack([case.reward, case.costs])
    signs = np.where(signals.max(axis=1) > 0, 1, -1)
    path = "[LRA]" if case.criterion == "average" else "[C]"
    terms = [f'R{{"s0"}}{"max" if signs[0] > 0 else "min"}=? {path}']
    for i, budget in enumerate(case.budgets, 1):
        limit = np.format_float_positional(signs[i] * budget, trim="0")
        terms.append(f'R{{"s{i}"}}{"<=" if signs[i] > 0 else ">="}{limit} {path}')
    built = cache(lambda: _load_storm(case, signs[:, None] * signals))

    def build_job(rtol):
        def prepare_query():
            environment = stormpy.environments.sound()
            environment.modelchecker().multi().precision = stormpy.Rational(rtol * abs(optimum))
            return built(), stormpy.parse_properties(f"multi({', '.join(terms)})")[0], environment

        def run(prepared):
            model, query, environment = prepared
            return stormpy.model_checking(model, query, environment=environment)

        def read_value(result):
            if not hasattr(result, "get_value"):  # it found the budgets infeasible
                return np.nan
            return signs[0] * float(result.get_value(built().initial_states[0]))

        return Job(run, prepare_query, read_value)

    return [Setting("Storm", "sound", 1, [build_job(RTOL), build_job(RTOL / 100)])]


def _load_storm(case, signals):
    """The case with two more states: a sink that stands for the discount, and a single start."""
    start, rows = case.states + 1, len(case.reward)
    blocks = [
        [case.discount * case.transitions, sp.csr_array(np.full((rows, 1), 1 - case.discount))],
        [None, sp.eye_array(1)],
        [sp.csr_array(case.initial[None]), None],
    ]
    matrix = sp.block_array(blocks, format="csr")
    matrix.sum_duplicates()
    entries = matrix.tocoo()
    builder = stormpy.datastructures.SparseMatrixBuilder[float](
        rows + 2, start + 1, entries.nnz, has_custom_row_grouping=True, row_groups=start + 1
    )
    groups = [*case.state_ptr.tolist(), rows + 1]
    builder.add_next_values(*(x.tolist() for x in (*entries.coords, entries.data)), groups)
    labels = stormpy.models.StateLabeling(start + 1)
    labels.add_label("init")
    labels.add_label_to_state("init", start)
    rewards = {
        f"s{i}": stormpy.models.SparseRewardModel[float](None, [*signal.tolist(), 0, 0])
        for i, signal in enumerate(signals)
    }
    parts = stormpy.models.SparseModelComponents[float](builder.build(), labels, rewards)
    return stormpy.models.SparseMdp[float](parts)


def build_linprog_jobs(case, optimum):
    """SciPy on the ready-made LP, by each method, from sparse and from dense matrices."""
    program = build_occupancy_lp(case)

    def check_result(result):
        assert is_within_tolerance(-result.fun, optimum, PEER_RTOL)

    def build_job(method, costs, flow):
        arguments = (-program.reward, costs, program.budgets, flow, program.inflow)
        return Job(lambda _: linprog(*arguments, method=method), read=check_result)

    forms = {
        "sparse": (program.costs, program.flow),
        "dense": (program.costs.toarray(), program.flow.toarray()),
    }
    return {
        f"linprog, {method} {form}": build_job(method, *matrices)
        for method in ("highs-ds", "highs-ipm")
        for form, matrices in forms.items()
    }
