"""Array types, tolerances, resource limits and helpers that depend on no other stage."""
