"""`solve`, `verify` and `frontier`, which dispatch on the kind of problem."""
