"""Emits LLVM integer arithmetic and loops through Python's operators and `for` statement."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from gnnspec.kernels.cpu.target import CACHE_LINE_BYTES

I32, I64 = ir.IntType(32), ir.IntType(64)


class SymbolicValue:
    """An LLVM value, with the builder that emits the instructions that use it."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value


class Integer(SymbolicValue):
    def to_operand(self, other: "Integer | int") -> Any:
        return other.value if isinstance(other, Integer) else I64(other)

    def __add__(self, other: "Integer | int") -> "Integer":
        if other == 0:
            return self
        return Integer(self.builder, self.builder.add(self.value, self.to_operand(other)))

    def __sub__(self, other: "Integer | int") -> "Integer":
        return Integer(self.builder, self.builder.sub(self.value, self.to_operand(other)))

    def __mul__(self, other: "Integer | int") -> "Integer":
        return Integer(self.builder, self.builder.mul(self.value, self.to_operand(other)))

    def __floordiv__(self, other: "Integer | int") -> "Integer":
        return Integer(self.builder, self.builder.udiv(self.value, self.to_operand(other)))

    def __and__(self, other: int) -> "Integer":
        return Integer(self.builder, self.builder.and_(self.value, self.to_operand(other)))

    def compare(self, symbol: str, other: "Integer | int") -> Any:
        return self.builder.icmp_signed(symbol, self.value, self.to_operand(other))

    def to_pointer(self, pointee_type: Any) -> Any:
        return self.builder.inttoptr(self.value, pointee_type.as_pointer())


def make_integer(builder: Any, number: int) -> Integer:
    return Integer(builder, I64(number))


def select_smaller(a: Integer, b: Integer | int) -> Integer:
    return Integer(a.builder, a.builder.select(a.compare("<", b), a.value, a.to_operand(b)))


def select_larger(a: Integer, b: Integer) -> Integer:
    return Integer(a.builder, a.builder.select(a.compare(">", b), a.value, b.value))


def select_integer(flag: Integer, if_true: Integer, if_false: Integer) -> Integer:
    selected_value = flag.builder.select(flag.compare("!=", 0), if_true.value, if_false.value)
    return Integer(flag.builder, selected_value)


def load_int64(address: Integer, position: Integer | int) -> Integer:
    return Integer(address.builder, address.builder.load((address + position * 8).to_pointer(I64)))


def load_int32(address: Integer, position: Integer) -> Integer:
    builder = address.builder
    return Integer(
        builder, builder.sext(builder.load((address + position * 4).to_pointer(I32)), I64)
    )


def store_int64(address: Integer, position: Integer | int, number: Integer | int) -> None:
    address.builder.store(address.to_operand(number), (address + position * 8).to_pointer(I64))


def store_int32(address: Integer, position: Integer, number: Integer) -> None:
    builder = address.builder
    builder.store(builder.trunc(number.value, I32), (address + position * 4).to_pointer(I32))


def allocate_stack(builder: Any, byte_count: int) -> Integer:
    with builder.goto_entry_block():
        pointer = builder.alloca(ir.ArrayType(ir.IntType(8), byte_count))
    pointer.align = CACHE_LINE_BYTES
    return Integer(builder, builder.ptrtoint(pointer, I64))


class Variable[Value: SymbolicValue]:
    """A mutable integer or vector, for values that a loop updates."""

    def __init__(self, initial_value: Value) -> None:
        self._builder, self._wrap = initial_value.builder, type(initial_value)
        with self._builder.goto_entry_block():
            self._pointer = self._builder.alloca(initial_value.value.type)
        self.store(initial_value)

    def load(self) -> Value:
        return self._wrap(self._builder, self._builder.load(self._pointer))

    def store(self, x: Value) -> None:
        self._builder.store(x.value, self._pointer)


@contextmanager
def repeat_while(builder: Any, emit_condition: Callable[[], Any]) -> Iterator[None]:
    header, body, exit_block = (builder.append_basic_block() for _ in range(3))
    builder.branch(header)
    builder.position_at_end(header)
    builder.cbranch(emit_condition(), body, exit_block)
    builder.position_at_end(body)
    yield
    builder.branch(header)
    builder.position_at_end(exit_block)


def iterate_range(start: Integer, stop: Integer | int, step: int = 1) -> Iterator[Integer]:
    """Emits a run-time loop. Python executes the `for` body once, to emit its instructions."""
    builder = start.builder
    preheader = builder.block
    body, exit_block = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(start.compare("<", stop), body, exit_block)
    builder.position_at_end(body)
    position = Integer(builder, builder.phi(I64))
    position.value.add_incoming(start.value, preheader)
    yield position
    next_position = position + step
    position.value.add_incoming(next_position.value, builder.block)
    builder.cbranch(next_position.compare("<", stop), body, exit_block)
    builder.position_at_end(exit_block)
