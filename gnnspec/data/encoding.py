"""Vocabularies that encode categories, class names and ids as integer codes."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, JsonValue, model_validator

from gnnspec.core.schema import Attribute, Record, Schema, Target
from gnnspec.data.dataset import Array, Categories, DataError, Dataset, Indices, Mask
from gnnspec.data.table import format_list
from gnnspec.data.text import TextEncoding, fit_text_encoding
from gnnspec.runtime.binding import lookup_class_codes
from gnnspec.runtime.derived_inputs import get_source_tensor, list_known_inputs
from gnnspec.runtime.interface import Interface

_MAX_UNPRUNED_CATEGORIES = 256
_MIN_CATEGORY_ROWS = 3


class Vocabulary(Record):
    names: tuple[str, ...]
    """The category of each code. The missing and unseen codes start at `len(names)`."""
    size: int
    """The number of codes, which may exceed the number of names."""
    missing: int | None = None
    """The code of an empty input cell, or None if `size` leaves no code for it."""
    unseen: int | None = None
    """The code of a category unseen in training, or None if `size` leaves no code for it."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, stored: Any) -> Any:
        """Map missing and unseen values to `commonest`, since format 1 has no codes for them."""
        if isinstance(stored, dict) and "commonest" in stored:
            stored = dict(stored)
            stored["missing"] = stored["unseen"] = stored.pop("commonest")
            # Format 1 trained on SQL's null marker as a category.
            if "\\N" in (names := stored.get("names", ())):
                stored["missing"] = names.index("\\N")
        return stored

    def lookup_codes(self, column: Categories) -> Indices:
        """Return the code of each of `column.names`, or -1 if it is out of vocabulary."""
        return np.array(lookup_class_codes(self.names, column.names), np.int64)

    def encode_labels(self, column: Categories) -> Indices:
        """Encode labels: -1 if missing, and `size` or above if unseen, which matches no output."""
        codes = self.lookup_codes(column)
        unseen_mask = codes < 0
        codes[unseen_mask] = self.size + np.arange(unseen_mask.sum())
        return np.append(codes, -1)[column.codes]


