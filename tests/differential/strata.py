"""Maps a seed to its stratum, and runs it to a verdict."""

import random
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

import cmdpfast as cf

FAILURE_VERDICTS = ("wrong", "error", "hang")
VERDICTS = ("optimal", "infeasible", "unbounded", "refused", "stopped", *FAILURE_VERDICTS)


class Stratum(NamedTuple):
    family: str  # the criterion and the kind of constraint
    regime: str
    well_scaled: bool
    weight: float  # its relative frequency among the seeds
    run_case: Callable  # from a seed to a status; a false claim fails an assertion


class Outcome(NamedTuple):
    seed: int
    verdict: str
    detail: str = ""


def select_stratum(strata, seed):
    return random.Random(f"stratum {seed}").choices(strata, [s.weight for s in strata])[0]


def run_seed(strata, seed):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", cf.StoppedWarning)
        try:
            return Outcome(seed, str(select_stratum(strata, seed).run_case(seed)))
        except Exception as error:  # noqa: BLE001
            frame = traceback.extract_tb(error.__traceback__)[-1]
            verdict = "wrong" if isinstance(error, AssertionError) else "error"
            return Outcome(seed, verdict, f"{error!r:.200} in {frame.name}, line {frame.lineno}")
