"""The metadata schema of an exported ONNX file. `gnnspec.runtime` parses it as plain JSON."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, JsonValue, ValidationError

from gnnspec.compiler.ir.program import Program
from gnnspec.core.schema import Record, Schema, Target
from gnnspec.errors import ExportError
from gnnspec.runtime import checks
from gnnspec.runtime.derived_inputs import get_source_tensor
from gnnspec.runtime.interface import Interface, Output


class Planner(Record):
    """Precomputes the plan of a static graph structure. `model` and `patch` are base64."""

    model: str
    reads: dict[str, str]
    """The planner's input names, keyed by the corresponding model input or set name."""
    patch: str
    """Serialized protobuf that, appended to the model, declares `feeds` as graph inputs."""
    feeds: tuple[str, ...]


class WeightsFile(Record):
    file: str
    size: int


class Description(Record):
    format: Literal[1, 2, 3] = 3
    name: str
    target: Literal["cpu", "gpu"]
    trained: bool
    interface: Interface
    meanings: dict[str, str]
    """Human-readable type and description of each input and output."""
    classes: dict[str, tuple[str, ...]]
    """Class names, indexed by code, of each class input and classification output."""
    graph: Schema = Field(alias="schema")
    targets: tuple[Target, ...]
    sources: dict[str, str]
    """Source text of the spec, followed by each imported file."""
    overrides: dict[str, str]
    sizes: dict[str, int]
    planner: Planner | None
    residual_patch: str | None = None
    """The base64 bytes that, appended to the file, declare its `.residual` inputs."""
    weights: WeightsFile | None = None
    """The external data file, if the weights exceed the size limit of the model file."""
    extra: dict[str, JsonValue]


def build_description(program: Program, **extra_fields: Any) -> Description:
    """`extra_fields` are the `Description` fields that are not derived from `program`."""
    try:
        return Description(
            name=program.name,
            interface=program.interface,
            meanings=describe_interface(program.interface, program.targets),
            classes=_collect_class_names(program, extra_fields["extra"]),
            schema=program.schema,
            targets=program.targets,
            sources={name: source.text for name, source in program.sources.items()},
            overrides=dict(program.overrides),
            sizes=dict(program.sizes),
            **extra_fields,
        )
    except ValidationError as error:
        field_path = ".".join(map(str, error.errors()[0]["loc"][:2]))
        raise ExportError(f"metadata field `{field_path}` is not JSON-serializable") from None


def describe_interface(interface: Interface, targets: tuple[Target, ...]) -> dict[str, str]:
    targets_by_output = {target.output: target for target in targets}
    inputs = {input_spec.name: checks.describe_input(input_spec) for input_spec in interface.inputs}
    return inputs | {
        x.name: _describe_output(x, targets_by_output.get(x.name)) for x in interface.outputs
    }


def _describe_output(output: Output, target: Target | None) -> str:
    row_axis = "graphs" if output.set == "global" else output.set
    axes = ", ".join(map(str, (row_axis, *["time"] * output.timed, *output.shape)))
    tensor = f"{output.dtype} [{axes}]"
    if target is None:
        state = output.name.removesuffix(".next")
        return tensor if state == output.name else f"{tensor}, to feed as `{state}` next time"
    if target.attribute is None:
        return f"{tensor}, the logit that each pair is a `{target.set}` edge"
    name, kind = f"`{target.attribute.tensor}`", target.attribute.kind
    if target.horizon:
        return f"{tensor}, the next {target.horizon} steps of {name}"
    if kind == "class" and output.shape == (1,):
        return f"{tensor}, the logit that {name} is class 1"
    if kind in ("class", "bool"):
        return f"{tensor}, logits for {name}"
    return f"{tensor}, {name} in its own units"


def _collect_class_names(
    program: Program, extra_metadata: Mapping[str, Any]
) -> dict[str, tuple[str, ...]]:
    """Read the class names from the vocabularies stored in `extra_metadata`."""
    if not isinstance(encoding := extra_metadata.get("encoding"), dict):
        return {}
    names = {
        tensor: vocabulary["names"]
        for tensor, vocabulary in encoding.get("vocabularies", {}).items()
    }
    names |= {f"{nodes}.id": ids for nodes, ids in encoding.get("ids", {}).items()}
    tensors = {x.name: get_source_tensor(x.name) for x in program.interface.inputs}
    tensors |= {
        target.output: target.attribute.tensor for target in program.targets if target.attribute
    }
    return {name: tuple(names[tensor]) for name, tensor in tensors.items() if tensor in names}
