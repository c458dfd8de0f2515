"""ONNX export, verified against the PyTorch module."""

from gnnspec.inference.export.writer import export_onnx

__all__ = ["export_onnx"]
