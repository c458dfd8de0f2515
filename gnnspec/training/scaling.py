"""Fits the buffers that standardize inputs and convert outputs to their target's units."""

from dataclasses import dataclass, field, replace

import numpy as np

from gnnspec.compiler.frontend.checker import scaling as analysis
from gnnspec.compiler.ir.node import Node, sort_topologically
from gnnspec.compiler.ir.sets import format_set
from gnnspec.core.schema import Attribute
from gnnspec.data.dataset import Array
from gnnspec.runtime.checks import compute_rounding_residual
from gnnspec.runtime.interface import RESIDUAL_SUFFIX
from gnnspec.training import output_forms
from gnnspec.training.setup import TrainingSetup

_MIN_GRAPHS_PER_OFFSET = 4
"""With fewer training graphs, class offsets would fit noise, so only row counts are used."""
_MIN_RELATIVE_ERROR = 1e-6
"""A residual below this fraction of the labels is float32 rounding."""
_MAX_RESIDUAL_RATIO = 4
"""An input is assumed to have another unit if its magnitude ratio to the labels exceeds this."""
_ALL_COLUMNS = slice(None)
_LIMB_BITS = 8
"""Leaves 16 of the 24 bits of float32 for the sum of two terms: exact for 32,768 atoms."""


@dataclass(frozen=True)
class FittedScaling:
    mean: Array
    scale: Array
    error_unit: Array
    """The scale by which the loss divides prediction errors."""
    offsets: dict[str, Array] = field(default_factory=dict)
    """The value of each offset buffer, by name."""


def fit_scaling(setup: TrainingSetup, attribute: Attribute) -> FittedScaling:
    """Fit on the training rows, under the symmetries of the output that predicts `attribute`."""
    program = setup.program
    if target := next(
        (candidate for candidate in program.targets if candidate.attribute == attribute), None
    ):
        if all(scaling.attribute != attribute.tensor for scaling in program.scalings):
            # A gradient takes the scale of its potential, and has no buffers of its own.
            error_unit = np.full(attribute.shape, _compute_rms(setup, attribute), np.float32)
            return FittedScaling(np.zeros_like(error_unit), np.ones_like(error_unit), error_unit)
        output, buffers = analysis.parse_scaled_output(program.outputs[target.output])
        if _has_target_unit(setup, attribute, output, _ALL_COLUMNS):
            error_unit = setup.compute_mean_and_std(attribute)[1]
            if _is_vector(attribute, output):
                error_unit = np.full_like(error_unit, np.sqrt(np.square(error_unit).mean()))
            return FittedScaling(np.zeros_like(error_unit), np.ones_like(error_unit), error_unit)
        if _is_vector(attribute, output):
            return _fit_vector_scaling(setup, attribute, output)
        if not attribute.timed and analysis.find_segment_sums(output)[0]:
            return _apply_force_scale(
                setup, attribute, _fit_sum_scaling(setup, attribute, output, buffers)
            )
        if fitted := _fit_constrained_columns(setup, attribute, output):
            return fitted
    if attribute.tensor + RESIDUAL_SUFFIX in setup.encoding.residuals:
        mean, scale = setup.compute_mean_and_std(attribute, dtype=np.float64)
        name = next(x.mean for x in program.scalings if x.attribute == attribute.tensor)
        return FittedScaling(
            mean, scale, scale, {f"{name}_residual": compute_rounding_residual(mean)}
        )
    mean, standard_deviation = setup.compute_mean_and_std(attribute)
    return FittedScaling(mean, standard_deviation, standard_deviation)


def _is_vector(attribute: Attribute, output: Node) -> bool:
    return max(attribute.shape) > 1 and analysis.is_vector_valued(output, len(attribute.shape))


def _fit_constrained_columns(
    setup: TrainingSetup, attribute: Attribute, output: Node
) -> FittedScaling | None:
    """Fit each operand of a concatenation separately. Return None if all can be standardized."""
    is_concatenation = output.op == "concat" and len(output.shape) == len(attribute.shape) == 1
    parts = output.args if is_concatenation and output.shape == attribute.shape else (output,)
    mean, deviation = setup.compute_mean_and_std(attribute)
    mean, scale, is_constrained, stop = mean.copy(), deviation.copy(), False, 0
    for part in parts:
        columns = slice(stop, stop := stop + part.shape[0]) if len(parts) > 1 else _ALL_COLUMNS
        if _has_target_unit(setup, attribute, part, columns):
            mean[columns], scale[columns] = 0, 1
        elif fitted := _fit_fixed_point(setup, attribute, part, columns):
            mean[columns], scale[columns] = fitted
        else:
            continue
        is_constrained = True
    return FittedScaling(mean, scale, deviation) if is_constrained else None


