"""The JSON records stored in a run directory."""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from gnnspec.core.schema import Record
from gnnspec.data import Encoding
from gnnspec.errors import GnnspecError

Scores = dict[str, float]


class RunError(GnnspecError):
    """A run directory is missing, corrupt, or would be overwritten."""


class RunConfig(Record):
    """The inputs that determine a run's weights."""

    format: Literal[1] = 1
    spec: str
    """The spec's file name."""
    overrides: dict[str, str]
    seed: int
    spec_digest: int
    data_digest: int
    split_seed: int | None = None
    """The seed of a random split, if it is not `seed`."""
    parent_digest: int | None = None
    """The checksum of the weights that training started from."""

    def list_differences(self, other: "RunConfig") -> list[str]:
        labels = {
            "spec_digest": "spec",
            "overrides": "--set",
            "seed": "seed",
            "data_digest": "data",
            "split_seed": "split seed",
            "parent_digest": "--from",
        }
        return [
            label for name, label in labels.items() if getattr(self, name) != getattr(other, name)
        ]


class Epoch(Record):
    loss: float
    lr_scale: float
    val: Scores
    """Empty in an epoch that was not validated."""


class History(Record):
    format: Literal[1] = 1
    epochs: tuple[Epoch, ...]
    best: int
    """The 1-based epoch whose weights are saved."""


class ServingConfig(Record):
    """Settings that `predict` needs in addition to the model, stored in the ONNX metadata."""

    encoding: Encoding | None = None
    window: int
    top_k: int
    time_columns: dict[str, str] | None = None
    """The event time column of each timed set."""
    causal: bool = False
    """Whether rows later than a label's time are hidden from it."""
    seed_time: str | None = None
    """In format 1, the column with each row's time cutoff under causal sampling."""


class Run(Record):
    format: Literal[1, 2, 3] = 3
    job: RunConfig
    serving: ServingConfig
    history: History
    metrics: dict[str, Scores]
    """Keyed by split: `val` and `test`."""
    baseline: dict[str, Scores]
    """The same metrics for a trivial baseline predictor."""
    checksums: dict[str, int] = Field(default_factory=dict)
    """Checksums of the files that prediction depends on, including `run.json`, by relative path."""


def parse_record[R: Record](record: type[R], json_text: str | bytes, origin: Path) -> R:
    try:
        return record.model_validate_json(json_text)
    except ValidationError as error:
        locations = [".".join(map(str, detail["loc"])) for detail in error.errors()]
    if any(location.endswith("format") for location in locations):
        raise RunError(
            f"{origin}: this is not format 1, 2 or 3; a newer gnnspec may have written it"
        )
    suffix = f", at `{locations[0]}`" if locations[0] else ""
    raise RunError(f"{origin}: the file is corrupt{suffix}")
