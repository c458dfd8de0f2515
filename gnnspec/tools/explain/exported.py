"""Explains an ONNX file from its embedded metadata."""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from gnnspec.compiler.backends.onnx.description import Description
from gnnspec.compiler.frontend.checker import analyze_source
from gnnspec.compiler.ir.program import Program
from gnnspec.core.diagnostics import Source
from gnnspec.runtime.metadata import ModelFile, ModelFileError
from gnnspec.tools.explain.sections import (
    Explanation,
    Section,
    build_interface_sections,
    explain_program,
    join_truncated_items,
)

_MODULE_PATH_PATTERN = re.compile(r"(\w{1,200}/){0,40}\w{1,200}\.gnn")


def explain_export(path: Path, counts: Mapping[str, int] | None = None) -> Explanation:
    try:
        description = Description.model_validate(ModelFile(path).metadata)
        spec_name = next(iter(description.sources))
        sections = build_interface_sections(description.interface, description.meanings)
    except (ValidationError, StopIteration, KeyError):
        raise ModelFileError(f"{path}: the model's metadata is corrupt") from None
    summary = [
        path.name,
        f"format {description.format}",
        f"for {description.target.upper()}s",
        "trained" if description.trained else "untrained",
        *([f"weights in {description.weights.file}"] if description.weights else []),
    ]
    if description.classes:
        rows = [
            (name, len(names), join_truncated_items(names, max_items=50))
            for name, names in description.classes.items()
        ]
        sections.append(Section("Classes", ("tensor", "count", "names, from code 0"), rows))
    sources = {
        name: text for name, text in description.sources.items() if not name.startswith("std/")
    }
    if (program := _recheck_embedded_spec(description, spec_name)) is None:
        return Explanation(
            description.name, [*summary, "embedded spec does not compile"], sections, sources
        )
    spec_explanation = explain_program(program, counts)
    titles = {section.title for section in sections}
    extra_sections = [
        section for section in spec_explanation.sections if section.title not in titles
    ]
    return replace(
        spec_explanation,
        summary=[*summary, *spec_explanation.summary],
        sections=[*sections, *extra_sections],
    )


def _recheck_embedded_spec(description: Description, spec_name: str) -> Program | None:
    """The metadata embeds the library sources from export time, so no other file is read."""
    with tempfile.TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name)
        for name in filter(_MODULE_PATH_PATTERN.fullmatch, description.sources):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(description.sources[name], encoding="utf-8")
        source = Source(directory / Path(spec_name).name, description.sources[spec_name])
        return analyze_source(source, description.overrides, description.sizes, directory).program
