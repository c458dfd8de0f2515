"""Converts Lark's parse tree to the syntax tree, with one method per grammar rule."""

import json
from typing import Any

from lark import Token, Tree

from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.frontend.syntax.tree import Expression, Name
from gnnspec.core.diagnostics import Source, Span, make_spec_error

# The children of a bracketed rule, and its closing bracket token.
Enclosed = tuple[tuple[Any, ...], Token]


class TreeBuilder:
    def __init__(self, source: Source) -> None:
        self.source = source

    def build_tree(self, root: Tree[Any]) -> tree.Syntax:
        """Build bottom-up without recursion, because the nesting depth is not validated yet."""
        breadth_first_order = [root]
        for parse_node in breadth_first_order:
            breadth_first_order += (
                child for child in parse_node.children if isinstance(child, Tree)
            )
        nodes_by_id: dict[int, Any] = {}
        for parse_node in reversed(breadth_first_order):
            children = [nodes_by_id.get(id(child), child) for child in parse_node.children]
            nodes_by_id[id(parse_node)] = getattr(self, f"_{parse_node.data}")(*children)
        result: tree.Syntax = nodes_by_id[id(root)]
        return result

    def make_span(
        self, first: Token | tree.Syntax, last: Token | tree.Syntax | None = None
    ) -> Span:
        last = first if last is None else last
        start = first.start_pos if isinstance(first, Token) else first.span.start
        end = last.end_pos if isinstance(last, Token) else last.span.end
        return Span(self.source, start or 0, end or 0)

    def _split_closing_token(self, *children: Any) -> Enclosed:
        return children[:-1], children[-1]

    def _collect_children(self, *children: Any) -> tuple[Any, ...]:
        return children

    _block = _attributes = _arguments = _split_closing_token
    _module = _parameters = _targets = _names = _collect_children

    def _file(self, *declarations: Any) -> tree.File:
        file_span = Span(self.source, 0, len(self.source.text))
        return tree.File(span=file_span, declarations=declarations)

    def _use(self, keyword: Token, module: tuple[Name, ...], *names: Name) -> tree.Use:
        return tree.Use(span=self.make_span(keyword, names[-1]), module=module, names=names)

    def _const(self, keyword: Token, name: Name, value: Expression) -> tree.Const:
        return tree.Const(span=self.make_span(keyword, value), name=name, value=value)

    def _graph(self, keyword: Token, *children: Any) -> tree.Graph:
        return tree.Graph(span=self.make_span(keyword, children[-1]), sets=children[:-1])

    def _node(
        self,
        keyword: Token,
        name: Name,
        key: tree.Literal | None,
        at: tree.Literal | Name | None,
        body: Enclosed | None,
    ) -> tree.Set:
        attributes, last = body or ((), at or key or name)
        span = self.make_span(keyword, last)
        return tree.Set(span=span, name=name, key=key, at=at, attributes=attributes)

    def _edge(
        self,
        keyword: Token,
        name: Name,
        source: Name,
        arrow: Token,
        target: Name,
        key: tree.Literal | None,
        at: tree.Literal | Name | None,
        body: Enclosed | None,
        definition: tree.Call | None,
    ) -> tree.Set:
        attributes, last = body or ((), at or key or target)
        return tree.Set(
            span=self.make_span(keyword, definition or last),
            name=name,
            endpoints=(source, target),
            undirected=arrow == "--",
            key=key,
            at=at,
            attributes=attributes,
            definition=definition,
        )

    def _globals(self, keyword: Token, at: tree.Literal | Name | None, body: Enclosed) -> tree.Set:
        return self._node(keyword, self._name(keyword), None, at, body)

    def _attribute(
        self,
        name: Name,
        kind: Name,
        sizes: tree.List | None,
        columns: Expression | None,
        definition: tree.Call | None,
    ) -> tree.Attribute:
        span = self.make_span(name, definition or columns or sizes or kind)
        return tree.Attribute(
            span=span, name=name, kind=kind, sizes=sizes, columns=columns, definition=definition
        )

    def _layer(
        self, keyword: Token, name: Name, parameters: Any, body: Enclosed
    ) -> tree.Definition:
        node_type = tree.Layer if keyword == "layer" else tree.Model
        span = self.make_span(keyword, body[1])
        return node_type(span=span, name=name, parameters=parameters or (), body=body[0])

    _model = _layer

    def _parameter(self, name: Name, default: Expression | None) -> tree.Parameter:
        return tree.Parameter(span=self.make_span(name, default), name=name, default=default)

    def _train(self, keyword: Token, *children: Any) -> tree.Train:
        return tree.Train(span=self.make_span(keyword, children[-1]), entries=children[:-1])

    def _predict(self, keyword: Token, target: Name | tree.Field, output: Name) -> tree.Predict:
        return tree.Predict(span=self.make_span(keyword, output), target=target, output=output)

    def _minimize(self, keyword: Token, value: Expression) -> tree.Minimize:
        return tree.Minimize(span=self.make_span(keyword, value), value=value)

    def _setting(self, name: Name, value: Expression) -> tree.Setting:
        return tree.Setting(span=self.make_span(name, value), name=name, value=value)

    def _assign(self, targets: Any, operator: Token, value: Expression) -> tree.Assign:
        span = self.make_span(targets[0], value)
        return tree.Assign(span=span, targets=targets, operator=str(operator), value=value)

    def _command(self, name: Name, arguments: Enclosed) -> tree.Command:
        call = self._call(name, arguments)
        return tree.Command(span=call.span, call=call)

    def _output(self, keyword: Token, name: Name, value: Expression) -> tree.Output:
        return tree.Output(span=self.make_span(keyword, value), name=name, value=value)

    def _return(self, keyword: Token, value: Expression) -> tree.Return:
        return tree.Return(span=self.make_span(keyword, value), value=value)

    def _order(self, keyword: Token, stages: Expression) -> tree.Order:
        return tree.Order(span=self.make_span(keyword, stages), stages=stages)

    def _repeat(
        self, keyword: Token, count: Expression, shared: Any, body: Enclosed
    ) -> tree.Repeat:
        span = self.make_span(keyword, body[1])
        return tree.Repeat(span=span, count=count, shared=bool(shared), body=body[0])

    def _for(self, keyword: Token, names: Any, iterable: Expression, body: Enclosed) -> tree.For:
        return tree.For(
            span=self.make_span(keyword, body[1]), names=names, iterable=iterable, body=body[0]
        )

    def _if(
        self, keyword: Token, condition: Expression, body: Enclosed, else_branch: Any
    ) -> tree.If:
        else_body, last = (
            ((else_branch,), else_branch)
            if isinstance(else_branch, tree.If)
            else else_branch or ((), body[1])
        )
        span = self.make_span(keyword, last)
        return tree.If(span=span, condition=condition, body=body[0], else_body=else_body)

    def _scan(self, keyword: Token, body: Enclosed) -> tree.Scan:
        return tree.Scan(span=self.make_span(keyword, body[1]), body=body[0])

    def _converge(
        self, keyword: Token, arguments: Enclosed | None, body: Enclosed
    ) -> tree.Converge:
        span = self.make_span(keyword, body[1])
        return tree.Converge(span=span, arguments=arguments[0] if arguments else (), body=body[0])

    def _message(self, keyword: Token, value: Expression) -> tree.Message:
        return tree.Message(span=self.make_span(keyword, value), value=value)

    def _aggregate(self, keyword: Token, reducers: Expression, name: Name | None) -> tree.Aggregate:
        return tree.Aggregate(
            span=self.make_span(keyword, name or reducers), reducers=reducers, name=name
        )

    def _update(self, keyword: Token, value: Expression) -> tree.Update:
        return tree.Update(span=self.make_span(keyword, value), value=value)

    def _binary(self, left: Expression, operator: Token, right: Expression) -> tree.Binary:
        span = self.make_span(left, right)
        return tree.Binary(span=span, left=left, operator=str(operator), right=right)

    def _unary(self, operator: Token, operand: Expression) -> tree.Unary:
        span = self.make_span(operator, operand)
        return tree.Unary(span=span, operator=str(operator), operand=operand)

    def _field(self, owner: Expression, name: Name) -> tree.Field:
        return tree.Field(span=self.make_span(owner, name), owner=owner, name=name)

    def _call(self, callee: Expression, arguments: Enclosed) -> tree.Call:
        return tree.Call(
            span=self.make_span(callee, arguments[1]), callee=callee, arguments=arguments[0]
        )

    _definition = _call

    def _argument(self, name: Name | None, value: Expression) -> tree.Argument:
        return tree.Argument(span=self.make_span(name or value, value), name=name, value=value)

    def _index(self, value: Expression, *children: Any) -> tree.Index:
        return tree.Index(
            span=self.make_span(value, children[-1]), value=value, subscripts=children[:-1]
        )

    def _slice(self, start: Expression | None, colon: Token, stop: Expression | None) -> tree.Slice:
        return tree.Slice(
            span=self.make_span(start or colon, stop or colon), start=start, stop=stop
        )

    def _group(self, opening: Token, expression: Expression, closing: Token) -> tree.Group:
        return tree.Group(span=self.make_span(opening, closing), inner=expression)

    def _list(self, opening: Token, *children: Any) -> tree.List:
        return tree.List(span=self.make_span(opening, children[-1]), items=children[:-1])

    def _each(self, opening: Token, *children: Any) -> tree.Comprehension:
        item, _, names, iterable, _, condition, closing = children
        span = self.make_span(opening, closing)
        return tree.Comprehension(
            span=span, item=item, names=names, iterable=iterable, condition=condition
        )

    def _pass(self, keyword: Token, edges: Expression, body: Enclosed) -> tree.Pass:
        return tree.Pass(span=self.make_span(keyword, body[1]), edges=edges, body=body[0])

    def _name(self, token: Token) -> Name:
        return Name(span=self.make_span(token), text=str(token))

    def _number(self, digits: Token) -> tree.Literal:
        is_integer = digits.replace("_", "").isdigit()
        if len(digits) > 400 or float(digits) > (2**62 if is_integer else 3.4e38):
            raise make_spec_error(
                "limit",
                "numeric literal is too large: the limit is 2^62 for an integer, "
                "and 3.4e38 for a float",
                self.make_span(digits),
            )
        return tree.Literal(
            span=self.make_span(digits), value=int(digits) if is_integer else float(digits)
        )

    def _text(self, quoted: Token) -> tree.Literal:
        try:
            value = json.loads(quoted, strict=False)
            value.encode()
        except ValueError:
            raise make_spec_error(
                "syntax",
                "invalid escape sequence in string literal",
                self.make_span(quoted),
                help='write `\\\\` for a backslash and `\\"` for a double quote',
            ) from None
        return tree.Literal(span=self.make_span(quoted), value=value)
