"""What runs a region: kernels generated for the CPU, or ONNX Runtime."""
