"""Two MPI ranks of one thread each against one process on one thread, at 1e6 terrain states.

Every process reads only its own states from files, and passes `copy=False`. Time is that of the
solve, on the slower rank. Memory is the whole peak of the larger rank, with Python, MPI and the
input arrays. The ranks share one machine, so no message crosses a network.
"""

import json
from operator import itemgetter

from bench.cases import build_family
from bench.launch import launch_ranks
from bench.rank_worker import save_case
from bench.ratios import record_ratio
from bench.settings import RTOL, scale_size
from bench.timing import SOLVE_TIMEOUT, is_within_tolerance


def run_ranks(directory, ranks, kind):
    status, output = launch_ranks(
        ranks, "-m", "bench.rank_worker", directory, kind, timeout=SOLVE_TIMEOUT
    )
    assert status == 0, output
    return [json.loads(path.read_text()) for path in directory.glob(f"{kind}-*.json")]


def test_terrain(benchmark, tmp_path):
    save_case(build_family("terrain-1", scale_size(1_000_000)), tmp_path)
    (serial,) = run_ranks(tmp_path, 1, "whole")
    ranks = benchmark.pedantic(run_ranks, (tmp_path, 2, "split"))
    assert len(ranks) == 2
    assert all(is_within_tolerance(rank["value"], serial["value"], 2 * RTOL) for rank in ranks)
    maxima = {name: max(map(itemgetter(name), ranks)) for name in ranks[0]}
    record_ratio(
        benchmark, "one thread over two ranks", serial["seconds"], maxima["seconds"], at_least=1.5
    )
    record_ratio(
        benchmark, "a rank over one process", maxima["peak"], serial["peak"], unit="B", at_most=0.65
    )
    counts = ("exchanges", "messages", "bytes", "reductions")
    per_round = {name: maxima[name] / maxima["rounds"] for name in counts}
    benchmark.extra_info.update(whole=serial, rank=maxima, per_round=per_round)
