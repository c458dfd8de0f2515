"""The CPU lowering of each elementwise op, on LLVM vectors.

No fast-math flag is set, so NaNs propagate and a rematerialized value is bitwise identical.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from gnnspec.kernels.cpu.integers import I32, SymbolicValue, iterate_range, make_integer

F32 = ir.FloatType()

_LN2_HIGH = 0.693359375
"""The leading bits of log 2, few enough that a small integer times them is exact."""
_INVERSE_TWO_PI = 0x28BE60DB9391054A7F09D5F47D4D377036D8A566
"""2 ** 160 / (2 pi), rounded down."""


class FloatVector(SymbolicValue):
    """A vector of floats with Python's operators. True and false are 1 and 0."""

    def __len__(self) -> int:
        return int(self.value.type.count)

    def to_operand(self, other: "FloatVector | float") -> Any:
        return (
            other.value if isinstance(other, FloatVector) else make_constant(str(other), len(self))
        )

    def _wrap_value(self, value: Any) -> "FloatVector":
        return FloatVector(self.builder, value)

    def __add__(self, other: "FloatVector | float") -> "FloatVector":
        return self._wrap_value(self.builder.fadd(self.value, self.to_operand(other)))

    def __sub__(self, other: "FloatVector | float") -> "FloatVector":
        return self._wrap_value(self.builder.fsub(self.value, self.to_operand(other)))

    def __mul__(self, other: "FloatVector | float") -> "FloatVector":
        return self._wrap_value(self.builder.fmul(self.value, self.to_operand(other)))

    def __truediv__(self, other: "FloatVector | float") -> "FloatVector":
        return self._wrap_value(self.builder.fdiv(self.value, self.to_operand(other)))

    def __rtruediv__(self, other: float) -> "FloatVector":
        return self._wrap_value(self.builder.fdiv(self.to_operand(other), self.value))

    def __neg__(self) -> "FloatVector":
        return self._wrap_value(self.builder.fneg(self.value))

    def call_intrinsic(
        self, intrinsic: str, *other_operands: "FloatVector | float"
    ) -> "FloatVector":
        vector_type = self.value.type
        operands = [self.value, *map(self.to_operand, other_operands)]
        function = declare_function(
            self.builder, f"llvm.{intrinsic}.v{vector_type.count}f32", vector_type, operands
        )
        return self._wrap_value(self.builder.call(function, operands))

    def select(
        self,
        predicate: str,
        bound: "FloatVector | float",
        if_true: "FloatVector | float",
        if_false: "FloatVector | float",
    ) -> "FloatVector":
        """As in IEEE 754, every comparison except `!=` is false for NaN."""
        compare = self.builder.fcmp_unordered if predicate == "!=" else self.builder.fcmp_ordered
        mask = compare(predicate, self.value, self.to_operand(bound))
        return self._wrap_value(
            self.builder.select(mask, self.to_operand(if_true), self.to_operand(if_false))
        )

    def evaluate_polynomial(self, coefficients: Sequence[float]) -> "FloatVector":
        """`coefficients` start with the constant term."""
        result = self._wrap_value(self.to_operand(coefficients[-1]))
        for coefficient in reversed(coefficients[:-1]):
            result = result.call_intrinsic("fmuladd", self, coefficient)
        return result

    def make_int_vector(self, number: int) -> Any:
        return ir.Constant(ir.VectorType(I32, len(self)), [number] * len(self))

    def to_bits(self) -> Any:
        return self.builder.bitcast(self.value, self.make_int_vector(0).type)

    def from_bits(self, bits: Any) -> "FloatVector":
        return self._wrap_value(self.builder.bitcast(bits, self.value.type))


@cache
def make_constant(number: str, width: int) -> Any:
    """`number` is text so that the cache distinguishes -0.0 from 0.0, and matches NaN keys."""
    return ir.Constant(ir.VectorType(F32, width), [F32(float(np.float32(number)))] * width)


def declare_function(builder: Any, name: str, result: Any, operands: Sequence[Any]) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.module.globals.get(name) or ir.Function(builder.module, signature, name)


