"""Converts each syntax tree node to a layout."""

from collections.abc import Sequence

from gnnspec.compiler.frontend.syntax import tree
from gnnspec.tools.formatter.layout import LINE, Group, IfBreak, Indented, Layout
from gnnspec.tools.formatter.sequences import SequencePrinter

_PRECEDENCE_GROUPS = {
    "+": "sum",
    "-": "sum",
    **dict.fromkeys(("*", "/", "//", "%", "@"), "product"),
}


def _get_precedence_group(expression: tree.Binary) -> str:
    return _PRECEDENCE_GROUPS.get(expression.operator, expression.operator)


def _needs_blank_line(previous_node: tree.Syntax, next_node: tree.Syntax) -> bool:
    return type(previous_node) is not type(next_node) or not isinstance(
        previous_node, tree.Use | tree.Const
    )


class Printer(SequencePrinter):
    def format_file(self, file: tree.File) -> Layout:
        lines = self.format_lines(
            file.declarations, self.format_declaration, len(self.code), _needs_blank_line
        )
        return [lines[1:], LINE] if lines else ""

    def format_declaration(self, node: tree.Syntax) -> Layout:
        match node:
            case tree.Use():
                module = ".".join(name.text for name in node.module)
                return [
                    f"use {module} ",
                    self.format_bracketed_list("()", node.names, self.format_expression, 0),
                ]
            case tree.Const():
                return [f"const {node.name.text} = ", self.format_expression(node.value)]
            case tree.Graph():
                return [
                    "graph ",
                    self.format_block(node.sets, self._format_set_declaration, node.span.start),
                ]
            case tree.Train():
                return [
                    "train ",
                    self.format_block(node.entries, self._format_train_entry, node.span.start),
                ]
        assert isinstance(node, tree.Definition)
        is_layer = isinstance(node, tree.Layer)
        header: list[Layout] = [f"{'layer' if is_layer else 'model'} {node.name.text}"]
        if is_layer or node.parameters:
            header.append(
                self.format_bracketed_list(
                    "()", node.parameters, self._format_parameter, node.span.start
                )
            )
        return [header, self._format_body(node.body, (node.name, *node.parameters)[-1])]

    def _format_set_declaration(self, node: tree.Set) -> Layout:
        is_global = node.span.start == node.name.span.start
        header = (
            "global" if is_global else f"{'edge' if node.endpoints else 'node'} {node.name.text}"
        )
        if node.endpoints:
            source, target = node.endpoints
            header += f": {source.text} {'--' if node.undirected else '->'} {target.text}"
        if node.key:
            header += f" from {node.key.span.text}"
        if node.at:
            header += f" at {node.at.span.text}"
        value: Layout = [" = ", self.format_expression(node.definition)] if node.definition else ""
        if not node.attributes:
            return [header + " {}" * is_global, value]
        # Keep one attribute per line if the source has a line break before the last attribute.
        brace = self.code.index("{", (node.at or node.key or node.name).span.end)
        force_break = "\n" in self.code[brace : node.attributes[-1].span.start]
        attributes = self.format_braces(
            node.attributes, self._format_attribute, brace, IfBreak(flat=",")
        )
        return [header, " ", Group(attributes, force_break), value]

    def _format_attribute(self, node: tree.Attribute) -> Layout:
        sizes = self.format_expression(node.sizes) if node.sizes else ""
        columns: Layout = [" from ", self.format_expression(node.columns)] if node.columns else ""
        value: Layout = [" = ", self.format_expression(node.definition)] if node.definition else ""
        return [f"{node.name.text}: {node.kind.text}", sizes, columns, value]

    def _format_parameter(self, node: tree.Parameter) -> Layout:
        return [
            node.name.text,
            [" = ", self.format_expression(node.default)] if node.default else "",
        ]

    def _format_train_entry(self, node: tree.Predict | tree.Minimize | tree.Setting) -> Layout:
        if isinstance(node, tree.Minimize):
            return ["minimize ", self.format_expression(node.value)]
        if isinstance(node, tree.Predict):
            return ["predict ", self.format_expression(node.target), f" from {node.output.text}"]
        return [f"{node.name.text} = ", self.format_expression(node.value)]

    def _format_body(
        self, statements: Sequence[tree.Statement], header: tree.Syntax | int
    ) -> Layout:
        header_end = header if isinstance(header, int) else header.span.end
        return [" ", self.format_block(statements, self.format_statement, header_end)]

    def format_statement(self, node: tree.Statement) -> Layout:
        keyword = type(node).__name__.lower()
        match node:
            case tree.Assign():
                targets = self._format_names(node.targets)
                return [targets, f" {node.operator} ", self.format_expression(node.value)]
            case tree.Command():
                return self.format_expression(node.call)
            case tree.Output():
                return [f"output {node.name.text} = ", self.format_expression(node.value)]
            case tree.Return() | tree.Message() | tree.Update():
                return [f"{keyword} ", self.format_expression(node.value)]
            case tree.Order():
                return ["order ", self.format_expression(node.stages)]
            case tree.Aggregate():
                name = f" as {node.name.text}" if node.name else ""
                return ["aggregate ", self.format_expression(node.reducers), name]
            case tree.Repeat():
                header = ["repeat ", self.format_expression(node.count), " shared" * node.shared]
                return [header, self._format_body(node.body, node.count)]
            case tree.For():
                header = [
                    "for ",
                    self._format_names(node.names),
                    " in ",
                    self.format_expression(node.iterable),
                ]
                return [header, self._format_body(node.body, node.iterable)]
            case tree.If():
                return self._format_if(node)
            case tree.Converge() if node.arguments:
                arguments = self.format_bracketed_list(
                    "()", node.arguments, self._format_argument, 0
                )
                return [keyword, arguments, self._format_body(node.body, node.arguments[-1])]
        assert isinstance(node, tree.Scan | tree.Converge)
        return [keyword, self._format_body(node.body, node.span.start)]

    def _format_if(self, node: tree.If) -> Layout:
        layouts = [
            "if ",
            self.format_expression(node.condition),
            self._format_body(node.body, node.condition),
        ]
        if not node.else_body:
            return layouts
        if node.else_body[0].span.end == node.span.end:
            return [layouts, " else ", self.format_statement(node.else_body[0])]
        return [layouts, " else", self._format_body(node.else_body, 0)]

    def _format_names(self, names: Sequence[tree.Name | tree.Field]) -> Layout:
        return [[", " * (index > 0), self.format_expression(x)] for index, x in enumerate(names)]

    def _format_argument(self, node: tree.Argument) -> Layout:
        return [f"{node.name.text} = " if node.name else "", self.format_expression(node.value)]

    def format_expression(self, node: tree.Expression) -> Layout:
        match node:
            case tree.Binary():
                first, continuation = self._format_operator_chain(node)
                return Group([first, Indented(continuation)])
            case tree.Unary():
                return [
                    "not " if node.operator == "not" else "-",
                    self.format_expression(node.operand),
                ]
            case tree.Field():
                return [self.format_expression(node.owner), f".{node.name.text}"]
            case tree.Call():
                callee, after = self.format_expression(node.callee), node.callee.span.end
                return [
                    callee,
                    self.format_bracketed_list("()", node.arguments, self._format_argument, after),
                ]
            case tree.Index():
                value = self.format_expression(node.value)
                if len(node.subscripts) == 1:
                    return [value, "[", self.format_expression(node.subscripts[0]), "]"]
                return [
                    value,
                    self.format_bracketed_list("[]", node.subscripts, self.format_expression, 0),
                ]
            case tree.Slice():
                start, stop = (
                    self.format_expression(x) if x else "" for x in (node.start, node.stop)
                )
                return [start, ":", stop]
            case tree.List():
                return self.format_bracketed_list(
                    "[]", node.items, self.format_expression, node.span.start
                )
            case tree.Group():
                return self.format_bracketed_list(
                    "()", [node.inner], self._format_inner_expression, 0, comma=""
                )
            case tree.Comprehension():
                return self._format_comprehension(node)
            case tree.Pass():
                return [
                    "pass ",
                    self.format_expression(node.edges),
                    self._format_body(node.body, node.edges),
                ]
        return node.span.text

    def _format_inner_expression(self, node: tree.Expression) -> Layout:
        """Adds no indentation, because the enclosing parentheses already indent `node`."""
        return (
            list(self._format_operator_chain(node))
            if isinstance(node, tree.Binary)
            else self.format_expression(node)
        )

    def _format_operator_chain(self, node: tree.Binary) -> tuple[Layout, Layout]:
        """Return the first operand, and the remainder with a `Break` before each operator."""
        operations = [node]
        while isinstance(left := operations[-1].left, tree.Binary) and _get_precedence_group(
            left
        ) == _get_precedence_group(node):
            operations.append(left)
        first = self.format_expression(operations[-1].left)
        continuation: list[Layout] = []
        for operation in reversed(operations):
            start = operation.right.span.start
            continuation += (
                self.take_trailing_comment(start),
                self.take_standalone_comments(start),
                LINE,
            )
            continuation += f"{operation.operator} ", self.format_expression(operation.right)
        return first, continuation

    def _format_comprehension(self, node: tree.Comprehension) -> Layout:
        def format_clause(clause_node: tree.Expression) -> Layout:
            if clause_node is node.iterable:
                return [
                    "for ",
                    self._format_names(node.names),
                    " in ",
                    self.format_expression(clause_node),
                ]
            return [
                "if " if clause_node is node.condition else "",
                self.format_expression(clause_node),
            ]

        clauses = [
            clause_node for clause_node in (node.item, node.iterable, node.condition) if clause_node
        ]
        return self.format_bracketed_list("[]", clauses, format_clause, 0, comma="")
