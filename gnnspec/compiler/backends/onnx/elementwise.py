"""The ONNX lowering of each elementwise op."""

OPERATORS: dict[str, tuple[str, ...]] = {
    # The operators are applied in sequence. An attribute is the first operator's `alpha`.
    **{op: (op.capitalize(),) for op in ("add", "sub", "mul", "div", "pow", "neg", "abs", "sign")},
    **{op: (op.capitalize(),) for op in ("floor", "ceil", "exp", "log", "sqrt", "sin", "cos")},
    **{op: (op.capitalize(),) for op in ("erf", "tanh", "sigmoid", "relu", "elu")},
    **{op: (op.capitalize(),) for op in ("where", "and", "or", "not")},
    "rsqrt": ("Sqrt", "Reciprocal"),
    "leaky_relu": ("LeakyRelu",),
    "maximum": ("Max",),
    "minimum": ("Min",),
    "lt": ("Less",),
    "le": ("LessOrEqual",),
    "gt": ("Greater",),
    "ge": ("GreaterOrEqual",),
    "eq": ("Equal",),
    "ne": ("Equal", "Not"),
    "detach": ("Identity",),
}
