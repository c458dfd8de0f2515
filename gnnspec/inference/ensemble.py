"""Combines the predictions of several runs into a mean and a standard deviation."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from gnnspec.data.dataset import Array
from gnnspec.errors import GnnspecError
from gnnspec.inference.trained_model import TrainedModel


def check_same_targets(models: Sequence[TrainedModel]) -> None:
    def describe_targets(model: TrainedModel) -> list[object]:
        return [
            (
                target.set,
                target.horizon,
                target.attribute and target.attribute.model_dump(exclude={"classes"}),
            )
            for target in model.targets
        ]

    for model in models[1:]:
        if describe_targets(model) != describe_targets(models[0]):
            expected, actual = (
                [x.attribute.tensor if x.attribute else x.set for x in member.targets]
                for member in (models[0], model)
            )
            raise GnnspecError(
                f"{models[0].path} and {model.path} have different targets, "
                f"so they cannot form an ensemble: expected {expected} with equal types and "
                f"horizons, got {actual}"
            )


def average_logits(logits: Sequence[Array]) -> Array:
    """Return the logit of the mean of the sigmoid probabilities."""
    if len(logits) == 1:
        return logits[0]
    stacked_logits = np.stack(logits).astype(np.float64)
    positive, negative = (
        np.logaddexp.reduce(-np.logaddexp(0, x)) for x in (-stacked_logits, stacked_logits)
    )
    return np.asarray(positive - negative, np.float32)


def combine_tables(tables: Sequence[pa.Table], key_names: Collection[str]) -> pa.Table:
    """Average each numeric column, add `COLUMN_std`, and decode classes from mean probabilities."""
    first = tables[0]
    if len(tables) == 1:
        return first
    all_names = dict.fromkeys(name for table in tables for name in table.column_names)
    common_columns = [
        name
        for name in all_names
        if all(name in member_table.column_names for member_table in tables)
    ]
    class_columns = {
        name: [other for other in all_names if other.startswith(f"{name}_p_")]
        for name in common_columns
        if name not in key_names and not pa.types.is_floating(first[name].type)
    }
    probability_names = {name for names in class_columns.values() for name in names}
    names = [name for name in all_names if name in common_columns or name in probability_names]
    value_names = [name for name in names if name not in key_names]
    is_null = np.asarray(first[value_names[0]].is_null()) if value_names else None
    means, deviations = {}, {}
    for name in (name for name in value_names if not class_columns.get(name)):
        # A class that is not in a run's vocabulary has probability 0.
        values = np.stack(
            [
                np.nan_to_num(table[name].cast(pa.float64(), safe=False).to_numpy())
                if name in table.column_names
                else np.zeros(table.num_rows)
                for table in tables
            ]
        )
        means[name], deviations[name] = values.mean(axis=0), values.std(axis=0)

    columns, deviation_columns = {}, {}
    for name in names:
        if name in key_names:
            columns[name] = first[name]
        elif class_names := class_columns.get(name):
            classes = pa.array([other.removeprefix(f"{name}_p_") for other in class_names])
            if all(table[name].type == pa.int64() for table in tables):
                classes = classes.cast(pa.int64())
            codes = np.argmax([means[other] for other in class_names], axis=0)
            columns[name] = classes.take(pa.array(codes, mask=is_null))
        elif name in class_columns and first[name].type == pa.bool_():
            columns[name] = pa.array(means.get(f"{name}_p", means[name]) > 0.5, mask=is_null)
        else:
            is_integer = name in class_columns
            mean = means[name].round().astype(np.int64) if is_integer else means[name]
            columns[name] = pa.array(mean, mask=is_null).cast(
                first[name].type if name in common_columns else "float32"
            )
            deviation = deviations[name].astype(np.float32)
            deviation_columns[f"{name}_std"] = pa.array(deviation, mask=is_null)
    return pa.table(
        columns
        | {
            k: deviation_column
            for k, deviation_column in deviation_columns.items()
            if k not in columns
        }
    )
