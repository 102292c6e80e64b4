"""Turns a text, a conversation or a row's cells into the tokens of a prompt."""
