"""Generates tokens with a model that has a cache: its graphs, the scheduler, and their steps."""
