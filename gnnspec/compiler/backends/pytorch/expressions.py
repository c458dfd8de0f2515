"""Lowers each op to a Python expression. Text from a spec is only ever emitted through `ascii`."""

import re
from collections.abc import Callable

from gnnspec.compiler.ir.builder import is_literal
from gnnspec.compiler.ir.node import TIME, Node
from gnnspec.compiler.ir.ops import ELEMENTWISE
from gnnspec.compiler.ir.ops.grouped import GROUPED_OPS
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.sets import format_set, is_periodic

_PRECEDENCE = {
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), 1),
    **{"or": 2, "and": 3, "add": 4, "sub": 4, "mul": 5, "div": 5, "neg": 6, "not": 6, "pow": 7},
}
ATOM = 9
"""The precedence of an expression that needs no parentheses."""


def format_literal(value: object) -> str:
    text = ascii(value)
    return f'"{text[1:-1]}"' if re.fullmatch(r"'[^'\"\\]*'", text) else text


def list_emitted_operands(node: Node) -> list[Node]:
    """The operands that the emitted expression refers to."""
    match node.op:
        case "input" | "edges" | "batch" | "sparse" | "carry" | "step":
            return []
        case "relabel" | "rows_of_steps" | "steps_of_rows" | "rows_of_table" | "class_index":
            return [node.args[0]]
        case "between":
            edges, *endpoints = node.args
            pairs = zip(endpoints, edges.type.endpoints, strict=True)
            return [
                edges,
                *(
                    endpoint_operand
                    for endpoint_operand, default_operand in pairs
                    if endpoint_operand is not default_operand
                ),
            ]
    return [operand for operand in node.args if not is_literal(operand, node)]


class ExpressionEmitter:
    """`find_name` returns the variable that already holds a node, if there is one."""

    def __init__(
        self, program: Program | None, find_name: Callable[[Node], str | None], dtype: str
    ) -> None:
        self._program, self.dtype, self._find_name = program, dtype, find_name
        self.products: dict[Node, tuple[Node, Node, Node | None]] = {}

    @property
    def program(self) -> Program:
        assert self._program is not None, "region IR has no ops that refer to a program"
        return self._program

    def emit_operand(self, node: Node, min_precedence: int = 0) -> str:
        if (name := self._find_name(node)) is not None:
            return name
        text = self.emit_value(node)
        binds_loosely = _PRECEDENCE.get(node.op, ATOM) < min_precedence
        return f"({text})" if binds_loosely and not self._is_linear_with_bias(node) else text

    def emit_value(self, node: Node) -> str:
        if node in self.products:
            operands = ", ".join(map(self.emit_operand, filter(None, self.products[node])))
            return f"{self.emit_operand(node.args[1])}.spmm({operands})"
        if self._is_linear_with_bias(node):
            operands = ", ".join(map(self.emit_operand, (*node.args[0].args, node.args[1])))
            return f"F.linear({operands})"
        lowering = LOWERINGS[node.op]
        template = lowering if isinstance(lowering, str) else lowering(self, node)
        emitted_operands = list_emitted_operands(node)
        args = [
            self._emit_elementwise_operand(node, position)
            if node.op in ELEMENTWISE
            else self.emit_operand(arg, ATOM * template.startswith(f"{{{position}}}"))
            if arg in emitted_operands
            else ""
            for position, arg in enumerate(node.args)
        ]
        attributes = {name: format_literal(x) for name, x in node.attrs._asdict().items()}
        return template.format(*args, **attributes | {"float": self.dtype, "all": ", ".join(args)})

    def emit_size(self, size: int) -> str:
        if size != TIME:
            return str(size)
        timed_input = next(entry for entry in self.program.interface.inputs if entry.timed)
        return f"feed[{_escape_literal(timed_input.name)}].shape[1]"

    def _is_linear_with_bias(self, node: Node) -> bool:
        if node.op != "add" or node.args[0].op != "linear" or self._find_name(node.args[0]):
            return False
        return node.args[1].domain is None and node.args[1].shape == node.shape[-1:] != (1,)

    def _emit_elementwise_operand(self, node: Node, index: int) -> str:
        arg, level = node.args[index], _PRECEDENCE.get(node.op, ATOM * (node.op == "detach"))
        if is_literal(arg, node):
            number = repr(arg.attrs.value)
            return f"({number})" if node.op == "pow" and arg.attrs.value < 0 else number
        # Right operands, comparisons and powers do not associate.
        binds_tighter = 0 < level < ATOM and (index > 0 or level in (1, 7))
        return self.emit_operand(arg, level + binds_tighter)


