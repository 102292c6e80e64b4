"""Turns the tokens that a model chooses into text, and into typed fields."""
