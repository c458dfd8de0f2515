"""Loads, splits and encodes the data for a spec, before the model is built."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.compiler.ir.program import Program
from gnnspec.core.diagnostics import make_spec_error
from gnnspec.core.schema import Attribute
from gnnspec.core.settings import PredefinedSplit, Sampler, Walks, get_recent_sampler
from gnnspec.data import Categories, Dataset, Encoding, Tensors, fit_encoding, read_dataset
from gnnspec.data.attributes import MAX_FLOAT64_WIDTH
from gnnspec.data.dataset import Array, Mask
from gnnspec.data.event_times import build_training_time_request
from gnnspec.data.known_labels import list_training_rows
from gnnspec.data.mapped import read_mapped_dataset
from gnnspec.errors import GnnspecError
from gnnspec.runtime.binding import Binding
from gnnspec.runtime.interface import RESIDUAL_SUFFIX
from gnnspec.training.partition import Partition, partition_dataset
from gnnspec.training.splits import TRAIN

_ELEMENTS_PER_BLOCK = 1_000_000
_MAX_FLOAT32_OFFSET_RATIO = 1e4
"""Above this mean-to-deviation ratio, float32 spacing exceeds 0.1% of the standard deviation."""


@dataclass(frozen=True)
class TrainingSetup:
    program: Program
    """Type-checked with the sizes inferred from the data."""
    dataset: Dataset
    partition: Partition
    encoding: Encoding
    seed: int

    @property
    def notes(self) -> tuple[str, ...]:
        vocabularies = self.encoding.vocabularies
        predicted = (target.attribute.tensor for target in self.program.targets if target.attribute)
        single_class_notes = (
            f"`{name}` has only one class in the training split: `{vocabularies[name].names[0]}`"
            for name in predicted
            if name in vocabularies and len(vocabularies[name].names) == 1
        )
        return (*self.dataset.notes, *self.partition.notes, *single_class_notes)

    @cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.dataset, self.program.interface, self.encoding)

    @cached_property
    def training_masks(self) -> dict[str, Mask]:
        return self.dataset.get_training_masks(self.partition.training_masks)

    def get_training_labels(self, attribute: Attribute) -> Array:
        return self.tensors.get_labels(attribute).values[self.training_masks[attribute.set]]

    def compute_mean_and_std(
        self, attribute: Attribute, constant_std: float = 1, dtype: type[np.floating] = np.float32
    ) -> tuple[Array, Array]:
        """Compute statistics over the training rows and, for a forecast, the training steps."""
        column, steps = self.dataset.get_column(attribute.tensor), self.partition.steps
        assert not isinstance(column, Categories)
        rows = np.flatnonzero(self.training_masks[attribute.set])
        rows_per_block = max(1, _ELEMENTS_PER_BLOCK // max(1, math.prod(column.shape[1:])))
        blocks = (
            column[rows[start : start + rows_per_block]]
            for start in range(0, len(rows), rows_per_block)
        )
        if attribute.timed and steps is not None:
            blocks = (block[:, steps == TRAIN] for block in blocks)
        return compute_mean_and_std(blocks, attribute.shape, constant_std, dtype)


def check_trainable(spec: Path, overrides: Mapping[str, str]) -> Program:
    program = check_file(spec, overrides=overrides)
    if not program.targets and not program.settings.loss_terms:
        raise make_spec_error(
            "nothing-to-train",
            f"`{program.name}` has no training target",
            program.span,
            help="add a block such as `train { predict paper.label from topic }`",
        )
    if len({target.horizon is None for target in program.targets}) > 1:
        raise make_spec_error(
            "mixed-targets",
            "forecast and non-forecast targets cannot be trained together",
            program.span,
            help="move the non-forecast targets to a separate spec",
        )
    return program


def load_training_data(program: Program, data: object, binding: Binding | None = None) -> Dataset:
    split, targets = program.settings.split, program.targets
    # A class attribute that no output depends on is not an input, but its size is required.
    extra_columns = [*program.unsized]
    if isinstance(walks := program.settings.sampler, Walks):
        extra_columns += filter(
            None,
            (walks.get_weight_name(target.set) for target in targets if target.attribute is None),
        )
    reader = read_mapped_dataset if isinstance(program.settings.sampler, Sampler) else read_dataset
    return reader(
        data,
        program.schema,
        program.interface,
        targets,
        extra_tensors=extra_columns,
        split=split.column if isinstance(split, PredefinedSplit) else "split",
        times=build_training_time_request(program.settings, targets),
        binding=binding,
    )


def build_training_setup(
    program: Program, dataset: Dataset, seed: int, parent_run: Path | None = None
) -> TrainingSetup:
    if not 0 <= seed < 2**63:
        raise GnnspecError(f"the seed must be an integer from 0 to 2^63 - 1, not {seed}")
    _check_label_times(program, dataset)
    partition = partition_dataset(program, dataset, seed, parent_run)
    encoding = fit_encoding(
        dataset,
        program.schema,
        program.interface,
        program.targets,
        partition.training_masks,
        program.unsized,
    )
    known_rows = list_training_rows(dataset, program.interface, partition.training_masks)
    encoding = encoding.model_copy(update={"known_rows": known_rows})
    setup = TrainingSetup(program, dataset, partition, encoding, seed)
    encoding = encoding.model_copy(update={"residuals": _find_residual_inputs(setup)})
    if program.unsized or encoding.residuals:
        spec = next(iter(program.sources.values())).path
        program = check_file(spec, overrides=program.overrides, sizes=encoding.sizes)
    return replace(setup, program=program, encoding=encoding)


def _find_residual_inputs(setup: TrainingSetup) -> dict[str, int]:
    """Detect the standardized attributes whose variation is below float32 resolution."""
    program, residuals = setup.program, {}
    predicted = {target.attribute.tensor for target in program.targets if target.attribute}
    for tensor in (x.attribute for x in program.scalings if x.attribute not in predicted):
        attribute = program.schema.attributes[tensor]
        column = setup.dataset.sets[attribute.set].columns.get(attribute.name)
        width = math.prod(attribute.shape)
        if attribute.timed or width > MAX_FLOAT64_WIDTH or not isinstance(column, np.ndarray):
            continue
        if not np.can_cast(column.dtype, np.float32):
            mean, deviation = setup.compute_mean_and_std(attribute, np.inf, np.float64)
            if (np.abs(mean) > _MAX_FLOAT32_OFFSET_RATIO * deviation).any():
                residuals[tensor + RESIDUAL_SUFFIX] = width
    return residuals


def _check_label_times(program: Program, dataset: Dataset) -> None:
    """Reject the constructs that read a label's time if a target has none."""
    if program.schema.future_links.keys() & {target.set for target in program.targets}:
        return  # Each future link has the time of its task row.
    has_links = any(target.attribute is None for target in program.targets)
    if has_links and any(a.kind in ("age", "recency") for a in program.schema.attributes.values()):
        raise GnnspecError(
            "`age` and `recency` cannot be used in link prediction\n"
            "help: declare the time as an attribute, and write `pool(e.time, max) - e.time`"
        )
    are_timed = dataset.is_causal and all(
        spec_target.set in dataset.timed_sets for spec_target in program.targets
    )
    if get_recent_sampler(program.settings) and (has_links or not are_timed):
        raise GnnspecError(
            "`neighbors(..., recent = true)` requires attribute labels with a time\n"
            "help: declare the labels' time with `at`, or remove `recent`"
        )