class Encoding(Record):
    """Stored in the run and its ONNX file, so inference and training encode data identically."""

    format: Literal[2, 3] = 3
    vocabularies: dict[str, Vocabulary] = Field(default_factory=dict)
    """Keyed by tensor name."""
    ids: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """For each node set whose `id` is embedded, the id of each embedding row."""
    unseen_id_sets: tuple[str, ...] = ()
    """The keys of `ids` whose embedding tables have one more row, for any other id."""
    texts: dict[str, TextEncoding] = Field(default_factory=dict)
    """The encoding of each `text` attribute, keyed by tensor name."""
    binding: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)
    """The decisions of a `Binding`: the tables and columns that were read, and their formats."""
    known_rows: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """For each node set whose labels `known` reads, the keys of its training rows."""
    residuals: dict[str, int] = Field(default_factory=dict)
    """The width of each `.residual` input that `standardize` reads, keyed by tensor name."""
    series_fill: Literal["all", "trailing"] = "all"
    """Selects the missing steps of an input series that are forward-filled."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, stored: Any) -> Any:
        if isinstance(stored, dict) and stored.get("format") == 1:
            # The stored weights were trained on RDKit's chiral tags and mean-imputed series.
            binding = {"source": {"use_chiral_tags": True}}
            return stored | {"format": 2, "binding": binding, "series_fill": "trailing"}
        return stored

    @property
    def sizes(self) -> dict[str, int]:
        """Vocabulary, id table and residual sizes by tensor name, as the checker expects them."""
        tables = {f"{n}.id": len(ids) + (n in self.unseen_id_sets) for n, ids in self.ids.items()}
        return {name: v.size for name, v in self.vocabularies.items()} | tables | self.residuals

    def encode_inputs(self, tensor: str, column: Categories) -> Indices:
        """Encode the input `tensor`. Raises if a missing or unseen value has no code."""
        vocabulary = self.vocabularies[tensor]
        codes = vocabulary.lookup_codes(column)
        codes[codes < 0] = -1 if vocabulary.unseen is None else vocabulary.unseen
        encoded = np.append(codes, -1 if vocabulary.missing is None else vocabulary.missing)[
            column.codes
        ]
        if (encoded < 0).any():
            code = column.codes[encoded.argmin()]
            value = "an empty cell" if code < 0 else f"the category `{column.names[code]}`"
            raise DataError(
                f"`{tensor}` has {value}, but its {vocabulary.size} codes are "
                f"{format_list(vocabulary.names)}\n"
                "help: train with the attribute declared as `class`, which stores its categories "
                "and reserves codes for missing and unseen values"
            )
        return encoded

    def encode_text(self, tensor: str, column: Categories) -> Array:
        if tensor not in self.texts:
            raise DataError(f"`{tensor}` is text, whose encoding only a trained run stores")
        return self.texts[tensor].encode_column(column)

    def describe_unseen_categories(self, dataset: Dataset) -> list[str]:
        """Return a warning for each column of `dataset` with out-of-vocabulary categories."""
        notes = []
        for tensor, vocabulary in self.vocabularies.items():
            name, attribute = tensor.split(".")
            column = dataset.sets[name].columns.get(attribute) if name in dataset.sets else None
            if not isinstance(column, Categories) or vocabulary.unseen is None:
                continue
            if (unseen_mask := vocabulary.lookup_codes(column) < 0).any():
                row_count = int(np.append(unseen_mask, False)[column.codes].sum())
                is_pruned = len(vocabulary.names) > _MAX_UNPRUNED_CATEGORIES
                substitute = vocabulary.names[vocabulary.unseen :][:1]
                notes.append(
                    f"`{tensor}` has categories {'rare or ' * is_pruned}unseen in training"
                    + (f", replaced by `{substitute[0]}`" if substitute else "")
                    + f" in {row_count} row{'s' * (row_count != 1)}: "
                    + format_list(compress(column.names, unseen_mask))
                )
        for name in (name for name in self.unseen_id_sets if name in dataset.nodes):
            is_unseen = self.encode_ids(dataset, name) == len(self.ids[name])
            if is_unseen.any():
                unseen_ids = dataset.nodes[name].ids.filter(is_unseen).to_pylist()
                notes.append(
                    f"`{name}` has ids unseen in training, which share one embedding: "
                    + format_list(map(str, unseen_ids))
                )
        return notes

    def encode_ids(self, dataset: Dataset, name: str) -> Indices:
        ids = pc.cast(dataset.nodes[name].ids, pa.string())
        codes = pc.index_in(ids, pa.array(self.ids[name], pa.string()))
        if name in self.unseen_id_sets:
            codes = codes.fill_null(len(self.ids[name]))
        if codes.null_count:
            unseen_ids = ids.filter(codes.is_null())
            raise DataError(
                f"the model embeds each `{name}` id, but has no embedding for `{unseen_ids[0]}` "
                f"({len(unseen_ids)} unseen in total)\nhelp: retrain on data that "
                f"includes these nodes"
            )
        return np.asarray(codes, np.int64)


def is_id_table(attribute: Attribute, schema: Schema) -> bool:
    """Whether `attribute` is a node set's `id`, whose table covers the nodes of all splits."""
    matches_id = (attribute.name, attribute.kind, attribute.columns) == ("id", "class", ("id",))
    return matches_id and any(nodes.name == attribute.set for nodes in schema.nodes)


