"""Rejects ops that require the full graph and therefore cannot be sampled or chunked."""

from collections.abc import Iterable

from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.core.diagnostics import SpecError, make_spec_error

CANNOT_SAMPLE = "this model cannot be sampled"
_FULL_GRAPH_OPS = {
    "select": "`select` derives a set that depends on the full graph",
    "rank": "`rank` compares each row with all other rows in its group",
    "opposite": "`opposite` reads each edge's reverse edge, which may not be sampled",
    "permutation": "`shuffle` moves values between all rows of a graph",
    "complete": "`complete` connects every pair of nodes in a graph",
    "radius": "`radius` searches all nodes of a graph for neighbours",
    "nearest": "`nearest` searches all nodes of a graph for neighbours",
    "converge": "`converge` has no fixed iteration count",
}


def make_sampling_error(node: Node, reason: str, help: str | None = None) -> SpecError:
    assert node.span is not None
    message = f"{CANNOT_SAMPLE}: {reason}"
    return make_spec_error(
        "cannot-sample", message, node.span, help=help or "remove the `sampler` setting"
    )


def is_query_pair_set(domain: Node | None) -> bool:
    return domain is not None and domain.op == "edges" and domain.attrs.name.endswith(".pairs")


def check_no_loss_terms(program: Program) -> None:
    for name in program.settings.loss_terms:
        raise make_sampling_error(
            program.outputs[name],
            f"`minimize` averages `{name}` over all rows, but only the predicted rows are computed",
            None if program.settings.sampler else "remove the term, or set `causal = false`",
        )


def check_locality(roots: Iterable[Node]) -> None:
    """Raise `SpecError` unless `roots` need only a fixed hop count and pooling to `global`."""
    for node in sort_topologically(roots):
        if reason := _FULL_GRAPH_OPS.get(node.op):
            raise make_sampling_error(node, reason)
        if node.op == "lstm" and node.args[1].op not in ("src", "dst"):
            raise make_sampling_error(node, "this `lstm` reads all rows of a graph sequentially")
        if node.loop is not None and node.op in ("gather", "segment_reduce", "lstm", "pad_loops"):
            raise make_sampling_error(
                node, "message passing inside `scan` adds hops at every time step"
            )
        if node.op == "scan" and len({x.domain for x in node.args} - {None}) > 1:
            raise make_sampling_error(node, "this `scan` has state on more than one set")
        derives_from_pairs = node.type.dtype == "set" and any(map(is_query_pair_set, node.args))
        is_aggregation = node.op in ("segment_reduce", "lstm", "degree")
        if derives_from_pairs or (
            is_aggregation and is_query_pair_set(node.args[node.op != "degree"].domain)
        ):
            raise make_sampling_error(
                node, "a pair's score would depend on the other pairs in its batch"
            )
