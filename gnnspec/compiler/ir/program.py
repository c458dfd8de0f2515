"""A checked spec: its IR, its weights, and the metadata for training and serving."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from gnnspec.compiler.ir.node import Arena, Node, Shape, sort_topologically
from gnnspec.compiler.ir.outline import Outline
from gnnspec.compiler.ir.registry import Trait, has_trait
from gnnspec.core.diagnostics import Source, Span, make_spec_error
from gnnspec.core.schema import Schema, Target
from gnnspec.core.settings import Settings
from gnnspec.runtime.interface import Interface


class Init(NamedTuple):
    """Uniform in `[-size, size]`, normal with standard deviation `size`, or constant `size`."""

    kind: Literal["uniform", "normal", "constant"]
    size: float


@dataclass(frozen=True)
class Weight:
    name: str
    shape: Shape
    init: Init
    learned: bool
    """False for a buffer, such as a running mean."""
    span: Span


@dataclass(frozen=True)
class Scaling:
    """The buffers that hold an attribute's mean and standard deviation over the training rows."""

    attribute: str
    mean: str
    scale: str


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    span: Span
    arena: Arena
    outputs: Mapping[str, Node]
    requirements: tuple[Node, ...]
    weights: Mapping[int, Weight]
    """Keyed by the `number` attribute of `weight` nodes."""
    interface: Interface
    schema: Schema
    targets: tuple[Target, ...]
    settings: Settings
    scalings: tuple[Scaling, ...]
    sources: Mapping[str, Source]
    overrides: Mapping[str, str]
    sizes: Mapping[str, int]
    unsized: tuple[str, ...]
    outline: Outline

    @property
    def roots(self) -> list[Node]:
        return [*self.requirements, *self.outputs.values()]

    def list_nodes(self) -> list[Node]:
        """A topological order in which random ops keep their source order."""
        random_nodes = [
            node for node in sort_topologically(self.roots) if has_trait(node, Trait.RANDOM)
        ]
        random_nodes.sort(key=lambda node: node.attrs.number)
        return sort_topologically([*random_nodes, *self.roots])

    def require_sizes(self) -> None:
        if self.unsized:
            name = self.unsized[0]
            raise make_spec_error(
                "unsized",
                f"the number of classes of `{name}` is inferred from data, but no data was given",
                self.span,
                help=f"train the model and use its run, or give the size: `--set {name}=100`",
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
