"""Export to ONNX, and Triton model repositories."""
