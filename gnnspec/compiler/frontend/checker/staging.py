"""Assigns the statements of a block with an `order` to stages."""

from collections.abc import Callable, Iterator, Sequence

from gnnspec.compiler.frontend.checker import coercion
from gnnspec.compiler.frontend.checker.names import collect_read_names
from gnnspec.compiler.frontend.checker.state import Frame
from gnnspec.compiler.frontend.checker.values import Operand
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.sets import format_set
from gnnspec.core.diagnostics import Label, make_spec_error

Body = Sequence[tree.Statement]


def parse_stages(schedule: Operand) -> list[tuple[Node, ...]]:
    stages = [
        tuple(
            coercion.to_set(Operand(domain, schedule.span))
            for domain in (stage if isinstance(stage, tuple) else (stage,))
        )
        for stage in coercion.to_list(schedule)
    ]
    visited_sets: set[Node] = set()
    for domain in (domain for stage in stages for domain in stage):
        if domain in visited_sets:
            raise make_spec_error(
                "order", f"`{format_set(domain)}` is listed twice in this order", schedule.span
            )
        visited_sets.add(domain)
    return stages


def walk_leaf_statements(body: Body) -> Iterator[tree.Statement]:
    for statement in body:
        if isinstance(statement, tree.Compound):
            yield from walk_leaf_statements((*statement.body, *getattr(statement, "else_body", ())))
        else:
            yield statement


def get_local_targets(statement: tree.Statement) -> list[tree.Name]:
    targets = statement.targets if isinstance(statement, tree.Assign) else ()
    return [target for target in targets if isinstance(target, tree.Name)]


def get_field_targets(statement: tree.Statement) -> list[tree.Field]:
    targets = statement.targets if isinstance(statement, tree.Assign) else ()
    return [target for target in targets if isinstance(target, tree.Field)]


def check_single_assignment(body: Body, frame: Frame) -> None:
    """A local is recomputed in each stage that reads it, so it must have a single definition."""
    definitions: dict[str, tree.Name] = {}
    for statement in body:
        statement_definitions: dict[str, tree.Name] = {}
        for leaf in walk_leaf_statements([statement]):
            for name in get_local_targets(leaf):
                previous_span = definitions[name.text].span if name.text in definitions else None
                if name.text in frame.values and name.text not in frame.staged_locals:
                    previous_span = frame.defined_at.get(name.text, name.span)
                assert isinstance(leaf, tree.Assign)
                if previous_span or leaf.operator != "=":
                    raise make_spec_error(
                        "order",
                        f"`{name.text}` is reassigned under `order`",
                        name.span,
                        related=[Label(previous_span, "first assigned here")]
                        if previous_span
                        else [],
                        help="use a new name, or store it on a set, as in `SET.name = ...`",
                    )
                statement_definitions[name.text] = name
        definitions |= statement_definitions
    frame.staged_locals |= set(definitions)


def slice_statements(body: Body, is_root: Callable[[tree.Statement], bool]) -> list[tree.Statement]:
    """Return the statements that satisfy `is_root`, and those that assign locals they read."""

    def slice_block(block: Body, live_names: set[str]) -> list[tree.Statement]:
        selected_statements: list[tree.Statement] = []
        for statement in reversed(block):
            if isinstance(statement, tree.Compound):
                branches = [
                    branch for branch in ("body", "else_body") if hasattr(statement, branch)
                ]
                nested_bodies = {
                    branch: tuple(slice_block(getattr(statement, branch), live_names))
                    for branch in branches
                }
                if not any(nested_bodies.values()):
                    continue
                statement = statement.model_copy(update=nested_bodies)
            elif not is_root(statement) and not any(
                n.text in live_names for n in get_local_targets(statement)
            ):
                continue
            selected_statements.append(statement)
            live_names.update(name.text for name in collect_read_names(statement))
        return selected_statements[::-1]

    return slice_block(body, set())
