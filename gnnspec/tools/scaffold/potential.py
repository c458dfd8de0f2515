"""Generates an interatomic potential for a dataset of atomic structures."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gnnspec.data.cells import is_text, is_vector
from gnnspec.data.dataset import DataError
from gnnspec.data.numbers import read_vectors
from gnnspec.data.readers.source import Source, import_optional
from gnnspec.data.table import Table, format_list, normalize_name
from gnnspec.errors import suggest_similar_name

CUTOFF = 5.0
"""In ångströms, the length unit of ASE."""
_GEOMETRY_COLUMNS = ("id", "graph", "element", "atomic_number", "position", "cell", "pbc", "split")
_SAMPLED_STRUCTURES = 16
_ATOM_WORK = 8
"""The cost of one atom's matrix products, in units of the cost of one edge."""
_BATCH_WORK = 2300
"""Target work per batch. Small batches converge sooner, but below this, overhead dominates."""
_TRAINING_WORK = 26_000_000
"""The work budget over all epochs, equal to several minutes on two cores."""
_MIN_EPOCH_STEPS, _MAX_BATCH_SIZE = 16, 32
_MIN_EPOCHS, _MAX_EPOCHS = 30, 400


@dataclass(frozen=True)
class _Target:
    name: str
    """The name of both the attribute and the output."""
    column: str

    def format_attribute(self, type_name: str) -> str:
        binding = f" from {json.dumps(self.column, ensure_ascii=False)}"
        return f"{self.name}: {type_name}{binding * (self.column != self.name)}"


def generate_potential(source: Source, predict: Sequence[str]) -> tuple[str, list[str]]:
    """Return the spec's text, and notes that list the assumptions."""
    atoms, structures = source["nodes"], source["graphs"]
    energy, forces = _resolve_targets(source, predict)
    cells = read_vectors(structures, "cell", 9).reshape(-1, 3, 3)
    neighbor_count = _estimate_neighbor_count(atoms, cells)
    is_training = np.ones(structures.count, bool)
    if "split" in structures.names:
        is_training = np.array(structures["split"].to_pylist()) == "train"
    cost_per_structure = (neighbor_count + _ATOM_WORK) * atoms.count / structures.count
    batch_size, epochs = _choose_schedule(cost_per_structure, max(int(is_training.sum()), 1))

    atom_attributes = ["element: class", "position: float[3]"]
    # Without a cell in the spec, periodic structures would be predicted as clusters.
    global_attributes, train_lines = ["cell: float[3, 3]"], []
    if energy:
        global_attributes.append(energy.format_attribute("float"))
        train_lines.append("predict global.energy from energy")
    if forces:
        atom_attributes.append(forces.format_attribute("float[3]"))
        train_lines.append("predict atom.forces from forces")
    if energy and forces:
        train_lines.append("target_weights = [0.2, 1]")
    train_text = "\n  ".join(train_lines)
    neighbors = round(neighbor_count)
    text = f"""use std.atomistic (PaiNN)

graph {{
  node atom {{ {", ".join(atom_attributes)} }}
  global {{ {", ".join(global_attributes)} }}
}}

# A sum of atomic energies, whose negative gradient is the forces. `cutoff` is in the unit of the
# positions, and `neighbors` is the mean number of atoms within it.
model Potential(width = 64, layers = 3, bases = 11, cutoff = {CUTOFF}, neighbors = {neighbors}) {{
  offset = displacement(radius(atom.position, cutoff, cell = global.cell))
  scalars = embed(atom.element, width)
  vectors = none
  repeat layers {{
    scalars, vectors = PaiNN(scalars, vectors, offset, cutoff, bases, neighbors = sqrt(neighbors))
  }}
  output energy = pool(mlp(scalars, [width // 2, 1], silu), sum)
  output forces = -grad(energy, atom.position)
}}

train {{
  {train_text}
  loss = l2mae
  optimizer = soap(lr = 0.015, beta1 = 0.97, beta2 = 0.99, weight_decay = 0.05)
  lr_schedule = cosine(warmup = {max(epochs // 50, 1)})
  clip = 10
  batch = {batch_size}
  epochs = {epochs}
}}
"""
    used_columns = {*_GEOMETRY_COLUMNS, *(target.column for target in (energy, forces) if target)}
    notes = [f"the cutoff of {CUTOFF} assumes that positions are in ångströms"]
    if unused := [
        name for table in (structures, atoms) for name in table.names if name not in used_columns
    ]:
        notes.append(f"the potential does not read {format_list(unused)}")
    return text, notes


