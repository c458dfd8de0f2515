"""Loads input data as tensors and converts model outputs to tables. Does not import torch."""

from gnnspec.data.dataset import SPLITS, Categories, DataError, Dataset, Edges, Rows
from gnnspec.data.encoding import Encoding, Vocabulary, fit_encoding
from gnnspec.data.loader import read_dataset
from gnnspec.data.numbers import parse_time
from gnnspec.data.prediction_files import write_tables
from gnnspec.data.predictions import (
    build_link_table,
    build_prediction_tables,
    read_pairs,
)
from gnnspec.data.readers.molecules import compute_scaffold_ids
from gnnspec.data.tensors import Batch, Labels, Tensors

__all__ = [
    "SPLITS",
    "Batch",
    "Categories",
    "DataError",
    "Dataset",
    "Edges",
    "Encoding",
    "Labels",
    "Rows",
    "Tensors",
    "Vocabulary",
    "build_link_table",
    "build_prediction_tables",
    "compute_scaffold_ids",
    "fit_encoding",
    "parse_time",
    "read_dataset",
    "read_pairs",
    "write_tables",
]
