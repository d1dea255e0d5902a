"""Monte Carlo simulation. Every module here except `simulation` imports Numba."""
