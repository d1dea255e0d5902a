"""Our solve with budgets, against the fastest peer without them."""

from contextlib import nullcontext

from bench.comparison import time_against_peers
from bench.peers import build_quantecon_settings, open_mdpsolver_settings
from bench.settings import PEER_PYTHON
from bench.timing import SolverRunner


def time_against_unconstrained_peers(benchmark, case, with_mdpsolver=PEER_PYTHON != ""):
    ours, unconstrained = SolverRunner(case), SolverRunner(case.drop_constraints())
    rounds = max(ours.warm_up(), unconstrained.warm_up() // 2)
    assert ours.binding, "no budget binds"
    with (
        open_mdpsolver_settings(case, unconstrained.value) if with_mdpsolver else nullcontext([])
    ) as mdpsolver_settings:
        settings = build_quantecon_settings(case, unconstrained.value) + mdpsolver_settings
        result = time_against_peers(
            benchmark,
            ours.build_jobs() | unconstrained.build_jobs("unconstrained"),
            settings,
            unconstrained.value,
            rounds,
        )
    benchmark.extra_info.update(result, states=case.states, binding=ours.binding)
