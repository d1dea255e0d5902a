"""Solves on MPI ranks that these tests start on loopback. The checks are in rank_checks.py."""

import re
import sys

import pytest

from bench.launch import MPIEXEC, ROOT, launch_ranks
from cmdpfast import distributed

TIMEOUT_SECONDS = 300
"""Seconds after which the ranks are considered deadlocked."""

ON_TWO_RANKS = [
    "check_block_input_forms",
    "check_terminal_values_across_ranks",
    "check_normalize_across_ranks",
    "check_final_values_across_ranks",
    "check_mapped_file_is_split_in_place",
    "check_closed_forms_and_edge_cases",
    "check_infeasibility_certificate",
    "check_corrupted_shard_fails_verification",
    "check_input_error_propagates_to_all_ranks",
    "check_gather_without_pairs",
    "check_unsupported_problems_are_rejected",
    "check_solver_error_propagates_to_all_ranks",
    "check_interrupt_stops_all_ranks",
    "check_time_limit_stops_all_ranks",
    "check_stalled_system_is_solved_on_root",
    "check_oversized_stalled_system_stops",
]

needs_mpi = pytest.mark.skipif(not MPIEXEC.exists(), reason="mpich is not installed")


def run_checks(ranks, output_directory, checks):
    status, output = launch_ranks(
        ranks, ROOT / "tests/rank_checks.py", output_directory, *checks, timeout=TIMEOUT_SECONDS
    )
    assert status == 0, output
    return {
        check: [(output_directory / f"{check}.{rank}").read_text() for rank in range(ranks)]
        for check in checks
    }


@needs_mpi
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_value_is_that_of_one_process(ranks, tmp_path):
    (outcomes,) = run_checks(ranks, tmp_path, ["check_value_matches_serial_solve"]).values()
    assert set(outcomes) == {"passed"}, "\n".join(outcomes)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Starting the ranks takes longer than most checks, so one start serves them all."""
    return run_checks(2, tmp_path_factory.mktemp("ranks"), ON_TWO_RANKS)


@needs_mpi
@pytest.mark.parametrize("check", ON_TWO_RANKS)
def test_on_two_ranks(check, outcomes):
    assert set(outcomes[check]) == {"passed"}, "\n".join(outcomes[check])


@needs_mpi
@pytest.mark.parametrize("rank", ["distributed.own_states(2).start", "MPI.COMM_WORLD.rank"])
def test_an_error_in_the_program_of_one_rank_ends_all(rank):
    script = (
        "import sys\n"
        "from cmdpfast import distributed\n"
        "from mpi4py import MPI\n"
        "assert sys.excepthook is sys.__excepthook__\n"
        f"if {rank}:\n"
        "    raise OSError('no ' + 'such block')\n"
        "distributed.own_states(2)\n"
    )
    status, output = launch_ranks(2, "-c", script, timeout=TIMEOUT_SECONDS)
    assert status != 0
    assert "OSError: no such block" in output


@needs_mpi
def test_the_program_in_the_manual():
    page = (ROOT / "docs/distributed.md").read_text(encoding="utf-8")
    program = re.search(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]
    status, output = launch_ranks(2, "-m", "mpi4py", "-c", program, timeout=TIMEOUT_SECONDS)
    assert status == 0, output
    assert "optimal: maximize" in output
    assert "verified: True" in output


def test_without_mpi4py_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"cmdpfast\[mpi\]"):
        distributed.own_states(10)
