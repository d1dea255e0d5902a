"""Readers and writers for the model files of other tools."""