def compute_mean_and_std(
    blocks: Iterable[Array],
    shape: tuple[int, ...],
    constant_std: float = 1,
    dtype: type[np.floating] = np.float32,
) -> tuple[Array, Array]:
    """Return per-column mean and standard deviation over `blocks` of rows, ignoring NaN.

    The standard deviation of a constant column is reported as `constant_std`.
    """
    count, mean, squared_deviations = np.zeros((3, *shape))
    for block in blocks:
        values = block.reshape(-1, *shape).astype(np.float64)
        is_present = ~np.isnan(values)
        block_count = is_present.sum(axis=0)
        block_mean = values.sum(axis=0, where=is_present) / np.maximum(block_count, 1)
        # Centring each block on its mean avoids cancellation when the mean is large.
        block_fraction = block_count / np.maximum(count + block_count, 1)
        squared_deviations += np.square(values - block_mean).sum(axis=0, where=is_present)
        squared_deviations += np.square(block_mean - mean) * count * block_fraction
        mean += (block_mean - mean) * block_fraction
        count += block_count
    standard_deviation = np.sqrt(squared_deviations / np.maximum(count, 1))
    # A standard deviation below the resolution of `dtype` is rounding error.
    resolution = np.abs(mean) * (1e-8 if dtype is np.float32 else 1e-13)
    has_variance = standard_deviation > np.maximum(resolution, np.finfo(np.float32).tiny)
    return mean.astype(dtype), np.where(has_variance, standard_deviation, constant_std).astype(
        dtype
    )
