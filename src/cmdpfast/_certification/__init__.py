"""Exact evaluation of policies, and dual bounds. Nothing here imports a solver."""