def _has_target_unit(
    setup: TrainingSetup, attribute: Attribute, output: Node, columns: slice
) -> bool:
    """Whether the labels lie in the range of `output`, or match its residual input's magnitude."""
    low, high = output_forms.compute_bounds(output)
    moments = setup.compute_mean_and_std(attribute, constant_std=0)
    mean, deviation = (x[columns] for x in moments)
    if np.isfinite(high - low):
        return bool(((low <= mean) & (mean <= high) & (deviation <= high - low)).all())
    if output_forms.is_log_softmax(output):
        return bool((mean <= 0).all())
    label_rms = float(np.sqrt(np.square(np.hypot(mean, deviation), dtype=np.float64).mean())) or 1.0
    if base := _get_attribute(setup, output_forms.find_residual_input(output)):
        ratio = _compute_rms(setup, base) / label_rms
        return max(ratio, 1 / ratio) <= _MAX_RESIDUAL_RATIO
    if factor := _get_attribute(setup, exposure := output_forms.find_exposure(output)):
        rate = output.args[output.args[0] is exposure]
        max_rate = max(map(abs, output_forms.compute_bounds(rate)))
        return label_rms <= max_rate * _compute_rms(setup, factor) < np.inf
    return False


def _fit_fixed_point(
    setup: TrainingSetup, attribute: Attribute, output: Node, columns: slice
) -> tuple[Array, Array] | None:
    """The mean and scale that preserve an output's only bound, a constant or a structural zero."""
    low, high = output_forms.compute_bounds(output)
    exposure, origin = output_forms.find_exposure(output), output_forms.find_constant_branch(output)
    if np.isinf(low) != np.isinf(high):
        origin = min(low, high, key=abs)
    if origin is None and not (exposure or output_forms.is_antisymmetric(output)):
        return None
    mean, deviation = (x[columns] for x in setup.compute_mean_and_std(attribute))
    if ((mean < low) | (mean > high)).any():
        return None
    origin = origin or 0.0
    scale = np.hypot(mean - origin, deviation)
    if factor := _get_attribute(setup, exposure):
        scale /= _compute_rms(setup, factor)
    elif exposure and exposure.op == "degree" and analysis.is_graph_index(exposure.args[0]):
        counts = _count_rows(setup, exposure.args[0], None)[setup.training_masks[attribute.set]]
        scale /= float(np.sqrt(np.square(counts).mean())) or 1.0
    return origin * (1 - scale), scale


def _get_attribute(setup: TrainingSetup, node: Node | None) -> Attribute | None:
    """The attribute that `node` reads, if the dataset stores it as a column."""
    if node is None or node.op != "input":
        return None
    attribute = setup.program.schema.attributes.get(node.attrs.name)
    return attribute if attribute and attribute.kind == "float" else None


def _compute_rms(setup: TrainingSetup, attribute: Attribute) -> float:
    moments = setup.compute_mean_and_std(attribute, constant_std=0)
    return float(np.sqrt(np.square(moments, dtype=np.float64).sum(axis=0).mean())) or 1.0


def _apply_force_scale(
    setup: TrainingSetup, energy: Attribute, fitted: FittedScaling
) -> FittedScaling:
    """If forces are a target too, scale `energy` so that the model's own gradient is near 1.

    Energy errors are normalized by the work of independent forces over a unit length.
    """
    program = setup.program
    scale_name = next(x.scale for x in program.scalings if x.attribute == energy.tensor)
    for target in program.targets:
        weight_names = (
            program.weights[node.attrs.number].name
            for node in sort_topologically([program.outputs[target.output]])
            if node.op == "weight"
        )
        if target.attribute and target.set in setup.dataset.nodes and scale_name in weight_names:
            scale = np.full_like(fitted.scale, _compute_rms(setup, target.attribute))
            masks = setup.training_masks
            atom_count = float(masks[target.set].sum() / masks[energy.set].sum())
            return replace(fitted, scale=scale, error_unit=scale * atom_count**0.5)
    return fitted