def _escape_literal(value: object) -> str:
    """A literal for use inside a template."""
    return format_literal(value).replace("{", "{{").replace("}", "}}")


def _lower_edges(emitter: ExpressionEmitter, node: Node) -> str:
    if all(entry.name != f"{node.attrs.name}.index" for entry in emitter.program.interface.inputs):
        return "input_graph.get_domain({name})"
    endpoints = ", ".join(_escape_literal(endpoint.attrs.name) for endpoint in node.args)
    return f"input_graph.get_edges({{name}}, {endpoints})"


def _lower_between(emitter: ExpressionEmitter, node: Node) -> str:
    pairs = enumerate(zip(node.args[1:], node.args[0].type.endpoints, strict=True), 1)
    endpoints = (
        "None" if operand is default_operand else f"{{{position}}}"
        for position, (operand, default_operand) in pairs
    )
    return f"{{0}}.between({', '.join(endpoints)})"


def _lower_reshape(emitter: ExpressionEmitter, node: Node) -> str:
    """Never infers the row count from -1, which is ambiguous for an empty tensor."""
    input_shape, output_shape, first_axis = node.args[0].shape, node.shape, 1
    if node.domain is None:
        return f"{{0}}.reshape({', '.join(map(str, output_shape))})"
    if not input_shape:
        return "{0}.unsqueeze(1)"
    if output_shape[0] == TIME:
        input_shape, output_shape, first_axis = input_shape[1:], output_shape[1:], 2
    flat_expression = "{0}" if len(input_shape) == 1 else f"{{0}}.flatten({first_axis})"
    return (
        flat_expression
        if len(output_shape) == 1
        else f"{flat_expression}.unflatten({first_axis}, {output_shape})"
    )


def _lower_expand(emitter: ExpressionEmitter, node: Node) -> str:
    sizes = ["-1"] * (node.domain is not None) + list(map(emitter.emit_size, node.shape))
    return f"{{0}}.expand({', '.join(sizes)})"


def _lower_slice(emitter: ExpressionEmitter, node: Node) -> str:
    axis, start, stop = node.attrs
    return f"{{0}}[..., {start or ''}:{stop}{', :' * (-axis - 1)}]"


def _lower_reduce_axis(emitter: ExpressionEmitter, node: Node) -> str:
    method = {"sum": "sum", "max": "amax", "min": "amin"}[node.attrs.reducer]
    return f"{{0}}.{method}({{axis}}, keepdim=True)"


def _lower_grouped(emitter: ExpressionEmitter, node: Node) -> str:
    skips_source = node.attrs.has_target and not node.attrs.has_source
    return f"ops.{node.op}({'{0}, {1}, {2}, target={3}' if skips_source else '{all}'})"


def _lower_batch_norm(emitter: ExpressionEmitter, node: Node) -> str:
    """Reads the `training` flag of the submodule that holds the running statistics."""
    assert node.domain is not None
    running_mean = emitter.program.weights[node.args[3].attrs.number].name
    mode = ".".join(["self", *running_mean.split(".")[:-1], "training"])
    mask = f"graph.row_masks.get({_escape_literal(format_set(node.domain))})"
    return f"ops.batch_norm({{all}}, {{eps}}, {{momentum}}, {mode}, {mask})"


