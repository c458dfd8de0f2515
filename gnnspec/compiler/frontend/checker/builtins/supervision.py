"""Built-ins whose values are inputs that training and prediction fill: query pairs and labels."""

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.builtins.registry import CallContext, Edges, Number, builtin
from gnnspec.compiler.frontend.checker.values import Operand, is_tensor
from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.registry import make_node
from gnnspec.runtime.derived_inputs import INVERSE, KNOWN_SUFFIX, get_source_tensor


@builtin
def pairs(call: CallContext, edges: Edges, by: Operand | None = None) -> Node:
    """The node pairs to score as links of a declared edge set: the input `EDGES.pairs.index`.

    With `by`, a class attribute of `edges`, each pair has that attribute and the flag `inverse`.
    """
    if edges.op != "edges":
        raise coercion.make_type_error(call.arguments["edges"], "a declared edge set")
    name = f"{edges.attrs.name}.pairs"
    queries = make_node("edges", *edges.args, attrs=(name, False))
    if by is None or by.value is None:
        return queries
    relation = by.value
    is_attribute = is_tensor(relation) and relation.op == "input" and relation.domain is edges
    if not (is_attribute and is_tensor(relation) and relation.type.dtype == "class"):
        help_text = f"declare `relation: class` on `{edges.attrs.name}`"
        raise coercion.make_type_error(by, f"a class attribute of `{edges.attrs.name}`", help_text)
    attribute = relation.attrs.name.partition(".")[2]
    if get_source_tensor(f"{name}.{attribute}") != relation.attrs.name:
        help_text = f'rename it and bind the column: `relation: class from "{attribute}"`'
        raise call.make_error(
            "reserved", "by", f"a relation cannot be called `{attribute}`", help_text
        )
    if call.state.relations.setdefault(queries, (relation, by.span))[0] is not relation:
        message = f"the pairs of `{edges.attrs.name}` already have another relation"
        raise call.make_error("duplicate", "by", message)
    attributes = {attribute: relation.attrs[1:], INVERSE: ((1,), "bool", 0)}
    for identifier, fields in attributes.items():
        value = make_node("input", queries, attrs=(f"{name}.{identifier}", *fields))
        for frame in call.frame.walk_stack():
            frame.values.setdefault((queries, identifier), value)
    return queries


@builtin
def known(call: CallContext, label: Operand, hide: Number = 0.5) -> Node:
    """The training labels of a target, as an input that is 0 on the rows being scored.

    A class is one-hot, a `bool` is 1 or -1, and a number is standardized. Each epoch hides the
    fraction `hide` of the training labels, and scores those rows only.
    """
    target = coercion.to_any_tensor(label)
    if target.op != "input" or target.args[0].op != "nodes" or target.type.timed:
        raise coercion.make_type_error(label, "a declared node attribute with no time axis")
    if not 0 < hide < 1:
        raise call.make_error("out-of-range", "hide", f"`hide` must be in (0, 1), got {hide}")
    domain, name = target.args[0], target.attrs.name + KNOWN_SUFFIX
    if any(x.domain is domain and hide != other for x, (other, _) in call.state.known.items()):
        message = (
            f"every `known` on `{domain.attrs.name}` must have the same `hide`"
            f", but {hide} differs from an earlier value"
        )
        raise call.make_error("arguments", "hide", message)
    call.state.known[target] = float(hide), label.span
    if class_count := target.type.class_count:
        codes = make_node("input", domain, attrs=(name, (), "class", class_count + 1))
        return builder.slice_axis(make_node("one_hot", codes), -1, 0, class_count)
    values = make_node("input", domain, attrs=(name, target.shape, "float", 0))
    call.state.standardized.add(values)
    mean, scale = (
        (0.5, 0.5)
        if target.type.dtype == "bool"
        else call.state.get_scaling_buffers(target, call.span)
    )
    imputed_values = builder.where(builder.apply("eq", values, values), values, mean)
    return builder.div(builder.sub(imputed_values, mean), scale)
