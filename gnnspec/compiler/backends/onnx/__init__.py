"""IR to a standard ONNX graph, emitted directly and not traced."""
