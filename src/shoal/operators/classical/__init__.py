"""The operators of `ai.onnx.ml`, which classical pipelines are written in, and those on text."""
