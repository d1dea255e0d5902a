"""Plots of frontiers, duals, runs, distributions and grids. It needs ``cmdpfast[plot]``.

Each function draws on the Matplotlib axes that it is given, or on a new pyplot figure, and returns
them. None shows or saves anything.
"""

try:
    import matplotlib  # noqa: F401, ICN001
except ImportError as error:
    raise ImportError("cmdpfast.plot requires Matplotlib: pip install 'cmdpfast[plot]'") from error

from cmdpfast.plot._distribution import distribution
from cmdpfast.plot._frontiers import dual_function, frontier, prices
from cmdpfast.plot._grids import occupancy, policy
from cmdpfast.plot._traces import traces

__all__ = ["distribution", "dual_function", "frontier", "occupancy", "policy", "prices", "traces"]
