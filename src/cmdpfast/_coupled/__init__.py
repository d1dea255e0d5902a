"""Weakly coupled MDPs: independent models that share budgets in expectation.

For fixed multipliers the Lagrangian separates, D(lambda) = lambda.d + sum_i n_i max_pi (J_r^i -
lambda.J_c^i) with n_i copies of model i, so the product state space is never built (Hawkins, 2003;
Adelman and Mersereau, 2008). Models are concatenated into block-diagonal *blocks*, whose initial
distribution is weighted by the counts. A block is an ordinary model to the kernels, oracles and
certifiers, and the master problem treats the sum of the blocks as one oracle.
"""

from cmdpfast._coupled.problem import Coupled
from cmdpfast._coupled.solution import CoupledConflict, CoupledSolution

__all__ = ["Coupled", "CoupledConflict", "CoupledSolution"]
