"""The `compile` and `export` functions of the public Python API."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.core.filesystem import write_atomically
from gnnspec.errors import ExportError

if TYPE_CHECKING:
    from gnnspec.nn.module import Model


def compile(spec: Path | str, /, *, optimize: bool = True, **overrides: Any) -> "Model":
    """Compile `spec` to a `torch.nn.Module`. Raises `SpecError` if the spec is invalid.

    Each keyword in `overrides` replaces a constant, model parameter or setting. String values are
    parsed as expressions, as with `--set`. `optimize=False` returns the unoptimized translation.
    """
    program = check_file(spec, {name: format_override(value) for name, value in overrides.items()})
    from gnnspec.nn import build_module

    return build_module(program, optimize)


def format_override(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_override, value))}]"
    if value is None or isinstance(value, bool):
        return json.dumps(value).replace("null", "none")
    return str(value)


def _has_trained_weights(path: Path) -> bool:
    import onnx

    from gnnspec.runtime.metadata import ModelFile, ModelFileError

    try:
        model_file = ModelFile(path)
    except ModelFileError:
        return False
    # A file with no weights is marked as trained too. A weight's name starts with `#`.
    tensors = onnx.load_from_string(model_file.content).graph.initializer
    has_weights = any(x.name.startswith("#") and any(x.dims) for x in tensors)
    return has_weights and bool(model_file.metadata["trained"])


def export(
    model: "Model",
    path: Path | str,
    target: Literal["cpu", "gpu"] | str = "cpu",
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write `model` to `path` as `.onnx` (verified against the module first) or `.py` source.

    `extra` (default: `model.extra`) is stored in the ONNX file's metadata.
    """
    path = Path(path)
    if not hasattr(model, "program"):
        raise ExportError(
            "`model` must be created by `gnnspec.compile` or `gnnspec.load`"
            f", got {type(model).__name__}"
        )
    if target not in ("cpu", "gpu"):
        raise ExportError(f"`target` must be `cpu` or `gpu`, not `{target}`")
    if path.suffix == ".onnx":
        from gnnspec.inference.export import export_onnx
        from gnnspec.inference.run_directory import check_not_run_file

        check_not_run_file(path)
        names = {weight.name for weight in model.program.weights.values()}
        if missing_names := names - model.state_dict().keys():
            raise ExportError(
                f"`{min(missing_names)}` is pruned or parametrized; restore the parameter first,"
                " with `prune.remove` or `parametrize.remove_parametrizations`"
            )
        if (model.is_untrained or not names) and _has_trained_weights(path):
            raise ExportError(
                f"{path} has trained weights, and this model has none"
                "\nhelp: choose another name, or delete it"
            )
        export_onnx(model, path, target, model.extra if extra is None else extra)
    elif path.suffix == ".py":
        from gnnspec.compiler.backends.pytorch.source import TITLE_SUFFIX, emit_source

        if path.is_file() and (text := path.read_bytes()) and TITLE_SUFFIX.encode() not in text:
            raise ExportError(
                f"{path} was not written by gnnspec\nhelp: choose another name, or delete it"
            )
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(emit_source(model.program, model.optimized), encoding="utf-8")
    else:
        raise ExportError(f"{path}: the output file extension must be .onnx or .py")
