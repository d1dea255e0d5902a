"""The policy classes and their agents."""
