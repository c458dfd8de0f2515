"""The statement structure of the source spec, which the IR does not preserve."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gnnspec.compiler.ir.node import Node
from gnnspec.core.diagnostics import Span

Site = tuple[Span, ...]
"""The call stack of layer calls from the model, followed by the statement's span."""


class Loop(NamedTuple):
    header: Site
    iteration_count: int | None
    """None for a loop that is not unrolled."""


class Assignment(NamedTuple):
    kind: Literal["value", "message", "output"]
    name: str
    value: Node | tuple[Any, ...]
    site: Site
    loop: Loop | None
    """The outermost enclosing loop."""


@dataclass
class Outline:
    """The statement outline of a spec, which refers to nodes of the unoptimized program."""

    assignments: list[Assignment] = field(default_factory=list)
    orders: dict[Site, list[tuple[Node, ...]]] = field(default_factory=dict)
    """The stages of each `order`."""
    reducers: dict[Node, str] = field(default_factory=dict)
    """For each pooled value, the name of its reducer."""
    loop: Loop | None = None

    def record_assignment(
        self,
        assignment_kind: Literal["value", "message", "output"],
        name: str,
        value: Any,
        site: Site,
    ) -> None:
        if isinstance(value, Node | tuple):
            self.assignments.append(Assignment(assignment_kind, name, value, site, self.loop))

    @contextmanager
    def enter_loop(self, header: Site, iteration_count: int | None) -> Iterator[None]:
        outer_loop = self.loop
        self.loop = outer_loop or (None if iteration_count == 1 else Loop(header, iteration_count))
        try:
            yield
        finally:
            self.loop = outer_loop
