"""The solver for problems with risk measures: a search over grids and thresholds."""
