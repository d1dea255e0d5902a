"""Model files of other tools, and saved files."""
