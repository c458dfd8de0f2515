"""Masks the timed edges that are later than the last step of a forecast's input window."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from gnnspec.data.dataset import Array, DataError, Dataset, Mask
from gnnspec.data.event_times import have_different_units
from gnnspec.data.times import convert_to_unix_seconds
from gnnspec.runtime.interface import Interface


def compute_step_times(dataset: Dataset) -> Array:
    """Return the time of each step, in the unit of `Rows.time`."""
    assert dataset.steps is not None
    if pa.types.is_timestamp(dataset.steps.type):
        return convert_to_unix_seconds(dataset.steps)
    return np.asarray(dataset.steps, np.float64)


def compute_edge_masks(dataset: Dataset, last_step: int) -> dict[str, Mask]:
    """Return, for each timed edge set, the rows that exist at the step with index `last_step`."""
    return {
        name: dataset.compute_visibility_times(name) <= compute_step_times(dataset)[last_step]
        for name in dataset.timed_sets
    }


def drop_future_edges(dataset: Dataset) -> Dataset:
    """Check that edge times and step times are comparable; remove edges after the last step."""
    for name, mask in compute_edge_masks(dataset, -1).items():
        times, step_times = dataset.edges[name].time, compute_step_times(dataset)
        assert times is not None
        if (len(mask) and not mask.any()) or have_different_units(times, step_times):
            raise DataError(
                f"the times `{name}.{dataset.time_columns[name]}` do not match the steps of the "
                "series, so a forecast cannot determine which edges precede it\nhelp: write both "
                f"as dates, or as numbers in one unit; or declare `{name}` with `at none`"
            )
        dataset = dataset if mask.all() else dataset.filter_edges(name, mask)
    return dataset


def filter_feed(
    feed: Mapping[str, Array], interface: Interface, edge_masks: Mapping[str, Mask]
) -> dict[str, Array]:
    """Filter each edge input by the mask of its edge set in `edge_masks`."""
    filtered = dict(feed)
    for name, edge_set, role in ((x.name, x.set, x.role) for x in interface.inputs):
        if name in feed and (mask := edge_masks.get(edge_set)) is not None:
            filtered[name] = (
                np.array(mask.sum())
                if role == "count"
                else feed[name].compress(mask, axis=int(role == "index"))
            )
    return filtered