def _compute_exp(x: FloatVector) -> FloatVector:
    """2 ** n times a Taylor series. Results too small to be normal numbers are 0."""
    clamped_input = x.select(">", 89.0, 89.0, x)
    power_of_two = (clamped_input * math.log2(math.e)).call_intrinsic("rint")
    power_of_two = power_of_two.select(
        ">", 127.0, 127.0, power_of_two.select(">", -126.0, power_of_two, -126.0)
    )
    remainder = power_of_two.call_intrinsic(
        "fmuladd",
        _LN2_HIGH - math.log(2),
        power_of_two.call_intrinsic("fmuladd", -_LN2_HIGH, clamped_input),
    )
    series = remainder.evaluate_polynomial([1 / math.factorial(power) for power in range(8)])
    exponent = x.builder.add(
        x.builder.fptosi(power_of_two.value, x.make_int_vector(0).type), x.make_int_vector(127)
    )
    return x.select(
        "<", -87.0, 0.0, series * x.from_bits(x.builder.shl(exponent, x.make_int_vector(23)))
    )


def _compute_log_ratio(ratio: FloatVector) -> FloatVector:
    """log((1 + s) / (1 - s)), for s <= 1 / 3."""
    return ratio * (ratio * ratio).evaluate_polynomial([2 / (2 * term + 1) for term in range(7)])


def _compute_log(x: FloatVector) -> FloatVector:
    builder, normalized_input = x.builder, x.select("<", 1e-30, x * 2.0**64, x)
    two_thirds = 0x3F2AAAAB
    exponent = builder.ashr(
        builder.sub(normalized_input.to_bits(), x.make_int_vector(two_thirds)),
        x.make_int_vector(23),
    )
    mantissa = x.from_bits(
        builder.sub(normalized_input.to_bits(), builder.shl(exponent, x.make_int_vector(23)))
    )
    power_of_two = FloatVector(builder, builder.sitofp(exponent, x.value.type)) - x.select(
        "<", 1e-30, 64.0, 0.0
    )
    result = power_of_two.call_intrinsic(
        "fmuladd", math.log(2), _compute_log_ratio((mantissa - 1.0) / (mantissa + 1.0))
    )
    result = x.select(">", 0.0, result, x.select("==", 0.0, -math.inf, math.nan))
    return x.select("==", math.inf, x, result)


def _compute_expm1(x: FloatVector) -> FloatVector:
    series = x * x.evaluate_polynomial([1 / math.factorial(power + 1) for power in range(6)])
    return x.call_intrinsic("fabs").select("<", 0.25, series, _compute_exp(x) - 1.0)


def _compute_tanh(x: FloatVector) -> FloatVector:
    expm1 = _compute_expm1(x.call_intrinsic("fabs") * -2.0)
    return (expm1 / (expm1 + 2.0)).call_intrinsic("copysign", x)


