"""Checks the `graph` block: its sets, its attributes and their input nodes."""

from collections.abc import Mapping
from typing import get_args

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.futures import FutureChecker
from gnnspec.compiler.frontend.checker.modules import check_unique_names, declare_name
from gnnspec.compiler.frontend.checker.statements import RESERVED_ATTRIBUTES, Interpreter
from gnnspec.compiler.frontend.checker.values import AlreadyReportedError, Operand, Poison, Symbol
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.ir.node import TIME, DType, Node
from gnnspec.compiler.ir.registry import make_node
from gnnspec.core.diagnostics import make_spec_error
from gnnspec.core.schema import (
    AGE,
    GAP,
    GLOBAL,
    RECENCY,
    REPEATS,
    Attribute,
    AttributeKind,
    DeclaredKind,
    EdgeSet,
    Future,
    NodeSet,
    Schema,
)
from gnnspec.errors import suggest_similar_name

_KINDS: tuple[DeclaredKind, ...] = get_args(DeclaredKind)
_DTYPES: tuple[DType, ...] = ("float", "int", "bool", "class")
_DEFAULT_TOKEN_COUNT = 512
_DEFAULT_ENCODER_WIDTH = 384
# Placeholder for a class count inferred from data. A size of 1 would broadcast.
_PLACEHOLDER_CLASSES = 2


