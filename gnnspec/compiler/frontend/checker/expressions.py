"""Evaluates expressions to compile-time values (numbers, lists, sets) or to IR nodes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gnnspec.compiler.frontend.checker import coercion, names, operators
from gnnspec.compiler.frontend.checker.binding import Arguments
from gnnspec.compiler.frontend.checker.builtins import PREDEFINED
from gnnspec.compiler.frontend.checker.state import Frame, Key, State, SymbolInfo
from gnnspec.compiler.frontend.checker.subscripts import Subscript, apply_subscripts
from gnnspec.compiler.frontend.checker.values import (
    AlreadyReportedError,
    Deferred,
    Module,
    Operand,
    Poison,
    Value,
    is_set,
    is_tensor,
)
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.ir import sets
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.registry import make_node
from gnnspec.core import limits
from gnnspec.core.diagnostics import Span, SpecError, make_spec_error


class ExpressionEvaluator(ABC):
    def __init__(self, state: State, module: Module) -> None:
        self.state = state
        self.frame = Frame(module)
        self.read_log: list[Value] = []
        """The value of every name and attribute that was read, in order."""

    @abstractmethod
    def evaluate_call(self, callee: Operand, arguments: Arguments, span: Span) -> Value: ...

    @abstractmethod
    def run_pass(self, expression: tree.Pass) -> Value: ...

    def evaluate_operand(self, expression: tree.Expression) -> Operand:
        """Evaluate `expression`. A library layer's parameter uses the caller's argument span."""
        span = expression.span
        if isinstance(expression, tree.Name):
            span = self.frame.arguments.get(expression.text, span)
        return Operand(self.evaluate_expression(expression), span)

    def evaluate_operands(self, expressions: Sequence[tree.Expression]) -> list[Operand]:
        """Evaluate all `expressions`, so that an error in one does not mask later errors."""
        results, failures = [], []
        for expression in expressions:
            try:
                results.append(self.evaluate_operand(expression))
            except (SpecError, AlreadyReportedError) as error:
                failures.append(error)
        if errors := [error for error in failures if isinstance(error, SpecError)]:
            raise SpecError(diagnostic for error in errors for diagnostic in error.diagnostics)
        if failures:
            raise AlreadyReportedError
        return results

    def set_source_span(self, span: Span) -> None:
        """Set the source span of new nodes to `span`, or to the user's call for library code."""
        if span.source.is_library:
            calls = (frame.call for frame in self.frame.walk_stack())
            span = next((call for call in calls if call and not call.source.is_library), span)
        self.state.arena.span, self.state.arena.variable = span, self.frame.variable_name

    def evaluate_expression(self, expression: tree.Expression) -> Value:
        self.state.count_steps(1, self.frame, expression.span)
        value = self._dispatch_expression(expression)
        if isinstance(value, Node) and value.op != "weight":
            coercion.check_shape_limits(value.shape, expression.span)
        elif isinstance(value, tuple):
            self.state.count_steps(len(value) // 8, self.frame, expression.span)
        return value

    def _dispatch_expression(self, expression: tree.Expression) -> Value:
        match expression:
            case tree.Name() | tree.Field():
                return self.read_reference(expression)
            case tree.Call():
                callee, *_ = operands = self.evaluate_operands(
                    [expression.callee, *(argument.value for argument in expression.arguments)]
                )
                arguments = partition_arguments(expression.arguments, operands[1:])
                self.set_source_span(expression.span)
                return self.evaluate_call(callee, arguments, expression.span)
            case tree.Literal():
                return expression.value
            case tree.Binary():
                return self._evaluate_binary(expression)
            case tree.Index():
                owner = self.evaluate_operand(expression.value)
                subscripts = [
                    self._evaluate_subscript(subscript) for subscript in expression.subscripts
                ]
                self.set_source_span(expression.span)
                return apply_subscripts(owner, subscripts, self.frame.edges)
            case tree.List():
                return tuple(item.value for item in self.evaluate_operands(expression.items))
            case tree.Group():
                return self.evaluate_expression(expression.inner)
            case tree.Unary():
                operand = self.evaluate_operand(expression.operand)
                self.set_source_span(expression.span)
                return operators.apply_unary(expression.operator, operand)
            case tree.Comprehension():
                return self._evaluate_comprehension(expression)
        assert isinstance(expression, tree.Pass)
        return self.run_pass(expression)

    def _evaluate_binary(self, expression: tree.Binary) -> Value:
        if expression.operator in ("and", "or"):
            left = self.evaluate_operand(expression.left)
            if left.value is (expression.operator == "or"):
                return left.value
            right = self.evaluate_operand(expression.right)
        else:
            left, right = self.evaluate_operands([expression.left, expression.right])
        self.set_source_span(expression.span)
        return operators.apply_binary(expression.operator, left, right, expression.span)

    def _evaluate_subscript(self, expression: tree.Expression) -> Subscript:
        if not isinstance(expression, tree.Slice):
            return self.evaluate_operand(expression)
        start, stop = (
            coercion.to_integer(self.evaluate_operand(bound)) if bound else None
            for bound in (expression.start, expression.stop)
        )
        return start, stop, expression.span

    def _evaluate_comprehension(self, comprehension: tree.Comprehension) -> Value:
        frame, results = self.frame, []
        iterable = self.evaluate_operand(comprehension.iterable)
        for index, item in enumerate(coercion.to_list(iterable)):
            iteration_path = (*frame.iteration_path, comprehension.span.start, index)
            shadowed_bindings = self.bind_names(comprehension.names, Operand(item, iterable.span))
            try:
                with frame.override_fields(iteration_path=iteration_path):
                    if comprehension.condition is None or coercion.to_bool(
                        self.evaluate_operand(comprehension.condition)
                    ):
                        results.append(self.evaluate_expression(comprehension.item))
            finally:
                self.unbind_names(comprehension.names, shadowed_bindings)
        return tuple(results)

    def bind_names(self, variables: Sequence[tree.Name], item: Operand) -> dict[Key, Value]:
        """Bind the loop variables to `item`, and return the bindings that they shadow."""
        values = self.frame.values
        outer_bindings: dict[Key, Value] = {
            n.text: values[n.text] for n in variables if n.text in values
        }
        for name, value in zip(variables, unpack_values(item, len(variables)), strict=True):
            self.define_local(name, value)
        return outer_bindings

    def unbind_names(
        self, variables: Sequence[tree.Name], outer_bindings: dict[Key, Value]
    ) -> None:
        for name in variables:
            self.frame.values.pop(name.text, None)
        self.frame.values.update(outer_bindings)

    def define_local(self, name: tree.Name, value: Value) -> None:
        names.check_shadowing(name, self.frame)
        self.frame.arguments.pop(name.text, None)
        self.store_value(name.text, value, name.span, name.text)

    def store_value(self, key: Key, value: Value, span: Span, label: str) -> None:
        self.frame.values[key] = value
        self.frame.defined_at[key] = span
        self.record_symbol(span, value, span)
        self.state.outline.record_assignment("value", label, value, self.frame.get_site(span))
        if isinstance(value, Node) and not (
            span.source.is_library and value in self.state.arena.names
        ):
            self.state.arena.names[value] = label

    def record_symbol(self, span: Span, value: Value, defined_at: Span | None) -> None:
        if not span.source.is_library and span not in self.state.symbols:
            self.state.symbols[span] = SymbolInfo(value, defined_at)

    def read_reference(self, reference: tree.Name | tree.Field) -> Value:
        if isinstance(reference, tree.Name):
            value, defined_at = self._resolve_name(reference)
            self.record_symbol(reference.span, value, defined_at)
        else:
            value, defined_at = self._resolve_attribute(reference)
            self.record_symbol(reference.name.span, value, defined_at)
        if isinstance(value, Poison):
            raise AlreadyReportedError
        if isinstance(reference, tree.Field) and is_tensor(value) and value.op == "input":
            self.state.reads[reference.span] = value
            self.state.sizes_read.add(value.attrs.name)
        self.read_log.append(value)
        return self._select_current_step(value) if self.frame.in_scan else value

    def _select_current_step(self, value: Value) -> Value:
        if isinstance(value, tuple) and all(map(is_tensor, value)):
            return tuple(map(self._select_current_step, value))
        if is_tensor(value) and value.type.timed:
            return make_node("step", value, attrs=(self.state.loop,))
        return value

    def _resolve_name(self, name: tree.Name) -> tuple[Value, Span | None]:
        frame, identifier = self.frame, name.text
        if identifier in frame.values:
            return frame.values[identifier], frame.defined_at.get(identifier)
        if identifier in frame.module.names:
            return self.resolve_declaration(
                frame.module, identifier, name.span
            ), frame.module.defined_at[identifier]
        if identifier in ("global", "training"):
            return make_node(identifier), None
        if identifier in PREDEFINED:
            return PREDEFINED[identifier], None
        raise names.make_unknown_name_error(name, frame)

    def resolve_declaration(self, module: Module, identifier: str, span: Span) -> Value:
        value = module.names[identifier]
        if not isinstance(value, Deferred):
            return value
        if value.result:
            return value.result[0]
        if value.started or sum(1 for _ in self.frame.walk_stack()) > 4 * limits.MAX_CALL_DEPTH:
            dependency_text = "itself" if value.started else "too long a chain of other constants"
            raise make_spec_error(
                "cycle", f"`{identifier}` is defined in terms of {dependency_text}", span
            )
        value.started = True
        outer_frame, self.frame = (
            self.frame,
            Frame(value.module, caller=self.frame, assignment_target=identifier),
        )
        result: Value = Poison()
        try:
            with self.state.recover_from_errors():
                result = self.evaluate_expression(value.expression)
        finally:
            self.frame = outer_frame
        value.result = (result,)
        return result

    def _resolve_attribute(self, field: tree.Field) -> tuple[Value, Span | None]:
        owner, identifier = self.evaluate_operand(field.owner), field.name.text
        if not is_set(owner.value):
            raise coercion.make_type_error(
                owner, "a set", names.suggest_function_call(identifier, owner.span.excerpt)
            )
        if identifier in ("src", "dst") and sets.is_edge_set(owner.value):
            return make_node(identifier, owner.value), None
        for domain in sets.list_ancestors(owner.value):
            if (domain, identifier) in self.frame.values:
                value = self.frame.values[domain, identifier]
                if is_tensor(value):
                    value = coercion.coerce_to_domain(value, owner.value, field.span, owner.quoted)
                return value, self.frame.defined_at.get((domain, identifier))
        raise names.make_unknown_attribute_error(owner.value, field.name, self.frame)


def partition_arguments(
    syntax_arguments: Sequence[tree.Argument], values: Sequence[Operand]
) -> Arguments:
    arguments = Arguments([], [])
    for argument, operand in zip(syntax_arguments, values, strict=True):
        if argument.name:
            arguments.named.append((argument.name, operand))
        elif arguments.named:
            message = "a positional argument cannot follow a named argument"
            raise make_spec_error("arguments", message, argument.span)
        else:
            arguments.positional.append(operand)
    return arguments


def unpack_values(operand: Operand, count: int) -> Sequence[Value]:
    if count == 1:
        return [operand.value]
    if not isinstance(operand.value, tuple) or len(operand.value) != count:
        raise coercion.make_type_error(operand, f"a list of {count} items")
    return operand.value
