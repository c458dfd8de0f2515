"""Validates `sampler = walks(...)` against the targets, schema and other settings."""

from collections.abc import Sequence

from gnnspec.core.schema import Schema, Target
from gnnspec.core.settings import SettingDiagnostic, Settings, Walks
from gnnspec.errors import suggest_similar_name


def validate_walk_settings(
    settings: Settings, targets: Sequence[Target], schema: Schema
) -> list[SettingDiagnostic]:
    if not isinstance(walks := settings.sampler, Walks):
        return []
    predicted = [target.set for target in targets if target.attribute is None]
    if len(predicted) != 1:
        message = f"`walks` requires exactly one predicted edge set, got {len(predicted)}"
        return [SettingDiagnostic("sampler", message, "write one `predict EDGES from OUTPUT`")]
    [edges] = (edges for edges in schema.edges if edges.name == predicted[0])
    diagnostics = []
    if edges.source != edges.target:
        message = (
            f"a walk cannot continue from `{edges.target}`:"
            f" `{edges.name}` starts at `{edges.source}`"
        )
        help = "declare the edge set with `--` and the same node set at both endpoints"
        diagnostics.append(SettingDiagnostic("sampler", message, help))
    numeric_attributes = [
        attribute.tensor
        for attribute in edges.attributes
        if attribute.kind in ("float", "int") and attribute.shape == (1,) and not attribute.timed
    ]
    if (weight := walks.get_weight_name(edges.name)) and weight not in numeric_attributes:
        message = f"`{weight}` is not a `float` or an `int` of `{edges.name}`"
        help = (
            suggest_similar_name(weight, numeric_attributes)
            or "declare it on the edge set: `{ weight: float }`"
        )
        diagnostics.append(SettingDiagnostic("sampler", message, help, "weight"))
    if "hide" in settings.model_fields_set:
        message = "`hide` has no effect here: the pairs to score come from walks"
        diagnostics.append(SettingDiagnostic("hide", message, "remove it"))
    return diagnostics
