"""A region's CPU kernels, which save or rematerialize the matrix products on its edges."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gnnspec.compiler.ir.region import RegionIR
from gnnspec.kernels.cpu.launch import CpuKernel
from gnnspec.kernels.specialization import Outputs, Specialization

_MIN_SAVED_INNER_SIZE = 64
"""With fewer terms in each element, recomputing a product is as fast as writing and reading it."""
_MAX_SAVED_EDGE_BYTES = 256 << 20
"""A call that would save more rematerializes instead. The gradients differ only in rounding."""


class CpuSpecialization(Specialization):
    def __init__(self, region: RegionIR, run_reference: Callable[..., Outputs]) -> None:
        super().__init__(region, run_reference, CpuKernel)
        products = frozenset(
            x
            for x in self._spec.list_nodes()
            if x.op == "linear"
            and self._spec.is_on_edges(x)
            and x.args[0].shape[-1] >= _MIN_SAVED_INNER_SIZE
            and x not in region.outputs
        )
        self._saved_edge_bytes = sum(4 * x.type.width for x in products)
        compile_kernel = partial(CpuKernel, edge_products=products)
        self._saving_variant = products and Specialization(region, run_reference, compile_kernel)

    def __call__(self, arguments: Sequence[Any]) -> Outputs:
        if self._saving_variant:
            edge_count = len(arguments[self._length_position])
            if edge_count * self._saved_edge_bytes <= _MAX_SAVED_EDGE_BYTES:
                return self._saving_variant(arguments)
        return super().__call__(arguments)
