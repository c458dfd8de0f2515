"""The graph schema and prediction targets of a spec, used by data loading and training."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

GLOBAL = "global"

TASK = "task"
"""The node set whose rows come from a task file or from `future(...)`."""
AGE, RECENCY, GAP = "age.days", "recency.rank", "gap.days"
"""The attribute names of the inputs behind the built-ins `age`, `recency` and `gap`."""
REPEATS = "repeats.summary"
"""The attribute name of the input behind `repeats`, which is on the set `EDGES.pairs`."""

DeclaredKind = Literal["float", "int", "bool", "class", "state", "text"]
AttributeKind = DeclaredKind | Literal["age", "recency"]
"""`recency` is the kind of each input that is computed from the time order of edges."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Term(Record):
    """A node of the expression in `future(...)`."""

    op: str
    """`constant`, `attribute`, `key`, an operator, or an aggregate of (value, filter)."""
    operands: tuple["Term", ...] = ()
    value: float | str | None = None
    """A constant, the name of a tensor or a foreign key, or the set that an aggregate reads."""
    path: tuple[str, ...] = ()
    """The foreign keys that lead from an aggregate's set to the entity."""


class Future(Record):
    """A label that is computed from the rows in the `days` after each task row's time."""

    value: Term
    days: float
    first: float | str | None = None
    last: float | str | None = None


class Attribute(Record):
    set: str
    name: str
    kind: AttributeKind
    shape: tuple[int, ...]
    """Per-row shape, excluding the time axis: `(1,)` for `float`, and `()` for `class`."""
    timed: bool = False
    classes: int | None = None
    """Class count. None for an unsized `class` (including `id`) until inferred from the data."""
    columns: tuple[str, ...]
    """Source table columns. Defaults to the attribute name unless bound with `from`."""
    encoder: str | None = None
    """The pretrained model of a `text` attribute. None selects a bag of tokens."""
    future: Future | None = None

    @property
    def tensor(self) -> str:
        return f"{self.set}.{self.name}"


class NodeSet(Record):
    name: str
    attributes: tuple[Attribute, ...] = ()
    key: str | None = None
    """The primary key column, if it is declared with `from`."""


class EdgeSet(Record):
    name: str
    source: str
    target: str
    undirected: bool
    attributes: tuple[Attribute, ...] = ()
    key: str | None = None
    """For a foreign key, the column of the source's table that holds the target's id."""
    future: Future | None = None
    """Links each task row to the rows that its entity's later events reference."""


class Schema(Record):
    nodes: tuple[NodeSet, ...] = ()
    edges: tuple[EdgeSet, ...] = ()
    globals: tuple[Attribute, ...] = ()
    times: dict[str, str | None] = Field(default_factory=dict)
    """The event-time column of each set that is declared with `at`, or None for `at none`."""
    time_keys: dict[str, str] = Field(default_factory=dict)
    """For each node set that takes its time through a foreign key, that edge set."""

    @property
    def foreign_keys(self) -> dict[str, EdgeSet]:
        return {edges.name: edges for edges in self.edges if edges.key}

    @property
    def futures(self) -> dict[str, Future]:
        """The declared targets, keyed by tensor or edge set name."""
        owners: dict[str, Attribute | EdgeSet] = {**self.attributes, **self.future_links}
        return {name: owner.future for name, owner in owners.items() if owner.future}

    @property
    def future_links(self) -> dict[str, EdgeSet]:
        return {edges.name: edges for edges in self.edges if edges.future}

    @property
    def attributes(self) -> dict[str, Attribute]:
        """All attributes, keyed by tensor name."""
        groups = [
            *(set_schema.attributes for set_schema in self.nodes),
            *(set_schema.attributes for set_schema in self.edges),
        ]
        return {a.tensor: a for group in (*groups, self.globals) for a in group}


class Target(Record):
    """A prediction target, declared by one `predict` statement.

    If `attribute` is None, the task is link prediction on edge set `set`, scored on `pairs(set)`.
    A timed attribute is forecast: the output has shape `[horizon, *shape]` (or `[horizon]` for
    `float[time]`) and predicts the time steps that follow the input window.
    """

    set: str
    attribute: Attribute | None
    output: str
    horizon: int | None = None
