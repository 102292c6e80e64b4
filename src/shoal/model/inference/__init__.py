"""Infers types, sizes, small contents and denotations, node by node.

onnx-shape-inference gives the shapes of most operators. The rules here cover what it lacks, and
the operators where it guesses: proofs rest on these shapes, so a size is right or it is unknown.
"""
