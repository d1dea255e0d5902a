"""Linear systems and linear programs in exact fractions."""

import math

from gmpy2 import mpq as Fraction  # noqa: N812 (ten times as fast as the standard one)


def solve_system(rows):
    """The solution of a nonsingular system, whose last column is the right side."""
    table = [list(map(Fraction, row)) for row in rows]
    for k in range(len(table)):
        pivot_row = next(i for i in range(k, len(table)) if table[i][k])
        table[k], table[pivot_row] = table[pivot_row], table[k]
        _apply_pivot(table, k, k)
    return [row[-1] for row in table]


def maximize_lp(objective, limits):
    """The maximum of `objective . x` over x >= 0: -inf when infeasible, and inf when unbounded.

    Each limit is (coefficients, low, high), with None for an open end.
    """
    sides = [
        (row, limit, sign)
        for row, *bounds in limits
        for limit, sign in _list_finite_limits(*bounds)
    ]
    width = len(objective) + len(sides)
    table = []
    for i, (row, limit, sign) in enumerate(sides):
        slacks = [sign * (i == j) for j in range(len(sides))]
        table.append([Fraction(x if limit >= 0 else -x) for x in (*row, *slacks, limit)])
    basis = list(range(width, width + len(table)))  # artificial columns, which are not stored
    infeasibility = [sum(column) for column in zip(*table, strict=True)]
    table += [[*map(Fraction, objective), *[Fraction(0)] * (len(sides) + 1)], infeasibility]
    _run_simplex(table, basis)
    if table.pop()[-1]:
        return -math.inf
    for i, variable in enumerate(basis):
        if variable >= width and any(table[i]):
            basis[i] = next(j for j, x in enumerate(table[i]) if x)
            _apply_pivot(table, i, basis[i])
    return -table[-1][-1] if _run_simplex(table, basis) else math.inf


def _list_finite_limits(low, high):
    """Each finite limit, with the sign of its slack."""
    if low == high:
        return [(low, 0)]
    return [(limit, sign) for limit, sign in ((low, -1), (high, 1)) if limit is not None]


def _run_simplex(table, basis):
    """The simplex method on the last row. False when it is unbounded.

    It uses Dantzig's rule, but Bland's rule after a degenerate pivot, which prevents cycling.
    """
    progressed = True
    while True:
        entering = [j for j, reduced_cost in enumerate(table[-1][:-1]) if reduced_cost > 0]
        if not entering:
            return True
        column = max(entering, key=table[-1].__getitem__) if progressed else entering[0]
        blocking = [i for i in range(len(basis)) if table[i][column] > 0]
        if not blocking:
            return False
        row = min(blocking, key=lambda i: (table[i][-1] / table[i][column], basis[i]))
        _apply_pivot(table, row, column)
        basis[row], progressed = column, bool(table[row][-1])


def _apply_pivot(table, row, column):
    pivot_row = table[row] = [x / table[row][column] for x in table[row]]
    for i, other in enumerate(table):
        if i != row and (factor := other[column]):
            table[i] = [x - factor * y if y else x for x, y in zip(other, pivot_row, strict=True)]
