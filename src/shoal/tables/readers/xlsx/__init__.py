"""Reads workbooks.

python-calamine 0.11 is quicker, but it drops leading zeros, rounds long integers, reads errors and
uncalculated formulas as empty cells, refuses cells that lie far apart, and grows with the sheet.
"""