class DeclaredGraph:
    def __init__(self, interpreter: Interpreter, sizes: Mapping[str, int]) -> None:
        self._interpreter = interpreter
        self._sizes = sizes
        self._sets: dict[str, tuple[tree.Set, Node]] = {}
        self.attributes: dict[str, Attribute] = {}
        self.inputs: dict[str, Node] = {}
        self._implicit: set[str] = set()
        self._computed: dict[str, Attribute] = {}
        """The inputs of `age`, `recency`, `gap` and `repeats`, which a spec cannot name."""
        self._times: dict[str, str | None] = {}
        self._time_keys: dict[str, str] = {}
        self._future_links: dict[str, Future] = {}

    def declare_sets(self, graph: tree.Graph) -> None:
        state, module = self._interpreter.state, self._interpreter.frame.module
        with state.recover_from_errors():
            check_unique_names(
                set_syntax.name for set_syntax in graph.sets if set_syntax.name.text == GLOBAL
            )
        for declaration in sorted(
            graph.sets, key=lambda declaration: declaration.endpoints is not None
        ):
            name, domain = declaration.name, None
            with state.recover_from_errors():
                domain = self._build_domain(declaration)
                self._interpreter.record_symbol(name.span, domain, name.span)
            with state.recover_from_errors():
                if name.text != GLOBAL:
                    declare_name(module, name, domain or Poison())
                if domain:
                    self._sets[name.text] = declaration, domain
        for declaration, _ in self._sets.values():
            with state.recover_from_errors():
                _check_key(declaration)
                if declaration.at:
                    self._declare_time(declaration.name.text, declaration.at)

    def _declare_time(self, name: str, time_syntax: tree.Literal | tree.Name) -> None:
        keys = self._list_foreign_keys()
        if not isinstance(time_syntax, tree.Name) or time_syntax.text not in keys:
            self._times[name] = _get_time_column(time_syntax)
            return
        if keys[time_syntax.text].source != name:
            message = (
                f"`{time_syntax.text}` is a foreign key of `{keys[time_syntax.text].source}`, "
                f"not of `{name}`"
            )
            raise make_spec_error("domain-mismatch", message, time_syntax.span)
        parent = keys[time_syntax.text].target
        while parent in self._time_keys:
            parent = keys[self._time_keys[parent]].target
        if parent == name:
            message = f"`{name}` cannot take its time from itself"
            raise make_spec_error(
                "wrong-kind", message, time_syntax.span, help='write `at "COLUMN"`'
            )
        self._time_keys[name] = time_syntax.text

    def _list_foreign_keys(self) -> dict[str, EdgeSet]:
        return self.build_schema(set()).foreign_keys

    def _build_domain(self, declaration: tree.Set) -> Node:
        name = declaration.name
        if name.text == GLOBAL:
            if declaration.span.start != name.span.start:
                raise make_spec_error("reserved", "a set cannot be called `global`", name.span)
            return make_node("global")
        if declaration.endpoints is None:
            return make_node("nodes", attrs=(name.text,))
        nodes = {
            set_name: domain for set_name, (_, domain) in self._sets.items() if domain.op == "nodes"
        }
        for endpoint in declaration.endpoints:
            if endpoint.text not in nodes:
                hint = (
                    suggest_similar_name(endpoint.text, nodes)
                    or f"declare it: `node {endpoint.text}`"
                )
                raise make_spec_error(
                    "unknown-name",
                    f"there is no node set `{endpoint.text}`",
                    endpoint.span,
                    help=hint,
                )
            self._interpreter.record_symbol(
                endpoint.span, nodes[endpoint.text], self._sets[endpoint.text][0].name.span
            )
        source, target = (nodes[endpoint.text] for endpoint in declaration.endpoints)
        if declaration.undirected and source is not target:
            raise make_spec_error(
                "domain-mismatch",
                "`--` requires the same node set at both endpoints"
                f", got `{declaration.endpoints[0].text}` and `{declaration.endpoints[1].text}`",
                declaration.endpoints[0].span.extend_to(declaration.endpoints[1].span),
                help=f"use `->`, and send messages back along `reverse({name.text})`",
            )
        return make_node("edges", source, target, attrs=(name.text, declaration.undirected))

    def declare_attributes(self) -> None:
        interpreter = self._interpreter
        for name, (set_declaration, domain) in self._sets.items():
            with interpreter.state.recover_from_errors():
                check_unique_names(attribute.name for attribute in set_declaration.attributes)
            if domain.op == "nodes" and all(
                a.name.text != "id" for a in set_declaration.attributes
            ):
                ids = Attribute(set=name, name="id", kind="class", shape=(), columns=("id",))
                self._implicit.add(ids.tensor)
                interpreter.frame.values[domain, "id"] = self._declare_input(ids, domain)
            if name != GLOBAL:
                self._declare_computed_input(name, AGE, "age")
            if domain.op == "edges":
                self._declare_computed_input(name, RECENCY, "recency")
                self._declare_computed_input(name, GAP, "recency")
            if set_declaration.definition:
                self._declare_computed_input(f"{name}.pairs", REPEATS, "recency", width=2)
            for declaration in set_declaration.attributes:
                key = domain, declaration.name.text
                interpreter.frame.values[key] = Poison()
                with interpreter.state.recover_from_errors():
                    interpreter.set_source_span(declaration.span)
                    attribute = self._build_attribute(name, declaration)
                    value = self._declare_input(attribute, domain)
                    interpreter.store_value(key, value, declaration.name.span, attribute.tensor)
        for name, (set_declaration, _) in self._sets.items():
            if set_declaration.definition:
                with interpreter.state.recover_from_errors():
                    schema = self.build_schema(set())
                    edges = next(edges for edges in schema.edges if edges.name == name)
                    self._future_links[name] = FutureChecker(interpreter, schema).define_links(
                        edges, set_declaration.definition
                    )
            for declaration in set_declaration.attributes:
                attribute_name = f"{name}.{declaration.name.text}"
                if declaration.definition and attribute_name in self.attributes:
                    with interpreter.state.recover_from_errors():
                        checker = FutureChecker(interpreter, self.build_schema(set()))
                        self.attributes[attribute_name] = checker.define_attribute(
                            self.attributes[attribute_name], declaration.definition
                        )

    def _declare_computed_input(
        self, owner: str, name: str, attribute_kind: AttributeKind, width: int = 1
    ) -> None:
        attribute = Attribute(
            set=owner, name=name, kind=attribute_kind, shape=(width,), columns=(name,)
        )
        self._implicit.add(attribute.tensor)
        self._computed[attribute.tensor] = attribute

    def _declare_input(self, attribute: Attribute, domain: Node) -> Node:
        name = attribute.tensor
        if attribute.kind == "class" and attribute.classes is None:
            if name in self._sizes:
                attribute = attribute.model_copy(update={"classes": self._sizes[name]})
            else:
                self._interpreter.state.unsized.add(name)
        dtype = next((other for other in _DTYPES if other == attribute.kind), _DTYPES[0])
        classes = attribute.classes or _PLACEHOLDER_CLASSES if dtype == "class" else 0
        shape = (TIME,) * attribute.timed + attribute.shape
        self.attributes[name] = attribute
        self.inputs[name] = make_node("input", domain, attrs=(name, shape, dtype, classes))
        return self.inputs[name]

    def _build_attribute(self, owner: str, declaration: tree.Attribute) -> Attribute:
        name, kind = declaration.name.text, declaration.kind
        if name in RESERVED_ATTRIBUTES:
            help_text = f'rename it and bind the column: `{name}_value: {kind.text} from "{name}"`'
            message = f"an attribute cannot be called `{name}`"
            raise make_spec_error("reserved", message, declaration.name.span, help=help_text)
        attribute_kind = next((other for other in _KINDS if other == kind.text), None)
        if attribute_kind is None:
            hint = suggest_similar_name(kind.text, _KINDS) or f"the types are {', '.join(_KINDS)}"
            raise make_spec_error(
                "unknown-name", f"`{kind.text}` is not a type", kind.span, help=hint
            )

        sizes = self._interpreter.evaluate_operands(
            declaration.sizes.items if declaration.sizes else ()
        )
        encoder = None
        if attribute_kind == "text" and sizes and isinstance(sizes[0].value, str):
            encoder, sizes = sizes[0].value, sizes[1:]
        has_time_axis = bool(sizes) and sizes[0].value == Symbol("time")
        shape = tuple(coercion.to_size(size) for size in sizes[has_time_axis:])
        columns = self._evaluate_columns(declaration)
        if attribute_kind == "text":
            shape = shape or (_DEFAULT_ENCODER_WIDTH if encoder else _DEFAULT_TOKEN_COUNT,)
            if has_time_axis or len(shape) > 1 or len(columns) > 1:
                message = 'a text attribute has one column and one size: `text["ENCODER", n]`'
                raise make_spec_error("shape-mismatch", message, declaration.span)
        coercion.check_shape_limits(shape, declaration.span)
        if attribute_kind == "class" and (has_time_axis or len(shape) > 1):
            raise make_spec_error(
                "shape-mismatch",
                "a class attribute takes one size: `class[n]`"
                f", got {len(shape) + has_time_axis} axes",
                declaration.span,
            )
        if attribute_kind == "state" and has_time_axis:
            raise make_spec_error(
                "shape-mismatch", "a `state` attribute cannot have a time axis", declaration.span
            )
        return Attribute(
            set=owner,
            name=name,
            kind=attribute_kind,
            shape=() if attribute_kind == "class" else shape or (1,),
            timed=has_time_axis,
            classes=shape[0] if attribute_kind == "class" and shape else None,
            columns=columns,
            encoder=encoder,
        )

    def _evaluate_columns(self, declaration: tree.Attribute) -> tuple[str, ...]:
        if declaration.columns is None:
            return (declaration.name.text,)
        operand = self._interpreter.evaluate_operand(declaration.columns)
        columns = (
            operand.value
            if isinstance(operand.value, tuple) and operand.value
            else (operand.value,)
        )
        return tuple(coercion.to_string(Operand(column, operand.span)) for column in columns)

    def resolve_set(self, name: tree.Name) -> Node:
        if name.text in self._sets:
            return self._sets[name.text][1]
        if isinstance(self._interpreter.frame.module.names.get(name.text), Poison):
            raise AlreadyReportedError
        hint = suggest_similar_name(name.text, self._sets)
        raise make_spec_error(
            "unknown-name", f"the graph has no set `{name.text}`", name.span, help=hint
        )

    def get_attributes(self, read_names: set[str]) -> dict[str, Attribute]:
        """Return the attributes. An implicit `id` is included only if it is in `read_names`."""
        return {
            n: a
            for n, a in (self.attributes | self._computed).items()
            if n not in self._implicit or n in read_names
        }

    def build_schema(self, read_names: set[str]) -> Schema:
        by_set: dict[str, tuple[Attribute, ...]] = dict.fromkeys((*self._sets, GLOBAL), ())
        for attribute in self.get_attributes(read_names).values():
            if attribute.set in by_set:  # Query pairs are not a set of the schema.
                by_set[attribute.set] += (attribute,)
        nodes, edges = [], []
        for name, (declaration, domain) in self._sets.items():
            key = str(declaration.key.value) if declaration.key else None
            if declaration.endpoints:
                source, target = (endpoint.text for endpoint in declaration.endpoints)
                undirected = declaration.undirected
                edges.append(
                    EdgeSet(
                        name=name,
                        source=source,
                        target=target,
                        undirected=undirected,
                        attributes=by_set[name],
                        key=key,
                        future=self._future_links.get(name),
                    )
                )
            elif domain.op == "nodes":
                nodes.append(NodeSet(name=name, attributes=by_set[name], key=key))
        return Schema(
            nodes=tuple(nodes),
            edges=tuple(edges),
            globals=by_set[GLOBAL],
            times=self._times,
            time_keys=self._time_keys,
        )


