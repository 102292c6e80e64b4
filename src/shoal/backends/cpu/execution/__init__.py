"""Turns a region and a feed into a job for the pool."""
