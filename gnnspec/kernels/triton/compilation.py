"""Compiles generated Triton source, for the current device or ahead of time."""

import hashlib
import linecache
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import triton
from triton.compiler import ASTSource

from gnnspec.kernels.triton import functions

Launcher = Callable[[int, Sequence[Any]], None]
"""Launches a kernel, given the number of programs and the arguments."""
POINTER_TYPES = {
    **{torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"},
    **{torch.bool: "*i1", torch.int32: "*i32", torch.int64: "*i64"},
}
_PIPELINE_DEPTHS = (3, 2, 1)


def load_function(text: str) -> Any:
    filename = f"<gnnspec kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    source = f"@triton.jit\n{text}"
    # Triton reads a function's source through `inspect`.
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = dict(vars(functions))
    exec(compile(source, filename, "exec"), namespace)
    return namespace.popitem()[1]


def compile_for_target(
    text: str, types: Sequence[str], warp_count: int, target: Any, pipeline_depth: int = 3
) -> Any:
    """Every pointer must be 16-byte aligned. No argument's value specializes the kernel."""
    function = load_function(text)
    alignment_hints = {
        (k,): [["tt.divisibility", 16]] for k, name in enumerate(types) if name[0] == "*"
    }
    source = ASTSource(
        function, dict(zip(function.arg_names, types, strict=True)), {}, alignment_hints
    )
    # Without contraction, a rematerialized value is bitwise identical in every kernel.
    options = {"num_warps": warp_count, "num_stages": pipeline_depth, "enable_fp_fusion": False}
    return triton.compile(source, target, options)


@cache
def compile_launcher(text: str, types: tuple[str, ...], warp_count: int, device: Any) -> Launcher:
    if functions.IS_INTERPRETED:
        function = load_function(text)
        return lambda program_count, arguments: function[(program_count,)](*arguments)
    with torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
        for depth in _PIPELINE_DEPTHS:
            kernel = compile_for_target(text, types, warp_count, target, depth)
            try:
                kernel[(1, 1, 1)]  # Loads the binary, and checks its shared memory.
                break
            except triton.OutOfResources:
                if depth == _PIPELINE_DEPTHS[-1]:
                    raise
    return lambda program_count, arguments: kernel[(program_count, 1, 1)](*arguments)
