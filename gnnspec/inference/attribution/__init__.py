"""Attributes one prediction to features, nodes and edges, by integrated gradients."""
