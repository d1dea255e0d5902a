"""The Numba kernels. Importing any module here imports Numba."""
