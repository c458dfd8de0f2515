"""Partitions a program into fused regions."""
