"""Allocates a model's weights, with names that are stable under unrelated spec edits."""

import re
from dataclasses import replace
from itertools import count
from math import prod

from gnnspec.compiler.frontend.checker.values import PathSegment
from gnnspec.compiler.ir.node import Node, Shape
from gnnspec.compiler.ir.printer import format_shape
from gnnspec.compiler.ir.program import Init, Weight
from gnnspec.compiler.ir.registry import make_node
from gnnspec.core import limits
from gnnspec.core.diagnostics import Span, make_spec_error

Path = tuple[PathSegment, ...]


def make_weight_label(variable: str, callee: str) -> str:
    return re.sub(r"\W", "_", f"{variable}_{callee}", flags=re.ASCII).lstrip("_0123456789") or "x"


class Weights:
    def __init__(self) -> None:
        self._by_path: dict[Path, tuple[int, Weight]] = {}
        self._parameter_count = 0

    def get_or_create_weight(
        self, path: Path, shape: Shape, init: Init, span: Span, learned: bool = True
    ) -> Node:
        """Return the weight at `path`, creating it on first use. Equal paths share a weight."""
        if path not in self._by_path:
            self._parameter_count += prod(shape)
            if self._parameter_count > limits.MAX_PARAMETERS:
                raise make_spec_error(
                    "limit",
                    f"a model may have at most {limits.MAX_PARAMETERS:,} parameters"
                    f", got at least {self._parameter_count:,}",
                    span,
                    label=f"this adds weights of shape {format_shape(shape)}",
                )
            self._by_path[path] = len(self._by_path), Weight("", shape, init, learned, span)
        weight_id, weight = self._by_path[path]
        if weight.shape != shape:
            raise make_spec_error(
                "shared-shape",
                f"these weights are shared, but need shape {format_shape(weight.shape)} on one use"
                f" and {format_shape(shape)} on another",
                span,
                help="use the same width in every call, or do not share the weights",
            )
        return make_node("weight", attrs=(weight_id, shape))

    def assign_names(self) -> dict[int, Weight]:
        names: dict[Path, str] = {(): ""}
        used_names: set[str] = set()
        suffix_counters: dict[str, count[int]] = {}
        prefixes = {path[: end + 1] for path in self._by_path for end in range(len(path))}
        for prefix in sorted(prefixes, key=lambda path: (len(path), path[-1].site, path[-1].label)):
            name = base_name = f"{names[prefix[:-1]]}.{prefix[-1].label}".lstrip(".")
            while name in used_names:
                name = f"{base_name}_{next(suffix_counters.setdefault(base_name, count(2)))}"
            used_names.add(name)
            names[prefix] = name
        in_source_order = sorted(self._by_path, key=lambda path: [step.site for step in path])
        return {
            self._by_path[path][0]: replace(self._by_path[path][1], name=names[path])
            for path in in_source_order
        }
