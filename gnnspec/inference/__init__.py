"""Run directories: writing, loading and prediction. Prediction does not import torch."""
