"""IR passes that only the ONNX backend runs."""
