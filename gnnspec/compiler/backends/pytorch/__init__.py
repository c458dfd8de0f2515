"""Emits readable PyTorch source. This package does not import torch."""
