"""Parses and type-checks a spec."""
