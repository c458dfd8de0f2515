"""Run-time loop ops. A loop's body is the set of nodes whose `loop` is its number.

The VJP of a loop returns one gradient for each node of `list_differentiable_operands`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gnnspec.compiler.ir import builder
from gnnspec.compiler.ir.autodiff import (
    NotDifferentiableError,
    build_gradients,
    list_differentiable_operands,
    list_loop_body,
)
from gnnspec.compiler.ir.node import TIME, Node, Type, get_active_arena
from gnnspec.compiler.ir.registry import Trait, define_op, has_trait, make_node, replace_size


def _infer_item(source: Node, position: int) -> Type:
    if source.op == "split":
        x = source.args[0]
        return x.type._replace(shape=replace_size(x.shape, -1, source.attrs.sizes[position]))
    result: Node = source.args[source.attrs.carry_count + position]
    is_carry = position < source.attrs.carry_count
    return result.type if is_carry else result.type._replace(shape=(TIME, *result.shape))


def _clone_body(loop: Node, substitutions: Mapping[Node, Node]) -> dict[Node, Node]:
    clones = dict(substitutions)
    for node in list_loop_body(loop):
        if has_trait(node, Trait.RANDOM) or node.op == "batch_norm":
            raise NotDifferentiableError(node)  # Cloning `node` would repeat its side effect.
        if node not in clones:
            args = (clones.get(arg, arg) for arg in node.args)
            clones[node] = make_node(node.op, *args, attrs=node.attrs)
    return clones


def _list_invariants(loop: Node, results: Sequence[Node]) -> list[Node]:
    body = (node for node in list_loop_body(loop) if node.op not in ("carry", "step"))
    operands = [*(arg for node in body for arg in node.args), *results]
    return [
        x
        for x in dict.fromkeys(operands)
        if x.loop is None and x.type.dtype == "float" and not x.static
    ]


def _compute_scan_vjp(item_gradients: dict[int, Node], scan: Node, *_: Any) -> list[Node | None]:
    """A scan over the reversed steps, which rematerializes the body from each step's carries."""
    carry_count, loop = scan.attrs.carry_count, get_active_arena().allocate_loop()
    carries, results = scan.args[:carry_count], scan.args[carry_count:]
    recording = make_node("scan", *carries, *results[:carry_count], *carries, attrs=scan.attrs)

    def read_reversed(sequence: Node) -> Node:
        return make_node("step", make_node("flip", sequence), attrs=(loop,))

    def make_carry(slot: int, initial_value: Node | None, x: Node) -> Node:
        return make_node("carry", initial_value or builder.fill(0, x.type), attrs=(loop, slot))

    steps = [node for node in list_loop_body(scan) if node.op == "step"]
    substitutions = {step: read_reversed(step.args[0]) for step in steps} | {
        carry: read_reversed(make_node("item", recording, attrs=(carry_count + slot,)))
        for slot, carry in enumerate(carries)
    }
    clones, invariants = _clone_body(scan, substitutions), _list_invariants(scan, results)
    adjoints = {
        slot: make_carry(slot, item_gradients.get(slot), carry)
        for slot, carry in enumerate(carries)
        if carry.type.dtype == "float"
    }
    seeds = adjoints | {k: read_reversed(g) for k, g in item_gradients.items() if k >= carry_count}
    gradients = build_gradients(
        [(clones.get(results[slot], results[slot]), seed) for slot, seed in seeds.items()],
        {*substitutions.values(), *invariants},
    )

    # Each entry is an outer node, and the carry and next value that accumulate its gradient.
    carry_updates = []
    for slot, adjoint in adjoints.items():
        gradient = gradients.get(clones[carries[slot]]) or builder.apply_aligned(
            "mul", adjoint, 0.0
        )
        carry_updates.append((carries[slot].args[0], adjoint, gradient))
    for slot, x in enumerate((x for x in invariants if x in gradients), carry_count):
        total = make_carry(slot, None, x)
        carry_updates.append((x, total, builder.apply_aligned("add", total, gradients[x])))
    steps = [step for step in steps if clones[step] in gradients]
    backward = make_node(
        "scan",
        *(carry for _, carry, _ in carry_updates),
        *(updated_value for _, _, updated_value in carry_updates),
        *(gradients[clones[step]] for step in steps),
        attrs=(loop, len(carry_updates)),
    )
    totals: dict[Node, Node] = {}
    for position, x in enumerate(
        [*(x for x, _, _ in carry_updates), *(step.args[0] for step in steps)]
    ):
        item = make_node("item", backward, attrs=(position,))
        item = item if position < len(carry_updates) else make_node("flip", item)
        totals[x] = builder.apply_aligned("add", totals[x], item) if x in totals else item
    return [totals.get(x) for x in list_differentiable_operands(scan)]


def _compute_converge_vjp(
    g: Node, y: Node, carry: Node, updated_value: Node, graph_index: Node, *_: Any
) -> list[Node | None]:
    """Implicit differentiation: solves `adjoint = g + J.T @ adjoint` at the fixed point."""
    updated_clone = _clone_body(y, {carry: y}).get(updated_value, updated_value)
    invariants, loop = _list_invariants(y, [updated_value]), get_active_arena().allocate_loop()
    adjoint = make_node("carry", g, attrs=(loop, 0))
    if product := build_gradients([(updated_clone, adjoint)], {y}).get(y):
        next_adjoint = builder.apply_aligned("add", g, product)
        g = make_node("converge", adjoint, next_adjoint, graph_index, attrs=(loop, *y.attrs[1:]))
    gradients = build_gradients([(updated_clone, g)], {y, *invariants})
    return [gradients.get(x) for x in list_differentiable_operands(y)]


_IN_LOOP = Trait.SCOPED | Trait.DYNAMIC

define_op("carry", lambda initial, loop, slot: initial.type, "loop slot", _IN_LOOP)
define_op("step", lambda x, loop: x.type._replace(shape=x.shape[1:]), "loop", _IN_LOOP)
# The operands are the carries, their next values, then the values that become sequences.
define_op("scan", lambda *_: Type(dtype="tuple"), "loop carry_count", Trait.LOOP, _compute_scan_vjp)
define_op(
    "converge",
    lambda carry, *_: carry.type,
    "loop tolerance max_iterations message",
    Trait.LOOP,
    _compute_converge_vjp,
)
define_op("item", _infer_item, "position")
