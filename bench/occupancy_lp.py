"""A case's occupancy LP, as a user of an LP solver would write it."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp


@dataclass(frozen=True, eq=False)
class OccupancyLP:
    """Maximise ``reward @ x`` over ``x >= 0``, ``flow @ x == inflow``, ``costs @ x <= budgets``."""

    reward: np.ndarray
    flow: sp.csr_array
    inflow: np.ndarray
    costs: sp.csr_array
    budgets: np.ndarray


def build_occupancy_lp(case, multichain=False):
    """For the average, the smaller unichain LP unless `multichain`."""
    rows = len(case.reward)
    incidence = sp.csr_array((np.ones(rows), np.arange(rows), case.state_ptr), (case.states, rows))
    flow, inflow = incidence - case.discount * case.transitions.T, case.initial
    reward, costs = case.reward, case.costs
    if case.criterion == "total":
        nonterminal = ~case.terminal
        nonterminal_rows = nonterminal[case.state]
        flow, inflow = flow[nonterminal][:, nonterminal_rows], inflow[nonterminal]
        reward, costs = reward[nonterminal_rows], costs[:, nonterminal_rows]
    elif case.criterion == "finite":
        steps = case.steps
        flow = sp.kron(sp.eye_array(steps), incidence) - sp.kron(
            sp.eye_array(steps, k=-1), case.transitions.T
        )
        inflow = np.pad(inflow, (0, (steps - 1) * case.states))
        reward, costs = np.tile(reward, steps), np.tile(costs, steps)
    elif case.criterion == "average" and multichain:
        # A second set of variables routes the initial distribution to the recurrent classes.
        flow = sp.block_array([[flow, None], [incidence, flow]])
        inflow = np.concatenate([np.zeros(case.states), inflow])
        reward, costs = np.pad(reward, (0, rows)), np.pad(costs, ((0, 0), (0, rows)))
    elif case.criterion == "average":
        # The balance rows sum to zero, so the normalisation row replaces one of them.
        flow = sp.vstack([flow[:-1], sp.csr_array(np.ones((1, rows)))])
        inflow = np.append(np.zeros(case.states - 1), 1)
    return OccupancyLP(reward, sp.csr_array(flow), inflow, sp.csr_array(costs), case.budgets)
