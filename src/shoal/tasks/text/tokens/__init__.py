"""Turns texts into tokens, finds the tokens' places in them, and cuts long texts into pieces."""
