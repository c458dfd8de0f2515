"""Starts training from a stored run, keeping its scalings and extending its vocabularies."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.compiler.ir.printer import format_shape
from gnnspec.compiler.ir.program import Program
from gnnspec.data.encoding import Encoding, Vocabulary
from gnnspec.data.table import format_list
from gnnspec.errors import GnnspecError
from gnnspec.inference.load import load
from gnnspec.inference.run_directory import WEIGHTS, read_run
from gnnspec.nn.module import Model
from gnnspec.runtime.binding import Binding, lookup_class_codes
from gnnspec.runtime.derived_inputs import KNOWN_SUFFIX
from gnnspec.runtime.interface import RESIDUAL_SUFFIX
from gnnspec.training.class_axes import AxisMap, trace_class_axes
from gnnspec.training.setup import TrainingSetup, build_training_setup, load_training_data


@dataclass(frozen=True)
class ParentRun:
    path: Path
    model: Model
    encoding: Encoding
    digest: int
    """The checksum of the weights file."""

    @classmethod
    def from_directory(cls, path: Path) -> "ParentRun":
        run = read_run(path, WEIGHTS)
        encoding = run.serving.encoding or Encoding()
        return cls(path, load(path, optimize=False), encoding, run.checksums[WEIGHTS])

    def build_setup(
        self, program: Program, data: object, seed: int, has_new_labels: bool
    ) -> TrainingSetup:
        """Read `data` with this run's column binding, and extend this run's encoding to it.

        Unless `has_new_labels`, this run's training rows are kept out of the held-out splits.
        """
        binding = Binding()
        binding.merge_decisions(self.encoding.binding)
        dataset = load_training_data(program, data, binding)
        setup = build_training_setup(program, dataset, seed, None if has_new_labels else self.path)
        encoding = _extend_encoding(self.encoding, setup.encoding, program)
        spec = next(iter(program.sources.values())).path
        program = check_file(spec, overrides=program.overrides, sizes=encoding.sizes)
        return replace(setup, program=program, encoding=encoding)

    @torch.no_grad()
    def copy_weights(self, model: Model, encoding: Encoding) -> list[str]:
        """Copy each stored weight and scaling to the weight of that name. Returns notes."""
        stored, weights = self.model.state_dict(), model.state_dict()
        if not any(name in stored for name, _ in model.named_parameters()):
            raise GnnspecError(
                f"the spec has no weight in common with {self.path}\n"
                f"help: weights are matched by name; start from the spec in {self.path / 'spec'}"
            )
        code_maps = _map_codes(self.encoding, encoding)
        traced_axes = trace_class_axes(model.program, code_maps)
        for name in (name for name in weights if name in stored):
            weight, source = weights[name], stored[name].to(weights[name])
            axis_maps = [
                _resolve_axis(traced_axes.get((name, axis)), old_size, new_size, code_maps)
                for axis, (old_size, new_size) in enumerate(
                    zip(source.shape, weight.shape, strict=False)
                )
            ]
            if source.dim() != weight.dim() or None in axis_maps:
                raise GnnspecError(
                    f"`{name}` has shape {format_shape(tuple(weight.shape))}, but "
                    f"{format_shape(tuple(source.shape))} in {self.path}\n"
                    "help: keep that run's widths and its `--set` values, or rename the variable "
                    "to reinitialize this layer"
                )
            indices = [axis_map.indices for axis_map in axis_maps if axis_map]
            targets = np.ix_(*(np.flatnonzero(index >= 0) for index in indices))
            weight[targets] = source[np.ix_(*(index[index >= 0] for index in indices))]
        differences = {
            f"not in {self.path}, and initialized anew": [n for n in weights if n not in stored],
            f"in {self.path}, but not in the spec": [n for n in stored if n not in weights],
        }
        return [
            f"these weights are {reason}: {format_list(names)}"
            for reason, names in differences.items()
            if names
        ]


def _resolve_axis(
    traced: AxisMap | None, old_size: int, new_size: int, code_maps: Mapping[str, AxisMap]
) -> AxisMap | None:
    """Match an untraced axis, such as the logits axis, by its stored size and its new size."""
    if traced and (traced.old_size, len(traced.indices)) == (old_size, new_size):
        return traced
    if old_size == new_size:
        return AxisMap.from_size(new_size)
    matches = {
        code_map.indices.tobytes(): code_map
        for code_map in code_maps.values()
        if (code_map.old_size, len(code_map.indices)) == (old_size, new_size)
    }
    return next(iter(matches.values())) if len(matches) == 1 else None


def _extend_encoding(stored: Encoding, fitted: Encoding, program: Program) -> Encoding:
    vocabularies = dict(fitted.vocabularies)
    for tensor in vocabularies.keys() & stored.vocabularies.keys():
        declared_size = program.schema.attributes[tensor].classes
        vocabularies[tensor] = _extend_vocabulary(
            tensor, stored.vocabularies[tensor], vocabularies[tensor], declared_size
        )
    ids = {
        name: tuple(dict.fromkeys((*stored.ids.get(name, ()), *fitted_ids)))
        for name, fitted_ids in fitted.ids.items()
    }
    for name, table in ids.items():
        _check_capacity(f"{name}.id", len(table), program.schema.attributes[f"{name}.id"].classes)
    update = {"vocabularies": vocabularies, "ids": ids}
    # Reusing a stored scaling requires reusing its stored residual input setting.
    residuals = {
        name: width
        for name, width in stored.residuals.items()
        if name.removesuffix(RESIDUAL_SUFFIX) in (x.attribute for x in program.scalings)
    }
    return fitted.model_copy(update={**update, "residuals": residuals})


def _extend_vocabulary(
    tensor: str, stored: Vocabulary, fitted: Vocabulary, declared_size: int | None
) -> Vocabulary:
    """Append the new categories, and shift the missing-value and unseen-value codes after them."""
    codes = lookup_class_codes(stored.names, fitted.names)
    names = (*stored.names, *(n for n, code in zip(fitted.names, codes, strict=True) if code < 0))
    _check_capacity(tensor, len(names), declared_size)
    is_input = fitted.missing is not None
    has_missing = is_input and any(v.missing != v.unseen for v in (stored, fitted))
    size = declared_size or max(len(names) + has_missing + is_input, stored.size)
    spare_codes = iter(range(len(names), size) if is_input else ())
    missing = next(spare_codes, None) if has_missing else None
    unseen_code = next(spare_codes, None)
    return Vocabulary(
        names=names, size=size, missing=missing if has_missing else unseen_code, unseen=unseen_code
    )


def _check_capacity(tensor: str, count: int, declared_size: int | None) -> None:
    if declared_size and count > declared_size:
        raise GnnspecError(
            f"`{tensor}` is declared `class[{declared_size}]`, but has {count} classes together "
            "with those of the stored run\nhelp: declare it as `class`, to infer the size"
        )


def _map_codes(stored: Encoding, extended: Encoding) -> dict[str, AxisMap]:
    """A new input category starts from the unseen code's weights, so predictions do not change."""
    code_maps = {}
    for tensor in extended.vocabularies.keys() & stored.vocabularies.keys():
        stored_vocabulary, extended_vocabulary = (
            stored.vocabularies[tensor],
            extended.vocabularies[tensor],
        )
        indices = np.full(
            extended_vocabulary.size,
            -1
            if stored_vocabulary.unseen is None or extended_vocabulary.missing is None
            else stored_vocabulary.unseen,
        )
        indices[: len(stored_vocabulary.names)] = np.arange(len(stored_vocabulary.names))
        if (
            extended_vocabulary.missing not in (None, extended_vocabulary.unseen)
            and stored_vocabulary.missing is not None
        ):
            indices[extended_vocabulary.missing] = stored_vocabulary.missing
        code_maps[tensor] = AxisMap(indices, stored_vocabulary.size)
        code_maps[tensor + KNOWN_SUFFIX] = AxisMap(
            np.append(indices, stored_vocabulary.size), stored_vocabulary.size + 1
        )
    for name in extended.ids.keys() & stored.ids.keys():
        indices, old_size = np.arange(len(extended.ids[name])), stored.sizes[f"{name}.id"]
        unseen_row = old_size - 1 if name in stored.unseen_id_sets else -1
        indices[len(stored.ids[name]) :] = unseen_row
        code_maps[f"{name}.id"] = AxisMap(indices, old_size)
    return code_maps
