"""Local stability of the PID Lagrangian, by its linearisation at the optimum.

There the excess follows ``e' = drift * e - gain * (multiplier - optimal multiplier)``. The
derivative term acts only while the cost rises, so it has no linearisation and is left out.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from cmdpfast._api.solving import solve
from cmdpfast._backends.runtime import SolveContext, run_job
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.array_validation import to_real_array
from cmdpfast._policies.policy import Policy
from cmdpfast._problem.criteria import Discounted
from cmdpfast._problem.problem import Problem
from cmdpfast.primal_dual._critics import Critic
from cmdpfast.primal_dual._form import build_learning_form
from cmdpfast.primal_dual._validation import check_support, validate_nonnegative


@dataclass(frozen=True)
class Stability:
    """True if `stable`: small perturbations decay. `radius` is the loop's spectral radius."""

    stable: bool
    radius: float

    def __bool__(self) -> bool:
        return self.stable


def pid_stability(gain: ArrayLike, *, kp: float, ki: float, drift: float = 1.0) -> Stability:
    """Test the loop ``[[drift - gain * (kp + ki), -gain * ki], [1, 1]]``.

    Parameters
    ----------
    gain : float or array_like
        The policy's step times the squared slope of its cost; `pid_gains` gives a problem's.
    kp, ki : float
    drift : float
        One plus the step times the Lagrangian's curvature. It is 1 for a tabular policy, and then
        integral control alone never damps.

    Examples
    --------
    >>> pid_stability(0.03, kp=2, ki=0.1).stable, pid_stability(0.03, kp=0, ki=0.1).stable
    (True, False)
    """
    kp, ki, drift = map(validate_nonnegative, (kp, ki, drift), ("kp", "ki", "drift"), strict=True)
    gains = np.array([validate_nonnegative(g, "gain") for g in to_real_array(gain, "gain").ravel()])
    stable = (gains * ki > 0) & (gains * kp > drift - 1) & (gains * (2 * kp + ki) < 2 * (1 + drift))
    loop_matrices = np.ones((len(gains), 2, 2))
    loop_matrices[:, 0, 0], loop_matrices[:, 0, 1] = drift - gains * (kp + ki), -gains * ki
    radius = np.abs(np.linalg.eigvals(loop_matrices)).max(initial=0)
    return Stability(bool(stable.all()), float(radius))


def pid_gains(problem: Problem, *, rate: float = 0.5) -> FloatArray:
    """The gains of `pid_lagrangian` at a discounted problem's optimum, one for each binding budget.

    They are the eigenvalues of the covariance of the costs' advantages under the optimal occupancy,
    times the rescaled rate.
    """
    check_support(problem, "pid_gains", (Discounted,))
    step, solution = validate_nonnegative(rate, "rate"), solve(problem)
    policy, binding = solution.policy, np.flatnonzero(solution.multipliers)
    assert isinstance(policy, Policy)

    def compute_gains(context: SolveContext) -> FloatArray:
        form = build_learning_form(problem, context.backend)
        critic = Critic(form, context.backend, policy._rows)
        critic.evaluate_policy()
        slopes = np.empty((len(binding), form.dynamics.row_count))
        for index, k in enumerate(binding):
            action_values = critic.compute_action_values(form.terms[1 + k], index)
            slopes[index] = np.sqrt(critic.occupancy) * critic.subtract_state_means(action_values)
        return np.asarray(np.linalg.eigvalsh(slopes @ slopes.T).clip(0))

    return run_job(compute_gains) * (step / (1 + float(np.abs(solution.multipliers).sum())))
