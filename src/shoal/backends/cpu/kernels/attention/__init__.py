"""Attention: its tasks and softmax, its two products, and the keys that it may skip."""
