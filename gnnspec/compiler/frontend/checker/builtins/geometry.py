"""Built-ins on positions and vectors."""

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.builtins.registry import (
    CallContext,
    Edges,
    Number,
    Size,
    Tensor,
    builtin,
)
from gnnspec.compiler.frontend.checker.values import Operand, describe_domain
from gnnspec.compiler.ir import builder, sets
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.printer import format_shape
from gnnspec.compiler.ir.registry import make_node

_MAX_CELL_DIMENSIONS = 3


def _build_search_operands(call: CallContext, x: Node) -> list[Node]:
    """Return the positions `x` and the graph index of their nodes."""
    argument = call.quote_argument("x")
    if x.domain is None or x.domain.op == "global" or sets.is_edge_set(x.domain):
        message = f"`{call.name}` needs positions on nodes, but {argument} "
        message += f"{'has' if x.domain else 'is'} {describe_domain(x.domain)}"
        raise call.make_error("domain-mismatch", "x", message)
    if len(x.shape) != 1:
        message = f"`{call.name}` needs one vector per node, but {argument} has shape"
        help_text = "search inside `scan`, or on `last(x)`" if x.type.timed else "`flatten` it"
        raise call.make_error(
            "shape-mismatch", "x", f"{message} {format_shape(x.shape)}", help_text
        )
    return [x, sets.build_graph_index(x.domain)]


def _coerce_cell(call: CallContext, cell: Operand, size: int) -> Node:
    graphs = make_node("global")
    matrix = coercion.coerce_to_domain(coercion.to_float_tensor(cell), graphs, cell.span, "`cell`")
    if size > _MAX_CELL_DIMENSIONS:
        message = f"a periodic cell has at most {_MAX_CELL_DIMENSIONS} dimensions, got {size}"
        raise call.make_error("shape-mismatch", "x", message)
    if matrix.shape != (size, size):
        raise call.make_error(
            "shape-mismatch",
            "cell",
            f"`cell` must have shape [{size}, {size}], but {cell.quoted} has shape"
            f" {format_shape(matrix.shape)}",
            f"its rows are the lattice vectors; for a box, write `eye({size}) * LENGTHS`",
        )
    return builder.broadcast(matrix, graphs)


@builtin
def radius(call: CallContext, x: Tensor, cutoff: Number, cell: Operand | None = None) -> Node:
    """Edges between the nodes of a graph that are nearer than `cutoff`, without self-loops. With
    `cell`, each periodic image is an edge; its rows are lattice vectors, or 0 if not periodic."""
    operands = _build_search_operands(call, x)
    if not 1e-30 < cutoff < 1e30:
        raise call.make_error("out-of-range", "cutoff", f"`cutoff` must be positive, got {cutoff}")
    if cell is not None and cell.value is not None:
        operands.append(_coerce_cell(call, cell, x.shape[0]))
    return make_node("radius", *operands, attrs=(float(cutoff),))


@builtin
def nearest(call: CallContext, x: Tensor, k: Size) -> Node:
    """Edges to each node from the `k` nearest others in its graph. Ties are broken by row index."""
    return make_node("nearest", *_build_search_operands(call, x), attrs=(k,))


@builtin
def displacement(call: CallContext, edges: Edges) -> Node:
    """On edges from `radius` or `nearest`: the target's position minus that of the source's
    periodic image. It is differentiable in the positions and the cell."""
    ancestors = sets.list_ancestors(edges)
    if (search := ancestors[-1]).op not in sets.SEARCH_OPS:
        help_text = "on other edges, write `x[EDGES.dst] - x[EDGES.src]`"
        raise coercion.make_type_error(
            call.arguments["edges"], "edges from `radius` or `nearest`", help_text
        )

    def gather_positions(endpoint: Node) -> Node:
        positions = sets.move_to_domain(search.args[0], endpoint.target)
        assert positions is not None
        return builder.gather(positions, endpoint)

    difference = builder.sub(*(gather_positions(make_node(op, edges)) for op in ("dst", "src")))
    if not sets.is_periodic(search):
        return difference
    if any(ancestor.op == "undirected" for ancestor in ancestors):
        message = "`undirected` merges the periodic images of a pair, which differ in displacement"
        help_text = "`radius` already has an edge in each direction"
        raise call.make_error("domain-mismatch", "edges", message, help_text)
    shift = sets.move_to_domain(make_node("image_shift", search), edges, builder.constant(0))
    cell = sets.move_to_domain(search.args[2], edges)
    assert shift is not None and cell is not None
    terms = builder.mul(builder.reshape(shift, (*shift.shape, 1)), cell)
    offset = builder.reshape(builder.reduce_axis(terms, "sum", -2), shift.shape)
    is_reversed = sum(ancestor.op == "reverse" for ancestor in ancestors) % 2
    return builder.apply("add" if is_reversed else "sub", difference, offset)
