"""Kernels written in Python, compiled by LLVM, and run on a native thread pool."""
