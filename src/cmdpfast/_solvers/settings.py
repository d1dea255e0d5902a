"""The options of a solve, and the parameters of its outer loop."""

from dataclasses import dataclass, field

from cmdpfast._core.tolerances import DEFAULT_RTOL

METHODS = ("auto", "lp", "lagrangian")

PROOF_RTOL = 0.9  # a violation that is known to within this fraction is still known to be positive
ANY_PROOF_RTOL = 1.0  # any proof of infeasibility suffices, with no policy of least violation

MIN_TAKEOVER_CONSTRAINTS = 8
"""From this many constraints, a second-order method may take over from column generation."""


@dataclass(frozen=True)
class SolverSettings:
    """`solve` sets the first four. The others affect speed and when to give up, never validity."""

    rtol: float = DEFAULT_RTOL
    method: str = "auto"
    vertex: bool = False
    deterministic: bool = field(default=False, kw_only=True)
    violation_rtol: float = 0.0
    """The least violation of an infeasible problem is computed to this, or to `rtol` if larger."""
    prefers_fast_mixing: bool = True  # false if the caller reads only the value, not the policy

    max_lp_work: float = 600_000
    """Simplex takes about one pivot per equation, and a pivot reads every entry. The LP is faster
    while entries * pivots is at most this value times sqrt(constraint count), for the first
    MIN_TAKEOVER_CONSTRAINTS."""
    min_lp_pivots: int = 40  # the cost of building the LP, in pivots
    pivots_per_limit: int = 10  # the cost of each further constraint, whose row is dense
    max_fallback_equations: int = 1_000
    """The largest LP that takes over from slow column generation."""

    master_gap_fraction: float = 0.6
    """The fraction of the allowed gap that the master may leave open."""
    bound_slack_fraction: float = 0.25
    """The fraction of the allowed gap by which a dual bound may be loose."""
    pricing_accuracy_fraction: float = 0.02
    """The accuracy of pricing, relative to the predicted decrease of the step."""
    min_bundle_work: float = 100_000
    """From this many entries times squared constraints, bundle steps save more than they cost."""

    max_rounds_per_term: int = 400
    fallback_rounds: int = 100  # the LP takes over after this many rounds, plus two for each limit
    max_duplicate_columns: int = 20
    """After more consecutive rounds than this without a new column, the search has stalled."""
    max_certification_failures: int = 7
    tightening_factor: float = 10
    """The factor by which each failed certification shrinks the target gap."""
    warm_columns_per_term: int = 8  # the number of columns stored for a later, similar solve
