"""Definitions shared by all other packages: diagnostics, limits, schema and settings."""
