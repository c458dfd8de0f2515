"""Syntax tree to typed IR: resolves names, unrolls loops and layers, infers sets and shapes."""

from gnnspec.compiler.frontend.checker.analysis import Analysis, analyze_source, check_file

__all__ = ["Analysis", "analyze_source", "check_file"]
