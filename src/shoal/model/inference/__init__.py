"""The terms in which an operator gives its outputs' types, sizes, small contents and denotations.

onnx-shape-inference gives the shapes of most operators. An operator's own rule covers what that
lacks or guesses: proofs rest on these shapes, so a size is right or it is unknown.
"""