def fit_encoding(
    dataset: Dataset,
    schema: Schema,
    interface: Interface,
    targets: Sequence[Target] = (),
    training: Mapping[str, Mask] | None = None,
    extra_tensors: Sequence[str] = (),
) -> Encoding:
    """Fit vocabularies on the rows selected by `training`, and id tables on all rows.

    An id table is built for each `id` that is a model input or is in `extra_tensors`.
    """
    masks = dataset.get_training_masks(training or {})
    predicted = {target.attribute.tensor for target in targets if target.attribute}
    input_names = {get_source_tensor(input_spec.name) for input_spec in interface.inputs}
    attributes, vocabularies, texts = schema.attributes, {}, {}
    for tensor, attribute in attributes.items():
        rows = dataset.sets.get(attribute.set)
        column = rows.columns.get(attribute.name) if rows else None
        if isinstance(column, Categories) and attribute.kind == "text":
            if tensor in predicted:
                raise DataError(f"`{tensor}` has type `text`, which cannot be predicted")
            texts[tensor] = fit_text_encoding(attribute, column[masks[attribute.set]])
        elif isinstance(column, Categories):
            if tensor in predicted:
                _check_class_count(attribute, column.names)
            is_input = tensor in input_names and tensor not in predicted
            vocabularies[tensor] = _fit_vocabulary(
                attribute, column[masks[attribute.set]], is_input
            )
    ids = {}
    for tensor in dict.fromkeys(
        (*(input_spec.name for input_spec in interface.inputs), *extra_tensors)
    ):
        if (declared := attributes.get(tensor)) and is_id_table(declared, schema):
            distinct = pc.unique(pc.cast(dataset.nodes[declared.set].ids, pa.string()))
            ids[declared.set] = tuple(distinct.to_pylist())
            _check_class_count(declared, ids[declared.set])
    binding = dataset.binding.copy_decisions() if dataset.binding else {}
    return Encoding(vocabularies=vocabularies, ids=ids, texts=texts, binding=binding)


def build_identity_encoding(schema: Schema, interface: Interface) -> Encoding:
    """Return the identity encoding, for a model with no stored vocabularies or id tables."""
    vocabularies, ids = {}, {}
    for input_spec in interface.inputs:
        if size := input_spec.classes:
            names = tuple(map(str, range(size)))
            tensor = get_source_tensor(input_spec.name)
            if is_id_table(schema.attributes[tensor], schema):
                ids[input_spec.set] = names
            elif input_spec not in list_known_inputs(interface):
                vocabularies[tensor] = Vocabulary(names=names, size=size)
    return Encoding(vocabularies=vocabularies, ids=ids)


def _fit_vocabulary(attribute: Attribute, column: Categories, is_input: bool) -> Vocabulary:
    """Fit on the training rows in `column`. An input also gets codes for missing and unseen."""
    counts = np.bincount(column.codes + 1, minlength=len(column.names) + 1)
    min_count = _choose_min_count(counts[1:]) if is_input and not attribute.classes else 1
    names = tuple(column.names[code] for code in np.flatnonzero(counts[1:] >= min_count))
    if not names and not is_input:
        raise DataError(f"no training row has a value for `{attribute.tensor}`")
    _check_class_count(attribute, names)
    has_missing = bool(is_input and counts[0])
    size = attribute.classes or max(len(names) + has_missing + is_input, 1 + is_input)
    # Integers in `range(size)` are encoded as themselves, so tensors match the table.
    codes = tuple(map(str, range(size - has_missing)))
    if attribute.classes and set(names) <= set(codes):
        names = codes
    spare_codes = iter(range(len(names), size) if is_input else ())
    missing = next(spare_codes, None) if has_missing else None
    unseen_code = next(spare_codes, None)
    # If no training cell is empty, empty cells map to the unseen code.
    return Vocabulary(
        names=names, size=size, missing=missing if has_missing else unseen_code, unseen=unseen_code
    )


def _choose_min_count(counts: Indices) -> int:
    """Return the minimum count at which a category is assigned a separate code.

    In a large vocabulary, rare categories map to the unseen code, which trains its embedding. If
    most rows have a rare category, the column is an identifier and is not pruned.
    """
    is_large = np.count_nonzero(counts) > _MAX_UNPRUNED_CATEGORIES
    has_rare_minority = 2 * counts[counts < _MIN_CATEGORY_ROWS].sum() < counts.sum()
    return _MIN_CATEGORY_ROWS if is_large and has_rare_minority else 1


def _check_class_count(attribute: Attribute, names: Sequence[str]) -> None:
    if attribute.classes and len(names) > attribute.classes:
        raise DataError(
            f"`{attribute.tensor}` is declared `class[{attribute.classes}]`, but the column "
            f"`{attribute.columns[0]}` has {len(names)} classes: {format_list(names)}\n"
            f"help: write `class[{len(names)}]`, or `class` to infer the size from the data"
        )
