"""Readers that convert each supported file format or object type to named tables."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gnnspec.data.dataset import DataError
from gnnspec.data.readers import objects
from gnnspec.data.readers.files import read_table
from gnnspec.data.readers.molecules import MoleculeOptions
from gnnspec.data.readers.paths import open_path, open_single_table
from gnnspec.data.readers.pyg import open_pyg
from gnnspec.data.readers.source import Source
from gnnspec.data.readers.structures import open_atoms
from gnnspec.data.table import Table


def open_source(data: Any, molecules: MoleculeOptions | None = None) -> Source:
    molecules = molecules or MoleculeOptions()
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        return open_path(Path(data), molecules)
    if isinstance(data, Mapping):
        tables = {str(name): _open_member(str(name), value) for name, value in data.items()}
        return Source.from_tables("the dict of tables", tables)
    if objects.is_frame(data):
        return open_single_table(objects.read_frame(data, "the data frame"), molecules)
    if "torch_geometric" in objects.get_defining_packages(data):
        if hasattr(data, "to_data_list"):
            return open_pyg(data.to_data_list())
        data = [data] if hasattr(data, "stores") else list(data)
    elif objects.is_matrix(data):
        return objects.open_matrix(data, "the matrix")
    graphs = list(data) if isinstance(data, Sequence) else [data]
    if graphs and all(
        "torch_geometric" in objects.get_defining_packages(graph) for graph in graphs
    ):
        return open_pyg(graphs)
    if graphs and all("ase" in objects.get_defining_packages(graph) for graph in graphs):
        return open_atoms(graphs)
    if graphs and all("networkx" in objects.get_defining_packages(graph) for graph in graphs):
        return objects.open_networkx(graphs, "the NetworkX graph", not graphs[0].is_directed())
    raise DataError(
        f"cannot read a graph from a `{type(data).__name__}`\nhelp: pass a path, a NetworkX graph, "
        "PyG data, ASE atoms, an adjacency matrix, a data frame, or a dict of data frames by set "
        "name"
    )


def _open_member(name: str, value: Any) -> Table:
    if isinstance(value, str | os.PathLike):
        return read_table(Path(value))
    if objects.is_matrix(value):
        return objects.read_matrix_edges(value, f"the matrix `{name}`")
    return objects.read_frame(value, f"the table `{name}`")
