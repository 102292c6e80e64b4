"""From an ONNX graph to regions, fused steps and buffers, as printable data."""
