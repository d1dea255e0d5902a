"""The breadth-first search that implements `Model.explore`."""
