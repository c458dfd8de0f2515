"""Selects the nodes that are fused into kernels for PyTorch."""

from collections.abc import Iterator

from gnnspec.compiler.ir.node import Node, collect_users
from gnnspec.compiler.ir.ops import FUSABLE
from gnnspec.compiler.ir.ops.grouped import GROUPED_OPS
from gnnspec.compiler.ir.program import Program
from gnnspec.compiler.ir.sets import is_edge_set
from gnnspec.compiler.passes.fusion import legalization
from gnnspec.compiler.passes.fusion.legalization import MAX_ROW_WIDTH, find_size_violation
from gnnspec.compiler.passes.fusion.regions import Region, Unit, partition_regions, trim_regions
from gnnspec.compiler.passes.fusion.sparsity import find_sparse_nodes, mark_sparse_inputs
from gnnspec.compiler.passes.rules.projections import is_wide_input, merge_sibling_linears
from gnnspec.compiler.passes.rules.time import fold_time_into_rows

_MAX_KERNEL_OPS = 250
_VIEW_OPS = ("reshape", "slice", "expand")


def partition_kernels(program: Program) -> tuple[Program, list[Unit]]:
    """The legalized program, and its fused regions and unfused nodes in execution order."""
    program = fold_time_into_rows(legalization.decompose_for_kernels(program), FUSABLE)
    program = mark_sparse_inputs(
        merge_sibling_linears(program, lambda x: is_wide_input(x) or x.shape[-1] > MAX_ROW_WIDTH)
    )
    program = legalization.parameterize_constants(legalization.split_dropouts(program))
    nodes = program.list_nodes()
    sparse = find_sparse_nodes(nodes)
    users = collect_users(nodes)

    def is_fusable(node: Node) -> bool:
        if node.op == "reshape" and any(user.op in GROUPED_OPS for user in users[node]):
            return False  # A kernel would store a copy, where PyTorch returns a view.
        is_candidate = node.domain is not None and not node.static and sparse.isdisjoint(node.args)
        return is_candidate and _find_fusion_obstacle(node) is None

    units = partition_regions(nodes, program.roots, is_fusable, defer=True)
    return program, trim_regions(units, program.roots, _select_kernel_nodes)


def _find_fusion_obstacle(node: Node) -> str | None:
    if node.op not in FUSABLE:
        return f"`{node.op}` has no kernel lowering"
    if node.op == "segment_reduce" and is_edge_set(node.domain):
        return "it reduces into an edge set"
    violations = (find_size_violation(x) for x in (node, *node.args) if x.is_tensor)
    return next(filter(None, violations), None)


def _select_kernel_nodes(region: Region) -> list[Node]:
    compute_nodes = [node for node in region.nodes if node.op not in _VIEW_OPS]
    has_floats = any(x.type.dtype == "float" and x.op != "dropout_keys" for x in region.inputs)
    is_profitable = (
        region.index or len(compute_nodes) > 1 or any(node.op == "linear" for node in compute_nodes)
    )
    return (
        region.nodes
        if is_profitable and has_floats and len(compute_nodes) <= _MAX_KERNEL_OPS
        else []
    )


def list_eager_fallbacks(units: list[Unit]) -> Iterator[tuple[Node, str]]:
    """The unfused nodes that process edges at run time, each with the reason."""
    for node in units:
        if isinstance(node, Region) or node.static or not node.is_tensor or not node.args:
            continue
        is_view = node.op in (*_VIEW_OPS, "input", "dropout_keys", "relabel", "item", "broadcast")
        is_view |= node.op == "image_shift"
        if not is_view and any(is_edge_set(x.domain) for x in (node, node.args[0])):
            yield (
                node,
                _find_fusion_obstacle(node) or f"its region has 1 op or over {_MAX_KERNEL_OPS}",
            )
