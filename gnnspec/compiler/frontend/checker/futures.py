"""Checks `future(...)`, which defines a label or links from an entity's later rows."""

from collections.abc import Callable, Sequence

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.statements import Interpreter
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.core.diagnostics import SpecError, make_spec_error
from gnnspec.core.schema import TASK, Attribute, EdgeSet, Future, Schema, Term
from gnnspec.errors import suggest_similar_name
from gnnspec.runtime.binding import normalize_name

_AGGREGATES = ("count", "sum", "mean", "max", "min", "distinct")
_ARITHMETIC = ("+", "-", "*", "/")
PREDICATES = ("==", "!=", "<", "<=", ">", ">=", "and", "or", "not")
_TRUE = Term(op="constant", value=1.0)
_USAGE = "write, for example, `future(count(invoice) > 0, days = 30)`"
_LINK_USAGE = "write, for example, `future(list(invoice_line.product_id), days = 30)`"


def _make_error(message: str, syntax: tree.Syntax, help: str | None = _USAGE) -> SpecError:
    return make_spec_error("arguments", message, syntax.span, help=help)


def _bind_arguments(call: tree.Call, names: Sequence[str]) -> dict[str, tree.Expression]:
    """Bind the arguments of `call` to the parameters `names`. Only `names[0]` is required."""
    arguments: dict[str, tree.Expression] = {}
    for index, argument in enumerate(call.arguments):
        name = argument.name.text if argument.name else "".join(names[index : index + 1])
        if name not in names or name in arguments:
            accepted_names = ", ".join(f"`{other}`" for other in names)
            raise _make_error(
                f"`{call.callee.span.text}` accepts {accepted_names}, once each", argument
            )
        arguments[name] = argument.value
    if names[0] not in arguments:
        raise _make_error(f"`{call.callee.span.text}` requires a value", call)
    return arguments


