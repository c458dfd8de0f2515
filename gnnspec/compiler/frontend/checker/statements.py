"""Interprets statements, unrolling every loop with a compile-time trip count."""

from collections.abc import Sequence

from gnnspec.compiler.frontend.checker import coercion, loops, operators, selection, staging
from gnnspec.compiler.frontend.checker.binding import bind_arguments
from gnnspec.compiler.frontend.checker.builtins.pooling import reduce_segments
from gnnspec.compiler.frontend.checker.calls import (
    CallEvaluator,
    ReturnSignal,
    relocate_to_call_site,
)
from gnnspec.compiler.frontend.checker.expressions import partition_arguments, unpack_values
from gnnspec.compiler.frontend.checker.names import collect_bound_names
from gnnspec.compiler.frontend.checker.state import Key, PassState
from gnnspec.compiler.frontend.checker.values import (
    AlreadyReportedError,
    Operand,
    Poison,
    Value,
    is_set,
    is_tensor,
)
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.ir import builder, sets
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.registry import make_node
from gnnspec.core import limits
from gnnspec.core.diagnostics import Label, Span, SpecError, make_spec_error

RESERVED_ATTRIBUTES = ("index", "batch", "count", "src", "dst")
_MAX_UNSKIPPED_ITERATIONS = 8


