"""Operators on quantised tensors.

A float product between DequantizeLinear nodes finds their integers itself: see `products.matmul`.
"""
