"""Operators that run subgraphs, and the sequences and optionals that they carry.

For the proofs about rows, the outline has copied each subgraph out ahead of its node.
"""
