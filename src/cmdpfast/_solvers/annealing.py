"""Policy iteration over softmax policies, at a falling temperature.

On a slowly mixing chain in two or more dimensions, a greedy step moves a switching boundary by a
few states, so the number of evaluations grows with the diameter. A softmax policy takes every
nearly optimal action, so its values anticipate the switches, and ties create no metastable set.
The number of evaluations then depends only on the range of the temperature.
"""

import numpy as np

from cmdpfast._backends.dynamics import RowLayout
from cmdpfast._backends.protocols import PolicySystem, TransitionOperator
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.tolerances import SOLVE_RTOL

COOLING_FACTOR = 100  # between the temperatures of successive evaluations
MIN_EVALUATIONS = 4  # with fewer, a boundary is left too far from its limit
MAX_EVALUATIONS = 10  # further temperatures would be far below the rounding errors
MIN_WEIGHT = 1e-6  # an action with less, relative to its state's best, is not taken
EVALUATION_TOLERANCE = 0.01  # the residual of an evaluation, relative to the temperature


def anneal_values(
    system: PolicySystem,
    operator: TransitionOperator,
    reward: FloatArray,
    discount: float,
    values: FloatArray,
    min_temperature: float,
) -> None:
    """Overwrite `values` with those of a softmax policy at about `min_temperature`."""
    layout, residuals = operator.layout, operator.compute_residuals(reward, discount, values)
    temperature = COOLING_FACTOR * float(residuals.max())
    min_temperature = min(min_temperature, temperature / COOLING_FACTOR**MIN_EVALUATIONS)
    for _ in range(MAX_EVALUATIONS):
        if not temperature > min_temperature:
            return
        probabilities = compute_softmax(layout, residuals / temperature)
        system.set_policy(layout.to_sparse_policy(probabilities), discount)
        mean_residuals = layout.sum_by_state(probabilities * residuals)
        correction, atol = np.zeros_like(values), EVALUATION_TOLERANCE * temperature
        if not system.solve_values(mean_residuals, correction, atol, SOLVE_RTOL):
            return
        values += correction
        operator.compute_residuals(reward, discount, values, out=residuals)
        temperature /= COOLING_FACTOR


def compute_softmax(layout: RowLayout, scores: FloatArray) -> FloatArray:
    """(rows,) Probabilities in proportion to ``exp(scores)``, without the negligible ones."""
    maxima = np.maximum.reduceat(scores, layout.state_ptr[:-1])
    weights = np.exp(scores - maxima[layout.row_to_state])
    weights *= weights > MIN_WEIGHT
    return layout.normalise_by_state(weights)
