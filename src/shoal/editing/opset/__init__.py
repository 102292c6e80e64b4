"""Converts a model to another operator set."""
