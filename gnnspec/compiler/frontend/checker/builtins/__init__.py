"""Predefined names. Annotations coerce a built-in's arguments; its docstring is its reference."""

from gnnspec.compiler.frontend.checker.builtins import (
    arrays,
    elementwise,
    geometry,
    gradients,
    graphs,
    learned,
    lists,
    pooling,
    random,
    supervision,
    times,
    tuning,
)
from gnnspec.compiler.frontend.checker.builtins.registry import PREDEFINED

__all__ = [
    "PREDEFINED",
    "arrays",
    "elementwise",
    "geometry",
    "gradients",
    "graphs",
    "learned",
    "lists",
    "pooling",
    "random",
    "supervision",
    "times",
    "tuning",
]
