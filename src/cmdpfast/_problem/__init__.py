"""Criteria, constraints, and a problem in standard form."""
