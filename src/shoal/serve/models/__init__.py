"""Loaded models, which run the rows and tensors of many requests at once."""
