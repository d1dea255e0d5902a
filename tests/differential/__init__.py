"""Seeded problems by the hundred thousand, each compared with an independent reference.

Tiny problems are checked against exact fractions, and medium ones between the methods. A seed
fixes the stratum, the problem and the method. `make differential` runs them all.

A problem is *well-scaled* if no probability is below 1e-3, its discount is at most 0.999, and no
signal's non-zero coefficients span more than a thousandfold. Its units, its budgets and the
number of its actions and constraints may be anything.
"""
