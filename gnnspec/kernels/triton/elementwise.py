"""The Triton lowering of each elementwise op. True and false are 1.0 and 0.0."""

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

LOWERINGS = {
    # Templates over the operands by position and the attributes by name.
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"},
    **{op: f"({{0}} {symbol} {{1}}).to(tl.float32)" for op, symbol in _COMPARISONS.items()},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "floor", "ceil", "exp", "log", "sin", "cos", "erf")},
    "neg": "{0} * -1.0",
    "detach": "{0}",
    "sqrt": "tl.sqrt_rn({0})",
    "rsqrt": "1.0 / tl.sqrt_rn({0})",
    "pow": "compute_power({0}, {1})",
    "sign": "({0} > 0).to(tl.float32) - ({0} < 0).to(tl.float32)",
    "atan": "compute_atan({0})",
    "tanh": "compute_tanh({0})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "softplus": "compute_softplus({0})",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "leaky_relu": "tl.where({0} < 0, {0} * {slope}, {0})",
    "elu": "tl.where({0} < 0, compute_expm1({0}) * {alpha}, {0})",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "where": "tl.where({0} != 0, {1}, {2})",
    "and": "{0} * {1}",
    "or": "tl.maximum({0}, {1})",
    "not": "1.0 - {0}",
}
