"""Builds the dataset of a table of molecules for a trained model with graph-level outputs.

The result equals that of `read_dataset`, which spends longer on resolving ids and validating the
generated atom and bond tables than RDKit spends on a small batch.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gnnspec.core.schema import GLOBAL, Attribute, Schema
from gnnspec.data.attributes import AttributeRequest, read_attributes
from gnnspec.data.cells import read_normalized_column
from gnnspec.data.dataset import Column, Dataset, Edges, Rows
from gnnspec.data.edges import canonicalize_edges
from gnnspec.data.ordering import invert_permutation
from gnnspec.data.positional import is_positional_encoding
from gnnspec.data.readers.molecules import Molecules
from gnnspec.data.table import Table
from gnnspec.runtime.binding import Binding
from gnnspec.runtime.interface import Interface


class MoleculeDatasetBuilder:
    def __init__(self, schema: Schema, interface: Interface, binding: Binding) -> None:
        self._schema, self._binding = schema, binding
        inputs = [input_spec for input_spec in interface.inputs if input_spec.role == "attribute"]
        self._requests = [
            AttributeRequest(attribute, is_target=False, allow_missing=input_spec.gaps)
            for input_spec in inputs
            if (attribute := schema.attributes.get(input_spec.name))
        ]
        self.is_supported = (
            len(schema.nodes) == len(schema.edges) == 1
            and not schema.times
            and len(self._requests) == len(inputs)
            and all(output.set == GLOBAL for output in interface.outputs)
            and all(self._is_supported_attribute(x.attribute) for x in self._requests)
        )
        """Whether the model's only inputs are atom and bond `features` and per-molecule columns."""

    def build_dataset(self, molecules: Molecules) -> Dataset:
        [node_set], [edge_set] = self._schema.nodes, self._schema.edges
        table = replace(molecules.rows, binding=self._binding, scope=GLOBAL)
        graphs = self._build_graphs(table, molecules)
        ids, graph = (np.asarray(molecules.atoms[name], np.int64) for name in ("id", "graph"))
        order = np.lexsort((ids, graph))
        original_order = invert_permutation(order)
        nodes = Rows(
            count=len(order),
            keys={},
            original_order=original_order,
            graph=graph,
            columns={
                x: molecules.encode_atom_features()
                for x in self._list_attribute_names(node_set.name)
            },
        )
        bonds = Edges(
            count=molecules.endpoint_rows.shape[1],
            keys={},
            original_order=np.empty(0, np.int64),
            graph=np.asarray(molecules.bonds["graph"]),
            columns={
                x: molecules.encode_bond_features()
                for x in self._list_attribute_names(edge_set.name)
            },
            source=node_set.name,
            target=node_set.name,
            index=original_order[molecules.endpoint_rows],
        )
        edges = canonicalize_edges(replace(table, undirected=True), bonds, edge_set.undirected)
        return Dataset(
            nodes={node_set.name: nodes.take_rows(order)},
            edges={edge_set.name: edges},
            graphs=graphs,
            smiles=tuple(molecules.smiles),
            notes=tuple(dict.fromkeys(table.notes)),
            files=(table.file,),
            binding=self._binding,
        )

    def _build_graphs(self, table: Table, molecules: Molecules) -> Rows:
        columns: dict[str, Column] = {}
        requests = []
        for request in (x for x in self._requests if x.attribute.set == GLOBAL):
            is_generated = self._get_columns(request.attribute) == ["descriptors"]
            if is_generated and not table.find_column("descriptors"):
                values = molecules.get_descriptors()
                columns[request.attribute.name] = values.reshape(-1, *request.attribute.shape)
            else:
                requests.append(request)
        columns |= read_attributes(table, requests)
        order = np.argsort(molecules.row_ids)[table.count - len(molecules.smiles) :]
        return Rows(
            count=len(order),
            keys={x: read_normalized_column(table, x).combine_chunks() for x in table.key_columns},
            original_order=molecules.row_ids,
            columns={name: column[order] for name, column in columns.items()},
        )

    def _list_attribute_names(self, set_name: str) -> list[str]:
        return [x.attribute.name for x in self._requests if x.attribute.set == set_name]

    def _get_columns(self, attribute: Attribute) -> Sequence[str]:
        """Return the columns that `attribute` was bound to in training."""
        decision = self._binding.get_decision(attribute.set, f"attribute {attribute.name}")
        return list(decision["columns"] if decision else attribute.columns)

    def _is_supported_attribute(self, attribute: Attribute) -> bool:
        columns = self._get_columns(attribute)
        if attribute.timed or is_positional_encoding(attribute):
            return False
        if attribute.set != GLOBAL or "descriptors" in columns:
            expected = "descriptors" if attribute.set == GLOBAL else "features"
            return attribute.kind == "float" and len(attribute.shape) == 1 and columns == [expected]
        return attribute.kind in ("float", "int", "bool", "class") and attribute.name != "id"
