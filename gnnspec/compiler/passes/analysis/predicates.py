"""Node predicates and helpers shared by the rewrite rules."""

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.ops import ELEMENTWISE
from gnnspec.compiler.ir.registry import Trait, has_trait
from gnnspec.compiler.passes.analysis import rounding
from gnnspec.compiler.passes.rules.registry import SharedNodes

_SEARCH_DEPTH = 6


def is_expanding_index(index: Node) -> bool:
    """Whether gathering by `index` typically outputs many more rows than its input has."""
    return index.op in ("src", "dst", "batch")


def has_high_fan_in(index: Node) -> bool:
    """Whether `index` is an endpoint of an edge set with far more sources than destinations."""
    endpoints = index.args[0].type.endpoints if index.op in ("src", "dst") else ()
    sizes = [getattr(endpoint.attrs, "relative_size", 1) for endpoint in endpoints]
    return bool(sizes) and sizes[0] > sizes[1]


def is_edge_to_graph_index(index: Node) -> bool:
    """Whether `index` maps edges to their graph via their destination nodes."""
    return index.op == "chain" and index.args[0].op == "dst"


def is_expanding_gather(x: Node) -> bool:
    return x.op == "gather" and is_expanding_index(x.args[1])


def is_surjective(index: Node) -> bool:
    return index.op in ("src", "dst") and index.args[0].op == "self_loops"


def is_always_true(condition: Node) -> bool:
    return (
        condition.op == "gt"
        and builder.get_scalar(condition.args[1]) == 0
        and condition.static
        and _is_positive(condition.args[0])
    )


def mask_unreferenced_rows(x: Node, index: Node, fill_value: float) -> Node:
    """Replace the rows of `x` that `index` never references with `fill_value`."""
    if x.domain is None or x.type.dtype != "float" or is_surjective(index):
        return x
    if x.op == "where" and _is_degree_guard(x, index) and x.args[1].type == x.type:
        x = x.args[1]
    return builder.where(builder.is_segment_nonempty(index), x, fill_value)


def _is_degree_guard(where_node: Node, index: Node) -> bool:
    condition = (
        where_node.args[0].args[0] if where_node.args[0].op == "reshape" else where_node.args[0]
    )
    if condition.op != "gt" or builder.get_scalar(condition.args[1]) != 0:
        return False
    return condition.args[0].op == "degree" and condition.args[0].args[0] is index


def may_be_infinite(x: Node, depth: int = _SEARCH_DEPTH) -> bool:
    """Whether `x` is likely to be infinite on an isolated node, as `1 / degree` is."""
    if x.op in ("reshape", "prefix"):
        return may_be_infinite(x.args[0], depth)
    if x.op not in ELEMENTWISE or x.domain is None:
        return False
    if is_partial_op(x):
        return True
    return depth > 0 and any(may_be_infinite(arg, depth - 1) for arg in x.args)


def is_partial_op(x: Node) -> bool:
    """Whether this operation can turn finite operands into an infinite result or gradient."""
    if not has_trait(x, Trait.PARTIAL):
        return False
    if x.op == "exp":
        return not is_softmax_numerator(x)
    return not (x.op in ("div", "sqrt", "rsqrt", "log") and _is_safe_divisor(x.args[-1], x.op))


def is_softmax_numerator(x: Node) -> bool:
    """Whether `x` is `exp(score - segment_max(score))`, whose maximum in each segment is 1."""
    if x.op != "exp" or x.args[0].op != "sub" or x.args[0].args[1].op != "gather":
        return False
    score, (maximum, index) = x.args[0].args[0], x.args[0].args[1].args
    maximum = maximum.args[0] if maximum.op == "detach" else maximum
    return (
        maximum.op == "segment_reduce"
        and maximum.attrs.reducer == "max"
        and maximum.args == (score, index)
    )


def _is_softmax_denominator(x: Node) -> bool:
    return x.op == "segment_reduce" and x.attrs.reducer == "sum" and is_softmax_numerator(x.args[0])


def _is_safe_divisor(x: Node, op: str) -> bool:
    return _is_positive(x) or (op == "div" and bool(builder.get_scalar(x)))


