"""Describes a model, for a terminal, a program or a browser."""
