"""A model's inputs and outputs: pydantic-free dataclasses, stored as JSON in ONNX files."""

from dataclasses import dataclass
from typing import Any, Literal

Role = Literal["attribute", "state", "index", "batch", "count"]
RESIDUAL_SUFFIX = ".residual"
"""Appended to an attribute's name for the input that holds its float32 rounding error."""
PARTS_SUFFIX = ".parts"
"""Appended to an output's name for the output whose columns sum to it at float64 precision."""


@dataclass(frozen=True)
class Input:
    name: str
    role: Role
    set: str
    """The set indexed by the rows (columns, for an index input), or counted by a count input."""
    dtype: Literal["float32", "int64", "bool"]
    shape: tuple[int, ...] = ()
    """Per-row shape, excluding the time axis. A timed attribute is `[rows, steps, *shape]`."""
    timed: bool = False
    classes: int | None = None
    ends: tuple[str, ...] = ()
    """For an index input, the source and destination node sets."""
    undirected: bool = False
    gaps: bool = False
    """Whether NaN is allowed as a missing value."""
    columns: tuple[str, ...] = ()
    """The columns listed after `from`. Empty if the attribute reads the column of its own name."""
    reads_degree: bool = False
    """For an index input, whether the model uses node degrees other than to average messages."""


@dataclass(frozen=True)
class Output:
    name: str
    set: str
    """A declared set, `global`, `EDGES.pairs`, or the expression of a derived set."""
    dtype: Literal["float32", "int64", "bool"]
    shape: tuple[int, ...]
    timed: bool = False


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Interface":
        """Deserialize the JSON form of `dataclasses.asdict(interface)`."""

        def parse_fields(entry: dict[str, Any]) -> dict[str, Any]:
            return {
                k: tuple(value) if isinstance(value, list) else value for k, value in entry.items()
            }

        return cls(
            tuple(Input(**parse_fields(entry)) for entry in record["inputs"]),
            tuple(Output(**parse_fields(entry)) for entry in record["outputs"]),
        )
