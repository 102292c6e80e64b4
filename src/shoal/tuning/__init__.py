"""Verify, time, choose and remember candidates. Knows no operator."""