LOWERINGS: dict[str, str | Callable[[ExpressionEmitter, Node], str]] = {
    # A template, or a function that returns one. Its fields are the operands by position, the
    # attributes by name, `all` for every operand, and `float` for the model's dtype.
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"},
    **{"pow": "{0} ** {1}", "neg": "-{0}", "and": "{0} & {1}", "or": "{0} | {1}", "not": "~{0}"},
    **{"lt": "{0} < {1}", "le": "{0} <= {1}", "gt": "{0} > {1}", "ge": "{0} >= {1}"},
    **{"eq": "{0} == {1}", "ne": "{0} != {1}", "detach": "{0}.detach()"},
    **{op: f"torch.{op}({{all}})" for op in ("abs", "sign", "floor", "ceil", "where", "matmul")},
    **{op: f"torch.{op}({{0}})" for op in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "erf")},
    **{op: f"torch.{op}({{0}})" for op in ("atan", "tanh", "sigmoid", "relu")},
    "leaky_relu": "F.leaky_relu({0}, {slope})",
    "elu": "F.elu({0}, {alpha})",
    "softplus": "F.softplus({0})",
    "maximum": "ops.maximum({0}, {1})",
    "minimum": "ops.minimum({0}, {1})",
    # Sets and indices.
    "global": 'input_graph.get_domain("global")',
    "nodes": "input_graph.get_domain({name})",
    "edges": _lower_edges,
    **{
        op: f"{{0}}.{op}" for op in ("self_loops", "undirected", "src", "dst", "origin", "opposite")
    },
    **{op: f"{{0}}.{op}({{1}})" for op in ("compose", "complete", "select")},
    "radius": lambda _, node: f"ops.radius({{0}}, {{1}}, {{cutoff}}{', {2}' * is_periodic(node)})",
    "nearest": "ops.nearest({0}, {1}, {k})",
    "edge_pairs": "{0}.pairs",
    "pair": "{0}.index",
    "image_shift": "{0}.shift",
    "reverse": "{0}.reverse()",
    "between": _lower_between,
    "batch": lambda _, node: (
        f"input_graph.get_batch_index({_escape_literal(node.args[0].attrs.name)})"
    ),
    "chain": "{0}.chain({1})",
    "class_index": lambda _, node: f"Index({{0}}, {node.target.attrs.class_count}, {{float}})",
    # Leaf nodes.
    "input": "feed[{name}]",
    "sparse": lambda _, node: f"feed[{_escape_literal('sparse ' + node.args[0].attrs.name)}]",
    "weight": lambda emitter, node: f"self.{emitter.program.weights[node.attrs.number].name}",
    "constant": lambda _, node: (
        f"input_graph.make_constant({', '.join(['{value}', *map(str, node.shape)])})"
    ),
    "require": "ops.require({0}, {message})",
    # Between domains.
    "broadcast": "{1}.broadcast({0})",
    "row_sum": "{0}.sum(0)",
    "common_offset": "ops.find_common_offset({0})",
    "outer_sum": "ops.outer_sum({0}, {1})",
    **dict.fromkeys(GROUPED_OPS, _lower_grouped),
    "gather": "{1}.gather({0})",
    "segment_reduce": lambda _, node: f"{{1}}.{node.attrs.reducer}({{0}})",
    "degree": "{0}.degree",
    "rank": "{1}.rank({0})",
    "lstm": "{1}.lstm({0}, {2}, {3}, {4})",
    **dict.fromkeys(("relabel", "rows_of_table", "table_of_rows"), "{0}"),
    "prefix": "{1}.prefix({0})",
    "pad_rows": "{1}.pad_rows({0})",
    "pad_loops": "{2}.pad_loops({0}, {1})",
    "rows_of_steps": "{0}.flatten(0, 1)",
    "steps_of_rows": lambda emitter, _: f"{{0}}.unflatten(0, (-1, {emitter.emit_size(TIME)}))",
    # Within a row.
    "cast": lambda _, node: "{0}.to({float})" if node.attrs.dtype == "float" else "{0}.long()",
    "expand": _lower_expand,
    "reshape": _lower_reshape,
    "slice": _lower_slice,
    "pad": lambda _, node: (
        f"F.pad({{0}}, ({'0, 0, ' * (-node.attrs.axis - 1)}{{before}}, {{after}}))"
    ),
    "concat": "torch.cat([{all}], {axis})",
    "split": "{0}.split({sizes}, -1)",
    "item": "{0}[{position}]",
    "transpose": "{0}.transpose(-1, -2)",
    "reduce_axis": _lower_reduce_axis,
    "linear": "F.linear({0}, {1})",
    "embed": "ops.embed({0}, {1})",
    "to_class": "{0}[..., 0]",
    "one_hot": lambda _, node: f"F.one_hot({{0}}, {node.shape[0]}).to({{float}})",
    "flip": "{0}.flip(1)",
    "delay": "ops.delay({0}, {steps})",
    "last": lambda _, node: "ops.last({0}, {offset})" if node.attrs.offset else "{0}[:, -1]",
    "convolve": "ops.convolve({0}, {1}, {dilation})",
    # Training.
    "training": "self._anchor.new_full((1,), self.training, dtype=torch.bool)",
    "dropout": "ops.dropout({0}, {rate}, self.training)",
    "dropout_keys": lambda _, node: (
        f"ops.draw_dropout_keys({'{0}.count' if node.args else 1}, self._anchor, self.training)"
    ),
    "apply_dropout": "ops.apply_dropout({0}, {1}, {rate})",
    "normal": "ops.draw_normal({0}, self.training)",
    "uniform": "ops.draw_uniform({0}, self.training)",
    "permutation": "ops.draw_permutation({all}, training=self.training)",
    "batch_norm": _lower_batch_norm,
}
