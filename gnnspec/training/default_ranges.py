"""Default search ranges for well-known hyperparameters, as `tune(...)` source text."""

from gnnspec.compiler.frontend.syntax import tree
from gnnspec.compiler.frontend.syntax.search_ranges import is_tune_shadowed, iter_overridable_values
from gnnspec.core.diagnostics import Span
from gnnspec.core.settings import SETTING_NAMES, Adam, Settings, Sgd

_WIDTH_NAMES = ("size", "width", "hidden")
_DEPTH_NAMES = ("rounds", "layers", "depth")
_DEEP_GCN: dict[str, str | int] = {"deep_gcn": "true", "drop": "0.2"}
INITIAL_TRIALS: tuple[dict[str, str | int], ...] = (
    _DEEP_GCN | {"rounds": 4, "residual": "false", "normalization": "layer_norm"},
    _DEEP_GCN | {"rounds": 12, "residual": "true", "normalization": "batch_norm"},
)
"""Configurations of the deep GCN that `init` writes, which are tried after the defaults.

Random sampling rarely combines these values within the few trials that a large graph allows.
"""


def format_default_range(name: str, default: float) -> str | None:
    """Return a `tune` call that includes `default`, or None if `name` has no default range."""

    def format_choices(*choices: float) -> str:
        return f"tune({default}, {sorted({default, *choices})})"

    if name == "lr":
        low, high = min(default, 0.001), max(default, 0.03)
        return f"tune({default}, low = {low}, high = {high}, log = true)"
    if name == "weight_decay":
        return format_choices(0, 0.0005, 0.01, 0.1)
    if name in ("drop", "drop_rate", "dropout_rate") and 0 <= default < 1:
        return format_choices(0.1, 0.2, 0.3, 0.5, 0.7)
    if name == "restart":
        return format_choices(0.05, 0.1, 0.2, 0.5)
    if isinstance(default, int) and name in _WIDTH_NAMES:
        return format_choices(max(default // 2, 1), default * 2, default * 4)
    if isinstance(default, int) and name in _DEPTH_NAMES:
        return f"tune({default}, low = {min(default, 1)}, high = {max(default, 12)})"
    return None


def replace_spans(span: Span, replacements: list[tuple[Span, str]]) -> str:
    """Return the text of `span`, with each of the disjoint spans inside it replaced."""
    text, position = span.source.text, span.start
    chunks: list[str] = []
    for replaced, replacement in sorted(replacements, key=lambda item: item[0].start):
        chunks += text[position : replaced.start], replacement
        position = replaced.end
    return "".join(chunks) + text[position : span.end]


def insert_default_ranges(file: tree.File, settings: Settings) -> str:
    """Return the source of `file` with ranges for the optimizer, width, depth and dropout."""
    source = file.span.source
    if is_tune_shadowed(file):
        return source.text
    values = dict(iter_overridable_values(file))
    edits = [
        (value.span, range_expression)
        for name, value in values.items()
        if name not in SETTING_NAMES and not (name in _DEPTH_NAMES and settings.sampler)
        if (range_expression := _mark_literal(name, value))
    ]
    if "optimizer" in values:
        edits += _mark_optimizer(values["optimizer"], settings.optimizer)
    else:
        [train] = (block for block in file.declarations if isinstance(block, tree.Train))
        line = f"  optimizer = adam({_format_missing_arguments(settings.optimizer, set())})\n"
        brace = train.span.end - 1
        separator = "" if source.text[:brace].endswith("\n") else "\n"
        edits.append((Span(source, brace, brace), separator + line))
    return replace_spans(Span(source, 0, len(source.text)), edits)


def _mark_literal(name: str, value: tree.Expression) -> str | None:
    if isinstance(value, tree.Literal) and not isinstance(value.value, str):
        return format_default_range(name, value.value)
    return None


def _mark_optimizer(call: tree.Expression, optimizer: Adam | Sgd) -> list[tuple[Span, str]]:
    if not isinstance(call, tree.Call) or not call.arguments:
        return [(call.span, f"{optimizer.kind}({_format_missing_arguments(optimizer, set())})")]
    positional_names = [name for name in type(optimizer).model_fields if name != "kind"]
    arguments = {
        argument.name.text if argument.name else positional_names[index]: argument.value
        for index, argument in enumerate(call.arguments)
    }
    edits = [(x.span, text) for name, x in arguments.items() if (text := _mark_literal(name, x))]
    if missing := _format_missing_arguments(optimizer, set(arguments)):
        end = call.arguments[-1].span.end
        edits.append((Span(call.span.source, end, end), f", {missing}"))
    return edits


def _format_missing_arguments(optimizer: Adam | Sgd, argument_names: set[str]) -> str:
    return ", ".join(
        f"{name} = {format_default_range(name, getattr(optimizer, name))}"
        for name in ("lr", "weight_decay")
        if name not in argument_names
    )
