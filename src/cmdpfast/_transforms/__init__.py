"""Model transformations, each with the map from its solution back to the original model."""