def _is_positive(x: Node) -> bool:
    match x.op:
        case "constant":
            return bool(x.attrs.value > 0)
        case "degree":
            return is_surjective(x.args[0])
        case "segment_reduce":
            return _is_softmax_denominator(x) and is_surjective(x.args[1])
        case "where" if _is_softmax_denominator(x.args[1]):
            return _is_degree_guard(x, x.args[1].args[1]) and _is_positive(x.args[2])
        case "maximum":
            return any(arg.op == "constant" and _is_positive(arg) for arg in x.args)
        case "where" if x.args[0].op == "gt":
            (tested_value, bound), (_, true_value, false_value) = x.args[0].args, x.args
            return (
                tested_value is true_value
                and builder.get_scalar(bound) == 0
                and _is_positive(false_value)
            )
    return False


def is_learned(x: Node, depth: int = _SEARCH_DEPTH) -> bool:
    """Whether `x` is directly derived from weights.

    Only such terms are reassociated. A spec may rely on exact cancellation in `position[src] -
    position[dst] + 1e-8`, but not between two learned linear maps.
    """
    if x.op in ("linear", "weight", "embed"):
        return True
    operands = x.args if x.op in ("add", "sub") else x.args[:1]
    is_transparent = x.op in ("add", "sub", "neg", "gather", "reshape", "slice", "broadcast")
    return is_transparent and depth > 0 and any(is_learned(arg, depth - 1) for arg in operands)


def get_unaligned_operands(x: Node) -> list[Node]:
    """The operands of elementwise `x`, without the size-1 axis that broadcasts over time.

    If operands were recombined with that axis present, it would be treated as a feature axis.
    """

    def drop_time_axis(arg: Node) -> Node:
        if arg.op == "gather":
            return builder.gather(drop_time_axis(arg.args[0]), arg.args[1])
        return builder.reshape(arg, arg.shape[1:])

    return [
        drop_time_axis(a) if x.type.timed and a.domain and not a.type.timed else a for a in x.args
    ]


def match_row_scale(x: Node) -> tuple[Node, Node] | None:
    """Match `x` as `value * scale`, where `scale` is constant along the last axis."""
    if x.op == "mul":
        for value, scale in (get_unaligned_operands(x), reversed(get_unaligned_operands(x))):
            if scale.shape[-1] == 1 and value.shape[-1] == x.shape[-1] and value.domain is x.domain:
                return value, scale
    return None


def collect_factors(x: Node, shared_nodes: SharedNodes) -> list[Node]:
    """Flatten a product into factors, recursing into products that are unshared or of width 1."""
    factors, worklist = list[Node](), [x]
    while worklist:
        node = worklist.pop()
        can_expand = node is x or node not in shared_nodes or node.shape[-1] == 1
        if node.op == "mul" and node.domain and can_expand and len(factors) + len(worklist) < 12:
            worklist += reversed(get_unaligned_operands(node))
        else:
            factors.append(node)
    return factors


def collect_terms(x: Node, shared_nodes: SharedNodes) -> list[tuple[Node, bool]]:
    """Flatten a sum into `(term, is_negated)` pairs, which may be reassociated."""
    terms, worklist = list[tuple[Node, bool]](), [(x, False)]
    while worklist:
        node, is_negated = worklist.pop()
        can_expand = (
            node is x or node not in shared_nodes or all(map(is_expanding_gather, node.args))
        )
        if (
            node.op in ("add", "sub")
            and node.domain
            and can_expand
            and len(terms) + len(worklist) < 24
            and not rounding.may_cancel_exactly(node)
        ):
            left, right = get_unaligned_operands(node)
            worklist += [(right, is_negated != (node.op == "sub")), (left, is_negated)]
        else:
            terms.append((node, is_negated))
    return terms


def build_product(values: list[Node]) -> Node:
    """Multiply `values` in order of increasing width."""
    result, *other_factors = sorted(values, key=lambda value: value.type.width)
    for value in other_factors:
        result = builder.mul(value, result)
    return result


def build_sum(signed_terms: list[tuple[Node, bool]]) -> Node:
    (result, is_negated), *other_terms = sorted(signed_terms, key=lambda term: term[1])
    result = builder.apply("neg", result) if is_negated else result
    for value, is_negated in other_terms:
        result = builder.apply("sub" if is_negated else "add", result, value)
    return result


def broadcast_like(result: Node, original: Node) -> Node:
    """Broadcast `result` to the domain and shape of `original`."""
    result = builder.broadcast(result, original.domain)
    return builder.expand(builder.align_axes(result, original)[0], original.shape)
