"""Specifies the forward and backward kernels of a region, independently of the backend."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.autodiff import build_gradient_terms
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.region import RegionIR
from gnnspec.compiler.ir.registry import make_node

Flags = tuple[bool, ...]
_SUM_OPS = ("row_sum", "outer_sum", "relabel")


@dataclass(frozen=True)
class KernelSpec:
    domain: Node
    segment_index: Node | None
    arguments: Mapping[Node, int]
    """The position of each node that is read from the call's arguments."""
    outputs: Sequence[tuple[Node, int]]
    """Each node with the slot of its result tensor. Nodes that share a slot are summed."""

    def is_on_edges(self, node: Node) -> bool:
        return self.segment_index is not None and node.domain is self.segment_index.domain

    def list_operands(self, node: Node) -> list[Node]:
        return [] if node in self.arguments else [arg for arg in node.args if arg.is_tensor]

    def is_scatter(self, node: Node) -> bool:
        return node.op == "segment_reduce" and node.args[1] is not self.segment_index

    def is_accumulated(self, node: Node) -> bool:
        """Whether the node is added to its result tensor, rather than stored in it."""
        return node.op in _SUM_OPS or self.is_scatter(node)

    def list_nodes(self) -> list[Node]:
        return sort_topologically((node for node, _ in self.outputs), self.list_operands)


class Kernel(Protocol):
    """A compiled `KernelSpec`."""

    @property
    def savable(self) -> Sequence[Node]:
        """The intermediate values that a call can return at no extra cost."""

    def __call__(
        self, arguments: Sequence[Any], row_count: int, saved_nodes: Collection[Node] = ()
    ) -> list[Tensor]:
        """One tensor for each slot, then the values in `saved_nodes`, in the order of `savable`."""


def build_forward_spec(region: RegionIR) -> KernelSpec:
    outputs = [(node, slot) for slot, node in enumerate(dict.fromkeys(region.outputs))]
    return KernelSpec(region.domain, region.segment_index, region.arguments, outputs)


class Gradients(NamedTuple):
    seeds: dict[Node, int]
    """The node that holds each output's gradient, with the number of that output."""
    terms: list[tuple[Node, Node]]
    """Each argument with one term of its gradient."""


def differentiate_region(region: RegionIR, needs_grad: Flags, has_seed: Flags) -> Gradients:
    """Sums over rows and scatters stay separate terms, since a kernel accumulates them in place."""
    spec = build_forward_spec(region)
    with region.arena.activate():
        seeds = {
            builder.make_argument(-1 - number, output.type): number
            for number, output in enumerate(region.outputs)
            if has_seed[number] and output.type.dtype == "float"
        }
        sources = {x for x, position in region.arguments.items() if needs_grad[position]}
        pairs = [(region.outputs[number], seed) for seed, number in seeds.items()]
        terms = []
        for source, source_terms in build_gradient_terms(pairs, sources).items():
            if not spec.is_accumulated(source_terms[0]):
                source_terms = [builder.add_all(source_terms)]
            terms += [(source, term) for term in source_terms]
    return Gradients(seeds, terms)


def select_saved_nodes(gradients: Gradients, available_nodes: Collection[Node]) -> list[Node]:
    """The `available_nodes` that the backward pass reads. It rematerializes the rest."""
    roots = (term for _, term in gradients.terms)
    nodes = sort_topologically(roots, lambda node: () if node in available_nodes else node.args)
    return [node for node in nodes if node in available_nodes]


class BackwardSpec(NamedTuple):
    """Its arguments are the region's, then the saved values, then one gradient for each output."""

    kernel: KernelSpec
    computed: list[tuple[int, int]]
    """A region argument's position, with a slot that holds a term of its gradient."""
    forwarded: list[tuple[int, int]]
    """A region argument's position, with the position of a seed that is a term of its gradient."""


def build_backward_spec(
    region: RegionIR, gradients: Gradients, saved_nodes: Sequence[Node], argument_count: int
) -> BackwardSpec:
    positions = region.arguments | {node: argument_count + k for k, node in enumerate(saved_nodes)}
    positions |= {
        seed: argument_count + len(saved_nodes) + k for seed, k in gradients.seeds.items()
    }
    outputs: list[tuple[Node, int]] = []
    spec = KernelSpec(region.domain, region.segment_index, positions, outputs)
    forwarded_gradients = [
        (positions[x], positions[g]) for x, g in gradients.terms if g in gradients.seeds
    ]
    terms = [(x, term) for x, term in gradients.terms if term not in gradients.seeds]
    gathered_arguments = {positions[x]: x for x, term in terms if spec.is_scatter(term)}
    slots: dict[Node, int] = {}
    computed_gradients: dict[tuple[Node, int], int] = {}
    for x, term in sorted(terms, key=lambda pair: spec.is_scatter(pair[1])):
        if (
            (source := gathered_arguments.get(positions[x]))
            and source.domain
            and not spec.is_on_edges(term)
        ):
            # All terms of a gathered argument accumulate into the tensor of its scatter.
            with region.arena.activate():
                term = term if spec.is_scatter(term) else make_node("relabel", term, source.domain)
            x = source
        # Arguments share a stored term, but each argument has a separate accumulator.
        owner = x if spec.is_accumulated(term) else term
        if owner is x or owner not in slots:
            outputs.append((term, slots.setdefault(owner, len(slots))))
        computed_gradients[x, slots[owner]] = positions[x]
    return BackwardSpec(
        spec,
        [(argument_position, slot) for (_, slot), argument_position in computed_gradients.items()],
        forwarded_gradients,
    )