class FutureChecker:
    def __init__(self, interpreter: Interpreter, schema: Schema) -> None:
        self._interpreter, self._schema = interpreter, schema
        self._entities = [key.target for key in schema.foreign_keys.values() if key.source == TASK]
        self._has_aggregate = False

    def define_attribute(self, attribute: Attribute, call: tree.Call) -> Attribute:
        future = self._build_future(attribute.set, call, lambda x: self._build_term(x, None))
        kinds = ("bool",) if future.value.op in PREDICATES else ("float", "int")
        if attribute.kind not in kinds or attribute.shape != (1,) or attribute.timed:
            raise _make_error(f"`{attribute.name}` must have the type `{kinds[0]}`", call, None)
        return attribute.model_copy(update={"future": future})

    def define_links(self, edges: EdgeSet, call: tree.Call) -> Future:
        return self._build_future(edges.source, call, lambda x: self._build_list_term(x, edges))

    def _build_future(
        self, owner: str, call: tree.Call, build_value: Callable[[tree.Expression], Term]
    ) -> Future:
        if call.callee.span.text != "future":
            raise _make_error("only `future(...)` can define an attribute or links", call.callee)
        if owner != TASK or len(self._entities) != 1:
            raise _make_error(
                f"`future` defines a label of the set `{TASK}`, which must have one foreign key",
                call,
                f'declare `node {TASK}` and `edge subject: {TASK} -> ENTITY from "KEY"`',
            )
        arguments = _bind_arguments(call, ("value", "days", "first", "last"))
        value = build_value(arguments["value"])
        if not self._has_aggregate or "days" not in arguments:
            raise _make_error("`future` requires an aggregate and `days`", call)
        days = coercion.to_number(self._interpreter.evaluate_operand(arguments["days"]))
        if days <= 0:
            raise _make_error(f"`days` must be positive, not {days:g}", arguments["days"], None)
        first, last = (
            self._evaluate_constant(arguments[name]) if name in arguments else None
            for name in ("first", "last")
        )
        future = Future(value=value, days=days, first=first, last=last)
        for name, other in self._schema.futures.items():
            if other.model_copy(update={"value": value}) != future:
                message = f"`days`, `first` and `last` must equal those of `{name}`"
                raise _make_error(message, call, None)
        return future

    def _build_list_term(self, call: tree.Expression, edges: EdgeSet) -> Term:
        if not isinstance(call, tree.Call) or call.callee.span.text != "list":
            raise _make_error(f"the links of `{edges.name}` must be a `list`", call, _LINK_USAGE)
        self._has_aggregate = True
        arguments = _bind_arguments(call, ("value", "where", "via"))
        keys = {
            (key.source, normalize_name(str(key.key))): key
            for key in self._schema.foreign_keys.values()
            if key.target == edges.target
        }
        set_name, _, column = (field := arguments["value"]).span.text.partition(".")
        if (key := keys.get((set_name, normalize_name(column)))) is None:
            message = f"`{field.span.excerpt}` is not a foreign key into `{edges.target}`"
            raise _make_error(message, field, _LINK_USAGE)
        where = (
            self._build_number_term(arguments["where"], set_name) if "where" in arguments else _TRUE
        )
        path = self._find_path(set_name, field, arguments.get("via"), key.name)
        operands = Term(op="key", value=key.name), where
        return Term(op="list", operands=operands, value=set_name, path=path)

    def _evaluate_constant(self, expression: tree.Expression) -> float | str:
        operand = self._interpreter.evaluate_operand(expression)
        if not isinstance(operand.value, int | float | str):
            raise coercion.make_type_error(operand, "a number or a string")
        return operand.value if isinstance(operand.value, str) else float(operand.value)

    def _build_term(self, expression: tree.Expression, set_name: str | None) -> Term:
        """`set_name` is the set of the enclosing aggregate, whose attributes may be read."""
        match expression:
            case tree.Group(inner=inner_expression):
                return self._build_term(inner_expression, set_name)
            case tree.Unary(operator=operator, operand=operand):
                operands = (self._build_number_term(operand, set_name),)
                return Term(op="neg" if operator == "-" else operator, operands=operands)
            case tree.Binary(left=left, operator="==" | "!=" as operator, right=right):
                sides = self._build_term(left, set_name), self._build_term(right, set_name)
                if any(map(self._is_text, sides)) and (
                    not all(map(self._is_text, sides)) or sides[0].op == sides[1].op
                ):
                    message = "a `class` attribute can be compared only with a quoted string"
                    raise _make_error(message, expression, None)
                return Term(op=operator, operands=sides)
            case tree.Binary(left=left, operator=operator, right=right):
                if operator not in (*_ARITHMETIC, *PREDICATES):
                    raise _make_error(f"`future` does not support `{operator}`", expression, None)
                sides = (
                    self._build_number_term(left, set_name),
                    self._build_number_term(right, set_name),
                )
                return Term(op=operator, operands=sides)
            case tree.Call(callee=tree.Name(text=name)) if name in _AGGREGATES and not set_name:
                return self._build_aggregate(name, expression)
            case tree.Call(callee=tree.Name(text="list")):
                help_text = f"declare `edge NAME: {TASK} -> TABLE = future(list(...), days = N)`"
                raise _make_error("`list` defines links, not an attribute", expression, help_text)
            case tree.Field():
                attribute = self._resolve_attribute(expression)
                if attribute.set != set_name:
                    message = (
                        f"`{attribute.tensor}` must be inside an aggregate of `{attribute.set}`"
                    )
                    raise _make_error(message, expression)
                return Term(op="attribute", value=attribute.tensor)
        return Term(op="constant", value=self._evaluate_constant(expression))

    def _build_number_term(self, expression: tree.Expression, set_name: str | None) -> Term:
        if self._is_text(term := self._build_term(expression, set_name)):
            raise _make_error(f"`{expression.span.excerpt}` is not a number", expression, None)
        return term

    def _is_text(self, term: Term) -> bool:
        if term.op == "attribute":
            return self._schema.attributes[str(term.value)].kind in ("class", "text")
        return term.op == "constant" and isinstance(term.value, str)

    def _resolve_attribute(self, field: tree.Field) -> Attribute:
        name, attributes = f"{field.owner.span.text}.{field.name.text}", self._schema.attributes
        if name not in attributes:
            hint = suggest_similar_name(name, attributes) or "declare it in the `graph` block"
            raise make_spec_error("unknown-name", f"there is no `{name}`", field.span, help=hint)
        attribute = attributes[name]
        is_vector = attribute.shape > (1,) and attribute.kind != "text"
        if is_vector or attribute.timed or attribute.kind == "state":
            raise _make_error(
                f"`{name}` must have one value for each row"
                ", but is a vector, a time series or a `state`",
                field,
                None,
            )
        return attribute

    def _build_aggregate(self, name: str, call: tree.Call) -> Term:
        self._has_aggregate = True
        arguments = _bind_arguments(call, ("value", "where", "via"))
        expression = arguments["value"]
        if name == "count":
            set_name, value = expression.span.text, _TRUE
        else:
            fields = [x for x in expression.walk_subtree() if isinstance(x, tree.Field)]
            if not fields:
                raise _make_error(
                    f"`{name}` takes an attribute: `{name}(line.quantity)`", call, None
                )
            set_name = self._resolve_attribute(fields[0]).set
            build_value = self._build_term if name == "distinct" else self._build_number_term
            value = build_value(expression, set_name)
        where = (
            self._build_number_term(arguments["where"], set_name) if "where" in arguments else _TRUE
        )
        path = self._find_path(set_name, expression, arguments.get("via"))
        return Term(op=name, operands=(value, where), value=set_name, path=path)

    def _find_path(
        self,
        set_name: str,
        location: tree.Expression,
        via_expression: tree.Expression | None,
        excluded_key: str | None = None,
    ) -> tuple[str, ...]:
        """Return the shortest chain of foreign keys from `set_name` to the entity."""
        keys, entity = self._schema.foreign_keys.values(), self._entities[0]
        frontier: list[tuple[str, tuple[str, ...]]] = [(set_name, ())] * (set_name != TASK)
        while frontier:
            frontier = [
                (key.target, (*path, key.name))
                for name, path in frontier
                for key in keys
                if key.source == name and key.name not in (*path, excluded_key)
            ]
            paths = [
                path
                for name, path in frontier
                if name == entity and (via_expression is None or via_expression.span.text in path)
            ]
            if len(paths) > 1:
                choice = next(key for key in paths[0] if key not in paths[1] or key == paths[0][-1])
                message = f"several chains of foreign keys lead from `{set_name}` to `{entity}`"
                raise _make_error(message, location, f"select a chain, as in `via = {choice}`")
            if paths:
                return paths[0]
        message = f"no chain of foreign keys leads from `{set_name}` to `{entity}`"
        raise _make_error(message, via_expression or location, None)
