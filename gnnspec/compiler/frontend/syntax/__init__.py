"""Parses spec source text into a syntax tree."""
