"""Parsing and validation of model inputs, so that kernels need no checks."""
