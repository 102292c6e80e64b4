"""Turns image files into a model's input. Only `decoding` imports Pillow."""
