"""Assembles the source of one Triton kernel: its parameters, scopes and lane offsets."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

import numpy as np

from gnnspec.kernels.triton.views import View, match_affine_view


class Scope(IntEnum):
    KERNEL = 0
    TILE = 1
    EDGE = 2


class Variable(NamedTuple):
    name: str
    scope: Scope


class Parameter(NamedTuple):
    """A kernel parameter. It holds a node's tensor, its partial results, a packed weight, an
    index's positions in original or sorted order, a field of the segment plan, the lane table or
    the item count.
    """

    kind: Literal["tensor", "partial", "packed", "positions", "sorted", "plan", "table", "count"]
    key: Any = None
    """The node, or the name of the plan's field."""


@dataclass(frozen=True, eq=False)
class KernelSource:
    text: str
    parameters: Sequence[Parameter]
    table: Sequence[int]
    """The lane offsets of the views that are not affine."""
    row_count: int
    """The number of work items in a tile."""
    warp_count: int
    is_persistent: bool = False
    """Whether each program loops over tiles, and writes one partial sum over all of them."""
    block_count: int = 1
    """The number of programs for each tile. Each of them computes one block of columns."""


def format_axis_subscript(position: int, rank: int) -> str:
    """The subscript that places a vector on one axis of a tile."""
    return f"[{', '.join(':' if axis == position else 'None' for axis in range(rank))}]"


def format_shape(view: View, row_count: str = "ROWS") -> str:
    return f"[{', '.join([row_count, *map(str, view.shape)])}]"


def format_float(value: float) -> str:
    return repr(float(value)) if np.isfinite(value) else f'float("{value}")'


class SourceBuilder:
    def __init__(self) -> None:
        self.lines: dict[Scope, list[str]] = {scope: [] for scope in Scope}
        self.parameters: dict[Parameter, str] = {}
        self.table: list[int] = []
        self.bases: list[int] = []
        """The base offset of each affine view."""
        self._variables: dict[str, Variable] = {}
        self._lane_offsets: dict[object, tuple[str, str | None]] = {}

    def declare_parameter(self, parameter: Parameter) -> str:
        name = parameter.key if isinstance(parameter.key, str) else None
        return self.parameters.setdefault(
            parameter, name or f"{parameter.kind}{len(self.parameters)}"
        )

    def assign(self, scope: Scope, expression: str, is_mutable: bool = False) -> Variable:
        """Equal immutable expressions share one variable."""
        key = f"mutable {len(self._variables)}" if is_mutable else expression
        if key not in self._variables:
            self._variables[key] = Variable(f"v{len(self._variables)}", scope)
            self.lines[scope].append(f"{self._variables[key].name} = {expression}")
        return self._variables[key]

    def emit_lane_offsets(
        self, view: View, parameter: Parameter | None = None
    ) -> tuple[str, str | None]:
        """Returns each lane's element number, and a mask if any lane is padding.

        Each `parameter` has its own offsets, since views that are equal in one block of columns
        can differ in the next.
        """
        key = view.shape, view.tobytes(), parameter
        if key not in self._lane_offsets:
            offsets, masks = self._format_lane_offsets(view)
            mask = self.assign(Scope.KERNEL, " & ".join(masks)).name if masks else None
            self._lane_offsets[key] = self.assign(Scope.KERNEL, offsets).name, mask
        return self._lane_offsets[key]

    def _format_lane_offsets(self, view: View) -> tuple[str, list[str]]:
        lanes = [
            self.assign(
                Scope.KERNEL, f"tl.arange(0, {size}){format_axis_subscript(axis, view.ndim + 1)}"
            ).name
            for axis, size in enumerate(view.shape, 1)
        ]
        if (affine := match_affine_view(view)) is None:
            strides = np.cumprod([1, *view.shape[:0:-1]])[::-1]
            position = " + ".join(f"{x} * {k}" for x, k in zip(lanes, strides, strict=True))
            table = f"{self.declare_parameter(Parameter('table'))} + {len(self.table)}"
            self.table += view.reshape(-1).tolist()
            offsets = self.assign(Scope.KERNEL, f"tl.load({table} + {position})").name
            return offsets, [f"({offsets} >= 0)"] if (view < 0).any() else []
        terms = [f"{x} * {stride}" for x, stride in zip(lanes, affine.strides, strict=True)]
        masks = []
        for x, size, (first, stop) in zip(lanes, view.shape, affine.bounds, strict=True):
            masks += [f"({x} >= {first})"] * (first > 0) + [f"({x} < {stop})"] * (stop < size)
        self.bases.append(affine.base)
        return " + ".join([*terms, f"base{len(self.bases) - 1}"]), masks

    def emit_address(
        self, parameter: Parameter, width: int, view: View, row: str | None, row_mask: str | None
    ) -> tuple[str, str | None]:
        """Returns the pointers to `view` of each `row` of a contiguous tensor, and their mask."""
        offsets, lane_mask = self.emit_lane_offsets(view, parameter)
        axes, pointer = format_axis_subscript(0, view.ndim + 1), self.declare_parameter(parameter)
        pointers = (
            f"{pointer} + {row}{axes} * {width} + {offsets}" if row else f"{pointer} + {offsets}"
        )
        masks = [row_mask and f"{row_mask}{axes}", lane_mask]
        return pointers, " & ".join(filter(None, masks)) or None

    def format_function(
        self,
        name: str,
        row_count: int,
        body: list[str],
        block_count: int = 1,
        strides: Sequence[int] = (),
    ) -> str:
        """From one block to the next, each of `bases` advances by its entry in `strides`."""
        # The blocks of a tile are consecutive programs, so they read its rows from the L2 cache.
        block = f"tl.program_id(0) % {block_count}"
        lines = [
            f"ROWS: tl.constexpr = {row_count}",
            f"program = tl.program_id(0) // {block_count}",
            *(
                f"base{k} = {base} + {block} * {stride}" if stride else f"base{k} = {base}"
                for k, (base, stride) in enumerate(zip_longest(self.bases, strides))
            ),
            *self.lines[Scope.KERNEL],
            *body,
        ]
        header = f"def {name}({', '.join(self.parameters.values())}):"
        return "\n".join([header, *indent_lines(lines), ""])


def indent_lines(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
