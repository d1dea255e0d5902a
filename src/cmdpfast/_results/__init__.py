"""Evaluations, solutions and conflicts, with their formatting and verification."""
