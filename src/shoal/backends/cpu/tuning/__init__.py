"""Checks and times other kernels and narrower arithmetic for a region."""
