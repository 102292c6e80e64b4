"""ONNX Runtime's interface to any `Model`, and the patch that puts it into programs unchanged."""
