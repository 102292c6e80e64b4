"""Brings what a region needs into memory: its machine code, and its packed weights."""
