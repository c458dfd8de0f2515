"""Detects the weight axes that are indexed by class codes, so that vocabularies can be extended."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.data.dataset import Indices


@dataclass(frozen=True)
class AxisMap:
    indices: Indices
    """The index on the old axis of each index on the new axis, or -1 if there is none."""
    old_size: int

    @classmethod
    def from_size(cls, size: int) -> "AxisMap":
        return cls(np.arange(size), size)


def trace_class_axes(
    program: Program, code_maps: Mapping[str, AxisMap]
) -> dict[tuple[str, int], AxisMap]:
    """Return the map of each `(weight name, axis)` that reads an embedded or one-hot class.

    `code_maps` is keyed by input name. Each map is propagated along the last axis of the values.
    """
    weight_axes: dict[tuple[str, int], AxisMap] = {}
    last_axes: dict[Node, AxisMap] = {}

    def record_axis(weight: Node, axis: int, axis_map: AxisMap) -> None:
        size = len(axis_map.indices)
        while weight.op in ("reshape", "broadcast", "expand") and weight.shape[axis] == size:
            weight = weight.args[0]
        if weight.op == "weight" and weight.shape[axis] == size:
            name = program.weights[weight.attrs.number].name
            weight_axes[name, axis % len(weight.shape)] = axis_map

    for node in sort_topologically(program.roots):
        if node.op == "input" and node.attrs.name in code_maps:
            last_axes[node] = code_maps[node.attrs.name]
        elif not (operand_maps := [last_axes[x] for x in node.args if x in last_axes]):
            continue
        elif node.op == "embed":
            record_axis(node.args[0], 0, operand_maps[-1])
        elif node.op == "linear":
            record_axis(node.args[1], -1, operand_maps[0])
        elif node.op == "concat" and node.attrs.axis == -1:
            last_axes[node] = _concatenate_maps(
                [last_axes.get(x) or AxisMap.from_size(x.shape[-1]) for x in node.args]
            )
        elif node.is_tensor:
            size = node.type.class_count or (node.shape or (1,))[-1]
            if axis_map := next((m for m in operand_maps if len(m.indices) == size), None):
                last_axes[node] = axis_map
                for operand in node.args:
                    record_axis(operand, -1, axis_map)
    return weight_axes


def _concatenate_maps(maps: list[AxisMap]) -> AxisMap:
    *offsets, old_size = np.cumsum([0, *(axis_map.old_size for axis_map in maps)]).tolist()
    shifted = [
        np.where(axis_map.indices < 0, -1, axis_map.indices + offset)
        for axis_map, offset in zip(maps, offsets, strict=True)
    ]
    return AxisMap(np.concatenate(shifted), old_size)