def _check_key(declaration: tree.Set) -> None:
    if declaration.definition and (
        declaration.key or declaration.undirected or declaration.at or declaration.attributes
    ):
        message = "links that `future` defines are directed, and have no key, time or attributes"
        raise make_spec_error("wrong-kind", message, declaration.span)
    if declaration.key and not declaration.key.value:
        raise make_spec_error("wrong-kind", "`from` takes a column name", declaration.key.span)
    if (
        declaration.key
        and declaration.endpoints
        and (declaration.undirected or declaration.at or declaration.attributes)
    ):
        raise make_spec_error(
            "wrong-kind",
            "a foreign key is directed, and has no time or attributes of its own",
            declaration.span,
            help=f"write `->`, and declare them on `{declaration.endpoints[0].text}`",
        )


def _get_time_column(time_syntax: tree.Literal | tree.Name) -> str | None:
    if isinstance(time_syntax, tree.Literal) and time_syntax.value:
        return str(time_syntax.value)
    if time_syntax.span.text == "none":
        return None
    column = time_syntax.text if isinstance(time_syntax, tree.Name) else "time"
    raise make_spec_error(
        "wrong-kind",
        "`at` takes a column name in double quotes, a foreign key, or `none`",
        time_syntax.span,
        help=f'write `at "{column}"`',
    )
