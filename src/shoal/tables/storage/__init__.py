"""Finds files, here or on S3, and gives their bytes however they are compressed."""
