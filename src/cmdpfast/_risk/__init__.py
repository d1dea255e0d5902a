"""Risk evaluation of a policy, and dual bounds on a grid. Imports no solver."""
