"""Layers that look along a sequence."""