def _choose_schedule(cost_per_structure: float, training_count: int) -> tuple[int, int]:
    """Return the batch size and the epoch count."""
    batch_size = min(round(_BATCH_WORK / cost_per_structure), training_count // _MIN_EPOCH_STEPS)
    epochs = round(_TRAINING_WORK / (cost_per_structure * training_count), -1)
    return (
        int(np.clip(batch_size, 1, _MAX_BATCH_SIZE)),
        int(np.clip(epochs, _MIN_EPOCHS, _MAX_EPOCHS)),
    )


def _resolve_targets(
    source: Source, predict: Sequence[str]
) -> tuple[_Target | None, _Target | None]:
    """Return the per-structure scalar and the per-atom vector that `predict` names."""
    atoms, structures = source["nodes"], source["graphs"]
    candidates = {
        "energy": [n for n in _list_properties(structures) if not is_vector(structures[n])],
        "forces": [
            name
            for name in _list_properties(atoms)
            if getattr(atoms[name].type, "list_size", None) == 3
        ],
    }
    names = [name for columns in candidates.values() for name in columns]
    targets: dict[str, _Target] = {}
    for request in predict or [name for name in candidates if name in names] or ["energy"]:
        column = _match_column(request.removesuffix(":float"), names)
        if column is None:
            help_text = suggest_similar_name(request, names) or (
                f"the candidates are {format_list(names)}" if names else "add labels to the frames"
            )
            raise DataError(
                f"{source.name}: `{request}` is neither a number per structure nor a vector per "
                f"atom\nhelp: {help_text}"
            )
        role = "energy" if column in candidates["energy"] else "forces"
        if targets.setdefault(role, _Target(role, column)).column != column:
            raise DataError(
                f"{source.name}: a potential has one `{role}` target, but --predict names "
                f"{format_list([targets[role].column, column])}\n"
                "help: pass one column, then add an output for the other column to the spec"
            )
    return targets.get("energy"), targets.get("forces")


def _list_properties(table: Table) -> list[str]:
    return [n for n in table.names if n not in _GEOMETRY_COLUMNS and not is_text(table[n])]


def _match_column(request: str, names: Sequence[str]) -> str | None:
    """Return the name equal to `request`, or else a unique variant such as `REF_forces`."""
    stem = normalize_name(request)
    matches = [name for name in names if normalize_name(name) == stem] or [
        name for name in names if normalize_name(name).removesuffix("s").endswith(stem.rstrip("s"))
    ]
    return request if request in matches else matches[0] if len(matches) == 1 else None


def _estimate_neighbor_count(atoms: Table, cells: np.ndarray) -> float:
    """Return the mean number of neighbours within `CUTOFF` in a sample, and at least 1."""
    find_neighbors = import_optional("ase.neighborlist", "atoms").primitive_neighbor_list
    graph, positions = np.asarray(atoms["graph"]), read_vectors(atoms, "position", 3)
    edge_count = atom_count = 0
    for index in np.unique(np.linspace(0, len(cells) - 1, _SAMPLED_STRUCTURES).astype(int)):
        cell, points = cells[index], positions[graph == index].astype(np.float64)
        # The loader reports a missing position with its line.
        if np.isfinite(points).all():
            edge_count += len(find_neighbors("i", cell.any(axis=1), cell, points, CUTOFF))
            atom_count += len(points)
    return max(edge_count / max(atom_count, 1), 1)
