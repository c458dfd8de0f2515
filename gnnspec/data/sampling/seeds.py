"""The rows for which outputs are requested, with their time cutoffs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gnnspec.core.schema import TASK
from gnnspec.data.dataset import Array, Dataset, Edges, Indices
from gnnspec.data.snapshots import get_label_times


@dataclass(frozen=True)
class Seeds:
    """The rows of one set for which outputs are requested."""

    ids: Indices
    """Unique node IDs, or `[2, count]` endpoints for edges and pairs."""
    rows: Indices | None = None
    """Row indices in a declared edge set."""
    before: Array | None = None
    """Per seed, an exclusive upper bound on the times of its visible rows."""

    def __len__(self) -> int:
        return int(self.ids.shape[-1])

    def __getitem__(self, index: Array | slice) -> "Seeds":
        rows, before = (None if x is None else x[index] for x in (self.rows, self.before))
        return Seeds(self.ids[..., index], rows, before)


def create_seeds(dataset: Dataset, name: str, rows: Indices, causal: bool) -> Seeds:
    """Create seeds for `rows` of set `name`. If `causal`, rows later than a seed are hidden."""
    row_set = dataset.sets[name]
    before = np.nextafter(get_label_times(dataset, name, rows), np.inf) if causal else None
    if isinstance(row_set, Edges):
        return Seeds(row_set.index[:, rows], rows, before)
    return Seeds(rows, None, before)


def create_link_seeds(dataset: Dataset, pairs: Indices) -> Seeds:
    """Create seeds for `pairs` whose sources are task rows, with the cutoffs of those rows."""
    return Seeds(pairs, None, create_seeds(dataset, TASK, pairs[0], causal=True).before)


Query = Mapping[str, Seeds]
"""Seeds keyed by set name or by `EDGES.pairs`."""
