"""IR rewrites. They are independent of layer names and preserve weights and results."""

from gnnspec.compiler.passes.driver import optimize_for_backend, optimize_program

__all__ = ["optimize_for_backend", "optimize_program"]
