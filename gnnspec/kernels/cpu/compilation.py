"""Compiles loop nests and the shared routines to machine code.

A function is executed once on symbolic values, which emit LLVM IR through llvmlite.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import binding, ir

from gnnspec.kernels.cpu import driver, grouped_matmul, integers, matmul, rows, vectors
from gnnspec.kernels.cpu.elementwise import LOWERINGS
from gnnspec.kernels.cpu.frame import ENTRY_POINT
from gnnspec.kernels.cpu.integers import I64, Integer, load_int64

_BUILDER_FUNCTIONS = (
    "splat",
    "make_identity",
    "iterate_strips",
    "allocate_stack",
    "StripReduction",
)
"""A loop nest's source calls these without their first argument, the builder."""


def compile_loop_nest(source: str, machine: Any) -> bytes:
    namespace = vars(integers) | vars(vectors) | vars(rows)
    namespace |= {f"{name}_": partial(rows.apply_elementwise, name) for name in LOWERINGS}
    builder = _declare_entry_point()
    namespace |= {name: partial(namespace[name], builder) for name in _BUILDER_FUNCTIONS}
    exec(compile(source, "<gnnspec kernel>", "exec"), namespace)
    _emit_routine(builder, namespace["run_loop_nest"])
    return _emit_object_code(builder.module, machine)


def compile_routine(name: str, machine: Any) -> bytes:
    builder = _declare_entry_point()
    _emit_routine(builder, (vars(driver) | vars(matmul) | vars(grouped_matmul))[name])
    return _emit_object_code(builder.module, machine)


def _declare_entry_point() -> Any:
    function = ir.Function(ir.Module(), driver.FUNCTION_TYPE, ENTRY_POINT)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    # The entry block holds only the allocas.
    builder.branch(body := function.append_basic_block())
    builder.position_at_end(body)
    return builder


def _emit_routine(builder: Any, routine: Callable[..., Integer | None]) -> None:
    """Loads the arguments of `routine` from a table. A leading `table` receives its address."""
    table = Integer(builder, builder.function.args[0])
    names = list(inspect.signature(routine).parameters)
    addresses = [table] if names[0] == "table" else []
    result = routine(
        *addresses, *(load_int64(table, k) for k in range(len(names) - len(addresses)))
    )
    builder.ret(result.value if result else I64(0))


def _emit_object_code(module: Any, machine: Any) -> bytes:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed_module = binding.parse_assembly(str(module))
    # The IR is already vectorized and blocked. A standard pipeline would unroll its loops again.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    tuning = binding.create_pipeline_tuning_options()
    passes.run(parsed_module, binding.create_pass_builder(machine, tuning))
    return bytes(machine.emit_object(parsed_module))
