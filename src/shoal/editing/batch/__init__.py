"""Frees a batch of fixed size."""
