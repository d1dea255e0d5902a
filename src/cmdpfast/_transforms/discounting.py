"""A total that ends with probability p each step is discounted by 1 - p (Puterman 1994, 5.3)."""

from dataclasses import replace

import numpy as np

from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._core.tolerances import EPSILON
from cmdpfast._model.model import Model
from cmdpfast._problem.criteria import Discounted
from cmdpfast._problem.standard_form import StandardForm

MIN_TERMINATION_PROBABILITY = 1e-5  # below it, roundoff in the discount affects the returns


def convert_to_discounted(form: StandardForm) -> StandardForm | None:
    """The discounted form with the same states, rows and returns, if there is one."""
    dynamics, terminal, initial = form.dynamics, form.model.terminal, form.model.initial
    start = int(initial.argmax())
    first_entries = slice(*dynamics.row_ptr[dynamics.state_ptr[start] :][:2])
    if not terminal[dynamics.successors[first_entries]].any() or initial[terminal].any():
        return None
    terminal_rows = terminal[dynamics.row_to_state]
    survival = dynamics.matrix @ (~terminal).astype(float)
    discount = float(survival[dynamics.state_ptr[start]])
    uniform = terminal_rows | (np.abs(survival - discount) <= 16 * EPSILON)
    if not (uniform.all() and min(discount, 1 - discount) >= MIN_TERMINATION_PROBABILITY):
        return None
    # Terminal states are now unreachable. Redirect them to a start state, since a second closed
    # class would make a rapidly mixing chain converge slowly.
    widths, terminating = np.diff(dynamics.row_ptr), terminal[dynamics.successors]
    retained = ~terminating | terminal_rows.repeat(widths)
    widths = np.add.reduceat(retained, dynamics.row_ptr[:-1], dtype=widths.dtype)
    row_ptr = np.append(0, widths).cumsum(dtype=widths.dtype)
    successors = np.where(terminating, start, dynamics.successors)[retained]
    scaled = dynamics.probabilities[retained] / np.where(terminal_rows, 1, survival).repeat(widths)
    conditioned = Dynamics(dynamics.state_ptr, row_ptr, successors, scaled)
    model = Model._from_dynamics(conditioned, {}, initial, np.zeros_like(terminal))
    return replace(form, model=model, criterion=Discounted(discount))