def _compute_erf(x: FloatVector) -> FloatVector:
    """Abramowitz and Stegun's formula 7.1.26, with absolute error <= 1.5e-7."""
    polynomial_argument = 1.0 / (x.call_intrinsic("fabs") * 0.3275911 + 1.0)
    tail = polynomial_argument.evaluate_polynomial(
        [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    )
    return (-(tail * _compute_exp(-(x * x))) + 1.0).call_intrinsic("copysign", x)


def _compute_atan(x: FloatVector) -> FloatVector:
    """A Taylor series, after reducing the argument to at most tan(pi / 8)."""
    magnitude, bound = x.call_intrinsic("fabs"), math.tan(math.pi / 8)
    ratio = magnitude.select(">", 1.0, 1.0 / magnitude, magnitude)
    reduced_argument = ratio.select(">", bound, (ratio - 1.0) / (ratio + 1.0), ratio)
    series = (reduced_argument * reduced_argument).evaluate_polynomial(
        [(-1) ** k / (2 * k + 1) for k in range(9)]
    )
    angle = reduced_argument * series + ratio.select(">", bound, math.pi / 4, 0.0)
    return magnitude.select(">", 1.0, -angle + math.pi / 2, angle).call_intrinsic("copysign", x)


def _compute_softplus(x: FloatVector) -> FloatVector:
    exp_term = _compute_exp(-x.call_intrinsic("fabs"))
    return x.select(">", 0.0, x, 0.0) + _compute_log_ratio(exp_term / (exp_term + 2.0))


def _compute_sin(x: FloatVector, phase: float) -> FloatVector:
    """sin(x + 2 pi phase). The argument is reduced to turns in float64, exactly at any size."""
    builder, double_type = x.builder, ir.VectorType(ir.DoubleType(), len(x))

    def make_double_vector(number: float) -> Any:
        return ir.Constant(double_type, [number] * len(x))

    def compute_fraction(value: Any) -> Any:
        round_function = declare_function(builder, f"llvm.rint.v{len(x)}f64", double_type, [value])
        return builder.fsub(value, builder.call(round_function, [value]))

    x_float64, turns = builder.fpext(x.value, double_type), make_double_vector(phase)
    for number in range(1, 6):
        # A 24-bit mantissa times 29 bits of 1 / (2 pi) is exact in float64.
        chunk = (_INVERSE_TWO_PI >> (160 - 29 * number)) % 2**29 / 2 ** (29 * number)
        turns = builder.fadd(
            turns, compute_fraction(builder.fmul(x_float64, make_double_vector(chunk)))
        )
    half_turns = builder.fadd(turns, turns)
    offset = compute_fraction(half_turns)
    parity = compute_fraction(
        builder.fmul(builder.fsub(half_turns, offset), make_double_vector(0.5))
    )
    angle = x._wrap_value(
        builder.fptrunc(builder.fmul(offset, make_double_vector(math.pi)), x.value.type)
    )
    coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    result = angle * (angle * angle).evaluate_polynomial(coefficients)
    return x._wrap_value(builder.fptrunc(parity, x.value.type)).select("!=", 0.0, -result, result)


def _compute_pow(base: FloatVector, exponent: FloatVector) -> FloatVector:
    """Calls `powf` on each lane, since `exp(exponent * log(base))` loses several digits."""
    builder = base.builder
    with builder.goto_entry_block():
        vectors = [builder.alloca(base.value.type) for _ in range(2)]
    for x, vector in zip((base, exponent), vectors, strict=True):
        builder.store(x.value, vector)
    for lane in iterate_range(make_integer(builder, 0), len(base)):
        pointers = [
            builder.gep(builder.bitcast(vector_pointer, F32.as_pointer()), [lane.value])
            for vector_pointer in vectors
        ]
        operands = [builder.load(pointer) for pointer in pointers]
        power = builder.call(declare_function(builder, "llvm.pow.f32", F32, operands), operands)
        builder.store(power, pointers[0])
    return FloatVector(builder, builder.load(vectors[0]))


def _make_comparison(symbol: str) -> Callable[[FloatVector, FloatVector], FloatVector]:
    return lambda a, b: a.select(symbol, b, 1.0, 0.0)


LOWERINGS: dict[str, Callable[..., FloatVector]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda x: -x,
    "abs": lambda x: x.call_intrinsic("fabs"),
    "sign": lambda x: x.select(">", 0.0, 1.0, x.select("<", 0.0, -1.0, 0.0)),
    "floor": lambda x: x.call_intrinsic("floor"),
    "ceil": lambda x: x.call_intrinsic("ceil"),
    "exp": _compute_exp,
    "log": _compute_log,
    "sqrt": lambda x: x.call_intrinsic("sqrt"),
    "rsqrt": lambda x: 1.0 / x.call_intrinsic("sqrt"),
    "sin": lambda x: _compute_sin(x, phase=0.0),
    "cos": lambda x: _compute_sin(x, phase=0.25),
    "pow": _compute_pow,
    "detach": lambda x: x,
    "atan": _compute_atan,
    "erf": _compute_erf,
    "tanh": _compute_tanh,
    "sigmoid": lambda x: 1.0 / (_compute_exp(-x) + 1.0),
    "relu": lambda x: x.select("<", 0.0, 0.0, x),
    "leaky_relu": lambda x, slope: x.select("<", 0.0, x * slope, x),
    "elu": lambda x, alpha: x.select("<", 0.0, _compute_expm1(x) * alpha, x),
    "softplus": _compute_softplus,
    "maximum": lambda a, b: b.select("!=", b, b, b.select(">", a, b, a)),
    "minimum": lambda a, b: b.select("!=", b, b, b.select("<", a, b, a)),
    "where": lambda condition, a, b: condition.select("!=", 0.0, a, b),
    "lt": _make_comparison("<"),
    "le": _make_comparison("<="),
    "gt": _make_comparison(">"),
    "ge": _make_comparison(">="),
    "eq": _make_comparison("=="),
    "ne": _make_comparison("!="),
    "and": lambda a, b: a * b,
    "or": lambda a, b: a.select("!=", 0.0, a, b),
    "not": lambda x: x.select("!=", 0.0, 0.0, 1.0),
    "fma": lambda a, b, c: a.call_intrinsic("fmuladd", b, c),
}
