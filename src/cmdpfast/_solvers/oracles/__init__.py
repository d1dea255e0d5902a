"""For each criterion, the pricing problem: the best policy for given Lagrangian weights."""
