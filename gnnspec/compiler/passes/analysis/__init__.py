"""Predicates and pattern matchers on IR nodes."""
