"""An ASE calculator that runs a trained potential in ONNX Runtime, without torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ase.calculators.calculator import Calculator as BaseCalculator
from ase.calculators.calculator import all_changes
from ase.stress import full_3x3_to_voigt_6_stress

from gnnspec.data.dataset import Array
from gnnspec.data.readers.structures import get_atom_columns, get_structure_columns
from gnnspec.data.table import format_list, normalize_name
from gnnspec.errors import GnnspecError, InputError
from gnnspec.inference.run_directory import ONNX, read_run
from gnnspec.runtime import Predictor
from gnnspec.runtime.binding import lookup_class_codes
from gnnspec.runtime.interface import RESIDUAL_SUFFIX, Input
from gnnspec.runtime.sessions import Provider

# Each property's row shape, and whether it has a row per structure.
_PROPERTIES = {"energy": ((1,), True), "forces": ((3,), False), "stress": ((3, 3), True)}


class Calculator(BaseCalculator):  # type: ignore[misc]
    """Computes the energy, forces and stress that the model outputs, in its training data's units.

    `model` is a run directory or an ONNX file. `providers` and `threads` are as in `Predictor`.
    """

    def __init__(
        self,
        model: Path | str,
        providers: Sequence[Provider] | None = None,
        threads: int | None = None,
    ) -> None:
        super().__init__()
        path = Path(model)
        if path.is_dir():
            read_run(path, ONNX)
            path /= ONNX
        self._predictor = Predictor(path, providers, threads)
        interface = self._predictor.interface
        if edges := [i.set for i in interface.inputs if i.role == "index"]:
            raise GnnspecError(
                f"{path}: the model reads the edge set `{edges[0]}`, but `Atoms` has no edges\n"
                "help: construct the edge set in the model with `radius`"
            )
        self._outputs = {
            property_name: name
            for property_name in _PROPERTIES
            if (name := self._find_output(property_name))
        }
        if "energy" not in self._outputs:
            raise GnnspecError(f"{path}: the model has no `energy` output of one number per graph")
        self._outputs["free_energy"] = self._outputs["energy"]
        self.implemented_properties = list(self._outputs)

    def calculate(
        self,
        atoms: Any = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        outputs = self._predictor(self._build_feed(self.atoms))
        results = {key: outputs[name].astype(np.float64) for key, name in self._outputs.items()}
        energy = results["energy"].item()
        self.results = results | {"energy": energy, "free_energy": energy}
        if "stress" in results:
            self.results["stress"] = full_3x3_to_voigt_6_stress(results["stress"][0])

    def _find_output(self, property_name: str) -> str | None:
        """Select the output by shape, and by name if several outputs have that shape."""
        shape, is_global = _PROPERTIES[property_name]
        names = [
            output.name
            for output in self._predictor.interface.outputs
            if output.shape == shape and (output.set == "global") == is_global
        ]
        matching_names = [name for name in names if property_name.removesuffix("s") in name.lower()]
        if property_name in names:
            return property_name
        # A vector or matrix with another name may be a dipole or a virial.
        candidates = matching_names or (names if property_name == "energy" else [])
        return candidates[0] if len(candidates) == 1 else None

    def _build_feed(self, atoms: Any) -> dict[str, Array]:
        atom_columns, structure_columns = get_atom_columns(atoms), get_structure_columns(atoms)
        feed, columns_read = {}, set()
        for spec in self._predictor.interface.inputs:
            is_global = spec.set == "global"
            row_count = 1 if is_global else len(atoms)
            if spec.role == "batch":
                feed[spec.name] = np.zeros(row_count, np.int64)
            elif spec.role == "count":
                feed[spec.name] = np.array(row_count, np.int64)
            elif spec.role == "attribute" and not spec.name.endswith(RESIDUAL_SUFFIX):
                columns = structure_columns if is_global else atom_columns
                names = _match_columns(spec, columns)
                columns_read.update(names)
                values = np.hstack([np.reshape(columns[name], (row_count, -1)) for name in names])
                feed[spec.name] = self._encode_input(spec, values)
        if atoms.pbc.any() and "cell" not in columns_read:
            raise InputError(
                "the atoms are periodic, but the model reads no cell\n"
                "help: pass `cell = global.cell` to `radius`, or set `atoms.pbc = False`"
            )
        return feed

    def _encode_input(self, spec: Input, values: Array) -> Array:
        vocabulary = self._predictor.classes.get(spec.name)
        if vocabulary is None:
            if values.dtype.kind == "U":
                raise InputError(
                    f"the model has no class names for `{spec.name}`\n"
                    "help: use the model.onnx of a run that `gnnspec train` wrote"
                )
            return values.reshape(len(values), *spec.shape)
        distinct_values, inverse = np.unique(values[:, 0], return_inverse=True)
        codes = np.array(lookup_class_codes(vocabulary, list(map(str, distinct_values))), np.int64)
        if (codes < 0).any():
            raise InputError(
                f"`{spec.name}` has {format_list(distinct_values[codes < 0])}, "
                f"but the model was trained on {format_list(vocabulary, 118)}"
            )
        return codes[inverse]


def _match_columns(spec: Input, columns: Mapping[str, Any]) -> list[str]:
    actual_names = {normalize_name(name): name for name in columns}
    expected = spec.columns or (spec.name.partition(".")[2],)
    if missing_columns := [name for name in expected if normalize_name(name) not in actual_names]:
        attribute = "info" if spec.set == "global" else "arrays"
        raise InputError(
            f"the model reads `{spec.name}`, but `atoms.{attribute}` has no `{missing_columns[0]}`"
        )
    return [actual_names[normalize_name(name)] for name in expected]
