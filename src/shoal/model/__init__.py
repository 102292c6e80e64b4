"""Finding and reading ONNX models."""
