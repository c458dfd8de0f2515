"""Partitions a program for mini-batch execution, and rejects programs that cannot be sampled."""
