"""Dense lowering, for very small graphs. Operator launch overhead dominates at that size, so
segment sums become matmuls with small dense matrices that all layers share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from gnnspec.compiler.backends.onnx.graph import Tensor, emit_op
from gnnspec.compiler.backends.onnx.lowering import Lowering
from gnnspec.compiler.backends.onnx.neighbors import list_shared_search_nodes
from gnnspec.compiler.backends.onnx.passes.finite import find_maybe_nonfinite
from gnnspec.compiler.backends.onnx.sets import Index
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.registry import make_node
from gnnspec.compiler.ir.sets import SEARCH_OPS
from gnnspec.compiler.passes.analysis import predicates
from gnnspec.compiler.passes.analysis.spmm import match_spmm


class _SparseProduct(NamedTuple):
    """`post_scale * sum(weight * (pre_scale * x)[source])`, grouped by `target`."""

    x: Node
    source: Node
    target: Node
    weight: Node | None
    pre_scale: Node | None
    post_scale: Node | None


def _split_static_scale(node: Node) -> tuple[Node, Node | None]:
    """Split `node` into a value and a static per-row scale, which is None if there is none."""
    row_scale = predicates.match_row_scale(node)
    if row_scale and row_scale[1].static and row_scale[1].domain and row_scale[1].shape == (1,):
        return row_scale
    return node, None


def _needs_scatter(index: Node) -> bool:
    """Whether `index` has no dense matrix. Its target may be larger than the inputs, or it may be
    empty although no input is: in old runtimes a matmul over zero rows returns uninitialised
    memory."""
    structure = sort_topologically(
        [index], lambda x: () if x.op in ("select", *SEARCH_OPS) else x.args
    )
    return index.target.op not in ("nodes", "global") or any(
        node.op in ("select", "compose")
        or (node.op in SEARCH_OPS and not list_shared_search_nodes([node]))
        for node in structure
    )


def _match_product(node: Node) -> _SparseProduct | None:
    total, post_scale = _split_static_scale(node)
    spmm = match_spmm(total)
    if spmm is None or _needs_scatter(total.args[1]) or _needs_scatter(spmm[1]):
        return None
    x, pre_scale = _split_static_scale(spmm[0])
    return _SparseProduct(x, spmm[1], total.args[1], spmm[2], pre_scale, post_scale)


class DenseLowering(Lowering):
    @cached_property
    def _maybe_nonfinite(self) -> set[Node]:
        """Nodes that cannot use a matmul: it reads every row, and 0 * inf from another row is
        NaN."""
        return find_maybe_nonfinite(self.nodes)

    def _match_finite_product(self, node: Node) -> _SparseProduct | None:
        return None if node in self._maybe_nonfinite else _match_product(node)

    def get_dependencies(self, node: Node) -> Sequence[Node]:
        product = self._match_finite_product(node)
        return (
            [operand for operand in product if operand]
            if product
            else super().get_dependencies(node)
        )

    def lower_node(self, node: Node) -> Any:
        if product := self._match_finite_product(node):
            matrix, x = self._emit_product_matrix(product), self.get_value(product.x)
            return _emit_matmul(matrix, x, node, is_transposed=False)
        is_sum = node.op == "segment_reduce" and node.attrs.reducer == "sum"
        if is_sum and node not in self._maybe_nonfinite and not _needs_scatter(node.args[1]):
            matrix, x = self._emit_one_hot(node.args[1]), self.get_value(node.args[0])
            return _emit_matmul(matrix, x, node, is_transposed=True)
        if node.op == "degree" and not _needs_scatter(node.args[0]):
            return emit_op("ReduceSum", self._emit_degree_matrix(node.args[0]), [1], keepdims=1)
        return super().lower_node(node)

    def _emit_identity(self, index: Node) -> Tensor:
        group_count: Tensor = self.get_value(index).group_count
        return emit_op(
            "EyeLike", emit_op("Expand", 0.0, emit_op("Concat", group_count, group_count, axis=0))
        )

    def _emit_one_hot(self, index: Node) -> Tensor:
        lowered_index: Index = self.get_value(index)
        return self._emit_identity(index).gather_rows(lowered_index.positions)

    def _emit_adjacency(self, target: Node, source: Node) -> Tensor:
        edges = target.args[0]
        if edges.op == "self_loops" and {target.op, source.op} == {"src", "dst"}:
            base_adjacency = self._emit_adjacency(
                *(make_node(endpoint.op, edges.args[0]) for endpoint in (target, source))
            )
            return emit_op("Max", base_adjacency, self._emit_identity(target))
        return emit_op("Gemm", self._emit_one_hot(target), self._emit_one_hot(source), transA=1)

    def _emit_degree_matrix(self, index: Node) -> Tensor:
        """A matrix whose row sums are the degrees. Reuses an adjacency matrix if there is one."""
        for node in self.nodes:
            product = match_spmm(node)
            if (
                product
                and node.args[1] is index
                and product[2] is None
                and not _needs_scatter(product[1])
            ):
                return self._emit_adjacency(index, product[1])
        return emit_op("Transpose", self._emit_one_hot(index))

    def _emit_product_matrix(self, product: _SparseProduct) -> Tensor:
        if product.weight is None:
            matrix = self._emit_adjacency(product.target, product.source)
        else:
            weights = self.get_value(product.weight).reshape(-1, 1)
            targets, sources = map(self._emit_one_hot, (product.target, product.source))
            matrix = emit_op("Gemm", targets * weights, sources, transA=1)
        if product.pre_scale:
            matrix = matrix * self.get_value(product.pre_scale).reshape(-1)
        return matrix * self.get_value(product.post_scale) if product.post_scale else matrix


def _emit_matmul(matrix: Tensor, x: Tensor, node: Node, is_transposed: bool) -> Tensor:
    rows = x if len(node.shape) == 1 else emit_op("Flatten", x, axis=1)
    flat_product = emit_op("Gemm", matrix, rows, transA=1) if is_transposed else matrix @ rows
    if len(node.shape) == 1:
        return flat_product
    if node.type.timed:
        return flat_product.reshape(flat_product.size(), x.size(1), *node.type.features)
    return flat_product.reshape(0, *node.shape)
