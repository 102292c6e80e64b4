"""The terms in which an operator says how it runs on a share of its tensors."""
