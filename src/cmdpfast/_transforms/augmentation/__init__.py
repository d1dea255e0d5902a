"""Dynamic programming on states augmented with a running sum. These modules import Numba."""
