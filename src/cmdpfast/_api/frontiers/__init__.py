"""The optimal value as a function of one budget, or of two."""
