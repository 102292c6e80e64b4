"""What ONNX Runtime gets wrong, and how a model is kept clear of it."""
