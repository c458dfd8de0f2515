"""Factorizes a link score into a query and a candidate, so that ranking is one matrix product.

The score must be affine in values that depend on the ranked endpoint alone. The query is then its
gradient with respect to those values. The constant term is omitted, since it changes no rank.
"""

from dataclasses import replace
from typing import Literal

from gnnspec.compiler.ir import builder, sets
from gnnspec.compiler.ir.autodiff import build_gradients
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.ops import ROWWISE
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.registry import make_node
from gnnspec.core.schema import Target
from gnnspec.runtime.interface import Interface, Output

Endpoint = Literal["src", "dst"]

_ADDITIVE_OPS = ("add", "sub", "neg", "concat", "reshape", "slice", "pad", "expand", "transpose")
_PRODUCT_OPS = ("mul", "linear", "matmul")


def build_factor_program(program: Program, target: Target, has_src: bool) -> Program | None:
    """Replace the outputs by `dst.query` and `dst.candidates`, and those of `src` if `has_src`.

    The `minimize` terms are kept. Returns None if the score cannot be factorized.
    """
    outputs = {name: program.outputs[name] for name in program.settings.loss_terms}
    endpoints: tuple[Endpoint, ...] = ("dst", "src") if has_src else ("dst",)
    with program.arena.activate():
        for endpoint in endpoints:
            if (factors := factorize_score(program.outputs[target.output], endpoint)) is None:
                return None
            outputs[f"{endpoint}.query"], outputs[f"{endpoint}.candidates"] = factors
    output_specs = tuple(
        Output(name, sets.format_set(x.domain), "float32", x.type.features, x.type.timed)
        for name, x in outputs.items()
        if x.domain
    )
    interface = Interface(program.interface.inputs, output_specs)
    return replace(program, outputs=outputs, interface=interface, targets=())


def factorize_score(score: Node, endpoint: Endpoint) -> tuple[Node, Node] | None:
    """Return a query for each pair that does not read `endpoint`, and a vector for each node."""
    pairs = score.domain
    assert pairs is not None
    index = make_node(endpoint, pairs)
    reads_pairs, reads_endpoint = {pairs}, {index}
    on_nodes: dict[Node, Node] = {}
    """For each value that depends on the endpoint alone, the same value for every node."""
    sources: dict[Node, None] = {}

    def move_to_nodes(x: Node) -> Node | None:
        if x.op == "broadcast" and x.args[0] not in reads_pairs:
            return builder.broadcast(x.args[0], index.target)
        return x if x.domain is None and x not in reads_pairs else on_nodes.get(x)

    for node in sort_topologically([score]):
        if reads_pairs.isdisjoint(node.args):
            continue
        reads_pairs.add(node)
        if node.type.dtype == "set" or node.type.timed:
            return None
        if reads_endpoint.isdisjoint(node.args):
            continue
        reads_endpoint.add(node)
        operands = [x for x in map(move_to_nodes, node.args) if x is not None]
        if node.op == "gather" and node.args[1] is index and node.args[0] not in reads_pairs:
            on_nodes[node] = node.args[0]
        elif len(operands) == len(node.args) and (node.op in ROWWISE or node.op == "dropout"):
            on_nodes[node] = make_node(node.op, *operands, attrs=node.attrs)
        elif _is_affine(node, [x in reads_endpoint for x in node.args]):
            sources |= dict.fromkeys(x for x in node.args if x in on_nodes)
        else:
            return None
    if score in on_nodes:
        sources[score] = None
    if not sources:
        return None
    gradients = build_gradients([(score, builder.fill(1, score.type))], sources)
    return (
        builder.concat([builder.flatten(gradient) for gradient in gradients.values()]),
        builder.concat([builder.flatten(on_nodes[source]) for source in gradients]),
    )


def _is_affine(node: Node, is_variable: list[bool]) -> bool:
    """Whether `node` is jointly affine in the operands that `is_variable` marks."""
    if node.type.dtype != "float":
        return False
    match node.op:
        case "reduce_axis":
            return bool(node.attrs.reducer == "sum")
        case "div":
            return not is_variable[1]
        case "where":
            return not is_variable[0]
        case op if op in _PRODUCT_OPS:
            return sum(is_variable) == 1
    return node.op in (*_ADDITIVE_OPS, "dropout")
