"""Reads JSON and JSON Lines, without changing any value."""
