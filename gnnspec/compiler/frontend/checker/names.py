"""Collects bound and read names, and builds diagnostics for undefined names and attributes."""

import re
from functools import cache

from gnnspec.compiler.frontend.checker.builtins import PREDEFINED
from gnnspec.compiler.frontend.checker.state import Frame
from gnnspec.compiler.frontend.checker.values import is_set
from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.sets import format_set
from gnnspec.core.diagnostics import Label, SpecError, make_spec_error
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.errors import suggest_similar_name

_FUNCTION_SUGGESTIONS = {
    "add": "sum",
    "avg": "mean",
    "cat": "concat",
    "dense": "linear",
    "embedding": "embed",
    "F": "relu(x)",
    "gru": "gru_cell",
    "log1p": "log(1 + x)",
    "permute": "transpose",
    "square": "x ** 2",
    "swish": "silu",
    "T": "transpose",
    "torch": "relu(x)",
    "unsqueeze": "reshape",
    "view": "reshape",
}


@cache
def index_library_layers() -> dict[str, str]:
    """Map each standard library layer to its module name."""
    return {
        name: f"std.{path.stem}"
        for path in sorted((SPECS_DIRECTORY / "std").glob("*.gnn"))
        for name in re.findall(r"^layer (\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    }


def collect_bound_names(definition: tree.Syntax) -> list[tree.Name]:
    """Return every name in `definition` that binds a local variable."""
    names: list[tree.Name] = []
    for node in definition.walk_subtree():
        match node:
            case tree.Assign():
                names += (target for target in node.targets if isinstance(target, tree.Name))
            case tree.For() | tree.Comprehension():
                names += node.names
            case tree.Parameter() | tree.Aggregate() | tree.Output() if node.name:
                names.append(node.name)
    return names


def collect_read_names(syntax: tree.Syntax) -> list[tree.Name]:
    nodes = list(syntax.walk_subtree())
    labelled_types = tree.Field | tree.Argument | tree.Definition
    labels = [node.name for node in nodes if isinstance(node, labelled_types)]
    not_read = {id(name) for name in (*labels, *collect_bound_names(syntax))}
    return [node for node in nodes if isinstance(node, tree.Name) and id(node) not in not_read]


def make_unknown_name_error(name: tree.Name, frame: Frame) -> SpecError:
    identifier = name.text
    local_names = collect_bound_names(frame.owner) if isinstance(frame.owner, tree.Syntax) else []
    if assigned_name := next((other for other in local_names if other.text == identifier), None):
        is_assigned_later = (
            assigned_name.span.start >= name.span.start or assigned_name.span.line == name.span.line
        )
        return make_spec_error(
            "unassigned",
            f"`{identifier}` is read before it is assigned"
            if is_assigned_later
            else f"`{identifier}` has no value here",
            name.span,
            related=[Label(assigned_name.span, "assigned here")]
            if assigned_name is not name
            else [],
            help=f"assign it first: `{identifier} = ...`"
            if is_assigned_later
            else "a name assigned in a `pass` or in an untaken branch is undefined outside it",
        )
    owners = [key[0] for key in frame.values if isinstance(key, tuple) and key[1] == identifier]
    candidates = [*(other.text for other in local_names), *frame.module.names, *PREDEFINED]
    if identifier in index_library_layers():
        hint: str | None = f"import it: `use {index_library_layers()[identifier]} ({identifier})`"
    elif owners:
        hint = f"did you mean `{format_set(owners[0])}.{identifier}`?"
    elif identifier in _FUNCTION_SUGGESTIONS:
        hint = f"did you mean `{_FUNCTION_SUGGESTIONS[identifier]}`?"
    else:
        hint = suggest_similar_name(identifier, candidates) or suggest_similar_name(
            identifier, index_library_layers()
        )
    return make_spec_error("unknown-name", f"`{identifier}` is not defined", name.span, help=hint)


def suggest_function_call(method: str, owner: str) -> str | None:
    """Return help text for `owner.method` if `method` names a built-in function."""
    identifier = _FUNCTION_SUGGESTIONS.get(method, method)
    return (
        f"functions are not methods: write `{identifier}({owner})`"
        if identifier in PREDEFINED
        else None
    )


def make_unknown_attribute_error(domain: Node, name: tree.Name, frame: Frame) -> SpecError:
    candidates = [key[1] for key in frame.values if isinstance(key, tuple) and key[0] is domain]
    owner = format_set(domain)
    is_assigned = isinstance(frame.owner, tree.Syntax) and any(
        isinstance(target, tree.Field) and target.span.text == f"{owner}.{name.text}"
        for node in frame.owner.walk_subtree()
        if isinstance(node, tree.Assign)
        for target in node.targets
    )
    if is_assigned:
        message = f"`{owner}.{name.text}` is read before it is assigned"
        help_text = f"assign it first: `{owner}.{name.text} = ...`"
        return make_spec_error("unassigned", message, name.span, help=help_text)
    attribute_list = (
        f"available attributes: {', '.join(f'`{other}`' for other in candidates)}"
        if candidates
        else None
    )
    hint = suggest_similar_name(name.text, candidates) or attribute_list
    return make_spec_error(
        "unknown-name", f"`{owner}` has no attribute `{name.text}`", name.span, help=hint
    )


def check_shadowing(name: tree.Name, frame: Frame) -> None:
    value = frame.module.names.get(name.text)
    if name.text == "global" or (isinstance(value, Node) and is_set(value)):
        help_text = f"choose another name, or assign an attribute: `{name.text}.h = ...`"
        raise make_spec_error(
            "shadowed-set", f"`{name.text}` is the name of a set", name.span, help=help_text
        )
