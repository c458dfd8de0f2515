"""Compiles a spec to typed IR, optimizes it, and emits PyTorch source or an ONNX graph."""
