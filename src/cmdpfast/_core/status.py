"""How a solve ends."""

from enum import StrEnum


class Status(StrEnum):
    """How a solve ended. It equals the text "optimal", "infeasible", "unbounded" or "stopped"."""

    OPTIMAL = "optimal"
    INFEASIBLE = "infeasible"
    UNBOUNDED = "unbounded"
    STOPPED = "stopped"


class TerminationReason(StrEnum):
    """Why the solver returned. Each member equals its name in lower case.

    It is "converged" unless the status is "stopped".
    """

    CONVERGED = "converged"
    TIME_LIMIT = "time_limit"
    ITERATION_LIMIT = "iteration_limit"
    NUMERICAL_PRECISION = "numerical_precision"
    MEMORY_LIMIT = "memory_limit"
    LP_FAILURE = "lp_failure"
    STALLED = "stalled"


STOP_CAUSES: dict[TerminationReason | None, str] = {
    TerminationReason.TIME_LIMIT: "time limit reached",
    TerminationReason.ITERATION_LIMIT: "iteration limit reached",
    TerminationReason.NUMERICAL_PRECISION: "limit of numerical precision reached",
    TerminationReason.MEMORY_LIMIT: "memory limit reached",
    TerminationReason.LP_FAILURE: "HiGHS failed on a linear program",
    TerminationReason.STALLED: "progress stalled",
}
"""How a warning begins, for each reason to stop."""
