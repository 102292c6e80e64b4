"""Answers prompts with a decoder or an encoder-decoder."""
