"""Chooses tokens as transformers' `generate` does, for any task that decodes."""
