"""Kernels written in Python, compiled by LLVM, and run on a native thread pool.

language/    builds LLVM IR, compiles it and links it
kernels/     one kernel for each operation of a plan, which takes its arguments from a `frame`
loading/     a region's machine code and packed weights
threads/     the pool
execution/   a region's program, and its runs
tuning/      other candidates for it
"""
