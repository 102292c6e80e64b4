"""Walks a model with the operators' rules: its sizes, its faults, and what holds of its rows."""