def _split_into_limbs(offsets: list[Array]) -> list[Array]:
    """Split each `[rows, 1]` array into columns of `_LIMB_BITS`-bit multiples of a common step."""
    remainders = np.vstack(offsets)
    step, limbs = 2.0 ** np.frexp(np.abs(remainders).max())[1], []
    for _ in range(analysis.OFFSET_LIMB_COUNT):
        step /= 2**_LIMB_BITS
        limbs.append(np.round(remainders / step) * step)
        remainders = remainders - limbs[-1]
    return np.split(np.hstack(limbs), np.cumsum([len(block) for block in offsets])[:-1])


def _fit_vector_scaling(setup: TrainingSetup, attribute: Attribute, output: Node) -> FittedScaling:
    """Rotations commute only with a zero mean and one scale, and translations only with scale 1."""
    mean, standard_deviation = setup.compute_mean_and_std(attribute, constant_std=0)
    variance = np.square(standard_deviation, dtype=np.float64).mean()
    if analysis.is_translation_equivariant(output):
        scale, error_unit = 1.0, np.sqrt(variance) or 1.0
    else:
        scale = error_unit = _compute_rms(setup, attribute)
    return FittedScaling(
        np.zeros_like(mean), np.full_like(mean, scale), np.full_like(mean, error_unit)
    )


def _fit_sum_scaling(
    setup: TrainingSetup, attribute: Attribute, output: Node, buffers: list[Node]
) -> FittedScaling:
    """Regress the labels on row and class counts, so the model predicts only the residual.

    The regression has an intercept only if the model has a bias outside of its sums.
    """
    rows = np.flatnonzero(setup.training_masks[attribute.set])
    labels = np.asarray(setup.dataset.get_column(attribute.tensor))[rows].astype(np.float64)
    labels = labels.reshape(len(rows), -1)
    terms = analysis.list_offset_terms(output)
    blocks = [_count_rows(setup, index, classes)[rows] for index, classes in terms]
    if sum(block.any(axis=0).sum() for block in blocks) * _MIN_GRAPHS_PER_OFFSET > len(rows):
        blocks = [block * (term[1] is None) for block, term in zip(blocks, terms, strict=True)]
    has_bias = analysis.find_segment_sums(output)[1]
    counts = np.hstack([np.full((len(rows), 1), float(has_bias)), *blocks])

    coefficients, scale = np.zeros((counts.shape[1], labels.shape[1])), np.ones(labels.shape[1])
    for column, values in enumerate(labels.T):
        if (is_present := ~np.isnan(values)).any():
            design, values = counts[is_present], values[is_present]
            coefficients[:, column] = np.linalg.lstsq(design, values)[0]
            residual = np.sqrt(np.square(values - design @ coefficients[:, column]).mean())
            scale[column] = max(residual, _MIN_RELATIVE_ERROR * np.abs(values).mean()) or 1
    mean, *offsets = np.split(coefficients, np.cumsum([1, *(b.shape[1] for b in blocks)])[:-1])
    if buffers and buffers[0].shape[-1] > labels.shape[1]:
        offsets = _split_into_limbs(offsets)
    scale = scale.reshape(attribute.shape).astype(np.float32)
    return FittedScaling(
        mean.reshape(attribute.shape),
        scale,
        scale,
        {
            setup.program.weights[buffer.attrs.number].name: values.reshape(buffer.shape)
            for buffer, values in zip(buffers, offsets, strict=True)
        },
    )


def _count_rows(setup: TrainingSetup, index: Node, classes: Node | None) -> Array:
    """Return `[graphs, classes]` row counts of the domain of `index`, or `[graphs, 1]` in total."""
    assert index.domain is not None
    rows, graph_count = setup.dataset.sets[format_set(index.domain)], setup.dataset.graphs.count
    keys, width = np.zeros(rows.count, np.int64) if rows.graph is None else rows.graph, 1
    if classes is not None:
        width = classes.type.class_count
        keys = keys * width + setup.tensors.gather_attribute(classes.attrs.name)
    return np.bincount(keys, minlength=graph_count * width).reshape(graph_count, width)
