"""Detects the values that depend on event times, and rejects those that would read later rows."""

from collections.abc import Collection, Iterable

from gnnspec.compiler.ir import sets
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.passes.sampling.pools import is_pool
from gnnspec.core.diagnostics import SpecError, make_spec_error

NOT_CAUSAL = "this model cannot restrict each label to its past"


def make_causality_error(node: Node, reason: str, suggestion: str) -> SpecError:
    assert node.span is not None
    help_text = f"{suggestion}; or set `causal = false` to let labels see the future"
    return make_spec_error("not-causal", f"{NOT_CAUSAL}: {reason}", node.span, help=help_text)


def find_time_dependent_nodes(roots: Iterable[Node], timed_sets: Collection[str]) -> set[Node]:
    """Return the sets and values that change when rows of `timed_sets` are hidden."""
    dependent_nodes: set[Node] = set()
    for node in sort_topologically(roots):
        is_timed = node.op in ("nodes", "edges") and node.attrs.name in timed_sets
        if is_timed or not dependent_nodes.isdisjoint(node.args):
            dependent_nodes.add(node)
    return dependent_nodes


def check_seed_cutoffs(roots: Collection[Node], timed_sets: Collection[str]) -> None:
    """Raise `SpecError` unless a time cutoff on each seed's receptive field is exact."""
    dependent_nodes = find_time_dependent_nodes(roots, timed_sets)
    for node in sort_topologically(roots):
        is_row_count = node.op == "degree" and node.args[0].op == "batch"
        if node in dependent_nodes and (is_pool(node) or is_row_count):
            raise make_causality_error(
                node, "pooling to `global` has a different value at each time", "remove the pool"
            )
        reads_merged_edge = node.op == "origin" and node.args[0].op == "undirected"
        if (
            reads_merged_edge
            and sets.format_set(sets.list_ancestors(node.args[0])[-1]) in timed_sets
        ):
            raise make_causality_error(
                node,
                "`undirected` merges edges that have different times and attributes",
                "declare the edges with `--`",
            )


def check_isolated_nodes(roots: Collection[Node], timed_sets: Collection[str]) -> None:
    """Raise `SpecError` if a later node affects other nodes even when its edges are removed."""
    dependent_nodes = find_time_dependent_nodes(roots, timed_sets)
    for node in sort_topologically(roots):
        if node.op in ("segment_reduce", "degree", "lstm", "rank"):
            node_sets = [index.args[0] for index in node.args if index.op == "batch"]
        elif node.op == "complete":
            node_sets = list(node.type.endpoints)
        elif node.op == "batch_norm" and node.domain and not sets.is_edge_set(node.domain):
            node_sets = [node.domain]
        else:
            continue
        if timed_set_names := [
            sets.format_set(nodes) for nodes in node_sets if nodes in dependent_nodes
        ]:
            raise make_causality_error(
                node,
                f"this reads every `{timed_set_names[0]}` node, "
                "including those later than a scored link",
                f"remove it, or declare `{timed_set_names[0]}` with `at none`",
            )
