"""Plans a decoder's step for one sequence, so that many sequences can share it."""
