"""Builds the diagram's dataflow graph: one box per displayed value, with its incoming arrows.

Every top-level value of the model has a box. A value inside a layer has a box only if it is
computed from another set and is also read on another set. All iterations of a loop share their
boxes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gnnspec.compiler.backends.svg.named_values import (
    get_tensor_operands,
    iter_named_tensors,
    list_source_nodes,
)
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.outline import Loop, Site
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.sets import list_ancestors


class Transfer(NamedTuple):
    label: str
    index_node: Node | None
    """The index operand. None for a reduction broadcast back to its segment, as in a softmax."""
    is_reduction: bool = False


Transfers = frozenset[Transfer]
Role = Literal["input", "value", "inner", "output"]


@dataclass(eq=False)
class Box:
    kind: Role
    name: str
    nodes: list[Node]
    """One IR node per loop iteration."""
    site: Site = ()
    loop: Loop | None = None
    sources: "dict[Box, Transfers]" = field(default_factory=dict)

    @property
    def root_set(self) -> Node:
        return get_root_set(self.nodes[0])

    @property
    def statement_key(self) -> object:
        """A key that is equal for the boxes of one statement across all iterations of its loop."""
        return (self.site, self.root_set) if self.loop and self.site else self

    def add_source(self, source: "Box", transfers: Transfers) -> None:
        self.sources[source] = self.sources.get(source, frozenset()) | transfers


def get_root_set(node: Node) -> Node:
    """Return the domain of `node`, or its root ancestor if the domain is a derived set."""
    assert node.domain is not None
    return list_ancestors(node.domain)[-1]


def build_dataflow(program: Program) -> list[Box]:
    """Return the boxes in topological order, ignoring loop-carried dependencies."""
    nodes = list_source_nodes(program)
    boxes, aliases = _create_boxes(program, nodes)
    _connect_boxes(program, nodes, boxes)
    ordered_boxes = [box for node in nodes for box in boxes.get(node, ())]
    return _merge_loop_iterations(_remove_intermediate_boxes([*ordered_boxes, *aliases]))


def _create_boxes(program: Program, nodes: list[Node]) -> tuple[dict[Node, list[Box]], list[Box]]:
    """Return the boxes of each named node, and the output boxes that only alias another value.

    A node has a second box if a loop in a layer computes it and the model then assigns it a name.
    """
    boxes = {node: [Box("input", node.attrs.name, [node])] for node in nodes if node.op == "input"}
    aliases = []
    for name, node, (kind, _, _, site, loop) in iter_named_tensors(program, nodes):
        is_top_level = kind != "message" and len(site) == 1
        if node.domain is None or (node.static and not is_top_level):
            continue
        box = boxes.setdefault(node, [Box("inner", name, [node], site, loop)])[-1]
        role: Role = "output" if kind == "output" else "value"
        if box.kind != "inner":
            if role == "output":
                aliases.append(Box(role, name, [node], site, None, {box: frozenset()}))
        elif is_top_level and box.loop == loop:
            box.kind, box.name, box.site = role, name, site
        elif is_top_level:
            boxes[node].append(Box(role, name, [node], site, loop, {box: frozenset()}))
        elif kind == "message" and "." not in box.name:
            box.name = name
    loops = {node.loop: node_boxes[0].loop for node, node_boxes in boxes.items()}
    for carry in (node for node in nodes if node.op == "carry" and node.domain):
        name = program.arena.names.get(carry, "state")
        boxes[carry] = [Box("inner", f"previous {name}", [carry], (), loops.get(carry.loop))]
    return boxes, aliases


def _connect_boxes(program: Program, nodes: list[Node], boxes: dict[Node, list[Box]]) -> None:
    reaching_boxes: dict[Node, dict[Box, Transfers]] = {}
    for node in nodes:
        incoming_transfers: dict[Box, Transfers] = {}
        for source in get_tensor_operands(node):
            for box, transfers in reaching_boxes.get(source, {}).items():
                incoming_transfers[box] = incoming_transfers.get(box, frozenset()) | transfers
        reducer = program.outline.reducers.get(node)
        incoming_transfers = {
            box: _propagate_transfers(node, transfers, reducer)
            for box, transfers in incoming_transfers.items()
        }
        if node in boxes:
            boxes[node][0].sources, incoming_transfers = (
                incoming_transfers,
                {boxes[node][-1]: frozenset()},
            )
        reaching_boxes[node] = incoming_transfers


def _propagate_transfers(node: Node, transfers: Transfers, reducer: str | None) -> Transfers:
    if node.op in ("gather", "segment_reduce", "lstm") and get_root_set(node) is not get_root_set(
        node.args[0]
    ):
        index = node.args[1]
        endpoint = index.op if index.op in ("src", "dst") else "graph"
        if node.op != "gather":
            transfers |= {Transfer("", index, is_reduction=True)}
        elif inverted_reductions := {
            transfer
            for transfer in transfers
            if transfer.is_reduction and transfer.index_node is index
        }:
            transfers = transfers - inverted_reductions | {Transfer(f"per {endpoint}", None)}
        else:
            transfers |= {Transfer("broadcast" if endpoint == "graph" else endpoint, index)}
    if reducer:
        # Use the reducer name: `std` lowers to two sums, and `sum` and `mean` can share a sum.
        new_reductions = {
            edge_transfer
            for edge_transfer in transfers
            if edge_transfer.is_reduction
            and edge_transfer.index_node
            and edge_transfer.index_node.type.endpoints[0] is node.domain
        }
        mean_broadcasts = {
            edge_transfer
            for edge_transfer in transfers
            if edge_transfer.index_node is None and reducer in ("std", "var")
        }
        transfers = transfers - new_reductions - mean_broadcasts | {
            transfer._replace(label=reducer) for transfer in new_reductions
        }
    return transfers


def format_transfers(transfers: Transfers) -> str:
    def iter_labels() -> Iterator[str]:
        for transfer in sorted(
            transfers,
            key=lambda edge_transfer: (
                edge_transfer.is_reduction,
                edge_transfer.label != "src",
                edge_transfer.label,
            ),
        ):
            to_source = (
                transfer.is_reduction and transfer.index_node and transfer.index_node.op == "src"
            )
            yield f"{transfer.label or 'sum'}{' to src' if to_source else ''}"

    return ", ".join(dict.fromkeys(iter_labels()))


def _is_cross_domain(transfers: Transfers) -> bool:
    return any(transfer.index_node for transfer in transfers)


def _remove_intermediate_boxes(boxes: list[Box]) -> list[Box]:
    readers: dict[Box, dict[Box, None]] = {box: {} for box in boxes}
    for box in boxes:
        for source in box.sources:
            readers[source][box] = None
    retained_boxes: list[Box] = []
    retained_keys = set()
    for box in boxes:
        has_cross_domain_source = (
            any(map(_is_cross_domain, box.sources.values())) or box.nodes[0].op == "carry"
        )
        has_cross_domain_reader = any(
            _is_cross_domain(reader.sources[box]) for reader in readers[box]
        )
        if (
            box.kind != "inner"
            or (has_cross_domain_source and has_cross_domain_reader)
            or box.statement_key in retained_keys
        ):
            retained_boxes.append(box)
            retained_keys.add(box.statement_key)
            continue
        for reader in readers[box]:
            outgoing_transfers = reader.sources.pop(box)
            for source, transfers in box.sources.items():
                reader.add_source(source, transfers | outgoing_transfers)
    return retained_boxes


def _merge_loop_iterations(boxes: list[Box]) -> list[Box]:
    first_by_key: dict[object, Box] = {}
    positions: dict[Box, int] = {}
    back_edges = []
    for box in boxes:
        merged_box = first_by_key.setdefault(box.statement_key, box)
        positions.setdefault(merged_box, len(positions))
        sources, box.sources = box.sources, {}
        if merged_box is not box:
            merged_box.nodes += box.nodes
        for source, transfers in (
            (first_by_key[source_box.statement_key], transfers)
            for source_box, transfers in sources.items()
        ):
            if positions[source] < positions[merged_box]:
                merged_box.add_source(source, transfers)
            elif _is_cross_domain(transfers):
                back_edges.append((source, merged_box, transfers))
    # The first iteration already has this arrow, unless the loop state starts as a constant.
    ordered_boxes = list(positions)
    for source, box, transfers in back_edges:
        if all(other.root_set is not source.root_set for other in box.sources):
            preceding_sources = (
                b
                for b in reversed(ordered_boxes[: positions[box]])
                if b.root_set is source.root_set
            )
            box.add_source(
                next((b for b in preceding_sources if b.name == source.name), source), transfers
            )
    return ordered_boxes
