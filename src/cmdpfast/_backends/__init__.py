"""Compute back ends: CSR transitions, the C core, the Numba kernels and their threads."""
