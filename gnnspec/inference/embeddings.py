"""Adds outputs for the learned representations that a model's predictions are decoded from."""

from dataclasses import replace

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.sets import format_set, is_edge_set
from gnnspec.compiler.passes.sampling.pools import find_learned_nodes
from gnnspec.core.schema import Target
from gnnspec.errors import GnnspecError
from gnnspec.runtime.interface import Output


def add_embedding_outputs(program: Program) -> Program:
    """Add an output `embedding` for each target set, or for each endpoint set of a link."""
    learned_nodes = find_learned_nodes(program)
    embeddings: dict[str, Node] = {}
    for target in program.targets:
        embeddings = (
            _find_embeddings(program.outputs[target.output], target, learned_nodes) | embeddings
        )
    if not embeddings:
        raise GnnspecError(
            f"`{program.name}` has no hidden layer that a target is decoded from\n"
            "help: declare the value as an `output`, which `predict` always writes"
        )
    outputs, output_specs = dict(program.outputs), list(program.interface.outputs)
    for set_name, value in embeddings.items():
        name = "embedding"
        while name in outputs:
            name = f"{set_name}_{name}"
        outputs[name] = value
        output_specs.append(Output(name, set_name, "float32", value.type.features))
    interface = replace(program.interface, outputs=tuple(output_specs))
    return replace(program, outputs=outputs, interface=interface)


def _find_embeddings(output: Node, target: Target, learned_nodes: set[Node]) -> dict[str, Node]:
    """Return the deepest input of a linear layer, or the deepest value that pairs gather."""
    depths: dict[Node, int] = {}
    candidates = []
    for node in sort_topologically([output]):
        depths[node] = max((depths[x] for x in node.args), default=0) + (node.op == "linear")
        if target.attribute:
            is_decoder = node.op == "linear" and node.domain is output.domain
        else:
            is_decoder = node.op == "gather" and node.domain is output.domain
        if is_decoder and (value := node.args[0]) in learned_nodes and value.loop is None:
            candidates.append(value)
    return {
        format_set(value.domain): value
        for value in sorted(candidates, key=lambda x: (depths[x], x.type.width))
        if value.domain and not value.type.timed
        if target.attribute or not is_edge_set(value.domain)
    }
