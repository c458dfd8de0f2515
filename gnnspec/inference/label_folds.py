"""Predicts the rows whose labels are inputs of the model, with each row's own label masked."""

from collections.abc import Callable, Mapping

import numpy as np

from gnnspec.data.dataset import Array, Indices, Mask
from gnnspec.inference.selection import RowFunction

FOLD_COUNT = 4
"""The fold count. A training row is predicted with all labels of its fold masked."""


def mask_query_labels(
    compute_rows: RowFunction,
    training_indices: Indices,
    create_row_function: Callable[[Mask], RowFunction],
) -> RowFunction:
    """Wrap `compute_rows`, which reads the labels of the training rows of its set.

    A fold depends only on the stored index in `training_indices`, not on which rows are loaded.
    `create_row_function` returns the same function for another mask of visible rows.
    """
    visible_mask = training_indices >= 0
    folds = np.where(visible_mask, training_indices % FOLD_COUNT, -1)
    functions = {-1: compute_rows}

    def compute_rows_by_fold(rows: Indices) -> Mapping[str, Array]:
        outputs: dict[str, Array] = {}
        for fold in np.unique(folds[rows]).tolist() or [-1]:
            if fold not in functions:
                functions[fold] = create_row_function(visible_mask & (folds != fold))
            in_fold = folds[rows] == fold
            for name, values in functions[fold](rows[in_fold]).items():
                if name not in outputs:
                    outputs[name] = np.empty((len(rows), *values.shape[1:]), values.dtype)
                outputs[name][in_fold] = values
        return outputs

    return compute_rows_by_fold