class Interpreter(CallEvaluator):
    def run_block(self, body: Sequence[tree.Statement]) -> None:
        orders = [statement for statement in body if isinstance(statement, tree.Order)]
        for statement in orders[:1] or body:
            try:
                if orders:
                    self._run_stages(
                        orders,
                        [
                            body_statement
                            for body_statement in body
                            if not isinstance(body_statement, tree.Order)
                        ],
                    )
                else:
                    self._run_statement(statement)
            except (SpecError, AlreadyReportedError) as error:
                if self.frame.module.source.is_library:
                    raise
                self._recover_from_error(error, body if orders else [statement])

    def _recover_from_error(
        self, error: SpecError | AlreadyReportedError, failed_statements: Sequence[tree.Statement]
    ) -> None:
        """Report `error` and poison the statements' targets, to prevent cascading errors."""
        if isinstance(error, SpecError):
            error = SpecError(
                relocate_to_call_site(diagnostic, self.frame) for diagnostic in error.diagnostics
            )
        self.state.report_error(error)
        for statement in staging.walk_leaf_statements(failed_statements):
            for name in collect_bound_names(statement):
                if name.text not in self.frame.module.names or name.text in self.frame.values:
                    self.frame.values[name.text] = Poison()
            for field in staging.get_field_targets(statement):
                if domain := self._lookup_owner_set(field):
                    self.frame.values[domain, field.name.text] = Poison()
            if isinstance(statement, tree.Return) and self.frame.call:
                raise AlreadyReportedError

    def _lookup_owner_set(self, field: tree.Field) -> Node | None:
        identifier = field.owner.span.text
        value = self.frame.values.get(identifier, self.frame.module.names.get(identifier))
        if identifier == "global":
            return make_node("global")
        return value if isinstance(value, Node) and is_set(value) else None

    def _run_statement(self, statement: tree.Statement) -> None:
        match statement:
            case tree.Assign():
                self._run_assignment(statement)
            case tree.Return():
                self._run_return(statement)
            case tree.Message() | tree.Aggregate() | tree.Update():
                self._run_pass_statement(statement)
            case tree.Output():
                self._run_output(statement)
            case tree.Command():
                if self.evaluate_expression(statement.call) is not None:
                    help_text = f"assign it: `h = {statement.span.excerpt}`"
                    raise make_spec_error(
                        "unused", "this value is not used", statement.span, help=help_text
                    )
            case tree.If():
                condition = coercion.to_bool(self.evaluate_operand(statement.condition))
                self.run_block(statement.body if condition else statement.else_body)
            case tree.Repeat() | tree.For():
                self._unroll_loop(statement)
            case tree.Scan() | tree.Converge():
                self._trace_loop(statement)

    def _run_return(self, statement: tree.Return) -> None:
        if self.frame.call is None or self.frame.pass_state:
            help_text = (
                "a `pass` ends with `update`"
                if self.frame.pass_state
                else "use `output NAME = ...`"
            )
            raise make_spec_error(
                "misplaced", "`return` is not allowed here", statement.span, help=help_text
            )
        with self.frame.override_fields(assignment_target="result"):
            value = self.evaluate_expression(statement.value)
        if self.frame.in_loop:
            raise make_spec_error(
                "misplaced", "`return` cannot leave a run-time loop", statement.span
            )
        raise ReturnSignal(value)

    def _run_assignment(self, statement: tree.Assign) -> None:
        frame, targets = self.frame, statement.targets
        owners = [
            coercion.to_set(self.evaluate_operand(target.owner))
            if isinstance(target, tree.Field)
            else None
            for target in targets
        ]
        if not self._is_in_current_stage(statement, owners):
            return
        labels = [
            f"{sets.format_set(domain)}.{target.name.text}"
            if domain and isinstance(target, tree.Field)
            else target.span.text
            for target, domain in zip(targets, owners, strict=True)
        ]
        edges = owners[0] if sets.is_edge_set(owners[0]) else frame.edges
        with frame.override_fields(assignment_target=labels[0], edges=edges):
            if statement.operator == "=":
                operand = self.evaluate_operand(statement.value)
            elif len(targets) > 1:
                raise make_spec_error(
                    "misplaced",
                    f"`{statement.operator}` takes exactly one target, got {len(targets)}",
                    statement.span,
                )
            else:
                current_value, change = self.evaluate_operands([targets[0], statement.value])
                self.set_source_span(statement.span)
                value = operators.apply_binary(
                    statement.operator[0], current_value, change, statement.span
                )
                operand = Operand(value, change.span)
        values = unpack_values(operand, len(targets))
        for target, domain, label, value in zip(targets, owners, labels, values, strict=True):
            if isinstance(target, tree.Name):
                self.define_local(target, value)
            elif domain:
                if target.name.text in RESERVED_ATTRIBUTES:
                    message = f"an attribute cannot be called `{target.name.text}`"
                    raise make_spec_error("reserved", message, target.name.span)
                x = coercion.to_any_tensor(Operand(value, operand.span))
                x = builder.broadcast(
                    coercion.coerce_to_domain(x, domain, operand.span, f"`{label}`"), domain
                )
                self.store_value((domain, target.name.text), x, target.name.span, label)

    def _is_in_current_stage(self, statement: tree.Assign, owners: list[Node | None]) -> bool:
        frame = self.frame
        assigned_domains = [domain for domain in owners if domain]
        if frame.stage is None or not assigned_domains:
            return True
        for domain in assigned_domains:
            if domain not in frame.ordered_sets:
                message = (
                    f"`{sets.format_set(domain)}` is assigned here, but `order` does not list it"
                )
                raise make_spec_error(
                    "order", message, statement.targets[0].span, help="add it to the list"
                )
        if len(set(assigned_domains)) > 1:
            raise make_spec_error(
                "order", "under `order`, a statement may assign to only one set", statement.span
            )
        return assigned_domains[0] in frame.stage

    def _run_output(self, statement: tree.Output) -> None:
        name, frame = statement.name, self.frame
        if frame.call or frame.pass_state or frame.in_loop:
            help_text = "assign the value to a name, and output that from the model"
            raise make_spec_error(
                "misplaced", "`output` is not allowed here", statement.span, help=help_text
            )
        if name.text in self.state.outputs:
            previous_span = self.state.outputs[name.text][1]
            raise make_spec_error(
                "duplicate",
                f"the output `{name.text}` is declared twice",
                name.span,
                related=[Label(previous_span, "first declared here")]
                if previous_span != name.span
                else [],
                help="move `output` out of the loop" if previous_span == name.span else None,
            )
        with frame.override_fields(assignment_target=name.text):
            operand = self.evaluate_operand(statement.value)
        value = coercion.to_any_tensor(operand)
        if value.domain is None:
            help_text = f"broadcast it to a set: `on({operand.span.excerpt}, global)`"
            raise make_spec_error(
                "domain-mismatch", "an output must be on a set", operand.span, help=help_text
            )
        value = builder.cast(value, "int") if value.type.dtype == "class" else value
        self.state.outputs[name.text] = value, name.span
        self.state.outline.record_assignment("output", name.text, value, (name.span,))
        if name.text not in frame.module.names:
            self.store_value(name.text, value, name.span, name.text)

    def _unroll_loop(self, loop: tree.Repeat | tree.For) -> None:
        frame, failure_count = self.frame, self.state.failure_count
        head = loop.count if isinstance(loop, tree.Repeat) else loop.iterable
        header = Span(loop.span.source, loop.span.start, head.span.end)
        with frame.override_fields(loop_span=frame.loop_span or header):
            if isinstance(loop, tree.Repeat):
                iterable = self.evaluate_operand(loop.count)
                count = coercion.to_non_negative_integer(iterable)
                self.state.count_steps(count, frame, header)
                items: Sequence[Value] = range(count)
            else:
                items = coercion.to_list(iterable := self.evaluate_operand(loop.iterable))
            names = loop.names if isinstance(loop, tree.For) else ()
            previous_types = None
            for index, item in enumerate(items):
                iteration = 0 if isinstance(loop, tree.Repeat) and loop.shared else index
                self.state.count_steps(2, frame, header)
                shadowed_bindings = (
                    self.bind_names(names, Operand(item, iterable.span)) if names else {}
                )
                with (
                    frame.override_fields(
                        iteration_path=(*frame.iteration_path, loop.span.start, iteration)
                    ),
                    self.state.outline.enter_loop(frame.get_site(header), len(items)),
                ):
                    self.run_block(loop.body)
                self.unbind_names(names, shadowed_bindings)
                if self.state.failure_count > failure_count:
                    break
                if self.state.may_skip_iterations and len(items) > _MAX_UNSKIPPED_ITERATIONS:
                    current_types = {
                        k: x.type if is_tensor(x) else x for k, x in frame.values.items()
                    }
                    if current_types == previous_types and isinstance(item, int):
                        self.state.has_skipped_iterations = True
                        break
                    previous_types = current_types

    def _trace_loop(self, loop: tree.Scan | tree.Converge) -> None:
        frame, is_timed = self.frame, isinstance(loop, tree.Scan)
        keyword = Span(loop.span.source, loop.span.start, loop.span.start + (4 if is_timed else 8))
        with (
            frame.override_fields(in_loop=True),
            self.state.outline.enter_loop(frame.get_site(keyword), None),
        ):
            body = loops.trace_body(
                self.state, frame, lambda: self.run_block(loop.body), keyword, is_timed
            )
        self.set_source_span(keyword)
        if isinstance(loop, tree.Scan):
            loops.build_scan(self.state, frame, body, keyword)
            return
        arguments = partition_arguments(
            loop.arguments, self.evaluate_operands([a.value for a in loop.arguments])
        )
        usage = "converge(tolerance = 1e-4, rounds = 100)"
        bound_arguments = bind_arguments(arguments, ["tolerance", "rounds"], [], usage, keyword)
        tolerance = (
            coercion.to_number(bound_arguments["tolerance"])
            if "tolerance" in bound_arguments
            else 1e-4
        )
        max_iterations = (
            coercion.to_size(bound_arguments["rounds"]) if "rounds" in bound_arguments else 100
        )
        if tolerance <= 0 or max_iterations > limits.MAX_UNROLLED_STEPS:
            message = (
                f"`tolerance` must be positive, and `rounds` at most {limits.MAX_UNROLLED_STEPS:,}"
                f", got tolerance = {tolerance:g}, rounds = {max_iterations}"
            )
            raise make_spec_error("out-of-range", message, keyword)
        loops.build_converge(self.state, frame, body, keyword, tolerance, max_iterations)

    def _run_stages(self, orders: list[tree.Order], body: list[tree.Statement]) -> None:
        frame = self.frame
        if len(orders) > 1 or frame.stage is not None:
            raise make_spec_error(
                "order", "there is already an `order` for this block", orders[-1].span
            )
        stages = staging.parse_stages(self.evaluate_operand(orders[0].stages))
        self.state.outline.orders[frame.get_site(orders[0].span)] = stages
        staging.check_single_assignment(body, frame)
        ordered_sets = tuple(domain for stage in stages for domain in stage)
        self.state.count_steps(
            (len(ordered_sets) + 1)
            * sum(len(body_statement.span.text) for body_statement in body)
            // 8,
            frame,
            orders[0].span,
        )

        def run_stage(domain: Node | None) -> None:
            def is_stage_root(statement: tree.Statement) -> bool:
                owners = [
                    self._lookup_owner_set(field) for field in staging.get_field_targets(statement)
                ]
                if (
                    domain is None
                ):  # Final stage: statements that assign to no set, or an unlisted one.
                    return (
                        not owners
                        or any(owner and owner not in ordered_sets for owner in owners)
                        or not ordered_sets
                    )
                return domain in owners or None in owners

            with frame.override_fields(
                stage=(domain,) if domain else (), ordered_sets=ordered_sets
            ):
                self.run_block(staging.slice_statements(body, is_stage_root))

        for stage in stages:
            previous_values = frame.values
            updates: dict[Key, Value] = {}
            for domain in stage:
                with frame.override_fields(values=dict(previous_values)):
                    run_stage(domain)
                    updates |= {
                        k: updated_value
                        for k, updated_value in frame.values.items()
                        if k[0] is domain
                    }
            frame.values = previous_values | updates
            self.state.ordered_values += (x for x in updates.values() if isinstance(x, Node))
        run_stage(None)

    def run_pass(self, expression: tree.Pass) -> Value:
        frame, failure_count = self.frame, self.state.failure_count
        state = PassState(coercion.to_edge_set(self.evaluate_operand(expression.edges)))
        self.state.count_steps(len(frame.values) // 16, frame, expression.span)
        scope = {"values": dict(frame.values), "arguments": dict(frame.arguments), "stage": None}
        read_count, requirement_count = len(self.read_log), len(self.state.requirements)
        with frame.override_fields(
            pass_state=state,
            edges=state.edges,
            outer_assignment_target=frame.assignment_target,
            **scope,
        ):
            self.run_block(expression.body)
        if self.state.failure_count > failure_count:
            raise AlreadyReportedError
        if state.result is None:
            missing_statement = "message x[src]" if state.message is None else "aggregate sum"
            header = Span(expression.span.source, expression.span.start, expression.edges.span.end)
            message = f"this `pass` has no `{missing_statement.split()[0]}`"
            raise make_spec_error(
                "incomplete-pass", message, header, help=f"add one, such as `{missing_statement}`"
            )
        if not selection.list_selections(state.edges):
            return state.result
        return self._restrict_to_selection(state.result, state.edges, read_count, requirement_count)

    def _restrict_to_selection(
        self, result: Node, edges: Node, read_count: int, requirement_count: int
    ) -> Node:
        """`read_count` and `requirement_count` are the list lengths before the `pass` body."""
        values, outline = self.frame.values, self.state.outline
        attributes = (value for key, value in values.items() if isinstance(key, tuple))
        outer_nodes = set(selection.flatten_nodes(self.read_log[read_count:]))
        outer_nodes.intersection_update(selection.flatten_nodes(values.values()))
        outer_nodes.update(selection.flatten_nodes(attributes))
        checks = self.state.requirements[requirement_count:]
        replacements = selection.restrict_body([result, *checks], edges, outer_nodes)
        self.state.requirements[requirement_count:] = [replacements[check] for check in checks]
        for original_node in outline.reducers.keys() & replacements.keys():
            outline.reducers[replacements[original_node]] = outline.reducers[original_node]
        for index, assignment in enumerate(outline.assignments):
            if assignment.kind == "message" and assignment.value in replacements:
                outline.assignments[index] = assignment._replace(
                    value=replacements[assignment.value]
                )
        return replacements.get(result, result)

    def _run_pass_statement(self, statement: tree.Message | tree.Aggregate | tree.Update) -> None:
        frame, keyword = self.frame, type(statement).__name__.lower()
        if (pass_state := frame.pass_state) is None:
            message = f"`{keyword}` is only allowed inside `pass EDGES {{ ... }}`"
            raise make_spec_error("misplaced", message, statement.span)
        completed_steps = [
            pass_state.message is not None,
            pass_state.result is not None,
            pass_state.updated,
        ]
        if completed_steps.count(True) != ("message", "aggregate", "update").index(keyword):
            if self.state.failure_count:
                raise AlreadyReportedError
            help_text = (
                "a `pass` has one `message`, then one `aggregate`, then at most one `update`"
            )
            raise make_spec_error(
                "misplaced", f"`{keyword}` is out of order", statement.span, help=help_text
            )
        assignment_target = (
            keyword
            if frame.outer_assignment_target == "result"
            else f"{frame.outer_assignment_target}_{keyword}"
        )
        with frame.override_fields(assignment_target=assignment_target):
            if isinstance(statement, tree.Aggregate):
                self._run_aggregate(statement, pass_state)
                return
            operand = self.evaluate_operand(statement.value)
        domain = pass_state.edges if keyword == "message" else pass_state.edges.type.endpoints[1]
        value = coercion.coerce_to_domain(
            coercion.to_float_tensor(operand), domain, operand.span, f"the {keyword}"
        )
        if keyword == "message":
            pass_state.message = builder.broadcast(value, domain)
        else:
            pass_state.result, pass_state.updated = builder.broadcast(value, domain), True

    def _run_aggregate(self, statement: tree.Aggregate, pass_state: PassState) -> None:
        assert pass_state.message is not None
        reducers = self.evaluate_operand(statement.reducers)
        self.set_source_span(statement.span)
        call = self.make_call_context(
            "aggregate", statement.span, self.build_weight_path("lstm", statement.span), {}
        )
        groups = [(pass_state.message, make_node("dst", pass_state.edges))]
        pass_state.result = reduce_segments(call, groups, reducers)
        if statement.name:
            self.define_local(statement.name, pass_state.result)
