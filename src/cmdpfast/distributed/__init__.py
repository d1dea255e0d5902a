"""Solve a model whose states are split over MPI ranks.

Every function here, and each method that says so, is collective: all ranks must call it, in the
same order. An error in one of those calls on any rank is raised on all of them. Any other
uncaught exception aborts every rank too.
"""

from cmdpfast.distributed._ranks import Traffic
from cmdpfast.distributed.block import Block, own_states
from cmdpfast.distributed.problem import SplitProblem, split
from cmdpfast.distributed.solution import SplitSolution
from cmdpfast.distributed.solving import solve, verify

__all__ = [
    "Block",
    "SplitProblem",
    "SplitSolution",
    "Traffic",
    "own_states",
    "solve",
    "split",
    "verify",
]
